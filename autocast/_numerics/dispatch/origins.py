"""How an Array was computed from variables, so that it can be computed again from their masters.

In a scope, ``w * 0.999`` is narrow, but ``w * 0.999 - step`` is float32 if `step` is a plain array.
Nothing would then keep ``w.assign`` from replacing the master with what came of its rounded cast.
So an Array that was computed from variables and numbers alone has an *origin*, and where a plain
array makes a result wide, the dispatcher uses the origin's unrounded values in its place.

A read of a variable has the master's values as its origin, in a plain array that never changes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast._numerics.formats import NDArray

# An Array that is further than this from its variables is an activation like any other. The limit
# bounds what an origin holds, and what it costs to compute again.
_MOST_STEPS = 32


@dataclasses.dataclass
class _Memory:
    """What is known of the memory that an Array shares with its views."""

    is_written: bool = False
    has_views: bool = False


class Origin:
    """The unrounded values of an Array, which are computed when they are first needed."""

    __slots__ = ("_source", "dtype", "memory", "steps")

    def __init__(self, source: Any, dtype: np.dtype[Any], steps: int = 1) -> None:
        self._source, self.dtype, self.steps, self.memory = source, dtype, steps, _Memory()

    def values(self) -> Any:
        if callable(source := self._source):
            with np.errstate(all="ignore"):  # the narrow run has reported its errors
                source = self._source = source().astype(self.dtype, copy=False)
        return source


def origin_of(array: Any) -> Origin | None:
    """Return an Array's origin, unless the Array has been written to since."""
    origin = array._origin
    if origin is not None and type(origin) is not Origin:
        origin = array._origin = Origin(origin, origin.dtype)
    if origin is not None and origin.memory.is_written:
        origin = array._origin = None
    return origin  # type: ignore[no-any-return]


def note_write(array: Any) -> None:
    """Make an Array, and all that share its memory, forget their origins."""
    if (origin := origin_of(array)) is not None:
        origin.memory.is_written, array._origin = True, None


def derive(
    result: Any, compute: Callable[[], Any] | None, operands: Sequence[tuple[Any, Origin]]
) -> None:
    """Give an Array that was made of `operands` the origin `compute`, unless that is None."""
    steps = 1 + sum(origin.steps for _, origin in operands)
    viewed = [x for array, x in operands if array is not result and _overlap(array, result)]
    if compute is not None and steps <= _MOST_STEPS:
        dtype = max((origin.dtype for _, origin in operands), key=lambda dtype: dtype.itemsize)
        result._origin = Origin(compute, dtype, steps)
    for origin in viewed:
        origin.memory.has_views = True
        if result._origin is not None:
            result._origin.memory = origin.memory
        elif _is_writeable(result._narrow):  # a write through it would go unnoticed
            origin.memory.is_written = True


def _overlap(a: Any, b: Any) -> bool:
    return bool(np.may_share_memory(a._narrow, b._narrow))


def _is_writeable(array: NDArray) -> bool:
    return not array.__array_interface__["data"][1]  # `flags` warns of some broadcast arrays
