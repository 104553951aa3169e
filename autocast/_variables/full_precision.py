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
def full_precision(function: Callable[..., Any] | None = None, /, *, cast_back: bool = True) -> Any:
    """Decorate a function so that it runs in float32, whatever the caller's scope.

    Narrow arguments arrive as float32 copies, and what the function writes to them is rounded back.
    Casting is off, so variables read as their masters. An argument that was computed from variables
    alone, such as ``v * 100``, arrives unrounded.

    Only arguments are widened, and what is in their dicts, lists and tuples. A narrow array in
    ``self``, a closure, another object or your own subclass of dict or list stays narrow.

    Parameters
    ----------
    function
        A plain, async or generator function. Put this decorator below any other.
    cast_back
        Cast the float arrays and NumPy scalars in the result to the dtype of the caller's scope, if
        there is one. Python floats are returned as they are.

    Returns
    -------
    callable
        The decorated function, or without `function`, a decorator.

    Raises
    ------
    TypeError
        If `function` is a class, or is not callable.
    ValueError
        From a call that writes to an argument that overlaps another, or to the read-only copy of a
        narrow variable, a slice of a variable, or a masked or read-only array. Also from one that
        changes both the copy and the original of a dict, a list or a traced array.

    Notes
    -----
    If the function writes to a narrow argument, or changes a dict or list that holds one, the
    original gets the net change when the function returns, raises, yields or awaits. When it
    resumes, its copies are made again from the originals. Until then, a copy does not show a write
    to its original, as through a closure. A copy that is stored or returned is a new array.

    A call costs a copy of each narrow argument, and two more passes over a writeable one to find
    what was written. So pass only the part of a large cache that is needed.

    Examples
    --------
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
