"""`ReplicaContext`: what code inside `Strategy.run` can do with the other replicas."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.gradients import open_trace
from autocast._autodiff.recording import record_jointly
from autocast._autodiff.tape import taken_once
from autocast._autodiff.traced import live_in, values_of, would_drop
from autocast._context import JOURNAL, STRATEGY, TRACER, context_variable, recalled, setting
from autocast._nest import Nest
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import NDArray
from autocast.distribute import _reducing
from autocast.distribute._collectives import Rendezvous
from autocast.distribute._group import ReplicaGroup, group_of
from autocast.distribute._per_replica import regroup, split
from autocast.distribute._reducing import ReduceOp

REPLICA: contextvars.ContextVar[ReplicaContext | None] = context_variable("replica", None)
MERGING = context_variable("merging", False)


def within(strategy: Any, replica: ReplicaContext | None, function: Callable[..., Any], /) -> Any:
    """Call `function` as `replica`, or with None in cross-replica context."""
    with setting(STRATEGY, strategy), setting(REPLICA, replica):
        return function()


def require_current(strategy: object, what: str) -> None:
    """Raise if the current strategy is another one. `what` completes "cannot ..."."""
    if (current := STRATEGY.get()) not in (None, strategy):
        raise RuntimeError(
            f"cannot {what} of {strategy!r} within another strategy, {current!r}: leave that one's "
            "scope first, or use a single strategy object"
        )


def as_call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments for a user's function. An array as `args` would be taken row by row."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list, got {type(args).__name__}: write (x,)")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, got {type(kwargs).__name__}: write {{'name': x}}")
    return tuple(args), dict(kwargs or {})


class ReplicaContext:
    """One replica of a running step. Get it from `get_replica_context`.

    Its methods are collective: every replica must call them, in the same order, or the step raises
    RuntimeError. Gradients flow through `all_reduce` and `all_gather`, and are those of the sum of
    all replicas' values.
    """

    __module__ = "autocast.distribute"

    def __init__(
        self,
        strategy: Any,
        group: ReplicaGroup,
        index: int,
        rendezvous: Rendezvous,
        caller: contextvars.Context | None,
    ) -> None:
        self._strategy, self._group, self._index = strategy, group, index
        self._wait_for_all, self._caller = rendezvous, caller

    @property
    def strategy(self) -> Any:
        """The `Strategy` that runs this replica."""
        return self._strategy

    @property
    def replica_id_in_sync_group(self) -> int:
        """This replica's number, from 0."""
        return self._group.collectives.ids[self._index]

    @property
    def num_replicas_in_sync(self) -> int:
        """How many replicas there are, in all processes together."""
        return self._group.collectives.size

    def _rendezvous(self, label: str, value: Any, merge: Callable[[list[Any]], Any]) -> Any:
        """Pause the replicas, and call ``merge(their values)`` once, in cross-replica context."""
        return self._wait_for_all(
            label, value, lambda values: within(STRATEGY.get(), None, lambda: merge(values))
        )

    def _combine(
        self,
        label: str,
        own: _reducing.Contribution,
        combine: Callable[[list[_reducing.Contribution]], list[NDArray]],
    ) -> Any:
        results = self._rendezvous(label, own, combine)
        # Threads get the same arrays, and each may want to write to its own.
        shared = len(self._group.collectives.ids) > 1
        return own.with_results([np.copy(result) for result in results] if shared else results)

    def _traced(
        self, collective: Callable[[Any], Any], pullback: Callable[[Any], Any], nest: Any
    ) -> Any:
        """Return ``collective(nest)``. `pullback` is a collective too, on gradients by their paths.

        If any replica's operands are traced, all call it, whether or not they use the result.
        """
        nest, trace = _nest.substitute(read, nest), open_trace()
        result, operands = collective(values_of(nest)), _nest.flat_dict(nest)
        if trace is None:
            if live_in(nest):
                raise would_drop("A collective outside the thread that takes the gradient")
            return result
        with setting(TRACER, None):
            if not self.all_reduce("sum", len(live_in(nest))):
                return result
        paths = list(operands)

        def of_operands(gradients: list[Any]) -> list[Any]:
            pairs = zip(paths, gradients, strict=True)
            return [*map(pullback({path: g for path, g in pairs if g is not None}).get, paths)]

        traced = iter(
            record_jointly(_nest.leaves(result), [*operands.values()], of_operands, trace)
        )
        return _nest.map_leaves(lambda _: next(traced), result)

    def all_reduce(self, op: ReduceOp, value: Nest) -> Nest:
        """Return the elementwise sum or mean over all replicas, computed as in `Strategy.reduce`.

        Parameters
        ----------
        op
            ``"sum"`` or ``"mean"``, in any letter case.
        value
            This replica's nest of arrays, numbers and variables. None passes through.

        Returns
        -------
        Nest
            `value` in the same form, in new arrays with the same bits on every replica. The default
            strategy returns `value` itself.

        Raises
        ------
        ValueError
            If `op` is unknown, or the replicas bring different nests, dtypes or shapes.
        TypeError
            If a leaf is not numbers.
        """
        mean, group = _reducing.is_mean(op), self._group
        if group.is_default:
            return value
        label = f"all_reduce({op.lower()!r})"

        def reduce(nest: Any) -> Any:
            return self._combine(
                label,
                _reducing.Contribution(nest),
                lambda parts: _reducing.reduce(
                    group.collectives, label, parts, mean, group.wire_dtype
                ),
            )

        return self._traced(reduce, reduce, value)

    def all_gather(self, value: Nest, axis: int) -> Nest:
        """Join the arrays of all replicas, in the order of their ids.

        Parameters
        ----------
        value
            This replica's nest of arrays and variables. None passes through.
        axis
            The axis to join along.

        Returns
        -------
        Nest
            `value` in the same form, with the joined arrays.

        Raises
        ------
        ValueError
            If the replicas' nests differ, or their arrays have no such axis, or differ in dtype or
            along another axis.
        TypeError
            If a leaf is neither numbers nor text.
        """
        label, axis = f"all_gather(axis={axis})", operator.index(axis)
        value = _nest.substitute(read, value)
        shapes = {path: getattr(x, "shape", ()) for path, x in _nest.flat_dict(value).items()}

        def gather(nest: Any) -> Any:
            return self._combine(
                label,
                _reducing.GatherContribution(nest, axis),
                lambda parts: _reducing.gather(self._group.collectives, label, parts),
            )

        def own_share(gradients: dict[str, Any]) -> dict[str, Any]:
            own = self.replica_id_in_sync_group
            lengths = self.all_gather(
                {path: np.array([shapes[path][axis]]) for path in gradients}, 0
            )
            return {
                path: np.split(total, np.cumsum(lengths[path]), axis)[own]
                for path, total in self.all_reduce("sum", gradients).items()
            }

        return self._traced(gather, own_share, value)

    def merge_call(
        self,
        fn: Callable[..., Nest],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Nest:
        """Pause all replicas, and call ``fn(strategy, *args, **kwargs)`` once in each process.

        Parameters
        ----------
        fn
            It runs in cross-replica context, under the autocast scope of whoever called `run`.
        args
            Those that differ between replicas reach `fn` as `PerReplica`. Under MPI every array and
            number does, so let `fn` take constants from its closure.
        kwargs
            Treated as `args` are.

        Returns
        -------
        Nest
            What `fn` returns, with this replica's value for each `PerReplica` in it.

        Raises
        ------
        TypeError
            If `args` is not a tuple or a list, or `kwargs` is not a mapping.
        ValueError
            If the replicas of a process pass different numbers of `args`, or other keys in
            `kwargs`.
        """
        strategy, group = self._strategy, self._group

        def merge(calls: list[Any]) -> list[Any]:
            forms = [f"{len(args)} args and kwargs {sorted(kwargs)}" for args, kwargs in calls]
            if len(set(forms)) > 1:
                raise ValueError(
                    f"the replicas gave merge_call different arguments ({'; '.join(forms)}): pass "
                    "the same ones in each, with None where a replica has no value"
                )
            args, kwargs = regroup(calls, group.has_remote_replicas)
            context = contextvars.copy_context() if self._caller is None else self._caller.copy()
            context.run(MERGING.set, not group.is_default)
            # Without the tracer, variables that `fn` reads would be mistaken for constants.
            context.run(TRACER.set, TRACER.get())
            result = context.run(
                within, STRATEGY.get(), None, lambda: fn(strategy, *args, **kwargs)
            )
            return split(result, group.collectives)

        def call() -> Any:
            with taken_once(), setting(JOURNAL, None):
                return self._rendezvous("merge_call", as_call(args, kwargs), merge)[self._index]

        return recalled("merge_call", call)


def once(label: str, action: Callable[[], Any]) -> None:
    """Call `action` once in this process, because it changes state that the replicas share."""
    replica = REPLICA.get()
    action() if replica is None else replica._rendezvous(label, None, lambda _: action())


def is_first() -> bool:
    """Return whether this is replica 0, or outside `run` the process that has it."""
    replica, strategy = REPLICA.get(), STRATEGY.get()
    if replica is not None:
        return replica.replica_id_in_sync_group == 0
    return strategy is None or 0 in group_of(strategy).collectives.ids
