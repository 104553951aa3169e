"""`layer_norm` and `rms_norm`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from autocast import _arguments
from autocast._autodiff.recording import wide
from autocast._context import errstate
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FLOAT32, FLOAT64, NDArray
from autocast._numerics.kernels.backend import native
from autocast.nn._fused import Fused, Result, Wanted, floats, fused, has_kernel, optional


def _norm(name: str, centres: bool) -> Fused:
    """Return an operation along the last `axes` axes. Its references work in float64."""

    def mean(x: NDArray, axes: int) -> Any:
        count = max(1, np.prod(x.shape[x.ndim - axes :]))
        return x.sum((*range(-axes, 0),), keepdims=True) / count

    def standardised(x: NDArray, axes: int, eps: float) -> tuple[NDArray, NDArray]:
        x = x.astype(np.promote_types(x.dtype, FLOAT64))
        x = x - mean(x, axes) if centres else x
        factor = 1 / np.sqrt(mean(x * x, axes) + eps)
        return x * factor, factor

    @errstate(invalid="ignore", divide="ignore", under="ignore")
    def reference(x: NDArray, weight: Any, bias: Any, *, axes: int, eps: float) -> Any:
        y = standardised(x, axes, eps)[0]
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).astype(x.dtype)

    def kernel(dtype: Any, x: NDArray, weight: Any, bias: Any, *, axes: int, eps: float) -> Any:
        return native.rows(name, dtype, axes, x, None, None, None, weight, bias, eps)

    @errstate(invalid="ignore", divide="ignore", under="ignore")
    def gradient(
        wanted: Wanted, g: NDArray, x: NDArray, weight: Any, bias: Any, *, axes: int, eps: float
    ) -> list[Any]:
        if has_kernel(g):
            dtype = FLOAT32 if wanted[0] is None else wanted[0]
            found = native.rows(
                f"{name}_gradient", dtype, axes, x, g, None, None, weight, None, eps
            )
            if found is not NotImplemented:
                return [found[0], *found[1].sum(0, FLOAT64).reshape(2, *x.shape[-axes:])]
        g, x, weight = wide(g, x, weight)
        unit, factor = standardised(x, axes, eps)
        scaled = g if weight is None else g * weight
        of_x = (scaled - centres * mean(scaled, axes) - unit * mean(scaled * unit, axes)) * factor
        rows = (*range(x.ndim - axes),)
        return [of_x, (g * unit).sum(rows), g.sum(rows, FLOAT64)]

    return fused(name, reference, kernel, gradient)


_OF_LAYER_NORM, _OF_RMS_NORM = _norm("layer_norm", centres=True), _norm("rms_norm", centres=False)


def _normalised(operation: Fused, x: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Result:
    x, weight, bias = floats("input", x), optional("weight", weight), optional("bias", bias)
    if type(shape) is not tuple or x.shape[-len(shape) :] != shape:
        shape = _arguments.integers("normalized_shape", shape, 0)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape must be the end of the input's shape {x.shape}, got {shape}: "
            "for the last axis, pass input.shape[-1]"
        )
    for name, given in (("weight", weight), ("bias", bias)):
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, got {given.shape}: reshape it")
    if type(eps) is not float or not 0 <= eps < 1:
        eps = _arguments.number("eps", eps, "[0, inf)")
    return operation(x, weight, bias, axes=len(shape), eps=eps)


def layer_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Result:
    """Return ``(input - mean) / sqrt(variance + eps) * weight + bias``. No step overflows.

    Parameters
    ----------
    normalized_shape
        The lengths of the input's last axes, along which the mean and the variance are taken.
    weight, bias
        Of that shape, or None for ones and zeros.

    Returns
    -------
    array
        Of the input's shape, in the dtype that its sum with `weight` and `bias` would have.

    Raises
    ------
    TypeError, ValueError
        If an array is not real numbers or has another shape, or `eps` is negative.
    """
    return _normalised(_OF_LAYER_NORM, input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Result:
    """Return ``input / sqrt(mean(input**2) + eps) * weight``. No step overflows.

    It has the arguments, the result and the errors of `layer_norm`. By default `eps` is the machine
    epsilon of float32, in which it computes, or of float64 for such an input.
    """
    if eps is None:
        input = floats("input", input)
        eps = float(np.finfo(FLOAT64 if dtype_of(read(input)) == FLOAT64 else FLOAT32).eps)
    return _normalised(_OF_RMS_NORM, input, normalized_shape, weight, None, eps)
