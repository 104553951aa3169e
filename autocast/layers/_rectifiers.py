"""Activations that are layers, because they have settings or weights."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from autocast._arguments import integers, number
from autocast._nest import Nest
from autocast._numerics.formats import NDArray
from autocast.layers import activations
from autocast.layers._layer import Layer
from autocast.layers._notes import mask_of, note
from autocast.layers._precision import in_float32
from autocast.layers._types import Integers, LayerOptions, PReLUOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


_MASKED_LOGIT = -1e9  # With -inf, a loss would multiply it by a target of zero and get NaN.


class _Elementwise(Layer):
    supports_masking = _needs_floats = _computes_wide = True
    _expected: Any = (...,)


class ELU(_Elementwise):
    """`x` above zero, and ``alpha * (exp(x) - 1)`` below.

    Parameters
    ----------
    alpha
        How far below zero the output can go.
    **options
        As for `Layer`.
    """

    def __init__(self, alpha: float = 1.0, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.alpha = number("alpha", alpha)

    def call(self, inputs: NDArray) -> NDArray:
        return activations.elu(inputs, self.alpha)


class LeakyReLU(_Elementwise):
    """`x` above zero, and ``alpha * x`` below.

    Parameters
    ----------
    alpha
        The slope. As in Keras, its default differs from that of `activations.leaky_relu`.
    **options
        As for `Layer`.
    """

    def __init__(self, alpha: float = 0.3, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.alpha = number("alpha", alpha)

    def call(self, inputs: NDArray) -> NDArray:
        return activations.relu(inputs, self.alpha)


class ReLU(_Elementwise):
    """`x` above `threshold`, at most `max_value`; below, ``negative_slope * (x - threshold)``.

    Parameters
    ----------
    max_value, negative_slope, threshold
        None of them may be negative. By default there is no maximum.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        max_value: float | None = None,
        negative_slope: float = 0.0,
        threshold: float = 0.0,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.max_value = None if max_value is None else number("max_value", max_value, "[0, inf]")
        self.negative_slope = number("negative_slope", negative_slope, "[0, inf)")
        self.threshold = number("threshold", threshold, "[0, inf)")

    def call(self, inputs: NDArray) -> NDArray:
        return activations.relu(inputs, self.negative_slope, self.max_value, self.threshold)


class ThresholdedReLU(_Elementwise):
    """`x` above `theta`, and otherwise zero.

    Parameters
    ----------
    theta
        It may not be negative.
    **options
        As for `Layer`.
    """

    def __init__(self, theta: float = 1.0, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.theta = number("theta", theta, "[0, inf)")

    def call(self, inputs: NDArray) -> NDArray:
        return activations.relu(inputs, threshold=self.theta)


@in_float32
def _leaky(x: Any, alpha: Any) -> Any:
    return activations.relu(x) - alpha * activations.relu(-x)


class PReLU(_Elementwise):
    """As `LeakyReLU`, with a learned slope for each value of a sample.

    The slopes start at zero, and their options begin with ``alpha_``.

    Parameters
    ----------
    shared_axes
        Axes along which values share a slope, counted from 1.
    **options
        As for `Layer`.
    """

    _expected: Any = (None, ...)
    _roles: ClassVar = {"alpha": "zeros"}

    def __init__(
        self, *, shared_axes: Integers | None = None, **options: Unpack[PReLUOptions]
    ) -> None:
        super().__init__(**options)
        self.shared_axes = () if shared_axes is None else integers("shared_axes", shared_axes)

    def build(self, input_shape: Nest) -> None:
        self._require_shape(input_shape, (*[None] * (max(self.shared_axes, default=0) + 1), ...))
        free = 0, *self.shared_axes
        axes = range(len(input_shape))
        self._expected = tuple(
            None if i in free else self._known_length(input_shape, i) for i in axes
        )
        self.alpha = self._add_role("alpha", [1 if n is None else n for n in self._expected[1:]])

    def call(self, inputs: NDArray) -> NDArray:
        return _leaky(inputs, self.alpha)


class Softmax(_Elementwise):
    """A softmax, in float32.

    In ``layer(x, mask=mask)``, only the places where `mask` is true count, and it must broadcast to
    `x`. A mask that came with `x` lines up with its leading axes. If no place counts, all do.

    Parameters
    ----------
    axis
        The axes over which the outputs sum to one.
    **options
        As for `Layer`.
    """

    def __init__(self, axis: Integers = -1, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.axis = integers("axis", axis, -math.inf)

    def call(self, inputs: NDArray, mask: NDArray | None = None) -> NDArray:
        self._require_axes(inputs.shape, self.axis)
        # The inputs' own mask goes with their leading axes.
        if mask is not None and mask is mask_of(inputs):
            is_across = any(axis % inputs.ndim < mask.ndim for axis in self.axis)
            mask = mask[(..., *[None] * (inputs.ndim - mask.ndim))] if is_across else None
        if mask is None:
            return activations.softmax(inputs, self.axis)
        mask = self._checked_mask(mask, inputs.shape, broadcasts=True)
        result = activations._masked_softmax(inputs, self.axis, mask)
        if activations._is_last(self.axis, inputs):
            note(result, logits=(activations.softmax, np.where(mask, inputs, _MASKED_LOGIT)))
        return result

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        return mask_of(inputs)
