"""Lends float32 copies of narrow arguments, and passes on what is written to the copies.

Every copy is read-only, or has a loan. A loan can `refresh` its copy from the original. If the copy
has changed since then, its `pending_write` is a function that passes that on.
"""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from autocast import _nest
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import is_narrow, is_scalar, is_special
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Tracked
from autocast._numerics.formats import FLOAT32, NARROW, NDArray
from autocast._numerics.kernels.conversion import convert
from autocast._variables.array_like import ArrayLike
from autocast._variables.scope import CASTING_OFF

_Write = Callable[[], None]

# Other subclasses may have state besides their items, which a copy would part from.
_OPENED = (dict, list, tuple, collections.OrderedDict, collections.defaultdict)


def _conflict(cause: str = "was also changed in another way") -> ValueError:
    return ValueError(
        f"a function under full_precision changed its float32 copy of an argument that {cause}, so "
        "its result may be wrong. Reach that data by one argument alone."
    )


class _ArrayLoan:
    def __init__(self, original: NDArray, copy: NDArray) -> None:
        self.memory, self._copy = np.asarray(original), copy.view()  # whose shape cannot be set
        self._before = self._codes()

    def _codes(self) -> NDArray:
        return convert(self._copy, self.memory.dtype)[0].view(f"u{self.memory.itemsize}")

    def refresh(self) -> None:
        self._copy[...] = widen(self.memory)
        self._before = self._codes()

    def pending_write(self) -> _Write | None:
        """Only what has changed is written, since the original may have been written to as well."""
        if not (changed := self._codes() != self._before).any():
            return None
        return functools.partial(np.copyto, wrap(self.memory), self._copy, where=changed)


class _TrackedLoan:
    """Equal values can have different gradients, so a copy that was written goes back whole."""

    def __init__(self, original: Any, copy: Any) -> None:
        self._original, self._copy = original, copy
        self.memory, self._before = original._array(), copy._array()

    def refresh(self) -> None:
        if self._original._array() is not self.memory:
            self._copy[...] = self._original
            self.memory, self._before = self._original._array(), self._copy._array()

    def pending_write(self) -> _Write | None:
        if self._copy._array() is self._before:
            return None
        if self._original._array() is not self.memory:
            raise _conflict()
        return functools.partial(operator.setitem, self._original, ..., self._copy)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _refill(target: Any, source: Any, change: Callable[[Any], Any]) -> None:
    if isinstance(source, dict):
        target.clear()
        target.update({key: change(value) for key, value in source.items()})
    else:
        target[:] = map(change, source)


class _ContainerLoan:
    """A dict or list is copied if it holds something narrow."""

    def __init__(self, original: Any, copy: Any) -> None:
        self._original, self._copy = original, copy
        self._seen, self._before = _contents(original), _contents(copy)

    def refresh(self, lend: Callable[[Any], Any]) -> None:
        if not _are_same(_contents(self._original), self._seen):
            _refill(self._copy, self._original, lend)
        self._seen, self._before = _contents(self._original), _contents(self._copy)

    def pending_write(self, originals: dict[int, Any]) -> _Write | None:
        if _are_same(_contents(self._copy), self._before):
            return None
        if not _are_same(_contents(self._original), self._seen):
            raise _conflict()
        return lambda: _refill(self._original, self._copy, lambda x: originals.get(id(x), x))


def _can_be_written(array: NDArray) -> bool:
    is_read_only = array.__array_interface__["data"][1]  # `flags` warns of some broadcast arrays
    return not (is_read_only or is_special(array))


def _overlap(written: list[NDArray], arrays: list[NDArray]) -> bool:
    """Return whether one of `written`, which are among `arrays`, shares memory with another."""
    starts, ends = np.array([*map(byte_bounds, arrays)], np.uint64).T
    for array in written:
        start, end = byte_bounds(array)
        near = np.flatnonzero((starts < end) & (ends > start))
        if sum(np.shares_memory(array, arrays[i]) for i in near) > 1:
            return True
    return False


class Lender:
    """Serves one call, and is entered for each stretch in which the function runs."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: dict[int, Any] = {}  # by the id of the copy
        self._arrays: list[_ArrayLoan | _TrackedLoan] = []
        self._containers: list[_ContainerLoan] = []
        self._read_only: list[NDArray] = []
        self._has_run = False

    def lend(self, argument: Any) -> Any:
        """Return a nest with float32 in place of all that is narrow, one copy for each object."""
        key = id(argument)
        if key not in self._copies:
            self._copies[key] = argument  # for a container that holds itself
            copy = self._copies[key] = self._copy_of(argument)
            self._originals[id(copy)] = argument
        return self._copies[key]

    def _copy_of(self, argument: Any) -> Any:
        is_named_tuple = isinstance(argument, tuple) and hasattr(argument, "_fields")
        if type(argument) in _OPENED or is_named_tuple:
            return self._copy_of_container(argument)
        if not isinstance(argument, ArrayLike | Tracked) or argument.dtype.type not in NARROW:
            return self._copy_of_array(argument) if is_narrow(argument) else argument
        with CASTING_OFF:
            copy: Any = cast(argument, FLOAT32)
        if isinstance(argument, ArrayLike):
            values = copy._array() if isinstance(copy, Tracked) else copy
            values.setflags(write=False)  # as any read of a variable is
        elif isinstance(copy, Tracked):
            self._arrays.append(_TrackedLoan(argument, copy))
        else:  # it has outlived its gradient call
            return self._copy_of_array(argument._array())
        return copy

    def _copy_of_array(self, array: Any) -> Any:
        copy = widen(array)
        if is_scalar(array):
            return copy
        if _can_be_written(array):
            self._arrays.append(_ArrayLoan(array, copy))
        else:
            copy.setflags(write=False)
            self._read_only.append(array)
        return copy

    def _copy_of_container(self, container: Any) -> Any:
        children = list(_nest.children_of(container))
        if _are_same(lent := [*map(self.lend, children)], children):
            return container
        copy = _nest.rebuild(container, lent)
        if not isinstance(copy, tuple):
            self._containers.append(_ContainerLoan(container, copy))
        return copy

    def __enter__(self) -> None:
        if self._has_run:
            for loan in self._arrays:
                loan.refresh()
            for container in self._containers:
                container.refresh(self.lend)
        self._has_run = True

    def __exit__(self, *exception: object) -> None:
        arrays = {loan: write for loan in self._arrays if (write := loan.pending_write())}
        containers = [loan.pending_write(self._originals) for loan in self._containers]
        if arrays:
            everything = [*(loan.memory for loan in self._arrays), *self._read_only]
            if _overlap([np.asarray(x.memory) for x in arrays], [*map(np.asarray, everything)]):
                raise _conflict("overlaps another")
        for write in (*arrays.values(), *filter(None, containers)):
            write()
