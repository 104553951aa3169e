"""Float8 codes, and the scales that transformers and compressed-tensors store beside them."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from autocast._checkpoint.dtypes import DTYPES, FLOAT8
from autocast._checkpoint.model_files import Checkpoint, read_json
from autocast._checkpoint.tensor_file import TensorFile, unreadable
from autocast._context import errstate
from autocast._numerics.dispatch.quantized import QuantizedArray, from_blocks
from autocast._numerics.formats import (
    BLOCK_FORMATS,
    FLOAT32,
    FLOAT64,
    FORMATS,
    BlockFormat,
    DType,
    NDArray,
)
from autocast._numerics.kernels.conversion import to_float32

Shape = tuple[int, ...]

DEQUANTIZED = (
    "Load it without a dtype or weights to get it as stored, or use a model that is not quantized"
)
E4M3_FORMATS = BLOCK_FORMATS["e4m3"], BLOCK_FORMATS["e4m3_32"]
_LARGEST_CODE = 448
_SMALLEST_BLOCK = 16  # No known scheme has smaller ones.


def scale_of(checkpoint: Checkpoint, name: str) -> str | None:
    """Return the name of the scale that a tensor of float8 codes is multiplied by, if any.

    transformers multiplies by its ``_scale_inv`` too, despite the name.
    """
    if checkpoint.files[name].entries[name].code not in FLOAT8:
        return None
    suffixes = ("_scale_inv", "_scale") if name.endswith("weight") else ("_scale_inv",)
    return next((name + x for x in suffixes if name + x in checkpoint.files), None)


def _stated_blocks(folder: Path) -> list[Shape]:
    """Return the shapes of block that a model's config.json names."""
    stated = []
    # The file may be absent, or be another program's. The shapes alone then decide.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        config = read_json(folder / "config.json")["quantization_config"]
        stated.append(config.get("weight_block_size"))
        for group in config["config_groups"].values():
            weights = group["weights"] or {}
            stated += [weights.get("block_structure"), [1, weights.get("group_size")]]
    lists = (block for block in stated if isinstance(block, list))
    return [tuple(block) for block in lists if all(type(n) is int and n > 0 for n in block)]


def _block_length(length: int, count: int, divides: bool) -> int:
    """Return the length of `count` blocks that cover `length`, of which the last may be short.

    Several can fit: 192 is 128 and 64, or twice 96. Blocks are powers of two in practice, and at
    most one of those fits. It is taken, unless the scheme is one that `divides` evenly.
    """
    least = math.ceil(length / count)
    power = 1 << (least - 1).bit_length()
    is_usual = power >= _SMALLEST_BLOCK and math.ceil(length / power) == count and not divides
    return least if length % count == 0 and not is_usual else power


def _block_shape(shape: Shape, grid: Shape, scale: str, folder: Path) -> Shape | None:
    """Return the shape of the blocks that cut `shape` into `grid`, if there is one."""
    if len(grid) != len(shape) or 0 in grid:
        return None
    # compressed-tensors' groups lie along a row, and must divide it.
    divides = scale.endswith("_scale") and grid[:-1] == shape[:-1]
    inferred = tuple(_block_length(n, k, divides) for n, k in zip(shape, grid, strict=True))
    for block in (*_stated_blocks(folder), inferred):
        block = ((1,) * len(shape) + block)[-len(shape) :]
        if tuple(math.ceil(n / b) for n, b in zip(shape, block, strict=True)) == grid:
            return tuple(map(min, block, shape))
    return None


def _grid_of(checkpoint: Checkpoint, name: str, scale: str) -> tuple[NDArray, Shape]:
    """Return the scales, with an axis for each of the codes', and the shape that one is for."""
    file, scales = checkpoint.files[name], checkpoint.files[scale].read(scale, None)
    stored = f"{scales.dtype} of shape {scales.shape}"
    shape = file.entries[name].shape or (1,)
    if scales.dtype == np.uint8:
        scales = scales.view(DTYPES["F8_E8M0"])
    if scales.size == 1:
        scales = scales.reshape(())
    if scales.shape == shape[: scales.ndim]:  # There is one for all, for each expert or each row.
        scales = scales.reshape(scales.shape + (1,) * (len(shape) - scales.ndim))
    block = _block_shape(shape, scales.shape, scale, file.path.parent)
    if block is None or scales.dtype.type not in FORMATS:
        raise unreadable(
            file.path,
            f"{scale!r} is {stored}, but {name!r} of shape {shape} needs a float for the tensor, "
            "or for each row, group or block. Put the model's config.json beside it, if that has "
            f"the size of the blocks. {DEQUANTIZED}",
        )
    return scales, block


def _rows_with_scales(
    file: TensorFile, name: str, scales: NDArray, block: Shape
) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield some rows of codes at a time, and the scales along each."""
    shape, start = file.entries[name].shape or (1,), 0
    for codes in file.rows(name):
        # A leading axis of one makes a vector into a row.
        index = np.unravel_index(np.arange(start, start := start + len(codes)), (1, *shape[:-1]))
        yield codes, scales[None][tuple(x // b for x, b in zip(index, (1, *block), strict=False))]


def scaled_rows(checkpoint: Checkpoint, name: str, scale: str) -> Iterator[NDArray]:
    """Yield the codes times their scales, some rows at a time, in float64."""
    file = checkpoint.files[name]
    if 0 in file.entries[name].shape:
        return
    scales, block = _grid_of(checkpoint, name, scale)
    for codes, factors in _rows_with_scales(file, name, scales, block):
        with errstate(all="ignore"):  # Only what is not finite in the file can be so here.
            spread = factors.astype(FLOAT64).repeat(block[-1], 1)[:, : codes.shape[1]]
            scaled = to_float32(codes) * spread
        yield scaled


def read_scaled(checkpoint: Checkpoint, name: str, scale: str, dtype: DType) -> NDArray:
    """Return the weights that codes and their scale stand for, or raise OverflowError."""
    return checkpoint.files[name].gather(name, scaled_rows(checkpoint, name, scale), dtype)


def read_as_blocks(
    checkpoint: Checkpoint, name: str, scale: str, formats: Iterable[BlockFormat]
) -> QuantizedArray | None:
    """Return codes and their scales in the first of `formats` that holds them exactly, if any."""
    file = checkpoint.files[name]
    shape = file.entries[name].shape
    if file.entries[name].code != "F8_E4M3" or not shape or 0 in shape:
        return None
    scales, block = _grid_of(checkpoint, name, scale)
    fitting = (x for x in formats if block[-1] % x.block_size == 0 or block[-1] == shape[-1])
    with errstate(all="ignore"):
        singles = scales.astype(FLOAT32)
        is_exact = scales.itemsize <= singles.itemsize or np.array_equal(singles, scales)
        is_finite = np.isfinite([singles.min() * _LARGEST_CODE, singles.max() * _LARGEST_CODE])
    if (format := next(fitting, None)) is None or not is_exact or not is_finite.all():
        return None
    firsts, start = np.arange(0, shape[-1], size := format.block_size), 0
    layout = [("scale", "<f4"), ("codes", np.uint8, size)]
    blocks = np.empty((math.prod(shape[:-1]), len(firsts)), layout)
    for codes, factors in _rows_with_scales(file, name, singles, block):
        part = blocks[start : (start := start + len(codes))]
        padded = np.pad(codes.view(np.uint8), ((0, 0), (0, -shape[-1] % size)))
        part["scale"] = factors[:, firsts // block[-1]]
        part["codes"] = padded.reshape(len(codes), -1, size)
    return from_blocks(blocks.view(np.uint8), format, shape, len(shape) - 1)
