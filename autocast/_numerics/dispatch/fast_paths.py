"""Which calls the C extension tries before the general path, and with which of its attempts."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._context import OBSERVER, SCOPE
from autocast._numerics.dispatch import ufunc_table
from autocast._numerics.dispatch.function_table import KINDS, Kind, implementation_of
from autocast._numerics.dispatch.promotion import join
from autocast._numerics.formats import as_float_dtype
from autocast._numerics.kernels.backend import NATIVE, native

Way = tuple[str, Any]  # an attempt of shortcut.h, and its detail

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "matmul": np.matmul,
}
OPERATORS: dict[str, Way] = {
    **{f"__{name}__": ("operator", ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{f"__r{name}__": ("reflected", ufunc) for name, ufunc in _ARITHMETIC.items()},
    "__neg__": ("operator", np.negative),
    "__array_ufunc__": ("ufunc", None),
}
# Each is both a method and a function of NumPy.
METHODS: dict[str, Way] = {
    "sum": ("total", np.add),
    "max": ("total", np.maximum),
    "min": ("total", np.minimum),
    **{name: (name, np.add) for name in ("mean", "var", "std")},
    "dot": ("dot", np.matmul),
}


def functions() -> dict[Callable[..., Any], Any]:
    """Return the shortcut of each array function that has one."""
    ways = {getattr(np, name): way for name, way in METHODS.items()}
    ways |= {np.amax: METHODS["max"], np.amin: METHODS["min"], np.where: ("where", None)}
    attempts = {Kind.MOVE: "move", Kind.JOIN: "join"}
    for (module, name), kind in KINDS.items():
        function = vars(np).get(name) if module == "numpy" else None
        # Those with no `__wrapped__` dispatch only on like=. `append` promotes its second argument.
        if kind in attempts and hasattr(function, "__wrapped__") and name != "append":
            ways.setdefault(function, (attempts[kind], implementation_of(function)))
    return {f: native.FastPath(*way, None) for f, way in ways.items()} if NATIVE else {}


def for_cast() -> Callable[[Any, Any], Any]:
    """Return a function that does `cast` with its defaults, or gives NotImplemented."""
    resolve = functools.lru_cache(64, typed=True)(as_float_dtype)
    return native.FastPath("cast", resolve, None) if NATIVE else lambda x, dtype: NotImplemented


def register(array_type: type) -> None:
    if NATIVE:
        join_two = functools.cache(lambda *types: join(frozenset(types)))
        native.register_rules(array_type, SCOPE, OBSERVER, join_two, ufunc_table.fast_paths())


def install(cls: type, ways: dict[str, Way]) -> None:
    """Put a shortcut in front of each of these methods of `cls`."""
    for name, way in ways.items() if NATIVE else ():
        general = getattr(cls, name)
        shortcut = functools.update_wrapper(native.FastPath(*way, general), general)
        vars(shortcut).update(
            __module__=cls.__module__, __name__=name, __qualname__=f"{cls.__name__}.{name}"
        )
        setattr(cls, name, shortcut)
