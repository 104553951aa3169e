"""`CSVLogger`."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._checkpoint.replacing import replacing
from autocast.distribute._strategies import get_strategy
from autocast.train.callbacks._base import Callback, Logs, Run, numbers_in

_Row = list[Any]


def _as_text(text: str) -> str:
    """Mark text that a spreadsheet could take for a formula, a number or a date."""
    return f"'{text}" if re.match(r"[\W\d]", text) else text


def _cell(value: Any) -> Any:
    if isinstance(value, int | np.integer):
        return int(value)
    if numbers := numbers_in({"": value}):
        return numbers[""]
    if isinstance(value, list | tuple | np.ndarray):
        return str(value.tolist() if isinstance(value, np.ndarray) else list(value))
    return _as_text(str(value))


class CSVLogger(Callback):
    """Writes each epoch's logs as a row of a CSV file, in UTF-8. Under MPI, rank 0 writes.

    The columns are "epoch", from 0, and the sorted names in the logs. A name that first appears
    later gets a new column, and a value that is missing is "NA". Text that does not start with a
    letter gets an apostrophe before it, so that a spreadsheet does not run it as a formula.

    Without `append`, a `fit` keeps the file's rows of epochs before its `initial_epoch`, and
    replaces the rest once its first epoch has ended. The file is rewritten, all at once, only for
    that or to add a column.

    Parameters
    ----------
    filename
        Missing folders are made.
    separator
        One character.
    append
        Keep all of the file's rows, so that an epoch which is run again appears twice.

    Raises
    ------
    OSError
        In `fit`, before any step, if the file cannot be written.
    ValueError
        Then too, if rows are to be kept from a file that is no such log.
    """

    _precedes_checkpoints = True

    def __init__(
        self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False
    ) -> None:
        self.filename = _arguments.path("filename", filename)
        if not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n':
            raise ValueError(f"separator must be one character such as ';', got {separator!r:.60}")
        self.sep, self.append = separator, _arguments.flag("append", append)
        self._first_epoch = 0

    def _begin_fit(self, run: Run) -> None:
        self._first_epoch = run.initial_epoch

    def on_train_begin(self, logs: Logs = None) -> None:
        get_strategy()._once("open a CSV log", self._begin)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        row = {_as_text(str(name)): _cell(x) for name, x in (logs or {}).items()} | {"epoch": epoch}
        get_strategy()._once("write a CSV log", lambda: self._add(row))

    def _begin(self) -> None:
        self._path = Path(self.filename).resolve()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if self._path.exists() and not self._path.is_file():
            raise OSError(f"cannot log to '{self.filename}', which is no regular file: name one")
        self._path.open("a").close()
        keeps_rows = self.append or self._first_epoch
        self._columns, rows = self._read() if keeps_rows else ([], [])
        self._rows = [row for row, epoch in rows if self.append or epoch < self._first_epoch]
        is_empty = not self._path.stat().st_size
        self._must_rewrite = len(self._rows) < len(rows) or not (self._columns or is_empty)

    def _refusal(self, fault: str, advice: str) -> ValueError:
        return ValueError(
            f"cannot add to '{self.filename}', which is no log of CSVLogger ({fault}): {advice}, "
            "or name another file"
        )

    def _read(self) -> tuple[_Row, list[tuple[_Row, int]]]:
        """Return the columns, and each row with its epoch, which is -1 if that cell is blank."""
        try:
            text = self._path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise self._refusal("it is not in UTF-8", "save it in UTF-8") from None
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self.sep, strict=True)
        try:
            columns, *rows = [*itertools.dropwhile(lambda row: not any(row), reader)] or [[]]
        except csv.Error as error:
            fault = f"{error} in line {reader.line_num}"
            raise self._refusal(fault, "check its quotes and its separator") from None
        if not columns:
            return [], []
        if "epoch" not in columns:
            fault = f"with the separator {self.sep!r} it has no column 'epoch'"
            raise self._refusal(fault, "pass its separator")
        place = columns.index("epoch")
        cells = ["".join(row[place : place + 1]).strip() for row in rows]
        if bad := [cell for cell in cells if cell and not cell.isdecimal()]:
            raise self._refusal(f"it has the epoch {bad[0]!r:.20}", "write its epochs as integers")
        columns += [""] * (max(map(len, rows), default=0) - len(columns))
        return columns, [(row, int(cell or -1)) for row, cell in zip(rows, cells, strict=True)]

    def _add(self, cells: dict[str, Any]) -> None:
        is_first = not self._columns
        new = sorted(cells.keys() - {*self._columns}, key=lambda name: (name != "epoch", name))
        self._columns += new
        self._rows.append([cells.pop(name, "NA" if name else "") for name in self._columns])
        if self._must_rewrite or (new and not is_first):
            width = len(self._columns)
            rows = [
                row + ["NA" if any(map(str, row)) else ""] * (width - len(row))
                for row in self._rows
            ]
            with replacing(self._path) as temporary:
                self._append(temporary, [self._columns, *rows])
            self._must_rewrite = False
        else:
            self._append(self._path, [self._columns] * is_first + self._rows[-1:])

    def _append(self, path: Path, rows: Iterable[_Row]) -> None:
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=self.sep).writerows(rows)
        with open(path, "a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\r", b"\n"):  # An editor may leave the last row unended.
                file.write(b"\r\n")
            file.write(text.getvalue().encode(errors="backslashreplace"))
