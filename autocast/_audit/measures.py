"""What is measured of values: their magnitudes, and what a format would lose of them."""

import math
from typing import Any, NamedTuple

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FLOAT64, FORMATS, DType, NDArray
from autocast._numerics.kernels.conversion import convert
from autocast._variables.sparse import IndexedSlices

EXPONENTS = range(-150, 151)  # of the binades that a histogram counts; its ends take what is beyond
_SAMPLE = 1 << 13


def sample(array: NDArray) -> NDArray:
    """Return all values of a small array, and evenly spaced ones of a large one, as wide floats."""
    array = np.asarray(array)
    flat = array.ravel("K") if array.flags.forc else array.flat
    return widen(flat[:: array.size // _SAMPLE | 1])  # type: ignore[no-any-return]


def binades(values: NDArray) -> NDArray:
    """Count the finite values other than zero by the exponent of their power of two."""
    exponents = np.frexp(values[np.isfinite(values) & (values != 0)])[1] - (1 + EXPONENTS.start)
    return np.bincount(
        np.minimum(np.maximum(exponents, 0), len(EXPONENTS) - 1), None, len(EXPONENTS)
    )


def _norm(values: NDArray) -> float:
    scale = float(np.max(np.abs(values), initial=0))
    return scale * float(np.linalg.norm(values / scale)) if 0 < scale < math.inf else scale


class Underflow(NamedTuple):
    """What rounding does to the values below a format's normal range."""

    vanished: int  # how many become zero
    blurred: int  # how many are below that range
    share: float  # of the values other than zero that vanish
    error: float  # that it causes, relative to the norm of all values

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


def floats_in(nest: Any) -> list[NDArray]:
    """Return copies of the floats of a result, which a second run cannot change."""
    leaves = map(read, _nest.leaves(nest))
    return [np.array(x) for x in leaves if is_float(x) or isinstance(x, float | IndexedSlices)]
