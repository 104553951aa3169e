"""A sum's error does not grow with its length, and its squares do not leave float32's range."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    F16,
    F32,
    F64,
    LAYOUTS,
    adopt,
    as_array,
    assert_rounded,
    astype,
    lay_out,
    quiet,
    seeds,
)

ALONG_AN_AXIS = {
    "sum": lambda x: x.sum(0, dtype=F32 if x.dtype != F64 else None),
    "mean": lambda x: x.mean(0),
    "masked mean": lambda x: x.mean(0, where=np.ones(x.shape, bool)),
    "nanmean": lambda x: np.nanmean(x, 0),
    "average": lambda x: np.average(x, 0, weights=x),
    "var": lambda x: x.var(0),
    "std": lambda x: np.std(x, axis=0),
    "norm": lambda x: np.linalg.norm(x, axis=0),
    "cumsum": lambda x: np.cumsum(x, 0, dtype=F32 if x.dtype != F64 else None)[-1],
    "einsum": lambda x: np.einsum("ij->j", x, dtype=F32 if x.dtype != F64 else None),
    "reduceat": lambda x: np.add.reduceat(x, [0], dtype=F32 if x.dtype != F64 else None),
}


@pytest.mark.parametrize("function", ALONG_AN_AXIS.values(), ids=ALONG_AN_AXIS)
@settings(max_examples=settings.default.max_examples // 10)
@given(st.sampled_from([F16, BF16]), st.integers(4097, 600_000), st.sampled_from(LAYOUTS), seeds)
def test_long_sums_are_as_exact_as_short_ones(function, dtype, length, layout, seed):
    values = astype(np.random.default_rng(seed).choice([0.8, 0.9], (length, 2)), dtype)
    found, exact = function(adopt(lay_out(values, layout))), function(astype(values, F64))
    assert_rounded(found, exact, found.dtype, 4e-6 * abs(exact))


def test_the_mean_of_twenty_million_rows():
    assert np.broadcast_to(as_array([1, 1], BF16), (20_000_000, 2)).copy().mean(0).tolist() == [
        1,
        1,
    ]


def test_many_additions_to_one_place():
    total = as_array([0], BF16)
    np.add.at(total, np.zeros(3_000_000, int), 0.7)
    assert total == 2.1e6


@given(
    st.integers(-120, 125),
    st.sampled_from([np.linalg.norm, np.std, np.mean, np.linalg.vector_norm, np.nanstd]),
    st.sampled_from([None, 0, 1]),
    seeds,
)
@quiet
def test_results_in_range_are_right_at_any_scale(exponent, function, axis, seed):
    values = astype(np.random.default_rng(seed).uniform(1, 4, (5, 6)) * 2.0**exponent, BF16)
    exact = function(astype(values, F64), axis=axis)
    assert_rounded(function(adopt(values), axis=axis), exact, BF16, 1e-5 * abs(exact))


def test_a_norm_whose_squares_overflow_float32():
    assert float(np.linalg.norm(as_array([3e20, 4e20], BF16))) == pytest.approx(5e20, rel=2**-7)


def test_a_result_out_of_range_still_overflows():
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert as_array([3e38, 3e38], BF16).sum() == np.inf
