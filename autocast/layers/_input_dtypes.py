"""Casts a layer's inputs, but not on their way to a layer that would have taken them wider.

Rounding 2001 to bfloat16 before a normalisation, or 70000 to float16, loses what float32 is there
to keep. So each float is rounded by the first layer that computes in a narrow dtype.
"""

from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.traced import value_of
from autocast._context import OBSERVER, errstate, original, setting
from autocast._numerics.dispatch.operands import dtype_of, is_float
from autocast._numerics.dispatch.value import Tracked
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, NARROW, DType, storage_of
from autocast.layers._frames import CALL, CallFrame, Usage
from autocast.layers._notes import with_notes_of
from autocast.layers._precision import as_value, in_dtype
from autocast.layers._tokens import as_numbers
from autocast.layers._tracking import Trackable

# These stand among the dtypes for a layer that takes its inputs as they are, and for one whose
# `build` is still to come, and may make any layer.
_EXACT, _UNKNOWN = object(), object()


def _taken_within(layer: Any, usage: Usage) -> set[Any]:
    """Return the dtypes in which the layers within `layer` take their inputs."""
    if id(layer) not in usage.dtypes:
        # This is entered first, since the search may lead back to this layer.
        usage.dtypes[id(layer)] = layer, (found := set())
        for _, child in layer._members(Trackable):
            found |= _taken_by(child, usage)
    return usage.dtypes[id(layer)][1]


def _taken_by(layer: Any, usage: Usage) -> set[Any]:
    """Return the dtypes in which `layer` and those within it take their inputs."""
    if layer._needs_exact_inputs:
        return {_EXACT}
    dtype = storage_of(layer.compute_dtype)
    if layer._needs_floats and not (layer._computes_wide or layer._moves_values):
        # Its own products come before any layer within, but a subclass may look ids up first.
        within = set() if layer._is_built_in else _taken_within(layer, usage) & {_EXACT}
    elif layer.built or layer._needs_floats or layer._moves_values:
        within = _taken_within(layer, usage)
    else:
        within = _taken_within(layer, usage) | {_UNKNOWN}
    if dtype.type not in FORMATS or (within and not layer._autocast):
        return within
    return within | {accumulator_of(dtype) if layer._computes_wide else dtype}


def _taken_next(frame: CallFrame) -> set[Any]:
    """Return the dtypes in which the output of the frame's layer may be taken."""
    outer = frame.outer
    while outer is not None and outer.receiver is None:
        outer = outer.outer
    if outer is None:
        return set()
    find = _taken_within if outer.receiver is outer.layer else _taken_by
    taken = find(outer.receiver, frame.usage)
    if outer.receiver is outer.layer:  # Its own code may get the output, and expects its dtype.
        taken = taken - {_UNKNOWN}
    return {FLOAT32 if x is _EXACT or x is _UNKNOWN else x for x in taken}


def passes_wide(frame: CallFrame) -> bool:
    """Return whether the frame's layer only moves values, for a layer that takes them wider."""
    layer = frame.layer
    return bool(layer._moves_values and _taken_next(frame) - {storage_of(layer.compute_dtype)})


def output_dtype(layer: Any) -> DType:
    """Return the dtype of the floats that a layer is to give in the call that it is in."""
    dtype, frame = storage_of(layer.compute_dtype), CALL.get()
    return accumulator_of(dtype) if frame and passes_wide(frame) else dtype


def _source_of(x: Any, frame: CallFrame) -> Any:
    """Return what a layer further out rounded `x` from, unless either has been written to since.

    That layer could not see this one, which was not yet made or is not among its own.
    """
    source = frame.sources[id(original(x))][1]
    with errstate(over="ignore"):
        again = in_dtype(value_of(source), dtype_of(x))
    return source if np.array_equal(again, value_of(x), equal_nan=True) else x


def _overflows(x: Any, dtype: DType) -> bool:
    with errstate(over="ignore"), setting(OBSERVER, None):
        return bool((np.isfinite(in_dtype(value_of(x), dtype)) != np.isfinite(value_of(x))).any())


def _converted(x: Any, frame: CallFrame, dtype: DType) -> Any:
    """Return one input in the dtype in which a layer that computes in `dtype` is to get it."""
    layer = frame.layer
    if not (is_float(x) or isinstance(x, float | Tracked)):
        if x is None or not layer._needs_floats:
            return x
        x = as_numbers(x)
    x = as_value(x)
    if dtype_of(x) == dtype and id(original(x)) not in frame.sources:
        return x
    taken = _taken_by(layer, frame.usage) | {dtype}
    if layer._moves_values:
        taken |= _taken_next(frame) | {accumulator_of(dtype) if layer._rounds_last else dtype}
    if _UNKNOWN in taken:
        taken = taken - {_UNKNOWN} | {FLOAT32 if _overflows(x, dtype) else dtype}
    if id(original(x)) in frame.sources and taken != {dtype_of(x)}:
        x = _source_of(x, frame)
    if taken == {dtype} or (given := dtype_of(x)) == dtype:
        return in_dtype(x, dtype)
    frame.has_wide_inputs = True
    if _EXACT in taken:
        return x
    is_double = dtype == FLOAT64 or (FLOAT64 in taken and given.itemsize > FLOAT32.itemsize)
    return in_dtype(x, FLOAT64 if is_double else FLOAT32)


def cast_inputs(inputs: Any, frame: CallFrame) -> Any:
    """Return the inputs as the frame's layer is to get them."""
    layer = frame.layer
    dtype = storage_of(layer.compute_dtype)
    if not layer._autocast or dtype.type not in FORMATS:
        return inputs
    frame.usage.dtypes.pop(id(layer), None)  # Its `build` may just have made layers.
    cast = _nest.map_leaves(lambda x: with_notes_of(x, _converted(x, frame, dtype)), inputs)
    if dtype.type in NARROW:
        pairs = zip(_nest.leaves(cast), _nest.leaves(inputs), strict=True)
        if rounded := {id(y): (y, x) for y, x in pairs if y is not x and dtype_of(y) == dtype}:
            frame.sources = frame.sources | rounded
    return cast


def in_compute_dtype(outputs: Any, layer: Any) -> Any:
    """Return the outputs of a layer that got its inputs wide, with the floats rounded."""
    dtype = storage_of(layer.compute_dtype)

    def rounded(y: Any) -> Any:
        return with_notes_of(y, in_dtype(y, dtype)) if is_float(value_of(y)) else y

    return _nest.substitute(rounded, outputs)
