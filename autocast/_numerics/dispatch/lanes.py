"""`Lanes`: large arrays that are reduced along some axes, and widened one block at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast._numerics.dispatch import sums
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import FLOAT64, FORMATS, DType, NDArray

BLOCK = 1 << 17  # A few blocks of so many float32 values fit in the cache.

Place = tuple[slice, ...]


def outermost_first(array: NDArray) -> list[int]:
    """Return the axes in the order in which to cut them, so that blocks are dense in memory."""
    return sorted(range(array.ndim), key=lambda i: -abs(array.strides[i]) or -math.inf)


def _same(values: NDArray) -> NDArray:
    return values


@dataclasses.dataclass(frozen=True)
class Lanes:
    """Arrays of one shape. A *lane* is the values along `axes` that give one value of a result.

    Results keep the reduced axes, with a length of 1.
    """

    arrays: Sequence[NDArray]
    axes: tuple[int, ...]
    where: NDArray | None
    dtype: DType  # The work is done in this dtype.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    @property
    def reduced_shape(self) -> tuple[int, ...]:
        return tuple(1 if i in self.axes else n for i, n in enumerate(self.shape))

    def widened(self, array: NDArray) -> NDArray:
        is_float = array.dtype.type in FORMATS
        return round_to(array, self.dtype) if is_float else array.astype(self.dtype)

    def fold(
        self, of_block: Callable[[Place], NDArray], combine: Callable[[NDArray, NDArray], NDArray]
    ) -> NDArray:
        """Halve the arrays until they are blocks, and `combine` what two halves of a lane give."""
        order = outermost_first(self.arrays[0])

        def halving(place: Place) -> NDArray:
            lengths = [span.stop - span.start for span in place]
            if math.prod(lengths) <= BLOCK:
                return of_block(place)
            axis = next(i for i in order if lengths[i] > 1)
            start, stop, half = place[axis].start, place[axis].stop, lengths[axis] // 2
            middle = start + (half - half % 8 or half)  # NumPy's pairwise sum cuts here.
            first, second = (
                halving((*place[:axis], span, *place[axis + 1 :]))
                for span in (slice(start, middle), slice(middle, stop))
            )
            return combine(first, second) if axis in self.axes else np.concat([first, second], axis)

        return halving(tuple(slice(0, n) for n in self.shape))

    def reduce(
        self, ufunc: np.ufunc, term: Callable[..., Any] = _same, *per_lane: NDArray, **options: Any
    ) -> NDArray:
        """Return ``ufunc.reduce(term(*arrays, *per_lane))``, where `per_lane` are results."""
        first = len(self.shape) - len(self.axes)
        is_dense = self.where is None and all(x.flags.c_contiguous for x in self.arrays)
        if is_dense and len(self.axes) > 1 and min(self.axes) == first:
            # NumPy takes such axes for one, so these sums have the bits of its own.
            def merged(x: NDArray) -> NDArray:
                return x.reshape(*x.shape[:first], -1)

            rows = Lanes([*map(merged, self.arrays)], (first,), None, self.dtype)
            result = rows.reduce(ufunc, term, *map(merged, per_lane), **options)
            return result.reshape(self.reduced_shape)

        def of_block(place: Place) -> NDArray:
            lanes = tuple(slice(None) if i in self.axes else x for i, x in enumerate(place))
            terms = term(
                *(self.widened(x[place]) for x in self.arrays), *(x[lanes] for x in per_lane)
            )
            reduce = functools.partial(ufunc.reduce, terms, self.axes, keepdims=True, **options)
            where = True if self.where is None else self.where[place]
            is_pairwise = self.where is None and sums.is_one_run(terms, self.axes)
            if ufunc is np.add and terms.dtype.kind == "f" and not is_pairwise:
                return reduce(dtype=FLOAT64, where=where)  # type: ignore[no-any-return]
            return reduce(where=where)  # type: ignore[no-any-return]

        return self.fold(of_block, ufunc)

    def sum(self, term: Callable[..., Any] = _same, *per_lane: NDArray) -> NDArray:
        return self.reduce(np.add, term, *per_lane)

    def count(self, is_counted: Callable[[NDArray], NDArray] | None = None) -> NDArray:
        """Return how many values each lane has, or how many for which `is_counted`."""
        if is_counted is None and self.where is None:
            return np.asarray(math.prod(self.shape[i] for i in self.axes))
        return self.sum(is_counted or (lambda x: np.ones_like(x, bool)))
