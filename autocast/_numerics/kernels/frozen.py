"""What follows from an array's values never changing, and how to tell whether they have."""

import functools
import weakref
import zlib
from typing import Any

import numpy as np

from autocast._numerics.formats import NDArray
from autocast._numerics.kernels.backend import NATIVE, native

# For the id of each frozen array that has any: its latest view that was copied, and the copy.
_COPIES: dict[int, tuple[weakref.ref[NDArray], Any, NDArray]] = {}


def _root_of(array: NDArray) -> NDArray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def freeze(array: NDArray) -> NDArray:
    """Return a flat view that cannot be made writeable, and that lives as long as its own views."""
    memory = array.reshape(-1).view(np.uint8).data.toreadonly()
    return np.frombuffer(memory, array.dtype)  # NumPy makes this the base of all further views


def is_frozen(array: NDArray) -> bool:
    """Return whether `array` is a snapshot of a variable, or lies in other read-only memory."""
    owner = _root_of(array).base
    return isinstance(owner, bytes) or (isinstance(owner, memoryview) and owner.readonly)


def in_c_order(array: NDArray) -> NDArray:
    """Return a view of what `freeze` gave in C order, and any other array as it is.

    The copy is kept as long as the array's memory lives: for a variable's cast, until a write.
    """
    root = _root_of(array)
    is_ours = is_frozen(root) and isinstance(getattr(root.base, "obj", None), np.ndarray)
    if array.flags.c_contiguous or not is_ours:
        return array
    view = (array.__array_interface__["data"], array.shape, array.strides)
    _, known, copy = _COPIES.get(key := id(root), (None, None, array))
    if known != view or copy.dtype != array.dtype:
        copy = np.ascontiguousarray(array)
        # The callback is written in C, so that it cannot swallow a Ctrl-C.
        _COPIES[key] = weakref.ref(root, functools.partial(_COPIES.pop, key)), view, copy
    return copy


def checksum(array: NDArray) -> int:
    """Return a number that any change to the values is all but sure to change."""
    if isinstance(array.base, np.ndarray) and array.base.nbytes < array.nbytes:
        array = array.base  # A broadcast, or a view of windows, repeats the values of its base.
    memory = array.ravel("K").view(np.uint8).data
    return native.checksum(memory) if NATIVE else zlib.crc32(memory)
