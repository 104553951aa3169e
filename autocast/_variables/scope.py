"""The autocast scope."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from autocast import _nest
from autocast._numerics.casting import cast
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, DType, as_dtype, as_float_dtype
from autocast._numerics.operands import is_float
from autocast._numerics.rounding import report_widening, widen
from autocast._numerics.state import SCOPE, Frame, Tracked
from autocast._variables.array_like import ArrayLike
from autocast._variables.decorating import Call, decorate

P = ParamSpec("P")
R = TypeVar("R")


def current_dtype() -> DType | None:
    """Return the dtype that AutoCastVariables now read as, or None if casting is off."""
    return SCOPE.get().dtype


def _without(frame: Frame, owner: object) -> Frame:
    """Return the stack less the innermost frame of `owner`.

    That is the top frame, unless a generator was suspended inside a ``with`` block. The frame is
    missing if such a generator is closed from another thread or task.
    """
    if frame.outer is None:
        return frame
    if frame.owner is owner:
        return frame.outer
    return frame._replace(outer=_without(frame.outer, owner))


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
        return decorate(function, lambda args, kwargs: Call(self._frame(), args, kwargs))

    def __repr__(self) -> str:
        name = None if self._dtype is None else self._dtype.name
        return f"enable_auto_cast_variables({name!r})"


_CASTING_OFF = enable_auto_cast_variables(None)


def _widen_argument(argument: Any) -> Any:
    if isinstance(argument, ArrayLike | Tracked) and argument.dtype.type in NARROW:
        with _CASTING_OFF:
            return cast(argument, FLOAT32)
    return widen(argument)


def _cast_results(results: Any, dtype: DType) -> Any:
    return _nest.substitute(
        lambda x: cast(x, dtype) if is_float(x) or isinstance(x, Tracked) else x, results
    )


@overload
def full_precision(function: Callable[P, R], /, *, cast_back: bool = ...) -> Callable[P, R]: ...
@overload
def full_precision(*, cast_back: bool = ...) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def full_precision(function: Any = None, /, *, cast_back: bool = True) -> Any:
    """Decorate a function so that it runs in float32, whatever the caller's scope.

    Narrow arguments, in nests too, arrive as float32 copies. Casting is off, so variables read as
    their masters. Float arrays and NumPy scalars in the result are cast to the dtype of the
    caller's scope, if there is one, unless `cast_back` is false.

    >>> import numpy as np
    >>> @full_precision
    ... def rms(x):
    ...     return np.sqrt(np.mean(x**2))  # 300**2 would overflow float16
    >>> with enable_auto_cast_variables("float16"):
    ...     rms(cast(np.full(4, 300.0), "float16"))
    Array(300., dtype=float16)
    """
    if function is None:
        return functools.partial(full_precision, cast_back=cast_back)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        report_widening(FLOAT32)
        dtype = current_dtype() if cast_back else None
        call = Call(_CASTING_OFF._frame(), *_nest.substitute(_widen_argument, (args, kwargs)))
        if dtype is not None:
            call.finish = functools.partial(_cast_results, dtype=dtype)
        return call

    return decorate(function, begin)
