"""What belongs to the current thread or task: the scope, and the hooks of the higher layers.

Imports point downwards only. Where a lower layer has to call a higher one, the higher one sets one
of the context variables here.
"""

import copy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar, copy_context
from typing import Any, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from autocast._unwinding import unwinding

T = TypeVar("T")

_OURS: set[ContextVar[Any]] = set()


def context_variable(name: str, default: T) -> ContextVar[T]:
    """Return a `ContextVar` that a new thread never inherits. All of autocast's are made here."""
    variable = ContextVar(f"autocast_{name}", default=default)
    _OURS.add(variable)
    return variable


class Frame:
    """One open scope. Its place in the stack never changes, so copied contexts can share it.

    It has no ``__init__``, whose call would be a tenth of the cost of a scope.
    """

    __slots__ = ("dtype", "narrow", "outer", "owner", "was_widened", "weights")

    dtype: np.dtype[Any] | None
    narrow: bool
    weights: Any  # the Weights that variables are held in, or None
    owner: object  # None at the bottom of the stack
    outer: "Frame"
    was_widened: bool  # whether a plain array has made a result float32, which layers ask


_NO_SCOPE = Frame()
_NO_SCOPE.dtype = _NO_SCOPE.owner = _NO_SCOPE.weights = None
_NO_SCOPE.narrow = _NO_SCOPE.was_widened = False
_NO_SCOPE.outer = _NO_SCOPE
SCOPE = context_variable("scope", _NO_SCOPE)


class Observer(Protocol):
    """Is told of all narrow work, which then takes the general path."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """What the layer that is being called is to compute in, whatever its policy."""

    def operation(self, operation: Any, run: Callable[[Any], Any]) -> Any:
        """Return ``run(operation)``, for an `Operation` on Arrays."""

    def rounded(
        self, wide: npt.NDArray[Any], narrow: npt.NDArray[Any], overflowed: bool, name: str
    ) -> None:
        """Note that `wide` was rounded to `narrow`. An overflow is the observer's to report."""

    def read(self, variable: Any, value: Any) -> None:
        """Note that a read of `variable` found `value`, which is None if a part was read."""

    def within(self, layer: str | None) -> AbstractContextManager[None]:
        """Return a context for the call of a layer, or with None for a backward pass."""

    def pullback(
        self, pullback: Callable[[Any], Any], name: str, size: int
    ) -> Callable[[Any], Any]:
        """Return what is to be called in place of the pullback to an operand of `size` values."""


OBSERVER: ContextVar[Observer | None] = context_variable("observer", None)


class Distributor(Protocol):
    def _create_variable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the variable for a call of `Variable`."""

    def _once(self, label: str, action: Callable[[], None]) -> None:
        """Do `action` for all replicas together. If it raises, they all do."""


STRATEGY: ContextVar[Any] = context_variable("strategy", None)  # a Distributor, or None


class Tracer(Protocol):
    def follows(self, variable: Any) -> bool:
        """Return whether reads of `variable` are traced."""

    def read(self, variable: Any, value: Any) -> Any:
        """Return what a read of `variable` gives in place of `value`."""

    def stored(self, variable: Any, value: Any) -> Any:
        """Return `value`, which is being written to `variable`, with nothing traced in it."""


TRACER: ContextVar[Tracer | None] = context_variable("tracer", None)


# Called with each variable that is about to be written.
BEFORE_WRITE: ContextVar[Callable[[Any], None] | None] = context_variable("write", None)


class Journal(Protocol):
    """Stands between variables and their storage, in a function that is to run twice."""

    @property
    def is_repeat(self) -> bool:
        """Whether this work has been done before, and so is to leave no trace."""

    def source(self, variable: Any) -> Any:
        """Return the storage to read `variable` from."""

    def admits_write(self, variable: Any) -> bool:
        """Note a write to `variable`, and return whether it is to be made."""

    def recalled(self, key: object, action: Callable[[], T]) -> T:
        """Return ``action()``, or in a repeat what that gave the first time."""

    def original(self, value: Any) -> Any:
        """Return the argument of the first run that `value` stands for, or else `value`."""


JOURNAL: ContextVar[Journal | None] = context_variable("journal", None)


def is_repeating() -> bool:
    return (journal := JOURNAL.get()) is not None and journal.is_repeat


def recalled(key: object, action: Callable[[], T]) -> T:
    """As `Journal.recalled`. Actions with one `key` must come in the same order in both runs."""
    return action() if (journal := JOURNAL.get()) is None else journal.recalled(key, action)


def original(value: Any) -> Any:
    """As `Journal.original`, for code that knows values by their identity."""
    return value if (journal := JOURNAL.get()) is None else journal.original(value)


@unwinding
def setting(hook: ContextVar[T], value: T) -> Iterator[None]:
    [token] = map(hook.set, [value])  # After a plain call, Ctrl-C could lose the token.
    try:
        yield
    finally:
        hook.reset(token)


def without_weights() -> AbstractContextManager[None]:
    """Return a context in which the scope keeps its dtype, and variables are not quantized."""
    frame = copy.copy(SCOPE.get())
    frame.weights = None
    return setting(SCOPE, frame)


def _variable_of_errstate() -> ContextVar[Any]:
    context = Context()
    context.run(np.seterr)
    [variable] = context
    return variable


_ERRSTATE = _variable_of_errstate()


@unwinding
def errstate(**modes: Any) -> Iterator[None]:
    """Like `np.errstate`, which Ctrl-C can leave in force because its ``__exit__`` is in Python."""
    context = copy_context()
    context.run(np.errstate(**modes).__enter__)  # noqa: TID251
    [token] = map(_ERRSTATE.set, [context[_ERRSTATE]])
    try:
        yield
    finally:
        _ERRSTATE.reset(token)


def _context_for_thread() -> Context:
    """Return a copy of the current context, less all that autocast has set in it."""
    current, context, left_out = copy_context(), Context(), set(_OURS)
    if SCOPE.get() is not _NO_SCOPE or TRACER in current:
        left_out.add(_ERRSTATE)  # Audits and backward passes set that too.
    for variable in set(current) - left_out:
        context.run(variable.set, current[variable])
    return context


def _before_thread_start(*event: object) -> None:
    thread = sys._getframe(1).f_locals["self"]
    if getattr(thread, "_context", True) is None:  # It was not made with ``context=``.
        thread._context = _context_for_thread()


# With this flag, the default of free-threaded builds, a thread starts with a copy of its starter's
# context, so a pool's thread would stay for good in the scope of its first task. Later, nothing can
# tell that copy from one that was asked for, as by `asyncio.to_thread`. So the copy is made here,
# on an event that only `Thread.start` raises.
if sys.version_info >= (3, 14) and sys.flags.thread_inherit_context:
    # Tools 3 and 4 are the ones that are not meant for debuggers, profilers and the like.
    _tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)
    _event = sys.monitoring.events.PY_START
    sys.monitoring.use_tool_id(_tool, "autocast")
    sys.monitoring.register_callback(_tool, _event, _before_thread_start)
    sys.monitoring.set_local_events(_tool, threading.Thread.start.__code__, _event)
