"""Ufuncs and their methods on plain narrow operands: widen, compute, and round once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast._numerics.dispatch import products, sums
from autocast._numerics.dispatch.blocks import in_blocks, is_large
from autocast._numerics.dispatch.numbers import comparable
from autocast._numerics.dispatch.operands import NUMPY_VALUES, as_plain, is_narrow
from autocast._numerics.dispatch.plan import Plan, require_writeable
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.dispatch.ufunc_table import Role, role_of
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, NARROW, DType

_UNPLANNED = (Role.WIDE, Role.NOT_FOR_FLOATS)
_LONG_ROW = 256  # values


def _as_operand(value: Any) -> Any:
    return value if isinstance(value, (*NUMPY_VALUES, int, float, complex)) else as_plain(value)


def _enter(operand: Any, plan: Plan, role: Role) -> Any:
    integers = isinstance(operand, NUMPY_VALUES) and operand.dtype.kind in "biu"
    if integers and plan.compute is not None and role is not Role.MIXED:
        return operand.astype(plan.compute)
    return plan.enter(operand)


def _step(name: str, dtype: DType, /, *operands: Any, **kwargs: Any) -> Any:
    """`nextafter` or `spacing` in the format `dtype`, on operands that have been widened."""
    value = np.asarray(operands[0])
    targets = []
    if name == "nextafter":
        # Only the direction counts: the target itself may not exist in the format.
        format, target = FORMATS[dtype.type], operands[1]
        limit = np.inf if format.has_infinity else format.max
        targets = [np.where(target > value, limit, np.where(target < value, -limit, target))]
    narrow = [round_to(operand, dtype) for operand in (value, *targets)]
    stepped = widen(getattr(np, name)(*narrow))
    return np.positive(stepped, **kwargs)


def _evaluate(
    function: Callable[..., Any],
    operands: Sequence[Any],
    outs: Sequence[Any],
    plan: Plan,
    kwargs: dict[str, Any],
    elementwise: bool,
) -> tuple[Any, ...]:
    """Call `function` on operands that have entered, and round its results."""
    where = kwargs.get("where", True) if elementwise else True
    if where is not True or any(out is not None for out in outs):
        kwargs = {**kwargs, "out": tuple(map(plan.stand_in, outs))}
    results = function(*operands, **kwargs)
    rounded = []
    for result, out in zip(results if len(outs) > 1 else [results], outs, strict=True):
        if out is not None:
            rounded.append(plan.deliver(result, out, where))
        elif where is True:
            rounded.append(plan.leave(result))
        else:  # The rest is uninitialised, and must not be seen to overflow.
            rounded.append(plan.leave(np.where(where, result, np.zeros((), result.dtype))))
    return tuple(rounded)


def _call(
    ufunc: np.ufunc, operands: list[Any], outs: Sequence[Any], plan: Plan, kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    role, promoted = role_of(ufunc), plan.promoted
    function: Callable[..., Any] = ufunc
    enter: Callable[[Any], Any] = functools.partial(_enter, plan=plan, role=role)
    if role is Role.PRODUCT and plan.compute is not None and products.takes(operands, kwargs):
        final = plan.result if plan.result is not None and outs[0] is None else plan.compute
        product = products.multiply(ufunc.__name__, operands[0], operands[1], plan.compute, final)
        if outs[0] is None:
            return (plan.leave(product[()]),)
        if outs[0].shape == product.shape:
            return (plan.deliver(product, outs[0]),)
    narrow = promoted if promoted is not None and promoted.type in NARROW else None
    if role is Role.PREDICATE or (role is Role.COMPARISON and narrow is None):
        enter = widen  # NumPy then compares arrays exactly.
    elif role in (Role.COMPARISON, Role.STEP) and narrow is not None:
        enter = functools.partial(comparable, dtype=narrow)
        if role is Role.STEP:
            function = functools.partial(_step, ufunc.__name__, narrow)
    if ufunc.signature:
        return _evaluate(function, [*map(enter, operands)], outs, plan, kwargs, elementwise=False)

    def call(values: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, ...]:
        *operands, where = values
        options = kwargs if where is True else {**kwargs, "where": where}
        return _evaluate(function, [*map(enter, operands)], outs, plan, options, elementwise=True)

    values = [*operands, kwargs.get("where", True)]
    if is_large([*values, *outs]):
        return in_blocks(call, values, outs, kwargs.get("order", "K"))
    return call(values, outs)


def _at_rows(
    ufunc: np.ufunc, plan: Plan, target: Any, rows: list[int], chosen: Any, operands: list[Any]
) -> None:
    """Long rows go one at a time, which is also many times as fast as NumPy's `at`."""
    wide = round_to(chosen, FLOAT32 if plan.compute is None else plan.compute)
    operands = [
        x if np.shape(x) == wide.shape else np.broadcast_to(x, wide.shape) for x in operands
    ]
    firsts: dict[int, int] = {}
    for i, row in enumerate(rows):
        total = wide[firsts.setdefault(row % len(target), i)]
        ufunc(total, *(x[i] for x in operands), out=total)
    totals = wide if len(firsts) == len(rows) else wide[[*firsts.values()]]
    target[[*firsts]] = round_to(totals, FORMATS[target.dtype.type].storage, plan.name)


def _at(ufunc: np.ufunc, promoted: DType | None, target: Any, indices: Any, *others: Any) -> None:
    operands, role = [*map(_as_operand, others)], role_of(ufunc)
    if isinstance(target, np.ndarray):
        require_writeable(target)  # `ufunc.at` does not check this.
    if not is_narrow(target):
        ufunc.at(target, indices, *map(widen, operands))
        return
    plan, chosen = Plan.make(ufunc.__name__, promoted, {}), target[indices]
    if ufunc in (np.add, np.subtract) and chosen.size > sums.LONG:
        plan = plan._replace(compute=FLOAT64)
    are_rows = type(indices) is np.ndarray and indices.dtype.kind in "iu" and indices.ndim == 1
    if are_rows and role is Role.ARITHMETIC and chosen.size >= _LONG_ROW * max(len(indices), 1):
        _at_rows(
            ufunc, plan, target, indices.tolist(), chosen, [_enter(x, plan, role) for x in operands]
        )
        return
    # Only the chosen places of this buffer are touched, so the rest costs no time.
    wide = np.empty(target.shape, plan.compute)
    wide[indices] = widen(chosen)
    ufunc.at(wide, indices, *(_enter(x, plan, role) for x in operands))
    target[indices] = round_to(wide[indices], FORMATS[target.dtype.type].storage, plan.name)


def apply(
    ufunc: np.ufunc,
    method: str,
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    promoted: DType | None,
) -> Any:
    """Return ``getattr(ufunc, method)(*inputs, **kwargs)``, whose operands are `promoted`."""
    name, role = ufunc.__name__, role_of(ufunc)
    if role is Role.STEP and method not in ("__call__", "outer"):
        raise TypeError(f"{name}.{method} is not defined for narrow arrays: call {name} in a loop")
    if "signature" in kwargs:
        raise TypeError(f"{name} takes no signature= with narrow arrays: choose with dtype=")
    if method == "at":
        return _at(ufunc, promoted, *inputs)

    operands = [*map(_as_operand, inputs[:1] if method == "reduceat" else inputs)]
    outs = kwargs.get("out", (None,) * ufunc.nout)
    if any(out is None for out in outs):
        kwargs.pop("out", None)
    plan = Plan.make(name if method in ("__call__", "outer") else method, promoted, kwargs)
    if role in _UNPLANNED and kwargs.get("dtype") is None:
        plan = Plan(name)
    for out in outs:
        plan.check_casting(out, kwargs.get("casting"))
    if method == "outer":
        if np.ndim(operands[0]):
            operands[0] = operands[0][(..., *[None] * np.ndim(operands[1]))]
        method = "__call__"
    kwargs = {key: widen(value) for key, value in kwargs.items() if key != "out"}

    if method == "__call__":
        results = _call(ufunc, operands, outs, plan, kwargs)
    else:
        function = getattr(ufunc, method)
        if ufunc is np.add and plan.compute == FLOAT32:
            function = sums.accurately(function, operands, kwargs.get("axis", 0))
        entered = [_enter(operands[0], plan, role), *inputs[1:]]
        results = _evaluate(function, entered, outs, plan, kwargs, elementwise=False)
    return results if len(results) > 1 else results[0]
