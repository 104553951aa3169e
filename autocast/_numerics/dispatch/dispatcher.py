"""The one dispatcher: read variables, trace, try a kernel, and else widen and round.

Each step replaces some arguments and makes the call again. The C fast paths stand in front of
NumPy's protocols, so they get to try each time, and only what they decline comes back here.
"""

import functools
import operator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._context import OBSERVER, SCOPE
from autocast._numerics import disguise
from autocast._numerics.dispatch import (
    fast_paths,
    functions,
    origins,
    panels,
    quantized_products,
    rewrites,
    sums,
    ufuncs,
)
from autocast._numerics.dispatch.array import Array, new_array, unwrap, wrap
from autocast._numerics.dispatch.function_table import (
    COMPUTING,
    DATA_DEPENDENT,
    Kind,
    respell,
    takes_like,
)
from autocast._numerics.dispatch.numbers import guarded
from autocast._numerics.dispatch.operands import dtype_of, is_narrow, plain
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.promotion import is_plain_array, promotion_of
from autocast._numerics.dispatch.quantized import QuantizedArray, dequantized
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.ufunc_table import BOUNDS
from autocast._numerics.dispatch.value import (
    Function,
    Readable,
    Tracked,
    Value,
    is_foreign,
    read,
    read_master,
)
from autocast._numerics.formats import (
    FLOAT32,
    FLOAT64,
    NARROW,
    Format,
    NDArray,
    as_numpy_dtype,
    public_dtype,
)

_ORDINARY = frozenset((np.ndarray, int, float, bool, str, slice, type(None)))
_BLIND = (Kind.LIKE, Kind.SHAPE)


def dispatch(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Do an operation that has a `Value` among its arguments."""
    operation = Operation(function, args, kwargs)
    for target in operation.targets():
        if isinstance(target, Value):
            target._before_write("out=" if "out" in kwargs else operation.name)
    arrays, traced, has_foreign, needs_reading, has_quantized = [], [], False, False, False
    for x in operation.leaves():
        if (cls := type(x)) is Array:
            arrays.append(x)
        elif issubclass(cls, Tracked):
            traced.append(x)
        elif cls is QuantizedArray:
            has_quantized = True
        elif issubclass(cls, Value):
            needs_reading = True
        elif cls not in _ORDINARY:
            has_foreign = has_foreign or is_foreign(cls)

    if has_foreign and any(
        is_foreign(type(x)) for x in (*operation.operands(), *operation.targets())
    ):
        return _with_foreign(operation)
    if not traced and disguise.is_called_by_library():
        return _for_library(operation)
    if needs_reading:
        return _read(operation)
    if traced:
        has_origin = any(
            not x._is_quantized and _has_origin(x._concrete()) for x in (*traced, *arrays)
        )
        if has_origin and _is_widened(operation):
            return _unrounded(operation)
        return traced[0]._trace(operation)
    if has_quantized and operation.kind not in COMPUTING:
        return _decode(operation)
    for x in arrays:
        if x._origin is not None:
            return _with_origins(operation, arrays)
    return _compute(operation)


# Other libraries


def _with_foreign(operation: Operation) -> Any:
    """Leave the call to another library's array, which gets float32."""
    # A copy cannot stand for a value that is written to.
    if any(isinstance(x, Value) for x in operation.targets()):
        return operation.replaced(lambda x: np.asarray(x) if is_foreign(type(x)) else x).call()
    return operation.replaced(_converted).call()


def _for_library(operation: Operation) -> Any:
    """Give a library's own code what float32 copies would give it. Its writes still land."""
    if any(isinstance(target, Value) for target in operation.targets()):
        return operation.call()
    if operation.kind not in (Kind.MOVE, Kind.SHAPE):
        return operation.replaced(_converted).call()
    arrays = [x._narrow for x in operation.leaves() if type(x) is Array]

    def converted(x: Any) -> Any:
        """A view stands for one that writes through, so it is read-only."""
        is_view = type(x) is Array and any(np.may_share_memory(x._narrow, a) for a in arrays)
        return _converted(x, copy=None if is_view else True)

    # Only what is moved is converted, since a library may index an Array many times.
    moved = operation.replaced(lambda x: x if type(x) is Array else _converted(x)).call()
    return _nest.substitute(converted, moved)


def _converted(x: Any, copy: bool | None = None) -> Any:
    if not isinstance(x, Value):
        return x
    return np.asarray(x, copy=copy)[()] if x._is_scalar else np.asarray(x, copy=copy)


# Variables


def _read(operation: Operation) -> Any:
    first = operation.first
    if (
        operation.ufunc is None
        and isinstance(first, Value)
        and not isinstance(first, Array | Tracked | QuantizedArray)
    ):
        if operation.kind in _BLIND:
            return _on_blank(operation)
        if (answer := first._answer(operation)) is not NotImplemented:
            return answer
    if _is_widened(operation):
        return _unrounded(operation)
    if operation.kind is Kind.SAVE:
        return operation.replaced(lambda x: _materialized(read_master(x), True)).call()
    unrounded = _stores_or_compares(operation)
    return operation.replaced(lambda x: _materialized(x, unrounded)).call()


def _materialized(x: Any, unrounded: bool) -> Any:
    is_read = issubclass(type(x), Value) and type(x) is not QuantizedArray
    return x._materialize(unrounded) if is_read else x


def _decode(operation: Operation) -> Any:
    """Do an operation that does not compute, and so has nothing to round but what it moves."""
    first, kind = operation.first, operation.kind
    if type(first) is QuantizedArray and (kind is Kind.MOVE or kind in _BLIND):
        answer = _on_blank(operation) if kind in _BLIND else first._answer(operation)
        if answer is not NotImplemented:
            return answer
    unrounded = kind not in (Kind.MOVE, Kind.FORMAT) or bool(operation.targets())
    decoded = operation.replaced(lambda x: x._decoded(unrounded) if isinstance(x, Value) else x)
    if kind is Kind.CAST:  # Its dtype may be narrow, which a plain array's never is.
        dtype = as_numpy_dtype(operation.args[1])
        return wrap(round_to(decoded.first, dtype)) if dtype.type in NARROW else decoded.call()
    return decoded.call()


def _on_blank(operation: Operation) -> Any:
    """Do an operation that needs only the shape and the dtype of its first argument."""
    first = operation.first
    blank = wrap(np.broadcast_to(np.zeros((), dtype_of(first)), first.shape))
    operation = operation.replaced(lambda x: blank if x is first else x)
    if type(blank) is not Array and operation.kwargs.get("dtype") is None:
        return operation.call()
    return dispatch(operation.function, operation.args, operation.kwargs)


def _is_widened(operation: Operation) -> bool:
    """Return whether, in a narrow scope, a result is wide because of a plain array."""
    if operation.kind not in COMPUTING or not SCOPE.get().narrow:
        return False
    if operation.is_product() or not promotion_of(operation).is_widened:
        return False
    asked = [dtype_of(x) for x in operation.targets() if hasattr(x, "dtype")]
    if operation.kwargs.get("dtype") is not None:
        asked.append(as_numpy_dtype(operation.kwargs["dtype"]))
    return not any(x.type in NARROW for x in asked)


def _stores_or_compares(operation: Operation) -> bool:
    """Return whether variables go to a plain array, or are compared with one."""
    if not SCOPE.get().narrow:
        return False
    if operation.kind in (Kind.COMPARE, Kind.INSPECT):
        return any(map(is_plain_array, operation.operands()))
    return operation.kind is Kind.WRITE and is_plain_array(operation.first)


def _unrounded(operation: Operation) -> Any:
    """Do an operation on masters, and on what origins give, in place of their narrow values."""
    dtypes = [FLOAT32]

    def unrounded(x: Any) -> Any:
        if type(x) is Array and (origin := origins.origin_of(x)) is not None:
            x = origins.unrounded(x, origin)
        elif isinstance(x, Value) and x._is_quantized:
            x = x._decoded(unrounded=True)
        elif isinstance(x, Tracked) and _has_origin(x._concrete()):
            x = x._unrounded()
        elif isinstance(x, Value) and not isinstance(x, Array | Tracked):
            x = x._materialize(unrounded=True)
        else:
            return x
        dtypes.append(dtype_of(x))
        return x

    result = operation.replaced(unrounded).call()
    if operation.targets() or operation.kwargs.get("dtype") is not None or FLOAT64 in dtypes:
        return result
    # NumPy has promoted by its own rules, under which integers and float64 give float64.
    return _nest.substitute(
        lambda x: x.astype(FLOAT32) if getattr(x, "dtype", None) == FLOAT64 else x, result
    )


# Arrays that were computed from variables


def _has_origin(value: Any) -> bool:
    return type(value) is Array and origins.origin_of(value) is not None


def _with_origins(operation: Operation, arrays: list[Any]) -> Any:
    known = [(x, origin) for x in arrays if (origin := origins.origin_of(x)) is not None]
    if not known:
        return operation.call()
    if _is_widened(operation):
        return _unrounded(operation)
    targets = operation.targets()
    repeat = _repetition(operation, known) if len(known) == len(arrays) else None
    if repeat is None and not targets and operation.kind is not Kind.MOVE:
        return _compute(operation)
    for target in targets:
        if type(target) is Array:
            origins.note_write(target)

    bare = {id(x): new_array(x._narrow, x._is_scalar) for x in arrays if x._origin is not None}
    result = operation.replaced(lambda x: bare.get(id(x), x)).call()
    given = {id(bare[id(x)]): x for x in arrays if id(x) in bare}
    for i, part in enumerate(targets or _nest.leaves(result)):
        if type(part) is Array and id(part) not in given:
            compute = None if repeat is None else functools.partial(_part_of, repeat, i)
            origins.derive(part, compute, known)
    return _nest.substitute(lambda x: given.get(id(x), x), result)


def _repetition(operation: Operation, known: list[tuple[Any, origins.Origin]]) -> Operation | None:
    """Return the operation with origins in place of Arrays, if its result is to have an origin."""
    function, is_setitem = operation.function, operation.function is operator.setitem
    is_known = operation.kind in (Kind.MOVE, *COMPUTING) or is_setitem or function is np.nan_to_num
    if not is_known or operation.is_product() or operation.name in DATA_DEPENDENT:
        return None
    if operation.kwargs.get("dtype") is not None or not all(map(_can_be_kept, operation.leaves())):
        return None
    by_array, kwargs = {id(array): origin for array, origin in known}, dict(operation.kwargs)
    if targets := operation.targets():
        # A write qualifies if it is an in-place operator or an assignment, and no view will see it.
        target = by_array.get(id(operation.first)) if targets[0] is operation.first else None
        is_operator = operation.ufunc is function and kwargs.keys() == {"out"} and len(targets) == 1
        if target is None or not target.is_alone() or not (is_operator or is_setitem):
            return None
        function, kwargs = _assigned if is_setitem else function, {}

    def kept(x: Any) -> Any:
        return by_array.get(id(x), x.copy() if issubclass(type(x), np.ndarray) else x)

    return Operation(function, *_nest.map_leaves(kept, (operation.args, kwargs)))


def _can_be_kept(x: Any) -> bool:
    """Return whether an argument will mean the same later, once any plain array is copied."""
    if type(x) is slice:
        return all(isinstance(end, int | np.integer | None) for end in (x.start, x.stop, x.step))
    if issubclass(type(x), np.ndarray):
        return not (is_narrow(x) and x.ndim)
    return x is ... or isinstance(x, Array | int | float | str | np.generic | None)


def _assigned(array: NDArray, key: Any, values: Any) -> NDArray:
    (changed := array.copy())[key] = values
    return changed


def _part_of(repetition: Operation, index: int) -> Any:
    operation = repetition.replaced(lambda x: x.values() if type(x) is origins.Origin else x)
    function, args = operation.function, operation.args
    if len(args) == len(BOUNDS.get(operation.name, ())) > 0:
        args = tuple(guarded(operation.name, args, FLOAT32))
    elif function.__name__ in sums.SUMS and operation.ufunc in (None, np.add):
        axis = (
            operation.kwargs.get("axis", 0) if operation.ufunc else operation.arguments.get("axis")
        )
        function = sums.accurately(function, operation.leaves(), axis)
    result = function(*args, **operation.kwargs)
    return _nest.leaves(result)[index]


# Arrays


def _compute(operation: Operation) -> Any:
    if (observer := OBSERVER.get()) is not None:
        return observer.operation(operation, _widen_and_round)
    return _widen_and_round(operation)


def _widen_and_round(operation: Operation) -> Any:
    """The general path, which is also the reference implementation of the fast paths."""
    if (result := rewrites.rewritten(operation)) is not NotImplemented:
        return result
    entered = operation.replaced(_entered)
    function, args, kwargs = operation.function, entered.args, dict(entered.kwargs)
    if kwargs.get("dtype") is not None and operation.kind is not Kind.SAVE:
        kwargs["dtype"] = as_numpy_dtype(kwargs["dtype"])
    promoted = promotion_of(operation).dtype

    def apply(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operation.ufunc is None:
            return functions.apply(function, args, kwargs, promoted)
        return ufuncs.apply(operation.ufunc, operation.method, args, kwargs, promoted)

    result = NotImplemented
    if any(type(x) is QuantizedArray for x in operation.leaves()):
        if operation.is_product():
            result = quantized_products.multiply(entered, kwargs, promoted)
        if result is NotImplemented:
            args, kwargs = _nest.substitute(dequantized, (args, kwargs))
    if result is NotImplemented:
        result = panels.in_parts(apply, operation, args, kwargs, promoted)
    if result is NotImplemented:
        result = apply(args, kwargs)
    given = {id(x._narrow): x for x in operation.leaves() if type(x) is Array}

    def leave(x: Any) -> Any:
        """An Array or an ``out`` that NumPy returns is returned as it was given."""
        if id(x) in given:
            return given[id(x)]
        for target, stand_in in zip(operation.targets(), entered.targets(), strict=True):
            if stand_in is x:
                return target
        return public_dtype(x) if isinstance(x, np.dtype) else wrap(x)

    return _nest.substitute(leave, result)


def _entered(x: Any) -> Any:
    return x.storage if type(x) is Format else plain(x)


# NumPy's protocols


def _array_ufunc(self: Value, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if kwargs:  # NumPy passes these twice if they were given by name
        kwargs = {name: x for name, x in kwargs.items() if name not in ("array", "indices")}
    elif method == "__call__" and issubclass(type(self), Readable) and not SCOPE.get().narrow:
        # This is all that `dispatch` would do.
        return ufunc(*(_materialized(x, False) for x in inputs))
    return dispatch(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)


def _array_function(self: Value, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = respell(function, args, kwargs)
    if takes_like(function) and not any(isinstance(x, Tracked) for x in _nest.leaves(args)):
        # A second call would not come back here, and the first may come from NumPy's own code.
        args, kwargs = _nest.substitute(lambda x: _without_origin(read(x)), (args, kwargs))
        return _compute(Operation(function, args, kwargs))
    return dispatch(function, args, kwargs)


def _without_origin(x: Any) -> Any:
    if type(x) is not Array:
        return x
    x._before_export()
    return x if x._origin is None else wrap(unwrap(x))


Value._dispatch = staticmethod(dispatch)
Value.__array_ufunc__ = _array_ufunc
Value.__array_function__ = _array_function
fast_paths.install()
