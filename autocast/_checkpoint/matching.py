"""Matches the leaves of a nest with the tensors of a file, and reads each for its leaf."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast._checkpoint.model_files import Checkpoint
from autocast._checkpoint.scales import read_scaled, scale_of
from autocast._checkpoint.schemes import refuse_unknown_schemes
from autocast._numerics.dispatch.operands import dtype_of, is_scalar, is_special, plain
from autocast._numerics.formats import FLOAT64, FORMATS, DType, NDArray, as_dtype, as_float_dtype
from autocast._variables.ties import groups, source_of, viewed_as
from autocast._variables.values import replacement
from autocast._variables.variable import Variable

_SHOWN = 5


def refusal(path: Any, cause: object) -> ValueError:
    return ValueError(f"cannot restore '{path}', so no variable was changed: {cause}")


def is_variable(leaf: Any) -> bool:
    """Return whether `leaf` is a variable, or a live view of one."""
    return isinstance(source_of(leaf), Variable)


def is_fillable(leaf: Any) -> bool:
    """Return whether `leaf` is an array that can be written to in place."""
    array = plain(leaf)
    is_array = issubclass(type(array), np.ndarray) and not is_special(array)
    return is_array and array.flags.writeable and not is_scalar(leaf)


def _ties(leaves: dict[str, Any]) -> list[list[str]]:
    """Return the names grouped by the weight that they stand for. Views come last in a group."""
    names = list(leaves)
    return [[names[i] for i in group] for group in groups(list(leaves.values()))]


def _family(dtype: DType) -> str:
    return "f" if dtype.type in FORMATS else dtype.kind.replace("u", "i")


def _dtype(leaf: Any) -> DType:
    return as_dtype(dtype_of(leaf))


def _mismatches(
    checkpoint: Checkpoint, leaves: dict[str, Any], targets: dict[str, Any], partial: bool
) -> Iterator[str]:
    """Yield what keeps the file from fitting `leaves`, of which `targets` can be written to."""
    files, used = checkpoint.files, set(leaves)
    for names in _ties(targets):
        if not any(name in files for name in names):
            if is_variable(targets[names[0]]):
                yield f"{names[0]!r} is missing from the file"
            elif not partial:
                yield f"{names[0]!r} is missing from the file (partial=True leaves an array alone)"
    for name in filter(files.__contains__, targets):
        leaf, shape, dtype = targets[name], files[name].entries[name].shape, files[name].dtype(name)
        if shape != leaf.shape:
            yield f"{name!r} has shape {shape} in the file, {leaf.shape} in the nest"
        elif _family(dtype) != _family(_dtype(leaf)):
            yield f"{name!r} is {dtype} in the file, {leaf.dtype} in the nest"
        if dtype != _dtype(leaf) and (scale := scale_of(checkpoint, name)):
            used.add(scale)
            if scale in leaves:
                yield f"{name!r} is multiplied by {scale!r} as it is read, so leave that one out"
    for name in files:
        if name not in used and not partial:
            yield f"{name!r} is not in the nest (partial=True skips it)"
    opaque = [name for name in leaves if name not in targets and name not in files]
    for name in opaque:
        if inner := next((x for x in files if x.startswith(f"{name}.") and x not in used), None):
            kind = type(leaves[name]).__name__
            yield f"{inner!r} would go inside a {kind}, so pass a dict of its variables instead"
    if leaves and len(opaque) == len(leaves):
        yield "the nest has no variables and no arrays"
    elif partial and targets and files.keys().isdisjoint(leaves):
        yield f"none of the nest's paths is among the file's, which begin {list(files)[:2]}"


def check_fit(checkpoint: Checkpoint, path: Any, leaves: dict[str, Any], partial: bool) -> None:
    """Raise ValueError unless the file's names, shapes and dtypes fit `leaves`."""
    files = checkpoint.files
    targets = {name: x for name, x in leaves.items() if is_variable(x) or is_fillable(x)}
    if any(x not in files or files[x].dtype(x) != _dtype(leaf) for x, leaf in targets.items()):
        refuse_unknown_schemes(checkpoint)
    if faults := list(_mismatches(checkpoint, leaves, targets, partial)):
        more = [f"and {len(faults) - _SHOWN} more"] if len(faults) > _SHOWN else []
        listed = "; ".join(faults[:_SHOWN] + more)
        raise refusal(path, f"{listed}. Use a nest like the one that was saved.")


def read_for(checkpoint: Checkpoint, path: Any, leaves: dict[str, Any], name: str) -> NDArray:
    """Return the file's tensor for a leaf: in the leaf's dtype, if that can be written to."""
    leaf, file, scale = leaves[name], checkpoint.files[name], scale_of(checkpoint, name)
    if scale in leaves:  # The nest keeps the codes and their scale apart, as the file does.
        scale = None
    if not (is_variable(leaf) or is_fillable(leaf)):
        return read_scaled(checkpoint, name, scale, FLOAT64) if scale else file.read(name, None)
    dtype = _dtype(leaf)
    if dtype == file.dtype(name) and not scale:
        return file.read(name, None)
    if dtype.type not in FORMATS:
        stored = file.read(name, None)
        try:
            return replacement(stored, dtype, name)
        except ValueError:
            pass
    else:
        dtype = as_float_dtype(dtype)
        try:
            return read_scaled(checkpoint, name, scale, dtype) if scale else file.read(name, dtype)
        except OverflowError:
            pass
    raise refusal(path, f"the values of {name!r} must fit {dtype}. Give it a wider dtype.")


def _master_from(view: Any, values: NDArray) -> NDArray:
    """Return the values for a variable that give `view` of it these `values`."""
    variable = source_of(view)
    if variable is view:
        return values
    master = np.empty(variable.shape, values.dtype)
    np.put(master, viewed_as(view, np.arange(master.size).reshape(master.shape)), values)
    return master


def read_masters(
    checkpoint: Checkpoint, path: Any, leaves: dict[str, Any]
) -> list[tuple[Variable, NDArray]]:
    """Return each variable among `leaves`, in their order, with its new master.

    A variable that has several names or views needs one of them in the file, and all that are
    there must agree.
    """
    variables = {name: leaf for name, leaf in leaves.items() if is_variable(leaf)}
    masters: dict[str, NDArray] = {}
    for names in _ties(variables):
        first, *others = (name for name in names if name in checkpoint.files)
        master = _master_from(variables[first], read_for(checkpoint, path, leaves, first))
        for name in others:
            leaf, stored = variables[name], read_for(checkpoint, path, leaves, name)
            if stored.tobytes() != viewed_as(leaf, master).tobytes():
                tie = f"{first!r} and {name!r} are one variable"
                if source_of(leaf) is not leaf:
                    tie = f"{name!r} is a view of {first!r}"
                advice = "Give each a variable of its own."
                raise refusal(path, f"{tie} in the nest, but they differ in the file. {advice}")
        master = np.asarray(master, order="C")  # Blocks can run along any axis.
        masters |= {x: master for x in names if x == names[0] or isinstance(leaves[x], Variable)}
    return [(source_of(leaf), masters[name]) for name, leaf in variables.items() if name in masters]
