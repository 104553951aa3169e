"""`Optimizer`: the settings, state, clipping and weight decay that all update formulas share."""

import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from autocast import _arguments
from autocast._autodiff.gradients import variables_in
from autocast._autodiff.sums import accumulator_of
from autocast._numerics.formats import NDArray, is_floating
from autocast._variables.sparse import IndexedSlices
from autocast._variables.state import StateVariable
from autocast._variables.transactions import all_or_nothing, claiming
from autocast._variables.undoing import undoer
from autocast._variables.variable import Variable
from autocast.train import _updating
from autocast.train._base_optimizer import BaseOptimizer
from autocast.train._gradients import Gradient, Pairs, by_path, changed, is_finite, within_norm
from autocast.train._loss_scale import BaseLossScale
from autocast.train._slots import SlotTable, new_slots

LearningRate = float | Callable[[int], float]
Slots = dict[str, NDArray]
Check = Callable[[str, Any], Any]  # It takes a setting's name and value, and returns what to keep.

_CLIPS = ("clipvalue", "clipnorm", "global_clipnorm")


def within(interval: str) -> Check:
    return lambda name, value: _arguments.number(name, value, interval)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)


class Optimizer(BaseOptimizer):
    """Every optimizer takes these arguments. Each can also be set later, as an attribute.

    Parameters
    ----------
    learning_rate
        A number, or a function of the number of steps applied so far.
    weight_decay
        Each step also takes ``learning_rate * weight_decay`` of a variable off it.
    clipvalue, clipnorm, global_clipnorm
        At most one of these: a bound on each value, on each gradient's norm, or on the joint norm.
    rounding, seed
        A narrow variable is rounded up or down at random, so that updates far below its last digit
        still count on average, unless `rounding` is "nearest". The draws follow from `seed`,
        `iterations` and the values, so a run repeats.
    """

    _checks: ClassVar[dict[str, Check]] = {
        "weight_decay": lambda name, x: _arguments.number(name, x or 0, "[0, inf)"),
        "rounding": lambda name, x: _arguments.choice(name, x, ("nearest", "stochastic")),
        "seed": lambda name, x: _arguments.integer(name, x, 0),
        **dict.fromkeys(_CLIPS, lambda name, x: x if x is None else within("(0, inf]")(name, x)),
    }

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        weight_decay: float | None = None,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        rounding: str = "stochastic",
        seed: int = 0,
    ) -> None:
        self.rounding, self.seed, self.weight_decay = rounding, seed, weight_decay or 0.0
        self.clipvalue, self.clipnorm, self.global_clipnorm = clipvalue, clipnorm, global_clipnorm
        self._iterations = StateVariable(0, self._role("iterations"))
        self._own_rate = StateVariable(np.float64(0), self._role("learning_rate"))
        self._rate: Variable | Callable[[int], float]
        self.learning_rate = learning_rate
        # `load_weights` tells a resumed run from a new one by this.
        self._first_rate = "schedule" if callable(learning_rate) else repr(self.learning_rate)
        self._scaling = BaseLossScale()
        self._slots, self._undecayed = SlotTable(), SlotTable()
        self._undecayed_names: list[re.Pattern[str]] = []

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        if name in self._checks:
            value = self._checks[name](name, value)
            others = [k for k in _CLIPS if k != name and vars(self).get(k) is not None]
            if name in _CLIPS and value is not None and others:
                raise ValueError(
                    f"got {others[0]} and {name}, but there can be one way to clip: set the other "
                    "to None"
                )
        # A subclass of the user's may have settings of its own.
        elif kind.__module__.startswith("autocast.") and name[0] != "_" and not hasattr(kind, name):
            raise AttributeError(
                f"{kind.__name__} has no setting {name!r}, so it would do nothing: use one of "
                f"learning_rate, {', '.join(self._checks)}"
            )
        super().__setattr__(name, value)

    def _role(self, name: str) -> str:
        return f"{type(self).__name__}.{name}"

    def _slot_names(self) -> list[str]:
        """Name the arrays of state that each variable needs. They start at zero."""
        raise NotImplementedError

    def _descent(self, g: NDArray, slots: Slots, rate: float) -> NDArray:
        """Return what to subtract from a variable, and put new arrays in `slots`.

        It is made of ufuncs alone, so that it can be fused.
        With no slots, it must be zero wherever `g` is, so that it can be given a few rows.
        """
        raise NotImplementedError

    @property
    def iterations(self) -> int:
        """How many steps have been applied."""
        return int(self._iterations)

    @property
    def learning_rate(self) -> float:
        """The rate of the next step. It can be set, to a number or a schedule."""
        rate = self._rate(self.iterations) if callable(self._rate) else self._rate.numpy()
        return _arguments.number("learning_rate", rate, "[0, inf)")

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        if not (callable(rate) or isinstance(rate, Variable)):
            self._rate = self._own_rate.assign(_arguments.number("learning_rate", rate, "[0, inf)"))
        else:
            self._rate = rate

    lr = learning_rate  # Keras 2's other name

    @property
    def _rate_variable(self) -> Variable:
        """The variable that holds the rate. Under a schedule it is written, but never read."""
        return self._own_rate if callable(self._rate) else self._rate

    @property
    def variables(self) -> list[Variable]:
        """The count of steps, and the slots made so far. For a checkpoint, use `state`."""
        return [self._iterations, *(x for _, slots in self._slots for x in slots.values())]

    def state(self, variables: Any) -> dict[str, Any]:
        """Return a nest of all that resuming needs, for `autocast.save` and `autocast.restore`.

        It has the counts, the learning rate, the loss scale, and each variable's slots under that
        variable's path, so their order makes no difference. Slots that are missing are made.

        Parameters
        ----------
        variables
            The nest of variables that the optimizer trains.

        Examples
        --------
        >>> params = autocast.as_variables({"dense": {"w": np.ones(2)}})
        >>> autocast.train.SGD(momentum=0.9).state(params)["SGD"]["velocity"]["dense.w"].numpy()
        array([0., 0.], dtype=float32)
        """
        named = {
            k: v for k, v in by_path(variables).items() if is_floating(v.dtype) and v.trainable
        }
        self.build(list(named.values()))
        self._note_scheduled(self.learning_rate)
        own: dict[str, Any] = {"iterations": self._iterations, "learning_rate": self._rate_variable}
        for name in self._slot_names():
            own[name] = {path: self._slots.get(v)[name] for path, v in named.items()}
        return {type(self).__name__: own, "loss_scale": self._scaling._progress()}

    def build(self, variables: Any) -> None:
        """Make the state for a nest of variables now, and not at their first step."""
        floats = [variable for variable in variables_in(variables) if is_floating(variable.dtype)]
        claiming([self._iterations], lambda: self._build(floats), writes=True)

    def _build(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            slots = self._slots.get(variable)
            if missing := [name for name in self._slot_names() if name not in slots]:
                self._slots.put(variable, slots | new_slots(type(self).__name__, variable, missing))

    def _note_scheduled(self, rate: float) -> None:
        if callable(self._rate):
            self._own_rate.assign(rate)

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] = (), var_names: Iterable[str] = ()
    ) -> None:
        """Leave out of `weight_decay` these variables, and those whose names match a pattern."""
        names = [var_names] if isinstance(var_names, str) else var_names or ()
        is_nest = var_list is None or isinstance(var_list, dict | Variable)
        variables = variables_in([var_list] if is_nest else list(var_list))
        self._undecayed_names = [re.compile(name) for name in names]
        self._undecayed = SlotTable()
        for variable in variables:
            self._undecayed.put(variable, {})

    def _settings(self) -> str:
        settings = {name: getattr(self, name) for name in self._checks}
        return (
            f"step {self.iterations} at rate {self.learning_rate} and scale "
            f"{self._scaling._scale} with {settings}"
        )

    def _clipped(self, gradients: list[Gradient]) -> list[Gradient]:
        if (limit := self.clipvalue) is not None:
            return [changed(g, lambda x: np.clip(x, -limit, limit)) for g in gradients]
        if self.clipnorm is not None:
            return [within_norm([gradient], self.clipnorm)[0] for gradient in gradients]
        if self.global_clipnorm is not None:
            return within_norm(gradients, self.global_clipnorm)
        return gradients

    def _decays(self, variable: Variable) -> bool:
        return bool(self.weight_decay) and not (
            variable in self._undecayed
            or any(pattern.search(variable.name) for pattern in self._undecayed_names)
        )

    def _proposal(self, variable: Variable, gradient: Gradient, rate: float) -> _updating.Proposal:
        names, slots, decays = self._slot_names(), self._slots.get(variable), self._decays(variable)

        def formula(g: NDArray, w: NDArray, *state: NDArray) -> list[NDArray]:
            values = dict(zip(names, state, strict=True))
            descent = self._descent(g, values, rate)
            if decays:
                # The bounds keep an infinite entry, as of a mask, from becoming inf - inf.
                bounded = np.minimum(np.maximum(w, -largest), largest)
                descent = descent + bounded * (rate * self.weight_decay)
            return [descent, *values.values()]

        dtype = accumulator_of(variable.dtype)
        largest = float(np.finfo(dtype).max)
        state = [
            slots[name].read_value() if name in slots else np.zeros(variable.shape, dtype)
            for name in names
        ]
        if isinstance(gradient, IndexedSlices) and (names or decays):
            gradient = np.asarray(gradient)
        seeds = [self.seed, self.iterations] if self.rounding == "stochastic" else None
        return _updating.propose(variable, gradient, state, formula, seeds)

    def _update(self, pairs: Pairs) -> Variable | None:
        rate, given = self.learning_rate, [pair for pair in pairs if pair[0] is not None]
        for gradient, variable in given:
            if not is_finite(gradient):  # This comes first, because clipping would hide it.
                return variable
        variables = [variable for _, variable in given]
        gradients = self._clipped([gradient for gradient, _ in given])
        with all_or_nothing(variables) as undo:
            proposals = []
            for variable, gradient in zip(variables, gradients, strict=True):
                proposals.append(self._proposal(variable, gradient, rate))
                if not proposals[-1].is_finite:
                    return variable
            for proposal in proposals:
                undo.callback(undoer(proposal.variable, proposal.rows))
                proposal.write()
            if (culprit := _updating.constrain(proposals, undo)) is not None:
                undo.close()
                return culprit
            # Variables with no gradient get slots too, so that `variables` has a fixed order.
            self._build(variable for _, variable in pairs if is_floating(variable.dtype))
            for variable, proposal in zip(variables, proposals, strict=True):
                for name, value in zip(self._slot_names(), proposal.state, strict=True):
                    self._slots.get(variable)[name]._replace(value)
            self._iterations.assign_add(1)
            self._note_scheduled(rate)
        return None
