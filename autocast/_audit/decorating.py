"""Puts `full_precision` on some of the user's functions for one run, as a decorator would."""

import contextlib
import functools
import types
from collections.abc import Collection, Iterable
from typing import Any

from autocast._context import OBSERVER
from autocast._objects import Place
from autocast._variables.full_precision import full_precision

_METHODS = (types.MethodType, staticmethod, classmethod)


def function_in(x: Any) -> types.FunctionType | None:
    """Return the Python function that a call of `x` goes to."""
    kind = type(x)
    if kind in _METHODS or kind is functools.partial:
        return function_in(x.func if kind is functools.partial else x.__func__)
    return x if kind is types.FunctionType else None


def _with_function(x: Any, function: Any) -> Any:
    """Return a method or a partial like `x`, which calls `function`."""
    if type(x) is functools.partial:
        return functools.partial(_with_function(x.func, function), *x.args, **x.keywords)
    if type(x) is types.MethodType:
        return types.MethodType(function, x.__self__)
    return type(x)(function) if type(x) in _METHODS else function


def codes_in(places: Iterable[Place]) -> set[types.CodeType]:
    """Return the functions that `decorated` can replace. One that a call defines is not there."""
    functions = (function_in(place.value) for place in places if place.store is not None)
    return {x.__code__ for x in functions if x is not None}


def _for_one_run(function: Any, cast_back: bool, observer: object) -> Any:
    wide = full_precision(function, cast_back=cast_back)

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        # Another thread may call it meanwhile, and must find it as it was.
        return (wide if OBSERVER.get() is observer else function)(*args, **kwargs)

    return either


def decorated(
    places: list[Place], codes: Collection[types.CodeType], cast_back: bool, observer: object
) -> contextlib.ExitStack:
    """Return a context in which the functions of `codes` are decorated, in each of their places."""
    with contextlib.ExitStack() as undo:
        for place in places:
            function = function_in(place.value)
            if function is not None and function.__code__ in codes and place.store is not None:
                place.put(_with_function(place.value, _for_one_run(function, cast_back, observer)))
                undo.callback(place.put, place.value)
        return undo.pop_all()
