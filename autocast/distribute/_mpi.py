"""Collectives among MPI ranks, which end in an error where MPI alone would hang.

Before any data moves, the ranks reduce a header of fixed size. It shows whether all have reached
the same collective of the same step with the same signature, and whether one has failed or is
exiting.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from autocast._interrupts import uninterrupted
from autocast._numerics.dispatch.rounding import report_overflow
from autocast._numerics.formats import DType, NDArray
from autocast._numerics.kernels.threads import limit_threads
from autocast.distribute import _mpi_sum
from autocast.distribute._collectives import (
    END_OF_STEP,
    Collectives,
    Rendezvous,
    Signature,
    StepAborted,
    check_signatures,
    out_of_step,
)

_SPIN_SECONDS = 0.02  # A rank polls for this long, and then sleeps between polls to free its core.
_GRACE_SECONDS = 5.0  # Ctrl-C waits this long for the other ranks before it aborts the job.
_KEY = MPI.Comm.Create_keyval()


def _header(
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


def _pack(error: BaseException) -> tuple[str, bytes]:
    try:
        return repr(error), pickle.dumps(error)
    except Exception:
        return repr(error), b""


def _unpack(text: str, data: bytes) -> BaseException:
    try:
        return pickle.loads(data)  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(text)


def _cpu_share(comm: MPI.Intracomm) -> int:
    """Return this rank's share of its CPUs, among the ranks on its host that may use them too."""
    cpus = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    rivals = sum(not theirs.isdisjoint(cpus) for theirs in host.allgather(set(cpus)))
    host.Free()
    return max(1, len(cpus) // rivals)


class MPICollectives(Collectives):
    """A replica for each rank, on a private duplicate of a communicator."""

    @classmethod
    def of(cls, comm: Any) -> MPICollectives:
        """Return the one instance for `comm`, so that all its strategies keep in step together."""
        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"expected an mpi4py intracommunicator or None, got {comm!r}")
        if comm.Get_attr(_KEY) is None:
            _ALL.append(cls(comm.Dup()))
            comm.Set_attr(_KEY, _ALL[-1])
        return comm.Get_attr(_KEY)  # type: ignore[return-value]

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.size, self.ids = comm.size, (comm.rank,)
        # Objects go through pkl5 because a plain communicator cannot send more than 2 GB.
        self._comm, self._objects = comm, pkl5.Intracomm(comm)
        self._process = os.getpid()
        self._steps = self._strategies = 0
        self._in_step = False
        self._step_error: BaseException | None = None
        self._exited_rank: int | None = None
        self._interrupts: list[float] | None = None  # This is a list while Ctrl-C is held back.
        limit_threads(_cpu_share(comm))

    def _wait(self, request: MPI.Request) -> None:
        """Wait without holding a core that another rank needs. Abort if Ctrl-C goes unanswered."""
        start = time.monotonic()
        while not request.Test():
            now = time.monotonic()
            if self._interrupts and now > self._interrupts[0] + _GRACE_SECONDS:
                self._abort("was interrupted, and the other ranks did not answer")
            if now < start + _SPIN_SECONDS and hasattr(os, "sched_yield"):
                os.sched_yield()
            else:
                time.sleep(1e-4)

    def _abort(self, cause: str) -> None:
        print(f"autocast: rank {self._comm.rank} {cause}", file=sys.stderr, flush=True)
        self._comm.Abort(1)

    def new_token(self) -> str:
        self._strategies += 1
        return f"strategy {self._strategies} of communicator {_ALL.index(self)}"

    def count_step(self) -> None:
        self._steps += 1

    @contextlib.contextmanager
    def holding_interrupts(self) -> Iterator[None]:
        if self._interrupts is not None:
            yield
            return
        with uninterrupted() as self._interrupts:
            try:
                yield
            finally:
                self._interrupts = None

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Keep a rank from leaving an exchange halfway, where the others could not follow."""
        with self.holding_interrupts():
            try:
                yield
            except BaseException:
                self._abort(f"failed in the middle of an exchange:\n{traceback.format_exc()}")

    def _maximum(self, values: NDArray) -> list[int]:
        self._wait(self._comm.Iallreduce(MPI.IN_PLACE, values, MPI.MAX))
        return values.tolist()  # type: ignore[no-any-return]

    def _compare(
        self, label: str, signature: Signature, error: BaseException | None
    ) -> tuple[BaseException | None, list[Signature]]:
        """Return what has put the ranks out of step, if anything, and signatures that differ."""
        while self._exited_rank is None:
            header = _header(self._steps, label, signature, error is not None)
            *fields, failed, exiting = self._maximum(header)
            highest, lowest = fields[:3], [-field for field in fields[3:]]
            if exiting >= 0:
                self._exited_rank = exiting
            elif self._steps < highest[0]:
                message = f"the replicas are out of step: another rank never reached {label}"
                return RuntimeError(f"{message}, and is at a later run. See its output."), []
            elif self._steps == lowest[0]:
                break
            # Otherwise this rank is ahead. The others raise, and it waits for them to catch up.
        if self._exited_rank is not None:
            message = f"rank {self._exited_rank} has exited, so {label} cannot be completed"
            return RuntimeError(f"{message}: see that rank's output for the cause"), []
        if not failed and highest == lowest:
            return None, []
        report = (label, list(signature), None if error is None else _pack(error))
        labels, signatures, errors = zip(*self._comm.allgather(report), strict=True)
        for rank, data in enumerate(errors):
            if data is not None:
                cause = _unpack(*data)
                cause.__cause__ = RuntimeError(f"raised by replica {rank}, on another rank")
                return cause, []
        if len(set(labels)) > 1:
            return out_of_step(dict(enumerate(labels))), []
        return None, list(signatures)

    def _collective(
        self,
        label: str,
        signature: Signature = (),
        exchange: Callable[[], Any] = lambda: None,
        error: BaseException | None = None,
    ) -> Any:
        """Return ``exchange()``, once the header shows that all ranks are ready for it."""
        if self._step_error is not None:
            raise StepAborted(self._step_error)
        with self._undisturbed():
            cause, signatures = self._compare(label, signature, error)
            if cause is None and not signatures:
                return exchange()
            if self._in_step:
                self._step_error = cause
        check_signatures(label, signatures)
        assert cause is not None
        raise StepAborted(cause) if self._in_step else cause

    def _rendezvous(self, label: str, value: Any, merge: Callable[[list[Any]], Any]) -> Any:
        self._collective(label)
        return merge([value])

    def run(self, jobs: Sequence[Callable[[Rendezvous], Any]]) -> list[Any]:
        self._in_step = True
        try:
            try:
                result = jobs[0](self._rendezvous)
            except BaseException as error:
                with contextlib.suppress(StepAborted):
                    self._collective(END_OF_STEP, error=error)
                raise
            self._collective(END_OF_STEP)
            return [result]
        except StepAborted:
            cause = self._step_error
        finally:
            self._in_step, self._step_error = False, None
        assert cause is not None
        raise cause

    def agree(self, label: str, signatures: Sequence[Signature]) -> None:
        self._collective(label, signatures[0])

    def broadcast(self, label: str, signatures: Sequence[Signature], value: Any) -> Any:
        return self._collective(label, signatures[0], lambda: self._objects.bcast(value))

    def gather(self, label: str, signatures: Sequence[Signature], values: list[Any]) -> list[Any]:
        return list(
            self._collective(label, signatures[0], lambda: self._objects.allgather(values[0]))
        )

    def sum(
        self,
        label: str,
        signatures: Sequence[Signature],
        arrays: Sequence[Sequence[NDArray]],
        mean: bool,
        wire_dtype: DType | None = None,
    ) -> list[NDArray]:
        def exchange(wire_dtype: DType | None = wire_dtype) -> tuple[list[NDArray], bool]:
            totals, overflowed = _mpi_sum.all_sum(
                self._comm, self._wait, arrays[0], mean, wire_dtype
            )
            (anywhere,) = self._maximum(np.array([overflowed], np.int64))
            # What does not fit the narrow dtype is sent again in its own.
            return (
                exchange(None) if anywhere and wire_dtype is not None else (totals, bool(anywhere))
            )

        totals, overflowed = self._collective(
            label, [*signatures[0], f"sent as {wire_dtype}"], exchange
        )
        if overflowed:
            report_overflow(label)
        return totals  # type: ignore[no-any-return]


_ALL: list[MPICollectives] = []


@atexit.register
def _announce_exit() -> None:
    """Release any rank that waits for this one, on whichever communicator it does."""
    if MPI.Is_finalized():
        return
    waited_for = [c for c in _ALL if c._exited_rank is None and c._process == os.getpid()]
    headers = [_header(0, "exit", (), False, c._comm.rank) for c in waited_for]
    requests = [
        c._comm.Iallreduce(MPI.IN_PLACE, header, MPI.MAX)
        for c, header in zip(waited_for, headers, strict=True)
    ]
    for collectives, request in zip(waited_for, requests, strict=True):
        with collectives._undisturbed():
            collectives._wait(request)
