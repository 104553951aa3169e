"""Derivatives that follow from a formula, which is traced in float32 during the backward pass.

Only the operands are kept, in their own dtypes, and their gradients are rounded once.
"""

import functools
import inspect
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autocast import _nest
from autocast._autodiff.recording import (
    Pairs,
    apply_rule,
    handles,
    keep,
    require_arguments,
    shared,
    wide,
)
from autocast._autodiff.tape import Tape
from autocast._autodiff.traced import Traced, is_live, live_in, no_rule, values_of
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.dispatch.value import Function, read
from autocast._numerics.formats import NDArray


def _by_formula(formula: Function, /, *args: Any, **kwargs: Any) -> Pairs:
    operands = _nest.leaves([args, kwargs])
    traced = [i for i, operand in enumerate(operands) if is_live(operand)]
    kept = _nest.map_leaves(keep, [args, kwargs])

    def pullback(g: NDArray) -> list[Any]:
        tape = Tape()
        leaves = [wide(g, x)[1] if is_float(x) else x for x in _nest.leaves(kept)]
        nodes = [tape.add([]) for _ in traced]
        for i, node in zip(traced, nodes, strict=True):
            leaves[i] = Traced(leaves[i], tape, node)
        remaining = iter(leaves)
        args, kwargs = _nest.map_leaves(lambda _: next(remaining), kept)
        result = formula(*args, **kwargs)
        seeds = [(result._node, wide(g)[0].reshape(result.shape))] if is_live(result) else []
        return [total.dense() for total in tape.backward(seeds, nodes)]

    return shared([operands[i] for i in traced], pullback)


def as_one_step(function: Function, formula: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Return ``function(*args, **kwargs)``, with the derivative of `formula`."""
    args, kwargs = _nest.substitute(read, (args, kwargs))
    if not live_in(args, kwargs):
        return function(*values_of(args), **values_of(kwargs))
    return apply_rule(functools.partial(_by_formula, formula), function, *args, **kwargs)


def _norm(x: Any, ord: Any, axis: Any) -> Any:
    """A vector norm. Its gradient at zero is zero."""
    if ord in (np.inf, -np.inf):
        return (np.max if ord > 0 else np.min)(abs(x), axis)
    if ord == 0:
        return np.sum(0 * x, axis)
    # Scaled, so that no power overflows or vanishes.
    scale = np.max(abs(keep(x)), axis, keepdims=True, initial=0)
    total = np.sum(abs(x / np.where(scale == 0, 1, scale)) ** ord, axis, keepdims=True)
    return scale * np.where(scale == 0, 1, total) ** (1 / ord)


def _any_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord in (None, "fro", "f"):
        return _norm(x, 2, axes)
    if len(axes) == 1:
        return _norm(x, ord, axes)
    if ord not in (1, -1, np.inf, -np.inf):
        raise no_rule(f"the matrix norm of order {ord!r}")
    summed = np.sum(abs(x), axes[math.isinf(ord)], keepdims=True)
    return (np.max if ord > 0 else np.min)(summed, axes)


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis)
    if np.shape(weights) != np.shape(a):
        axes = normalize_axis_tuple(axis, np.ndim(a))
        shape = [n if i in axes else 1 for i, n in enumerate(np.shape(a))]
        weights = np.broadcast_to(np.transpose(weights, np.argsort(axes)).reshape(shape), a.shape)
    return np.sum(a * weights, axis) / np.sum(weights, axis)


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = np.moveaxis(a, axis, 0)
    before, after = (
        [np.moveaxis(x, axis, 0) if np.ndim(x) else np.broadcast_to(x, (1, *a.shape[1:]))]
        if x is not None and n
        else []
        for x in (prepend, append)
    )
    a = np.concatenate([*before, a, *after])
    for _ in range(n):
        a = a[1:] - a[:-1]
    return np.moveaxis(a, 0, axis)


def _nansum(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a), axis)


def _nanmean(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return _nansum(a, axis) / np.sum(~np.isnan(a), axis)


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


# A formula's result may differ from the function's by axes of length one.
FORMULAS: dict[Function, Function] = {
    np.average: _average,
    np.diff: _diff,
    np.linalg.matrix_norm: lambda x, keepdims=False, ord="fro": _any_norm(x, ord, (-2, -1)),
    np.linalg.multi_dot: lambda arrays: functools.reduce(np.matmul, arrays),
    np.linalg.norm: _any_norm,
    np.linalg.vector_norm: lambda x, axis=None, keepdims=False, ord=2: _norm(x, ord, axis),
    np.nanmean: _nanmean,
    np.nansum: _nansum,
    np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    np.ptp: lambda a, axis=None, keepdims=False: np.max(a, axis) - np.min(a, axis),
    np.trace: _trace,
    np.vdot: lambda a, b: np.ravel(a) @ np.ravel(b),
}


@handles(*FORMULAS)
def _with_formula(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    formula = FORMULAS[inspect.unwrap(function, stop=FORMULAS.__contains__)]  # through `out=`
    require_arguments(function.__name__, formula, args, kwargs)  # now, not in the backward pass
    return as_one_step(function, formula, *args, **kwargs)
