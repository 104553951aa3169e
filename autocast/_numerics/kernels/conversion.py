"""Conversion between float dtypes."""

import numpy as np

from autocast._numerics.formats import FLOAT32, DType, NDArray
from autocast._numerics.kernels import reference
from autocast._numerics.kernels.backend import NATIVE, native


def convert(array: NDArray, dtype: DType, saturate: bool = False) -> tuple[NDArray, bool]:
    """Return a new plain array of floats in `dtype`, and whether a value overflowed."""
    if NATIVE and (done := native.convert(array, dtype, saturate)) is not NotImplemented:
        return done
    return reference.convert(array, dtype, saturate)


def to_float32(narrow: NDArray) -> NDArray:
    return convert(narrow, FLOAT32)[0]


def to_integers(floats: NDArray, dtype: DType) -> NDArray:
    """As `astype`, but what is out of range becomes the nearest integer that `dtype` has."""
    limits = np.iinfo(dtype)
    # float32 has both of these, since each is zero or a power of two.
    low, is_above = limits.min, floats >= float(limits.max + 1)
    integers = np.where(is_above, 0, np.maximum(floats, float(low))).astype(dtype)
    integers[is_above] = limits.max
    return integers
