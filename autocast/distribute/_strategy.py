"""`Strategy`: the base class, written once for any implementation of `Collectives`."""

import contextvars
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from autocast import _nest
from autocast._context import STRATEGY, setting
from autocast._nest import Nest
from autocast._unwinding import unwinding
from autocast._variables.distributed import DistributedVariable
from autocast._variables.variable import Variable
from autocast._variables.wrapper import AutoCastVariable
from autocast.distribute import _reducing
from autocast.distribute._collectives import Rendezvous
from autocast.distribute._dataset import DistributedDataset
from autocast.distribute._group import ReplicaGroup
from autocast.distribute._per_replica import PerReplica, check_inputs, regroup, split
from autocast.distribute._reducing import ReduceOp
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
    code is one replica. `scope`, `run`, `reduce` and `gather` are for cross-replica context: inside
    a replica, or in another strategy's scope, they raise RuntimeError.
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
        """Make ``Variable(...)`` give this strategy's kind of variable.

        Returns
        -------
        contextlib.AbstractContextManager
            A context for one use, which gives the strategy. It is also a decorator.
        """
        self._require_cross_replica("scope")
        with setting(STRATEGY, self._as_current):
            yield self

    def run(
        self,
        fn: Callable[..., Nest],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Nest:
        """Call ``fn(*args, **kwargs)`` on every replica.

        Parameters
        ----------
        fn
            It runs under the caller's autocast scope and `np.errstate`. Take gradients inside it,
            not around `run`.
        args
            Each replica gets its own value of a `PerReplica`, and shares everything else.
        kwargs
            Treated as `args` are.

        Returns
        -------
        Nest
            What `fn` returns, with a `PerReplica` for each leaf unless all replicas returned the
            very same object. Python shares small integers, so return ``np.array(n)`` for a count to
            sum. Under MPI every array or number is a `PerReplica`, and any other leaf is this
            rank's own.

        Raises
        ------
        TypeError
            If `args` is not a tuple or a list, or `kwargs` is not a mapping.
        ValueError
            If the arrays of a `PerReplica` differ in dtype or beyond their first axis, or it has
            not one value for each replica. If MPI ranks were given different batches.
        RuntimeError
            If the replicas reach different collectives or one skips one, or inside a `merge_call`.
        Exception
            Whatever a replica raises. Other MPI ranks get a RuntimeError if that cannot be pickled.

        Notes
        -----
        The other replicas learn of a fault at their next collective, or at the step's end. Writes
        that were complete before it stay. On threads, a replica that is busy at Ctrl-C runs on in
        the background until its next collective.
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

    def reduce(self, op: ReduceOp, value: Nest, axis: int | None = None) -> Nest:
        """Return the sum or the mean over the replicas.

        It accumulates in float32 or wider, and rounds once. Integers sum to 64 bits, and their mean
        is float64.

        Parameters
        ----------
        op
            ``"sum"`` or ``"mean"``, in any letter case.
        value
            A nest of `PerReplica` values and distributed variables. Any other leaf is its own mean.
        axis
            An axis to reduce along too, so that shares of any length weigh as they should.

        Returns
        -------
        Nest
            `value` in the same form, with an array or a number for each `PerReplica`.

        Raises
        ------
        ValueError
            If `op` is unknown, if the replicas' dtypes or shapes differ other than along `axis`, or
            if a leaf that is not per replica is to be summed over several replicas.
        TypeError
            If a `PerReplica` holds anything but arrays and numbers.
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

    def gather(self, value: Nest, axis: int) -> Nest:
        """Join the replicas' arrays, in the order of their ids.

        Parameters
        ----------
        value
            A nest of `PerReplica` values and distributed variables. Other leaves pass through.
        axis
            The axis to join along.

        Returns
        -------
        Nest
            `value` in the same form, with one array for each `PerReplica`.

        Raises
        ------
        ValueError
            If the arrays have no such axis, or differ in dtype or along another axis.
        TypeError
            If a `PerReplica` holds anything but arrays of numbers or text.
        """
        self._require_cross_replica("gather")
        axis = operator.index(axis)

        def combine(nests: list[Any]) -> Any:
            parts = [_reducing.GatherContribution(nest, axis) for nest in nests]
            return parts[0].with_results(
                _reducing.gather(self._group.collectives, f"gather(axis={axis})", parts)
            )

        return self._distributed_leaves(value, combine, lambda leaf: leaf)

    def local_results(self, value: Nest) -> tuple[Nest, ...]:
        """Take a value apart into those of this process's replicas, with no communication.

        Parameters
        ----------
        value
            A nest, such as a result of `run`. A distributed variable gives its copies.

        Returns
        -------
        tuple
            A version of `value` for each replica, or just one if all share it.

        Raises
        ------
        ValueError
            If a `PerReplica` has not one value for each replica.
        """
        if isinstance(value, DistributedVariable):
            return value.values
        value = _nest.substitute(self._copies, value)
        if any(isinstance(leaf, PerReplica) for leaf in _nest.leaves(value)):
            return tuple(split(value, self._group.collectives))
        return (value,)

    def distribute_dataset(self, dataset: Iterable[Nest]) -> Iterable[Nest]:
        """Cut each batch into shares for `run`.

        A batch of n rows is cut into consecutive pieces of ``ceil(n / replicas)``, so the last
        shares may be short or empty.

        Parameters
        ----------
        dataset
            The batches, each a nest of arrays of one length. Under MPI, give every rank the same
            ones. `run` compares a sample of each between the ranks.

        Returns
        -------
        Iterable
            The batches with a `PerReplica` for each array, or as they are under `OneDeviceStrategy`
            and the default strategy. It can be iterated as often as `dataset` can.

        Raises
        ------
        TypeError
            If `dataset` is an array, a dict, a string or not iterable.
        ValueError
            While iterating, if a batch has a leaf with no first axis, or arrays of several lengths.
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
