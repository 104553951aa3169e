"""Finds out whether this process is ending in failure, which Python does not tell `atexit`.

An MPI rank that ends waits for the others in MPI_Finalize. If it has failed, they may be waiting
for it too, so it has to abort the job instead. This module does not import mpi4py, because it is
also for a rank that fails before it has made a strategy.
"""

import atexit
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_status = 0

# Is called at exit with the status, while MPI is active. It returns whether to abort the job.
before_exit: Callable[[int], bool] = bool


def status_of(error: BaseException | None) -> int:
    """Return the status with which a process ends if nothing catches `error`."""
    if not isinstance(error, SystemExit):
        return int(error is not None)
    return error.code if isinstance(error.code, int) else int(error.code is not None)


def current() -> int:
    """Return the status with which the interpreter is exiting, or 0 if it is not."""
    is_interactive = hasattr(sys, "ps1")  # An exception does not end an interactive session.
    return _status or status_of(None if is_interactive else getattr(sys, "last_value", None))


class _Exit(SystemExit):
    def __getattribute__(self, name: str) -> Any:
        # The interpreter reads the code once nothing has caught the exception and no frame is left.
        if name == "code" and sys._getframe().f_back is None:
            _note(status_of(self))
        return super().__getattribute__(name)


def _note(status: int) -> None:
    global _status
    _status = status


def watch(mpi: Any) -> None:
    """Learn from now on of the statuses that `sys.exit` and ``python -m mpi4py`` are given."""
    previous_exit, set_abort_status = sys.exit, mpi._set_abort_status

    def exit(code: Any = None, /) -> NoReturn:
        try:
            previous_exit(code)
        except SystemExit as error:
            raise _Exit(*error.args) from None

    def noting_abort_status(status: int) -> None:
        _note(status)
        set_abort_status(status)

    sys.exit, mpi._set_abort_status = exit, noting_abort_status


@atexit.register
def _at_exit() -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if mpi.COMM_WORLD.size > 1 and before_exit(status := current()):
        from mpi4py.run import set_abort_status

        # mpi4py aborts last of all, when the other exit handlers have run and files are flushed.
        set_abort_status(status)
