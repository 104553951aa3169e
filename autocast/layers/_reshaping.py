"""Layers that move values: reshaping, cropping, padding and upsampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from autocast import _arguments
from autocast._numerics.formats import NDArray
from autocast.layers import activations
from autocast.layers._layer import Layer
from autocast.layers._notes import note, notes_of
from autocast.layers._precision import in_float32
from autocast.layers._types import DataFormat, Integers, LayerOptions
from autocast.layers._windows import Spatial

if TYPE_CHECKING:
    from typing_extensions import Unpack


_MarginsLike = int | Sequence[int | Sequence[int]]


class _Move(Layer):
    _moves_values = True


def _reshaped(x: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Return `x` in `shape`, and its logits too if that leaves them the same probabilities."""
    result = x.reshape(shape)
    activation, logits = notes_of(x).get("logits", (None, None))
    if activation is activations.sigmoid or (activation and shape[-1] == x.shape[-1]):
        note(result, logits=(activation, logits.reshape(shape)))
    return result


class Flatten(_Move):
    """Makes one axis of all but the batch axis."""

    _expected = (None, ...)

    def call(self, inputs: NDArray) -> NDArray:
        return _reshaped(inputs, (len(inputs), math.prod(inputs.shape[1:])))


class Reshape(_Move):
    """Gives each sample another shape.

    Parameters
    ----------
    target_shape
        The shape without the batch axis. One length may be -1, for what is left.
    **options
        As for `Layer`.
    """

    _expected = (None, ...)

    def __init__(self, target_shape: Sequence[int], **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.target_shape = tuple(_arguments.integer("a length", n, -1) for n in target_shape)
        if self.target_shape.count(-1) > 1:
            raise ValueError(f"target_shape may have one -1, got {target_shape}: give the others")

    def call(self, inputs: NDArray) -> NDArray:
        try:
            shape = np.broadcast_to(0, inputs.shape[1:]).reshape(self.target_shape).shape
        except ValueError:
            raise ValueError(
                f"layer {self.name!r} expects samples that fit the shape {self.target_shape}, got "
                f"inputs of shape {inputs.shape}: leave the batch axis out of target_shape, and "
                "use -1 for a length that varies"
            ) from None
        return _reshaped(inputs, (len(inputs), *shape))


class Permute(_Move):
    """Reorders the axes after the batch axis.

    Parameters
    ----------
    dims
        The input's axes in their new order, counted from 1.
    **options
        As for `Layer`.
    """

    def __init__(self, dims: Sequence[int], **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.dims = tuple(dims)
        if sorted(self.dims) != list(range(1, len(self.dims) + 1)):
            raise ValueError(f"dims must be the numbers from 1 to {len(self.dims)}, got {dims}")
        self._expected = (None,) * (len(self.dims) + 1)

    def call(self, inputs: NDArray) -> NDArray:
        return inputs.transpose(0, *self.dims)


class RepeatVector(_Move):
    """Takes ``(batch, features)`` to ``(batch, n, features)``.

    Parameters
    ----------
    n
        The number of copies.
    **options
        As for `Layer`.
    """

    _expected = (None, None)

    def __init__(self, n: int, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.n = _arguments.integer("n", n)

    def call(self, inputs: NDArray) -> NDArray:
        return np.broadcast_to(inputs[:, None], (len(inputs), self.n, inputs.shape[1])).copy()


class _Margins(Spatial, _Move):
    def _margins(self, name: str, value: Any) -> tuple[tuple[int, int], ...]:
        """Return a pair for each axis, of one number, one for each axis, or such pairs."""
        is_sequence = isinstance(value, tuple | list)
        axes = value if is_sequence and (self.rank > 1 or len(value) == 1) else [value] * self.rank
        pairs = [x if isinstance(x, tuple | list) else (x, x) for x in axes]
        if len(pairs) != self.rank or any(len(pair) != 2 for pair in pairs):
            raise ValueError(
                f"{name} must be a number, or for each of {self.rank} axes a number or a pair, got "
                f"{value!r}"
            )
        return tuple(
            (_arguments.integer(name, a, 0), _arguments.integer(name, b, 0)) for a, b in pairs
        )


class _Cropping(_Margins):
    """At least one value must be left along each axis.

    Parameters
    ----------
    cropping
        One number, or for each axis a number or a pair ``(before, after)``. In 1D, two numbers are
        that pair. The default is 1, but 0 in 2D, as in Keras.
    data_format
        Only "channels_last" is supported.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        cropping: _MarginsLike | None = None,
        data_format: DataFormat = None,
        **options: Unpack[LayerOptions],
    ):
        super().__init__(data_format, **options)
        default = int(self.rank != 2)  # These are Keras's defaults.
        self.cropping = self._margins("cropping", default if cropping is None else cropping)

    def call(self, inputs: NDArray) -> NDArray:
        self._require_room(inputs.shape, [sum(pair) + 1 for pair in self.cropping])
        return inputs[(slice(None), *(slice(a, -b or None) for a, b in self.cropping))]


class Cropping1D(_Cropping):
    """Cuts the margins off ``(batch, steps, channels)``."""

    rank = 1


class Cropping2D(_Cropping):
    """Cuts the margins off ``(batch, rows, columns, channels)``."""

    rank = 2


class Cropping3D(_Cropping):
    """Cuts the margins off ``(batch, planes, rows, columns, channels)``."""

    rank = 3


class _ZeroPadding(_Margins):
    """The batch and the channels are not padded.

    Parameters
    ----------
    padding
        One number, or for each axis a number or a pair ``(before, after)``. In 1D, two numbers are
        that pair.
    data_format
        Only "channels_last" is supported.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        padding: _MarginsLike = 1,
        data_format: DataFormat = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(data_format, **options)
        self.padding = self._margins("padding", padding)

    def call(self, inputs: NDArray) -> NDArray:
        return np.pad(inputs, [(0, 0), *self.padding, (0, 0)])


class ZeroPadding1D(_ZeroPadding):
    """Puts margins of zeros around ``(batch, steps, channels)``."""

    rank = 1


class ZeroPadding2D(_ZeroPadding):
    """Puts margins of zeros around ``(batch, rows, columns, channels)``."""

    rank = 2


class ZeroPadding3D(_ZeroPadding):
    """Puts margins of zeros around ``(batch, planes, rows, columns, channels)``."""

    rank = 3


class _UpSampling(Spatial, _Move):
    """Each axis between the batch and the channels becomes `size` times as long."""

    def __init__(
        self, size: Integers = 2, data_format: DataFormat = None, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(data_format, **options)
        self.size = self._sides("size", size)

    def call(self, inputs: NDArray) -> NDArray:
        factors = list(zip(inputs.shape, (1, *self.size, 1), strict=True))
        apart = inputs.reshape([n for length, _ in factors for n in (length, 1)])
        repeated = np.broadcast_to(apart, [n for pair in factors for n in pair]).copy()
        return repeated.reshape([*map(math.prod, factors)])


@in_float32
def _interpolated(x: Any, size: Sequence[int]) -> Any:
    """Linear interpolation between the centres of cells, along each spatial axis in turn."""
    for axis, factor in enumerate(size, 1):
        last = x.shape[axis] - 1
        places = np.clip((np.arange(x.shape[axis] * factor) + 0.5) / factor - 0.5, 0, last)
        below = places.astype(int)
        share = (places - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = x.take(below, axis) * (1 - share) + x.take(np.minimum(below + 1, last), axis) * share
    return x


class UpSampling1D(_UpSampling):
    """Repeats each value of ``(batch, steps, channels)``."""

    rank = 1


class UpSampling2D(_UpSampling):
    """Repeats each value of ``(batch, rows, columns, channels)``.

    With ``interpolation="bilinear"``, it interpolates in float32 between the centres of the cells.
    """

    rank = 2

    def __init__(
        self,
        size: Integers = 2,
        data_format: DataFormat = None,
        interpolation: Literal["nearest", "bilinear"] = "nearest",
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(size, data_format, **options)
        self.interpolation = _arguments.choice(
            "interpolation", interpolation, ("nearest", "bilinear")
        )
        self._needs_floats = self._rounds_last = self.interpolation == "bilinear"

    def call(self, inputs: NDArray) -> NDArray:
        return (
            _interpolated(inputs, self.size)
            if self.interpolation == "bilinear"
            else super().call(inputs)
        )


class UpSampling3D(_UpSampling):
    """Repeats each value of ``(batch, planes, rows, columns, channels)``."""

    rank = 3
