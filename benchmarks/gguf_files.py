"""Runs Q4_K_M files from llama-quantize in examples/llama.py, and compares it with llama.cpp.

    python -m benchmarks.gguf_files

It needs the gguf and gpt2 extras, llama-cpp-python, and llama-quantize on the PATH. It exits with
an error if the two disagree by more than llama.cpp's own rounding explains.
"""

import argparse
import functools
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import autocast
from benchmarks.gguf_writer import write_model

sys.path.append(str(Path(__file__).parents[1] / "examples"))  # They import each other by name.
import gpt2
import llama

TOKENS = 512
# The rows of SmolLM2 are mostly 576 long, which the K formats' blocks of 256 do not divide.
WIDE_CONFIG = {
    "vocab_size": 2048,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": TOKENS,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}


def add_tokenizer(writer, folder, config, splitting="smollm"):
    """Add a byte-level BPE tokenizer. `splitting` is llama.cpp's name for how it finds words."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids, merges = tokenizer["model"]["vocab"] | added, tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if x in added else "NORMAL"] for x in tokens])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def write_gguf(path, weights, config, tokenizer_folder=None, kind=gguf.GGMLQuantizationType.BF16):
    """Write a Llama model's weights and config from Hugging Face, with matrices of type `kind`."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half, tensors = config["hidden_size"] // config["num_attention_heads"] // 2, {}
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates a head's neighbouring features, where transformers pairs its halves.
            weight = (
                weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            )
        tensors[names.get_name(name, try_suffixes=[".weight"])] = weight
    add = functools.partial(add_tokenizer, folder=tokenizer_folder, config=config)
    write_model(
        path,
        "llama",
        tensors,
        add if tokenizer_folder else None,
        kind.name,
        block_count=config["num_hidden_layers"],
        context_length=config["max_position_embeddings"],
        feed_forward_length=config["intermediate_size"],
        head_count=config["num_attention_heads"],
        head_count_kv=config["num_key_value_heads"],
        layer_norm_rms_eps=config["rms_norm_eps"],
        rope_freq_base=config["rope_theta"],
    )


def random_weights(config):
    rng = np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {f"self_attn.{x}_proj": (shared if x in "kv" else width, width) for x in "qkvo"}
    block |= {f"mlp.{x}_proj": (inner, width) for x in ("gate", "up")}
    block |= {"mlp.down_proj": (width, inner)}
    block |= {f"{x}_layernorm": (width,) for x in ("input", "post_attention")}
    layers = range(config["num_hidden_layers"])
    shapes = {f"model.layers.{i}.{name}": shape for i in layers for name, shape in block.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], width))
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
        for name, shape in (shapes | {"model.norm": (width,)}).items()
    }


def run_tool(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr)


def logits_of_llama_cpp(path, ids):
    """Return the logits after each token. Attention and its cache are in float32."""
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = len(ids)
    options.n_threads = options.n_threads_batch = autocast.get_num_threads()
    options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
    options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama_cpp.llama_init_from_model(model, options)
    tokens, wanted = np.array(ids, np.int32), np.ones(len(ids), np.int8)
    batch = llama_cpp.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(ids))
    batch.logits = np.ctypeslib.as_ctypes(wanted)
    if llama_cpp.llama_decode(context, batch):
        sys.exit(f"llama.cpp could not run {path}")
    shape = len(ids), llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape).copy()
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return logits


def logits_of_example(tensors, metadata, ids, dtype):
    model = llama.Llama(*llama.from_gguf(tensors, metadata), dtype, len(ids))
    with autocast.enable_auto_cast_variables(dtype):
        return np.asarray(model(ids), np.float64)


def agreement(logits, reference):
    """Return the share of positions with the same likeliest token, and the mean KL divergence."""
    p, q = (autocast.nn.log_softmax(np.asarray(x, np.float64)) for x in (reference, logits))
    return np.mean(p.argmax(1) == q.argmax(1)), np.mean(np.sum(np.exp(p) * (p - q), 1))


def compare(title, wide, ids):
    """Quantize the file `wide`, print how the ways to run it agree, and return whether they do."""
    small, decoded = wide.with_name("Q4_K_M.gguf"), wide.with_name("decoded.gguf")
    run_tool("llama-quantize", wide, small, "Q4_K_M")
    run_tool("llama-quantize", "--allow-requantize", small, decoded, "F32")
    tensors, metadata = autocast.load(small), autocast.load_metadata(small)
    exact = {
        x.name: gguf.dequantize(x.data, x.tensor_type).astype(np.float64)
        for x in gguf.GGUFReader(small).tensors
    }
    logits = {
        "float64": logits_of_example(exact, metadata, ids, "float64"),
        "llama.cpp": logits_of_llama_cpp(small, ids),
        # With float32 weights, llama.cpp does not round its activations to 8 bits.
        "llama.cpp, decoded": logits_of_llama_cpp(decoded, ids),
        **{
            f"autocast, {dtype}": logits_of_example(tensors, metadata, ids, dtype)
            for dtype in ("float32", "float16", "bfloat16")
        },
    }
    formats = [x.format.name for x in tensors.values() if isinstance(x, autocast.QuantizedArray)]
    counts = ", ".join(f"{formats.count(name)} {name}" for name in sorted({*formats}))
    print(f"\n{title}, {len(ids)} tokens: {counts}\n")
    print("| Run | Top-1 as llama.cpp | KL from llama.cpp | Top-1 as float64 | KL from float64 |")
    print("| --- " * 5 + "|")
    for name, x in logits.items():
        pairs = (agreement(x, logits[other]) for other in ("llama.cpp", "float64"))
        print(f"| {name} |", *(f"{top:.1%} | {kl:.1e} |" for top, kl in pairs), flush=True)
    ours, theirs = logits["autocast, float32"], logits["llama.cpp"]
    is_explained = agreement(ours, theirs)[1] < 1.1 * agreement(logits["float64"], theirs)[1]
    return is_explained and agreement(ours, logits["llama.cpp, decoded"])[1] < 1e-6


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    if not shutil.which("llama-quantize"):
        sys.exit("llama-quantize is not on the PATH: install llama.cpp, as from conda-forge")
    from pydoc_data.topics import topics  # English text that comes with Python

    folder = gpt2.find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = json.loads((folder / "config.json").read_bytes())
    text_ids = gpt2.load_tokenizer(folder).encode(" ".join(topics["objects"].split())).ids
    random_ids = np.random.default_rng(0).integers(WIDE_CONFIG["vocab_size"], size=TOKENS)
    with tempfile.TemporaryDirectory() as temporary:
        write_gguf(wide := Path(temporary, "BF16.gguf"), autocast.load(folder), config, folder)
        agrees = compare("SmolLM2-135M-Instruct", wide, text_ids[:TOKENS])
        write_gguf(wide, random_weights(WIDE_CONFIG), WIDE_CONFIG)
        agrees &= compare("Random weights", wide, random_ids)
    if not agrees:
        sys.exit("autocast differs from llama.cpp by more than llama.cpp's rounding explains")


if __name__ == "__main__":
    main()
