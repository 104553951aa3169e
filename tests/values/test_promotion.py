"""What widens a narrow operand, outside a scope and inside one."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FLOATS,
    NARROW,
    arrays,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    filled_shapes,
    holds,
    largest,
    narrow_dtypes,
    plain_arrays,
    quiet,
    real,
    scope,
    scope_dtypes,
    wide,
)

from autocast import cast

ARITHMETIC = st.sampled_from([operator.add, operator.sub, operator.mul, operator.truediv])
COMPARISONS = st.sampled_from(
    [getattr(operator, name) for name in ("lt", "le", "eq", "ne", "gt", "ge")]
)
spellings = st.sampled_from([float, np.float64, np.array])
wide_dtypes = st.sampled_from([F32, F64])


def numbers(shape):
    return st.one_of(
        st.builds(lambda spell, x: spell(x), spellings, st.floats()),
        st.integers(-(2**50), 2**50),
        st.booleans(),
        hnp.arrays(bool, shape),
        hnp.arrays(F64, shape).map(lambda x: x.tolist() if x.size else 1.0),
    )


@given(arrays(), ARITHMETIC, st.data())
@quiet
def test_numbers_enter_at_float32_and_never_widen(x, op, data):
    number = data.draw(numbers(x.shape))
    entered = np.asarray(number).astype(F32)
    assert_same(op(x, number), astype(op(wide(x), entered), x.dtype))
    assert_same(op(number, x), astype(op(entered, wide(x)), x.dtype))


def test_a_number_outside_the_format_is_still_usable():
    assert_same(as_array(60000, F16) / 1e6, np.float16(0.06))
    assert_same(as_array(0.5, F16) * [100_000], np.array([50_000], F16))


@pytest.mark.parametrize(("a", "b"), [*itertools.product(NARROW, FLOATS)], ids=str)
def test_two_floats_give_the_one_that_holds_the_other(a, b):
    dtype = a if holds(a, b) else b if holds(b, a) else F32
    x, y = as_array([1.5], a), astype([2], b)
    for join in (
        np.add,
        np.matmul,
        np.outer,
        lambda x, y: np.concatenate([x, y]),
        lambda x, y: np.where([True], x, y),
    ):
        assert_same(join(x, y), astype(join(wide(x), wide(y)), dtype))
        assert join(y, x).dtype == dtype
    assert np.result_type(x, y) == np.result_type(x, b) == np.result_type(x, 1.0, y, bool) == dtype


def test_the_order_of_three_floats_does_not_matter():
    for order in itertools.permutations([E4M3, E5M2, F16]):
        assert np.concatenate([as_array([1], dtype) for dtype in order]).dtype == F16


def test_scalars_other_than_float64_count_as_floats():
    x = as_array([1], F16)
    assert (x * np.float32(2)).dtype == (x * ml_dtypes.bfloat16(2)).dtype == F32
    assert (x * np.ones(1, "float4_e2m1fn")).dtype == F16


def test_no_drift_from_bfloat16():
    a = as_array(np.eye(2), BF16)
    for result in (a @ a, np.clip(a, 0.0, 1.0), a * np.sqrt(2), np.sqrt(2) * a, a**2, a**0.5):
        assert result.dtype == BF16


@given(narrow_dtypes, st.data(), spellings)
def test_a_cast_equals_its_number(dtype, data, spell):
    smallest = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    number = data.draw(st.floats(smallest, largest(dtype))) * data.draw(st.sampled_from([1, -1]))
    x = cast(number, dtype)
    assert x == spell(number)
    assert spell(number) <= x
    assert not x > spell(number)
    assert np.array_equal(x[None], [number])
    assert np.isin(x, [number])


@given(arrays(), COMPARISONS, spellings, st.floats() | st.floats(-500, 500))
@quiet
def test_comparisons_round_only_numbers_in_range(x, compare, spell, number):
    rounded = float(astype(number, x.dtype))
    seen = rounded if abs(number) <= largest(x.dtype) and rounded != 0 else number
    assert_same(compare(x, spell(number)), compare(astype(x, F64), seen))
    assert_same(compare(spell(number), x), compare(seen, astype(x, F64)))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_comparisons_beyond_the_range_are_exact(dtype):
    x = as_array([0, largest(dtype)], dtype)
    assert (x < 1e300).all()
    assert (x < np.inf).all()
    assert (x < largest(dtype) * (1 + 1e-12)).all()
    assert x[0] < 1e-300
    assert as_array(np.inf, F16) > 1e6


def test_integer_arrays_are_compared_unrounded():
    x = as_array([2048], F16)
    assert x == 2049
    assert x != np.array([2049])


INTEGERS = st.sampled_from([bool, np.int8, np.uint8, np.int16, np.uint16, np.int64, ">i4"])


def holds_integers(format, dtype):
    dtype = np.dtype(dtype)
    if dtype.itemsize > 2:
        return False
    values = np.array([0, 1]) if dtype.kind == "b" else np.arange(256**dtype.itemsize).astype(dtype)
    return np.array_equal(astype(astype(values, format), F64), values)


ELEMENTWISE = st.sampled_from(
    [
        operator.add,
        operator.truediv,
        np.maximum,
        lambda x, y: np.stack([x, y]),
        lambda x, y: np.append(x, y),
        lambda x, y: np.where(np.arange(x.shape[-1]) % 2 == 0, x, y),
        lambda x, y: np.outer(x, y),
        lambda x, y: np.einsum("...,...->...", x, y),
        lambda x, y: np.tensordot(x, y, 0),
        lambda x, y: np.clip(x, y, None),
    ]
)


@given(arrays(shape=filled_shapes), narrow_dtypes, wide_dtypes, ELEMENTWISE, st.data())
@quiet
def test_in_a_narrow_scope_a_wide_array_gives_float32(x, scope_dtype, dtype, op, data):
    y = data.draw(plain_arrays(dtype, x.shape))
    with scope(scope_dtype):
        assert_same(op(x, y) + 0, op(wide(x), wide(y)) + 0)
        assert_same(op(y, x) + 0, op(wide(y), wide(x)) + 0)
        assert op(y, y).dtype.type is dtype.type


@given(arrays(shape=filled_shapes), scope_dtypes, INTEGERS, ELEMENTWISE, st.data())
@quiet
def test_integers_that_the_format_cannot_hold_give_float32(x, scope_dtype, dtype, op, data):
    y = data.draw(
        hnp.arrays(
            dtype,
            x.shape,
            elements=None if np.dtype(dtype).itemsize < 4 else st.integers(-(2**24), 2**24),
        )
    )
    result = x.dtype if holds_integers(x.dtype, dtype) else F32
    with scope(scope_dtype):
        assert_same(
            op(x, y) + 0, astype(op(wide(x), wide(y)) + 0, result) + np.zeros((), real(result))
        )


PRODUCTS = st.sampled_from(
    [
        operator.matmul,
        np.dot,
        np.inner,
        np.vdot,
        np.vecdot,
        np.linalg.matmul,
        lambda x, y: np.tensordot(x, y, 1),
        lambda x, y: np.einsum("ij,jk", x, y),
        lambda x, y: np.einsum(x, [0, 1], y, [0, 1], [0]),
        lambda x, y: np.linalg.multi_dot([x, y]),
    ]
)


@given(
    narrow_dtypes, narrow_dtypes, st.sampled_from([F16, F32, F64, np.int64]), PRODUCTS, st.data()
)
@quiet
def test_in_a_narrow_scope_a_product_with_a_plain_array_has_its_dtype(
    format, scope_dtype, dtype, product, data
):
    x = data.draw(arrays(format, (3, 3), special=False))
    y = data.draw(plain_arrays(F32, (3, 3), special=False)).astype(dtype)
    for a, b in ((x, y), (y, x)):
        with scope(scope_dtype):
            found = product(a, b)
        assert_rounded(found, product(astype(a, F64), astype(b, F64)), scope_dtype, 1e-5)


@given(arrays(), COMPARISONS, scope_dtypes, wide_dtypes, st.data())
@quiet
def test_arrays_compare_exactly(x, compare, scope_dtype, dtype, data):
    nudge = data.draw(st.sampled_from([1, 1 + 1e-12, 1 - 1e-6]))
    y = (astype(x, F64).reshape(-1) * nudge).astype(dtype)
    with scope(scope_dtype):
        assert_same(compare(x.reshape(-1), y), compare(astype(x, F64).reshape(-1), y))
        assert_same(compare(y, x.reshape(-1)), compare(y, astype(x, F64).reshape(-1)))


@given(arrays(shape=filled_shapes), narrow_dtypes, ARITHMETIC, st.floats(-100, 100), st.data())
@quiet
def test_in_a_narrow_scope_numpys_scalars_are_numbers(x, scope_dtype, op, value, data):
    number = data.draw(st.sampled_from([np.float32, np.int64, np.float16, ml_dtypes.bfloat16]))(
        value
    )
    number = data.draw(st.sampled_from([number, np.array(number)]))
    with scope(scope_dtype):
        assert_same(op(x, number), astype(op(wide(x), wide(number)), x.dtype))


@given(arrays(shape=(2, 2)), st.sampled_from([None, F32, F64]), wide_dtypes, ARITHMETIC, st.data())
@quiet
def test_elsewhere_they_widen(x, scope_dtype, dtype, op, data):
    y = data.draw(plain_arrays(dtype, 2))
    with scope(F16), scope(scope_dtype):
        assert_same(op(x, y), op(astype(x, dtype), y))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_masks_and_inputs_do_not_drag_a_scope_to_float64(dtype):
    scores, batch = as_array(np.ones((3, 3)), dtype), np.full((3, 3), 0.1)
    with scope(dtype):
        assert (scores + (1 - np.tri(3)) * -1e4).dtype == F32
        assert (batch @ scores).dtype == np.einsum("ij,jk", batch, scores).dtype == dtype


def test_settings_take_no_part_in_promotion():
    x, two = as_array([[3, 1, 2]], BF16), np.int64(2)
    for result in (
        np.partition(x, np.array([1])),
        np.pad(x, np.array([1, 2])),
        np.insert(x, np.array([1]), 0.5),
        np.round(x, two),
        np.var(x, axis=two - 1, ddof=two),
        np.bincount(np.array([0, 1, 1]), x[0]),
        np.choose(np.array([0, 0, 0]), [x[0]]),
        np.quantile(x, np.array([0.3, 0.5])),
        np.add.reduceat(x, np.array([0, 1]), 1),
    ):
        assert result.dtype == BF16


def test_a_float32_total_stays_float32():
    total, h = np.zeros(2, F32), as_array([1, 1], BF16)
    with scope(BF16):
        for _ in range(1000):
            total = total + h
    assert_same(total, np.full(2, 1000, F32))


def test_ids_keep_their_values():
    ids, h = np.array([1001, 50257]), as_array([1, 1], BF16)
    with scope(BF16):
        for result in (np.column_stack([ids, h])[:, 0], np.where([True, True], ids, h), ids * h):
            assert result.tolist() == [1001, 50257]


def test_a_probability_of_one_always_wins():
    draws, p = np.random.default_rng(0).random(10**6), as_array([1], BF16)
    with scope(BF16):
        assert (draws < p).all() and (draws < p[0]).all()


@pytest.mark.parametrize("symbol", ["//", "+", "*", "/"])
@pytest.mark.parametrize("size", [10, 100_000])
def test_a_temporary_that_numpy_could_reuse_changes_no_dtype(symbol, size):
    names = {"np": np, "total": as_array([1, 2], BF16).sum()}
    expression = f"np.ones({size}) {symbol} total"
    with scope(BF16):
        assert eval(expression, names).dtype == F32
    assert eval(expression, names).dtype == F64


def test_lists_of_arrays_and_numbers():
    x = as_array([1, 2], BF16)
    assert_same(x + [x[1], x[0]], astype([3, 3], BF16))  # noqa: RUF005
    assert_same(np.append(x, []), x)
    assert_same(np.append(x, [0.5]), astype([1, 2, 0.5], BF16))
    assert_same(x * [x[1], 0.5], astype([2, 1], BF16))


def test_a_number_that_would_round_to_zero_is_compared_as_it_is():
    zeros = as_array([0, -0.0], F16)
    for tiny in (1e-12, [1e-12]):
        assert np.less(zeros, tiny).all() and not np.equal(zeros, tiny).any()


def test_a_product_of_narrow_operands_does_not_take_the_scopes_dtype():
    x = as_array([[257]], F16)
    with scope(BF16):
        assert_same(x @ as_array([[1]], F16), astype([[257]], F16))
        assert_same(x @ as_array([[1]], BF16), np.float32([[257]]))
