"""Lists the large arrays that stay in float32 or float64 in a narrow run."""

import dataclasses
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from autocast import _nest
from autocast._audit.sites import Site
from autocast._numerics.formats import FORMATS, NDArray
from autocast._objects import Place

_LARGE = 1 << 14  # values


@dataclasses.dataclass(frozen=True)
class WideArray:
    """A large array that stayed wide. It has a line only if a use of it was seen."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    filename: str | None
    lineno: int | None


def _is_large_and_wide(x: Any) -> bool:
    is_large = issubclass(type(x), np.ndarray) and x.size >= _LARGE
    return is_large and x.itemsize >= 4 and x.dtype.type in FORMATS


def _owner(array: NDArray) -> NDArray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _name_of(place: Place) -> str:
    """Return the path to a place as the user would write it."""
    names = []
    for step in place.route()[2:]:  # The first two are the call and its part.
        if step.key == "cell_contents" and isinstance(step.owner, types.FunctionType):
            cells = zip(step.owner.__code__.co_freevars, step.owner.__closure__ or (), strict=True)
            names = [name for name, cell in cells if cell is step.store.owner]
        elif isinstance(step.owner, types.FunctionType) and step.store is not None:
            names = [step.key]  # It is a global.
        elif not str(step.key).startswith("__"):
            names.append(str(step.key))
    return ".".join(names)


def _is_ours(place: Place) -> bool:
    owners = (type(step.owner).__module__ for step in place.route() if str(step.key)[:1] == "_")
    return any(str(module).startswith("autocast") for module in owners)


class WideArrays:
    """Keeps each array that the model holds, and the largest that passes through each line."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[NDArray, WideArray]] = {}  # by the id of the memory's owner
        self._passing: dict[Site, WideArray] = {}

    def note_held(self, places: list[Place], arguments: Any) -> None:
        """Note the arrays in `places`, but not `arguments`, of which the function gets casts."""
        given = set(map(id, _nest.leaves(arguments)))
        for place in places:
            if _is_large_and_wide(x := place.value) and id(x) not in given and not _is_ours(place):
                found = WideArray(_name_of(place), x.shape, x.dtype.name, x.nbytes, None, None)
                self._held.setdefault(id(_owner(x)), (x, found))

    def note_used(self, values: Iterable[Any], name: str, site: Site) -> None:
        for x in filter(_is_large_and_wide, values):
            if (key := id(_owner(x))) in self._held:
                array, found = self._held[key]
                if found.filename is None:
                    found = dataclasses.replace(found, filename=site.filename, lineno=site.lineno)
                    self._held[key] = array, found
            elif site not in self._passing or self._passing[site].nbytes < x.nbytes:
                self._passing[site] = WideArray(name, x.shape, x.dtype.name, x.nbytes, *site[:2])

    def largest_first(self) -> list[WideArray]:
        held = (found for _, found in self._held.values())
        return sorted([*held, *self._passing.values()], key=lambda x: -x.nbytes)
