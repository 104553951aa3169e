"""Recurrent layers, which run a cell over axis 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from autocast import _arguments, _nest
from autocast._autodiff.gradients import stop_gradient
from autocast._context import OBSERVER, is_repeating, recalled
from autocast._nest import Nest
from autocast.distribute._strategies import get_strategy
from autocast.layers import _cells, _shapes
from autocast.layers._layer import Layer
from autocast.layers._types import (
    ActivationLike,
    DataFormat,
    Integers,
    LayerOptions,
    Padding,
    RecurrentOptions,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


_LAYER_OPTIONS = LayerOptions.__optional_keys__


class Recurrent(Layer):
    """Call it as ``layer(x, mask=None, training=False, initial_state=None)``.

    `x` may also be a list of the sequence and the initial states, which are by default zeros. A
    masked step keeps the states and repeats the last output. Within a call, the gates and the
    states stay in float32, and each dropout mask serves all steps. The weights belong to the
    layer's ``cell``.

    Parameters
    ----------
    return_sequences
        Return every step's output, not only the last one's.
    return_state
        Return a list of the output and the last states.
    go_backwards
        Read the steps from last to first. The outputs, and their mask, come in that order too.
    stateful
        Start each call from the last one's `states`, until `reset_states`. A call on several
        replicas is then a ValueError.
    unroll
        Makes no difference: the steps are always unrolled.
    **options
        As for `Layer`.
    """

    _needs_floats = True
    _cell_class: type[_cells.Cell]

    def __init__(
        self,
        *args: Any,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**{name: options.pop(name) for name in options.keys() & _LAYER_OPTIONS})
        options |= {"trainable": self.trainable, "name": self.name, "dtype": self.dtype_policy}
        try:
            self.cell = self._cell_class(*args, **options)
        except TypeError as error:
            raise TypeError(
                str(error).replace(self._cell_class.__name__, type(self).__name__)
            ) from None
        self.return_sequences = _arguments.flag("return_sequences", return_sequences)
        self.return_state = _arguments.flag("return_state", return_state)
        self.go_backwards = _arguments.flag("go_backwards", go_backwards)
        self.stateful = _arguments.flag("stateful", stateful)
        self.states: Any = None

    def __getattr__(self, name: str) -> Any:
        """Settings such as `units` and `activation` are the cell's."""
        if name.startswith("_") or name == "cell":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.cell, name)

    def _has_used(self, name: str) -> bool:
        is_cells = name in getattr(vars(self).get("cell"), "__dict__", ()) and name not in vars(
            self
        )
        return is_cells and self._is_set_up()

    @property
    def _expected(self) -> _shapes.Pattern:  # type: ignore[override]
        return None, *self.cell._expected

    def _check_input_shapes(self, shapes: Any) -> None:
        shape = sequence_shape(shapes)
        super()._check_input_shapes(shape)
        self.cell._check_input_shapes((shape[0], *shape[2:]))

    def build(self, input_shape: Nest) -> None:
        shape = sequence_shape(input_shape)
        self.cell.build((shape[0], *shape[2:]))

    def reset_states(self, states: Sequence[npt.ArrayLike] | npt.ArrayLike | None = None) -> None:
        """Set the states from which a stateful layer's next call starts.

        Parameters
        ----------
        states
            A list like the one that `return_state` gives. The default is zeros.

        Raises
        ------
        ValueError
            If the layer is not stateful.
        """
        if not self.stateful:
            raise ValueError(f"layer {self.name!r} keeps no states: make it with stateful=True")
        if not is_repeating():
            self.states = _nest.map_leaves(lambda x: x if x is None else np.copy(x), states)

    def call(
        self,
        inputs: Nest,
        mask: Nest = None,
        training: bool = False,
        initial_state: Sequence[npt.ArrayLike] | npt.ArrayLike | None = None,
    ) -> Nest:
        inputs, initial_state = sequence_and_states(inputs, initial_state)
        keeps_states = self.stateful and _shapes.TRIAL.get() is None
        if keeps_states and get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                f"layer {self.name!r} cannot be stateful on several replicas: carry the states "
                "yourself, with return_state and initial_state"
            )
        if (mask := _nest.leaves(mask)[0]) is not None:
            mask = self._checked_mask(mask, inputs.shape[:2])
        if self.go_backwards:
            inputs, mask = inputs[:, ::-1], None if mask is None else mask[:, ::-1]
        first = initial_state
        if keeps_states and first is None:
            first = recalled(id(self), lambda: self.states)
        outputs, states = self.cell._run(self, inputs, first, mask, training, self.return_sequences)
        if keeps_states and OBSERVER.get() is None:
            self.reset_states(stop_gradient(states))
        return [outputs, *states] if self.return_state else outputs

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        if (mask := _nest.leaves(mask)[0]) is None or not self.return_sequences:
            return None
        return mask[:, ::-1] if self.go_backwards else mask


def sequence_and_states(inputs: Any, initial_state: Any) -> tuple[Any, Any]:
    """The inputs may be a list of the sequence and the initial states."""
    if not isinstance(inputs, list | tuple):
        return inputs, initial_state
    if initial_state is not None:
        raise ValueError("got initial states in the inputs and as initial_state: give one")
    return inputs[0], inputs[1:] or None


def sequence_shape(shapes: Any) -> Any:
    return shapes[0] if shapes and isinstance(shapes[0], tuple) else shapes


class SimpleRNN(Recurrent):
    """Runs a `SimpleRNNCell` over ``(batch, steps, features)``.

    The arguments up to `seed` are described there.
    """

    _cell_class = _cells.SimpleRNNCell

    def __init__(
        self,
        units: int,
        activation: ActivationLike = "tanh",
        use_bias: bool = True,
        *,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        super().__init__(
            units,
            activation,
            use_bias,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            seed=seed,
            return_sequences=return_sequences,
            return_state=return_state,
            go_backwards=go_backwards,
            stateful=stateful,
            unroll=unroll,
            **options,
        )


class GRU(Recurrent):
    """Runs a `GRUCell` over ``(batch, steps, features)``.

    The arguments up to `seed` are described there.
    """

    _cell_class = _cells.GRUCell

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
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        super().__init__(
            units,
            activation,
            recurrent_activation,
            use_bias,
            reset_after=reset_after,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            seed=seed,
            return_sequences=return_sequences,
            return_state=return_state,
            go_backwards=go_backwards,
            stateful=stateful,
            unroll=unroll,
            **options,
        )


class LSTM(Recurrent):
    """Runs an `LSTMCell` over ``(batch, steps, features)``.

    The arguments up to `seed` are described there.
    """

    _cell_class = _cells.LSTMCell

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
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        super().__init__(
            units,
            activation,
            recurrent_activation,
            use_bias,
            unit_forget_bias=unit_forget_bias,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            seed=seed,
            return_sequences=return_sequences,
            return_state=return_state,
            go_backwards=go_backwards,
            stateful=stateful,
            unroll=unroll,
            **options,
        )


class ConvLSTM2D(Recurrent):
    """An LSTM over ``(batch, steps, rows, columns, channels)``, whose products are convolutions.

    The arguments up to `dilation_rate` are those of `Conv2D`, and the others up to `seed` are those
    of `LSTMCell`. The kernels are ``(*kernel_size, channels, 4 * filters)`` and
    ``(*kernel_size, filters, 4 * filters)``. The state's convolution always has "same" padding.
    """

    _cell_class = _cells.ConvLSTM2DCell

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
        *,
        unit_forget_bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        super().__init__(
            filters,
            kernel_size,
            strides,
            padding,
            data_format,
            dilation_rate,
            activation,
            recurrent_activation,
            use_bias,
            unit_forget_bias=unit_forget_bias,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            seed=seed,
            return_sequences=return_sequences,
            return_state=return_state,
            go_backwards=go_backwards,
            stateful=stateful,
            unroll=unroll,
            **options,
        )
