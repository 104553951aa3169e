"""Float8 codes, and the scales that transformers and compressed-tensors store beside them."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from autocast._checkpoint.dtypes import DTYPES, FLOAT8
from autocast._checkpoint.model_files import Checkpoint, read_json
from autocast._checkpoint.tensor_file import CHUNK, unreadable
from autocast._context import errstate
from autocast._numerics.formats import FLOAT64, FORMATS, DType, NDArray
from autocast._numerics.kernels.conversion import to_float32

Shape = tuple[int, ...]

DEQUANTIZED = "Load it without a dtype to get it as stored, or use a model that is not quantized"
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


def _scaled_rows(checkpoint: Checkpoint, name: str, scale: str) -> Iterator[NDArray]:
    """Yield the codes times their scales, some rows at a time, in float64."""
    file, scales = checkpoint.files[name], checkpoint.files[scale].read(scale, None)
    stored = f"{scales.dtype} of shape {scales.shape}"
    shape = file.entries[name].shape or (1,)
    if 0 in shape:
        return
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
    count = max(1, CHUNK // shape[-1])
    for i, codes in enumerate(file.chunks(name, count * shape[-1])):
        rows = to_float32(codes).reshape(-1, shape[-1])
        # A leading axis of one makes a vector into a row.
        index = np.unravel_index(i * count + np.arange(len(rows)), (1, *shape[:-1]))
        factors = scales[None][tuple(x // b for x, b in zip(index, (1, *block), strict=False))]
        with errstate(all="ignore"):  # Only what is not finite in the file can be so here.
            scaled = rows * factors.astype(FLOAT64).repeat(block[-1], 1)[:, : shape[-1]]
        yield scaled


def read_scaled(checkpoint: Checkpoint, name: str, scale: str, dtype: DType) -> NDArray:
    """Return the weights that codes and their scale stand for, or raise OverflowError."""
    return checkpoint.files[name].gather(name, _scaled_rows(checkpoint, name, scale), dtype)
