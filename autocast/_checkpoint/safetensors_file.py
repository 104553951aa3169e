"""Opens a safetensors file, and says what is wrong with a file that is not one."""

from pathlib import Path
from typing import BinaryIO

from autocast._checkpoint import block_notes
from autocast._checkpoint.header import read_header
from autocast._checkpoint.tensor_file import (
    FROM_TORCH,
    OTHER_ZIP,
    TRY_AGAIN,
    TensorFile,
    unreadable,
)

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file. Read it with h5py, then write it with autocast.save",
    b"\x93NUMPY": "a .npy file. Read it with `np.load(path)`",
    b"PK\x03\x04": OTHER_ZIP,
    **dict.fromkeys(
        (bytes([0x80, protocol]) for protocol in range(2, 6)),
        f"a pickle, which can run code when it is loaded. If it is torch's, {FROM_TORCH}; if not, "
        "unpickle it where you trust it, and write its arrays with autocast.save",
    ),
    **dict.fromkeys((b"<!doctype", b"<!DOCTYPE", b"<html"), "a web page. Download the file again"),
}


def _refused(path: Path, file: BinaryIO, complaint: Exception) -> ValueError:
    """Return the error for a file with no valid header, naming its format if that is known."""
    file.seek(0)
    start = file.read(max(map(len, _OTHER_FORMATS)))
    if not start:
        return unreadable(path, f"it is empty. {TRY_AGAIN}")
    # A header's length can equal a pickle's magic number, but a header starts with a brace.
    if start[8:9] != b"{":
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                return unreadable(path, f"it is {what}")
    return unreadable(
        path, f"it is truncated, damaged or not a safetensors file ({complaint}). {TRY_AGAIN}"
    )


class SafetensorsFile(TensorFile):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(path, file)
        try:
            self.entries, self._metadata = read_header(file)
        except ValueError as error:
            raise _refused(path, file, error) from None
        if (notes := self._metadata.pop(block_notes.KEY, None)) is not None:
            try:
                self.entries |= block_notes.entries_of(notes, self.entries)
            except ValueError as error:
                raise unreadable(path, str(error)) from None

    def metadata(self) -> dict[str, str]:
        return self._metadata
