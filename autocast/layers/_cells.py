"""The cells of recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._autodiff.recording import kept_in
from autocast._autodiff.sums import accumulator_of
from autocast._nest import Nest
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF
from autocast.layers import activations
from autocast.layers._calling import as_inputs
from autocast.layers._core import merged, project
from autocast.layers._dropout import checked_rate, dropped, survivors
from autocast.layers._layer import Layer
from autocast.layers._precision import in_dtype, widened
from autocast.layers._random import RandomStream, checked_seed
from autocast.layers._types import ActivationLike, DataFormat, Integers, Padding, RecurrentOptions
from autocast.layers._windows import Windowed
from autocast.nn._convolution import convolve
from autocast.nn._windows import Windows

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Cell(Layer):
    """A cell takes one step: ``output, new_states = cell(inputs, states, training=False)``.

    The inputs are ``(batch, features)``. The states are a list, of which the first is the output.
    The weights are a kernel ``(features, gates * units)``, a recurrent kernel
    ``(units, gates * units)`` and a bias. The recurrent kernel starts orthogonal, and its options
    begin with ``recurrent_``.

    Parameters
    ----------
    units
        The length of each state.
    activation
        A function, or the name of one in `activations`.
    use_bias
        Whether there is a bias.
    dropout, recurrent_dropout
        The shares of the inputs and of the first state that are dropped in training.
    seed
        Makes the draws repeat. By default one is drawn from NumPy's global state.
    **options
        As for `Layer`.
    """

    _needs_floats = True
    _expected: Any = (None, None)
    _roles: ClassVar = {"kernel": "glorot_uniform", "recurrent": "orthogonal", "bias": "zeros"}
    _gates = _state_count = 1
    kernel_size: tuple[int, ...] = ()

    def __init__(
        self,
        units: int,
        activation: ActivationLike = "tanh",
        use_bias: bool = True,
        *,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        super().__init__(**options)
        self.units = _arguments.integer("units", units)
        self.use_bias = _arguments.flag("use_bias", use_bias)
        self.activation, self.seed = activations._get(activation), checked_seed(seed)
        self.dropout = checked_rate("dropout", dropout)
        self.recurrent_dropout = checked_rate("recurrent_dropout", recurrent_dropout)

    @property
    def state_size(self) -> int | list[int]:
        """The length of the state, or of each if there are several."""
        return self.units if self._state_count == 1 else [self.units] * self._state_count

    def build(self, input_shape: Nest) -> None:
        self._expected = (*self._expected[:-1], self._known_length(input_shape, -1))
        width = self._gates * self.units
        self.kernel = self._add_role("kernel", (*self.kernel_size, input_shape[-1], width))
        shape = *self.kernel_size, self.units, width
        self.recurrent_kernel = self._add_role("recurrent", shape, "recurrent_kernel")
        self.bias: Any = self._add_bias(width) if self.use_bias else None
        self._random = RandomStream(self.seed)

    def _add_bias(self, width: int) -> Any:
        return self._add_role("bias", (width,))

    def _projected(self, x: Any) -> Any:
        """Return what the inputs add to the gates, for all steps at once."""
        return project(x, self.kernel, self.bias)

    def _recurrent_weights(self) -> list[Any]:
        return [self.recurrent_kernel.read_value()]

    def _step(self, x: Any, h: Any, states: list[Any], *weights: Any) -> list[Any]:
        """Return the new states. `x` is projected, and `h` is the first state after dropout."""
        raise NotImplementedError

    def _scan(
        self,
        xs: Any,
        states: list[Any],
        weights: list[Any],
        mask: NDArray | None,
        kept: NDArray | None,
        sequences: bool,
    ) -> Any:
        """Return the outputs and then the last states, stacked along axis 1."""
        outputs = [np.zeros(states[0].shape, xs.dtype)]
        for t, x in enumerate(np.moveaxis(xs, 1, 0)):
            h = states[0] if kept is None else dropped(states[0], kept, self.recurrent_dropout)
            new = self._step(x, h, states, *weights)
            output = new[0]
            if mask is not None and not mask[:, t].all():  # A masked step repeats the last one.
                counts = mask[:, t].reshape(-1, *[1] * (output.ndim - 1))
                output = np.where(counts, output, outputs[-1])
                new = [np.where(counts, a, b) for a, b in zip(new, states, strict=True)]
            states, outputs = new, outputs if sequences else []
            outputs.append(output)
        return np.stack([*outputs[sequences:], *states], 1)

    def _run(
        self, owner: Layer, x: Any, states: Any, mask: Any, training: bool, sequences: bool
    ) -> tuple[Any, list[Any]]:
        """Return the outputs for the steps along axis 1, or the last one's, and the last states.

        The recurrence runs in float32, so rounding errors do not pile up over time, but what the
        backward pass needs is kept narrow. Each dropout mask serves all steps.
        """
        rng = self._random.next() if training and (self.dropout or self.recurrent_dropout) else None
        if rng and self.dropout:
            x = dropped(x, survivors(rng, (len(x), 1, *x.shape[2:]), self.dropout), self.dropout)
        if mask is not None:  # Padding may hold anything.
            x = np.where(mask.reshape(mask.shape + (1,) * (x.ndim - 2)), x, 0)
        xs = self._projected(x)
        shape = len(xs), *xs.shape[2:-1], self.units
        states = self._checked_states(owner, states, shape, accumulator_of(xs.dtype))
        kept = (
            survivors(rng, shape, self.recurrent_dropout)
            if rng and self.recurrent_dropout
            else None
        )
        weights = [
            w if w is None or getattr(w, "_is_quantized", False) else widened(w)
            for w in self._recurrent_weights()
        ]
        with CASTING_OFF, kept_in(xs.dtype):
            stacked = self._scan(widened(xs), states, weights, mask, kept, sequences)
        stacked = in_dtype(stacked, xs.dtype)
        count = self._state_count
        outputs = stacked[:, :-count] if sequences else stacked[:, 0]
        return outputs, [stacked[:, i] for i in range(-count, 0)]

    def _checked_states(self, owner: Layer, states: Any, shape: Any, dtype: Any) -> list[Any]:
        if states is None:
            return [np.zeros(shape, dtype)] * self._state_count
        states = as_inputs(states)
        states = states if isinstance(states, list | tuple) else [states]
        if len(states) != self._state_count:
            raise ValueError(
                f"layer {owner.name!r} expects {self._state_count} states of shape {shape}, got "
                f"{len(states)}: pass a list like the one that return_state gives"
            )
        for state in states:
            owner._require_shape(np.shape(state), shape, "states")
        return [in_dtype(state, dtype) for state in states]

    def call(
        self, inputs: NDArray, states: Sequence[npt.ArrayLike], training: bool = False
    ) -> tuple[NDArray, list[NDArray]]:
        return self._run(self, inputs[:, None], states, None, training, sequences=False)


class SimpleRNNCell(Cell):
    """``h = activation(x @ kernel + h @ recurrent_kernel + bias)``."""

    def _step(self, x: Any, h: Any, states: list[Any], *weights: Any) -> list[Any]:
        return [self.activation(x + h @ weights[0])]


class _GatedCell(Cell):
    def __init__(
        self,
        units: int,
        activation: ActivationLike,
        recurrent_activation: ActivationLike,
        use_bias: bool,
        **options: Any,
    ) -> None:
        super().__init__(units, activation, use_bias, **options)
        self.recurrent_activation = activations._get(recurrent_activation)

    def _parts(self, gates: Any) -> list[Any]:
        return [gates[..., i : i + self.units] for i in range(0, gates.shape[-1], self.units)]


class GRUCell(_GatedCell):
    """The gates are update, reset and candidate. The first two use `recurrent_activation`.

    With `reset_after`, the reset gate scales the state's product, which has a second row of bias.
    Otherwise it scales the state.
    """

    _gates = 3

    def __init__(
        self,
        units: int,
        activation: ActivationLike = "tanh",
        recurrent_activation: ActivationLike = "sigmoid",
        use_bias: bool = True,
        *,
        reset_after: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        noise = {"dropout": dropout, "recurrent_dropout": recurrent_dropout, "seed": seed}
        super().__init__(units, activation, recurrent_activation, use_bias, **noise, **options)
        self.reset_after = _arguments.flag("reset_after", reset_after)

    def _add_bias(self, width: int) -> Any:
        return self._add_role("bias", (2, width) if self.reset_after else (width,))

    def _projected(self, x: Any) -> Any:
        has_rows = self.reset_after and self.use_bias
        return project(x, self.kernel, self.bias.read_value()[0] if has_rows else self.bias)

    def _recurrent_weights(self) -> list[Any]:
        kernel = self.recurrent_kernel.read_value()
        if self.reset_after:
            return [kernel, self.bias.read_value()[1] if self.use_bias else None]
        return [kernel[:, : -self.units], kernel[:, -self.units :]]

    def _step(self, x: Any, h: Any, states: list[Any], *weights: Any) -> list[Any]:
        own = self._parts(project(h, *weights) if self.reset_after else h @ weights[0])
        *gates, candidate = self._parts(x)
        update, reset = (self.recurrent_activation(a + b) for a, b in zip(gates, own, strict=False))
        recalled = reset * own[2] if self.reset_after else (reset * h) @ weights[1]
        return [update * states[0] + (1 - update) * self.activation(candidate + recalled)]


class LSTMCell(_GatedCell):
    """The gates are input, forget, candidate and output, and the states are ``[h, c]``.

    All but the candidate use `recurrent_activation`. With `unit_forget_bias`, the forget gate's
    bias starts at one.
    """

    _gates, _state_count = 4, 2

    def __init__(
        self,
        units: int,
        activation: ActivationLike = "tanh",
        recurrent_activation: ActivationLike = "sigmoid",
        use_bias: bool = True,
        *,
        unit_forget_bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        noise = {"dropout": dropout, "recurrent_dropout": recurrent_dropout, "seed": seed}
        super().__init__(units, activation, recurrent_activation, use_bias, **noise, **options)
        self.unit_forget_bias = _arguments.flag("unit_forget_bias", unit_forget_bias)

    def _add_bias(self, width: int) -> Any:
        bias = super()._add_bias(width)
        if self.unit_forget_bias:
            bias[self.units : 2 * self.units] = 1
        return bias

    def _recurred(self, h: Any, kernel: Any) -> Any:
        return h @ kernel

    def _step(self, x: Any, h: Any, states: list[Any], *weights: Any) -> list[Any]:
        admit, forget, candidate, output = self._parts(x + self._recurred(h, *weights))
        gate = self.recurrent_activation
        c = gate(forget) * states[1] + gate(admit) * self.activation(candidate)
        return [gate(output) * self.activation(c), c]


class ConvLSTM2DCell(LSTMCell, Windowed):
    """An LSTM whose products are convolutions. The state's always has "same" padding."""

    rank = 2

    def __init__(
        self,
        filters: int,
        kernel_size: Integers,
        strides: Integers = 1,
        padding: Padding = "valid",
        data_format: DataFormat = None,
        dilation_rate: Integers = 1,
        activation: ActivationLike = "tanh",
        recurrent_activation: ActivationLike = "hard_sigmoid",
        use_bias: bool = True,
        **options: Any,
    ) -> None:
        filters = _arguments.integer("filters", filters)
        options["data_format"] = data_format
        super().__init__(filters, activation, recurrent_activation, use_bias, **options)
        self.kernel_size = self._sides("kernel_size", kernel_size)
        self._set_windows(self.kernel_size, strides, dilation_rate, padding, ("valid", "same"))

    def _projected(self, x: Any) -> Any:
        gates = convolve(merged(x, 2), self.kernel, None, windows=self._windows)
        gates = gates.reshape(*x.shape[:2], *gates.shape[1:])
        return gates if self.bias is None else gates + self.bias

    def _recurred(self, h: Any, kernel: Any) -> Any:
        return convolve(h, kernel, None, windows=Windows(self.kernel_size, (1, 1), (1, 1), "same"))
