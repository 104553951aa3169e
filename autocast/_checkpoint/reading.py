"""`load`, `load_metadata` and `restore`."""

import os
from typing import Any

from autocast import _arguments
from autocast._checkpoint import roles
from autocast._checkpoint.filling import filled
from autocast._checkpoint.loading import Options, load_tensors
from autocast._checkpoint.matching import check_fit, is_variable, read_for, read_masters, refusal
from autocast._checkpoint.model_files import Checkpoint, open_checkpoint
from autocast._checkpoint.writing import named_leaves
from autocast._interrupts import uninterrupted
from autocast._numerics.formats import NDArray, as_float_dtype
from autocast._numerics.formats.weights import WeightsLike, as_weights
from autocast._variables.transactions import assign_together, claiming
from autocast._variables.variable import Variable


def load(
    path: str | os.PathLike[str],
    *,
    dtype: Any = None,
    weights: WeightsLike | None = None,
    mmap: bool = False,
) -> dict[str, Any]:
    """Return the tensors of a file or a model, by their names.

    They are cast or quantized part by part as they are read, so the model is never in memory at
    its stored precision. A load that takes over two seconds shows a progress bar on stderr.

    Parameters
    ----------
    path
        A safetensors, GGUF or .npz file, a sharded model's index file, or a model's folder.
    dtype
        The dtype for floats that are not held quantized. A 0-d value, and a tensor that it would
        overflow, are left as stored.
    weights
        A format such as ``"q4_0"`` for floats of two or more axes, or a mapping from patterns to
        formats, as in `quantize`. Or ``"stored"``, which keeps scaled float8 weights as they are,
        in the format ``e4m3``. The blocks of a GGUF file or of `save` are kept by default.
    mmap
        Whether tensors that need no conversion are read-only views of the file.

    Returns
    -------
    A dict of plain arrays, `Array` for narrow floats, and `QuantizedArray`. Float8 codes that are
    converted are multiplied by the scales stored beside them, which are then left out.

    Raises
    ------
    ValueError
        If the file is truncated, damaged or of another format, or a folder has shards but no
        index. If a pattern matches no name, or a tensor cannot be quantized. With `dtype` or
        `weights`, also if the model is quantized in a way that autocast cannot decode.
    ImportError
        If it is a GGUF file, and the gguf package is not installed.
    """
    keeps_float8 = isinstance(weights, str) and weights.lower() == "stored"
    options = Options(
        dtype=None if dtype is None else as_float_dtype(dtype),
        weights=None if keeps_float8 else as_weights(weights),
        keeps_float8=keeps_float8,
        mmap=_arguments.flag("mmap", mmap),
    )
    with open_checkpoint(path) as checkpoint:
        return load_tensors(checkpoint, options)


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the ``metadata`` that a file, or all the shards of a model, were saved with.

    The values are strings, but those of a GGUF file may also be numbers, booleans and lists.
    """
    with open_checkpoint(path) as checkpoint:
        return {key: value for key, value in checkpoint.metadata.items() if key != roles.KEY}


def restore(path: str | os.PathLike[str], nest: Any, *, partial: bool = False) -> None:
    """Give each variable and array of `nest` the values that have its dotted path in the file.

    `path` is anything that `load` reads. Floats are converted to each one's dtype, blocks are
    decoded, and float8 codes get the scales stored beside them. Arrays are filled in place. Tied
    weights need only one of their names in the file. Either everything is restored, or nothing.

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
