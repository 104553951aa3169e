"""`load`, `load_metadata` and `restore`."""

import os
from typing import Any

import numpy.typing as npt

from autocast import _arguments
from autocast._checkpoint import roles
from autocast._checkpoint.filling import filled
from autocast._checkpoint.loading import Options, load_tensors
from autocast._checkpoint.matching import check_fit, is_variable, read_for, read_masters, refusal
from autocast._checkpoint.model_files import Checkpoint, open_checkpoint
from autocast._checkpoint.writing import named_leaves
from autocast._interrupts import uninterrupted
from autocast._nest import Nest
from autocast._numerics.formats import NDArray, as_float_dtype
from autocast._numerics.formats.weights import WeightsLike, as_weights
from autocast._variables.transactions import assign_together, claiming
from autocast._variables.variable import Variable


def load(
    path: str | os.PathLike[str],
    *,
    dtype: npt.DTypeLike | None = None,
    weights: WeightsLike | None = None,
    mmap: bool = False,
) -> dict[str, Any]:
    """Return the tensors of a file or a model, by their names.

    They are cast or quantized about a megabyte at a time, so the model is never in memory at its
    stored precision. A load that takes over two seconds shows a progress bar on stderr.

    Parameters
    ----------
    path
        A safetensors, GGUF or .npz file, whatever its suffix; a sharded model's index file; or a
        model's folder. Any part of a split GGUF model stands for all. ``~`` is the home folder.
    dtype
        The dtype for floats that are not held quantized. A 0-d value, such as a step count, and a
        tensor that `dtype` would overflow are left as stored.
    weights
        A format such as ``"q4_0"`` for floats of two or more axes, or a mapping from patterns to
        formats, as in `quantize`. The blocks of a GGUF file or of `save` are kept by default.
        ``{"*": "float32"}`` decodes them. Another format quantizes them anew along the same axis,
        so the two errors add up. ``"stored"`` also keeps scaled float8 weights as they are.
    mmap
        Whether tensors that need no conversion are read-only views of the file, which stays open
        while they live. They keep their values if it is deleted or replaced by `save`, but not if
        it is overwritten in place. NumPy is slow on tensors that are not aligned, as in GPT-2's
        file: load such a file and `save` it.

    Returns
    -------
    dict
        Plain arrays, `Array` for narrow floats, and `QuantizedArray`, in no particular order.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, over a limit, or of another format, such as a pickle,
        torch's zip archive, HDF5 or a Git LFS pointer. If a folder has shards but no index, or
        `path` is a URL. If a pattern matches no name, or a tensor cannot be quantized. With `dtype`
        or `weights`, also if the model is quantized in a way that autocast cannot decode.
    OSError
        If the file or a shard is missing, or cannot be opened.
    ImportError
        If it is a GGUF file, and the gguf package is not installed.

    Notes
    -----
    **Folders.** The first of these is used:

    1. ``model.safetensors``
    2. ``model.safetensors.index.json``, or the only ``*.safetensors.index.json``
    3. the only index of a variant, such as ``unet.safetensors.index.fp16.json``, if there is no
       ``unet.safetensors``
    4. the only ``*.safetensors``

    Every tensor of every shard is loaded, even one that the index leaves out. An index can name
    only files in its own folder, which may be links.

    **GGUF.** Q8_0, Q5_0, Q5_1, Q4_0, Q4_1, IQ4_NL, MXFP4, Q4_K, Q5_K and Q6_K load as a
    `QuantizedArray` of the same bytes, and plain floats and integers as arrays. Other types that
    the gguf package decodes, such as Q2_K and IQ4_XS, load as float32, or as `dtype` and `weights`
    say. The rest are a ValueError.

    **npz.** Arrays come in native byte order. One of objects is a pickle, and so a ValueError. A
    compressed one cannot be mapped, and one in Fortran order is read whole before it is converted.

    **Float8.** Codes that are converted are multiplied by their scales, which are then left out of
    the result. Weights that would overflow `dtype` are loaded as float32. The scales are
    transformers' ``NAME_scale_inv`` or compressed-tensors' ``weight_scale``, with one for the
    tensor or for each row, group or block. A scale is a float, or e8m0, which may be stored as
    uint8. The blocks' size comes from the ``config.json`` beside the file, or else from the shapes;
    where those allow both 128 and 96, it is the power of two. The last block may be short.

    ``weights="stored"`` gives a `QuantizedArray` with exactly the values of ``dtype="float32"``.
    Its format is ``e4m3`` if a scale covers a row or a multiple of 128 values along it, and
    ``e4m3_32`` for a multiple of 32. Other blocks, other float8 codes and scales that need float64
    are decoded to `dtype`, or to float32.

    **Limits.**

    - A header or an index: 100 MB, with JSON nested 100 deep.
    - GGUF: versions 2 and 3, little-endian, with 16,384 keys and 16,384 tensors in a file. The
      metadata may have 100 MB, with 4 million items in all its lists and no list in a list. A
      tensor may have 4 axes and 2⁴⁸ values, and must lie within the file and overlap no other.
    - npz: an unpacked size of 100 times the file's, or 256 MB if that is more.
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
    """Return the metadata of a file, or of all the shards of a model.

    Parameters
    ----------
    path
        Anything that `load` reads.

    Returns
    -------
    dict
        What was given to `save`, without autocast's own notes on tensors. The values are strings,
        but those of a GGUF file may also be numbers, booleans and lists.

    Raises
    ------
    ValueError, OSError, ImportError
        If the file cannot be opened, as in `load`.
    """
    with open_checkpoint(path) as checkpoint:
        return {key: value for key, value in checkpoint.metadata.items() if key != roles.KEY}


def restore(path: str | os.PathLike[str], nest: Nest, *, partial: bool = False) -> None:
    """Give each variable and array of `nest` the values that have its dotted path in the file.

    Either everything is restored, or nothing. Floats are converted to each leaf's dtype, blocks are
    decoded, and float8 codes are multiplied by their scales, for which `nest` must then have no
    place. Tied weights need only one of their names in the file.

    Parameters
    ----------
    path
        Anything that `load` reads. Under `MPIStrategy` every rank must call this, and read it.
    nest
        Variables and their views are assigned, and writeable arrays are filled in place. Any other
        leaf, such as a Python number, must equal the file's if the file has it.
    partial
        Skip the file's entries that `nest` has no place for, and leave alone the arrays that the
        file lacks. The file must still have every variable, and at least one path of `nest`.

    Raises
    ------
    ValueError
        If the file is refused as in `load`, or lacks a variable. If it has a leaf in another shape
        or kind of dtype, with values that would overflow it, or that differs and cannot be changed.
        If it has another optimizer's state. Unless `partial` is true, also if the file lacks an
        array of `nest`, or has an entry that `nest` has no place for.
    TypeError
        If `nest` is not a dict, a list or a tuple.
    OSError, ImportError
        As in `load`.

    Notes
    -----
    The items of a list such as ``optimizer.variables`` are matched by their weights' paths, or else
    by those weights' values, or else by their names. Failing those they go by their order, which is
    a ValueError if two weights of one shape could have changed places. Files of version 0.1 have
    only the order.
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
