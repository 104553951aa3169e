"""Chooses how each array of a sum is sent, so that 16 bits lose digits but never a value.

float16 has too little range for gradients. So each array is scaled by a power of two that the
ranks agree on, and one whose values lie too far apart for any scale is sent as bfloat16.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
from mpi4py import MPI

from autocast._numerics.formats import DType, NDArray

_BLOCK = 1 << 16
_TINY = 4  # The range of an array takes 8 bytes to send, which is what narrowing these would save.
_NO_EXPONENT = -1000
# Scaled values stay below 2**15, and from 2**-17 up float16 has as many digits as bfloat16.
_HIGHEST, _LOWEST = 15, -17


class Encoding(NamedTuple):
    dtype: DType | None = None  # None for the array's own
    scale: float = 1.0


def _exponents(array: NDArray) -> tuple[int, int]:
    """Return `high` and ``-low``, where ``2**low <= abs(x) < 2**high`` for each nonzero x."""
    values, largest, least = array.reshape(-1), 0, 2**32
    for start in range(0, values.size, _BLOCK):
        # Magnitudes have the order of their bits, with NaN above infinity.
        bits = np.abs(values[start : start + _BLOCK]).view(np.uint32)
        largest = max(largest, int(bits.max()))
        bits -= 1  # Zero wraps around, and so is never the least.
        least = min(least, int(bits.min()) + 1)
    if not largest:
        return _NO_EXPONENT, _NO_EXPONENT
    return (largest >> 23) - 126, 127 - (least >> 23) if least >> 23 else 149


def _fitted(high: int, low: int, ranks: int, mean: bool) -> Encoding:
    # A sum may be larger than any of its terms, and a mean smaller.
    growth = (ranks - 1).bit_length()
    high, low = (high, low - growth) if mean else (high + growth, low)
    shift = min(_HIGHEST - high, 126)
    if high >= 128 or low + shift < _LOWEST:
        return Encoding(np.dtype(ml_dtypes.bfloat16))
    return Encoding(np.dtype(np.float16), 2.0**shift)


def encodings(
    comm: MPI.Intracomm,
    wait: Callable[[MPI.Request], None],
    arrays: Sequence[NDArray],
    mean: bool,
    wire_dtype: DType | None,
) -> list[Encoding]:
    """Return an encoding for each array, the same on all ranks.

    Single values are not narrowed: they are counts and losses, and cost nothing.
    """
    narrowed = [x.dtype.type is np.float32 and x.ndim > 0 for x in arrays]
    if wire_dtype is None or wire_dtype != np.float16:
        return [Encoding(wire_dtype if is_narrowed else None) for is_narrowed in narrowed]
    chosen = [i for i, array in enumerate(arrays) if narrowed[i] and array.size > _TINY]
    ranges = np.array([_exponents(arrays[i]) for i in chosen], np.int32)
    wait(comm.Iallreduce(MPI.IN_PLACE, ranges, MPI.MAX))
    found = [Encoding()] * len(arrays)
    for i, (high, negated_low) in zip(chosen, ranges.tolist(), strict=True):
        found[i] = _fitted(high, -negated_low, comm.size, mean)
    return found
