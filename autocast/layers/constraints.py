"""What an optimizer applies to a weight after each update. Layers also take their names.

Calling one on an array returns the constrained array.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._numerics.formats import NDArray
from autocast.layers._types import (
    Integers,
)

__all__ = ["MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm"]

_EPSILON = 1e-7


class NonNeg:
    """Sets negative values to zero."""

    def __call__(self, w: NDArray) -> NDArray:
        return np.maximum(w, 0)


class MinMaxNorm:
    """Moves norms into a range.

    Parameters
    ----------
    min_value, max_value
        The ends of the range.
    rate
        The share of the way that a norm moves each time.
    axis
        The axes over which a Euclidean norm is taken. For a `Dense` kernel, 0 gives one per unit.

    Raises
    ------
    ValueError
        If the range is empty or has negative numbers, or `rate` is outside [0, 1].
    """

    def __init__(
        self,
        min_value: float = 0.0,
        max_value: float = 1.0,
        rate: float = 1.0,
        axis: Integers | None = 0,
    ) -> None:
        self.min_value = _arguments.number("min_value", min_value, "[0, inf)")
        self.max_value = _arguments.number("max_value", max_value, f"[{self.min_value}, inf]")
        self.rate = _arguments.number("rate", rate, "[0, 1]")
        self.axis: Any = tuple(axis) if isinstance(axis, list) else axis

    def __call__(self, w: NDArray) -> NDArray:
        norms = np.linalg.vector_norm(w, axis=self.axis, keepdims=True)
        wanted = norms + self.rate * (np.clip(norms, self.min_value, self.max_value) - norms)
        scaled: NDArray = w * (wanted / (norms + _EPSILON))
        return scaled


class MaxNorm(MinMaxNorm):
    """Scales down the norms along `axis` that exceed `max_value`. See `MinMaxNorm`."""

    def __init__(self, max_value: float = 2.0, axis: Integers | None = 0) -> None:
        super().__init__(0.0, max_value, axis=axis)


class UnitNorm(MinMaxNorm):
    """Scales the norms along `axis` to 1. See `MinMaxNorm`."""

    def __init__(self, axis: Integers | None = 0) -> None:
        super().__init__(1.0, 1.0, axis=axis)


def _get(identifier: Any) -> Callable[[Any], Any] | None:
    names = {_arguments.snake_case(name): globals()[name] for name in __all__}
    return None if identifier is None else _arguments.function("constraint", identifier, names)
