"""The life of autocast's own communicators, and how a rank leaves them without hanging the job.

A rank leaves a communicator when its strategies on it are gone, when it calls MPI.Finalize, and
when it exits. It says so in a header, which releases any rank that waits for it in a collective,
and enters a barrier, which shows when all have left. A rank that has failed waits only a few
seconds for that, because the others may be waiting for it in a call of their own.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
import time
import traceback
import weakref
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from autocast._interrupts import uninterrupted
from autocast._numerics.formats import NDArray
from autocast.distribute import _exit_status
from autocast.distribute._collectives import Signature

_SPIN_SECONDS = 0.02  # A rank polls for this long, and then sleeps between polls to free its core.
GRACE_SECONDS = 5.0  # The other ranks have this long to answer Ctrl-C, or a rank's failure.

_OPEN: list[Channel] = []
_NUMBERS = itertools.count()


def header(
    step: int, label: str, signature: Signature, failed: bool, exiting_rank: int = -1
) -> NDArray:
    """Return this rank's header, which is reduced with MPI.MAX.

    Each compared field is also sent negated, so that the same reduction gives its minimum.
    """
    fields = [step] + [
        int.from_bytes(hashlib.blake2b(repr(text).encode(), digest_size=7).digest(), "little")
        for text in (label, list(signature))
    ]
    return np.array([*fields, *(-field for field in fields), failed, exiting_rank], np.int64)


def require_active(what: str) -> None:
    """Raise unless MPI can be called. `what` completes "cannot ..."."""
    if MPI.Is_finalized():
        raise RuntimeError(
            f"cannot {what} after MPI.Finalize(): call that last, or leave it to mpi4py at exit"
        )
    if not MPI.Is_initialized():
        raise RuntimeError(f"cannot {what} before MPI is initialized: call MPI.Init() first")


def abort(cause: str, status: int = 1) -> None:
    """End all ranks."""
    sys.stdout.flush()
    print(f"autocast: rank {MPI.COMM_WORLD.rank} {cause}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # The launcher drops whatever output it has not yet passed on.
    MPI.COMM_WORLD.Abort(status)


def wait(request: MPI.Request, interrupts: Sequence[float] | None, until: float = np.inf) -> bool:
    """Wait without holding a core that another rank needs. Abort if Ctrl-C goes unanswered.

    Return whether the request was complete by the time `until`.
    """
    start = time.monotonic()
    while not request.Test():
        now = time.monotonic()
        if now > until:
            return False
        if interrupts and now > interrupts[0] + GRACE_SECONDS:
            abort("was interrupted, and the other ranks did not answer")
        if now < start + _SPIN_SECONDS and hasattr(os, "sched_yield"):
            os.sched_yield()
        else:
            time.sleep(1e-4)
    return True


class Channel:
    """A duplicate of a communicator, which is freed once `user` is gone on every rank."""

    def __init__(self, comm: MPI.Intracomm, user: object) -> None:
        _free_unused()
        self.number = next(_NUMBERS)
        if not self.number and MPI.COMM_WORLD.size > 1:
            _watch_for_the_end()
        self.comm = comm.Dup()
        self.exited_rank: int | None = None
        self._user, self._process = weakref.ref(user), os.getpid()
        self._farewell = header(0, "exit", (), False, comm.rank)
        self._requests: list[MPI.Request] = []
        _OPEN.append(self)

    def leave(self) -> list[MPI.Request]:
        """Return requests that are complete when all ranks have left."""
        if not self._requests:
            # Once a header has shown that one rank has left, no rank sends another.
            if self.exited_rank is None:
                self.exited_rank = self.comm.rank
                self._requests.append(self.comm.Iallreduce(MPI.IN_PLACE, self._farewell, MPI.MAX))
            self._requests.append(self.comm.Ibarrier())
        return self._requests


def _free_unused() -> None:
    # The garbage collector cannot do this, because it runs at other times on other ranks.
    for channel in [x for x in _OPEN if x._user() is None]:
        if MPI.Request.Testall(channel.leave()):
            _OPEN.remove(channel)
            channel.comm.Free()


def _leave_all(status: int) -> bool:
    """Return whether the job must be aborted: this rank has failed, and others may still run."""
    channels = [x for x in _OPEN if x._process == os.getpid()]
    until = time.monotonic() + GRACE_SECONDS if status else np.inf
    with uninterrupted() as interrupts:
        requests = [request for channel in channels for request in channel.leave()]
        all_left = all(wait(request, interrupts, until) for request in requests)
    reaches_all = any(channel.comm.size == MPI.COMM_WORLD.size for channel in channels)
    return bool(status and channels) and not (all_left and reaches_all)


def _before_finalize(*_: object) -> None:
    error = sys.exc_info()[1]  # A ``finally`` block may be passing one on.
    if _leave_all(status := _exit_status.status_of(error) or _exit_status.current()):
        shown = "".join(traceback.format_exception(error)) if error else ""
        abort(f"has failed, and the other ranks did not end\n{shown}", status)


def _watch_for_the_end() -> None:
    _exit_status.watch(MPI)
    _exit_status.before_exit = _leave_all
    # MPI_Finalize starts by deleting the attributes of COMM_SELF, while MPI can still be used.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_before_finalize), None)
