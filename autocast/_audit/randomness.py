"""Finds the random generators that a function can reach, and puts their state back."""

from __future__ import annotations  # so that np.random is not imported

import collections
import contextlib
import functools
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._audit.sites import is_users

_MOST_OBJECTS = 20_000  # that are looked at, the nearest first


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _neighbours(x: Any) -> list[Any]:
    if isinstance(x, _nest.CONTAINERS):
        return list(x.values() if isinstance(x, dict) else x[:_MOST_OBJECTS])
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, types.FunctionType):
        found = [x.__defaults__, x.__kwdefaults__]
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # a name that is not bound yet
                found.append(cell.cell_contents)
        names = _names_in(x.__code__) if is_users(x.__code__.co_filename) else ()
        return [*found, *map(x.__globals__.get, names)]
    if isinstance(x, types.ModuleType | np.ndarray) or not hasattr(x, "__dict__"):
        return []
    return [*vars(x).values(), *(x.__bases__ if isinstance(x, type) else [type(x)])]


def _generators(roots: list[Any]) -> Iterator[Any]:
    pending = collections.deque(roots)
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        if id(x := pending.popleft()) in seen or isinstance(x, str | int | float):
            continue
        seen[id(x)] = x
        module = getattr(x, "__module__", None) if isinstance(x, type) else None
        if isinstance(x, np.random.Generator | np.random.RandomState | random.Random):
            yield x
        elif not str(module).startswith(("autocast", "numpy", "builtins")):
            pending.extend(_neighbours(x))


def keeper(*roots: Any) -> contextlib.ExitStack:
    """Return a context at whose end the global generators, and those found, are as they are now."""
    stack = contextlib.ExitStack()
    for source in (random, np.random, *_generators(list(roots))):
        if isinstance(source, np.random.Generator):
            stack.callback(setattr, source.bit_generator, "state", source.bit_generator.state)
        elif hasattr(source, "get_state"):
            stack.callback(source.set_state, source.get_state(legacy=False))
        elif not isinstance(source, random.SystemRandom):
            stack.callback(source.setstate, source.getstate())
    return stack
