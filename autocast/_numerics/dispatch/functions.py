"""NumPy's array functions on narrow operands: a handler for each kind in function_table.py."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch import products
from autocast._numerics.dispatch.blocks import in_blocks, is_large
from autocast._numerics.dispatch.function_table import (
    ELEMENTWISE,
    TABLES,
    Kind,
    arguments_of,
    implementation_of,
    kind_of,
    parameters_of,
)
from autocast._numerics.dispatch.operands import (
    NUMPY_VALUES,
    is_float,
    is_narrow,
    is_special,
    plain,
)
from autocast._numerics.dispatch.promotion import (
    Plan,
    comparable,
    join,
    promote,
    require_castable,
    require_writeable,
    storable,
)
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Function, Args, Kwargs], Any]

_SCALARS = (int, float, np.generic)


def _call(function: Function, prepare: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> Any:
    return implementation_of(function)(
        *[_nest.map_leaves(prepare, arg) for arg in args],
        **{key: _nest.map_leaves(prepare, value) for key, value in kwargs.items()},
    )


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


def _compute(function: Function, args: Args, kwargs: Kwargs) -> Any:
    out = kwargs.get("out")
    operands = [*args, *(value for key, value in kwargs.items() if key != "out")]
    plan = Plan.make(function.__name__, operands, kwargs)

    def enter(value: Any) -> Any:
        # As a Python float, a number keeps its digits where it is a setting, like a quantile's q.
        if isinstance(value, NUMPY_VALUES) and value.ndim == 0 and value.dtype.type is np.float64:
            return float(value) if plan.compute == FLOAT32 else value
        return plan.enter(value)

    if "casting" in kwargs:
        plan.check_casting(out, kwargs["casting"])
    elif kwargs.get("dtype") is not None and function is np.einsum and plan.compute is not None:
        kwargs["casting"] = "same_kind"  # so that integers and numbers may enter
    if out is None:
        return _nest.map_leaves(plan.leave, _call(function, enter, args, kwargs))
    del kwargs["out"]
    stand_in = plan.stand_in(out)
    _call(functools.partial(implementation_of(function), out=stand_in), enter, args, kwargs)
    return plan.deliver(stand_in, out)


def _product(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if function is np.dot and len(args) == 2 and any(isinstance(arg, _SCALARS) for arg in args):
        return np.multiply(args[0], args[1], **kwargs)
    result = products.as_matmul(function.__name__, args, kwargs)
    return _compute(function, args, kwargs) if result is NotImplemented else result


def _einsum(function: Function, args: Args, kwargs: Kwargs) -> Any:
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    if len(arrays) == 1 and arrays[0].ndim and kwargs.keys() <= {"optimize", "order", "casting"}:
        # Subscripts that only rearrange give a view. A single value shows whether these do.
        probe = np.zeros((1,) * arrays[0].ndim)
        trial = function(*(probe if arg is arrays[0] else arg for arg in args))
        if np.shares_memory(trial, probe):
            return _move(function, args, {})
    return _product(function, args, kwargs)


def _through(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return implementation_of(function)(*args, **kwargs)


def _inspect(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if is_narrow(kwargs.get("out")):
        return _compute(function, args, kwargs)
    return _call(function, lambda value: widen(plain(value)), args, kwargs)


def _compare(function: Function, args: Args, kwargs: Kwargs) -> Any:
    arguments = arguments_of(function, args, kwargs)
    sides, table = list(arguments)[:2], TABLES.get(function.__name__)
    dtype = promote(_nest.leaves([arguments[name] for name in sides]))
    changes = {
        name: comparable(value, dtype if name in sides and name != table else None)
        for name, value in arguments.items()
    }
    return _call_changed(function, args, kwargs, changes)


def _move(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if "out" not in kwargs:
        return _call(function, plain, args, kwargs)
    # Move first and fill `out` after, so that only what is moved is converted.
    out = kwargs["out"]
    result = _call(function, plain, args, {key: kwargs[key] for key in kwargs.keys() - {"out"}})
    if not is_float(out) or not is_float(result) or out.shape != result.shape:
        return _compute(function, args, kwargs)
    require_writeable(out)
    np.copyto(np.asarray(out), storable(result, out.dtype))
    return out


def _join(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Round each part to the promoted dtype, and join those."""
    count = 2 if function is np.append else 1
    plan = Plan.make(function.__name__, args[:count], {})
    real = (_kind(part) in "biuf" and not is_special(part) for part in _nest.leaves(args[:count]))
    if plan.result is None or kwargs.keys() - {"axis"} or len(args) < count or not all(real):
        return _compute(function, args, kwargs)

    def prepare(part: Any) -> Any:
        return plan.leave(np.asarray(part if is_narrow(part) else np.asarray(part, plan.compute)))

    parts = _nest.map_leaves(prepare, args[:count])
    return plan.leave(implementation_of(function)(*parts, *args[count:], **kwargs))


def _where(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """`np.where`, whose condition takes no part in promotion."""
    condition, *choices = args
    if promote(_nest.leaves(choices)) is None:
        return _inspect(function, args, kwargs)
    return _compute(function, (np.asarray(widen(condition), bool), *choices), kwargs)


def _quantile(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """A quantile or percentile, whose ``q`` takes no part in promotion."""
    q = np.asarray(widen(arguments_of(function, args, kwargs)["q"])).tolist()
    if len(args) > 1:
        return _compute(function, (args[0], q, *args[2:]), kwargs)
    return _compute(function, args, {**kwargs, "q": q})


def _windows(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """`sliding_window_view`, by way of integers: it cannot describe every float8 dtype."""
    array = np.asarray(arguments_of(function, args, kwargs)["x"])
    changes = {"x": array.view(f"u{array.itemsize}")}
    return _call_changed(function, args, kwargs, changes).view(array.dtype)


def _full_like(function: Function, args: Args, kwargs: Kwargs) -> Any:
    arguments = arguments_of(function, args, kwargs)
    dtype = arguments["a"].dtype if kwargs.get("dtype") is None else np.dtype(kwargs["dtype"])
    fill_value = storable(arguments["fill_value"], dtype)
    return _call_changed(function, args, kwargs, {"fill_value": fill_value})


def _write(function: Function, args: Args, kwargs: Kwargs) -> Any:
    arguments = arguments_of(function, args, kwargs)
    target = next(iter(arguments.values()))
    name = next(name for name in arguments if name in ("src", "v", "val", "vals", "values"))
    values = arguments[name]
    if isinstance(target, np.ndarray):
        require_writeable(target)
        if is_float(values):
            require_castable(values.dtype, target, arguments.get("casting"))
        if is_narrow(target) or not is_float(target):  # NumPy widens without a temporary
            values = storable(values, target.dtype)
        if function is np.putmask and is_narrow(target):  # it insists on the same byte order
            values = np.asarray(values, target.dtype)
    return _call_changed(function, args, kwargs, {name: values})


def _save(function: Function, args: Args, kwargs: Kwargs) -> Any:
    for value in _nest.leaves([args, kwargs]):
        if is_narrow(value) and value.dtype.type is not np.float16:
            raise TypeError(
                f"np.{function.__name__} cannot record the dtype {value.dtype}, so the file would "
                "not load as numbers. Use autocast.save, or widen with astype(np.float32)."
            )
    return _call(function, plain, args, kwargs)


def _nan_to_num(function: Function, args: Args, kwargs: Kwargs) -> Any:
    arguments = arguments_of(function, args, kwargs)
    array = arguments.pop("x")
    if not is_narrow(array):
        return _move(function, args, kwargs)
    limit = FORMATS[array.dtype.type].max
    for name, default in (("posinf", limit), ("neginf", -limit)):
        if arguments.get(name) is None:
            arguments[name] = default
    in_place = not arguments.pop("copy", True)
    result = storable(_inspect(function, (array,), arguments), array.dtype)
    return Plan("nan_to_num").deliver(result, array) if in_place else result


def _result_type(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """`np.result_type`. A dtype counts as an array of that dtype does outside any scope."""
    values = [arg for arg in args if isinstance(arg, (*NUMPY_VALUES, int, float, complex))]
    dtypes = [np.dtype(arg) for arg in args if not any(arg is value for value in values)]
    promoted = promote(values)
    if promoted is None:
        return _move(function, args, kwargs)
    floats = {dtype.type for dtype in (promoted, *dtypes) if dtype.type in FORMATS}
    others = [arg for arg in (*values, *dtypes) if _kind(arg) not in "biuf"]
    joined = join(frozenset(floats))
    if not others:
        return joined
    return np.result_type(FLOAT32 if joined.type in NARROW else joined, *map(plain, others))


def _kind(value: Any) -> str:
    """Return `dtype.kind` of a dtype or a value, with "f" for all floats."""
    dtype = value if isinstance(value, np.dtype) else np.asarray(value).dtype
    return "f" if dtype.type in FORMATS else dtype.kind


def _common_type(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return np.result_type(*args).type


_BY_KIND = {
    Kind.COMPUTE: _compute,
    Kind.PRODUCT: _product,
    Kind.THROUGH: _through,
    Kind.INSPECT: _inspect,
    Kind.COMPARE: _compare,
    Kind.MOVE: _move,
    Kind.JOIN: _join,
    Kind.LIKE: _move,
    Kind.SHAPE: _move,
    Kind.WRITE: _write,
    Kind.SAVE: _save,
}
_BY_FUNCTION: dict[Function, Handler] = {
    np.common_type: _common_type,
    np.einsum: _einsum,
    np.full_like: _full_like,
    np.lib.stride_tricks.sliding_window_view: _windows,
    np.nan_to_num: _nan_to_num,
    np.result_type: _result_type,
    np.where: _where,
    **dict.fromkeys((np.quantile, np.percentile, np.nanquantile, np.nanpercentile), _quantile),
}


def _can_go_in_blocks(function: Function, args: Args, kwargs: Kwargs) -> bool:
    return (
        not (function is np.where and len(args) == 1)  # which is np.nonzero
        and not (function is np.nan_to_num and (len(args) > 1 or "copy" in kwargs))  # in place
        and all(isinstance(arg, (np.ndarray, *_SCALARS)) for arg in args)
        and all(isinstance(value, _SCALARS) for value in kwargs.values())
        and is_large(args)
    )


def apply(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Return the result of an array function, for a call that has been through `respell`."""
    handler = _BY_FUNCTION.get(function) or _BY_KIND[kind_of(function)]
    if function.__name__ in ELEMENTWISE and _can_go_in_blocks(function, args, kwargs):

        def call(parts: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
            result = handler(function, tuple(parts), dict(kwargs))
            if outs[0] is not None:
                outs[0][...] = result
            return [result]

        return in_blocks(call, args, [None])[0]
    return handler(function, args, kwargs)
