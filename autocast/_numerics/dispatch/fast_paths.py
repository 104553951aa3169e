"""Which calls the C extension tries before the dispatcher, and with which of its handlers."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._context import OBSERVER, SCOPE, Frame
from autocast._numerics import disguise
from autocast._numerics.dispatch import origins, plain_calls, products, sums, tables, ufunc_table
from autocast._numerics.dispatch.array import Array
from autocast._numerics.dispatch.function_table import KINDS, Kind, implementation_of, takes_like
from autocast._numerics.dispatch.promotion import promote_types
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.value import USUAL_POWERS, Value
from autocast._numerics.formats import FORMATS, Format, as_float_dtype
from autocast._numerics.kernels.backend import NATIVE, native

Route = tuple[str, Any]  # a handler of fast_path.h, and its detail

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "matmul": np.matmul,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_OPERATORS: dict[str, Route] = {
    **{f"__{name}__": ("operator", x) for name, x in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": ("reflected", ufunc) for name, ufunc in _ARITHMETIC.items()},
    "__pow__": ("power", {None: np.power, **USUAL_POWERS}),
    **{f"__i{name}__": ("in_place", x) for name, x in _ARITHMETIC.items() if name != "matmul"},
    "__abs__": ("operator", np.absolute),
    "__neg__": ("operator", np.negative),
    "__array_ufunc__": ("ufunc", None),
}
# Each is both a method and a function of NumPy.
_METHODS: dict[str, Route] = {
    "sum": ("total", np.add),
    "max": ("total", np.maximum),
    "min": ("total", np.minimum),
    **{name: (name, np.add) for name in ("mean", "var", "std")},
    "argmax": ("position", np.maximum),
    "argmin": ("position", np.minimum),
    "dot": ("contract", products.planner("dot")),
}
_MOVING_METHODS = "copy diagonal flatten ravel repeat reshape squeeze swapaxes transpose"
_OF_ARRAYS: dict[str, Route] = {
    **{name: ("move", getattr(np.ndarray, name)) for name in _MOVING_METHODS.split()},
    **{name: ("move", operator.attrgetter(name)) for name in ("T", "mT")},
    "__getitem__": ("getitem", None),
    "__setitem__": ("setitem", None),
    "astype": ("astype", None),
    "dtype": ("dtype", FORMATS),
}


def _functions() -> dict[Callable[..., Any], Any]:
    """Return the fast path of each array function that has one."""
    routes = {getattr(np, name): route for name, route in _METHODS.items()}
    routes |= {np.amax: _METHODS["max"], np.amin: _METHODS["min"], np.where: ("where", None)}
    routes |= {np.einsum: ("einsum", products.planner("einsum")), np.linalg.norm: ("norm", np.add)}
    routes[np.zeros_like] = "like", plain_calls.zeros_like
    routes |= {x: ("contract", products.planner(x.__name__)) for x in (np.inner, np.tensordot)}
    in_python = {
        x: native.FastPath("plain", own, None) for x, own in plain_calls.functions().items()
    }
    handlers = {Kind.MOVE: "move", Kind.JOIN: "join", Kind.LIKE: "like", Kind.SHAPE: "like"}
    # These promote, or round, another argument than their first, or give a dtype.
    left_out = ("append", "full_like", "min_scalar_type")
    for (module, name), kind in KINDS.items():
        function = vars(np).get(name) if module == "numpy" and name not in left_out else None
        if kind in handlers and function not in (None, *in_python) and not takes_like(function):
            routes.setdefault(function, (handlers[kind], implementation_of(function)))
    return in_python | {x: native.FastPath(*route, in_python.get(x)) for x, route in routes.items()}


def for_cast() -> Callable[[Any, Any], Any]:
    """Return a function that does `cast` with its defaults, or gives NotImplemented."""
    resolve = functools.lru_cache(64, typed=True)(as_float_dtype)
    return native.FastPath("cast", resolve, None) if NATIVE else lambda x, dtype: NotImplemented


def put_in_front(cls: type, routes: dict[str, Route]) -> None:
    """Put a fast path in front of each of these methods and properties of `cls`."""
    for name, route in routes.items() if NATIVE else ():
        member = inspect.getattr_static(cls, name)
        general: Any = member.fget if isinstance(member, property) else member
        fast = functools.update_wrapper(native.FastPath(*route, general), general)
        vars(fast).update(
            __module__=cls.__module__, __name__=name, __qualname__=f"{cls.__name__}.{name}"
        )
        setattr(cls, name, property(fast) if isinstance(member, property) else fast)


def with_slots(cls: type, *names: str) -> tuple[Any, ...]:
    """Return a class, and the descriptors by which the C extension finds these slots of it."""
    return cls, *(vars(cls)[name] for name in names)


def install() -> None:
    if not NATIVE:
        return
    native.register_rules(
        with_slots(Array, "_narrow", "_origin", "_is_scalar", "_rebinds"),
        with_slots(Format, "storage"),
        with_slots(Frame, "dtype", "narrow", "was_widened", "weights"),
        with_slots(QuantizedArray, "_blocks", "_layout"),
        SCOPE,
        OBSERVER,
        promote_types,
        (tables.table_of, tables.power_table),
        (disguise.IS_LIBRARY, disguise.is_called_by_library),
        ufunc_table.rows_for_c(),
        (origins.MOST_STEPS, origins.MOST_HELD, origins.SMALL, sums.LONG),
    )
    put_in_front(Value, _OPERATORS | _METHODS | {"__array_function__": ("function", _functions())})
    put_in_front(Array, _OF_ARRAYS)
