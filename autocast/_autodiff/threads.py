"""Has a gradient follow the work that its function hands to other threads.

A thread that reads a variable gets a plain array, and nothing later can tell that from a constant.
Tracing every thread's reads would hand traced values to a server that only shares the weights. So
the trace goes with the work, and the standard library has no hook for that: the first gradient
wraps the public methods that hand work over. Outside a gradient, the wrappers only pass calls on.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from autocast._context import JOURNAL, TRACER, Journal, setting

Task = Callable[..., Any]


class Helper:
    """The tracer of a thread while it works for another thread's gradient.

    Unlike that thread, it may convert traced values, since its work may be of no concern to the
    gradient. If it `has_converted` one, no gradient may reach what it returns.
    """

    def __init__(self, trace: Callable[[], Any]) -> None:
        self._trace = trace  # This is a weak reference, because the thread may live much longer.
        self.has_converted = False

    def served(self) -> Any:
        """Return the trace, for as long as it is open."""
        if (trace := self._trace()) is not None and trace.is_open:
            return trace
        TRACER.set(None)  # This puts the thread back on the fast paths.
        return None

    def follows(self, variable: Any) -> bool:
        return (trace := self.served()) is not None and trace.follows(variable)

    def read(self, variable: Any, value: Any) -> Any:
        return value if (trace := self.served()) is None else trace.read(variable, value)

    def stored(self, variable: Any, value: Any) -> Any:
        return value if (trace := self.served()) is None else trace.stored(variable, value)


def trace_served() -> Any:
    """Return the open trace that this thread takes or works for, or None."""
    tracer: Any = TRACER.get()
    if type(tracer) is Helper:
        return tracer.served()
    return tracer if getattr(tracer, "is_open", False) else None


def _help(
    trace: Callable[[], Any], journal: Journal | None, task: Task, /, *args: Any, **kwargs: Any
) -> Any:
    with setting(TRACER, helper := Helper(trace)), setting(JOURNAL, journal):
        result = task(*args, **kwargs)
        served = helper.served() if helper.has_converted else None
        return result if served is None else served.cut_off(result)


def _wrap_start(start: Task) -> Task:
    @functools.wraps(start)
    def wrapper(thread: threading.Thread) -> Any:
        if (trace := trace_served()) is not None:
            task = functools.partial(_help, weakref.ref(trace), JOURNAL.get(), thread.run)

            def run() -> None:
                # The attribute would keep the thread in a reference cycle.
                vars(thread).pop("run", None)
                task()

            thread.run = run  # type: ignore[method-assign]
        return start(thread)

    return wrapper


def _wrap_submit(submit: Task) -> Task:
    @functools.wraps(submit)
    def wrapper(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (trace := trace_served()) is None:
            return submit(pool, *args, **kwargs)
        # ThreadPool's methods take the function by keyword too.
        args = args or (kwargs.pop("func"),)
        task = functools.partial(_help, weakref.ref(trace), JOURNAL.get(), args[0])
        with setting(TRACER, None):  # A thread that the pool starts now is not this gradient's.
            return submit(pool, task, *args[1:], **kwargs)

    return wrapper


@functools.cache
def follow_work() -> None:
    """Wrap the methods. Should two threads both do so, the wrappers nest and no harm is done."""
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool

    submitting = {
        ThreadPoolExecutor: "submit",
        ThreadPool: "apply_async imap imap_unordered map map_async starmap starmap_async",
    }
    for pool, names in submitting.items():
        for name in names.split():
            setattr(pool, name, _wrap_submit(getattr(pool, name)))
    threading.Thread.start = _wrap_start(threading.Thread.start)  # type: ignore[method-assign]
