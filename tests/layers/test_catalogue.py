"""Every layer, in every precision."""

import json
import pickle
from pathlib import Path

import catalogue
import ml_dtypes
import numpy as np
import pytest
from catalogue import BASIC, VARIED, built, weights_like
from finite_differences import assert_slopes, dense
from support import BF16, F32, assert_same, astype, real

import autocast
from autocast import AutoCastVariable, Policy, layers, train

PREPROCESSING = {"CategoryEncoding", "Discretization", "Hashing", "IntegerLookup", "StringLookup"}
UNWRAPPED = {"BatchNormalization", "LayerNormalization", "Normalization", "Embedding"}
DIGESTS = json.loads(Path(__file__).with_name("keras_digests.json").read_text())

on_basic = pytest.mark.parametrize("case", BASIC, ids=lambda case: case.name)
on_all = pytest.mark.parametrize("case", BASIC + VARIED, ids=str)


def noise(case):
    """Return the options that give a layer dropout, if it can have any, and a seed for it."""
    if any(word in case.name for word in ("Attention", "Bidirectional", "GRU", "LSTM", "RNN")):
        rates = ["dropout", *["recurrent_dropout"] * ("Attention" not in case.name)]
        return {"seed": 1, **dict.fromkeys(rates, 0.5)}
    return {"seed": 1} if "Noise" in case.name or "Dropout" in case.name else {}


def stays_wide(case):
    return case.name == "InputLayer" or "invert" in case.options


def test_the_catalogue_has_every_layer():
    found = {x.__name__ for x in map(vars(layers).get, layers.__all__) if isinstance(x, type)}
    assert found - PREPROCESSING - {"Layer", "TimeDistributed"} == {case.name for case in BASIC}
    assert len(BASIC) == 78


@on_all
def test_outputs_and_gradients_are_those_recorded_from_keras(case):
    for found, expected in zip(catalogue.results(case), DIGESTS[str(case)], strict=True):
        assert catalogue.digest(found) == pytest.approx(expected, rel=1e-4, abs=3e-5)


@on_all
@pytest.mark.parametrize("training", [False, True])
def test_mixed_policies_follow_float32(case, training):
    """Inputs and weights are exact in all formats, so only the layer's own roundings differ.

    Each is at most half a step at the size of the values. A dropout mask can double that.
    """
    policies = map(Policy, ("float32", "mixed_float16", "mixed_bfloat16"))
    versions = {policy: built(case, policy, **noise(case)) for policy in policies}
    for layer in versions.values():
        layer.set_weights([astype(x, BF16) for x in weights_like(layer.get_weights())])
        wrapped = layer.compute_dtype != F32 and case.name not in UNWRAPPED
        assert all(isinstance(v, AutoCastVariable) == wrapped for v in layer.weights)
        assert case.name == "Normalization" or all(v.dtype == F32 for v in layer.weights)
    for rows in (None,) if case in VARIED else (None, 1, 3, 0):
        inputs, expected = [astype(x, BF16).astype(F32) for x in case.inputs(rows)], None
        for policy, layer in versions.items():
            outputs = case.call(layer, inputs, training=training)
            dtype = F32 if stays_wide(case) else policy.compute_dtype
            assert {(y.dtype, isinstance(y, autocast.Array)) for y in outputs} == {
                (dtype, dtype != F32)
            }
            assert case in VARIED or outputs[0].shape == (len(inputs[0]), *case.output[1:])
            expected = expected or outputs
            unit = (
                float(ml_dtypes.finfo(real(dtype)).eps) / 2 * (1 + (training and bool(noise(case))))
            )
            for y, exact in zip(outputs, expected, strict=True):
                bound = case.roundings * unit * np.max(abs(exact), initial=1)
                np.testing.assert_allclose(y.astype(F32), exact, rtol=0, atol=bound)


@on_all
@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_outputs_have_the_compute_dtype_with_no_help(case, policy, monkeypatch):
    """No built-in layer makes a float32 output for `Layer` to round, eagerly or traced."""
    monkeypatch.setattr(layers.Layer, "_rounds_outputs", False)
    layer = built(case, policy, **noise(case))
    traced = [autocast.Variable(x, dtype=F32) for x in case.inputs()]
    beside_integers = [x.astype(int) if i else x for i, x in enumerate(case.inputs())]

    def check(inputs):
        outputs = case.call(layer, inputs, training=True)
        assert stays_wide(case) or all(y.dtype is layer.compute_dtype for y in outputs)
        return catalogue.projection(outputs)

    check(case.inputs())
    check(beside_integers)
    autocast.value_and_grad(check, traced + layer.trainable_weights)(traced)


# Renormalisation's correction depends on the batch, but by definition passes no gradient.
@pytest.mark.parametrize("case", [x for x in BASIC + VARIED if "renorm" not in x.options], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_gradients(case, training):
    start = built(case, "float64", **noise(case))
    start.set_weights(weights_like(start.get_weights()))
    count, start = len(case.shapes), pickle.dumps(start)
    rng, fixed = np.random.default_rng(0), {*case.masked, *[0] * (case.name == "Embedding")}

    def prepared(arrays):
        layer = pickle.loads(start)  # with the same random state each time
        for variable, array in zip(layer.trainable_weights, arrays[count:], strict=False):
            variable.assign(array)
        own = [autocast.Variable(x) for x in arrays[:count]]
        inputs = [case.inputs()[i] if i in fixed else x for i, x in enumerate(own)]

        def loss():
            return catalogue.projection(case.call(layer, inputs, training=training))

        return loss, own + layer.trainable_weights

    inputs = [x + rng.normal(0, 1e-2, x.shape) for x in case.inputs()]  # so that nothing ties
    loss, variables = prepared(inputs)
    arrays = [variable.numpy() for variable in variables]
    gradients = map(dense, autocast.value_and_grad(loss, variables)()[1], variables)
    assert_slopes(lambda x: prepared(x)[0](), arrays, gradients, 1e-5)


@on_basic
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_narrow_gradients_are_float32_and_near(case, policy):
    found = []
    for name in ("float32", policy):
        layer = built(case, name, **noise(case))
        layer.set_weights([astype(x, BF16) for x in weights_like(layer.get_weights())])
        inputs = [autocast.Variable(astype(x, BF16), dtype=F32) for x in case.inputs()]
        variables = inputs + layer.trainable_weights
        _, gradients = autocast.value_and_grad(
            lambda: catalogue.projection(case.call(layer, inputs, training=True)),  # noqa: B023
            variables,
        )()
        assert all(g is None or g.dtype == F32 for g in gradients)
        found.append(np.concatenate([*map(np.ravel, map(dense, gradients, variables))]))
    unit = float(ml_dtypes.finfo(real(layer.compute_dtype)).eps) / 2
    bound = (
        (2 * case.roundings + 1) * unit * np.linalg.norm(found[0])
    )  # forward, back, and the seed
    assert np.linalg.norm(found[1] - found[0]) <= bound


class Around(train.Model):
    def __init__(self, case, layer):
        super().__init__(autocast=False)
        self.case, self.layer, self.gain = case, layer, self.add_weight(initializer="ones")

    def call(self, inputs):
        return self.case.call(self.layer, list(inputs))[0] * self.gain


@on_basic
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_two_replicas(case, policy):
    x, found = tuple(case.inputs(3)), []
    for strategy in (autocast.distribute.get_strategy(), autocast.distribute.MirroredStrategy(2)):
        with strategy.scope():
            model = Around(case, built(case, policy, **noise(case)))
            model.layer.set_weights(weights_like(model.layer.get_weights()))
            model.compile(train.LossScaleOptimizer(train.SGD(0.1), initial_scale=64), "mse")
        y = model.predict(x, 2, 0)  # which leaves one replica an empty share
        model.fit(x, np.zeros(y.shape), 2, verbose=0)
        assert model.optimizer.iterations == 2
        found.append([y, *model.get_weights()])
    same = 1 if noise(case) or case.name == "BatchNormalization" else None  # masks and statistics
    step = float(ml_dtypes.finfo(real(model.layer.compute_dtype)).eps)
    for one, two in zip(found[0][:same], found[1][:same], strict=True):
        np.testing.assert_allclose(two, one, rtol=0, atol=4 * step * max(1, abs(one).max()))


@on_basic
def test_pickles_and_errors(case):
    layer = built(case, "mixed_bfloat16", **noise(case))
    twin = pickle.loads(pickle.dumps(layer))
    found = [case.call(x, case.inputs(), training=True)[0] for x in (twin, layer)]
    assert_same(*found)
    if case.name != "InputLayer":
        with pytest.raises(TypeError, match="'made_up'"):
            case.make(made_up=1)
    if layer.weights and case.name != "Embedding":
        wider = [np.concatenate([x, x], -1) for x in case.inputs()]
        with pytest.raises(ValueError) as error:
            case.call(layer, wider)
        assert repr(layer.name) in str(error.value) and str(wider[0].shape) in str(error.value)
