"""Finds the files of a model: a single one, the shards of an index, or those of a folder."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from autocast._checkpoint.tensor_file import TensorFile, open_tensor_file, unreadable
from autocast._nest import MAX_DEPTH

_MAX_INDEX_BYTES = 100_000_000  # This is also safetensors' limit for a header.
_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
)


class Checkpoint(NamedTuple):
    """The open files of a model. `files` maps each tensor's name to the file that holds it."""

    files: dict[str, TensorFile]
    metadata: dict[str, str]


def _file_in(folder: Path) -> Path:
    for pattern in _IN_A_FOLDER:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise unreadable(folder, f"it has several files and no one index ({names}). Name one")
        if found:
            return found[0]
    raise FileNotFoundError(
        f"cannot load '{folder}': the folder has no *.safetensors or *.safetensors.index.json file"
    )


def _is_bare_name(name: object) -> bool:
    """Return whether `name` has no folder and no drive in it, on any system."""
    if not isinstance(name, str) or name in ("", "..") or "\0" in name:
        return False
    return PureWindowsPath(name).name == name


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or raise ValueError.

    The depth is limited here because the depth at which `json` fails depends on Python's version.
    """
    if path.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError(f"it has over {_MAX_INDEX_BYTES} bytes, too large for an index")
    too_deep = ValueError(f"its JSON is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(path.read_bytes())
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


def _read_index(path: Path, not_tensors: ValueError) -> dict[str, str]:
    """Return the name of each tensor's shard, from a file that is not a safetensors file.

    If it is not JSON either, its suffix decides which of the two errors is the useful one.
    """
    try:
        shards = _read_json_object(path).get("weight_map")
    except ValueError as error:
        if path.suffix != ".json":
            raise not_tensors from None
        raise unreadable(path, f"it is a truncated or damaged index ({error})") from None
    if not isinstance(shards, dict):
        raise unreadable(path, "it is JSON with no 'weight_map'. Name the weights' file or folder")
    for shard in shards.values():
        # Links are not resolved, because the files in a model cache link to another folder.
        if not _is_bare_name(shard):
            raise unreadable(path, f"it names the shard {shard!r}, which is no file in its folder")
    return shards


@contextlib.contextmanager
def open_checkpoint(location: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    path = Path(location)
    if path.is_dir():
        path = _file_in(path)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open_tensor_file(path))
        except ValueError as error:
            shards = _read_index(path, not_tensors=error)
        else:
            yield Checkpoint(dict.fromkeys(file.entries, file), file.metadata)
            return
        files = {}
        for shard in dict.fromkeys(shards.values()):
            # Path.is_file would raise an OSError for a name that is too long.
            if not os.path.isfile(path.parent / shard):
                raise FileNotFoundError(
                    f"cannot load '{path}': its shard {shard!r} is missing. Download it too."
                )
            files[shard] = stack.enter_context(open_tensor_file(path.parent / shard))
        for name, shard in shards.items():
            if name not in files[shard].entries:
                raise unreadable(
                    path, f"it puts {name!r} in {shard!r}, which lacks it. Download both again"
                )
        metadata = {key: value for file in files.values() for key, value in file.metadata.items()}
        yield Checkpoint({name: files[shard] for name, shard in shards.items()}, metadata)
