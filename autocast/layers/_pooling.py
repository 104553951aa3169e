"""Pooling layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from autocast import _arguments
from autocast._autodiff.recording import keep, only, record, wide
from autocast._autodiff.traced import is_live, value_of
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import NDArray
from autocast.layers._precision import in_dtype, in_float32
from autocast.layers._types import (
    DataFormat,
    Integers,
    LayerOptions,
    Padding,
)
from autocast.layers._windows import Spatial, Windowed
from autocast.nn._windows import Sides

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Pooling(Windowed):
    """Padding takes no part in a maximum or a mean.

    Parameters
    ----------
    pool_size, strides
        The sides of a window, and the steps between windows, which are by default the same.
    padding
        "valid" adds none. With "same", a side becomes ``ceil(side / stride)``.
    data_format
        Only "channels_last" is supported.
    **options
        As for `Layer`.
    """

    _needs_floats = _moves_values = True

    def __init__(
        self,
        pool_size: Integers = 2,
        strides: Integers | None = None,
        padding: Padding = "valid",
        data_format: DataFormat = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(data_format, **options)
        self.pool_size = self._sides("pool_size", pool_size)
        strides = self.pool_size if strides is None else strides
        self._set_windows(self.pool_size, strides, 1, padding, ("valid", "same"))

    def _cells(self, x: NDArray, filler: float) -> list[NDArray]:
        """Return, for each place in a window, the wide values that all windows have there."""
        x, sides = np.asarray(widen(x)), x.shape[1:-1]
        if self.padding == "same":
            x = np.pad(x, [(0, 0), *self._windows.pads(sides), (0, 0)], constant_values=filler)
        return [x[key] for _, key in self._windows.cells(self._windows.count(sides))]

    def _folded(self, shape: Sides, g: NDArray, part: Callable[[int], NDArray]) -> NDArray:
        """Return the gradient of inputs of `shape`, given its `part` for each place in a window."""
        pads = [(0, 0), *self._windows.pads(shape[1:-1]), (0, 0)]
        padded = np.zeros([n + sum(pad) for n, pad in zip(shape, pads, strict=True)], g.dtype)
        for i, (_, key) in enumerate(self._windows.cells(g.shape[1:-1])):
            padded[key] += part(i)
        return padded[tuple(slice(pad[0], pad[0] + n) for n, pad in zip(shape, pads, strict=True))]


class _MaxPool(_Pooling):
    def call(self, inputs: NDArray) -> NDArray:
        largest = functools.reduce(np.maximum, self._cells(value_of(inputs), -np.inf))
        kept: Any = keep(inputs) if is_live(inputs) else None

        def pullback(g: NDArray) -> NDArray:
            (g,), cells = wide(g), self._cells(kept, np.nan)
            wanted = functools.reduce(np.fmax, cells).copy()

            def first_of_ties(i: int) -> NDArray:
                found = cells[i] == wanted
                np.copyto(wanted, np.nan, where=found)
                return only(found, g)

            return self._folded(kept.shape, g, first_of_ties)

        result: NDArray = record(in_dtype(largest, inputs.dtype).copy(), [(inputs, pullback)])
        return result


class _AveragePooling(_Pooling):
    _rounds_last = True

    def call(self, inputs: NDArray) -> NDArray:
        shape = inputs.shape
        counts = sum(self._cells(np.ones((1, *shape[1:-1], 1), np.float32), 0))
        mean = functools.reduce(np.add, self._cells(value_of(inputs), 0)) / counts

        def pullback(g: NDArray) -> NDArray:
            share = wide(g)[0] / counts
            return self._folded(shape, share, lambda i: share)

        result: NDArray = record(in_dtype(mean, inputs.dtype), [(inputs, pullback)])
        return result


class MaxPool1D(_MaxPool):
    """The largest value in each window of ``(batch, steps, channels)``."""

    rank = 1


class MaxPool2D(_MaxPool):
    """The largest value in each window of ``(batch, rows, columns, channels)``."""

    rank = 2


class MaxPool3D(_MaxPool):
    """The largest value in each window of ``(batch, planes, rows, columns, channels)``."""

    rank = 3


class AveragePooling1D(_AveragePooling):
    """The mean of each window of ``(batch, steps, channels)``."""

    rank = 1


class AveragePooling2D(_AveragePooling):
    """The mean of each window of ``(batch, rows, columns, channels)``."""

    rank = 2


class AveragePooling3D(_AveragePooling):
    """The mean of each window of ``(batch, planes, rows, columns, channels)``."""

    rank = 3


class _GlobalPooling(Spatial):
    """This reduces over all axes between the batch and the channels.

    Parameters
    ----------
    data_format
        Only "channels_last" is supported.
    keepdims
        Keep those axes, with length one.
    **options
        As for `Layer`.
    """

    _moves_values = True
    _reduce: Callable[..., Any]

    def __init__(
        self,
        data_format: DataFormat = None,
        keepdims: bool = False,
        **options: Unpack[LayerOptions],
    ):
        super().__init__(data_format, **options)
        self.keepdims = _arguments.flag("keepdims", keepdims)
        self._needs_floats = self._rounds_last = self._reduce is np.mean

    def call(self, inputs: NDArray) -> NDArray:
        self._require_room(inputs.shape, (1,) * self.rank)
        result: NDArray = self._reduce(
            inputs, tuple(range(1, self.rank + 1)), keepdims=self.keepdims
        )
        return result


class GlobalMaxPool1D(_GlobalPooling):
    """The largest value in each channel of ``(batch, steps, channels)``."""

    rank, _reduce = 1, staticmethod(np.max)


class GlobalMaxPool2D(_GlobalPooling):
    """The largest value in each channel of ``(batch, rows, columns, channels)``."""

    rank, _reduce = 2, staticmethod(np.max)


class GlobalMaxPool3D(_GlobalPooling):
    """The largest value in each channel of ``(batch, planes, rows, columns, channels)``."""

    rank, _reduce = 3, staticmethod(np.max)


@in_float32
def _masked_mean(x: Any, mask: NDArray, keepdims: Any) -> Any:
    counts = np.maximum(mask.sum(1, keepdims=keepdims), 1).astype(x.dtype)
    return np.sum(x, 1, keepdims=keepdims, where=mask) / counts


class GlobalAveragePooling1D(_GlobalPooling):
    """The mean over the steps that are not masked, or zero if there are none."""

    rank, _reduce = 1, staticmethod(np.mean)

    def call(self, inputs: NDArray, mask: NDArray | None = None) -> NDArray:
        if mask is None:
            return super().call(inputs)
        return _masked_mean(
            inputs, self._checked_mask(mask, inputs.shape[:2])[..., None], self.keepdims
        )


class GlobalAveragePooling2D(_GlobalPooling):
    """The mean of each channel of ``(batch, rows, columns, channels)``."""

    rank, _reduce = 2, staticmethod(np.mean)


class GlobalAveragePooling3D(_GlobalPooling):
    """The mean of each channel of ``(batch, planes, rows, columns, channels)``."""

    rank, _reduce = 3, staticmethod(np.mean)
