"""Penalties on a weight or an output. Layers also take their names, and any function.

Calling one on an array or a variable returns a single value, in float32 or wider.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._variables.scope import CASTING_OFF
from autocast.layers._precision import widened

__all__ = ["L1", "L1L2", "L2", "l1", "l1_l2", "l2"]


class L1L2:
    """``l1 * sum(abs(x)) + l2 * sum(x**2)``.

    Parameters
    ----------
    l1, l2
        A term whose factor is zero is not computed.

    Raises
    ------
    ValueError
        If a factor is not finite.
    """

    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1, self.l2 = _arguments.number("l1", l1), _arguments.number("l2", l2)

    def __call__(self, x: npt.ArrayLike) -> np.floating[Any]:
        with CASTING_OFF:
            wide = widened(x)
        terms = [c * np.sum(f(wide)) for c, f in ((self.l1, np.abs), (self.l2, np.square)) if c]
        total: np.floating[Any] = sum(terms, wide.dtype.type(0))
        return total


class L1(L1L2):
    """``l1 * sum(abs(x))``."""

    def __init__(self, l1: float = 0.01) -> None:
        super().__init__(l1=l1)


class L2(L1L2):
    """``l2 * sum(x**2)``."""

    def __init__(self, l2: float = 0.01) -> None:
        super().__init__(l2=l2)


class l1_l2(L1L2):
    """`L1L2`, with both factors at 0.01 by default."""

    def __init__(self, l1: float = 0.01, l2: float = 0.01) -> None:
        super().__init__(l1, l2)


l1, l2 = L1, L2


def _get(identifier: Any) -> Callable[[Any], Any] | None:
    names = {"l1": L1, "l2": L2, "l1_l2": l1_l2}
    return None if identifier is None else _arguments.function("regularizer", identifier, names)
