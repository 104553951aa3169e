"""Writes scalars to TensorBoard's event files, and decides when they are recorded."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from autocast import _arguments
from autocast._autodiff.traced import value_of
from autocast._context import context_variable, setting
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FORMATS
from autocast._variables.scope import CASTING_OFF
from autocast.distribute._replica import is_first

_DEFAULT: ContextVar[tuple["SummaryWriter | None", Any]] = context_variable(
    "summary_writer", (None, None)
)
_CONDITION: ContextVar[Any] = context_variable("summary_condition", True)


def import_tensorboardx(module: str) -> Any:
    return _arguments.optional_module(f"tensorboardX.{module}", "tensorboardX", "writing summaries")


class SummaryWriter:
    """Writes one event file in a folder. Make it with `create_file_writer`."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._open = import_tensorboardx("event_file_writer").EventsWriter
        # The path is made absolute so that tensorboardX cannot mistake it for a URL.
        self._folder = os.path.abspath(logdir)
        self._file: Any = None
        self._lock, self._is_closed = threading.Lock(), False
        os.makedirs(self._folder, exist_ok=True)
        if is_first():
            self._events()

    def _events(self) -> Any:
        if self._is_closed:
            raise ValueError("this summary writer is closed: make another with create_file_writer")
        if self._file is None:
            self._file = self._open(
                os.path.join(self._folder, "events"), f".{time.time_ns()}.{os.getpid()}"
            )
            self._close = weakref.finalize(self, self._file.close)
            self._file.flush()
        return self._file

    def _write(self, name: str, value: float, step: int) -> None:
        event = import_tensorboardx("proto.event_pb2").Event(wall_time=time.time(), step=step)
        event.summary.value.add(tag=name, simple_value=value)
        with self._lock:
            self._events().write_event(event)

    @contextlib.contextmanager
    def as_default(self, step: Any = None) -> Iterator["SummaryWriter"]:
        """Return a context in which `scalar` writes here, and at whose end the file is flushed.

        `step` is the default step: an integer, a variable, or a function that returns one.
        """
        try:
            with setting(_DEFAULT, (self, step)):
                yield self
        finally:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._file is not None and not self._is_closed:
                self._file.flush()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._file is not None:
                self._close()


def create_file_writer(logdir: str | os.PathLike[str]) -> SummaryWriter:
    """Return a writer of a new event file in `logdir`, which is made if it is missing."""
    return SummaryWriter(logdir)


def record_if(condition: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context in which summaries are recorded only if `condition` holds.

    A function is asked again at every write. The innermost context wins.
    """
    return setting(_CONDITION, condition)


def should_record_summaries() -> bool:
    """Return whether there is a default writer, the condition holds, and this is replica 0."""
    condition = _CONDITION.get()
    if _DEFAULT.get()[0] is None:
        return False
    return bool(condition() if callable(condition) else condition) and is_first()


def scalar(name: str, data: Any, step: Any = None) -> bool:
    """Record a single number as float32, if summaries are recorded now. Return whether it was."""
    writer, default = _DEFAULT.get()
    if writer is None:
        return False
    step = default if step is None else step
    if step is None:
        raise ValueError(f"the summary {name!r} has no step: pass step=, or as_default(step=...)")
    # Every rank reads the values, even if it records nothing, because a read may be a collective.
    with CASTING_OFF:
        value, step = as_plain(value_of(read(data))), read(step() if callable(step) else step)
    if value.size != 1 or not (value.dtype.type in FORMATS or value.dtype.kind in "biu"):
        raise ValueError(f"the summary {name!r} must be a single number, got {data!r:.60}")
    step = _arguments.integer("step", step, -(2**63))
    if records := should_record_summaries():
        writer._write(_arguments.label("a summary's name", name), float(value.item()), step)
    return records
