"""`full_precision`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import numpy as np

from autocast import _nest
from autocast._numerics.array import wrap
from autocast._numerics.casting import cast
from autocast._numerics.formats import FLOAT32, NARROW, NDArray
from autocast._numerics.operands import is_float, is_narrow, is_special
from autocast._numerics.rounding import convert, report_widening, widen
from autocast._numerics.state import Tracked
from autocast._variables.array_like import ArrayLike
from autocast._variables.decorating import Call, decorate
from autocast._variables.scope import CASTING_OFF, current_dtype

P = ParamSpec("P")
R = TypeVar("R")


def _codes(array: NDArray) -> NDArray:
    return np.asarray(array).view(f"u{array.itemsize}")


class _Arguments:
    """Lends float32 copies of narrow arguments, and passes on what is written to those."""

    def __init__(self) -> None:
        self._arrays: list[list[Any]] = []  # an argument, its copy, and the codes that it was of
        self._tracked: list[tuple[Tracked, Tracked]] = []

    def widen(self, argument: Any) -> Any:
        if isinstance(argument, ArrayLike | Tracked) and argument.dtype.type in NARROW:
            with CASTING_OFF:
                wide: Any = cast(argument, FLOAT32)
            if isinstance(argument, Tracked):
                self._tracked.append((argument, wide))
            elif isinstance(wide, np.ndarray):
                wide.flags.writeable = False  # as any read of a variable is
            return wide
        wide = widen(argument)
        is_array = isinstance(argument, np.ndarray) and not hasattr(argument, "_is_scalar")
        if (
            is_array
            and is_narrow(argument)
            and argument.flags.writeable
            and not is_special(argument)
        ):
            self._arrays.append([argument, wide, convert(wide, argument.dtype)[0]])
        return wide

    def write_back(self) -> None:
        """Only what has changed is written, since the argument may have been written to as well."""
        for lent in self._arrays:
            argument, wide, before = lent
            now = lent[2] = convert(wide, argument.dtype)[0]
            if now.tobytes() != before.tobytes():
                np.copyto(wrap(argument), wide, where=_codes(now) != _codes(before))
        for traced, copy in self._tracked:
            traced._take_writes(copy)


@overload
def full_precision(function: Callable[P, R], /, *, cast_back: bool = ...) -> Callable[P, R]: ...
@overload
def full_precision(*, cast_back: bool = ...) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def full_precision(function: Any = None, /, *, cast_back: bool = True) -> Any:
    """Decorate a function so that it runs in float32, whatever the caller's scope.

    Narrow arguments, in nests too, arrive as float32 copies, and what the function writes to them
    is rounded back. Casting is off, so variables read as their masters. Float arrays and NumPy
    scalars in the result are cast to the dtype of the caller's scope, if there is one, unless
    `cast_back` is false.

    >>> import numpy as np
    >>> @full_precision
    ... def rms(x):
    ...     return np.sqrt(np.mean(x**2))  # 300**2 would overflow float16
    >>> with autocast.enable_auto_cast_variables("float16"):
    ...     rms(cast(np.full(4, 300.0), "float16"))
    Array(300., dtype=float16)
    """
    if function is None:
        return functools.partial(full_precision, cast_back=cast_back)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        report_widening(FLOAT32)
        dtype, arguments = current_dtype() if cast_back else None, _Arguments()

        def cast_result(x: Any) -> Any:
            return cast(x, dtype) if is_float(x) or isinstance(x, Tracked) else x

        def finish(results: Any) -> Any:
            arguments.write_back()
            return results if dtype is None else _nest.substitute(cast_result, results)

        args, kwargs = _nest.substitute(arguments.widen, (args, kwargs))
        return Call(CASTING_OFF._frame(), args, kwargs, finish)

    return decorate(function, begin)
