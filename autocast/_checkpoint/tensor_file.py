"""Reads one safetensors file, and says what is wrong with one that is not."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from autocast._checkpoint.dtypes import BITS, DTYPES, FLOAT4, unpack_float4
from autocast._numerics.dispatch.rounding import report_overflow
from autocast._numerics.formats import FORMATS, DType, NDArray
from autocast._numerics.kernels.conversion import convert

_LENGTH_BYTES = 8  # A file starts with the length of its header, in this many bytes.
_BLOCK = 1 << 18  # This many values are read and cast at a time.
_OPEN_TRIES = 3
_PICKLE = "Loading one can run code, so convert it to safetensors where you trust it"
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file. Read it with h5py, then write it with autocast.save",
    b"\x93NUMPY": "a .npy file. Read it with np.load",
    b"GGUF": "a GGUF file. Download the model's safetensors weights instead",
    b"PK\x03\x04": f"a zip archive, such as an .npz or torch.save's pickle. {_PICKLE}",
    **{bytes([0x80, protocol]): f"a pickle. {_PICKLE}" for protocol in range(2, 6)},
    **dict.fromkeys((b"<!doctype", b"<!DOCTYPE", b"<html"), "a web page. Download the file again"),
}
_TRY_AGAIN = "Download or save it again"


def unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(f"cannot load '{path}': {cause}.")


def _unknown_dtype(path: Path, name: str, code: str) -> ValueError:
    return unreadable(path, f"{name!r} has the dtype {code}, which autocast cannot read")


def _refused(path: Path, file: BinaryIO, complaint: Exception) -> ValueError:
    """Return the error for a file that safetensors refuses, naming its format if that is known."""
    start = file.read(max(map(len, _OTHER_FORMATS)))
    if not start:
        return unreadable(path, f"it is empty. {_TRY_AGAIN}")
    # A header's length can equal a pickle's magic number, but a header starts with a brace.
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                return unreadable(path, f"it is {what}")
    return unreadable(
        path, f"it is truncated, damaged or not a safetensors file ({complaint}). {_TRY_AGAIN}"
    )


class Entry(NamedTuple):
    code: str
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """The header of an open file, and its tensors on demand.

    safetensors parses and checks the header. The bytes are read here, because its NumPy reader
    lacks float8 and cannot cast a tensor without holding all of it.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        import safetensors

        self.path, self._file = path, file
        try:
            with safetensors.safe_open(path, framework="np", backend="pread") as header:
                # The library's order changes from run to run, so the metadata is sorted.
                self.metadata: dict[str, str] = dict(sorted((header.metadata() or {}).items()))
                self.entries = self._locate(header)
        except safetensors.SafetensorError as error:
            raise _refused(path, file, error) from None

    def _locate(self, header: Any) -> dict[str, Entry]:
        """Return the tensors' entries, in the order of the file.

        safetensors does not expose offsets, but it checks that the tensors follow the header with
        no gaps. So each one starts where the one before it ends.
        """
        offset = _LENGTH_BYTES + int.from_bytes(self._file.read(_LENGTH_BYTES), "little")
        entries = {}
        for name in header.offset_keys():
            tensor = header.get_slice(name)
            code, shape = tensor.get_dtype(), tuple(tensor.get_shape())
            if code not in BITS:
                raise _unknown_dtype(self.path, name, code)
            entries[name] = Entry(code, shape, offset)
            offset += math.prod(shape) * BITS[code] // 8
        # Empty tensors share an offset. Their names break the tie, so that all ranks get one order.
        return dict(sorted(entries.items(), key=lambda item: (item[1].offset, item[0])))

    def dtype(self, name: str) -> DType:
        code = self.entries[name].code
        if code not in DTYPES:
            raise _unknown_dtype(self.path, name, code)
        return DTYPES[code]

    def _next(self, count: int, dtype: DType) -> NDArray:
        raw = np.empty(count // 2 if dtype == FLOAT4 else count * dtype.itemsize, np.uint8)
        if self._file.readinto(raw) != raw.size:  # type: ignore[attr-defined]
            raise unreadable(self.path, f"it was truncated while being read. {_TRY_AGAIN}")
        if dtype == FLOAT4:
            return unpack_float4(raw)
        return raw.view(dtype) if np.little_endian else raw.view(dtype).byteswap()

    def read(self, name: str, float_dtype: DType | None) -> NDArray:
        """Return a tensor as a plain array; if it holds floats, in `float_dtype`."""
        entry, stored = self.entries[name], self.dtype(name)
        count = math.prod(entry.shape)
        self._file.seek(entry.offset)
        if float_dtype is None or float_dtype == stored or stored.type not in FORMATS:
            flat = self._next(count, stored)
        else:
            flat, overflowed = np.empty(count, float_dtype), False
            for start in range(0, count, _BLOCK):
                block = self._next(min(_BLOCK, count - start), stored)
                flat[start : start + _BLOCK], overflow = convert(block, float_dtype)
                overflowed |= overflow
            if overflowed:
                report_overflow(f"cast of {name!r}")
        try:
            return flat.reshape(entry.shape)
        except (ValueError, OverflowError) as error:
            raise unreadable(
                self.path, f"NumPy cannot hold the shape of {name!r} ({error})"
            ) from None


@contextlib.contextmanager
def open_tensor_file(path: Path) -> Iterator[TensorFile]:
    """Open a safetensors file, or raise a ValueError that says what is wrong with it."""
    for _ in range(_OPEN_TRIES):
        with path.open("rb") as file:
            tensors = TensorFile(path, file)
            # safetensors opens the path itself. If a save replaced the file in between, the header
            # would describe other bytes than those of `file`.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield tensors
                return
    raise unreadable(path, "it was replaced each time it was opened. Load a copy of it")
