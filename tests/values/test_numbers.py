"""Single values, bounds, the choices of `where`, and casts to integers."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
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
    every_value,
    filled_shapes,
    largest,
    quiet,
    real,
    scope,
    scope_dtypes,
    wide,
)

ARITHMETIC = st.sampled_from([operator.add, operator.sub, operator.mul, operator.truediv])
SINGLES = st.sampled_from(
    [lambda x: x[1], lambda x: next(iter(x)), np.max, np.sum, lambda x: x @ x]
)


@given(arrays(shape=2), arrays(shape=2), SINGLES, ARITHMETIC, scope_dtypes, st.floats(width=32))
@quiet
def test_single_values_do_their_arithmetic_in_float32(x, y, single, op, scope_dtype, number):
    a, b = single(x), single(y)
    with scope(scope_dtype):
        for left, right in ((a, b), (a, number), (number, b), (np.float64(number), a)):
            found = op(left, right)
            assert type(found) is np.float32
            assert_same(found, op(wide(left), wide(right)))
        assert op(a, x).dtype == x.dtype


def test_running_totals_do_not_stall():
    losses, total = as_array(np.ones(1000), BF16), 0.0
    with scope(BF16):
        for loss in losses:
            total += loss
        assert total == sum(losses) == sum(-np.log(x / np.e) for x in losses).round() == 1000


def finite_values(dtype):
    values = astype(every_value(real(dtype)), F64)
    return np.unique(values[np.isfinite(values)])


def lower_bound(bound, dtype):
    """The oracle: a search among all of the format's values."""
    nearest, values = float(astype(bound, dtype)), finite_values(dtype)
    if nearest < bound and nearest in (0, 1, -1):
        return values[values >= bound][0]
    return max(nearest, values[0]) if bound >= values[0] else values[0]


NEAR_AN_EDGE = st.builds(
    lambda centre, sign, exponent: centre + sign * 10.0**exponent,
    st.sampled_from([0, 1, -1]),
    st.sampled_from([1, -1]),
    st.integers(-60, 0),
)


@given(arrays(shape=filled_shapes), NEAR_AN_EDGE | st.floats(-1e30, 10), st.data())
@quiet
def test_bounds_round_to_nearest_or_inwards(x, bound, data):
    spell = data.draw(st.sampled_from([float, np.float64, lambda x: [x]]))
    low, values = lower_bound(bound, x.dtype), astype(x, F64)
    raised, lowered = (
        astype(np.maximum(values, low), x.dtype),
        astype(np.minimum(values, -low), x.dtype),
    )
    for found, expected in (
        (np.maximum(x, spell(bound)), raised),
        (np.maximum(spell(bound), x), raised),
        (np.clip(x, spell(bound), None), raised),
        (x.clip(spell(bound), np.inf), raised),
        (np.maximum(x, spell(bound), out=x.copy()), raised),
        (np.minimum(x, spell(-bound)), lowered),
        (x.clip(-np.inf, spell(-bound)), lowered),
    ):
        assert found.dtype == x.dtype
        np.testing.assert_array_equal(found, astype(expected, F64))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("size", [1, 100_000])
def test_the_usual_guards_hold(dtype, size):
    zeros, ones = as_array(np.zeros(size), dtype), as_array(np.ones(size), dtype)
    with scope(dtype):
        assert (zeros / np.maximum(np.linalg.norm(zeros), 1e-12) == 0).all()
        for p in (ones, ones[0]):
            assert np.isfinite(np.log(1 - np.clip(p, 0, 1 - 1e-15))).all()
        assert np.fmax(zeros, 1e-60).all() and (np.fmin(ones, 1 - 1e-15) < 1).all()


def test_a_bound_of_a_wide_result_is_not_rounded():
    assert np.maximum(as_array([0], F16), 1e-12, dtype=F32) == np.float32(1e-12)


@given(arrays(shape=filled_shapes), st.floats(), st.booleans())
@quiet
def test_a_finite_number_that_where_selects_stays_finite(x, number, is_first):
    mask, limit = np.arange(x.size).reshape(x.shape) % 2 == 0, largest(x.dtype)
    kept = np.clip(number, -limit, limit) if np.isfinite(number) else number
    order = slice(None, None, 1 if is_first else -1)
    expected = np.where(mask, *[np.float32(kept), wide(x)][order])
    assert_same(np.where(mask, *[number, x][order]), astype(expected, x.dtype))


INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


@given(arrays(), st.sampled_from(INTEGERS))
@quiet
def test_a_cast_to_integers_saturates(x, dtype):
    x = np.where(np.isnan(x), 0, x)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = [int(min(max(value, low), high)) for value in astype(x, F64).ravel().tolist()]
    stored = np.empty(x.shape, dtype)
    np.copyto(stored, x, casting="unsafe")
    for found in (x.astype(dtype), np.astype(x, dtype), np.asarray(x, dtype), stored):
        assert found.dtype == dtype
        assert found.ravel().tolist() == expected


def test_full_scale_audio_does_not_wrap():
    assert (as_array([1, -1], BF16) * 32767).astype(np.int16).tolist() == [32767, -32768]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_an_infinite_number_stays_infinite(dtype):
    x, values = as_array([-np.inf, 1, np.inf], dtype), [-np.inf, 1, np.inf]
    assert np.clip(x, -np.inf, np.inf).tolist() == values
    assert np.where([False, True, True], x, -np.inf).tolist() == values
    assert np.where([True, True, False], x, [0, 0, np.inf]).tolist() == values
    assert np.where([True, True, False], x, np.array(np.inf)).tolist() == values


def test_single_values_add_in_float32_when_the_call_has_options():
    large, one = as_array([256, 1], BF16)
    assert_same(np.add(large, one, casting="same_kind"), np.float32(257))
