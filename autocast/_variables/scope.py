"""The autocast scope."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from autocast._context import SCOPE, Frame
from autocast._numerics.formats import (
    FORMATS,
    NARROW,
    DType,
    as_dtype,
    as_float_dtype,
    public_dtype,
)
from autocast._variables.decorating import Invocation, decorate

P = ParamSpec("P")
R = TypeVar("R")


def current_dtype() -> DType | None:
    """Return the dtype that AutoCastVariables now read as, or None if casting is off.

    A narrow one is a `Format`.
    """
    dtype = SCOPE.get().dtype
    return None if dtype is None else public_dtype(dtype)


def _without(frame: Frame, owner: object) -> Frame:
    """Return the stack less the innermost frame of `owner`.

    That is the top frame, unless a generator was suspended inside a ``with`` block. The frame is
    missing if such a generator is closed from another thread or task.
    """
    if frame.outer is None:
        return frame
    if frame.owner is owner:
        return frame.outer
    return dataclasses.replace(frame, outer=_without(frame.outer, owner))


class enable_auto_cast_variables:
    """A scope in which every `AutoCastVariable` reads as `dtype`.

    Use it in a ``with`` statement, or as a decorator of a plain, async or generator function.
    ``None`` or a dtype that is not floating turns casting off. The innermost scope wins.

    A scope belongs to the thread or asyncio task that entered it. The object holds no state, so it
    can be entered again, and by several threads at once.

    >>> with enable_auto_cast_variables("bf16"):
    ...     print(current_dtype())
    bfloat16
    """

    __slots__ = ("_dtype", "_narrow")

    def __init__(self, dtype: Any) -> None:
        if callable(dtype) and not isinstance(dtype, type):
            raise TypeError(
                f"expected a dtype, got {dtype!r}: as a decorator, write "
                "@enable_auto_cast_variables('bfloat16')"
            )
        floating = dtype is not None and as_dtype(dtype).type in FORMATS
        self._dtype = as_float_dtype(dtype) if floating else None
        self._narrow = self._dtype is not None and self._dtype.type in NARROW

    def _frame(self) -> Frame:
        return Frame(self._dtype, self._narrow, self, SCOPE.get())

    def __enter__(self) -> None:
        SCOPE.set(self._frame())

    def __exit__(self, *exception: object) -> None:
        SCOPE.set(_without(SCOPE.get(), self))

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        return decorate(function, lambda args, kwargs: Invocation(self._frame(), args, kwargs))

    def __repr__(self) -> str:
        name = None if self._dtype is None else self._dtype.name
        return f"enable_auto_cast_variables({name!r})"


CASTING_OFF = enable_auto_cast_variables(None)
