"""How an Array was computed from variables, so that it can be computed again from their masters.

In a scope, ``w * 0.999`` is narrow, but ``w * 0.999 - step`` is float32 if `step` is a plain array.
Nothing would then keep ``w.assign`` from replacing the master with what came of its rounded cast.
So an Array that was computed from variables and numbers alone has an *origin*, and where a plain
array makes a result wide, the dispatcher uses the origin's unrounded values in its place.

Cheaper forms stand for an `Origin` until it is needed. A read of a variable has the master's
values, in a plain array or in bytes, which never change. For an operation, the C extension writes a
tuple: see `_from_c`.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast._context import errstate
from autocast._numerics.formats import FLOAT32
from autocast._numerics.kernels.conversion import to_float32

# An origin holds its operands' origins, and through them masters that may have been replaced. To
# bound that, it is computed at once if its chain is this long, or if it holds this many times
# its own size.
MOST_STEPS = 32
MOST_HELD = 8
# Any origin may hold this many values, so that a sum of two embedding rows stays on the fast path.
SMALL = 2048


class _Memory:
    """What is known of the memory that an Array shares with its views."""

    def __init__(self) -> None:
        self.is_written = False
        self.arrays: weakref.WeakValueDictionary[int, Any] | None = None  # once there is a view


class Origin:
    """The unrounded values of an Array, which are computed when they are first needed."""

    __slots__ = ("_source", "dtype", "held", "is_read", "memory", "steps")

    def __init__(self, source: Any, dtype: np.dtype[Any], held: int, steps: int = 0) -> None:
        self._source, self.dtype, self.memory = source, dtype, _Memory()
        self.is_read = not callable(source)
        self.held, self.steps = held, steps  # `held` bounds how many values it keeps alive

    def values(self) -> Any:
        if callable(source := self._source):
            with errstate(all="ignore"):  # The narrow run has reported its errors.
                source = self._source = source().astype(self.dtype, copy=False)
            self.steps = 0
        return source

    def detach(self) -> None:
        """Let go of the master that the values are a view of, by copying them."""
        self._source = self.values().copy()

    def is_alone(self) -> bool:
        """Return whether no other Array shares this one's memory."""
        return len(self.memory.arrays or ()) <= 1


def _from_c(step: Any, done: dict[int, Any]) -> Any:
    """Return the values of a tuple that the C extension has written, or of an operand in one."""
    if type(step) is not tuple:
        return step
    if id(step) not in done:
        _, _, owner, name, options, *operands = step
        function = getattr(np if owner is None else owner, name)
        values = function(*(_from_c(x, done) for x in operands), **options or {})
        done[id(step)] = values.astype(FLOAT32, copy=False)
    return done[id(step)]


def origin_of(array: Any) -> Origin | None:
    """Return an Array's origin, unless the Array has been written to since."""
    origin = array._origin
    if type(origin) is tuple:
        steps, held = origin[:2]
        origin = array._origin = Origin(lambda step=origin: _from_c(step, {}), FLOAT32, held, steps)
    elif origin is not None and type(origin) is not Origin:
        if type(origin) is bytes:
            origin = np.frombuffer(origin, FLOAT32).reshape(array.shape)
        origin = array._origin = Origin(origin, origin.dtype, origin.size)
    if origin is not None and origin.memory.is_written:
        origin = array._origin = None
    return origin  # type: ignore[no-any-return]


def unrounded(array: Any, origin: Origin) -> Any:
    """Return what stands for an Array in a wide operation.

    A mask or a number in its history may come from rounded values, as in ``x - float(x.max())``,
    and guard only those. So a finite value never gives way to one that is not.
    """
    values = origin.values()
    if origin.is_read or (is_finite := np.isfinite(values)).all():
        return values
    rounded = to_float32(array._narrow)
    return np.where(is_finite | ~np.isfinite(rounded), values, rounded)[()]


def note_write(array: Any) -> None:
    """Make an Array, and all that share its memory, forget their origins."""
    if (origin := origin_of(array)) is not None:
        origin.memory.is_written, array._origin = True, None


def derive(
    result: Any, compute: Callable[[], Any] | None, operands: Sequence[tuple[Any, Origin]]
) -> None:
    """Give an Array that was made of `operands` the origin `compute`, unless that is None."""
    known = [origin for _, origin in operands]
    viewed = [pair for pair in operands if pair[0] is not result and _overlap(pair[0], result)]
    if compute is None:
        for array, _ in viewed:
            array._before_export()  # A write through the result would go unnoticed.
        return
    dtype = max((x.dtype for x in known), key=lambda dtype: dtype.itemsize)
    held, steps = sum(x.held for x in known), 1 + max(x.steps for x in known)
    origin = result._origin = Origin(compute, dtype, max(held, result.size), steps)
    for array, shared in viewed:
        memory = origin.memory = shared.memory
        if memory.arrays is None:
            memory.arrays = weakref.WeakValueDictionary()
        memory.arrays[id(array)], memory.arrays[id(result)] = array, result
    if viewed:
        if steps >= MOST_STEPS:
            origin.values()
    elif steps >= MOST_STEPS or held > max(MOST_HELD * result.size, SMALL):
        result._origin = np.asarray(unrounded(result, origin))


def _overlap(a: Any, b: Any) -> bool:
    return bool(np.may_share_memory(a._narrow, b._narrow))
