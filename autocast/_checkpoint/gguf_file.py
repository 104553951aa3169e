"""Opens a GGUF file, or all the parts of a model that llama-gguf-split has cut."""

import errno
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from autocast._checkpoint.dtypes import DTYPES
from autocast._checkpoint.tensor_file import TensorFile, unreadable
from autocast._numerics.formats import DType

if TYPE_CHECKING:
    from autocast._checkpoint.gguf_header import Header

MAGIC = b"GGUF"
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


class GGUFFile(TensorFile):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(path, file)
        header = self._header()
        self.entries = header.entries
        self.part, self.parts, self.tensors_in_all = (
            header.value(f"split.{key}") for key in ("no", "count", "tensors.count")
        )

    def _header(self) -> "Header":
        try:
            from autocast._checkpoint.gguf_header import Header
        except ModuleNotFoundError as error:
            raise ImportError(
                f"cannot load '{self.path}': to read GGUF needs the gguf package ({error}). Run "
                "`pip install gguf`, or install autocast with its gguf extra."
            ) from None
        with self._opened() as file:
            try:
                return Header(file)
            except ValueError as error:
                raise unreadable(
                    self.path,
                    f"it is a GGUF file that is truncated, damaged or not supported ({error}). "
                    "Download it again. If it is whole and you trust it, try gguf.GGUFReader",
                ) from None
            except OSError as error:
                if error.errno != errno.ENOMEM:
                    raise
                raise unreadable(
                    self.path,
                    "the gguf package cannot map it. Allow the process more address space",
                ) from None

    def metadata(self) -> dict[str, Any]:
        """Read the header again, since a vocabulary is too large to keep in case it is wanted."""
        return {} if self.part else self._header().metadata()

    def dtype(self, name: str) -> DType:
        if self.entries[name].code not in DTYPES:
            raise self._unknown(name, "which neither autocast nor the gguf package can decode")
        return super().dtype(name)


def open_parts(path: Path, file: BinaryIO) -> list[GGUFFile]:
    """Return the file, or if it is any part of a split model, all the parts."""
    given = GGUFFile(path, file)
    if given.parts in (None, 0, 1):
        return [given]
    if not (match := _PART_NAME.fullmatch(path.name)) or int(match[2]) != given.parts:
        raise unreadable(
            path,
            f"it is one of {given.parts!r:.20} parts of a model, but its name does not lead to the "
            "others. Give each its name from llama-gguf-split, such as model-00001-of-00002.gguf",
        )
    parts = []
    for number in range(1, int(match[2]) + 1):
        other = path.with_name(f"{match[1]}-{number:05}-of-{match[2]}.gguf")
        if not other.is_file():
            raise FileNotFoundError(
                f"cannot load '{path}': its part {other.name!r} is missing. Download it too."
            )
        with other.open("rb") as opened:
            parts.append(given if other == path else GGUFFile(other, opened))
    names = [name for part in parts for name in part.entries]
    found = [(part.part, part.tensors_in_all) for part in parts]
    if found != [(i, len(names)) for i in range(len(parts))] or len({*names}) < len(names):
        raise unreadable(path, "its parts are not those of one model. Download them all again")
    return parts
