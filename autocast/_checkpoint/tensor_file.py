"""Reads one safetensors file, and says what is wrong with one that is not."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from autocast._checkpoint.dtypes import BITS, DTYPES, FLOAT4, unpack_float4
from autocast._checkpoint.header import read_header
from autocast._numerics.formats import FORMATS, DType, NDArray
from autocast._numerics.kernels.conversion import convert

CHUNK = 1 << 18  # About this many values are read and cast at a time.
FROM_TORCH = "convert it with `autocast.save(new_path, torch.load(path, 'cpu', weights_only=True))`"
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file. Read it with h5py, then write it with autocast.save",
    b"\x93NUMPY": "a .npy file. Read it with `np.load(path)`",
    b"GGUF": "a GGUF file. Download the model's safetensors weights instead",
    b"PK\x03\x04": (
        f"a zip archive. If it is torch's, {FROM_TORCH}; if it is an .npz, with "
        "`autocast.save(new_path, np.load(path))`"
    ),
    **dict.fromkeys(
        (bytes([0x80, protocol]) for protocol in range(2, 6)),
        f"a pickle, which can run code when it is loaded. If it is torch's, {FROM_TORCH}; if not, "
        "unpickle it where you trust it, and write its arrays with autocast.save",
    ),
    **dict.fromkeys((b"<!doctype", b"<!DOCTYPE", b"<html"), "a web page. Download the file again"),
}
_TRY_AGAIN = "Download or save it again"


def unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(f"cannot load '{path}': {cause}.")


def _refused(path: Path, file: BinaryIO, complaint: Exception) -> ValueError:
    """Return the error for a file with no valid header, naming its format if that is known."""
    file.seek(0)
    start = file.read(max(map(len, _OTHER_FORMATS)))
    if not start:
        return unreadable(path, f"it is empty. {_TRY_AGAIN}")
    # A header's length can equal a pickle's magic number, but a header starts with a brace.
    if start[8:9] != b"{":
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                return unreadable(path, f"it is {what}")
    return unreadable(
        path, f"it is truncated, damaged or not a safetensors file ({complaint}). {_TRY_AGAIN}"
    )


def _version(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class TensorFile:
    """The header of a file, and its tensors on demand.

    They are read from `file` while that is open, so a save that replaces it does no harm. After
    that the path is opened for each one, since a model may have more shards than can be open.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file, self._version = path, file, _version(file)
        try:
            self.entries, self.metadata = read_header(file)
        except ValueError as error:
            raise _refused(path, file, error) from None

    def dtype(self, name: str) -> DType:
        code = self.entries[name].code
        if code not in DTYPES:
            raise unreadable(
                self.path,
                f"{name!r} has the dtype {code!r:.40}, but autocast reads only "
                f"{', '.join(DTYPES)}. Have it saved in one of those, or leave it out of a nest "
                "and use restore with partial=True",
            )
        return DTYPES[code]

    def chunks(self, name: str, size: int) -> Iterator[NDArray]:
        """Yield the values of a tensor as they are stored, flat, and `size` at a time."""
        entry, dtype = self.entries[name], self.dtype(name)
        count = math.prod(entry.shape)
        changed = unreadable(self.path, "it was changed while being read. Load it again")
        with self.path.open("rb") if self._file.closed else contextlib.nullcontext(self._file) as f:
            if f is not self._file and _version(f) != self._version:
                raise changed
            f.seek(entry.start)
            for start in range(0, count, size):
                raw = np.empty(min(size, count - start) * BITS[entry.code] // 8, np.uint8)
                if f.readinto(raw) != raw.size:  # type: ignore[attr-defined]
                    raise changed
                if dtype == FLOAT4:
                    yield unpack_float4(raw)
                else:
                    yield raw.view(dtype) if np.little_endian else raw.view(dtype).byteswap()

    def gather(self, name: str, chunks: Iterable[NDArray], dtype: DType) -> NDArray:
        """Return `chunks` as one tensor of `dtype`, or raise OverflowError."""
        flat, start = np.empty(math.prod(self.entries[name].shape), dtype), 0
        for chunk in chunks:
            flat[start : start + chunk.size], overflowed = convert(chunk.ravel(), dtype)
            if overflowed:
                raise OverflowError(f"{name!r} has values that {dtype} cannot hold")
            start += chunk.size
        return self._shaped(name, flat)

    def _shaped(self, name: str, flat: NDArray) -> NDArray:
        try:
            return flat.reshape(self.entries[name].shape)
        except (ValueError, OverflowError) as error:
            raise unreadable(
                self.path, f"NumPy cannot hold the shape of {name!r} ({error}). {_TRY_AGAIN}"
            ) from None

    def read(self, name: str, float_dtype: DType | None) -> NDArray:
        """Return a tensor as a plain array; floats in `float_dtype`, or raise OverflowError."""
        stored = self.dtype(name)
        if float_dtype is not None and float_dtype != stored and stored.type in FORMATS:
            return self.gather(name, self.chunks(name, CHUNK), float_dtype)
        count = math.prod(self.entries[name].shape)
        [flat] = self.chunks(name, count) if count else [np.empty(0, stored)]
        return self._shaped(name, flat)
