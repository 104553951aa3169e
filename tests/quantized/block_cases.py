"""QuantizedArrays in every format, with their values as gguf and ml_dtypes decode them."""

import gguf
import numpy as np
from hypothesis import strategies as st
from support import BF16, E4M3, F16, F32, seeds

import autocast
from autocast._numerics.dispatch.quantized import from_blocks
from autocast._numerics.formats import BLOCK_FORMATS

AS_GGUF_WRITES = ["q8_0", "q5_0", "q4_0", "mxfp4"]
WRITTEN = [*AS_GGUF_WRITES, "iq4_nl", "e4m3", "e4m3_32", "float16", "bfloat16"]
# Where each format that is only read has its float16 scales.
_SCALES = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_k": (0, 2), "q5_k": (0, 2), "q6_k": (208,)}
ALL = [*WRITTEN, *_SCALES]

written_formats, all_formats = st.sampled_from(WRITTEN), st.sampled_from(ALL)


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def decoded(q):
    """Return the values of a QuantizedArray, from its bytes alone."""
    blocks, name = np.array(q.to_blocks(), order="C"), q.format.name
    if not q.size:
        return np.zeros(q.shape, F32)
    if name in ("float16", "bfloat16"):
        values = blocks.view(F16 if name == "float16" else BF16).astype(F32)
    elif name.startswith("e4m3"):
        each = blocks.reshape(-1, 132 if name == "e4m3" else 36)
        values = each[:, :4].copy().view("<f4") * each[:, 4:].view(E4M3).astype(F32)
    else:
        values = gguf.dequantize(blocks, ggml_type(name))
    rows = values.reshape(*blocks.shape[:-1], -1)[..., : q.shape[q.axis]]
    return np.moveaxis(rows, -1, q.axis)


def made(name, shape, axis=-1, seed=0):
    """Return ordinary weights. A format that autocast cannot write gets random codes."""
    rng = np.random.default_rng(seed)
    if name in WRITTEN:
        return autocast.quantize(rng.normal(0, 1, shape).astype(F32), name, axis=axis)
    format, axis = BLOCK_FORMATS[name], axis % len(shape)
    count = np.prod(np.delete(shape, axis), dtype=int) * -(-shape[axis] // format.block_size)
    blocks = rng.integers(0, 256, (count, format.block_bytes), np.uint8)
    for place in _SCALES[name]:
        scales = rng.normal(0, 0.1 if format.block_size == 32 else 0.002, (count, 1))
        blocks[:, place : place + 2] = scales.astype("<f2").view(np.uint8)
    return from_blocks(blocks, format, shape, axis)


@st.composite
def quantized_arrays(draw, shape, formats=all_formats):
    shape = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    return made(draw(formats), shape, draw(st.integers(0, len(shape) - 1)), draw(seeds))
