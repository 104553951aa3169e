"""A loss scale: its state, and how it grows and shrinks."""

import functools
import threading
from collections.abc import Iterator, MappingView

import numpy as np

from autocast import _arguments, _nest
from autocast._interrupts import uninterrupted
from autocast._nest import Nest
from autocast._variables.state import StateVariable
from autocast._variables.transactions import claiming
from autocast._variables.variable import Variable
from autocast.distribute._replica import REPLICA
from autocast.train._gradients import divided, is_finite

_PATIENCE = 100  # This many skipped steps in a row at the lowest scale raise an error.
_LARGEST = float(np.finfo(np.float32).max)
_SCALES = "[1.2e-38, 3.4e38]"
_LIMITS = {"scale": "(0, inf)", "min_scale": "(0, inf)", "growth_steps": "[1, inf)"}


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

    Raises
    ------
    ValueError
        If a fixed scale lacks `initial_scale`, or has a setting of a dynamic one.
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
        if isinstance(growth, float | np.floating) and float(growth).is_integer():
            growth = int(growth)  # Keras takes 2e3.
        counts = {
            "growth_steps": _arguments.integer("dynamic_growth_steps", growth),
            **dict.fromkeys(("good_steps", "skipped_steps", "skipped_at_floor"), 0),
        }
        state = {"scale": np.float32(scale), "min_scale": np.float32(floor)}
        state |= {name: np.int64(count) for name, count in counts.items()}  # type: ignore[misc]
        self._state = {
            name: StateVariable(value, f"loss_scale.{name}", _LIMITS.get(name, "[0, inf)"))
            for name, value in state.items()
        }
        self._dynamic, self._initial_scale = dynamic, scale

    @property
    def dynamic(self) -> bool:
        """Whether the scale moves."""
        return self._dynamic

    @property
    def initial_scale(self) -> float:
        """The scale that it was made with."""
        return self._initial_scale

    @property
    def _scale(self) -> float:
        return float(self._state["scale"])

    def _count(self, name: str) -> int:
        return int(self._state[name])

    @property
    def min_scale(self) -> float:
        """The floor of the scale."""
        return float(self._state["min_scale"])

    @property
    def dynamic_growth_steps(self) -> int | None:
        """How many good steps in a row double the scale, or None if it is fixed."""
        return self._count("growth_steps") if self._dynamic else None

    @property
    def dynamic_counter(self) -> int | None:
        """The good steps since the last skip or the last growth."""
        return self._count("good_steps") if self._dynamic else None

    @property
    def skipped_steps(self) -> int:
        """How many steps so far were not finite, and so were not applied."""
        return self._count("skipped_steps")

    @property
    def variables(self) -> list[Variable]:
        """The state, for `autocast.save` and `autocast.restore`. A fixed scale has only counts."""
        return list(self._progress().values())

    def _progress(self) -> dict[str, Variable]:
        return {name: x for name, x in self._state.items() if self._dynamic or "skipped" in name}

    def _scales(self) -> list[float]:
        """Return the scale, and what it would be after each halving."""
        scales, floor = [self._scale], self.min_scale
        while self._dynamic and scales[-1] > floor:
            scales.append(max(scales[-1] / 2, floor))
        return scales

    def _record(self, culprit: str | None, scale: float | None) -> None:
        """Count a step that was applied, or that `culprit` prevented.

        `scale` is that of its gradients, or None if the scale had no part in the outcome.
        """
        state = self._state
        if culprit is None:
            if self._count("skipped_at_floor"):
                state["skipped_at_floor"].assign(0)
            if self._dynamic and scale is not None:
                self._grow_from(min(self._scale, scale))
            return
        moves = self._dynamic and scale is not None
        state["skipped_steps"].assign_add(1)
        if moves:
            state["good_steps"].assign(0)
        if moves and self._scale > self.min_scale:
            state["scale"].assign(self._scales()[1])
        elif state["skipped_at_floor"].assign_add(1) >= _PATIENCE:
            raise not_training(f"{_PATIENCE} steps in a row", culprit, scale)

    def _grow_from(self, scale: float) -> None:
        good = 1 + (self._count("good_steps") if scale == self._scale else 0)
        if good >= self._count("growth_steps"):
            good, scale = 0, 2 * scale if 2 * scale <= _LARGEST else scale
        self._state["good_steps"].assign(good)
        if scale != self._scale:
            self._state["scale"].assign(scale)


def not_training(steps: str, culprit: str, scale: float | None) -> FloatingPointError:
    example = f" (as for {culprit!r})" if culprit else ""
    where = "" if scale is None else f", even at the lowest loss scale, {scale:g}"
    return FloatingPointError(
        f"{steps} were skipped because they were not finite{example}{where}. The weights are "
        "unharmed. Look for NaN, inf or huge values in the data, or lower the learning rate. For "
        "float16, use bfloat16, or a LossScaleOptimizer with a lower min_scale."
    )


class LossScale(BaseLossScale):
    """The scale of `LossScaleOptimizer` by itself, for a loop that updates its weights by hand.

    Multiply the loss, or the first gradient of the backward pass, by `loss_scale`, and pass the
    results to `unscale_and_update`. ``w -= step`` then updates the master.

    Examples
    --------
    >>> w, memory = autocast.as_variables(np.zeros(2)), np.zeros(2, np.float32)
    >>> x, y = autocast.cast([np.array([[1.0, 2], [3, -1]]), np.array([5.0, 1])], "float16")
    >>> scaling = LossScale()
    >>> with autocast.enable_auto_cast_variables("float16"), np.errstate(all="ignore"):
    ...     for _ in range(100):
    ...         gradient = scaling.unscale_and_update(x.T @ ((x @ w - y) * scaling.loss_scale))
    ...         if gradient is not None:
    ...             memory += gradient**2
    ...             w -= gradient / np.sqrt(memory)
    >>> w.numpy().round(2), scaling.skipped_steps
    (array([1., 2.], dtype=float32), 3)
    """

    @functools.cached_property
    def _shown(self) -> dict[int, float]:
        """The scale that each thread has last read, since another's step may move it meanwhile."""
        return {}

    @property
    def loss_scale(self) -> np.float32:
        """What to multiply the next loss by."""
        scale = self._shown[threading.get_ident()] = self._scale
        return np.float32(scale)

    def unscale_and_update(self, grads: Nest) -> Nest:
        """Divide a step's gradients by the scale, check them, and move the scale.

        Call it once for each step, and before any clipping, which would hide an overflow.

        Parameters
        ----------
        grads
            A nest of all the step's gradients.

        Returns
        -------
        The nest in float32 or wider, or None if the step is to be skipped.

        Raises
        ------
        ValueError
            If there is no gradient, or this is one of several replicas.
        FloatingPointError
            At the hundredth skipped step in a row, unless the scale can still fall.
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
        unscaled = divided(grads, self._shown.pop(threading.get_ident(), self._scale))
        faulty = (path for path, g in _nest.leaves_with_paths(unscaled) if not is_finite(g))
        culprit = next(faulty, None)

        def record() -> None:
            with uninterrupted():
                self._record(culprit, self._scale)

        claiming(self._state.values(), record, writes=True)
        return unscaled if culprit is None else None
