"""Rounds and widens floats into plain arrays, and reports what that loses."""

import os
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from autocast._context import OBSERVER
from autocast._numerics.dispatch.operands import as_plain, dtype_of, is_float, is_scalar, is_special
from autocast._numerics.formats import FLOAT32, NARROW, DType, NDArray, storage_of
from autocast._numerics.kernels.conversion import convert, to_float32

_PACKAGE = str(Path(__file__).parents[2]) + os.sep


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


def report_rounding(wide: NDArray, result: NDArray, overflowed: bool, operation: str) -> None:
    if (observer := OBSERVER.get()) is not None and result.dtype.type in NARROW:
        observer.rounded(wide, result, overflowed, operation)
    elif overflowed:
        report_overflow(operation)


def round_to(array: Any, dtype: DType, operation: str = "cast") -> NDArray:
    """Return floats as a plain array of `dtype`, which shares their memory if it can."""
    array, dtype = as_plain(array), storage_of(dtype)
    if array.dtype == dtype:
        return array  # type: ignore[no-any-return]
    result, overflowed = convert(array, dtype)
    report_rounding(array, result, overflowed, operation)
    return result


def widen(value: Any) -> Any:
    """Return a float array or scalar below 32 bits as plain float32; anything else as it is."""
    if not is_float(value) or dtype_of(value).itemsize >= 4:
        return value
    if is_special(value):
        return value.astype(FLOAT32)
    wide = to_float32(as_plain(value))
    return wide[()] if is_scalar(value) else wide
