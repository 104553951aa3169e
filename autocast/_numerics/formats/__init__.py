"""Floating-point formats, and the arguments that name them."""

from autocast._numerics.formats.format import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    NARROW,
    DType,
    Format,
    NDArray,
    holds,
)
from autocast._numerics.formats.names import as_dtype, as_float_dtype, is_floating

__all__ = [
    "FLOAT32",
    "FLOAT64",
    "FORMATS",
    "NARROW",
    "DType",
    "Format",
    "NDArray",
    "as_dtype",
    "as_float_dtype",
    "holds",
    "is_floating",
]
