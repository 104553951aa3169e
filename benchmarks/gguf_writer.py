"""Writes a model as a GGUF file that llama.cpp can run."""

import numpy as np


def write_model(path, architecture, tensors, add_tokenizer=None, kind="BF16", **settings):
    """Write a GGUF file with matrices of type `kind`. `settings` name the writer's methods."""
    import gguf

    types, writer = gguf.GGMLQuantizationType, gguf.GGUFWriter(path, architecture)
    tokens, width = tensors["token_embd.weight"].shape
    settings |= {"vocab_size": tokens, "embedding_length": width}
    add_tokenizer(writer) if add_tokenizer else writer.add_tokenizer_model("none")
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, weight in tensors.items():
        stored = kind if weight.ndim == 2 and "position" not in name else "F32"
        blocks = gguf.quantize(np.ascontiguousarray(weight, np.float32), types[stored])
        writer.add_tensor(name, blocks, raw_dtype=types[stored])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
