"""GPT-2 in plain NumPy, run in the precision of your choice.

    python examples/gpt2.py --dtype bfloat16
    python examples/gpt2.py --weights q8_0 q4_0
    python examples/gpt2.py --model distilbert/distilgpt2 --dtype float16 --prompt "Once upon"

The model below is plain NumPy. `main` loads its weights in each format, and opens a scope.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

import autocast

# The model


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)))


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(x, weight, bias, epsilon):
    # Activations reach 3000. Their variance fits float16, though their squares do not.
    mean, variance = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + epsilon) * weight + bias


class GPT2:
    def __init__(self, weights, config):
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
        self.layers, self.heads = config["n_layer"], config["n_head"]
        self.epsilon = config.get("layer_norm_epsilon", 1e-5)
        self.tokens, self.positions = self.weights["wte.weight"], self.weights["wpe.weight"]
        self.output = self.tokens.T

    def linear(self, name, x):
        return x @ self.weights[name + ".weight"] + self.weights[name + ".bias"]

    def norm(self, name, x):
        weight, bias = self.weights[name + ".weight"], self.weights[name + ".bias"]
        return layer_norm(x, weight, bias, self.epsilon)

    def attention(self, name, x, cache):
        length = len(x)
        projected = self.linear(name + ".c_attn", x).reshape(length, 3, self.heads, -1)
        queries, keys, values = projected.transpose(1, 2, 0, 3)
        if name in cache:
            keys = np.concatenate([cache[name][0], keys], axis=1)
            values = np.concatenate([cache[name][1], values], axis=1)
        cache[name] = keys, values
        scores = queries / queries.shape[-1] ** 0.5 @ keys.transpose(0, 2, 1)
        if length > 1:
            seen = keys.shape[1]
            scores = np.where(np.tri(length, seen, seen - length, dtype=bool), scores, -np.inf)
        mixed = (softmax(scores) @ values).transpose(1, 0, 2).reshape(length, -1)
        return self.linear(name + ".c_proj", mixed)

    def hidden(self, ids, cache):
        """Return the last layer's output for `ids`, which follow the tokens in `cache`."""
        start = cache.get("length", 0)
        cache["length"] = start + len(ids)
        x = self.tokens[ids] + self.positions[start : start + len(ids)]
        for layer in range(self.layers):
            h = f"h.{layer}."
            x = x + self.attention(h + "attn", self.norm(h + "ln_1", x), cache)
            inner = gelu(self.linear(h + "mlp.c_fc", self.norm(h + "ln_2", x)))
            x = x + self.linear(h + "mlp.c_proj", inner)
        return self.norm("ln_f", x)

    def logits(self, hidden):
        # They lie near -100, where bfloat16 counts in halves, so ask for them unrounded.
        return np.matmul(hidden, self.output, dtype=np.float32)

    def generate(self, ids):
        """Yield the likeliest next token, again and again."""
        cache = {}
        while True:
            ids = [int(np.argmax(self.logits(self.hidden(ids, cache)[-1])))]
            yield ids[0]


# Running it

TEXT = (
    "The river rises in the hills to the north of the town and reaches the sea forty miles later. "
    "For most of the year it is shallow enough to cross on foot, but in spring, when the snow "
    "melts, it can carry away fences, sheds and whole fields of young wheat. The first bridge was "
    "made of wood and lasted eleven years. The second was made of stone, and it is still there, "
    "although the road now runs over a third, which was built of steel after the war. People who "
    "live near the water keep their books and their best furniture upstairs. They know that the "
    "weather in the mountains matters more than the weather at home, and they listen to the radio "
    "every morning to find out how much rain has fallen there during the night. When the water is "
    "high, the school is closed and the children stand on the old bridge to watch the trees go "
    "by. When it is low, they look for coins and broken plates in the mud. Nobody has ever found "
    "anything of value, but that has not stopped them from looking, and the small museum in the "
    "town hall has three rooms full of the things that they have brought in over the years."
)


def perplexity(model, ids):
    # The model's output is measured in float64, so that the measure adds no error of its own.
    logits = model.logits(model.hidden(ids[:-1], {})).astype(np.float64)
    logits -= logits.max(axis=-1, keepdims=True)
    chosen = logits[np.arange(len(logits)), ids[1:]]
    return float(np.exp(np.mean(np.log(np.exp(logits).sum(axis=-1)) - chosen)))


def decode(model, prompt, count):
    """Return `count` new tokens, and the tokens per second after the first."""
    stream = model.generate(prompt)
    tokens = [next(stream)]  # which reads the prompt
    start = time.perf_counter()
    tokens += [next(stream) for _ in range(count - 1)]
    return tokens, (count - 1) / (time.perf_counter() - start)


def find_model(name):
    """Return the folder of a model, which is downloaded unless `name` is a folder."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import errors, snapshot_download

    try:
        files = ["config.json", "tokenizer.json", "model*.safetensors*"]
        return Path(snapshot_download(name, allow_patterns=files))
    except (OSError, errors.HFValidationError, errors.HfHubHTTPError) as error:
        sys.exit(f"{name!r} is not a folder, and the Hugging Face Hub did not supply it: {error}")


def load_tokenizer(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0 on


def load_model(folder, dtype="float32", weights=None):
    """Return the weights, the configuration and the tokenizer."""
    for name in ("config.json", "tokenizer.json"):
        if not (folder / name).is_file():
            sys.exit(f"{folder} has no {name}: name the folder of a GPT-2 model")
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type", "gpt2") != "gpt2":
        sys.exit(f"{folder} holds a {config['model_type']} model: name a GPT-2 model")
    loaded = autocast.load(folder, dtype=dtype, weights=weights)
    used = {name: w for name, w in loaded.items() if not name.endswith(".attn.bias")}  # a mask
    return used, config, load_tokenizer(folder)


def formats_for(name, embeddings):
    """The table of tokens also makes the logits, and in 4 bits would ruin them."""
    return {"*w[tp]e.weight": name if "float" in name else embeddings, "*.c_*.weight": name}


def run(folder, dtype, formats, options):
    """Return some text, the tokens per second, the weights' megabytes and the perplexity."""
    weights, config, tokenizer = load_model(folder, dtype, formats)
    model = GPT2(weights, config)
    prompt, context = tokenizer.encode(options.prompt).ids, len(model.positions)
    if not prompt or not 2 <= options.tokens <= context - len(prompt):
        raise ValueError(f"give a prompt and at least 2 tokens, at most {context} tokens together")
    with autocast.enable_auto_cast_variables(dtype):
        tokens, speed = decode(model, prompt, options.tokens)
        score = perplexity(model, tokenizer.encode(TEXT).ids[:context])
    megabytes = sum(w.nbytes for w in weights.values()) / 1e6
    return tokenizer.decode(prompt + tokens), speed, megabytes, score


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="float32, float16 or bfloat16")
    parser.add_argument("--weights", nargs="*", default=[], help="formats, such as q8_0 and q4_0")
    parser.add_argument("--embeddings", default="q8_0", help="their format, beside those")
    parser.add_argument("--prompt", default="The best way to learn a new language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    options = parser.parse_args(arguments)
    runs = {dtype: (dtype, None) for dtype in ("float32", options.dtype)}
    runs |= {x: (options.dtype, formats_for(x, options.embeddings)) for x in options.weights}
    try:
        if not autocast.is_floating(options.dtype):
            parser.error(f"--dtype must be floating-point, got {options.dtype}")
        for dtype, formats in runs.values():  # A wrong name shows before the download.
            autocast.enable_auto_cast_variables(dtype, weights=formats)
        folder, rows = find_model(options.model), []
        for name, (dtype, formats) in runs.items():
            text, speed, megabytes, score = run(folder, dtype, formats, options)
            print(f"{name}: {text}\n")
            rows.append(f"{name:10}{speed:10.1f}{megabytes:10.0f}{score:12.3f}")
    except ValueError as error:
        parser.error(str(error))
    print(f"{'weights':10}{'tokens/s':>10}{'MB':>10}{'perplexity':>12}", *rows, sep="\n")


if __name__ == "__main__":
    main()
