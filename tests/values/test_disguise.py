"""To everyone else, an Array is float32. The test of each trick says who needs it."""

import collections.abc
import copy
import functools
import io
import operator
import pickle

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import sklearn.metrics
import sklearn.preprocessing
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib.stride_tricks import as_strided
from support import (
    BF16,
    COPIERS,
    F16,
    F32,
    F64,
    NARROW,
    arrays,
    as_array,
    assert_same,
    assert_same_values,
    astype,
    filled_shapes,
    narrow_dtypes,
    peak_bytes,
    plain_arrays,
    quiet,
    scope,
    seeds,
    wide,
    wrapper,
)

import autocast
from autocast import Array, Format, cast

# The float32 copy


@given(plain_arrays(narrow_dtypes))
@quiet
def test_every_way_out_gives_the_exact_values_in_float32(values):
    h, expected = cast(values, values.dtype), astype(values, F32)
    np.save(file := io.BytesIO(), h)
    for found in (
        np.asarray(h),
        np.array(h),
        np.asanyarray(h),
        np.asarray(h, h.dtype),
        np.array([h, h])[1],
        h.view(np.ndarray),
        np.load(io.BytesIO(file.getvalue())),
    ):
        assert not isinstance(found, Array)
        assert_same_values(found, expected)
    assert_same_values(np.asarray(h, F64), astype(values, F64))


def test_the_copy_is_read_only_so_that_no_write_is_lost():
    h = as_array([1, 2], BF16)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(h)[0] = 9
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(h, copy=False)
    np.array(h)[0] = 9
    assert h.tolist() == [1, 2]


def test_scipy_does_not_take_the_copy_for_its_scratch_space():
    assert scipy.fft.dct(as_array([1, 1], BF16)).tolist() == [4, 0]


def test_scikit_learn_makes_its_own_copy_before_it_writes():
    x = as_array([[1], [3]], BF16)
    assert sklearn.preprocessing.scale(x).tolist() == [[-1], [1]]
    assert np.random.default_rng(0).permutation(x[:, 0]).sum() == 4
    assert not np.may_share_memory(x, np.ones(2, F32))


@given(arrays(shape=filled_shapes))
def test_the_narrow_bits_leave_only_when_asked_for(h):
    storage = h.dtype.storage
    raw = np.asarray(h, storage)
    assert (type(raw), raw.dtype, h.nbytes) == (np.ndarray, storage, raw.nbytes)
    assert np.shares_memory(raw, h.view(f"u{storage.itemsize}"))
    for name in ("tobytes", "tofile", "data", "ctypes", "__array_interface__", "__buffer__"):
        assert not hasattr(h, name)
    with pytest.raises(TypeError):
        memoryview(h)


def test_views_as_wide_as_float32_are_of_float32():
    """Rotary embeddings view pairs as complex numbers, and bit tricks view floats as integers."""
    h = as_array([1, 2], F16)
    assert h.view(np.complex64).tolist() == [1 + 2j]
    assert h.view(np.int32).tolist() == np.float32([1, 2]).view(np.int32).tolist()
    assert not h.view(np.int32).flags.writeable


def test_other_libraries_arrays_get_float32_operands():
    h = as_array([1, 257], F16)
    assert (h * pd.Series([1.0, 1.0])).sum() == (pd.Series([1.0, 1.0]) * h).sum() == 258
    assert (h @ scipy.sparse.eye_array(2)).tolist() == [1, 257]
    assert_same(np.concatenate([h, pd.Series([0.1], dtype=F32)]), np.float32([1, 257, 0.1]))
    h += pd.Series([1.0, 1.0])
    assert_same(h, astype([2, 258], F16))


# Libraries' own code


@pytest.mark.parametrize("make", [lambda x: cast(x, BF16), wrapper], ids=["Array", "variable"])
def test_numpys_polynomials_take_many_steps_on_what_they_are_given(make):
    x, coefficients = np.float32([[0.5, 0.875], [3, 7]]), np.float32(np.arange(40).reshape(20, 2))
    with scope(BF16):
        found = np.polynomial.laguerre.lagval(make(x), coefficients)
    assert_same(found, np.polynomial.laguerre.lagval(x, coefficients))


def test_scipy_compares_a_dtype_with_those_that_it_supports():
    assert scipy.sparse.lil_array(as_array(np.eye(2), BF16)).dtype == F32


def test_scikit_learn_converts_by_dlpack():
    x = as_array([[0], [1], [300], [302]], F16)
    score = sklearn.metrics.calinski_harabasz_score
    assert score(x, [0, 0, 1, 1]) == pytest.approx(score(wide(x), [0, 0, 1, 1]))


def test_a_library_writes_to_an_array_or_raises():
    h, namespace = as_array([1, 2], BF16), {"__name__": "scipy.made_up"}
    exec("def f(x): x += 1; x[0] = 5; return x[1], x.copy(), x[:1]", namespace)
    single, copied, view = namespace["f"](h)
    assert h.tolist() == [5, 3] and type(single) is np.float32
    assert (copied.dtype, copied.flags.writeable, view.flags.writeable) == (F32, True, False)


def test_a_variable_is_an_ndarray_to_libraries_alone():
    w = wrapper(np.eye(2))
    assert not isinstance(w, np.ndarray)
    assert scipy.sparse.linalg.aslinearoperator(w.T).shape == (2, 2)


# The dtype


def formats_handed_out(dtype):
    h = as_array([1], dtype)
    with scope(dtype):
        current, read_as = autocast.current_dtype(), wrapper(1.0).cast_dtype
    policy = autocast.Policy(dtype.name)
    return [
        *(h.dtype, current, read_as, policy.compute_dtype, policy.variable_dtype),
        *(autocast.Variable(h).dtype, np.result_type(h, 1.0), autocast.IndexedSlices(h, [0]).dtype),
    ]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_format_prints_hashes_and_compares_as_its_real_dtype(dtype):
    for format in formats_handed_out(dtype):
        assert type(format) is Format and format.storage is dtype
        assert (str(format), repr(format), hash(format)) == (str(dtype), repr(dtype), hash(dtype))
        assert format == dtype and format == dtype.type and format == dtype.name == format.name
        assert format != F32 and format != np.float32 and format != "no dtype"
        assert all(copier(format) is format for copier in COPIERS)
        assert autocast.is_floating(format) and cast(np.ones(1), format).dtype is format


@given(narrow_dtypes, st.integers(1, 5000))
def test_buffers_made_with_a_format_add_up_right(dtype, count):
    format = as_array([1], dtype).dtype
    for ones in (np.ones(count, format), np.ones(count).astype(format), np.full(count, 1, format)):
        assert_same(ones.cumsum()[-1], np.float32(count))
    assert np.arange(count, count + 8, dtype=format).tolist() == [*range(count, count + 8)]


def test_a_causal_mask_made_with_a_format_is_a_mask():
    scores = as_array(np.zeros((2, 2)), F16)
    with scope(F16):
        odds = np.exp(scores + (1 - np.tri(2, dtype=scores.dtype)) * -1e10)
    assert odds.tolist() == [[1, 0], [1, 1]]


def test_what_is_asked_of_an_array_is_narrow():
    h = as_array([1], BF16)
    for made in (
        h.astype(h.dtype),
        as_array([1], F16).astype(h.dtype),
        np.zeros_like(h),
        np.zeros_like(as_array([1], F16), h.dtype),
        np.zeros(2, h.dtype, like=h),
        np.array([h, h], like=h),
        h.sum(dtype=h.dtype),
        h.view(h.dtype),
    ):
        assert (type(made), made.dtype) == (Array, BF16)


def test_programs_that_branch_on_a_dtype_see_a_float():
    format = as_array([1], BF16).dtype
    assert np.issubdtype(format, np.floating) and format.kind == "f"
    assert (format.type, format.itemsize, np.dtype(format)) == (np.float32, 4, F32)


def test_xarray_wants_a_dtype_to_be_an_instance_of_dtype():
    h = as_array(np.ones(1001), BF16)
    # From 2.6 on, NumPy goes by the real class. xarray's own code gets a real float32 from `dtype`.
    assert isinstance(h.dtype, np.dtype) or np.lib.NumpyVersion(np.__version__) >= "2.6.0a0"
    assert xr.DataArray(h).sum() == 1001


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_masks_and_epsilons_get_the_formats_own_limits(dtype):
    format, expected = as_array([1], dtype).dtype, ml_dtypes.finfo(dtype)
    for found in (np.finfo(format), ml_dtypes.finfo(format)):
        assert (found.min, found.eps, found.tiny) == (expected.min, expected.eps, expected.tiny)


# The class


def test_programs_that_branch_on_ndarray_take_that_branch():
    h = as_array([1], BF16)
    describe = functools.singledispatch(lambda x: "other")
    describe.register(np.ndarray, lambda x: "array")
    assert isinstance(h, np.ndarray) and describe(h) == "array"
    assert isinstance(h, Array) and not issubclass(Array, np.ndarray)
    assert not isinstance(h, collections.abc.Sequence)


def test_pandas_and_masked_arrays_do_not_keep_an_array_as_their_storage():
    h = as_array(np.ones(1001), BF16)
    frame = pd.DataFrame({"a": h})
    assert frame["a"].dtype == F32 and frame["a"].sum() == pd.Series(h).sum() == 1001
    assert frame.nlargest(1, "a").shape == frame.groupby("a").size().to_frame().shape == (1, 1)
    assert pd.cut(as_array([0, 1, 2, 3], BF16), 2).codes.tolist() == [0, 0, 1, 1]
    assert np.ma.masked_invalid(h).sum() == 1001


@pytest.mark.peers
def test_jax_does_not_keep_an_array_as_its_storage():
    import jax.numpy as jnp

    assert jnp.asarray(as_array(np.ones(1001), BF16)).sum() == 1001


# Strides


@st.composite
def views(draw):
    """Return a view of an Array, and the same view of its float32 copy."""
    shape = draw(hnp.array_shapes(min_dims=1, max_dims=3, min_side=1, max_side=9))
    h = as_array(np.random.default_rng(draw(seeds)).normal(size=shape), draw(narrow_dtypes))
    key = draw(hnp.basic_indices(shape, allow_newaxis=True).map(lambda key: np.index_exp[key]))
    key = key if ... in key else (*key, ...)
    arrange = draw(st.sampled_from([operator.attrgetter("T"), lambda x: x]))
    return arrange(h[key]), arrange(wide(h)[key]), h


@given(views())
def test_strides_describe_the_float32_copy(view):
    h, expected, _ = view
    assert_same(np.asarray(h), expected)
    if hasattr(h, "strides") and h.size:
        assert h.itemsize == 4
        for source in (h, np.asarray(h)):
            assert_same(as_strided(source, h.shape, h.strides), expected)


@given(views(), st.data())
def test_as_strided_is_right_or_raises(view, data):
    h, expected, whole = view
    shape = data.draw(hnp.array_shapes(max_dims=2, max_side=4))
    steps = data.draw(st.tuples(*[st.integers(-9, 9)] * len(shape)))
    strides = [4 * step for step in steps]
    start = (expected.ctypes.data - expected.base.ctypes.data) // 4
    places = start + np.tensordot(steps, np.indices(shape), 1)
    if h.size and places.min() >= 0 and places.max() < whole.size:
        assert_same(as_strided(h, shape, strides), wide(whole).ravel()[places])
    elif h.size:
        with pytest.raises(ValueError, match="outside"):
            as_strided(h, shape, strides)


def test_as_strided_with_a_shape_alone():
    h = as_array(np.arange(16).reshape(4, 4), BF16)
    assert_same(as_strided(h, (2, 2)), as_strided(wide(h), (2, 2)))


def test_strides_of_the_narrow_size_are_refused():
    with pytest.raises(ValueError, match="4 bytes"):
        as_strided(as_array(np.ones(8), BF16), (4,), (2,))


def test_circulant_strides_backwards_from_a_slice():
    assert scipy.linalg.circulant(as_array([1, 2, 3], BF16))[0].tolist() == [1, 3, 2]


def test_a_view_with_wide_gaps_is_copied_without_them():
    column = as_array(np.ones((1000, 1000)), BF16)[:, 0]
    assert peak_bytes(lambda: np.asarray(column)) < 10_000
    with pytest.raises(AttributeError, match=r"copy\(\)"):
        _ = column.strides
    assert column.copy().strides == (4,)


# Shuffling


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@given(arrays(shape=filled_shapes), seeds)
def test_shuffle_loses_no_row(make, h, seed):
    expected = wide(h)
    make(seed).shuffle(expected)
    with pytest.warns(UserWarning, match="shuffling"):
        make(seed).shuffle(h)
    assert_same(h, astype(expected, h.dtype))


def test_shuffle_loses_no_row_of_foreign_memory():
    h = cast(
        np.frombuffer(bytearray(np.arange(200, dtype=F16)), F16).reshape(100, 2), F16, copy=False
    )
    h = pickle.loads(pickle.dumps(h, 5))
    with pytest.warns(UserWarning, match="shuffling"):
        np.random.default_rng(0).shuffle(h)
    assert sorted(h[:, 0].tolist()) == [*range(0, 200, 2)]


def test_other_assignments_of_rows_are_as_numpys():
    h = as_array([[1], [2]], BF16)
    for assign in (operator.setitem, Array.__setitem__):
        isinstance(h, collections.abc.Sequence)
        assign(h, 0, h[1])
        assert h.tolist() == [[2], [2]]
        h[0] = 1


# What ndarray has besides


def test_flat_reads_and_writes():
    h = as_array([[1, 2], [3, 4]], BF16).T
    assert [float(x) for x in h.flat] == np.asarray(h.flat).tolist() == [1, 3, 2, 4]
    assert_same(h.flat[1:3], astype([3, 2], BF16))
    h.flat[1], h.flat[2::2] = 9, 0.5
    h.flat[np.array([True, False, False, False])] = 7
    assert h.tolist() == [[7, 9], [0.5, 4]]


def test_the_shape_can_be_set():
    h = as_array(np.arange(6), BF16)
    h.shape = 2, 3
    assert h[1, 0] == 3 and np.shares_memory(h.T.base, h)
    with pytest.raises(AttributeError, match="reshape"):
        h.T.shape = (6,)


def test_a_single_value_stays_one_when_it_is_copied():
    single = as_array([1], BF16)[0]
    for same in (single.copy(), copy.deepcopy(single), pickle.loads(single.dumps())):
        assert type(same + 1) is np.float32


def test_numpys_other_spellings():
    h = as_array([1, 2, 3], BF16)
    assert_same(h.astype(np.dtypes.Float32DType), np.float32([1, 2, 3]))
    assert_same(np.add(h, 1, dtype=np.dtypes.Float64DType), np.float64([2, 3, 4]))
    assert_same(np.add.reduceat(h, indices=[0, 1]), astype([1, 5], BF16))
    assert_same(np.add.reduce(array=h), astype(6, BF16))
    assert (h == None).tolist() == (h == "a").tolist() == [False] * 3  # noqa: E711
    assert_same(h * range(3), astype([0, 2, 6], BF16))
    assert ml_dtypes.finfo(h).eps == 2**-7
