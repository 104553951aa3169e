"""`Optimizer`: the settings, state, clipping and weight decay that all update formulas share."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._autodiff.gradients import variables_in
from autocast._autodiff.sums import accumulator_of
from autocast._nest import Nest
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
from autocast.train._slots import SlotTable, filled, new_slots

LearningRate = float | Callable[[int], float] | Variable
Slots = dict[str, NDArray]
Check = Callable[[str, Any], Any]  # It takes a setting's name and value, and returns what to keep.

_CLIPS = ("clipvalue", "clipnorm", "global_clipnorm")

# The built-in `compute_step` functions. They are made of ufuncs alone, and so can be fused. With no
# slots they are zero wherever the gradient is, and so can be given a few rows.
BUILT_IN_FORMULAS: list[object] = []


def within(interval: str) -> Check:
    return lambda name, value: _arguments.number(name, value, interval)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)


class Plateau(NamedTuple):
    """What a callback that waits for an improvement has seen. It is saved with the optimizer."""

    best: float
    wait: int
    epochs: int  # the cooldown of a `ReduceLROnPlateau`, or the best epoch of an `EarlyStopping`


class CommonOptions(TypedDict, total=False):
    clipvalue: float | None
    clipnorm: float | None
    global_clipnorm: float | None
    rounding: Literal["stochastic", "nearest"]
    seed: int


class Options(CommonOptions, total=False):
    """The keywords of `Optimizer`. `AdamW` names `weight_decay` itself."""

    weight_decay: float | None


class Optimizer(BaseOptimizer):
    """The base class of the optimizers. A subclass writes `compute_step` and `initial_slots`.

    The base adds clipping, weight decay, constraints, loss scaling, the skipping of steps that are
    not finite, the sum over replicas, and `state`. A variable that is not trainable is left alone.
    All wrappers of a variable share its slots, which are freed with it. While a step runs, the old
    weights and slots are held beside the new. A sparse gradient gives the step of its dense form;
    only `SGD` with no momentum or decay takes it in O(rows).

    Each argument can also be set later, as an attribute, and is checked then.

    Parameters
    ----------
    learning_rate
        A number, a variable, or a function of `iterations`, such as one of `schedules`.
    weight_decay
        Each step also takes ``learning_rate * weight_decay`` of a variable off it.
    clipvalue, clipnorm, global_clipnorm
        A bound on each value, on each gradient's norm, or on the joint norm of all gradients.
    rounding, seed
        A narrow variable is rounded up or down at random, so that updates far below its last digit
        still count on average, unless `rounding` is "nearest". The draws follow from `seed`,
        `iterations` and the values, so a run repeats, resumes and agrees across ranks.

    Raises
    ------
    ValueError
        If a setting is out of its range, or there is more than one way to clip.

    Examples
    --------
    >>> class Adagrad(Optimizer):
    ...     def initial_slots(self):
    ...         return {"total": 7.0}
    ...
    ...     def compute_step(self, gradient, weight, slots, learning_rate):
    ...         slots["total"] += gradient**2
    ...         return learning_rate * gradient / np.sqrt(slots["total"])
    >>> w = autocast.Variable([1.0])
    >>> Adagrad(1.0).minimize(lambda: 3 * w.sum(), w), w.numpy()
    (True, array([0.25], dtype=float32))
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
        rounding: Literal["stochastic", "nearest"] = "stochastic",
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
        self._plateaus: dict[str, Plateau] = {}
        self._scaling = BaseLossScale()
        self._slots, self._undecayed = SlotTable(), SlotTable()
        self._undecayed_names: list[re.Pattern[str]] = []

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "update_step" in vars(cls):
            raise TypeError(
                f"{cls.__name__}.update_step would not be called, since a step that writes to its "
                "variable could not be skipped: define compute_step, which returns what to subtract"
            )

    if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

        def __getattr__(self, name):
            if name in ("_iterations", "_own_rate", "_rate", "_scaling", "_slots"):
                raise RuntimeError(
                    f"{type(self).__name__}.__init__ must call super().__init__(learning_rate) "
                    "first"
                )
            return super().__getattribute__(name)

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

    def initial_slots(self) -> Mapping[str, float]:
        """Name the arrays of state that each variable needs. By default there are none.

        Returns
        -------
        The number that each slot is filled with at first, by its name. A slot has its variable's
        shape. A name is an identifier other than "iterations" and "learning_rate".
        """
        return {}

    def compute_step(
        self, gradient: NDArray, weight: NDArray, slots: dict[str, NDArray], learning_rate: float
    ) -> npt.ArrayLike:
        """Compute one variable's step, with any NumPy code.

        The step may yet be skipped, so keep all state in `slots`. `iterations` does not count it.

        Parameters
        ----------
        gradient
            It is dense, finite, unscaled, summed over the replicas and clipped. Like the other
            arrays, it is float32, or float64 for a float64 variable.
        weight
            The whole master, read-only, before any weight decay.
        slots
            The variable's state. Replace its arrays, or change them in place.
        learning_rate
            The rate of this step.

        Returns
        -------
        What to subtract from `weight`, in its shape.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define compute_step(gradient, weight, slots, "
            "learning_rate), which returns what to subtract from the weight"
        )

    def _initial(self) -> dict[str, float]:
        """Return `initial_slots`, checked. The names become keys of `state` and of files."""
        slots, hook = self.initial_slots(), self._role("initial_slots")
        if not isinstance(slots, Mapping):
            raise TypeError(f"{hook} must return a dict such as {{'mean': 0}}, got {slots!r:.60}")
        for name in slots:
            is_identifier = isinstance(name, str) and name.isidentifier()
            if not is_identifier or name in ("iterations", "learning_rate"):
                raise ValueError(
                    f"{hook} names a slot {name!r:.60}: use an identifier other than 'iterations' "
                    "and 'learning_rate'"
                )
        return {k: _arguments.number(f"the slot {k!r} of {hook}", x) for k, x in slots.items()}

    def _users_step(self, g: NDArray, w: NDArray, slots: Slots, rate: float) -> NDArray:
        """Call a subclass's `compute_step`, which may write to its arrays, keep them, or err."""
        own = {name: np.array(x) for name, x in slots.items()}
        step = self.compute_step(np.array(g), np.broadcast_to(w, w.shape), own, rate)
        hook = self._role("compute_step")
        if own.keys() != slots.keys():
            raise ValueError(
                f"{hook} left the slots {list(own)}, but initial_slots names {list(slots)}: name "
                "each one there, and remove none"
            )

        def checked(what: str, x: Any) -> NDArray:
            if x is None or np.shape(x) != w.shape:
                found = None if x is None else f"shape {np.shape(x)}"
                raise ValueError(
                    f"{hook} gave {found} as {what}: give an array of the weight's shape, {w.shape}"
                )
            return np.array(x, w.dtype)

        slots.update({name: checked(f"the slot {name!r}", x) for name, x in own.items()})
        return checked("the step", step)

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
        """The count of steps, and the slots made so far.

        The list can be saved, and restored after `build`. But it lacks the learning rate, and the
        scale that `minimize` finds, so prefer `state`. Keep the weights in the same nest, or
        restore them first, so that each gets its own slots.
        """
        return [self._iterations, *(x for _, slots in self._slots for x in slots.values())]

    def state(self, variables: Nest) -> dict[str, Any]:
        """Return a nest of all that resuming needs, for `autocast.save` and `autocast.restore`.

        It has the counts, the learning rate, the loss scale, and each variable's slots under that
        variable's path, so their order makes no difference. Slots that are missing are made.

        Parameters
        ----------
        variables
            The nest of variables that the optimizer trains.

        Returns
        -------
        The optimizer's own variables, not copies. Restoring the state of another kind of optimizer
        into them is a ValueError.

        Raises
        ------
        ValueError
            If two variables have the same dotted path.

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
        for name in self._initial():
            own[name] = {path: self._slots.get(v)[name] for path, v in named.items()}
        return {type(self).__name__: own, "loss_scale": self._scaling._progress()}

    def build(self, variables: Nest) -> None:
        """Make slots now, and not at the first step.

        Parameters
        ----------
        variables
            A nest. Those that have their slots, or are not floats, are passed over.
        """
        floats = [variable for variable in variables_in(variables) if is_floating(variable.dtype)]
        claiming([self._iterations], lambda: self._build(floats), writes=True)

    def _build(self, variables: Iterable[Variable]) -> None:
        initial = self._initial()
        for variable in variables:
            slots = self._slots.get(variable)
            if missing := {name: x for name, x in initial.items() if name not in slots}:
                self._slots.put(variable, slots | new_slots(type(self).__name__, variable, missing))

    def _note_scheduled(self, rate: float) -> None:
        if callable(self._rate):
            self._own_rate.assign(rate)

    def exclude_from_weight_decay(
        self, var_list: Nest = (), var_names: Iterable[str] | None = ()
    ) -> None:
        """Choose the variables that `weight_decay` spares, in place of any chosen before.

        Parameters
        ----------
        var_list
            A nest of variables.
        var_names
            Regular expressions, which are searched for in each variable's name.
        """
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

    def _proposal(
        self, variable: Variable, gradient: Gradient, rate: float, initial: dict[str, float]
    ) -> _updating.Proposal:
        slots, decays = self._slots.get(variable), self._decays(variable)
        is_ours = getattr(self.compute_step, "__func__", None) in BUILT_IN_FORMULAS
        compute: Callable[..., Any] = self.compute_step if is_ours else self._users_step

        def formula(g: NDArray, w: NDArray, *state: NDArray) -> list[NDArray]:
            values = dict(zip(initial, state, strict=True))
            descent = compute(g, w, values, rate)
            if decays:
                # The bounds keep an infinite entry, as of a mask, from becoming inf - inf.
                bounded = np.minimum(np.maximum(w, -largest), largest)
                descent = descent + bounded * (rate * self.weight_decay)
            return [descent, *values.values()]

        largest = float(np.finfo(accumulator_of(variable.dtype)).max)
        state = [
            slots[name].read_value() if name in slots else filled(variable, value)
            for name, value in initial.items()
        ]
        if isinstance(gradient, IndexedSlices) and (initial or decays or not is_ours):
            gradient = np.asarray(gradient)
        seeds = [self.seed, self.iterations] if self.rounding == "stochastic" else None
        return _updating.propose(variable, gradient, state, formula, seeds, is_ours)

    def _update(self, pairs: Pairs) -> Variable | None:
        rate, given = self.learning_rate, [pair for pair in pairs if pair[0] is not None]
        for gradient, variable in given:
            if not is_finite(gradient):  # This comes first, because clipping would hide it.
                return variable
        variables, initial = [variable for _, variable in given], self._initial()
        gradients = self._clipped([gradient for gradient, _ in given])
        with all_or_nothing(variables) as undo:
            proposals = []
            for variable, gradient in zip(variables, gradients, strict=True):
                proposals.append(self._proposal(variable, gradient, rate, initial))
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
                for name, value in zip(initial, proposal.state, strict=True):
                    self._slots.get(variable)[name]._replace(value)
            self._iterations.assign_add(1)
            self._note_scheduled(rate)
        return None
