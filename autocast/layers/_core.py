"""The basic layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import numpy.typing as npt

from autocast import _arguments, _nest
from autocast._autodiff.traced import values_of
from autocast._nest import Nest
from autocast._numerics.formats import FLOAT32, NDArray, as_dtype, is_floating
from autocast.layers import _shapes, activations, regularizers
from autocast.layers._frames import send_outputs
from autocast.layers._input_dtypes import output_dtype
from autocast.layers._layer import Layer
from autocast.layers._notes import mask_of, note, notes_of, with_masks
from autocast.layers._precision import as_value, in_dtype
from autocast.layers._tokens import as_ids
from autocast.layers._types import (
    ActivationLike,
    EmbeddingOptions,
    KernelOptions,
    LayerOptions,
    ShapeLike,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


def project(x: Any, kernel: Any, bias: Any = None) -> Any:
    """Return ``x @ kernel + bias`` as a single product, however many leading axes `x` has."""
    if x.ndim > 2:
        return project(merged(x, x.ndim - 1), kernel, bias).reshape(*x.shape[:-1], kernel.shape[-1])
    return x @ kernel if bias is None else x @ kernel + bias


def merged(x: Any, count: int) -> Any:
    """Return `x` with its first `count` axes as one. Unlike -1, this suits an empty batch."""
    return x.reshape(int(np.prod(x.shape[:count])), *x.shape[count:])


class InputLayer(Layer):
    """Says what a `Sequential` takes, so that it is built at once. It passes its input through.

    Parameters
    ----------
    input_shape
        The shape without the batch axis, with None for any length.
    batch_size
        In a strategy's scope, that of all replicas together.
    dtype
        That of the data, or "string"; by default float32. With a float dtype, the model converts
        integers of up to 16 bits to float32. Wider ones may be ids, and stay exact.
    name
        As for `Layer`.

    Raises
    ------
    ValueError
        If `batch_size` cannot be divided evenly among the replicas.
    """

    supports_masking = True

    def __init__(
        self,
        input_shape: ShapeLike,
        batch_size: int | None = None,
        dtype: npt.DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(True, name, FLOAT32, autocast=False)
        shape = self._declare(input_shape, batch_size).shape
        is_text = dtype is str or (isinstance(dtype, str) and dtype in ("string", "str"))
        dtype = np.dtype(object) if is_text else FLOAT32 if dtype is None else as_dtype(dtype)
        self._declared, self._expected = _shapes.Spec(shape, dtype), (None, *shape[1:])

    @property
    def input_shape(self) -> _shapes.Shape:
        """The shape of a replica's batch."""
        return _shapes.shapes_in(self._declared)  # type: ignore[no-any-return]

    def call(self, inputs: Nest) -> Nest:
        return inputs


class Dense(Layer):
    """``activation(inputs @ kernel + bias)``, on the last axis.

    Parameters
    ----------
    units
        The outputs' length. The kernel is ``(features, units)``.
    activation
        A function, or the name of one in `activations`. None leaves the values as they are.
    use_bias
        Whether there is a bias ``(units,)``.
    input_dim
        Short for ``input_shape=(input_dim,)``.
    **options
        As for `Layer`.
    """

    supports_masking = _needs_floats = True
    _expected: _shapes.Pattern = (..., None)
    _roles: ClassVar = {"kernel": "glorot_uniform", "bias": "zeros"}

    def __init__(
        self,
        units: int,
        activation: ActivationLike = None,
        use_bias: bool = True,
        *,
        input_dim: int | None = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        if input_dim is not None:
            shape = (input_dim,)
            if _shapes.as_shape(given := options.get("input_shape") or shape) != shape:
                raise ValueError(
                    f"input_dim={shape[0]} differs from input_shape={given}: give one of them"
                )
            options["input_shape"] = shape
        super().__init__(**options)
        self.units = _arguments.integer("units", units)
        self.use_bias = _arguments.flag("use_bias", use_bias)
        self.activation = activations._get(activation)

    def build(self, input_shape: Nest) -> None:
        self._expected = (..., self._known_length(input_shape, -1))
        self.kernel = self._add_role("kernel", (input_shape[-1], self.units))
        self.bias = self._add_role("bias", (self.units,)) if self.use_bias else None

    def call(self, inputs: NDArray) -> NDArray:
        return self.activation(project(inputs, self.kernel, self.bias))


class Activation(Layer):
    """Applies a function. Its inputs are not rounded first.

    Parameters
    ----------
    activation
        A function, or the name of one in `activations`. None leaves the values as they are.
    **options
        As for `Layer`.
    """

    supports_masking = _needs_floats = _computes_wide = True
    _expected = (...,)

    def __init__(self, activation: ActivationLike, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.activation = activations._get(activation)

    def call(self, inputs: NDArray) -> NDArray:
        return self.activation(inputs)


class Masking(Layer):
    """Masks, and sets to zero, each step whose features all equal `mask_value` before any cast.

    Parameters
    ----------
    mask_value
        The value of padding. It may be NaN.
    **options
        As for `Layer`.
    """

    _needs_exact_inputs = _moves_values = True
    _expected = (None, ..., None)

    def __init__(self, mask_value: float = 0.0, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.mask_value = float(mask_value)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        values = as_value(values_of(inputs))
        is_nan = self.mask_value != self.mask_value
        return np.any(values == values if is_nan else values != self.mask_value, axis=-1)

    def call(self, inputs: NDArray) -> NDArray:
        kept = np.where(self.compute_mask(inputs)[..., None], inputs, 0)
        return in_dtype(kept, output_dtype(self))


class TimeDistributed(Layer):
    """Applies a layer to each step of ``(batch, steps, ...)``.

    Parameters
    ----------
    layer
        It gets the steps of all samples as one batch, and computes in its own policy.
    **options
        As for `Layer`.

    Raises
    ------
    TypeError
        If `layer` is not a `Layer`.
    """

    def __init__(self, layer: Layer, **options: Unpack[LayerOptions]) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"expected a Layer, got {layer!r:.60}: wrap a function in Lambda")
        options = {"autocast": False, "dtype": layer.dtype_policy, **options}
        super().__init__(**options)
        self.layer = layer

    @property
    def _moves_values(self) -> bool:  # type: ignore[override]
        return self.layer._moves_values and not self.layer._needs_exact_inputs

    def _check_input_shapes(self, shapes: Any) -> None:
        for spec in _nest.leaves(_shapes.specs_from(shapes)):
            self._require_shape(spec.shape, (None, None, ...))

    def _build_for(self, specs: Any) -> None:
        _shapes.output_specs(self, specs)

    def call(self, inputs: Nest, mask: Nest = None) -> Nest:
        steps = _nest.leaves(inputs)[0].shape[:2]
        mask, flat = _nest.leaves(mask)[0], _nest.map_leaves(lambda x: merged(x, 2), inputs)
        if mask is not None and (mask.ndim > 2 or self.layer.supports_masking):
            flat = with_masks(flat, merged(mask, 2))
        send_outputs(self, None)
        outputs = self.layer(flat)

        def in_steps(x: Any) -> Any:
            return None if x is None else x.reshape(*steps, *x.shape[1:])

        def restored(output: Any) -> Any:
            result, inner = in_steps(output), in_steps(mask_of(output))
            # The mask loses the axes that the layer has used up.
            if inner is None and mask is not None:
                inner = mask.any(tuple(range(max(result.ndim - 1, 2), mask.ndim)))
            activation, logits = notes_of(output).get("logits", (None, None))
            note(result, mask=inner, logits=(activation, in_steps(logits)))
            return result

        return _nest.map_leaves(restored, outputs)


class Embedding(Layer):
    """Looks up rows of a table, and casts only those.

    Ids are never cast, and float ones are truncated. In a call, an id outside the table is an
    IndexError, and a narrow float that is too large to be exact is a ValueError. The table's
    options begin with ``embeddings_``, and it starts uniform within ±0.05.

    Parameters
    ----------
    input_dim, output_dim
        The table's shape: the number of ids, and the length of a row.
    mask_zero
        Id 0 masks its step.
    input_length
        If given, the inputs must be ``(batch, input_length)``.
    **options
        As for `Layer`.
    """

    _needs_exact_inputs = True
    _expected: _shapes.Pattern = (...,)
    _roles: ClassVar = {"embeddings": "uniform"}

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        *,
        mask_zero: bool = False,
        input_length: int | None = None,
        **options: Unpack[EmbeddingOptions],
    ) -> None:
        if input_length is not None:
            options.setdefault("input_shape", (input_length,))
            self._expected = (None, input_length)
        self.input_dim = _arguments.integer("input_dim", input_dim)
        self.output_dim = _arguments.integer("output_dim", output_dim)
        super().__init__(**options)
        self.mask_zero = _arguments.flag("mask_zero", mask_zero)

    def build(self, input_shape: Nest) -> None:
        self.embeddings = self._add_role(
            "embeddings", (self.input_dim, self.output_dim), autocast=False
        )
        self.embeddings._is_table = is_floating(self.dtype)

    def _ids(self, inputs: Any) -> Any:
        values = as_ids(inputs)
        values = np.trunc(values) if is_floating(values.dtype) else values
        if _shapes.TRIAL.get() is not None:
            return np.zeros(values.shape, np.intp)
        if (outside := np.asarray(~((values >= 0) & (values < self.input_dim)))).any():
            raise IndexError(
                f"layer {self.name!r} expects ids from 0 to {self.input_dim - 1}, got "
                f"{values[outside][0]}: give it an input_dim above the largest id, and count from 0"
            )
        return values.astype(np.intp)

    def call(self, inputs: NDArray) -> NDArray:
        return in_dtype(self.embeddings[self._ids(inputs)], self.compute_dtype)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        return self._ids(inputs) != 0 if self.mask_zero else None


class Lambda(Layer):
    """Calls a function as a layer.

    Keep a layer or a variable that the function uses in an attribute, of this layer or of the
    model: ``layer.dense = dense``.

    Parameters
    ----------
    function, arguments
        The call is ``function(inputs, **arguments)``, with ``training`` and ``mask`` if it takes
        them.
    output_shape
        That of a sample. If it is given, another shape is a ValueError.
    mask
        The output's mask, or a function ``(inputs, mask)`` that gives it.
    **options
        As for `Layer`.
    """

    _moves_values = True

    def __init__(
        self,
        function: Callable[..., Any],
        output_shape: ShapeLike | None = None,
        mask: npt.ArrayLike | Callable[[Nest, Nest], Nest] | None = None,
        arguments: Mapping[str, Any] | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        if not callable(function):
            raise TypeError(f"expected a function, got {function!r:.60}: pass it uncalled")
        self.function, self.arguments, self._output_mask = function, dict(arguments or {}), mask
        self._output_shape = None if output_shape is None else _shapes.as_shape(output_shape)
        try:
            self._takes = inspect.signature(function).parameters.keys() & {"training", "mask"}
        except ValueError:  # A function written in C may have no signature.
            self._takes = set()

    def call(self, inputs: Nest, mask: Nest = None, training: bool = False) -> Nest:
        context = {name: {"mask": mask, "training": training}[name] for name in self._takes}
        outputs = self.function(inputs, **context | self.arguments)
        if self._output_shape is not None:
            self._require_shape(np.shape(outputs), (None, *self._output_shape), "outputs")
        return outputs

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        given = self._output_mask
        return given(inputs, mask) if callable(given) else given


class ActivityRegularization(Layer):
    """Passes its input through, and adds a penalty on it to `losses`.

    Parameters
    ----------
    l1, l2
        The penalty is ``l1 * sum(abs(x)) + l2 * sum(x**2)``, divided by the batch size.
    **options
        As for `Layer`.
    """

    supports_masking = _moves_values = True

    def __init__(self, l1: float = 0.0, l2: float = 0.0, **options: Unpack[LayerOptions]) -> None:
        own: dict[str, Any] = {"activity_regularizer": regularizers.L1L2(l1, l2)}
        super().__init__(**own, **options)
