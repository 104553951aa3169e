"""`load`, `load_metadata` and `restore`."""

import contextlib
import os
from typing import Any

from autocast._checkpoint import roles
from autocast._checkpoint.filling import filled
from autocast._checkpoint.matching import check_fit, is_variable, read_for, read_masters, refusal
from autocast._checkpoint.model_files import Checkpoint, open_checkpoint
from autocast._checkpoint.scales import read_scaled, scale_of
from autocast._checkpoint.schemes import refuse_unknown_schemes
from autocast._checkpoint.tensor_file import unreadable
from autocast._checkpoint.writing import named_leaves
from autocast._interrupts import uninterrupted
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.formats import FLOAT32, DType, NDArray, as_float_dtype
from autocast._variables.transactions import assign_together, claiming
from autocast._variables.variable import Variable


def _converted(checkpoint: Checkpoint, name: str, scale: str | None, dtype: DType) -> NDArray:
    """Return a tensor in `dtype` if that can hold it."""
    file = checkpoint.files[name]
    if scale is None:
        with contextlib.suppress(OverflowError):
            return file.read(name, dtype if file.entries[name].shape else None)
        return file.read(name, None)
    for attempt in (dtype, FLOAT32):
        with contextlib.suppress(OverflowError):
            return read_scaled(checkpoint, name, scale, attempt)
    raise unreadable(file.path, f"{name!r} times {scale!r} overflows float32. Use dtype='float64'")


def _load_as(checkpoint: Checkpoint, dtype: DType) -> dict[str, NDArray]:
    refuse_unknown_schemes(checkpoint)
    scales = {name: scale_of(checkpoint, name) for name in checkpoint.files}
    scale_names = set(scales.values())
    arrays: dict[str, NDArray] = {}
    for name, file in checkpoint.files.items():
        if (scale := scales[name]) and file.dtype(name) == dtype:
            # These codes need no conversion, so they keep their scale beside them.
            arrays |= {x: checkpoint.files[x].read(x, None) for x in (name, scale)}
        elif name not in scale_names:
            arrays[name] = _converted(checkpoint, name, scale, dtype)
    return arrays


def load(path: str | os.PathLike[str], *, dtype: Any = None) -> dict[str, NDArray]:
    """Return the arrays of a safetensors file, a sharded model's index file or a model's folder.

    With `dtype`, floats are cast as they are read, so the stored precision is never all in memory.
    A 0-d value, and a tensor that `dtype` would overflow, are left as stored. Float8 codes that are
    cast are multiplied by the scales stored beside them, and those are left out of the result.
    Narrow arrays are `Array`.

    Raises
    ------
    ValueError
        If the file is truncated, damaged or of another format, or a folder has shards but no
        index. With `dtype`, also if the model is quantized in a way that autocast cannot decode.
    """
    target = None if dtype is None else as_float_dtype(dtype)
    with open_checkpoint(path) as checkpoint:
        if target is None:
            return {name: wrap(file.read(name, None)) for name, file in checkpoint.files.items()}
        return {name: wrap(array) for name, array in _load_as(checkpoint, target).items()}


def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the ``metadata`` that a file, or all the shards of a model, were saved with."""
    with open_checkpoint(path) as checkpoint:
        return {key: text for key, text in checkpoint.metadata.items() if key != roles.KEY}


def restore(path: str | os.PathLike[str], nest: Any, *, partial: bool = False) -> None:
    """Give each variable and array of `nest` the values that have its dotted path in the file.

    Floats are converted to each one's dtype, and float8 codes get the scales stored beside them.
    Arrays are filled in place. Tied weights need only one of their names in the file. Either
    everything is restored, or nothing.

    Raises
    ------
    ValueError
        If the file cannot be read, lacks a variable, or has a leaf in another shape or kind of
        dtype, or with values that would overflow it. If a leaf that cannot be changed, such as a
        Python number, differs from the file's. Unless `partial` is true, also if the file lacks an
        array of the nest, or has one that the nest has no place for. If it has another optimizer's
        state.
    """
    leaves = named_leaves(nest)
    with open_checkpoint(path) as checkpoint:
        try:
            leaves = roles.rearranged(leaves, checkpoint.files, checkpoint.metadata)
        except ValueError as error:
            raise refusal(path, error) from None
        masters = read_into(checkpoint, path, leaves, partial)
        others = [
            x for x, leaf in leaves.items() if x in checkpoint.files and not is_variable(leaf)
        ]
        arrays = {name: read_for(checkpoint, path, leaves, name) for name in others}

    def assign() -> None:
        with uninterrupted(), filled(path, leaves, arrays):
            assign_together(masters)

    claiming((variable for variable, _ in masters), assign, writes=True)


def read_into(
    checkpoint: Checkpoint, path: Any, leaves: dict[str, Any], partial: bool
) -> list[tuple[Variable, NDArray]]:
    """Return each variable among `leaves` with its array from the file, checked."""
    check_fit(checkpoint, path, leaves, partial)
    return read_masters(checkpoint, path, leaves)
