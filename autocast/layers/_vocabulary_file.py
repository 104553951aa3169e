"""Reads a vocabulary file, which has a token on each line."""

import codecs
import os
import re
import warnings
from pathlib import Path

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: str | os.PathLike[str], encoding: str) -> list[str]:
    """Return a file's lines, without line endings, a byte-order mark or blank lines at the end."""
    data = Path(path).read_bytes()
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), encoding
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"the vocabulary '{path}' is not {encoding} ({error}): save it so, or pass encoding="
        ) from None
    if "\0" in text:
        raise ValueError(f"the vocabulary '{path}' has NUL characters: save it as UTF-8 text")
    text = text.rstrip("\r\n")
    lines = re.split(r"\r\n?|\n", text) if text else []
    if padded := [i for i, line in enumerate(lines, 1) if len(line) > 1 and line[-1] in " \t"]:
        warnings.warn(
            f"line {padded[0]} of '{path}' ends in blanks, which count as part of its token: "
            "remove them, or if they are meant, pass the vocabulary as a list",
            stacklevel=2,
        )
    return lines
