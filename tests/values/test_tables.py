"""Functions of one 16-bit value are looked up, with the bits and the errors of float32's loops."""

import numpy as np
import pytest
import scipy.special
from support import BF16, F16, F32, adopt, as_array, assert_same, astype, every_value, quiet, wide

NUMPYS = [x for x in vars(np).values() if isinstance(x, np.ufunc) and "f->f" in x.types]
FUNCTIONS = {
    **{x.__name__: x for x in NUMPYS if x is not np.spacing},
    **{name: getattr(scipy.special, name) for name in "erf erfc expit logit ndtr gamma".split()},
    **{f"** {n}": lambda x, n=n: x**n for n in (3, -0.5, 1.5, -2, 0.3)},
    "power 0": lambda x: np.power(x, 0),  # NumPy 2.0's operator calls no ufunc for this.
}
each_dtype = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@each_dtype
@quiet
def test_every_value(function, dtype):
    codes = every_value(dtype)
    expected = astype(function(wide(codes)), dtype)
    # SciPy is given whole any array that has a result which it might report.
    is_usual = np.isfinite(wide(expected)) & (wide(expected) != 0)
    for key in (..., is_usual, slice(None, None, -3)):
        assert_same(function(adopt(codes)[key]), expected[key])


def errors_of(work):
    errors = set()
    with np.errstate(all="call", call=lambda kind, _: errors.add(kind)):
        work()
    return errors


@pytest.mark.parametrize(
    ("function", "value", "error"),
    [
        (np.log, 0, "divide by zero"),
        (np.log, -1, "invalid value"),
        (np.sqrt, -1, "invalid value"),
        (np.exp, 100, "overflow"),
        (np.exp, -200, "underflow"),
        (FUNCTIONS["** -2"], 0, "divide by zero"),
    ],
)
@each_dtype
def test_only_the_values_that_occur_raise_errors(function, value, error, dtype):
    h = as_array(np.ones(100_000), dtype)
    assert errors_of(lambda: function(h)) == set()
    h[77_777] = value
    assert errors_of(lambda: function(h)) == errors_of(lambda: function(wide(h))) == {error}


def test_an_overflow_in_the_rounding_is_reported():
    assert errors_of(lambda: np.exp(as_array([12], F16))) == {"overflow"}
    assert errors_of(lambda: scipy.special.gamma(as_array([12], F16))) == {"overflow"}


def test_scipys_own_errstate_holds():
    with scipy.special.errstate(all="raise"):
        assert_same(scipy.special.gammaln(as_array([1, 2], F16) + 2), astype(np.log([2, 6]), F16))
        with pytest.raises(scipy.special.SpecialFunctionError):
            scipy.special.gammaln(as_array([1, 0], F16))


@each_dtype
def test_in_place_and_wide_results(dtype):
    h = as_array(np.linspace(-3, 3, 5000).reshape(50, 100), dtype)
    for function in (np.tanh, scipy.special.erf):
        expected, own = function(wide(h)), h.copy().T
        assert_same(function(h, dtype=F32), expected)
        assert function(own, out=own) is own
        assert_same(own.T, astype(expected, dtype))
