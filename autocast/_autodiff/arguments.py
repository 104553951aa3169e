"""Keeps the arguments of a call as they were, for `recompute` to make the call again."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.tape import ALWAYS_COPIED
from autocast._autodiff.traced import Traced, is_live, with_origin_in
from autocast._context import original
from autocast._numerics.dispatch.array import Array
from autocast._numerics.dispatch.operands import as_plain, is_scalar
from autocast._objects import unwrapped

_ARRAYS = (np.ndarray, Array, Traced)
_ABSENT = object()


def _snapshot(leaf: Any) -> Any:
    """Return a leaf as it is now. A write to the result cannot reach the leaf."""
    if is_live(leaf):
        (snapshot := Traced(leaf._value, leaf._tape, leaf._node))._take_over(leaf)
        return snapshot
    if type(leaf) not in (np.ndarray, Array) or is_scalar(leaf):
        return leaf
    # As on the tape, a large array is borrowed. If it changes, the second run's check will show it.
    value = as_plain(leaf)
    value = value.copy("K") if value.nbytes <= ALWAYS_COPIED else value.view()
    value.flags.writeable = False
    return value if type(leaf) is np.ndarray else with_origin_in(leaf, value)


def _put(attributes: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        attributes.pop(name, None) if value is _ABSENT else attributes.update({name: value})


class _Attributes:
    """Those of an object that is an argument, such as `self`."""

    def __init__(self, live: dict[str, Any]) -> None:
        self._live, self._before = live, dict(live)
        self._assigned: list[str] = []

    def _changed(self) -> list[str]:
        now, before = dict(self._live), self._before
        return [x for x in now | before if now.get(x, _ABSENT) is not before.get(x, _ABSENT)]

    def note_assigned(self) -> None:
        self._assigned = self._changed()

    @contextlib.contextmanager
    def as_they_were(self) -> Iterator[None]:
        """Put the earlier arrays back, and afterwards undo that and what the function assigns.

        Other values stay, since they may be flags or weights that the first run made for good.
        """
        now, before = dict(self._live), self._before
        arrays = [
            name
            for name in self._changed()
            if type(before.get(name)) in _ARRAYS or type(now.get(name)) is Traced
        ]
        try:
            _put(self._live, {name: _snapshot(before.get(name, _ABSENT)) for name in arrays})
            yield
        finally:
            _put(self._live, {name: now.get(name, _ABSENT) for name in arrays + self._assigned})


class Arguments:
    """The nests among them are copied, and the objects among them are watched."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        leaves = {id(leaf): leaf for leaf in _nest.leaves((args, kwargs))}
        self._places = _nest.map_leaves(id, (args, kwargs))
        self._snapshots = {key: (_snapshot(x), original(x)) for key, x in leaves.items()}
        owner = fn.__self__ if inspect.ismethod(fn) else fn
        objects = map(unwrapped, (leaves | {id(owner): owner}).values())
        found = (getattr(x, "__dict__", None) for x in objects if not hasattr(type(x), "shape"))
        self._attributes = [_Attributes(x) for x in found if type(x) is dict]

    def note_assigned(self) -> None:
        """Note which attributes the first run has assigned."""
        for attributes in self._attributes:
            attributes.note_assigned()

    @contextlib.contextmanager
    def as_they_were(self, originals: dict[int, Any]) -> Iterator[Any]:
        """Yield ``(args, kwargs)``, and enter in `originals` what each leaf stands for."""
        leaves = {}
        for key, (snapshot, source) in self._snapshots.items():
            leaves[key] = _snapshot(snapshot) if type(snapshot) is Traced else snapshot
            originals[id(leaves[key])] = source
        with contextlib.ExitStack() as stack:
            for attributes in self._attributes:
                stack.enter_context(attributes.as_they_were())
            yield _nest.map_leaves(leaves.__getitem__, self._places)
