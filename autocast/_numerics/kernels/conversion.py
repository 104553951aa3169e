"""Conversion between float dtypes."""

from autocast._numerics.formats import DType, NDArray
from autocast._numerics.kernels import reference
from autocast._numerics.kernels.backend import NATIVE, native


def convert(array: NDArray, dtype: DType, saturate: bool = False) -> tuple[NDArray, bool]:
    """Return a new plain array of floats in `dtype`, and whether a finite value overflowed."""
    if NATIVE and (done := native.convert(array, dtype, saturate)) is not NotImplemented:
        return done
    return reference.convert(array, dtype, saturate)
