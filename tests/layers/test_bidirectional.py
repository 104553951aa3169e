"""What the catalogue's cases do not show of `Bidirectional`."""

import numpy as np
import pytest
from catalogue import values
from support import BF16, F32, assert_same

import autocast
from autocast import layers, train
from autocast.layers import GRU, LSTM, Bidirectional, SimpleRNN

X = values((4, 6, 3), 0)


@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("merge_mode", ["concat", None])
def test_padding_gives_zeros_and_stays_masked(go_backwards, merge_mode):
    inner = GRU(2, return_sequences=True, go_backwards=go_backwards)
    layer, mask = Bidirectional(inner, merge_mode), np.arange(8)[None].repeat(4, 0) < 6
    padded = np.concatenate([X, np.full((4, 2, 3), np.nan)], 1)
    found = [y if merge_mode is None else [y] for y in (layer(X), layer(padded, mask=mask))]
    margins = (2, 0) if go_backwards else (0, 2)
    for short, y in zip(*found, strict=True):
        np.testing.assert_allclose(y, np.pad(short, [(0, 0), margins, (0, 0)]), atol=1e-6)
        np.testing.assert_allclose(layers.GlobalAveragePooling1D()(y), short.mean(1), atol=1e-6)


@pytest.mark.parametrize("seed", [None, 3])
def test_the_directions_drop_different_values(seed):
    start = {"kernel_initializer": "identity", "recurrent_initializer": "zeros"}
    layer = Bidirectional(SimpleRNN(50, None, dropout=0.5, seed=seed, **start), None)
    forward, backward = layer(np.ones((20, 1, 50)), training=True)
    assert set(forward.ravel()) == set(backward.ravel()) == {0, 2}
    assert 0.4 < np.mean(forward == backward) < 0.6


def test_the_layer_is_copied_with_its_policy():
    inner = GRU(2, name="gru", dtype="mixed_bfloat16", trainable=False)
    first, second = Bidirectional(inner), Bidirectional(inner, dtype="float32")
    assert (first(X).dtype, second(X).dtype, inner.built, first.trainable) == (BF16, BF16, 0, 0)
    assert [w.name for w in first.weights[::3]] == ["forward_gru.kernel", "backward_gru.kernel"]
    assert len({w.numpy().tobytes() for w in first.weights[::3] + second.weights[::3]}) == 4
    wide = Bidirectional(GRU(2), "sum", first.get_weights(), dtype="mixed_bfloat16")
    assert_same(wide(X), wide.forward_layer(X) + wide.backward_layer(X))
    assert wide(X).dtype == F32
    assert_same(wide.get_weights()[3], first.get_weights()[3])


def test_each_direction_keeps_its_own_states():
    def make(**options):
        return Bidirectional(
            LSTM(2, **options), backward_layer=GRU(3, go_backwards=True, **options)
        )

    free, stateful = make(return_state=True), make(stateful=True)
    first, *states = free(X)
    model = train.Sequential([layers.InputLayer((None, 3), 4), stateful])
    model.set_weights(free.get_weights())
    second = free(X, states)[0]
    assert_same(second[:, 2:], free.backward_layer(X, initial_state=states[2])[0])
    assert_same(np.stack([model(X), model(X)]), np.stack([first, second]))
    model.reset_states()
    assert_same(model(X), first)
    model(X)
    stateful.reset_states(states)
    assert_same(model(X), second)


def test_training_resumes_from_a_file(tmp_path):
    def make():
        both = Bidirectional(LSTM(2, dropout=0.3, recurrent_dropout=0.3))
        model = train.Sequential([layers.InputLayer((6, 3)), layers.Normalization(), both])
        model.compile("adam", "mse")
        return model

    def fit(model):
        model.fit(1e6 + X, values((4, 4), 1), 2, verbose=0)
        return model.get_weights()

    model, resumed, restored = make(), make(), make()
    model.layers[0].adapt(1e6 + X)
    fit(model)
    model.save_weights(tmp_path / "whole", include_optimizer=True)
    resumed.load_weights(tmp_path / "whole")
    for found, expected in zip(fit(resumed), fit(model), strict=True):
        assert_same(found, expected)
    autocast.save(tmp_path / "weights", model.weights)
    autocast.restore(tmp_path / "weights", restored.weights)
    assert_same(restored(1e6 + X), model(1e6 + X))
