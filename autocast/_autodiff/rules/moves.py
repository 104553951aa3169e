"""The derivative rules of operations that only move values."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.recording import (
    Pairs,
    apply_rule,
    handles,
    keep,
    note_view,
    record,
    rule_for,
    shape_of,
    shared,
    wide,
)
from autocast._autodiff.sums import Patch
from autocast._autodiff.traced import Traced, is_live, live_in, no_rule, values_of
from autocast._numerics.dispatch.function_table import arguments_of, implementation_of
from autocast._numerics.dispatch.value import Function
from autocast._numerics.formats import NDArray
from autocast._variables.updates import Shape


def kept_key(key: Any) -> tuple[Any, ...]:
    """Return an index as a tuple, with arrays of its own in place of sequences."""

    def kept(index: Any) -> Any:
        index = keep(list(index) if isinstance(index, range) else index)
        is_empty = isinstance(index, np.ndarray) and not index.size and index.dtype != bool
        return index.astype(np.intp) if is_empty else index

    return tuple(map(kept, key if isinstance(key, tuple) else (key,)))


@rule_for(operator.getitem)
def _getitem(a: Any, key: Any) -> Pairs:
    return [(a, functools.partial(Patch, kept_key(key)))]


def _reshaped(a: Any, order: Any) -> Pairs:
    order = (order or "C").upper()
    if order not in "CF" and not a.flags.c_contiguous:
        raise no_rule(f"reshaping with order={order!r}")
    return [(a, operator.methodcaller("reshape", shape_of(a), order="F" if order == "F" else "C"))]


@rule_for(np.reshape)
def _reshape(a: Any, shape: Any = None, order: Any = "C", **_: Any) -> Pairs:
    return _reshaped(a, order)


rule_for(np.ravel)(lambda a, order="C": _reshaped(a, order))
rule_for(np.squeeze, np.expand_dims)(lambda a, axis=None: _reshaped(a, "C"))
rule_for(np.broadcast_to)(lambda a, shape, subok=False: [(a, lambda g: g)])


@rule_for(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Pairs:
    inverse = None if axes is None else np.argsort(np.ravel(axes) % max(a.ndim, 1))
    return [(a, lambda g: g.transpose(inverse))]


@rule_for(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Pairs:
    return [(a, lambda g: g.swapaxes(axis1, axis2))]


rule_for(np.matrix_transpose, np.linalg.matrix_transpose)(lambda a: _swapaxes(a, -1, -2))


@rule_for(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, dtype: Any = None, casting: Any = None) -> Pairs:
    if is_live(arrays):  # an array, taken for the sequence of its rows
        whole, count = arrays.shape, len(arrays)
        return [(arrays, lambda g: np.stack(np.split(g, count, axis or 0)).reshape(whole))]
    shapes = [*map(shape_of, arrays)]
    lengths = [math.prod(shape) if axis is None else shape[axis] for shape in shapes]
    before = () if axis is None else (slice(None),) * (axis % len(shapes[0]))

    def pullback(end: int, length: int, shape: Shape, g: NDArray) -> NDArray:
        return g[(*before, slice(end - length, end))].reshape(shape)

    places = zip(itertools.accumulate(lengths), lengths, shapes, strict=True)
    return [(x, functools.partial(pullback, *at)) for x, at in zip(arrays, places, strict=True)]


@rule_for(np.stack)
def _stack(arrays: Any, axis: int = 0, dtype: Any = None, casting: Any = None) -> Pairs:
    if is_live(arrays):
        return [(arrays, lambda g: np.moveaxis(g, axis, 0))]
    before = (slice(None),) * (axis % (len(shape_of(arrays[0])) + 1))
    return [(array, operator.itemgetter((*before, i))) for i, array in enumerate(arrays)]


@handles(np.take)
def _take(function: Function, a: Any, indices: Any, axis: Any = None, mode: str = "raise") -> Any:
    if mode != "raise" or np.asarray(indices).dtype.kind not in "iu":
        return _by_position(function, a, indices, axis, mode=mode)
    if axis is None or not a.ndim:
        a, axis = np.ravel(a), axis or 0

    def rule(a: Any, indices: Any, axis: int) -> Pairs:
        return _getitem(a, (*[slice(None)] * (axis % a.ndim), np.asarray(indices)))

    return apply_rule(rule, function, a, indices, axis)


@handles(np.pad)
def _pad(function: Function, array: Any, pad_width: Any, mode: Any = "constant", **kw: Any) -> Any:
    if mode in ("edge", "wrap", "reflect", "symmetric") and kw.get("reflect_type") != "odd":
        return _by_position(function, array, pad_width, mode, **kw)
    if mode != "constant" or isinstance(pad_width, dict):
        raise no_rule(f"pad with mode={mode!r} and these arguments")

    def rule(array: Any, *args: Any, **kwargs: Any) -> Pairs:
        starts = np.broadcast_to(pad_width, (len(shape_of(array)), 2))[:, 0].tolist()
        inner = (slice(i, i + n) for i, n in zip(starts, shape_of(array), strict=True))
        return [(array, operator.itemgetter((*inner, ...)))]

    return apply_rule(rule, function, array, pad_width, mode, **kw)


# The arguments that hold the values to be moved, where that is not the first alone.
_MOVED = {
    np.append: ("arr", "values"),
    np.insert: ("arr", "values"),
}
_SEQUENCES = (np.hstack, np.vstack, np.dstack, np.column_stack, np.block)


@handles(
    *_MOVED,
    *_SEQUENCES,
    *(np.repeat, np.tile, np.roll, np.rot90, np.fliplr, np.flipud, np.delete, np.resize),
    *(np.diag, np.diagflat, np.diagonal, np.linalg.diagonal, np.tril, np.triu),
    np.lib.stride_tricks.sliding_window_view,
)
def _by_position(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Trace any move: the same call on the numbers of the values shows where each one went."""
    value = function(*values_of(args), **values_of(kwargs))
    arguments = arguments_of(function, args, kwargs)
    moved = {name: arguments.pop(name) for name in _MOVED.get(function, [next(iter(arguments))])}
    if live_in(arguments):
        raise no_rule(f"that argument of {function.__name__}")
    options = _nest.map_leaves(keep, {k: v for k, v in arguments.items() if k != "dtype"})
    operands, layout = _nest.leaves(moved), _nest.map_leaves(lambda x: None, moved)
    shapes = [*map(shape_of, operands)]
    starts = [*itertools.accumulate(map(math.prod, shapes), initial=1)]  # 0 is for added zeros

    def parts(numbered: NDArray) -> list[NDArray]:
        pieces = zip(np.split(numbered, starts)[1:], shapes, strict=False)
        return [piece.reshape(shape) for piece, shape in pieces]

    def pullback(g: NDArray) -> list[NDArray]:
        numbers = iter(parts(np.arange(starts[-1])))
        first, *others = _nest.map_leaves(lambda _: next(numbers), layout).items()
        places = function(first[1], **dict(others), **options)
        totals = np.bincount(places.ravel(), wide(g)[0].ravel(), starts[-1])
        return parts(totals.astype(np.float64, copy=False))

    return note_view(
        record(value, shared(operands, pullback), function.__name__), function, args, kwargs
    )


@handles(np.take_along_axis)
def _take_along_axis(function: Function, arr: Any, indices: Any, axis: Any = -1) -> Any:
    return _through(
        function, *((arr.ravel(), indices, 0) if axis is None else (arr, indices, axis))
    )


@handles(np.sort)
def _sort(function: Function, a: Traced, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
    # Indexing would lay the values out in another order, and so change the bits of a later sum.
    value = function(a._value, axis, *args, **kwargs)
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    taken = np.take_along_axis(a, np.argsort(a, axis, *args, **kwargs), axis)
    return record(value, [(taken, lambda g: g)], "sort")


@handles(np.atleast_1d, np.atleast_2d, np.atleast_3d)
def _at_least(function: Function, *arrays: Any) -> Any:
    results = [
        x.reshape(function(np.broadcast_to(0, x.shape)).shape) if is_live(x) else function(x)
        for x in arrays
    ]
    return tuple(results) if len(results) > 1 else results[0]


@handles(np.broadcast_arrays)
def _broadcast_arrays(function: Function, *arrays: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(shape_of, arrays))
    return tuple(np.broadcast_to(array, shape) for array in arrays)


@handles(
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit),
    *([np.unstack] if hasattr(np, "unstack") else []),  # since NumPy 2.1
    *(np.moveaxis, np.rollaxis, np.flip, np.put_along_axis),
)
def _through(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy's own code for these only indexes and transposes."""
    return implementation_of(function)(*args, **kwargs)
