"""Walks the attributes and items of any object, and puts new values in their places."""

import collections
import contextlib
import dataclasses
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from autocast import _nest

# A key, its value, and what gives that value when indexed by the key, or None if nothing does.
Member = tuple[Any, Any, Any]

CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
SEQUENCES = (list, tuple, collections.deque)
# A proxy does not own what it points to, and raises at any use once that is gone.
_SKIPPED = frozenset({type(None), bool, int, float, complex, str, bytes, *weakref.ProxyTypes})


class Wrapper:
    """Has the attributes of the object that it wraps, so a walk finds them by the same paths."""

    __slots__ = ("__weakref__", "__wrapped__")

    def __init__(self, wrapped: Any) -> None:
        object.__setattr__(self, "__wrapped__", wrapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Protocols, such as that of copying, are not to be borrowed.
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


def unwrapped(x: Any) -> Any:
    return unwrapped(x.__wrapped__) if issubclass(type(x), Wrapper) else x


@dataclasses.dataclass(slots=True)
class Attributes:
    """Indexes attributes that are in no writeable dict, past any `__setattr__` of their class."""

    owner: Any

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):  # The second comes from an empty cell of a closure.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        base: Any = type if isinstance(self.owner, type) else object
        base.__setattr__(self.owner, name, value)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Place:
    """Where `value` was found: as member number `index` of `owner`, which was found at `parent`."""

    parent: "Place | None"
    owner: Any
    index: int
    key: Any
    value: Any
    store: Any

    def route(self) -> list["Place"]:
        """Return the places that lead from the root to this one."""
        route = [self]
        while (parent := route[-1].parent) is not None:
            route.append(parent)
        return route[::-1]

    @property
    def path(self) -> str:
        return ".".join(f"{place.key}" for place in self.route())

    def get(self) -> Any:
        """Return what is in this place now, or None if the place is gone."""
        if isinstance(self.store, dict):
            return self.store.get(self.key)  # Indexing would add the key to a defaultdict.
        try:
            return self.store[self.key]
        except LookupError:
            return None

    def put(self, value: Any) -> None:
        self.store[self.key] = value


def is_standard(module: object) -> bool:
    """Return whether `module` names a part of Python's standard library."""
    # Classes that `exec` defines say that they are from builtins.
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names and package not in ("builtins", "__main__")


def is_installed(module: object) -> bool:
    """Return whether `module` names a part of an installed library."""
    folders = str(getattr(sys.modules.get(str(module)), "__file__", "")).split(os.sep)
    return "site-packages" in folders or "dist-packages" in folders


def named(store: Any, keys: Iterable[Any]) -> Iterator[Member]:
    """Yield the members of `store` under those of `keys` that it has."""
    for key in keys:
        with contextlib.suppress(KeyError):
            yield key, store[key], store


def members(x: Any) -> Iterator[Member]:
    """Yield the items of `x` and then its attributes, without calling any property."""
    kind = type(x)
    if issubclass(kind, dict):
        yield from ((key, value, x) for key, value in list(x.items()))
    elif issubclass(kind, SEQUENCES):
        keys = getattr(kind, "_fields", range(len(x)))
        store = None if issubclass(kind, tuple) else x
        yield from ((key, value, store) for key, value in zip(keys, list(x), strict=False))
    if isinstance(attributes := getattr(x, "__dict__", None), dict):
        yield from ((key, value, attributes) for key, value in list(attributes.items()))
    for base in reversed(kind.__mro__):
        if "__slots__" in vars(base):
            slots = [k for k, v in vars(base).items() if type(v) is types.MemberDescriptorType]
            yield from named(Attributes(x), slots)


def walk(
    root: Any, members_of: Callable[[Any], Iterable[Member]], *, nearest_first: bool = False
) -> Iterator[Place]:
    """Yield each place that can be reached from `root`, but for those of numbers and text.

    `members_of` says what an object holds, and so where the walk stops. An object that is found in
    several places is yielded with each, but opened at the first alone. The order is depth first,
    unless `nearest_first` is true, which gives each object its shortest path.
    """
    opened: dict[int, Any] = {}  # The objects are kept, so that their ids stay theirs.
    pending: collections.deque[Place] = collections.deque()

    def enter(owner: Any, parent: Place | None) -> None:
        if id(owner := unwrapped(owner)) not in opened:
            opened[id(owner)] = owner
            places = [
                Place(parent, owner, index, key, value, store)
                for index, (key, value, store) in enumerate(members_of(owner))
                if type(value) not in _SKIPPED
            ]
            pending.extend(places) if nearest_first else pending.extendleft(reversed(places))

    enter(root, None)
    while pending:
        yield (place := pending.popleft())
        enter(place.value, place)


def _with_tuples(places: list[Place], new: dict[int, Any]) -> dict[int, Any]:
    """Return `new` and an entry for each tuple: a new tuple if something in it is replaced."""
    new, pending = dict(new), [x.value for x in places if isinstance(x.value, tuple)]
    while pending:
        if id(old := pending.pop()) in new:
            continue
        if inner := [x for x in old if isinstance(x, tuple) and id(x) not in new]:
            pending += [old, *inner]
        else:
            items = [new.get(id(x), x) for x in old]
            new[id(old)] = old if all(map(operator.is_, items, old)) else _nest.rebuild(old, items)
    return new


def replace(places: list[Place], new: dict[int, Any]) -> None:
    """Put ``new[id(value)]`` in all the places of a walk that have such a value, or in none.

    A tuple is rebuilt and put in its own places, so the root must not be one that would change.
    """
    new = _with_tuples(places, new)
    with contextlib.ExitStack() as undo:
        for place in places:
            value = new.get(id(place.value), place.value)
            if value is not place.value and place.store is not None:
                try:
                    place.put(value)
                except Exception as error:
                    raise TypeError(
                        f"cannot replace {place.path!r}, since its {type(place.owner).__name__} "
                        f"refuses the write ({error}): keep it in a plain dict or list"
                    ) from error
                undo.callback(place.put, place.value)
        undo.pop_all()
