"""Layers that add noise in training, and otherwise pass their input through."""

from __future__ import annotations  # This keeps np.random from being imported.

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autocast import _arguments
from autocast._autodiff.recording import only, record
from autocast._autodiff.traced import value_of
from autocast._nest import Nest
from autocast._numerics.formats import NDArray, is_floating
from autocast.layers import _shapes, activations
from autocast.layers._input_dtypes import output_dtype
from autocast.layers._layer import Layer
from autocast.layers._precision import as_value, in_dtype, in_float32
from autocast.layers._random import checked_seed, stream_for
from autocast.layers._types import DataFormat, LayerOptions, ShapeLike
from autocast.layers._windows import Spatial

if TYPE_CHECKING:
    from typing_extensions import Unpack


def checked_rate(name: str, rate: float) -> float:
    return _arguments.number(name, rate, "[0, 1)")


def survivors(rng: np.random.Generator, shape: Sequence[int], rate: float) -> NDArray:
    return np.asarray(rng.random(shape, np.float32) >= rate)


def dropped(x: Any, kept: NDArray, rate: float) -> NDArray:
    """Return `x` with zeros where it is not `kept`, and scaled so that its mean stays."""
    masked: NDArray = record(as_value(only(kept, value_of(x))), [(x, lambda g: only(kept, g))])
    return masked * (1 / (1 - rate))


class _Noise(Layer):
    supports_masking = _moves_values = True
    _expected: Any = (...,)

    def __init__(self, seed: int | None, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.seed = checked_seed(seed)

    def build(self, input_shape: Nest) -> None:
        self._random = stream_for(self)

    def _noisy(self, x: NDArray, rng: np.random.Generator) -> NDArray:
        raise NotImplementedError

    def call(self, inputs: NDArray, training: bool = False) -> NDArray:
        if not training:
            return inputs
        floats = inputs if is_floating(inputs.dtype) else in_dtype(inputs, output_dtype(self))
        return self._noisy(floats, self._random.next())


class Dropout(_Noise):
    """In training, sets values to zero at random, and scales the others by ``1 / (1 - rate)``.

    Parameters
    ----------
    rate
        The share that is dropped, from 0 to below 1.
    noise_shape
        Values are dropped together along an axis where this has 1. None is the input's length.
    seed
        Makes the draws repeat. By default one is drawn from NumPy's global state.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        rate: float,
        noise_shape: ShapeLike | None = None,
        seed: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(seed, **options)
        self.rate = checked_rate("rate", rate)
        self.noise_shape = None if noise_shape is None else _shapes.as_shape(noise_shape)

    def _kept(self, x: Any, rng: np.random.Generator) -> NDArray:
        if self.noise_shape is None:
            return survivors(rng, x.shape, self.rate)
        pattern = [None if n == 1 else n for n in self.noise_shape]
        self._require_shape(x.shape, (..., *pattern))
        pairs = zip(self.noise_shape, x.shape[x.ndim - len(pattern) :], strict=True)
        return survivors(rng, [own if n is None else n for n, own in pairs], self.rate)

    def _noisy(self, x: NDArray, rng: np.random.Generator) -> NDArray:
        return dropped(x, self._kept(x, rng), self.rate)


class _SpatialDropout(Dropout, Spatial):
    """It acts only in training.

    Parameters
    ----------
    rate, seed
        As for `Dropout`.
    data_format
        Only "channels_last" is supported.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        rate: float,
        *,
        data_format: DataFormat = None,
        seed: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        spatial: dict[str, Any] = {"data_format": data_format, **options}
        super().__init__(rate, (None, *[1] * self.rank, None), seed, **spatial)


class SpatialDropout1D(_SpatialDropout):
    """Drops whole channels of ``(batch, steps, channels)``."""

    rank = 1


class SpatialDropout2D(_SpatialDropout):
    """Drops whole channels of ``(batch, rows, columns, channels)``."""

    rank = 2


class SpatialDropout3D(_SpatialDropout):
    """Drops whole channels of ``(batch, planes, rows, columns, channels)``."""

    rank = 3


@in_float32
def _alpha_dropped(x: Any, kept: NDArray, rate: float) -> Any:
    floor = -activations._SELU_ALPHA * activations._SELU_SCALE
    gain = ((1 - rate) * (1 + rate * floor**2)) ** -0.5
    return gain * (np.where(kept, x, floor) - rate * floor)


class AlphaDropout(Dropout):
    """Dropout for SELU networks, which keeps the mean at 0 and the variance at 1.

    The arguments are those of `Dropout`.
    """

    def _noisy(self, x: NDArray, rng: np.random.Generator) -> NDArray:
        return _alpha_dropped(x, self._kept(x, rng), self.rate)


class GaussianDropout(_Noise):
    """In training, multiplies by normal noise of mean 1.

    Parameters
    ----------
    rate
        From 0 to below 1. The noise's variance is ``rate / (1 - rate)``.
    seed
        Makes the draws repeat. By default one is drawn from NumPy's global state.
    **options
        As for `Layer`.
    """

    def __init__(
        self, rate: float, seed: int | None = None, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(seed, **options)
        self.rate = checked_rate("rate", rate)

    def _noisy(self, x: NDArray, rng: np.random.Generator) -> NDArray:
        noise = (self.rate / (1 - self.rate)) ** 0.5 * rng.standard_normal(x.shape, np.float32)
        return x * in_dtype(1 + noise, x.dtype)


class GaussianNoise(_Noise):
    """In training, adds normal noise of mean 0.

    Parameters
    ----------
    stddev
        The noise's standard deviation.
    seed
        Makes the draws repeat. By default one is drawn from NumPy's global state.
    **options
        As for `Layer`.
    """

    def __init__(
        self, stddev: float, seed: int | None = None, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(seed, **options)
        self.stddev = _arguments.number("stddev", stddev, "[0, inf)")

    def _noisy(self, x: NDArray, rng: np.random.Generator) -> NDArray:
        noise = self.stddev * rng.standard_normal(x.shape, np.float32)
        # With `out`, the sum is rounded as it is made, and never held in float32.
        noisy = np.add(value_of(x), noise, out=np.empty_like(value_of(x)))
        result: NDArray = record(noisy, [(x, lambda g: g)])
        return result
