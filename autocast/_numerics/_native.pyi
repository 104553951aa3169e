"""The C extension. A function that returns NotImplemented has declined, and changed nothing."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from autocast._numerics.formats import DType, NDArray

def register_format(dtype: DType, name: str, encoding: tuple[int, ...], values: bytes, /) -> None:
    """Describe a narrow format: its `Encoding` (see format.h), and a float8's 256 values."""

def use_instruction_set(name: str | None, /) -> str | None:
    """Switch to `name`, or to the best there is. Return the name, or None if the CPU lacks it."""

def set_threads(threads: int, within_affinity: bool, /) -> None: ...
def install_dispatch(
    array_type: type,
    readable_type: type,
    general_path: Callable[..., Any],
    scope: ContextVar[Any],
    observer: ContextVar[Any],
    shortcuts: list[tuple[np.ufunc, str, float | None]],
    /,
) -> Any:
    """Return an `__array_ufunc__` for `array_type`. A shortcut is (ufunc, role, initial)."""

def convert(array: NDArray, dtype: DType, saturate: bool, /) -> tuple[NDArray, bool]:
    """As `twins.convert`."""

def stochastic(array: NDArray, dtype: DType, saturate: bool, key: int, /) -> tuple[NDArray, bool]:
    """As `stochastic.twin`, for float32 and narrow arrays."""

def thin_product(a: NDArray, b: NDArray, /) -> Any:
    """``a @ b`` in float32, if the larger operand is narrow and the other has few rows."""

def binary(ufunc: np.ufunc, a: Any, b: Any, /) -> Any:
    """``ufunc(a, b)``, if it is one of the usual calls on an Array."""

def mean(array: Any, axis: Any, keepdims: Any, /) -> Any:
    """``np.mean`` of a narrow array, rounded."""
