"""`custom_gradient`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from autocast import _nest
from autocast._autodiff.recording import keep, record_jointly, shape_of
from autocast._autodiff.traced import is_live, live_in, value_of, values_of, with_origin_in
from autocast._context import SCOPE, setting
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import as_plain, dtype_of, is_float, is_scalar
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.value import read, read_variable
from autocast._numerics.formats import storage_of

P = ParamSpec("P")
R = TypeVar("R")


def _read_only(leaf: Any) -> Any:
    """Return an argument as an array that will be the same in the backward pass."""
    if is_scalar(value_of(leaf)) or type(value_of(leaf)) is QuantizedArray:
        return value_of(leaf)
    value = as_plain(keep(leaf)).view()
    value.flags.writeable = False
    return with_origin_in(leaf, value)


def _by_operand(name: str, args: Sequence[Any], shapes: list[Any], returned: Any) -> list[Any]:
    """Return what a custom rule `returned` as a gradient for each leaf of `args`, checked."""
    # A single argument's gradient may come bare, or, if that is an array, in a tuple or list.
    is_listed = isinstance(returned, tuple | list) and not isinstance(args[0], _nest.CONTAINERS)
    gradients = [returned] if len(args) == 1 and not is_listed else returned
    if not isinstance(gradients, tuple | list) or len(gradients) != len(args):
        raise ValueError(
            f"the gradient function of {name} must return a gradient, or None, for each of the "
            f"{len(args)} positional arguments, got {returned!r:.80}"
        )
    found: list[Any] = []
    for arg, gradient in zip(args, gradients, strict=True):
        count = len(_nest.leaves(arg))
        if gradient is None or all(x is None for x in shapes[len(found) :][:count]):
            found += [None] * count
        elif _nest.flat_dict(gradient).keys() == _nest.flat_dict(arg).keys():
            found += map(_nest.flat_dict(gradient).get, _nest.flat_dict(arg))
        else:
            raise ValueError(
                f"the gradient function of {name} returned {gradient!r:.80}: expected a gradient "
                "in the form of its argument"
            )
    for i, (gradient, shape) in enumerate(zip(found, shapes, strict=True)):
        if gradient is not None and shape is not None:
            found[i] = (
                as_plain(gradient).copy() if is_float(gradient) else np.array(gradient, np.float64)
            )
            if found[i].shape != shape:
                raise ValueError(
                    f"the gradient function of {name} returned shape {found[i].shape} for an "
                    f"argument of shape {shape}: sum over the axes that were broadcast"
                )
    return found


def custom_gradient(fn: Callable[P, tuple[R, Callable[..., Any]]]) -> Callable[P, R]:
    """Decorate a function that returns its result and the function that gives its gradients.

    Parameters
    ----------
    fn
        It gets untraced arrays, with variables read, and so may call anything. A `QuantizedArray`
        arrives undecoded. It returns a pair: its result, and a gradient function. That takes the
        gradient of each result, and returns one for each positional argument, or None. It runs in
        the scope that `fn` ran in.

    Returns
    -------
    function
        It takes the arguments of `fn`, and gives the result alone.

    Raises
    ------
    TypeError
        In a call, if `fn` returns no such pair, or uses a traced value or a variable that is not
        among its positional arguments.
    ValueError
        In the backward pass, if the gradients do not have the number or shapes of the arguments.

    Examples
    --------
    >>> @custom_gradient
    ... def rounded(x):
    ...     return np.rint(x), lambda upstream: upstream  # a straight-through estimator
    >>> w = autocast.Variable(1.4)
    >>> print(*autocast.value_and_grad(lambda: rounded(w) ** 2, w)())
    1.0 2.0
    """
    name = getattr(fn, "__qualname__", repr(fn))

    @functools.wraps(fn)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _nest.substitute(read_variable, (args, kwargs))
        operands = _nest.leaves(args)
        pair = fn(*_nest.substitute(_read_only if live_in(args) else value_of, args), **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise TypeError(
                f"{name} must return (result, gradient function), got {pair!r:.80}: return both"
            )
        result, gradient_function = _nest.substitute(read, pair[0]), pair[1]
        if live_in(result, kwargs):
            raise TypeError(
                f"{name} uses a traced value or variable that its gradient function cannot answer "
                "for: pass that as a positional argument"
            )
        if not (live := live_in(operands)):
            return result
        shapes, frame = [shape_of(x) if is_live(x) else None for x in operands], SCOPE.get()
        # The gradient function may compute in the scope's dtype, or in that of any argument.
        dtypes = [dtype_of(x) for x in values_of(operands) if is_float(x)]
        dtypes += [storage_of(frame.dtype)] if frame.narrow and frame.dtype is not None else []
        live[0]._tape.rounded_to.update(dtypes)
        forms = _nest.map_leaves(lambda _: None, (args, result))

        def pullback(upstream: list[Any]) -> list[Any]:
            remaining = (x if x is None else wrap(x.copy()) for x in upstream)
            given = _nest.map_leaves(lambda _: next(remaining), forms[1])
            with setting(SCOPE, frame):
                returned = gradient_function(*given if isinstance(given, tuple | list) else [given])
            return _by_operand(name, forms[0], shapes, returned)

        # Copies, because the results may be views of the arguments, or buffers that are reused.
        values = [
            np.float64(x) if type(x) is float else x.copy() if is_float(x) else x
            for x in _nest.leaves(values_of(result))
        ]
        if not any(map(is_float, values)):
            raise TypeError(
                f"{name} must return float arrays, or a nest of them, got {result!r:.80}: "
                "convert its result with np.asarray(result, float)"
            )
        traced = iter(record_jointly(values, operands, pullback))
        return _nest.map_leaves(lambda _: next(traced), result)

    return decorated
