"""Collectives among MPI ranks, which end in an error where MPI alone would hang.

Before any data moves, the ranks reduce a header of fixed size. It shows whether all have reached
the same collective of the same step with the same signature, and whether one has failed or is
exiting.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import threading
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
from autocast._numerics.kernels.cpus import available_cpus
from autocast._numerics.kernels.threads import limit_threads
from autocast.distribute import _mpi_channel, _mpi_sum
from autocast.distribute._collectives import (
    END_OF_STEP,
    Collectives,
    Rendezvous,
    Signature,
    StepAborted,
    check_signatures,
    out_of_step,
)


@functools.cache
def _key() -> int:
    return MPI.Comm.Create_keyval()  # This cannot be done at import, when MPI may not be running.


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
    return max(1, available_cpus() // rivals)


class MPICollectives(Collectives):
    """A replica for each rank, on a private duplicate of a communicator."""

    @classmethod
    def of(cls, comm: Any) -> MPICollectives:
        """Return the one instance for `comm`, so that all its strategies keep in step together."""
        _mpi_channel.require_active("make an MPIStrategy")
        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(
                f"expected an mpi4py intracommunicator that is not null or freed, got {comm!r}: "
                "pass one, or None for MPI.COMM_WORLD"
            )
        if comm.Get_attr(_key()) is None:
            comm.Set_attr(_key(), cls(comm))
        return comm.Get_attr(_key())  # type: ignore[return-value]

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.size, self.ids = comm.size, (comm.rank,)
        self._channel = _mpi_channel.Channel(comm, self)
        self._comm = self._channel.comm
        # Objects go through pkl5 because a plain communicator cannot send more than 2 GB.
        self._objects = pkl5.Intracomm(self._comm)
        self._steps = self._strategies = 0
        self._longest_step = 0.0  # in seconds
        self._stepping_thread: int | None = None
        self._step_error: BaseException | None = None
        self._interrupts: list[float] | None = None  # This is a list while Ctrl-C is held back.
        limit_threads(_cpu_share(self._comm))

    def _wait(self, request: MPI.Request) -> None:
        _mpi_channel.wait(request, self._interrupts)

    def _require_usable(self, label: str) -> None:
        _mpi_channel.require_active(f"complete {label}")
        if self._stepping_thread not in (None, threading.get_ident()):
            # No rank could tell at which of the step's collectives this one belongs.
            raise RuntimeError(
                f"cannot complete {label} while another thread is in the strategy's run: have "
                "this thread return its values to the replica, and make the call there"
            )

    def new_token(self) -> str:
        self._strategies += 1
        return f"strategy {self._strategies} of communicator {self._channel.number}"

    def count_step(self) -> None:
        self._require_usable("a step")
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
                _mpi_channel.abort(
                    f"failed in the middle of an exchange:\n{traceback.format_exc()}"
                )

    def _maximum(self, values: NDArray, error: BaseException | None = None) -> list[int]:
        """Reduce `values`. A replica that has raised `error` does not wait for that for ever."""
        request = self._comm.Iallreduce(MPI.IN_PLACE, values, MPI.MAX)
        # The others may be waiting for it in an MPI call of their own, or only finishing the step.
        patience = 3 * _mpi_channel.GRACE_SECONDS + 2 * self._longest_step
        until = np.inf if error is None else time.monotonic() + patience
        if not _mpi_channel.wait(request, self._interrupts, until):
            shown = "".join(traceback.format_exception(error))
            _mpi_channel.abort(f"has failed, and the other ranks did not answer\n{shown}")
        return values.tolist()  # type: ignore[no-any-return]

    def _compare(
        self, label: str, signature: Signature, error: BaseException | None
    ) -> tuple[BaseException | None, list[Signature]]:
        """Return what has put the ranks out of step, if anything, and signatures that differ."""
        channel = self._channel
        while channel.exited_rank is None:
            header = _mpi_channel.header(self._steps, label, signature, error is not None)
            *fields, failed, exiting = self._maximum(header, error)
            highest, lowest = fields[:3], [-field for field in fields[3:]]
            if exiting >= 0:
                channel.exited_rank = exiting
            elif self._steps < highest[0]:
                message = f"the replicas are out of step: another rank never reached {label}"
                return RuntimeError(f"{message}, and is at a later run. See its output."), []
            elif self._steps == lowest[0]:
                break
            # Otherwise this rank is ahead. The others raise, and it waits for them to catch up.
        if channel.exited_rank is not None:
            message = f"rank {channel.exited_rank} has exited, so {label} cannot be completed"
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
        self._require_usable(label)
        in_step = self._stepping_thread is not None
        if self._step_error is not None:
            raise StepAborted(self._step_error)
        with self._undisturbed():
            cause, signatures = self._compare(label, signature, error)
            if cause is None and not signatures:
                return exchange()
            if in_step:
                self._step_error = cause
        check_signatures(label, signatures)
        assert cause is not None
        raise StepAborted(cause) if in_step else cause

    def _rendezvous(self, label: str, value: Any, merge: Callable[[list[Any]], Any]) -> Any:
        # A replica may pass its context to a thread that it waits for, as asyncio.to_thread does.
        previous, self._stepping_thread = self._stepping_thread, threading.get_ident()
        try:
            self._collective(label)
            return merge([value])
        finally:
            self._stepping_thread = previous

    def run(self, jobs: Sequence[Callable[[Rendezvous], Any]]) -> list[Any]:
        self._stepping_thread, start = threading.get_ident(), time.monotonic()
        try:
            try:
                result = jobs[0](self._rendezvous)
            except BaseException as error:
                with contextlib.suppress(StepAborted):
                    self._collective(END_OF_STEP, error=error)
                raise
            self._collective(END_OF_STEP)
            self._longest_step = max(self._longest_step, time.monotonic() - start)
            return [result]
        except StepAborted:
            cause = self._step_error
        finally:
            self._stepping_thread = self._step_error = None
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
