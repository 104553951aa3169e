"""Stochastic rounding, and the reference implementation of its kernel."""

from typing import Any

import numpy as np

from autocast._context import errstate
from autocast._numerics.formats import FLOAT64, FORMATS, DType, NDArray
from autocast._numerics.kernels.backend import NATIVE, native
from autocast._numerics.kernels.conversion import convert

_BLOCK = 1 << 15


def _scramble(x: Any) -> Any:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _draws(key: int, start: int, count: int) -> Any:
    """Return 32 random bits for each of the positions in a block, as stochastic.h does."""
    places = np.arange(count, dtype=np.uint32) + np.uint32(start % 2**32)
    high = np.uint32(((key >> 32) + (start >> 32)) % 2**32)
    return _scramble(_scramble(places ^ np.uint32(key % 2**32)) + high)


def reference(array: NDArray, dtype: DType, saturate: bool, key: int) -> tuple[NDArray, bool]:
    format, flat = FORMATS[dtype.type], array.reshape(-1)
    result, overflowed = np.empty(flat.shape, dtype), False
    for start in range(0, flat.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        with errstate(all="ignore"):
            values = flat[block].astype(flat.dtype if flat.itemsize > 8 else FLOAT64)
            binade = np.maximum(np.frexp(values)[1] - 1, format.min_exponent)
            exponent = binade - format.mantissa_bits
            fraction, steps = np.modf(np.ldexp(np.abs(values), -exponent))
            goes_up = _draws(key, start, values.size) < np.floor(fraction * 2**32)
            chosen = np.ldexp(steps + goes_up, exponent)
            values = np.where(np.abs(values) <= format.max, np.copysign(chosen, values), values)
        result[block], overflow = convert(values, dtype, saturate)
        overflowed |= overflow
    return result.reshape(array.shape), overflowed


def round_stochastically(
    array: NDArray, dtype: DType, saturate: bool, key: int
) -> tuple[NDArray, bool]:
    """As `convert`, but each value goes up or down, with the odds that make its mean exact.

    The odds have 32 bits, and a draw follows from the 64-bit `key` and the value's place in C
    order. Values beyond the format's range have no upper neighbour, and are rounded to nearest.
    """
    if NATIVE and (done := native.stochastic(array, dtype, saturate, key)) is not NotImplemented:
        return done
    return reference(array, dtype, saturate, key)
