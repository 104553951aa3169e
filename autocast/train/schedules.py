"""Learning rates that depend on the step, with Keras's formulas. Pass one as `learning_rate`."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence

from autocast import _arguments

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LearningRateSchedule",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
]

_RANGES = {
    **dict.fromkeys(("decay_steps", "first_decay_steps"), "(0, inf)"),
    **dict.fromkeys(
        "initial_learning_rate end_learning_rate warmup_target warmup_steps decay_rate power alpha "
        "m_mul".split(),
        "[0, inf)",
    ),
    "t_mul": "[1, inf)",  # Periods that shrink would all be over after a finite number of steps.
}


class LearningRateSchedule:
    """The base class of schedules. A subclass writes ``__call__(step)``, which returns the rate.

    An optimizer calls it with its `iterations`, which start at 0 and leave out skipped steps. So a
    schedule has no state to save: a resumed run only has to make the same one again.

    The built-in schedules compute in float64. A setting that is negative or not finite is a
    ValueError, and so is a period of no steps. Their `name` is only a label.
    """

    def __call__(self, step: int) -> float:
        """Return the rate of the step that follows `step` earlier ones."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, step)")


class _Checked(LearningRateSchedule):
    def __setattr__(self, name: str, value: object) -> None:
        if name in ("staircase", "cycle"):
            value = _arguments.flag(name, value)
        elif name in _RANGES and (name, value) != ("warmup_target", None):
            value = _arguments.number(name, value, _RANGES[name])
        super().__setattr__(name, value)


def _cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


@dataclasses.dataclass(eq=False)
class CosineDecay(_Checked):
    """A linear warm-up, if any, and then half a cosine from the peak down to a floor.

    Parameters
    ----------
    initial_learning_rate
        The rate at step 0. With no warm-up, it is the peak.
    decay_steps
        The length of the decay, which starts after the warm-up.
    alpha
        The floor, as a share of the peak.
    warmup_target, warmup_steps
        The peak, and the step at which the warm-up reaches it.

    Raises
    ------
    ValueError
        If there are `warmup_steps` but no `warmup_target`.

    Examples
    --------
    >>> schedule = CosineDecay(0.0, 100, warmup_target=0.5, warmup_steps=10)
    >>> [schedule(step) for step in (0, 5, 10, 60, 110)]
    [0.0, 0.25, 0.5, 0.25, 0.0]
    """

    initial_learning_rate: float
    decay_steps: float
    alpha: float = 0.0
    name: str | None = None
    warmup_target: float | None = None
    warmup_steps: float = 0

    def __post_init__(self) -> None:
        if self.warmup_steps and self.warmup_target is None:
            raise ValueError(
                f"got warmup_steps={self.warmup_steps:g} but no warmup_target: pass the peak rate "
                "as that, and the rate to start from as initial_learning_rate"
            )

    def __call__(self, step: int) -> float:
        first = self.initial_learning_rate
        peak = first if self.warmup_target is None else self.warmup_target
        if step < self.warmup_steps:
            return first + (peak - first) * step / self.warmup_steps
        progress = min((step - self.warmup_steps) / self.decay_steps, 1)
        return peak * ((1 - self.alpha) * _cosine(progress) + self.alpha)


@dataclasses.dataclass(eq=False)
class CosineDecayRestarts(_Checked):
    """Half a cosine from a peak down to a floor, over and over.

    Parameters
    ----------
    initial_learning_rate, first_decay_steps
        The peak and the length of the first period.
    t_mul
        Each period is this many times as long as the last. It is at least 1.
    m_mul
        Each peak is this many times as far above the floor as the last.
    alpha
        The floor, as a share of the first peak.
    """

    initial_learning_rate: float
    first_decay_steps: float
    t_mul: float = 2.0
    m_mul: float = 1.0
    alpha: float = 0.0
    name: str | None = None

    def _start(self, period: int) -> float:
        growth = self.t_mul
        lengths = period if growth == 1 else (growth**period - 1) / (growth - 1)
        return self.first_decay_steps * lengths

    def __call__(self, step: int) -> float:
        lengths, growth = step / self.first_decay_steps, self.t_mul
        period = round(lengths if growth == 1 else math.log(1 + lengths * (growth - 1), growth))
        # Rounding the logarithm down could miss a restart, as log(243, 3) is just below 5.
        period -= step < self._start(period)
        progress = (step - self._start(period)) / (self.first_decay_steps * growth**period)
        share = (1 - self.alpha) * self.m_mul**period * _cosine(progress) + self.alpha
        return self.initial_learning_rate * share


@dataclasses.dataclass(eq=False)
class _Periodic(_Checked):
    """The rate falls from `initial_learning_rate`, at a pace that `decay_rate` sets.

    Parameters
    ----------
    decay_steps
        The length of a period.
    staircase
        Count whole periods only, so that the rate falls in jumps.
    """

    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False
    name: str | None = None

    def _periods(self, step: int) -> float:
        return step // self.decay_steps if self.staircase else step / self.decay_steps


class ExponentialDecay(_Periodic):
    """``initial_learning_rate * decay_rate ** (step / decay_steps)``."""

    def __call__(self, step: int) -> float:
        return self.initial_learning_rate * math.pow(self.decay_rate, self._periods(step))


class InverseTimeDecay(_Periodic):
    """``initial_learning_rate / (1 + decay_rate * step / decay_steps)``."""

    def __call__(self, step: int) -> float:
        return self.initial_learning_rate / (1 + self.decay_rate * self._periods(step))


@dataclasses.dataclass(eq=False)
class PolynomialDecay(_Checked):
    """A fall from one rate to another, in proportion to ``(1 - step / decay_steps) ** power``.

    Parameters
    ----------
    initial_learning_rate, end_learning_rate
        The rates at step 0, and from `decay_steps` on.
    power
        At 1, the fall is linear.
    cycle
        Past `decay_steps`, use its next multiple in its place, so that the rate rises again.
    """

    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float = 0.0001
    power: float = 1.0
    cycle: bool = False
    name: str | None = None

    def __call__(self, step: int) -> float:
        periods = max(math.ceil(step / self.decay_steps), 1) if self.cycle else 1
        left = math.pow(max(1 - step / (periods * self.decay_steps), 0), self.power)
        return (self.initial_learning_rate - self.end_learning_rate) * left + self.end_learning_rate


@dataclasses.dataclass(eq=False)
class PiecewiseConstantDecay(LearningRateSchedule):
    """A constant rate between each two boundaries.

    Parameters
    ----------
    boundaries
        The last step of each rate but the final one.
    values
        The rates.

    Raises
    ------
    ValueError
        If the boundaries are out of order, or there is not one more value than boundaries.
    """

    boundaries: Sequence[float]
    values: Sequence[float]
    name: str | None = None

    def __post_init__(self) -> None:
        self.boundaries = [_arguments.number("a boundary", x, "[0, inf)") for x in self.boundaries]
        self.values = [_arguments.number("a rate", x, "[0, inf)") for x in self.values]
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                f"got {len(self.boundaries)} boundaries and {len(self.values)} values: give one "
                "value up to each boundary, and one for after the last"
            )
        if any(a > b for a, b in itertools.pairwise(self.boundaries)):
            raise ValueError(f"the boundaries must rise, got {self.boundaries!r:.60}: sort them")

    def __call__(self, step: int) -> float:
        return self.values[bisect.bisect_left(self.boundaries, step)]
