"""Holds back Ctrl-C during work that must be done whole."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[list[float]]:
    """Deliver Ctrl-C only at the end. Yields a list that gets the `time.monotonic` of each."""
    handler = signal.getsignal(signal.SIGINT)
    arrivals: list[float] = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield arrivals
        return
    signal.signal(signal.SIGINT, lambda *_: arrivals.append(time.monotonic()))
    try:
        yield arrivals
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            signal.raise_signal(signal.SIGINT)
