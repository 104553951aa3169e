"""What is measured of values: their magnitudes, and what a format would lose of them."""

import math
from typing import NamedTuple

import numpy as np

from autocast._numerics.dispatch.quantizing import quantize_array
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import FLOAT64, FORMATS, BlockFormat, DType, NDArray
from autocast._numerics.kernels.conversion import convert

_SAMPLE = 1 << 13
_SAMPLE_OF_ROWS = 1 << 16  # values
_LEAST_SQUARE = 1e-20  # Below this, a sum of squares in float32 may have lost some of them.
_LEAST_ROW = 0.1  # This is a share of the median row's norm.


def sample(array: NDArray, count: int = _SAMPLE) -> NDArray:
    """Return all values of a small array, and evenly spaced ones of a large one, as wide floats."""
    array = np.asarray(array)
    flat = array.ravel("K") if array.flags.forc else array.flat
    return widen(flat[:: array.size // count | 1])  # type: ignore[no-any-return]


def is_in_range(rounded: NDArray, dtype: DType, may_be_small: bool) -> bool:
    """Return whether rounded values are all finite, and show that no underflow matters."""
    format, magnitudes = FORMATS[dtype.type], np.abs(rounded)
    if not (largest := magnitudes.max(initial=0)) <= format.max:
        return False
    # Beside a norm this large, what the subnormal values have lost is nothing.
    is_large = largest > 8 * 2.0**format.min_exponent * math.sqrt(rounded.size)
    return may_be_small or bool(is_large and magnitudes.min() > 0)


def _norm(values: NDArray) -> float:
    if _LEAST_SQUARE < (square := float(np.vdot(values, values))) < math.inf:
        return math.sqrt(square)
    scale = float(np.max(np.abs(values), initial=0))
    return scale * float(np.linalg.norm(values / scale)) if 0 < scale < math.inf else scale


class Underflow(NamedTuple):
    """What rounding does to the values below a format's normal range."""

    vanished: int  # how many become zero
    blurred: int  # how many are below that range
    share: float  # This share of the values other than zero vanishes.
    error: float  # The error that underflow causes is relative to the norm of all values.

    @classmethod
    def of(cls, wide: NDArray, narrow: NDArray) -> "Underflow":
        wide, rounded = (np.ravel(widen(np.asarray(x))) for x in (wide, narrow))
        counted = np.isfinite(wide) & (wide != 0)
        small = counted & (np.abs(wide) < 2.0 ** FORMATS[narrow.dtype.type].min_exponent)
        vanished = int(np.count_nonzero(small & (rounded == 0)))
        error = _norm((wide - rounded)[small]) / (_norm(wide[counted]) or 1)
        return cls(vanished, int(small.sum()), vanished / max(int(counted.sum()), 1), error)


def rounding_error(values: NDArray, dtype: DType) -> float:
    return distance([convert(values, dtype)[0]], [values])


def quantization_error(values: NDArray, format: BlockFormat) -> float:
    """Return the error of evenly spaced rows, since each block lies within a row."""
    rows = values.reshape(-1, values.shape[-1] or 1)
    rows = rows[:: rows.size // _SAMPLE_OF_ROWS | 1]
    try:
        return distance([quantize_array(rows, format, "", is_whole=False).dequantize()], [rows])
    except ValueError:  # The format cannot hold them, but the function may not read them.
        return math.inf


def distance(found: list[NDArray], exact: list[NDArray]) -> float:
    """Return the norm of the differences over that of `exact`. Equal infinities and NaN agree."""
    if [np.shape(x) for x in found] != [np.shape(x) for x in exact]:
        return math.inf
    errors, sizes = [], []
    for a, b in zip(found, exact, strict=True):
        a, b = np.ravel(widen(np.asarray(a))), np.ravel(widen(np.asarray(b)))
        difference = a - b
        if not np.isfinite(difference).all():
            if not ((a == b) | (np.isnan(a) & np.isnan(b)) | np.isfinite(a) & np.isfinite(b)).all():
                return math.inf
            difference, b = (a.astype(FLOAT64) - b)[np.isfinite(b)], b[np.isfinite(b)]
        errors.append(_norm(difference))
        sizes.append(_norm(b))
    error, size = math.hypot(*errors), math.hypot(*sizes)
    return error / size if size else math.inf if error else 0.0


def typical_size(values: NDArray) -> float:
    """Return the root of the mean square of the finite values."""
    norm = _norm(values)
    return (norm if norm < math.inf else _norm(values[np.isfinite(values)])) / math.sqrt(
        values.size or 1
    )


def _row_norms(rows: NDArray) -> NDArray:
    squares = np.einsum("...i,...i->...", rows, rows)
    if not _LEAST_SQUARE < squares.max() < math.inf:  # The squares have left float32's range.
        rows = np.where(np.isfinite(rows), rows, 0).astype(FLOAT64)
        squares = np.einsum("...i,...i->...", rows, rows)
    return np.sqrt(squares, dtype=FLOAT64).ravel()  # type: ignore[no-any-return]


def row_error(found: NDArray, exact: NDArray, least_size: float = 0.0) -> float:
    """Return the largest relative error along the last axis. What is not finite is left out.

    Any sound computation is far off, for its size, in a row that happens to be near zero. So a row
    counts as no smaller than a share of the median row. The shorter the rows, the more often they
    are small by chance, and the larger that share is. No value counts as below `least_size`.
    """
    if not exact.size:
        return 0.0
    found, exact = np.atleast_1d(found, exact)
    misses, sizes, length = _row_norms(found - exact), _row_norms(exact), exact.shape[-1]
    floor = least_size * math.sqrt(length)
    if sizes.any():
        usual = max(np.median(sizes[sizes > 0]), _LEAST_ROW**2 * sizes.mean())
        floor = max(floor, usual * max(length**-0.5, _LEAST_ROW))
    if not floor:
        return math.inf if misses.any() else 0.0
    return float(np.max(misses / np.maximum(sizes, floor)))


def share_that_differs(found: NDArray, exact: NDArray) -> float:
    """Compare integers, booleans or labels. What one vector has beyond the other's end differs."""
    if found.shape != exact.shape and not found.ndim == exact.ndim == 1:
        return 1.0
    common, size = min(found.size, exact.size), max(found.size, exact.size)
    a, b = found.ravel()[:common], exact.ravel()[:common]
    # NaT does not equal itself, but counts as the same here.
    same = int(np.count_nonzero((a == b) | ((a != a) & (b != b))))
    return (size - same) / (size or 1)
