"""Elementwise work on large operands, one block at a time, so that none is widened whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast._context import OBSERVER, errstate

_BLOCK = 1 << 15


def is_large(values: Sequence[Any]) -> bool:
    """Return whether `values` are ordinary arrays and numbers that broadcast to several blocks."""
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    return (
        math.prod(array.size for array in arrays) > _BLOCK
        and OBSERVER.get() is None  # An audit judges a result as a whole.
        and not any(array.dtype.kind in "OSUT" for array in arrays)
        and np.broadcast(*arrays).size > _BLOCK
    )


def in_blocks(
    call: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
    operands: Sequence[Any],
    outs: Sequence[Any],
    order: Any = "K",
) -> tuple[Any, ...]:
    """Return what ``call(operands, outs)`` would. It must fill each of `outs` that is not None."""
    moving = [i for i, operand in enumerate(operands) if np.ndim(operand)]
    # A single value may be a view of an output, and so change between blocks.
    fixed = [x.copy() if isinstance(x, np.ndarray) and not x.ndim else x for x in operands]

    def on_block(blocks: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
        parts = dict(enumerate(fixed)) | dict(zip(moving, blocks, strict=False))
        return call([*parts.values()], outs)

    inputs = [np.asarray(operands[i]) for i in moving]
    with errstate(all="ignore"):
        empty = [None if out is None else np.empty(0, out.dtype) for out in outs]
        samples = on_block([np.empty(0, array.dtype) for array in inputs], empty)
    same = "overlap_assume_elementwise"
    flags: Any = [["readonly", same]] * len(inputs) + [
        ["writeonly", "allocate", "no_subtype"] if out is None else ["readwrite", same]
        for out in outs
    ]
    with np.nditer(
        [*inputs, *outs],
        flags=["external_loop", "buffered", "copy_if_overlap"],
        op_flags=flags,
        op_dtypes=[array.dtype for array in (*inputs, *samples)],
        order=order,
        buffersize=_BLOCK,
    ) as iterator:
        for blocks in iterator:
            on_block(blocks, blocks[len(inputs) :])
        made = iterator.operands[len(inputs) :]
    return tuple(new if out is None else out for new, out in zip(made, outs, strict=True))
