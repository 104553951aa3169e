"""Sums, means, variances and norms for which float32 is not enough.

NumPy adds pairwise only along contiguous memory. Down a column it adds one value at a time, so the
error grows with the length. And bfloat16 has float32's range, so its squares and totals can leave
that range on the way to a result within it. In both cases the work is done in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autocast import _nest
from autocast._context import errstate
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.formats import FLOAT32, FLOAT64, NDArray

# Adding up to this many float32 values one by one loses less than one rounding to float16 does.
LONG = 4096

_LEAST_SAFE = 2.0**-48  # Below this, squares may have been subnormal in float32.


# These add pairwise along contiguous memory. "reduce" is `np.add`'s, like the next two.
_PAIRWISE = frozenset("reduce mean std sum var".split())
# These square nothing, and take the dtype to add in, which saves a float64 copy.
_LINEAR = frozenset(
    """
    reduce accumulate reduceat cumsum cumulative_sum mean nancumsum nanmean nansum sum trace
    """.split()
)
SUMS = (
    _PAIRWISE
    | _LINEAR
    | frozenset(
        "average corrcoef cov einsum matrix_norm nanstd nanvar norm trapezoid vector_norm".split()
    )
)


def is_one_run(array: NDArray, axes: tuple[int, ...]) -> bool:
    """Return whether the values along `axes` are contiguous, so that NumPy adds them pairwise."""
    reach = sum((array.shape[i] - 1) * abs(array.strides[i]) for i in axes)
    return reach == (math.prod(array.shape[i] for i in axes) - 1) * array.itemsize


def _is_long(array: NDArray, axis: Any, is_pairwise: bool) -> bool:
    try:
        axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    except (TypeError, ValueError):
        return False  # NumPy says what is wrong with it
    length = math.prod(array.shape[i] for i in axes)
    return length > LONG and not (is_pairwise and is_one_run(array, axes))


def is_safe(result: Any, is_linear: bool) -> bool:
    """Return whether nothing can have left float32's range on the way to `result`."""
    if not is_float(result):
        return True
    return bool(np.isfinite(result).all() and (is_linear or (abs(result) > _LEAST_SAFE).all()))


def _recast(nest: Any, old: Any, new: Any) -> Any:
    return _nest.map_leaves(lambda x: x.astype(new) if is_float(x) and x.dtype == old else x, nest)


def accurately(function: Callable[..., Any], operands: list[Any], axis: Any) -> Callable[..., Any]:
    """Return what to call in place of one of `SUMS`, once its `operands` have become float32."""
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    has_bfloat16 = any(x.dtype.type is ml_dtypes.bfloat16 for x in arrays)
    is_linear, is_large = function.__name__ in _LINEAR, any(x.size > LONG for x in arrays)
    if not (is_large or has_bfloat16):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        is_pairwise = function.__name__ in _PAIRWISE and kwargs.get("where", True) is True
        entered = _nest.leaves(args) or arrays if is_large else ()
        if not any(isinstance(x, np.ndarray) and _is_long(x, axis, is_pairwise) for x in entered):
            if not has_bfloat16:
                return function(*args, **kwargs)
            with errstate(all="ignore"):
                result = function(*args, **kwargs)
            if all(is_safe(x, is_linear) for x in _nest.leaves(result)):
                return result
        out = {"out": kwargs.pop("out")} if "out" in kwargs else {}
        if is_linear or kwargs.get("dtype") is not None:
            kwargs["dtype"] = FLOAT64
        if not is_linear:
            args, kwargs = _recast((args, kwargs), FLOAT32, FLOAT64)
        result = function(*args, **kwargs, **out)
        return result if out else _recast(result, FLOAT64, FLOAT32)

    return call
