"""Fine-tunes distilgpt2 on a text with LoRA, in plain NumPy with `autocast.nn`.

    python examples/lora.py
    python examples/lora.py --weights q4_0 --text notes.txt --tokens 1024
    python examples/lora.py --checkpoint run.safetensors --stop-after 20  # and again, to go on

The model's own weights are constants in 16 or 4 bits. Only the adapters have float32 masters.
"""

import argparse
import time
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from gpt2 import find_model, load_model

import autocast
from autocast import nn, train

RANK, SCALE = 8, 2.0
ROWS = 256  # of logits at a time, each of which has a float32 for every token in the vocabulary
SETTINGS = ("model", "dtype", "weights", "steps", "sequences", "tokens", "rate")  # of one run


class AdaptedGPT2:
    """GPT-2, with a product of two thin matrices added to each attention layer's projection."""

    def __init__(self, weights, config):
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
        self.heads, self.epsilon = config["n_head"], config.get("layer_norm_epsilon", 1e-5)
        self.blocks = [f"h.{i}" for i in range(config["n_layer"])]
        width, rng = config["n_embd"], np.random.default_rng(0)
        self.adapters = autocast.as_variables(
            {
                name: {
                    "down": rng.normal(0, width**-0.5, (width, RANK)),
                    "up": np.zeros((RANK, 3 * width)),  # so that training starts from GPT-2 itself
                }
                for name in self.blocks
            }
        )

    def linear(self, name, x):
        return x @ self.weights[name + ".weight"] + self.weights[name + ".bias"]

    def norm(self, name, x):
        weight, bias = self.weights[name + ".weight"], self.weights[name + ".bias"]
        return nn.layer_norm(x, weight.shape, weight, bias, self.epsilon)

    def block(self, name, x):
        h, adapter = self.norm(name + ".ln_1", x), self.adapters[name]
        h = self.linear(name + ".attn.c_attn", h) + h @ adapter["down"] * SCALE @ adapter["up"]
        heads = np.moveaxis(h.reshape(*x.shape[:2], 3, self.heads, -1), 2, 0)
        h = nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x = x + self.linear(name + ".attn.c_proj", h)
        h = nn.gelu(self.linear(name + ".mlp.c_fc", self.norm(name + ".ln_2", x)))
        return x + self.linear(name + ".mlp.c_proj", h)

    def surprise(self, x, targets):
        # The logits lie far from 0, where 16 bits would be too coarse, so ask for them unrounded.
        logits = np.matmul(self.norm("ln_f", x), self.weights["wte.weight"].T, dtype=np.float32)
        return nn.cross_entropy(logits, targets, reduction="sum")

    def loss(self, batch):
        """Return the mean cross-entropy of each token of some sequences, given those before it."""
        ids, targets = batch[:, :-1], batch[:, 1:].ravel()
        block, surprise = self.block, self.surprise
        if targets.size > ROWS:  # Fewer tokens need little memory, and are quicker without.
            block, surprise = autocast.recompute(block), autocast.recompute(surprise)
        x = self.weights["wte.weight"][ids] + self.weights["wpe.weight"][: ids.shape[1]]
        for name in self.blocks:
            x = block(name, x)
        x, parts = x.reshape(targets.size, -1), range(0, targets.size, ROWS)
        return sum(surprise(x[i : i + ROWS], targets[i : i + ROWS]) for i in parts) / targets.size


def batch_of(ids, step, sequences, tokens):
    """A batch follows from its step alone, so a resumed run needs no state for the data."""
    starts = np.random.default_rng(step).integers(len(ids) - tokens, size=(sequences, 1))
    return ids[starts + np.arange(tokens + 1)]


def optimizer_for(steps, rate):
    warmup = steps // 10
    schedule = train.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=rate, warmup_steps=warmup
    )
    return train.AdamW(schedule, weight_decay=0.01, global_clipnorm=1.0)


def take_step(model, optimizer, batch, dtype):
    with autocast.enable_auto_cast_variables(dtype):
        _, loss, _ = optimizer.minimize(
            lambda: (model.loss(batch), None), model.adapters, has_aux=True
        )
    return float(loss)


def fine_tune(model, ids, options):
    """Yield each step's number and loss, from where the checkpoint ends."""
    optimizer = optimizer_for(options.steps, options.rate)
    state = {"adapters": model.adapters, "optimizer": optimizer.state(model.adapters)}
    settings = {name: str(getattr(options, name)) for name in SETTINGS}
    settings["text"] = f"of {len(ids)} tokens with the checksum {zlib.crc32(ids):x}"
    if options.checkpoint and options.checkpoint.exists():
        saved = autocast.load_metadata(options.checkpoint)
        if other := [f"--{k} {saved.get(k)}" for k in settings if saved.get(k) != settings[k]]:
            raise ValueError(
                f"{options.checkpoint} is of a run with {', '.join(other)}: repeat its options, or "
                "name another checkpoint"
            )
        autocast.restore(options.checkpoint, state)
    done = optimizer.iterations + optimizer.skipped_steps
    for step in range(done, options.steps)[: options.stop_after]:
        batch = batch_of(ids, step, options.sequences, options.tokens)
        loss = take_step(model, optimizer, batch, options.dtype)
        if not np.isfinite(loss):
            raise ValueError(f"the loss is {loss} at step {step}: start again with a lower --rate")
        if options.checkpoint:
            autocast.save(options.checkpoint, state, metadata=settings)
        yield step, loss


def positive(kind):
    def number(text):
        if not 0 < kind(text) < np.inf:
            raise argparse.ArgumentTypeError(f"expected a number above 0, got {text}")
        return kind(text)

    return number


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    count = positive(int)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's reference")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--weights", help="a format for the frozen matrices, such as q4_0")
    parser.add_argument("--steps", type=count, default=60, help="in the whole run")
    parser.add_argument("--sequences", type=count, default=1, help="in a batch")
    parser.add_argument("--tokens", type=count, default=232, help="in a sequence")
    parser.add_argument("--rate", type=positive(float), default=2e-3, help="the peak learning rate")
    parser.add_argument("--checkpoint", type=Path, help="a file to go on from, and to write")
    parser.add_argument("--stop-after", type=count, help="how many steps to take this time")
    return parser


def prepare(options):
    """Return the model, the tokens to train on, and a batch that is held out."""
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(topics.values())
    except UnicodeDecodeError as error:
        raise ValueError(f"{options.text} is not UTF-8 ({error}): save it as that") from None
    formats = options.weights and {"*.c_*.weight": options.weights}  # all but the embeddings
    weights, config, tokenizer = load_model(find_model(options.model), options.dtype, formats)
    ids, length = np.array(tokenizer.encode(text).ids), options.tokens + 1
    if options.tokens > config["n_positions"]:
        raise ValueError(f"--tokens is {options.tokens}: this model takes {config['n_positions']}")
    if len(ids) < 2 * length:
        raise ValueError(
            f"the text has {len(ids)} tokens, but a batch and a held-out one need {2 * length}: "
            "give a longer text, or fewer --tokens"
        )
    return AdaptedGPT2(weights, config), ids[:-length], ids[None, -length:]


def main(arguments=None):
    options = (parser := make_parser()).parse_args(arguments)
    if options.stop_after and not options.checkpoint:
        parser.error("--stop-after would lose the run: give a --checkpoint too")
    try:
        model, ids, held_out = prepare(options)
        evaluate = autocast.enable_auto_cast_variables(options.dtype)(model.loss)
        before, start = evaluate(held_out), time.perf_counter()
        for step, loss in fine_tune(model, ids, options):
            print(f"step {step:4}  loss {loss:.4f}  {time.perf_counter() - start:6.1f} s")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"held-out loss: {before:.4f} without adapters, {evaluate(held_out):.4f} with them")


if __name__ == "__main__":
    main()
