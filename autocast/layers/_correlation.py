"""Convolution as matrix products, a block of windows at a time.

Inputs ``x``, kernel ``w`` and outputs ``y`` are tied by one sum of products, so each follows from
the other two by the same means. Those three functions are a convolution and its two gradients, and
in another order a transposed convolution and its two.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast._autodiff.recording import keep, record
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.traced import is_live, value_of
from autocast._numerics.dispatch.operands import as_plain, dtype_of
from autocast._numerics.dispatch.products import contract
from autocast._numerics.dispatch.promotion import promote
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import DType, NDArray
from autocast.layers._precision import as_value, in_dtype
from autocast.layers._windows import Sides, Windows

_BLOCK_VALUES = 1 << 19  # of unfolded windows
_Key = tuple[slice, ...]


def _blocks(shape: Sides, cost: int) -> Iterator[_Key]:
    """Cut `shape` into blocks of at most `_BLOCK_VALUES`, if each place takes `cost` values."""
    room, steps = max(_BLOCK_VALUES // max(cost, 1), 1), []
    for length in reversed(shape):
        steps.append(max(min(length, room), 1))
        room //= max(length, 1)
    axes = zip(shape, reversed(steps), strict=True)
    return itertools.product(
        *([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in axes)
    )


@dataclasses.dataclass(frozen=True)
class _Correlation:
    """The kernel is ``(*size, channels per group, filters)``; if `is_local`, one per window."""

    windows: Windows
    x_shape: Sides
    w_shape: Sides
    groups: int
    is_local: bool
    dtype: DType  # to compute in

    @functools.cached_property
    def y_shape(self) -> Sides:
        return self.x_shape[0], *self.windows.count(self.x_shape[1:-1]), self.w_shape[-1]

    @functools.cached_property
    def _labels(self) -> dict[str, str]:
        """Of the unfolded inputs, the kernel and the outputs, with channels split into groups."""
        rank = len(self.windows.size)
        window, cell = "xyz"[:rank], "ijk"[:rank]
        return {
            "x": f"b{window}{cell}gc",
            "w": f"{window * self.is_local}{cell}cgf",
            "y": f"b{window}gf",
        }

    def _third(self, wanted: str, **given: NDArray) -> NDArray:
        (first, a), (second, b) = given.items()
        labels = self._labels
        return contract(a, labels[first], b, labels[second], labels[wanted])  # type: ignore[no-any-return]

    def _grouped(self, array: NDArray) -> NDArray:
        shape = *array.shape[:-1], self.groups, array.shape[-1] // self.groups
        return round_to(array, self.dtype).reshape(shape)

    def _blocks(self) -> Iterator[tuple[_Key, _Key, _Key, NDArray]]:
        """Yield a block of outputs, the inputs it sees, their place in a buffer, and that."""
        windows, (_, *sides, channels) = self.windows, self.x_shape
        cost = max(math.prod(windows.size) * channels, math.prod(windows.strides) * channels)
        for block in _blocks(self.y_shape[:-1], max(cost, self.w_shape[-1])):
            seen, place, shape = [block[0]], [slice(None)], [block[0].stop - block[0].start]
            axes = block[1:], sides, windows.pads(sides), windows.strides, windows.reach
            for part, side, (pad, _), stride, reach in zip(*axes, strict=True):
                start, stop = part.start * stride - pad, (part.stop - 1) * stride + reach - pad
                seen.append(slice(max(start, 0), min(stop, side)))
                place.append(slice(seen[-1].start - start, seen[-1].stop - start))
                shape.append(stop - start)
            yield block, tuple(seen), tuple(place), np.zeros((*shape, channels), self.dtype)

    def _unfolded(self, x: NDArray) -> Iterator[tuple[_Key, NDArray]]:
        windows, axes = self.windows, range(1, x.ndim - 1)
        steps = (slice(None, None, step) for step in (1, *windows.strides, 1, *windows.dilation))
        every = tuple(steps)
        for block, seen, place, buffer in self._blocks():
            buffer[place] = round_to(x[seen], self.dtype)
            view = np.lib.stride_tricks.sliding_window_view(buffer, windows.reach, tuple(axes))
            yield block, self._grouped(np.moveaxis(view[every], x.ndim - 1, -1).copy())

    def _own(self, block: _Key) -> _Key:
        """Return the key of the part of the kernel that a block uses."""
        return block[1:] if self.is_local else ()

    def outputs(self, x: NDArray, w: NDArray, dtype: DType) -> NDArray:
        y, w = np.empty(self.y_shape, dtype), self._grouped(w)
        for block, unfolded in self._unfolded(x):
            part = self._third("y", x=unfolded, w=w[self._own(block)])
            y[block] = round_to(part, dtype, "convolution").reshape(y[block].shape)
        return y

    def kernel(self, x: NDArray, y: NDArray) -> NDArray:
        w = np.zeros(self.w_shape, self.dtype)
        for block, unfolded in self._unfolded(x):
            own = self._grouped(w[self._own(block)])
            own += self._third("w", x=unfolded, y=self._grouped(y[block]))
        return w

    def inputs(self, y: NDArray, w: NDArray) -> NDArray:
        x, w = np.zeros(self.x_shape, self.dtype), self._grouped(w)
        for block, seen, place, buffer in self._blocks():
            unfolded = self._third("x", y=self._grouped(y[block]), w=w[self._own(block)])
            padded = self._grouped(buffer)
            for cell, key in self.windows.cells(y[block].shape[1:-1]):
                padded[key] += unfolded[(slice(None),) * (y.ndim - 1) + cell]
            x[seen] += buffer[place]
        return x


def _kept(operand: Any, needed_by: Any) -> Any:
    return as_plain(keep(operand)) if is_live(needed_by) else None


def _result_dtype(x: Any, w: Any) -> DType:
    """Return the dtype that any other product of `x` and a kernel would have."""
    dtype = promote([x, w], is_product=True).dtype
    return dtype_of(x) if dtype is None else dtype


def convolve(x: Any, kernel: Any, windows: Windows, groups: int = 1, is_local: bool = False) -> Any:
    """Return the cross-correlation, accumulated in float32 and rounded once."""
    w = as_value(kernel)
    tie = _Correlation(windows, x.shape, w.shape, groups, is_local, accumulator_of(x.dtype))
    y = tie.outputs(as_plain(value_of(x)), as_plain(value_of(w)), _result_dtype(x, w))
    kept_x, kept_w = _kept(x, w), _kept(w, x)
    return record(
        as_value(y),
        [
            (x, lambda g: tie.inputs(as_plain(g), kept_w)),
            (w, lambda g: tie.kernel(kept_x, as_plain(g))),
        ],
    )


def convolve_back(y: Any, kernel: Any, windows: Windows, sides: Sides) -> Any:
    """Return the transpose of the convolution that takes inputs with these `sides` to y's shape."""
    w = as_value(kernel)
    shape = len(y), *sides, w.shape[-2]
    tie = _Correlation(windows, shape, w.shape, 1, False, accumulator_of(y.dtype))
    x = tie.inputs(as_plain(value_of(y)), as_plain(value_of(w)))
    kept_y, kept_w = _kept(y, w), _kept(w, y)
    return record(
        in_dtype(x, _result_dtype(y, w)),
        [
            (y, lambda g: tie.outputs(as_plain(g), kept_w, tie.dtype)),
            (w, lambda g: tie.kernel(as_plain(g), kept_y)),
        ],
    )
