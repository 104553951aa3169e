"""GGUF files, as the gguf package writes them."""

import gguf
import numpy as np


def write_gguf(path, tensors, metadata=(), **options):
    """Write arrays, or pairs of blocks and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, *shape):
    """Return bytes that are so small that any float16 scale among them is finite."""
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(0)
    return rng.integers(0, 64, (*shape[:-1], shape[-1] // size * nbytes), np.uint8), kind
