"""The interface that threads and MPI each implement, and the arithmetic that they share."""

import abc
import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast._context import errstate
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Value
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, DType, NDArray
from autocast._numerics.kernels.conversion import convert

# Each replica calls ``rendezvous(label, value, merge)``. It waits for all replicas of this process,
# calls ``merge(their values)`` once, and returns the result to each of them.
Rendezvous = Callable[[str, Any, Callable[[list[Any]], Any]], Any]
# A signature describes a replica's inputs to a collective, so that the replicas can compare them.
Signature = Sequence[str]

END_OF_STEP = "the end of the step"


class StepAborted(RuntimeError):
    """Unwinds a replica whose step has failed elsewhere. `run` raises the cause instead."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(f"the step has failed: {cause!r}")


class Collectives(abc.ABC):
    """Communication among `size` replicas, of which this process runs those in `ids`.

    Apart from `run`, a method is called once in each process, with an entry for each of `ids`.
    It raises in all processes unless all give the same `label`, and all replicas one signature.
    """

    size: int
    ids: tuple[int, ...]

    def new_token(self) -> str:
        """Return a name for a new strategy, the same in all its processes."""
        return os.urandom(16).hex()

    def count_step(self) -> None:  # noqa: B027
        """Note that a step is asked for, before anything can fail in one process alone."""

    def holding_interrupts(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that Ctrl-C does not cut short."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def run(self, jobs: Sequence[Callable[[Rendezvous], Any]]) -> list[Any]:
        """Run one step. If a job raises or misses a rendezvous, raise in every process."""

    @abc.abstractmethod
    def agree(self, label: str, signatures: Sequence[Signature]) -> None:
        """Check that the labels and signatures match, and move no data."""

    @abc.abstractmethod
    def broadcast(self, label: str, signatures: Sequence[Signature], value: Any) -> Any:
        """Return the `value` of the process that runs replica 0."""

    @abc.abstractmethod
    def gather(self, label: str, signatures: Sequence[Signature], values: list[Any]) -> list[Any]:
        """Return the values of all replicas, in order."""

    @abc.abstractmethod
    def sum(
        self,
        label: str,
        signatures: Sequence[Signature],
        arrays: Sequence[Sequence[NDArray]],
        mean: bool,
        wire_dtype: DType | None = None,
    ) -> list[NDArray]:
        """Return new arrays with the bits of `add_up`. float32 may be sent as `wire_dtype`."""


def describe(array: NDArray | Value, free_axis: int | None = None) -> str:
    """Return an item of a signature, in which one axis may have any length."""
    lengths = ("any" if axis == free_axis else str(n) for axis, n in enumerate(array.shape))
    return f"{dtype_of(array).type.__name__}[{', '.join(lengths)}]"


def check_signatures(label: str, signatures: Sequence[Signature]) -> None:
    for replica, signature in enumerate(signatures):
        for first, other in itertools.zip_longest(signatures[0], signature, fillvalue="nothing"):
            if first != other:
                raise ValueError(
                    f"the replicas' dtypes or shapes differ in {label}: replica 0 has {first} "
                    f"where replica {replica} has {other}. Give every replica the same."
                )


def out_of_step(labels: dict[int, str]) -> RuntimeError:
    """Return the error for replicas that have reached different things."""
    firsts = {label: replica for replica, label in sorted(labels.items(), reverse=True)}
    places = (f"replica {replica} reached {label}" for label, replica in firsts.items())
    return RuntimeError(
        f"the replicas are out of step: {'; '.join(sorted(places))}. Every replica must make the "
        "same collective calls, in the same order."
    )


def sum_dtype(dtype: DType, mean: bool) -> DType:
    """Return the dtype of a sum or mean: a float's own, and NumPy's choice for the others."""
    if dtype.type in FORMATS or dtype.kind == "c":
        return np.dtype(dtype.type)
    return FLOAT64 if mean else np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def add_up(parts: Sequence[NDArray], mean: bool, out: NDArray) -> bool:
    """Add `parts` in order, in float32 or wider, into `out`. Return whether that overflowed."""
    total = out if out.itemsize >= 4 else np.empty(out.shape, FLOAT32)
    overflows = []
    with errstate(all="ignore", over="call", call=lambda *_: overflows.append(True)):
        if len(parts) == 1:
            total[...] = widen(parts[0])
        for i, part in enumerate(parts[1:]):
            np.add(total if i else widen(parts[0]), widen(part), out=total, dtype=total.dtype)
        if mean:
            total /= len(parts)
    if total is not out:
        out[...], overflowed = convert(total, out.dtype)
        return overflowed or bool(overflows)
    return bool(overflows)
