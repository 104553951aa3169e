"""Nests: dicts, lists and tuples in any arrangement. Everything else is a leaf.

Types are tested with `issubclass`, since a failing `isinstance` goes on to ask for ``__class__``.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

# A recursive union would make callers narrow each leaf that they take out, so this is left open.
Nest: TypeAlias = Any
CONTAINERS = (dict, list, tuple)
MAX_DEPTH = 100  # This limits the nests whose leaves are named by paths.


def opened(nest: Any) -> Any:
    """Return a mapping that is no dict, such as an .npz file, as a dict, and all else as it is."""
    return dict(nest) if isinstance(nest, Mapping) and not isinstance(nest, dict) else nest


def _items(container: Any) -> Any:
    if isinstance(container, dict):
        return container.items()
    if hasattr(container, "_fields"):
        return zip(container._fields, container, strict=True)
    return enumerate(container)


def rebuild(container: Any, children: list[Any]) -> Any:
    """Return a container like this one with `children`, a list that it may keep."""
    if type(container) is list:
        return children
    if type(container) is tuple:
        return tuple(children)
    if isinstance(container, dict):
        rebuilt = copy.copy(container)  # This keeps a subclass's state, such as a default factory.
        for key, child in zip(container, children, strict=True):
            rebuilt[key] = child
        return rebuilt
    if isinstance(container, list):
        listed = copy.copy(container)
        listed[:] = children
        return listed
    if hasattr(container, "_fields"):
        return container._make(children)
    return type(container)(children)


def keys(container: Any) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))


def children_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def leaves(nest: Any) -> list[Any]:
    if not issubclass(type(nest), CONTAINERS):
        return [nest]
    found: list[Any] = []
    for child in children_of(nest):
        if issubclass(type(child), CONTAINERS):
            found += leaves(child)
        else:
            found.append(child)
    return found


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Return a nest of the same shape and types, with `function` applied to each leaf."""
    if not issubclass(type(nest), CONTAINERS):
        return function(nest)
    children = [
        map_leaves(function, child) if issubclass(type(child), CONTAINERS) else function(child)
        for child in children_of(nest)
    ]
    return rebuild(nest, children)


def substitute(function: Callable[[Any], Any], nest: Any) -> Any:
    """Like `map_leaves`, but a container in which nothing changes is kept, not copied."""
    if not issubclass(type(nest), CONTAINERS):
        return function(nest)
    children, same = [], True
    for child in children_of(nest):
        new = (
            substitute(function, child) if issubclass(type(child), CONTAINERS) else function(child)
        )
        children.append(new)
        same = same and new is child
    return nest if same else rebuild(nest, children)


def flat_dict(nest: Any) -> dict[str, Any]:
    """Return the leaves, in order, by paths that are made unique."""
    found: dict[str, Any] = {}
    for path, leaf in leaves_with_paths(nest):
        while path in found:
            path += "'"
        found[path] = leaf
    return found


def leaves_with_paths(nest: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each leaf, in the order of `leaves`, after its dotted path such as ``"h.0.bias"``."""
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"got a nest more than {MAX_DEPTH} deep, at {'.'.join(path[:6])}...: flatten it, and "
            "see that no container holds itself"
        )
    if issubclass(type(nest), CONTAINERS):
        for key, child in _items(nest):
            yield from leaves_with_paths(child, (*path, str(key)))
    else:
        yield ".".join(path), nest
