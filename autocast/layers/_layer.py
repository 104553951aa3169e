"""`Layer`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

import numpy.typing as npt

from autocast import _arguments, _nest
from autocast._context import BEFORE_WRITE, JOURNAL, OBSERVER, SCOPE, STRATEGY, TRACER, setting
from autocast._nest import Nest
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import storage_of
from autocast._variables.scope import keeping_weights
from autocast.distribute._replica import REPLICA
from autocast.layers import _calling, _input_dtypes, _runtime, _shapes, _strays, regularizers
from autocast.layers._checks import InputChecks
from autocast.layers._frames import CALL, CallFrame, Usage
from autocast.layers._notes import with_masks
from autocast.layers._random import salted
from autocast.layers._types import PolicyLike, RegularizerLike, ShapeLike, WeightOptions
from autocast.layers._weights import BaseLayer, penalty

if TYPE_CHECKING:
    from typing_extensions import Unpack


_NO_CONTEXT: Any = contextlib.nullcontext()
_Output_co = TypeVar("_Output_co", covariant=True)


class _Returning(Protocol[_Output_co]):
    """With this, a type checker gives a layer's output the type that its `call` returns."""

    def call(self, *args: Any, **kwargs: Any) -> _Output_co: ...


def _built_once(build: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(build)
    def method(self: Layer, input_shape: Any) -> None:
        if type(self).build is not method:  # It was reached through super().
            build(self, input_shape)
        else:
            self._build_for(_shapes.specs_from(input_shape))

    method.body = build  # type: ignore[attr-defined]
    return method


class Layer(BaseLayer, InputChecks):
    """A function with weights, which computes in the dtype of its policy.

    ``layer(inputs, training=False, mask=None)`` builds it if need be, casts the inputs, and runs
    `call` in a scope of the compute dtype. An input of the wrong shape is a ValueError. Setting an
    attribute that the layer has already used, such as ``strides``, is an AttributeError.

    A subclass makes its weights with `add_weight`, in ``__init__`` or in `build`, and writes `call`
    in plain NumPy. Layers and variables in its attributes, or in lists, tuples and dicts there, are
    found. If a call uses one that is not, listing the weights is a ValueError.

    Parameters
    ----------
    trainable
        Whether `fit` updates the weights.
    name
        By default the class's name in snake case, numbered if there are several.
    dtype
        A `Policy`, its name, or a dtype; by default the global policy. It is not inherited.
    autocast
        Whether the floats in the first argument are cast to the compute dtype.
    activity_regularizer
        A function of the output, which is divided by the batch size and added to `losses`.
    input_shape, batch_size, batch_input_shape
        For the first layer of a `Sequential`, in place of an `InputLayer`.
    weights
        A list for `set_weights`, once the layer is built.
    **options
        For each kind of weight that a built-in layer has, such as ``kernel`` and ``bias``: its
        ``kernel_initializer``, ``kernel_regularizer`` and ``kernel_constraint``. Each is a
        function, or the name of one in `initializers`, `regularizers` or `constraints`. Kernels
        start as "glorot_uniform" and biases as zeros, unless the layer says otherwise.

    Raises
    ------
    TypeError
        In every layer, if an argument is not supported or has the wrong type.
    ValueError
        In every layer, if an argument is out of range, or is an unknown name or choice.
    """

    __module__ = "autocast.layers"

    supports_masking = False  # whether the input's mask also goes with the output

    # A built-in layer sets this to have its integer inputs cast to the compute dtype too.
    _needs_floats = False
    # A built-in layer sets this so that neither it nor a layer around it casts its inputs.
    _needs_exact_inputs = False
    # A built-in layer sets this if it computes in float32, so that no layer rounds its inputs.
    _computes_wide = False
    # A built-in layer sets this if it only moves, picks or combines values, and so can leave them
    # wide on their way to a layer that takes them so.
    _moves_values = False
    # One of those sets this if it gains from rounding its output, and not its inputs.
    _rounds_last = False
    # A model unsets this, since its outputs go to a loss, which would widen them again.
    _rounds_outputs = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "build" in vars(cls):
            cls.build = _built_once(vars(cls)["build"])  # type: ignore[method-assign]

    def __init__(
        self,
        trainable: bool = True,
        name: str | None = None,
        dtype: PolicyLike = None,
        *,
        autocast: bool = True,
        activity_regularizer: RegularizerLike = None,
        input_shape: ShapeLike | None = None,
        batch_size: int | None = None,
        batch_input_shape: ShapeLike | None = None,
        weights: Sequence[npt.ArrayLike] | None = None,
        **options: Unpack[WeightOptions],
    ) -> None:
        super().__init__(trainable, name, dtype, unused := dict(options))
        self._autocast = _arguments.flag("autocast", autocast)
        self._first_weights = weights
        if unused:
            raise TypeError(
                f"{type(self).__name__} does not support the argument {next(iter(unused))!r}: "
                "leave it out"
            )
        if batch_input_shape is not None:
            whole = _shapes.as_shape(batch_input_shape)
            rest = whole[1:] if input_shape is None else _shapes.as_shape(input_shape)
            if (batch_size or whole[0], *rest) != whole:
                raise ValueError(
                    f"batch_input_shape={whole} differs from batch_size={batch_size} and "
                    f"input_shape={input_shape}: give it alone"
                )
            batch_size, input_shape = whole[0], rest
        if batch_size is not None and input_shape is None:
            raise ValueError(f"got batch_size={batch_size} alone: give an input_shape too")
        self._declared = None if input_shape is None else self._declare(input_shape, batch_size)
        self._input_specs: Any = None  # The first call that succeeds sets this.
        self.activity_regularizer = regularizers._get(activity_regularizer)

    def _declare(self, shape: Any, batch_size: int | None) -> _shapes.Spec:
        """Return the input that a replica gets, for a global batch size."""
        if batch_size is not None:
            replicas = self._strategy.num_replicas_in_sync if self._strategy else 1
            share, rest = divmod(_arguments.integer("batch_size", batch_size), replicas)
            if rest:
                raise ValueError(
                    f"the batch size {batch_size} cannot be divided evenly among {replicas} "
                    "replicas: use a multiple of that, or leave it out"
                )
            batch_size = share
        return _shapes.Spec((batch_size, *_shapes.as_shape(shape)))

    # What subclasses write

    @_built_once
    def build(self, input_shape: Nest) -> None:
        """Make the weights that depend on the input's shape. The first call does this, once.

        A model finds the shapes within it by running on zeros, as `compute_output_shape` does.

        Parameters
        ----------
        input_shape
            A tuple with the batch axis first and None for any length, or a nest of such tuples.

        Raises
        ------
        ValueError
            If the layer cannot take that shape, or a weight depends on a length that is None.
        """

    def call(self, inputs: Nest, /, *args: Any, **kwargs: Any) -> Nest:
        """Compute the output. A subclass writes this, and users call the layer itself.

        Parameters
        ----------
        inputs
            The first argument of the call. Its floats have been cast to the compute dtype, unless
            they are on their way to a layer that takes them wider.
        *args, **kwargs
            The other arguments, uncast. ``training`` and ``mask`` are passed if it takes them.

        Returns
        -------
        An array, or a nest of them. If mixing in a plain array has made a value float32, the layer
        rounds its float32 outputs to a narrow compute dtype. It does not round the output of a
        float32 layer within, and a `Model` rounds none. Otherwise float32 that was asked for stays.
        """
        return inputs

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        """Return the mask of the output: which steps count, as booleans, or None.

        By default that is the input's `mask` if the class sets ``supports_masking``, and else None.

        Parameters
        ----------
        inputs, mask
            The call's inputs, uncast, and their masks in the same form.
        """
        return mask if self.supports_masking else None

    # Building

    def _build_for(self, specs: Any) -> None:
        """Do what an explicit `build` does."""
        self._build_once(specs)

    def _build_once(self, specs: Any) -> None:
        shapes, replica = _shapes.shapes_in(specs), REPLICA.get()
        self._check_input_shapes(shapes)
        if self.built:
            return
        if replica is None:
            self._run_build(shapes)
        else:  # The replicas share this layer, so they pause while one builds it.

            def merge(layers: list[Layer]) -> None:
                for layer in layers:
                    layer._run_build(shapes)

            replica._rendezvous(f"the building of a {type(self).__name__}", self, merge)
        self._check_input_shapes(shapes)

    def _run_build(self, shapes: Any) -> None:
        strategy, build = STRATEGY.get() or self._strategy, type(self).build
        with (
            _runtime.building(self),
            setting(STRATEGY, strategy),
            setting(TRACER, None),
            setting(BEFORE_WRITE, None),
            setting(JOURNAL, None),
            salted(OBSERVER.get() is not None),
            setting(OBSERVER, None),
            setting(CALL, None),
        ):
            if self.built:
                return
            getattr(build, "body", build)(self, shapes)
            self.built = True
            if self._first_weights is not None:
                self.set_weights(self._first_weights)
                self._first_weights = None

    def compute_output_shape(self, input_shape: Nest) -> Nest:
        """Find the output's shape by running the layer on zeros, which also builds it.

        Writes to variables are undone after that, but the layer's other side effects are not.

        Parameters
        ----------
        input_shape
            As for `build`.

        Returns
        -------
        A shape, or a nest of them. A length that depends on an unknown one is None.

        Raises
        ------
        ValueError
            If the layer cannot take that shape.
        """
        specs = _shapes.output_specs(self, _shapes.specs_from(input_shape))
        return _shapes.shapes_in(specs[id(self)])

    # Calling

    def _call_in_scope(self, frame: CallFrame, inputs: Any, args: list[Any], kwargs: Any) -> Any:
        """Cast the inputs, run `call`, and round the outputs that have no reason to be wide."""
        inputs, in_narrow_scope = _input_dtypes.cast_inputs(inputs, frame), SCOPE.get().narrow
        with keeping_weights(self.compute_dtype):
            scope = SCOPE.get()
            outputs = _nest.substitute(read, self.call(inputs, *args, **kwargs))
        if frame.has_wide_inputs and (self._computes_wide or self._rounds_last):
            if not _input_dtypes.passes_wide(frame):
                return _input_dtypes.in_compute_dtype(outputs, self)
        elif scope.was_widened and self._rounds_outputs and not _input_dtypes.passes_wide(frame):
            # It has mixed in a plain array. If it had not, float32 would have been asked for.
            return _calling.rounded(outputs, storage_of(self.compute_dtype))
        elif in_narrow_scope and not scope.narrow and self._autocast:
            _calling.keep_wide(outputs)
        return outputs

    @overload
    def __call__(
        self: _Returning[_Output_co], inputs: npt.ArrayLike, *args: Any, **kwargs: Any
    ) -> _Output_co: ...
    @overload
    def __call__(
        self: _Returning[_Output_co], inputs: Nest, *args: Any, **kwargs: Any
    ) -> _Output_co: ...
    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> Any:
        """Build if need be, cast the inputs, and run `call` in a scope of the compute dtype.

        Parameters
        ----------
        inputs
            An array, or a nest of them. A list of numbers or strings counts as an array.
        *args, **kwargs
            For `call`. ``training`` is by default that of the layer which calls this one, or else
            false. ``mask`` is by default the one that came with `inputs`.

        Returns
        -------
        What `call` returns. It shares no memory with `inputs`.

        Raises
        ------
        ValueError
            If a shape is wrong, or each call would make new weights.
        TypeError
            If a mask is passed to a layer that uses none.
        """
        self._require_initialised()
        parameters = _calling.parameters_of(type(self).call)
        takes_mask = self.supports_masking or "mask" in parameters.places
        if kwargs.get("mask") is not None and not takes_mask:
            raise TypeError(f"layer {self.name!r} does not use a mask: leave it out")
        inputs, others = _calling.as_inputs(inputs), list(args)
        training, mask = _calling.complete(parameters, inputs, others, kwargs)
        if (inherited := _calling.TRAINING.get()) is None:
            self._forget_losses()
        self._build_once(specs := _shapes.specs_of(inputs))
        if (outer := CALL.get()) is None:
            frame = CallFrame(self, None, Usage(), self, {})
            watching = _strays.watching(self, frame.usage, (inputs, args, kwargs))
        else:
            frame = CallFrame(self, outer, outer.usage, self, outer.sources)
            watching, self._runtime.history.strays = _NO_CONTEXT, []  # That is the outermost's job.
        frame.usage.called[id(self)], observer = self, OBSERVER.get()
        with (
            observer.within(self.name) if observer else _NO_CONTEXT,
            _NO_CONTEXT if training is inherited else setting(_calling.TRAINING, training),
            setting(CALL, frame),
            watching,
        ):
            outputs = self._call_in_scope(frame, inputs, others, kwargs)
            outputs = _calling.apart_from(inputs, outputs)
            if self.activity_regularizer is not None:
                for output in _nest.leaves(outputs):
                    self.add_loss(penalty(self.activity_regularizer, output) / max(len(output), 1))
        if self._input_specs is None:
            self._input_specs = specs
        if (mask := self.compute_mask(inputs, mask)) is not None:
            outputs = with_masks(outputs, mask)
        if (trial := _shapes.TRIAL.get()) is not None:
            trial[id(self)] = _shapes.masked_specs_of(outputs)
        return outputs
