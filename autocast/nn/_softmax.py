"""`softmax`, `log_softmax` and `logsumexp`.

Each operation here works along its operand's last `axes` axes, at the places `where`.
"""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from autocast._autodiff.recording import wide
from autocast._autodiff.traced import value_of
from autocast._context import errstate
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.value import Function, read
from autocast._numerics.formats import FLOAT32, FLOAT64, NARROW, NDArray
from autocast._numerics.kernels.backend import native
from autocast.nn._fused import Fused, Result, Wanted, floats, fused, has_kernel, mask_for

Axis = int | Sequence[int] | None
Axes = tuple[int, ...]


def _total(x: NDArray, axes: Axes) -> NDArray:
    return x.sum(axes, FLOAT64, keepdims=True).astype(x.dtype)  # type: ignore[no-any-return]


def _top(x: NDArray, axes: Axes) -> NDArray:
    return x.max(axes, keepdims=True, initial=-np.inf)  # type: ignore[no-any-return]


def shares_of(x: NDArray, axes: Axes) -> NDArray:
    terms = np.exp(x - _top(x, axes))
    return terms / _total(terms, axes)  # type: ignore[no-any-return]


def log_shares_of(x: NDArray, axes: Axes) -> NDArray:
    shifted = x - _top(x, axes)
    return shifted - _log_of_sum(shifted, axes)  # type: ignore[no-any-return]


def _log_of_sum(shifted: NDArray, axes: Axes) -> Any:
    """The terms at the top are counted apart, or they would round away the rest."""
    is_top = shifted == 0
    tops = is_top.sum(axes, shifted.dtype, keepdims=True)
    return np.log1p(_total(np.where(is_top, 0, np.exp(shifted)), axes) + (tops - 1))


def _logsumexp(x: NDArray, axes: Axes) -> Any:
    top = _top(x, axes)
    return np.where(np.isinf(top), top, top + _log_of_sum(x - top, axes)).squeeze(axes)[()]


def _softmax_gradient(g: NDArray, x: NDArray, axes: Axes) -> Any:
    shares = shares_of(x, axes)
    return shares * (g - _total(g * shares, axes))


def _log_softmax_gradient(g: NDArray, x: NDArray, axes: Axes) -> Any:
    return g - shares_of(x, axes) * _total(g, axes)


def _logsumexp_gradient(g: NDArray, x: NDArray, axes: Axes) -> Any:
    return np.expand_dims(g, axes) * shares_of(x, axes)


def _along_rows(name: str, forward: Function, back: Function, is_reduction: bool = False) -> Fused:
    """The operation's `left_out` is the result at places that do not count. The kernels know it."""

    def masked(x: NDArray, where: NDArray | None, other: float) -> NDArray:
        return x if where is None else np.where(where, x, other)

    @errstate(all="ignore")
    def reference(x: NDArray, *, axes: int, where: Any, left_out: float = 0, **_: Any) -> Any:
        y = forward(masked(x, where, -np.inf), (*range(-axes, 0),))
        return y if is_reduction else masked(y, where, left_out)

    def kernel(
        own: Any, x: NDArray, /, *, axes: int, where: Any, dtype: Any = None, **_: Any
    ) -> Any:
        result = native.rows(name, own if dtype is None else dtype, axes, x, None, where)
        return result if result is NotImplemented or result.ndim else result[()]

    def gradient(wanted: Wanted, g: NDArray, x: NDArray, *, axes: int, where: Any, **_: Any) -> Any:
        part: Any = NotImplemented
        if has_kernel(g):
            part = native.rows(f"{name}_gradient", wanted[0], axes, x, g, where)
        if part is NotImplemented:
            g, x = wide(g, x)
            g = g if is_reduction else masked(g, where, 0)
            with errstate(all="ignore"):
                part = masked(back(g, masked(x, where, -np.inf), (*range(-axes, 0),)), where, 0)
        return [part]

    return fused(name, reference, kernel, gradient)


OF_SOFTMAX = _along_rows("softmax", shares_of, _softmax_gradient)
OF_LOG_SOFTMAX = _along_rows("log_softmax", log_shares_of, _log_softmax_gradient)
_OF_LOGSUMEXP = _along_rows("logsumexp", _logsumexp, _logsumexp_gradient, is_reduction=True)


def _axes_of(axis: Axis, ndim: int) -> Axes:
    return tuple(sorted(normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)))


def along(operation: Fused, x: Any, axis: Axis, where: Any, **settings: Any) -> Result:
    """Do one of the operations above along any axes."""
    where = None if where is None else mask_for("where", where, x.shape)
    if type(axis) is int and axis == -1 and x.ndim:
        return operation(x, axes=1, where=where, **settings)
    axes = _axes_of(axis, x.ndim)
    ends = (*range(x.ndim - len(axes), x.ndim),)
    if axes == ends:
        return operation(x, axes=len(axes), where=where, **settings)
    where = None if where is None else np.moveaxis(np.broadcast_to(where, x.shape), axes, ends)
    result = operation(np.moveaxis(x, axes, ends), axes=len(axes), where=where, **settings)
    return result if operation is _OF_LOGSUMEXP else np.moveaxis(result, ends, axes)


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Result:
    """Return ``exp(x) / sum(exp(x), axis)``, in x's dtype. No step overflows.

    Parameters
    ----------
    axis
        One axis, several, or None for all.
    where
        Booleans that broadcast to `x`, true at the places that count. The others are 0.

    Returns
    -------
    array
        Of the shape and the dtype of `x`.

    Raises
    ------
    TypeError, ValueError
        If `x` is not real numbers, or `axis` or `where` does not fit it.
    """
    return along(OF_SOFTMAX, floats("x", x), axis, where)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Result:
    """Return the logarithm of `softmax`, in x's dtype. Places that do not count are -inf.

    It has the arguments and the errors of `softmax`.
    """
    # As an argument, it tells an audit that the infinities are no overflow.
    return along(
        OF_LOG_SOFTMAX, floats("x", x), axis, where, left_out=0 if where is None else -np.inf
    )


def _with_factors(a: Any, axes: Axes, b: Any, where: Any, dtype: Any) -> list[Any]:
    """Return the logarithm of the size of ``sum(b * exp(a))``, and that sum's sign."""
    a, b = (cast(x, FLOAT32) if dtype_of(x).type in NARROW else x for x in (a, b))
    counts = b != 0 if where is None else (b != 0) & mask_for("where", where, a.shape)
    a = np.where(counts, a, -np.inf)
    top = _top(value_of(np.where(np.isfinite(a), a, -np.inf)), axes)
    top = np.where(np.isfinite(top), top, 0)
    total = np.sum(b * np.exp(a - top), axes)
    with errstate(divide="ignore"):
        return [cast(x, dtype) for x in (np.log(abs(total)) + top.squeeze(axes), np.sign(total))]


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = ...,
    b: ArrayLike | None = ...,
    keepdims: bool = ...,
    return_sign: Literal[False] = ...,
    where: ArrayLike | None = ...,
) -> Result: ...
@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = ...,
    b: ArrayLike | None = ...,
    keepdims: bool = ...,
    *,
    return_sign: Literal[True],
    where: ArrayLike | None = ...,
) -> tuple[Result, Result]: ...
@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = ...,
    b: ArrayLike | None = ...,
    keepdims: bool = ...,
    return_sign: bool = ...,
    where: ArrayLike | None = ...,
) -> Result | tuple[Result, Result]: ...
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Result | tuple[Result, Result]:
    """Return ``log(sum(b * exp(a), axis))``, in a's dtype. No step overflows.

    Parameters
    ----------
    axis, where
        As for `softmax`, but the default is all axes. A sum of nothing gives -inf.
    b
        Factors that broadcast with `a`. With them, or `return_sign`, there is no kernel.
    keepdims
        Keep the summed axes, with a length of 1.
    return_sign
        Return the logarithm of the sum's size, and its sign. Otherwise a negative sum gives NaN.

    Returns
    -------
    array or pair of arrays
        Without the summed axes, unless `keepdims`.

    Raises
    ------
    TypeError, ValueError
        If `a` is not real numbers, or another argument does not fit it.
    """
    a = floats("a", a)
    if b is None and not return_sign:
        results = [along(_OF_LOGSUMEXP, a, axis, where)]
    else:
        dtype, b = read(a).dtype, floats("b", np.float32(1) if b is None else b)
        a, b = np.broadcast_arrays(read(a, unrounded=True), read(b, unrounded=True))
        size, sign = results = _with_factors(a, _axes_of(axis, np.ndim(a)), b, where, dtype)
        results = results if return_sign else [np.where(sign < 0, np.nan, size)[()]]
    if keepdims:
        results = [np.expand_dims(x, _axes_of(axis, np.ndim(a))) for x in results]
    return (results[0], results[1]) if return_sign else results[0]
