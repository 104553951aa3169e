"""Makes AutoCastVariables: of a variable of any kind, and of the arrays in a nest."""

from __future__ import annotations

import copy
import inspect
import types
from collections import ChainMap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, overload

import numpy as np
import numpy.typing as npt

from autocast import _nest
from autocast._numerics.dispatch.casting import imported
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.formats import DType, as_float_dtype, is_floating
from autocast._variables import ties
from autocast._variables.distributed import DistributedVariable
from autocast._variables.variable import Aggregation, Variable
from autocast._variables.wrapper import AutoCastVariable, Delegated, delegated_method, unwrap

if TYPE_CHECKING:
    from autocast._numerics.dispatch.signatures import ArrayObject

K = TypeVar("K")

_WRAPPER_CLASSES: dict[type[DistributedVariable], type[AutoCastVariable]] = {}


class _DistributedWrapper(AutoCastVariable):
    """The first base of each wrapper class, ahead of the class that it wraps."""

    def __init_subclass__(cls) -> None:
        """Keep the wrapped class's hook, which may register subclasses, from seeing this one."""

    def __del__(self) -> None:
        """Keep the wrapped class's finaliser for the wrapped variable."""

    def __deepcopy__(self, memo: dict[int, Any]) -> AutoCastVariable:
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _blank_wrapper, (type(self._variable),), vars(self)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} dtype={self.dtype} dtype_to_cast_to={self.cast_dtype} "
            f"inner_variable={self._variable!r}>"
        )


def _hiding_members(wrapped_class: type[DistributedVariable]) -> dict[str, Any]:
    """Return a member to hide each of the wrapped class's.

    A wrapper inherits from that class for `isinstance` alone. Its code must not run with a wrapper
    for `self`, or what it reads would be cast, and what it returns would not.
    """
    ours = ChainMap(*(dict(vars(cls)) for cls in _DistributedWrapper.__mro__))
    theirs = ChainMap(*(dict(vars(cls)) for cls in wrapped_class.__mro__))
    members = {}
    for name, member in theirs.items():
        delegate = delegated_method if inspect.isfunction(member) else Delegated
        if inspect.isfunction(member) or not name.startswith(("__", "_abc_")):
            members[name] = ours[name] if name in ours else delegate(name, wrapped_class)
    return members


def _wrapper_class(wrapped_class: type[DistributedVariable]) -> type[AutoCastVariable]:
    """Return the one class that is both an AutoCastVariable and a `wrapped_class`."""
    if wrapped_class not in _WRAPPER_CLASSES:
        members = _hiding_members(wrapped_class) | {"__module__": "autocast"}
        made = types.new_class(
            "AutoCastDistributedVariable",
            (_DistributedWrapper, wrapped_class),
            exec_body=lambda namespace: namespace.update(members),
        )
        _WRAPPER_CLASSES.setdefault(wrapped_class, made)  # If threads race, all use the first.
    return _WRAPPER_CLASSES[wrapped_class]


def _blank_wrapper(wrapped_class: type[DistributedVariable]) -> AutoCastVariable:
    """Return a wrapper with no variable yet. Pickles name this function: do not move it."""
    return object.__new__(_wrapper_class(wrapped_class))


def create_autocast_variable(variable: Variable) -> AutoCastVariable:
    """Return an `AutoCastVariable` that shares the master of a variable.

    Parameters
    ----------
    variable
        A floating-point variable of any kind.

    Returns
    -------
    AutoCastVariable
        The wrapper of a `DistributedVariable` is also an instance of that variable's class, so code
        that asks what kind of variable it has gets the same answer.

    Raises
    ------
    ValueError
        If `variable` is not a variable, or is not floating-point.

    Notes
    -----
    The methods of your own subclass of `DistributedVariable` run on the wrapped variable, so what
    they read is not cast. Every read of the wrapper comes from `read_value`, so override that
    alone, and build on ``super().read_value()`` or ``self.values``. If it returns a copy's
    snapshot, the cast is cached. Each method that writes can be overridden; none calls another.

    Examples
    --------
    >>> class Last(autocast.distribute.DistributedVariable):
    ...     def read_value(self):
    ...         return self.values[-1].read_value()
    >>> w = create_autocast_variable(Last([Variable([1.0]), Variable([2.0])]))
    >>> with autocast.enable_auto_cast_variables("float16"):
    ...     isinstance(w, Last), w.read_value()
    (True, Array([2.], dtype=float16))
    """
    variable = unwrap(variable)
    if not isinstance(variable, DistributedVariable):
        return AutoCastVariable(variable)
    wrapper = _blank_wrapper(type(variable))
    AutoCastVariable.__init__(wrapper, variable)
    return wrapper


def is_weight(x: Any) -> bool:
    """Return whether `x` is of floats: a NumPy array or scalar, a variable, or a view of one."""
    return is_float(x) or (isinstance(ties.source_of(x), Variable) and is_floating(x.dtype))


def tied_variables(
    weights: list[Any], name: str, dtype: DType, aggregation: Aggregation
) -> list[Any]:
    """Return an AutoCastVariable, or a view of it, for each weight of a group of `ties.groups`."""
    first = ties.source_of(weights[0])
    if not isinstance(first, Variable):
        made = Variable(first, dtype=dtype, name=name, aggregation=aggregation)
        wrapper = create_autocast_variable(made)
        return [wrapper, *(ties.view_like(x, first, wrapper) for x in weights[1:])]
    wrapper = first if isinstance(first, AutoCastVariable) else create_autocast_variable(first)
    return [
        x if isinstance(ties.source_of(x), AutoCastVariable) else ties.viewed_as(x, wrapper)
        for x in weights
    ]


@overload
def as_variables(
    nest: ArrayObject, *, dtype: npt.DTypeLike = ..., aggregation: Aggregation = ...
) -> AutoCastVariable: ...
@overload
def as_variables(
    nest: Mapping[K, ArrayObject], *, dtype: npt.DTypeLike = ..., aggregation: Aggregation = ...
) -> dict[K, AutoCastVariable]: ...
@overload
def as_variables(
    nest: Mapping[K, Any], *, dtype: npt.DTypeLike = ..., aggregation: Aggregation = ...
) -> dict[K, Any]: ...
@overload
def as_variables(
    nest: list[Any], *, dtype: npt.DTypeLike = ..., aggregation: Aggregation = ...
) -> list[Any]: ...
@overload
def as_variables(
    nest: tuple[Any, ...], *, dtype: npt.DTypeLike = ..., aggregation: Aggregation = ...
) -> Any: ...
def as_variables(
    nest: _nest.Nest, *, dtype: npt.DTypeLike = "float32", aggregation: Aggregation = "none"
) -> _nest.Nest:
    """Return `nest` with each float array as an `AutoCastVariable`, named by its dotted path.

    Tied weights stay tied. An array that stands in several places becomes one variable, named by
    the first. A transpose or reshape of another array becomes a live view of that one's variable.

    Parameters
    ----------
    nest
        An array, or dicts, lists and tuples of them. NumPy's float scalars count as arrays, and so
        do other libraries' tensors, as in a torch state dict. A floating-point `Variable` is
        wrapped as it is, and all other leaves pass through.
    dtype
        The dtype of the masters, which are copies.
    aggregation
        It matters in a strategy's scope: see `Variable`.

    Returns
    -------
    nest
        A new nest of the same form.

    Raises
    ------
    TypeError
        If `nest` is another kind of object, which `wrap_weights` takes, or holds a masked array.
    ValueError
        If `dtype` is not one that `cast` takes, or `aggregation` is unknown.

    Notes
    -----
    Two arrays that cover the same memory in the same way are tied too. Among tied arrays, the one
    that owns the memory becomes the variable; failing that, the first in C order does. A slice,
    such as ``qkv[:, :64]``, cannot stay tied to the whole, and becomes a variable of its own.

    The variable gets the gradients of all its views, and a view's own is None. `save` stores a view
    under its own name, and `restore` refuses a file in which it differs from its variable.

    Examples
    --------
    >>> params = as_variables({"dense": [np.zeros((2, 3)), np.zeros(3)], "heads": 12})
    >>> params["dense"][1].name, params["heads"]
    ('dense.1', 12)
    """
    dtype, nest = as_float_dtype(dtype), _nest.opened(nest)
    leaves = [(path, imported(leaf)) for path, leaf in _nest.leaves_with_paths(nest)]
    if not (isinstance(nest, (*_nest.CONTAINERS, np.ndarray, Variable)) or is_weight(leaves[0][1])):
        raise TypeError(
            f"expected an array, or a dict, list or tuple of them, got {type(nest).__name__}: for "
            "the arrays in an object's attributes, call autocast.wrap_weights(model)"
        )
    found = [(path, leaf) for path, leaf in leaves if is_weight(leaf)]
    weights = [leaf for _, leaf in found]
    for group in ties.groups(weights):
        tied = tied_variables([weights[i] for i in group], found[group[0]][0], dtype, aggregation)
        for i, variable in zip(group, tied, strict=True):
            weights[i] = variable
    made = iter(weights)
    results = (next(made) if is_weight(leaf) else leaf for _, leaf in leaves)
    return _nest.map_leaves(lambda _: next(results), nest)
