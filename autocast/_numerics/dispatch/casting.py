"""`cast`."""

from __future__ import annotations  # This keeps np.random from being imported.

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

import numpy as np
import numpy.typing as npt

from autocast import _nest
from autocast._numerics import dlpack
from autocast._numerics.dispatch import fast_paths
from autocast._numerics.dispatch.array import Array, wrap
from autocast._numerics.dispatch.operands import as_plain, is_float, is_scalar, refuse_masked
from autocast._numerics.dispatch.rounding import report_rounding
from autocast._numerics.dispatch.value import Tracked, is_foreign, read
from autocast._numerics.formats import FORMATS, DType, NDArray, as_float_dtype
from autocast._numerics.kernels.conversion import convert
from autocast._numerics.kernels.stochastic import round_stochastically

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from autocast._numerics.dispatch.signatures import ArrayObject

K = TypeVar("K")
Rounding = Literal["nearest", "stochastic"]
# To a type checker too, an Array is float32. NumPy's stubs make `Any` of arithmetic on an array
# whose dtype they do not know, so the usual names say which it is.
_Float32Name = Literal[
    "float32", "f32", "fp32", "float16", "f16", "fp16", "half", "bfloat16", "bf16",
    "float8_e4m3fn", "e4m3", "float8_e5m2", "e5m2",
]  # fmt: skip

_fast_path = fast_paths.for_cast()


class _Options(TypedDict, total=False):
    saturate: bool
    rounding: Rounding
    rng: np.random.Generator | None
    copy: bool


@overload
def cast(
    x: ArrayObject, dtype: _Float32Name | type[np.float32], **options: Unpack[_Options]
) -> npt.NDArray[np.float32]: ...
@overload
def cast(x: ArrayObject, dtype: npt.DTypeLike, **options: Unpack[_Options]) -> NDArray: ...
@overload
def cast(x: Mapping[K, Any], dtype: npt.DTypeLike, **options: Unpack[_Options]) -> dict[K, Any]: ...
@overload
def cast(x: list[Any], dtype: npt.DTypeLike, **options: Unpack[_Options]) -> list[Any]: ...
@overload
def cast(
    x: tuple[Any, ...] | float | None, dtype: npt.DTypeLike, **options: Unpack[_Options]
) -> Any: ...
def cast(
    x: _nest.Nest,
    dtype: npt.DTypeLike,
    *,
    saturate: bool = False,
    rounding: Rounding = "nearest",
    rng: np.random.Generator | None = None,
    copy: bool = True,
) -> _nest.Nest:
    """Return a copy of `x` with its floats in `dtype`.

    By default the bits are those of ``astype``, NaN payloads aside: ties go to even, and a value
    too large becomes infinite, or NaN in a format without infinity. That overflow is reported as
    `np.errstate` says, and so is an infinity that becomes NaN. Underflow is not reported.

    Parameters
    ----------
    x
        An array, a number, a variable (as it reads now), or a nest of dicts, lists and tuples.
        Integers, booleans and other leaves pass through. A list is a nest, not an array.
        Another library's tensor of floats, such as torch's or JAX's, is converted.
    dtype
        A floating-point type, dtype or name. A name may be short, as ``"bf16"`` is, and in any
        letter case. Every signed float8 format of ml_dtypes works, but those other than
        ``"e4m3"`` and ``"e5m2"`` run on slower kernels.
    saturate
        Clamp finite values to the format's range. Infinities and NaN stay non-finite.
    rounding
        ``"stochastic"`` rounds up or down, with the odds that make the expected value exact.
    rng
        The source of those draws; a fresh one by default. One number is taken for each array.
        Equal generators give equal bits, with any kernels and any number of threads.
    copy
        If false, an array or a memory map that is already in `dtype` is adopted, not copied.

    Returns
    -------
    array or nest
        `x` in the same form, with an `Array` for each float if `dtype` is narrow.

    Raises
    ------
    ValueError
        If `dtype` is unknown, is ambiguous as ``"fp8"`` is, or is not floating-point. If it lacks
        NaN, zero or a sign: float4, float6, ``float8_e8m0fnu`` and ``float8_e5m3fnu`` can be cast
        from, but not to. If `rounding` is unknown, or `rng` is given for rounding to nearest.
    TypeError
        If a leaf holds floats that cannot be converted, as a masked or a sparse array does, or if
        `rng` is not a `numpy.random.Generator`.

    Examples
    --------
    >>> cast(np.array([0.1, 1000.0]), "float8_e4m3fn", saturate=True)
    Array([0.101562, 448], dtype=float8_e4m3fn)
    >>> rng = np.random.default_rng(0)
    >>> x = cast(np.full(100_000, 1.001), "bf16", rounding="stochastic", rng=rng)
    >>> print(f"{x.mean(dtype=np.float32):.4f}")
    1.0010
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
