"""Strategies and oracles. The oracles use NumPy and ml_dtypes alone, never autocast."""

import copy
import functools
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import autocast

ROOT = Path(__file__).parent.parent

F16, BF16, F32, F64 = map(np.dtype, ("float16", ml_dtypes.bfloat16, "float32", "float64"))
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
MAIN = [F16, BF16, E4M3, E5M2]
NARROW = MAIN + [
    np.dtype("float8_" + name) for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fnuz", "e5m2fnuz")
]
FLOATS = [*NARROW, F32, F64]

scope = autocast.enable_auto_cast_variables
narrow_dtypes = st.sampled_from([F16, BF16, *NARROW])
scope_dtypes = st.sampled_from([None, F16, BF16, *FLOATS])
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)
filled_shapes = hnp.array_shapes(min_dims=1, max_dims=3, min_side=1, max_side=5)
seeds = st.integers(0, 2**32 - 1)
COPIERS = [copy.copy, copy.deepcopy] + [
    lambda x, protocol=protocol: pickle.loads(pickle.dumps(x, protocol))
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1)
]


def quiet(function):
    """Run with floating-point errors ignored: special values are meant to cause them."""
    return np.errstate(all="ignore")(function)


def largest(dtype):
    return float(ml_dtypes.finfo(real(dtype)).max)


def every_value(dtype):
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def real(dtype):
    """Return the dtype that a Format stands for."""
    return getattr(dtype, "storage", dtype)


def plain(value):
    """As `np.asarray`, but narrow values stay in their own dtype."""
    return np.asarray(value, getattr(getattr(value, "dtype", None), "storage", None))


def adopt(array):
    """Return a plain narrow array as an Array over the same memory, unless that is swapped."""
    return autocast.cast(np.asarray(array), array.dtype, copy=False)


@quiet
def astype(values, dtype):
    """The oracle of a cast. Every format converts to and from float64."""
    return np.asarray(values).astype(F64).astype(real(dtype))


def wide(values):
    return astype(values, F32)


def as_array(values, dtype):
    """Make an Array without using autocast's casts."""
    return adopt(astype(values, dtype))


def wrapper(value, dtype=None, **options):
    return autocast.create_autocast_variable(autocast.Variable(value, dtype=dtype, **options))


@functools.cache
def holds(outer, inner):
    """Whether every value of `inner` survives a trip through `outer`, found by trying them."""
    outer, inner = real(outer), real(inner)
    if inner.itemsize > 2:
        return outer.itemsize >= inner.itemsize
    values = astype(every_value(inner), F64)
    return np.array_equal(astype(astype(values, outer), F64), values, equal_nan=True)


def assert_same(actual, expected):
    """Assert equal dtype, shape and bits, NaN payloads aside, and that narrow means Array."""
    dtype = plain(expected).dtype.newbyteorder("=")
    assert isinstance(actual, autocast.Array) == (dtype in NARROW), type(actual)
    assert_same_values(actual, expected)


def assert_same_values(actual, expected):
    actual, expected = plain(actual), plain(expected)
    assert actual.dtype.type is expected.dtype.type
    assert actual.shape == expected.shape
    if actual.dtype.newbyteorder("=") in FLOATS:
        actual, expected = astype(actual, F64), astype(expected, F64)
        signs = [np.signbit(x) & ~np.isnan(x) for x in (actual, expected)]
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(*signs, err_msg="signs of zero differ")
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_rounded(actual, exact, dtype, slack=0.0):
    """Assert that `actual` is the rounding of something within `slack` of the float64 `exact`."""
    dtype = real(dtype)
    assert isinstance(actual, autocast.Array) == (dtype in NARROW)
    assert (actual.dtype, actual.shape) == (dtype, np.shape(exact))
    low, high = (astype(astype(exact + sign * slack, dtype), F64) for sign in (-1, 1))
    actual = astype(actual, F64)
    beyond = np.isnan(actual) & (np.isnan(low) | np.isnan(high))
    assert (beyond | ~((actual < low) | (actual > high) | np.isnan(actual))).all(), (actual, exact)


def lay_out(array, layout):
    """Return the same values, in memory arranged another way."""
    if layout == "swapped":
        return array.astype(array.dtype.newbyteorder()) if array.itemsize > 1 else array
    if layout == "unaligned":
        memory = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
        memory[...] = array
        return memory
    if layout == "C" or array.ndim == 0:
        return array
    if layout == "F":
        return np.asfortranarray(array)
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    return np.repeat(array, 3, axis=-1)[..., 1::3]


LAYOUTS = ["C", "F", "reversed", "strided", "swapped", "unaligned"]
layouts = st.sampled_from(["C", *LAYOUTS])
_SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 65504.0, 65520.0, 464.0, 6e-8, 1e-40, 3.4e38]


@st.composite
def plain_arrays(draw, dtype, shape=shapes, special=True):
    """Plain arrays of floats in any layout: ordinary values, and with `special` any at all."""
    dtype = draw(dtype) if isinstance(dtype, st.SearchStrategy) else dtype
    shape = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    rng = np.random.default_rng(draw(seeds))
    values = astype(rng.normal(0, 2, shape), dtype)
    if special:
        bits = rng.integers(0, 256, values.nbytes, np.uint8).view(dtype).reshape(shape)
        for source in (bits, astype(rng.choice(_SPECIAL, shape), dtype)):
            np.copyto(values, source, where=rng.random(shape) < draw(st.sampled_from([0, 0.3])))
    return lay_out(values, draw(layouts))


def arrays(dtype=narrow_dtypes, shape=shapes, special=True):
    return plain_arrays(dtype, shape, special).map(adopt)


def in_threads(*jobs):
    """Run the jobs at once, switching between them as often as Python can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return [future.result(120) for future in [pool.submit(job) for job in jobs]]
    finally:
        sys.setswitchinterval(interval)


uses_fix = pytest.mark.filterwarnings("ignore:numpy.fix is deprecated")  # since NumPy 2.5
# NumPy 2.6 deprecates `dot` of a matrix and an array of three axes or more.
uses_dot_of_stacks = pytest.mark.filterwarnings("ignore:numpy.dot received arrays with a.ndim")


def run_python(code, check=True, **environment):
    """Run `code` in a new interpreter. An environment value of None removes the variable."""
    env = {key: value for key, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert not check or done.returncode == 0, done.stderr
    return done


def mpiexec(ranks, *arguments, timeout=240, **environment):
    """Run Python on several ranks. One that hangs fails the test, and is not left behind."""
    launcher = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command, env=os.environ | environment, cwd=ROOT, text=True, **pipes
    ) as job:
        try:
            output = job.communicate(timeout=timeout)[0]
        finally:
            job.terminate()  # which mpiexec passes on to the ranks
    return job.returncode, output


def peak_bytes(work):
    """Return the most memory that NumPy and Python held for `work` at one time."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
