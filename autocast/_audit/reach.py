"""Finds what a function can reach: by its arguments, closure, globals or `self`."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast import _objects
from autocast._audit.sites import is_users
from autocast._numerics.dispatch.value import Value
from autocast._objects import Attributes, Member, Place, named

_LINKS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _named_by(function: types.FunctionType) -> Iterator[Member]:
    for cell in function.__closure__ or ():
        yield from named(Attributes(cell), ["cell_contents"])
    module = function.__globals__.get("__name__")
    if not is_users(function.__code__.co_filename) or _objects.is_standard(module):
        return
    names, is_library = dict.fromkeys(_names_in(function.__code__)), _objects.is_installed(module)
    for member in named(function.__globals__, names):
        # The function may use a module's attribute, as in ``config.params``.
        is_module = type(member[1]) is types.ModuleType
        for name, value, store in named(vars(member[1]), names) if is_module else [member]:
            # The classes that a library names lead to all the rest of it.
            if not (is_library and issubclass(type(value), type)):
                yield name, value, store


def _members(x: Any) -> Iterator[Member]:
    if isinstance(x, type):
        is_ours = str(x.__module__).startswith(("autocast", "numpy", "builtins"))
        if not (is_ours or _objects.is_standard(x.__module__)):
            yield from named(Attributes(x), list(vars(x)))
            yield "__bases__", x.__bases__, None
    elif not isinstance(x, types.ModuleType | np.ndarray | np.generic | Value):
        yield from _objects.members(x)
        yield "__class__", type(x), None
        for kind, names in _LINKS.items():
            if issubclass(type(x), kind):
                yield from ((name, getattr(x, name), None) for name in names)
        if type(x) is types.FunctionType:
            yield from _named_by(x)


def places_from(*roots: Any) -> list[Place]:
    """Return every place that can be reached from `roots`, and their own."""
    return list(_objects.walk(roots, _members))
