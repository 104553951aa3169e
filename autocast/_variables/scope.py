"""The autocast scope."""

import copy
import functools
import operator
from collections.abc import Callable
from contextvars import Token
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import numpy.typing as npt

from autocast._context import SCOPE, Frame
from autocast._numerics.formats import (
    FORMATS,
    NARROW,
    DType,
    Format,
    as_dtype,
    as_float_dtype,
    public_dtype,
)
from autocast._numerics.formats.weights import WeightsLike, as_weights
from autocast._unwinding import EXIT_METHOD, Exit
from autocast._variables.decorating import Invocation, decorate

P = ParamSpec("P")
R = TypeVar("R")


def current_dtype() -> DType | None:
    """Return the dtype that AutoCastVariables now read as, or None if casting is off.

    A narrow one is a `Format`.
    """
    dtype = SCOPE.get().dtype
    return None if dtype is None else public_dtype(dtype)


@functools.lru_cache(64, typed=True)
def _cast_to(dtype: Any) -> tuple[DType | None, bool]:
    """Return what variables are cast to in a scope of `dtype`, and whether that is narrow."""
    if dtype is None or as_dtype(dtype).type not in FORMATS:
        return None, False
    return as_float_dtype(dtype), as_dtype(dtype).type in NARROW


def _without(frame: Frame, owner: object) -> Frame:
    """Return the stack less the innermost frame of `owner`, if it has one."""
    if frame.owner is None:
        return frame
    if frame.owner is owner:
        return frame.outer
    if (outer := _without(frame.outer, owner)) is not frame.outer:
        frame = copy.copy(frame)
        frame.outer = outer
    return frame


# Each `next` of this endless iterator drops the top frame, and runs no Python code.
_DROPS = map(SCOPE.set, map(operator.attrgetter("outer"), iter(SCOPE.get, None)))


def _check_dropped(owner: object, token: Token[Frame]) -> None:
    """Mend the stack, if the frame that was dropped is not `owner`'s.

    That happens when a generator was suspended inside a ``with`` block. If it is closed from
    another thread or task, `owner` has no frame there at all.
    """
    dropped = token.old_value
    if type(dropped) is Frame and dropped.owner is not owner:
        SCOPE.set(_without(dropped, owner))


class enable_auto_cast_variables:
    """A scope in which every `AutoCastVariable` reads as `dtype`.

    Use it in a ``with`` statement, or as a decorator of a plain, async or generator function. The
    innermost scope wins. A generator that yields inside a ``with`` block leaves that scope open for
    its caller, so decorate the generator instead.

    Like `np.errstate`, a scope belongs to the thread or asyncio task that entered it. A new thread
    starts with none, and a task with its creator's. The object holds no state, so it can be entered
    again, and by several threads at once.

    Parameters
    ----------
    dtype
        The dtype to compute in, as for `cast`. None, or a dtype that is not floating-point, turns
        casting off.
    weights
        The format to hold variables in: each reads as ``quantize(master)``, with blocks along its
        last axis, and gradients pass straight through to the master. A name such as ``"q8_0"`` is
        for the variables of two or more axes. A mapping from glob patterns over their names gives
        a format, ``"float32"``, which is never rounded, or None. The first match counts. None, or
        no match, leaves a variable to `dtype`.

    Raises
    ------
    ValueError
        If `dtype` is an unknown name, or a floating-point dtype that `cast` refuses, or if
        `weights` names a format that cannot be written.
    TypeError
        If `dtype` is no dtype, as when the decorator is written without its arguments.

    Notes
    -----
    With `weights`, operations, ``np.asarray(v)`` and other libraries get the held values, also
    where they would otherwise get the master. ``v[rows]`` quantizes only those rows. ``numpy()``,
    `save`, ``v -= x``, ``v[i] += x``, optimizers and regularizers use the master. A plain
    `Variable` that is no layer's weight is not held.

    A layer's scope, a policy's scope and a strategy's replicas keep the caller's `weights`. A scope
    that you open without them, `full_precision` and a new thread have none.

    Examples
    --------
    >>> with enable_auto_cast_variables("bf16"):
    ...     print(current_dtype())
    bfloat16
    """

    __slots__ = ("_dtype", "_exit", "_narrow", "_owner", "_weights")

    def __init__(self, dtype: npt.DTypeLike | None, *, weights: WeightsLike | None = None) -> None:
        self._weights = None if weights is None else as_weights(weights)
        try:
            self._dtype, self._narrow = _cast_to(dtype.storage if type(dtype) is Format else dtype)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(
                f"expected a dtype or None, got {dtype!r:.80}: write "
                "enable_auto_cast_variables('bfloat16'), also as a decorator, or policy.scope()"
            ) from None
        self._owner, self._exit = object(), Exit()  # As the owner, `self` would be in a cycle.
        # The frame is dropped before any Python code runs, so Ctrl-C cannot leave the scope open.
        exits = map(MethodType(_check_dropped, self._owner), _DROPS)
        self._exit.close = exits.__next__  # type: ignore[method-assign]

    def _frame(self) -> Frame:
        frame = Frame()
        frame.dtype, frame.narrow, frame.was_widened = self._dtype, self._narrow, False
        frame.owner, frame.outer, frame.weights = self._owner, SCOPE.get(), self._weights
        return frame

    def __enter__(self) -> None:
        frame = self._frame()
        try:
            SCOPE.set(frame)
        except BaseException:  # Ctrl-C can come just after the call.
            SCOPE.set(frame.outer)
            raise

    __exit__ = EXIT_METHOD

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        return decorate(function, lambda args, kwargs: Invocation(self._frame(), args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        weights = None if self._weights is None else self._weights.given
        return functools.partial(type(self), weights=weights), (self._dtype,)

    def __repr__(self) -> str:
        name = None if self._dtype is None else self._dtype.name
        weights = "" if self._weights is None else f", weights={self._weights.given!r}"
        return f"enable_auto_cast_variables({name!r}{weights})"


class keeping_weights(enable_auto_cast_variables):
    """The scope of a layer or a policy, which changes the dtype and keeps the caller's weights."""

    __slots__ = ()

    def _frame(self) -> Frame:
        frame = super()._frame()
        frame.weights = frame.outer.weights
        return frame


CASTING_OFF = enable_auto_cast_variables(None)
