"""`Bidirectional`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._nest import Nest
from autocast.layers import _shapes
from autocast.layers._layer import Layer
from autocast.layers._precision import in_float32
from autocast.layers._recurrent import Recurrent, sequence_and_states, sequence_shape
from autocast.layers._types import OptionsBesideWeights

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The backward copy's seed is the layer's with these bits flipped. One more than the layer's would
# often be the next layer's.
_BACKWARD_BITS = 0x5555_5555_5555_5555


@in_float32
def _average(a: Any, b: Any) -> Any:
    return (a + b) / 2


_MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "concat": lambda a, b: np.concatenate([a, b], -1),
    "sum": operator.add,
    "mul": operator.mul,
    "ave": _average,
}


def _copy_of(layer: Recurrent, direction: str) -> Recurrent:
    found = copy.deepcopy(layer, {id(layer._strategy): layer._strategy})
    found._name = found.cell._name = f"{direction}_{layer.name}"
    return found


def _reversed_copy_of(layer: Recurrent) -> Recurrent:
    found = _copy_of(layer, "backward")
    found.go_backwards = not layer.go_backwards
    if layer.cell.seed is not None:
        found.cell.seed = layer.cell.seed ^ _BACKWARD_BITS
    return found


def _require_recurrent(name: str, layer: object) -> None:
    if not isinstance(layer, Recurrent):
        raise TypeError(
            f"{name} must be a recurrent layer, got {layer!r:.60}: pass one such as LSTM(units)"
        )


def _require_pair(forward: Recurrent, backward: Recurrent, merge_mode: str | None) -> None:
    if forward.go_backwards == backward.go_backwards:
        raise ValueError(
            f"both layers have go_backwards={forward.go_backwards}: make backward_layer with "
            f"go_backwards={not forward.go_backwards}"
        )
    shared = ["return_sequences", "return_state", "stateful"]
    for name in shared if merge_mode in ("concat", None) else [*shared, "units"]:
        if (wanted := getattr(forward, name)) != (given := getattr(backward, name)):
            raise ValueError(
                f"layer has {name}={wanted}, but backward_layer has {given}: give both the same"
            )


class Bidirectional(Layer):
    """Runs a recurrent layer over a sequence in both directions, and merges the two outputs.

    Call it as ``layer(x, initial_state=None, training=False, mask=None)``. It returns the merged
    output, in which a masked step is zero. With ``merge_mode=None`` or ``return_state``, it returns
    a list of the outputs and then the states. In lists of states and of weights, those of
    `forward_layer` come before those of `backward_layer`.

    Parameters
    ----------
    layer
        A `SimpleRNN`, `GRU`, `LSTM` or `ConvLSTM2D` with no weights yet. It is copied, and the
        copies keep its settings and its policy. Each draws its own dropout masks.
    merge_mode
        Join the outputs along the last axis, or take their sum, product or mean. None keeps both.
    backward_layer
        A layer to use in place of the second copy, with the opposite ``go_backwards``.
    weights, **options
        As for `Layer`. ``dtype`` and ``trainable`` are by default those of `layer`.

    Raises
    ------
    TypeError
        If a layer is not recurrent.
    ValueError
        If `layer` has weights, or both layers go the same way. Also if they differ in
        ``return_sequences``, ``return_state`` or ``stateful``, or for an elementwise merge in
        ``units``.

    Examples
    --------
    >>> Bidirectional(autocast.layers.LSTM(4, return_sequences=True))(np.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    def __init__(
        self,
        layer: Recurrent,
        merge_mode: Literal["concat", "sum", "mul", "ave"] | None = "concat",
        weights: Sequence[npt.ArrayLike] | None = None,
        backward_layer: Recurrent | None = None,
        **options: Unpack[OptionsBesideWeights],
    ) -> None:
        _require_recurrent("layer", layer)
        if layer.built or layer._first_weights is not None:
            raise ValueError(
                f"layer {layer.name!r} has weights, with which both directions would start: pass "
                "a new layer, and copy the weights with set_weights"
            )
        options.setdefault("dtype", layer.dtype_policy)
        options.setdefault("trainable", layer.trainable)
        super().__init__(weights=weights, **options)
        self.merge_mode = (
            None if merge_mode is None else _arguments.choice("merge_mode", merge_mode, _MERGES)
        )
        if backward_layer is None:
            backward_layer = _reversed_copy_of(layer)
        _require_recurrent("backward_layer", backward_layer)
        _require_pair(layer, backward_layer, self.merge_mode)
        self.forward_layer, self.backward_layer = _copy_of(layer, "forward"), backward_layer

    @property
    def return_sequences(self) -> bool:
        """That of both directions."""
        return self.forward_layer.return_sequences

    @property
    def return_state(self) -> bool:
        """That of both directions."""
        return self.forward_layer.return_state

    @property
    def stateful(self) -> bool:
        """That of both directions."""
        return self.forward_layer.stateful

    @property
    def _directions(self) -> tuple[Recurrent, Recurrent]:
        return self.forward_layer, self.backward_layer

    @property
    def _expected(self) -> _shapes.Pattern:  # type: ignore[override]
        return self.forward_layer._expected

    def _check_input_shapes(self, shapes: Any) -> None:
        super()._check_input_shapes(sequence_shape(shapes))

    def build(self, input_shape: Nest) -> None:
        for layer in self._directions:
            layer.build(sequence_shape(input_shape))

    def _divided(self, states: Any) -> tuple[Any, Any]:
        """Return the states of each direction."""
        if states is None:
            return None, None
        first, second = (layer.cell._state_count for layer in self._directions)
        count = len(states) if isinstance(states, list | tuple) else 1
        if count != first + second:
            raise ValueError(
                f"layer {self.name!r} expects {first + second} states, got {count}: pass a list of "
                "the forward layer's and then the backward layer's"
            )
        return states[:first], states[first:]

    def reset_states(self, states: Sequence[npt.ArrayLike] | None = None) -> None:
        """Set the states from which a stateful layer's next call starts.

        Parameters
        ----------
        states
            Those of both directions. The default is zeros.

        Raises
        ------
        ValueError
            If the layer is not stateful, or the number of states is wrong.
        """
        for layer, own in zip(self._directions, self._divided(states), strict=True):
            layer.reset_states(own)

    def call(
        self,
        inputs: Nest,
        initial_state: Sequence[npt.ArrayLike] | None = None,
        training: bool = False,
        mask: Nest = None,
    ) -> Nest:
        x, initial_state = sequence_and_states(inputs, initial_state)
        outputs: list[Any] = []
        states: list[Any] = []
        for layer, first in zip(self._directions, self._divided(initial_state), strict=True):
            result = layer(x, mask=mask, training=training, initial_state=first)
            y, *last = result if self.return_state else [result]
            if (counts := layer.compute_mask(x, mask)) is not None:
                y = np.where(counts.reshape(counts.shape + (1,) * (y.ndim - 2)), y, 0)
            outputs.append(y)
            states += last
        if self.return_sequences:
            outputs[1] = outputs[1][:, ::-1]
        if self.merge_mode is not None:
            outputs = [_MERGES[self.merge_mode](*outputs)]
        return outputs + states if self.return_state or self.merge_mode is None else outputs[0]

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        mask = self.forward_layer.compute_mask(inputs, mask)
        return [mask, mask] if mask is not None and self.merge_mode is None else mask
