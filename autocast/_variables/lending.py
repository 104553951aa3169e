"""Lends float32 copies of narrow arguments, and passes on what is written to the copies."""

import operator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.array import wrap
from autocast._numerics.casting import cast
from autocast._numerics.formats import FLOAT32, NARROW, NDArray
from autocast._numerics.operands import is_narrow, is_scalar, is_special
from autocast._numerics.rounding import convert, widen
from autocast._numerics.state import Tracked
from autocast._variables.array_like import ArrayLike
from autocast._variables.scope import CASTING_OFF


def _aliasing(cause: str) -> ValueError:
    return ValueError(
        f"a function under full_precision wrote to the float32 copy of an argument {cause}, so its "
        "result may be wrong. Reach the array by one argument alone, and slice it in the function."
    )


class _ArrayLoan:
    def __init__(self, original: NDArray, copy: NDArray) -> None:
        self.memory, self._copy = np.asarray(original), copy.view()  # whose shape cannot be set
        self._before = self._now = self._rounded()

    def _rounded(self) -> NDArray:
        return convert(self._copy, self.memory.dtype)[0].view(f"u{self.memory.itemsize}")

    def is_written(self) -> bool:
        self._now = self._rounded()
        return not np.array_equal(self._before, self._now)

    def write_back(self) -> None:
        """Only what has changed is written, since the original may have been written to as well."""
        np.copyto(wrap(self.memory), self._copy, where=self._before != self._now)

    def settle(self) -> None:
        self._before = self._now


class _TrackedLoan:
    """Equal values can have different gradients, so a copy that was written goes back whole."""

    def __init__(self, original: Any, copy: Tracked) -> None:
        self._original, self._copy = original, copy
        self.memory, self._copied, self._is_stale = original._array(), copy._array(), False

    def is_written(self) -> bool:
        self._is_stale |= self._original._array() is not self.memory
        if (written := self._copy._array() is not self._copied) and self._is_stale:
            raise _aliasing("that was also written to in another way")
        return written

    def write_back(self) -> None:
        self._original[...] = self._copy

    def settle(self) -> None:
        self.memory, self._copied = self._original._array(), self._copy._array()


class _ContainerLoan:
    """A dict or list is copied if it holds something narrow."""

    def __init__(self, original: Any, copy: Any) -> None:
        self._original, self._copy, self._before = original, copy, self._items(copy)

    @staticmethod
    def _items(container: Any) -> dict[Any, Any]:
        return {key: container[key] for key in _nest.keys(container)}

    def write_back(self, originals: dict[int, Any]) -> None:
        before, now = self._before, self._items(self._copy)
        changed = [key for key in now if key not in before or now[key] is not before[key]]
        removed = before.keys() - now.keys()
        if isinstance(self._original, dict):
            for key in removed:
                self._original.pop(key, None)
            for key in changed:
                self._original[key] = originals.get(id(now[key]), now[key])
        elif changed or removed:
            self._original[:] = [originals.get(id(x), x) for x in self._copy]
        self._before = now


def _is_read_only(array: NDArray) -> bool:
    return bool(array.__array_interface__["data"][1])  # `flags` warns of broadcast_arrays' results


class Lender:
    """Serves one call. An argument that is given twice gets one copy."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: dict[int, Any] = {}  # by the id of the copy
        self._arrays: list[_ArrayLoan | _TrackedLoan] = []
        self._containers: list[_ContainerLoan] = []
        self._read_only: list[NDArray] = []

    def lend(self, argument: Any) -> Any:
        """Return a nest with float32 in place of all that is narrow."""
        if id(argument) in self._copies:
            return self._copies[id(argument)]
        copy = self._copy_of(argument)
        if copy is not argument:
            self._copies[id(argument)], self._originals[id(copy)] = copy, argument
        return copy

    def _copy_of(self, argument: Any) -> Any:
        if isinstance(argument, _nest.CONTAINERS):
            return self._copy_of_container(argument)
        if isinstance(argument, ArrayLike | Tracked) and argument.dtype.type in NARROW:
            with CASTING_OFF:
                copy: Any = cast(argument, FLOAT32)
            if isinstance(argument, Tracked) and isinstance(copy, Tracked):
                self._arrays.append(_TrackedLoan(argument, copy))
            elif isinstance(copy, np.ndarray):
                copy.flags.writeable = False  # as any read of a variable is
            return copy
        copy = widen(argument)
        if is_narrow(argument) and not is_scalar(argument) and not is_special(argument):
            if _is_read_only(argument):
                copy.flags.writeable = False
                self._read_only.append(np.asarray(argument))
            else:
                self._arrays.append(_ArrayLoan(argument, copy))
        return copy

    def _copy_of_container(self, container: Any) -> Any:
        children = [container[key] for key in _nest.keys(container)]
        lent = [*map(self.lend, children)]
        if all(map(operator.is_, lent, children)):
            return container
        copy = _nest.rebuild(container, lent)
        if not isinstance(copy, tuple):
            self._containers.append(_ContainerLoan(container, copy))
        return copy

    def write_back(self) -> None:
        written = [loan for loan in self._arrays if loan.is_written()]
        for loan in written:
            others = [x.memory for x in self._arrays if x is not loan] + self._read_only
            if any(np.shares_memory(np.asarray(loan.memory), np.asarray(x)) for x in others):
                raise _aliasing("that overlaps another")
        for loan in written:
            loan.write_back()
        for loan in self._arrays:
            loan.settle()
        for container in self._containers:
            container.write_back(self._originals)
