"""Writes scalars to TensorBoard's event files, and decides when they are recorded."""

import contextlib
import io
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._autodiff.traced import value_of
from autocast._context import context_variable, is_repeating, setting
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FORMATS
from autocast._variables.scope import CASTING_OFF
from autocast._variables.variable import Variable
from autocast.distribute._replica import is_first

_Count = int | np.integer[Any] | Variable
_Step = _Count | Callable[[], _Count] | None

_DEFAULT: ContextVar[tuple["SummaryWriter | None", Any]] = context_variable(
    "summary_writer", (None, None)
)
_CONDITION: ContextVar[Any] = context_variable("summary_condition", True)


def import_tensorboardx(module: str) -> Any:
    return _arguments.optional_module(f"tensorboardX.{module}", "tensorboardX", "writing summaries")


class SummaryWriter:
    """Writes one event file in a folder. Make it with `create_file_writer`.

    Each event goes to the file at once, in one write to its end. With no buffer and no lock, a
    process that is killed loses nothing, and one that is forked repeats nothing and cannot hang.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        # tensorboardX's own writers have both a buffer and a lock, so only its format is used.
        self._event = import_tensorboardx("event_file_writer").event_pb2.Event
        self._checksum = import_tensorboardx("record_writer").masked_crc32c
        self._folder = os.path.abspath(_arguments.path("logdir", logdir))
        self._file: io.FileIO | None = None
        self._is_closed = False
        os.makedirs(self._folder, exist_ok=True)
        if is_first():
            self._open()

    def _open(self) -> io.FileIO:
        name = f"{int(time.time())}.{socket.gethostname()}.{time.time_ns()}.{os.getpid()}"
        file = io.FileIO(os.path.join(self._folder, f"events.out.tfevents.{name}"), "a")
        weakref.finalize(self, file.close)
        self._append(file, self._event(wall_time=time.time(), file_version="brain.Event:2"))
        self._file = file
        return file

    def _append(self, file: io.FileIO, event: Any) -> None:
        data = event.SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        record = b"".join(part + struct.pack("<I", self._checksum(part)) for part in parts)
        while record:  # A full disk takes a part, and refuses the rest.
            record = record[file.write(record) :]

    def _write(self, name: str, value: float, step: int) -> None:
        if self._is_closed:
            raise ValueError("this summary writer is closed: make another with create_file_writer")
        event = self._event(wall_time=time.time(), step=step)
        event.summary.value.add(tag=name, simple_value=value)
        try:
            self._append(self._file or self._open(), event)
        except OSError:
            self._file = None  # Readers stop at a torn record, so later events go to a new file.
            raise

    @contextlib.contextmanager
    def as_default(self, step: _Step = None) -> Iterator["SummaryWriter"]:
        """Return a context in which `scalar` writes here.

        Parameters
        ----------
        step
            The default step: an integer, a variable, or a function that returns one.
        """
        with setting(_DEFAULT, (self, step)):
            yield self

    def flush(self) -> None:
        """Wait until the events are on the disk itself. Readers see them without this."""
        if self._file is not None and not self._is_closed:
            os.fsync(self._file)

    def close(self) -> None:
        """Flush and close the file. A later write is a ValueError."""
        self.flush()
        self._is_closed = True
        if self._file is not None:
            self._file.close()


def create_file_writer(logdir: str | os.PathLike[str]) -> SummaryWriter:
    """Start a new event file.

    Parameters
    ----------
    logdir
        A local folder, which is made if it is missing.

    Returns
    -------
    The writer. `scalar` uses it within its `as_default`.

    Raises
    ------
    ImportError
        If tensorboardX is not installed.
    ValueError
        If `logdir` is a URL.
    """
    return SummaryWriter(logdir)


def record_if(
    condition: bool | np.bool_ | Variable | Callable[[], object],
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which summaries are recorded only if a condition holds.

    Parameters
    ----------
    condition
        A function is asked again at every write. The innermost context's condition alone counts.
    """
    return setting(_CONDITION, condition)


def should_record_summaries() -> bool:
    """Return whether there is a default writer, the condition holds, and this is replica 0."""
    condition = _CONDITION.get()
    if _DEFAULT.get()[0] is None or is_repeating():
        return False
    return bool(condition() if callable(condition) else condition) and is_first()


def scalar(name: str, data: npt.ArrayLike, step: _Step = None) -> bool:
    """Record a number as float32, if `should_record_summaries`.

    Parameters
    ----------
    name
        Its tag in TensorBoard.
    data
        A single value, which may be traced.
    step
        As for `SummaryWriter.as_default`, whose step is the default.

    Returns
    -------
    Whether it was recorded.

    Raises
    ------
    ValueError
        If there is a default writer, and `data` is not a single number or there is no step.
    """
    writer, default = _DEFAULT.get()
    if writer is None:
        return False
    step = default if step is None else step
    if step is None:
        raise ValueError(f"the summary {name!r} has no step: pass step=, or as_default(step=...)")
    # Every rank reads the values, even if it records nothing, because a read may be a collective.
    with CASTING_OFF:
        value, count = as_plain(value_of(read(data))), read(step() if callable(step) else step)
    if value.size != 1 or not (value.dtype.type in FORMATS or value.dtype.kind in "biu"):
        raise ValueError(
            f"the summary {name!r} must be a single number, got {data!r:.60}: record its mean, or "
            "each number under a name of its own"
        )
    step = _arguments.integer("step", count, -(2**63), 2**63 - 1)
    if records := should_record_summaries():
        writer._write(_arguments.label("a summary's name", name), float(value.item()), step)
    return records
