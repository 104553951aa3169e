"""`PerReplica`: values that differ between replicas, and nests of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.operands import NUMPY_VALUES, as_plain
from autocast.distribute._collectives import Collectives, describe


class PerReplica:
    """A value for each replica, in the order of their ids.

    `Strategy.run` gives each replica its own. Under MPI, those that autocast makes hold only this
    rank's value; one that you make may hold that, or the values of all ranks.
    """

    __module__ = "autocast.distribute"

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = tuple(values)

    @property
    def values(self) -> tuple[Any, ...]:
        return self._values

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a PerReplica is not one value: use strategy.reduce, gather or local_results, or pass "
            "it to strategy.run as an argument"
        )

    __array__ = __bool__ = __float__ = _refuse

    def __repr__(self) -> str:
        rows = ",\n".join(f"{i}: {value!r}" for i, value in enumerate(self._values))
        return "PerReplica:{\n  " + rows.replace("\n", "\n  ") + "\n}"


def local_values(value: PerReplica, collectives: Collectives) -> tuple[Any, ...]:
    if len(value.values) == len(collectives.ids):
        return value.values
    if len(value.values) == collectives.size:
        return tuple(value.values[replica] for replica in collectives.ids)
    raise ValueError(
        f"got a PerReplica of {len(value.values)} values for {collectives.size} replicas: "
        "give it one for each"
    )


def split(nest: Any, collectives: Collectives) -> list[Any]:
    """Return each local replica's version of `nest`. What holds no PerReplica is shared."""

    def version(index: int) -> Any:
        return _nest.substitute(
            lambda x: local_values(x, collectives)[index] if isinstance(x, PerReplica) else x, nest
        )

    return [version(index) for index in range(len(collectives.ids))]


def regroup(nests: Sequence[Any], remote_replicas: bool) -> Any:
    """Return one nest for the local replicas' own, with a PerReplica wherever they differ.

    What `remote_replicas` hold cannot be seen, so then every number is taken to differ.
    """
    first = nests[0]
    if not remote_replicas and all(nest is first for nest in nests):
        return first
    if not isinstance(first, _nest.CONTAINERS):
        numeric = isinstance(first, (*NUMPY_VALUES, int, float, complex))
        return PerReplica(nests) if numeric or not remote_replicas else first
    keys = _nest.keys(first)
    if not all(type(nest) is type(first) and set(_nest.keys(nest)) == set(keys) for nest in nests):
        return PerReplica(nests)
    children = [regroup([nest[key] for nest in nests], remote_replicas) for key in keys]
    return _nest.rebuild(first, children)


def check_inputs(nest: Any, collectives: Collectives) -> None:
    """Check that each PerReplica's arrays have one dtype, and differ only along the batch axis."""
    inputs = {path: x for path, x in _nest.flat_dict(nest).items() if isinstance(x, PerReplica)}
    signatures = [
        [
            describe(as_plain(leaf), free_axis=0)
            for _, leaf in sorted(_nest.flat_dict(version).items())
            if isinstance(leaf, NUMPY_VALUES)
        ]
        for version in split(inputs, collectives)
    ]
    try:
        collectives.agree("the inputs of run", signatures)
    except ValueError as error:
        with np.printoptions(threshold=12, edgeitems=2):
            shown = "\n".join(map(repr, inputs.values()))
        raise ValueError(f"{error} Only the batch axis may differ. Got:\n{shown}") from None
