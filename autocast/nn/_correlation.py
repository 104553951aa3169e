"""Convolution as matrix products.

Inputs ``x``, kernel ``w`` and outputs ``y`` are tied by one sum of products, so each follows from
the other two by the same means. Those three functions are a convolution and its two gradients, and
in another order a transposed convolution and its two.

The product kernels read windows where they lie. The reference implementations, and the cases that
have no kernel, copy a block of windows at a time.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast._context import OBSERVER
from autocast._numerics.dispatch.fusing import fused
from autocast._numerics.dispatch.products import contract, is_bfloat16, may_round
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import FLOAT32, DType, NDArray
from autocast._numerics.kernels.backend import NATIVE, native
from autocast._numerics.kernels.frozen import in_c_order
from autocast.nn._windows import Sides, Windows

_TAPS = 14  # One formula has room for so many taps.
_BLOCK_VALUES = 1 << 19  # So many values of windows are unfolded at a time.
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
class Correlation:
    """The kernel is ``(*size, channels per group, filters)``; if `is_local`, one per window."""

    x_shape: Sides
    w_shape: Sides
    dtype: DType  # The work is done in this dtype.
    windows: Windows
    groups: int = 1
    is_local: bool = False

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
                first = max(start, 0)
                last = max(min(stop, side), first)  # A block may lie wholly in the padding.
                seen.append(slice(first, last))
                place.append(slice(first - start, last - start))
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

    @functools.cached_property
    def _has_kernel(self) -> bool:
        is_usual = (
            self.dtype == FLOAT32 and not self.is_local and 0 not in self.x_shape + self.w_shape
        )
        return NATIVE and is_usual and OBSERVER.get() is None

    def _padded(self, x: NDArray) -> NDArray:
        """Return the inputs with their padding, and with their channels side by side."""
        pads = self.windows.pads(sides := x.shape[1:-1])
        if not any(map(any, pads)):
            return np.ascontiguousarray(x)
        shape = (n + sum(pad) for n, pad in zip(sides, pads, strict=True))
        padded = np.zeros((len(x), *shape, x.shape[-1]), x.dtype)
        padded[(slice(None), *(slice(p, p + n) for (p, _), n in zip(pads, sides, strict=True)))] = x
        return padded

    def _in_place(self, x: NDArray) -> NDArray:
        """Return a view of ``(group, batch, *window, *cell, channel)``."""
        x, windows, channels = self._padded(x), self.windows, self.w_shape[-2]
        batch, *steps, step = x.strides
        apart = (
            a * b
            for n in (windows.strides, windows.dilation)
            for a, b in zip(steps, n, strict=True)
        )
        shape = self.groups, *self.y_shape[:-1], *windows.size, channels
        return np.ndarray(
            shape, x.dtype, x.reshape(-1).view("u1"), 0, (channels * step, batch, *apart, step)
        )

    def _by_group(self, array: NDArray) -> NDArray:
        split = array.reshape(*array.shape[:-1], self.groups, -1)
        return split.transpose(array.ndim - 1, *range(array.ndim - 1), array.ndim)

    def _product(self, a: NDArray, b: NDArray, dtype: DType, rounds: bool) -> NDArray | None:
        """Return the product of each group's matrices, joined along their last axis."""
        axes = len(self.y_shape) - 1  # The rows have so many axes, and as many are summed.
        product = native.product("conv", a, b, dtype, rounds, (1, axes, axes))
        if product is NotImplemented:
            return None
        joined = product.transpose(*range(1, axes + 1), 0, axes + 1)
        return joined.reshape(*joined.shape[:axes], -1)  # type: ignore[no-any-return]

    def _depthwise(self, x: NDArray, w: NDArray, bias: NDArray | None, dtype: DType) -> Any:
        """With a filter for each channel there are no matrices, but a sum of shifted inputs."""

        def formula(total: Any, *factors: Any) -> list[Any]:
            return [sum((a * b for a, b in zip(factors[::2], factors[1::2], strict=True)), total)]

        x, cells = self._padded(x), [*self.windows.cells(self.y_shape[1:-1])]
        w = np.ascontiguousarray(round_to(w, FLOAT32))
        totals: Any = [FLOAT32.type(0) if bias is None else bias]
        for start in range(0, len(cells), _TAPS):
            taps = (
                part for cell, key in cells[start : start + _TAPS] for part in (x[key], w[cell][0])
            )
            last = dtype if start + _TAPS >= len(cells) else FLOAT32
            totals = totals and fused("conv", formula, [*totals, *taps], [last])
        return totals and totals[0]

    def _outputs_in_place(self, x: NDArray, w: NDArray, bias: Any, dtype: DType) -> Any:
        is_depthwise = self.w_shape[-2:] == (1, self.groups)
        if is_depthwise and (y := self._depthwise(x, w, bias, dtype)) is not None:
            return y
        y = self._product(
            self._in_place(x),
            self._by_group(in_c_order(w)),
            dtype if bias is None else FLOAT32,
            may_round(dtype),
        )
        if y is None or bias is None:
            return y
        added = fused("conv", lambda y, bias: [y + bias], [y, bias], [dtype])
        return added[0] if added else round_to(y + round_to(bias, FLOAT32), dtype, "conv")

    def outputs(self, x: NDArray, w: NDArray, bias: NDArray | None, dtype: DType) -> NDArray:
        if self._has_kernel and (y := self._outputs_in_place(x, w, bias, dtype)) is not None:
            return y  # type: ignore[no-any-return]
        y, w = np.empty(self.y_shape, dtype), self._grouped(w)
        for block, unfolded in self._unfolded(x):
            part = self._third("y", x=unfolded, w=w[self._own(block)]).reshape(y[block].shape)
            part = part if bias is None else part + round_to(bias, self.dtype)
            y[block] = round_to(part, dtype, "conv")
        return y

    def contractions(self, x: NDArray, w: Any) -> Iterator[tuple[Any, list[str], str]]:
        """Yield the operands and the labels of the sums that `outputs` is. `w` is only reshaped."""
        labels, w = self._labels, w.reshape(*w.shape[:-1], self.groups, -1)
        for block, unfolded in self._unfolded(x):
            yield (unfolded, w[self._own(block)]), [labels["x"], labels["w"]], labels["y"]

    def kernel(self, x: NDArray, y: NDArray) -> NDArray:
        if self._has_kernel:
            windows, axes = self._in_place(x), y.ndim - 1
            cells = windows.transpose(0, *range(axes + 1, windows.ndim), *range(1, axes + 1))
            if (w := self._product(cells, self._by_group(y), FLOAT32, is_bfloat16(y))) is not None:
                return w
        w = np.zeros(self.w_shape, self.dtype)
        for block, unfolded in self._unfolded(x):
            own = self._grouped(w[self._own(block)])
            own += self._third("w", x=unfolded, y=self._grouped(y[block]))
        return w

    def inputs(self, y: NDArray, w: NDArray) -> NDArray:
        windows, rank = self.windows, len(self.windows.size)
        pairs = zip(windows.reach, windows.pads(self.x_shape[1:-1]), strict=True)
        pads = tuple((reach - 1 - first, reach - 1 - last) for reach, (first, last) in pairs)
        if self._has_kernel and max(windows.strides) == 1 and min(map(min, pads)) >= 0:
            # This is the convolution of the outputs with the kernel turned round.
            turned = w[(slice(None, None, -1),) * rank].reshape(*w.shape[:-1], self.groups, -1)
            turned = turned.swapaxes(-1, -3).reshape(*windows.size, -1, self.x_shape[-1])
            back = dataclasses.replace(windows, padding=pads)
            tie = Correlation(y.shape, turned.shape, self.dtype, back, self.groups)
            return tie.outputs(y, turned, None, self.dtype)
        x, w = np.zeros(self.x_shape, self.dtype), self._grouped(w)
        for block, seen, place, buffer in self._blocks():
            unfolded = self._third("x", y=self._grouped(y[block]), w=w[self._own(block)])
            padded = self._grouped(buffer)
            for cell, key in self.windows.cells(y[block].shape[1:-1]):
                padded[key] += unfolded[(slice(None),) * (y.ndim - 1) + cell]
            x[seen] += buffer[place]
        return x
