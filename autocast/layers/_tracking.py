"""Finds the layers and variables that a layer's attributes hold."""

from collections.abc import Iterator
from typing import Any

from autocast import _objects
from autocast._autodiff.gradients import key_of
from autocast._nest import CONTAINERS
from autocast._variables.variable import Variable


def _items(x: Any, kind: type) -> list[_objects.Member]:
    """Return the items of a container that are of a `kind`, or may hold one.

    The keys and their order name the weights in files. As in Keras, a dict goes by its sorted keys.
    """
    if isinstance(x, kind):
        return []
    items = x.items() if isinstance(x, dict) else enumerate(x)
    found = [(key, item, None) for key, item in items if isinstance(item, (kind, *CONTAINERS))]
    return sorted(found, key=lambda member: (type(member[0]).__name__, member[0]))


class Trackable:
    """An object with a `trainable` flag whose attributes hold variables and other Trackables."""

    _trainable: bool
    _lists_children_first = False

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        """Yield each member of a `kind` after its path, in the order that attributes were set."""
        for name, value in list(vars(self).items()):
            if isinstance(value, kind):
                yield name.lstrip("_"), value
            elif isinstance(value, CONTAINERS):
                for place in _objects.walk(value, lambda x: _items(x, kind)):
                    if isinstance(place.value, kind):
                        yield f"{name.lstrip('_')}.{place.path}", place.value

    def _own_variables(self) -> list[tuple[str, Variable]]:
        raise NotImplementedError

    def _walk(self, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
        """Yield this and each Trackable in it, once, after a prefix for its members' paths."""
        seen = set() if seen is None else seen
        if id(self) not in seen:
            seen.add(id(self))
            yield path, self
            for name, child in self._members(Trackable):
                yield from child._walk(f"{path}{name}.", seen)

    def _gathered(self, path: str, trainable: bool, seen: set[int]) -> list[tuple[str, Any, bool]]:
        if id(self) in seen:
            return []
        seen.add(id(self))
        trainable = trainable and self._trainable
        own = [(path + name, v, trainable and v.trainable) for name, v in self._own_variables()]
        children = [
            entry
            for name, child in self._members(Trackable)
            for entry in child._gathered(f"{path}{name}.", trainable, seen)
        ]
        if self._lists_children_first:
            return children + own
        return sorted(own + children, key=lambda entry: not entry[2])

    def _entries(self) -> list[tuple[str, Variable, bool]]:
        """Return each variable once, in Keras's order, with its path and whether it trains now."""
        found: dict[Any, tuple[str, Variable, bool]] = {}
        for entry in self._gathered("", True, set()):
            found.setdefault(key_of(entry[1]), entry)
        return list(found.values())

    @property
    def weights(self) -> list[Variable]:
        """The variables of this layer and of the layers in its attributes, in Keras's order."""
        return [variable for _, variable, _ in self._entries()]

    @property
    def trainable_weights(self) -> list[Variable]:
        """The `weights` that are trainable, and in no layer that is frozen."""
        return [variable for _, variable, trains in self._entries() if trains]

    @property
    def non_trainable_weights(self) -> list[Variable]:
        """The other `weights`."""
        return [variable for _, variable, trains in self._entries() if not trains]

    variables, trainable_variables = weights, trainable_weights
    non_trainable_variables = non_trainable_weights

    @property
    def trainable(self) -> bool:
        """Whether `fit` updates the weights. Setting it sets it on all the layers within."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for _, holder in self._walk():
            holder._trainable = bool(value)
