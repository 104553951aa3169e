"""Normalisation. Statistics and arithmetic are in float32, and the result is rounded once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autocast import _arguments, nn
from autocast._autodiff.recording import keep, record, wide
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.traced import is_live, value_of
from autocast._context import TRACER, setting
from autocast._nest import Nest
from autocast._numerics.formats import DType, NDArray
from autocast._variables.scope import CASTING_OFF
from autocast.distribute._replica import REPLICA
from autocast.layers._layer import Layer
from autocast.layers._precision import in_dtype, widened
from autocast.layers._types import (
    BatchNormOptions,
    Integers,
    LayerNormOptions,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


_LONG = 1 << 10  # NumPy adds along leading axes one by one, so longer sums are done in float64


def unit_length(x: Any, axis: int) -> Any:
    """Return `x` over its Euclidean length along `axis`. A vector of zeros stays as it is."""
    return x / np.sqrt(np.clip(np.sum(x * x, axis, keepdims=True), 1e-12, None))


class _Population(NamedTuple):
    """The values that share a mean: along `axes`, where `mask` is true, and perhaps everywhere."""

    axes: tuple[int, ...]
    mask: NDArray | None = None
    across_replicas: bool = False

    def _combined(self, totals: list[Any]) -> list[Any]:
        replica = REPLICA.get() if self.across_replicas else None
        # As float64, which is never narrowed on the way.
        with setting(TRACER, None):
            return replica.all_reduce("sum", [*map(np.float64, totals)]) if replica else totals

    def count(self, shape: tuple[int, ...]) -> Any:
        if self.mask is None:
            return self._combined([math.prod(shape[axis] for axis in self.axes)])[0]
        return self._combined([np.broadcast_to(self.mask, shape).sum(self.axes, keepdims=True)])[0]

    def means(self, count: Any, *arrays: NDArray) -> list[NDArray]:
        dtype = np.float64 if np.max(count) > _LONG and 0 in self.axes else None
        totals = self._combined([x.sum(self.axes, dtype, keepdims=True) for x in arrays])
        return [(total / np.maximum(count, 1)).astype(arrays[0].dtype) for total in totals]

    def within(self, x: NDArray) -> NDArray:
        return x if self.mask is None else np.where(self.mask, x, 0)

    def moments(self, x: NDArray) -> tuple[NDArray, NDArray, Any]:
        count = self.count(x.shape)
        (mean,) = self.means(count, self.within(x))
        (variance,) = self.means(count, np.square(self.within(x - mean)))
        return mean, variance, count


class _Normalization(Layer):
    supports_masking = _needs_floats = _computes_wide = True
    _expected: Any = (None, ...)
    _roles: ClassVar = {"gamma": "ones", "beta": "zeros"}

    def __init__(self, axis: Integers, epsilon: float, center: bool, scale: bool, **options: Any):
        super().__init__(**options)
        self.axis = _arguments.integers("axis", axis, -math.inf)
        self.epsilon = _arguments.number("epsilon", epsilon, "[0, inf)")
        self.center = _arguments.flag("center", center)
        self.scale = _arguments.flag("scale", scale)

    def build(self, input_shape: Nest) -> None:
        self._require_axes(input_shape, self.axis)
        self.axis = tuple(sorted(normalize_axis_tuple(self.axis, len(input_shape))))
        axes = range(len(input_shape))
        self._expected = tuple(
            self._known_length(input_shape, i) if i in self.axis else None for i in axes
        )
        options: dict[str, Any] = {"dtype": self._weight_dtype(), "autocast": False}
        self.gamma = (
            self._add_role("gamma", self._weight_shape(), **options) if self.scale else None
        )
        self.beta = self._add_role("beta", self._weight_shape(), **options) if self.center else None

    def _weight_dtype(self) -> DType:
        return accumulator_of(self.dtype)

    def _weight_shape(self) -> tuple[int, ...]:
        return tuple(self._expected[axis] for axis in self.axis)


class BatchNormalization(_Normalization):
    """Normalises with the batch's mean and variance in training, and otherwise with moving ones.

    The weights are ``gamma``, ``beta``, ``moving_mean`` and ``moving_variance``. They and the
    arithmetic are float32 under a narrow policy. Masked steps do not count. A batch that is empty
    or not finite leaves the moving statistics alone. A frozen layer uses them in training too.

    Parameters
    ----------
    axis
        The axes along which each place has its own statistics.
    momentum
        The share of a moving statistic that a step keeps.
    epsilon
        Added to the variance.
    center, scale
        Whether there is a learned offset ``beta``, and a learned factor ``gamma``.
    renorm, renorm_clipping, renorm_momentum
        Batch renormalisation. The clipping is a dict with any of "rmin", "rmax" and "dmax".
    synchronized
        Take the statistics over all replicas' rows, not each replica's own.
    fused
        Whether the moving variance is the unbiased one, as it is by default for inputs of four or
        five axes without `renorm` or `synchronized`. It changes nothing else.
    **options
        As for `Layer`.

    Raises
    ------
    ValueError
        If renormalisation's settings come without `renorm`, or ``fused=True`` comes with
        `renorm`, `synchronized` or other inputs.
    """

    _roles: ClassVar = _Normalization._roles | {"moving_mean": "zeros", "moving_variance": "ones"}

    def __init__(
        self,
        axis: Integers = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        *,
        renorm: bool = False,
        renorm_clipping: Mapping[str, float] | None = None,
        renorm_momentum: float = 0.99,
        synchronized: bool = False,
        fused: bool | None = None,
        **options: Unpack[BatchNormOptions],
    ) -> None:
        for name in options:
            if name.startswith("moving_") and not name.endswith("_initializer"):
                raise TypeError(f"BatchNormalization does not support {name!r}: leave it out")
        super().__init__(axis, epsilon, center, scale, **options)
        self.momentum = _arguments.number("momentum", momentum, "[0, 1]")
        self.renorm_momentum = _arguments.number("renorm_momentum", renorm_momentum, "[0, 1]")
        self.renorm = _arguments.flag("renorm", renorm)
        self.synchronized = _arguments.flag("synchronized", synchronized)
        self.fused = None if fused is None else _arguments.flag("fused", fused)
        if (renorm_clipping or self.renorm_momentum != 0.99) and not renorm:
            given = "renorm_clipping" if renorm_clipping else "renorm_momentum"
            raise ValueError(f"{given} is not used without renorm: pass renorm=True")
        self.renorm_clipping = {
            _arguments.choice("a key of renorm_clipping", key, ("rmin", "rmax", "dmax")): (
                _arguments.number(key, x, "[0, inf]")
            )
            for key, x in (renorm_clipping or {}).items()
        }
        if fused and (renorm or synchronized):
            raise ValueError("fused=True does not go with renorm or synchronized: leave it out")

    def _weight_shape(self) -> tuple[int, ...]:
        spread = tuple(n if i in self.axis else 1 for i, n in enumerate(self._expected))
        return spread if len(self.axis) > 1 else super()._weight_shape()

    def build(self, input_shape: Nest) -> None:
        super().build(input_shape)
        rank = len(input_shape)
        fusible = rank in (4, 5) and self.axis in ((1,), (rank - 1,))
        if self.fused and not fusible:
            raise ValueError(
                f"fused=True needs 4 or 5 axes with channels first or last, but {self.name!r} "
                f"got shape {input_shape} and axis {self.axis}: leave it out"
            )
        if self.fused is None:
            self.fused = fusible and not (self.renorm or self.synchronized)

        def statistic(name: str, role: str, root: bool = False) -> Any:
            first = getattr(self, f"{role}_initializer")
            return self.add_weight(
                name,
                self._weight_shape(),
                self._weight_dtype(),
                (lambda shape, dtype: np.sqrt(first(shape, dtype))) if root else first,
                autocast=False,
                synchronization="on_read",
                aggregation="mean",
            )

        self.moving_mean = statistic("moving_mean", "moving_mean")
        self.moving_variance = statistic("moving_variance", "moving_variance")
        if self.renorm:
            self.moving_stddev = statistic("moving_stddev", "moving_variance", root=True)
            self.renorm_mean = statistic("renorm_mean", "moving_mean")
            self.renorm_stddev = statistic("renorm_stddev", "moving_variance", root=True)

    def _spread(self, weight: Any) -> Any:
        """Return a weight's value in a shape that broadcasts with the input."""
        return widened(weight).reshape([1 if n is None else n for n in self._expected])

    def _affine(self, dtype: Any) -> tuple[Any, Any]:
        pairs = (self.gamma, np.ones), (self.beta, np.zeros)
        gamma, beta = (made((), dtype) if w is None else self._spread(w) for w, made in pairs)
        return gamma, beta

    def _normalized(
        self,
        x: Any,
        moments: tuple[NDArray, NDArray, Any],
        population: _Population | None,
        gamma: Any,
        beta: Any,
        wide_x: NDArray,
    ) -> NDArray:
        """With a `population`, the `moments` are its own, and the gradient flows through them."""
        mean, variance, count = moments
        inverse, factor = 1 / np.sqrt(variance + self.epsilon), value_of(gamma)
        result = (wide_x - mean) * inverse
        result *= factor
        result += value_of(beta)
        kept = keep(x) if is_live(x) or is_live(gamma) else None

        def standard(g: NDArray) -> list[NDArray]:
            g, values = wide(g, kept)
            return [g, (values - mean) * inverse]

        def of_inputs(g: NDArray) -> Any:
            if population is None:
                return wide(g)[0] * (factor * inverse)
            g, unit = standard(g)
            g = g * factor
            shift, slope = population.means(count, g, g * unit)
            return (g - population.within(shift + unit * slope)) * inverse

        def of_gamma(g: NDArray) -> Any:
            return np.multiply(*standard(g))

        pairs = [(x, of_inputs), (gamma, of_gamma), (beta, lambda g: g)]
        rounded: NDArray = record(in_dtype(result, x.dtype), pairs)
        return rounded

    def _correction(self, mean: NDArray, variance: NDArray) -> tuple[NDArray, NDArray]:
        """Return renormalisation's r and d, through which no gradient flows."""
        usual, limits = self._spread(self.renorm_stddev), self.renorm_clipping
        usual = np.maximum(usual, math.sqrt(self.epsilon))
        r = np.sqrt(variance + self.epsilon) / usual
        d = (mean - self._spread(self.renorm_mean)) / usual
        rmax, dmax = limits.get("rmax", np.inf), limits.get("dmax", np.inf)
        return np.clip(r, limits.get("rmin", 0), rmax), np.clip(d, -dmax, dmax)

    def _update(self, mean: NDArray, variance: NDArray, count: Any) -> None:
        def move(average: Any, value: NDArray, momentum: float) -> None:
            now = average.read_value()
            average.assign(now - (now - value.reshape(now.shape)) * (1 - momentum))

        move(self.moving_mean, mean, self.momentum)
        if self.renorm:
            stddev = np.sqrt(variance + self.epsilon)
            move(self.moving_stddev, stddev, self.momentum)
            move(self.renorm_mean, mean, self.renorm_momentum)
            move(self.renorm_stddev, stddev, self.renorm_momentum)
            self.moving_variance.assign(np.maximum(self.moving_stddev**2 - self.epsilon, 0))
        else:
            bessel = count / np.maximum(count - 1, 1) if self.fused else 1
            move(self.moving_variance, variance * bessel, self.momentum)

    def call(self, inputs: NDArray, training: bool = False, mask: NDArray | None = None) -> NDArray:
        with CASTING_OFF:
            x = widened(value_of(inputs))
            gamma, beta = self._affine(x.dtype)
            if not (training and self.trainable):
                with setting(TRACER, None):
                    moving = self._spread(self.moving_mean), self._spread(self.moving_variance), 0
                return self._normalized(inputs, moving, None, gamma, beta, x)
            if mask is not None:
                mask = self._checked_mask(mask, x.shape[: mask.ndim])
                mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
            axes = tuple(i for i in range(x.ndim) if i not in self.axis)
            population = _Population(axes, mask, self.synchronized)
            moments = mean, variance, count = population.moments(x)
            with setting(TRACER, None):
                correction = self._correction(mean, variance) if self.renorm else None
                # An empty share has no statistics, and one overflow must not spoil them for good.
                if np.all(count) and np.isfinite(variance).all():
                    self._update(mean, variance, count)
            if correction is not None:
                gamma, beta = gamma * correction[0], beta + gamma * correction[1]
            return self._normalized(inputs, moments, population, gamma, beta, x)


class LayerNormalization(_Normalization):
    """Normalises each sample with its own mean and biased variance, in float32.

    Parameters
    ----------
    axis
        The axes over which those are taken. The weights have their lengths.
    epsilon
        Added to the variance.
    center, scale
        Whether there is a learned offset ``beta``, and a learned factor ``gamma``.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        axis: Integers = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        **options: Unpack[LayerNormOptions],
    ) -> None:
        super().__init__(axis, epsilon, center, scale, **options)

    def _weight_dtype(self) -> DType:
        return self.dtype

    def call(self, inputs: NDArray) -> NDArray:
        ends = tuple(range(inputs.ndim - len(self.axis), inputs.ndim))
        x = inputs if self.axis == ends else np.moveaxis(inputs, self.axis, ends)
        with CASTING_OFF:
            y = nn.layer_norm(x, self._weight_shape(), self.gamma, self.beta, self.epsilon)
        y = in_dtype(y, inputs.dtype)
        return y if self.axis == ends else np.moveaxis(y, ends, self.axis)
