"""To everyone else an Array is float32: each of `calls.py` is right, or is listed as raising.

A call runs twice on the same rounded values: in float32, and narrow in a scope.
"""

import ast
import copy
import io
import json
import math
import pickle
import re
import textwrap

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import sklearn  # which, like SciPy, imports its submodules on first use
import xarray as xr
from calls import CALLS, MUST_RAISE, MUST_RAISE_IN_BFLOAT16, NARROW, PLAIN, VARIABLES, WARNINGS
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from PIL import Image
from scipy import (
    fft,
    integrate,
    interpolate,
    linalg,
    ndimage,
    optimize,
    signal,
    sparse,
    spatial,
    special,
    stats,
)
from scipy.cluster import vq

import autocast

TOLERANCES = {"bfloat16": 0.03, "float16": 0.005}  # of the largest value: a few roundings


def raises(function, *arguments):
    try:
        function(*arguments)
    except AssertionError:
        return True
    return False


MODULES = [autocast, copy, h5py, io, json, math, pickle, safetensors, sklearn, vq]
MODULES += [fft, integrate, interpolate, linalg, ndimage, optimize]
MODULES += [signal, sparse, spatial, special, stats]
NAMES = {
    thing.__name__.rpartition(".")[2]: thing
    for thing in (*MODULES, Figure, Image, as_strided, raises, sliding_window_view)
} | {"np": np, "pd": pd, "xr": xr}


def parse(table):
    """Yield the name and the source of each call of a table."""
    for call in re.split(r"\n(?=\S)", textwrap.dedent(table).strip()):
        yield re.sub(r"\n +", "; ", call), call.replace("\n    ", "\n")


def parameters():
    for group, table in CALLS.items():
        for name, source in parse(table):
            marks = [pytest.mark.peers] if group == "torch" else []
            if name in WARNINGS:
                marks.append(pytest.mark.filterwarnings(f"ignore:{WARNINGS[name]}"))
            yield pytest.param(name, source, marks=marks, id=name)


def evaluate(source, inputs):
    names = NAMES | {name: x.copy() for name, x in PLAIN.items()} | inputs
    tree = ast.parse(source)
    last = ast.Expression(tree.body.pop().value)
    if "torch" in source:
        exec("import safetensors.torch, torch", names)
    exec(compile(tree, "<call>", "exec"), names)
    return eval(compile(last, "<call>", "eval"), names)


def as_numbers(x):
    if isinstance(x, list | tuple) and x and not isinstance(x[0], float):
        return np.concatenate([as_numbers(part).ravel() for part in x])
    return np.array(x, dtype=np.float64)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("name", "source"), list(parameters()))
def test_a_call_is_right_or_raises(name, source, dtype):
    rounded = {key: x.astype(dtype).astype(np.float32) for key, x in (NARROW | VARIABLES).items()}
    expected = as_numbers(evaluate(source, copy.deepcopy(rounded)))
    assert expected.any() and np.isfinite(expected).all()

    inputs = {key: autocast.cast(rounded[key], dtype) for key in NARROW}
    inputs |= autocast.as_variables({key: rounded[key].copy() for key in VARIABLES})
    scope = autocast.enable_auto_cast_variables(dtype)
    must_raise = MUST_RAISE | (MUST_RAISE_IN_BFLOAT16 if dtype == "bfloat16" else {})
    if name in must_raise:
        with scope, pytest.raises(must_raise[name]):
            evaluate(source, inputs)
        for key, x in inputs.items():
            np.testing.assert_array_equal(as_numbers(x), rounded[key], f"{key} was changed")
    else:
        with scope:
            got = evaluate(source, inputs)
        allowed = TOLERANCES[dtype] * np.abs(expected).max()
        np.testing.assert_allclose(as_numbers(got), expected, rtol=0, atol=allowed, strict=True)


def test_the_lists_name_calls_that_exist():
    names = {name for table in CALLS.values() for name, _ in parse(table)}
    assert MUST_RAISE.keys() | MUST_RAISE_IN_BFLOAT16.keys() | WARNINGS.keys() <= names
