"""The file of `Model.save_weights`. docs/files.md describes its format."""

import contextlib
import os
from typing import Any

from autocast import _arguments
from autocast._autodiff.gradients import key_of
from autocast._checkpoint import model_files
from autocast._checkpoint.reading import read_into
from autocast._checkpoint.writing import save
from autocast._interrupts import uninterrupted
from autocast._variables.undoing import assign_together
from autocast._variables.variable import Variable
from autocast.layers._layer import Layer
from autocast.layers._random import RandomStream
from autocast.train._optimizer import Optimizer
from autocast.train._scaled_optimizer import LossScaleOptimizer

VERSION = 1
_VERSION_KEY = "autocast_weights_version"


def _weights(model: Layer) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for path, variable, _ in model._entries():
        if found.setdefault(path, variable) is not variable:
            raise ValueError(f"two weights of {model.name!r} have the path {path!r}: rename one")
    return found


def _progress(model: Any, optimizer: Optimizer) -> dict[str, Variable]:
    """Return the counters that every run has, by their names in the file."""
    streams = {
        f"random.{prefix}{path}": stream.state
        for prefix, layer in model._walk()
        for path, stream in layer._members(RandomStream)
    }
    return streams | {
        "optimizer.iterations": optimizer._iterations,
        "data.passes": model._shuffler.passes,
    }


def _optimizers(model: Any) -> tuple[Optimizer, dict[str, Variable]]:
    """Return the inner optimizer, and the state of any loss scale by its names in the file."""
    if isinstance(outer := model.optimizer, LossScaleOptimizer):
        return outer.inner_optimizer, {f"loss_scale.{k}": x for k, x in outer._state.items()}
    return outer, {}


def _describe_optimizer(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__}({', '.join(optimizer._slot_names())})"


def write(model: Any, path: str | os.PathLike[str], include_optimizer: bool) -> None:
    weights = _weights(model)
    arrays: dict[str, Any] = {f"weights.{name}": variable for name, variable in weights.items()}
    for prefix, layer in model._walk():
        arrays |= {f"tables.{prefix}{name}": table for name, table in layer._tables().items()}
    metadata = {_VERSION_KEY: str(VERSION)}
    if include_optimizer:
        optimizer, scale = _optimizers(model)
        arrays |= _progress(model, optimizer) | scale
        for name, variable in weights.items():
            if key_of(variable) in optimizer._slots:
                slots = optimizer._slots_of(variable)
                arrays |= {f"optimizer.{slot}.{name}": x for slot, x in slots.items()}
        metadata["optimizer"] = _describe_optimizer(optimizer)
        if not callable(optimizer._rate):
            metadata["learning_rate"] = repr(optimizer.learning_rate)
        if scale:
            metadata["loss_scale"] = "dynamic" if model.optimizer.dynamic else "fixed"
    save(path, arrays, metadata=metadata)


def _check_version(path: Any, metadata: dict[str, str]) -> None:
    if _VERSION_KEY not in metadata:
        raise ValueError(
            f"'{path}' was not written by save_weights: read it with autocast.load, and pass its "
            "arrays to set_weights"
        )
    if metadata[_VERSION_KEY] != str(VERSION):
        raise ValueError(
            f"'{path}' has format version {metadata[_VERSION_KEY]!r:.20}, and this autocast reads "
            f"version {VERSION}: upgrade autocast"
        )


class _TrainingState:
    """The variables that a file's training state goes to, and what else changes with them."""

    def __init__(self, model: Any, file: model_files.Checkpoint, path: Any) -> None:
        self._optimizer, scale = optimizer, _ = _optimizers(model)
        saved, own = file.metadata.get("optimizer"), _describe_optimizer(optimizer)
        if saved != own:
            raise ValueError(
                f"'{path}' has the optimizer state {saved!r:.80}, but the "
                f"model has {own!r}: compile it alike, or pass include_optimizer=False"
            )
        self.variables = {
            name: variable
            for name, variable in _progress(model, optimizer).items()
            if name in file.files or not name.startswith("random.")  # a layer may have been added
        }
        if scale and file.metadata.get("loss_scale") == "dynamic" and model.optimizer.dynamic:
            self.variables |= scale
        elif scale and "loss_scale" in file.metadata:  # a fixed scale is a setting, not progress
            self.variables["loss_scale.skipped_steps"] = scale["loss_scale.skipped_steps"]
        self._slots, names = {}, optimizer._slot_names()
        for name, variable in _weights(model).items():
            if any(f"optimizer.{slot}.{name}" in file.files for slot in names):
                slots = self._slots[key_of(variable)] = optimizer._new_slots(variable, names)
                self.variables |= {f"optimizer.{slot}.{name}": x for slot, x in slots.items()}
        self._rate = None
        if "learning_rate" in file.metadata:
            try:
                rate = float(file.metadata["learning_rate"])
            except ValueError as error:
                raise ValueError(f"'{path}' is damaged: {error}") from None
            self._rate = _arguments.number(f"the learning rate in '{path}'", rate, "[0, inf)")

    def finish(self) -> None:
        optimizer = self._optimizer
        optimizer._slots = self._slots
        if self._rate is not None and isinstance(optimizer._rate, Variable):
            optimizer._rate.assign(self._rate)
        elif self._rate is not None:
            optimizer.learning_rate = self._rate


def _check_counters(path: Any, named: dict[str, Any]) -> None:
    for name, value in named.items():
        positive = name in ("loss_scale.scale", "loss_scale.min_scale", "loss_scale.growth_steps")
        is_counter = name.startswith(("loss_scale.", "random.", "data.", "optimizer.iterations"))
        if (
            is_counter
            and not ((value > 0 if positive else value >= 0) & (value < float("inf"))).all()
        ):
            raise ValueError(f"'{path}' is damaged: its {name!r} is {value}")


def _read_tables(
    model: Any, file: model_files.Checkpoint, path: Any, undo: contextlib.ExitStack
) -> None:
    owners = {f"tables.{prefix}": layer for prefix, layer in model._walk()}
    found: dict[str, dict[str, Any]] = {}
    for entry in file.files:
        owner, dot, name = entry.rpartition(".")
        if entry.startswith("tables."):
            found.setdefault(owner + dot, {})[name] = file.files[entry].read(entry, None)
    for owner, tables in found.items():
        try:
            undo.callback(owners[owner]._set_tables, owners[owner]._tables())
            owners[owner]._set_tables(tables)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"'{path}' has {owner[:-1]!r}, which does not fit {model.name!r} ({error}): load "
                "it into a model like the one that was saved"
            ) from None
    if found and model._input_specs is not None:
        # Layers after a lookup cannot be built until its vocabulary gives their input a width.
        model._build_for(model._input_specs)


def read(model: Any, path: str | os.PathLike[str], include_optimizer: bool | None) -> None:
    with model_files.open_checkpoint(path) as file, contextlib.ExitStack() as undo:
        _check_version(path, file.metadata)
        _read_tables(model, file, path, undo)
        variables = {f"weights.{name}": variable for name, variable in _weights(model).items()}
        if extra := [x for x in file.files if x.startswith("weights.") and x not in variables]:
            model._require_built("load weights")
            raise ValueError(
                f"'{path}' has {extra[0]!r}, for which {model.name!r} has no weight: load it into "
                "a model like the one that was saved"
            )
        if include_optimizer is None:
            include_optimizer = "optimizer" in file.metadata and model.optimizer is not None
        state = _TrainingState(model, file, path) if include_optimizer else None
        variables |= state.variables if state else {}
        pairs = read_into(file, path, variables, partial=True)
        _check_counters(path, {name: x for name, (_, x) in zip(variables, pairs, strict=True)})
        with uninterrupted():
            assign_together(pairs)
            undo.pop_all()
            if state:
                state.finish()
