"""Writes to variables that can be taken back."""

import contextlib
from collections.abc import Callable, Iterator

from autocast._context import BEFORE_WRITE, setting
from autocast._interrupts import uninterrupted
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.formats import NDArray
from autocast._variables.storage import Storage, commit
from autocast._variables.updates import ItemUpdate, Update
from autocast._variables.variable import Variable


def undoer(variable: Variable, rows: NDArray | None = None) -> Callable[[], None]:
    """Return a function that puts back the present masters, or their `rows` alone."""

    def rewrite(storage: Storage) -> Update:
        if rows is None:
            return Update(None, as_plain(storage.read(None)))
        return ItemUpdate(None, as_plain(storage.select(lambda x: x[rows], None)), rows)

    changes = {storage: rewrite(storage).change for storage in variable._storages()}
    return lambda: commit(changes)


class UndoLog:
    """Remembers what each variable held before its first write. Replicas can share one."""

    def __init__(self) -> None:
        self._undoers: dict[Storage, Callable[[], None]] = {}

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Return a context whose writes `undo` takes back."""
        outer = BEFORE_WRITE.get()

        def note(variable: Variable) -> None:
            if outer is not None:
                outer(variable)
            if (key := variable._storages()[0]) not in self._undoers:
                self._undoers.setdefault(key, undoer(variable))

        return setting(BEFORE_WRITE, note)

    def undo(self) -> None:
        with uninterrupted():
            while self._undoers:
                self._undoers.popitem()[1]()


@contextlib.contextmanager
def writes_undone() -> Iterator[None]:
    """Return a context at whose end each variable written in it is as it was before."""
    log = UndoLog()
    try:
        with log.recording():
            yield
    finally:
        log.undo()
