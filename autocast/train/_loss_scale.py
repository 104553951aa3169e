"""A loss scale: its state, and how it grows and shrinks."""

from collections.abc import Iterable, Iterator, MappingView
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._numerics.dispatch.fusing import fused
from autocast._numerics.dispatch.operands import dtype_of, is_float
from autocast._numerics.formats import FLOAT32
from autocast._variables.scope import CASTING_OFF
from autocast._variables.variable import Variable
from autocast.distribute._replica import REPLICA
from autocast.layers._precision import widened
from autocast.train._base_optimizer import state_variable
from autocast.train._gradients import changed, values_in

_PATIENCE = 100  # This many skipped steps in a row at the lowest scale raise an error.
_LARGEST = float(np.finfo(np.float32).max)
_SCALES = "[1.2e-38, 3.4e38]"


class BaseLossScale:
    """A dynamic scale finds the largest power of two at which gradients stay finite.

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
        *,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        min_scale: float | None = None,
    ) -> None:
        if not isinstance(dynamic, bool):
            raise TypeError(f"dynamic must be True or False, got {dynamic!r}: use initial_scale=")
        if not dynamic and (
            initial_scale is None or (dynamic_growth_steps, min_scale) != (None,) * 2
        ):
            raise ValueError(
                "a fixed scale needs initial_scale, and has no dynamic_growth_steps or min_scale"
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
        self._dynamic, self._initial_scale = dynamic, scale

    @property
    def dynamic(self) -> bool:
        return self._dynamic

    @property
    def initial_scale(self) -> float:
        return self._initial_scale

    @property
    def loss_scale(self) -> np.float32:
        """What to multiply the next loss by."""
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
        """How many steps so far had gradients that were not finite."""
        return int(self._state["skipped_steps"])

    @property
    def variables(self) -> list[Variable]:
        """The state, for `autocast.save` and `autocast.restore`. A fixed scale has only counts."""
        return [x for name, x in self._state.items() if self._dynamic or "skipped" in name]

    def _unscaled(self, gradients: Any) -> Any:
        scale = self.loss_scale

        def divided(x: Any) -> Any:
            is_single = is_float(x) and dtype_of(x).itemsize <= 4
            parts = is_single and fused("the step", lambda x: [x / scale], [x], [FLOAT32])
            return parts[0] if parts else widened(x) / scale

        with CASTING_OFF, np.errstate(all="ignore"):
            return _nest.map_leaves(lambda gradient: changed(gradient, divided), gradients)

    def _first_not_finite(self, named: Iterable[tuple[str, Any]]) -> str | None:
        faulty = (x for x, g in named if g is not None and not np.isfinite(values_in(g)).all())
        return next(faulty, None)

    def _count_good_step(self) -> None:
        state, scale = self._state, float(self.loss_scale)
        state["skipped_at_floor"].assign(0)
        if self._dynamic and state["good_steps"].assign_add(1) >= state["growth_steps"]:
            state["good_steps"].assign(0)
            state["scale"].assign(2 * scale if 2 * scale <= _LARGEST else scale)

    def _count_skipped_step(self, culprit: str) -> None:
        state, scale = self._state, float(self.loss_scale)
        state["good_steps"].assign(0)
        state["skipped_steps"].assign_add(1)
        if self._dynamic and scale > self.min_scale:
            state["scale"].assign(max(scale / 2, self.min_scale))
        elif state["skipped_at_floor"].assign_add(1) >= _PATIENCE:
            example = f" (as that of {culprit!r})" if culprit else ""
            raise FloatingPointError(
                f"{_PATIENCE} steps in a row had gradients that were not finite{example} at the "
                f"lowest loss scale, {scale:g}. The weights are unharmed. Look for NaN in the data "
                "or an overflow in the forward pass, lower min_scale or a fixed scale, or use "
                "bfloat16."
            )


class LossScale(BaseLossScale):
    """The scale of `LossScaleOptimizer` by itself, for a loop that updates its weights by hand.

    Multiply the loss, or the first gradient of the backward pass, by `loss_scale`.

    >>> scaling = LossScale(initial_scale=1024)
    >>> [scaling.unscale_and_update(np.float16([x])) for x in (512, np.inf)]
    [array([0.5], dtype=float32), None]
    >>> float(scaling.loss_scale), scaling.skipped_steps
    (512.0, 1)
    """

    def unscale_and_update(self, grads: Any) -> Any:
        """Return a nest of gradients divided by the scale, or None if the step is to be skipped.

        It also moves the scale, so call it once for each step, from one thread, with all the
        gradients, and before any clipping.
        """
        if (replica := REPLICA.get()) is not None and replica.num_replicas_in_sync > 1:
            raise ValueError(
                "a LossScale cannot be moved by each of several replicas: sum the gradients with "
                "strategy.reduce and unscale them outside run, or use LossScaleOptimizer"
            )
        if isinstance(grads, Iterator | MappingView):
            raise TypeError(f"expected a nest of gradients, got {grads!r:.60}: make a list of it")
        if all(leaf is None for leaf in _nest.leaves(grads)):
            raise ValueError(f"got no gradient in {grads!r:.60}: pass those of the whole step")
        unscaled = self._unscaled(grads)
        if (culprit := self._first_not_finite(_nest.leaves_with_paths(unscaled))) is not None:
            self._count_skipped_step(culprit)
            return None
        self._count_good_step()
        return unscaled
