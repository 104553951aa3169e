"""Operations on large operands, done a part at a time so that none is widened whole.

Where lanes are short, NumPy's own function is called on a panel of whole lanes at a time. Where
they are long, a reduction is done by its counterpart in reductions.py.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast._context import OBSERVER, errstate
from autocast._numerics.dispatch import reductions, sums
from autocast._numerics.dispatch.along import (
    Along,
    Apply,
    Args,
    Kwargs,
    along_axes,
    is_real,
    is_single,
)
from autocast._numerics.dispatch.lanes import BLOCK, Lanes, Place, outermost_first
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.plan import Plan, require_writeable
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import FLOAT64, DType, NDArray
from autocast._numerics.kernels.tiles import spans, tiles

_SIDE_BY_SIDE = 32  # A panel has this many lanes if they are columns, to use whole cache lines.


def _long_axes(array: NDArray) -> list[int]:
    return [i for i in outermost_first(array) if array.shape[i] > 1]


def _panels(array: NDArray, whole: tuple[int, ...] = ()) -> Iterator[Place]:
    """Return the places of panels of about a block, which do not cut the axes in `whole`."""
    panel, order = list(array.shape), _long_axes(array)
    for axis in (i for i in order if i not in whole):
        least = _SIDE_BY_SIDE if axis == order[-1] and whole else 1
        panel[axis] = min(panel[axis], max(least, BLOCK * panel[axis] // math.prod(panel)))
    return tiles(array.shape, panel)


def _in_panels(along: Along) -> Any:
    places, out = [*_panels(along.first, along.axes)], along.options.get("out")
    if len(places) == 1:
        return along.call(along.operands)
    lengths = along.for_result(along.first.shape, None)

    def shape_like(part: NDArray) -> tuple[int, ...]:
        """Only a part shows how long the result's lanes are, and a quantile's leading axes."""
        pairs = zip((None,) * (part.ndim - len(lengths)) + lengths, part.shape, strict=False)
        return tuple(own if length is None else length for length, own in pairs)

    if out is not None and (
        type(out) is not np.ndarray
        or out.ndim < len(lengths)
        or out.shape != shape_like(out)
        or any(np.may_share_memory(out, x) for x in along.operands.values())
    ):
        return NotImplemented
    result = out
    for place in places:
        parts = {key: x[place] for key, x in along.operands.items()}
        index = (..., *along.for_result(place, slice(None)))
        if out is not None:
            along.call(parts | {"out": out[index]})
            continue
        part = along.call(parts)
        if result is None:
            result = np.empty_like(part, shape=shape_like(part))
        result[index] = part
    return result


def _reduced(along: Along, promoted: DType | None) -> Any:
    options, operands = dict(along.options), dict(along.operands)
    plan = Plan.make(along.name.rpartition(".")[2], promoted, options)
    out, where = options.pop("out", None), operands.pop("where", None)
    options.pop("dtype", None)
    reduction, shape = reductions.ALL[along.name], along.for_result(along.first.shape, 1)
    reductions.require(
        plan.compute is not None
        and options.keys() <= (reduction.__kwdefaults__ or {}).keys()
        and (where is None or where.dtype == bool)
        and (out is None or (is_float(out) and out.shape == shape))
    )
    assert plan.compute is not None
    lanes = Lanes([*operands.values()], along.axes, where, plan.compute)
    if along.name in reductions.LINEAR or along.name in reductions.SQUARING:
        with errstate(all="ignore"):
            result = reduction(lanes, **options)
        if not sums.is_safe(result, along.name in reductions.LINEAR):
            result = reduction(dataclasses.replace(lanes, dtype=FLOAT64), **options)
    else:
        result = reduction(lanes, **options)
    result = result.reshape(shape)
    result = round_to(result, plan.compute, plan.name) if is_float(result) else result
    if out is None:
        return plan.leave(result[()])
    reductions.require(is_float(result))
    require_writeable(out)
    return plan.deliver(result, out)


def _along(along: Along, promoted: DType | None) -> Any:
    are_rows = _long_axes(along.first)[-1] in along.axes
    if along.name in reductions.ALL and along.length > (BLOCK if are_rows else sums.LONG):
        with contextlib.suppress(reductions.Unusual):
            return _reduced(along, promoted)
    return _in_panels(along)


def _compared(apply: Apply, args: Args, kwargs: Kwargs) -> Any:
    """`np.allclose` and its kin, which hold for arrays if they do for each part."""
    arrays = [x for x in args[:2] if not is_single(x)]
    is_usual = all(map(is_real, arrays)) and all(map(is_single, (*args[2:], *kwargs.values())))
    if not is_usual or len({x.shape for x in arrays}) != 1:
        return NotImplemented
    return all(
        apply(tuple(x if is_single(x) else x[place] for x in args), dict(kwargs))
        for place in _panels(arrays[0])
    )


def _searched(apply: Apply, args: Args, kwargs: Kwargs) -> Any:
    """`np.searchsorted` for a few values, which counts what comes before them in each part."""
    is_usual = len(args) in (2, 3) and is_real(args[0]) and kwargs.get("sorter") is None
    if not is_usual or args[0].ndim != 1 or np.size(args[1]) > sums.LONG:
        return NotImplemented
    table, *others = args
    return sum(apply((table[span], *others), dict(kwargs)) for span in spans(len(table), BLOCK))


_OTHERS = {
    **dict.fromkeys(("allclose", "array_equal", "array_equiv"), _compared),
    "searchsorted": _searched,
}


def in_parts(
    apply: Apply, operation: Operation, args: Args, kwargs: Kwargs, promoted: DType | None
) -> Any:
    """Return ``apply(args, kwargs)``, which is `operation` on plain arrays, or NotImplemented."""
    is_large = any(type(x) is np.ndarray and x.size > BLOCK for x in (*args, *kwargs.values()))
    if not is_large or OBSERVER.get() is not None:  # An audit judges a result as a whole.
        return NotImplemented
    if operation.name in _OTHERS:
        return _OTHERS[operation.name](apply, args, kwargs)
    along = along_axes(apply, operation, args, kwargs)
    if along is None or along.first.size < 2:
        return NotImplemented
    result = _along(along, promoted)
    return result.transpose(along.order) if len(along.order) > 1 else result
