"""`load`, `load_metadata` and `restore`."""

import os
from typing import Any

from autocast._checkpoint.model_files import Checkpoint, open_checkpoint
from autocast._checkpoint.writing import named_leaves
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import dtype_of, is_float
from autocast._numerics.formats import FORMATS, DType, NDArray, as_float_dtype
from autocast._variables.ties import source_of, viewed_as
from autocast._variables.transactions import assign_together
from autocast._variables.values import replacement
from autocast._variables.variable import Variable
from autocast._variables.wrapper import unwrap

_SHOWN = 5


def load(path: str | os.PathLike[str], *, dtype: Any = None) -> dict[str, NDArray]:
    """Return the arrays of a safetensors file, a sharded model's index file or a model's folder.

    With `dtype`, floats are cast as they are read, so the stored precision is never all in memory.
    Narrow arrays are `Array`.

    Raises
    ------
    ValueError
        If the file is truncated, damaged or of another format.
    """
    target = None if dtype is None else as_float_dtype(dtype)
    with open_checkpoint(path) as checkpoint:
        return {name: wrap(file.read(name, target)) for name, file in checkpoint.files.items()}


def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the ``metadata`` that a file, or all the shards of a model, were saved with."""
    with open_checkpoint(path) as checkpoint:
        return checkpoint.metadata


def _family(dtype: DType) -> str:
    return "f" if dtype.type in FORMATS else dtype.kind.replace("u", "i")


def _mismatches(checkpoint: Checkpoint, variables: dict[str, Variable]) -> list[str]:
    found = []
    for name, variable in variables.items():
        if name not in checkpoint.files:
            found.append(f"{name!r} is missing from the file")
            continue
        shape, dtype = (
            checkpoint.files[name].entries[name].shape,
            checkpoint.files[name].dtype(name),
        )
        if shape != variable.shape:
            found.append(f"{name!r} has shape {shape} in the file, {variable.shape} in the nest")
        elif _family(dtype) != _family(dtype_of(variable)):
            found.append(f"{name!r} is {dtype} in the file, {variable.dtype} in the nest")
    return found


def _check_tied(path: Any, variables: dict[str, Variable], arrays: dict[str, NDArray]) -> None:
    first_names: dict[int, str] = {}
    for name, variable in variables.items():
        first = first_names.setdefault(id(unwrap(variable)), name)
        if first != name and arrays[first].tobytes() != arrays[name].tobytes():
            raise ValueError(
                f"cannot restore '{path}': {first!r} and {name!r} are one variable in the nest, "
                "but differ in the file. Give each a variable of its own."
            )


def _check_views(
    checkpoint: Checkpoint, path: Any, leaves: dict[str, Any], arrays: dict[str, NDArray]
) -> None:
    """A live view follows its variable, so what the file has for it must follow too."""
    names = {id(unwrap(leaves[name])): name for name in arrays}
    for name, leaf in leaves.items():
        source = source_of(leaf)
        if source is leaf or name not in checkpoint.files or id(unwrap(source)) not in names:
            continue
        first = names[id(unwrap(source))]
        expected = viewed_as(leaf, arrays[first])
        stored = checkpoint.files[name].read(name, expected.dtype if is_float(expected) else None)
        if stored.shape != expected.shape or stored.tobytes() != expected.tobytes():
            raise ValueError(
                f"cannot restore '{path}': {name!r} is a view of {first!r} in the nest, but not in "
                "the file. Give each a variable of its own."
            )


def restore(path: str | os.PathLike[str], nest: Any, *, partial: bool = False) -> None:
    """Assign to each variable of `nest` the array that has its dotted path in the file.

    Floats are converted to each master's dtype. Leaves that are not variables are left alone.
    Either every variable is assigned, or none.

    Raises
    ------
    ValueError
        If the file cannot be read, lacks a variable, or has it in another shape or kind of dtype.
        Also if it has an array that the nest has no place for, unless `partial` is true.
    """
    leaves = named_leaves(nest)
    if leaves and not any(isinstance(leaf, Variable) for leaf in leaves.values()):
        raise ValueError(
            f"cannot restore '{path}' into a nest with no variables: make them with "
            "autocast.as_variables, or get arrays with autocast.load"
        )
    with open_checkpoint(path) as checkpoint:
        assign_together(read_into(checkpoint, path, leaves, partial))


def read_into(
    checkpoint: Checkpoint, path: Any, leaves: dict[str, Any], partial: bool
) -> list[tuple[Variable, NDArray]]:
    """Return each variable among `leaves` with its array from the file, checked."""
    variables = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Variable)}
    faults = _mismatches(checkpoint, variables)
    if not partial:
        extra = (name for name in checkpoint.files if name not in leaves)
        faults += [f"{name!r} is not in the nest (partial=True skips it)" for name in extra]
    if faults:
        more = [f"and {len(faults) - _SHOWN} more"] if len(faults) > _SHOWN else []
        raise ValueError(
            f"cannot restore '{path}', so no variable was changed: "
            f"{'; '.join(faults[:_SHOWN] + more)}. Use a nest like the one that was saved."
        )
    arrays = {}
    for name, variable in variables.items():
        dtype = dtype_of(variable)
        stored = checkpoint.files[name].read(name, dtype if dtype.type in FORMATS else None)
        try:
            arrays[name] = replacement(stored, dtype, name)
        except ValueError as error:
            raise ValueError(f"cannot restore '{path}': {error}") from None
    _check_tied(path, variables, arrays)
    _check_views(checkpoint, path, leaves, arrays)
    return [(variable, arrays[name]) for name, variable in variables.items()]
