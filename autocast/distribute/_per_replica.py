"""`PerReplica`: values that differ between replicas, and nests of them."""

import contextlib
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from autocast import _nest
from autocast._context import errstate
from autocast._numerics.dispatch.operands import NUMPY_VALUES, as_plain
from autocast._numerics.formats import NDArray
from autocast.distribute._collectives import Collectives, describe


class PerReplica:
    """A value for each replica. `Strategy.run` gives each replica its own.

    It is not one value, so converting it to an array, a float or a bool is a TypeError.

    Parameters
    ----------
    values
        In the order of the replicas' ids. Under MPI, give this rank's alone or those of all ranks.
    """

    __module__ = "autocast.distribute"

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = tuple(values)

    @property
    def values(self) -> tuple[Any, ...]:
        """The values. Under MPI, a `PerReplica` that autocast makes has only this rank's."""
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


class Share(PerReplica):
    """The local replicas' rows of a batch, with the `length` and a `sample` of the whole."""

    def __init__(self, values: Iterable[Any], length: int, sample: NDArray) -> None:
        super().__init__(values)
        self.length, self.sample = length, sample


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


def _check_batches(shares: list[Share], collectives: Collectives) -> None:
    own = [x.length for x in shares], np.concatenate([[], *(x.sample for x in shares)])
    (lengths, sample), *others = collectives.gather("the batches of run", [[]], [own])
    for replica, (its_lengths, its_sample) in enumerate(others, 1):
        is_alike = (its_lengths, its_sample.shape) == (lengths, sample.shape)
        with errstate(all="ignore"):
            # Hosts with different CPUs may differ in the last place of what they have computed.
            if is_alike and np.allclose(its_sample, sample, 2**-6, 1e-5, equal_nan=True):
                continue
        raise ValueError(
            f"ranks 0 and {replica} were given different batches, though each takes only its "
            "share of one, so rows would be left out. Give every rank the same batches, with "
            "the same seed for any shuffling, or pass a rank's own rows as PerReplica([rows])."
        )


def check_inputs(nest: Any, collectives: Collectives) -> None:
    """Check that each PerReplica's arrays have one dtype, and differ only along the batch axis.

    Also check that all processes have cut their shares from the same batch.
    """
    inputs = {path: x for path, x in _nest.flat_dict(nest).items() if isinstance(x, PerReplica)}
    signatures = [
        [
            describe(as_plain(leaf), free_axis=0)
            for _, leaf in sorted(_nest.flat_dict(version).items())
            if isinstance(leaf, NUMPY_VALUES)
        ]
        for version in split(inputs, collectives)
    ]
    shares = [x for _, x in sorted(inputs.items()) if isinstance(x, Share)]
    digest = repr([(x.length, zlib.crc32(x.sample.data)) for x in shares])
    # One exchange shows that all is well. Only if it does not are the two causes told apart.
    with contextlib.suppress(ValueError):
        collectives.agree("the inputs of run", [[*own, digest] for own in signatures])
        return
    try:
        collectives.agree("the inputs of run", signatures)
    except ValueError as error:
        with np.printoptions(threshold=12, edgeitems=2):
            shown = "\n".join(map(repr, inputs.values()))
        raise ValueError(f"{error} Only the batch axis may differ. Got:\n{shown}") from None
    _check_batches(shares, collectives)
