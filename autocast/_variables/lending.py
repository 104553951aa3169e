"""Gives a function float32 copies of its narrow arguments, and writes its changes back.

NumPy cannot say whether an array was written to, so each copy is compared with a snapshot of it.
"""

import collections
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from autocast import _nest
from autocast._numerics.dispatch.array import Array, wrap
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import dtype_of, is_narrow, is_scalar, is_special, plain
from autocast._numerics.dispatch.origins import origin_of, unrounded
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Readable, Tracked
from autocast._numerics.formats import FLOAT32, NARROW, NDArray
from autocast._variables.scope import CASTING_OFF

# Other subclasses may have state besides their items, which a copy would part from.
_CONTAINERS = (dict, list, tuple, collections.OrderedDict, collections.defaultdict)

_CONFLICT = (
    "a function under full_precision changed its float32 copy of an argument that {}, so its "
    "result may be wrong. Reach that data by one argument alone."
)


def _widened(array: Any) -> Any:
    """Return a float32 copy of a narrow array. One that has an origin is not rounded."""
    if type(array) is not Array or (origin := origin_of(array)) is None:
        return widen(array)
    copy = np.array(unrounded(array, origin), FLOAT32)
    return copy[()] if is_scalar(array) else copy


def _parts(x: Any) -> list[Any]:
    """Return the objects that a container or a traced array holds. A write changes which."""
    if isinstance(x, Tracked):
        return [x._concrete()]
    return [*x, *x.values()] if isinstance(x, dict) else list(x)


def _differs(x: Any, parts: list[Any]) -> bool:
    now = _parts(x)
    return len(now) != len(parts) or any(map(operator.is_not, now, parts))


def _overwrite(target: Any, source: Any, convert_item: Callable[[Any], Any]) -> None:
    if isinstance(source, Tracked):
        target[...] = source  # It goes whole, since equal values can have different gradients.
    elif isinstance(source, dict):
        items = {key: convert_item(value) for key, value in source.items()}
        try:
            target.clear()
        finally:  # Ctrl-C must not leave the caller's dict empty.
            target.update(items)
    else:
        target[:] = map(convert_item, source)


def _check_no_overlap(written: list[NDArray], arrays: list[NDArray]) -> None:
    """Refuse a write to one of `arrays` that the copy of another should have shown."""
    starts, ends = np.array([*map(byte_bounds, arrays)], np.uint64).T
    for array in written:
        start, end = byte_bounds(array)
        near = np.flatnonzero((starts < end) & (ends > start))
        if sum(np.shares_memory(array, arrays[i]) for i in near) > 1:
            raise ValueError(_CONFLICT.format("overlaps another"))


class Lender:
    """Serves one call. It is entered whenever the function starts or resumes."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: dict[int, Any] = {}  # by the id of the copy
        self.has_activations = False  # whether an argument is narrow, and has no origin
        self._read_only: list[NDArray] = []
        # These have pairs of an original and its copy. The others are containers and traced arrays.
        self._arrays: list[tuple[NDArray, NDArray]] = []
        self._others: list[tuple[Any, Any]] = []
        # These have a snapshot for each pair, from the time that the function last began to run.
        self._bits: list[NDArray] = []
        self._parts: list[tuple[list[Any], list[Any]]] = []

    def lend(self, argument: Any) -> Any:
        """Return a nest with float32 in place of all that is narrow, one copy for each object."""
        key = id(argument)
        if key not in self._copies:
            self._copies[key] = argument  # A container that holds itself stops here.
            copy = self._copies[key] = self._copy_of(argument)
            self._originals[id(copy)] = argument
        return self._copies[key]

    def _copy_of(self, x: Any) -> Any:
        copy: Any
        if type(x) in _CONTAINERS or (isinstance(x, tuple) and hasattr(x, "_fields")):
            children = list(_nest.children_of(x))
            if not _differs(lent := [*map(self.lend, children)], children):
                return x
            self._others.append((x, copy := _nest.rebuild(x, lent)))
            return copy
        value = x._concrete() if isinstance(x, Tracked) else x
        has_origin = type(value) is Array and origin_of(value) is not None
        self.has_activations |= is_narrow(value) and not has_origin
        if not isinstance(x, Readable | Tracked) or dtype_of(x).type not in NARROW:
            return self._copy_of_array(x) if is_narrow(x) else x
        with CASTING_OFF:
            copy = cast(x._unrounded() if has_origin and isinstance(x, Tracked) else x, FLOAT32)
        if isinstance(x, Readable):  # Every read of a variable is read-only.
            copy.setflags(write=False)
        elif isinstance(copy, Tracked):
            self._others.append((x, copy))
        else:  # It has outlived its gradient call, and is an array like any other.
            return self._copy_of_array(value)
        return copy

    def _copy_of_array(self, array: Any) -> Any:
        copy, memory = _widened(array), plain(array)
        if is_scalar(array):
            return copy
        # This asks whether it is read-only, as `flags` would with a warning for some broadcasts.
        if memory.__array_interface__["data"][1] or is_special(array):
            copy.setflags(write=False)
            self._read_only.append(memory)
        else:
            self._arrays.append((array, copy.view()))  # The function may set the copy's shape.
        return copy

    def __enter__(self) -> None:
        # Before the first run there are no snapshots, and so nothing is copied again.
        for original, copy in self._arrays[: len(self._bits)]:
            copy[...] = _widened(original)
        for (original, copy), (before, _) in zip(self._others, self._parts, strict=False):
            if _differs(original, before):
                _overwrite(copy, original, self.lend)
        self._bits = [_widened(original).view(np.uint32) for original, _ in self._arrays]
        self._parts = [(_parts(original), _parts(copy)) for original, copy in self._others]

    def __exit__(self, *exception: object) -> None:
        arrays, others = [], []
        for (original, copy), bits in zip(self._arrays, self._bits, strict=True):
            if (changed := copy.view(np.uint32) != bits).any():
                arrays.append((original, copy, changed))
        for (original, copy), (before, lent) in zip(self._others, self._parts, strict=True):
            if _differs(copy, lent):
                if _differs(original, before):
                    raise ValueError(_CONFLICT.format("was also changed in another way"))
                others.append((original, copy))
        if written := _memory_of(arrays + others):
            _check_no_overlap(written, _memory_of(self._arrays + self._others) + self._read_only)
        for original, copy, changed in arrays:
            # The rest is left alone, since the original may have been written to as well.
            wrap(original)[changed] = copy[changed]
        for original, copy in others:
            _overwrite(original, copy, lambda x: self._originals.get(id(x), x))


def _memory_of(loans: list[Any]) -> list[NDArray]:
    """Return the arrays of those originals that are no containers."""
    originals = (x._concrete() if isinstance(x, Tracked) else x for x, *_ in loans)
    return [plain(x) for x in originals if not isinstance(x, _nest.CONTAINERS)]
