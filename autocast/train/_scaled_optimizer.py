"""`LossScaleOptimizer`."""

import contextlib
from collections.abc import Callable
from typing import Any, ParamSpec, overload

import numpy as np
import numpy.typing as npt

from autocast._autodiff.gradients import Trace, without_warnings
from autocast._context import errstate
from autocast._nest import Nest
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF
from autocast._variables.variable import Variable
from autocast.layers._precision import widened
from autocast.train._base_optimizer import BaseOptimizer
from autocast.train._gradients import Pairs, divided
from autocast.train._loss_scale import BaseLossScale
from autocast.train._optimizer import Optimizer
from autocast.train._pairing import Pairing
from autocast.train.metrics import _IN_OWN_STEP

P = ParamSpec("P")


class LossScaleOptimizer(BaseLossScale, BaseOptimizer):
    """Wraps an optimizer, so that small float16 gradients do not vanish.

    The loss is multiplied by a scale, and the gradients are divided by it in float32. A step whose
    gradients overflow is skipped, and halves the scale. Other attributes, such as `iterations`,
    `learning_rate` and `state`, are those of `inner_optimizer`.

    Wrapping anything but an `Optimizer` is a TypeError, and wrapping one twice is a ValueError.
    """

    # `__getattr__` gives these. They are declared for type checkers.
    iterations: int
    state: Callable[[Nest], dict[str, Any]]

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
        if isinstance(inner_optimizer._scaling, LossScaleOptimizer):
            raise ValueError(
                "this optimizer is already wrapped: use that wrapper, or a new optimizer"
            )
        super().__init__(
            dynamic=dynamic,
            initial_scale=initial_scale,
            dynamic_growth_steps=dynamic_growth_steps,
            min_scale=min_scale,
        )
        # The inner optimizer's state stays, so that wrapping it loses nothing that was restored.
        state = inner_optimizer._scaling._state
        given = {
            "scale": initial_scale,
            "min_scale": min_scale or initial_scale,
            "growth_steps": dynamic_growth_steps,
        }
        for name, setting in given.items():
            if setting is not None:
                state[name].assign(self._state[name])
        self._state, self._inner, self._pairing = state, inner_optimizer, Pairing()
        self._scaling = inner_optimizer._scaling = self
        self._iterations = inner_optimizer._iterations

    @property
    def inner_optimizer(self) -> Optimizer:
        """The optimizer that it wraps."""
        return self._inner

    @property
    def variables(self) -> list[Variable]:
        """The state of the scale, and then the inner optimizer's state."""
        return [*super().variables, *self._inner.variables]

    @property
    def loss_scale(self) -> np.float32:
        """What to multiply the next loss by, or the first gradient of your own backward pass."""
        return np.float32(self._pairing.show(self._scale))

    def __getattr__(self, name: str) -> Any:
        """All else, such as `iterations` and `learning_rate`, is the inner optimizer's."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or hasattr(type(self), name)
        object.__setattr__(self, name, value) if is_own else setattr(self._inner, name, value)

    def _errstate(self) -> contextlib.AbstractContextManager[Any]:
        return errstate(all="ignore")  # An overflow shows as a skipped step, not as a warning.

    @overload  # type: ignore[override]
    def get_scaled_loss(self, loss: npt.ArrayLike) -> NDArray: ...
    @overload
    def get_scaled_loss(self, loss: Callable[P, npt.ArrayLike]) -> Callable[P, NDArray]: ...
    def get_scaled_loss(self, loss: Any) -> Any:
        """Return `loss` times the scale, in float32; or for a function, a function of that.

        Raises
        ------
        RuntimeError
            If `loss` has been scaled already.
        """
        if callable(loss):
            return lambda *args, **kwargs: self.get_scaled_loss(loss(*args, **kwargs))
        with CASTING_OFF, without_warnings():
            return self._pairing.scale(loss, self._scale, lambda x: widened(loss) * np.float32(x))

    def get_unscaled_gradients(self, grads: Nest) -> Nest:
        """Return a nest of gradients divided by the scale, in float32 or wider.

        Raises
        ------
        RuntimeError
            If no loss was scaled, or the gradients have been unscaled already.
        """
        return self._pairing.unscale(grads, self._scale, lambda scale: divided(grads, scale))

    def _settings(self) -> str:
        return self._inner._settings()

    def _update(self, pairs: Pairs) -> Variable | None:
        return self._inner._update(pairs)

    def _scaled_step(self, pairs: Pairs) -> bool:
        return self._step(pairs, lambda culprit: self._record(culprit, self._scale))

    def _apply(self, pairs: Pairs) -> bool:
        if _IN_OWN_STEP.get():  # There `compile` may have added the scale, unknown to the user.
            self._pairing.require_used()
        return self._pairing.apply(pairs, lambda: self._scaled_step(pairs))

    def _descend(self, trace: Trace, loss: Any, variables: list[Variable]) -> bool:
        self._pairing.require_unscaled(loss)
        return self._scaled_step(self._backward(trace, loss, variables, self._scale))


def inner(optimizer: Optimizer | LossScaleOptimizer) -> Optimizer:
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer
