"""Shadows: the float32 values that narrow arrays would have if nothing had been rounded.

A shadow belongs to a block of memory and not to an array, so views and writes need no care: the
same view of the shadow shows the same places.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._audit.sites import Site
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import FLOAT32, NDArray

_MOST_SCALARS = 256


@dataclasses.dataclass(eq=False)
class Shadow:
    """The shadow of a block of memory, and what is known of how it came about."""

    values: NDArray  # These are in the order of the memory.
    error: float = 0.0  # This is the narrow values' error, relative to the shadow.
    site: Site | None = None  # They were computed on this line, which is None for an input.
    operation: str = "cast"
    product: Site | None = None  # This line has the latest product that they come from.
    is_used: bool = False  # whether an operation has been seen to read them


def owner_of(array: NDArray) -> NDArray:
    owner, base = array, array.base
    while base is not None:  # `as_strided` puts an object that is no array in the chain.
        owner = base if isinstance(base, np.ndarray) else owner
        base = getattr(base, "base", None)
    return owner


def _address(array: NDArray) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


class Shadows:
    """Each shadow lives as long as its memory does, and is then handed to `on_release`."""

    def __init__(self, on_release: Callable[[Shadow], None]) -> None:
        self._shadows: dict[int, tuple[Shadow, Any]] = {}  # by the id of the memory's owner
        self._scalars: dict[int, tuple[Shadow, np.generic]] = {}  # by their ids, oldest first
        self._on_release = on_release

    def _release(self, key: int) -> None:
        if (entry := self._shadows.pop(key, None) or self._scalars.pop(key, None)) is not None:
            self._on_release(entry[0])

    def release_all(self) -> None:
        for key in [*self._shadows, *self._scalars]:
            self._release(key)

    def get(self, narrow: NDArray) -> Shadow | None:
        entry = self._shadows.get(id(owner_of(narrow)))
        fits = entry and entry[0].values.size * narrow.itemsize == owner_of(narrow).nbytes
        return entry[0] if entry and fits else None

    def add(self, narrow: NDArray) -> Shadow | None:
        """Return the shadow of an array's memory. A new one starts from the narrow values."""
        if (shadow := self.get(narrow)) is not None:
            return shadow
        owner = owner_of(narrow)
        if owner.nbytes % narrow.itemsize or not (owner.flags.owndata or owner.flags.forc):
            return None
        key, shadow = id(owner), Shadow(widen(owner.ravel("K").view(narrow.dtype)))
        self._shadows[key] = shadow, weakref.ref(owner, lambda _: self._release(key))
        return shadow

    def add_wide(self, result: Any, shadow: Shadow) -> None:
        """Keep the shadow of a float32 scalar, as arithmetic on single narrow values gives.

        A plain array can change unseen, so its shadow is released at once. A scalar takes no weak
        reference, so only the latest are kept.
        """
        if not isinstance(result, np.generic):
            self._on_release(shadow)
            return
        self._scalars[id(result)] = shadow, result
        for key in list(self._scalars)[:-_MOST_SCALARS]:
            self._release(key)

    def of_scalar(self, x: Any) -> Shadow | None:
        entry = self._scalars.get(id(x))
        return None if entry is None else entry[0]

    def values_of(self, narrow: NDArray) -> NDArray:
        """Return a view of an array's shadow, or the array's own values if it has none."""
        if (shadow := self.get(narrow)) is None or not narrow.size:
            return widen(narrow)  # type: ignore[no-any-return]
        ratio = FLOAT32.itemsize // narrow.itemsize
        offset = (_address(narrow) - _address(owner_of(narrow))) * ratio
        strides = [stride * ratio for stride in narrow.strides]
        return np.ndarray(narrow.shape, FLOAT32, shadow.values.data, offset, strides)
