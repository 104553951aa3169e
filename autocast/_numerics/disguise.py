"""The tricks by which an Array, and its dtype, pass for float32 in other people's code.

An ndarray subclass is stripped by every `np.asarray`, and the sums that follow are then done in the
narrow dtype. So an Array is no ndarray, and whoever converts one gets float32. But programs also
look at an array without converting it, and each trick here keeps one such look consistent with the
float32 copy. tests/values/test_disguise.py says who needs which.
"""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Widen = Callable[[NDArray[Any]], NDArray[Any]]

_FLOAT32 = np.dtype(np.float32)


def _module_of(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


# The caller

# These libraries often compute on what they are given without converting it, in many steps and
# with tolerances from its dtype. So in their code, an Array acts as its float32 copy.
_LIBRARIES = ("numpy.", "scipy.", "sklearn.", "skimage.", "pandas.", "xarray.", "matplotlib.")
_FINFOS = ("numpy._core.getlimits", "ml_dtypes._finfo")  # These are told the real dtype.
# These of our modules act for whoever called them.
_GO_BETWEENS = (
    __name__,
    *(f"{__package__}.dispatch.{x}" for x in ("array", "dispatcher", "quantized", "value")),
)

# Whether each module is in one of the libraries. The C extension looks here first.
IS_LIBRARY: dict[str, bool] = dict.fromkeys(_FINFOS, False)


def is_called_by_library() -> bool:
    caller = sys._getframe().f_back
    while (module := _module_of(caller)) in _GO_BETWEENS:
        caller = caller and caller.f_back
    if module not in IS_LIBRARY:
        IS_LIBRARY[module] = f"{module}.".startswith(_LIBRARIES)
    return IS_LIBRARY[module]


# The dtype


def _of_float32(name: str) -> Any:
    return property(lambda self: getattr(_FLOAT32, name), doc=f"As float32's `{name}`.")


def converted(format: Any, caller: FrameType | None) -> Any:
    """Return the dtype that a Format converts to. `finfo` wants the real one."""
    return format.storage if _module_of(caller).startswith(_FINFOS) else _FLOAT32


def dtype_for_finfo(array: Any) -> Any:
    """Return the real dtype for ``finfo(array)``. To other callers, an array is no dtype.

    From NumPy 2.6 on, `isinstance` knows that a Format is no dtype, so `finfo` converts the array.
    """
    if not _module_of(sys._getframe().f_back).startswith(_FINFOS):
        raise AttributeError("__numpy_dtype__")
    return getattr(array.dtype, "storage", array.dtype)


class PosesAsFloat32:
    """Makes NumPy take an object for the dtype float32, so that buffers made with it are wide."""

    __slots__ = ()

    @property
    def dtype(self) -> Any:
        """What NumPy converts this to, which is float32."""
        return converted(self, sys._getframe().f_back)

    __numpy_dtype__ = dtype  # NumPy asks for this from 2.4 on.
    __class__ = _of_float32("__class__")

    kind, type, char, num, str = map(_of_float32, ("kind", "type", "char", "num", "str"))
    itemsize, alignment, descr = map(_of_float32, ("itemsize", "alignment", "descr"))
    byteorder, isnative, newbyteorder = map(_of_float32, ("byteorder", "isnative", "newbyteorder"))
    names, fields, subdtype, base = map(_of_float32, ("names", "fields", "subdtype", "base"))
    shape, ndim, flags, metadata = map(_of_float32, ("shape", "ndim", "flags", "metadata"))
    hasobject, isbuiltin = map(_of_float32, ("hasobject", "isbuiltin"))


class _Only:
    """A dict key that one object finds, and that nothing equal to that object finds."""

    def __init__(self, wanted: object) -> None:
        self._wanted = wanted

    def __hash__(self) -> int:
        return hash(self._wanted)

    def __eq__(self, other: object) -> bool:
        return other is self._wanted


def teach_finfo(format: PosesAsFloat32, storage: np.dtype[Any]) -> None:
    """Have `np.finfo` give a format's own limits. It looks in its cache before it converts."""
    info = ml_dtypes.finfo(storage)  # type: ignore[no-untyped-call]
    np.finfo._finfo_cache[_Only(format)] = info  # type: ignore[attr-defined]


# The class

# These would keep an ndarray as their storage, and then need its buffer.
_TOLD_THE_TRUTH = ("pandas.", "numpy.ma.", "jax.")

# Whether each module is told that an Array is an ndarray, and that a variable is. The C extension
# looks here first.
ARRAY_POSES: dict[str, bool] = {}
VARIABLE_POSES: dict[str, bool] = {}


def class_of_array(array: object) -> type:
    """Return the ``__class__`` of an Array, on which `isinstance` falls back."""
    caller = sys._getframe().f_back
    if caller and (module := _module_of(caller)) != "abc":
        poses = ARRAY_POSES[module] = not f"{module}.".startswith(_TOLD_THE_TRUTH)
        return np.ndarray if poses else type(array)
    if caller and caller.f_locals.get("cls") is Sequence:
        _shuffle.call, _shuffle.has_swapped = _call_on(array, caller.f_back), False
    return np.ndarray


def class_of_variable(variable: object) -> type:
    """Return the ``__class__`` of a variable, which is an ndarray to the libraries alone."""
    module = _module_of(sys._getframe().f_back)
    name = f"{module}."
    VARIABLE_POSES[module] = name.startswith(_LIBRARIES) and not name.startswith(_TOLD_THE_TRUTH)
    return np.ndarray if VARIABLE_POSES[module] else type(variable)


def is_taken_for_a_view(value: object) -> bool:
    """Return whether `np.may_share_memory` is to say yes of an Array and `value`.

    scikit-learn asks that of its input and the converted array, to learn if it may write there.
    """
    return type(value) is np.ndarray and value.dtype == _FLOAT32 and not value.flags.writeable


# The float32 copy, and its strides

# A copy keeps the gaps of a view, and so its strides, if it then spans no more than this many
# times its values.
_MOST_SPAN = 4


def _extent(shape: Sequence[int], steps: Sequence[int]) -> tuple[int, int]:
    """Return the offsets of a view's lowest value, and of the place after its highest."""
    ends = [(length - 1) * step for length, step in zip(shape, steps, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + 1


def _steps(narrow: NDArray[Any]) -> list[int] | None:
    """Return the strides in values, or None if the float32 copy cannot have them."""
    steps = [stride // narrow.itemsize for stride in narrow.strides]
    low, high = _extent(narrow.shape, steps)
    is_whole = not any(stride % narrow.itemsize for stride in narrow.strides)
    return (
        steps if is_whole and (high - low <= _MOST_SPAN * narrow.size or not narrow.size) else None
    )


def float32_strides(narrow: NDArray[Any]) -> tuple[int, ...]:
    if (steps := _steps(narrow)) is None:
        raise AttributeError(
            "this Array is a view with wide gaps, which its float32 copy does not keep, so no "
            "strides describe both: take the strides of its copy()"
        )
    return tuple(step * _FLOAT32.itemsize for step in steps)


def _widened_span(narrow: NDArray[Any], low: int, high: int, widen: Widen) -> NDArray[Any]:
    """Widen the memory between two offsets from a view's start, and return it from that start."""
    start = narrow.__array_interface__["data"][0] + low * narrow.itemsize
    interface = {"data": (start, True), "shape": (high - low,), "typestr": f"u{narrow.itemsize}"}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
    return widen(memory.view(narrow.dtype))[-low:]


def _for_as_strided(narrow: NDArray[Any], widen: Widen, asked: dict[str, Any]) -> NDArray[Any]:
    """Return a copy that has around it all the memory that `as_strided` has been `asked` for."""
    own = [stride // narrow.itemsize * _FLOAT32.itemsize for stride in narrow.strides]
    shape = narrow.shape if asked["shape"] is None else tuple(asked["shape"])
    if narrow.flags.c_contiguous:  # NumPy then makes new strides for the shape.
        own = [math.prod(shape[i + 1 :]) * _FLOAT32.itemsize for i in range(len(shape))]
    strides = own if asked["strides"] is None else [*map(int, asked["strides"])]
    if len(strides) != len(shape) or any(stride % _FLOAT32.itemsize for stride in strides):
        raise ValueError(
            f"cannot make a view of shape {shape} with strides {tuple(strides)}: an Array's "
            "strides count 4 bytes a value, so build them from its strides or its itemsize"
        )
    if 0 in shape:
        return widen(narrow)
    low, high = _extent(shape, [stride // _FLOAT32.itemsize for stride in strides])
    owner = narrow
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    start, (first, end) = narrow.__array_interface__["data"][0], byte_bounds(owner)
    if start + low * narrow.itemsize < first or start + high * narrow.itemsize > end:
        raise ValueError(
            f"a view of shape {shape} with strides {tuple(strides)} reaches outside the Array's "
            "memory: build the strides from those of this Array, or of one that it is a view of"
        )
    return as_strided(_widened_span(narrow, low, high, widen), shape, strides)


def float32_copy(narrow: NDArray[Any], widen: Widen, caller: FrameType | None) -> NDArray[Any]:
    """Return what `np.asarray` gives. It is read-only, so that a write meant for the Array raises.

    It is also a view, since SciPy takes a converted array with no base for its own scratch space.
    """
    if caller is not None and caller.f_code is as_strided.__code__:
        wide = _for_as_strided(narrow, widen, dict(caller.f_locals))
    elif narrow.flags.forc or (steps := _steps(narrow)) is None:
        wide = widen(narrow)
    else:
        span = _widened_span(narrow, *_extent(narrow.shape, steps), widen)
        wide = as_strided(span, narrow.shape, float32_strides(narrow))
    wide.flags.writeable = False
    return wide.view()


# Shuffling


class _Shuffle(threading.local):
    call: object = None  # In this call, compiled code has asked whether an Array is a Sequence.
    has_swapped = False


_shuffle = _Shuffle()


def _call_on(array: object, frame: FrameType | None) -> object:
    return id(array), frame and (id(frame), frame.f_code, frame.f_lasti)


def swap_for_shuffle(array: object, row: NDArray[Any], other: NDArray[Any]) -> bool:
    """Stand in for ``row[...] = other`` if NumPy's `shuffle` is doing that, and return whether so.

    To anything but an ndarray, `shuffle` does ``x[i], x[j] = x[j], x[i]``, which loses a row, since
    both are views. It gives itself away by first asking whether `x` is a Sequence, within the same
    call. So its first assignment swaps the rows, and its second does nothing.
    """
    caller = sys._getframe().f_back
    while caller and _module_of(caller).startswith("autocast."):
        caller = caller.f_back
    if _shuffle.call != _call_on(array, caller):
        return False
    if not _shuffle.has_swapped:
        row[...], other[...] = other.copy(), row.copy()
    _shuffle.has_swapped = not _shuffle.has_swapped
    return True
