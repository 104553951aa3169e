"""`Operation`: one call of a ufunc, of a ufunc's method or of an array function."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.function_table import (
    Kind,
    arguments_of,
    is_setting,
    kind_of,
    parameters_of,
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


class Operation:
    """``function(*args, **kwargs)``, in which ``dtype`` and ``out`` are keywords."""

    __slots__ = ("args", "function", "kind", "kwargs", "method", "ufunc")

    def __init__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        owner = getattr(function, "__self__", function)
        self.ufunc = owner if type(owner) is np.ufunc else None
        self.method = "__call__" if self.ufunc in (None, function) else function.__name__
        if self.ufunc is None:
            self.kind = _OWN_KINDS.get(function) or kind_of(function)
        else:
            self.kind = _KINDS_OF_ROLES.get(role_of(self.ufunc), Kind.COMPUTE)

    @property
    def name(self) -> str:
        """Such as "matmul", "add.reduce" or "concatenate"."""
        name = self.function.__name__
        return name if self.ufunc in (None, self.function) else f"{self.ufunc.__name__}.{name}"

    @property
    def arguments(self) -> dict[str, Any]:
        """An array function's arguments, by name."""
        return arguments_of(self.function, self.args, self.kwargs)

    @property
    def first(self) -> Any:
        return self.args[0] if self.args else next(iter(self.arguments.values()), None)

    def leaves(self) -> list[Any]:
        return _nest.leaves([self.args, self.kwargs] if self.kwargs else self.args)

    def operands(self) -> list[Any]:
        """Return the leaves that take part in promotion, which no index, axis or mask does."""
        if self.ufunc is not None:
            has_indices = self.method in ("at", "reduceat")
            return _nest.leaves([self.args[0], *self.args[2:]] if has_indices else self.args)
        if self.kind in _WITHOUT_OPERANDS:
            return []
        names = parameters_of(self.function)
        named = (*zip(names, self.args, strict=False), *self.kwargs.items())
        chosen = [value for name, value in named if not is_setting(self.function, name)]
        return _nest.leaves([chosen, self.args[len(names) :]])

    def targets(self) -> list[Any]:
        """Return what the operation writes to."""
        in_place = self.function is np.nan_to_num and not self.arguments.get("copy", True)
        if self.kind is Kind.WRITE or self.method == "at" or in_place:
            return [self.first]
        out = None if self.kind is Kind.SAVE else self.kwargs.get("out")
        return [] if out is None else [x for x in _nest.leaves(out) if x is not None]

    def is_product(self) -> bool:
        """Return whether it multiplies its operands and sums over an axis."""
        return self.kind is Kind.PRODUCT and (
            self.ufunc is not None or sums_over_an_axis(self.name, self.args, self.kwargs)
        )

    def replaced(self, change: Callable[[Any], Any]) -> "Operation":
        """Return the same operation with `change` applied to each leaf of its arguments."""
        new = object.__new__(Operation)
        new.function, new.ufunc, new.method, new.kind = (
            self.function,
            self.ufunc,
            self.method,
            self.kind,
        )
        new.args = _nest.substitute(change, self.args)
        new.kwargs = self.kwargs and _nest.substitute(change, self.kwargs)
        return new

    def call(self) -> Any:
        """Make the call, which NumPy dispatches anew."""
        return self.function(*self.args, **self.kwargs)
