"""The derivative rules of operations that only move values."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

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
from autocast._autodiff.sums import Patch, accumulator_of
from autocast._autodiff.traced import Traced, is_live, live_in, no_rule, value_of, values_of
from autocast._numerics.dispatch.function_table import arguments_of
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.rounding import widen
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
    key = kept_key(key)
    return _strided_windows(a, key) or [(a, functools.partial(Patch, key))]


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
    if is_live(arrays):  # An array is taken for the sequence of its rows.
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
    *(np.fft.fftshift, np.fft.ifftshift),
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


@rule_for(sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None, subok: bool = False) -> Pairs:
    """The windows' gradient is many times the operand's size, so it goes a slice at a time."""
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)

    def folded(g: NDArray, axis: int) -> NDArray:
        """Add the last axis of `g`, which runs through a window, into `axis`."""
        g = np.moveaxis(g, axis, 0)
        if g.shape[-1] > len(g):  # The two axes are alike, so the loop takes the shorter.
            g = g.swapaxes(0, -1)
        total = np.zeros((len(g) + g.shape[-1] - 1, *g.shape[1:-1]), accumulator_of(g.dtype))
        for i in range(g.shape[-1]):
            total[i : i + len(g)] += widen(g[..., i])
        return np.moveaxis(total, 0, axis)

    def pullback(g: NDArray) -> NDArray:
        return functools.reduce(folded, axes[::-1], as_plain(g))

    return [(x, pullback)]


def _strided_windows(windows: Any, key: tuple[Any, ...]) -> Pairs:
    """Return the pair for a use such as ``sliding_window_view(x, 400)[::160]``, or no pair.

    It leads straight to `x`, because the gradient of all the windows would be mostly zeros.
    """
    if type(windows) is not Traced or windows._source is None:
        return []
    x, view_of = windows._source
    if view_of.function is not sliding_window_view or len(key) > x.ndim:
        return []
    if not all(type(i) is slice for i in key) or all(i.step in (None, 1) for i in key):
        return []
    shape = x.shape

    def pullback(g: NDArray) -> NDArray:
        total = np.zeros(shape, accumulator_of(g.dtype))
        picked = view_of(total, writeable=True)[key]
        for place in np.ndindex(g.shape[len(shape) :]):  # At one place, no two windows overlap.
            picked[(..., *place)] += widen(as_plain(g)[(..., *place)])
        return total

    return [(x, pullback)]


def _key_along(shape: Shape, indices: Any, axis: int) -> tuple[Any, ...]:
    """Return the index that `np.take_along_axis` stands for."""
    key = [*np.indices(shape, sparse=True)]
    key[axis] = indices
    return tuple(key)


@handles(np.take_along_axis)
def _take_along_axis(function: Function, arr: Any, indices: Any, axis: Any = -1) -> Any:
    def rule(arr: Any, indices: Any, axis: int) -> Pairs:
        return _getitem(arr, _key_along(arr.shape, indices, axis))

    arr, axis = (np.ravel(arr), 0) if axis is None else (arr, axis)
    return apply_rule(rule, function, arr, indices, axis)


@handles(np.sort)
def _sort(function: Function, a: Traced, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
    # Indexing would lay the values out in another order, and so change the bits of a later sum.
    value = function(a._value, axis, *args, **kwargs)
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    taken = np.take_along_axis(a, np.argsort(a, axis, *args, **kwargs), axis)
    return record(value, [(taken, lambda g: g)], "sort")


@handles(np.partition)
def _partition(
    function: Function, a: Traced, kth: Any, axis: Any = -1, *args: Any, **kw: Any
) -> Any:
    # `argpartition` may arrange the values in another way, so their ranks show where each went.
    value, along = function(a._value, kth, axis, *args, **kw), axis or 0
    ranks = np.argsort(np.argsort(value, along), along)
    taken = np.take_along_axis(np.sort(a, axis), ranks, along)
    return record(value, [(taken, lambda g: g)], "partition")


def _top_k(function: Function, a: Any, k: int, axis: Any = -1, **options: Any) -> Any:
    indices = function(a._value, k, axis=axis, **options)[1]
    return np.take_along_axis(a, indices, axis), indices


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


@handles(np.meshgrid)
def _meshgrid(
    function: Function, *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> Any:
    lines = function(*values_of(xi), copy=False, sparse=True, indexing=indexing)
    grids = tuple(np.reshape(x, line.shape) for x, line in zip(xi, lines, strict=True))
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(x.copy() for x in grids) if copy else grids


@handles(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit)
def _split(function: Function, ary: Any, indices_or_sections: Any, *args: Any, **kw: Any) -> Any:
    function(value_of(ary), indices_or_sections, *args, **kw)  # NumPy checks the arguments.
    own = {np.hsplit: min(1, ary.ndim - 1), np.vsplit: 0, np.dsplit: 2}
    axis = own.get(function, args[0] if args else kw.get("axis", 0)) % ary.ndim
    runs = np.array_split(np.arange(ary.shape[axis]), indices_or_sections)
    before = (slice(None),) * axis
    return [ary[(*before, slice(x[0], x[-1] + 1) if x.size else slice(0))] for x in runs]


@handles(np.apply_along_axis)
def _apply_along_axis(
    function: Function, func1d: Function, axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    rows, axis = np.moveaxis(arr, axis, -1), axis % np.ndim(arr)
    outer = rows.shape[:-1]
    results = np.stack([func1d(rows[i], *args, **kwargs) for i in np.ndindex(outer)])
    inner = results.shape[1:]
    places = range(axis, axis + len(inner))
    return np.moveaxis(results.reshape(outer + inner), range(-len(inner), 0), places)


@handles(np.moveaxis, np.rollaxis)
def _move_axes(function: Function, a: Traced, *args: Any, **kwargs: Any) -> Any:
    # NumPy reads the arguments, on an empty array whose lengths are the numbers of its axes.
    return a.transpose(function(np.empty(range(a.ndim)), *args, **kwargs).shape)


rule_for(np.flip)(lambda m, axis=None: [(m, lambda g: np.flip(g, axis))])

if hasattr(np, "unstack"):  # since NumPy 2.1
    handles(np.unstack)(lambda function, x, axis=0: tuple(np.moveaxis(x, axis, 0)))
if hasattr(np, "top_k"):  # since NumPy 2.6
    handles(np.top_k)(_top_k)
