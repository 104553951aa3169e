"""How layers keep a step in float32 and still save only narrow values for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np
import numpy.typing as npt

from autocast import _nest
from autocast._autodiff.rules.formulas import as_one_step
from autocast._numerics.dispatch.array import Array, wrap
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import as_plain, dtype_of, is_scalar, is_special
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Tracked, read, read_variable
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, DType, NDArray, storage_of
from autocast._variables.scope import CASTING_OFF

_P = ParamSpec("_P")


def as_value(x: Any) -> Any:
    """Return `x` as an array, or as it is if it is traced."""
    x = read(x)
    if isinstance(x, Tracked) or is_special(x) or (type(x) is Array and not is_scalar(x)):
        return x
    return wrap(as_plain(x))


def in_dtype(x: Any, dtype: DType) -> NDArray:
    """Return numbers of any kind in a float `dtype`, with no copy if they have it."""
    value: NDArray = as_value(x)
    if (own := dtype_of(value)) == storage_of(dtype):
        return value
    if own.type not in FORMATS and own.kind not in "biu":
        raise TypeError(f"expected real numbers, got {own}: convert or encode them first")
    if own.type not in FORMATS:
        value = value.astype(FLOAT32 if own.itemsize <= 2 else np.float64)
    return cast(value, dtype)


def as_floats(x: Any) -> NDArray:
    x = as_value(x)
    return x if dtype_of(x).type in FORMATS else in_dtype(x, FLOAT32)


def widened(x: Any) -> Any:
    """Return numbers of any kind in float32, or in their own dtype if that is wider."""
    x = as_floats(x)
    return cast(x, FLOAT32) if dtype_of(x).type in NARROW else x


def in_float32(
    formula: Callable[Concatenate[Any, _P], Any],
) -> Callable[Concatenate[npt.ArrayLike, _P], NDArray]:
    """Make one operation of a formula: it widens, and rounds once to its first argument's dtype.

    Whatever gradients are to reach must be among its arguments.
    """

    @functools.wraps(formula)  # It takes the formula's name.
    def rounded(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _nest.map_leaves(widen, (args, kwargs))
        return cast(formula(widen(x), *args, **kwargs), x.dtype)

    @functools.wraps(formula)
    def operation(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, (args, kwargs) = as_floats(x), _nest.substitute(read_variable, (args, kwargs))
        with CASTING_OFF:
            if dtype_of(x).type in NARROW:
                return as_one_step(rounded, formula, x, *args, **kwargs)
            return formula(x, *args, **kwargs)

    return operation
