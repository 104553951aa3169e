"""The C kernels' reference implementations: their oracle, and what runs where they are not built.

That of the elementwise and reduction kernels is the general path in dispatch/ufuncs.py.
"""

from collections.abc import Callable

import numpy as np

from autocast._numerics.formats import FLOAT32, FORMATS, DType, NDArray, holds

_PANEL_VALUES = 1 << 18
_PANEL_LINES = 256  # with fewer, BLAS spends its time packing the other operand


def convert(array: NDArray, dtype: DType, saturate: bool) -> tuple[NDArray, bool]:
    """Return a new plain array of floats in `dtype`, and whether a value overflowed.

    An infinity does so in a format that has none, where it becomes NaN.
    """
    values = np.asarray(array)
    exact = holds(dtype, values.dtype)
    with np.errstate(all="ignore"):
        if values.dtype.itemsize < 4 and dtype.itemsize < 4:
            values = values.astype(FLOAT32)  # ml_dtypes cannot cast between all of its formats
        if saturate and not exact:
            limit = FORMATS[dtype.type].max
            values = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
        result = values.astype(dtype)
        if exact or (finite := np.isfinite(result)).all():
            return result, False
        could_stay = np.isfinite(values) if FORMATS[dtype.type].has_infinity else values == values
        return result, bool((could_stay & ~finite).any())


def product(a: NDArray, b: NDArray, widen: Callable[[NDArray], NDArray]) -> NDArray:
    """Return ``widen(a) @ widen(b)``, widening an operand much larger than the other in panels."""
    large, small, axis = (b, a, -1) if b.size >= a.size else (a, b, -2)
    is_small = large.ndim < 2 or large.size <= max(_PANEL_VALUES, 4 * small.size)
    if is_small or widen(large[:0]).dtype == large.dtype:
        return np.asarray(np.matmul(widen(a), widen(b)))
    small = widen(small)
    if small.ndim == large.ndim > 2 and len(small) == len(large) and large[0].size <= _PANEL_VALUES:
        step = _PANEL_VALUES // large[0].size  # a panel is some whole matrices of the batch
        parts = [slice(i, i + step) for i in range(0, len(large), step)]
        if large is b:
            return np.concatenate([small[part] @ widen(b[part]) for part in parts])
        return np.concatenate([widen(a[part]) @ small[part] for part in parts])
    step = max(_PANEL_VALUES * large.shape[axis] // large.size, 1)
    if small.ndim > 1 and small.size > 8 * small.shape[axis]:
        step = max(step, _PANEL_LINES)
    starts = range(0, large.shape[axis], step)
    if large is b:
        return np.concatenate([small @ widen(b[..., i : i + step]) for i in starts], axis=-1)
    panels = [widen(a[..., i : i + step, :]) @ small for i in starts]
    return np.concatenate(panels, axis=-min(2, b.ndim))
