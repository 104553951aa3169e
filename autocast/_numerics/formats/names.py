"""The arguments that name a dtype."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from autocast._numerics.formats.block_formats import BLOCK_FORMATS, BlockFormat
from autocast._numerics.formats.format import FORMATS, NARROW, DType, Format

_FLOAT8_NAMES = sorted(t.__name__ for t in NARROW if FORMATS[t].storage.itemsize == 1)
_ALIASES = {
    "bfloat16": ("bf16",),
    "float16": ("f16", "fp16"),
    "float32": ("f32", "fp32"),
    "float64": ("f64", "fp64"),
    **{
        name: tuple(prefix + name.removeprefix("float8_") for prefix in ("", "f8_", "fp8_"))
        for name in _FLOAT8_NAMES
        if name != "float8_e4m3"
    },
}
# Outside ml_dtypes (in the OCP standard, safetensors and on GPUs) "E4M3" has no infinity.
_ALIASES["float8_e4m3fn"] += ("e4m3", "f8_e4m3", "fp8_e4m3")
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}

# Each has float32 variables, and computes in this dtype.
MIXED_POLICIES = {"mixed_float16": "float16", "mixed_bfloat16": "bfloat16"}


@functools.lru_cache(64)
def _dtype_named(name: str) -> DType:
    lower = name.lower()
    if lower in ("f8", "fp8", "float8"):
        raise ValueError(
            f"the dtype {name!r} is ambiguous: name one of {', '.join(_FLOAT8_NAMES)} "
            "(or float64, if you meant NumPy's eight bytes)"
        )
    if lower in MIXED_POLICIES:
        raise ValueError(
            f"{name!r} names a policy, not a dtype: pass {MIXED_POLICIES[lower]!r}, which it "
            "computes in, or 'float32', which its variables are stored in"
        )
    if lower in BLOCK_FORMATS and lower not in (*_NAMES, *_ALIASES):
        raise ValueError(
            f"{name!r} is a format that weights are held in, not a dtype to compute in: pass it "
            f"as weights={lower!r} beside a dtype such as 'bfloat16', or to autocast.quantize"
        )
    try:
        return np.dtype(_NAMES.get(lower, lower if lower in np.sctypeDict else name))
    except (TypeError, ValueError, SyntaxError):
        raise ValueError(
            f"{name!r} is not a dtype: expected a name such as 'float32', 'float16', 'bfloat16' "
            "or 'float8_e4m3fn'"
        ) from None


def as_dtype(dtype: Any) -> DType:
    """Return the dtype, in native byte order, that a dtype argument names."""
    if type(dtype) is Format:
        return dtype.storage
    if isinstance(dtype, str | BlockFormat):
        dtype = _dtype_named(str(dtype))
    # NumPy makes the object dtype of any class that it does not know.
    elif isinstance(dtype, type) and not np.dtype(dtype).hasobject:
        dtype = np.dtype(dtype)
    if not isinstance(dtype, np.dtype):
        raise TypeError(
            f"expected a dtype, got {dtype!r:.80}: pass a NumPy or ml_dtypes type, or a name such "
            "as 'bfloat16'"
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_numpy_dtype(dtype: Any) -> DType:
    """Return the dtype that an argument of NumPy's names, with a Format as its narrow dtype."""
    if type(dtype) is Format:
        return dtype.storage
    is_class = isinstance(dtype, type) and issubclass(dtype, np.dtype)  # such as Float32DType
    found: DType = np.dtype(dtype.type if is_class else dtype)
    return found


def as_float_dtype(dtype: Any) -> DType:
    """Like `as_dtype`, for the dtype that values are cast to."""
    found = as_dtype(dtype)
    if found.type not in FORMATS:
        raise ValueError(
            f"cannot cast to {found}: expected a floating-point dtype such as 'float32', "
            "'float16' or 'bfloat16'"
        )
    if lacks := FORMATS[found.type]._lacks:
        raise ValueError(
            f"cannot cast to {found}: it has no {lacks}, so some values would silently become "
            "others. Use a signed float8 format such as 'float8_e4m3fn', or a wider one"
        )
    return FORMATS[found.type].storage


def is_floating(dtype: npt.DTypeLike) -> bool:
    """Return whether `dtype` is a real floating-point dtype, NumPy's or ml_dtypes'.

    `np.issubdtype` and `dtype.kind` do not know most of ml_dtypes' formats.

    Parameters
    ----------
    dtype
        A type, a dtype, a `Format` or a name, as for `cast`.

    Raises
    ------
    ValueError
        If a name is not that of a dtype, or is ambiguous as ``"fp8"`` is.
    TypeError
        If `dtype` is something else, such as an array or None.

    Examples
    --------
    >>> is_floating("bf16"), is_floating("float8_e4m3fn"), is_floating("complex64")
    (True, True, False)
    """
    return as_dtype(dtype).type in FORMATS
