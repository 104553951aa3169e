"""Writes ignore the scope, happen in the master's dtype, and are all or nothing."""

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
    NARROW,
    arrays,
    as_array,
    assert_same,
    astype,
    filled_shapes,
    in_threads,
    plain_arrays,
    quiet,
    scope,
    scope_dtypes,
    wide,
    wrapper,
)

from autocast import AutoCastVariable, IndexedSlices, Variable

master_dtypes = st.sampled_from([F32, F64, BF16])
IN_PLACE = [
    operator.iadd,
    operator.isub,
    operator.imul,
    operator.itruediv,
    operator.ifloordiv,
    operator.imod,
]
SCATTERS = {
    "update": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}


def computed(values, master):
    """Return `values` in the dtype that updates of `master` are computed in."""
    return astype(values, F64 if master.dtype.type is np.float64 else F32)


@given(plain_arrays(master_dtypes), scope_dtypes, st.data())
@quiet
def test_assignments(master, dtype, data):
    value = data.draw(plain_arrays(st.sampled_from([*NARROW, F32, F64]), master.shape))
    delta = data.draw(arrays(shape=master.shape) | plain_arrays(F64, master.shape))
    old, step = computed(master, master), computed(delta, master)
    for name, given_value, expected in [
        ("assign", value, value),
        ("assign_add", delta, old + step),
        ("assign_sub", delta, old - step),
    ]:
        v = wrapper(master)
        with scope(dtype):
            assert getattr(v, name)(given_value) is v
        assert_same(v.numpy(), astype(expected, master.dtype.type))


@given(plain_arrays(master_dtypes), scope_dtypes, st.sampled_from(IN_PLACE), st.data())
@quiet
def test_in_place_operators_broadcast(master, dtype, op, data):
    delta = data.draw(arrays(shape=master.shape[data.draw(st.integers(0, master.ndim)) :]))
    v = wrapper(master)
    with scope(dtype):
        assert op(v, delta) is v
    assert_same(v.numpy(), astype(op(computed(master, master), wide(delta)), master.dtype.type))


@given(plain_arrays(master_dtypes), scope_dtypes, st.data())
@quiet
def test_item_assignment(master, dtype, data):
    key = data.draw(hnp.basic_indices(master.shape) | hnp.arrays(bool, master.shape))
    value = data.draw(plain_arrays(F64, np.shape(master[key])))
    v, expected = wrapper(master), master.copy()
    with scope(dtype):
        v[key] = value
    expected[key] = astype(value, master.dtype)
    assert_same(v.numpy(), expected)


@given(
    plain_arrays(master_dtypes, filled_shapes, special=False),
    scope_dtypes,
    st.sampled_from([*SCATTERS]),
    st.data(),
)
@quiet
def test_scatters_apply_each_mention_in_turn(master, dtype, name, data):
    nd = name not in ("mul", "div") and data.draw(st.booleans())
    lengths = master.shape[: data.draw(st.integers(1, master.ndim)) if nd else 1]
    batch = data.draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4))
    indices = np.stack(
        [data.draw(hnp.arrays(int, batch, elements=st.integers(-n, n - 1))) for n in lengths], -1
    )
    values = data.draw(plain_arrays(F32, batch + master.shape[len(lengths) :], special=False))
    expected = computed(master, master)
    for position in np.ndindex(batch):
        where = tuple(indices[position])
        expected[where] = SCATTERS[name](expected[where], computed(values[position], master))
    v = wrapper(master)
    with scope(dtype):
        if nd:
            assert getattr(v, f"scatter_nd_{name}")(indices, values) is v
        else:
            assert getattr(v, f"scatter_{name}")(IndexedSlices(values, indices[..., 0])) is v
    assert_same(v.numpy(), astype(expected, master.dtype.type))


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "add": [17, 20, 70],
        "sub": [3, 20, -10],
        "mul": [100, 20, 1200],
        "div": [1, 20, 0.75],
        "max": [10, 20, 40],
        "min": [2, 20, 30],
        "update": [5, 20, 40],
    }.items(),
)
def test_scatters_give_what_keras_gives(name, expected):
    v = wrapper([10.0, 20, 30])
    assert getattr(v, f"scatter_{name}")(IndexedSlices([2, 40, 5], [0, 2, 0])).tolist() == expected


def test_scatter_corners():
    v = wrapper(np.zeros((2, 3)))
    v.batch_scatter_update(IndexedSlices([[1, 2], [3, 4]], [[0, 2], [1, 1]]))
    assert v.tolist() == [[1, 0, 2], [0, 4, 0]]
    v.scatter_add(IndexedSlices(1, 0)).scatter_max(IndexedSlices(np.nan, [0, 1]))
    assert v.tolist() == [[2, 1, 3], [0, 4, 0]]
    narrow = wrapper([0.0], F16).scatter_add(IndexedSlices(1, np.zeros(4096, np.int8)))
    assert narrow.tolist() == [4096]
    tall = wrapper(np.zeros(1000)).scatter_add(IndexedSlices(1, np.array([-1], np.int8)))
    assert tall[999] == 1
    assert wrapper(np.zeros((0, 2))).scatter_add(IndexedSlices(1, [])).shape == (0, 2)


def test_small_updates_reach_the_master():
    v = wrapper(1.0)
    with scope(F16):
        for _ in range(8):
            v.assign_add(2**-12)
        assert v.assign_sub(0, read_value=False) is None
    assert v.numpy() == 1.001953125


REPLACEMENTS = [
    lambda v, x: v.assign(x),
    lambda v, x: v.assign([x[0], 1.0]),
    lambda v, x: v.__setitem__(slice(None), x),
    lambda v, x: v.scatter_update(IndexedSlices(x, [0, 1])),
    lambda v, x: v.scatter_nd_update([[0], [1]], x),
    lambda v, x: v.batch_scatter_update(IndexedSlices(x, [0, 1])),
]


@given(st.sampled_from(REPLACEMENTS), st.sampled_from(NARROW))
def test_replacing_with_a_narrow_result_is_refused(replace, dtype):
    v = wrapper([1.001, 2.0], name="dense.kernel")
    with scope(dtype):
        for value in (v + 1, wrapper([1.0, 1.0]).read_value()):
            with pytest.raises(
                ValueError, match=rf"{dtype}.*float32 variable 'dense.kernel'.*assign_add"
            ):
                replace(v, value)
        assert_same(v.numpy(), np.array([1.001, 2], F32))
        replace(v, np.ones(2, dtype))
        replace(own := wrapper([0, 0], dtype), v * 1)
    assert v.tolist() == own.tolist() == [1, 1]


BAD_WRITES = [
    (ValueError, lambda v: v.assign(1.0)),
    (ValueError, lambda v: v.assign([[1, 2, 3]])),
    (ValueError, lambda v: v.assign_add([1.0])),
    (ValueError, lambda v: v.__iadd__(np.ones((2, 3)))),
    (ValueError, lambda v: v.__imatmul__(np.ones((3, 2)))),
    (ValueError, lambda v: v.__imatmul__(np.ones(3))),
    (ValueError, lambda v: v.__setitem__(slice(2), [1, 2, 3])),
    (ValueError, lambda v: v.scatter_add(IndexedSlices([1, 2], [0]))),
    (ValueError, lambda v: v.scatter_nd_add([[0]], 1.0)),
    (ValueError, lambda v: v.scatter_div(IndexedSlices([2, 0], [0, 1]))),
    (ValueError, lambda v: v.batch_scatter_update(IndexedSlices([[1]], [[0]]))),
    (TypeError, lambda v: v.assign(["1", "2", "3"])),
    (TypeError, lambda v: v.assign(None)),
    (TypeError, lambda v: v.assign(np.ones(3) * 1j)),
    (TypeError, lambda v: v.assign(np.ma.ones(3))),
    (TypeError, lambda v: v.scatter_add(([1], [0]))),
    (IndexError, lambda v: v.scatter_add(IndexedSlices([1, 1], [0, 3]))),
    (IndexError, lambda v: v.scatter_update(IndexedSlices([1, 1], [0, -4]))),
    (IndexError, lambda v: v.scatter_nd_add([[0, 0]], [1])),
    (IndexError, lambda v: v.__setitem__([0, 3], 0)),
    (FloatingPointError, lambda v: v.assign([0, 0, 1e300])),
    (FloatingPointError, lambda v: v.__imul__([2, 2, 3e38])),
    (FloatingPointError, lambda v: v.scatter_mul(IndexedSlices([2, 3e38], [0, 2]))),
]


@pytest.mark.parametrize(("error", "write"), BAD_WRITES)
def test_a_write_that_fails_changes_nothing(error, write):
    v = wrapper([1.0, 2.0, 3.0])
    with scope(F16), np.errstate(over="raise"):
        with pytest.raises(error):
            write(v)
        assert v.numpy().tolist() == v.tolist() == [1, 2, 3]


def test_integer_variables_lose_nothing_silently():
    v = Variable([1, 2], dtype="int32")
    v.assign(np.array([3.0, 4.0])).assign_add([True, 1])
    v <<= 1
    for error, write in [
        (TypeError, lambda: v.assign([2.0, 2.0])),
        (TypeError, lambda: v.__itruediv__(2)),
        (TypeError, lambda: v.scatter_div(IndexedSlices([2, 2], [0, 0]))),
        (ValueError, lambda: v.assign(np.array([1.5, 2]))),
        (ValueError, lambda: v.assign([2**31, 0])),
        (ValueError, lambda: v.assign([2**70, 0])),
        (ValueError, lambda: Variable([-(2**63) - 1], dtype=int)),
        (ValueError, lambda: v.assign(as_array([np.nan, 0], BF16))),
    ]:
        with pytest.raises(error):
            write()
    assert_same(v.numpy(), np.array([8, 10], np.int32))


def test_a_counter_passes_two_to_the_31():
    assert int(Variable(0).assign_add(2**31 - 1).assign_add(2)) == 2**31 + 1


def test_a_variable_can_be_written_from_itself():
    v = wrapper([[1.0, 2.0], [3.0, 4.0]])
    v[::-1] = v
    v += v.T
    v @= v
    assert v.tolist() == [[61, 50], [50, 41]]


def test_constraints_are_only_stored():
    assert Variable(1.0, constraint=abs).assign(-1.0) == -1


def test_concurrent_writes_are_atomic_and_reads_are_whole():
    plain, steps = Variable(np.zeros(40_000, F32)), 60
    rows = IndexedSlices(1.0, np.arange(plain.size))

    def writer(write):
        return lambda: [write(AutoCastVariable(plain)) for _ in range(steps)]

    def reader(dtype):
        @scope(dtype)
        def read():
            v, last = AutoCastVariable(plain), 0
            for _ in range(steps):
                for value in (v.read_value(), v[::999], v.numpy()):
                    assert last <= value.min() == value.max()
                    last = float(value.min())

        return read

    writes = [
        lambda v: v.__iadd__(1),
        lambda v: v.scatter_add(rows),
        lambda v: v.assign_sub(-np.ones(v.size)),
    ]
    in_threads(*map(writer, writes), *map(reader, (None, F16, BF16, F64)))
    with scope(F16):
        assert (AutoCastVariable(plain) == 3 * steps).all()


def test_variables_that_index_each_other_do_not_deadlock():
    a, b = Variable([0, 1]), Variable([1, 0])

    def work(one, other):
        return [
            (np.take(one.assign(one), other).tolist(), one[other].tolist()) for _ in range(1000)
        ]

    for results in in_threads(lambda: work(a, b), lambda: work(b, a)):
        assert results == [([1, 0], [1, 0])] * 1000
