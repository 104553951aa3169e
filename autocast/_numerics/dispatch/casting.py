"""`cast`."""

from __future__ import annotations  # so that np.random is not imported

import functools
from typing import Any, Literal, overload

import numpy as np

from autocast import _nest
from autocast._numerics import dlpack
from autocast._numerics.dispatch import fast_paths
from autocast._numerics.dispatch.array import Array, wrap
from autocast._numerics.dispatch.operands import as_plain, is_float, is_scalar, refuse_masked
from autocast._numerics.dispatch.rounding import report_rounding
from autocast._numerics.dispatch.value import Readable, Tracked, is_foreign, read
from autocast._numerics.formats import FORMATS, DType, NDArray, as_float_dtype
from autocast._numerics.kernels.conversion import convert
from autocast._numerics.kernels.stochastic import round_stochastically

Rounding = Literal["nearest", "stochastic"]

_fast_path = fast_paths.for_cast()


@overload
def cast(
    x: NDArray | Readable,
    dtype: Any,
    *,
    saturate: bool = ...,
    rounding: Rounding = ...,
    rng: np.random.Generator | None = ...,
    copy: bool = ...,
) -> NDArray: ...
@overload
def cast(
    x: object,
    dtype: Any,
    *,
    saturate: bool = ...,
    rounding: Rounding = ...,
    rng: np.random.Generator | None = ...,
    copy: bool = ...,
) -> Any: ...
def cast(
    x: object,
    dtype: Any,
    *,
    saturate: bool = False,
    rounding: Rounding = "nearest",
    rng: np.random.Generator | None = None,
    copy: bool = True,
) -> Any:
    """Return a copy of `x` with its floats in `dtype`.

    By default the bits are those of ``astype``, NaN payloads aside: ties go to even, and a value
    too large becomes infinite, or NaN in a format without infinity. That overflow is reported as
    `np.errstate` says, and so is an infinity that becomes NaN.

    Parameters
    ----------
    x
        An array, a number, a variable (as it reads now), or a nest of dicts, lists and tuples.
        Integers, booleans and other leaves pass through. A list is a nest, not an array.
        Another library's tensor of floats, such as torch's or JAX's, is converted.
    dtype
        A floating-point dtype or its name. A narrow one gives `Array`.
    saturate
        Clamp finite values to the format's range. Infinities and NaN stay non-finite.
    rounding
        ``"stochastic"`` rounds up or down, with the odds that make the expected value exact.
    rng
        The source of those draws; a fresh one by default.
    copy
        If false, an array or a memory map that is already in `dtype` is adopted, not copied.

    Returns
    -------
    `x` in the same form, with an `Array` for each float if `dtype` is narrow.

    Raises
    ------
    ValueError
        If `dtype` is not floating-point, or lacks NaN, zero or a sign.
    TypeError
        If a leaf holds floats that cannot be converted, as a masked or a sparse array does.

    Examples
    --------
    >>> cast(np.array([0.1, 1000.0]), "float8_e4m3fn", saturate=True)
    Array([0.101562, 448], dtype=float8_e4m3fn)
    """
    is_usual = saturate is False and copy is True and rng is None and rounding == "nearest"
    if is_usual and (result := _fast_path(x, dtype)) is not NotImplemented:
        return result
    target = as_float_dtype(dtype)
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', got {rounding!r}")
    if rng is not None and rounding == "nearest":
        raise ValueError("rng is not used when rounding to nearest: pass rounding='stochastic' too")
    if rng is not None and not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a Generator, got {rng!r}: pass np.random.default_rng(seed)")
    generator = np.random.default_rng(rng) if rounding == "stochastic" else None

    cast_leaf = functools.partial(_cast_leaf, target, bool(saturate), generator, copy)
    return _nest.map_leaves(cast_leaf, _nest.opened(x))


def _cast_leaf(
    target: DType, saturate: bool, rng: np.random.Generator | None, copy: bool, leaf: Any
) -> Any:
    leaf = imported(read(leaf, unrounded=True))
    if isinstance(leaf, Tracked):
        again = functools.partial(_cast_leaf, target, saturate, rng, copy)
        return leaf._converted(again, FORMATS[target.type].max if saturate else None)
    if not (is_float(leaf) or isinstance(leaf, float)):
        return leaf
    refuse_masked(leaf)
    array = as_plain(leaf)
    if not copy and array.dtype == target and not is_scalar(leaf):
        return leaf if type(leaf) is Array else wrap(array)
    if rng is None:
        result, overflowed = convert(array, target, saturate)
    else:
        key = int(rng.integers(2**64, dtype=np.uint64))
        result, overflowed = round_stochastically(array, target, saturate, key)
    report_rounding(array, result, overflowed, "cast")
    return wrap(result[()] if is_scalar(leaf) else result)


def imported(leaf: Any) -> Any:
    """Return another library's tensor of floats as a plain array, and anything else as it is."""
    if not is_foreign(type(leaf)) or isinstance(leaf, np.ndarray):
        return leaf
    try:
        array = dlpack.from_dlpack(leaf) if hasattr(leaf, "__dlpack__") else np.asarray(leaf)
    except (BufferError, RuntimeError, TypeError) as error:
        cause = str(error)
    else:
        is_opaque = array.shape != getattr(leaf, "shape", array.shape)
        if not (array.dtype.hasobject and (is_opaque or float in map(type, array.flat))):
            return array if array.dtype.type in FORMATS else leaf
        cause = "NumPy makes objects of it"
    raise TypeError(
        f"cannot convert this {type(leaf).__name__} to an array ({cause}): pass a dense tensor "
        "of numbers on the CPU, detached from its gradients"
    )
