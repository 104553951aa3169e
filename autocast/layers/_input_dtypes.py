"""Casts a layer's inputs, but not on their way to a layer that would have taken them wider.

Rounding 2001 to bfloat16 before a normalisation, or 70000 to float16, loses what float32 is there
to keep. So each float is rounded by the first layer that computes in a narrow dtype.
"""

from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.traced import Traced, value_of
from autocast._numerics.dispatch.operands import dtype_of, is_float
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, NARROW, DType, storage_of
from autocast.layers._frames import CALL, CallFrame, Usage
from autocast.layers._notes import with_notes_of
from autocast.layers._precision import as_value, in_dtype
from autocast.layers._tokens import as_numbers
from autocast.layers._tracking import Trackable

_EXACT = "exact"  # This stands among the dtypes for a layer that takes its inputs as they are.


def _taken_within(layer: Any, usage: Usage) -> set[Any]:
    """Return the dtypes in which the layers within `layer` take their inputs."""
    if id(layer) not in usage.dtypes:
        usage.dtypes[id(layer)] = layer, (found := set())  # before the search, which may lead back
        for _, child in layer._members(Trackable):
            found |= _taken_by(child, usage)
    return usage.dtypes[id(layer)][1]


def _taken_by(layer: Any, usage: Usage) -> set[Any]:
    """Return the dtypes in which `layer` and those within it take their inputs."""
    within, dtype = _taken_within(layer, usage), storage_of(layer.compute_dtype)
    if layer._needs_exact_inputs:
        return {_EXACT}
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
    if not (outer.receiver.built or outer.receiver._needs_floats):
        return {FLOAT32}  # Its `build` may make any layer, and it will cast its own inputs.
    find = _taken_within if outer.receiver is outer.layer else _taken_by
    return {FLOAT32 if x is _EXACT else x for x in find(outer.receiver, frame.usage)}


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
    source = frame.sources[id(x)][1]
    with np.errstate(over="ignore"):
        again = in_dtype(value_of(source), dtype_of(x))
    return source if np.array_equal(again, value_of(x), equal_nan=True) else x


def _converted(x: Any, frame: CallFrame, dtype: DType) -> Any:
    """Return one input in the dtype in which a layer that computes in `dtype` is to get it."""
    layer = frame.layer
    if not (is_float(x) or isinstance(x, float | Traced)):
        if x is None or not layer._needs_floats:
            return x
        x = as_numbers(x)
    x = as_value(x)
    if dtype_of(x) == dtype and id(x) not in frame.sources:
        return x
    taken = _taken_by(layer, frame.usage) | {dtype}
    if layer._moves_values:
        taken |= _taken_next(frame) | {accumulator_of(dtype) if layer._rounds_last else dtype}
    if id(x) in frame.sources and taken != {dtype_of(x)}:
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
    if dtype.type in NARROW and not layer._needs_floats:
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
