"""The part of a layer that has a name and a policy, and holds weights and losses."""

import collections
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._context import OBSERVER, STRATEGY, TRACER, is_repeating, setting
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FORMATS, DType, NDArray, as_dtype, is_floating, public_dtype
from autocast._variables.factory import create_autocast_variable
from autocast._variables.full_precision import full_precision
from autocast._variables.policy import Policy, global_policy
from autocast._variables.scope import CASTING_OFF
from autocast._variables.transactions import assign_together, claiming
from autocast._variables.values import replacement
from autocast._variables.variable import Aggregation, Variable
from autocast._variables.wrapper import unwrap
from autocast.layers import _shapes, _strays, constraints, initializers, regularizers
from autocast.layers._frames import CALL
from autocast.layers._runtime import ADDING, Runtime
from autocast.layers._tracking import Entry, Trackable
from autocast.layers._types import ConstraintLike, InitializerLike, RegularizerLike

_COUNTERS: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)
_WEIGHT_OPTIONS: dict[str, Any] = {
    "initializer": initializers,
    "regularizer": regularizers,
    "constraint": constraints,
}


class _LayersWithLosses(threading.local):
    """While this thread has none, its calls need not look for losses to forget."""

    def __init__(self) -> None:
        self.by_id: weakref.WeakValueDictionary[int, BaseLayer] = weakref.WeakValueDictionary()


_with_losses = _LayersWithLosses()


@dataclasses.dataclass
class _Added:
    """What `add_weight` and `add_loss` were given.

    This is not a dict, so that the search of a layer's attributes does not find the weights again.
    """

    weights: dict[str, Variable] = dataclasses.field(default_factory=dict)
    losses: list[Callable[[], Any]] = dataclasses.field(default_factory=list)

    def copy(self) -> "_Added":
        return _Added(self.weights.copy(), self.losses.copy())


def penalty(regularizer: Callable[[Any], Any], value: Any) -> Any:
    return full_precision(regularizer, cast_back=False)(value)


class BaseLayer(Trackable):
    # A role is a weight's purpose, such as "kernel" or "bias". Each maps to a default initializer.
    _roles: ClassVar[dict[str, str]] = {}

    def __init__(self, trainable: bool, name: str | None, dtype: Any, options: dict[str, Any]):
        """The initializer, regularizer and constraint of each role are taken out of `options`."""
        for role, default in self._roles.items():
            for option, module in _WEIGHT_OPTIONS.items():
                given = options.pop(f"{role}_{option}", default if module is initializers else None)
                setattr(self, f"{role}_{option}", module._get(given))
        if dtype is not None and not isinstance(dtype, Policy):
            dtype = Policy(dtype if isinstance(dtype, str) else as_dtype(dtype).name)
        if name is None:
            stem = _arguments.snake_case(type(self).__name__)
            name = f"{stem}_{count}" if (count := next(_COUNTERS[stem])) else stem
        self._name, self._policy = _arguments.label("name", name), dtype or global_policy()
        self._trainable = _arguments.flag("trainable", trainable)
        self.built = False
        self._strategy, self._added, self._runtime = STRATEGY.get(), _Added(), Runtime()
        if (frame := CALL.get()) is not None:
            frame.usage.made[id(self)] = self

    def _require_initialised(self) -> None:
        if "_policy" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() first")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and self._has_used(name):
            raise AttributeError(
                f"layer {self.name!r} has already used its {name}, so setting it would have no "
                f"effect: make a new layer with {name}=, and copy the weights with set_weights"
            )
        super().__setattr__(name, value)

    def _has_used(self, name: str) -> bool:
        """Return whether `name` is that of a setting which is not read again."""
        role, _, option = name.rpartition("_")
        is_built = vars(self).get("built", False)
        return is_built and role in self._roles and option in ("regularizer", "constraint")

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("autocast.")

    def _is_set_up(self) -> bool:
        """Return whether no subclass's ``__init__`` can still be setting attributes of its own."""
        return vars(self).get("built", False) or self._is_built_in

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} policy={self._policy.name}>"

    @property
    def name(self) -> str:
        """The name in errors and summaries, with which the weights' names begin."""
        return self._name

    @property
    def dtype_policy(self) -> Policy:
        """The policy, which is fixed when the layer is made."""
        return self._policy

    @property
    def compute_dtype(self) -> DType:
        """The policy's, or during an audit the audit's. A narrow one is a `Format`."""
        dtype, observer = self._policy.compute_dtype, OBSERVER.get()
        return public_dtype(as_dtype(observer.dtype)) if observer and is_floating(dtype) else dtype

    @property
    def variable_dtype(self) -> DType:
        """The policy's, in which weights are made. `dtype` is another name for it."""
        return self._policy.variable_dtype

    dtype = variable_dtype

    # Weights

    def add_weight(
        self,
        name: str | None = None,
        shape: Sequence[int] = (),
        dtype: npt.DTypeLike | None = None,
        initializer: InitializerLike | None = None,
        regularizer: RegularizerLike = None,
        trainable: bool | None = None,
        constraint: ConstraintLike = None,
        *,
        autocast: bool = True,
        experimental_autocast: bool = True,
        synchronization: Literal["auto", "on_write", "on_read"] = "auto",
        aggregation: Aggregation = "none",
    ) -> Variable:
        """Make a variable that belongs to this layer.

        Parameters
        ----------
        name
            The variable is named ``layer.name``, a dot, and this.
        shape, dtype
            By default a single value, in the variable dtype.
        initializer
            A function ``(shape, dtype)`` or its name. By default floats get "glorot_uniform", and
            others zeros.
        regularizer
            A function of the weight, or its name. It is computed in float32 and added to `losses`.
        constraint
            A function that an optimizer applies to the weight after each step, or its name.
        autocast, experimental_autocast
            If either is false, the weight always reads as it is stored.
        trainable, synchronization, aggregation
            As for `Variable`.

        Returns
        -------
        An `AutoCastVariable` for a float weight under a mixed policy, and otherwise a `Variable`.

        Raises
        ------
        ValueError
            If a length is None, or the initializer gives another shape.
        RuntimeError
            If the subclass has not yet called ``super().__init__()``.
        """
        self._require_initialised()
        name = "weight" if name is None else _arguments.label("a weight's name", name)
        if None in (lengths := _shapes.as_shape(shape)):
            raise ValueError(
                f"layer {self.name!r} cannot make {name!r} of shape {lengths}: build it with those "
                "lengths of its input known"
            )
        dtype = as_dtype(self.variable_dtype if dtype is None else dtype)
        floating, regularizer = dtype.type in FORMATS, regularizers._get(regularizer)
        if initializer is None:
            initializer = "glorot_uniform" if floating else "zeros"
        value = initializers._get(initializer)(lengths, public_dtype(dtype))
        if np.shape(value) != lengths:
            raise ValueError(
                f"the initializer of {name!r} in layer {self.name!r} gave shape {np.shape(value)}: "
                f"expected {lengths}, so have it use the shape that it is passed"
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
            variable._is_of_layer = as_dtype(self._policy.compute_dtype) == as_dtype(self.dtype)
            variable = variable if variable._is_of_layer else create_autocast_variable(variable)
        with ADDING:
            weights = self._added.weights
            # Replicas make each variable together, so another one may just have added this one.
            if not weights or unwrap(next(reversed(weights.values()))) is not unwrap(variable):
                weights[f"{name}.{len(weights)}" if name in weights else name] = variable
                if regularizer is not None:
                    self._added.losses.append(functools.partial(penalty, regularizer, variable))
        return variable

    def _add_role(
        self, role: str, shape: Sequence[Any], name: str = "", **options: Any
    ) -> Variable:
        """Make a weight with the initializer, regularizer and constraint given for its role."""
        chosen = {option: getattr(self, f"{role}_{option}") for option in _WEIGHT_OPTIONS}
        return self.add_weight(name or role, shape, **chosen | options)

    def _own_variables(self) -> list[tuple[str, Variable]]:
        self._require_initialised()
        added = self._added.weights
        keys = {id(unwrap(variable)) for variable in list(added.values())}
        others = [(path, v) for path, v in self._members(Variable) if id(unwrap(v)) not in keys]
        return sorted([*added.items(), *others], key=lambda pair: not pair[1].trainable)

    def _entries(self) -> list[Entry]:
        _strays.refuse_strays(self, listing := self._listing())
        return list(listing.entries.values())

    def count_params(self) -> int:
        """Return how many values the `weights` hold.

        Raises
        ------
        ValueError
            If the layer is not built.
        """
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
        """Return a copy of each weight's master, in the order and the layout of Keras's."""
        weights = self.weights
        with setting(TRACER, None):
            return claiming(weights, lambda: [v.numpy() for v in weights], writes=False)

    def set_weights(self, weights: Iterable[npt.ArrayLike]) -> None:
        """Assign to all the weights, or on an error to none.

        Parameters
        ----------
        weights
            Arrays like those of `get_weights`, here or in Keras. Narrow ones are widened.

        Raises
        ------
        ValueError
            If their number or a shape is wrong, as when the layer is not built yet.
        """
        variables, given = self.weights, list(weights)
        if len(given) != len(variables):
            self._require_built(f"take {len(given)} weights")
            raise ValueError(
                f"{self.name!r} has {len(variables)} weights, got {len(given)}: pass arrays of "
                f"shapes {[variable.shape for variable in variables]}"
            )
        with CASTING_OFF:
            arrays = [widen(read(weight)) for weight in given]
        pairs = [
            (v, replacement(x, dtype_of(v), v.name)) for v, x in zip(variables, arrays, strict=True)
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
            raise ValueError(f"layer {self.name!r} has no tables")

    # Losses

    def add_loss(self, loss: npt.ArrayLike | Callable[[], npt.ArrayLike]) -> None:
        """Add a term to `losses`, which `fit` adds to the loss.

        Parameters
        ----------
        loss
            A single value, which stays until the layer's next call. Or a function with no
            arguments, which runs with casting off, and stays for good if added outside a call.
        """
        self._require_initialised()
        if is_repeating():
            return
        if callable(loss) and CALL.get() is None:
            self._added.losses.append(loss)
        else:
            self._runtime.latest.losses.append(loss)
            _with_losses.by_id[id(self)] = self

    def _own_losses(self) -> list[Any]:
        return [*self._runtime.latest.losses, *self._added.losses]

    @property
    def losses(self) -> list[Any]:
        """What regularizers and `add_loss` give, here and within, after this thread's last call."""
        found = [loss for _, layer in self._walk() for loss in layer._own_losses()]
        with CASTING_OFF:
            return [loss() if callable(loss) else loss for loss in found]

    def _forget_losses(self) -> None:
        for _, layer in self._walk() if _with_losses.by_id and not is_repeating() else ():
            if _with_losses.by_id.pop(id(layer), None) is not None:
                layer._runtime.latest.losses = []
