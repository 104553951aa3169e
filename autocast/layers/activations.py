"""Activation functions. Each computes in float32 and rounds once. Layers also take their names."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _arguments, nn
from autocast._autodiff.recording import only, record
from autocast._autodiff.traced import value_of
from autocast._numerics.formats import NDArray
from autocast.layers._notes import note
from autocast.layers._precision import as_floats, in_float32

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

_Function = Callable[..., Any]


def _noting_logits(activation: _Function, logits: Any, result: Any) -> Any:
    """Return `result`, from which a loss or a metric can now find the logits that it came of."""
    note(result, logits=(activation, logits))
    return result


def linear(x: Any) -> Any:
    """`x` itself."""
    return x


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return np.tanh(as_floats(x))


def exponential(x: Any) -> Any:
    """``exp(x)``."""
    return np.exp(as_floats(x))


def relu(x: Any, alpha: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Any:
    """`x` above `threshold`, at most `max_value`; below it, ``alpha * (x - threshold)``."""
    if alpha or threshold or max_value is not None:
        return _general_relu(x, alpha, max_value, threshold)
    x = as_floats(x)
    result = np.maximum(value_of(x), 0)  # which the next layer keeps too
    return record(result, [(x, lambda g: only(result > 0, g))])


@in_float32
def _general_relu(x: Any, alpha: float, max_value: float | None, threshold: float) -> Any:
    above = x if max_value is None else np.where(x >= max_value, max_value, x)
    return np.where(x <= threshold, alpha * (x - threshold) if alpha else 0, above)


def relu6(x: Any) -> Any:
    """``clip(x, 0, 6)``."""
    return relu(x, max_value=6.0)


def leaky_relu(x: Any, alpha: float = 0.2) -> Any:
    """`x` above zero, and ``alpha * x`` below."""
    return relu(x, alpha)


def sigmoid(x: Any) -> Any:
    """``1 / (1 + exp(-x))``."""
    return _noting_logits(sigmoid, x := as_floats(x), nn.sigmoid(x))


@in_float32
def hard_sigmoid(x: Any) -> Any:
    """``clip(0.2 * x + 0.5, 0, 1)``."""
    return np.clip(0.2 * x + 0.5, 0, 1)


def _masked_softmax(x: Any, axis: Any, mask: NDArray | None) -> Any:
    """A softmax over the places where `mask`, which broadcasts to `x`, is true."""
    shares = nn.softmax(x := as_floats(x), axis, mask)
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


def softmax(x: Any, axis: Any = -1) -> Any:
    """``exp(x) / sum(exp(x), axis)``."""
    result = _masked_softmax(x := as_floats(x), axis, None)
    return _noting_logits(softmax, x, result) if _is_last(axis, x) else result


def log_softmax(x: Any, axis: Any = -1) -> Any:
    """``x - log(sum(exp(x), axis))``."""
    return nn.log_softmax(as_floats(x), axis)


@in_float32
def elu(x: Any, alpha: float = 1.0) -> Any:
    """`x` above zero, and ``alpha * (exp(x) - 1)`` below."""
    return np.where(x > 0, x, alpha * np.expm1(np.clip(x, None, 0)))


@in_float32
def selu(x: Any) -> Any:
    """``1.0507 * elu(x, 1.6733)``, which keeps the mean at 0 and the variance at 1."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def softplus(x: Any) -> Any:
    """``log(1 + exp(x))``."""
    return np.logaddexp(as_floats(x), 0)


@in_float32
def softsign(x: Any) -> Any:
    """``x / (1 + abs(x))``."""
    return x / (1 + abs(x))


def swish(x: Any) -> Any:
    """``x * sigmoid(x)``."""
    return nn.silu(as_floats(x))


silu = swish


@in_float32
def mish(x: Any) -> Any:
    """``x * tanh(softplus(x))``."""
    return x * np.tanh(softplus(x))


def gelu(x: Any, approximate: bool = False) -> Any:
    """`x` times the normal distribution function of `x`, or its `approximate` form by tanh."""
    return nn.gelu(as_floats(x), approximate)


def _get(identifier: Any) -> _Function:
    names = {name: globals()[name] for name in __all__}
    return linear if identifier is None else _arguments.function("activation", identifier, names)
