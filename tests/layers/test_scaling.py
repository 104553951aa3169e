"""What the catalogue's cases do not show of `Normalization`."""

import itertools

import numpy as np
import pytest
from catalogue import values
from support import F16, F32, assert_rounded, assert_same

import autocast
from autocast import layers, train
from autocast.layers import Normalization

X = values((70, 3, 2), 0)
RAW = [1e6, -2e9] + X[:, 0]
SCALED = (RAW - RAW.mean(0)) / RAW.std(0)


def adapted(data, *args, **options):
    layer = Normalization(*args, **options)
    layer.adapt(data)
    return layer


@pytest.mark.parametrize(("axis", "others"), [(-1, (0, 1)), (None, None), (1, (0, 2)), ((2, 1), 0)])
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, lambda x: np.split(x, [0, 1, 30])])
def test_adapt_is_stable_however_the_data_come(axis, others, form, monkeypatch):
    monkeypatch.setattr(layers._scaling, "_BLOCK", 100)
    x = 1e9 + X
    layer, near = adapted(X[:1], axis), x - 1e9
    layer.adapt(form(x))
    np.testing.assert_allclose(layer.mean - 1e9, near.mean(others, keepdims=True), atol=1e-7)
    np.testing.assert_allclose(layer.variance, near.var(others, keepdims=True), rtol=1e-12)
    assert layer.count == x.size // layer.mean.size


def test_steps_limit_what_is_read():
    endless, array = Normalization(), Normalization()
    endless.adapt((X[i : i + 5] for i in itertools.count(0, 5)), steps=2)
    array.adapt(X, batch_size=5, steps=2)
    for layer in (endless, array):
        np.testing.assert_allclose(layer.mean.ravel(), X[:10].mean((0, 1)))


class Around(layers.Layer):
    def __init__(self, inner):
        super().__init__(dtype="mixed_float16")
        self.inner = inner

    def call(self, inputs):
        _ = autocast.cast(1.0, F16)[None] + np.ones(1, F32)  # so that float32 outputs are rounded
        return self.inner(inputs)


@pytest.mark.parametrize("replicas", [1, 2])
def test_raw_features_are_right_in_float16(replicas):
    with autocast.distribute.MirroredStrategy(replicas).scope():
        layer = Normalization(dtype="mixed_float16")
        model = train.Sequential([layers.InputLayer((2,)), Around(layer)])
    layer.adapt(RAW)
    assert_rounded(layer(RAW), SCALED, F16, 1e-6)
    assert_same(model.predict(RAW, verbose=0), layer(RAW).astype(F32))
    whole = np.array([[1_000_001, -2_000_000_001]])
    assert_same(layer(whole), layer(whole.astype(float)))


def test_inverted_features_stay_wide():
    source = adapted(RAW)
    layer = Normalization(-1, source.mean, source.variance, invert=True, dtype="mixed_float16")
    assert_same(Around(layer)(SCALED), RAW.astype(F32))
    assert layer.weights == []


@pytest.mark.parametrize(("first", "second"), [(F32, F32), (F32, float), (float, F32)])
def test_a_constant_feature_is_zero(first, second):
    x = np.tile([100.1, 1e9 + 0.1], (77, 1))
    layer = adapted(x.astype(first))
    assert not layer.variance.any() and not layer(x.astype(second)).any()


def test_negative_axes_suit_any_rank_and_masks_pass():
    assert adapted(X[:, 0, 0], None)(X).shape == X.shape
    layer, x = adapted(X[:, 0]), X * [[1], [1], [0]]
    pooled = layers.GlobalAveragePooling1D()(layer(layers.Masking()(x)))
    np.testing.assert_allclose(pooled, layer(X[:, :2]).mean(1), atol=1e-6)
    with pytest.raises(ValueError, match=r"shape \(None, 2\), got \(70, 3, 2\)"):
        adapted(X[:, 0], 1)(X)


@pytest.mark.parametrize("last", [X * np.nan, X * np.inf, X[..., :1]])
def test_an_adapt_that_fails_changes_nothing(last):
    old, new = adapted(X[:9]), Normalization()
    before = old(X)
    for layer in (old, new):
        with pytest.raises(ValueError, match=layer.name):
            layer.adapt([X, last])
    assert_same(old(X), before)
    assert not new.built


def test_a_constant_feature_that_changes_is_not_zero():
    np.testing.assert_allclose(adapted(np.ones((5, 1)))(np.array([[3.0]])), [[2 / 1e-7]], 1e-6)


@pytest.mark.parametrize(("invert", "slopes"), [(False, [0.5, 0.25]), (True, [2, 4])])
def test_the_gradient_is_the_scaling(invert, slopes):
    layer, x = Normalization(-1, [1, 2], [4, 16], invert), autocast.Variable([[3.0, 5]])
    assert autocast.value_and_grad(lambda: layer(x).sum(), x)()[1].tolist() == [slopes]
