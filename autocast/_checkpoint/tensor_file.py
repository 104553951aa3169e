"""Reads tensors from one file, once the header of its format has said where they lie."""

import contextlib
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from autocast._checkpoint.dtypes import DTYPES, FLOAT4, unpack_float4
from autocast._numerics.dispatch.quantized import QuantizedArray, from_blocks
from autocast._numerics.formats import FORMATS, BlockFormat, DType, NDArray
from autocast._numerics.kernels.blocks import decode
from autocast._numerics.kernels.conversion import convert

CHUNK = 1 << 18  # About this many values are read and converted at a time.
FROM_TORCH = "convert it with `autocast.save(new_path, torch.load(path, 'cpu', weights_only=True))`"
OTHER_ZIP = f"a zip archive. If it is torch's, {FROM_TORCH}; if not, unpack it"
TRY_AGAIN = "Download or save it again"


class Entry(NamedTuple):
    """A tensor's dtype code and shape, and the positions in the file that bound its bytes.

    A tensor of blocks has the code of float32, and is stored as rows along `axis`.
    """

    code: str
    shape: tuple[int, ...]
    start: int
    end: int
    format: BlockFormat | None = None
    # This decodes blocks for which autocast has no format.
    decode: Callable[[NDArray], NDArray] | None = None
    axis: int = -1
    tie: tuple[str, tuple[int, ...]] | None = None  # the tensor that it is, and its axes' order

    @property
    def has_blocks(self) -> bool:
        return self.format is not None or self.decode is not None


def unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(f"cannot load '{path}': {cause}.")


def _version(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class TensorFile:
    """The tensors of a file, on demand. A subclass for each format reads `entries`.

    They are read from `file` while that is open, so a save that replaces it does no harm. After
    that the path is opened for each one, since a model may have more shards than can be open.
    """

    entries: dict[str, Entry]

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file, self._version = path, file, _version(file)
        self._mapping: mmap.mmap | None = None
        self.on_read: Callable[[int], object] = lambda size: None

    def metadata(self) -> dict[str, Any]:
        return {}

    def dtype(self, name: str) -> DType:
        code = self.entries[name].code
        if code not in DTYPES:
            raise self._unknown(name, f"but autocast reads only {', '.join(DTYPES)}")
        return DTYPES[code]

    def _unknown(self, name: str, cause: str) -> ValueError:
        return unreadable(
            self.path,
            f"{name!r} has the dtype {self.entries[name].code!r:.40}, {cause}. Have it saved in "
            "another, or leave it out of a nest and use restore with partial=True",
        )

    # Bytes

    def _changed(self) -> ValueError:
        return unreadable(self.path, "it was changed while being read. Load it again")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") if self._file.closed else contextlib.nullcontext(self._file) as f:
            if f is not self._file and _version(f) != self._version:
                raise self._changed()
            yield f

    def _bytes(self, name: str, size: int) -> Iterator[NDArray]:
        """Yield the bytes of a tensor, `size` at a time. Numbers are little-endian."""
        entry = self.entries[name]
        with self._opened() as file:
            file.seek(entry.start)
            for start in range(entry.start, entry.end, size):
                raw = np.empty(min(size, entry.end - start), np.uint8)
                if file.readinto(raw) != raw.size:  # type: ignore[attr-defined]
                    raise self._changed()
                self.on_read(raw.size)
                yield raw

    def _is_mappable(self, name: str) -> bool:
        # Kernels may rely on a block's scales being aligned, which NumPy cannot see in bytes.
        entry = self.entries[name]
        return entry.format is None or entry.start % math.gcd(entry.format.block_bytes, 4) == 0

    def _all_bytes(self, name: str, mapped: bool) -> NDArray:
        entry = self.entries[name]
        if not (size := entry.end - entry.start):
            return np.empty(0, np.uint8)
        if not (mapped and self._is_mappable(name)):
            [raw] = self._bytes(name, size)
            return raw
        if self._mapping is None:
            with self._opened() as file:
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(self._mapping) < entry.end:
            raise self._changed()
        self.on_read(size)
        return np.frombuffer(self._mapping, np.uint8, size, entry.start)

    # Values

    def _values(self, name: str, raw: NDArray) -> NDArray:
        if (dtype := self.dtype(name)) == FLOAT4:
            return unpack_float4(raw)
        return raw.view(dtype) if np.little_endian else raw.view(dtype).byteswap()

    def rows(self, name: str, length: int | None = None) -> Iterator[NDArray]:
        """Yield a tensor's rows along its `axis`, some at a time. Blocks are decoded.

        A tensor with no blocks can be cut into rows of another `length`.
        """
        entry = self.entries[name]
        if not (size := math.prod(entry.shape)):
            return
        length = length or (entry.shape[entry.axis] if entry.shape else 1)
        count = max(1, CHUNK // length)
        count += count % 2 if entry.code == "F4" else 0  # This keeps to whole bytes.
        part = (entry.end - entry.start) * count * length // size
        for raw in self._bytes(name, part):
            if entry.format is not None:
                yield decode(entry.format, raw.reshape(-1, part // count), length)
            else:
                values = entry.decode(raw) if entry.decode else self._values(name, raw)
                yield values.reshape(-1, length)

    def gather(self, name: str, rows: Iterable[NDArray], dtype: DType) -> NDArray:
        """Return `rows` as one tensor of `dtype`, or raise OverflowError."""
        flat, start = np.empty(math.prod(self.entries[name].shape), dtype), 0
        for part in rows:
            flat[start : start + part.size], overflowed = convert(part.ravel(), dtype)
            if overflowed:
                raise OverflowError(f"{name!r} has values that {dtype} cannot hold")
            start += part.size
        return self._shaped(name, flat)

    def _shaped(self, name: str, flat: NDArray) -> NDArray:
        shape, axis = self.entries[name].shape, self.entries[name].axis
        try:
            if axis == -1:
                return flat.reshape(shape)
            rows = flat.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis])
            return np.moveaxis(rows, -1, axis)
        except (ValueError, OverflowError) as error:
            raise unreadable(
                self.path, f"NumPy cannot hold the shape of {name!r} ({error}). {TRY_AGAIN}"
            ) from None

    def check(self, name: str) -> None:
        """Raise ValueError if a tensor has a dtype or a shape that cannot be read."""
        dtype = self.dtype(name)
        if 0 in self.entries[name].shape:  # The size of the file bounds any other shape.
            self._shaped(name, np.empty(0, dtype))

    def read(self, name: str, float_dtype: DType | None, mapped: bool = False) -> NDArray:
        """Return a tensor as a plain array; floats in `float_dtype`, or raise OverflowError."""
        entry, stored = self.entries[name], self.dtype(name)
        if entry.tie:
            return self.read(entry.tie[0], float_dtype).transpose(entry.tie[1])
        dtype = stored if float_dtype is None or stored.type not in FORMATS else float_dtype
        if entry.has_blocks or dtype != stored:
            return self.gather(name, self.rows(name, None if entry.has_blocks else 1), dtype)
        return self._shaped(name, self._values(name, self._all_bytes(name, mapped)))

    def read_blocks(self, name: str, mapped: bool) -> QuantizedArray:
        """Return a tensor that has a `format`, as it is stored."""
        entry = self.entries[name]
        assert entry.format is not None
        blocks = self._all_bytes(name, mapped)
        return from_blocks(blocks, entry.format, entry.shape, entry.axis % len(entry.shape))
