"""What an optimizer applies to a weight after each update. Layers also take their names."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._numerics.formats import NDArray

__all__ = ["MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm"]

_EPSILON = 1e-7


class NonNeg:
    """Sets negative values to zero."""

    def __call__(self, w: NDArray) -> Any:
        return np.maximum(w, 0)


class MinMaxNorm:
    """Moves the norms along `axis` by `rate` of the way into a range."""

    def __init__(
        self, min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: Any = 0
    ) -> None:
        self.min_value = _arguments.number("min_value", min_value, "[0, inf)")
        self.max_value = _arguments.number("max_value", max_value, f"[{self.min_value}, inf]")
        self.rate = _arguments.number("rate", rate, "[0, 1]")
        self.axis = tuple(axis) if isinstance(axis, list) else axis

    def __call__(self, w: NDArray) -> Any:
        norms = np.linalg.vector_norm(w, axis=self.axis, keepdims=True)
        wanted = norms + self.rate * (np.clip(norms, self.min_value, self.max_value) - norms)
        return w * (wanted / (norms + _EPSILON))


class MaxNorm(MinMaxNorm):
    """Scales down the norms along `axis` that exceed `max_value`."""

    def __init__(self, max_value: float = 2.0, axis: Any = 0) -> None:
        super().__init__(0.0, max_value, axis=axis)


class UnitNorm(MinMaxNorm):
    """Scales the norms along `axis` to 1."""

    def __init__(self, axis: Any = 0) -> None:
        super().__init__(1.0, 1.0, axis=axis)


def _get(identifier: Any) -> Callable[[Any], Any] | None:
    names = {_arguments.snake_case(name): globals()[name] for name in __all__}
    return None if identifier is None else _arguments.function("constraint", identifier, names)
