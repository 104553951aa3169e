"""Encodes and decodes rows of blocks, in C where that knows the format."""

import math
from typing import NamedTuple

import numpy as np

from autocast._context import errstate
from autocast._numerics.formats import FLOAT32, FLOAT64, BlockFormat, NDArray
from autocast._numerics.kernels.backend import NATIVE, native
from autocast._numerics.kernels.conversion import convert, to_float32
from autocast._numerics.kernels.tiles import spans

# The C extension's number for each format.
KINDS = {name: kind for kind, name in enumerate(native.block_kinds())} if NATIVE else {}
_PART = 1 << 16  # values, which the reference implementations take at a time


class Squares(NamedTuple):
    """Sums of squares: of some values, and of what the rounding of their scales has changed.

    The first is not finite if a value is not. Otherwise the second is not if a scale overflowed.
    """

    total: float
    lost: float


def _encode_floats(format: BlockFormat, rows: NDArray, blocks: NDArray) -> Squares:
    """Encode a format that is a dtype, for which the casts have kernels."""
    stored, _ = convert(rows, format.storage)
    blocks.view(format.storage)[...] = stored
    errors = to_float32(stored) - rows
    return Squares(*(float(np.einsum("ij,ij", x, x, dtype=FLOAT64)) for x in (rows, errors)))


def _encode_reference(format: BlockFormat, rows: NDArray, blocks: NDArray) -> Squares:
    assert format._encode is not None
    padding = (0, 0), (0, -rows.shape[1] % format.block_size)
    values = np.pad(rows, padding).reshape(-1, format.block_size)
    encoded, errors = format._encode(values)
    blocks[...] = encoded.reshape(blocks.shape)
    squares = np.einsum("ij,ij->i", values, values, dtype=FLOAT64)
    return Squares(float(squares.sum()), float((squares * errors**2).sum()))


def encode(format: BlockFormat, rows: NDArray, blocks: NDArray) -> Squares:
    """Encode each row of a float32 matrix into that row of `blocks`, which is C-contiguous."""
    if not rows.size:
        return Squares(0, 0)
    if format.name in KINDS:
        squares = native.encode_blocks(KINDS[format.name], rows, blocks)
        if squares is not NotImplemented:
            return Squares(*squares)
    encoder = _encode_floats if format.block_size == 1 else _encode_reference
    with errstate(all="ignore"):
        parts = spans(len(rows), max(1, _PART // rows.shape[1]))
        return Squares(*np.sum([encoder(format, rows[x], blocks[x]) for x in parts], 0))


def decode(format: BlockFormat, blocks: NDArray, length: int) -> NDArray:
    """Return the first `length` values of each row of `blocks`, as a new float32 array."""
    shape = (*blocks.shape[:-1], length)
    if not math.prod(shape):
        return np.zeros(shape, FLOAT32)
    if format.block_size == 1:
        return to_float32(blocks.view(format.storage))
    rows = np.ascontiguousarray(blocks).reshape(-1, blocks.shape[-1])
    if format.name in KINDS:
        return native.decode_blocks(KINDS[format.name], rows, length).reshape(shape)
    values = np.empty((len(rows), length), FLOAT32)
    for span in spans(len(rows), max(1, _PART // length)):
        with errstate(all="ignore"):  # A file may hold any scale.
            part = format._decode(rows[span].reshape(-1, format.block_bytes))
        values[span] = part.reshape(len(values[span]), -1)[:, :length]
    return values.reshape(shape)
