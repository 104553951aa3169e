"""Reductions and gathers of nests, over any collectives. Each takes a nest per local replica."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from autocast import _nest
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import as_plain, refuse_masked
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.formats import FORMATS, DType, NDArray
from autocast.distribute._collectives import Collectives, describe, sum_dtype

ReduceOp = Literal["sum", "mean", "SUM", "MEAN"]


def is_mean(op: Any) -> bool:
    if not isinstance(op, str) or op.lower() not in ("sum", "mean"):
        raise ValueError(f"the reduction must be 'sum' or 'mean', got {op!r}")
    return op.lower() == "mean"


class Contribution:
    """One replica's input to a collective: the leaves of a nest, other than None, as arrays.

    Variables are read when this is made, so that each replica contributes its own copy.
    """

    _extra_dtype_kinds = ""

    def __init__(self, nest: Any, axis: Any = None) -> None:
        self._nest, self._leaves = nest, _nest.flat_dict(nest)
        self._axis = None if axis is None else operator.index(axis)
        # The leaves are sorted because a dict's order may differ between replicas.
        leaves = sorted(pair for pair in self._leaves.items() if pair[1] is not None)
        self._paths = [path for path, _ in leaves]
        self.arrays = [self._as_array(path, leaf) for path, leaf in leaves]
        self.signature = [
            f"{path and f'{path!r}: '}{describe(array, self.axis_of(array))}"
            for path, array in zip(self._paths, self.arrays, strict=True)
        ]

    def _as_array(self, path: str, leaf: Any) -> NDArray:
        refuse_masked(leaf)
        array = as_plain(leaf)
        if (
            array.dtype.type not in FORMATS
            and array.dtype.kind not in "biuc" + self._extra_dtype_kinds
        ):
            raise TypeError(
                f"replicas can combine only arrays and numbers, got {type(leaf).__name__}"
                f"{path and f' at {path!r}'}: convert it, or leave it out"
            )
        if self._axis is not None and not array.ndim:
            raise ValueError(f"a single value has no axis {self._axis}: give it one with x[None]")
        return array

    def axis_of(self, array: NDArray) -> int | None:
        return None if self._axis is None else normalize_axis_index(self._axis, array.ndim)

    def with_results(self, results: Sequence[NDArray]) -> Any:
        """Return the nest with each of `arrays` replaced by the matching one of `results`."""
        found = dict(zip(self._paths, results, strict=True))
        ordered = map(found.get, self._leaves)

        def leaf(_: Any) -> Any:
            result = next(ordered)
            return None if result is None else wrap(result if result.ndim else result[()])

        return _nest.map_leaves(leaf, self._nest)


class GatherContribution(Contribution):
    """A contribution to a gather, which can also carry text."""

    _extra_dtype_kinds = "SU"


def reduce(
    collectives: Collectives,
    label: str,
    parts: Sequence[Contribution],
    mean: bool,
    wire_dtype: DType | None = None,
) -> list[NDArray]:
    """Reduce elementwise."""
    signatures, arrays = [part.signature for part in parts], [part.arrays for part in parts]
    return collectives.sum(label, signatures, arrays, mean, wire_dtype)


def reduce_along(
    collectives: Collectives, label: str, parts: Sequence[Contribution], mean: bool
) -> list[NDArray]:
    """Reduce over the replicas and along the contributions' axis, rounding only at the end."""

    def sums_and_counts(part: Contribution) -> list[NDArray]:
        pairs = [(widen(array), part.axis_of(array) or 0) for array in part.arrays]
        sums = [np.asarray(x.sum(axis, sum_dtype(x.dtype, mean))) for x, axis in pairs]
        return [*sums, np.array([x.shape[axis] for x, axis in pairs], np.int64)]

    signatures = [part.signature for part in parts]
    *totals, counts = collectives.sum(label, signatures, [*map(sums_and_counts, parts)], False)
    return [
        round_to(total / count if mean else total, sum_dtype(array.dtype, mean), label)
        for total, count, array in zip(totals, counts.tolist(), parts[0].arrays, strict=True)
    ]


def gather(collectives: Collectives, label: str, parts: Sequence[Contribution]) -> list[NDArray]:
    signatures, arrays = [part.signature for part in parts], [part.arrays for part in parts]
    groups = zip(*collectives.gather(label, signatures, arrays), strict=True)
    return [np.concatenate(group, parts[0].axis_of(group[0])) for group in groups]


def reduce_alone(value: Any, mean: bool, axis: int) -> Any:
    """Reduce along `axis` a value that is the same on all replicas."""
    (array,) = Contribution(value, axis).arrays
    return (np.mean if mean else np.sum)(wrap(array), axis)
