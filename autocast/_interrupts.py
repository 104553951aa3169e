"""Holds back Ctrl-C and other signals during work that must be done whole."""

# The functions of `signal` wrap these in enums, which makes a look at all handlers 20 times slower.
import _signal  # type: ignore[import-not-found]
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from autocast._unwinding import unwinding

_SIGNALS = sorted(_signal.valid_signals())


class _Hold:
    """Stands in for all the handlers that are written in Python."""

    def __init__(self) -> None:
        handlers = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
        self.handlers: dict[int, Callable[..., Any]] = {n: x for n, x in handlers if callable(x)}
        self.thread = threading.get_ident()
        self.arrivals: list[float] = []
        self.pending: dict[int, FrameType | None] = {}
        self.errors: list[BaseException] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _hold is not self:  # Someone has kept this handler, and installed it again.
            self.handlers[number](number, frame)
            return
        self.pending[number] = frame
        if number == signal.SIGINT:
            self.arrivals.append(time.monotonic())

    def restore(self) -> None:
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)

    def deliver(self) -> None:
        """Call the handlers directly: an event loop would hear twice of a signal raised again."""
        if self.pending:
            number = next(iter(self.pending))
            try:
                self.handlers[number](number, self.pending.pop(number))
            finally:
                self.deliver()
        elif self.errors:
            raise self.errors[0]


_hold: _Hold | None = None


@unwinding
def uninterrupted() -> Iterator[list[float]]:
    """Run signals' handlers only at the end of the outermost such block.

    Yields a list that gets the `time.monotonic` of each request to stop: a Ctrl-C, or an exception
    in `answer_signals`. Outside the main thread, where no handler runs, it stays empty.
    """
    global _hold
    if threading.current_thread() is not threading.main_thread():
        yield []
    elif _hold is not None:
        yield _hold.arrivals
    else:
        hold = _Hold()
        try:
            _hold = hold
            for number in hold.handlers:
                _signal.signal(number, hold)
            yield hold.arrivals
        finally:
            try:
                hold.restore()
            except BaseException:  # A handler that is back in place has raised.
                hold.restore()
                raise
            finally:
                _hold = None
                hold.deliver()


def answer_signals() -> None:
    """Run the held handlers, other than Ctrl-C's, and hold only what they raise.

    A wait that may never end calls this, so as to learn of a timeout or of a request to terminate.
    """
    if (hold := _hold) is not None and hold.thread == threading.get_ident():
        for number in hold.pending.keys() - {signal.SIGINT}:
            try:
                hold.handlers[number](number, hold.pending.pop(number))
            except BaseException as error:
                hold.errors.append(error)
                hold.arrivals.append(time.monotonic())


def _end_in_child() -> None:
    """End a hold whose thread a forked child does not have. Held signals are the parent's."""
    global _hold
    if _hold is not None:
        _hold.pending.clear()
        _hold.errors.clear()
        if _hold.thread != threading.get_ident():
            _hold.restore()
            _hold = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_in_child)
