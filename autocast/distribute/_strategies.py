"""The strategies."""

from typing import Any

from autocast import _arguments
from autocast._context import STRATEGY
from autocast._numerics.formats import as_dtype
from autocast.distribute._group import ReplicaGroup
from autocast.distribute._replica import REPLICA, ReplicaContext
from autocast.distribute._strategy import Strategy
from autocast.distribute._strategy_variables import AggregatingVariable, MirroredVariable
from autocast.distribute._threads import ThreadCollectives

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
    """A thread for each replica, each with its own copy of every variable."""

    __module__ = "autocast.distribute"
    _variable_class = MirroredVariable


class CentralStorageStrategy(_ThreadStrategy):
    """A thread for each replica, and a single copy of every variable."""

    __module__ = "autocast.distribute"
    _variable_class = AggregatingVariable


class MPIStrategy(Strategy):
    """A replica on each MPI rank, each with its own copy of every variable.

    Every rank must make the strategy. From then on, the ranks of a host share its CPUs.

    Parameters
    ----------
    comm
        An mpi4py communicator; by default ``MPI.COMM_WORLD``.
    communication_dtype
        ``"bfloat16"`` or ``"float16"``: `ReplicaContext.all_reduce` sends float32 arrays in this
        dtype, and so half the bytes. It still adds in float32.
    """

    __module__ = "autocast.distribute"
    _variable_class = MirroredVariable

    def __init__(self, comm: Any = None, *, communication_dtype: Any = None) -> None:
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
    """Return the strategy whose scope or `run` this is in, or else the default one."""
    return STRATEGY.get() or _DEFAULT


def get_replica_context() -> ReplicaContext | None:
    """Return the current replica, or None in a strategy's cross-replica context.

    Outside any strategy, code is the default strategy's only replica.
    """
    return _DEFAULT_REPLICA if STRATEGY.get() is None else REPLICA.get()
