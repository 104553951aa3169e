"""Each error says what to do, and doing that works."""

import numpy as np
import pytest
from support import BF16, F32, assert_same

import autocast
from autocast import layers
from autocast.layers import (
    LSTM,
    BatchNormalization,
    Bidirectional,
    CategoryEncoding,
    Conv1D,
    Dense,
    Discretization,
    Embedding,
    Hashing,
    InputLayer,
    IntegerLookup,
    Lambda,
    Layer,
    MultiHeadAttention,
    Normalization,
    StringLookup,
)
from autocast.train import Sequential

X, IMAGES = np.ones((2, 4, 3), F32), np.ones((2, 4, 4, 3), F32)
STATE, MASK = np.zeros((2, 5), F32), np.ones((2, 4), bool)


def built(layer, x=X):
    layer(x)
    return layer


def pair(**options):
    backward = LSTM(**{"units": 5, "go_backwards": True} | options)
    return Bidirectional(LSTM(5), "sum", backward_layer=backward)(X)


def adapted(layer, data):
    layer.adapt(data)
    return layer


def on_two_replicas(work):
    with (strategy := autocast.distribute.MirroredStrategy(2)).scope():
        return strategy.gather(strategy.run(work), 0)


def declared(batch_size):
    with autocast.distribute.MirroredStrategy(2).scope():
        return Sequential([InputLayer((3,), batch_size)])(X[:, 0])


def with_init(calls_super):
    class Own(Layer):
        def __init__(self):
            if calls_super:
                super().__init__()

    return Own()(X)


def with_weights(layer, weights):
    layer.set_weights(weights)
    return layer(X)


def after_reset(layer):
    layer.reset_states()
    return layer(X)


def weight(shape, initializer=None):
    return Layer().add_weight("w", shape, initializer=initializer)


def words(*tokens, **options):
    return StringLookup(vocabulary=tokens, **options)(["a"])


def tf_idf(weights):
    return words("a", idf_weights=weights, output_mode="tf_idf")


def options_of(cls, *args, x=X):
    return lambda options: cls(*args, **options)(x)


# The advice; a function; an argument that provokes it, and one that follows it; the result's shape.
ADVICE = [
    ("'rank': leave it out", options_of(Dense, 5), {"rank": 1}, {}, (2, 4, 5)),
    ("True or False, got 'no'", lambda x: Dense(5, use_bias=x)(X), "no", False, (2, 4, 5)),
    ("True or False, got 'top'", lambda x: Layer(x)(X), "top", True, X.shape),
    (
        "give an input_shape too",
        lambda x: Dense(5, batch_size=2, input_shape=x)(X),
        None,
        (4, 3),
        (2, 4, 5),
    ),
    (
        "give it alone",
        lambda x: Dense(5, batch_input_shape=X.shape, input_shape=x)(X),
        (3,),
        None,
        (2, 4, 5),
    ),
    ("give one of them", lambda x: Dense(5, input_dim=3, input_shape=x)(X), (4,), None, (2, 4, 5)),
    ("use a multiple of that", declared, 3, 4, (2, 3)),
    ("does not use a mask: leave it out", lambda x: Conv1D(5, 1)(X, mask=x), MASK, None, (2, 4, 5)),
    (r"must call super\(\).__init__", with_init, False, True, X.shape),
    (r"write \(n,\)", weight, 3, (3,), (3,)),
    ("with those lengths of its input known", weight, (None,), (3,), (3,)),
    (
        "use the shape that it is passed",
        lambda f: weight((3,), f),
        lambda *_: np.ones(2),
        np.ones,
        (3,),
    ),
    ("use another initializer", lambda x: weight((3,), x), "identity", "ones", (3,)),
    ("use another initializer", lambda x: weight((3,), x), "orthogonal", "ones", (3,)),
    ("not zero, so give it", lambda n: np.ones(Dense(5).build((2, n)) or n), None, 3, (3,)),
    (
        "call it on a batch",
        lambda f: np.ones(f(Dense(5)).count_params()),
        lambda x: x,
        built,
        (20,),
    ),
    (
        r"arrays of shapes \[\(3, 2\), \(2,\)\]",
        lambda x: with_weights(built(Dense(2)), x),
        [],
        [X[0, :2].T, X[:, 0, 0]],
        (2, 4, 2),
    ),
    (
        "in the order of get_weights",
        lambda n: with_weights(built(Dense(2)), built(Dense(2)).get_weights()[::n]),
        -1,
        1,
        (2, 4, 2),
    ),
    ("reshape them", lambda x: built(Dense(5))(x), X.mT, X.mT.reshape(-1, 3), (8, 5)),
    ("look them up first", lambda x: Dense(5)(x), [["a"]], words("a")[None], (1, 5)),
    ("convert or encode them", layers.activations.relu, X.astype(complex), X, X.shape),
    ("wrap a function in Lambda", lambda x: Sequential([x])(X), np.tanh, Lambda(np.tanh), X.shape),
    (
        "wrap a function in Lambda",
        lambda x: layers.TimeDistributed(x)(X),
        np.tanh,
        Lambda(np.tanh),
        X.shape,
    ),
    (
        "put it first",
        lambda n: Sequential([InputLayer((4, 3)), Dense(5)][::n])(X),
        -1,
        1,
        (2, 4, 5),
    ),
    (
        "give those lengths",
        lambda n: Sequential([InputLayer((n,)), layers.Reshape((-1, 11))])(np.ones((2, 22))),
        None,
        22,
        (2, 2, 11),
    ),
    ("pass it uncalled", lambda x: Lambda(x)(X), np.tanh(X), np.tanh, X.shape),
    ("change its output_shape", lambda x: Lambda(np.tanh, x)(X), (3,), (4, 3), X.shape),
    ("input_dim above the largest id", lambda n: Embedding(n, 5)([3]), 3, 4, (1, 5)),
    (
        "pass them as integers",
        lambda x: Embedding(300, 5)(x),
        autocast.cast([299.0], BF16)[0],
        np.array(299),
        (5,),
    ),
    (
        "layers before this one dtype='float32'",
        lambda x: Embedding(300, 5)(layers.Flatten(dtype=x)([299.0])),
        BF16,
        F32,
        (1, 1, 5),
    ),
    ("use a multiple of 3", lambda n: Conv1D(n, 1, groups=3)(X), 4, 6, (2, 4, 6)),
    ("groups that divides them", lambda n: Conv1D(6, 1, groups=n)(X), 2, 3, (2, 4, 6)),
    (
        "below the strides",
        lambda n: layers.Conv1DTranspose(1, 3, 2, output_padding=n)(X),
        2,
        1,
        (2, 10, 1),
    ),
    (
        "with Permute",
        lambda x: Conv1D(5, 1, data_format=x)(layers.Permute((2, 1))(X)),
        "channels_first",
        None,
        (2, 3, 5),
    ),
    ("pad them", lambda x: Conv1D(1, 5)(x), X, layers.ZeroPadding1D()(X), (2, 2, 1)),
    ("an integer or 2 of them", lambda x: layers.MaxPool2D(x)(IMAGES), (2,), (2, 2), (2, 2, 2, 3)),
    ("a number or a pair", lambda x: layers.Cropping2D(x)(IMAGES), (1,), (1, (0, 1)), (2, 2, 3, 3)),
    ("give the others", lambda x: layers.Reshape(x)(X), (-1, -1), (-1, 6), (2, 2, 6)),
    ("leave the batch axis out", lambda x: layers.Reshape(x)(X), (2, 12), (12,), (2, 12)),
    ("numbers from 1 to 2", lambda x: layers.Permute(x)(X), (1, 0), (2, 1), (2, 3, 4)),
    (r"layer\(\[a, b\]\)", lambda x: layers.Add()(x), X, [X, X], X.shape),
    (
        "reshape, crop or pad",
        lambda x: layers.Add()([X, x]),
        X[:, :2],
        np.pad(X[:, :2], [(0, 0), (1, 1), (0, 0)]),
        X.shape,
    ),
    (
        "None for an input that has none",
        lambda x: layers.Add()([X, X], mask=x),
        [MASK],
        [MASK, None],
        X.shape,
    ),
    ("one for each of two inputs", lambda x: layers.Dot(x)([X, X]), (1,), (1, 1), (2, 3, 3)),
    (
        "'moving_mean_constraint': leave it out",
        options_of(BatchNormalization),
        {"moving_mean_constraint": abs},
        {},
        X.shape,
    ),
    (
        "pass renorm=True",
        lambda x: BatchNormalization(renorm=x, renorm_clipping={"dmax": 1})(X),
        False,
        True,
        X.shape,
    ),
    (
        "pass renorm=True",
        lambda x: BatchNormalization(renorm=x, renorm_momentum=0.5)(X),
        False,
        True,
        X.shape,
    ),
    (
        "synchronized: leave it out",
        lambda x: BatchNormalization(renorm=True, fused=x)(X),
        True,
        None,
        X.shape,
    ),
    (r"axis \(2,\): leave it out", options_of(BatchNormalization), {"fused": True}, {}, X.shape),
    (
        "that return_state gives",
        lambda x: LSTM(5)(X, initial_state=x),
        STATE,
        LSTM(5, return_state=True)(X)[1:],
        (2, 5),
    ),
    ("bring that to this shape", lambda x: LSTM(5)(X, mask=x), MASK.T, MASK, (2, 5)),
    (
        "initial_state: give one",
        lambda x: LSTM(5)([X, STATE, STATE], initial_state=x),
        [STATE] * 2,
        None,
        (2, 5),
    ),
    ("make it with stateful=True", lambda x: after_reset(LSTM(5, stateful=x)), False, True, (2, 5)),
    (
        "return_state and initial_state",
        lambda x: (
            (layer := LSTM(5, return_state=True, stateful=x))
            and on_two_replicas(lambda: layer(X, initial_state=layer(X)[1:])[0])
        ),
        True,
        False,
        (4, 5),
    ),
    (r"pass \[x, x\]", lambda x: layers.Attention()(x), X, [X, X], X.shape),
    (r"write layer\(query, value\)", lambda x: MultiHeadAttention(1, 2)(*x), [X], [X, X], X.shape),
    ("those between", lambda x: MultiHeadAttention(1, 2, attention_axes=x)(X, X), 2, 1, X.shape),
    (
        "leave it out for the default",
        lambda x: MultiHeadAttention(1, 2, attention_axes=x)(X, X),
        (),
        None,
        X.shape,
    ),
    (
        "pass an attention_mask",
        lambda x: MultiHeadAttention(1, 2, attention_axes=1)(IMAGES, IMAGES, **x),
        {"use_causal_mask": True},
        {"attention_mask": np.tri(4)},
        IMAGES.shape,
    ),
    (
        "sparse arrays: leave it out",
        options_of(CategoryEncoding, 3, x=[1]),
        {"sparse": True},
        {},
        (3,),
    ),
    ("give the number of categories", lambda n: CategoryEncoding(n)([1]), None, 3, (3,)),
    ("num_tokens above the largest", lambda n: CategoryEncoding(n)([3]), 3, 4, (4,)),
    (
        "use 'count'",
        lambda x: CategoryEncoding(3, x)([1], count_weights=[2]),
        "multi_hot",
        "count",
        (3,),
    ),
    (
        "in bins with Discretization",
        lambda x: CategoryEncoding(3)(x),
        [0.5],
        Discretization([0])([0.5]),
        (3,),
    ),
    (
        "leave its dtype out",
        lambda x: IntegerLookup(vocabulary=range(200), dtype=x)([1]),
        "int8",
        None,
        (1,),
    ),
    ("give one of them", lambda n: Discretization([0], n)([1]), 2, None, (1,)),
    ("sort them", lambda x: Discretization(x)([1]), [1, 0], [0, 1], (1,)),
    (
        "with num_bins to adapt",
        lambda x: adapted(Discretization(**x), [1, 2])([1]),
        {"bin_boundaries": [0]},
        {"num_bins": 2},
        (1,),
    ),
    ("give some data", lambda x: adapted(Discretization(num_bins=2), x)([1]), [np.nan], [1], (1,)),
    (
        "call its adapt first",
        lambda f: f(Discretization(num_bins=2), [1])([1]),
        lambda x, _: x,
        adapted,
        (1,),
    ),
    ("give the number of bins", lambda n: Hashing(n)([1]), None, 2, (1,)),
    ("one integer or two", lambda x: Hashing(2, salt=x)([1]), (1, 2, 3), (1, 2), (1,)),
    ("convert it first", lambda x: Hashing(2)([x]), 1.5, "1.5", (1,)),
    ("convert it, or fill in", words, 1, "1", (1,)),
    (
        "pass one of its columns",
        lambda x: adapted(StringLookup(), x)(["a"]),
        {"c": ["a"]},
        ["a"],
        (1,),
    ),
    (
        "call its adapt or set_vocabulary",
        lambda f: f(StringLookup(), ["a"])(["a"]),
        lambda x, _: x,
        adapted,
        (1,),
    ),
    (
        "use 'int'",
        lambda x: StringLookup(vocabulary=["a"], invert=True, output_mode=x)([1]),
        "count",
        "int",
        (1,),
    ),
    (
        "give max_tokens",
        lambda n: words("a", pad_to_max_tokens=True, output_mode="count", max_tokens=n),
        None,
        5,
        (5,),
    ),
    (
        "give both, or call adapt",
        lambda x: StringLookup(vocabulary=x, idf_weights=[1], output_mode="tf_idf")(["a"]),
        None,
        ["a"],
        (2,),
    ),
    ("give both or neither", tf_idf, None, [1], (2,)),
    ("give one each", tf_idf, [1, 2], [1], (2,)),
    ("nan: replace it", tf_idf, [np.nan], [1], (2,)),
    (r"sorted\(it\)", lambda x: StringLookup(vocabulary=x)(["a"]), {"a"}, sorted({"a"}), (1,)),
    ("at least one ordinary token", lambda x: words(*x), ["[UNK]"], ["[UNK]", "a"], (1,)),
    ("dict.fromkeys", lambda x: words(*x), "aba", list(dict.fromkeys("aba")), (1,)),
    (
        r"begin it with \['', '\[UNK\]'\]",
        lambda x: words(*x, mask_token=""),
        ["a", ""],
        ["", "[UNK]", "a"],
        (1,),
    ),
    ("raise that", lambda n: words("a", "b", max_tokens=n), 2, 3, (1,)),
    ("such as LSTM", lambda x: Bidirectional(x)(X), Dense(5), LSTM(5), (2, 10)),
    ("pass a new layer", lambda x: Bidirectional(x)(X), built(LSTM(5)), LSTM(5), (2, 10)),
    ("with go_backwards=True", lambda x: pair(go_backwards=x), False, True, (2, 5)),
    ("units=5, .* both the same", lambda x: pair(units=x), 1, 5, (2, 5)),
    ("stateful=False, .* both the same", lambda x: pair(stateful=x), True, False, (2, 5)),
    ("the backward layer's", lambda n: Bidirectional(LSTM(5))(X, [STATE] * n), 2, 4, (2, 10)),
    ("give both, or neither", lambda x: Normalization(mean=0, variance=x)(X), None, 1, X.shape),
    (r"must be in \[0, inf", lambda x: Normalization(mean=0, variance=x)(X), [-1], [1], X.shape),
    ("one for each feature", lambda n: Normalization(-1, [0] * n, 1)(X), 4, 3, X.shape),
    ("without to adapt", lambda x: adapted(Normalization(-1, x, x), X)(X), 1, None, X.shape),
    ("use axis=None", lambda x: adapted(Normalization(x), [1, 2])([1]), -1, None, (1,)),
    ("features alone", lambda x: adapted(Normalization(), [x])(X), (X, X), X, X.shape),
    ("no numbers to adapt", lambda x: adapted(Normalization(), x)(X), X[:0], X, X.shape),
    ("num_oov_indices=1", lambda n: words("b", num_oov_indices=n), 0, 1, (1,)),
]


@pytest.mark.parametrize(
    ("advice", "run", "wrong", "right", "shape"), ADVICE, ids=[row[0] for row in ADVICE]
)
def test_advice(advice, run, wrong, right, shape):
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=advice):
        run(wrong)
    assert run(right).shape == shape


@pytest.mark.parametrize(
    ("advice", "content", "mended", "options"),
    [
        ("remove that line", b"a\n\n\xc3\xa9", b"a\n\xc3\xa9", {}),
        ("save it so", b"a\n\xe9", b"a\n\xc3\xa9", {}),
        ("pass encoding=", b"a\n\xe9", b"a\n\xe9", {"encoding": "latin-1"}),
        ("save it as UTF-8", b"a\0\n\0", b"a\n\xc3\xa9", {}),
    ],
)
def test_advice_on_a_vocabulary_file(advice, content, mended, options, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "words").write_bytes(content)
    with pytest.raises(ValueError, match=advice):
        StringLookup(vocabulary="~/words")
    (tmp_path / "words").write_bytes(mended)
    assert StringLookup(vocabulary="~/words", **options).get_vocabulary(False) == ["a", "é"]


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda **x: Dense(2, **x), "kernel_regularizer", layers.regularizers.L2()),
        (lambda **x: Dense(2, **x), "bias_constraint", abs),
        (lambda **x: Conv1D(2, 2, **x), "padding", "same"),
        (layers.MaxPool1D, "strides", (1,)),
        (lambda **x: LSTM(2, **x), "dropout", 0.5),
        (lambda **x: LSTM(2, **x), "recurrent_regularizer", layers.regularizers.L2()),
    ],
)
def test_a_setting_that_has_been_used_cannot_be_changed(make, name, value):
    old = built(make())
    with pytest.raises(AttributeError, match=f"make a new layer with {name}="):
        setattr(old, name, value)
    new = built(make(**{name: value}))
    new.set_weights(old.get_weights())
    assert getattr(new, name) == value != getattr(old, name)


def test_a_subclass_may_use_the_names_of_settings():
    class Padded(Conv1D):
        def __init__(self):
            super().__init__(1, 1, kernel_initializer="ones")
            self.padding = layers.ZeroPadding1D()

        def call(self, x):
            return super().call(self.padding(x))

    assert_same(Padded()(X)[0, :, 0], np.array([0, 3, 3, 3, 3, 0], F32))
    (dense := Dense(2)).kernel_regularizer = "l2"
    assert len(built(dense).losses) == 1
