"""`full_precision`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from autocast import _nest
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.dispatch.rounding import report_widening
from autocast._numerics.dispatch.value import Tracked
from autocast._numerics.formats import FLOAT32
from autocast._variables.decorating import Invocation, decorate
from autocast._variables.lending import Lender
from autocast._variables.scope import CASTING_OFF, current_dtype

P = ParamSpec("P")
R = TypeVar("R")


@overload
def full_precision(function: Callable[P, R], /, *, cast_back: bool = ...) -> Callable[P, R]: ...
@overload
def full_precision(*, cast_back: bool = ...) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def full_precision(function: Any = None, /, *, cast_back: bool = True) -> Any:
    """Decorate a function so that it runs in float32, whatever the caller's scope.

    Narrow arguments, in nests too, arrive as float32 copies, and what the function writes to them
    is rounded back. Attributes and closures are not widened. Casting is off, so variables read as
    their masters. Float arrays and NumPy scalars in the result are cast to the dtype of the
    caller's scope, if there is one, unless `cast_back` is false.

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

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        report_widening(FLOAT32)
        dtype, lender = current_dtype() if cast_back else None, Lender()

        def cast_result(x: Any) -> Any:
            return cast(x, dtype) if is_float(x) or isinstance(x, Tracked) else x

        def finish(results: Any) -> Any:
            return results if dtype is None else _nest.substitute(cast_result, results)

        args = tuple(map(lender.lend, args))
        kwargs = {name: lender.lend(value) for name, value in kwargs.items()}
        return Invocation(CASTING_OFF._frame(), args, kwargs, finish, lender)

    return decorate(function, begin)
