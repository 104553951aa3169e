"""`LossScaleOptimizer`."""

import contextlib
from typing import Any

import numpy as np

from autocast._autodiff.gradients import checked_loss, without_warnings
from autocast._variables.scope import CASTING_OFF
from autocast._variables.variable import Variable
from autocast.layers._precision import widened
from autocast.train._base_optimizer import BaseOptimizer
from autocast.train._gradients import Pairs
from autocast.train._loss_scale import BaseLossScale
from autocast.train._optimizer import Optimizer


class LossScaleOptimizer(BaseLossScale, BaseOptimizer):
    """Wraps an optimizer, so that small float16 gradients do not vanish.

    The loss is multiplied by a scale, and the gradients are divided by it in float32. A step whose
    gradients are not all finite is skipped: it changes no weight, no state and not `iterations`.
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        *,
        min_scale: float | None = None,
    ) -> None:
        if not isinstance(inner_optimizer, Optimizer):
            raise TypeError(
                f"expected an optimizer with no loss scale, such as train.Adam(), got "
                f"{inner_optimizer!r:.60}"
            )
        if inner_optimizer._wrapper is not None:
            raise ValueError(
                "this optimizer is already wrapped: use that wrapper, or a new optimizer"
            )
        super().__init__(
            dynamic=dynamic,
            initial_scale=initial_scale,
            dynamic_growth_steps=dynamic_growth_steps,
            min_scale=min_scale,
        )
        self._inner, self._awaits_unscaling = inner_optimizer, False
        inner_optimizer._wrapper = self

    @property
    def inner_optimizer(self) -> Optimizer:
        return self._inner

    @property
    def variables(self) -> list[Variable]:
        """The state of the scale, and then the inner optimizer's state."""
        return [*super().variables, *self._inner.variables]

    def __getattr__(self, name: str) -> Any:
        """All else, such as `iterations` and `learning_rate`, is the inner optimizer's."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or hasattr(type(self), name)
        object.__setattr__(self if is_own else self._inner, name, value)

    def _errstate(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # An overflow shows as a skipped step, not as a warning.

    def _times_scale(self, loss: Any) -> Any:
        with CASTING_OFF, without_warnings():
            return widened(loss) * self.loss_scale

    def _scaled(self, loss: Any) -> Any:
        return self._times_scale(checked_loss(loss))

    def get_scaled_loss(self, loss: Any) -> Any:
        """Return `loss` times the scale, in float32; or for a function, a function of that."""
        if callable(loss):
            return lambda *args, **kwargs: self.get_scaled_loss(loss(*args, **kwargs))
        scaled, self._awaits_unscaling = self._times_scale(loss), True
        return scaled

    def get_unscaled_gradients(self, grads: Any) -> Any:
        """Return a nest of gradients divided by the scale, in float32 or wider."""
        unscaled, self._awaits_unscaling = self._unscaled(grads), False
        return unscaled

    def _minimize(self, *args: Any) -> bool:
        self._awaits_unscaling = False
        return super()._minimize(*args)

    def _settings(self) -> str:
        return f"{self._inner._settings()} at scale {self.loss_scale}"

    def _step(self, pairs: Pairs) -> bool:
        if self._awaits_unscaling:
            raise RuntimeError(
                "the loss was scaled, but these gradients were not unscaled: pass them through "
                "get_unscaled_gradients, or give minimize the loss unscaled"
            )
        if (culprit := self._first_not_finite((v.name, g) for g, v in pairs)) is not None:
            self._count_skipped_step(culprit)
            return False
        self._inner._step(pairs)
        self._count_good_step()
        return True
