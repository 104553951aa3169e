"""The optimizer's part of the file of `Model.save_weights`."""

import json
from typing import Any

from autocast import _arguments
from autocast._checkpoint.model_files import Checkpoint
from autocast._checkpoint.reading import read_into
from autocast._interrupts import uninterrupted
from autocast._numerics.formats import NDArray
from autocast._variables.state import StateVariable
from autocast._variables.transactions import assign_together, claiming
from autocast._variables.variable import Variable
from autocast.train._loss_scale import BaseLossScale
from autocast.train._optimizer import Optimizer, Plateau
from autocast.train._scaled_optimizer import LossScaleOptimizer, inner
from autocast.train._slots import filled, new_slots

_SKIPS = ("skipped_steps", "skipped_at_floor")


def _described(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__}({', '.join(optimizer._initial())})"


def contents(
    outer: Any, weights: dict[str, Variable], prefix: str
) -> tuple[dict[str, Variable], dict[str, str]]:
    """Return an optimizer's variables by their names in the file, and its metadata.

    All names start with `prefix`, which is empty for the optimizer that was compiled.
    """
    optimizer, scale = inner(outer), outer._scaling
    variables: dict[str, Variable] = {"optimizer.iterations": optimizer._iterations}
    for path, weight in weights.items():
        if weight in optimizer._slots:
            optimizer._build([weight])  # A setting may have changed since its last step.
            slots = optimizer._slots.get(weight)
            variables |= {f"optimizer.{x}.{path}": slots[x] for x in optimizer._initial()}
    metadata = {"optimizer": _described(optimizer)}
    if not callable(optimizer._rate):
        metadata["learning_rate"] = repr(optimizer.learning_rate)
        if optimizer._first_rate != metadata["learning_rate"]:
            metadata["first_learning_rate"] = optimizer._first_rate
    if optimizer._plateaus:
        metadata["plateaus"] = json.dumps(optimizer._plateaus)
    # `compile` does not wrap the other optimizers, whose scale is the one that `minimize` finds.
    if prefix or isinstance(outer, LossScaleOptimizer):
        metadata["loss_scale"] = "dynamic" if scale.dynamic else "fixed"
    names = scale._state if "loss_scale" in metadata else _SKIPS
    variables |= {f"loss_scale.{x}": scale._state[x] for x in names}
    return _prefixed(prefix, variables), _prefixed(prefix, metadata)


def _prefixed(prefix: str, items: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: x for name, x in items.items()}


def _plateaus_in(text: str) -> dict[str, Plateau]:
    try:
        return {
            key: Plateau(float(best), *(_arguments.integer("a count", n, 0) for n in counts))
            for key, (best, *counts) in json.loads(text).items()
        }
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError):
        raise ValueError(
            f"its state of ReduceLROnPlateau or EarlyStopping is {text!r:.60}"
        ) from None


class SavedOptimizer:
    """The state in a file, read and checked, which can wait for a model to be compiled."""

    def __init__(
        self, file: Checkpoint, path: Any, weights: dict[str, Variable], prefix: str
    ) -> None:
        def note(name: str) -> str | None:
            return file.metadata.get(prefix + name)

        self._path, self._prefix, self._description = path, prefix, note("optimizer")
        if self._description is None:
            raise ValueError(
                f"'{path}' has no optimizer state: save it with include_optimizer=True, or load it "
                "without that"
            )
        rate, self._rate = note("learning_rate"), None
        self._first_rate = note("first_learning_rate") or rate or "schedule"
        try:
            self._plateaus = _plateaus_in(note("plateaus") or "{}")
            if rate is not None:
                self._rate = _arguments.number("its learning rate", float(rate), "[0, inf)")
        except ValueError as error:
            raise ValueError(f"'{path}' is damaged: {error}") from None
        kind, _, listed = self._description.removesuffix(")").partition("(")
        names = listed.split(", ") if listed else []
        self._iterations, self._scale = StateVariable(0, "iterations"), BaseLossScale()._state
        if note("loss_scale") != "dynamic":  # A fixed scale is no progress.
            saved = [x for x in _SKIPS if f"{prefix}loss_scale.{x}" in file.files]
            self._scale = {x: self._scale[x] for x in saved}
        variables: dict[str, Variable] = {"optimizer.iterations": self._iterations}
        variables |= {f"loss_scale.{name}": x for name, x in self._scale.items()}
        self._slots = []
        for name, weight in weights.items():
            is_saved = any(f"{prefix}optimizer.{slot}.{name}" in file.files for slot in names)
            slots = new_slots(kind, weight, dict.fromkeys(names if is_saved else (), 0))
            variables |= {f"optimizer.{slot}.{name}": x for slot, x in slots.items()}
            self._slots.append((weight, slots))
        try:
            assign_together(read_into(file, path, _prefixed(prefix, variables), partial=True))
        except ValueError as error:
            raise ValueError(
                f"the optimizer's state in '{path}' is damaged, or of another model: pass "
                f"include_optimizer=False to load the weights alone ({error})"
            ) from None

    def fits(self, optimizer: Any) -> bool:
        return optimizer is not None and self._description == _described(inner(optimizer))

    def require_fit(self, optimizer: Any) -> None:
        if not self.fits(optimizer):
            own = None if optimizer is None else _described(inner(optimizer))
            place = self._prefix and f" for {self._prefix.partition('.')[2][:-1]!r:.60}"
            raise ValueError(
                f"'{self._path}' has the optimizer state {self._description!r:.80}{place}, but the "
                f"model has {own!r}: compile it alike, or pass include_optimizer=False to "
                "load_weights"
            )

    def restore(
        self, outer: Any, others: list[tuple[Variable, NDArray]], keeps_new_rate: bool = False
    ) -> None:
        """Give the state to an optimizer, and assign `others` with it: all of it, or none.

        The slots of other models' weights stay. So does a schedule, and any rate if it
        `keeps_new_rate`, unless the saved run began alike, and so is being resumed.
        """
        self.require_fit(outer)
        optimizer, scale = inner(outer), outer._scaling._progress()
        pairs: list[tuple[Variable, Any]] = [(optimizer._iterations, self._iterations.numpy())]
        pairs += [(scale[name], x.numpy()) for name, x in self._scale.items() if name in scale]
        is_new = optimizer._first_rate != self._first_rate
        if keeps_new_rate and not callable(optimizer._rate):  # It may have been set since.
            is_new |= repr(optimizer.learning_rate) not in (self._first_rate, repr(self._rate))
        stays = is_new and (keeps_new_rate or callable(optimizer._rate))
        if sets_rate := self._rate is not None and not stays:
            pairs.append((optimizer._rate_variable, self._rate))
        # Slots that exist are filled, since the user may hold them from `state`.
        adopted, initial = [], optimizer._initial()
        for weight, saved in self._slots:
            own = optimizer._slots.get(weight)
            for name, x in own.items():
                pairs.append((x, saved.get(name, filled(weight, initial.get(name, 0)))))
            if saved:
                adopted.append((weight, saved | own))

        def assign() -> None:
            with uninterrupted():
                assign_together([*others, *pairs])
                for weight, slots in adopted:
                    optimizer._slots.put(weight, slots)
                optimizer._plateaus = dict(self._plateaus) if sets_rate or not is_new else {}
                if sets_rate:
                    optimizer._rate = optimizer._rate_variable
                    optimizer._first_rate = self._first_rate

        claiming([optimizer._iterations, *(w for w, _ in self._slots)], assign, writes=True)
