"""`Normalization`, which scales raw features by statistics that are found before training."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_tuple

from autocast import _arguments, _nest
from autocast._autodiff.recording import record, wide
from autocast._autodiff.sums import accumulator_of
from autocast._context import TRACER, errstate, setting
from autocast._nest import Nest
from autocast._numerics.formats import FLOAT32, FLOAT64, NDArray
from autocast._variables.scope import CASTING_OFF
from autocast.layers import _calling, _shapes, _tokens
from autocast.layers._input_dtypes import output_dtype
from autocast.layers._layer import Layer
from autocast.layers._precision import in_dtype
from autocast.layers._types import Integers, LayerOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LEAST_DEVIATION = 1e-7  # This is Keras's value.
_BLOCK = 1 << 18  # `adapt` widens about this many values at a time.


class _Moments:
    """The count, mean and variance of rows that come a block at a time.

    Squares are taken about each block's own mean, and combined by the formula of Chan, Golub and
    LeVeque, so a large mean cancels no digits. Values are measured from the first row, so that a
    constant feature has a variance of exactly zero.
    """

    def __init__(self, origin: NDArray) -> None:
        self.origin, self.count = origin.astype(FLOAT64), 0
        self.offset, self.squares = np.zeros(origin.shape), np.zeros(origin.shape)

    def add(self, rows: NDArray) -> None:
        values = rows.astype(FLOAT64) - self.origin
        mean = values.mean(0)
        step, share = mean - self.offset, len(rows) / (self.count + len(rows))
        self.squares += np.square(values - mean).sum(0) + step**2 * self.count * share
        self.offset += step * share
        self.count += len(rows)

    def weights(self) -> list[NDArray]:
        return [self.origin + self.offset, self.squares / self.count, np.array(self.count)]


def _one_array(batch: Any) -> Any:
    if isinstance(batch, _nest.CONTAINERS) and any(map(np.ndim, _nest.leaves(batch))):
        raise TypeError(
            f"expected each batch to be one array, got a {type(batch).__name__} of them: pass the "
            "features alone, without their targets"
        )
    return batch


def _batches(data: Any, batch_size: int | None, steps: int | None) -> Iterator[NDArray]:
    data = _calling.as_inputs(data) if isinstance(data, list) else data
    if isinstance(data, Iterable) and not (hasattr(data, "shape") or isinstance(data, Mapping)):
        data = map(_one_array, data)
    return map(_tokens.as_numbers, _tokens.parts_of(data, batch_size, steps))


def _statistic(name: str, value: npt.ArrayLike, within: str) -> NDArray:
    found = _tokens.as_numbers(value).astype(FLOAT64)
    for extreme in (found.min(initial=0), found.max(initial=0)):
        _arguments.number(name, extreme, within)
    return found


class Normalization(Layer):
    """Scales raw features to ``(x - mean) / max(sqrt(variance), 1e-7)``.

    Give the statistics, or call `adapt`. Until then the mean is 0 and the variance is 1. Unless the
    statistics are given, the weights are the mean, the variance and a count. They are not trained.

    No layer around this one rounds its inputs, and its statistics and arithmetic are in float64
    under any policy. Only the result is rounded. The input's mask goes with it. Put it first: even
    a `Flatten` before it would round float64 to float32.

    Parameters
    ----------
    axis
        The axes along which each place has its own statistics. With None, all values share them.
    mean, variance
        Fixed statistics, which broadcast to the lengths of `axis`.
    invert
        Take scaled values back to raw ones. These are float32 under a narrow policy, which could
        not hold them.
    **options
        As for `Layer`.

    Raises
    ------
    ValueError
        If only one of `mean` and `variance` is given, either is not finite, or a variance is
        negative.

    Examples
    --------
    >>> layer = Normalization(dtype="mixed_float16")
    >>> layer.adapt([[999_999.0], [1_000_001.0]])
    >>> layer([[1_000_000.5]])
    Array([[0.5]], dtype=float16)
    """

    supports_masking = _needs_exact_inputs = _moves_values = True
    _expected: _shapes.Pattern = (...,)

    def __init__(
        self,
        axis: Integers | None = -1,
        mean: npt.ArrayLike | None = None,
        variance: npt.ArrayLike | None = None,
        invert: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.axis = () if axis is None else _arguments.integers("axis", axis, -math.inf)
        self.invert = _arguments.flag("invert", invert)
        self._given: list[NDArray] = []
        if mean is not None and variance is not None:
            self._given = [
                _statistic("mean", mean, "(-inf, inf)"),
                _statistic("variance", variance, "[0, inf)"),
            ]
        elif mean is not None or variance is not None:
            raise ValueError("got only one of mean and variance: give both, or neither and adapt")

    def _has_used(self, name: str) -> bool:
        return name == "axis" and vars(self).get("built", False)

    def _kept_axes(self, shape: _shapes.Shape) -> list[int]:
        self._require_axes(shape, self.axis)
        return sorted(normalize_axis_tuple(self.axis, len(shape)))

    def _pattern(self, shape: _shapes.Shape) -> _shapes.Pattern:
        """Return the shapes that can share statistics with this one."""
        axes = self._kept_axes(shape)
        lengths = [self._known_length(shape, i) if i in axes else None for i in range(len(shape))]
        if all(axis < 0 for axis in self.axis):  # Negative axes suit any number of leading axes.
            return ..., *lengths[min(axes, default=len(shape)) :]
        return tuple(lengths)

    def build(self, input_shape: Nest) -> None:
        self._expected, axes = self._pattern(input_shape), self._kept_axes(input_shape)
        shape = tuple(input_shape[axis] for axis in axes)
        self._rank = len(input_shape)
        if self._given:
            self._given = [self._fitted(x, shape) for x in self._given]
            return
        options: dict[str, Any] = {"trainable": False, "autocast": False}
        self.adapt_mean = self.add_weight("mean", shape, FLOAT64, "zeros", **options)
        self.adapt_variance = self.add_weight("variance", shape, FLOAT64, "ones", **options)
        self.count = self.add_weight("count", (), np.int64, "zeros", **options)

    def _fitted(self, given: NDArray, shape: tuple[int, ...]) -> NDArray:
        """Return a given statistic in `shape`. Another layer's `mean` has extra axes of one."""
        is_spread = given.ndim > len(shape) and given.size == math.prod(shape)
        try:
            return np.broadcast_to(given.reshape(shape) if is_spread else given, shape)
        except ValueError:
            raise ValueError(
                f"layer {self.name!r} has statistics of shape {given.shape}, but its inputs have "
                f"lengths {shape} along axis {self.axis}: give one for each feature"
            ) from None

    def _statistics(self) -> list[NDArray]:
        """Return the mean and the variance, in a shape that broadcasts with the inputs."""
        with setting(TRACER, None):
            found = self._given or [self.adapt_mean.numpy(), self.adapt_variance.numpy()]
        return [x.reshape([n or 1 for n in self._expected if n is not ...]) for x in found]

    @property
    def mean(self) -> NDArray:
        """A copy of the mean, with the inputs' number of axes. The layer must be built."""
        self._require_built("give its mean")
        return np.array(self._statistics()[0], ndmin=self._rank)

    @property
    def variance(self) -> NDArray:
        """The same for the variance, which is the biased one."""
        self._require_built("give its variance")
        return np.array(self._statistics()[1], ndmin=self._rank)

    def _rows(self, batch: NDArray) -> Iterator[NDArray]:
        """Yield a batch in blocks, each with the axes that share statistics as its first."""
        axes = self._kept_axes(batch.shape)
        if 0 in axes:
            raise ValueError(
                f"layer {self.name!r} would keep statistics for each sample of shape {batch.shape}"
                f" with axis={self.axis}: for a single feature, pass a column or use axis=None"
            )
        step = max(1, _BLOCK * len(batch) // max(batch.size, 1))
        for start in range(0, len(batch) if batch.size else 0, step):
            block = np.moveaxis(batch[start : start + step], axes, range(-len(axes), 0))
            yield block.reshape(-1, *(batch.shape[axis] for axis in axes))

    def adapt(
        self,
        data: npt.ArrayLike | Iterable[npt.ArrayLike],
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> None:
        """Replace the statistics by those of `data`, and build the layer if need be.

        It reads the data once, a block at a time. Under MPI, give every rank the same data.

        Parameters
        ----------
        data
            An array, or an iterable of batches.
        batch_size, steps
            Read only `steps` batches. Those of an array have `batch_size` rows, 32 by default.

        Raises
        ------
        ValueError
            If the statistics were given, `data` is empty or not finite, its shapes do not fit, or
            `axis` has the batch axis. The layer is then unchanged.
        TypeError
            If a batch is not one array of numbers.
        """
        if self._given:
            raise ValueError(
                f"layer {self.name!r} was given its mean and variance: make it without to adapt"
            )
        moments, pattern = None, self._expected if self.built else None
        for batch in _batches(data, batch_size, steps):
            self._require_shape(batch.shape, pattern := pattern or self._pattern(batch.shape))
            for rows in self._rows(batch):
                moments, shape = moments or _Moments(rows[0]), batch.shape
                with errstate(invalid="ignore", over="ignore"):
                    moments.add(rows)
        if moments is None:
            raise ValueError("got no numbers to adapt to: give some data")
        if not np.isfinite(moments.squares).all():
            raise ValueError(
                f"the data of layer {self.name!r} have no finite variance: fill in or remove the "
                "values that are NaN or infinite"
            )
        self.build((None, *shape[1:]))
        self.set_weights(moments.weights())

    def call(self, inputs: NDArray) -> NDArray:
        (mean, variance), dtype = self._statistics(), output_dtype(self)
        deviation = np.maximum(np.sqrt(variance), _LEAST_DEVIATION)
        x = _tokens.as_numbers(inputs).astype(FLOAT64)
        if self.invert:
            y, slope, dtype = mean + x * deviation, deviation, accumulator_of(dtype)
        else:
            y, slope = (x - mean) / deviation, 1 / deviation
            if (is_constant := deviation == _LEAST_DEVIATION).any():
                # Its value may have been float32 in `adapt` and float64 here, or the reverse. That
                # rounding must not be multiplied by ten million.
                with errstate(over="ignore"):
                    y = np.where(is_constant & (x.astype(FLOAT32) == mean.astype(FLOAT32)), 0, y)
        with CASTING_OFF:
            result: NDArray = record(in_dtype(y, dtype), [(inputs, lambda g: wide(g)[0] * slope)])
        if self.invert:
            _calling.keep_wide(result)
        return result
