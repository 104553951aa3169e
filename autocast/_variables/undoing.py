"""Writes to several variables that can be taken back."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from autocast._context import BEFORE_WRITE, setting
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.formats import NDArray
from autocast._variables.storage import Storage, commit
from autocast._variables.updates import Update
from autocast._variables.variable import Variable


def _undoer(variable: Variable) -> Callable[[], None]:
    """Return a function that puts back the present masters."""
    masters = {storage: as_plain(storage.read(None)) for storage in variable._storages()}
    return lambda: commit({s: Update(None, master).change for s, master in masters.items()})


def assign_together(pairs: Iterable[tuple[Variable, NDArray]]) -> None:
    """Assign to every variable, or, if one refuses, to none."""
    with contextlib.ExitStack() as undo:
        for variable, value in pairs:
            undo.callback(_undoer(variable))
            variable.assign(value)
        undo.pop_all()


@contextlib.contextmanager
def writes_undone() -> Iterator[None]:
    """Return a context at whose end each variable written in it is as it was before."""
    undoers: dict[Storage, Callable[[], None]] = {}

    def note(variable: Variable) -> None:
        if (key := variable._storages()[0]) not in undoers:
            undoers.setdefault(key, _undoer(variable))

    try:
        with setting(BEFORE_WRITE, note):
            yield
    finally:
        for undo in reversed(undoers.values()):
            undo()
