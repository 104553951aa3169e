"""Decoders in llama.cpp, from GGUF files of the same weights.

It has its own cache and another order of rotated features, so it does the same work but gives
other logits. `pip install llama-cpp-python gguf` builds it for this CPU.
"""

import functools
import logging
import tempfile
from pathlib import Path

import numpy as np

import autocast
from benchmarks.gguf_writer import write_model
from benchmarks.peers import llama_cpp

FILE_TYPES = {"bfloat16": 32, "q8_0": 7, "q5_0": 8, "q4_0": 2, "iq4_nl": 25}  # its `llama_ftype`

_NAMES = {
    **{name: f"attn_{name}" for name in "qkv"},
    **{name: f"ffn_{name}" for name in ("gate", "up", "down")},
    "o": "attn_output",
    "first": "attn_norm",
    "second": "ffn_norm",
    "table": "token_embd",
    "last": "output_norm",
}


def _write_decoder(path, weights):
    tensors = {}
    for name, weight in weights.items():
        layer, _, part = name.rpartition(".")
        tensors[f"blk.{layer}." * bool(layer) + f"{_NAMES[part]}.weight"] = weight
    write_model(
        path,
        "llama",
        tensors,
        block_count=sum(name.endswith(".q") for name in weights),
        context_length=4096,
        feed_forward_length=len(weights["0.up"]),
        head_count=len(weights["0.q"]) // 64,
        head_count_kv=len(weights["0.k"]) // 64,
        layer_norm_rms_eps=1e-5,
    )


def write_gpt2(path, weights, config, add_tokenizer=None):
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    write_model(
        path,
        "gpt2",
        {
            names.get_name(name, (".weight", ".bias")): w.T if ".c_" in name else w
            for name, w in weights.items()
        },
        add_tokenizer,
        block_count=config["n_layer"],
        context_length=config["n_positions"],
        feed_forward_length=4 * config["n_embd"],
        head_count=config["n_head"],
        layer_norm_eps=1e-5,
    )


def _start():
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()


def quantized(path, format):
    """Return the path of a copy of a file, with all its matrices in `format`."""
    _start()
    options, copy = llama_cpp.llama_model_quantize_default_params(), path.with_stem(format)
    options.ftype, options.pure = FILE_TYPES[format], True
    options.nthread = autocast.get_num_threads()
    assert llama_cpp.llama_model_quantize(bytes(path), bytes(copy), options) == 0
    return copy


def forward_pass(write, format, ids, cached):
    """Return a function that reads `ids` after `cached` others, with what `write(path)` writes."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.gguf"))
        path, options = quantized(path, format), llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = cached + len(ids)
    options.n_threads = options.n_threads_batch = autocast.get_num_threads()
    context = llama_cpp.llama_init_from_model(model, options)

    def read(start, tokens):
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, start, -1)
        batch = llama_cpp.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(tokens))
        assert llama_cpp.llama_decode(context, batch) == 0

    if cached:
        read(0, np.arange(cached, dtype=np.int32))
    return functools.partial(read, cached, np.array(ids, np.int32))


def side(network, format="bfloat16"):
    ids, _, _, *cache = network.inputs
    write = functools.partial(_write_decoder, weights=network.weights)
    return forward_pass(write, format, ids[0], cache[0].shape[2] if cache else 0)
