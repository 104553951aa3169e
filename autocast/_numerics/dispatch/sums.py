"""Sums, means, variances and norms for which float32 is not enough.

NumPy adds pairwise only along contiguous memory. Down a column it adds one value at a time, so the
error grows with the length. And bfloat16 has float32's range, so its squares and totals can leave
that range on the way to a result within it. In both cases the work is done in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autocast import _nest
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.formats import FLOAT32, FLOAT64, NDArray

# Adding up to this many float32 values one by one loses less than one rounding to float16 does.
# reduction.c has the same limit.
LONG = 4096

_LEAST_SAFE = 2.0**-48  # below this, squares may have been subnormal in float32


def _is_long(array: NDArray, axis: Any, is_pairwise: bool) -> bool:
    try:
        axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    except (TypeError, ValueError):
        return False  # NumPy says what is wrong with it
    is_contiguous = array.flags.c_contiguous and min(axes, default=0) == array.ndim - len(axes)
    return math.prod(array.shape[i] for i in axes) > LONG and not (is_pairwise and is_contiguous)


def _is_safe(result: Any) -> bool:
    return not is_float(result) or bool((np.isfinite(result) & (abs(result) > _LEAST_SAFE)).all())


def _recast(nest: Any, old: Any, new: Any) -> Any:
    return _nest.map_leaves(lambda x: x.astype(new) if is_float(x) and x.dtype == old else x, nest)


def accurately(
    function: Callable[..., Any], operands: list[Any], axis: Any, is_pairwise: bool
) -> Callable[..., Any]:
    """Return what to call in place of `function`, once its `operands` have become float32."""
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    has_bfloat16 = any(x.dtype.name == "bfloat16" for x in arrays)

    def call(*args: Any, **kwargs: Any) -> Any:
        pairwise = is_pairwise and kwargs.get("where", True) is True
        entered = (x for x in _nest.leaves(args) or arrays if isinstance(x, np.ndarray))
        if not any(x.size > LONG and _is_long(x, axis, pairwise) for x in entered):
            if not has_bfloat16:
                return function(*args, **kwargs)
            with np.errstate(all="ignore"):
                result = function(*args, **kwargs)
            if all(map(_is_safe, _nest.leaves(result))):
                return result
        options = {k: x if k == "out" else _recast(x, FLOAT32, FLOAT64) for k, x in kwargs.items()}
        if options.get("dtype") is not None:
            options["dtype"] = FLOAT64
        result = function(*_recast(args, FLOAT32, FLOAT64), **options)
        return result if "out" in options else _recast(result, FLOAT64, FLOAT32)

    return call
