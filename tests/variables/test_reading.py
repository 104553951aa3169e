"""A use of a variable is that use of its value, and a value once read never changes."""

import contextlib
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    F16,
    F32,
    F64,
    adopt,
    arrays,
    as_array,
    assert_same,
    assert_same_values,
    astype,
    filled_shapes,
    plain_arrays,
    quiet,
    scope,
    scope_dtypes,
    shapes,
    wide,
    wrapper,
)

from autocast import AutoCastVariable, IndexedSlices, Variable, convert_to_array

master_dtypes = st.sampled_from([F32, F32, F64, BF16, F16])
BINARY = [getattr(operator, x) for x in "add sub mul truediv floordiv mod pow".split()]
BINARY += [getattr(operator, x) for x in "lt le eq ne gt ge".split()]
UNARY = [operator.neg, operator.pos, abs, np.exp, np.sum, np.ravel, convert_to_array]


def masters(shape=shapes):
    return plain_arrays(master_dtypes, shape)


def expected_read(master, dtype):
    return adopt(np.array(astype(master, master.dtype.type if dtype is None else dtype), order="C"))


@given(masters(), scope_dtypes)
@quiet
def test_a_wrapper_reads_as_its_cast_master(master, dtype):
    plain = Variable(master)
    v, expected = AutoCastVariable(plain), expected_read(master, dtype)
    with scope(dtype):
        for value in (v.read_value(), v.value(), v[...]):
            assert_same(value, expected)
        assert_same(np.asarray(v), wide(master) if master.itemsize < 4 else master)
        assert_same(Variable(v).numpy(), master)
        assert v.cast_dtype == expected.dtype
        assert v.dtype == v.true_dtype == plain.cast_dtype == master.dtype.type
        assert (v.shape, v.ndim, v.size, v.nbytes) == (
            master.shape,
            master.ndim,
            master.size,
            master.nbytes,
        )
        assert_same(v.numpy(), master)
        assert_same(plain.read_value(), master)
        for like in (np.zeros_like, np.ones_like, lambda x: np.full_like(a=x, fill_value=2)):
            assert_same(like(v), like(master))


@given(masters(), scope_dtypes, st.sampled_from(BINARY), st.data())
@quiet
def test_operators(master, dtype, op, data):
    """With a plain array, the master may be used instead: see test_masters.py."""
    v, value = wrapper(master), expected_read(master, dtype)
    is_narrow = dtype is not None and dtype.itemsize < 4
    others = arrays(shape=master.shape) if is_narrow else masters(master.shape).map(np.copy)
    other = data.draw(st.floats(-9, 9) | others)
    with scope(dtype):
        assert_same(op(v, other), op(value, other))
        assert_same(op(other, v), op(other, value))
        assert_same(op(v, v), op(value, value))
        assert_same(op(value, v), op(value, value))
        for function in UNARY:
            assert_same(function(v), function(value))


@given(masters(), scope_dtypes, st.data())
@quiet
def test_indexing(master, dtype, data):
    key = hnp.basic_indices(master.shape, allow_newaxis=True) | hnp.arrays(bool, master.shape)
    if master.size and master.ndim:
        key |= hnp.integer_array_indices(master.shape)
    key, v = data.draw(key), wrapper(master)
    with scope(dtype):
        item = v[key]
        assert_same(item, expected_read(master, dtype)[key])
    with contextlib.suppress(TypeError, ValueError):  # a single value, or a slice
        item[...] = 7
    assert_same(v.numpy(), master)


@given(masters(filled_shapes), scope_dtypes, st.data())
@quiet
def test_views_are_live(master, dtype, data):
    axes = data.draw(st.permutations(range(master.ndim)))
    arrange = data.draw(
        st.sampled_from(
            [
                lambda x: x.T,
                lambda x: x.transpose(axes),
                lambda x: x.transpose(*axes).reshape(-1, 1).mT,
                lambda x: x.reshape((1, -1)).T,
                lambda x: x.reshape(x.shape[::-1], order="F"),
            ]
        )
    )
    v = wrapper(np.zeros_like(master))
    with scope(BF16):
        view = arrange(v)
    v.assign(master)
    expected = arrange(expected_read(master, dtype))
    with scope(dtype):
        assert (view.shape, view.dtype, view.cast_dtype) == (
            expected.shape,
            v.dtype,
            expected.dtype,
        )
        assert_same(view.read_value(), expected)
        assert_same(view[-1], expected[-1])
        assert_same(view * 2, expected * 2)
        assert_same(view.numpy(), arrange(master))
        assert not view.read_value().flags.writeable


def test_products_and_iteration():
    v = wrapper([[1.0001, 2], [3, 4]])
    with scope(F16):
        assert_same(np.eye(2) @ v, np.array([[1, 2], [3, 4]], F16))
        assert_same(v @ v.T, np.array([[5, 11], [11, 25]], F16))
        assert_same(Variable([1.0, 0]).dot(v), np.array([1, 2], F16))
        assert [row.dtype for row in v] == [F16, F16]
        assert 1.0 in v
        assert (v == 1.0)[0, 0]
        assert divmod(v, 2)[1].tolist() == [[1, 0], [1, 0]]
    assert not (v == 1.0)[0, 0]
    with pytest.raises(TypeError):
        iter(wrapper(1.0))


def test_integer_variables_index_and_combine():
    i, table = Variable([1, 0]), wrapper([5.0, 6.0])
    assert table[i].tolist() == np.array([5, 6])[i].tolist() == [6, 5]
    assert [(i & 1).tolist(), (1 << i).tolist(), (~i).tolist()] == [[1, 0], [2, 1], [-2, -1]]
    assert "ab"[Variable(1)] == "b"


def test_out_of_range_reads():
    v = wrapper([70000.0, 1e-8, 1.0001])
    with scope(F16):
        for _ in range(2):  # the second read is cached, and says the same
            with pytest.warns(RuntimeWarning, match="overflow"):
                assert v.read_value().tolist() == [np.inf, 0, 1]
        assert v[1:].tolist() == [0, 1]
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            v[0]


def test_optimizer_state_stays_wide():
    with scope(F16):
        memory = np.zeros_like(wrapper([1.0])) + 1e-8
    assert_same(memory, np.array([1e-8], F32))


def test_sparse_reads():
    v = wrapper(np.arange(6.0).reshape(3, 2))
    with scope(F16):
        assert_same(v.sparse_read([2, -3, 2]), np.array([[4, 5], [0, 1], [4, 5]], F16))
        assert_same(v.sparse_read(1), np.array([2, 3], F16))
        assert_same(v.sparse_read([]), np.zeros((0, 2), F16))
        assert_same(v.gather_nd([[0, 1], [-1, 0]]), np.array([1, 4], F16))
        assert_same(v.gather_nd([[1]]), np.array([[2, 3]], F16))
    for bad in ([3], [-4], [1.0], [True], np.array([2**64 - 1], np.uint64)):
        with pytest.raises(IndexError):
            v.sparse_read(bad)
    for bad in ([[0, 2]], [[0, 0, 0]], 0):
        with pytest.raises(IndexError):
            v.gather_nd(bad)


def test_strict_conversion():
    v = wrapper([1.0])
    with scope(F16):
        assert_same(convert_to_array(v, "f16"), np.ones(1, F16))
        with pytest.raises(ValueError, match=r"float32.*reads as float16"):
            convert_to_array(v, F32)
    with pytest.raises(ValueError, match=r"float16.*reads as float32"):
        convert_to_array(v, F16)
    assert_same(convert_to_array([0.5]), np.array([0.5], F32))
    assert_same(convert_to_array(0.5, BF16), np.array(0.5, BF16))


def test_the_array_protocol():
    v = wrapper([1.0001])
    with scope(F16):
        assert np.array(v).flags.writeable
        assert_same(np.asarray(v, F32, copy=False), np.array([1.0001], F32))
        with pytest.raises(ValueError, match="copy"):
            np.asarray(v, F64, copy=False)


def test_variables_have_every_member_of_ndarray():
    memory = {"base", "ctypes", "data"}  # a variable's memory is not its user's
    removed = {"itemset", "newbyteorder", "ptp", "tostring"}  # by NumPy 2
    names = {name for name in dir(np.ndarray) if not name.startswith("_")} - memory - removed
    assert names - set(dir(Variable)) == set()


WRITES = [
    lambda v, x: v.assign(x),
    lambda v, x: v.assign_add(x),
    lambda v, x: v.__imul__(2),
    lambda v, x: v.__setitem__(0, x[0]),
    lambda v, x: v.scatter_sub(IndexedSlices(x[:1], [-1])),
]
READS = [
    lambda v: v.read_value(),
    lambda v: v.read_value()[::-1].T,
    lambda v: np.asarray(v),
    lambda v: np.asarray(v.T.read_value()).view(np.ndarray),
    lambda v: next(iter(v)),
    lambda v: v.ravel(),
    lambda v: v[:],
    lambda v: v.numpy(),
    lambda v: v[0],
    lambda v: v[[0]],
    lambda v: np.transpose(v)[0],
    lambda v: (v * 2)[::-1],
]


@given(
    masters(filled_shapes),
    scope_dtypes,
    st.sampled_from(READS),
    st.lists(st.sampled_from(WRITES), min_size=1),
)
@quiet
def test_a_value_once_read_never_changes(master, dtype, read, writes):
    v = wrapper(master)
    with scope(dtype):
        value = read(v)
        zeros = np.zeros((1, *value.shape), F32)  # which bring out the unrounded values
        before, unrounded = value.copy(), read(wrapper(master)) + zeros
        for write in writes:
            write(v, np.full(master.shape, 3.0))
            v.read_value()
        assert_same(value + zeros, unrounded)
    assert_same_values(value, before)


@pytest.mark.parametrize("dtype", [None, F16, F64], ids=str)
def test_snapshots_cannot_be_written(dtype):
    v = wrapper([1.0, 2.0])
    with scope(dtype):
        value = v.read_value()
        for write in (lambda: value.fill(0), lambda: value.setflags(write=True)):
            with pytest.raises(ValueError, match=r"read-only|WRITEABLE"):
                write()
        if dtype == F16:
            value.shape = (2, 1)  # An Array has no resize.
        elif np.lib.NumpyVersion(np.__version__) < "2.6.0a0":
            value.resize((2, 1))
        else:
            with pytest.raises(ValueError, match="read-only"):
                value.resize((2, 1))
        assert v.read_value().tolist() == [1, 2]


def test_a_variable_does_not_keep_what_it_was_given():
    given_first, given_later = np.ones(2, F32), np.ones(2, F32)
    first, later = Variable(given_first), Variable([0.0, 0.0]).assign(given_later)
    given_first[:] = given_later[:] = 5
    assert first.tolist() == later.tolist() == [1, 1]


CHANGES = [
    lambda v: np.add(v, 1, out=v),
    lambda v: np.add(as_array(1, F16), 1, v),
    lambda v: np.add(1, 1, out=v.T),
    lambda v: np.add.at(v, [0], 1),
    lambda v: np.copyto(v, as_array(0, F16)),
    lambda v: np.copyto(dst=v, src=0),
    lambda v: np.put(v, 0, 0),
    lambda v: np.putmask(v, np.ones((2, 2), bool), 0),
    lambda v: np.place(v, np.ones((2, 2), bool), 0),
    lambda v: np.fill_diagonal(v, 0),
    lambda v: np.nan_to_num(v, copy=False),
    lambda v: np.cumsum(np.ones((2, 2)), 0, None, v),
    lambda v: v.dot(v, v),
    lambda v: v.clip(0, 1, out=v),
    lambda v: v.fill(0),
    lambda v: v.sort(),
    lambda v: v.put(0, 0),
    lambda v: v.T.__setitem__(0, 0),
    lambda v: v.reshape(-1).__iadd__(1),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [None, F16], ids=str)
def test_changes_through_numpy_name_the_method_to_use(change, dtype):
    v = wrapper([[2.0, 1.0], [4.0, 3.0]])
    with scope(dtype), pytest.raises(TypeError, match="assign"):
        change(v)
    assert v.tolist() == [[2, 1], [4, 3]]


def test_a_plain_narrow_operand_does_not_bring_the_rules_to_an_uncast_read():
    v, other = wrapper(np.float64(0.1)), np.ones(2, F16)
    assert_same(v + other, v.read_value() + other)


@given(scope_dtypes, st.sampled_from("lt le gt ge eq ne".split()))
def test_comparisons_below_on_and_above(dtype, name):
    values, compare = np.array([1.0, 2.0, 3.0]), getattr(operator, name)
    with scope(dtype):
        assert_same(compare(wrapper(values), 2), compare(values, 2))
        assert_same(compare(2, wrapper(values)), compare(2, values))
