"""Inputs are rounded by the first layer that computes narrow, and no sooner."""

import functools

import numpy as np
import pytest
from support import BF16, F16, F32, F64, assert_same, astype

import autocast
from autocast import layers, train
from autocast.layers import Dense, Layer, activations

CLOSE = np.arange(2000, 2004, dtype=F32)[None]  # which bfloat16 cannot tell apart
LARGE = np.array([[60000, 70000, 80000, 90000]], F32)  # which overflow float16
POLICIES = [("mixed_bfloat16", CLOSE, BF16), ("mixed_float16", LARGE, F16)]
on_policies = pytest.mark.parametrize(("policy", "x", "dtype"), POLICIES, ids=["close", "large"])


@pytest.fixture(autouse=True)
def _reset_policy():
    yield
    autocast.set_global_policy(None)


def standardized(x):
    x = x.astype(F64)
    return (x - x.mean()) / np.sqrt(x.var() + 1e-3)


def softmax(x):
    weights = np.exp(x.astype(F64) - x.max())
    return weights / weights.sum()


@on_policies
@pytest.mark.parametrize("given", [F32, F64, np.int32])
def test_layers_that_compute_wide_take_their_inputs_wide(policy, x, dtype, given):
    autocast.set_global_policy(policy)
    norm, column = layers.BatchNormalization(momentum=0), x.T.astype(given)
    x, low = x.astype(given), x.min()
    for found, expected in [
        (layers.LayerNormalization()(x), standardized(x)),
        (norm(column, training=True), standardized(column)),
        (norm(column), standardized(column)),
        (layers.Softmax()(x), softmax(x)),
        (layers.Activation("softmax")(x), softmax(x)),
        (layers.Activation(lambda x: x - low)(x), x - low),
        (layers.ReLU(max_value=6)(x), np.full(x.shape, 6)),
        (layers.LeakyReLU(0.3)(-x), -0.3 * x),
        (layers.Subtract()([x, np.full(x.shape, low)]), x - low),
        (layers.Average()([x, np.full(x.shape, -low)]), (x - low) / 2),
        (layers.GlobalAveragePooling1D()(np.stack([x, 2 - x], 1)), np.ones(x.shape)),
        (layers.AveragePooling1D()(np.stack([x, 2 - x], 1)), np.ones((1, *x.shape))),
        (layers.Dot(1, normalize=True)([x, x]), [[1]]),
    ]:
        assert_same(found, astype(expected, dtype))


class Chain(Layer):
    """Calls its layers in turn, and keeps the dtype that its call saw."""

    def __init__(self, *parts):
        super().__init__()
        self.parts = parts

    def call(self, x):
        self.seen = x.dtype
        for part in self.parts:
            x = part(x)
        return x


class ChainModel(Chain, train.Model):
    pass


class Late(Layer):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def build(self, input_shape):
        self.inner = self.make()

    def call(self, x):
        return self.inner(x)


def halves():
    return layers.Lambda(lambda x: [x[:, :2], x[:, 2:]])


ON_THE_WAY = {
    "nothing": list,
    "Flatten": lambda: [layers.Flatten()],
    "Dropout": lambda: [layers.Dropout(0.5), layers.GaussianNoise(1.0)],
    "Lambda": lambda: [layers.Lambda(lambda x: x + np.zeros(4, F32))],
    "Concatenate": lambda: [halves(), layers.Concatenate()],
    "Add": lambda: [layers.Lambda(lambda x: [autocast.cast(0 * x, BF16), x, 0 * x]), layers.Add()],
    "Masking": lambda: [layers.Masking(), layers.ActivityRegularization(1.0)],
    "images": lambda: [
        layers.Reshape((4, 1)),
        layers.ZeroPadding1D(),
        layers.Cropping1D(),
        layers.UpSampling1D(),
        layers.MaxPool1D(),
        layers.Permute((2, 1)),
        layers.GlobalAveragePooling1D(),
    ],
    "TimeDistributed": lambda: [
        layers.RepeatVector(1),
        layers.TimeDistributed(layers.Flatten()),
        layers.Flatten(),
    ],
    "Sequential": lambda: [layers.Flatten(), train.Sequential([layers.Flatten()])],
}
HOLDERS = {
    "Sequential": train.Sequential,
    "Layer": lambda parts: Chain(*parts),
    "Model": lambda parts: ChainModel(*parts),
    "nested": lambda parts: ChainModel(train.Sequential([*parts[:-1], Chain(parts[-1])])),
}


@on_policies
@pytest.mark.parametrize("way", ON_THE_WAY)
@pytest.mark.parametrize("holder", HOLDERS)
def test_values_reach_a_wide_layer_unrounded(holder, way, policy, x, dtype):
    autocast.set_global_policy(policy)
    norm = HOLDERS[holder]([*ON_THE_WAY[way](), layers.LayerNormalization()])
    assert_same(norm(x), astype(standardized(x), dtype))
    head = Dense(4, kernel_initializer="identity", dtype="float32")
    assert_same(HOLDERS[holder]([*ON_THE_WAY[way](), head])(x.astype(F64)), x)


def test_a_year_reaches_a_float32_layer_in_a_subclassed_model():
    class Net(train.Model):
        def __init__(self):
            super().__init__()
            self.year = Dense(1, kernel_initializer="ones", dtype="float32")
            self.rest, self.join = Dense(1), layers.Concatenate()

        def call(self, x):
            return (
                self.year(x[:, :1]),
                self.rest(x[:, 1:]),
                self.join([x.astype(int), self.rest(x[:, 1:])]),
            )

    autocast.set_global_policy("mixed_bfloat16")
    year, rest, joined = Net()(np.array([[2019.0, 1]]))
    assert (year.item(), year.dtype, rest.dtype, joined[0, 0]) == (2019, F32, BF16, 2019)


def test_float64_and_ids_reach_the_layers_that_take_them():
    autocast.set_global_policy("mixed_bfloat16")
    x = np.array([[1 + 2**-40]])
    assert_same(ChainModel(layers.Flatten(), layers.Flatten(dtype="float64"))(x), x)
    table = layers.Embedding(
        2004, 1, embeddings_initializer=lambda *_: np.arange(2004)[:, None] % 4
    )
    assert train.Sequential([layers.Flatten(), table])(CLOSE).ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ChainModel(Late(lambda: Late(layers.LayerNormalization))),
        lambda: train.Sequential([layers.Flatten(), Late(layers.LayerNormalization)]),
    ],
)
@on_policies
def test_a_wide_layer_that_the_first_call_makes(make, policy, x, dtype):
    autocast.set_global_policy(policy)
    model = make()
    for _ in range(2):
        assert_same(model(x), astype(standardized(x), dtype))


def test_a_wide_layer_in_a_closure():
    autocast.set_global_policy("mixed_bfloat16")
    norm = layers.LayerNormalization()
    assert_same(layers.Lambda(lambda x: norm(x))(CLOSE), astype(standardized(CLOSE), BF16))


def test_a_write_to_a_rounded_input_is_not_lost():
    autocast.set_global_policy("mixed_bfloat16")
    wide = layers.Activation(None, dtype="float32")

    def cleared(x):
        x[...] = 0
        return wide(x)

    assert not layers.Lambda(cleared)(CLOSE).any()


def test_with_no_wide_layer_ahead_inputs_are_rounded_at_once():
    autocast.set_global_policy("mixed_bfloat16")
    seen = []
    spy = layers.Lambda(lambda x: seen.append(x.dtype) or x)
    chain = Chain(layers.Flatten(), spy, Dense(2))
    train.Sequential([chain, layers.LayerNormalization()])(CLOSE)
    train.Sequential([spy, Dense(2), layers.LayerNormalization()])(CLOSE)
    last = train.Sequential([Dense(2, dtype="float32"), spy])(CLOSE)
    assert [chain.seen, *seen, last.dtype] == [BF16] * 5


@pytest.mark.parametrize(
    "cls", [Dense, functools.partial(layers.Conv1D, kernel_size=1), layers.GRU]
)
def test_an_activation_that_is_a_layer_leaves_the_product_narrow(cls):
    autocast.set_global_policy("mixed_bfloat16")
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    layer = cls(2, activation=layers.ReLU())
    assert_same(layer(x), layer(autocast.cast(x, BF16)))
    assert layer(x).dtype == BF16


def test_a_subclass_of_a_built_in_layer_may_hold_wide_layers():
    class Normed(Dense):
        def __init__(self, first):
            super().__init__(1, kernel_initializer="ones")
            self.first = first

        def call(self, x):
            return abs(self.first(x))[0].reshape(1, 4) @ self.kernel

    autocast.set_global_policy("mixed_bfloat16")
    table = layers.Embedding(
        2004, 1, embeddings_initializer=lambda *_: np.arange(2004)[:, None] % 4
    )
    assert Normed(table)(CLOSE) == 6
    expected = abs(astype(standardized(CLOSE), BF16).astype(F64)).sum(1, keepdims=True)
    assert_same(Normed(layers.LayerNormalization())(CLOSE), astype(expected, BF16))


def test_a_float32_layers_output_is_not_rounded_by_the_layer_around_it():
    autocast.set_global_policy("mixed_bfloat16")
    head = Dense(4, kernel_initializer="identity", dtype="float32")
    assert_same(layers.Lambda(lambda x: head(0 * x + CLOSE))(CLOSE), CLOSE)


@on_policies
def test_gradients_are_those_of_the_unrounded_inputs(policy, x, dtype):
    def gradient(policy):
        autocast.set_global_policy(policy)
        model, v = ChainModel(layers.Flatten(), layers.LayerNormalization()), autocast.Variable(x)
        return autocast.value_and_grad(lambda: model(v)[0, 0], v)()[1]

    assert_same(gradient(policy), gradient("float32"))


def ending_in(name):
    function = getattr(activations, name)
    wide = {"kernel_initializer": lambda shape, _: np.eye(2).reshape(shape)}
    return [
        lambda: [layers.Activation(name)],
        lambda: [layers.Activation(lambda x: function(x))],
        lambda: [layers.Lambda(function)],
        lambda: [Dense(2, function, **wide)],
        lambda: [layers.Conv1D(2, 1, activation=name, **wide)],
        lambda: [layers.TimeDistributed(Dense(2, name, **wide))],
        lambda: [Chain(train.Sequential([layers.Activation(name)]), layers.Dropout(0.5))],
        lambda: [layers.Activation(name), layers.Flatten(), layers.Reshape((1, 2))],
        lambda: [layers.Activation(name, dtype="float32"), layers.Activation(None)],
        lambda: [layers.Lambda(lambda x: function(x + np.zeros(2, F32)))],
    ]


SOFTMAXES = [
    *ending_in("softmax"),
    lambda: [layers.Softmax(2)],
    lambda: [layers.Lambda(lambda x: layers.Softmax()(x, mask=[True, True]))],
]


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize(
    ("make", "loss", "target", "expected"),
    [(x, "categorical_crossentropy", [1, 0], 60) for x in SOFTMAXES]
    + [(x, "binary_crossentropy", [1, 0], 30) for x in ending_in("sigmoid")],
)
def test_a_loss_finds_the_logits(make, loss, target, expected, policy):
    """From the probabilities, which are clipped at 1e-7, it would be about 16."""
    autocast.set_global_policy(policy)
    y = train.Sequential(make())(np.array([[[-30, 30]]], F32))
    assert getattr(train.losses, loss)([[target]], y).item() == pytest.approx(expected)
