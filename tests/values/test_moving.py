"""Moving is not computing: views, writes, single values, and questions about the format."""

import collections
import copy
import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    FLOATS,
    MAIN,
    NARROW,
    arrays,
    as_array,
    assert_same,
    astype,
    every_value,
    filled_shapes,
    largest,
    plain,
    plain_arrays,
    quiet,
    wide,
)

import autocast
from autocast import Array

VIEWS = [
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[..., None],
    lambda x: x.real,
    lambda x: x.view(),
    lambda x: x.swapaxes(0, -1),
    lambda x: np.moveaxis(x, 0, -1),
    lambda x: np.split(x, [1])[0],
    lambda x: np.broadcast_to(x, (2, *x.shape)),
    lambda x: np.broadcast_arrays(x, np.ones(x.shape))[0],
    lambda x: np.einsum("i...->...i", x),
    lambda x: np.lib.stride_tricks.sliding_window_view(x, 1, axis=0),
    lambda x: x.astype(x.dtype, copy=False),
    np.flip,
    np.atleast_3d,
    np.real,
]


@given(arrays(shape=filled_shapes), st.sampled_from(VIEWS))
def test_views_stay_views(x, view):
    assert np.shares_memory(view(x), x)
    assert_same(view(x), astype(view(wide(x)), x.dtype))


@given(arrays(), st.data())
def test_indexing(x, data):
    key = hnp.basic_indices(x.shape, allow_newaxis=True) | hnp.arrays(bool, x.shape)
    if x.size and x.ndim:
        key |= hnp.integer_array_indices(x.shape)
    key = data.draw(key)
    assert_same(x[key], plain(x)[key])


@given(arrays(), st.sampled_from(["add", "sub", "mul", "truediv"]), st.data())
@quiet
def test_in_place_operations_write_through(x, name, data):
    y = data.draw(plain_arrays(st.sampled_from([*NARROW, F32]), x.shape))
    expected = astype(getattr(wide(x), f"__{name}__")(wide(y)), x.dtype)
    view = x[...]
    assert getattr(view, f"__i{name}__")(y) is view
    assert_same(x, expected)


@pytest.mark.parametrize("size", [9, 100_001])
def test_overlapping_operands_are_read_first(size):
    x = as_array(np.arange(size) % 7, F16)
    expected = wide(x)
    for array in (x, expected):
        array[1:] += array[:-1]
        array *= array[::-1]
        array -= array[:1]
        array += 1
        array += array[0, ...]
    assert_same(x, astype(expected, F16))


def test_in_place_product():
    x = as_array([[1, 2], [3, 4]], BF16)
    view = x[:]
    view @= x
    assert x.tolist() == [[7, 10], [15, 22]]


WRITES = {
    "setitem": lambda x, value: x.__setitem__(..., value),
    "fill": lambda x, value: x.fill(value),
    "put": lambda x, value: x.put(indices=[0], values=value),
    "copyto": lambda x, value: np.copyto(dst=x, src=value),
    "putmask": lambda x, value: np.putmask(x, [[True]], value),
    "place": lambda x, value: np.place(x, [[True]], value),
    "fill_diagonal": lambda x, value: np.fill_diagonal(x, value),
    "put_along_axis": lambda x, value: np.put_along_axis(x, np.array([[0]]), value, 0),
    "full_like": lambda x, value: np.copyto(x, np.full_like(x, value)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_writes_round_once_and_report_overflow(write, dtype):
    x = as_array([[0]], dtype)
    for value in (1 + 2**-8 + 2**-30, 3, np.float32(0.3), as_array(0.75, F16), as_array(5, BF16)):
        write(x, value)
        assert_same(x, astype([[float(value)]], dtype))
    for value in (2 * largest(dtype), 2 * int(largest(dtype))):
        with pytest.warns(RuntimeWarning, match="overflow"):
            write(x, value)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@quiet
def test_steps_are_those_of_the_format(dtype):
    values = astype(every_value(dtype), F64)
    values = np.unique(values[np.isfinite(values)])
    x = as_array(values, dtype)
    for up, down in ((np.inf, -np.inf), (1e300, -1e300)):
        np.testing.assert_array_equal(astype(np.nextafter(x[:-1], up), F64), values[1:])
        np.testing.assert_array_equal(astype(np.nextafter(x[1:], down), F64), values[:-1])
    assert (np.nextafter(x, x) == x).all()
    positive = values[:-1] > 0
    assert_same(np.spacing(x[:-1][positive]), astype(np.diff(values)[positive], dtype))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_nan_to_num_has_the_limits_of_the_format(dtype):
    x = as_array([np.inf, -np.inf, np.nan], dtype)
    assert_same(np.nan_to_num(x), astype([largest(dtype), -largest(dtype), 0], dtype))
    assert np.nan_to_num(x, False, 1, 2, neginf=3).tolist() == x.tolist() == [2, 3, 1]


@given(arrays(), st.sampled_from(FLOATS))
@quiet
def test_astype(x, dtype):
    result = x.astype(dtype)
    assert_same(result, astype(x, dtype))
    assert not np.shares_memory(result, x)


def test_results_that_are_not_narrow_are_plain():
    x = as_array([2, 1], BF16)
    results = [x.view(np.uint16), x.astype(int), x.argsort(), x > 1, x.nonzero()[0]]
    results += [np.zeros_like(x, F32), x.view(np.ndarray), np.isnan(x)]
    assert {type(result) for result in results} == {np.ndarray}
    assert x.view(np.uint16).tolist() == [0x4000, 0x3F80]
    assert (type(x.argmax()), type(x.any()), type(x.sum(dtype=F32))) == (
        np.intp,
        np.bool,
        np.float32,
    )
    assert_same(x.view(F16), plain(x).view(F16))


@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_single_values_are_arrays_that_act_as_scalars(dtype):
    x = as_array([1.5, 1], dtype)
    for single in (x[0], next(iter(x)), x.max(), x.take(0), np.median(x[:1]), x[:1] @ x[1:]):
        assert (type(single), single.shape) == (Array, ())
        assert (str(single), f"{single}", f"{single:.2f}") == ("1.5", "1.5", "1.50")
        assert (float(single), int(single), round(single), round(single, 1)) == (1.5, 1, 2, 1.5)
        assert type(round(single)) is int and math.trunc(single) == 1
    single = x[0]
    single += 1
    assert x[0] == 1.5
    for convert, target in itertools.product((autocast.cast, Array.astype), (F32, BF16)):
        other = same = convert(x[0], target)
        other += 1
        assert (same, other) == (1.5, 2.5)
    assert np.array([x[0], x[1]]).tolist() == [1.5, 1]
    with pytest.raises(TypeError, match=r"np\.round"):
        round(x)


def test_printing():
    assert str(as_array([1, 2.5], BF16)) == f"{as_array([1, 2.5], E4M3)}" == "[1 2.5]"
    assert repr(as_array([1, 2.5], F16)) == "Array([1. , 2.5], dtype=float16)"
    assert repr(as_array([[1], [2.5]], BF16)) == "Array([[1],\n       [2.5]], dtype=bfloat16)"


@given(arrays())
def test_copies(x):
    for duplicate in (x.copy(), copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert_same(duplicate, x)
        assert not np.shares_memory(duplicate, x)


@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_sorting_in_place_puts_nan_last(dtype):
    x, y = (as_array([3, np.nan, 1, 2], dtype) for _ in "xy")
    x.sort()
    y.partition(0)
    assert_same(x, astype([1, 2, 3, np.nan], dtype))
    assert y[0] == 1


def test_where_keeps_numbers_finite():
    x = as_array([1, 2], F16)
    assert_same(np.where(x > 0, x, -1e9), x)
    assert_same(np.where(x > 1, x, -np.inf), astype([-np.inf, 2], F16))
    assert_same(np.where(x, 0.1, 0.2), np.array([0.1, 0.1]))
    assert_same(np.where(x > 1, x, -1e9), astype([-65504, 2], F16))


def test_any_sequence_can_be_joined():
    parts = [as_array([1], F16), as_array([2], E4M3)]
    assert_same(np.concatenate(collections.deque(parts)), astype([1, 2], F16))


def test_the_class_cannot_be_called():
    with pytest.raises(TypeError, match=r"autocast\.cast"):
        autocast.Array([1, 2])


def test_numpys_assertions_work():
    x = as_array([1, np.nan, np.inf], BF16)
    np.testing.assert_allclose(x, [1.001, np.nan, np.inf], rtol=0.01)
    with pytest.raises(AssertionError):
        np.testing.assert_array_equal(x, [2, np.nan, np.inf])


@pytest.mark.parametrize(
    "single", [np.sum, np.mean, np.var, lambda x: x[0], lambda x: x @ x, lambda x: x[0] * 2]
)
def test_adding_to_a_single_value_leaves_its_other_names_alone(single):
    total = first = single(as_array([1, 3], BF16))
    before = float(first)
    total += 1
    assert (float(first), float(total), int(total)) == (before, before + 1, before + 1)
    total += np.ones(2, int)
    assert total.shape == (2,)


def test_astype_can_insist_on_the_same_values():
    assert as_array([2], F16).astype(int, casting="same_value") == 2
    for dtype in (int, E4M3):
        with pytest.raises(ValueError, match="change"):
            as_array([1.0625], F16).astype(dtype, casting="same_value")


@given(arrays(shape=filled_shapes), st.sampled_from(["edge", "wrap", "reflect", "symmetric", 0.3]))
@quiet
def test_padding(x, mode):
    options = {"mode": mode} if isinstance(mode, str) else {"constant_values": (mode, -1)}
    assert_same(np.pad(x, (1, 2), **options), astype(np.pad(wide(x), (1, 2), **options), x.dtype))
