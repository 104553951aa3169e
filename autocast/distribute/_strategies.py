"""The strategies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from autocast import _arguments
from autocast._context import STRATEGY
from autocast._numerics.formats import as_dtype
from autocast.distribute._group import ReplicaGroup
from autocast.distribute._replica import REPLICA, ReplicaContext
from autocast.distribute._strategy import Strategy
from autocast.distribute._strategy_variables import AggregatingVariable, MirroredVariable
from autocast.distribute._threads import ThreadCollectives

if TYPE_CHECKING:
    from mpi4py import MPI

_MAX_REPLICAS = 1024


class OneDeviceStrategy(Strategy):
    """A single replica, in the caller's thread, with plain variables and plain results."""

    __module__ = "autocast.distribute"

    def __init__(self) -> None:
        super().__init__(ReplicaGroup(ThreadCollectives(1)))


class _DefaultStrategy(Strategy):
    """The strategy in effect outside any scope. Its `scope` and its `run` change nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _default_strategy, ()

    def __repr__(self) -> str:
        return "the default strategy"


class _ThreadStrategy(Strategy):
    def __init__(self, num_replicas: int) -> None:
        count = _arguments.integer("num_replicas", num_replicas, most=_MAX_REPLICAS)
        super().__init__(ReplicaGroup(ThreadCollectives(count)), num_replicas=count)


class MirroredStrategy(_ThreadStrategy):
    """A thread for each replica, each with its own copy of every variable.

    During `run`, each replica gets its share of the kernels' and BLAS's threads.

    Parameters
    ----------
    num_replicas
        From 1 to 1024.

    Raises
    ------
    TypeError, ValueError
        If `num_replicas` is not an integer in that range.
    """

    __module__ = "autocast.distribute"
    _variable_class = MirroredVariable


class CentralStorageStrategy(_ThreadStrategy):
    """A thread for each replica, and a single copy of every variable.

    Its argument and its errors are those of `MirroredStrategy`.
    """

    __module__ = "autocast.distribute"
    _variable_class = AggregatingVariable


class MPIStrategy(Strategy):
    """A replica on each MPI rank, each with its own copy of every variable.

    Every rank must make the strategy. From then on, the ranks of a host share its CPUs.

    Parameters
    ----------
    comm
        By default ``MPI.COMM_WORLD``. autocast works on a duplicate. Once every rank has freed
        `comm` and dropped its strategies, the duplicate is freed as later strategies are made.
    communication_dtype
        ``"bfloat16"`` or ``"float16"``: `ReplicaContext.all_reduce` sends float32 arrays in this
        dtype, and so half the bytes. It adds in float32, and rounds the total once more to send it
        back. Single values, `reduce` and the aggregation of variables are not narrowed.

    Raises
    ------
    ImportError
        If mpi4py or an MPI library is missing.
    TypeError
        If `comm` is not an intracommunicator, or is null or freed.
    ValueError
        If `communication_dtype` is another dtype than those two or float32.
    RuntimeError
        If the strategy is made or used before MPI is initialized, or after ``MPI.Finalize()``.

    Notes
    -----
    **Range.** float16 keeps three more bits than bfloat16, but has too little range for gradients.
    So the ranks scale each array by a power of two. An array whose magnitudes span more than about
    2³⁰, or that is not finite, goes as bfloat16 instead, and one of up to four values as float32. A
    reduction that would overflow bfloat16 is done again in float32.

    **Faults.**

    - If a rank exits, or goes on to its next `run`, those that wait for it raise RuntimeError. One
      that finishes early without a fault leaves the others running.
    - A replica that has raised waits for the others for 15 seconds plus twice the longest step so
      far, and then aborts the job.
    - Ctrl-C raises KeyboardInterrupt, and aborts the job if a rank does not answer in five seconds.
    - A rank that ends with an exception, or in `sys.exit` with a failing status, aborts the job
      unless all ranks end within five seconds. That holds even while the others wait in an MPI call
      of your own, and even if it calls ``MPI.Finalize()`` in a ``finally`` block.
    - If a rank is killed, MPI ends the job.

    **Exit status.** Python gives libraries none, so the first `MPIStrategy` wraps `sys.exit`. That
    misses ``raise SystemExit(1)``, the built-in ``exit(1)``, and a `sys.exit` that was looked up
    earlier, as in ``sys.exit(main())``. If your script fails in one of those ways and makes MPI
    calls of its own, launch it with ``python -m mpi4py``.
    """

    __module__ = "autocast.distribute"
    _variable_class = MirroredVariable

    def __init__(
        self, comm: MPI.Intracomm | None = None, *, communication_dtype: npt.DTypeLike | None = None
    ) -> None:
        name = "float32" if communication_dtype is None else as_dtype(communication_dtype).name
        if name not in ("float32", "float16", "bfloat16"):
            raise ValueError(
                f"communication_dtype must be 'bfloat16', 'float16' or None, got {name}"
            )
        try:
            from autocast.distribute._mpi import MPICollectives
        except (ImportError, RuntimeError) as error:
            # mpi4py raises RuntimeError if it is installed but finds no MPI library.
            raise ImportError(
                "MPIStrategy needs mpi4py and an MPI library: run `pip install mpi4py`, and "
                f"`pip install mpich` unless the machine has its own MPI ({error})"
            ) from error
        wire_dtype = None if name == "float32" else as_dtype(name)
        group = ReplicaGroup(MPICollectives.of(comm), wire_dtype, has_remote_replicas=True)
        # The options are pickled with the strategy, so they leave out the communicator.
        options = {} if wire_dtype is None else {"communication_dtype": name}
        super().__init__(group, **options)


_DEFAULT = _DefaultStrategy(ReplicaGroup(ThreadCollectives(1), is_default=True))
_DEFAULT_REPLICA = ReplicaContext(
    _DEFAULT, _DEFAULT._group, 0, lambda label, value, merge: merge([value]), None
)


def _default_strategy() -> Strategy:
    return _DEFAULT


def get_strategy() -> Strategy:
    """Return the strategy whose scope or `run` this is in.

    Returns
    -------
    Strategy
        Outside any, the default strategy. It has one replica, and makes plain variables.
    """
    return STRATEGY.get() or _DEFAULT


def get_replica_context() -> ReplicaContext | None:
    """Return the replica that this code runs as.

    Returns
    -------
    ReplicaContext or None
        None in a strategy's scope but outside its `run`. Outside any strategy, code is the default
        strategy's only replica.
    """
    return _DEFAULT_REPLICA if STRATEGY.get() is None else REPLICA.get()
