"""Takes any result apart into arrays, and measures how far two results are from each other."""

import math
import numbers
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from autocast import _objects
from autocast._audit import measures
from autocast._context import errstate
from autocast._numerics.dispatch.casting import imported
from autocast._numerics.dispatch.operands import as_plain, is_float
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Value, is_foreign
from autocast._numerics.formats import NDArray

Output = list[list[NDArray]]  # the arrays in each item of a tuple, or in the one other result

_SINGLES = (numbers.Number, np.generic)
# An array this far below its neighbours is float32's own noise, like the gradient of a key's bias.
_NOISE = 1e-5


class Error(NamedTuple):
    """How far a result is from float32's. None means that it has nothing to measure."""

    whole: float | None = None
    row: float | None = None

    @property
    def worst(self) -> float:
        return max(self.whole or 0.0, self.row or 0.0)


def _is_single(x: Any) -> bool:
    return not x.ndim if issubclass(type(x), Value) else isinstance(x, _SINGLES)


def _from_library(x: Any) -> Iterator[Any]:
    """Yield the values of a frame, a tensor, a masked array or a sparse matrix."""
    if hasattr(x, "columns"):  # Its columns differ in dtype and in scale, so each counts alone too.
        yield from (np.asarray(x[name]) for name in x.columns)
        if is_float(rows := np.asarray(x)):
            yield rows
    elif hasattr(x, "tocoo"):
        yield x.toarray()
    elif isinstance(x, np.ma.MaskedArray):
        yield from (x.filled(0), np.ma.getmaskarray(x))
    else:
        yield np.asarray(imported(x.detach() if hasattr(x, "detach") else x))


def _children(x: Any, reads_text: bool) -> tuple[list[Any], bool]:
    """Return what `x` holds, and whether text in it is a result, as against a name or a path."""
    if isinstance(x, Mapping):
        return list(x.values()), reads_text
    if isinstance(x, np.ndarray):
        return x.ravel().tolist(), reads_text
    if isinstance(x, set | frozenset):
        return [sorted(x, key=repr)], reads_text
    if isinstance(x, _objects.SEQUENCES):
        return list(x), reads_text
    if is_foreign(type(x)):
        return list(_from_library(x)), reads_text
    members = [] if isinstance(x, _objects.CODE) else list(_objects.members(x))
    public = [value for key, value, _ in members if not str(key).startswith("_")]
    values = public or [value for _, value, _ in members]  # Properties may give those out.
    return values, reads_text and hasattr(x, "__dataclass_fields__")


def arrays_in(result: Any) -> list[NDArray]:
    """Return the values in `result` as plain arrays, which may be narrow and may be its own."""
    found, opened, pending = [], {}, [(result, True)]
    while pending:
        x, reads_text = pending.pop()
        is_array = issubclass(type(x), np.ndarray)
        if is_array and is_foreign(type(x)):
            pending += [(part, reads_text) for part in _from_library(x)]
        elif (is_array and not x.dtype.hasobject) or isinstance(x, (Value, *_SINGLES)):
            found.append(as_plain(x))
        elif isinstance(x, str | bytes):
            found += [np.array(x.split())] * reads_text  # A text is compared word by word.
        elif id(x) not in opened:
            opened[id(x)] = x
            children, reads_text = _children(x, reads_text)
            # A list of numbers or of labels is one array, in which a value near 0 is not alone.
            is_series = bool(children) and isinstance(x, list | np.ndarray)
            if is_series and all(map(_is_single, children)):
                found.append(np.array([widen(as_plain(child)) for child in children]))
            elif is_series and all(isinstance(child, str) for child in children):
                found += [np.array(children)] * reads_text
            else:
                pending += [(child, reads_text) for child in reversed(children)]
    return found


def output_of(result: Any) -> Output:
    """Return copies of the values in `result`, which a later run cannot change."""
    parts = result if isinstance(result, tuple) else [result]
    return [[array.copy() for array in arrays_in(part)] for part in parts]


def _as_reals(array: NDArray) -> NDArray:
    """Return wide floats, with two for each complex number."""
    if array.dtype.kind == "c":
        return np.ascontiguousarray(array).view(array.real.dtype)
    return np.asarray(widen(array), None if is_float(array) else np.float64)


def _is_inexact(array: NDArray) -> bool:
    return is_float(array) or array.dtype.kind == "c"


def _float_errors(found: list[NDArray], exact: list[NDArray]) -> Error:
    whole = measures.distance(found, exact)
    if whole in (0, math.inf):
        return Error(whole, whole)
    sizes = [measures.typical_size(x) for x in exact]
    usual = statistics.median_low([size for size in sizes if size] or [0.0])
    rows = [
        measures.row_error(a, b, usual if size < _NOISE * usual else 0.0)
        for a, b, size in zip(found, exact, sizes, strict=True)
    ]
    return Error(whole, max(rows))


def _errors_of_part(found: list[NDArray], exact: list[NDArray]) -> Iterator[Error]:
    if len(found) != len(exact):
        yield Error(math.inf)
        return
    pairs = list(zip(found, exact, strict=True))
    floats = [(a, b) for a, b in pairs if _is_inexact(a) or _is_inexact(b)]
    if any(x.dtype.kind in "OSUTMm" for pair in floats for x in pair):
        yield Error(math.inf)
    elif floats:
        yield _float_errors(*([*map(_as_reals, side)] for side in zip(*floats, strict=True)))
    for a, b in pairs:
        if not (_is_inexact(a) or _is_inexact(b)):
            yield Error(measures.share_that_differs(a, b))


def error_between(found: Output, exact: Output) -> Error:
    """Return the largest errors of the parts of a result. One of another form is infinitely off."""
    if len(found) != len(exact):
        return Error(math.inf)
    with errstate(all="ignore"):
        errors = [x for pair in zip(found, exact, strict=True) for x in _errors_of_part(*pair)]
    columns = zip(*errors, strict=True)
    return Error(*(max((x for x in column if x is not None), default=None) for column in columns))
