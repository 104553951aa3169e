"""The variable classes that strategies make."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict

import numpy as np
import numpy.typing as npt

from autocast._context import STRATEGY, context_variable
from autocast._numerics.dispatch.operands import as_plain, dtype_of
from autocast._numerics.formats import NDArray
from autocast._variables.distributed import DistributedVariable
from autocast._variables.storage import Storage, commit
from autocast._variables.updates import Update
from autocast._variables.variable import Aggregation, Variable
from autocast.distribute import _aggregation
from autocast.distribute._collectives import describe
from autocast.distribute._group import ReplicaGroup, group_of
from autocast.distribute._replica import REPLICA, ReplicaContext, require_current, within

if TYPE_CHECKING:
    from typing_extensions import Unpack

# An optimizer sets this to its group during a step. All processes are then known to make the same
# writes, so the variables skip the collectives that would compare them.
WRITES_IN_SYNC: ContextVar[ReplicaGroup | None] = context_variable("writes_in_sync", None)


class VariableOptions(TypedDict, total=False):
    """The keywords of `Variable`."""

    dtype: npt.DTypeLike | None
    name: str | None
    trainable: bool | None
    constraint: Callable[[NDArray], npt.ArrayLike] | None
    synchronization: Literal["auto", "on_write", "on_read"]
    aggregation: Aggregation


class _StrategyVariable(DistributedVariable):
    """Make one with ``Variable(...)`` in a strategy's scope, or on all replicas inside `run`.

    Parameters
    ----------
    initial_value
        As for `Variable`. Every copy starts from replica 0's value.
    **options
        The keywords of `Variable`.

    Raises
    ------
    RuntimeError
        If the class itself is called outside a strategy's scope, or inside a replica.
    ValueError
        If `synchronization` does not suit the class, or `aggregation` is "mean" for integers or
        booleans. If MPI ranks give different names, dtypes, shapes or aggregations.
    """

    _strategy: Any
    _synchronized: Literal["on_write", "on_read"] = "on_write"
    _own_copy: Callable[[Variable], Variable] = staticmethod(lambda variable: variable)

    def __init__(
        self,
        initial_value: npt.ArrayLike | Callable[[], npt.ArrayLike] | None = None,
        **options: Unpack[VariableOptions],
    ) -> None:
        if "_copies" in vars(self):
            # `Variable.__new__` returned this object ready-made, and Python initialises it again.
            return
        strategy = STRATEGY.get()
        if strategy is None or REPLICA.get() is not None:
            raise RuntimeError(
                f"a {type(self).__name__} is made in a strategy's scope: there, or inside run, "
                "call autocast.Variable(...)"
            )
        if str(options.get("synchronization", "auto")).lower() == "auto":
            options["synchronization"] = self._synchronized
        first = within(None, None, lambda: Variable(initial_value, **options))
        if first.synchronization != self._synchronized:
            raise ValueError(
                f"{first.name!r} cannot have synchronization={first.synchronization!r} under "
                f"{strategy!r}: use 'auto', 'on_write' or 'on_read'"
            )
        if first.aggregation == "mean" and dtype_of(first).kind in "biu":
            raise ValueError(
                f"{first.name!r} is {first.dtype}, which cannot hold a mean: use a float dtype, or "
                "aggregation='sum' or 'only_first_replica'"
            )
        group = group_of(strategy)
        value, collectives = as_plain(first._source().read(None)), group.collectives
        signature = [f"{first.name!r}: {describe(value)}", f"aggregation={first.aggregation!r}"]
        value = collectives.broadcast(f"the making of a {type(self).__name__}", [signature], value)
        names = [f"{first.name}/replica_{i}" for i in range(1, self._count(group))]
        copies = (Variable(value, **options | {"name": name}) for name in (first.name, *names))
        super().__init__(within(None, None, lambda: [*map(self._own_copy, copies)]))
        self._strategy, self._number = strategy, str(next(group.variable_numbers))

    def _count(self, group: ReplicaGroup) -> int:
        """Return how many copies this process holds."""
        return len(group.collectives.ids)

    @property
    def _group(self) -> ReplicaGroup:
        # The group is not stored on the variable, because it cannot be pickled and a strategy can.
        return group_of(self._strategy)

    @property
    def distribute_strategy(self) -> Any:
        """The `Strategy` that the variable was made under."""
        return self._strategy

    def _replica(self) -> ReplicaContext | None:
        if STRATEGY.get() not in (None, self._strategy):
            require_current(self._strategy, f"use the variable {self.name!r}")
        return REPLICA.get()

    def _source(self) -> Storage:
        replica = self._replica()
        return self._copies[replica._index % len(self._copies) if replica else 0]._source()

    def _label(self, what: str) -> str:
        return f"{what} of variable {self._number}, {self.name!r}"

    def _apply(self, update: Update) -> None:
        replica = self._replica()
        if (
            replica is None
            and WRITES_IN_SYNC.get() is self._group
            and self._synchronized == "on_write"
        ):
            commit(dict.fromkeys(self._storages(), update.change))
            return
        label = self._label(f"a write ({_aggregation.operation_of(update)})")
        if replica is None:
            # Ranks may write different values, so all use rank 0's to keep the copies equal.
            self._apply_across(_aggregation.first(self._group.collectives, label, update))
        else:
            self._apply_in_replica(replica, label, update)

    def _apply_across(self, update: Update) -> None:
        self._commit([update] * len(self._copies))

    def _commit(self, updates: list[Update]) -> None:
        """Apply an update to each copy, in all processes or in none."""
        collectives, label = self._group.collectives, self._label("the end of a write")
        changes = {s: update.change for s, update in zip(self._storages(), updates, strict=True)}
        with collectives.holding_interrupts():
            commit(changes, confirm=lambda: collectives.agree(label, [[]]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_number": f"{state['_number']} (a copy)"})
        self._copies = tuple(map(self._own_copy, self._copies))

    def _apply_in_replica(self, replica: ReplicaContext, label: str, update: Update) -> None:
        _aggregation.check_can_aggregate(update, self.aggregation, self.name)

        def merge(writes: list[tuple[Variable, Update]]) -> None:
            if any(variable is not self for variable, _ in writes):
                raise RuntimeError(
                    f"the replicas wrote to different duplicates of {self.name!r}: give them all "
                    "the same variable"
                )
            updates, collectives = [update for _, update in writes], self._group.collectives
            self._apply_across(
                _aggregation.aggregate(collectives, label, updates, self.aggregation)
            )

        replica._rendezvous(label, (self, update), merge)


class _MirroredCopy(Variable):
    """One replica's copy of a `MirroredVariable`. A write to it alone would make them differ."""

    def __init__(self, variable: Variable) -> None:
        vars(self).update(vars(variable))

    def _refuse(self, change: object) -> NoReturn:
        raise ValueError(
            f"cannot write to {self.name!r}, one copy of a mirrored variable, since the copies "
            "would differ: write to the mirrored variable itself, or give it "
            "synchronization='on_read' for copies that may differ"
        )

    _apply = _replace = _refuse  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # A duplicate mirrors nothing, so it is a plain variable.
        return Variable.__new__, (Variable,), self.__getstate__()

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__, Variable.__name__, 1)


class MirroredVariable(_StrategyVariable):
    """A variable with a copy on each replica, all with the same bits.

    A replica reads its own copy. The writes of the replicas are a collective: they are combined by
    `aggregation`, and applied once to every copy. The copies in `values` are read-only.

    - "none" takes no write from a replica, which is a ValueError.
    - "sum" takes `assign*`, `+=`, `-=`, and scatters that add or subtract.
    - "mean" also takes `v[i] = x`, `*=`, `/=` and the other operators.
    - "only_first_replica" also takes the other scatters.

    With "sum" and "mean", other writes are a NotImplementedError. A write in cross-replica context
    needs no aggregation. Under MPI, every rank must make it, and rank 0's value is written.
    """

    __module__ = "autocast.distribute"
    _own_copy = _MirroredCopy


class AggregatingVariable(_StrategyVariable):
    """A variable with a single copy, which replicas write to as to a `MirroredVariable`."""

    __module__ = "autocast.distribute"

    def _count(self, group: ReplicaGroup) -> int:
        return 1


class SyncOnReadVariable(_StrategyVariable):
    """A variable whose copies each replica writes freely, such as a metric's total.

    ``synchronization="on_read"`` makes one. Each read in cross-replica context combines the copies
    by `aggregation`, and is a ValueError if that is "none".

    Every copy starts at the initial value, so a summed variable should start at zero. In
    cross-replica context it takes only replacing writes, and splits them so that it reads back
    exactly.
    """

    __module__ = "autocast.distribute"
    _synchronized = "on_read"

    def _combined(self, pick: Callable[[NDArray], Any], where: str = "") -> NDArray:
        """Return the aggregate of ``pick(master)`` over all copies."""
        if self.aggregation == "none":
            raise ValueError(
                f"cannot read {self.name!r} across replicas, since its aggregation is 'none': read "
                "it inside run, or use strategy.local_results"
            )
        label, collectives = self._label("a read"), self._group.collectives
        parts = [as_plain(storage.select(pick, None)) for storage in self._storages()]
        signatures = [[describe(part), where] for part in parts]
        if self.aggregation == "only_first_replica":
            return np.asarray(collectives.broadcast(label, signatures, parts[0]))
        mean = self.aggregation == "mean"
        if mean and dtype_of(self) == np.float32:
            # A float32 sum would round, and the mean of equal copies would differ from them.
            parts = [part.astype(np.float64) for part in parts]
        (total,) = collectives.sum(label, signatures, [[part] for part in parts], mean)
        return _aggregation.in_dtype(total, dtype_of(self), label)

    def _source(self) -> Storage:
        return super()._source() if self._replica() else Storage(self._combined(lambda x: x))

    def _pick(self, pick: Callable[[NDArray], Any], key: Any, dtype: Any) -> Any:
        if self._replica() or type(self).read_value is not Variable.read_value:
            return super()._pick(pick, key, dtype)
        scalar = False

        def noting_pick(master: NDArray) -> Any:
            nonlocal scalar
            picked = pick(master)
            scalar = isinstance(picked, np.generic)
            return picked

        # Only the selected items are combined, so the ranks check that they use the same index.
        value = self._combined(noting_pick, _aggregation.describe_key(key))
        return Storage(value).select(lambda x: x[()] if scalar else x, dtype)

    def _apply_in_replica(self, replica: ReplicaContext, label: str, update: Update) -> None:
        commit({self._source(): update.change})

    def _apply_across(self, update: Update) -> None:
        linear = update.ufunc in (None, *_aggregation.ADDITIONS, np.multiply, np.divide, np.matmul)
        if (self.aggregation == "sum" and update.ufunc) or (
            self.aggregation == "mean" and not linear
        ):
            raise ValueError(
                f"cannot make this write ({_aggregation.operation_of(update)}) to each copy of "
                f"{self.name!r}, whose value is their {self.aggregation}: use assign, or write "
                "inside run"
            )
        if self.aggregation != "sum":
            super()._apply_across(update)
            return
        collectives = self._group.collectives
        shares = _aggregation.shares_of(update.values, collectives.size)
        self._commit([dataclasses.replace(update, values=shares[i > 0]) for i in collectives.ids])
