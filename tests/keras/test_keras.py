"""autocast against tf_keras, with the same weights. `make test-keras` runs this."""

import operator
import warnings

import catalogue
import numpy as np
import pytest
from catalogue import varied
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import autocast

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # TensorFlow's own, as it is imported
    import oracle
    import tensorflow as tf
    import tf_keras

pytestmark = pytest.mark.filterwarnings("ignore:::(tf_keras|tensorflow).*")


def compare(case):
    for found, expected in zip(catalogue.results(case), oracle.results(case), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=3e-5 * max(1, abs(expected).max()))


@pytest.mark.parametrize("case", catalogue.BASIC + catalogue.VARIED, ids=str)
def test_catalogue(case):
    compare(case)


class Draws:
    def __init__(self, data):
        self.draw = data.draw

    def of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def numbers(self, count, least, most):
        return tuple(self.draw(st.integers(least, most)) for _ in range(count))

    def flags(self, *names):
        return {name: self.draw(st.booleans()) for name in names}

    def image(self, rank, channels=None):
        return (2, *self.numbers(rank, 5, 8), channels or self.of(1, 2, 3))

    def windows(self, rank, dilates=True, square=False):
        """Keras takes strides or dilation, not both."""
        name = self.of("strides", "dilation_rate") if dilates else "strides"
        steps = (
            self.numbers(1, 1, 2) * rank
            if square
            else self.numbers(rank, 1, 2 + (name == "strides"))
        )
        size = self.numbers(rank, 1, 3)
        # With those, Keras's 3D layers start at the second cell, unlike its others.
        is_odd = rank == 3 and any(step - k > 1 for step, k in zip(steps, size, strict=True))
        return {
            "kernel_size": size,
            name: steps,
            "padding": self.of("valid", *["same"] * (not is_odd)),
        }

    def common(self):
        names = [None, *autocast.layers.activations.__all__]
        known = [
            name for name in names if name not in ("silu", "relu6", "leaky_relu", "exponential")
        ]
        return {"activation": self.of(*known), **self.flags("use_bias")}


def conv(d):
    rank = d.of(1, 2, 3)
    options = d.windows(rank, dilates=rank < 3) | d.common()
    groups = d.of(1, 2) if rank < 3 and "strides" in options else 1
    if rank == 1 and d.of(False, True):
        options["padding"] = "causal"
    return varied(f"Conv{rank}D", d.image(rank, 2), filters=4, groups=groups, **options)


def transposed(d):
    rank = d.of(1, 2, 3)
    options = d.windows(rank, dilates=False) | d.common()
    if d.of(False, True):
        options["output_padding"] = [
            d.numbers(1, 0, stride - 1)[0] for stride in options["strides"]
        ]
        pairs = zip(options["kernel_size"], options["output_padding"], strict=True)
        assume(options["padding"] == "valid" or all(k % 2 or extra for k, extra in pairs))
    return varied(f"Conv{rank}DTranspose", d.image(rank), filters=2, **options)


def separable(d):
    name, rank = d.of(("SeparableConv1D", 1), ("SeparableConv2D", 2), ("DepthwiseConv2D", 2))
    options = (
        d.windows(rank, square=True) | d.common() | ({} if "Depth" in name else {"filters": 3})
    )
    return varied(name, d.image(rank), depth_multiplier=d.of(1, 2), **options)


def local(d):
    rank = d.of(1, 2)
    options = d.windows(rank, dilates=False) | d.common() | {"padding": "valid"}
    return varied(f"LocallyConnected{rank}D", d.image(rank), filters=2, **options)


def pooling(d):
    rank = d.of(1, 2, 3)
    options = d.windows(rank, dilates=False)
    options["pool_size"] = options.pop("kernel_size")
    return varied(f"{d.of('MaxPool', 'AveragePooling')}{rank}D", d.image(rank), **options)


def margins(d):
    rank = d.of(1, 2, 3)
    pairs = d.numbers(2, 0, 2) if rank == 1 else tuple(d.numbers(2, 0, 2) for _ in range(rank))
    amount = d.of(pairs, 1, d.numbers(max(rank, 2), 0, 2))
    name, options = d.of(
        ("Cropping", {"cropping": amount}),
        ("ZeroPadding", {"padding": amount}),
        ("UpSampling", {"size": d.numbers(rank, 1, 3) if rank > 1 else 3}),
    )
    if (name, rank) == ("UpSampling", 2):
        options["interpolation"] = d.of("nearest", "bilinear")
    return varied(f"{name}{rank}D", d.image(rank), **options)


def recurrent(d):
    name = d.of("SimpleRNN", "GRU", "LSTM")
    options = d.flags("use_bias", "return_sequences", "return_state", "go_backwards")
    options |= {"activation": d.of("tanh", "relu")} | (
        d.flags("reset_after") if name == "GRU" else {}
    )
    states = [(4, 3)] * (1 + (name == "LSTM")) * d.of(0, 1)
    return varied(name, (4, d.of(2, 5), 2), *states, units=3, masked=d.of((), (0,)), **options)


def bidirectional(d):
    names = d.of("SimpleRNN", "GRU", "LSTM"), d.of(None, "GRU")
    options = d.flags("use_bias", "return_sequences", "return_state")
    options |= {"merge_mode": d.of("concat", "sum", "mul", "ave", None)}
    options |= {"backward_layer": names[1]} if names[1] else d.flags("go_backwards")
    # Keras gives half of the states to each direction.
    count = 2 if names[0] != "LSTM" else 0 if names[1] else 4
    shapes = (4, d.of(2, 5), 2), *[(4, 3)] * count * d.of(0, 1)
    masked = d.of((), (0,))
    return varied("Bidirectional", *shapes, layer=names[0], units=3, masked=masked, **options)


def conv_lstm(d):
    options = d.windows(2) | d.flags("use_bias", "return_sequences", "return_state", "go_backwards")
    return varied("ConvLSTM2D", (2, 3, *d.image(2)[1:]), filters=2, **options)


def attention(d):
    name, causal = d.of("Attention", "AdditiveAttention", "MultiHeadAttention"), d.of(False, True)
    shapes = [(4, 4, 3), *[(4, d.of(4, 5), 3)] * d.of(1, 2)]
    options, masks = d.flags("use_scale"), [(), (0,), (1,), (0, 1)]
    if name == "MultiHeadAttention":
        options = {"num_heads": d.of(1, 3), "key_dim": 2, "value_dim": d.of(None, 4)}
        options |= {"output_shape": d.of(None, 5, (2, 2)), **d.flags("use_bias")}
    elif name == "Attention":
        options["score_mode"] = d.of("dot", "concat")
    # Where no key is left, Keras's gradient is not that of its output.
    masked = () if causal else d.of(*masks[:: 1 + (name == "MultiHeadAttention")])
    call = {"use_causal_mask": causal, **d.flags("return_attention_scores")}
    return varied(name, *shapes, call=call, masked=masked, **options)


def normalization(d):
    options = {
        "axis": d.of(-1, 1, [1, 2]),
        "epsilon": d.of(1e-3, 0.1),
        **d.flags("center", "scale"),
    }
    if d.of(False, True):
        return varied("LayerNormalization", d.image(d.of(1, 2), 3), **options)
    options |= {"momentum": 0.7, "renorm": d.of(False, True) and options["axis"] == -1}
    return varied("BatchNormalization", d.image(d.of(1, 2, 3)), call=d.flags("training"), **options)


def merging(d):
    name = d.of("Add", "Multiply", "Average", "Maximum", "Minimum", "Concatenate", "Dot")
    if name == "Dot":
        shapes = [(2, *[3] * d.of(1, 2, 3)) for _ in range(2)]
        axes = [d.of(-1, *range(1, len(shape))) for shape in shapes]
        return varied(name, *shapes, axes=axes, **d.flags("normalize"))
    if name == "Concatenate":
        return varied(name, *[(2, 3, 4)] * d.of(2, 3), axis=d.of(1, -1))
    return varied(name, *(d.of((2, 3, 4), (2, 4), (2, 3, 1)) for _ in range(d.of(2, 3))))


FAMILIES = [conv, transposed, separable, local, pooling, margins, recurrent, conv_lstm, attention]


@pytest.mark.parametrize("family", [*FAMILIES, bidirectional, normalization, merging])
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_drawn_arguments(family, data):
    compare(family(Draws(data)))


@pytest.mark.parametrize("axis", [-1, None, 1, (2, 1)])
@pytest.mark.parametrize("invert", [False, True])
def test_adapted_normalization(axis, invert):
    x = (5 + 3 * catalogue.values((70, 3, 2), 0)).astype("f4")
    ours, theirs, mine, yours = (
        library.Normalization(axis, invert=invert)
        for library in [autocast.layers, tf_keras.layers] * 2
    )
    for adapted, other in ((ours, yours), (theirs, mine)):
        adapted.adapt(x)
        other.build(x.shape)
        other.set_weights(adapted.get_weights())
    pairs = [(ours.mean, theirs.mean), (ours.variance, theirs.variance)]
    pairs += zip(ours.get_weights(), theirs.get_weights(), strict=True)
    for found, expected in pairs + [(layer(x), theirs(x)) for layer in (ours, mine, yours)]:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


WORDS = st.sampled_from(["", "a", "b", "B", "é", "the", "[UNK]", "long" * 20])


@given(data=st.data(), is_text=st.booleans())
def test_lookups(data, is_text):
    d, tokens = Draws(data), WORDS if is_text else st.integers(-3, 9)
    corpus, x = (d.draw(st.lists(st.tuples(*[tokens] * 3), min_size=n, max_size=9)) for n in (3, 1))
    assume(len(set(np.ravel(corpus))) > 2)
    options = {
        "output_mode": d.of("int", "multi_hot", "count", "tf_idf"),
        "num_oov_indices": d.of(1, 3),
        "mask_token": d.of(None, "" if is_text else 0),
        "max_tokens": d.of(None, 6),
    }
    name, found = "StringLookup" if is_text else "IntegerLookup", []
    for library in (autocast.layers, tf_keras.layers):
        layer = getattr(library, name)(**options)
        layer.adapt(np.array(corpus), batch_size=1)  # Keras's tf_idf fails on larger batches
        found.append((layer.get_vocabulary(), np.asarray(layer(np.array(x)))))
    assert found[0][0] == found[1][0]
    np.testing.assert_allclose(found[0][1], found[1][1], rtol=1e-6, strict=True)


@given(
    x=st.lists(st.text(st.characters(codec="utf-8", min_codepoint=1)), min_size=1)
    | st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1),
    salt=st.sampled_from([None, 7, [1, 2**40]]),
    bins=st.integers(1, 10**6),
    masks=st.booleans(),
)
def test_hashing(x, salt, bins, masks):
    options = {"num_bins": bins, "salt": salt, "mask_value": x[0] if masks else None}
    expected = tf_keras.layers.Hashing(**options)(np.array(x))
    assert autocast.layers.Hashing(**options)(x).tolist() == expected.numpy().tolist()


@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop", "adam", "adamw"])
def test_a_model_trains_as_it_does_in_keras(optimizer):
    def model(models, layers):
        stack = [
            layers.Embedding(9, 4, mask_zero=True, input_length=5),
            layers.GRU(3, return_sequences=True, kernel_regularizer="l2"),
            layers.GlobalAveragePooling1D(),
            layers.BatchNormalization(),
            layers.Dense(3, "softmax", kernel_constraint="unit_norm"),
        ]
        made = models.Sequential(stack)
        made.compile(optimizer, "sparse_categorical_crossentropy", ["accuracy"])
        return made

    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 9, (30, 5)), rng.integers(0, 3, 30)
    ours, theirs = model(autocast.train, autocast.layers), model(tf_keras, tf_keras.layers)
    ours.set_weights(theirs.get_weights())
    found, expected = (
        [
            *m.fit(x, y, 8, 2, 0, shuffle=False, validation_split=0.2).history.values(),
            *m.get_weights(),
        ]
        for m in (ours, theirs)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, tf.convert_to_tensor(b), atol=2e-4)


RNG = np.random.default_rng(0)
LOGITS, WEIGHTS = RNG.normal(size=(40, 4)).astype("f4") * 2, RNG.random(40).astype("f4")
LABELS, P = RNG.integers(0, 4, 40), tf.nn.softmax(LOGITS).numpy()
ONE_HOT = np.eye(4, dtype="f4")[LABELS]
VOCABULARY = np.eye(40, 50_257, dtype="f4")


@pytest.mark.parametrize(
    ("name", "options", "y_true", "y_pred"),
    [
        *(
            (f"losses.{name}", {}, ONE_HOT, LOGITS)
            for name in ("Huber", "Hinge", "CosineSimilarity")
        ),
        ("losses.Hinge", {}, 2 * ONE_HOT - 1, LOGITS),
        ("losses.KLDivergence", {}, ONE_HOT, P),
        ("losses.BinaryCrossentropy", {"label_smoothing": 0.1}, ONE_HOT, P),
        ("losses.CategoricalCrossentropy", {}, ONE_HOT, 3 * P),
        ("losses.CategoricalCrossentropy", {}, VOCABULARY, VOCABULARY),
        ("losses.CategoricalCrossentropy", {}, VOCABULARY, VOCABULARY[::-1]),
        ("losses.SparseCategoricalCrossentropy", {"ignore_class": 2}, LABELS, P),
        *(
            (f"metrics.{name}", {}, ONE_HOT, P)
            for name in ("Precision", "Recall", "BinaryAccuracy")
        ),
        ("metrics.CategoricalAccuracy", {}, ONE_HOT, P),
        ("metrics.SparseTopKCategoricalAccuracy", {"k": 2}, LABELS, P),
        ("metrics.AUC", {"num_thresholds": 1000}, ONE_HOT, P.round(2)),
    ],
)
def test_losses_and_metrics(name, options, y_true, y_pred):
    weights = WEIGHTS[:, None]
    found, expected = (
        operator.attrgetter(name)(library)(**options)(y_true, y_pred, sample_weight=weights)
        for library in (autocast.train, tf_keras)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("kind", ["Binary", "Categorical", "SparseCategorical"])
def test_from_logits_after_an_activation(kind, activation):
    y_true = LABELS if "Sparse" in kind else ONE_HOT
    found, expected = (
        getattr(losses, f"{kind}Crossentropy")(True)(y_true, layers.Activation(activation)(LOGITS))
        for losses, layers in [
            (autocast.train.losses, autocast.layers),
            (tf_keras.losses, tf_keras.layers),
        ]
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "y_true", "y_pred", "here", "in_keras"),
    [
        ("losses.Hinge", [[0.0], [1], [-1]], [[0.5]] * 3, 3.5 / 3, 1),
        ("losses.SparseCategoricalCrossentropy", [0], VOCABULARY[:1], 0, 0.005),
        ("metrics.SparseCategoricalAccuracy", [0], [[0.25] * 4], 0.25, 1),
        ("metrics.SparseTopKCategoricalAccuracy", [9], [[0.1] * 10], 0.5, 1),
        ("metrics.AUC", [0, 0, 1, 1], [1e-4, 2e-4, 3e-3, 4e-3], 1, 0.5),
    ],
)
def test_the_listed_differences(name, y_true, y_pred, here, in_keras):
    for library, expected in ((autocast.train, here), (tf_keras, in_keras)):
        found = operator.attrgetter(name)(library)()(np.array(y_true), np.array(y_pred, "f4"))
        assert float(found) == pytest.approx(expected, abs=1e-4)
