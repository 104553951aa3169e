"""Reads one safetensors file, and says what is wrong with one that is not."""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from autocast._checkpoint.dtypes import DTYPES, FLOAT4, unpack_float4
from autocast._nest import MAX_DEPTH
from autocast._numerics.dispatch.rounding import report_overflow
from autocast._numerics.formats import FORMATS, DType, NDArray
from autocast._numerics.kernels.conversion import convert

MAX_JSON_BYTES = 100_000_000  # safetensors' limit for a header, and ours for an index
_BLOCK = 1 << 18  # values read and cast at a time
_PICKLE = "Loading one can run code, so convert it to safetensors where you trust it"
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file. Read it with h5py, then write it with autocast.save",
    b"\x93NUMPY": "a .npy file. Read it with np.load",
    b"GGUF": "a GGUF file. Download the model's safetensors weights instead",
    b"PK\x03\x04": f"a zip archive, such as an .npz or torch.save's pickle. {_PICKLE}",
    **{bytes([0x80, protocol]): f"a pickle. {_PICKLE}" for protocol in range(2, 6)},
    **dict.fromkeys((b"<!doctype", b"<!DOCTYPE", b"<html"), "a web page. Download the file again"),
}
_TRUNCATED = "Download or save it again"


def unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(f"cannot load '{path}': {cause}.")


def parse_json(data: bytes) -> Any:
    """Raise ValueError for what is not JSON, or is nested too deep for any Python to read."""
    try:
        level = [value := json.loads(data)]
        for _ in range(MAX_DEPTH):
            parts = (x.values() if isinstance(x, dict) else x for x in level)
            level = [x for part in parts for x in part if isinstance(x, dict | list)]
        if not level:
            return value
    except RecursionError:
        pass
    raise ValueError(f"its JSON is nested more than {MAX_DEPTH} deep")


def looks_like_tensors(start: bytes) -> bool:
    """Return whether a file starts with the length of a header, then with JSON."""
    return start[4:8] == bytes(4) and start[8:].lstrip()[:1] == b"{"


def _diagnose(file: BinaryIO, complaint: object) -> str:
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    start = file.read(64)
    if not looks_like_tensors(start):
        for magic, what in _FOREIGN.items():
            if start.startswith(magic):
                return f"it is {what}"
        if size <= 8:
            return f"it is {'truncated' if size else 'empty'}, with {size} bytes. {_TRUNCATED}"
        return f"it is not a safetensors file ({complaint})"
    if 8 + (length := int.from_bytes(start[:8], "little")) > size:
        return f"it is truncated within its header, at {size} bytes. {_TRUNCATED}"
    if length > MAX_JSON_BYTES:
        return f"it has a header of {length} bytes, and the limit is {MAX_JSON_BYTES}. Shard it"
    return f"it is truncated or damaged, at {size} bytes ({complaint}). {_TRUNCATED}"


class Entry(NamedTuple):
    code: str
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """The header of an open file, and its tensors on demand.

    safetensors checks the file. The bytes are read here, because its NumPy reader lacks float8 and
    cannot cast a tensor without holding all of it.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        import safetensors

        self.path, self._file = path, file
        try:
            with safetensors.safe_open(path, framework="np", backend="pread"):
                length = int.from_bytes(file.read(8), "little")
                header: dict[str, Any] = parse_json(file.read(length))
        except (safetensors.SafetensorError, ValueError) as error:
            raise unreadable(path, _diagnose(file, error)) from None
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.entries = {
            name: Entry(info["dtype"], tuple(info["shape"]), 8 + length + info["data_offsets"][0])
            for name, info in header.items()
        }

    def dtype(self, name: str) -> DType:
        code = self.entries[name].code
        if code not in DTYPES:
            raise unreadable(
                self.path, f"{name!r} has the dtype {code}, which autocast cannot read"
            )
        return DTYPES[code]

    def _next(self, count: int, dtype: DType) -> NDArray:
        raw = np.empty(count // 2 if dtype == FLOAT4 else count * dtype.itemsize, np.uint8)
        if self._file.readinto(raw) != raw.size:  # type: ignore[attr-defined]
            raise unreadable(self.path, f"it was truncated while being read. {_TRUNCATED}")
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
