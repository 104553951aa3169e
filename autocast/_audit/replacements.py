"""Notices that a function has replaced a variable, as in ``p["w"] = p["w"] - step``, and undoes it.

Python has no hook for such an assignment, so the places that hold variables are listed before the
run and compared after it.
"""

import collections
from collections.abc import Container, Iterator
from typing import Any

from autocast import _objects
from autocast._audit.findings import Key, Ledger
from autocast._audit.sites import Site
from autocast._numerics.dispatch.operands import is_float, is_narrow
from autocast._objects import Place
from autocast._variables.ties import source_of
from autocast._variables.variable import Reference, Variable
from autocast._variables.wrapper import unwrap


def _is_variable(x: Any) -> bool:
    return isinstance(source_of(x), Variable)


def _key(variable: Any) -> Reference:
    return unwrap(source_of(variable)).ref()


def _leading_to_variables(places: list[Place]) -> list[Place]:
    """Return the places of variables, and of the containers and objects that hold them."""
    by_value = collections.defaultdict(list)
    for place in places:
        by_value[id(place.value)].append(place)
    found: list[Place] = []
    pending = [place.value for place in places if _is_variable(place.value)]
    while pending:
        for place in by_value.pop(id(pending.pop()), ()):
            found.append(place)
            if not isinstance(place.owner, _objects.CODE):
                pending.append(place.owner)
    return found


def _is_the_users(place: Place) -> bool:
    """A model's private fields change together, so to put back some would break it."""
    if not (isinstance(place.key, str) and place.key.startswith("_")) or _is_variable(place.value):
        return True
    return not any(str(x.__module__).startswith("autocast.") for x in type(place.owner).__mro__)


class Replacements:
    """Serves one run, and is made before it from the places that it can reach."""

    def __init__(self, places: list[Place]) -> None:
        leading = _leading_to_variables(places)
        self._places = [x for x in leading if x.store is not None and _is_the_users(x)]
        containers = {id(x.owner): x.owner for x in self._places if x.store is x.owner}
        # For a dict, this lists the keys.
        self._contents = {key: list(x) for key, x in containers.items()}
        self._within = collections.defaultdict(list)  # by the id of their owner
        self._holding: dict[Reference, list[Place]] = {}  # the places of each variable
        for place in leading:
            self._within[id(place.owner)].append(place)
            if place.store is not None and _is_variable(place.value):
                self._holding.setdefault(_key(place.value), []).append(place)
        self._recent: collections.deque[Reference] = collections.deque(maxlen=8)
        self._sites: dict[Reference, Site] = {}  # the likeliest line to have replaced each
        self._settled: set[Reference] = set()  # those that were seen to be replaced
        self._last_site: Site | None = None

    def _is_ousted(self, key: Reference) -> bool:
        """Return whether something else is in a place of a variable. `pop` alone puts nothing."""
        for place in self._holding[key]:  # This runs for each operation, and `any` is slower.
            if (x := place.get()) is not place.value and x is not None:
                return True
        return False

    def note_work(self, site: Site, read: Variable | None = None) -> None:
        """Note that a value is being rounded on the line `site`, or a variable is `read` there.

        A variable that has left its place since the last note was replaced by that line's work. To
        look at every place each time would take quadratic time, so only the variables read last are
        looked at. For any other, the line of its last read stands in.
        """
        for key in tuple(self._recent):
            if key not in self._settled and self._is_ousted(key):
                self._sites[key] = self._last_site or site
                self._settled.add(key)
        if read is not None and (key := _key(read)) in self._holding and not self._is_ousted(key):
            self._sites[key] = site
            self._settled.discard(key)
            if key not in tuple(self._recent):
                self._recent.append(key)
        self._last_site = site

    def _narrowed(self, held: Container[Reference]) -> Iterator[tuple[Variable, Any]]:
        """Yield each variable that a narrow array stands in for now, with that array.

        What is computed from a variable that is `held` in a block format is rounded in any dtype.
        """
        pending, seen = [(place.value, place.get()) for place in self._places], set()
        while pending:
            old, new = pending.pop()
            if old is new or (id(old), id(new)) in seen:
                continue
            seen.add((id(old), id(new)))
            if _is_variable(old):
                if is_narrow(new) or (is_float(new) and _key(old) in held):
                    yield source_of(old), new
            else:  # The whole dict or object may have been replaced, by one with the same keys.
                now = {key: value for key, value, _ in _objects.members(new)}
                pending += [(x.value, now.get(x.key)) for x in self._within[id(old)]]

    def report(self, ledger: Ledger, fallback: Site, held: Container[Reference]) -> None:
        """Enter a finding for each variable that has been replaced by a narrow array."""
        self.note_work(fallback)
        found = {_key(variable): (variable, array) for variable, array in self._narrowed(held)}
        for key in sorted(found, key=lambda key: self._sites.get(key, fallback)[:2]):
            variable, array = found[key]
            name, site = variable.name, self._sites.get(key, fallback)
            detail = (
                f"A {array.dtype} array takes the place of {name!r}, whose master is lost. "
                "Update the variable in place: write w -= step or w.assign_sub(step)."
            )
            ledger.enter(Key("master", site, False), f"update of {name!r}", array.size, detail)

    def undo(self) -> None:
        """Put back each variable, and each thing that held one, that has left its place."""
        changed = [place for place in self._places if place.get() is not place.value]
        for place in changed:
            if not isinstance(place.store, _objects.SEQUENCES):
                place.put(place.value)
        for container in {id(x.owner): x.owner for x in changed if x.store is x.owner}.values():
            contents = self._contents[id(container)]
            if not isinstance(container, dict):  # Its other items may have moved as well.
                container.clear()
                container.extend(contents)
            elif list(container)[: len(contents)] != contents:
                container.update({key: container.pop(key) for key in contents if key in container})
