"""`full_precision`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.array import Array, new_array
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import as_plain, is_float, is_narrow, is_scalar
from autocast._numerics.dispatch.value import Tracked
from autocast._numerics.formats import DType
from autocast._variables.decorating import Invocation, decorate
from autocast._variables.lending import Lender
from autocast._variables.scope import CASTING_OFF, current_dtype

P = ParamSpec("P")
R = TypeVar("R")


def _cast_result(dtype: DType, keeps_origin: bool, x: Any) -> Any:
    """Cast a float result. If it `keeps_origin`, that is its unrounded values."""
    if isinstance(x, Tracked):
        return x._converted(functools.partial(_cast_result, dtype, keeps_origin), None)
    if not is_float(x):
        return x
    result = cast(x, dtype)
    if keeps_origin and type(result) is Array and not is_narrow(x):
        return new_array(as_plain(result), is_scalar(x), np.array(x))
    return result


@overload
def full_precision(function: Callable[P, R], /, *, cast_back: bool = ...) -> Callable[P, R]: ...
@overload
def full_precision(*, cast_back: bool = ...) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def full_precision(function: Any = None, /, *, cast_back: bool = True) -> Any:
    """Decorate a function so that it runs in float32, whatever the caller's scope.

    Narrow arguments, in nests too, arrive as float32 copies, and what the function writes to them
    is rounded back. Attributes and closures are not widened. Casting is off, so variables read as
    their masters, and an argument that was computed from variables alone arrives unrounded. Float
    arrays and NumPy scalars in the result are cast to the dtype of the caller's scope, if there is
    one, unless `cast_back` is false.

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
        dtype, lender = current_dtype() if cast_back else None, Lender()

        def finish(results: Any) -> Any:
            if dtype is None:
                return results
            # What came of variables and plain arrays alone may yet be assigned to a variable.
            cast_result = functools.partial(_cast_result, dtype, not lender.has_activations)
            return _nest.substitute(cast_result, results)

        args = tuple(map(lender.lend, args))
        kwargs = {name: lender.lend(value) for name, value in kwargs.items()}
        return Invocation(CASTING_OFF._frame(), args, kwargs, finish, lender)

    return decorate(function, begin)
