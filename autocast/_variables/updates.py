"""Writes to a variable, as records that are checked when they are made."""

import dataclasses
from typing import Any

import numpy as np

from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.formats import NDArray
from autocast._variables.storage import WHOLE

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """``master = ufunc(master, values)``. With no ufunc, `values` replace the master."""

    ufunc: np.ufunc | None
    values: NDArray

    def change(self, master: NDArray) -> tuple[Any, NDArray]:
        """Return where to write and what, as `storage.commit` wants them."""
        if self.ufunc is None:
            return WHOLE, self.values.copy()
        result = np.empty_like(master)
        self.ufunc(wrap(master), self.values, out=result)
        return WHOLE, result


@dataclasses.dataclass(frozen=True, eq=False)
class ItemUpdate(Update):
    """``master[key] = values``."""

    key: Any

    def change(self, master: NDArray) -> tuple[Any, NDArray]:
        return self.key, self.values


@dataclasses.dataclass(frozen=True, eq=False)
class Scatter(Update):
    """Combines ``values[i]`` with the slice at the i-th of `coordinates`, for each i in turn."""

    coordinates: tuple[NDArray, ...]  # There is one for each leading axis, flat and not negative.

    def change(self, master: NDArray) -> tuple[Any, NDArray]:
        places = np.ravel_multi_index(self.coordinates, master.shape[: len(self.coordinates)])
        # Reversed, so that `last` has each place's last mention.
        _, last, slots = np.unique(places[::-1], return_index=True, return_inverse=True)
        last, slots = len(places) - 1 - last, slots[::-1]
        key = tuple(axis[last] for axis in self.coordinates)
        if self.ufunc is None:
            return key, self.values[last]
        slices = widen(master[key])
        if len(last) == len(places):  # With no repeats, this equals `at` and is much faster.
            self.ufunc(slices, self.values[last], out=slices)
        else:
            self.ufunc.at(slices, slots, self.values)
        return key, round_to(slices, master.dtype)


def check_in_place(ufunc: np.ufunc, operand: Shape, shape: Shape, name: str) -> None:
    """Check that an in-place operator would keep the `shape` of the variable `name`."""
    needed, result = "broadcast to the variable's shape", operand
    if ufunc is np.matmul:
        needed = "be square, with the length of the variable's last axis"
        square = bool(shape) and operand[-2:] == shape[-1:] * 2
        result = (*operand[:-2], *shape[-2:]) if square else (-1,)
    pairs = zip(result[::-1], shape[::-1], strict=False)
    if len(result) > len(shape) or any(n not in (1, own) for n, own in pairs):
        raise ValueError(
            f"cannot update variable {name!r} of shape {shape} with a value of shape {operand}: "
            f"it must {needed}"
        )


def as_indices(indices: Any) -> NDArray:
    array = as_plain(indices)
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got {array.dtype}: convert them with astype")
    return array


def check_coordinates(coordinates: tuple[NDArray, ...], shape: Shape) -> tuple[NDArray, ...]:
    """Return indices into the leading axes of `shape`, with negative ones counted from the end."""
    if not 0 < len(coordinates) <= len(shape):
        raise IndexError(
            f"got indices for {len(coordinates)} axes, but the variable's shape is {shape}: "
            "index at least one axis, and no more than it has"
        )
    checked = []
    for axis, (indices, length) in enumerate(zip(coordinates, shape, strict=False)):
        if (outside := (indices < -length) | (indices >= length)).any():
            raise IndexError(
                f"index {indices[outside][0]} is out of bounds for axis {axis} with size {length}"
            )
        checked.append(indices.astype(np.intp) % max(length, 1))
    return tuple(checked)


def split_coordinates(indices: Any) -> tuple[NDArray, ...]:
    """Return an index array for each axis, from one whose last axis holds coordinates."""
    array = as_indices(indices)
    if array.ndim == 0:
        raise IndexError(f"expected coordinates along a last axis, got {array}: write [{array}]")
    return tuple(array[..., axis] for axis in range(array.shape[-1]))


def batch_coordinates(indices: Any, shape: Shape) -> tuple[NDArray, ...]:
    """Return the coordinates for indices whose leading axes go with those of `shape`."""
    array = as_indices(indices)
    if array.ndim == 0 or array.shape[:-1] != shape[: array.ndim - 1]:
        raise ValueError(
            f"indices of shape {array.shape} do not fit a variable of shape {shape}: all their "
            "axes but the last must be the variable's leading axes"
        )
    return (*np.indices(array.shape)[:-1], array)


def scatter(
    ufunc: np.ufunc | None,
    values: NDArray,
    coordinates: tuple[NDArray, ...],
    shape: Shape,
    broadcast_scalar: bool,
) -> Scatter:
    coordinates = check_coordinates(coordinates, shape)
    indexed, rest = np.shape(coordinates[0]), shape[len(coordinates) :]
    if values.shape != indexed + rest and not (broadcast_scalar and values.ndim == 0):
        raise ValueError(
            f"got values of shape {values.shape}, but these indices into a variable of shape "
            f"{shape} need {indexed + rest}: pass one slice for each index"
        )
    # `ufunc.at` would truncate the quotients.
    if ufunc is np.divide and values.dtype.kind in "biu":
        raise TypeError(f"scatter_div needs a floating-point variable, got {values.dtype}: use //=")
    if ufunc is np.divide and not values.all():
        raise ValueError("scatter_div got a divisor of zero: leave those rows out")
    flat = tuple(np.ravel(axis) for axis in coordinates)
    return Scatter(
        ufunc, np.broadcast_to(values, indexed + rest).reshape(len(flat[0]), *rest), flat
    )
