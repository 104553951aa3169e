"""Floating-point formats, and the arguments that name them."""

from autocast._numerics.formats.block_formats import BLOCK_FORMATS, BlockFormat
from autocast._numerics.formats.format import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    NARROW,
    DType,
    Format,
    NDArray,
    holds,
    public_dtype,
    storage_of,
)
from autocast._numerics.formats.names import as_dtype, as_float_dtype, as_numpy_dtype, is_floating

__all__ = [
    "BLOCK_FORMATS",
    "FLOAT32",
    "FLOAT64",
    "FORMATS",
    "NARROW",
    "BlockFormat",
    "DType",
    "Format",
    "NDArray",
    "as_dtype",
    "as_float_dtype",
    "as_numpy_dtype",
    "holds",
    "is_floating",
    "public_dtype",
    "storage_of",
]
