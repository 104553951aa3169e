"""What kind of thing a value is."""

from typing import Any

import numpy as np

from autocast._numerics.formats import FORMATS, NARROW

NUMPY_VALUES = (np.ndarray, np.generic)


def is_float(value: Any) -> bool:
    """Return whether `value` is a NumPy array or scalar of floats."""
    return isinstance(value, NUMPY_VALUES) and value.dtype.type in FORMATS


def is_narrow(value: Any) -> bool:
    return isinstance(value, NUMPY_VALUES) and value.dtype.type in NARROW


def is_scalar(value: Any) -> bool:
    """Return whether `value` is no array, or is an Array that stands where a scalar would."""
    return not isinstance(value, np.ndarray) or (not value.ndim and hasattr(value, "_is_scalar"))


def is_special(value: Any) -> bool:
    """Return whether `value` is an array that means more than its values, such as a masked one."""
    return isinstance(value, np.ndarray) and value.__array_priority__ > 0


def plain(value: Any) -> Any:
    """Return an array as one that NumPy handles by itself."""
    return np.asarray(value) if isinstance(value, np.ndarray) and not is_special(value) else value


def refuse_masked(value: Any) -> None:
    if is_special(value) and hasattr(value, "mask"):
        raise TypeError(
            "got a masked array, whose mask would be lost: pass a plain array, such as "
            "its filled(np.nan)"
        )
