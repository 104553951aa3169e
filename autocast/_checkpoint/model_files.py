"""Finds the files of a model: a single one, the shards of an index, or those of a folder."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from autocast import _arguments
from autocast._checkpoint import gguf_file, npz_file
from autocast._checkpoint.header import MAX_JSON_BYTES, json_object
from autocast._checkpoint.safetensors_file import SafetensorsFile
from autocast._checkpoint.tensor_file import FROM_TORCH, TensorFile, unreadable

_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors.*index*.json",  # a variant's, such as model.safetensors.index.fp16.json
    "*.safetensors",
)
_SHARD_NUMBER = re.compile(r"\d+[-_]of[-_](\d+)")


@dataclasses.dataclass
class Checkpoint:
    """The open files of a model. `files` maps each tensor's name to the one of `parts` with it."""

    files: dict[str, TensorFile]
    parts: list[TensorFile]

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return {key: value for part in self.parts for key, value in part.metadata().items()}


def _file_in(folder: Path) -> Path:
    for pattern in _IN_A_FOLDER:
        if found := sorted(path for path in folder.glob(pattern) if not path.name.startswith(".")):
            break
    else:
        raise FileNotFoundError(
            f"cannot load '{folder}': the folder has no *.safetensors file, nor an index of them. "
            "Name the folder or the file that has the weights, such as a GGUF or .npz file. If "
            f"that is torch's, {FROM_TORCH}."
        )
    names = ", ".join(path.name for path in found[:5]) + ", ..." * (len(found) > 5)
    if all((shard := _SHARD_NUMBER.search(path.name)) and int(shard[1]) > 1 for path in found):
        raise unreadable(
            folder,
            f"it has shards of a model ({names}), but no index. Download every shard, and the "
            "*.safetensors.index.json file",
        )
    if len(found) > 1:
        raise unreadable(folder, f"it has several files and no one index ({names}). Name one")
    # A variant is mostly a narrower copy, so the model that it was made from comes first.
    original = folder / f"{found[0].name.rpartition('.safetensors')[0]}.safetensors"
    return original if pattern == _IN_A_FOLDER[3] and original.is_file() else found[0]


def read_json(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or raise ValueError."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"it has over {MAX_JSON_BYTES} bytes, too large for an index")
    return json_object(path.read_bytes())


def _shard_name(index: Path, shard: object) -> str:
    """Return the name of a file beside `index`, with no folder and no drive on any system.

    Links are not resolved, because the files in a model cache link to another folder.
    """
    name = re.sub(r"^(\./+)+", "", shard) if isinstance(shard, str) else ""
    if name in ("", "..") or "\0" in name or PureWindowsPath(name).name != name:
        raise unreadable(
            index,
            f"it names the shard {shard!r:.200}, which is no file in its folder. Put the shard or "
            "a link to it there, and write its name alone in the index",
        )
    return name


def _read_index(path: Path, not_tensors: ValueError) -> dict[str, str]:
    """Return the name of each tensor's shard, from a file that is not a safetensors file.

    If it is not JSON either, its suffix decides which of the two errors is the useful one.
    """
    try:
        shards = read_json(path).get("weight_map")
    except ValueError as error:
        if path.suffix != ".json":
            raise not_tensors from None
        raise unreadable(
            path, f"it is a truncated or damaged index ({error}). Download it again"
        ) from None
    if not isinstance(shards, dict):
        raise unreadable(path, "it is JSON with no 'weight_map'. Name the weights' file or folder")
    return {name: _shard_name(path, shard) for name, shard in shards.items()}


def _unlisted_shards(folder: Path, listed: list[str]) -> list[str]:
    """Return the files that differ from a listed shard only in their number."""

    def series(name: str) -> str:
        return _SHARD_NUMBER.sub(r"/\1", name)

    known = {series(name) for name in listed}
    return sorted({name for name in os.listdir(folder) if series(name) in known} - {*listed})


def _open_shards(index: Path, places: dict[str, str]) -> Checkpoint:
    listed = list(dict.fromkeys(places.values()))
    shards: dict[str, TensorFile] = {}
    for shard in listed + _unlisted_shards(index.parent, listed):
        # Path.is_file would raise an OSError for a name that is too long.
        if not os.path.isfile(path := index.parent / shard):
            raise FileNotFoundError(
                f"cannot load '{index}': its shard {shard!r} is missing. Download it too."
            )
        with path.open("rb") as file:
            shards[shard] = SafetensorsFile(path, file)
    for name, shard in places.items():
        if name not in shards[shard].entries:
            raise unreadable(
                index, f"it puts {name!r} in {shard!r}, which lacks it. Download both again"
            )
    files = {name: shards[shard] for name, shard in places.items()}
    for shard, tensors in shards.items():
        for name in tensors.entries:
            if files.setdefault(name, tensors) is not tensors and name not in places:
                raise unreadable(
                    index,
                    f"{name!r} is in both {files[name].path.name!r} and {shard!r}. Add it to the "
                    "index's 'weight_map', with the shard to read it from",
                )
    return Checkpoint(files, [*shards.values()])


def _whole_of(*parts: TensorFile) -> Checkpoint:
    return Checkpoint({name: part for part in parts for name in part.entries}, [*parts])


def _open(path: Path, stack: contextlib.ExitStack) -> Checkpoint:
    if path.exists() and not path.is_file():  # To open a pipe would wait for its writer.
        raise unreadable(path, "it is not a regular file. Copy its contents to one")
    file = stack.enter_context(path.open("rb"))
    start = file.read(9)
    file.seek(0)
    if start.startswith(gguf_file.MAGIC):
        return _whole_of(*gguf_file.open_parts(path, file))
    # The length of a safetensors header can look like a zip archive's start, but a brace follows.
    if start.startswith(npz_file.MAGIC) and not start.endswith(b"{"):
        return _whole_of(npz_file.NpzFile(path, file))
    try:
        return _whole_of(SafetensorsFile(path, file))
    except ValueError as error:
        places = _read_index(path, not_tensors=error)
    return _open_shards(path, places)


def file_at(location: str | os.PathLike[str]) -> Path:
    """Return the file or the index that a path stands for, which may be that of a folder."""
    path = Path(_arguments.path("path", location))
    return _file_in(path) if path.is_dir() else path


@contextlib.contextmanager
def open_checkpoint(location: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    """Open a file, an index or a folder, or raise an error that says what is wrong with it."""
    path = file_at(location)
    with contextlib.ExitStack() as stack:
        checkpoint = None
        # The error is raised after this one has gone, with the memory that its traceback holds.
        with contextlib.suppress(MemoryError):
            checkpoint = _open(path, stack)
        if checkpoint is None:
            raise unreadable(
                path, "its list of tensors does not fit in memory. Allow the process more memory"
            )
        yield checkpoint
