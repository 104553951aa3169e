"""What kind of thing a value is, and how autocast's own code gets at its narrow bits.

That code must not call `np.asarray` on what may be an Array, which would make a float32 copy, nor
look into its `dtype`, which answers for float32. It uses `as_plain` and `dtype_of`.
"""

from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.array import Array, unwrap
from autocast._numerics.dispatch.value import Value, is_foreign
from autocast._numerics.formats import FORMATS, NARROW, DType, Format, NDArray
from autocast._numerics.kernels.conversion import to_float32

_PLAIN = (np.ndarray, np.generic)
ARRAYS = (Array, np.ndarray)
NUMPY_VALUES = (Array, *_PLAIN)


def dtype_of(value: Any) -> DType:
    """Return the real dtype of anything that has a `dtype`."""
    dtype = value._narrow.dtype if type(value) is Array else value.dtype
    return dtype.storage if type(dtype) is Format else dtype


def is_float(value: Any) -> bool:
    """Return whether `value` is an Array, or a NumPy array or scalar of floats."""
    return type(value) is Array or (isinstance(value, _PLAIN) and value.dtype.type in FORMATS)


def is_narrow(value: Any) -> bool:
    """Return whether `value` is an Array, or a NumPy array or scalar of a narrow dtype."""
    return type(value) is Array or (isinstance(value, _PLAIN) and value.dtype.type in NARROW)


def is_scalar(value: Any) -> bool:
    """Return whether `value` is no array, or stands where NumPy would have a scalar."""
    return bool(value._is_scalar) if isinstance(value, Value) else not isinstance(value, np.ndarray)


def is_special(value: Any) -> bool:
    """Return whether `value` is an array that means more than its values, such as a masked one."""
    return issubclass(type(value), np.ndarray) and is_foreign(type(value))


def plain(value: Any) -> Any:
    """Return an Array, or an ordinary subclass of ndarray, as NumPy's own type."""
    if type(value) is Array:
        return unwrap(value)
    is_subclass = type(value) is not np.ndarray and issubclass(type(value), np.ndarray)
    return np.asarray(value) if is_subclass and not is_foreign(type(value)) else value


def _plain_values(leaf: Any) -> Any:
    return leaf._plain("Conversion to an ndarray") if isinstance(leaf, Value) else leaf


def _widened(leaf: Any) -> Any:
    return to_float32(np.asarray(leaf)) if is_narrow(leaf) else leaf


def as_plain(value: Any) -> NDArray:
    """As `np.asarray`, but narrow values stay narrow, and a variable gives what it reads as."""
    if type(value) is np.ndarray:
        return value
    if type(value) is Array:
        return value._narrow
    if not isinstance(value, (list, tuple)):
        return np.asarray(_plain_values(value))
    value = _nest.map_leaves(_plain_values, value)
    if len({getattr(leaf, "dtype", None) for leaf in _nest.leaves(value)}) > 1:
        value = _nest.map_leaves(_widened, value)  # ml_dtypes' formats promote with few others.
    return np.asarray(value)


def refuse_masked(value: Any) -> None:
    if is_special(value) and hasattr(value, "mask"):
        raise TypeError(
            "got a masked array, whose mask would be lost: pass a plain array, such as "
            "its filled(np.nan)"
        )
