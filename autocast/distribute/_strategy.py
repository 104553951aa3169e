"""`Strategy`: the base class, written once for any implementation of `Collectives`."""

import contextvars
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from autocast import _nest
from autocast._context import STRATEGY, setting
from autocast._unwinding import unwinding
from autocast._variables.distributed import DistributedVariable
from autocast._variables.variable import Variable
from autocast._variables.wrapper import AutoCastVariable
from autocast.distribute import _reducing
from autocast.distribute._collectives import Rendezvous
from autocast.distribute._dataset import DistributedDataset
from autocast.distribute._group import ReplicaGroup
from autocast.distribute._per_replica import PerReplica, check_inputs, regroup, split
from autocast.distribute._replica import (
    MERGING,
    REPLICA,
    ReplicaContext,
    as_call,
    require_current,
    within,
)
from autocast.distribute._strategy_variables import SyncOnReadVariable

_BY_TOKEN: "weakref.WeakValueDictionary[str, Strategy]" = weakref.WeakValueDictionary()

# What a replica is to do in place of each method that needs all replicas at once.
_IN_A_REPLICA = {
    "scope": "it is in the strategy's scope already, so leave the call out",
    "run": "it is a part of a step already, so call the function directly",
    "reduce": "use get_replica_context().all_reduce",
    "gather": "use get_replica_context().all_gather",
}


def _unpickle(token: str, cls: type["Strategy"], options: dict[str, Any]) -> "Strategy":
    """Return the strategy that was pickled, or in another process one like it.

    Pickles refer to this function by its path, so it must not move.
    """
    strategy = _BY_TOKEN.get(token)
    if strategy is None:
        strategy = _BY_TOKEN[token] = cls(**options)
        strategy._token = token
    return strategy


class Strategy:
    """The base class of the strategies. It is not meant to be subclassed elsewhere.

    Outside `run`, code is in *cross-replica context*, and sees all replicas at once. Inside it,
    code is one replica.
    """

    __module__ = "autocast.distribute"
    # `Variable(...)` makes this class in the strategy's scope. With None, it makes plain variables.
    _variable_class: type[DistributedVariable] | None = None

    def __init__(self, group: ReplicaGroup, **options: Any) -> None:
        self._group, self._options = group, options
        self._token = group.collectives.new_token()
        _BY_TOKEN[self._token] = self

    @property
    def num_replicas_in_sync(self) -> int:
        """How many replicas there are, in all processes together."""
        return self._group.collectives.size

    @property
    def _as_current(self) -> "Strategy | None":
        """What `STRATEGY` holds within this strategy. The default strategy leaves it None."""
        return None if self._group.is_default else self

    def _require_cross_replica(self, method: str) -> None:
        require_current(self, f"call {method}")
        if REPLICA.get() is not None:
            raise RuntimeError(
                f"cannot call strategy.{method} inside a replica: {_IN_A_REPLICA[method]}"
            )

    @unwinding
    def scope(self) -> Iterator["Strategy"]:
        """Return a context in which ``Variable(...)`` makes this strategy's kind of variable."""
        self._require_cross_replica("scope")
        with setting(STRATEGY, self._as_current):
            yield self

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call ``fn(*args, **kwargs)`` on every replica, under the caller's autocast scope.

        Each replica gets its own value of a `PerReplica` argument, and shares the others. The
        result keeps its nest, with a `PerReplica` for each leaf unless all replicas returned the
        very same object. If one replica raises, the step raises that error everywhere.
        """
        self._require_cross_replica("run")
        if MERGING.get():
            raise RuntimeError(
                "cannot call strategy.run inside a merge_call: call it after the step has ended"
            )
        self._group.collectives.count_step()
        call, caller = as_call(args, kwargs), contextvars.copy_context()
        check_inputs(call, self._group.collectives)

        def job(index: int, args: Any, kwargs: Any, rendezvous: Rendezvous) -> Any:
            group = self._group
            replica = (
                None if group.is_default else ReplicaContext(self, group, index, rendezvous, caller)
            )
            return within(self._as_current, replica, lambda: fn(*args, **kwargs))

        calls = enumerate(split(call, self._group.collectives))
        results = self._group.collectives.run([functools.partial(job, i, *own) for i, own in calls])
        return regroup(results, self._group.has_remote_replicas)

    def _copies(self, leaf: Any, cast: bool = False) -> Any:
        """Return a distributed variable as a PerReplica of the copies that the replicas read."""
        if not isinstance(leaf, DistributedVariable):
            return leaf
        copies = (
            leaf.values * len(self._group.collectives.ids) if len(leaf.values) == 1 else leaf.values
        )
        wrapped = cast and isinstance(leaf, AutoCastVariable)
        return PerReplica(map(AutoCastVariable, copies) if wrapped else copies)

    def _distributed_leaves(
        self, value: Any, combine: Callable[[list[Any]], Any], others: Callable[[Any], Any]
    ) -> Any:
        """Apply `combine` to the replicas' dicts of per-replica leaves, `others` to the rest."""
        value = _nest.map_leaves(lambda leaf: self._copies(leaf, cast=True), value)
        leaves = {
            path: x for path, x in _nest.flat_dict(value).items() if isinstance(x, PerReplica)
        }
        value = _nest.map_leaves(
            lambda x: x if x is None or isinstance(x, PerReplica) else others(x), value
        )
        results = iter(combine(split(leaves, self._group.collectives)).values() if leaves else ())
        return _nest.map_leaves(lambda x: next(results) if isinstance(x, PerReplica) else x, value)

    def reduce(self, op: str, value: Any, axis: int | None = None) -> Any:
        """Return the ``"sum"`` or ``"mean"`` over replicas of each `PerReplica` in a nest.

        With an `axis`, it also reduces along that, so that shares of any length weigh as they
        should. It accumulates in float32 or wider. A value that is not per replica is its own
        mean, and has no sum unless there is a single replica.
        """
        self._require_cross_replica("reduce")
        mean = _reducing.is_mean(op)
        label = f"reduce({op.lower()!r}, axis={axis})"

        def combine(nests: list[Any]) -> Any:
            parts = [_reducing.Contribution(nest, axis) for nest in nests]
            reduce = _reducing.reduce if axis is None else _reducing.reduce_along
            return parts[0].with_results(reduce(self._group.collectives, label, parts, mean))

        def undistributed(leaf: Any) -> Any:
            if not mean and self.num_replicas_in_sync > 1:
                raise ValueError(
                    f"cannot sum {leaf!r:.60} over replicas, since it is not a PerReplica. If each "
                    "replica returned this very object, have them return np.array(value)."
                )
            return leaf if axis is None else _reducing.reduce_alone(leaf, mean, axis)

        return self._distributed_leaves(value, combine, undistributed)

    def gather(self, value: Any, axis: int) -> Any:
        """Return each `PerReplica` of a nest joined along `axis`, in the order of the replicas."""
        self._require_cross_replica("gather")
        axis = operator.index(axis)

        def combine(nests: list[Any]) -> Any:
            parts = [_reducing.GatherContribution(nest, axis) for nest in nests]
            return parts[0].with_results(
                _reducing.gather(self._group.collectives, f"gather(axis={axis})", parts)
            )

        return self._distributed_leaves(value, combine, lambda leaf: leaf)

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """Return a version of `value` for each replica of this process, or one if all share it.

        A distributed variable gives its copies.
        """
        if isinstance(value, DistributedVariable):
            return value.values
        value = _nest.substitute(self._copies, value)
        if any(isinstance(leaf, PerReplica) for leaf in _nest.leaves(value)):
            return tuple(split(value, self._group.collectives))
        return (value,)

    def distribute_dataset(self, dataset: Iterable[Any]) -> Iterable[Any]:
        """Return an iterable that cuts each batch, a nest of arrays, into shares for `run`.

        A batch of n rows is cut into consecutive pieces of ceil(n / replicas), so the last shares
        may be short or empty. Under MPI, give every rank the same batches.
        """
        per_replica = self._variable_class is not None
        return DistributedDataset(dataset, self._group.collectives, per_replica)

    def _create_variable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._variable_class is None:
            # This is called from `Variable.__new__`, so Python calls `__init__` on the result.
            plain = object.__new__(Variable)
            plain._strategy = self
            return plain
        on_read = str(kwargs.get("synchronization")).lower() == "on_read"
        cls = SyncOnReadVariable if on_read else self._variable_class
        replica = REPLICA.get()
        if replica is None:
            return cls(*args, **kwargs)
        return replica._rendezvous("the making of a variable", None, lambda _: cls(*args, **kwargs))

    def _once(self, label: str, action: Callable[[], None]) -> None:
        if REPLICA.get() is not None and self._variable_class is not None:
            raise RuntimeError(
                f"cannot {label} inside a replica: do it after run, or in a merge_call"
            )
        self._group.collectives.agree(label, [[]])
        failure = None
        try:
            if 0 in self._group.collectives.ids:
                action()
        except Exception as error:
            failure = error
        failure = self._group.collectives.broadcast(label, [[]], failure)
        if failure is not None:
            raise failure

    def __deepcopy__(self, memo: dict[int, Any]) -> "Strategy":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._token, type(self), self._options)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__name__}({options})"
