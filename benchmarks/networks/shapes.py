"""The networks. Each function makes a `Network`, for inputs of `scale` times the usual size."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Network(NamedTuple):
    run: Callable  # of a class of functions.py, the weights and the inputs
    weights: dict
    inputs: tuple  # The float ones are cast like the weights.


class _Weights(dict):
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def normal(self, *shape):
        return self._rng.standard_normal(shape, np.float32)

    def ids(self, *shape):
        return self._rng.integers(0, 30_000, shape)

    def add(self, name, *shape, bias=True):
        """Add a matrix or a kernel that keeps its input's variance, or the gain of a norm."""
        scale = np.float32(np.prod(shape[1:]) ** -0.5)
        self[name] = self.normal(*shape) * scale if shape[1:] else 1 + self.normal(*shape) / 10
        if bias:
            self[f"{name}.bias"] = self.normal(shape[0]) / 10


def _with_bias(w, name):
    return w[name], w[f"{name}.bias"]


def _heads(x, size):
    return x.reshape(*x.shape[:2], -1, size)


def decoder(places, cached, scale=1):
    """SmolLM2 135M: the logits after some tokens, which follow those in a cache."""
    layers, width, size, groups, hidden = 30, 576, 64, 3, 1536
    places, cached = (places, cached * scale) if cached else (places * scale, 0)
    w, shared = _Weights(), groups * size
    matrices = {
        "q": (width, width),
        "k": (shared, width),
        "v": (shared, width),
        "o": (width, width),
    }
    matrices |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    for i in range(layers):
        for name, shape in (matrices | {"first": (width,), "second": (width,)}).items():
            w.add(f"{i}.{name}", *shape, bias=False)
    w.add("table", 49152, width, bias=False)
    w.add("last", width, bias=False)

    def run(f, w, ids, cos, sin, *cache):
        def rotated(x):
            a, b = x[..., : size // 2], x[..., size // 2 :]
            return f.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        x = w["table"][ids]
        for i in range(layers):
            h = f.rms_norm(x, w[f"{i}.first"])
            q, k, v = (_heads(f.linear(h, w[f"{i}.{name}"]), size) for name in "qkv")
            q, k = rotated(q), rotated(k)
            if cache:
                k, v = f.concatenate([cache[0][i], k], 1), f.concatenate([cache[1][i], v], 1)
            x = x + f.linear(
                f.attention(q, k, v, is_causal=not cache).reshape(x.shape), w[f"{i}.o"]
            )
            h = f.rms_norm(x, w[f"{i}.second"])
            h = f.silu(f.linear(h, w[f"{i}.gate"])) * f.linear(h, w[f"{i}.up"])
            x = x + f.linear(h, w[f"{i}.down"])
        return f.linear(f.rms_norm(x[:, -1], w["last"]), w["table"])

    angles = np.arange(cached, cached + places)[:, None, None] * 1e5 ** -np.linspace(
        0, 1, size // 2
    )
    cache = [w.normal(layers, 1, cached, groups, size) for _ in range(2 * bool(cached))]
    turns = (function(angles).astype(np.float32) for function in (np.cos, np.sin))
    return Network(run, dict(w), (w.ids(1, places), *turns, *cache))


def _transformer(layers, width, tokens):
    w = _Weights()
    matrices = dict.fromkeys("qkvo", (width, width))
    matrices |= {"up": (4 * width, width), "down": (width, 4 * width)}
    for i in range(layers):
        for name, shape in (matrices | {"first": (width,), "second": (width,)}).items():
            w.add(f"{i}.{name}", *shape)
    w.add("table", tokens, width, bias=False)
    w.add("places", 4096, width, bias=False)
    w.add("norm", width)
    return w


def encoder(batch, scale=1):
    """MiniLM-L6, a BERT of 22M weights, on sentences that are padded to 32 tokens."""
    layers, places, w = 6, 32, _transformer(6, 384, 30522)

    def run(f, w, ids, mask):
        x = f.layer_norm(w["table"][ids] + w["places"][:places], *_with_bias(w, "norm"))
        for i in range(layers):
            q, k, v = (_heads(f.linear(x, *_with_bias(w, f"{i}.{name}")), 32) for name in "qkv")
            h = f.linear(f.attention(q, k, v, mask).reshape(x.shape), *_with_bias(w, f"{i}.o"))
            x = f.layer_norm(x + h, *_with_bias(w, f"{i}.first"))
            h = f.linear(
                f.gelu(f.linear(x, *_with_bias(w, f"{i}.up"))), *_with_bias(w, f"{i}.down")
            )
            x = f.layer_norm(x + h, *_with_bias(w, f"{i}.second"))
        return x[:, 0]

    lengths = places - np.arange(batch * scale) % 16
    mask = np.arange(places) < lengths[:, None, None, None]
    return Network(run, dict(w), (w.ids(batch * scale, places), mask))


def convolutional(scale=1):
    """ResNet-18, with its norms folded into its convolutions, on an image of 224 by 224."""
    w, widths = _Weights(), (64, 64, 64, 128, 128, 256, 256, 512, 512)
    w.add("stem", 64, 3, 7, 7)
    for i, (before, after) in enumerate(itertools.pairwise(widths)):
        w.add(f"{i}.first", after, before, 3, 3)
        w.add(f"{i}.second", after, after, 3, 3)
        if before != after:
            w.add(f"{i}.around", after, before, 1, 1)
    w.add("head", 1000, 512)

    def run(f, w, images):
        x = f.max_pool(f.relu(f.conv(images, *_with_bias(w, "stem"), 2)))
        for i in range(len(widths) - 1):
            stride = widths[i + 1] // widths[i]
            h = f.relu(f.conv(x, *_with_bias(w, f"{i}.first"), stride))
            x = f.conv(x, *_with_bias(w, f"{i}.around"), stride) if stride > 1 else x
            x = f.relu(x + f.conv(h, *_with_bias(w, f"{i}.second"), 1))
        return f.linear(x.mean((2, 3)), *_with_bias(w, "head"))

    return Network(run, dict(w), (w.normal(scale, 3, 224, 224),))
