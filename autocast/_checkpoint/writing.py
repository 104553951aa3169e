"""`save`."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from autocast import _nest
from autocast._checkpoint.dtypes import DTYPES, FLOAT4, pack_float4
from autocast._context import STRATEGY
from autocast._numerics.dispatch.operands import as_plain, refuse_masked
from autocast._numerics.formats import NDArray, as_dtype
from autocast._variables.scope import CASTING_OFF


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
        if name == "__metadata__":
            raise ValueError("the name '__metadata__' is reserved in safetensors: rename the entry")
        if leaf is not None:
            named[name] = leaf
    return named


def _as_stored(name: str, leaf: Any) -> NDArray:
    """Return a leaf as a contiguous little-endian array."""
    refuse_masked(leaf)
    with CASTING_OFF:
        array = as_plain(leaf)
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
    return dict(metadata)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once it is whole."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        error = IsADirectoryError if path.is_dir() else OSError
        raise error(f"cannot save to '{path}', which is not a regular file: name a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to '{path}': create the folder '{path.parent}' first")
    temporary = path.with_name(f".autocast-{os.urandom(8).hex()}.tmp")
    try:
        temporary.touch(exist_ok=False)  # with the permissions that the umask gives
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        _sync(temporary)
        temporary.chmod(mode)  # safetensors makes its files private
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        _sync(path.parent)


def save(
    path: str | os.PathLike[str], nest: Any, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write the variables, arrays and numbers of `nest` to a safetensors file.

    Each is stored under its dotted path, and a variable as its master, whatever the scope. If the
    write fails or the process dies, an earlier file at `path` is left whole. Under
    `MPIStrategy` every rank calls this, and rank 0 writes.
    """
    import safetensors

    if os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"cannot save to '{path}', which names a folder: name a file")
    leaves = named_leaves(nest)
    arrays = {name: _as_stored(name, leaf) for name, leaf in leaves.items()}
    text = None if metadata is None else _checked_metadata(metadata)
    specs = {}
    for name, array in arrays.items():
        dtype = array.dtype.name
        if array.dtype == FLOAT4:
            array = arrays[name] = pack_float4(array)  # `arrays` keeps the memory alive
            dtype += "_x2"
        specs[name] = safetensors.TensorSpec(
            dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )

    def write() -> None:
        with _replacing(Path(path)) as temporary:
            try:
                safetensors.serialize_file(specs, temporary, metadata=text or None)
            except safetensors.SafetensorError as error:
                raise OSError(f"cannot save to '{path}': {error}") from None

    owners = [STRATEGY.get(), *(getattr(leaf, "_strategy", None) for leaf in leaves.values())]
    strategy = next((owner for owner in owners if owner is not None), None)
    write() if strategy is None else strategy._once("save", write)
