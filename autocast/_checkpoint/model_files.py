"""Finds the files of a model: a single one, the shards of an index, or those of a folder."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from autocast._checkpoint.tensor_file import (
    MAX_JSON_BYTES,
    TensorFile,
    looks_like_tensors,
    parse_json,
    unreadable,
)

_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
)


class Model(NamedTuple):
    files: dict[str, TensorFile]  # by tensor name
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


def _is_index(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    text = start.decode(json.detect_encoding(start), "ignore")
    return not looks_like_tensors(start) and start[4:8] != bytes(4) and text.lstrip()[:1] == "{"


def _is_bare_name(name: object) -> bool:
    """Return whether `name` has no folder and no drive in it, on any system."""
    if not isinstance(name, str) or name in ("", "..") or "\0" in name:
        return False
    return PureWindowsPath(name).name == name


def _read_index(path: Path) -> dict[str, str]:
    """Return the name of each tensor's shard."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise unreadable(path, f"it is JSON of over {MAX_JSON_BYTES} bytes, too large for an index")
    try:
        shards = parse_json(path.read_bytes()).get("weight_map")
    except ValueError as error:
        raise unreadable(path, f"it is a truncated or damaged index ({error})") from None
    if not isinstance(shards, dict):
        raise unreadable(path, "it is JSON with no 'weight_map'. Name the weights' file or folder")
    for shard in shards.values():
        # Only the name is checked: a model cache's files are links to another folder.
        if not _is_bare_name(shard):
            raise unreadable(path, f"it names the shard {shard!r}, which is no file in its folder")
    return shards


@contextlib.contextmanager
def open_model(location: str | os.PathLike[str]) -> Iterator[Model]:
    path = Path(location)
    if path.is_dir():
        path = _file_in(path)
    with contextlib.ExitStack() as stack:

        def open_file(path: Path) -> TensorFile:
            return TensorFile(path, stack.enter_context(path.open("rb")))

        if not _is_index(path):
            file = open_file(path)
            yield Model(dict.fromkeys(file.entries, file), file.metadata)
            return
        shards = _read_index(path)
        files = {}
        for shard in dict.fromkeys(shards.values()):
            if not os.path.isfile(path.parent / shard):  # Path.is_file raises if it is too long
                raise FileNotFoundError(
                    f"cannot load '{path}': its shard {shard!r} is missing. Download it too."
                )
            files[shard] = open_file(path.parent / shard)
        for name, shard in shards.items():
            if name not in files[shard].entries:
                raise unreadable(
                    path, f"it puts {name!r} in {shard!r}, which lacks it. Download both again"
                )
        metadata = {key: value for file in files.values() for key, value in file.metadata.items()}
        yield Model({name: files[shard] for name, shard in shards.items()}, metadata)
