"""The header of a safetensors file: JSON that says where each tensor lies.

safetensors' own reader is not used. It maps the whole file, which fails under a limit on address
space; it aborts the process if a header does not fit in memory; and it hides the offsets.
"""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

from autocast._checkpoint.dtypes import BITS
from autocast._checkpoint.tensor_file import Entry
from autocast._nest import MAX_DEPTH

METADATA = "__metadata__"
MAX_JSON_BYTES = 100_000_000  # This is safetensors' limit for a header.
_LENGTH_BYTES = 8  # A file starts with the length of its header, in this many bytes.
_MAX_AXES = 64  # This is NumPy's limit.


def json_object(text: str | bytes) -> dict[str, Any]:
    """Return a JSON object, or raise ValueError.

    The depth is limited here because the depth at which `json` fails depends on Python's version.
    """
    too_deep = ValueError(f"its JSON is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise ValueError("its JSON is not an object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        parts = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for part in parts for x in part if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return value


def are_sizes(value: Any) -> bool:
    is_list = isinstance(value, list) and len(value) <= _MAX_AXES
    return is_list and all(type(x) is int and 0 <= x < 2**64 for x in value)


def _entry(name: str, fields: Any, data_start: int) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": shape, "data_offsets": [start, end]} if (
            are_sizes(shape) and are_sizes([start, end]) and start <= end
        ):
            # A dtype that is not known is an error only when that tensor is read.
            if code in BITS and math.prod(shape) * BITS[code] != 8 * (end - start):
                raise ValueError(
                    f"its entry {name!r:.200} has {end - start} bytes for {code} of shape {shape}"
                )
            return Entry(code, tuple(shape), data_start + start, data_start + end)
    raise ValueError(
        f"its entry {name!r:.200} is {fields!r:.100}, but should be an object with a dtype, a "
        "shape and two data_offsets"
    )


def read_header(file: BinaryIO) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the entries, in the order of the file, and the metadata; or raise ValueError."""
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    position = _LENGTH_BYTES + length
    if length > MAX_JSON_BYTES or position > size:
        raise ValueError(f"header too large: {length} bytes, in a file of {size}")
    header = json_object(file.read(length).decode())
    metadata = {} if (found := header.pop(METADATA, None)) is None else found
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise ValueError(f"its {METADATA} is {metadata!r:.100}, but should map strings to strings")
    for text in (*header, *metadata, *metadata.values()):
        text.encode()  # This refuses half a surrogate pair, which `json` lets through.
    entries = {name: _entry(name, header.pop(name), position) for name in sorted(header)}
    # Empty tensors share a position. They stay sorted by name, so that all ranks get one order.
    entries = dict(sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)))
    for name, entry in entries.items():
        if entry.start != position:
            raise ValueError(f"its entry {name!r:.200} does not start where the one before ends")
        position = entry.end
    if position != size:
        raise ValueError(f"it has {size} bytes, but its header describes {position}")
    return entries, dict(sorted(metadata.items()))


def sort_metadata(path: Path) -> None:
    """Sort a file's metadata in place. safetensors writes it in an order that changes by chance."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
        header[METADATA] = dict(sorted(header[METADATA].items()))
        # This is JSON's shortest form, so it is no longer than what it replaces.
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        file.seek(_LENGTH_BYTES)
        file.write(text.ljust(length))
