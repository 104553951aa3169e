"""Adds up what the uses of a value contribute to its gradient."""

from typing import Any, NamedTuple

import numpy as np

from autocast._context import OBSERVER
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.formats import FLOAT32, NARROW, DType, NDArray, storage_of
from autocast._variables.sparse import IndexedSlices, distinct_rows
from autocast._variables.updates import Shape

_NAME = "the gradient"


def may_repeat(key: tuple[Any, ...]) -> bool:
    """Return whether an index may name a place twice."""
    return any(isinstance(x, np.ndarray) and x.ndim and x.dtype != bool for x in key)


class Patch(NamedTuple):
    """A gradient that is `values` at `key`, and zero elsewhere."""

    key: tuple[Any, ...]
    values: NDArray

    def rows(self, length: int) -> NDArray | None:
        """Return the indices along the first axis, if the key picks whole rows and nothing else."""
        first, *rest = self.key or [None]
        if not all(x is ... or (isinstance(x, slice) and x == slice(None)) for x in rest):
            return None
        if isinstance(first, slice):
            return None if first == slice(None) else np.arange(*first.indices(length))
        rows = np.asarray(first)
        return rows.astype(np.intp) % max(length, 1) if rows.dtype.kind in "iu" else None


def accumulator_of(dtype: DType) -> DType:
    return FLOAT32 if storage_of(dtype).type in NARROW else dtype


def _unbroadcast(part: Any, dtype: DType, shape: Shape) -> Any:
    """Return `part` summed over the axes along which an operand of `shape` was broadcast."""
    part = wrap(as_plain(part))
    part = part[(None,) * (len(shape) - part.ndim) + (...,)]
    padded = (1,) * (part.ndim - len(shape)) + shape
    if axes := tuple(i for i, n in enumerate(padded) if n == 1 and part.shape[i] != 1):
        part = (part if part.dtype == dtype else widen(part)).sum(axes, keepdims=True)
    if OBSERVER.get() is None:  # An audit counts the values that are rounded.
        part = round_to(part, dtype, _NAME)  # It is rounded while it is still small.
    return np.broadcast_to(part, padded).reshape(shape)


class Sum:
    """Each contribution is rounded to the dtype of its use, and they add in float32 or wider."""

    __slots__ = ("_is_own", "_keeps_rows", "_row_count", "_rows", "_total")

    def __init__(self, keeps_rows: bool = False) -> None:
        self._total: NDArray | None = None
        self._is_own, self._keeps_rows = False, keeps_rows
        self._rows: list[IndexedSlices] = []
        self._row_count = 0

    def _own_total(self, dtype: DType, shape: Shape) -> NDArray:
        """Return the total as an array that can take contributions in `dtype` in place."""
        wide = accumulator_of(dtype)
        if self._total is None:
            self._total = np.zeros(shape, wide)
        elif self._total.itemsize < wide.itemsize:
            self._total = round_to(self._total, wide)
        elif not self._is_own:
            self._total = self._total.copy()
        self._is_own = True
        return self._total

    def add(self, part: Any, dtype: DType, shape: Shape, is_new: bool) -> None:
        if np.shape(part) != shape:
            part, is_new = _unbroadcast(part, dtype, shape), False
        is_new = is_new or part.dtype != dtype
        part = round_to(part, dtype, _NAME)
        if self._total is None:
            self._total, self._is_own = part, is_new
        else:
            total = self._own_total(dtype, shape)
            total += widen(part)

    def add_patch(self, patch: Patch, dtype: DType, shape: Shape) -> None:
        values = widen(round_to(patch.values, dtype, _NAME))
        repeats = may_repeat(patch.key)
        rows = patch.rows(shape[0]) if shape and (self._keeps_rows or repeats) else None
        if rows is not None:
            values = values.reshape(rows.size, *shape[1:])
            self._rows.append(IndexedSlices(values, rows.reshape(-1), shape))
            self._row_count += rows.size
            if self._row_count > 2 * shape[0]:
                self._rows = [IndexedSlices(*distinct_rows(self._joined_rows(), shape), shape)]
                self._row_count = len(self._rows[0].indices)
        elif repeats:
            np.add.at(self._own_total(dtype, shape), patch.key, values)
        else:
            self._own_total(dtype, shape)[patch.key] += values

    def _joined_rows(self) -> IndexedSlices:
        values, indices = zip(*((x.values, x.indices) for x in self._rows), strict=True)
        return IndexedSlices(np.concatenate(values), np.concatenate(indices), self._rows[0].shape)

    def dense(self) -> NDArray | None:
        """Return the total, which others may share, or None if nothing was added."""
        if self._rows:
            slices, self._rows = self._joined_rows(), []
            values, rows = distinct_rows(slices, slices.shape)
            self._own_total(values.dtype, slices.shape)[rows] += values
        return self._total

    def result(self, dtype: DType) -> NDArray | IndexedSlices | None:
        """Return the gradient of a variable of `dtype`, in memory of its own."""
        if self._total is None and self._rows:
            slices = self._joined_rows()
            values, rows = distinct_rows(slices, slices.shape)
            return IndexedSlices(wrap(round_to(values, dtype, _NAME)), rows, slices.shape)
        if (total := self.dense()) is None:
            return None
        is_shared = total.dtype == dtype and not self._is_own
        return wrap(total.copy() if is_shared else round_to(total, dtype, _NAME))  # type: ignore[no-any-return]
