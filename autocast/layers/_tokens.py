"""Converts the inputs of preprocessing layers to text or numbers, without rounding them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._autodiff.traced import value_of
from autocast._context import errstate
from autocast._numerics.dispatch.operands import as_plain, plain
from autocast._numerics.formats import FORMATS, NDArray

# With this error handler, bytes that are not valid text still decode to distinct tokens.
_ERRORS = "surrogateescape"


def as_array(inputs: Any) -> NDArray:
    inputs = _nest.substitute(lambda x: plain(value_of(x)), inputs)
    return as_plain(inputs) if hasattr(inputs, "shape") else np.array(inputs, object)


def as_text(token: Any, encoding: str = "utf-8") -> str:
    if not isinstance(token, str | bytes):
        raise TypeError(
            f"expected strings, got {token!r:.60}: convert it, or fill in what is missing"
        )
    return token.decode(encoding, _ERRORS) if isinstance(token, bytes) else str(token)


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", _ERRORS)


def as_numbers(inputs: Any) -> NDArray:
    array = as_array(inputs)
    if array.dtype.hasobject:
        array = np.array(array.tolist()).reshape(array.shape)
    if array.dtype.type not in FORMATS and array.dtype.kind not in "biu":
        raise TypeError(f"expected numbers, got {array.dtype}: convert them, or look them up first")
    return array


def as_ids(inputs: Any) -> NDArray:
    """Return integers as they are, and floats as float64.

    Narrow floats that are too large to be exact are refused, since a cast may have rounded them.
    """
    array = as_numbers(inputs)
    if array.dtype.type not in FORMATS:
        return array
    exact, ids = 2 ** (FORMATS[array.dtype.type].mantissa_bits + 1), array.astype(np.float64)
    if array.itemsize <= 2 and (abs(ids) >= exact).any():
        raise ValueError(
            f"got ids in {array.dtype}, which cannot tell those from {exact} on apart: pass them "
            "as integers, or give the layers before this one dtype='float32'"
        )
    return ids


def as_integers(inputs: Any) -> NDArray:
    """Return whole numbers of any dtype as int64."""
    array = as_ids(inputs)
    with errstate(invalid="ignore"):
        integers = array.astype(np.int64)
    if (wrong := np.asarray(integers != array)).any():
        raise ValueError(
            f"expected whole numbers that fit int64, got {array[wrong][0]}: round them, or put "
            "them in bins with Discretization"
        )
    return integers


def parts_of(data: Any, batch_size: int | None, steps: int | None) -> Iterator[NDArray]:
    """Yield the arrays of what `adapt` is given: an array, a list, or an iterable of arrays."""
    steps = None if steps is None else _arguments.integer("steps", steps)
    size = _arguments.integer("batch_size", 32 if batch_size is None else batch_size)
    if isinstance(data, Mapping):
        raise TypeError(f"cannot adapt to a dict with keys {list(data)}: pass one of its columns")
    is_rows = isinstance(data, list | tuple) and not any(hasattr(x, "shape") for x in data)
    if is_rows and steps:
        data, steps = data[: steps * size], None
    if np.isscalar(data) or hasattr(data, "shape") or (is_rows and all(map(np.isscalar, data))):
        yield np.atleast_1d(as_array(data))[: steps and steps * size]
    else:
        yield from (np.atleast_1d(as_array(part)) for part in itertools.islice(data, steps))
