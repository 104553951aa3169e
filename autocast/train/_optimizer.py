"""`Optimizer`: the state, clipping, weight decay and rounding that all update formulas share."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._autodiff.gradients import key_of, variables_in
from autocast._autodiff.sums import accumulator_of
from autocast._context import setting
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import NARROW, NDArray, is_floating
from autocast._variables.sparse import IndexedSlices
from autocast._variables.variable import Reference, Variable
from autocast._variables.wrapper import is_plain
from autocast.distribute._strategy_variables import WRITES_IN_SYNC
from autocast.train._base_optimizer import BaseOptimizer, state_variable
from autocast.train._gradients import Gradient, Pairs, changed, in_one_pass, within_norm

LearningRate = float | Callable[[int], float]
Slots = dict[str, NDArray]


class Optimizer(BaseOptimizer):
    """Every optimizer takes these arguments.

    Parameters
    ----------
    learning_rate
        A number, or a function of the number of steps applied so far.
    weight_decay
        Each step also takes ``learning_rate * weight_decay`` of a variable off it.
    clipvalue, clipnorm, global_clipnorm
        At most one of these: a bound on each value, on each gradient's norm, or on the joint norm.
    rounding, seed
        With "stochastic", a narrow variable is rounded up or down at random, so that updates far
        below its last digit still count on average. The draws follow from `seed` and `iterations`.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        weight_decay: float | None = None,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
    ) -> None:
        self.rounding = _arguments.choice("rounding", rounding, ("nearest", "stochastic"))
        self.seed = _arguments.integer("seed", seed, 0)
        clips = {"clipvalue": clipvalue, "clipnorm": clipnorm, "global_clipnorm": global_clipnorm}
        given = {k: _arguments.number(k, x, "(0, inf]") for k, x in clips.items() if x is not None}
        if len(given) > 1:
            raise ValueError(f"got {' and '.join(given)}: give one way to clip")
        self.clipvalue, self.clipnorm, self.global_clipnorm = map(given.get, clips)
        self.weight_decay = _arguments.number("weight_decay", weight_decay or 0, "[0, inf)")
        self.learning_rate = learning_rate
        self._iterations = state_variable(np.int64(0), "iterations")
        self._slots: dict[Reference, dict[str, Variable]] = {}
        self._undecayed: set[Reference] = set()
        self._undecayed_names: list[str] = []
        self._wrapper: Any = None  # A LossScaleOptimizer sets this when it wraps the optimizer.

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
        rate = self._rate(self.iterations) if callable(self._rate) else self._rate
        return _arguments.number("learning_rate", rate, "[0, inf)")

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        fixed = not (callable(rate) or isinstance(rate, Variable))
        self._rate = _arguments.number("learning_rate", rate, "[0, inf)") if fixed else rate

    lr = learning_rate  # Keras 2's other name

    @property
    def variables(self) -> list[Variable]:
        """All state, for `autocast.save`. To `restore` it into a new optimizer, `build` first."""
        return [self._iterations, *(x for slots in self._slots.values() for x in slots.values())]

    def build(self, variables: Any) -> None:
        """Make the state for a nest of variables now, and not at their first step."""
        for variable in variables_in(variables):
            if is_floating(variable.dtype):
                self._slots_of(variable)

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] = (), var_names: Iterable[str] = ()
    ) -> None:
        """Leave out of `weight_decay` these variables, and those whose names match a pattern."""
        self._undecayed = set(map(key_of, variables_in(list(var_list or ()))))
        self._undecayed_names = [var_names] if isinstance(var_names, str) else [*(var_names or ())]

    def _new_slots(self, variable: Variable, names: Iterable[str]) -> dict[str, Variable]:
        zeros = np.zeros(variable.shape, accumulator_of(variable.dtype))
        return {name: state_variable(zeros, f"{variable.name}.{name}") for name in names}

    def _slots_of(self, variable: Variable) -> dict[str, Variable]:
        slots = self._slots.setdefault(key_of(variable), {})
        if missing := [name for name in self._slot_names() if name not in slots]:
            slots |= self._new_slots(variable, missing)
        return {name: slots[name] for name in self._slot_names()}

    def _settings(self) -> str:
        numbers = {
            k: x for k, x in vars(self).items() if k[0] != "_" and isinstance(x, int | float | str)
        }
        return f"step {self.iterations} at rate {self.learning_rate} with {numbers}"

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
            key_of(variable) in self._undecayed
            or any(re.search(pattern, variable.name) for pattern in self._undecayed_names)
        )

    def _subtract(self, variable: Variable, descent: Any, place: int) -> None:
        is_sparse = isinstance(descent, IndexedSlices)
        if self.rounding == "nearest" or dtype_of(variable).type not in NARROW:
            (variable.scatter_sub if is_sparse else variable.assign_sub)(descent)
            return
        old = variable[descent.indices] if is_sparse else variable.read_value()
        rng = np.random.default_rng([self.seed, self.iterations, place])

        def rounded(step: NDArray) -> Any:
            return cast(widen(old) - step, variable.dtype, rounding="stochastic", rng=rng)

        (variable.scatter_update if is_sparse else variable.assign)(changed(descent, rounded))

    def _update(self, variable: Variable, gradient: Gradient, rate: float, place: int) -> None:
        slots, decays = self._slots_of(variable), self._decays(variable)
        if isinstance(gradient, IndexedSlices) and not slots and not decays:
            self._subtract(variable, changed(gradient, lambda x: self._descent(x, {}, rate)), place)
            return
        state, new_state = [slot.read_value() for slot in slots.values()], []
        # Only a plain, wide variable can take the formula's result as it is. A subclass may
        # override `assign_sub`, and a narrow variable may need stochastic rounding.
        is_direct = is_plain(variable) and dtype_of(variable).type not in NARROW

        def formula(g: NDArray, w: NDArray, *state: NDArray) -> list[NDArray]:
            values = dict(zip(slots, state, strict=True))
            descent = self._descent(g, values, rate)
            if decays:
                descent = descent + w * (rate * self.weight_decay)
            return [w - descent if is_direct else descent, *values.values()]

        def advance(w: Any) -> NDArray:
            result, *rest = in_one_pass(formula, [np.asarray(gradient), w, *state], len(state) + 1)
            new_state.extend(rest)
            return result

        if is_direct:
            variable._replace(advance)
        else:
            self._subtract(variable, advance(variable.read_value() if decays else 0), place)
        for slot, value in zip(slots.values(), new_state, strict=True):
            slot._replace(lambda _, value=value: value)  # type: ignore[misc]

    def _step(self, pairs: Pairs) -> bool:
        rate = self.learning_rate
        # Variables with no gradient get state too, so that `variables` always has the same order.
        self.build([variable for _, variable in pairs])
        pairs = [pair for pair in pairs if pair[0] is not None]
        variables = [variable for _, variable in pairs]
        with np.errstate(all="ignore"):  # An error here would leave the step half applied.
            gradients = self._clipped([gradient for gradient, _ in pairs])
            for place, (variable, gradient) in enumerate(zip(variables, gradients, strict=True)):
                self._update(variable, gradient, rate, place)
        self._iterations.assign_add(1)
        # A constraint may give each process a different result, so these writes are compared.
        with setting(WRITES_IN_SYNC, None):
            for variable in variables:
                if variable.constraint is not None:
                    variable.assign(variable.constraint(widen(variable.numpy())))
        return True
