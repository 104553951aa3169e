"""Cuts each batch of a dataset into the replicas' shares."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._context import errstate
from autocast._numerics.dispatch.operands import ARRAYS, as_plain
from autocast._numerics.formats import FLOAT64, FORMATS, NDArray
from autocast.distribute._collectives import Collectives
from autocast.distribute._per_replica import Share

# Multiples of the golden ratio spread evenly over an array, and line up with no row or column.
_PLACES = np.arange(256) * (5**0.5 - 1) / 2 % 1


def _length(batch: Any) -> int:
    lengths = {}
    for path, leaf in _nest.leaves_with_paths(batch):
        if leaf is not None and (not isinstance(leaf, ARRAYS) or not leaf.ndim):
            raise ValueError(
                f"a batch must be a nest of arrays with a batch axis, got {leaf!r:.60}"
                f"{path and f' at {path!r}'}: yield whole batches, made with np.asarray"
            )
        if leaf is not None:
            lengths[path] = len(leaf)
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"the arrays of a batch must have one length, got {lengths}: give each a row for "
            "every example"
        )
    return max(lengths.values(), default=0)


def _sample(array: NDArray) -> NDArray:
    """Return some values of a batch, by which processes can tell that they have the same one."""
    if not array.size or not (array.dtype.kind in "biu" or array.dtype.type in FORMATS):
        return np.zeros(0)
    with errstate(invalid="ignore"):
        return np.asarray(array.flat[(_PLACES * array.size).astype(np.intp)], FLOAT64)


class DistributedDataset:
    """Can be iterated as often as the dataset that it is made of."""

    def __init__(self, dataset: Iterable[Any], collectives: Collectives, per_replica: bool) -> None:
        if isinstance(dataset, (*ARRAYS, dict, str)) or not isinstance(dataset, Iterable):
            raise TypeError(
                f"expected an iterable of batches, got {type(dataset).__name__}: cut it into a "
                "list of batches, or pass [batch] for a single one"
            )
        self._dataset, self._collectives, self._per_replica = dataset, collectives, per_replica

    def _shares(self, batch: Any) -> Any:
        share = -(-_length(batch) // self._collectives.size)
        if not self._per_replica:
            return batch
        rows = [slice(replica * share, (replica + 1) * share) for replica in self._collectives.ids]
        is_alone = len(rows) == self._collectives.size

        def shares(array: Any) -> Share:
            sample = np.zeros(0) if is_alone else _sample(as_plain(array))
            return Share((array[own] for own in rows), len(array), sample)

        return _nest.map_leaves(lambda array: None if array is None else shares(array), batch)

    def __iter__(self) -> Iterator[Any]:
        return map(self._shares, self._dataset)
