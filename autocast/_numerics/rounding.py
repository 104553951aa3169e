"""Conversions between float dtypes, on plain arrays."""

from __future__ import annotations  # so that np.random is not imported

import os
import sys
import warnings
from types import FrameType
from typing import Any

import numpy as np

from autocast._numerics import twins
from autocast._numerics.backend import NATIVE, native
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, DType, NDArray
from autocast._numerics.operands import is_float, is_special

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STOCHASTIC_BLOCK = 1 << 15


def convert(array: NDArray, dtype: DType, saturate: bool = False) -> tuple[NDArray, bool]:
    """Return a new plain array of floats in `dtype`, and whether a finite value overflowed."""
    if NATIVE and (done := native.convert(array, dtype, saturate)) is not NotImplemented:
        return done
    return twins.convert(array, dtype, saturate)


def report_overflow(operation: str = "cast") -> None:
    """Do what `np.errstate` asks for. A warning names the line that called autocast."""
    message = f"overflow encountered in {operation}"
    mode = np.geterr()["over"]
    if mode == "raise":
        raise FloatingPointError(message)
    if mode == "warn":
        frame: FrameType | None = sys._getframe()
        level = 1
        while frame and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, RuntimeWarning, stacklevel=level)
    else:
        np.array(1e300).astype(FLOAT32)  # NumPy calls, logs, prints or ignores


def round_to(array: Any, dtype: DType, operation: str = "cast") -> NDArray:
    """Return floats as a plain array of `dtype`, which shares their memory if it can."""
    array = np.asarray(array)
    if array.dtype == dtype:
        return array  # type: ignore[no-any-return]
    result, overflowed = convert(array, dtype)
    if overflowed:
        report_overflow(operation)
    return result


def widen(value: Any) -> Any:
    """Return a float array or scalar below 32 bits as plain float32; anything else as it is."""
    if not is_float(value) or value.itemsize >= 4:
        return value
    if is_special(value):
        return value.astype(FLOAT32)
    wide = convert(np.asarray(value), FLOAT32)[0]
    return wide if isinstance(value, np.ndarray) else wide[()]


def round_stochastically(
    array: NDArray, dtype: DType, saturate: bool, rng: np.random.Generator
) -> tuple[NDArray, bool]:
    """As `convert`, but each value goes up or down, with the odds that make its mean exact.

    One draw is spent on each value, in C order. Values beyond the format's range have no upper
    neighbour, and are rounded to nearest.
    """
    format = FORMATS[dtype.type]
    flat = np.asarray(array).reshape(-1)
    result = np.empty(flat.shape, dtype)
    overflowed = False
    for start in range(0, flat.size, _STOCHASTIC_BLOCK):
        block = slice(start, start + _STOCHASTIC_BLOCK)
        with np.errstate(all="ignore"):
            values = flat[block].astype(np.promote_types(widen(flat[:0]).dtype, FLOAT64))
            binade = np.maximum(np.frexp(values)[1] - 1, format.min_exponent)
            exponent = binade - format.mantissa_bits
            fraction, steps = np.modf(np.ldexp(np.abs(values), -exponent))
            chosen = np.ldexp(steps + (rng.random(values.size) < fraction), exponent)
            values = np.where(np.abs(values) <= format.max, np.copysign(chosen, values), values)
        result[block], overflow = convert(values, dtype, saturate)
        overflowed |= overflow
    return result.reshape(array.shape), overflowed
