"""`full_precision`."""

import dataclasses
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


@dataclasses.dataclass
class _Loan:
    """A float32 `copy` of a writeable narrow array."""

    original: NDArray
    copy: NDArray

    def __post_init__(self) -> None:
        self._before = self._codes()

    def _codes(self) -> NDArray:
        return convert(self.copy, self.original.dtype)[0].view(f"u{self.original.itemsize}")

    def write_back(self) -> None:
        """Only what has changed is written, since the original may have been written to as well."""
        before, self._before = self._before, self._codes()
        if (changed := before != self._before).any():
            np.copyto(wrap(self.original), self.copy, where=changed)


def _can_be_written(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and not hasattr(value, "_is_scalar")
    return is_array and value.flags.writeable and not is_special(value)


def _lend(write_backs: list[Callable[[], None]], argument: Any) -> Any:
    """Return a narrow argument in float32, and note how to pass on what is written to that."""
    if isinstance(argument, ArrayLike | Tracked) and argument.dtype.type in NARROW:
        with CASTING_OFF:
            wide: Any = cast(argument, FLOAT32)
        if isinstance(argument, Tracked):
            write_backs.append(functools.partial(argument._take_writes, wide))
        elif isinstance(wide, np.ndarray):
            wide.flags.writeable = False  # as any read of a variable is
        return wide
    wide = widen(argument)
    if is_narrow(argument) and _can_be_written(argument):
        write_backs.append(_Loan(argument, wide).write_back)
    return wide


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
        dtype = current_dtype() if cast_back else None
        write_backs: list[Callable[[], None]] = []

        def cast_result(x: Any) -> Any:
            return cast(x, dtype) if is_float(x) or isinstance(x, Tracked) else x

        def finish(results: Any) -> Any:
            for write_back in write_backs:
                write_back()
            return results if dtype is None else _nest.substitute(cast_result, results)

        args, kwargs = _nest.substitute(functools.partial(_lend, write_backs), (args, kwargs))
        return Call(CASTING_OFF._frame(), args, kwargs, finish)

    return decorate(function, begin)
