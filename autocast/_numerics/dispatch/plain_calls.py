"""Fast paths that are written in Python, for calls whose arguments are all simple.

The C extension calls these with plain narrow arrays in place of Arrays that have one dtype and no
origin. Every other argument is a number, a name, an axis or an array of indices. So there is
nothing to read, trace or promote, which is most of what a small call costs in the dispatcher.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._context import errstate
from autocast._numerics.dispatch import sums
from autocast._numerics.dispatch.array import new_array
from autocast._numerics.dispatch.function_table import (
    MOVING_PAD_MODES,
    free_positions,
    implementation_of,
)
from autocast._numerics.dispatch.lanes import BLOCK
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.ufunc_table import UMATH
from autocast._numerics.dispatch.value import Function
from autocast._numerics.formats import FLOAT32, NDArray
from autocast._numerics.kernels.backend import native

_WIDENED = """
    amax amin argmax argmin argpartition argsort count_nonzero cumprod max min nonzero
    partition ptp sort
"""


def _without_out(function: Function, body: Function) -> Function:
    """Return `body`, but declining the calls of `function` that have a ``dtype`` or an ``out``."""
    most = free_positions(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > most or kwargs.get("out") is not None or "dtype" in kwargs:
            return NotImplemented
        return body(*args, **kwargs)

    return call


def _widened(run: Function, x: NDArray, /, *args: Any, **kwargs: Any) -> Any:
    """Do a function of one array, if that is so small that its float32 copy stays in cache."""
    if not 0 < x.size <= BLOCK or not x.ndim or "initial" in kwargs:
        return NotImplemented
    if (wide := native.convert(x, FLOAT32, False)) is NotImplemented:
        return NotImplemented
    result = run(wide[0], *args, **kwargs)
    if getattr(result, "dtype", None) != FLOAT32:
        return result
    rounded = round_to(result, x.dtype, run.__name__)
    return rounded if type(result) is np.ndarray else rounded[()]


def _cumsum(x: NDArray, axis: int | None = None) -> Any:
    """Long sums, and those that may leave float32's range, are for sums.py."""
    is_axis = type(axis) is int and -x.ndim <= axis < x.ndim
    if not 0 < (x.shape[axis] if is_axis and axis is not None else x.size) <= sums.LONG:
        return NotImplemented
    with errstate(all="raise"):
        try:
            return _widened(np.ndarray.cumsum, x, axis)
        except FloatingPointError:
            return NotImplemented


def _nan_to_num(x: NDArray, *args: Any, **kwargs: Any) -> Any:
    is_same = x.ndim and not args and "copy" not in kwargs and np.isfinite(new_array(x)).all()
    return (
        x.copy("K") if is_same and kwargs.keys() <= {"nan", "posinf", "neginf"} else NotImplemented
    )


def _round(x: NDArray, decimals: int = 0) -> Any:
    is_whole = type(decimals) is int and not decimals
    return np.rint(new_array(x)) if is_whole else _widened(np.ndarray.round, x, decimals)


def _clip(x: NDArray, *bounds: Any, **kwargs: Any) -> Any:
    if kwargs or len(bounds) != 2 or not {type(bounds[0]), type(bounds[1])} <= {int, float}:
        return NotImplemented
    return UMATH.clip(new_array(x), *bounds)


def _outer(x: NDArray, y: Any) -> Any:
    if getattr(y, "dtype", None) != x.dtype:
        return NotImplemented
    return new_array(x.ravel()[:, None]) * new_array(y.ravel())


def _trace(x: NDArray, *args: Any, **kwargs: Any) -> Any:
    return np.sum(new_array(x.diagonal(*args, **kwargs)), -1)


def _pad(x: NDArray, *args: Any, **kwargs: Any) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "constant")
    is_move = type(mode) is str and mode in MOVING_PAD_MODES
    if not is_move or kwargs.keys() - {"mode", "pad_width"}:
        return NotImplemented
    return _on_bits(implementation_of(np.pad), x, *args, **kwargs)


def _on_bits(run: Function, x: NDArray, /, *args: Any, **kwargs: Any) -> Any:
    """Move values as integers, for which NumPy has faster loops. Zero is 0 in every format."""
    bits = run(x.view(f"u{x.itemsize}"), *args, **kwargs)
    return bits.view(x.dtype)


def zeros_like(x: NDArray, *args: Any, **kwargs: Any) -> Any:
    run = implementation_of(np.zeros_like)
    return run(x, *args, **kwargs) if args or kwargs else _on_bits(run, x)


def functions() -> dict[Function, Function]:
    """Return what stands in for each of NumPy's functions."""
    bind: Callable[..., Function] = functools.partial
    widened = [getattr(np, name) for name in _WIDENED.split()]
    bodies: dict[Function, Function] = {
        **{x: bind(_widened, implementation_of(x)) for x in widened},
        **{x: implementation_of(x) for x in (np.take, np.take_along_axis)},
        **{x: bind(_on_bits, implementation_of(x)) for x in (np.tril, np.triu)},
        **dict.fromkeys((np.around, np.round), _round),
        np.clip: _clip,
        np.cumsum: _cumsum,
        np.nan_to_num: _nan_to_num,
        np.outer: _outer,
        np.pad: _pad,
        np.trace: _trace,
    }
    return {function: _without_out(function, body) for function, body in bodies.items()}
