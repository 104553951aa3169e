"""The C kernels' reference implementations: their oracle, and what runs where they are not built.

That of the elementwise and reduction kernels is the general path in dispatch/.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from autocast._context import errstate
from autocast._numerics.formats import FLOAT32, FORMATS, DType, NDArray, holds
from autocast._numerics.kernels.tiles import spans, tiles

# A panel of a thin product stays in the cache. One of a product that is long on every side is long
# on every side too, so that widening and packing it cost little beside the multiplication.
_THIN_PANEL, _LARGE_PANEL = 1 << 18, 1 << 22
_VALUES_PER_USE = 1 << 12


def convert(array: NDArray, dtype: DType, saturate: bool) -> tuple[NDArray, bool]:
    """Return a new plain array of floats in `dtype`, and whether a value overflowed.

    An infinity does so in a format that has none, where it becomes NaN.
    """
    values = np.asarray(array)
    exact = holds(dtype, values.dtype)
    with errstate(all="ignore"):
        if values.dtype.itemsize < 4 and dtype.itemsize < 4:
            values = values.astype(FLOAT32)  # ml_dtypes cannot cast between all of its formats.
        if saturate and not exact:
            limit = FORMATS[dtype.type].max
            values = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
        result = values.astype(dtype)
        if exact or (finite := np.isfinite(result)).all():
            return result, False
        could_stay = np.isfinite(values) if FORMATS[dtype.type].has_infinity else values == values
        return result, bool((could_stay & ~finite).any())


def _panel(factors: list[NDArray], shape: list[int], limit: int, wide: DType) -> list[int]:
    """Return the part of a product's `shape`, ``(*batch, m, n, k)``, that is done at one time.

    It has at most `limit` values of the result, and of each factor that is not yet `wide`.
    """
    panel, (*batch, m, n, k) = list(shape), range(len(shape))
    arrays = [[*batch, m, n]] + [
        [*(i for i in batch if x.shape[i] > 1), side, k]
        for x, side in zip(factors, (m, n), strict=True)
        if x.dtype != wide
    ]

    def size(axes: list[int]) -> int:
        return math.prod(panel[i] for i in axes)

    while size(axes := max(arrays, key=size)) > limit:
        # Cutting the batch costs nothing, and cutting the depth costs a pass over the result.
        longest = max(axes[-2:], key=lambda i: panel[i] / (1.5 if i == k else 1))
        axis = next((i for i in axes[:-2] if panel[i] > 1), longest)
        panel[axis] = -(-panel[axis] // 2)
    return panel


def product(
    a: NDArray, b: NDArray, wide: DType, final: DType, cast: Callable[[NDArray, DType], NDArray]
) -> NDArray:
    """Return ``a @ b``, computed in `wide` and cast to `final`, one panel at a time."""
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (m, k), (depth, n) = left.shape[-2:], right.shape[-2:]
    # `np.broadcast_shapes` would double the time of a small product.
    sides = itertools.zip_longest(left.shape[-3::-1], right.shape[-3::-1], fillvalue=1)
    pairs = [*sides][::-1]
    batch = [x if y == 1 else y for x, y in pairs]
    is_valid = k == depth and all(x == y or 1 in (x, y) for x, y in pairs)
    size = math.prod(batch) * m * n
    largest = max(a.size, b.size, size, 1)
    uses = size * k // largest
    limit = max(_THIN_PANEL, min(uses * _VALUES_PER_USE, max(_LARGE_PANEL, largest // 8)))
    copies = [x.size for x in (a, b) if x.dtype != wide] + [size] * (final != wide)
    if not (is_valid and uses) or max(copies, default=0) <= limit:
        return cast(np.asarray(np.matmul(cast(a, wide), cast(b, wide))), final)

    result = np.empty((*batch, m, n), final)
    left, right = (
        (cast(x, wide) if x.size <= limit else x)[(None,) * (result.ndim - x.ndim)]
        for x in (left, right)
    )
    *panel, most = _panel([left, right], [*result.shape, k], limit, wide)

    def part(x: NDArray, batch: list[slice], *matrix: slice) -> NDArray:
        own = (span if n > 1 else slice(None) for span, n in zip(batch, x.shape, strict=False))
        return cast(x[(*own, *matrix)], wide)

    for *matrices, rows, columns in tiles(result.shape, panel):
        place = result[(*matrices, rows, columns)]
        total = place if final == wide else np.empty(place.shape, wide)
        for span in spans(k, most):
            factors = part(left, matrices, rows, span), part(right, matrices, span, columns)
            if span.start:
                total += np.matmul(*factors)
            else:
                np.matmul(*factors, out=total)
            del factors  # These are freed before the next are made.
        if total is not place:
            place[...] = cast(total, final)
    return result.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
