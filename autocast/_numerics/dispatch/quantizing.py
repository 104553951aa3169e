"""`quantize`."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from autocast import _nest
from autocast._context import TRACER, setting
from autocast._numerics.dispatch.casting import imported
from autocast._numerics.dispatch.operands import as_plain, is_float, refuse_masked
from autocast._numerics.dispatch.quantized import QuantizedArray, from_blocks
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.value import Readable, Tracked, read_master
from autocast._numerics.formats import FLOAT32, BlockFormat, Format, NDArray
from autocast._numerics.formats.block_formats import row_bytes
from autocast._numerics.formats.weights import WeightsLike, as_weights
from autocast._numerics.kernels import blocks as kernels
from autocast._numerics.kernels.conversion import convert
from autocast._numerics.kernels.tiles import tiles

if TYPE_CHECKING:
    from autocast._numerics.dispatch.signatures import ArrayObject

K = TypeVar("K")

_MOST_LOST = 0.01  # At most this share of a tensor's norm may be lost to underflow.
_PART = 1 << 20  # values that are widened at a time
_LEAVE_OUT = "leave it out with a pattern, as in {'*.mask': None, '*.weight': 'q8_0'}"


def _check(squares: kernels.Squares, format: BlockFormat, name: str, is_whole: bool) -> None:
    if not math.isfinite(squares.total):
        cause = "it has NaN, infinity or a value beyond float32. Mend those, or"
    elif not math.isfinite(squares.lost):
        what = "a scale" if format.block_size > 1 else "one"
        cause = f"its values are so large that {what} overflows. Use bfloat16, or"
    elif is_whole and squares.lost > _MOST_LOST**2 * squares.total:
        share = math.sqrt(squares.lost / squares.total)
        cause = (
            f"its values are so small that underflow loses {share:.0%} of their norm, and at most "
            f"{_MOST_LOST:.0%} may go. Use bfloat16, or"
        )
    else:
        return
    what = repr(name) if name else "the array"
    raise ValueError(f"cannot quantize {what} to {format}: {cause} {_LEAVE_OUT}")


def quantize_rows(
    parts: Iterable[NDArray],
    format: BlockFormat,
    shape: tuple[int, ...],
    name: str,
    axis: int = -1,
    is_whole: bool = True,
) -> QuantizedArray:
    """Quantize a tensor that comes in `parts`: floats, each of some whole rows along `axis`.

    Underflow is judged against the norm of a tensor, and so only if this `is_whole`.
    """
    length, axis = shape[axis], axis % len(shape)
    count = math.prod((*shape[:axis], *shape[axis + 1 :]))
    blocks = np.empty((count, row_bytes(format, length)), np.uint8)
    start, squares = 0, kernels.Squares(0, 0)
    for part in parts if blocks.size else ():
        rows = (part if part.dtype == FLOAT32 else convert(part, FLOAT32)[0]).reshape(-1, length)
        found = kernels.encode(format, rows, blocks[start : (start := start + len(rows))])
        squares = kernels.Squares(*map(operator.add, squares, found))
    _check(squares, format, name, is_whole)
    return from_blocks(blocks, format, shape, axis)


def _parts_of(values: NDArray | QuantizedArray) -> Iterator[NDArray]:
    """Yield whole rows, in their order."""
    part = [*values.shape]
    for axis in range(values.ndim - 1):
        part[axis] = min(part[axis], max(1, _PART // math.prod(part[axis + 1 :])))
    for place in tiles(values.shape, part):
        yield values._part(place) if type(values) is QuantizedArray else values[place]


def quantize_array(
    values: NDArray | QuantizedArray,
    format: BlockFormat,
    name: str,
    axis: int = -1,
    is_whole: bool = True,
) -> QuantizedArray:
    """Quantize a plain array, or a QuantizedArray anew."""
    axis = normalize_axis_index(axis, values.ndim, f"cannot quantize {name or 'the array'}")
    if type(values) is QuantizedArray and (values.format, values.axis) == (format, axis):
        return values
    rows = values.transpose(*range(axis), *range(axis + 1, values.ndim), axis)
    return quantize_rows(_parts_of(rows), format, values.shape, name, axis, is_whole)


def _floats_of(leaf: Any, name: str) -> NDArray | QuantizedArray | None:
    """Return a leaf's values, or None if they are not floats."""
    if isinstance(leaf, Tracked):
        leaf = leaf._concrete(f"Quantizing {name or 'it'}")
    if type(leaf) is QuantizedArray:
        return leaf
    with setting(TRACER, None):
        leaf = imported(read_master(leaf))
    refuse_masked(leaf)
    return as_plain(leaf) if is_float(leaf) else None


def _in_format(leaf: Any, format: Format, name: str, axis: int) -> Any:
    if (values := _floats_of(leaf, name)) is None:
        return leaf
    if type(format) is BlockFormat:
        return quantize_array(values, format, name, axis)
    if type(values) is QuantizedArray:
        return values.dequantize()
    return np.array(round_to(values, FLOAT32))


@overload
def quantize(x: ArrayObject, format: str | Format, *, axis: int = ...) -> QuantizedArray: ...
@overload
def quantize(
    x: ArrayObject, format: Mapping[str, str | Format | None], *, axis: int = ...
) -> Any: ...
@overload
def quantize(x: Mapping[K, Any], format: WeightsLike, *, axis: int = ...) -> dict[K, Any]: ...
@overload
def quantize(x: list[Any], format: WeightsLike, *, axis: int = ...) -> list[Any]: ...
@overload
def quantize(x: tuple[Any, ...], format: WeightsLike, *, axis: int = ...) -> Any: ...
def quantize(x: _nest.Nest, format: WeightsLike, *, axis: int = -1) -> _nest.Nest:
    """Return weights in a smaller format, in which NumPy code can go on using them.

    Parameters
    ----------
    x
        An array, a variable (its master), or a nest of dicts, lists and tuples. Leaves that are
        not floats pass through. An array that is in a nest twice is quantized once.
    format
        A name such as ``"q8_0"``, ``"q4_0"`` or ``"bfloat16"``, in any letter case. In a nest, it
        is for floats of two or more axes, unless padding would make one 128 KB larger than it is
        in 16 bits. Or a mapping from glob patterns over dotted names to a name, to ``"float32"``,
        which gives a plain copy, or to None, which leaves the leaf as it is. The first pattern
        that matches counts.
    axis
        The axis that blocks run along. Products are fastest if it is the one that they sum over.
        It may have any length, but a last, short block is padded to a whole one.

    Returns
    -------
    QuantizedArray or nest
        `x` in the same form, with a `QuantizedArray` for each leaf that was chosen.

    Raises
    ------
    ValueError
        If a format is not one that can be written, a pattern matches no name, or a tensor lacks
        `axis`. If a tensor has NaN or infinity, or values so large that a scale overflows (from
        about 500,000 in ``q4_0``), or so small that underflow loses over 1% of its norm. Short of
        that, a block whose scale underflows becomes zeros.
    TypeError
        If `x` is a single value or array that is not of floats, a list of Python numbers, or a
        masked array.

    Examples
    --------
    >>> quantize({"w": np.ones((4, 32)), "b": np.zeros(2)}, "q8_0")
    {'w': QuantizedArray(shape=(4, 32), format='q8_0', axis=1), 'b': array([0., 0.])}

    The last axis of a convolution's kernel is short, so name the axis of its channels.

    >>> quantize(np.ones((256, 64, 3, 3)), "q8_0", axis=1).nbytes
    156672
    """
    if (weights := as_weights(format)) is None:
        raise TypeError("expected a format, got None: name one, such as 'q8_0'")
    axis, x = operator.index(axis), _nest.opened(x)
    if not isinstance(x, _nest.CONTAINERS):
        name = x.name if isinstance(x, Readable) and hasattr(x, "name") else ""
        if (values := _floats_of(x, name)) is None:
            what = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"can only quantize floats, got {what}: pass an array of them")
        weights.require_matches([name])
        chosen = weights.bare or weights.format_of(name, values.shape)
        return x if chosen is None else _in_format(values, chosen, name, axis)

    leaves = [*_nest.leaves_with_paths(x)]
    if leaves and all(type(leaf) in (int, float) for _, leaf in leaves):
        raise TypeError("can only quantize arrays, got Python numbers alone: use np.array on them")
    weights.require_matches([name for name, _ in leaves])
    names, done = (name for name, _ in leaves), {}

    def quantized(leaf: Any) -> Any:
        name = next(names)
        if (chosen := weights.format_of(name, getattr(leaf, "shape", ()), axis)) is None:
            return leaf
        if (key := (id(leaf), chosen.name)) not in done:
            done[key] = _in_format(leaf, chosen, name, axis)
        return done[key]

    return _nest.map_leaves(quantized, x)
