"""The arguments of a layer's call: its inputs, `training` and `mask`."""

import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from autocast import _nest
from autocast._autodiff.traced import value_of
from autocast._context import context_variable
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import ARRAYS, as_plain, refuse_masked
from autocast._numerics.dispatch.value import Tracked, read
from autocast._numerics.formats import FLOAT32, DType
from autocast.layers._notes import mask_of, note, notes_of, with_notes_of

# The `training` of the innermost call, or None outside any.
TRAINING: ContextVar[bool | None] = context_variable("training", None)


def as_inputs(inputs: Any) -> Any:
    """Return a nest in which each list of Python's numbers or strings is an array."""
    if not isinstance(inputs, _nest.CONTAINERS):
        refuse_masked(inputs)
        inputs = read(inputs)
        is_foreign = hasattr(inputs, "shape") and not isinstance(inputs, (*ARRAYS, Tracked))
        return as_plain(inputs) if is_foreign else inputs
    if isinstance(inputs, list):
        leaves = _nest.leaves(inputs)
        if all(isinstance(leaf, str | bytes) for leaf in leaves) and leaves:
            return np.array(inputs, object)  # NumPy's own strings would lose their final NULs
        if all(isinstance(leaf, int | float | np.number) for leaf in leaves):
            return np.array(inputs)
    return _nest.rebuild(inputs, [as_inputs(inputs[key]) for key in _nest.keys(inputs)])


class Parameters(NamedTuple):
    """What a `call` takes of ``training`` and ``mask``."""

    places: dict[str, int | None]  # Each has a place in ``*args``, or None if it goes by keyword.
    trains_by_default: bool


# The keys are weak because a `call` keeps its class alive, and all that its closure holds.
_PARAMETERS: "weakref.WeakKeyDictionary[Any, Parameters]" = weakref.WeakKeyDictionary()


def parameters_of(call: Callable[..., Any]) -> Parameters:
    if (found := _PARAMETERS.get(call)) is None:
        named = inspect.signature(call).parameters
        places: dict[str, int | None] = {}
        if any(p.kind is p.VAR_KEYWORD for p in named.values()):
            places = {"training": None, "mask": None}
        for i, p in enumerate(list(named.values())[2:]):
            if p.name in ("training", "mask"):
                places[p.name] = None if p.kind is p.KEYWORD_ONLY else i
        default = getattr(named.get("training"), "default", None)
        found = _PARAMETERS[call] = Parameters(places, default is True)
    return found


def masks_of(inputs: Any) -> Any:
    """Return the masks that came with `inputs`, in their form, or None if there is none."""
    masks = _nest.map_leaves(mask_of, inputs)
    return masks if any(mask is not None for mask in _nest.leaves(masks)) else None


def _as_masks(mask: Any, inputs: Any) -> Any:
    """Return a mask as an array; a list is one for each of several `inputs`."""
    if isinstance(inputs, list | tuple) and isinstance(mask, list | tuple):
        return [*map(as_inputs, mask)]
    return as_inputs(mask)


def complete(
    parameters: Parameters, inputs: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[bool, Any]:
    """Return the call's ``training`` and ``mask``, and leave in its arguments those it takes."""
    places = parameters.places
    given = {name: i for name, i in places.items() if i is not None and i < len(args)}
    training, mask = (
        args[given[name]] if name in given else kwargs.pop(name, None)
        for name in ("training", "mask")
    )
    if training is None:
        training = parameters.trains_by_default if TRAINING.get() is None else TRAINING.get()
    chosen = {
        "training": bool(training),
        "mask": masks_of(inputs) if mask is None else _as_masks(mask, inputs),
    }
    for name in places:
        if name in given:
            args[given[name]] = chosen[name]
        else:
            kwargs[name] = chosen[name]
    return chosen["training"], chosen["mask"]


def _is_float32(output: Any) -> bool:
    """Return whether an output is a float32 array with axes. A single value costs nothing wide."""
    value = value_of(output)
    return type(value) is np.ndarray and value.dtype == FLOAT32 and value.ndim > 0


def rounded(outputs: Any, dtype: DType) -> Any:
    """Return `outputs` with each float32 array in `dtype`, but for those of `keep_wide`."""

    def own(output: Any) -> Any:
        if not _is_float32(output) or notes_of(output).get("stays_wide"):
            return output
        return with_notes_of(output, cast(output, dtype))

    return _nest.substitute(own, outputs)


def keep_wide(outputs: Any) -> None:
    """Note that float32 was asked for in these outputs, so no layer around is to round them."""
    for output in _nest.leaves(outputs):
        note(output, stays_wide=True)


def apart_from(inputs: Any, outputs: Any) -> Any:
    """Return `outputs` with none a view of an input, so that ``y += 1`` after a layer is safe."""
    arrays = [as_plain(x) for x in map(value_of, _nest.leaves(inputs)) if isinstance(x, ARRAYS)]

    def own(output: Any) -> Any:
        value = value_of(output)
        if not isinstance(value, ARRAYS) or not any(
            np.may_share_memory(as_plain(value), x) for x in arrays
        ):
            return output
        return with_notes_of(output, output.copy())

    return _nest.substitute(own, outputs)
