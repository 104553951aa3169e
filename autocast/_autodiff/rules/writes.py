"""Writes to traced values.

The backward pass may need the earlier values, so a write gives the Traced a new array. It then
reaches what that was a view of, and all views of that, as it would in NumPy.
"""

import functools
import operator
import weakref
from typing import Any

import numpy as np

from autocast._autodiff.callers import is_assigning_item
from autocast._autodiff.recording import handles, record
from autocast._autodiff.rules.moves import kept_key
from autocast._autodiff.sums import may_repeat
from autocast._autodiff.tape import taken_once
from autocast._autodiff.traced import (
    Traced,
    is_live,
    origin_in,
    value_of,
    values_of,
    with_origin_in,
    would_drop,
)
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.function_table import arguments_of
from autocast._numerics.dispatch.operands import as_plain, is_float, is_narrow
from autocast._numerics.dispatch.plan import require_writeable
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Function
from autocast._numerics.formats import NDArray


def _require_target(target: Any) -> None:
    if type(target) is not Traced:
        raise would_drop(
            "Writing to a plain array, as in plain += x or out=plain,",
            "Write a = a + x, or make the array with np.zeros_like(x).",
        )
    if target._is_scalar:
        raise TypeError("cannot write to a scalar: make an array of it with x[None]")
    require_writeable(as_plain(target._value))


def _copy_to_write(target: Traced) -> Any:
    """Return a copy of the array that shares its origin, which a write then extends or ends."""
    return with_origin_in(target, as_plain(target._value).copy("K"))


def _become(target: Traced, new: Traced) -> None:
    """Give `target` a new value, and make its views again."""
    pending = [(target, new)]
    while pending:
        target, new = pending.pop()
        target._take_over(new)
        views = [view for ref in target._views if (view := ref()) is not None]
        pending += [(view, view._source[1](target)) for view in views if view._source]
        target._views, target._written = [*map(weakref.ref, views)], True


def _with_view(source: Traced, view_of: Function, new: Traced) -> Any:
    """Return a copy of `source` in which ``view_of(it)[...] = new``."""
    order = np.argsort([-abs(stride) for stride in as_plain(source._value).strides], kind="stable")

    def laid_out(array: Any) -> Any:
        """Copy into the layout of `source`, in which the same call gives a view again."""
        return wrap(as_plain(array).transpose(order).copy().transpose(np.argsort(order)))

    def holding(array: Any, values: Any) -> Any:
        view_of(array := laid_out(array))[...] = values
        return array

    pairs = [(source, lambda g: holding(g, 0)), (new, lambda g: view_of(laid_out(g)))]
    return record(holding(source._value, new._value), pairs)


def _overwrite(target: Traced, new: Traced) -> None:
    with taken_once():  # Which views are alive may differ in a second run.
        while target._source is not None:
            target, view_of = target._source
            new = _with_view(target, view_of, new)
        _become(target, new)


def _with_items(target: Traced, key: Any, values: Any) -> Any:
    """Return a copy of `target` in which ``[key] = values``."""
    result = _copy_to_write(target)
    result[key] = values_of(values) if is_narrow(result) else widen(values_of(values))
    key, shape = kept_key(key), target.shape

    def of_target(g: NDArray) -> NDArray:
        part = as_plain(g).copy()
        part[key] = 0
        return part

    def of_values(g: NDArray) -> Any:
        part = as_plain(g)[key]
        if may_repeat(key):  # Only the value that was written last counts.
            numbers, written = np.arange(part.size).reshape(part.shape), np.empty(shape, np.intp)
            written[key] = numbers
            part = np.where(written[key] == numbers, part, np.zeros((), part.dtype))
        return part

    if isinstance(values, list | tuple) and values_of(values) is not values:
        raise would_drop("Assigning a list", "Join it with np.stack.")
    return record(result, [(target, of_target), (values, of_values)])


@handles(operator.setitem)
def _setitem(function: Function, target: Traced, key: Any, values: Any) -> None:
    _require_target(target)
    is_own_row = type(key) is int and type(values) is Traced and values._source is not None
    if is_own_row and values._source[0] is target and not is_assigning_item():
        raise TypeError(
            "cannot shuffle the rows of a traced value in place, since NumPy would swap views of "
            "them and lose some: write x = x[rng.permutation(len(x))]"
        )
    _overwrite(target, _with_items(target, key, values))


@handles("out")
def _with_out(handler: Function, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out")
    out = out[0] if isinstance(out, tuple) else out
    _require_target(out)
    where = kwargs.get("where", True) if isinstance(function, np.ufunc) else True
    old = out._value
    fresh = np.zeros_like(old) if (is_blank := origin_in(out) is None) else _copy_to_write(out)

    @functools.wraps(function)
    def into_fresh(*args: Any, **kwargs: Any) -> Any:
        if not is_blank:  # An in-place operator extends the origin of an operand that is `out`.
            args = tuple(fresh if x is old else x for x in args)
        return function(*args, **kwargs, out=fresh)

    result = handler(into_fresh, *args, **kwargs)
    if where is True and is_live(result) and result._value is fresh:
        _overwrite(out, result)
    else:
        out[...] = result if where is True else np.where(where, result, out)
    return out


@handles("add.at", "subtract.at")
def _add_at(function: Any, target: Traced, key: Any, values: Any) -> None:
    _require_target(target)
    result, kept, sign = target._value.copy("K"), kept_key(key), function.__self__(0, 1).item()
    function(result, key, value_of(values))
    _overwrite(target, record(result, [(target, lambda g: g), (values, lambda g: sign * g[kept])]))


@handles(np.copyto)
def _copyto(function: Function, dst: Any, src: Any, casting: Any = None, where: Any = True) -> None:
    _require_target(dst)
    dst[...] = src if where is True else np.where(where, src, dst)


@handles(np.fill_diagonal)
def _fill_diagonal(function: Function, a: Traced, val: Any, wrap: bool = False) -> None:
    _require_target(a)
    places = np.zeros(a.shape, bool)
    function(places, True, wrap)
    a[places] = np.resize(val, places.sum())


@handles(np.put_along_axis)
def _put_along_axis(function: Function, arr: Traced, indices: Any, values: Any, axis: Any) -> None:
    _require_target(arr)
    shape, along = ((arr.size,), 0) if axis is None else (arr.shape, axis)
    places = np.take_along_axis(np.arange(arr.size).reshape(shape), indices, along)
    arr[np.unravel_index(places, arr.shape)] = values


@handles(np.put, np.putmask, np.place)
def _put(function: Function, /, *args: Any, **kwargs: Any) -> None:
    """The same call with the numbers of the values shows where each one goes."""
    target, where, values, *mode = arguments_of(function, args, kwargs).values()
    _require_target(target)
    numbers = np.full(target.shape, -1)
    function(numbers, value_of(where), np.arange(np.size(values)), *mode)
    target[numbers >= 0] = np.ravel(values)[numbers[numbers >= 0]]


@handles(np.zeros_like, np.ones_like, np.empty_like)
def _like(function: Function, a: Traced, /, *args: Any, **kwargs: Any) -> Any:
    """These are traced, so that they can be filled with what is."""
    # Whatever the memory held would make two runs of a function differ.
    value = (np.zeros_like if function is np.empty_like else function)(a._value, *args, **kwargs)
    return Traced(value, a._tape, a._tape.add([])) if is_float(value) else value


@handles(np.full_like)
def _full_like(function: Function, a: Traced, fill_value: Any, **options: Any) -> Any:
    if not is_live(fill_value):
        return _like(function, a, fill_value, **options)
    return record(function(value_of(a), fill_value._value, **options), [(fill_value, lambda g: g)])
