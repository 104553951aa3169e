"""`CSVLogger`."""

import csv
import io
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

_Row = dict[str, Any]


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

    A `fit` with an `initial_epoch` keeps the file's rows of earlier epochs, and replaces the rest.
    No row is dropped until the first epoch has ended.

    Parameters
    ----------
    filename
        Missing folders are made.
    separator
        One character.
    append
        Keep the file's rows in a run from epoch 0 too.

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
        self._columns, self._rows = self._read() if keeps_rows else (["epoch"], [])
        while self._first_epoch and self._rows and self._rows[-1]["epoch"] >= self._first_epoch:
            self._rows.pop()
        self._is_written = False

    def _read(self) -> tuple[list[str], list[_Row]]:
        try:
            text = self._path.read_bytes().decode("utf-8-sig")
            reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=self.sep, restval="NA")
            columns, rows = list(reader.fieldnames or ["epoch"]), list(reader)
            if "epoch" not in columns or any(None in row for row in rows):
                raise ValueError("it has no column 'epoch', or a row with too many cells")
            if not text.endswith("\n"):  # A process was killed as it wrote this row.
                del rows[-1:]
            return columns, [row | {"epoch": int(row["epoch"])} for row in rows]
        except (ValueError, csv.Error) as error:
            raise ValueError(
                f"cannot add to '{self.filename}', which is no log of CSVLogger with the separator "
                f"{self.sep!r} ({error}): pass its separator, or name another file"
            ) from None

    def _add(self, row: _Row) -> None:
        new = sorted(row.keys() - {*self._columns})
        self._columns += new
        self._rows.append(row)
        if self._is_written and not new:
            self._write(self._path, "a", [row])
        else:
            header = dict(zip(self._columns, self._columns, strict=True))
            with replacing(self._path) as temporary:
                self._write(temporary, "w", [header, *self._rows])
            self._is_written = True

    def _write(self, path: Path, mode: str, rows: Iterable[_Row]) -> None:
        with open(path, mode, encoding="utf-8", errors="backslashreplace", newline="") as file:
            csv.DictWriter(file, self._columns, "NA", delimiter=self.sep).writerows(rows)
