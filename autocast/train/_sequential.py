"""`Sequential`."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.operands import ARRAYS, dtype_of
from autocast._numerics.formats import is_floating
from autocast.layers import _shapes
from autocast.layers._calling import as_inputs
from autocast.layers._core import InputLayer
from autocast.layers._frames import send_outputs
from autocast.layers._layer import Layer
from autocast.layers._notes import with_masks
from autocast.train._model import Model


def _only_moves(layer: Layer) -> bool:
    return layer._moves_values and not layer._needs_exact_inputs


class Sequential(Model):
    """A model that calls its layers one after another, each in its own policy.

    Parameters
    ----------
    layers
        They are added as by `add`. If the first is an `InputLayer`, or has an ``input_shape``, the
        weights are made at once.
    """

    __module__ = "autocast.train"

    def __init__(self, layers: Iterable[Layer] | None = None, name: str | None = None) -> None:
        super().__init__(name=name, autocast=False)
        self._layers: list[Layer] = []
        self._last_outputs: list[Any] = []  # in each trial of the last build, as specs
        self._extend([layers] if isinstance(layers, Layer) else list(layers or ()))

    def add(self, layer: Layer) -> None:
        """Append a layer, and build it if the input's shape is known.

        Raises
        ------
        TypeError
            If it is no `Layer`.
        ValueError
            If it is an `InputLayer` after another layer, or cannot take the last one's output. The
            model is then left as it was.
        """
        self._extend([layer])

    def _extend(self, layers: list[Layer]) -> None:
        before, count = vars(self).copy(), len(self._layers)
        try:
            for layer in layers:
                self._append(layer)
            specs = self._declared or self._input_specs
            if specs is not None and self._layers and not self._build_end(self._layers[count:]):
                self._build_for(specs)
        except BaseException:
            self.__dict__ = before
            del self._layers[count:]
            raise

    def _build_for(self, specs: Any) -> None:
        self._build_once(specs)
        self._last_outputs = []
        with contextlib.suppress(_shapes.NotAdapted):
            self._last_outputs = [run[id(self)] for run in _shapes.trials(self, specs)]
        self._input_specs = specs

    def _build_end(self, layers: list[Layer]) -> bool:
        """Build new layers without running those before them, and return whether that worked."""
        outputs = self._last_outputs
        if not outputs or None in _nest.leaves(outputs) or type(self).call is not Sequential.call:
            return False
        try:
            for layer in layers:
                outputs = [_shapes.trials(layer, specs)[0][id(layer)] for specs in outputs]
        except ValueError:  # A run of the whole model can try other lengths, or else explain.
            return False
        self._last_outputs = outputs
        return True

    def _append(self, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"expected a Layer, got {layer!r:.60}: wrap a function in Lambda")
        layer._require_initialised()
        if not self._layers and self._declared is None and layer._declared is not None:
            self._declared, self._expected = layer._declared, (None, *layer._declared.shape[1:])
        elif isinstance(layer, InputLayer):
            raise ValueError(f"got the InputLayer {layer.name!r} after another layer: put it first")
        if not isinstance(layer, InputLayer):
            self._layers.append(layer)

    @property
    def _moves_values(self) -> bool:  # type: ignore[override]
        return all(map(_only_moves, self._layers))

    def _receivers(self) -> list[Layer | None]:
        """Return for each layer the first after it that does more than move values, or None."""
        found: list[Layer | None] = [None] if self._layers else []
        for layer in self._layers[:0:-1]:
            found.append(found[-1] if _only_moves(layer) else layer)
        return found[::-1]

    def _takes_one_array(self) -> bool:
        return any(layer._expected is not None for layer in (self, *self._layers[:1]))

    @property
    def input_shape(self) -> Any:
        """The shape of a replica's batch, as declared or else as first seen."""
        self._require_built("tell its input's shape")
        return _shapes.shapes_in(self._declared or self._input_specs)

    @property
    def output_shape(self) -> Any:
        """The shape of the output for `input_shape`. This runs the model on zeros."""
        self._require_built("tell its output's shape")
        specs = _shapes.output_specs(self, self._declared or self._input_specs)
        return _shapes.shapes_in(specs[id(self)])

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs, declared = as_inputs(inputs), self._declared
        if declared is not None and isinstance(inputs, ARRAYS):
            if inputs.ndim == 1 and declared.shape[1:] == (1,):
                inputs = inputs[:, None]
            # Pixels would wrap around in arithmetic. Wider integers may be ids, and stay exact.
            dtype = dtype_of(inputs)
            if dtype.kind in "biu" and dtype.itemsize <= 2 and is_floating(declared.dtype):
                inputs = inputs.astype(np.float32)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        outputs = with_masks(inputs, mask)
        for layer, receiver in zip(self._layers, self._receivers(), strict=True):
            send_outputs(self, receiver)
            outputs = layer(outputs)
        send_outputs(self, self)
        return outputs
