"""The file of `Model.save_weights`. docs/files.md describes its format."""

import contextlib
import os
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from autocast._checkpoint import model_files
from autocast._checkpoint.reading import read_into
from autocast._checkpoint.writing import save
from autocast._context import context_variable
from autocast._interrupts import uninterrupted
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF
from autocast._variables.transactions import assign_together, claiming
from autocast._variables.variable import Variable
from autocast.layers._layer import Layer
from autocast.layers._random import RandomStream
from autocast.train import _saved_optimizer
from autocast.train._saved_optimizer import SavedOptimizer

VERSION = 1
_VERSION_KEY = "autocast_weights_version"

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


def write(model: Any, path: str | os.PathLike[str], include_optimizer: bool) -> None:
    metadata = {_VERSION_KEY: str(VERSION), **(NOTES.get() or {})}

    def snapshot() -> dict[str, NDArray]:
        weights = _weights(model)
        variables = {f"weights.{name}": variable for name, variable in weights.items()}
        if include_optimizer:
            state, notes = _saved_optimizer.contents(model.optimizer, weights)
            variables |= _progress(model) | state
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


def read(
    model: Any, path: str | os.PathLike[str], include_optimizer: bool | None
) -> SavedOptimizer | None:
    """Restore the model. Return the file's optimizer, if the model has none yet to restore."""
    with model_files.open_checkpoint(path) as file, contextlib.ExitStack() as undo:
        _check_version(path, file.metadata)
        _read_tables(model, file, path, undo)
        weights = _weights(model)
        variables = {f"weights.{name}": variable for name, variable in weights.items()}
        if extra := [x for x in file.files if x.startswith("weights.") and x not in variables]:
            model._require_built("load weights")
            raise ValueError(
                f"'{path}' has {extra[0]!r}, for which {model.name!r} has no weight: load it into "
                "a model like the one that was saved"
            )
        if include_optimizer is None:
            include_optimizer = "optimizer" in file.metadata
        for name, variable in _progress(model).items() if include_optimizer else ():
            if name in file.files:  # A random layer may have been added since.
                variables[name] = variable
        pairs = read_into(file, path, variables, partial=True)
        _check_counters(path, variables, (array for _, array in pairs))
        saved = SavedOptimizer(file, path, weights) if include_optimizer else None

        def assign() -> None:
            with uninterrupted():
                if saved is None or model.optimizer is None:
                    assign_together(pairs)
                else:
                    saved.restore(model.optimizer, pairs)
                undo.pop_all()

        claiming(model._all_state(), assign, writes=True)
        return saved if model.optimizer is None else None
