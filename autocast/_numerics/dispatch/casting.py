"""`cast`."""

from __future__ import annotations  # so that np.random is not imported

import functools
from typing import Any, Literal, overload

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch import fast_paths
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import is_float, is_scalar, refuse_masked
from autocast._numerics.dispatch.rounding import report_rounding, report_widening
from autocast._numerics.dispatch.value import Readable, Tracked, read
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, DType, NDArray, as_float_dtype
from autocast._numerics.kernels.conversion import convert
from autocast._numerics.kernels.stochastic import round_stochastically

Rounding = Literal["nearest", "stochastic"]

_shortcut = fast_paths.for_cast()


@overload
def cast(
    x: NDArray | Readable,
    dtype: Any,
    *,
    saturate: bool = ...,
    rounding: Rounding = ...,
    rng: np.random.Generator | None = ...,
) -> NDArray: ...
@overload
def cast(
    x: object,
    dtype: Any,
    *,
    saturate: bool = ...,
    rounding: Rounding = ...,
    rng: np.random.Generator | None = ...,
) -> Any: ...
def cast(
    x: object,
    dtype: Any,
    *,
    saturate: bool = False,
    rounding: Rounding = "nearest",
    rng: np.random.Generator | None = None,
) -> Any:
    """Return a copy of `x` with its floats in `dtype`.

    By default the bits are those of ``astype``, NaN payloads aside: ties go to even, and a value
    too large becomes infinite, or NaN in a format without infinity. That overflow is reported as
    `np.errstate` says.

    Parameters
    ----------
    x
        An array, a number, a variable (as it reads now), or a nest of dicts, lists and tuples.
        Integers, booleans and other leaves pass through. A list is a nest, not an array.
    dtype
        A floating-point dtype or its name. A narrow one gives `Array`.
    saturate
        Clamp finite values to the format's range. Infinities and NaN stay non-finite.
    rounding
        ``"stochastic"`` rounds up or down, with the odds that make the expected value exact.
    rng
        The source of those draws; a fresh one by default.

    Examples
    --------
    >>> cast(np.array([0.1, 1000.0]), "float8_e4m3fn", saturate=True)
    Array([0.101562, 448], dtype=float8_e4m3fn)
    """
    is_usual = saturate is False and rng is None and rounding == "nearest"
    if is_usual and (result := _shortcut(x, dtype)) is not NotImplemented:
        return result
    target = as_float_dtype(dtype)
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', got {rounding!r}")
    if rng is not None and rounding == "nearest":
        raise ValueError("rng is not used when rounding to nearest: pass rounding='stochastic' too")
    if rng is not None and not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a Generator, got {rng!r}: pass np.random.default_rng(seed)")
    generator = np.random.default_rng(rng) if rounding == "stochastic" else None

    if target.type not in NARROW:
        report_widening(FLOAT32)

    cast_leaf = functools.partial(_cast_leaf, target, bool(saturate), generator)
    return _nest.map_leaves(cast_leaf, _nest.opened(x))


def _cast_leaf(target: DType, saturate: bool, rng: np.random.Generator | None, leaf: Any) -> Any:
    leaf = read(leaf)
    if isinstance(leaf, Tracked):
        again = functools.partial(_cast_leaf, target, saturate, rng)
        return leaf._converted(again, FORMATS[target.type].max if saturate else None)
    if not (is_float(leaf) or isinstance(leaf, float)):
        return leaf
    refuse_masked(leaf)
    array = np.asarray(leaf)
    if rng is None:
        result, overflowed = convert(array, target, saturate)
    else:
        key = int(rng.integers(2**64, dtype=np.uint64))
        result, overflowed = round_stochastically(array, target, saturate, key)
    report_rounding(array, result, overflowed, "cast")
    return wrap(result[()] if is_scalar(leaf) else result)
