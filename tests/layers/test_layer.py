"""The base class: policies, weights, losses, masks and building."""

import numpy as np
import pytest
from support import BF16, COPIERS, F16, F32, F64, assert_same, in_threads, plain

import autocast
from autocast import AutoCastVariable, Variable, layers, train
from autocast.layers import Dense, Layer, initializers


class Spy(Layer):
    """Has one weight, and keeps what `look` finds during its call."""

    def __init__(self, look=lambda self, x, **_: x, **options):
        super().__init__(**options)
        self.look, self.w = look, self.add_weight("w", (), initializer="ones", regularizer="l2")

    def call(self, inputs, *args, **kwargs):
        self.seen = self.look(self, inputs, *args, **kwargs)
        return inputs


def seen(look, inputs=1.0, *args, **options):
    layer = Spy(look, **{"dtype": "mixed_float16"} | options)
    layer(inputs, *args)
    return layer.seen


def test_the_policy_is_fixed_when_the_layer_is_made():
    autocast.set_global_policy("mixed_bfloat16")
    try:
        layer, wide = Dense(1), Dense(1, dtype=np.float64)
    finally:
        autocast.set_global_policy(None)
    assert (layer.dtype, layer.variable_dtype, layer.compute_dtype) == (F32, F32, BF16)
    assert (layer(np.ones((1, 2))).dtype, wide(np.ones((1, 2), int)).dtype) == (BF16, F64)
    assert Dense(1, dtype=autocast.Policy("mixed_float16")).dtype_policy.name == "mixed_float16"


def test_only_the_floats_of_the_first_argument_are_cast():
    def dtypes(self, x, other, **_):
        return [plain(leaf).dtype for leaf in (*x["floats"], *x["others"], other)]

    inputs = {
        "floats": (np.ones(1), 1.5, Variable(1.0), np.float32(1)),
        "others": (np.ones(1, np.int32), True),
    }
    assert seen(dtypes, inputs, np.ones(1)) == [F16] * 4 + [np.int32, bool, F64]
    assert seen(dtypes, inputs, np.ones(1), dtype="int32")[0] == F64
    assert seen(lambda s, x, **_: (x.dtype, s.w.cast_dtype), np.ones(1), autocast=False) == (
        F64,
        F16,
    )
    assert type(seen(lambda s, x, **_: x, np.ones(1, F16))) is autocast.Array


class Positions(Layer):
    """Mixes in a plain float32 array, which makes the sum float32."""

    supports_masking = True

    def call(self, inputs):
        return {"sum": inputs + np.full(inputs.shape, 2**-11 + 2**-20, F32), "ids": np.arange(2)}


def test_a_float32_output_is_rounded_to_the_compute_dtype():
    layer, x = Positions(dtype="mixed_float16"), Variable(np.ones((1, 2), F32))
    outputs = layer(x)
    assert_same(outputs["sum"], np.full((1, 2), 1 + 2**-10, F16))  # rounded once
    assert_same(outputs["ids"], np.arange(2))

    def loss():
        y = layer(x)["sum"]
        assert y.dtype == F16
        return y.sum()

    assert_same(autocast.value_and_grad(loss, x)()[1], np.ones((1, 2), F32))
    masked = layer(layers.Masking(dtype="mixed_float16")(np.array([[[1.0], [0]]])))["sum"]
    assert seen(lambda s, x, mask, **_: mask.tolist(), masked) == [[True, False]]


def test_which_outputs_stay_float32():
    class Scaled(train.Model):
        def call(self, inputs):
            return inputs * np.ones(2, F32)

    def around(function):
        return layers.Lambda(function, dtype="mixed_float16")

    x, head = np.ones((1, 2), F16), Dense(2, dtype="float32")
    assert around(lambda x: x.astype(F32) * x)(x).dtype == F16
    assert around(lambda x: x.astype(F32) / 3)(x).dtype == F32
    assert around(lambda x: np.matmul(x, x.T, dtype=F32))(x).dtype == F32
    assert around(lambda x: x.sum(dtype=F32))(x).dtype == F32
    assert around(around(lambda x: 2 * head(x)))(x).dtype == F32
    assert Scaled(dtype="mixed_float16")(x).dtype == F32


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
def test_narrow_dtypes_are_handed_out_as_formats(policy):
    given = []

    def initializer(shape, dtype):
        given.append(dtype)
        return initializers.Ones()(shape, dtype)

    layer = Spy(lambda self, x, **_: given.append(self.compute_dtype), dtype=policy)
    given += [layer.compute_dtype, layer.add_weight("v", (2,), BF16, initializer).dtype]
    given += [train.metrics.Mean().add_weight("v", (2,), initializer, BF16).dtype]
    given += [layer.dtype, layer.variable_dtype] * (policy == "bfloat16")
    given += [initializer((2,), layer.compute_dtype).dtype]
    autocast.audit(layer, np.ones(2), dtype=BF16)
    assert {type(x) for x in given if x != F32} == {autocast.Format}
    assert sum(x == F32 for x in given) == 1  # in the audit's float32 run


def test_a_layer_takes_narrow_masks_and_lists():
    x, mask = np.ones((1, 2, 2)), autocast.cast(np.array([[1.0, 0]]), BF16)
    assert_same(layers.Softmax()(x[0], mask=mask), np.array([[1, 0]] * 2, F32))
    attention = layers.MultiHeadAttention(1, 2)
    assert_same(attention(x, x, attention_mask=mask), attention(x, x, attention_mask=mask != 0))
    bins = layers.Discretization(num_bins=2)
    bins.adapt([[*mask[0]], [*mask[0]]])
    assert bins.bin_boundaries == [0] and bins(mask).tolist() == [[1, 1]]
    assert train.losses.mean_squared_error([1, 1], [*mask[0]]) == 0.5


def test_which_weights_are_wrapped():
    def wrapped(policy, **options):
        return isinstance(Layer(dtype=policy).add_weight("w", (2,), **options), AutoCastVariable)

    mixed = "mixed_float16"
    assert wrapped(mixed) and wrapped(mixed, trainable=False) and wrapped(mixed, dtype="float64")
    for options in ({"autocast": False}, {"experimental_autocast": False}, {"dtype": "int32"}):
        assert not wrapped(mixed, **options)
    assert not wrapped("float16") and not wrapped("float32")
    assert Layer(dtype="float16").add_weight().dtype == F16


def test_a_nested_layer_has_its_own_scope():
    inner = Spy(lambda self, x, **_: (x.dtype, autocast.current_dtype()))

    def look(self, x, **_):
        return inner(x).dtype, self.w.cast_dtype, self.get_weights()[0].dtype, self.losses[0].dtype

    assert seen(look) == (F32, F16, F32, F32)
    assert inner.seen == (F32, F32)


def test_training_reaches_the_layers_within():
    inner = Spy(lambda self, x, training, mask: training)
    outer = Spy(lambda self, x, **_: inner(x))
    for given, expected in (({}, False), ({"training": True}, True)):
        outer(1.0, **given)
        assert inner.seen is expected

    class Positional(Layer):
        def call(self, x, training=None):
            return training

    assert (Positional()(1.0, True), Positional()(1.0)) == (True, False)


def test_losses_are_float32_and_those_of_the_last_call():
    layer = Dense(
        1,
        use_bias=False,
        kernel_initializer=initializers.Constant(300),
        kernel_regularizer=layers.regularizers.L2(1),
        activity_regularizer=lambda y: np.sum(y * y),
        dtype="mixed_float16",
    )
    model = train.Sequential([layer])
    for x in (1, 2):
        model(np.full((4, 1), x))
        assert [(x.dtype, x) for x in model.losses] == [(F32, 90_000 * x * x), (F32, 90_000)]

    def job(x):
        return lambda: {
            float(model(np.full((1, 1), x)) is None or model.losses[0]) for _ in range(50)
        }

    assert in_threads(job(1), job(2)) == [{90_000}, {360_000}]


def test_weights_are_found_once_and_in_order():
    class Block(Layer):
        def __init__(self):
            super().__init__()
            self.count = self.add_weight("count", trainable=False)
            self.parts = {"a": [layers.BatchNormalization(name="norm"), Dense(2, name="dense")]}
            self.again, self.own, self.parts["a"][1].parent = (
                self.parts["a"][1],
                Variable(1.0),
                self,
            )

        def call(self, x):
            return self.again(self.parts["a"][0](x))

    block = Block()
    block(np.ones((1, 3)))
    trainable = "Variable gamma beta kernel bias".split()
    names = [*trainable, "count", "moving_mean", "moving_variance"]
    assert [v.name.split(".")[-1] for v in block.weights] == names
    assert (len(block.trainable_variables), block.count_params()) == (5, 22)
    block.trainable = False
    assert (block.trainable_weights, block.again.trainable) == ([], False)


def test_set_weights_widens_and_is_all_or_nothing():
    layer = Dense(2, dtype="mixed_bfloat16")
    with pytest.raises(ValueError, match="not built"):
        layer.set_weights([np.ones((3, 2)), np.ones(2)])
    layer.build((None, 3))
    layer.set_weights(autocast.cast([np.ones((3, 2)), np.ones(2)], BF16))
    for wrong in ([np.zeros((3, 2))], [np.zeros((3, 2)), np.zeros(3)]):
        with pytest.raises(ValueError, match=r"\(2,\)"):
            layer.set_weights(wrong)
    assert_same(layer.get_weights()[0], np.ones((3, 2), F32))


def test_a_layer_is_built_once_and_a_failed_build_leaves_nothing():
    class Fussy(Dense):
        def build(self, input_shape):
            super().build(input_shape)
            if input_shape[-1] == 1:
                raise KeyError

    layer = Fussy(2)
    with pytest.raises(KeyError):
        layer(np.ones((1, 1)))
    assert (layer.built, layer.weights) == (False, [])
    in_threads(*[lambda: layer(np.ones((1, 3)))] * 4)
    layer.build((None, 3))
    assert len(layer.weights) == 2
    assert layer.compute_output_shape((None, None, 3)) == (None, None, 2)


@pytest.mark.parametrize("copier", COPIERS[1:])
def test_copies_are_independent(copier):
    layer = Dense(2, "relu", kernel_regularizer="l1", kernel_constraint="unit_norm", dtype="bf16")
    expected = layer(np.ones((1, 3)))
    twin = copier(layer)
    layer.kernel.assign(np.zeros((3, 2)))
    assert_same(twin(np.ones((1, 3))), expected)
    assert twin.losses[0] > 0


def test_masks_go_from_layer_to_layer_and_never_onto_the_callers_array():
    x = np.array([[[1e-9], [0], [2]]])
    spy = Spy(lambda self, x, training, mask: mask)
    stack = [layers.Masking(), Dense(2), layers.TimeDistributed(Dense(1)), spy]
    y = x
    for layer in stack:
        y = layer(y)
    assert spy.seen.tolist() == [[True, False, True]]
    assert layers.Masking(dtype="mixed_float16").compute_mask(x).tolist() == spy.seen.tolist()
    layers.Activation(None, dtype="float64")(x, mask=[[True] * 3])
    spy(x)
    assert spy.seen is None


def test_errors():
    class Forgetful(Layer):
        def __init__(self):
            pass

    dense = Dense(2, name="top")
    dense(np.ones((1, 3)))
    for error, text, call in [
        (
            ValueError,
            r"'top' expects inputs of shape \(\.\.\., 3\), got \(1, 4\)",
            lambda: dense(np.ones((1, 4))),
        ),
        (ValueError, "'top' expects", lambda: dense([np.ones((1, 3))] * 2)),
        (TypeError, "expected numbers", lambda: dense([["a", "b", "c"]])),
        (TypeError, "'lora_rank'", lambda: Dense(2, lora_rank=2)),
        (ValueError, "units", lambda: Dense(0)),
        (TypeError, "units", lambda: Dense(2.5)),
        (ValueError, "no activation named 'rleu'", lambda: Dense(2, "rleu")),
        (ValueError, "one line", lambda: Dense(2, name="a\nb")),
        (ValueError, "known", lambda: Dense(2).build((None, None))),
        (RuntimeError, "super", lambda: Forgetful()(1.0)),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("glorot_uniform", 2 / 2700),
        ("glorot_normal", 2 / 2700),
        ("he_uniform", 2 / 900),
        ("he_normal", 2 / 900),
        ("lecun_uniform", 1 / 900),
        ("LecunNormal", 1 / 900),
        ("orthogonal", 1 / 900),
        ("random_normal", 0.05**2),
        ("random_uniform", 0.05**2 / 3),
        ("truncated_normal", 0.044**2),
    ],
)
def test_initializers(name, variance):
    def make():
        np.random.seed(0)  # noqa: NPY002
        return Layer().add_weight("w", (3, 3, 100, 200), initializer=name).numpy()

    assert make().var() == pytest.approx(variance, rel=0.02)
    assert_same(make(), make())


def test_constraints():
    w = np.array([[3, -0.3], [4, 0.4]], F32)
    for constraint, expected in [
        (layers.constraints.MaxNorm(1), [[0.6, -0.3], [0.8, 0.4]]),
        (layers.constraints.UnitNorm(), [[0.6, -0.6], [0.8, 0.8]]),
        (layers.constraints.MinMaxNorm(1, 3, rate=0.5), [[2.4, -0.45], [3.2, 0.6]]),
        (layers.constraints.NonNeg(), [[3, 0], [4, 0.4]]),
    ]:
        np.testing.assert_allclose(constraint(w), expected, rtol=1e-6)


def test_a_dict_of_layers_is_in_the_order_of_its_keys():
    holder = Layer()
    holder.heads = {name: Spy(name=name) for name in "za"}
    assert [v.name for v in holder.weights] == ["a.w", "z.w"]


def test_time_distributed_passes_on_masks_and_logits():
    norm, x = layers.BatchNormalization(momentum=0), layers.Masking()([[[2.0], [4], [0]]])
    layers.TimeDistributed(norm)(x, training=True)
    assert norm.moving_mean.numpy() == 3
    y = layers.TimeDistributed(layers.Activation("softmax"))([[[-30.0, 30]]])
    assert train.losses.sparse_categorical_crossentropy([[0]], y) == 60
