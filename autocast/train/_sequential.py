"""`Sequential`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from autocast._numerics.dispatch.operands import ARRAYS, dtype_of
from autocast._numerics.formats import is_floating
from autocast.layers import _shapes
from autocast.layers._calling import as_inputs
from autocast.layers._core import InputLayer
from autocast.layers._layer import Layer
from autocast.layers._notes import with_masks
from autocast.train._model import Model


class Sequential(Model):
    """A model that calls its layers one after another, each in its own policy.

    If the first is an `InputLayer`, or has an ``input_shape``, the weights are made at once.
    """

    __module__ = "autocast.train"

    def __init__(self, layers: Iterable[Layer] | None = None, name: str | None = None) -> None:
        super().__init__(name=name, autocast=False)
        self._layers: list[Layer] = []
        self._extend([layers] if isinstance(layers, Layer) else list(layers or ()))

    def add(self, layer: Layer) -> None:
        """Append a layer, and build it if the input's shape is known."""
        self._extend([layer])

    def _extend(self, layers: list[Layer]) -> None:
        before = vars(self).copy()
        try:
            for layer in layers:
                self._append(layer)
            specs = self._declared or self._input_specs
            if specs is not None and self._layers:
                self._build_for(specs)
        except BaseException:
            self.__dict__ = before
            raise

    def _append(self, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"expected a Layer, got {layer!r:.60}: wrap a function in Lambda")
        layer._require_initialised()
        if not self._layers and self._declared is None and layer._declared is not None:
            self._declared, self._expected = layer._declared, (None, *layer._declared.shape[1:])
        elif isinstance(layer, InputLayer):
            raise ValueError(f"got the InputLayer {layer.name!r} after another layer: put it first")
        if not isinstance(layer, InputLayer):
            self._layers = [*self._layers, layer]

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
        for layer in self._layers:
            outputs = layer(outputs)
        return outputs
