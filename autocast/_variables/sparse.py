"""`IndexedSlices`."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import as_plain, dtype_of
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.dispatch.value import Value
from autocast._numerics.formats import DType, NDArray, public_dtype
from autocast._variables.updates import Shape, as_indices, check_coordinates


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedSlices(Value):
    """Some rows of a larger array: ``values[i]`` belongs to row ``indices[i]``.

    This is what a variable's ``scatter_*`` methods take, and the gradient of a table that was only
    indexed by rows. The arguments are kept as they are given, and are checked when they are used.

    Parameters
    ----------
    values
        An array of shape ``indices.shape + dense_shape[1:]``.
    indices
        Integers. A row may be named more than once, and negative ones count from the end.
    dense_shape
        The shape of the larger array. Given that, any NumPy call, operator or ndarray method makes
        the slices dense, and adds up the mentions of a row. Without it, those are a ValueError.

    Examples
    --------
    >>> np.asarray(IndexedSlices(np.array([1.0, 2.0]), [2, 2], dense_shape=(3,)))
    array([0., 0., 3.])
    """

    __module__ = "autocast"

    values: Any
    indices: Any
    dense_shape: Shape | None = None

    @property
    def dtype(self) -> DType:
        """That of `values`."""
        return public_dtype(as_plain(self.values).dtype)

    @property
    def shape(self) -> Shape:
        """The `dense_shape`, which must be known."""
        if self.dense_shape is None:
            raise ValueError(
                "these IndexedSlices do not know the shape of the whole array: make them with "
                "IndexedSlices(values, indices, dense_shape)"
            )
        return tuple(self.dense_shape)

    def _update(self, ufunc: np.ufunc, other: Any) -> Any:
        return ufunc(self, other)  # The result is a new, dense array.

    def _materialize(self, unrounded: bool = False) -> Any:
        values, rows = distinct_rows(self, self.shape)
        dense = np.zeros(self.shape, dtype_of(self))
        dense[rows] = round_to(values, dense.dtype)
        return wrap(dense)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("cannot make IndexedSlices dense without a copy: allow one")
        return np.asarray(widen(self._plain()), dtype)


def distinct_rows(slices: IndexedSlices, shape: Shape) -> tuple[NDArray, NDArray]:
    """Return each row's sum, in float32 or wider, and the rows in rising order."""
    (indices,) = check_coordinates((as_indices(slices.indices),), shape)
    values = widen(as_plain(slices.values))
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
