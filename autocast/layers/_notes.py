"""Facts that go with a layer's output, such as its mask, for as long as that object lives."""

import weakref
from typing import Any

from autocast import _nest
from autocast._autodiff.traced import Traced
from autocast._context import original
from autocast._numerics.dispatch.operands import ARRAYS

_NOTES: dict[int, tuple["weakref.ref[Any]", dict[str, Any]]] = {}


def note(value: Any, **facts: Any) -> None:
    if facts and isinstance(value, (*ARRAYS, Traced)):
        key, forget = id(value), _NOTES.pop
        if key not in _NOTES:
            _NOTES[key] = weakref.ref(value, lambda _: forget(key, None)), {}
        _NOTES[key][1].update(facts)


def notes_of(value: Any) -> dict[str, Any]:
    return _NOTES.get(id(original(value)), (None, {}))[1]


def with_notes_of(source: Any, value: Any) -> Any:
    """Return `value`, a copy or a cast of `source`, with what is noted of that."""
    if value is not source:
        note(value, **notes_of(source))
    return value


def mask_of(value: Any) -> Any:
    return notes_of(value).get("mask")


def with_mask(value: Any, mask: Any) -> Any:
    """Return a view of `value` that has `mask`. The caller's own object is left as it is."""
    if mask is mask_of(value):
        return value
    view = value[...]
    note(view, **notes_of(value) | {"mask": mask})
    return view


def with_masks(values: Any, masks: Any) -> Any:
    """Return `values` with `masks`: a nest of the same form, or one mask for the first value."""
    remaining = iter(_nest.leaves(masks))
    return _nest.map_leaves(
        lambda x: x if (mask := next(remaining, None)) is None else with_mask(x, mask), values
    )
