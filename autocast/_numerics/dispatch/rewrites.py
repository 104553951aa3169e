"""Operations on Arrays that are done as other operations, for which there may be a kernel."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._numerics import disguise
from autocast._numerics.dispatch import products
from autocast._numerics.dispatch.array import Array
from autocast._numerics.dispatch.function_table import implementation_of
from autocast._numerics.dispatch.numbers import guarded, kept_finite
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.promotion import promotion_of
from autocast._numerics.dispatch.ufunc_table import BOUNDS, UMATH
from autocast._numerics.formats import NARROW, DType, as_numpy_dtype

_NO_VALUE = np._NoValue


def _as_reduction(ufunc: np.ufunc, operation: Operation) -> Any:
    given = {name: x for name, x in operation.arguments.items() if x is not _NO_VALUE}
    return ufunc.reduce(given.pop("a"), **{"axis": None} | given)


def _clip(operation: Operation) -> Any:
    options = operation.arguments
    bounds: dict[str, Any] = {
        name: options.pop(name) for name in ("a_min", "a_max", "min", "max") if name in options
    }
    # NumPy checks the names of the bounds.
    implementation_of(np.clip)(np.empty(0), **dict.fromkeys(bounds, 0))
    low, high = (bounds.get(f"a_{name}", bounds.get(name)) for name in ("min", "max"))
    ufunc = [[UMATH.clip, np.maximum], [np.minimum, np.positive]][low is None][high is None]
    return ufunc(options.pop("a"), *(x for x in (low, high) if x is not None), **options)


def _narrow_result(operation: Operation) -> DType | None:
    """Return the dtype that the result is rounded to first, if that is narrow."""
    if operation.kwargs.get("dtype") is not None:
        dtype: DType | None = as_numpy_dtype(operation.kwargs["dtype"])
    else:
        dtype = next(map(dtype_of, operation.targets()), promotion_of(operation).dtype)
    return dtype if dtype is not None and dtype.type in NARROW else None


def _with_operands(operation: Operation, args: list[Any]) -> Any:
    if all(map(operator.is_, args, operation.args)):
        return NotImplemented
    return operation.function(*args, **operation.kwargs)


def _bounded(operation: Operation) -> Any:
    if (dtype := _narrow_result(operation)) is None:
        return NotImplemented
    return _with_operands(operation, guarded(operation.name, operation.args, dtype))


def _where(operation: Operation) -> Any:
    if (dtype := _narrow_result(operation)) is None:
        return NotImplemented
    condition, *choices = operation.args
    return _with_operands(operation, [condition, *(kept_finite(x, dtype) for x in choices)])


def _product(operation: Operation) -> Any:
    args, kwargs = operation.args, operation.kwargs
    if operation.function is np.dot and len(args) == 2 and not operation.is_product():
        return np.multiply(*args, **kwargs)
    return products.as_matmul(operation.name, args, kwargs)


def _trace(operation: Operation) -> Any:
    options = operation.arguments
    result = {name: options.pop(name) for name in ("dtype", "out") if name in options}
    return np.sum(np.diagonal(**options), -1, **result)


def _may_share_memory(operation: Operation) -> Any:
    return True if any(map(disguise.is_taken_for_a_view, operation.args)) else NotImplemented


def _setitem(operation: Operation) -> Any:
    array, key, row = operation.args
    is_row = type(key) is int and type(row) is Array and row.ndim > 0
    if is_row and disguise.swap_for_shuffle(array, array._narrow[key], row._narrow):
        return None
    return NotImplemented


_REDUCTIONS: dict[np.ufunc, list[Any]] = {
    np.add: [np.sum],
    np.multiply: [np.prod],
    np.maximum: [np.max, np.amax],
    np.minimum: [np.min, np.amin],
    np.logical_and: [np.all],
    np.logical_or: [np.any],
}
_REWRITES: dict[Any, Callable[[Operation], Any]] = {
    **{f: functools.partial(_as_reduction, x) for x, group in _REDUCTIONS.items() for f in group},
    **dict.fromkeys((getattr(UMATH, name) for name in BOUNDS), _bounded),
    **dict.fromkeys((np.dot, np.einsum, np.inner, np.tensordot, np.vdot), _product),
    np.astype: lambda x: x.args[0].astype(x.args[1], copy=x.kwargs.get("copy", True)),
    np.clip: _clip,
    np.linalg.matmul: lambda x: np.matmul(*x.args),
    np.linalg.tensordot: _product,
    np.linalg.trace: lambda x: np.trace(x.args[0], axis1=-2, axis2=-1, **x.kwargs),
    np.linalg.vecdot: lambda x: np.vecdot(*x.args, **x.kwargs),
    np.may_share_memory: _may_share_memory,
    np.trace: _trace,
    np.where: _where,
    operator.setitem: _setitem,
}


def rewritten(operation: Operation) -> Any:
    """Return the result of an operation on Arrays, or NotImplemented if it has no other form."""
    rewrite = _REWRITES.get(operation.function)
    return NotImplemented if rewrite is None else rewrite(operation)
