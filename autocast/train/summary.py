"""Event files for TensorBoard, and control over when they are written. It needs tensorboardX."""

import contextlib
import copy
import functools
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._autodiff.traced import value_of
from autocast._context import setting
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FORMATS, as_dtype
from autocast._variables.scope import CASTING_OFF
from autocast.distribute._replica import is_first
from autocast.layers import _shapes

__all__ = [
    "OptionalSummariesFunction",
    "SummaryWriter",
    "create_file_writer",
    "record_if",
    "scalar",
    "should_record_summaries",
]

_DEFAULT: ContextVar[tuple["SummaryWriter | None", Any]] = ContextVar(
    "autocast_summary_writer", default=(None, None)
)
_CONDITION: ContextVar[Any] = ContextVar("autocast_summary_condition", default=True)


def _tensorboardx(module: str) -> Any:
    return _arguments.optional_module(f"tensorboardX.{module}", "tensorboardX", "writing summaries")


class SummaryWriter:
    """Writes one event file in a folder. Make it with `create_file_writer`."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._open = _tensorboardx("event_file_writer").EventsWriter
        self._folder = os.path.abspath(logdir)  # which tensorboardX cannot take for a URL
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
        event = _tensorboardx("proto.event_pb2").Event(wall_time=time.time(), step=step)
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
    # Read on every rank, since a read may be a collective.
    with CASTING_OFF:
        value, step = np.asarray(value_of(read(data))), read(step() if callable(step) else step)
    if value.size != 1 or not (value.dtype.type in FORMATS or value.dtype.kind in "biu"):
        raise ValueError(f"the summary {name!r} must be a single number, got {data!r:.60}")
    step = _arguments.integer("step", step, -(2**63))
    if records := should_record_summaries():
        writer._write(_arguments.label("a summary's name", name), float(value.item()), step)
    return records


def _spec_of(spec: Any) -> tuple[Any, Any]:
    try:
        shape, dtype = (spec.shape, spec.dtype) if hasattr(spec, "shape") else spec
    except (TypeError, ValueError):
        raise TypeError(
            f"expected a spec, got {spec!r:.60}: pass (shape, dtype) for each argument"
        ) from None
    return (...,) if shape is None else _shapes.as_shape(shape), as_dtype(dtype)


def _conforms(value: Any, shape: Any, dtype: Any) -> bool:
    """Python's numbers have no dtype of their own, and take any that they fit."""
    if hasattr(value, "dtype"):
        return value.dtype == dtype and _shapes.matches(value.shape, shape)
    array = np.asarray(value)
    if dtype.kind in "iu":
        fits = array.dtype.kind in "iu" and (array.astype(dtype) == array).all()
    else:
        fits = array.dtype.kind in ("iuf" if dtype.type in FORMATS else dtype.kind)
    return bool(fits) and _shapes.matches(array.shape, shape)


class OptionalSummariesFunction:
    """Offers a function as `with_summaries` and as `without_summaries`.

    The first runs under the caller's recording condition, and the second with recording off. The
    object itself cannot be called: a subclass adds a ``__call__`` that chooses between them. It
    also decorates methods.

    `input_signature` has a ``(shape, dtype)``, or an object with those attributes, for each
    argument besides ``self``. A call that does not match is a TypeError.
    """

    def __init__(
        self, function: Callable[..., Any], *, input_signature: Sequence[Any] | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, got {function!r:.60}")
        self._signature = None if input_signature is None else tuple(input_signature)
        self._specs = [*map(_spec_of, self._signature or ())]
        self._bind(function)

    def _bind(self, function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def with_summaries(*args: Any, **kwargs: Any) -> Any:
            if self._signature is not None:
                self._check(inspect.signature(function).bind(*args, **kwargs))
            return function(*args, **kwargs)

        @functools.wraps(function)
        def without_summaries(*args: Any, **kwargs: Any) -> Any:
            with record_if(False):
                return with_summaries(*args, **kwargs)

        for version in (with_summaries, without_summaries):
            version.input_signature = self._signature  # type: ignore[attr-defined]
        self._function = function
        self.with_summaries, self.without_summaries = with_summaries, without_summaries

    def _check(self, call: inspect.BoundArguments) -> None:
        given = len(call.args) + len(call.kwargs)
        call.apply_defaults()
        if not given <= len(self._specs) <= len(call.args):
            raise TypeError(f"the input_signature has {len(self._specs)} arguments, got {given}")
        for value, (shape, dtype) in zip(call.args, self._specs, strict=False):
            if not _conforms(value, shape, dtype):
                raise TypeError(
                    f"the input_signature expects {dtype} of shape {_shapes.spelled(shape)}, got "
                    f"{value!r:.60}"
                )

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not inspect.isfunction(self._function):
            return self
        bound = copy.copy(self)
        bound._bind(self._function.__get__(instance, owner))
        return bound
