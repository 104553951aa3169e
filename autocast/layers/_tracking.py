"""Finds the layers and variables that a layer's attributes hold."""

from collections.abc import Iterator
from typing import Any

from autocast import _nest
from autocast._autodiff.gradients import key_of
from autocast._variables.variable import Variable


def _found_in(nest: Any, path: str, kind: type) -> Iterator[tuple[str, Any]]:
    """A dict is searched in the order of its sorted keys, as in Keras."""
    items = enumerate(nest) if not isinstance(nest, dict) else nest.items()
    found = [(key, x) for key, x in items if isinstance(x, (kind, *_nest.CONTAINERS))]
    for key, x in sorted(found, key=lambda pair: (type(pair[0]).__name__, pair[0])):
        if isinstance(x, kind):
            yield f"{path}.{key}", x
        else:
            yield from _found_in(x, f"{path}.{key}", kind)


class Trackable:
    """An object with a `trainable` flag whose attributes hold variables and other Trackables."""

    _trainable: bool
    _lists_children_first = False

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        """Yield each member of a `kind` after its path, in the order that attributes were set."""
        for name, value in list(vars(self).items()):
            if isinstance(value, kind):
                yield name.lstrip("_"), value
            elif isinstance(value, _nest.CONTAINERS):
                yield from _found_in(value, name.lstrip("_"), kind)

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
