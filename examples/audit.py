"""Finds out why a GPT-2 with a hand-written layer norm goes wrong in float16, and mends it.

python examples/audit.py
python examples/audit.py --model distilbert/distilgpt2 --plot magnitudes.png
"""

import argparse

import gpt2
import numpy as np

import autocast


def layer_norm(x, weight, bias, epsilon):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = np.mean(centred**2, axis=-1, keepdims=True)
    return centred / np.sqrt(variance + epsilon) * weight + bias


class GPT2(gpt2.GPT2):
    layer_norm = staticmethod(layer_norm)

    def norm(self, name, x):
        weight, bias = self.weights[name + ".weight"], self.weights[name + ".bias"]
        return self.layer_norm(x, weight, bias, self.epsilon)


class MendedGPT2(GPT2):
    """The model as it is once the first audit's advice has been followed."""

    layer_norm = staticmethod(autocast.full_precision(layer_norm))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--plot", help="a file for the picture of the first audit")
    options = parser.parse_args(arguments)
    weights, config, tokenizer = gpt2.load_model(gpt2.find_model(options.model))
    weights, ids = autocast.as_variables(weights), tokenizer.encode(gpt2.TEXT).ids

    print(f"Perplexity in float32: {gpt2.perplexity(GPT2(weights, config), ids):.3f}")
    results = []
    for title, kind, dtype in [
        ("As written", GPT2, "float16"),
        ("With full_precision", MendedGPT2, "float16"),
        ("As written", GPT2, "bfloat16"),
    ]:
        model = kind(weights, config)
        report = autocast.audit(gpt2.perplexity, model, ids, dtype=dtype)
        with autocast.enable_auto_cast_variables(dtype), np.errstate(over="ignore"):
            perplexity = gpt2.perplexity(model, ids)
        print(f"\n== {title}, perplexity in {dtype}: {perplexity:.3f}\n{report}")
        results.append((report, perplexity))
    if options.plot:
        results[0][0].plot().savefig(options.plot, dpi=80)
    return results


if __name__ == "__main__":
    main()
