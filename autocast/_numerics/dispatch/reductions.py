"""NumPy's reductions, for lanes that are too long to be widened whole.

Each takes `Lanes`, and by keyword those of NumPy's options that it knows. Where NumPy would warn or
raise, as for a lane of nothing but NaN, it raises `Unusual`, and NumPy's own function is called.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._numerics.dispatch.lanes import Lanes, Place
from autocast._numerics.formats import FLOAT64, NDArray

Reduction = Callable[..., NDArray]

_NO_VALUE = np._NoValue


class Unusual(Exception):
    """NumPy's own function must answer."""


def require(condition: Any) -> None:
    if not np.all(condition):
        raise Unusual


def _is_number(x: NDArray) -> NDArray:
    return ~np.isnan(x)


def _zero_for_nan(x: NDArray) -> NDArray:
    return np.where(np.isnan(x), 0, x)


def _per(total: NDArray, count: NDArray, lanes: Lanes) -> NDArray:
    require(count > 0)
    return (total.astype(FLOAT64) / count).astype(lanes.dtype)


def _sum(lanes: Lanes, *, initial: Any = 0) -> NDArray:
    require(initial is not None)
    return lanes.sum() + np.asarray(initial, lanes.dtype)  # type: ignore[no-any-return]


def _nansum(lanes: Lanes, *, initial: Any = 0) -> NDArray:
    require(initial is not None)
    return lanes.sum(_zero_for_nan) + np.asarray(initial, lanes.dtype)  # type: ignore[no-any-return]


def _sum_of_products(lanes: Lanes) -> NDArray:
    return lanes.sum(lambda *factors: functools.reduce(np.multiply, factors))


def _mean(lanes: Lanes) -> NDArray:
    return _per(lanes.sum(), lanes.count(), lanes)


def _nanmean(lanes: Lanes) -> NDArray:
    return _per(lanes.sum(_zero_for_nan), lanes.count(_is_number), lanes)


def _average(lanes: Lanes) -> NDArray:
    if len(lanes.arrays) == 1:
        return _mean(lanes)
    weight = dataclasses.replace(lanes, arrays=lanes.arrays[1:]).sum()
    require(weight != 0)
    return np.where(np.isinf(weight), np.nan, _sum_of_products(lanes) / weight)


def _var(lanes: Lanes, *, ddof: Any = 0) -> NDArray:
    count = lanes.count()
    squares = lanes.sum(lambda x, mean: np.square(x - mean), _per(lanes.sum(), count, lanes))
    return _per(squares, count - ddof, lanes)


def _nanvar(lanes: Lanes, *, ddof: Any = 0) -> NDArray:
    count = lanes.count(_is_number)
    squares = lanes.sum(
        lambda x, mean: np.where(np.isnan(x), 0, np.square(x - mean)),
        _per(lanes.sum(_zero_for_nan), count, lanes),
    )
    return _per(squares, count - ddof, lanes)


def _root(variance: Reduction) -> Reduction:
    return lambda lanes, *, ddof=0: np.sqrt(variance(lanes, ddof=ddof))


def _vector_norm(lanes: Lanes, *, ord: Any = 2) -> NDArray:
    require(isinstance(ord, numbers.Real))
    ord = float(ord)
    if abs(ord) == np.inf:
        return lanes.reduce(np.maximum if ord > 0 else np.minimum, np.abs)
    if ord == 0:
        return _count_nonzero(lanes).astype(lanes.dtype)
    return lanes.sum(lambda x: np.abs(x) ** ord) ** (1 / ord)  # type: ignore[no-any-return]


def _matrix_norm(lanes: Lanes, *, ord: Any = "fro") -> NDArray:
    require(ord in ("fro", 1, -1, np.inf, -np.inf))
    if ord == "fro":
        return _vector_norm(lanes)
    summed, other = lanes.axes if abs(ord) == 1 else lanes.axes[::-1]
    totals = dataclasses.replace(lanes, axes=(summed,)).sum(np.abs)
    return (np.max if ord > 0 else np.min)(totals, other, keepdims=True)  # type: ignore[no-any-return]


def _norm(lanes: Lanes, *, ord: Any = None) -> NDArray:
    if ord is None:
        return _vector_norm(lanes)
    require(len(lanes.axes) <= 2)
    return (_vector_norm if len(lanes.axes) == 1 else _matrix_norm)(lanes, ord=ord)


def _count_nonzero(lanes: Lanes) -> NDArray:
    return lanes.count(lambda x: x != 0)


def _selection(ufunc: np.ufunc) -> Reduction:
    """Return the reduction of a ufunc to which a value that it has met already changes nothing."""

    def reduction(lanes: Lanes, *, initial: Any = _NO_VALUE) -> NDArray:
        return lanes.reduce(ufunc, initial=initial)

    return reduction


def _in_order(ufunc: np.ufunc) -> Reduction:
    """Return a reduction that is not to be regrouped, and so uses NumPy's slower buffered cast."""

    def reduction(lanes: Lanes, *, initial: Any = _NO_VALUE) -> NDArray:
        where = True if lanes.where is None else lanes.where
        options = {"keepdims": True, "initial": initial, "where": where}
        return np.asarray(ufunc.reduce(lanes.arrays[0], lanes.axes, lanes.dtype, **options))

    return reduction


def _nan_selection(ufunc: np.ufunc) -> Reduction:
    def reduction(lanes: Lanes) -> NDArray:
        require(_is_number(found := lanes.reduce(ufunc)))
        return found

    return reduction


def _position(find: Callable[..., Any], for_nan: float | None = None) -> Reduction:
    """Return the reduction of `np.argmax` or `np.argmin`, to which NaN may be `for_nan`."""

    def reduction(lanes: Lanes) -> NDArray:
        (array,), axes = lanes.arrays, lanes.axes

        def of_block(place: Place) -> NDArray:
            """Return the value that is found and its position, along a last axis."""
            block = lanes.widened(array[place])
            block = block if for_nan is None else np.where(np.isnan(block), for_nan, block)
            if len(axes) == 1:
                at = find(block, axes[0], keepdims=True)
                found = np.take_along_axis(block, at, axes[0]), at + place[axes[0]].start
                return np.stack(found, -1, dtype=FLOAT64)
            at = np.unravel_index(find(block), block.shape)
            whole = [i + span.start for i, span in zip(at, place, strict=True)]
            pair = block[at], np.ravel_multi_index(whole, array.shape)
            return np.array(pair, FLOAT64, ndmin=block.ndim + 1)

        def combine(first: NDArray, second: NDArray) -> NDArray:
            is_before = first[..., 1:] < second[..., 1:]  # The earlier of two equal values wins.
            pair = np.where(is_before, [first, second], [second, first])
            return np.asarray(np.where(find(pair[..., :1], 0), pair[1], pair[0]))

        values, positions = np.moveaxis(lanes.fold(of_block, combine), -1, 0)
        require(values != for_nan)
        return positions.astype(np.intp)  # type: ignore[no-any-return]

    return reduction


# These may leave float32's range on the way to a result within it; the second kind at either end.
LINEAR: dict[str, Reduction] = {
    "add.reduce": _sum,
    "average": _average,
    "einsum": _sum_of_products,
    "mean": _mean,
    "nanmean": _nanmean,
    "nansum": _nansum,
    "vecdot": _sum_of_products,
}
SQUARING: dict[str, Reduction] = {
    "matrix_norm": _matrix_norm,
    "nanstd": _root(_nanvar),
    "nanvar": _nanvar,
    "norm": _norm,
    "std": _root(_var),
    "var": _var,
    "vector_norm": _vector_norm,
}
_SELECTING = (np.fmax, np.fmin, np.logical_and, np.logical_or, np.maximum, np.minimum)
_ORDERED = (np.hypot, np.logaddexp, np.logaddexp2, np.multiply)
ALL: dict[str, Reduction] = {
    **LINEAR,
    **SQUARING,
    **{f"{ufunc.__name__}.reduce": _in_order(ufunc) for ufunc in _ORDERED},
    **{f"{ufunc.__name__}.reduce": _selection(ufunc) for ufunc in _SELECTING},
    "argmax": _position(np.argmax),
    "argmin": _position(np.argmin),
    "count_nonzero": _count_nonzero,
    "nanargmax": _position(np.argmax, -np.inf),
    "nanargmin": _position(np.argmin, np.inf),
    "nanmax": _nan_selection(np.fmax),
    "nanmin": _nan_selection(np.fmin),
    "ptp": lambda lanes: lanes.reduce(np.maximum) - lanes.reduce(np.minimum),
}
