"""`sigmoid`, `silu` and `gelu`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from autocast import _arguments
from autocast._autodiff.recording import wide
from autocast._context import errstate
from autocast._numerics.formats import NDArray
from autocast._numerics.kernels.backend import native
from autocast.nn import _gaussian
from autocast.nn._fused import Fused, Result, Wanted, floats, fused, has_kernel

Gate = Callable[[NDArray], tuple[NDArray, NDArray]]  # gives a function's values, and its slopes

_FAR = 1000.0  # Every gate is at its limit here, and a bound keeps inf * 0 out of the products.
_LINEAR, _CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715


def _sigmoid(x: NDArray) -> tuple[NDArray, NDArray]:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small), small / (1 + small) ** 2


def _sigmoid_of_cubic(x: NDArray) -> tuple[NDArray, NDArray]:
    gate, slope = _sigmoid(x * (_LINEAR + _CUBIC * x * x))
    return gate, slope * (_LINEAR + 3 * _CUBIC * x * x)


def _times_x(gate: Gate) -> Gate:
    def gated(x: NDArray) -> tuple[NDArray, NDArray]:
        near = np.clip(x, -_FAR, _FAR)
        values, slopes = gate(near)
        return np.maximum(near, x) * values, values + near * slopes

    return gated


def _activation(name: str, function: Gate) -> Fused:
    @errstate(under="ignore", invalid="ignore")
    def reference(x: NDArray) -> Any:
        return function(x)[0]

    def kernel(dtype: Any, x: NDArray) -> Any:
        return native.activation(name, dtype, np.asarray(x))

    @errstate(under="ignore", invalid="ignore")
    def gradient(wanted: Wanted, g: NDArray, x: NDArray) -> list[Any]:
        part = native.activation(name, wanted[0], g, x) if has_kernel(g) else NotImplemented
        if part is NotImplemented:
            g, x = wide(g, x)
            part = g * function(x)[1]
        return [part]

    return fused(name, reference, kernel, gradient)


_OF_SIGMOID = _activation("sigmoid", _sigmoid)
_OF_SILU = _activation("silu", _times_x(_sigmoid))
_OF_GELU = _activation("gelu", _times_x(lambda x: (_gaussian.cdf(x), _gaussian.pdf(x))))
_OF_GELU_BY_TANH = _activation("gelu_by_tanh", _times_x(_sigmoid_of_cubic))


def sigmoid(x: ArrayLike) -> Result:
    """Return ``1 / (1 + exp(-x))``, in x's dtype. No step overflows.

    Raises
    ------
    TypeError
        If `x` is not real numbers.
    """
    return _OF_SIGMOID(floats("x", x))


def silu(x: ArrayLike) -> Result:
    """Return ``x * sigmoid(x)``, in x's dtype. It is 0 at -inf.

    Raises
    ------
    TypeError
        If `x` is not real numbers.
    """
    return _OF_SILU(floats("x", x))


def gelu(x: ArrayLike, approximate: bool = True) -> Result:
    """Return `x` times the normal distribution function of `x`, in x's dtype. It is 0 at -inf.

    Parameters
    ----------
    approximate
        Use the form with tanh, as GPT-2 does. That is JAX's default. torch's default, and BERT's
        choice, is the exact form.

    Raises
    ------
    TypeError
        If `x` is not real numbers, or `approximate` is not True or False.
    """
    by_tanh = _arguments.flag("approximate", approximate)
    return (_OF_GELU_BY_TANH if by_tanh else _OF_GELU)(floats("x", x))
