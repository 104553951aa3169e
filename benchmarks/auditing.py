"""An audit, against a single run of the same function in float32."""

import functools

import numpy as np

import autocast
from benchmarks import decoding, training
from benchmarks.operations import Row, normal


def row(fn, args, dtype):
    in_float32 = autocast.enable_auto_cast_variables(None)(fn)
    sides = {
        "autocast": lambda: autocast.audit(fn, *args, dtype=dtype),
        "float32": lambda: in_float32(*args),
    }
    return Row(sides)


def gpt2_row(dtype):
    gpt2 = decoding.gpt2
    weights, config, tokenizer = gpt2.load_model(gpt2.find_model("openai-community/gpt2"))
    model = gpt2.GPT2(autocast.as_variables(weights), config)
    return row(gpt2.perplexity, (model, tokenizer.encode(gpt2.TEXT).ids), dtype)


def gradients_row(dtype):
    layers, x, labels = training.problem()
    variables = autocast.as_variables(layers)
    return row(autocast.value_and_grad(training.loss, variables), (variables, x, labels), dtype)


def small_row(dtype, size):
    def recurrence(h):
        for _ in range(200):
            h = np.tanh(h @ w + b)
        return h

    w, b = autocast.as_variables([normal(size, size) / size**0.5, normal(size)])
    return row(recurrence, (normal(size // 8, size),), dtype)


def finding_row(dtype):
    """An audit that has a line to blame and advice to try, and so makes further runs."""

    def variances(x):
        return np.mean(x * x, axis=1) - np.mean(x, axis=1) ** 2

    return row(variances, (100 + normal(1024, 1024),), dtype)


ROWS = {
    "audit of GPT-2": gpt2_row,
    "audit of MLP gradients": gradients_row,
    "audit of a cancellation": finding_row,
    **{f"audit of an RNN of {n}": functools.partial(small_row, size=n) for n in (256, 16)},
}
