"""`LossScaleOptimizer`."""

import contextlib
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._autodiff.gradients import checked_loss, without_warnings
from autocast._numerics.formats import FLOAT32
from autocast._numerics.fusing import fused
from autocast._numerics.operands import is_float
from autocast._variables.scope import enable_auto_cast_variables
from autocast._variables.variable import Variable
from autocast.layers._precision import widened
from autocast.train._gradients import Pairs, changed, values_in
from autocast.train._optimizer import Optimizer
from autocast.train._stepping import Stepper, state_variable

_PATIENCE = 100  # skipped steps in a row, at the floor
_LARGEST = float(np.finfo(np.float32).max)
_SCALES = "[1.2e-38, 3.4e38]"


class LossScaleOptimizer(Stepper):
    """Wraps an optimizer, so that small float16 gradients do not vanish.

    The loss is multiplied by a scale, and the gradients are divided by it in float32. A step whose
    gradients are not all finite is skipped: it changes no weight, no state and not `iterations`.

    Parameters
    ----------
    dynamic
        Halve the scale at a skipped step, and double it after `dynamic_growth_steps` (by default
        2000) good ones in a row. Otherwise it stays at `initial_scale`.
    initial_scale
        32768 by default.
    min_scale
        The floor of a dynamic scale: 1 by default, or `initial_scale` if that is lower. The
        hundredth skipped step in a row at the floor, or at a fixed scale, is a FloatingPointError.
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
        if not isinstance(dynamic, bool):
            raise TypeError(f"dynamic must be True or False, got {dynamic!r}: use initial_scale=")
        if not dynamic and (
            initial_scale is None or (dynamic_growth_steps, min_scale) != (None,) * 2
        ):
            raise ValueError(
                "a fixed scale needs initial_scale, and has no dynamic_growth_steps or min_scale"
            )
        if inner_optimizer._wrapper is not None:
            raise ValueError(
                "this optimizer is already wrapped: use that wrapper, or a new optimizer"
            )
        scale = 2.0**15 if initial_scale is None else initial_scale
        scale = _arguments.number("initial_scale", scale, _SCALES)
        floor = (min(1.0, scale) if dynamic else scale) if min_scale is None else min_scale
        floor = _arguments.number("min_scale", floor, f"[1.2e-38, {scale}]")
        growth = 2000 if dynamic_growth_steps is None else dynamic_growth_steps
        counts = {
            "growth_steps": _arguments.integer("dynamic_growth_steps", growth),
            **dict.fromkeys(("good_steps", "skipped_steps", "skipped_at_floor"), 0),
        }
        state = {"scale": np.float32(scale), "min_scale": np.float32(floor)}
        state |= {name: np.int64(count) for name, count in counts.items()}  # type: ignore[misc]
        self._state = {name: state_variable(value, name) for name, value in state.items()}
        self._inner, self._dynamic, self._initial_scale = inner_optimizer, dynamic, scale
        self._awaits_unscaling = False
        inner_optimizer._wrapper = self

    @property
    def inner_optimizer(self) -> Optimizer:
        return self._inner

    @property
    def dynamic(self) -> bool:
        return self._dynamic

    @property
    def initial_scale(self) -> float:
        return self._initial_scale

    @property
    def loss_scale(self) -> np.float32:
        return self._state["scale"].numpy()[()]  # type: ignore[return-value]

    @property
    def min_scale(self) -> float:
        return float(self._state["min_scale"])

    @property
    def dynamic_growth_steps(self) -> int | None:
        return int(self._state["growth_steps"]) if self._dynamic else None

    @property
    def dynamic_counter(self) -> int | None:
        """The good steps since the last skip or the last growth."""
        return int(self._state["good_steps"]) if self._dynamic else None

    @property
    def skipped_steps(self) -> int:
        return int(self._state["skipped_steps"])

    @property
    def variables(self) -> list[Variable]:
        """The scale with its floor and its counts, and then the inner optimizer's state."""
        return [*self._state.values(), *self._inner.variables]

    def __getattr__(self, name: str) -> Any:
        """All else, such as `iterations` and `learning_rate`, is the inner optimizer's."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or hasattr(type(self), name)
        object.__setattr__(self if is_own else self._inner, name, value)

    def _errstate(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # skipped steps report it

    def _times_scale(self, loss: Any) -> Any:
        with enable_auto_cast_variables(None), without_warnings():
            return widened(loss) * self.loss_scale

    def _scaled(self, loss: Any) -> Any:
        return self._times_scale(checked_loss(loss))

    def _unscaled(self, gradients: Any) -> Any:
        scale = self.loss_scale

        def divided(x: Any) -> Any:
            is_single = is_float(x) and x.itemsize <= 4
            parts = is_single and fused("the step", lambda x: [x / scale], [x], [FLOAT32])
            return parts[0] if parts else widened(x) / scale

        with enable_auto_cast_variables(None), np.errstate(all="ignore"):
            return _nest.map_leaves(lambda gradient: changed(gradient, divided), gradients)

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
        state, scale = self._state, float(self.loss_scale)
        faulty = (v for g, v in pairs if g is not None and not np.isfinite(values_in(g)).all())
        if (culprit := next(faulty, None)) is None:
            self._inner._step(pairs)
            state["skipped_at_floor"].assign(0)
            if self._dynamic and state["good_steps"].assign_add(1) >= state["growth_steps"]:
                state["good_steps"].assign(0)
                state["scale"].assign(2 * scale if 2 * scale <= _LARGEST else scale)
            return True
        state["good_steps"].assign(0)
        state["skipped_steps"].assign_add(1)
        if self._dynamic and scale > self.min_scale:
            state["scale"].assign(max(scale / 2, self.min_scale))
        elif state["skipped_at_floor"].assign_add(1) >= _PATIENCE:
            raise FloatingPointError(
                f"{_PATIENCE} steps in a row had gradients that were not finite, as that of "
                f"{culprit.name!r}, at the lowest loss scale, {scale:g}. The weights are unharmed. "
                "Look for NaN in the data or an overflow in the forward pass, lower min_scale or a "
                "fixed scale, or use bfloat16."
            )
        return False
