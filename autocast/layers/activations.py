"""Activation functions. Layers also take their names.

Each takes an array or a variable `x`, and returns an array of its shape and dtype, or float32 for
integers. A narrow one is computed in float32 and rounded once. Anything but real numbers is a
TypeError.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from autocast import _arguments, nn
from autocast._autodiff.recording import only, record
from autocast._autodiff.traced import value_of
from autocast._numerics.formats import NDArray
from autocast.layers._notes import note
from autocast.layers._precision import as_floats, in_float32
from autocast.layers._types import (
    Integers,
)

__all__ = [
    "elu",
    "exponential",
    "gelu",
    "hard_sigmoid",
    "leaky_relu",
    "linear",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "swish",
    "tanh",
]

_Function = Callable[..., NDArray]
_T = TypeVar("_T")


def _noting_logits(activation: _Function, logits: Any, result: NDArray) -> NDArray:
    """Return `result`, from which a loss or a metric can now find the logits that it came of."""
    note(result, logits=(activation, logits))
    return result


def linear(x: _T) -> _T:
    """`x` itself."""
    return x


def tanh(x: npt.ArrayLike) -> NDArray:
    """The hyperbolic tangent."""
    return np.tanh(as_floats(x))


def exponential(x: npt.ArrayLike) -> NDArray:
    """``exp(x)``."""
    return np.exp(as_floats(x))


def relu(
    x: npt.ArrayLike, alpha: float = 0.0, max_value: float | None = None, threshold: float = 0.0
) -> NDArray:
    """`x` above `threshold`, at most `max_value`; below it, ``alpha * (x - threshold)``."""
    if alpha or threshold or max_value is not None:
        return _general_relu(x, alpha, max_value, threshold)
    x = as_floats(x)
    result = np.maximum(value_of(x), 0)  # The next layer saves this too, so it costs no memory.
    traced: NDArray = record(result, [(x, lambda g: only(result > 0, g))])
    return traced


@in_float32
def _general_relu(x: Any, alpha: float, max_value: float | None, threshold: float) -> Any:
    above = x if max_value is None else np.where(x >= max_value, max_value, x)
    return np.where(x <= threshold, alpha * (x - threshold) if alpha else 0, above)


def relu6(x: npt.ArrayLike) -> NDArray:
    """``clip(x, 0, 6)``."""
    return relu(x, max_value=6.0)


def leaky_relu(x: npt.ArrayLike, alpha: float = 0.2) -> NDArray:
    """`x` above zero, and ``alpha * x`` below."""
    return relu(x, alpha)


def sigmoid(x: npt.ArrayLike) -> NDArray:
    """``1 / (1 + exp(-x))``."""
    return _noting_logits(sigmoid, x := as_floats(x), nn.sigmoid(x))


@in_float32
def hard_sigmoid(x: NDArray) -> NDArray:
    """``clip(0.2 * x + 0.5, 0, 1)``."""
    return np.clip(0.2 * x + 0.5, 0, 1)


def _masked_softmax(x: Any, axis: Any, mask: NDArray | None) -> NDArray:
    """A softmax over the places where `mask`, which broadcasts to `x`, is true."""
    shares: NDArray = nn.softmax(x := as_floats(x), axis, mask)
    if mask is None:
        return shares
    mask, axis = np.broadcast_to(mask, x.shape), tuple(axis) if isinstance(axis, list) else axis
    has_any = mask.any(axis, keepdims=True)
    # Where nothing is left, everything counts equally.
    return (
        shares if has_any.all() or not x.size else np.where(has_any, shares, has_any.size / x.size)
    )


def _is_last(axis: Any, x: Any) -> bool:
    axes = axis if isinstance(axis, tuple | list) else [axis]
    return list(axes) in ([-1], [x.ndim - 1])


def softmax(x: npt.ArrayLike, axis: Integers = -1) -> NDArray:
    """``exp(x) / sum(exp(x), axis)``, where `axis` may be several.

    Over the last axis, a crossentropy that gets the result uses `x` as its logits.
    """
    result = _masked_softmax(x := as_floats(x), axis, None)
    return _noting_logits(softmax, x, result) if _is_last(axis, x) else result


def log_softmax(x: npt.ArrayLike, axis: Integers = -1) -> NDArray:
    """``x - log(sum(exp(x), axis))``."""
    result: NDArray = nn.log_softmax(as_floats(x), axis)
    return result


@in_float32
def elu(x: NDArray, alpha: float = 1.0) -> NDArray:
    """`x` above zero, and ``alpha * (exp(x) - 1)`` below."""
    return np.where(x > 0, x, alpha * np.expm1(np.clip(x, None, 0)))


@in_float32
def selu(x: NDArray) -> NDArray:
    """``1.0507 * elu(x, 1.6733)``, which keeps the mean at 0 and the variance at 1."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def softplus(x: npt.ArrayLike) -> NDArray:
    """``log(1 + exp(x))``."""
    return np.logaddexp(as_floats(x), 0)


@in_float32
def softsign(x: NDArray) -> NDArray:
    """``x / (1 + abs(x))``."""
    return x / (1 + abs(x))


def swish(x: npt.ArrayLike) -> NDArray:
    """``x * sigmoid(x)``."""
    result: NDArray = nn.silu(as_floats(x))
    return result


silu = swish


@in_float32
def mish(x: NDArray) -> NDArray:
    """``x * tanh(softplus(x))``."""
    return x * np.tanh(softplus(x))


def gelu(x: npt.ArrayLike, approximate: bool = False) -> NDArray:
    """`x` times the normal distribution function of `x`, or its `approximate` form by tanh."""
    result: NDArray = nn.gelu(as_floats(x), approximate)
    return result


def _get(identifier: Any) -> _Function:
    names = {name: globals()[name] for name in __all__}
    return linear if identifier is None else _arguments.function("activation", identifier, names)
