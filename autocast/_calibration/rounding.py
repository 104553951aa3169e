"""Rounds a matrix to blocks so as to keep its products with inputs of known moments.

With moments ``H = U @ diag(d) @ U.T``, where `U` is upper triangular with ones on its diagonal, an
error `e` in a row costs ``sum(d * (e @ U) ** 2)``. Each term has only earlier columns in it, so
each column is rounded towards the value that cancels them. That is the method of GPTQ, with a
scale that is searched for each block.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from autocast._calibration.statistics import BLOCK
from autocast._numerics.formats import FLOAT32, FLOAT64, NDArray, codecs
from autocast._numerics.kernels.tiles import spans

_REACH = 160  # beyond any level
# Moments that were measured on few inputs are partly chance. So the diagonal gains this much of
# itself, for as many inputs as columns. On language models, 1 to 3 did equally well.
_DOUBT = 1.5
_EVEN = 0.25  # the share of that which is the same for all columns


@dataclasses.dataclass(frozen=True)
class Grid:
    """A format as whole-numbered levels under a scale."""

    levels: NDArray  # Each code has one level.
    trials: NDArray  # the levels that are tried for a block's extreme value
    stored: Callable[[NDArray], NDArray]  # gives the nearest scales that can be stored
    pack: Callable[[NDArray, NDArray], NDArray]  # gives blocks, of such scales and their codes

    @functools.cached_property
    def _codes(self) -> NDArray:
        middles = np.arange(-_REACH, _REACH, 0.5)[:, None] + 0.25
        return np.asarray(np.abs(middles - self.levels).argmin(1), np.uint8)

    @functools.cached_property
    def _nearest(self) -> NDArray:
        return self.levels[self._codes].astype(FLOAT32)

    def _places(self, x: NDArray, inverses: NDArray) -> NDArray:
        places = x * (2 * inverses)
        places += 2 * _REACH
        return np.asarray(places, np.intp)

    def nearest(self, x: NDArray, inverses: NDArray) -> NDArray:
        return self._nearest.take(self._places(x, inverses), mode="clip")

    def codes_of(self, levels: NDArray) -> NDArray:
        return self._codes.take(self._places(levels, np.ones((), FLOAT32)))


def _in_float16(scales: NDArray) -> NDArray:
    return np.clip(scales, -65504, 65504).astype(np.float16).astype(FLOAT32)


def _as_powers(scales: NDArray) -> NDArray:
    exponents = np.where(scales == 0, -126, np.frexp(scales * 0.5**0.5)[1])
    return np.asarray(np.ldexp(FLOAT32.type(1), np.clip(exponents, -126, 124)))


def _between(*ranges: tuple[float, float, int]) -> NDArray:
    return np.concatenate([np.linspace(*x, dtype=FLOAT32) for x in ranges])


GRIDS = {
    "mxfp4": Grid(codecs.FP4_LEVELS, _between((8, 16, 2)), _as_powers, codecs.pack_mxfp4),
    "iq4_nl": Grid(
        codecs.IQ4_LEVELS, _between((-148, -112, 13), (101, 137, 10)), _in_float16, codecs.pack_4
    ),
    "q5_0": Grid(
        np.arange(-16, 16), _between((-17.5, -14.5, 13), (14.5, 16, 4)), _in_float16, codecs.pack_5
    ),
    "q8_0": Grid(
        np.arange(256).astype(np.int8), _between((-128, -126, 4)), _in_float16, codecs.pack_8
    ),
}


class Factors(NamedTuple):
    """`U` and `d`, for the columns in the `order` in which they are rounded."""

    order: NDArray
    upper: NDArray | None  # None for the identity
    weights: NDArray
    diagonal: NDArray  # This is the diagonal of the moments that were factored.
    inverses: Sequence[NDArray] = ()  # These invert the blocks on the diagonal of `U.T`.


def factors_of(moments: NDArray | None, count: float, is_real: NDArray, is_shared: bool) -> Factors:
    """Factor the sum of `count` inputs' moments, which it spoils.

    Padding is not `is_real`. If the tensor `is_shared` with other uses, its own errors count too.
    """
    width = len(is_real)
    if moments is None or not 0 < (mean := moments.diagonal()[is_real].mean()) < np.inf:
        weights = is_real.astype(FLOAT32)
        return Factors(np.arange(width), None, weights, weights)
    # The columns that matter most go first, while there are many to make up for them.
    sizes = moments.diagonal().reshape(-1, BLOCK) / mean
    order = np.argsort(-sizes, 1, kind="stable") + np.arange(0, width, BLOCK)[:, None]
    order = order[np.argsort(-sizes.sum(1), kind="stable")].ravel()
    moments /= mean
    own, doubt = sizes.ravel(), _DOUBT * width / count + 0.002
    usual = max(np.median(own[is_real]), 1e-6)
    np.fill_diagonal(moments, own + doubt * (own + _EVEN * (usual - own)) + is_shared * usual)
    root = np.linalg.cholesky(moments[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    upper, weights = root / root.diagonal(), root.diagonal() ** 2 * is_real[order]
    diagonal = np.einsum("ij,ij,j->i", upper, upper, weights)
    inverses = [np.linalg.inv(upper[own, own].T) for own in spans(width, BLOCK)]
    return Factors(order, upper, weights, diagonal, inverses)


def _inverse(scales: NDArray) -> NDArray:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def _best_scales(grid: Grid, x: NDArray, weights: NDArray) -> NDArray:
    """Return for each column of `x` the scale at which rounding to nearest loses least."""
    highest, lowest = x.max(0), x.min(0)
    extremes, weighted = np.where(highest > -lowest, highest, lowest), weights[:, None] * x
    best, most = grid.stored(np.zeros_like(extremes)), np.zeros(len(extremes))
    for trial in grid.trials:
        levels = grid.nearest(x, _inverse(grid.stored(extremes / trial)))
        cross = np.einsum("ij,ij->j", weighted, levels)
        square = weights @ np.square(levels, out=levels)
        scales = grid.stored(cross * _inverse(square))
        gains = scales * (2 * cross - scales * square.astype(FLOAT64))
        best, most = np.where(gains > most, scales, best), np.maximum(gains, most)
    return best


def _round_block(
    grid: Grid, x: NDArray, upper: NDArray | None, weights: NDArray
) -> tuple[NDArray, NDArray, float]:
    """Return the scales, the levels and the cost. `x` has a block in each column."""
    scales = _best_scales(grid, x, weights / (weights.max() or 1))
    inverses = _inverse(scales)
    if upper is None:
        levels = grid.nearest(x, inverses)
        errors = x - scales * levels
    else:
        levels, errors = np.empty((2, *x.shape), FLOAT32)
        for k in range(BLOCK):
            levels[k] = grid.nearest(x[k] + upper[:k, k] @ errors[:k], inverses)
            errors[k] = x[k] - scales * levels[k]
        errors = upper.T @ errors
    return scales, levels, float(weights @ np.einsum("ij,ij->i", errors, errors, dtype=FLOAT64))


def round_rows(grid: Grid, rows: NDArray, factors: Factors) -> tuple[NDArray, float]:
    """Return the rows as blocks, and the cost of their errors."""
    order, upper, weights, _, inverses = factors
    columns = rows.T[order]
    errors, codes = np.empty_like(columns), np.empty(columns.shape, np.uint8)
    scales, cost = np.empty((len(order) // BLOCK, len(rows)), FLOAT32), 0.0
    for number, own in enumerate(spans(len(order), BLOCK)):
        start, x = own.start, columns[own]
        square = None if upper is None else upper[own, own]
        if upper is not None:  # These values would cancel the errors so far.
            x = x + inverses[number] @ (upper[:start, own].T @ errors[:start])
        scale, levels, own_cost = _round_block(grid, x, square, weights[own])
        errors[own] = columns[own] - scale * levels
        scales[order[start] // BLOCK], codes[order[own]] = scale, grid.codes_of(levels)
        cost += own_cost
    blocks = grid.pack(scales.T.reshape(-1, 1), codes.T.reshape(-1, BLOCK))
    return blocks.reshape(len(rows), -1), cost


def plain_cost(errors: NDArray, factors: Factors) -> float:
    """Return the cost of errors that are independent of one another."""
    squares = np.einsum("ij,ij->j", errors, errors, dtype=FLOAT64)
    return float(squares[factors.order] @ factors.diagonal)
