"""`cast` equals `astype`, and says when it overflows."""

import collections
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    FLOATS,
    LAYOUTS,
    MAIN,
    NARROW,
    as_array,
    assert_same,
    astype,
    every_value,
    largest,
    lay_out,
    plain_arrays,
    quiet,
    scope,
    seeds,
    wrapper,
)

from autocast import cast

floats = st.sampled_from(FLOATS)


@pytest.mark.parametrize("source", NARROW, ids=str)
@pytest.mark.parametrize("target", FLOATS, ids=str)
@quiet
def test_every_code(source, target):
    codes = every_value(source)
    assert_same(cast(codes, target), astype(codes, target))


def finite_values(dtype):
    values = astype(every_value(dtype), F64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("source", [F32, F64], ids=str)
@pytest.mark.parametrize("target", NARROW, ids=str)
@quiet
def test_around_every_midpoint(source, target):
    values = finite_values(target)
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    middle = ((values[:-1] + values[1:]) / 2).astype(source)
    below, above = np.nextafter(middle, -np.inf), np.nextafter(middle, np.inf)
    for probes in (below, middle, above):
        assert_same(cast(probes, target), probes.astype(target))
        # Without the ends, which overflow, the kernels take their path for values in range.
        assert_same(cast(probes[1:-1], target), probes[1:-1].astype(target))
    np.testing.assert_array_equal(astype(cast(below[1:], target), F64), values[1:-1])
    np.testing.assert_array_equal(astype(cast(above[:-1], target), F64), values[1:-1])


@given(plain_arrays(floats), floats)
@quiet
def test_equals_astype_and_copies(x, target):
    result = cast(x, target)
    assert_same(result, astype(x, target))
    assert not np.shares_memory(result, x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_large_arrays(dtype, layout):
    x = np.random.default_rng(0).normal(size=(301, 7, 53))
    for source, target in ((F32, dtype), (F64, dtype), (dtype, F32)):
        values = lay_out(x.astype(source), layout)
        assert_same(cast(values, target), astype(values, target))
    assert cast(x.T, dtype).flags.f_contiguous


def test_float64_is_rounded_once():
    assert float(cast(1 + 2**-8 + 2**-30, BF16)) == 1.0078125


def test_float8_overflow():
    x = np.array([464, 465, -500, np.inf])
    with pytest.warns(RuntimeWarning, match="overflow") as caught:
        assert_same(cast(x, E4M3), astype([448, np.nan, np.nan, np.nan], E4M3))
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(cast(x[:3], E4M3, saturate=True), astype([448, 448, -448], E4M3))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("size", [1, 1000])
def test_an_infinity_that_becomes_nan_is_reported(saturate, size):
    infinities = np.full(size, -np.inf, F32)
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert np.isnan(cast(infinities, E4M3, saturate=saturate)).all()
    assert (cast(infinities, F16, saturate=saturate) == -np.inf).all()
    assert np.isnan(cast(infinities * np.nan, E4M3, saturate=saturate)).all()


@given(plain_arrays(floats), floats)
@quiet
def test_saturation_clamps_finite_values_only(x, target):
    values = astype(x, F64)
    limit = largest(target)
    expected = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
    assert_same(cast(x, target, saturate=True), astype(expected, target))


@given(plain_arrays(floats), floats)
def test_overflow_is_a_value_becoming_another_that_is_not_finite(x, target):
    before, after = astype(x, F64), astype(astype(x, target), F64)
    expected = ~np.isnan(before) & ~np.isfinite(after) & (after != before)
    calls = []
    with np.errstate(all="call", call=lambda kind, flag: calls.append(kind)):
        cast(x, target)
    assert calls == ["overflow"] * int(expected.any())


@pytest.mark.parametrize("dtype", [*NARROW, F32], ids=str)
@pytest.mark.parametrize("size", [1, 100_003])
def test_overflow_obeys_errstate(dtype, size):
    x = np.zeros(size)
    x[-1] = largest(dtype) * 1.5
    with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="overflow"):
        cast(x, dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with np.errstate(over="ignore"):
            cast(x, dtype)
        assert not caught
        cast(x, dtype)
        assert len(caught) == 1


def test_nests_keep_their_types_and_other_leaves():
    Pair = collections.namedtuple("Pair", "x y")
    ids, mask = np.arange(3), np.ones(2, bool)
    nest = collections.defaultdict(list, a=[Pair(np.ones(2), ids)], b=(0.5, 3, "x", None, mask, 1j))
    result = cast(nest, F16)
    assert result.default_factory is list
    assert_same(result["a"][0].x, np.ones(2, F16))
    assert result["a"][0].y is ids
    assert_same(result["b"][0], np.float16(0.5))
    assert all(new is old for new, old in zip(result["b"][1:], nest["b"][1:], strict=True))
    assert nest["a"][0].x.dtype == F64


def test_a_variable_is_cast_as_it_reads():
    v = wrapper(1.001)
    assert cast(v, F64) == np.float32(1.001)
    with scope(BF16):
        assert cast(v, F64) == 1


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (1.0, {"rounding": "up"}, ValueError, "'nearest' or 'stochastic'"),
        (1.0, {"rng": np.random.default_rng(0)}, ValueError, "rounding='stochastic'"),
        (1.0, {"rounding": "stochastic", "rng": 3}, TypeError, "default_rng"),
        (np.ma.masked_equal([1.0], 1), {}, TypeError, "mask would be lost"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=message):
        cast(x, F16, **options)


def stochastic(x, dtype, seed, **options):
    return cast(x, dtype, rounding="stochastic", rng=np.random.default_rng(seed), **options)


@given(st.sampled_from(NARROW), st.data(), st.floats(0, 1), seeds, st.sampled_from([F32, F64]))
def test_stochastic_rounding_is_unbiased(dtype, data, fraction, seed, source):
    values = finite_values(dtype)
    index = data.draw(st.integers(0, len(values) - 2))
    low, high = values[index : index + 2]
    x = np.full(40_000, low + fraction * (high - low), source)
    fraction = (float(x[0]) - low) / (high - low)
    result = astype(stochastic(x, dtype, seed), F64)
    assert set(result) <= {low, high}
    assert abs(np.mean(result == high) - fraction) < 6 * 0.5 / np.sqrt(x.size)  # six sigma


@given(plain_arrays(floats), floats, seeds)
@quiet
def test_stochastic_rounding_repeats_and_keeps_what_fits(x, dtype, seed):
    assert_same(stochastic(x, dtype, seed), stochastic(x.copy(), dtype, seed))
    assert_same(stochastic(astype(x, dtype), dtype, seed), astype(x, dtype))


def test_stochastic_rounding_out_of_range():
    x = np.array([1e9, -np.inf, np.nan])
    assert_same(stochastic(x, F16, 0, saturate=True), as_array([65504, -np.inf, np.nan], F16))
    with pytest.warns(RuntimeWarning, match="overflow"):
        stochastic(x, F16, 0)


def test_stochastic_draws_are_independent():
    """Of their neighbours at any power of two's distance, and of the next call's."""
    rng, x = np.random.default_rng(0), np.full(1 << 18, 1 + 2**-11, F32)
    first, second = (
        np.sign(astype(cast(x, F16, rounding="stochastic", rng=rng), F64) - x) for _ in range(2)
    )
    for other in (second, *(np.roll(first, 1 << k) for k in range(17))):
        assert abs(np.mean(first * other)) < 5 / np.sqrt(x.size)


def test_a_list_subclass_keeps_its_items_and_attributes():
    class Window(list):
        def __init__(self, size, items=()):
            super().__init__(items)
            self.size = size

    found = cast(Window(5, [1.001, 2]), "float16")
    assert (type(found), found.size, found) == (Window, 5, [np.float16(1.001), 2])
