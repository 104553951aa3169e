"""The derivative rules of reductions and scans."""

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autocast._autodiff.recording import Pairs, Rule, handles, keep, only, rule_for, shape_of, wide
from autocast._autodiff.rules.elementwise import lead
from autocast._autodiff.traced import no_rule
from autocast._numerics.dispatch.value import Function
from autocast._numerics.formats import NDArray
from autocast._variables.updates import Shape

Axes = tuple[int, ...]


def _axes(axis: Any, shape: Shape) -> Axes:
    if axis is None or not shape:
        return tuple(range(len(shape)))
    return normalize_axis_tuple(axis, len(shape))


def _count(where: Any, shape: Shape, axes: Axes, dtype: Any) -> Any:
    if where is True:
        return math.prod(shape[axis] for axis in axes)
    return np.broadcast_to(where, shape).sum(axes, keepdims=True).astype(dtype)


def _reduction(
    derivative: Function,
    needs_values: bool,
    a: Any,
    axis: Any = None,
    *,
    dtype: Any = None,
    keepdims: Any = False,
    where: Any = True,
    **options: Any,
) -> Pairs:
    """`derivative` takes the gradient with the reduced axes kept, and the operand or its shape."""
    if unknown := options.keys() - {"initial", "ddof", "correction"}:
        raise no_rule(f"a reduction with {unknown.pop()}=")
    shape, axes = shape_of(a), _axes(axis, shape_of(a))
    kept, mask = keep(a) if needs_values else None, where if where is True else keep(where)
    options = {name: keep(value) for name, value in options.items()}

    def pullback(g: NDArray) -> Any:
        g, x = wide(g.reshape([1 if i in axes else n for i, n in enumerate(shape)]), kept)
        part = derivative(g, shape if x is None else x, axes, mask, **options)
        return part if mask is True else only(mask, part)

    return [(a, pullback)]


def _sum(g: NDArray, shape: Shape, axes: Axes, where: Any, initial: Any = 0) -> Any:
    return g


def _mean(g: NDArray, shape: Shape, axes: Axes, where: Any) -> Any:
    return g / _count(where, shape, axes, g.dtype)


def _extreme(ufunc: np.ufunc, g: NDArray, x: NDArray, axes: Axes, where: Any, **start: Any) -> Any:
    """Ties share the gradient equally."""
    chosen = (x == ufunc.reduce(x, axes, keepdims=True, where=where, **start)) | np.isnan(x)
    return only(chosen, g / _count(chosen & where, x.shape, axes, g.dtype))


def _products_before(x: NDArray) -> NDArray:
    products = np.ones_like(x)
    np.cumprod(x[..., :-1], -1, out=products[..., 1:])
    return products


def products_of_others(rows: NDArray) -> Any:
    """Return the product of the rest of each value's row, with no division: some may be zero."""
    return _products_before(rows) * _products_before(rows[..., ::-1])[..., ::-1]


def _prod(g: NDArray, x: NDArray, axes: Axes, where: Any, initial: Any = 1) -> Any:
    last = range(-len(axes), 0)
    moved = np.moveaxis(np.where(where, x, 1), axes, last)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], _count(True, x.shape, axes, None))
    return g * initial * np.moveaxis(products_of_others(rows).reshape(moved.shape), last, axes)


def _var(g: NDArray, x: NDArray, axes: Axes, where: Any, ddof: Any = 0, correction: Any = 0) -> Any:
    count = _count(where, x.shape, axes, x.dtype)
    deviations = x - x.sum(axes, keepdims=True, where=where) / count
    return deviations * (2 * g / (count - ddof - correction))


def _std(g: NDArray, x: NDArray, axes: Axes, where: Any, **options: Any) -> Any:
    """Where all values are equal, the gradient is zero."""
    slopes = _var(np.ones_like(g), x, axes, where, **options)
    count = _count(where, x.shape, axes, x.dtype) - sum(options.values())
    twice = np.sqrt(np.sum(slopes * slopes, axes, keepdims=True, where=where) * count)
    return g * only(twice != 0, slopes / twice)


def _logsumexp(g: NDArray, x: NDArray, axes: Axes, where: Any, initial: Any = None) -> Any:
    """A softmax, taken from the largest value. Far from zero, the result has lost the rest."""
    start: Any = -np.inf if initial is None else initial
    largest = x.max(axes, keepdims=True, where=where, initial=start)
    shares = np.exp(lead(x, largest))
    total = shares.sum(axes, keepdims=True, where=where)
    return shares * (g / (total if initial is None else total + np.exp(lead(start, largest))))


def _enter(derivative: Function, needs_values: bool, *keys: Any) -> None:
    rule = functools.partial(_reduction, derivative, needs_values)
    for key in keys:
        rule_for(key)(_first_axis_by_default(rule) if isinstance(key, str) else rule)


def _first_axis_by_default(rule: Rule) -> Rule:
    return lambda a, axis=0, **options: rule(a, axis, **options)


_enter(_sum, False, np.sum, "add.reduce")
_enter(_mean, False, np.mean)
_enter(_prod, True, np.prod, "multiply.reduce")
_enter(functools.partial(_extreme, np.maximum), True, np.max, np.amax, "maximum.reduce")
_enter(functools.partial(_extreme, np.minimum), True, np.min, np.amin, "minimum.reduce")
_enter(_logsumexp, True, "logaddexp.reduce")
_enter(_var, True, np.var)
_enter(_std, True, np.std)


def _minmax(function: Function, a: Any, axis: Any = None, **options: Any) -> Any:
    starts = options.pop("initial", None)
    pairs = zip(
        (np.min, np.max), starts if isinstance(starts, tuple) else [starts] * 2, strict=True
    )
    return tuple(
        reduce(a, axis, **options, **({} if x is None else {"initial": x})) for reduce, x in pairs
    )


if hasattr(np, "minmax"):  # since NumPy 2.6
    handles(np.minmax)(_minmax)


@rule_for(np.cumsum)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Pairs:
    shape, along = shape_of(a), axis or 0

    def pullback(g: NDArray) -> Any:
        return np.flip(np.cumsum(np.flip(wide(g)[0], along), along), along).reshape(shape)

    return [(a, pullback)]


@rule_for(np.cumprod)
def _cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Pairs:
    kept, along = keep(a), axis or 0

    def pullback(g: NDArray) -> NDArray:
        g, x = (np.moveaxis(value.reshape(g.shape), along, -1) for value in wide(g, kept))
        later = g.copy()
        for i in range(g.shape[-1] - 1, 0, -1):
            later[..., i - 1] += later[..., i] * x[..., i]
        return np.moveaxis(later * _products_before(x), -1, along).reshape(kept.shape)  # type: ignore[no-any-return]

    return [(a, pullback)]


rule_for("add.accumulate")(_first_axis_by_default(_cumsum))
rule_for("multiply.accumulate")(_first_axis_by_default(_cumprod))


@rule_for(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Pairs:
    return [(weights, operator.itemgetter(keep(x)))]
