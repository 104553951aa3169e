"""Small models on correlated inputs, and errors that are measured apart from `calibrate`."""

import numpy as np
from support import F32, F64

import autocast
from autocast import _nest


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, F32)


def correlated(count, *shape, seed=0):
    """Return inputs whose last axis has nearly all its variance in four directions."""
    *outer, width = shape
    common = normal(seed, count, *outer, 4) @ normal(99, 4, width)
    return [*(common + 0.1 * normal(seed + 1, count, *shape))]


def relative_error(model, weights, arrays, inputs):
    found, expected = (
        np.concatenate([np.ravel(np.asarray(model(w, x), F64)) for x in inputs])
        for w in (weights, arrays)
    )
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def calibrated(model, arrays, inputs, **goal):
    variables = autocast.as_variables(arrays)
    return autocast.calibrate(lambda x: model(variables, x), variables, inputs, **goal)


def bits_of(nest):
    leaves = {id(getattr(x, "_blocks", x)): x for x in _nest.leaves(nest)}.values()
    return 8 * sum(x.nbytes for x in leaves) / sum(x.size for x in leaves)


def mlp(w, x):
    return np.tanh(x @ w["first"] + w["bias"]) @ w["second"]


def mlp_weights():
    return {"first": normal(1, 64, 64) / 16, "bias": normal(2, 64), "second": normal(3, 64, 32)}
