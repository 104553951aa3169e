"""Work on several variables that must be whole: a training step, a save, a restore.

A variable's own lock makes one write atomic. A *claim* keeps other threads' claims off a set of
variables for longer, so that a save never sees half of a step, nor two steps the same state.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from autocast._context import context_variable
from autocast._interrupts import uninterrupted
from autocast._numerics.formats import NDArray
from autocast._variables.undoing import undoer
from autocast._variables.variable import Variable
from autocast._variables.wrapper import unwrap

T = TypeVar("T")


class _Claim(NamedTuple):
    variables: frozenset[int]
    writes: bool
    # Both are held from the claim's making to its end. Those who wait take the second.
    active: threading.Lock
    gate: threading.Lock

    def conflicts_with(self, other: "_Claim") -> bool:
        return (self.writes or other.writes) and not self.variables.isdisjoint(other.variables)


_queue: list[_Claim] = []
_queueing = threading.Lock()
_LATEST: ContextVar[_Claim | None] = context_variable("claim", None)


def claiming(variables: Iterable[Variable], action: Callable[[], T], *, writes: bool) -> T:
    """Return ``action()``, called after all earlier claims that it conflicts with have ended.

    Claims that only read run side by side. One that is made within another, by the same thread or
    by its replicas, does not wait, so claims cannot deadlock.

    This is no context manager, because Ctrl-C can cut short an ``__exit__`` written in Python.
    """
    if (outer := _LATEST.get()) is not None and outer.active.locked():
        return action()
    keys = frozenset(id(unwrap(variable)) for variable in variables)
    claim = _Claim(keys, writes, threading.Lock(), threading.Lock())
    with claim.active, claim.gate:
        _LATEST.set(claim)
        with _queueing:
            earlier = [other for other in _queue if other.active.locked()]
            _queue[:] = [*earlier, claim]
        for other in filter(claim.conflicts_with, earlier):
            with other.gate:
                pass
        return action()


@contextlib.contextmanager
def all_or_nothing(variables: Iterable[Variable]) -> Iterator[contextlib.ExitStack]:
    """Hold back Ctrl-C and other threads' writes, and yield a stack to unwind if the body raises.

    The body puts an `undoer` on the stack before each write.
    """
    storages = {storage for variable in variables for storage in variable._storages()}
    with uninterrupted(), contextlib.ExitStack() as locks:
        for storage in sorted(storages, key=id):
            locks.enter_context(storage._lock)
        with contextlib.ExitStack() as undo:
            yield undo
            undo.pop_all()


def assign_together(pairs: Iterable[tuple[Variable, NDArray]]) -> None:
    """Assign to every variable, or, if one refuses, to none."""
    pairs = list(pairs)
    variables = [variable for variable, _ in pairs]

    def assign() -> None:
        with all_or_nothing(variables) as undo:
            for variable, value in pairs:
                undo.callback(undoer(variable))
                variable.assign(value)

    claiming(variables, assign, writes=True)


def _forget_claims() -> None:
    """Free a forked child of the claims of threads that it does not have."""
    global _queueing
    _queueing = threading.Lock()
    _queue.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_claims)
