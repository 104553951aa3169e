"""Makes the candidates for a tensor: its values in each format, and their likely cost."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from autocast._calibration import rounding
from autocast._calibration.statistics import BLOCK, Layout, Moments
from autocast._context import errstate
from autocast._numerics.dispatch.quantized import QuantizedArray, from_blocks
from autocast._numerics.dispatch.quantizing import quantize_array
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import BLOCK_FORMATS, FLOAT32, NDArray
from autocast._numerics.kernels.tiles import spans

_ROWS = 2048  # So many rows are rounded together, while their blocks stay in the cache.
_VALUES = 1 << 22


class Candidate(NamedTuple):
    format: str
    nbytes: int
    cost: float  # the squared error of the tensor's products, in units that its candidates share
    values: Callable[[], Any]


def is_finite(master: NDArray) -> bool:
    """Return whether it is that in float32."""
    with errstate(all="ignore"):
        return bool(np.isfinite(round_to(master, FLOAT32).sum(dtype=np.float64)))


def least_bytes(master: NDArray, layout: Layout | None) -> int:
    if layout is None:
        return unrounded(master).nbytes
    blocks = len(layout.sets) * math.prod(layout.padded) // BLOCK
    smallest = min(BLOCK_FORMATS[name].block_bytes for name in rounding.GRIDS)
    return min(blocks * smallest, 2 * math.prod(layout.shape))


def unrounded(master: NDArray) -> Candidate:
    return Candidate("float32", 4 * master.size, 0, lambda: np.array(round_to(master, FLOAT32)))


def _parts(
    master: NDArray, layout: Layout, moments: Moments
) -> Iterator[tuple[NDArray, slice, NDArray, rounding.Factors]]:
    """Yield some rows' numbers, a segment, the values there, and the factors for them."""
    arranged = master.transpose(layout.order).reshape(len(layout.sets), -1)
    places = np.sort(layout.columns)  # These are the places of the columns of `arranged`.
    for number, segment in enumerate(layout.segments):
        first, last = np.searchsorted(places, [segment.start, segment.stop])
        is_real = np.isin(np.arange(segment.start, segment.stop), places[first:last])
        for each in np.unique(layout.sets).tolist():
            sums = moments.sums.pop((each, number), None)
            factors = rounding.factors_of(sums, moments.counts[each], is_real, layout.is_shared)
            members = np.flatnonzero(layout.sets == each)
            for span in spans(len(members), min(_ROWS, _VALUES // len(is_real))):
                rows = np.zeros((len(members[span]), len(is_real)), FLOAT32)
                rows[:, is_real] = round_to(arranged[members[span], first:last], FLOAT32)
                yield members[span], segment, rows, factors


def _as_array(blocks: NDArray, name: str, layout: Layout) -> QuantizedArray:
    *others, axis = layout.order
    blocks = blocks.reshape(*(layout.shape[x] for x in others), -1)
    arranged = blocks.transpose(*np.argsort(others), -1)
    return from_blocks(arranged, BLOCK_FORMATS[name], layout.shape, axis)


def candidates_for(master: NDArray, layout: Layout, moments: Moments) -> list[Candidate]:
    """Fit each format to a tensor of finite values. It uses the moments up."""
    count = math.prod(layout.padded) // BLOCK
    blocks = {
        name: np.empty((len(layout.sets), count, BLOCK_FORMATS[name].block_bytes), np.uint8)
        for name in rounding.GRIDS
    }
    costs = dict.fromkeys([*blocks, "float16", "bfloat16"], 0.0)
    with errstate(all="ignore"):
        for members, segment, rows, factors in _parts(master, layout, moments):
            for name, grid in rounding.GRIDS.items():
                part, cost = rounding.round_rows(grid, rows, factors)
                place = members, slice(segment.start // BLOCK, segment.stop // BLOCK)
                blocks[name][place] = part.reshape(len(rows), -1, blocks[name].shape[2])
                costs[name] += cost
            for name in ("float16", "bfloat16"):
                errors = rows - round_to(round_to(rows, BLOCK_FORMATS[name].storage), FLOAT32)
                costs[name] += rounding.plain_cost(errors, factors)
    arrays = {name: _as_array(x, name, layout) for name, x in blocks.items()}
    found = [
        Candidate(name, q.nbytes, costs[name], functools.partial(arrays.get, name))
        for name, q in arrays.items()
    ]
    for name in ("float16", "bfloat16"):
        make = functools.partial(quantize_array, master, BLOCK_FORMATS[name], "", -1, False)
        found.append(Candidate(name, 2 * master.size, costs[name], make))
    return [x for x in found if math.isfinite(x.cost)] + [unrounded(master)]
