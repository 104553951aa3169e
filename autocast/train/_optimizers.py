"""The optimizers, with Keras's formulas. `g` is a gradient, and `w` its variable."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from autocast._numerics.formats import NDArray
from autocast.train._optimizer import (
    BUILT_IN_FORMULAS,
    Check,
    CommonOptions,
    LearningRate,
    Optimizer,
    Options,
    flag,
    within,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SHARE, _DECAY, _EPSILON = within("[0, 1]"), within("[0, 1)"), within("[1e-37, inf)")


def _towards(average: NDArray, value: NDArray, kept: float) -> Any:
    return average + (value - average) * (1 - kept)


class SGD(Optimizer):
    """Gradient descent: ``velocity = momentum * velocity + rate * g``, and ``w -= velocity``.

    Parameters
    ----------
    learning_rate, **options
        As for `Optimizer`.
    momentum
        From 0 to 1. At 0 there are no slots.
    nesterov
        Take ``w -= momentum * velocity + rate * g`` instead.
    """

    _checks: ClassVar[dict[str, Check]] = Optimizer._checks | {"momentum": _SHARE, "nesterov": flag}

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.momentum, self.nesterov = momentum, nesterov

    def initial_slots(self) -> Mapping[str, float]:
        return {"velocity": 0} if self.momentum else {}

    def compute_step(
        self, gradient: NDArray, weight: NDArray, slots: dict[str, NDArray], learning_rate: float
    ) -> NDArray:
        g, rate = gradient, learning_rate
        if not slots:
            return rate * g
        velocity = slots["velocity"] = self.momentum * slots["velocity"] + rate * g
        return self.momentum * velocity + rate * g if self.nesterov else velocity


class RMSprop(Optimizer):
    """``w -= rate * g / sqrt(square + epsilon)``, where `square` is a moving average of ``g**2``.

    Parameters
    ----------
    learning_rate, **options
        As for `Optimizer`.
    rho
        The share of the moving averages that each step keeps, below 1.
    momentum
        The share of the last step that is added to this one.
    epsilon
        At least 1e-37.
    centered
        Take the square of the moving average of `g` off `square`.
    """

    _checks: ClassVar[dict[str, Check]] = Optimizer._checks | {
        "rho": _DECAY,
        "momentum": _SHARE,
        "epsilon": _EPSILON,
        "centered": flag,
    }

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.rho = rho
        self.momentum = momentum
        self.epsilon, self.centered = epsilon, centered

    def initial_slots(self) -> Mapping[str, float]:
        names = ["square", *["mean"] * self.centered, *["velocity"] * bool(self.momentum)]
        return dict.fromkeys(names, 0)

    def compute_step(
        self, gradient: NDArray, weight: NDArray, slots: dict[str, NDArray], learning_rate: float
    ) -> NDArray:
        g, rate = gradient, learning_rate
        spread = slots["square"] = _towards(slots["square"], g * g, self.rho)
        if self.centered:
            slots["mean"] = _towards(slots["mean"], g, self.rho)
            spread = np.maximum(spread - slots["mean"] ** 2, 0)
        step: NDArray = rate * g / np.sqrt(spread + self.epsilon)
        if self.momentum:
            step = slots["velocity"] = self.momentum * slots["velocity"] + step
        return step


class Adam(Optimizer):
    """``w -= rate * mean / (sqrt(square) + epsilon)``, of moving averages of `g` and ``g**2``.

    The rate is corrected for their start at zero.

    Parameters
    ----------
    learning_rate, **options
        As for `Optimizer`.
    beta_1, beta_2
        The shares of `mean` and of `square` that each step keeps, below 1.
    epsilon
        At least 1e-37.
    amsgrad
        Use the largest `square` so far.
    """

    _checks: ClassVar[dict[str, Check]] = Optimizer._checks | {
        "beta_1": _DECAY,
        "beta_2": _DECAY,
        "epsilon": _EPSILON,
        "amsgrad": flag,
    }

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon, self.amsgrad = epsilon, amsgrad

    def initial_slots(self) -> Mapping[str, float]:
        return dict.fromkeys(["mean", "square", *["largest_square"] * self.amsgrad], 0)

    def compute_step(
        self, gradient: NDArray, weight: NDArray, slots: dict[str, NDArray], learning_rate: float
    ) -> NDArray:
        g, rate = gradient, learning_rate
        step = self.iterations + 1
        rate *= math.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)
        mean = slots["mean"] = _towards(slots["mean"], g, self.beta_1)
        square = slots["square"] = _towards(slots["square"], g * g, self.beta_2)
        if self.amsgrad:
            square = slots["largest_square"] = np.maximum(slots["largest_square"], square)
        descent: NDArray = mean * rate / (np.sqrt(square) + self.epsilon)
        return descent


class AdamW(Adam):
    """`Adam`, with ``w -= rate * weight_decay * w`` besides.

    Parameters
    ----------
    learning_rate, weight_decay, **options
        As for `Optimizer`.
    beta_1, beta_2, epsilon, amsgrad
        As for `Adam`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay=weight_decay, **options
        )


BY_NAME = {cls.__name__.lower(): cls for cls in (SGD, RMSprop, Adam, AdamW)}
BUILT_IN_FORMULAS.extend(kind.compute_step for kind in (SGD, RMSprop, Adam))
