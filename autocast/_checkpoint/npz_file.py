"""Opens an .npz file: a zip archive of .npy files, of which none may be a pickle."""

import contextlib
import io
import math
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from autocast._checkpoint.dtypes import CODES
from autocast._checkpoint.header import are_sizes
from autocast._checkpoint.tensor_file import OTHER_ZIP, TRY_AGAIN, Entry, TensorFile, unreadable
from autocast._numerics.formats import DType, NDArray

MAGIC = b"PK\x03\x04", b"PK\x05\x06"  # An empty archive starts with the second.
# A small archive can claim any size, so it may unpack only to the greater of these.
_MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES = 100, 256_000_000
_MAX_HEADER_BYTES = 10_012  # This is NumPy's limit, with the bytes that come first.
_READ_BYTES = 1 << 20  # zipfile makes a copy of each read.
_LOCAL_HEADER = struct.Struct("<26x2H")  # It ends with the lengths of the two fields that follow.
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_OF_ZIPFILE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, struct.error, OverflowError
_OF_NUMPY = ValueError, TypeError, IndexError, SyntaxError, tokenize.TokenError


class _Member(NamedTuple):
    info: zipfile.ZipInfo
    offset: int  # The values start here in the .npy file.
    dtype: DType
    is_fortran: bool


class NpzFile(TensorFile):
    """The positions in `entries` hold only for members that are not compressed."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(path, file)
        with self._reading():
            self._archive = zipfile.ZipFile(file)
        infos, size = self._archive.infolist(), os.fstat(file.fileno()).st_size
        if not all(info.filename.endswith(".npy") for info in infos):
            raise unreadable(path, f"it is {OTHER_ZIP}")
        unpacked = sum(info.file_size for info in infos)
        if unpacked > max(_MAX_EXPANSION * size, _ALWAYS_ALLOWED_BYTES):
            raise unreadable(
                path,
                f"it would unpack from {size:,} bytes to {unpacked:,}, and the limit is "
                f"{_MAX_EXPANSION} times its size or {_ALWAYS_ALLOWED_BYTES:,} bytes. If you trust "
                "it, convert it with `autocast.save(new_path, np.load(path))`",
            )
        self.entries, self._members = {}, dict[str, _Member]()
        with self._reading():
            for info in infos:
                self._add(info, size)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (*_OF_ZIPFILE, *_OF_NUMPY) as error:
            cause = f"{error!s:.200}" or "it ends too soon"
            raise unreadable(
                self.path, f"it is a truncated or damaged .npz file ({cause}). {TRY_AGAIN}"
            ) from None

    def _add(self, info: zipfile.ZipInfo, size: int) -> None:
        name = info.filename.removesuffix(".npy")
        if name in self.entries:
            raise ValueError(f"{name!r} is in it twice")
        # Other methods unpack all that they are given, whatever size is claimed.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name!r} is compressed by a method that np.savez does not use")
        if not 0 <= info.header_offset <= size - info.compress_size:
            raise ValueError(f"{name!r} lies outside it")
        with self._archive.open(info) as member:
            header = io.BytesIO(member.read(_MAX_HEADER_BYTES))
        if (version := np.lib.format.read_magic(header)) not in _HEADER_READERS:
            raise ValueError(f"{name!r} is in version {version} of .npy, not (1, 0) or (2, 0)")
        shape, is_fortran, dtype = _HEADER_READERS[version](header)
        offset, shape = header.tell(), tuple(map(int, shape))
        held = info.file_size - offset
        is_filled = dtype.hasobject or math.prod(shape) * dtype.itemsize == held
        if not (are_sizes([*shape]) and is_filled):
            raise ValueError(f"{name!r} has {held} bytes for {dtype} of shape {shape}")
        self._file.seek(info.header_offset)
        fields = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        start = self._file.tell() + sum(fields) + offset
        code = CODES.get(dtype.newbyteorder("="), str(dtype))
        self.entries[name] = Entry(code, shape, start, start + held)
        self._members[name] = _Member(info, offset, dtype, is_fortran)

    def dtype(self, name: str) -> DType:
        dtype = self._members[name].dtype
        if dtype.hasobject:
            raise self._unknown(name, "and so is a pickle, which can run code when it is loaded")
        if not dtype.itemsize or (dtype.kind == "V" and not dtype.names):
            raise self._unknown(name, "which is all that .npy keeps of a dtype such as bfloat16")
        return dtype.newbyteorder("=")

    def _is_mappable(self, name: str) -> bool:
        info, _, _, is_fortran = self._members[name]
        is_whole = info.compress_type == zipfile.ZIP_STORED and info.compress_size == info.file_size
        return is_whole and not is_fortran

    def _unpacked(self, name: str, size: int) -> Iterator[NDArray]:
        info, offset, _, _ = self._members[name]
        with self._reading(), self._archive.open(info) as member:
            member.read(offset)
            for start in range(offset, info.file_size, size):
                raw = np.empty(min(size, info.file_size - start), np.uint8)
                for piece in np.split(raw, range(_READ_BYTES, raw.size, _READ_BYTES)):
                    if member.readinto(piece) != piece.size:  # type: ignore[attr-defined]
                        raise EOFError
                    self.on_read(piece.size)
                yield raw

    def _bytes(self, name: str, size: int) -> Iterator[NDArray]:
        info, _, dtype, is_fortran = self._members[name]
        if not is_fortran:
            yield from self._unpacked(name, size)
            return
        [raw] = self._unpacked(name, info.file_size)  # No row is whole before the last column.
        values = raw.view(dtype).reshape(self.entries[name].shape, order="F")
        for start in range(0, values.size, count := size // dtype.itemsize):
            yield values.flat[start : start + count].view(np.uint8)

    def _values(self, name: str, raw: NDArray) -> NDArray:
        return raw.view(self._members[name].dtype).astype(self.dtype(name), copy=False)
