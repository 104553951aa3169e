"""Collectives among the threads of one process."""

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast._interrupts import uninterrupted
from autocast._numerics.dispatch.rounding import report_overflow
from autocast._numerics.formats import DType, NDArray
from autocast._numerics.kernels.threads import LimitShare
from autocast.distribute._collectives import (
    END_OF_STEP,
    Collectives,
    Rendezvous,
    Signature,
    StepAborted,
    add_up,
    check_signatures,
    out_of_step,
    sum_dtype,
)

_GRACE_SECONDS = 1.0  # Ctrl-C waits this long for replicas to reach their next collective.


class _Step:
    """One run of the replicas. After its first `error`, no merge in it begins."""

    def __init__(self, size: int) -> None:
        self.error: BaseException | None = None
        self.results: dict[int, Any] = {}  # A replica adds its entry when it ends.
        self._size = size
        self._process = os.getpid()
        self._share = LimitShare(size)
        self._changed = threading.Condition()
        # The last replica releases this. A signal could leave a Condition locked, but not this.
        self._running = threading.Lock()
        self._reached: dict[int, tuple[str, Any]] = {}
        self._is_merging = False
        self._completed = 0
        self._outcome: tuple[Any, BaseException | None] = (None, None)
        self._has_ended = False

    def run(self, jobs: Sequence[Callable[[Rendezvous], Any]]) -> None:
        """Start the replicas and wait for them. `end` must follow, even if this raises."""
        with uninterrupted():
            self._running.acquire()
            self._share.lower()
            for replica, job in enumerate(jobs):
                # The copied context carries the autocast scope and np.errstate.
                work = functools.partial(contextvars.copy_context().run, self._work, replica, job)
                threading.Thread(target=work, name=f"replica {replica}", daemon=True).start()
        self._running.acquire()

    def end(self) -> None:
        """Stop any replicas that are left, and give their threads back. It may be called again."""
        if self._has_ended:
            return
        with uninterrupted(), self._changed:
            if len(self.results) < self._size:
                self._fail(RuntimeError("run was interrupted"))
            self._changed.wait_for(lambda: len(self.results) == self._size, _GRACE_SECONDS)
            # A merge may be an optimizer's step, which the caller must not find half done.
            self._changed.wait_for(lambda: not self._is_merging)
            self._share.restore()
            self._has_ended = True

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            if self.error is None:
                self.error = error
            self._changed.notify_all()

    def _reach(self, replica: int, label: str, value: Any) -> None:
        self._reached[replica] = label, value
        labels = {replica: label for replica, (label, _) in self._reached.items()}
        if len(set(labels.values())) > 1:
            self._fail(out_of_step(labels))
        self._changed.notify_all()

    def _work(self, replica: int, job: Callable[[Rendezvous], Any]) -> None:
        result = None
        try:
            self._share.adopt()
            result = job(functools.partial(self._rendezvous, replica))
        except BaseException as error:
            self._fail(error)
        with self._changed:
            self.results[replica] = result
            self._reach(replica, END_OF_STEP, None)
            if len(self.results) == self._size:
                self._running.release()

    def _rendezvous(
        self, replica: int, label: str, value: Any, merge: Callable[[list[Any]], Any]
    ) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"cannot reach {label} in a process that a replica has forked, since the other "
                "replicas are not in it: start the process outside run"
            )
        with self._changed:
            completed = self._completed
            self._reach(replica, label, value)

            def ready() -> bool:
                # Replica 0 waits for all to arrive, and the others wait for it to merge.
                return self._completed > completed if replica else len(self._reached) == self._size

            self._changed.wait_for(
                lambda: ready() or (self.error is not None and not self._is_merging)
            )
            if self.error is not None and self._completed == completed:
                raise StepAborted(self.error)
            if replica == 0:
                self._is_merging = True
        if replica == 0:
            self._merge(merge)
        # No lock is needed: the outcome cannot change until this replica is at the next rendezvous.
        result, failure = self._outcome
        if failure is not None:
            raise failure
        return result

    def _merge(self, merge: Callable[[list[Any]], Any]) -> None:
        try:
            self._outcome = merge([self._reached[i][1] for i in range(self._size)]), None
        except BaseException as error:
            self._outcome = None, error
        with self._changed:
            self._reached.clear()
            self._completed += 1
            self._is_merging = False
            self._changed.notify_all()


class ThreadCollectives(Collectives):
    """A thread for each replica; a single replica runs in the caller's."""

    def __init__(self, size: int) -> None:
        self.size, self.ids = size, tuple(range(size))

    def run(self, jobs: Sequence[Callable[[Rendezvous], Any]]) -> list[Any]:
        if self.size == 1:
            return [jobs[0](lambda label, value, merge: merge([value]))]
        step = _Step(self.size)
        try:
            step.run(jobs)
            step.end()
        except BaseException:
            try:
                step.end()
            finally:
                step.end()  # A second Ctrl-C may have come before that call could hold it back.
            raise
        if step.error is not None:
            raise step.error
        return [step.results[replica] for replica in self.ids]

    def agree(self, label: str, signatures: Sequence[Signature]) -> None:
        check_signatures(label, signatures)

    def broadcast(self, label: str, signatures: Sequence[Signature], value: Any) -> Any:
        check_signatures(label, signatures)
        return value

    def gather(self, label: str, signatures: Sequence[Signature], values: list[Any]) -> list[Any]:
        check_signatures(label, signatures)
        return values

    def sum(
        self,
        label: str,
        signatures: Sequence[Signature],
        arrays: Sequence[Sequence[NDArray]],
        mean: bool,
        wire_dtype: DType | None = None,
    ) -> list[NDArray]:
        check_signatures(label, signatures)
        totals = [np.empty(array.shape, sum_dtype(array.dtype, mean)) for array in arrays[0]]
        groups = zip(totals, *arrays, strict=True)
        if sum(add_up(parts, mean, total) for total, *parts in groups):
            report_overflow(label)
        return totals
