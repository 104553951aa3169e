"""Shapes with unknown lengths, and finding a layer's by running it on zeros."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._context import TRACER, context_variable, errstate, setting
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.formats import FLOAT32, DType
from autocast._variables.undoing import writes_undone
from autocast.layers._notes import mask_of, note

Shape = tuple[int | None, ...]
Pattern = tuple[Any, ...]  # lengths, None for any length, and at most one ... for any axes

# During a trial run, the outputs of each layer by its id. Writes to variables are then undone.
TRIAL: ContextVar[dict[int, Any] | None] = context_variable("trial", None)

# What an unknown length is tried as, by how many there are. The second pair is for a model that
# needs longer inputs, or a multiple of some number.
_TRIAL_LENGTHS = {1: (256, 384, 3360, 5040), 2: (96, 128, 480, 720), 3: (32, 48, 72, 80)}


@dataclasses.dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: DType = FLOAT32
    mask_shape: tuple[int, ...] | None = None


def as_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list):
        raise TypeError(f"a shape is a tuple, got {shape!r:.60}: for one axis, write (n,)")
    return tuple(n if n is None else _arguments.integer("a length", n, 0) for n in shape)


def specs_from(shapes: Any) -> Any:
    """Return a nest of Spec for a shape, or a nest of shapes."""
    if isinstance(shapes, dict):
        return {key: specs_from(shape) for key, shape in shapes.items()}
    if isinstance(shapes, tuple | list) and shapes and isinstance(shapes[0], _nest.CONTAINERS):
        return [*map(specs_from, shapes)]
    return Spec(as_shape(shapes))


def specs_of(values: Any) -> Any:
    def spec(value: Any) -> Spec | None:
        return Spec(value.shape, dtype_of(value)) if hasattr(value, "dtype") else None

    return _nest.map_leaves(spec, values)


def masked_specs_of(values: Any) -> Any:
    def spec(value: Any) -> Spec | None:
        mask_shape = None if (mask := mask_of(value)) is None else np.shape(mask)
        return Spec(value.shape, dtype_of(value), mask_shape) if hasattr(value, "dtype") else None

    return _nest.map_leaves(spec, values)


def shapes_in(specs: Any) -> Any:
    return _nest.map_leaves(lambda spec: spec and spec.shape, specs)


def matches(shape: Shape, pattern: Pattern) -> bool:
    if ... in pattern:
        at = pattern.index(...)
        pattern = (*pattern[:at], *[None] * (len(shape) - len(pattern) + 1), *pattern[at + 1 :])
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(None in pair or pair[0] == pair[1] for pair in pairs)


def spelled(pattern: Pattern) -> str:
    return repr(pattern).replace("Ellipsis", "...")


def _trial(call: Callable[[Any], Any], specs: Any, which: int) -> dict[int, Any]:
    def zeros(spec: Spec | None) -> Any:
        if spec is None:
            return None
        unknown = _TRIAL_LENGTHS.get(spec.shape[1:].count(None), (8, 12, 16, 20))[which]
        lengths = [
            (unknown if i else 1 + which % 2) if n is None else n for i, n in enumerate(spec.shape)
        ]
        value = wrap(np.zeros(lengths, str if spec.dtype.hasobject else spec.dtype))
        if spec.mask_shape is not None:
            note(value, mask=np.ones(spec.mask_shape, bool))
        return value

    outputs: dict[int, Any] = {}
    with setting(TRIAL, outputs), setting(TRACER, None), writes_undone(), errstate(all="ignore"):
        call(_nest.map_leaves(zeros, specs))
    return outputs


def trials(call: Callable[[Any], Any], specs: Any) -> list[dict[int, Any]]:
    """Return what each layer gives in a `call`, by its id: twice, if lengths had to be made up."""
    shapes = [spec.shape for spec in _nest.leaves(specs) if spec]
    try:
        start, first = 0, _trial(call, specs, 0)
    except ValueError as error:
        if isinstance(error, NotAdapted) or not any(None in shape[1:] for shape in shapes):
            raise
        try:
            start, first = 2, _trial(call, specs, 2)
        except ValueError as error:
            raise ValueError(
                f"{error}. That was in a trial on zeros, with the unknown lengths of {shapes} made "
                "up: give those lengths, or leave the shape out and let the first batch build it"
            ) from None
    if not any(None in shape for shape in shapes):
        return [first]
    return [first, _trial(call, specs, start + 1)]


def output_specs(call: Callable[[Any], Any], specs: Any) -> dict[int, Any]:
    """Return what each layer gives in a `call`, by its id. A length that varies is None."""
    runs = trials(call, specs)
    first, second = runs[0], runs[-1]

    def merged(one: Any, other: Any) -> Any:
        others = iter(_nest.leaves(other))

        def merge(spec: Spec | None) -> Spec | None:
            if (rival := next(others)) is None or spec is None:
                return None
            pairs = zip(spec.shape, rival.shape, strict=False)
            return Spec(tuple(n if n == m else None for n, m in pairs), spec.dtype)

        return _nest.map_leaves(merge, one)

    return {key: merged(first[key], second[key]) for key in first.keys() & second.keys()}


class NotAdapted(ValueError):
    """A preprocessing layer has no table yet. A model that holds it is built later."""
