"""`wrap_weights`."""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from autocast import _objects
from autocast._numerics.dispatch.operands import is_scalar, is_special, plain
from autocast._numerics.formats import FLOAT32, NDArray
from autocast._variables import ties
from autocast._variables.factory import is_weight, tied_variables
from autocast._variables.variable import Variable
from autocast._variables.wrapper import AutoCastVariable

_CONTAINERS = (
    *_objects.SEQUENCES,
    *(dict, types.SimpleNamespace, collections.UserDict, collections.UserList),
)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_support(package: str) -> bool:
    """Return whether no model can come from `package`."""
    return _objects.is_standard(package) or package in ("autocast", "numpy")


def _can_hold_weights(x: Any) -> bool:
    if isinstance(x, (*_objects.CODE, np.ndarray, Variable)):
        return False
    return isinstance(x, _CONTAINERS) or not _is_support(_package(type(x)))


def _places_in(model: Any) -> list[_objects.Place]:
    """Return the places in containers, in the user's objects and in those of the model's library.

    Other libraries keep arrays for their own use, such as the entries of a sparse matrix.
    """
    outermost = [model]
    if type(model) in (list, tuple, dict):  # What has a shape is data, not a layer.
        outermost = [x for _, x, _ in _objects.members(model) if not hasattr(type(x), "shape")]
    own = {
        _package(base)
        for kind in {type(_objects.unwrapped(x)) for x in outermost}
        for base in kind.__mro__
    }

    def members(x: Any) -> Iterable[_objects.Member]:
        is_foreign = _package(type(x)) not in own and _objects.is_installed(type(x).__module__)
        is_open = _can_hold_weights(x) and (isinstance(x, _CONTAINERS) or not is_foreign)
        return _objects.members(x) if is_open else ()

    return list(_objects.walk(model, members, nearest_first=True))


def _is_candidate(x: Any) -> bool:
    """NumPy scalars are not: in an attribute, one is a setting, such as ``1 / np.sqrt(width)``."""
    return is_weight(x) and not is_scalar(x)


def _check_replaceable(place: _objects.Place) -> None:
    if is_special(place.value):
        raise TypeError(
            f"expected a plain array at {place.path!r}, got a {type(place.value).__name__}, which "
            "a variable would not act like: convert it with np.asarray, or leave it out with where="
        )
    if all(step.store is None for step in place.route()):
        raise TypeError(
            f"cannot replace {place.path!r} in place, since the model is a tuple: pass a list, or "
            "get a new tuple from autocast.as_variables"
        )


def _check_apart(arrays: dict[str, Any]) -> None:
    """Refuse an array that lies within another, since writes would no longer reach both."""
    bounds = {path: byte_bounds(x) for path, x in arrays.items() if x.size}
    outer = None
    for path in sorted(bounds, key=lambda path: (bounds[path][0], -bounds[path][1])):
        if outer is None or bounds[path][1] > bounds[outer][1]:
            outer = path
        elif np.shares_memory(arrays[path], arrays[outer]):
            raise ValueError(
                f"{path!r} shares memory with {outer!r}, but only transposes and reshapes can stay "
                "tied: take that view where it is used, store a copy of it, or leave one of the "
                "two out with where="
            )


def wrap_weights(
    model: object, *, where: Callable[[str, NDArray], object] | None = None
) -> dict[str, AutoCastVariable]:
    """Replace each float array of `model` in place by an `AutoCastVariable` with a float32 master.

    Tied arrays become one variable and live views of it, as in `as_variables`. A floating-point
    `Variable` is wrapped as it is, and a second call finds the same variables. Numbers, NumPy
    scalars and other libraries' tensors are left alone. If the call fails, the model is unchanged.

    Parameters
    ----------
    model
        An object, a dict or a list. Attributes, slots, dataclasses (frozen too), dicts, lists,
        tuples and deques are searched to any depth. A tuple that holds a weight is replaced by a
        new one, so the model itself cannot be a tuple of arrays. Modules, classes, functions,
        closures and arrays of objects are not searched. Nor is an object of an installed library,
        such as a sparse matrix or one of autocast's layers, unless the model's class or a base of
        it is from that library.
    where
        ``where(path, array)`` says whether to wrap an array; by default all are. An array that it
        chooses under one path is replaced under all, so that ties hold. It is also asked about the
        variables that the model has already.

    Returns
    -------
    dict
        Each chosen variable once, by its dotted path, for `value_and_grad`, an optimizer, `save` or
        `restore`.

    Raises
    ------
    TypeError
        If `model` cannot hold weights, a container cannot be written to, a chosen array is a
        masked array or an `np.matrix`, or `where` is not callable.
    ValueError
        If a chosen array is a slice of another that is chosen, or two have the same path.

    Examples
    --------
    >>> from types import SimpleNamespace
    >>> model = SimpleNamespace(blocks=[{"w": np.ones((2, 3))}], mask=np.tri(2))
    >>> list(wrap_weights(model, where=lambda path, array: path != "mask"))
    ['blocks.0.w']
    >>> type(model.blocks[0]["w"]).__name__, type(model.mask).__name__
    ('AutoCastVariable', 'ndarray')
    """
    has_members = hasattr(model, "__dict__") or hasattr(model, "__slots__")
    if not (_can_hold_weights(model) and (has_members or isinstance(model, _CONTAINERS))):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(
            f"expected an object, dict or list that holds arrays, got {what}: pass an instance of "
            "your model. For one array use autocast.as_variables; a layer has its own weights."
        )
    if where is not None and not callable(where):
        raise TypeError(
            f"where must be a function of a path and an array, got {where!r:.60}: write, for "
            "example, where=lambda path, array: array.ndim > 1"
        )
    places = _places_in(model)
    found = [place for place in places if _is_candidate(place.value)]
    # This is the order in which they were set.
    found.sort(key=lambda place: [step.index for step in place.route()])
    chosen: dict[str, list[_objects.Place]] = {}
    for group in ties.groups([place.value for place in found]):
        tied = [found[i] for i in group]
        if where is None or any(where(place.path, place.value) for place in tied):
            if chosen.setdefault(path := tied[0].path, tied) is not tied:
                raise ValueError(f"two weights have the dotted path {path!r}: rename one of them")
            for place in tied:
                if not isinstance(ties.source_of(place.value), AutoCastVariable):
                    _check_replaceable(place)
    firsts = {path: tied[0].value for path, tied in chosen.items()}
    _check_apart({path: plain(x) for path, x in firsts.items() if isinstance(x, np.ndarray)})

    variables, new = {}, {}
    for path, tied in chosen.items():
        made = tied_variables([place.value for place in tied], path, FLOAT32, "none")
        variables[path] = ties.source_of(made[0])
        new.update({id(place.value): x for place, x in zip(tied, made, strict=True)})
    _objects.replace(places, new)
    return variables
