"""Data parallelism: one function runs on several replicas, which share variables and reduce."""

from autocast._variables.distributed import DistributedVariable
from autocast.distribute import _exit_status  # noqa: F401  # which registers an exit handler
from autocast.distribute._per_replica import PerReplica
from autocast.distribute._replica import ReplicaContext
from autocast.distribute._strategies import (
    CentralStorageStrategy,
    MirroredStrategy,
    MPIStrategy,
    OneDeviceStrategy,
    get_replica_context,
    get_strategy,
)
from autocast.distribute._strategy import Strategy
from autocast.distribute._strategy_variables import (
    AggregatingVariable,
    MirroredVariable,
    SyncOnReadVariable,
)

__all__ = [
    "AggregatingVariable",
    "CentralStorageStrategy",
    "DistributedVariable",
    "MPIStrategy",
    "MirroredStrategy",
    "MirroredVariable",
    "OneDeviceStrategy",
    "PerReplica",
    "ReplicaContext",
    "Strategy",
    "SyncOnReadVariable",
    "get_replica_context",
    "get_strategy",
]
