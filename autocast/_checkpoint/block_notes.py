"""QuantizedArrays in a safetensors file: tensors of blocks, and JSON metadata that describes them.

The JSON is ``{"version": 1, "tensors": {NAME: NOTE}}``. A note is ``{"format", "shape", "axis"}``
for the tensor NAME, which holds `to_blocks()`. Or it is ``{"same_as", "axes"}``, for a name that
has no tensor because it is a transpose of another.
"""

import json
from typing import Any

from autocast._checkpoint.dtypes import CODES
from autocast._checkpoint.header import are_sizes, json_object
from autocast._checkpoint.tensor_file import TRY_AGAIN, Entry
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.formats import BLOCK_FORMATS
from autocast._numerics.formats.block_formats import row_bytes

KEY = "autocast_quantized"
_VERSION = 1


def with_blocks(leaves: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return `leaves` with blocks for their QuantizedArrays, and the metadata for those."""
    stored = {name: leaf for name, leaf in leaves.items() if type(leaf) is not QuantizedArray}
    notes: dict[str, Any] = {}
    owners: dict[int, str] = {}
    # The name that keeps the blocks is one for which they need no rearranging, if there is one.
    names = sorted(leaves.keys() - stored.keys())
    for name in sorted(names, key=lambda x: not leaves[x].to_blocks().flags.c_contiguous):
        q = leaves[name]
        if (owner := owners.setdefault(id(q._blocks), name)) == name:
            stored[name] = q.to_blocks().view(q.format.storage)
            notes[name] = {"format": q.format.name, "shape": q.shape, "axis": q.axis}
        else:
            notes[name] = {"same_as": owner, "axes": [*map(leaves[owner]._order.index, q._order)]}
    text = json.dumps({"version": _VERSION, "tensors": notes}, sort_keys=True)
    return stored, {KEY: text} if notes else {}


def _damaged(cause: object) -> ValueError:
    return ValueError(f"its metadata {KEY!r} is damaged ({cause}). {TRY_AGAIN}")


def _of_blocks(name: str, note: Any, entry: Entry) -> Entry:
    match note:
        case {"format": str(kind), "shape": shape, "axis": axis} if (
            are_sizes(shape) and are_sizes([axis]) and axis < len(shape)
        ):
            if (format := BLOCK_FORMATS.get(kind)) is None:
                raise ValueError(
                    f"{name!r:.200} is in the format {kind!r:.40}, but this version of autocast "
                    f"has only {', '.join(BLOCK_FORMATS)}. Upgrade autocast"
                )
            row = row_bytes(format, shape[axis]) // format.storage.itemsize
            needed = CODES[format.storage], (*shape[:axis], *shape[axis + 1 :], row)
            if (found := (entry.code, entry.shape)) != needed:
                raise _damaged(f"{kind} of shape {shape} needs {needed}, but {name!r} is {found}")
            return entry._replace(code="F32", shape=tuple(shape), format=format, axis=axis)
    raise _damaged(f"{name!r:.200} is {note!r:.100}, but needs a format, a shape and an axis")


def _of_tie(name: str, note: Any, owners: dict[str, Entry]) -> Entry:
    match note:
        case {"same_as": str(owner), "axes": axes} if owner in owners and are_sizes(axes):
            if sorted(axes) == [*range(len(shape := owners[owner].shape))]:
                return Entry("F32", tuple(shape[x] for x in axes), 0, 0, tie=(owner, tuple(axes)))
    raise _damaged(f"{name!r:.200} is {note!r:.100}, but has no tensor and is no transpose of one")


def entries_of(text: str, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Return the entries of the QuantizedArrays that `text` describes, or raise ValueError."""
    try:
        described = json_object(text)
    except ValueError as error:
        raise _damaged(error) from None
    version, notes = described.get("version"), described.get("tensors")
    if type(version) is int and version > _VERSION:
        raise ValueError(
            f"its quantized weights are stored in version {version!r:.20} of their format, but "
            f"this autocast reads version {_VERSION}. Upgrade autocast"
        )
    if type(version) is not int or version != _VERSION or not isinstance(notes, dict):
        raise _damaged(f"it needs the version {_VERSION}, and an object of tensors")
    owners = {x: _of_blocks(x, note, entries[x]) for x, note in notes.items() if x in entries}
    return owners | {x: _of_tie(x, note, owners) for x, note in notes.items() if x not in entries}
