"""The file of `Model.save_weights`. docs/files.md describes its format."""

import contextlib
import os
import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from autocast._checkpoint import model_files
from autocast._checkpoint.reading import read_into
from autocast._checkpoint.writing import save
from autocast._context import STRATEGY, context_variable, setting
from autocast._interrupts import uninterrupted
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF
from autocast._variables.transactions import assign_together, claiming
from autocast._variables.variable import Variable
from autocast.layers._layer import Layer
from autocast.layers._random import RandomStream
from autocast.train import _saved_optimizer
from autocast.train._base_optimizer import BaseOptimizer
from autocast.train._saved_optimizer import SavedOptimizer
from autocast.train._scaled_optimizer import inner

VERSION = 1
_VERSION_KEY = "autocast_weights_version"
_OTHER_OPTIMIZER = re.compile(r"(optimizers\..+\.)optimizer")  # a key of the metadata

# This is more metadata for the file, which `ModelCheckpoint` passes through `save_weights`.
NOTES: ContextVar[dict[str, str] | None] = context_variable("file_notes", None)


def _weights(model: Layer) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for path, variable, _ in model._entries():
        if found.setdefault(path, variable) is not variable:
            raise ValueError(f"two weights of {model.name!r} have the path {path!r}: rename one")
    return found


def _progress(model: Any) -> dict[str, Variable]:
    """Return the model's own counters, by their names in the file."""
    streams = {
        f"random.{prefix}{path}": stream.state
        for prefix, layer in model._walk()
        for path, stream in layer._members(RandomStream)
    }
    return streams | {"data.passes": model._shuffler.passes}


def optimizers_of(model: Any) -> dict[str, Any]:
    """Return the compiled optimizer and any in the attributes, by prefix in the file."""
    found = [] if model.optimizer is None else [("", model.optimizer)]
    for prefix, layer in model._walk():
        found += [(f"optimizers.{prefix}{path}.", x) for path, x in layer._members(BaseOptimizer)]
    distinct: dict[int, tuple[str, Any]] = {}
    for prefix, optimizer in found:
        distinct.setdefault(id(inner(optimizer)), (prefix, optimizer))
    return dict(distinct.values())


def write(model: Any, path: str | os.PathLike[str], include_optimizer: bool) -> None:
    metadata = {_VERSION_KEY: str(VERSION), **(NOTES.get() or {})}

    def snapshot() -> dict[str, NDArray]:
        weights = _weights(model)
        variables = {f"weights.{name}": variable for name, variable in weights.items()}
        if include_optimizer:
            variables |= _progress(model)
            for prefix, optimizer in optimizers_of(model).items():
                state, notes = _saved_optimizer.contents(optimizer, weights, prefix)
                variables |= state
                metadata.update(notes)
        with CASTING_OFF:
            arrays = {name: variable.read_value() for name, variable in variables.items()}
        for prefix, layer in model._walk():
            arrays |= {f"tables.{prefix}{name}": table for name, table in layer._tables().items()}
        return arrays

    save(path, claiming(model._all_state(), snapshot, writes=False), metadata=metadata)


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


def _check_counters(path: Any, names: Iterable[str], arrays: Iterable[NDArray]) -> None:
    for name, value in zip(names, arrays, strict=True):
        if name.startswith("random.") and (value < 0).any():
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


def _make_streams(model: Any, file: model_files.Checkpoint, undo: contextlib.ExitStack) -> None:
    """Give each random layer that is not built yet a stream for the file to fill."""
    for prefix, layer in model._walk():
        is_saved = f"random.{prefix}random" in file.files
        if is_saved and not (layer.built or hasattr(layer, "_random")):
            with setting(STRATEGY, STRATEGY.get() or layer._strategy or model._strategy):
                layer._random = RandomStream(0)
            undo.callback(delattr, layer, "_random")


def read(
    model: Any, path: str | os.PathLike[str], include_optimizer: bool | None
) -> dict[str, SavedOptimizer]:
    """Restore the model. Return those of the file's optimizers that it lacks so far, by prefix."""
    with model_files.open_checkpoint(path) as file, contextlib.ExitStack() as undo:
        _check_version(path, file.metadata)
        _read_tables(model, file, path, undo)
        weights = _weights(model)
        variables = {f"weights.{name}": variable for name, variable in weights.items()}
        if extra := [x for x in file.files if x.startswith("weights.") and x not in variables]:
            model._require_built("load weights", extra[0].removeprefix("weights."))
            raise ValueError(
                f"'{path}' has {extra[0]!r}, for which {model.name!r} has no weight: load it into "
                "a model like the one that was saved"
            )
        if include_optimizer is None:
            include_optimizer = "optimizer" in file.metadata
        if include_optimizer:
            _make_streams(model, file, undo)
            # A random layer may have been added since.
            variables |= {name: x for name, x in _progress(model).items() if name in file.files}
        pairs = read_into(file, path, variables, partial=True)
        _check_counters(path, variables, (array for _, array in pairs))
        others = [x[1] for key in file.metadata if (x := _OTHER_OPTIMIZER.fullmatch(key))]
        prefixes, own = ["", *others] if include_optimizer else [], optimizers_of(model)
        saved = {prefix: SavedOptimizer(file, path, weights, prefix) for prefix in prefixes}
        ready = [(saved.pop(prefix), own[prefix]) for prefix in prefixes if prefix in own]
        for state, optimizer in ready:
            state.require_fit(optimizer)

        def assign() -> None:
            with uninterrupted():
                # The weights alone may yet refuse their values, so they go with the first.
                for i, (state, optimizer) in enumerate(ready):
                    state.restore(optimizer, [] if i else pairs)
                if not ready:
                    assign_together(pairs)
                undo.pop_all()

        claiming(model._all_state(), assign, writes=True)
        return saved


def require_resumable(model: Any, waiting: dict[str, SavedOptimizer]) -> None:
    """Raise unless the model has an optimizer for each state that `read` has left over."""
    own = optimizers_of(model) if waiting else {}
    for prefix, saved in waiting.items():
        # A model within may have been compiled only to train it beforehand.
        if prefix in own or not prefix.endswith(".optimizer."):
            saved.require_fit(own.get(prefix))


def restore_waiting(model: Any, waiting: dict[str, SavedOptimizer]) -> None:
    """Give each state that `read` has left over to the model's optimizer that fits it, if any."""
    for prefix, optimizer in optimizers_of(model).items() if waiting else ():
        if prefix in waiting and waiting[prefix].fits(optimizer):
            waiting[prefix].restore(optimizer, [], keeps_new_rate=True)
            del waiting[prefix]
