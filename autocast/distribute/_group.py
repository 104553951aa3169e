"""`ReplicaGroup`: what a strategy's replicas and variables need to know about it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Protocol

from autocast._numerics.formats import DType
from autocast.distribute._collectives import Collectives


@dataclasses.dataclass(frozen=True, eq=False)
class ReplicaGroup:
    """The replicas of one strategy, and how they communicate.

    `Strategy` passes this down, so that the modules it is built on do not have to import it.

    Attributes
    ----------
    collectives
        Runs the replicas, and moves data between them.
    wire_dtype
        The dtype in which `all_reduce` and optimizers send float32 arrays, or None for float32.
    has_remote_replicas
        Whether replicas may run in other processes, where their values cannot be inspected.
    is_default
        Whether this is the single replica that code runs on outside any strategy.
    variable_numbers
        Numbers the variables as they are made. Names can repeat, so ranks compare these numbers to
        check that they all write to the same variable.
    """

    collectives: Collectives
    wire_dtype: DType | None = None
    has_remote_replicas: bool = False
    is_default: bool = False
    variable_numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)


class _HasGroup(Protocol):
    _group: ReplicaGroup


def group_of(strategy: _HasGroup) -> ReplicaGroup:
    """Return the group of a strategy, for code that finds one in `STRATEGY` or on a variable."""
    return strategy._group
