"""What the families of layers do besides their plain outputs."""

import tracemalloc

import catalogue
import numpy as np
import pytest
from catalogue import values
from support import BF16, F16, F32, as_array, assert_rounded, assert_same, peak_bytes

import autocast
from autocast import IndexedSlices, layers, train, value_and_grad
from autocast.nn import _correlation

ONES = np.ones((400, 10, 20), F32)
HALF = {"dtype": "mixed_float16"}


# Convolution and pooling


@pytest.mark.parametrize("budget", [1, 200, 2000])
@pytest.mark.parametrize(
    "case", [x for x in catalogue.VARIED if "kernel_size" in x.options], ids=str
)
def test_blocks_of_any_size_give_the_same(case, budget, monkeypatch):
    whole = catalogue.results(case)
    monkeypatch.setattr(_correlation, "_BLOCK_VALUES", budget)
    monkeypatch.setattr(_correlation, "NATIVE", False)  # The kernels make no blocks.
    for found, expected in zip(catalogue.results(case), whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_scratch_memory_is_bounded_even_for_one_large_image():
    x = autocast.Variable(np.ones((1, 256, 256, 8), F32))
    layer = layers.Conv2D(1, 9, padding="same", **HALF)
    layer(x)
    gradients = value_and_grad(lambda: layer(x).mean(), [x, layer.kernel])
    assert peak_bytes(gradients) < 7 * x.nbytes  # unfolded whole, it would take 81 times


@pytest.mark.parametrize(
    "layer",
    [
        layers.Conv1D(1, 1000, kernel_initializer="ones", dtype="mixed_bfloat16"),
        layers.Conv1DTranspose(1, 1000, kernel_initializer="ones", dtype="mixed_bfloat16"),
    ],
)
def test_a_convolution_accumulates_in_float32(layer):
    assert layer(np.ones((1, 1000, 1))).max() == 1000


def test_means_do_not_overflow_and_padding_does_not_count():
    x = np.full((1, 3, 1), 60_000)
    for layer in (
        layers.AveragePooling1D(2, padding="same", **HALF),
        layers.GlobalAveragePooling1D(**HALF),
    ):
        assert (layer(x) == 60_000).all()
    assert layers.MaxPool1D(2, padding="same")(-x).tolist() == [[[-60_000]] * 2]
    assert layers.Average(**HALF)([x, x]).max() == 60_000
    assert layers.GlobalAveragePooling1D()(x, mask=[[False] * 3]) == 0


def test_the_first_of_tied_maxima_gets_the_gradient():
    x = autocast.Variable(np.ones((1, 4, 1)))
    assert value_and_grad(lambda: layers.MaxPool1D()(x).sum(), x)()[1].ravel().tolist() == [
        1,
        0,
        1,
        0,
    ]


def test_layer_normalization_does_not_overflow():
    x = as_array(values((3, 64), 0) * 3000, F16)
    wide = x.astype(float)
    exact = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    for policy in ("mixed_float16", "float16"):
        assert_rounded(layers.LayerNormalization(dtype=policy)(x), exact, F16, 1e-6)


# Noise


@pytest.mark.parametrize(
    ("layer", "mean", "variance"),
    [
        (layers.Dropout(0.2, seed=0), 1, 0.25),
        (layers.SpatialDropout1D(0.5, seed=0), 1, 1),
        (layers.GaussianDropout(0.2, seed=0), 1, 0.25),
        (layers.GaussianNoise(3, seed=0), 1, 9),
    ],
)
def test_noise(layer, mean, variance):
    assert_same(layer(ONES), ONES)
    first, second = (layer(ONES, training=True) for _ in range(2))
    assert (first.mean(), first.var()) == pytest.approx((mean, variance), rel=0.04)
    assert (first != second).any()


def test_what_dropout_drops_together():
    for layer in (layers.SpatialDropout1D(0.5), layers.Dropout(0.5, (None, 1, 20))):
        y = layer(ONES, training=True)
        assert (np.ptp(y, 1).max(), np.ptp(y, 0).min(), np.ptp(y, 2).max()) == (0, 2, 2)
    assert set(layers.Dropout(0.5)(ONES * np.inf, training=True).ravel()) == {0, np.inf}
    found = np.unique(layers.AlphaDropout(0.5)(2 * ONES, training=True))
    assert found == pytest.approx([-0.77919, 2 * 0.88640 + 0.77919], abs=2e-5)


def test_a_recurrent_dropout_mask_serves_all_steps_of_one_call():
    start = {"kernel_initializer": "identity", "recurrent_initializer": "zeros"}
    layer = layers.SimpleRNN(20, None, dropout=0.5, return_sequences=True, seed=0, **start)
    first, second = (layer(ONES, training=True) for _ in range(2))
    assert (set(first.ravel()), np.ptp(first, 1).max()) == ({0, 2}, 0)
    assert (first != second).any() and (layer(ONES) == 1).all()


@pytest.mark.parametrize("case", [x for x in catalogue.BASIC if x.roundings > 1], ids=str)
def test_dropout_inside_a_layer_acts_in_training_alone(case):
    if any(word in case.name for word in ("Attention", "Bidirectional", "GRU", "LSTM", "RNN")):
        for option in ["dropout", *["recurrent_dropout"] * ("Attention" not in case.name)]:
            layer = catalogue.built(case, seed=0, **{option: 0.5})
            a, noisy, b = (case.call(layer, case.inputs(), training=x)[0] for x in (0, 1, 0))
            assert (a == b).all() and (a != noisy).any()
    else:
        with pytest.raises(TypeError, match="'dropout'"):
            case.make(dropout=0.5)


# Recurrence


@pytest.mark.parametrize("name", ["SimpleRNN", "GRU", "LSTM"])
def test_cells_states_and_stateful_layers_agree(name):
    x, options = values((2, 6, 3), 0), {"return_sequences": True, "dtype": "float64"}
    whole = getattr(layers, name)(4, return_state=True, **options)
    expected, *last = whole(x)
    stateful = getattr(layers, name)(4, stateful=True, batch_input_shape=(2, None, 3), **options)
    model = train.Sequential([stateful])
    model.set_weights(whole.get_weights())
    for _ in range(2):
        np.testing.assert_allclose(np.concatenate([model(x[:, :2]), model(x[:, 2:])], 1), expected)
        with pytest.raises(ValueError, match=r"states of shape \(1, 4\), got \(2, 4\)"):
            model(x[:1])
        model.reset_states()
    _, *states = whole(x[:, :5])
    np.testing.assert_allclose(whole(x[:, 5:], initial_state=states)[1:], last)
    np.testing.assert_allclose(whole.cell(x[:, 5], states)[1], last)


def test_a_long_recurrence_does_not_stall_in_bfloat16():
    start = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    assert layers.SimpleRNN(1, None, dtype="mixed_bfloat16", **start)(np.ones((1, 1000, 1))) == 1000


def test_padding_changes_nothing_whatever_it_holds():
    x, layer = values((1, 3, 2), 0), layers.LSTM(2, return_sequences=True, go_backwards=True)
    padded = np.concatenate([x, np.full((1, 2, 2), np.nan)], 1)
    y = layer(padded, mask=[[True] * 3 + [False] * 2])
    np.testing.assert_allclose(y[:, 2:], layer(x), atol=1e-7)
    np.testing.assert_allclose(layers.GlobalAveragePooling1D()(y), layer(x).mean(1), atol=1e-7)


@pytest.mark.parametrize(
    "name",
    """Dense PReLU BatchNormalization LayerNormalization Conv2D Conv2DTranspose MaxPool2D
    AveragePooling2D UpSampling2D Multiply Concatenate Dot Dropout GaussianNoise GRU ConvLSTM2D
    Attention AdditiveAttention""".split(),
)
def test_training_holds_half_of_float32s_activations(name):
    """Each layer is followed by a square, whose gradient needs the layer's output.

    A dropout mask, and the statistics of these short rows, take the same room in any policy.
    """
    case = next(x for x in catalogue.BASIC if x.name == name)
    rows = 2**17 // np.prod(case.shapes[0][1:])

    def held(policy):
        layer, found = catalogue.built(case, policy), []
        inputs = [autocast.Variable(x, dtype=F32) for x in case.inputs(rows)]

        def forward():
            made = [np.positive(autocast.cast(x, layer.compute_dtype)) for x in inputs]
            loss = np.square(case.call(layer, made, training=True)[0]).mean()
            del made
            traces = tracemalloc.take_snapshot().traces
            found.append(sum(x.size for x in traces if x.domain == np.lib.tracemalloc_domain))
            return loss

        peak_bytes(value_and_grad(forward, inputs + layer.trainable_weights))
        return found[0]

    assert (
        0
        < held("mixed_bfloat16")
        < (0.62 if name in ("Dropout", "LayerNormalization") else 0.55) * held("float32")
    )


def test_noise_is_added_with_no_float32_sum():
    layer, x = layers.GaussianNoise(1.0, dtype="mixed_bfloat16"), as_array(np.ones(2**18), BF16)
    assert peak_bytes(lambda: layer(x, training=True)) < 4.5 * x.nbytes


def test_a_convolution_is_a_product():
    """So it narrows an input that was not cast, as `Dense` does."""
    for cls in (layers.Conv1D, layers.Conv1DTranspose):
        layer = cls(2, 2, dtype="mixed_float16", autocast=False)
        assert layer(np.ones((1, 3, 2), F32)).dtype == F16


def test_sequences_save_only_narrow_values():
    def held(policy, name):
        case = next(x for x in catalogue.BASIC if x.name == name)
        layer = case.make(dtype=policy)
        x = autocast.Variable(np.ones((2048, 32, 4)), dtype=layer.compute_dtype)  # so needs no cast
        case.call(layer, [x] * len(case.shapes))
        found = []

        def forward():
            loss = case.call(layer, [x] * len(case.shapes))[0].mean()
            found.append(tracemalloc.get_traced_memory()[0])
            return loss

        peak_bytes(value_and_grad(forward, [x, *layer.weights]))
        return found[0]

    for name in ("LSTM", "MultiHeadAttention"):
        assert held("mixed_float16", name) < 0.6 * held("float32", name)


# Attention


@pytest.mark.parametrize("name", ["Attention", "AdditiveAttention", "MultiHeadAttention"])
def test_large_scores_and_no_keys_stay_finite_in_float16(name):
    x, none = autocast.Variable(values((2, 3, 4), 0) * 500), np.zeros((2, 3), bool)
    if name == "MultiHeadAttention":
        layer = layers.MultiHeadAttention(2, 4, **HALF)
        calls = [lambda: layer(query=x, value=x), lambda: layer(x, x, attention_mask=none[:, None])]
    else:
        layer = getattr(layers, name)(**HALF)
        calls = [lambda: layer([x, x]), lambda: layer([x, x], mask=[None, none])]
    for call in calls:
        value, gradient = value_and_grad(lambda call=call: call().mean(), x)()
        assert np.isfinite(value) and np.isfinite(gradient).all()


def test_a_causal_mask_hides_the_future():
    layer, x = layers.MultiHeadAttention(2, 3), values((1, 5, 4), 0)
    first = layer(x[:, :3], x[:, :3], use_causal_mask=True)
    np.testing.assert_allclose(layer(x, x, use_causal_mask=True)[:, :3], first, atol=1e-6)
    assert layer.compute_output_shape([(None, None, 4), (None, 7, 4)]) == (None, None, 4)


# Embedding


def test_ids_stay_exact_even_inside_a_mixed_model():
    class Model(train.Model):
        def __init__(self):
            super().__init__(**HALF)
            self.table = layers.Embedding(3000, 1, weights=[np.arange(3000)[:, None] % 7], **HALF)

        def call(self, inputs):
            return self.table(inputs[:, 0])

    model, x = Model(), np.array([[2049.0], [1.9]], F32)
    assert_same(model(x), np.array([[2049 % 7], [1]], F16))
    gradient = value_and_grad(lambda: model(x).sum(), model.table.embeddings)()[1]
    assert isinstance(gradient, IndexedSlices) and gradient.indices.tolist() == [1, 2049]
    for wrong in (3000, -1, np.nan):
        with pytest.raises(IndexError, match="0 to 2999"):
            model.table([wrong])


def test_masks_pass_through_merges():
    a, b = (layers.Embedding(3, 2, mask_zero=True)(ids) for ids in ([[1, 0, 2]], [[1, 1, 0]]))
    seen = layers.Lambda(lambda x, mask: mask.tolist())
    assert (
        seen(layers.Add()([a, b])) == seen(layers.Concatenate()([a, b])) == [[True, False, False]]
    )
    assert seen(layers.Concatenate(1)([a, np.ones((1, 1, 2))])) == [[True, False, True, True]]


def test_activity_regularization():
    layer = layers.ActivityRegularization(l1=1, l2=2, dtype="mixed_bfloat16")
    assert layer(np.full((2, 1000), -3.0)).dtype == BF16
    assert_same(layer.losses[0], np.float32(21_000))


X = np.ones((2, 4, 3))


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("channels_last", lambda: layers.Conv2D(1, 1, data_format="channels_first")),
        ("padding", lambda: layers.Conv2D(1, 1, padding="causal")),
        ("padding", lambda: layers.LocallyConnected1D(1, 1, padding="same")),
        ("2 of them", lambda: layers.MaxPool2D((1, 2, 3))),
        ("groups", lambda: layers.Conv1D(3, 1, groups=2)),
        ("multiple of 2 channels", lambda: layers.Conv1D(2, 1, groups=2)(X)),
        ("output_padding", lambda: layers.Conv1DTranspose(1, 3, 2, output_padding=2)),
        (
            r"at least \(5,\), got shape \(2, 4, 3\)",
            lambda: layers.Conv1D(1, 3, dilation_rate=2)(X),
        ),
        (r"\(None, None, None, None\), got \(2, 4, 3\)", lambda: layers.MaxPool2D()(X)),
        ("at least", lambda: layers.Cropping1D(2)(X)),
        ("interpolation", lambda: layers.UpSampling2D(interpolation="bicubic")),
        ("fit the shape", lambda: layers.Reshape((5, -1))(X)),
        ("dims", lambda: layers.Permute((0, 1))),
        ("rate", lambda: layers.Dropout(1)),
        ("list of 2", lambda: layers.Subtract()([X] * 3)),
        ("list of several", lambda: layers.Add()(X)),
        ("broadcast", lambda: layers.Add()([X, X[:, :3]])),
        ("only along axis -1", lambda: layers.Concatenate()([X, X[:, :3]])),
        ("equal lengths", lambda: layers.Dot((1, 2))([X, X])),
        ("2 states", lambda: layers.LSTM(2)(X, initial_state=np.ones((2, 2)))),
        ("a mask of shape", lambda: layers.GRU(2)(X, mask=np.ones((2, 3)))),
        ("a mask of shape", lambda: layers.MultiHeadAttention(1, 1)(X, X, attention_mask=X)),
        ("a key of shape", lambda: layers.Attention()([X, X[..., :2]])),
        ("outputs of shape", lambda: layers.Lambda(np.square, (4,))(X)),
    ],
)
def test_errors(text, call):
    with pytest.raises(ValueError, match=text):
        call()


@pytest.mark.parametrize("layer", [layers.Dropout(0.5), layers.Flatten(), layers.Cropping1D(1)])
def test_an_output_can_be_changed_in_place(layer):
    def changed(x):
        y = layer(x)
        y += 1
        return x.sum()

    v = autocast.Variable(X, dtype=F32)
    assert changed(v.numpy()) == value_and_grad(lambda: changed(v * 1), v)()[0] == X.size


def test_a_model_cannot_change_the_data_and_gets_pixels_as_floats():
    def centred(x):
        x -= 128
        return x

    model = train.Sequential([layers.Lambda(centred, input_shape=(1,))])
    for x in (np.array([200, 10], np.uint8), np.array([[200], [10]], F32)):
        assert (model.predict(x, verbose=0).tolist(), x.max()) == ([[72], [-118]], 200)


def test_integers_are_not_rounded_on_their_way_to_a_table():
    ids = np.array([[[2049], [301]]])
    assert (
        layers.Add(**HALF)([ids, ids, -ids]).tolist() == layers.Dropout(0.5, **HALF)(ids).tolist()
    )
    assert layers.GlobalMaxPool1D(**HALF)(layers.Maximum(**HALF)([ids, -ids])).item() == 2049
    with pytest.raises(ValueError, match="as integers"):
        layers.Embedding(3000, 1)(layers.Flatten(**HALF)(ids * 1.0))


def test_masks_of_other_ranks():
    table, seen = (
        layers.Embedding(9, 2, mask_zero=True),
        layers.Lambda(lambda x, mask: mask.tolist()),
    )
    assert seen(layers.Add()([table([[1, 2], [3, 4]]), table([1, 0])])) == [[1, 1], [0, 0]]
    sentences = layers.TimeDistributed(layers.LSTM(3))(table([[[1, 2, 0], [0, 0, 0]]]))
    assert seen(sentences) == [[True, False]]


def test_models_that_zeros_of_a_small_size_do_not_suit():
    long = train.Sequential([layers.InputLayer((None, 1)), layers.Conv1D(2, 400, 160)])
    shifted = [layers.Lambda(lambda x: x - 1), layers.Embedding(5, 2)]
    assert long.output_shape == (None, None, 2)
    assert train.Sequential([layers.InputLayer((1,), dtype="int64"), *shifted]).count_params() == 10
    with pytest.raises(ValueError, match="trial on zeros"):
        train.Sequential([layers.InputLayer((None,)), layers.Reshape((-1, 11))])
