"""The gguf package's reader, within limits. Importing this module needs that package.

`GGUFReader` believes every count in a header, and reads past the end of a file without noticing.
It also makes several arrays for each item of a list, which for a vocabulary takes seconds and
hundreds of megabytes. The subclass checks each step, and leaves lists unread until they are wanted.
"""

import functools
import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from autocast._checkpoint.dtypes import DTYPES
from autocast._checkpoint.tensor_file import Entry
from autocast._context import errstate
from autocast._numerics.formats import BLOCK_FORMATS, NDArray

_LIMITS = {
    "bytes of metadata": 100_000_000,
    "keys of metadata": 16_384,
    "items in lists": 4_000_000,
    "tensors": 16_384,
    "axes in a tensor": 4,
    "values in a tensor": 2**48,
}
_LENGTH = struct.Struct("<Q")  # A string starts with its length.


def _limit(what: str, count: Any) -> None:
    if int(count) > _LIMITS[what]:
        raise ValueError(f"it has {count:,} {what}, and the limit is {_LIMITS[what]:,}")


def _text(data: Any) -> str:
    return str(data, "utf-8", "surrogateescape")  # A token can be part of a character.


def _decode(kind: GGMLQuantizationType, blocks: NDArray) -> NDArray:
    with errstate(all="ignore"):  # A file may hold any scale.
        return gguf.dequantize(blocks, kind)


@functools.cache
def _can_decode(kind: GGMLQuantizationType) -> bool:
    try:
        _decode(kind, np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8))
    except NotImplementedError:
        return False
    return True


def _entry(tensor: gguf.ReaderTensor) -> Entry:
    kind, start = tensor.tensor_type, tensor.data_offset
    entry = Entry(kind.name, tuple(tensor.shape.tolist()[::-1]), start, start + tensor.n_bytes)
    if kind.name in DTYPES:
        return entry
    if format := BLOCK_FORMATS.get(kind.name.lower()):
        return entry._replace(code="F32", format=format)
    if _can_decode(kind):
        return entry._replace(code="F32", decode=functools.partial(_decode, kind))
    return entry


class Header(gguf.GGUFReader):
    """The header of a GGUF file. To make one raises ValueError if it is damaged or past a limit."""

    def __init__(self, file: BinaryIO) -> None:
        self._items = 0
        try:
            super().__init__(file)  # type: ignore[arg-type]  # np.memmap takes an open file too.
        except (KeyError, IndexError) as error:  # A key comes twice, or blocks have no axis.
            raise ValueError(f"{error!s:.200}") from None
        self.entries = {tensor.name: _entry(tensor) for tensor in self.tensors}
        spans = sorted((x.start, x.end, name) for name, x in self.entries.items())
        for (_, end, name), (start, _, other) in itertools.pairwise(spans):
            if start < end:
                raise ValueError(f"the tensors {name!r:.200} and {other!r:.200} overlap")

    def value(self, key: str) -> Any:
        """Return the value of a key of the metadata, or None if there is no such key."""
        if (field := self.fields.get(key)) is None:
            return None
        last = field.parts[-1]
        if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
            offset, data = field.offset + sum(x.nbytes for x in field.parts[:-1]), self.data.data
            return [_text(data[i:j]) for i, j in self._strings(offset, field.parts[-2].item())]
        if field.types == [GGUFValueType.STRING]:
            return _text(last.data)
        return last.tolist() if field.types[0] == GGUFValueType.ARRAY else last.item()

    def metadata(self) -> dict[str, Any]:
        # The reader's first three fields are the version and the counts.
        return {key: self.value(key) for key in [*self.fields][3:]}

    def _require(self, end: int) -> None:
        if end > self.data.size:
            raise ValueError(f"it has {self.data.size:,} bytes, but its header needs {end:,}")

    def _strings(self, offset: int, count: int) -> Iterator[tuple[int, int]]:
        """Yield where each of a list of strings starts and ends."""
        data = self.data.data
        for _ in range(count):
            self._require(start := offset + _LENGTH.size)
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            yield start, offset

    # The steps of GGUFReader

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray:
        if self.byte_order != ("I" if np.little_endian else "S"):
            raise ValueError("it is big-endian, which gguf-convert-endian can change")
        self._require(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _get_str(self, offset: int) -> tuple[NDArray, NDArray]:
        _limit("bytes of metadata", offset + int(self._get(offset, np.uint64)[0]))
        return super()._get_str(offset)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        head = [self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)]
        kind, count, start = GGUFValueType(head[0].item()), head[1].item(), orig_offs + 12
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has nested lists, and the limit is one level, as in llama.cpp")
        self._items += count
        _limit("items in lists", self._items)
        if kind == GGUFValueType.STRING:
            end = max((end for _, end in self._strings(start, count)), default=start)
            items = self._get(start, np.uint8, end - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        _limit("bytes of metadata", start + items.nbytes)
        return 12 + items.nbytes, [*head, items], [2], [GGUFValueType.ARRAY, kind]

    def _build_fields(self, offs: int, count: int) -> int:
        _limit("keys of metadata", count)
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        _limit("tensors", count)
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, lengths, kind, offset = field.parts
            _limit("axes in a tensor", lengths.size)
            _limit("values in a tensor", math.prod(max(1, x) for x in lengths.tolist()))
            self._require(offset.item())
            if kind.item() not in gguf.GGML_QUANT_SIZES:
                raise ValueError(
                    f"{field.name!r:.200} has the type {kind.item()}, which the gguf package does "
                    "not know, though a later version of it may"
                )
        super()._build_tensors(int(start_offs), fields)
