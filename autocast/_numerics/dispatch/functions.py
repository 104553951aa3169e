"""NumPy's array functions on plain narrow operands: a handler for each kind of function_table.py.

A handler takes the function, its arguments, and the dtype that its operands promote to.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch import sums
from autocast._numerics.dispatch.blocks import in_blocks, is_large
from autocast._numerics.dispatch.function_table import (
    ELEMENTWISE,
    MOVING_PAD_MODES,
    TABLES,
    Kind,
    arguments_of,
    implementation_of,
    kind_of,
    parameters_of,
)
from autocast._numerics.dispatch.numbers import comparable
from autocast._numerics.dispatch.operands import NUMPY_VALUES, is_float, is_narrow
from autocast._numerics.dispatch.plan import (
    Plan,
    converted,
    require_castable,
    require_writeable,
    storable,
)
from autocast._numerics.dispatch.promotion import join
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Function, astype
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, DType, as_numpy_dtype, holds

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Function, Args, Kwargs, DType | None], Any]

_SCALARS = (int, float, np.generic)


def _call(function: Function, prepare: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> Any:
    return function(*_nest.map_leaves(prepare, args), **_nest.map_leaves(prepare, kwargs))


def _call_changed(function: Function, args: Args, kwargs: Kwargs, changes: Kwargs) -> Any:
    """Call with the arguments named in `changes` replaced, however they were given."""
    changed = dict(enumerate(args))
    names = parameters_of(function)[: len(args)]
    for name, value in changes.items():
        if name in names:
            changed[names.index(name)] = value
        else:
            kwargs[name] = value
    return _move(function, tuple(changed.values()), kwargs)


def _compute(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    name, out, run = function.__name__, kwargs.get("out"), implementation_of(function)
    plan = Plan.make(name, promoted, kwargs)
    if name in sums.SUMS and plan.compute == FLOAT32:
        axis = arguments_of(function, args, kwargs).get("axis")
        run = sums.accurately(run, _nest.leaves([args, kwargs]), axis)

    def enter(value: Any) -> Any:
        # As a Python float, a number keeps its digits where it is a setting, like a quantile's q.
        if isinstance(value, NUMPY_VALUES) and value.ndim == 0 and value.dtype.type is np.float64:
            return float(value) if plan.compute == FLOAT32 else value
        return plan.enter(value)

    if "casting" in kwargs:
        plan.check_casting(out, kwargs["casting"])
    elif function is np.einsum and plan.compute is not None and kwargs.keys() & {"dtype", "out"}:
        kwargs["casting"] = "same_kind"  # This lets integers and numbers in.
    if out is None:
        return _nest.map_leaves(plan.leave, _call(run, enter, args, kwargs))
    del kwargs["out"]
    stand_in = plan.stand_in(out)
    _call(functools.partial(run, out=stand_in), enter, args, kwargs)
    return plan.deliver(stand_in, out)


def _einsum(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    # What is decoded from a QuantizedArray has yet to be rounded.
    is_alone = len(arrays) == 1 and (promoted is None or promoted == arrays[0].dtype)
    if is_alone and arrays[0].ndim and kwargs.keys() <= {"optimize", "order", "casting"}:
        # Subscripts that only rearrange give a view. A single value shows whether these do.
        probe = np.zeros((1,) * arrays[0].ndim)
        trial = function(*(probe if arg is arrays[0] else arg for arg in args))
        if np.shares_memory(trial, probe):
            return _move(function, args, {})
    return _compute(function, args, kwargs, promoted)


def _inspect(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None = None) -> Any:
    if is_narrow(kwargs.get("out")):
        return _compute(function, args, kwargs, promoted)
    return _on_widened(function, args, kwargs, promoted)


def _on_widened(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    return _call(implementation_of(function), widen, args, kwargs)


def _compare(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    arguments = arguments_of(function, args, kwargs)
    sides = set(list(arguments)[:2]) - {TABLES.get(function.__name__)}
    changes = {
        name: comparable(value, promoted) if name in sides else _nest.map_leaves(widen, value)
        for name, value in arguments.items()
    }
    return _call_changed(function, args, kwargs, changes)


def _move(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None = None) -> Any:
    run = implementation_of(function)
    if "out" not in kwargs:
        return run(*args, **kwargs)
    # Move first and fill `out` after, so that only what is moved is converted.
    out = kwargs["out"]
    result = run(*args, **{key: kwargs[key] for key in kwargs.keys() - {"out"}})
    if not is_float(out) or not is_float(result) or out.shape != result.shape:
        return _compute(function, args, kwargs, FLOAT32)
    require_writeable(out)
    np.copyto(out, storable(result, out.dtype))
    return out


def _join(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    """Convert each part to the promoted dtype, and join those."""
    count, plan = 2 if function is np.append else 1, Plan.make(function.__name__, promoted, {})
    real = (_kind(part) in "biuf" for part in _nest.leaves(args[:count]))
    if plan.result is None or kwargs.keys() - {"axis"} or len(args) < count or not all(real):
        return _compute(function, args, kwargs, promoted)

    def prepare(part: Any) -> Any:
        return plan.leave(np.asarray(part if is_narrow(part) else np.asarray(part, plan.compute)))

    parts = _nest.map_leaves(prepare, args[:count])
    return plan.leave(implementation_of(function)(*parts, *args[count:], **kwargs))


def _where(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    if promoted is None:
        return _inspect(function, args, kwargs)
    condition, *choices = args
    condition = np.asarray(_nest.map_leaves(widen, condition), bool)
    return _compute(function, (condition, *choices), kwargs, promoted)


def _pad(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    """`np.pad`, which in its usual modes only moves values."""
    arguments = arguments_of(function, args, kwargs)
    array, mode = arguments["array"], arguments.get("mode", "constant")
    is_move = mode in MOVING_PAD_MODES
    if not (is_move and is_narrow(array) and array.dtype == promoted) or "reflect_type" in kwargs:
        return _compute(function, args, kwargs, promoted)
    if "constant_values" in kwargs:
        kwargs["constant_values"] = storable(kwargs["constant_values"], array.dtype, "pad")
    return _move(function, args, kwargs)


def _quantile(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    """A quantile or percentile, whose ``q`` keeps its digits as Python's floats."""
    q = np.asarray(widen(arguments_of(function, args, kwargs)["q"])).tolist()
    if len(args) > 1:
        return _compute(function, (args[0], q, *args[2:]), kwargs, promoted)
    return _compute(function, args, {**kwargs, "q": q}, promoted)


def _windows(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    """`sliding_window_view`, of integers, since it cannot describe every float8 dtype."""
    array = np.asarray(arguments_of(function, args, kwargs)["x"])
    changes = {"x": array.view(f"u{array.itemsize}")}
    return _call_changed(function, args, kwargs, changes).view(array.dtype)


def _full_like(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    arguments = arguments_of(function, args, kwargs)
    dtype = arguments["a"].dtype if kwargs.get("dtype") is None else kwargs["dtype"]
    fill_value = converted(arguments["fill_value"], dtype)
    return _call_changed(function, args, kwargs, {"fill_value": fill_value})


def _write(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    arguments = arguments_of(function, args, kwargs)
    target = next(iter(arguments.values()))
    name = next(name for name in arguments if name in ("src", "v", "val", "vals", "values"))
    values = arguments[name]
    if isinstance(target, np.ndarray):
        require_writeable(target)
        if is_float(values):
            require_castable(values.dtype, target, arguments.get("casting"))
        if function is np.copyto and arguments.get("casting") != "unsafe" and not is_float(target):
            values = widen(values)  # NumPy then refuses to make integers of them.
        elif is_narrow(target) or not is_float(target):  # NumPy widens without a temporary
            values = converted(values, target.dtype)
        if function is np.putmask and is_narrow(target):  # It insists on the same byte order.
            values = np.asarray(values, target.dtype)
    return _call_changed(function, args, kwargs, {name: values})


def _setitem(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> None:
    array, key, values = args
    require_writeable(array)
    array[key] = storable(values, array.dtype)


def _astype(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    array, dtype, casting = np.asarray(args[0]), as_numpy_dtype(args[1]), kwargs["casting"]
    source, copy = array, kwargs["copy"]
    if dtype != array.dtype:
        if dtype.type in FORMATS and casting in ("safe", "same_kind"):
            require_castable(array.dtype, np.empty(0, dtype), casting)
        elif casting not in ("unsafe", "same_value"):
            # NumPy raises if `casting` forbids this.
            np.empty(0, array.dtype).astype(dtype, casting=casting)
        if dtype.type in FORMATS or dtype.kind in "biuc":
            source = converted(array, dtype)
            copy = copy and np.may_share_memory(source, array)
    result = source.astype(dtype, kwargs["order"], copy=copy)
    if casting == "same_value" and not np.array_equal(widen(result), widen(array), equal_nan=True):
        raise ValueError(f"some {array.dtype} values change in {dtype}: use casting='unsafe'")
    return result[()] if isinstance(args[0], np.generic) and not dtype.hasobject else result


def _nan_to_num(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    arguments = arguments_of(function, args, kwargs)
    array = arguments.pop("x")
    if not is_narrow(array):
        return _inspect(function, args, kwargs)
    limit = FORMATS[array.dtype.type].max
    for name, default in (("posinf", limit), ("neginf", -limit)):
        if arguments.get(name) is None:
            arguments[name] = default
    in_place = not arguments.pop("copy", True)
    result = storable(_inspect(function, (array,), arguments), array.dtype)
    return Plan("nan_to_num").deliver(result, array) if in_place else result


def _result_type(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    """`np.result_type`. A dtype counts as an array of that dtype does outside any scope."""
    if promoted is None:
        return _inspect(function, args, kwargs)
    values = [x for x in args if isinstance(x, (*NUMPY_VALUES, int, float, complex))]
    given = [np.dtype(x) for x in args if not any(x is value for value in values)]
    joined = join(frozenset(x.type for x in (promoted, *given) if x.type in FORMATS))
    if others := [x for x in (*given, *values) if _kind(x) not in "biuf"]:
        return np.result_type(FLOAT32 if joined.type in NARROW else joined, *others)
    is_held = joined.type not in NARROW or all(holds(joined, x) for x in given)
    return joined if is_held else FLOAT32


def _kind(value: Any) -> str:
    """Return `dtype.kind` of a dtype or a value, with "f" for all floats."""
    dtype = value if isinstance(value, np.dtype) else np.asarray(value).dtype
    return "f" if dtype.type in FORMATS else dtype.kind


_BY_KIND: dict[Kind, Handler] = {
    Kind.COMPUTE: _compute,
    Kind.PRODUCT: _compute,
    Kind.INSPECT: _inspect,
    Kind.COMPARE: _compare,
    Kind.MOVE: _move,
    Kind.JOIN: _join,
    Kind.LIKE: _move,
    Kind.SHAPE: _move,
    Kind.WRITE: _write,
    Kind.SAVE: _on_widened,
}
_BY_FUNCTION: dict[Function, Handler] = {
    astype: _astype,
    operator.getitem: _move,
    operator.setitem: _setitem,
    np.common_type: _inspect,
    np.einsum: _einsum,
    np.full_like: _full_like,
    np.lib.stride_tricks.sliding_window_view: _windows,
    np.nan_to_num: _nan_to_num,
    np.pad: _pad,
    np.result_type: _result_type,
    np.where: _where,
    **dict.fromkeys((np.quantile, np.percentile, np.nanquantile, np.nanpercentile), _quantile),
}


def _can_go_in_blocks(function: Function, args: Args, kwargs: Kwargs) -> bool:
    return (
        not (function is np.where and len(args) == 1)  # That is np.nonzero.
        # That may work in place.
        and not (function is np.nan_to_num and (len(args) > 1 or "copy" in kwargs))
        and all(isinstance(arg, (np.ndarray, *_SCALARS)) for arg in args)
        and all(isinstance(value, _SCALARS) for value in kwargs.values())
        and is_large(args)
    )


def apply(function: Function, args: Args, kwargs: Kwargs, promoted: DType | None) -> Any:
    """Return the result of an array function, for a call that has been through `respell`."""
    handler = _BY_FUNCTION.get(function) or _BY_KIND[kind_of(function)]
    if function.__name__ in ELEMENTWISE and _can_go_in_blocks(function, args, kwargs):

        def call(parts: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
            result = handler(function, tuple(parts), dict(kwargs), promoted)
            if outs[0] is not None:
                outs[0][...] = result
            return [result]

        return in_blocks(call, args, [None])[0]
    return handler(function, args, kwargs, promoted)
