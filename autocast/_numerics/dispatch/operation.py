"""`Operation`: one call of a ufunc, of a ufunc's method or of an array function."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.function_table import (
    Kind,
    arguments_of,
    kind_of,
    settings_of,
)
from autocast._numerics.dispatch.labels import sums_over_an_axis
from autocast._numerics.dispatch.ufunc_table import Role, role_of
from autocast._numerics.dispatch.value import Function, astype

_OWN_KINDS = {operator.getitem: Kind.MOVE, operator.setitem: Kind.WRITE, astype: Kind.CAST}
_WITHOUT_OPERANDS = (Kind.MOVE, Kind.LIKE, Kind.SHAPE, Kind.WRITE, Kind.SAVE, Kind.CAST)
_KINDS_OF_ROLES = {
    Role.PREDICATE: Kind.INSPECT,
    Role.COMPARISON: Kind.COMPARE,
    Role.PRODUCT: Kind.PRODUCT,
    Role.STEP: Kind.FORMAT,
}


@functools.lru_cache(1024)
def _describe(function: Function) -> tuple[str, Kind, np.ufunc | None, str]:
    owner = getattr(function, "__self__", function)
    if type(owner) is not np.ufunc:
        return function.__name__, _OWN_KINDS.get(function) or kind_of(function), None, "__call__"
    kind = _KINDS_OF_ROLES.get(role_of(owner), Kind.COMPUTE)
    if owner is function:
        return owner.__name__, kind, owner, "__call__"
    return f"{owner.__name__}.{function.__name__}", kind, owner, function.__name__


class Operation:
    """``function(*args, **kwargs)``, in which ``dtype`` and ``out`` are keywords.

    Its `name` is such as "matmul", "add.reduce" or "concatenate". `method` is that of the `ufunc`.
    """

    __slots__ = ("_leaves", "args", "function", "kind", "kwargs", "method", "name", "ufunc")

    def __init__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name, self.kind, self.ufunc, self.method = _describe(function)
        self._leaves: list[Any] | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """An array function's arguments, by name."""
        return arguments_of(self.function, self.args, self.kwargs)

    @property
    def first(self) -> Any:
        return self.args[0] if self.args else next(iter(self.arguments.values()), None)

    def leaves(self) -> list[Any]:
        if self._leaves is None:
            self._leaves = _nest.leaves((*self.args, *self.kwargs.values()))
        return self._leaves

    def operands(self) -> list[Any]:
        """Return the leaves that take part in promotion, which no index, axis or mask does."""
        if self.ufunc is not None:
            if self.method in ("at", "reduceat"):
                return _nest.leaves([self.args[0], *self.args[2:]])
            return _nest.leaves(self.args) if self.kwargs else self.leaves()
        if self.kind in _WITHOUT_OPERANDS:
            return []
        settings = settings_of(self.function)
        given = (*enumerate(self.args), *self.kwargs.items())
        return _nest.leaves([value for key, value in given if key not in settings])

    def targets(self) -> Sequence[Any]:
        """Return what the operation writes to."""
        if "out" in self.kwargs and self.kind is not Kind.SAVE:
            return [x for x in _nest.leaves(self.kwargs["out"]) if x is not None]
        in_place = self.name == "nan_to_num" and not self.arguments.get("copy", True)
        return [self.first] if in_place or self.method == "at" or self.kind is Kind.WRITE else ()

    def is_product(self) -> bool:
        """Return whether it multiplies its operands and sums over an axis."""
        return self.kind is Kind.PRODUCT and (
            self.ufunc is not None or sums_over_an_axis(self.name, self.args, self.kwargs)
        )

    def replaced(self, change: Callable[[Any], Any]) -> "Operation":
        """Return the same operation with `change` applied to each leaf of its arguments."""
        kwargs = self.kwargs and _nest.substitute(change, self.kwargs)
        return Operation(self.function, _nest.substitute(change, self.args), kwargs)

    def call(self) -> Any:
        """Make the call, which NumPy dispatches anew."""
        return self.function(*self.args, **self.kwargs)
