"""Functions ``(shape, dtype)`` that give a weight its first value. Layers also take their names.

Calling one returns an array of that shape, by default in float32. A random one draws from NumPy's
global state, so that `np.random.seed` makes a run repeat. With a `seed`, each call gives the same.
An argument that is out of range, or not finite, is a ValueError.
"""

from __future__ import annotations  # This keeps np.random from being imported.

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.formats import NDArray
from autocast._variables.values import initial_array
from autocast.layers._random import checked_seed, seed_or_draw

__all__ = [
    "Constant",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Identity",
    "LecunNormal",
    "LecunUniform",
    "Ones",
    "Orthogonal",
    "RandomNormal",
    "RandomUniform",
    "TruncatedNormal",
    "VarianceScaling",
    "Zeros",
]

_Shape = tuple[int, ...]
# This is the deviation of a standard normal variable within (-2, 2).
_TRUNCATED_STDDEV = 0.87962566103423978


class _Initializer:
    def __call__(self, shape: Sequence[int], dtype: npt.DTypeLike | None = None) -> NDArray:
        values = self._values(tuple(shape))
        array = initial_array(values, "float32" if dtype is None else dtype, "an initial value")
        return wrap(array)  # type: ignore[no-any-return]

    def _values(self, shape: _Shape) -> NDArray:
        raise NotImplementedError


class Constant(_Initializer):
    """`value` everywhere: a number, or an array that broadcasts to the shape."""

    def __init__(self, value: npt.ArrayLike = 0) -> None:
        self.value = value

    def _values(self, shape: _Shape) -> NDArray:
        return np.broadcast_to(self.value, shape).copy()


class Zeros(Constant):
    """All zeros."""

    def __init__(self) -> None:
        super().__init__(0)


class Ones(Constant):
    """All ones."""

    def __init__(self) -> None:
        super().__init__(1)


class Identity(_Initializer):
    """`gain` on the diagonal of a matrix, and zeros elsewhere. Another rank is a ValueError."""

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = _arguments.number("gain", gain)

    def _values(self, shape: _Shape) -> NDArray:
        if len(shape) != 2:
            raise ValueError(f"Identity makes a matrix, got shape {shape}: use another initializer")
        return self.gain * np.eye(*shape)


class _Random(_Initializer):
    def __init__(self, seed: int | None) -> None:
        self.seed = checked_seed(seed)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(seed_or_draw(self.seed))

    def _truncated(self, shape: _Shape) -> NDArray:
        rng = self._rng()
        values = rng.standard_normal(shape)
        while (outside := abs(values) >= 2).any():
            values[outside] = rng.standard_normal(outside.sum())
        return values


class RandomUniform(_Random):
    """Uniform values from `minval` up to `maxval`."""

    def __init__(self, minval: float = -0.05, maxval: float = 0.05, seed: int | None = None):
        super().__init__(seed)
        self.minval = _arguments.number("minval", minval)
        self.maxval = _arguments.number("maxval", maxval, f"[{self.minval}, inf)")

    def _values(self, shape: _Shape) -> NDArray:
        return self._rng().uniform(self.minval, self.maxval, shape)


class RandomNormal(_Random):
    """Normal values, with this `mean` and the standard deviation `stddev`."""

    def __init__(self, mean: float = 0.0, stddev: float = 0.05, seed: int | None = None) -> None:
        super().__init__(seed)
        self.mean = _arguments.number("mean", mean)
        self.stddev = _arguments.number("stddev", stddev, "[0, inf)")

    def _values(self, shape: _Shape) -> NDArray:
        return self._rng().normal(self.mean, self.stddev, shape)


class TruncatedNormal(RandomNormal):
    """As `RandomNormal`, with what lies beyond two deviations drawn again."""

    def _values(self, shape: _Shape) -> NDArray:
        return self.mean + self.stddev * self._truncated(shape)


class Orthogonal(_Random):
    """Orthonormal rows or columns times `gain`, with all axes but the last taken as one.

    A shape with fewer than two axes is a ValueError.
    """

    def __init__(self, gain: float = 1.0, seed: int | None = None) -> None:
        super().__init__(seed)
        self.gain = _arguments.number("gain", gain)

    def _values(self, shape: _Shape) -> NDArray:
        if len(shape) < 2:
            raise ValueError(
                f"Orthogonal needs two axes, got shape {shape}: use another initializer"
            )
        sides = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(self._rng().standard_normal((max(sides), min(sides))))
        q *= self.gain * np.sign(np.diagonal(r))
        return (q if sides[0] >= sides[1] else q.T).reshape(shape)


class VarianceScaling(_Random):
    """Values of mean 0 and variance ``scale / n``.

    Parameters
    ----------
    scale
        A positive number.
    mode
        Whether n counts a kernel's inputs, its outputs, or their mean. Those are its last two axes,
        each times all the axes before them.
    distribution
        "normal" is "truncated_normal", which is cut off at two deviations and then scaled back up.
    seed
        Makes each call give the same.
    """

    def __init__(
        self,
        scale: float = 1.0,
        mode: Literal["fan_in", "fan_out", "fan_avg"] = "fan_in",
        distribution: Literal[
            "truncated_normal", "normal", "untruncated_normal", "uniform"
        ] = "truncated_normal",
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        self.scale = _arguments.number("scale", scale, "(0, inf)")
        self.mode = _arguments.choice("mode", mode, ("fan_in", "fan_out", "fan_avg"))
        kinds = ("truncated_normal", "normal", "untruncated_normal", "uniform")
        self.distribution = _arguments.choice("distribution", distribution, kinds)

    def _values(self, shape: _Shape) -> NDArray:
        inputs, outputs = (math.prod(shape[:-2]) * n for n in (shape * 2 or (1, 1))[-2:])
        fans = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
        stddev = math.sqrt(self.scale / max(1, fans[self.mode]))
        if self.distribution == "uniform":
            return self._rng().uniform(-1, 1, shape) * (stddev * math.sqrt(3))
        if self.distribution == "untruncated_normal":
            return self._rng().normal(0, stddev, shape)
        return self._truncated(shape) * (stddev / _TRUNCATED_STDDEV)


class _Preset(VarianceScaling):
    _settings: tuple[float, Any, Any]

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(*self._settings, seed)


class GlorotNormal(_Preset):
    """Truncated normal values of variance ``2 / (inputs + outputs)``."""

    _settings = 1.0, "fan_avg", "truncated_normal"


class GlorotUniform(_Preset):
    """Uniform values of variance ``2 / (inputs + outputs)``."""

    _settings = 1.0, "fan_avg", "uniform"


class HeNormal(_Preset):
    """Truncated normal values of variance ``2 / inputs``."""

    _settings = 2.0, "fan_in", "truncated_normal"


class HeUniform(_Preset):
    """Uniform values of variance ``2 / inputs``."""

    _settings = 2.0, "fan_in", "uniform"


class LecunNormal(_Preset):
    """Truncated normal values of variance ``1 / inputs``."""

    _settings = 1.0, "fan_in", "truncated_normal"


class LecunUniform(_Preset):
    """Uniform values of variance ``1 / inputs``."""

    _settings = 1.0, "fan_in", "uniform"


_BY_NAME = {_arguments.snake_case(name): globals()[name] for name in __all__}
_BY_NAME |= {"zero": Zeros, "one": Ones, "uniform": RandomUniform, "normal": RandomNormal}


def _get(identifier: Any) -> Callable[..., Any]:
    return _arguments.function("initializer", identifier, _BY_NAME)  # type: ignore[no-any-return]
