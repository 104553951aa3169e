"""A Llama-like decoder with a preallocated cache, and transposed weights kept by its constructors.

    python examples/llama.py --dtype float16 --prompt "The capital of France is"
    python examples/llama.py --gguf SmolLM2-135M-Instruct-Q4_K_M.gguf

It downloads SmolLM2 135M, and needs the gpt2 extra. Against a float32 program, two functions are
decorated, and the cache is made in the compute dtype.

With --gguf, which needs the gguf extra, the same code runs on that file's blocks, and --model gives
only the tokenizer. GGUF permutes the rows of Llama's query and key matrices, so that the features
that are rotated together are neighbours. It does not permute Qwen's. `load` gives them as stored.
"""

import argparse
import itertools
import json
import sys

import numpy as np
from gpt2 import find_model, load_tokenizer, softmax

import autocast

# Hugging Face's names for GGUF's tensors, and for its settings.
GGUF_TENSORS = {
    "blk": "model.layers",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
GGUF_SETTINGS = {
    "llama.block_count": "num_hidden_layers",
    "llama.embedding_length": "hidden_size",
    "llama.attention.head_count": "num_attention_heads",
    "llama.attention.head_count_kv": "num_key_value_heads",
    "llama.attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "llama.rope.freq_base": "rope_theta",
}


@autocast.full_precision  # the squares reach 7e8
def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon) * weight


def rotate(x, angles, interleaved):
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class Block:
    def __init__(self, weight, config, context, dtype):
        self.q, self.k, self.v, self.o = (weight(f"self_attn.{x}_proj").T for x in "qkvo")
        self.gate, self.up, self.down = (weight(f"mlp.{x}_proj").T for x in ("gate", "up", "down"))
        self.norms = weight("input_layernorm"), weight("post_attention_layernorm")
        self.epsilon, self.heads = config["rms_norm_eps"], config["num_attention_heads"]
        self.interleaved = config.get("rope_interleaved", False)
        shape = 2, config["num_key_value_heads"], context, config["hidden_size"] // self.heads
        self.keys, self.values = autocast.cast(np.zeros(shape), dtype)

    def attend(self, x, start, angles):
        end, (groups, _, width) = start + len(x), self.keys.shape
        q, k, v = (
            (x @ w).reshape(len(x), -1, width).swapaxes(0, 1) for w in (self.q, self.k, self.v)
        )
        q, k = (rotate(x, angles, self.interleaved) for x in (q, k))
        self.keys[:, start:end], self.values[:, start:end] = k, v
        k, v = (np.repeat(x[:, :end], self.heads // groups, 0) for x in (self.keys, self.values))
        scores = q @ k.mT / np.sqrt(width)
        scores += np.triu(np.full((len(x), end), -np.inf), start + 1)
        return (softmax(scores) @ v).swapaxes(0, 1).reshape(len(x), -1) @ self.o

    def __call__(self, x, start, angles):
        x = x + self.attend(rms_norm(x, self.norms[0], self.epsilon), start, angles)
        normal = rms_norm(x, self.norms[1], self.epsilon)
        half = normal @ self.gate / 2
        return x + half * (1 + np.tanh(half)) * (normal @ self.up) @ self.down


class Llama:
    def __init__(self, weights, config, dtype, context=256):
        self.table, self.norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        self.head = weights.get("lm_head.weight", self.table).T
        self.epsilon = config["rms_norm_eps"]
        self.blocks = [
            Block(lambda x, i=i: weights[f"model.layers.{i}.{x}.weight"], config, context, dtype)
            for i in range(config["num_hidden_layers"])
        ]
        width = config["hidden_size"] // config["num_attention_heads"]
        rates = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
        rates /= np.asarray(weights.get("rope_freqs.weight", 1))  # GGUF has this for Llama 3.1.
        self.angles = np.outer(np.arange(context), rates).astype(np.float32)

    def __call__(self, ids, start=0):
        """Return the logits of `ids`, which follow `start` tokens in the cache."""
        x = self.table[ids]
        for block in self.blocks:
            x = block(x, start, self.angles[start : start + len(ids)])
        return rms_norm(x, self.norm, self.epsilon) @ self.head

    def generate(self, ids, rng):
        start = 0
        while start + len(ids) <= len(self.angles):
            start, ids = start + len(ids), [sample(self(ids, start)[-1], rng)]
            yield ids[0]


@autocast.full_precision  # narrow probabilities do not sum to one closely enough for `choice`
def sample(logits, rng, temperature=0.7):
    return int(rng.choice(len(logits), p=softmax(logits / temperature)))


def from_gguf(tensors, metadata):
    """Return the weights and the config that `Llama` takes."""
    if (architecture := metadata.get("general.architecture")) != "llama":
        sys.exit(f"the model's architecture is {architecture}: name a GGUF file of a Llama model")
    names = (".".join(GGUF_TENSORS.get(x, x) for x in name.split(".")) for name in tensors)
    config = {name: metadata[key] for key, name in GGUF_SETTINGS.items()}
    return dict(zip(names, tensors.values(), strict=True)), config | {"rope_interleaved": True}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", help="a GGUF file of that model, to take the weights from")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--prompt", default="The best way to learn a new language is")
    options = parser.parse_args(arguments)

    folder = find_model(options.model)
    weights = autocast.load(options.gguf or folder, dtype=options.dtype)
    if options.gguf:
        weights, config = from_gguf(weights, autocast.load_metadata(options.gguf))
    else:
        config = json.loads((folder / "config.json").read_bytes())
    model, tokenizer = Llama(weights, config, options.dtype), load_tokenizer(folder)
    prompt = tokenizer.encode(options.prompt).ids
    with autocast.enable_auto_cast_variables(options.dtype):
        tokens = [*itertools.islice(model.generate(prompt, np.random.default_rng(0)), 40)]
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
