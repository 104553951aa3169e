"""The decoder in llama.cpp, from a bfloat16 GGUF file of the same weights.

It has its own cache and another order of rotated features, so it does the same work but gives
other logits. `pip install llama-cpp-python gguf` builds it for this CPU.
"""

import functools
import logging
import tempfile
from pathlib import Path

import numpy as np

import autocast
from benchmarks.peers import llama_cpp

_NAMES = {
    **{name: f"attn_{name}" for name in "qkv"},
    **{name: f"ffn_{name}" for name in ("gate", "up", "down")},
    "o": "attn_output",
    "first": "attn_norm",
    "second": "ffn_norm",
    "table": "token_embd",
    "last": "output_norm",
}


def _write(path, weights):
    import gguf

    (tokens, width), writer = weights["table"].shape, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(sum(name.endswith(".q") for name in weights))
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(len(weights["0.up"]))
    writer.add_head_count(width // 64)
    writer.add_head_count_kv(len(weights["0.k"]) // 64)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(tokens)
    writer.add_tokenizer_model("none")
    for name, weight in weights.items():
        layer, _, part = name.rpartition(".")
        kind = gguf.GGMLQuantizationType.BF16 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        name = f"blk.{layer}." * bool(layer) + f"{_NAMES[part]}.weight"
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def side(network):
    ids, _, _, *cache = network.inputs
    cached = cache[0].shape[2] if cache else 0
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, "model.gguf"), network.weights)
        options = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = cached + ids.size
    options.n_threads = options.n_threads_batch = autocast.get_num_threads()
    context = llama_cpp.llama_init_from_model(model, options)

    def read(start, tokens):
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, start, -1)
        batch = llama_cpp.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(tokens))
        assert llama_cpp.llama_decode(context, batch) == 0

    if cached:
        read(0, np.arange(cached, dtype=np.int32))
    return functools.partial(read, cached, ids[0].astype(np.int32))
