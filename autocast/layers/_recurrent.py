"""Recurrent layers, which run a cell over axis 1."""

import inspect
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._autodiff.gradients import stop_gradient
from autocast._context import OBSERVER
from autocast.distribute._strategies import get_strategy
from autocast.layers import _cells, _shapes
from autocast.layers._layer import Layer

_LAYER_OPTIONS = set(inspect.signature(Layer.__init__).parameters) - {"self", "options"} | {
    "weights"
}


class Recurrent(Layer):
    """Takes the arguments of its `cell`, and these.

    Parameters
    ----------
    return_sequences
        Return every step's output, not only the last one's.
    return_state
        Return a list of the output and the last states.
    go_backwards
        Read the steps from last to first. The outputs, and their mask, come in that order too.
    stateful
        Start each call from the last one's `states`, until `reset_states`.
    unroll
        Makes no difference: the steps are always unrolled.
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
        super().__init__(**{name: options.pop(name) for name in _LAYER_OPTIONS & options.keys()})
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

    def build(self, input_shape: Any) -> None:
        shape = sequence_shape(input_shape)
        self.cell.build((shape[0], *shape[2:]))

    def reset_states(self, states: Any = None) -> None:
        """Have a stateful layer's next call start from `states`, or from zeros."""
        if not self.stateful:
            raise ValueError(f"layer {self.name!r} keeps no states: make it with stateful=True")
        self.states = _nest.map_leaves(lambda x: x if x is None else np.copy(x), states)

    def call(
        self, inputs: Any, mask: Any = None, training: bool = False, initial_state: Any = None
    ) -> Any:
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
        first = self.states if keeps_states and initial_state is None else initial_state
        outputs, states = self.cell._run(self, inputs, first, mask, training, self.return_sequences)
        if keeps_states and OBSERVER.get() is None:
            self.reset_states(stop_gradient(states))
        return [outputs, *states] if self.return_state else outputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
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
    """``SimpleRNN(units, ...)`` on ``(batch, steps, features)``. See `SimpleRNNCell` for more."""

    _cell_class = _cells.SimpleRNNCell


class GRU(Recurrent):
    """``GRU(units, ...)`` on ``(batch, steps, features)``. See `GRUCell` for its arguments."""

    _cell_class = _cells.GRUCell


class LSTM(Recurrent):
    """``LSTM(units, ...)`` on ``(batch, steps, features)``. See `LSTMCell` for its arguments."""

    _cell_class = _cells.LSTMCell


class ConvLSTM2D(Recurrent):
    """``ConvLSTM2D(filters, kernel_size, ...)`` on ``(batch, steps, rows, columns, channels)``."""

    _cell_class = _cells.ConvLSTM2DCell
