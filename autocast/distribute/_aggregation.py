"""Combines the replicas' writes into one, and splits one value into a share for each."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._context import errstate
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FORMATS, DType, NDArray
from autocast._variables.updates import ItemUpdate, Scatter, Update
from autocast.distribute._collectives import Collectives, describe

ADDITIONS = (np.add, np.subtract)


def describe_key(key: Any) -> str:
    """Describe an index so that replicas can compare it. A long array becomes a digest."""

    def spell(index: Any) -> str:
        if not isinstance(index, np.ndarray | int | np.integer):
            return repr(index)
        array = np.asarray(index)
        if array.size < 9:
            return repr(array.tolist())
        return hashlib.blake2b(array.astype(np.int64).tobytes(), digest_size=8).hexdigest()

    return f"the index [{', '.join(spell(read(leaf)) for leaf in _nest.leaves(key))}]"


def operation_of(update: Update) -> str:
    target = {Update: "whole", ItemUpdate: "item", Scatter: "scatter"}[type(update)]
    return f"{target} {update.ufunc.__name__ if update.ufunc else 'replace'}"


def _signature(update: Update) -> list[str]:
    if isinstance(update, ItemUpdate):
        return [describe_key(update.key), describe(update.values)]
    return [describe(update.values, free_axis=0 if isinstance(update, Scatter) else None)]


def first(collectives: Collectives, label: str, update: Update) -> Update:
    """Return the update of the process that has replica 0."""
    return collectives.broadcast(label, [[]], update)  # type: ignore[no-any-return]


def check_can_aggregate(update: Update, aggregation: str, name: str) -> None:
    """Check that the replicas' versions of `update` can be aggregated."""
    if aggregation == "none":
        raise ValueError(
            f"cannot write to {name!r} from a replica: its aggregation is 'none', so the copies "
            "could diverge. Make it with aggregation='sum', 'mean' or 'only_first_replica', or "
            "write outside run or in a merge_call."
        )
    if aggregation == "sum" and isinstance(update, ItemUpdate):
        raise NotImplementedError(
            f"cannot set items of {name!r} from replicas with aggregation='sum': v[i] += x would "
            "add up the old values too. Use scatter_add."
        )
    dense = not isinstance(update, Scatter) and (aggregation == "mean" or update.ufunc is None)
    if not (dense or update.ufunc in ADDITIONS or aggregation == "only_first_replica"):
        raise NotImplementedError(
            f"the {aggregation} of the replicas' writes to {name!r} ({operation_of(update)}) has "
            "no meaning: use aggregation='only_first_replica', or write outside run"
        )


def in_dtype(total: NDArray, dtype: DType, label: str) -> NDArray:
    """Return a sum in a variable's dtype, which for integers is narrower than the sum's."""
    converted = total.astype(dtype, copy=False)
    if dtype.kind in "iu" and (converted != total).any():
        raise ValueError(f"the replicas' sum in {label} does not fit {dtype}: make it int64")
    return converted


def aggregate(
    collectives: Collectives, label: str, updates: Sequence[Update], aggregation: str
) -> Update:
    """Return the one update that stands for those of all replicas."""
    update, mean = updates[0], aggregation == "mean"
    if aggregation == "only_first_replica":
        return first(collectives, label, update)
    signatures = [_signature(own) for own in updates]
    if not isinstance(update, Scatter):
        (total,) = collectives.sum(label, signatures, [[own.values] for own in updates], mean)
        return dataclasses.replace(update, values=in_dtype(total, update.values.dtype, label))
    scatters = collectives.gather(label, signatures, list(updates))
    values = np.concatenate([scatter.values for scatter in scatters])
    axes = zip(*(scatter.coordinates for scatter in scatters), strict=True)
    return Scatter(
        update.ufunc, values / collectives.size if mean else values, (*map(np.concatenate, axes),)
    )


def shares_of(values: NDArray, count: int) -> tuple[NDArray, NDArray]:
    """Return the first replica's share of `values`, and each other's. Their sum is exact."""
    if values.dtype.kind == "c":
        parts = zip(shares_of(values.real, count), shares_of(values.imag, count), strict=True)
        own, other = (np.stack(pair, -1).view(values.dtype)[..., 0] for pair in parts)
        return own, other
    if values.dtype.type not in FORMATS:
        other = np.asarray(values // count).astype(values.dtype)
        return np.asarray(other + values % count).astype(values.dtype), other
    # Each share is a multiple of the value's last place, so that no partial sum is rounded.
    format, wide = FORMATS[values.dtype.type], widen(values)
    with errstate(all="ignore"):
        exponent = np.maximum(np.frexp(wide)[1] - 1, format.min_exponent) - format.mantissa_bits
        other = np.copysign(np.ldexp(np.ldexp(abs(wide), -exponent) // count, exponent), wide)
        finite = np.isfinite(wide)
        own, other = np.where(finite, wide - (count - 1) * other, wide), np.where(finite, other, 0)
    return round_to(own, values.dtype), round_to(other, values.dtype)
