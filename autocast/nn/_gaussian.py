"""The normal distribution function, which NumPy lacks."""

import functools
import math
from typing import Any

import numpy as np

from autocast._numerics.formats import NDArray

_FAR = 26.0  # Beyond this, erfc is below the range of float64.


@functools.cache
def _fit(degree: int) -> tuple[list[float], float, float]:
    """Fit ``erfc(z) * exp(z**2) / t``, which is nearly flat, as a polynomial in t = 2 / (2 + z)."""

    def scaled(ts: NDArray) -> Any:
        return [math.erfc(z := 2 / t - 2) * math.exp(z * z) / t for t in ts]

    fit = np.polynomial.Chebyshev.interpolate(scaled, degree, (2 / (2 + _FAR), 1))
    offset, slope = map(float, fit.mapparms())
    return np.polynomial.chebyshev.cheb2poly(fit.coef)[::-1].tolist(), offset, slope


def cdf(x: NDArray) -> Any:
    """Return the probability that a standard normal value is below `x`, in x's wide dtype."""
    coefficients, offset, slope = _fit(10 if x.itemsize == 4 else 24)
    z = np.minimum(abs(x) * math.sqrt(0.5), _FAR)
    t = 2 / (2 + z)
    u, tail = offset + slope * t, np.zeros_like(t)
    for coefficient in coefficients:
        tail *= u
        tail += coefficient
    tail *= 0.5 * t * np.exp(-z * z)
    return np.where(x < 0, tail, 1 - tail)


def pdf(x: NDArray) -> Any:
    return np.exp(-0.5 * np.minimum(abs(x), 2 * _FAR) ** 2) / math.sqrt(2 * math.pi)
