"""`Layer`."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from autocast import _arguments, _nest
from autocast._autodiff.gradients import key_of
from autocast._autodiff.traced import Traced
from autocast._numerics.formats import FORMATS, DType, NDArray, as_dtype
from autocast._numerics.operands import is_float
from autocast._numerics.rounding import widen
from autocast._numerics.state import OBSERVER, read
from autocast._variables.factory import create_autocast_variable
from autocast._variables.hooks import BEFORE_WRITE, STRATEGY, TRACER, setting
from autocast._variables.policy import Policy, global_policy
from autocast._variables.scope import enable_auto_cast_variables, full_precision
from autocast._variables.values import replacement
from autocast._variables.variable import Variable, assign_together
from autocast.distribute._replica import REPLICA
from autocast.layers import _calling, _shapes, constraints, initializers, regularizers
from autocast.layers._notes import with_masks
from autocast.layers._precision import CASTING_OFF, in_dtype
from autocast.layers._tokens import as_numbers
from autocast.layers._tracking import Holder

_COUNTERS: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)
_IN_CALL = ContextVar("autocast_in_call", default=False)
_WEIGHT_OPTIONS: dict[str, Any] = {
    "initializer": initializers,
    "regularizer": regularizers,
    "constraint": constraints,
}
_building = threading.RLock()


class _LatestCall(threading.local):
    def __init__(self) -> None:
        self.losses: weakref.WeakKeyDictionary[Layer, list[Any]] = weakref.WeakKeyDictionary()


_latest = _LatestCall()


@dataclasses.dataclass
class _Added:
    """What `add_weight` and `add_loss` were given. No container, so it is not searched."""

    weights: dict[str, Variable] = dataclasses.field(default_factory=dict)
    losses: list[Callable[[], Any]] = dataclasses.field(default_factory=list)


def _penalty(regularizer: Callable[[Any], Any], value: Any) -> Any:
    return full_precision(regularizer, cast_back=False)(value)


def _built_once(build: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(build)
    def method(self: "Layer", input_shape: Any) -> None:
        if type(self).build is not method:  # it was reached through super()
            build(self, input_shape)
        else:
            self._build_for(_shapes.specs_from(input_shape))

    method.body = build  # type: ignore[attr-defined]
    return method


class Layer(Holder):
    """A function with weights, which computes in the dtype of its policy.

    A subclass makes its weights with `add_weight`, in ``__init__`` or in `build`, and writes `call`
    in plain NumPy. Layers and variables in its attributes, or in nests there, are found.

    Parameters
    ----------
    dtype
        A `Policy`, its name, or a dtype; by default the global policy. It is not inherited.
    autocast
        Whether the floats in the first argument are cast to the compute dtype.
    activity_regularizer
        A function of the output, which is divided by the batch size and added to `losses`.
    weights
        A list for `set_weights`, once the layer is built.
    input_shape, batch_size, batch_input_shape
        For the first layer of a `Sequential`, in place of an `InputLayer`.
    """

    __module__ = "autocast.layers"

    supports_masking = False  # whether the input's mask also goes with the output

    # What the catalogue's layers say of themselves.
    _expected: _shapes.Pattern | None = None  # the shape of the input, if that is a single array
    _needs_floats = False  # so integer inputs are cast too
    _needs_exact_inputs = False  # so neither it nor a layer around it casts them
    _roles: ClassVar[dict[str, str]] = {}  # each kind of weight, with its default initializer

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "build" in vars(cls):
            cls.build = _built_once(vars(cls)["build"])  # type: ignore[method-assign]

    def __init__(
        self,
        trainable: bool = True,
        name: str | None = None,
        dtype: Any = None,
        *,
        autocast: bool = True,
        activity_regularizer: Any = None,
        input_shape: Sequence[int | None] | None = None,
        batch_size: int | None = None,
        batch_input_shape: Sequence[int | None] | None = None,
        **options: Any,
    ) -> None:
        for role, default in self._roles.items():
            for kind, module in _WEIGHT_OPTIONS.items():
                given = options.pop(f"{role}_{kind}", default if module is initializers else None)
                setattr(self, f"{role}_{kind}", module._get(given))
        self._first_weights = options.pop("weights", None)
        if options:
            raise TypeError(
                f"{type(self).__name__} does not support the argument {next(iter(options))!r}: "
                "leave it out"
            )
        if batch_input_shape is not None:
            batch_size, *input_shape = batch_input_shape
        if batch_size is not None and input_shape is None:
            raise ValueError(f"got batch_size={batch_size} alone: give an input_shape too")
        if dtype is not None and not isinstance(dtype, Policy):
            dtype = Policy(dtype if isinstance(dtype, str) else as_dtype(dtype).name)
        if name is None:
            stem = _arguments.snake_case(type(self).__name__)
            name = f"{stem}_{count}" if (count := next(_COUNTERS[stem])) else stem
        self._name, self._policy = _arguments.label("name", name), dtype or global_policy()
        self._trainable, self._autocast, self.built = bool(trainable), bool(autocast), False
        self._strategy, self._added = STRATEGY.get(), _Added()
        self._declared = None if input_shape is None else self._declare(input_shape, batch_size)
        self._input_specs: Any = None  # of the first call that succeeded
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

    def _require_initialised(self) -> None:
        if "_policy" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() first")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} policy={self._policy.name}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype_policy(self) -> Policy:
        return self._policy

    @property
    def compute_dtype(self) -> DType:
        dtype, observer = self._policy.compute_dtype, OBSERVER.get()
        return observer.dtype if observer and dtype.type in FORMATS else dtype

    @property
    def variable_dtype(self) -> DType:
        return self._policy.variable_dtype

    dtype = variable_dtype

    # What subclasses write

    @_built_once
    def build(self, input_shape: Any) -> None:
        """Make the weights that depend on the input's shape. The first call does this, once."""

    def call(self, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. ``training`` and ``mask`` are passed if they are parameters."""
        return inputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """Return the mask of the output: which steps count, as booleans, or None."""
        return mask if self.supports_masking else None

    # Weights

    def add_weight(
        self,
        name: str | None = None,
        shape: Sequence[int] = (),
        dtype: Any = None,
        initializer: Any = None,
        regularizer: Any = None,
        trainable: bool | None = None,
        constraint: Any = None,
        *,
        autocast: bool = True,
        experimental_autocast: bool = True,
        synchronization: str = "auto",
        aggregation: str = "none",
    ) -> Variable:
        """Make a variable, by default in the variable dtype with Glorot's uniform values.

        Under a mixed policy a float weight is an `AutoCastVariable`, unless `autocast` is false.
        """
        self._require_initialised()
        name = "weight" if name is None else _arguments.label("a weight's name", name)
        if None in (lengths := _shapes.as_shape(shape)):
            raise ValueError(
                f"layer {self.name!r} cannot make {name!r} of shape {lengths}: build it with those "
                "lengths of its input known"
            )
        dtype = self.variable_dtype if dtype is None else as_dtype(dtype)
        floating, regularizer = dtype.type in FORMATS, regularizers._get(regularizer)
        if initializer is None:
            initializer = "glorot_uniform" if floating else "zeros"
        value = initializers._get(initializer)(lengths, dtype)
        if np.shape(value) != lengths:
            raise ValueError(
                f"the initializer of {name!r} in layer {self.name!r} gave shape {np.shape(value)}: "
                f"expected {lengths}"
            )
        with setting(STRATEGY, STRATEGY.get() or self._strategy):
            variable = Variable(
                value,
                dtype=dtype,
                name=f"{self.name}.{name}",
                trainable=trainable,
                constraint=constraints._get(constraint),
                synchronization=synchronization,
                aggregation=aggregation,
            )
        if floating and autocast and experimental_autocast:
            variable._follows_audits = self._policy.compute_dtype == self.dtype
            variable = variable if variable._follows_audits else create_autocast_variable(variable)
        with _building:
            weights = self._added.weights
            if key_of(variable) not in map(key_of, weights.values()):  # by another replica
                weights[f"{name}.{len(weights)}" if name in weights else name] = variable
                if regularizer is not None:
                    self._added.losses.append(functools.partial(_penalty, regularizer, variable))
        return variable

    def _add_role(self, role: str, shape: Sequence[Any], name: str = "", **options: Any) -> Any:
        """Make a weight with the initializer, regularizer and constraint given for its role."""
        chosen = {kind: getattr(self, f"{role}_{kind}") for kind in _WEIGHT_OPTIONS}
        return self.add_weight(name or role, shape, **chosen | options)

    def _own_variables(self) -> list[tuple[str, Variable]]:
        self._require_initialised()
        added = self._added.weights
        keys = {*map(key_of, added.values())}
        others = [(path, v) for path, v in self._members(Variable) if key_of(v) not in keys]
        return sorted([*added.items(), *others], key=lambda pair: not pair[1].trainable)

    def count_params(self) -> int:
        self._require_built("count its parameters")
        return sum(variable.size for variable in self.weights)

    def _is_complete(self) -> bool:
        return self.built

    def _require_built(self, purpose: str) -> None:
        if not self._is_complete():
            raise ValueError(
                f"{self.name!r} is not built, so cannot {purpose}: call it on a batch, or call "
                "its build(input_shape)"
            )

    def get_weights(self) -> list[NDArray]:
        """Return a copy of each weight's master."""
        with setting(TRACER, None):
            return [variable.numpy() for variable in self.weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Assign a list like that of `get_weights`: all of it, or none."""
        variables, weights = self.weights, list(weights)
        if len(weights) != len(variables):
            self._require_built(f"take {len(weights)} weights")
            raise ValueError(
                f"{self.name!r} has {len(variables)} weights, got {len(weights)}: pass arrays of "
                f"shapes {[variable.shape for variable in variables]}"
            )
        with CASTING_OFF:
            arrays = [widen(read(weight)) for weight in weights]
        pairs = [
            (v, replacement(x, v.dtype, v.name)) for v, x in zip(variables, arrays, strict=True)
        ]
        for variable, array in pairs:
            if array.shape != variable.shape:
                raise ValueError(
                    f"weight {variable.name!r} has shape {variable.shape}, got {array.shape}: pass "
                    "the arrays in the order of get_weights()"
                )
        assign_together(pairs)

    def _tables(self) -> dict[str, NDArray]:
        """Return what is saved with the weights but has no fixed shape, such as a vocabulary."""
        return {}

    def _set_tables(self, tables: Mapping[str, Any]) -> None:
        if tables:
            raise ValueError("this layer has no tables")

    # Losses

    def add_loss(self, loss: Any) -> None:
        """Add a single value to `losses` until the next call, or for good a function of none."""
        self._require_initialised()
        if callable(loss) and not _IN_CALL.get():
            self._added.losses.append(loss)
        else:
            _latest.losses.setdefault(self, []).append(loss)

    @property
    def losses(self) -> list[Any]:
        """What regularizers and `add_loss` give, here and within, after this thread's last call."""
        found = [
            loss
            for _, layer in self._walk()
            for loss in (*_latest.losses.get(layer, ()), *layer._added.losses)
        ]
        with CASTING_OFF:
            return [loss() if callable(loss) else loss for loss in found]

    # Building

    def _require_shape(self, shape: Any, pattern: _shapes.Pattern, what: str = "inputs") -> None:
        is_shape = isinstance(shape, tuple) and not any(isinstance(n, tuple) for n in shape)
        if not (is_shape and _shapes.matches(shape, pattern)):
            raise ValueError(
                f"layer {self.name!r} expects {what} of shape {_shapes.spelled(pattern)}, got "
                f"{shape}"
            )

    def _require_axes(self, shape: Any, axes: Sequence[int]) -> None:
        least = max((axis + 1 if axis >= 0 else -axis for axis in axes), default=0)
        self._require_shape(shape, (*[None] * least, ...))

    def _known_length(self, shape: _shapes.Shape, axis: int) -> int:
        """Return a length that the weights depend on."""
        if not (length := shape[axis]):
            raise ValueError(
                f"layer {self.name!r} cannot be built for shape {shape}: the length of axis {axis} "
                "must be known, and not zero"
            )
        return length

    def _checked_mask(self, mask: Any, shape: tuple[int, ...], broadcasts: bool = False) -> Any:
        """Return a mask as booleans, in `shape` or in one that `broadcasts` to it."""
        mask = np.array(mask, bool)
        given = mask.shape
        if broadcasts and mask.ndim <= len(shape):
            mask = mask[(None,) * (len(shape) - mask.ndim)]
        if not (
            broadcasts and _shapes.matches(shape, tuple(None if n == 1 else n for n in mask.shape))
        ):
            self._require_shape(given, shape, "a mask")
        return mask

    def _checked_masks(self, masks: Any, count: int) -> list[Any]:
        """Return the masks of `count` inputs, each of which may be None."""
        masks = [None] * count if masks is None else masks
        if not isinstance(masks, list | tuple) or len(masks) != count:
            raise ValueError(f"layer {self.name!r} expects a list of {count} masks, or None")
        return list(masks)

    def _check_input_shapes(self, shapes: Any) -> None:
        """Raise unless the layer can take inputs of these shapes."""
        if self._expected is not None:
            self._require_shape(shapes, self._expected)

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
        else:  # the replicas share this layer, so they pause while one builds it

            def merge(layers: list[Layer]) -> None:
                for layer in layers:
                    layer._run_build(shapes)

            replica._meet(f"the building of a {type(self).__name__}", self, merge)
        self._check_input_shapes(shapes)

    def _run_build(self, shapes: Any) -> None:
        strategy, build = STRATEGY.get() or self._strategy, type(self).build
        with (
            _building,
            setting(STRATEGY, strategy),
            setting(TRACER, None),
            setting(BEFORE_WRITE, None),
            setting(OBSERVER, None),
            setting(_IN_CALL, False),
        ):
            if self.built:
                return
            added = self._added
            before = dict(vars(self), _added=_Added(added.weights.copy(), added.losses.copy()))
            try:
                getattr(build, "body", build)(self, shapes)
                if self._first_weights is not None:
                    self.built = True
                    self.set_weights(self._first_weights)
                    self._first_weights = None
            except BaseException:
                self.__dict__ = before
                raise
            self.built = True

    def compute_output_shape(self, input_shape: Any) -> Any:
        """Return the output's shape, in which None is any length. This runs the layer on zeros."""
        specs = _shapes.output_specs(self, _shapes.specs_from(input_shape))
        return _shapes.shapes_in(specs[id(self)])

    # Calling

    def _cast_inputs(self, inputs: Any) -> Any:
        dtype = self.compute_dtype

        @functools.cache
        def casts() -> bool:
            return not any(layer._needs_exact_inputs for _, layer in self._walk())

        def convert(x: Any) -> Any:
            if is_float(x) or isinstance(x, float | Traced):
                same = getattr(x, "dtype", None) == dtype
                return in_dtype(x, dtype) if same or casts() else x
            return in_dtype(as_numbers(x), dtype) if self._needs_floats and x is not None else x

        if not self._autocast or dtype.type not in FORMATS:
            return inputs
        return _nest.map_leaves(convert, inputs)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Build if need be, cast the inputs, and run `call` in a scope of the compute dtype.

        ``training`` is by default that of the layer which calls this one, or else false. ``mask``
        is by default the one that came with `inputs`.
        """
        self._require_initialised()
        call = type(self).call
        takes_mask = self.supports_masking or "mask" in _calling.places_in(call)
        if kwargs.get("mask") is not None and not takes_mask:
            raise TypeError(f"layer {self.name!r} does not use a mask: leave it out")
        inputs, others = _calling.as_inputs(inputs), list(args)
        training, mask = _calling.complete(call, inputs, others, kwargs)
        if _calling.TRAINING.get() is None and _latest.losses:
            for _, layer in self._walk():
                _latest.losses.pop(layer, None)
        self._build_once(specs := _shapes.specs_of(inputs))
        observer = OBSERVER.get()
        with (
            observer.within(self.name) if observer else contextlib.nullcontext(),
            setting(_calling.TRAINING, training),
            setting(_IN_CALL, True),
        ):
            cast = self._cast_inputs(inputs)
            if mask is not None:
                cast = with_masks(cast, _calling.masks_of(inputs))  # for the layers within
            with enable_auto_cast_variables(self.compute_dtype):
                outputs = _nest.substitute(read, self.call(cast, *others, **kwargs))
            outputs = _calling.apart_from(inputs, outputs)
            if self.activity_regularizer is not None:
                for output in _nest.leaves(outputs):
                    self.add_loss(_penalty(self.activity_regularizer, output) / max(len(output), 1))
        if (trial := _shapes.TRIAL.get()) is not None:
            trial[id(self)] = _shapes.specs_of(outputs)
        if self._input_specs is None:
            self._input_specs = specs
        mask = self.compute_mask(inputs, mask)
        return outputs if mask is None else with_masks(outputs, mask)
