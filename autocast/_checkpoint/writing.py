"""`save`."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._checkpoint import block_notes, roles
from autocast._checkpoint.dtypes import DTYPES, FLOAT4, pack_float4
from autocast._checkpoint.header import METADATA, sort_metadata
from autocast._checkpoint.replacing import replacing
from autocast._context import STRATEGY
from autocast._nest import Nest
from autocast._numerics.dispatch.casting import imported
from autocast._numerics.dispatch.operands import as_plain, refuse_masked
from autocast._numerics.formats import NDArray, as_dtype
from autocast._variables.scope import CASTING_OFF
from autocast._variables.ties import source_of
from autocast._variables.transactions import claiming
from autocast._variables.variable import Variable

_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, or save elsewhere"),
    **dict.fromkeys((errno.EISDIR, errno.EINVAL), "Name a file"),
    errno.EACCES: "Make it and its folder writeable, or save elsewhere",
    errno.ENOENT: "Check the path, or create the folder first",
    errno.ENAMETOOLONG: "Use a shorter name",
}


def named_leaves(nest: Any) -> dict[str, Any]:
    """Return the leaves of `nest`, other than None, by their names in a file."""
    if not isinstance(nest := _nest.opened(nest), _nest.CONTAINERS):
        raise TypeError(
            f"expected a dict, list or tuple of arrays or variables, got {type(nest).__name__}: "
            "give an array a name, as in {'weights': value}. A model has save_weights and "
            "load_weights."
        )
    named = {}
    for name, leaf in _nest.leaves_with_paths(nest):
        if name in named:
            raise ValueError(f"two entries have the dotted path {name!r}: rename one of them")
        if name == METADATA:
            raise ValueError(f"the name {METADATA!r} is reserved in safetensors: rename the entry")
        if leaf is not None:
            named[name] = leaf
    return named


def _as_stored(name: str, leaf: Any) -> NDArray:
    """Return a leaf as a contiguous little-endian array."""
    if isinstance(leaf, Mapping):  # NumPy would make an array of its keys.
        raise TypeError(f"cannot save {name!r}, a {type(leaf).__name__}: convert it with dict")
    try:
        refuse_masked(leaf)
        with CASTING_OFF:
            array = as_plain(imported(leaf))
    except TypeError as error:
        raise TypeError(f"cannot save {name!r}: {error}") from None
    if array.dtype.hasobject or as_dtype(array.dtype) not in DTYPES.values():
        what = type(leaf).__name__ if array.dtype.kind in "OSU" else array.dtype
        raise TypeError(
            f"cannot save {name!r}: safetensors has no dtype for {what}. Convert numbers to one of "
            f"{', '.join(map(str, DTYPES.values()))}; put text in metadata=."
        )
    if array.dtype == FLOAT4 and (not array.ndim or array.shape[-1] % 2):
        raise ValueError(
            f"cannot save {name!r} of shape {array.shape}: {FLOAT4} is stored in pairs, so pad "
            "the last axis to an even length"
        )
    little = array.dtype.newbyteorder("<") if array.itemsize > 1 else array.dtype
    return np.asarray(array, little, order="C")


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict of strings, got {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(
                f"metadata must map strings to strings, got {key!r}: {value!r:.80}. Convert with "
                "str or json.dumps."
            )
    for key in metadata.keys() & {roles.KEY, block_notes.KEY}:
        raise ValueError(f"the metadata key {key!r} is reserved: leave it out")
    return dict(metadata)


def _write(path: str, arrays: dict[str, NDArray], metadata: dict[str, str]) -> None:
    import safetensors

    specs, packed = {}, []  # A spec holds only an address, so `packed` keeps the memory alive.
    for name, array in arrays.items():
        dtype = array.dtype.name
        if array.dtype == FLOAT4:
            packed.append(array := pack_float4(array))
            dtype += "_x2"
        specs[name] = safetensors.TensorSpec(
            dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
    with replacing(Path(path)) as temporary:
        try:
            safetensors.serialize_file(specs, temporary, metadata=metadata or None)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"cannot save {error.object!r:.80}, which is not UTF-8: escape it with ascii"
            ) from None
        except safetensors.SafetensorError as error:
            # The library gives the system's error only as text.
            if found := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
            raise ValueError(
                f"cannot save to '{path}' ({error}): names and metadata may take 100 MB in all. "
                "Store long text as an array of bytes, or split the nest among several files."
            ) from None
        if len(metadata) > 1:
            sort_metadata(temporary)


def save(
    path: str | os.PathLike[str], nest: Nest, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write the variables, arrays and numbers of `nest` to a safetensors file.

    The same nest and metadata give the same bytes. Under `MPIStrategy` every rank calls this, and
    rank 0 writes.

    Parameters
    ----------
    path
        The file, with any suffix. ``~`` is the home folder. A link is replaced, so a file that
        other models share does not change.
    nest
        Each leaf but None is stored under its dotted path: a variable as its master, whatever the
        scope, and a tensor of torch or JAX in its own dtype. A `QuantizedArray` is stored as its
        blocks, once for all its names and transposes, and `load` gives those back tied.
    metadata
        Text for `load_metadata`.

    Raises
    ------
    OSError
        If the write fails, or the file is read-only. It has the system's `errno`.
    TypeError
        If `nest` is not a dict, a list or a tuple, a leaf is not numbers of a dtype that the format
        has, or `metadata` has anything but strings.
    ValueError
        If two leaves have one dotted path, `nest` is over 100 deep, or `path` is a URL.
    RuntimeError
        If it is called inside a replica of a strategy that makes distributed variables.

    Notes
    -----
    The file is written in a hidden folder beside `path`, and renamed when it is whole. So an
    earlier file stays as it was if the write fails or the process is killed. The next save to that
    folder removes what a killed process left. If that save is on another host, or the file system
    has no locks, it removes only what is a day old.

    The format has these dtypes:

    - bool, and integers of 8 to 64 bits, signed or not;
    - float16, bfloat16, float32, float64 and complex64;
    - float8 as e4m3fn, e4m3fnuz, e5m2, e5m2fnuz and e8m0fnu;
    - float4_e2m1fn, in pairs along the last axis, which is torch's ``float4_e2m1fn_x2``.

    The tensor for a `QuantizedArray` holds its `to_blocks()`, as uint8, or as floats for the 16-bit
    formats. The metadata ``autocast_quantized`` is JSON with a ``version``, now 1, and ``tensors``.
    That maps each name to its ``format``, ``shape`` and ``axis``; or to the name that it is the
    ``same_as``, and the order of its ``axes``. `load` refuses a later version. Other programs, and
    autocast 0.1, see only the blocks.
    """
    location = _arguments.path("path", path)
    leaves = named_leaves(nest)
    text = {} if metadata is None else _checked_metadata(metadata)
    leaves, block_text = block_notes.with_blocks(leaves)
    # Variables give snapshots, so another thread's step has to wait for the reads alone.
    arrays, notes = claiming(
        (x for x in map(source_of, leaves.values()) if isinstance(x, Variable)),
        lambda: ({k: _as_stored(k, leaf) for k, leaf in leaves.items()}, roles.as_metadata(leaves)),
        writes=False,
    )

    def write() -> None:
        try:
            if location.endswith(("/", os.sep)):
                raise OSError(errno.EISDIR, "It names a folder")
            _write(location, arrays, text | notes | block_text)
        except OSError as error:
            advice = _ADVICE.get(error.errno or 0, "Save elsewhere")
            message = f"cannot save to '{path}': {error.strerror or error}. {advice}."
            raise OSError(error.errno, message) from None

    owners = [STRATEGY.get(), *(getattr(leaf, "_strategy", None) for leaf in leaves.values())]
    strategy = next((owner for owner in owners if owner is not None), None)
    write() if strategy is None else strategy._once("save", write)
