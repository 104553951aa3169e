"""Finds the layers and variables that a layer's attributes hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from autocast import _arguments, _objects
from autocast._nest import CONTAINERS
from autocast._variables.variable import Variable
from autocast._variables.wrapper import unwrap

Entry = tuple[str, Variable, bool]  # a path, its variable, and whether that trains now


class Listing(NamedTuple):
    """The layers and the weights within a layer, by their ids. A wrapper has its variable's."""

    layers: dict[int, Any]
    entries: dict[int, Entry]


def _items(x: Any, kind: type) -> list[_objects.Member]:
    """Return the items of a container that are of a `kind`, or may hold one.

    The keys and their order name the weights in files. As in Keras, a dict goes by its sorted keys.
    """
    if isinstance(x, kind):
        return []
    items, kinds = x.items() if isinstance(x, dict) else enumerate(x), (kind, *CONTAINERS)
    found = [
        (key, item, None)
        for key, x in items
        if issubclass(type(item := _objects.unwrapped(x)), kinds)
    ]
    return sorted(found, key=lambda member: (type(member[0]).__name__, member[0]))


class Trackable:
    """An object with a `trainable` flag whose attributes hold variables and other Trackables."""

    _trainable: bool
    _lists_children_first = False

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        """Yield each member of a `kind` after its path, in the order that attributes were set."""
        for name, value in list(vars(self).items()):
            if isinstance(value := _objects.unwrapped(value), kind):
                yield name.lstrip("_"), value
            elif isinstance(value, CONTAINERS) and _items(value, kind):
                for place in _objects.walk(value, lambda x: _items(x, kind)):
                    if isinstance(place.value, kind):
                        yield f"{name.lstrip('_')}.{place.path}", place.value

    def _own_variables(self) -> list[tuple[str, Variable]]:
        raise NotImplementedError

    def _walk(self) -> Iterator[tuple[str, Any]]:
        """Yield this and each Trackable in it, once, after a prefix for its members' paths."""
        seen, pending = set(), [("", self)]
        while pending:
            path, holder = pending.pop()
            if id(holder) not in seen:
                seen.add(id(holder))
                yield path, holder
                children = [(f"{path}{name}.", x) for name, x in holder._members(Trackable)]
                pending += reversed(children)

    def _gather(
        self, path: str, trains: bool, is_sorted: bool, layers: dict[int, Any], found: list[Entry]
    ) -> None:
        """Add to `layers` and `found`. If a layer further out sorts them, this need not."""
        layers[id(self)], start = self, len(found)
        trains, sorts = trains and self._trainable, not self._lists_children_first
        own = [(path + name, v, trains and v.trainable) for name, v in self._own_variables()]
        found += own if sorts else ()
        for name, child in self._members(Trackable):
            if id(child) not in layers:
                child._gather(f"{path}{name}.", trains, is_sorted or sorts, layers, found)
        found += () if sorts else own
        if sorts and not is_sorted:
            found[start:] = sorted(found[start:], key=lambda entry: not entry[2])

    def _listing(self) -> Listing:
        listing = Listing({}, {})
        found: list[Entry] = []
        self._gather("", True, False, listing.layers, found)
        for entry in found:
            listing.entries.setdefault(id(unwrap(entry[1])), entry)
        return listing

    def _entries(self) -> list[Entry]:
        """Return each variable once, in Keras's order."""
        raise NotImplementedError

    @property
    def weights(self) -> list[Variable]:
        """The variables of this layer and of the layers in its attributes, in Keras's order.

        Listing them is a ValueError if the last call used a layer or a trainable variable that is
        held elsewhere, since that would be neither trained nor saved.
        """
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
        value = _arguments.flag("trainable", value)
        for _, holder in self._walk():
            holder._trainable = value
