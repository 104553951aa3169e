"""A hand-written NumPy network learns scikit-learn's digits in three precisions.

The model and its training step are the same code each time. Only the scope differs.
"""

import itertools
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import autocast

# The model: plain NumPy


def initial_weights(rng, sizes):
    return [
        {"w": rng.normal(0, np.sqrt(2 / n), (n, m)), "b": np.zeros(m)}
        for n, m in itertools.pairwise(sizes)
    ]


def forward(layers, x):
    """Return the input of each layer, and the logits."""
    inputs = [x]
    for layer in layers[:-1]:
        inputs.append(np.maximum(inputs[-1] @ layer["w"] + layer["b"], 0))
    return inputs, inputs[-1] @ layers[-1]["w"] + layers[-1]["b"]


def train_step(layers, x, labels, rate):
    inputs, logits = forward(layers, x)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = odds / odds.sum(axis=1, keepdims=True)
    error[np.arange(len(x)), labels] -= 1
    error /= len(x)
    for layer, x in zip(reversed(layers), reversed(inputs), strict=True):
        w_gradient, b_gradient = x.T @ error, error.sum(axis=0)
        error = error @ layer["w"].T * (x > 0)
        layer["w"] -= rate * w_gradient  # in a scope, this lands in the float32 master
        layer["b"] -= rate * b_gradient


# Running it


def train(dtype, epochs=30, batch=32):
    """Return the accuracy on held-out rows, and the dtype that the logits had."""
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, random_state=0
    )
    rng = np.random.default_rng(0)
    layers = autocast.as_variables(initial_weights(rng, [64, 128, 64, 10]))
    with autocast.enable_auto_cast_variables(dtype):
        for _ in range(epochs):
            for rows in np.array_split(rng.permutation(len(x)), len(x) // batch):
                train_step(layers, x[rows], y[rows], rate=0.1)
        logits = forward(layers, x_test)[1]
    return np.mean(logits.argmax(axis=1) == y_test), logits.dtype


def main():
    for dtype in ("float32", "float16", "bfloat16"):
        start = time.perf_counter()
        accuracy, computed_in = train(dtype)
        seconds = time.perf_counter() - start
        print(f"{computed_in.name:<9} accuracy {accuracy:.1%} on held-out digits ({seconds:.1f} s)")


if __name__ == "__main__":
    main()
