"""`IndexedSlices`."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.formats import DType, NDArray
from autocast._variables.updates import Shape, as_indices, check_coordinates


def _on_dense(function: Callable[..., Any]) -> Callable[..., NDArray]:
    return lambda self, *other: function(wrap(np.asarray(self)), *other)


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedSlices:
    """Some rows of a larger array: ``values[i]`` belongs to row ``indices[i]``.

    This is what a variable's ``scatter_*`` methods take, and the gradient of a table that was only
    indexed by rows. A row may be named more than once. Given the larger array's `dense_shape`,
    `np.asarray` and arithmetic make it dense, and add up such rows.

    >>> np.asarray(IndexedSlices(np.array([1.0, 2.0]), [2, 2], dense_shape=(3,)))
    array([0., 0., 3.])
    """

    __module__ = "autocast"

    values: Any
    indices: Any
    dense_shape: Shape | None = None

    @property
    def dtype(self) -> DType:
        values: NDArray = np.asarray(self.values)
        return values.dtype

    @property
    def shape(self) -> Shape:
        """The `dense_shape`, which must be known."""
        if self.dense_shape is None:
            raise ValueError(
                "these IndexedSlices do not know the shape of the whole array: make them with "
                "IndexedSlices(values, indices, dense_shape)"
            )
        return tuple(self.dense_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("cannot make IndexedSlices dense without a copy: allow one")
        values, rows = distinct_rows(self, self.shape)
        dense = np.zeros(self.shape, self.dtype)
        dense[rows] = round_to(values, self.dtype)
        return dense if dtype is None else dense.astype(dtype, copy=False)

    __neg__, __abs__, __pow__ = _on_dense(operator.neg), _on_dense(abs), _on_dense(pow)
    __add__ = __radd__ = _on_dense(operator.add)
    __mul__ = __rmul__ = _on_dense(operator.mul)
    __sub__, __rsub__ = _on_dense(operator.sub), _on_dense(lambda a, b: b - a)
    __truediv__, __rtruediv__ = _on_dense(operator.truediv), _on_dense(lambda a, b: b / a)
    __lt__, __le__, __eq__ = map(_on_dense, (operator.lt, operator.le, operator.eq))  # type: ignore[assignment]
    __gt__, __ge__, __ne__ = map(_on_dense, (operator.gt, operator.ge, operator.ne))  # type: ignore[assignment]

    def __getattr__(self, name: str) -> NoReturn:
        advice = ": make them dense with np.asarray" if hasattr(np.ndarray, name) else ""
        raise AttributeError(f"IndexedSlices have no attribute {name!r}{advice}")


def distinct_rows(slices: IndexedSlices, shape: Shape) -> tuple[NDArray, NDArray]:
    """Return each row's sum, in float32 or wider, and the rows in rising order."""
    (indices,) = check_coordinates((as_indices(slices.indices),), shape)
    values = widen(np.asarray(slices.values))
    if values.shape != np.shape(indices) + shape[1:]:
        raise ValueError(
            f"got values of shape {values.shape}, but these indices into an array of shape "
            f"{shape} need {np.shape(indices) + shape[1:]}: pass one slice for each index"
        )
    indices = np.ravel(indices)
    order = np.argsort(indices, kind="stable")
    rows, starts = np.unique(indices[order], return_index=True)
    values = values.reshape(len(indices), *shape[1:])[order]
    if len(rows) < len(indices):
        values = np.add.reduceat(values, starts, dtype=values.dtype)
    return values, rows
