"""NumPy's composite functions, written out in operations that have rules (see formulas.py).

NumPy gives the values, and has checked the arguments. These give only the derivatives, and their
results need only have NumPy's values in NumPy's order, in any shape.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autocast._autodiff.recording import handles, keep, require_arguments
from autocast._autodiff.rules.formulas import as_one_step
from autocast._autodiff.traced import is_live, no_rule, value_of
from autocast._numerics.dispatch.value import Function

# Norms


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
    if ord in ("nuc", 2, -2):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        return (np.sum if ord == "nuc" else np.max if ord > 0 else np.min)(values, -1)
    summed = np.sum(abs(x), axes[math.isinf(ord)], keepdims=True)
    return (np.max if ord > 0 else np.min)(summed, axes)


# Statistics


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis)
    if np.shape(weights) != np.shape(a):
        axes = normalize_axis_tuple(axis, np.ndim(a))
        shape = [n if i in axes else 1 for i, n in enumerate(np.shape(a))]
        weights = np.broadcast_to(np.transpose(weights, np.argsort(axes)).reshape(shape), a.shape)
    return np.sum(a * weights, axis) / np.sum(weights, axis)


def _with_nan_as(neutral: float, function: Function) -> Function:
    def formula(a: Any, axis: Any = None, *, dtype: Any = None, **options: Any) -> Any:
        return function(np.where(np.isnan(a), neutral, a), axis, **options)

    return formula


def _without_nan(function: Function) -> Function:
    def formula(
        a: Any, axis: Any = None, *, dtype: Any = None, where: Any = True, **options: Any
    ) -> Any:
        where = ~np.isnan(a) & where
        # An empty slice would warn a second time.
        counted = where | ~where.any(axis, keepdims=True)
        return function(np.where(where, a, 0), axis, where=counted, **options)

    return formula


def _order_statistic(quantile: Function, skips_nan: bool) -> Function:
    """The same quantile of the ranks shows between which two sorted values the result lies."""

    def formula(
        a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
    ) -> Any:
        if is_live(q):
            raise no_rule("The level of a quantile")
        axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
        count = math.prod(a.shape[i] for i in axes)
        rows = np.sort(np.moveaxis(a, axes, range(-len(axes), 0)).reshape(-1, count))
        counts = np.maximum(count - skips_nan * np.isnan(rows).sum(-1), 1)
        lengths, which = np.unique(counts, return_inverse=True)
        ranks = [quantile(np.arange(n, dtype=float), np.ravel(q), method=method) for n in lengths]
        share, below = np.modf(np.reshape(ranks, (len(lengths), np.size(q)))[which])
        low, high = (
            np.take_along_axis(rows, i.astype(int), 1) for i in (below, below + (share > 0))
        )
        return (low * (1 - share) + high * share).T

    return formula


def _median(skips_nan: bool) -> Function:
    formula = _order_statistic(np.quantile, skips_nan)
    return lambda a, axis=None, *, keepdims=False: formula(a, 0.5, axis)


def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [x if rowvar or np.ndim(x) < 2 else np.transpose(x) for x in (m, y) if x is not None]
    rows = np.vstack(parts)
    deviations = rows - rows.mean(1, keepdims=True)
    return deviations @ deviations.T / (rows.shape[1] - ((not bias) if ddof is None else ddof))


def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariances = _cov(x, y, rowvar)
    spreads = np.sqrt(np.diagonal(covariances))
    return covariances / spreads / spreads[:, None]


# Scans and differences


def _cumulative(scan: Function, first: int) -> Function:
    def formula(x: Any, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        scanned = scan(x, axis)
        return np.insert(scanned, 0, first, axis) if include_initial else scanned

    return formula


def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    """A scan in steps that double, which any associative ufunc allows."""
    x, step = np.moveaxis(array, axis, 0), 1
    while step < len(x):
        x, step = np.concatenate([x[:step], ufunc(x[:-step], x[step:])]), 2 * step
    return np.moveaxis(x, 0, axis)


def _add_reduceat(array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    x, starts = np.moveaxis(array, axis, 0), np.asarray(indices, int)
    lengths = np.maximum(np.diff(starts, append=len(x)), 1)
    segments = np.repeat(np.arange(len(starts)), lengths)
    places = np.arange(len(segments)) + (starts + lengths - np.cumsum(lengths))[segments]
    sums = np.zeros_like(x, shape=(len(starts), *x.shape[1:]))
    np.add.at(sums, segments, x[places])
    return np.moveaxis(sums, 0, axis)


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


def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    parts = to_begin, _diff(np.ravel(ary)), to_end
    return np.concatenate([x for x in parts if x is not None], None)


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None:
        dx = _diff(x) if np.ndim(x) == 1 else _diff(np.moveaxis(x, axis, -1))
    y = np.moveaxis(y, axis, -1)
    return np.sum(dx * (y[..., 1:] + y[..., :-1]) / 2, -1)


# Choices and curves


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = np.where(condition, choice, default)
    return default


def _choose(a: Any, choices: Any, mode: Any = "raise") -> Any:
    chosen = np.choose(a, np.arange(len(choices)), mode=mode)
    return _select([chosen == i for i in range(len(choices))], choices)


def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    return np.take(a, np.flatnonzero(condition), axis)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (v if is_live(v) else np.asarray(v) for v in (x, xp, fp))
    high = np.clip(np.searchsorted(value_of(xp), value_of(x), "right"), 0, len(xp) - 1)
    low = np.maximum(high - 1, 0)
    gaps = xp[high] - xp[low]
    share = np.where(gaps == 0, 1, (x - xp[low]) / np.where(gaps == 0, 1, gaps))
    ends = fp[0] if left is None else left, fp[-1] if right is None else right
    return _select([x < xp[0], x > xp[-1]], ends, fp[low] * (1 - share) + fp[high] * share)


def _linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None, axis: int = 0
) -> Any:
    shares = np.linspace(0, 1, num, endpoint)
    return np.moveaxis(np.multiply.outer(shares, np.subtract(stop, start)) + start, 0, axis)


def _polyval(p: Any, x: Any) -> Any:
    return functools.reduce(lambda y, c: np.multiply(y, x) + c, p, np.zeros(np.shape(x)))


# Products


def _outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)


def _kron(a: Any, b: Any) -> Any:
    left = np.reshape(a, [length for n in np.shape(a) for length in (n, 1)])
    right = np.reshape(b, [length for n in np.shape(b) for length in (1, n)])
    return left * right


def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    axes = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = np.moveaxis(np.positive(a), axes[0], -1), np.moveaxis(np.positive(b), axes[1], -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        raise no_rule("The cross product of vectors of length 2", "Pad them with a zero.")
    after, before = [1, 2, 0], [2, 0, 1]
    return np.moveaxis(a[..., after] * b[..., before] - a[..., before] * b[..., after], -1, axes[2])


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


def _matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n < 2:
        return n * a
    even = _matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


def _first_axis(formula: Function) -> Function:
    return lambda array, axis=0, dtype=None, keepdims=False: formula(array, axis)


_nanmax, _nanmin = _with_nan_as(-np.inf, np.max), _with_nan_as(np.inf, np.min)

FORMULAS: dict[Any, Function] = {
    np.average: _average,
    np.choose: _choose,
    np.compress: _compress,
    np.corrcoef: _corrcoef,
    np.cov: _cov,
    np.cross: _cross,
    np.diff: _diff,
    np.ediff1d: _ediff1d,
    np.extract: lambda condition, arr: _compress(condition, arr),
    np.interp: _interp,
    np.kron: _kron,
    np.linalg.cross: lambda x1, x2, axis=-1: _cross(x1, x2, axis=axis),
    np.linalg.matrix_norm: lambda x, keepdims=False, ord="fro": _any_norm(x, ord, (-2, -1)),
    np.linalg.matrix_power: _matrix_power,
    np.linalg.multi_dot: lambda arrays: functools.reduce(np.matmul, arrays),
    np.linalg.norm: _any_norm,
    np.linalg.outer: _outer,
    np.linalg.trace: lambda x, offset=0, dtype=None: _trace(x, offset, -2, -1),
    np.linalg.vector_norm: lambda x, axis=None, keepdims=False, ord=2: _norm(x, ord, axis),
    np.linspace: _linspace,
    np.median: _median(False),
    np.nancumprod: _with_nan_as(1, np.cumprod),
    np.nancumsum: _with_nan_as(0, np.cumsum),
    np.nanmax: _nanmax,
    np.nanmean: _without_nan(np.mean),
    np.nanmedian: _median(True),
    np.nanmin: _nanmin,
    np.nanpercentile: _order_statistic(np.percentile, True),
    np.nanprod: _with_nan_as(1, np.prod),
    np.nanquantile: _order_statistic(np.quantile, True),
    np.nanstd: _without_nan(np.std),
    np.nansum: _with_nan_as(0, np.sum),
    np.nanvar: _without_nan(np.var),
    np.outer: _outer,
    np.percentile: _order_statistic(np.percentile, False),
    np.polyval: _polyval,
    np.ptp: lambda a, axis=None, keepdims=False: np.max(a, axis) - np.min(a, axis),
    np.quantile: _order_statistic(np.quantile, False),
    np.select: _select,
    np.trace: _trace,
    np.trapezoid: _trapezoid,
    np.vdot: lambda a, b: np.ravel(a) @ np.ravel(b),
    "add.reduceat": _add_reduceat,
    "fmax.reduce": _first_axis(_nanmax),
    "fmin.reduce": _first_axis(_nanmin),
    "hypot.reduce": _first_axis(lambda x, axis: _norm(x, 2, axis)),
    "logaddexp2.reduce": _first_axis(
        lambda x, axis: np.logaddexp.reduce(x * math.log(2), axis) / math.log(2)
    ),
    **{
        f"{ufunc.__name__}.accumulate": functools.partial(_accumulate, ufunc)
        for ufunc in (np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp, np.logaddexp2)
    },
}
if hasattr(np, "cumulative_sum"):  # since NumPy 2.1
    FORMULAS[np.cumulative_sum] = _cumulative(np.cumsum, 0)
    FORMULAS[np.cumulative_prod] = _cumulative(np.cumprod, 1)


def _with_formula(formula: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("overwrite_input", None)  # The backward pass needs the input.
    # Bad arguments must fail now, and not in the backward pass.
    require_arguments(function.__name__, formula, args, kwargs)
    return as_one_step(function, formula, *args, **kwargs)


for _key, _formula in FORMULAS.items():
    handles(_key)(functools.partial(_with_formula, _formula))
