import numpy as np
import pytest
from finite_differences import assert_slopes, weighted_sum
from support import F16, F32, as_array, assert_rounded

import autocast
from autocast.layers import BatchNormalization

X = np.array([[1.0], [2], [3], [10]])


def statistics(layer):
    return [float(weight[0]) for weight in layer.get_weights()[2:]]


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((4, 1), {}, [0.8, 3.3]),
        ((4, 1, 1, 1), {}, [0.8, 4.13333]),
        ((4, 1, 1, 1), {"fused": False}, [0.8, 3.3]),
        ((4, 1), {"renorm": True}, [0.8, 2.27046, 1.50714, 0.04, 1.02536]),
    ],
)
def test_moving_statistics(shape, options, expected):
    layer = BatchNormalization(momentum=0.8, **options)
    y = layer(X.reshape(shape), training=True).reshape(4, 1)
    assert statistics(layer) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(y, X if layer.renorm else (X - 4) / np.sqrt(12.501), rtol=1e-6)
    expected = (X - 0.8) / np.sqrt(expected[1] + 1e-3)
    np.testing.assert_allclose(layer(X.reshape(shape)).reshape(4, 1), expected, rtol=1e-5)


def test_renorm_is_clipped():
    layer = BatchNormalization(renorm=True, renorm_clipping={"rmax": 2, "dmax": 1})
    expected = (X - 4) / np.sqrt(12.501) * 2 + 1
    np.testing.assert_allclose(layer(X, training=True), expected, atol=1e-6)


@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
def test_float16_is_rounded_once_and_does_not_overflow(policy):
    x = as_array(np.random.default_rng(0).normal(3000, 500, (50_000, 2)), F16)
    layer, wide = BatchNormalization(dtype=policy), x.astype(float)
    assert_rounded(layer(x, training=True), (wide - wide.mean(0)) / wide.std(0), F16, 1e-5)
    assert {(type(weight), weight.dtype) for weight in layer.weights} == {(autocast.Variable, F32)}


def test_statistics_ignore_frozen_masked_empty_and_overflowed_batches():
    layer = BatchNormalization(momentum=0)
    layer(X[None], training=True, mask=[[True, True, True, False]])
    assert statistics(layer) == pytest.approx([2, 2 / 3])
    layer(X[None][:0], training=True)
    with np.errstate(invalid="ignore"):
        layer(X[None] * np.inf, training=True)
    layer.trainable = False
    assert layer(X[None], training=True)[0, 1] == 0
    assert statistics(layer) == pytest.approx([2, 2 / 3])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mask", [None, np.arange(12).reshape(4, 3) % 5 > 0])
@pytest.mark.parametrize("axis", [-1, [1, 2]])
def test_gradients(training, mask, axis):
    rng = np.random.default_rng(0)
    layer = BatchNormalization(axis, momentum=1, dtype="float64")
    x = autocast.Variable(rng.normal(size=(4, 3, 2)))
    layer(x)
    variables = [x, layer.gamma, layer.beta]

    def loss(arrays=()):
        for variable, array in zip(variables, arrays, strict=False):
            variable.assign(array)
        return weighted_sum(layer(x, training=training, mask=mask))

    loss(arrays := [rng.normal(size=variable.shape) for variable in variables])
    assert_slopes(loss, arrays, autocast.value_and_grad(loss, variables)()[1])


def test_fused_needs_images_and_no_renorm():
    with pytest.raises(ValueError, match="fused"):
        BatchNormalization(fused=True, renorm=True)
    with pytest.raises(ValueError, match="fused"):
        BatchNormalization(fused=True)(X)
