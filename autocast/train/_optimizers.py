"""The optimizers, with Keras's formulas. `g` is a gradient, and `w` its variable."""

import math
from typing import Any, ClassVar

import numpy as np

from autocast._numerics.formats import NDArray
from autocast.train._optimizer import Check, LearningRate, Optimizer, Slots, flag, within

_SHARE, _DECAY, _EPSILON = within("[0, 1]"), within("[0, 1)"), within("[1e-37, inf)")


def _towards(average: NDArray, value: NDArray, kept: float) -> Any:
    return average + (value - average) * (1 - kept)


class SGD(Optimizer):
    """``velocity = momentum * velocity + rate * g``, and ``w -= velocity``.

    With `nesterov`, ``w -= momentum * velocity + rate * g``.
    """

    _checks: ClassVar[dict[str, Check]] = Optimizer._checks | {"momentum": _SHARE, "nesterov": flag}

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.momentum, self.nesterov = momentum, nesterov

    def _slot_names(self) -> list[str]:
        return ["velocity"] if self.momentum else []

    def _descent(self, g: NDArray, slots: Slots, rate: float) -> NDArray:
        if not slots:
            return rate * g
        velocity = slots["velocity"] = self.momentum * slots["velocity"] + rate * g
        return self.momentum * velocity + rate * g if self.nesterov else velocity


class RMSprop(Optimizer):
    """``w -= rate * g / sqrt(square + epsilon)``, where `square` is a moving average of ``g**2``.

    `centered` takes the square of g's own average off that. With `momentum`, the steps add up.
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
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.rho = rho
        self.momentum = momentum
        self.epsilon, self.centered = epsilon, centered

    def _slot_names(self) -> list[str]:
        return ["square", *["mean"] * self.centered, *["velocity"] * bool(self.momentum)]

    def _descent(self, g: NDArray, slots: Slots, rate: float) -> NDArray:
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

    The rate is corrected for their start at zero. `amsgrad` uses the largest `square` so far.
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
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon, self.amsgrad = epsilon, amsgrad

    def _slot_names(self) -> list[str]:
        return ["mean", "square", *["largest_square"] * self.amsgrad]

    def _descent(self, g: NDArray, slots: Slots, rate: float) -> Any:
        step = self.iterations + 1
        rate *= math.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)
        mean = slots["mean"] = _towards(slots["mean"], g, self.beta_1)
        square = slots["square"] = _towards(slots["square"], g * g, self.beta_2)
        if self.amsgrad:
            square = slots["largest_square"] = np.maximum(slots["largest_square"], square)
        return mean * rate / (np.sqrt(square) + self.epsilon)


class AdamW(Adam):
    """`Adam`, with ``w -= rate * weight_decay * w`` besides."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        options["weight_decay"] = weight_decay
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, **options)


BY_NAME = {cls.__name__.lower(): cls for cls in (SGD, RMSprop, Adam, AdamW)}
