"""Calls of `autocast.nn`, each with the same in float64 NumPy and SciPy, and in torch."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from autocast import nn


class Case(NamedTuple):
    ours: Callable
    oracle: Callable
    in_torch: Callable | None  # which takes the module first
    shapes: list
    is_loss: bool = False

    def arrays(self):
        rng = np.random.default_rng(0)
        return [rng.normal(size=shape) for shape in self.shapes]


def booleans(*shape):
    return np.random.default_rng(shape).random(shape) < 0.7


def activation(name, oracle, **options):
    def in_torch(torch, x):
        named = {key: "tanh" if flag else "none" for key, flag in options.items()}
        return getattr(torch.nn.functional, name)(x * 4, **named)

    def ours(x):
        return getattr(nn, name)(x * 4, **options)

    return Case(ours, lambda x: oracle(x * 4), in_torch, [(37, 1013)])


def along(name, shape, axis, where=None):
    def oracle(x):
        left_out = -1e300 if where is not None else 0
        result = getattr(special, name)(x + np.where(where, 0, left_out), axis)
        return result if where is None or name == "logsumexp" else np.where(where, result, 0)

    def ours(x):
        result = getattr(nn, name)(x, axis, where=where)
        return np.where(where, result, 0) if name == "log_softmax" and where is not None else result

    def in_torch(torch, x):
        return getattr(torch, name)(x, axis)

    return Case(ours, oracle, in_torch if type(axis) is int and where is None else None, [shape])


def norm(name, shape, axes, weights):
    def oracle(x, weight=1, bias=0):
        own = tuple(range(-axes, 0))
        x = x - x.mean(own, keepdims=True) * (name == "layer_norm")
        return x / np.sqrt(np.mean(x * x, own, keepdims=True) + 1e-3) * weight + bias

    def call(module, x, *others):
        return getattr(module, name)(x, shape[-axes:], *others, eps=1e-3)

    return Case(
        lambda *x: call(nn, *x),
        oracle,
        lambda torch, *x: call(torch.nn.functional, *x),
        [shape, *[shape[-axes:]] * weights],
    )


def attention(batch, queries, keys, heads, groups, size, bias=None, **options):
    place, other = np.arange(queries)[:, None], np.arange(keys)
    before, after = np.broadcast_to(options.get("local_window_size", 10**6), 2)
    seen = (place - before <= other) & (other <= place + after * ("is_causal" not in options))
    seen = seen & options.get("mask", True)
    for name, index in (("query_seq_lengths", place), ("key_value_seq_lengths", other)):
        seen = seen & (index < np.reshape(options.get(name, 10**6), (-1, 1, 1, 1)))
    scale = options.get("scale", size**-0.5)

    def oracle(q, k, v, bias=0):
        k, v = (np.repeat(x, heads // groups, 2) for x in (k, v))
        scores = np.where(seen, np.einsum("bqhd,bkhd->bhqk", q, k) * scale + bias, -1e300)
        return np.einsum("bhqk,bkhd->bqhd", special.softmax(scores, -1) * seen, v)

    def in_torch(torch, q, k, v, bias=0):
        mask = torch.where(torch.tensor(seen), 0.0, -torch.inf).to(q.dtype) + bias
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), mask, scale=scale, enable_gqa=True
        ).transpose(1, 2)

    shapes = [
        (batch, queries, heads, size),
        (batch, keys, groups, size),
        (batch, keys, groups, 5 + size),
    ]
    return Case(
        lambda *x: nn.dot_product_attention(*x, **options),
        oracle,
        in_torch,
        shapes + [bias] * bool(bias),
    )


def conv(shape, kernel, has_bias=True, stride=1, padding=0, dilation=1, groups=1):
    rank, options = len(shape) - 2, (stride, padding, dilation, groups)
    strides, steps = (np.broadcast_to(n, rank) for n in (stride, dilation))
    gaps = steps * (np.array(kernel[2:]) - 1)
    pads = zip(gaps // 2, gaps - gaps // 2, strict=True) if padding == "same" else None
    pads = [*(pads or ((n, n) for n in np.broadcast_to(padding, rank)))]

    def oracle(x, w, bias=None):
        x = np.pad(x, [(0, 0), (0, 0), *pads])
        x = x.reshape(len(x), groups, -1, *x.shape[2:])
        w, y = w.reshape(groups, -1, *w.shape[1:]), 0
        for cell in itertools.product(*map(range, kernel[2:])):
            axes = zip(cell * steps, x.shape[3:] - gaps, strides, strict=True)
            seen = x[(..., *(slice(i, i + n, step) for i, n, step in axes))]
            y = y + np.einsum("bgc...,gfc->bgf...", seen, w[(..., *cell)])
        y = y.reshape(len(x), -1, *y.shape[3:])
        return y if bias is None else y + bias.reshape(-1, *[1] * rank)

    return Case(
        lambda x, w, bias=None: nn.conv(x, w, bias, *options),
        oracle,
        lambda torch, x, w, b=None: getattr(torch.nn.functional, f"conv{rank}d")(x, w, b, *options),
        [shape, kernel, *[kernel[:1]] * has_bias],
    )


def cross_entropy(shape, is_soft=False, has_weight=False, reduction="mean", label_smoothing=0.0):
    rng, classes = np.random.default_rng(1), shape[1]
    labels = rng.integers(0, classes, (shape[0], *shape[2:]))
    labels.flat[::3] = -100
    target = special.softmax(rng.normal(size=shape), 1) if is_soft else labels
    weight = rng.integers(1, 5, classes) / 2 if has_weight else None
    options = {"reduction": reduction, "label_smoothing": label_smoothing}

    def oracle(x):
        factors = np.ones(classes) if weight is None else weight
        shares = np.moveaxis(target, 1, -1) if is_soft else labels[..., None] == np.arange(classes)
        count = shares[..., 0].size if is_soft else np.sum(shares * factors)
        shares = (
            shares * (1 - label_smoothing) + shares.sum(-1)[..., None] * label_smoothing / classes
        )
        losses = -np.sum(shares * factors * special.log_softmax(np.moveaxis(x, 1, -1), -1), -1)
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]

    def in_torch(torch, x):
        given = (None if a is None else torch.tensor(a) for a in (target, weight))
        return torch.nn.functional.cross_entropy(x, *given, **options)

    return Case(
        lambda x: nn.cross_entropy(x, target, weight, **options), oracle, in_torch, [shape], True
    )


CASES = {
    "sigmoid": activation("sigmoid", special.expit),
    "silu": activation("silu", lambda x: x * special.expit(x)),
    "gelu": activation("gelu", lambda x: x * special.ndtr(x), approximate=False),
    "gelu by tanh": activation(
        "gelu",
        lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
        approximate=True,
    ),
    **{
        f"{name} {kind}": along(name, *arguments)
        for name in ("softmax", "log_softmax", "logsumexp")
        for kind, arguments in {
            "of short rows": ((3000, 7), -1),
            "of long rows": ((3, 50_257), 1),
            "down columns": ((33, 5, 17), 0),
            "along two axes": ((5, 6, 35), (0, 2)),
            "of all": ((9, 11), None),
            "masked": ((4, 9, 45), -1, booleans(4, 1, 45)),
        }.items()
    },
    "layer_norm": norm("layer_norm", (3, 70, 391), 1, 2),
    "layer_norm of two axes": norm("layer_norm", (40, 3, 5), 2, 1),
    "layer_norm of a vector": norm("layer_norm", (5000,), 1, 0),
    "rms_norm": norm("rms_norm", (130, 576), 1, 1),
    "rms_norm alone": norm("rms_norm", (2, 3), 1, 0),
    "attention": attention(2, 33, 45, 3, 3, 32),
    "attention, causal and grouped": attention(1, 150, 150, 4, 2, 24, is_causal=True),
    "attention of one query": attention(2, 1, 301, 6, 1, 64, scale=0.2),
    "attention, masked": attention(2, 9, 3, 2, 2, 7, mask=booleans(2, 1, 9, 3)),
    "attention, biased": attention(2, 20, 31, 2, 1, 8, bias=(2, 1, 31), mask=booleans(31)),
    "attention in a window": attention(1, 230, 120, 1, 1, 16, local_window_size=(20, 3)),
    "attention of padded sequences": attention(
        2, 13, 17, 2, 2, 4, query_seq_lengths=[13, 5], key_value_seq_lengths=[0, 9]
    ),
    "conv": conv((2, 19, 20, 23), (35, 19, 3, 3), padding=1),
    "conv, strided": conv((1, 3, 31, 30), (16, 3, 7, 4), False, (2, 3), (3, 0)),
    "conv, dilated and grouped": conv((2, 6, 40), (9, 2, 4), padding="same", dilation=2, groups=3),
    "conv, depthwise": conv((2, 24, 30, 31), (24, 1, 5, 5), padding=2, groups=24),
    "conv, pointwise": conv((3, 70, 5, 4), (3, 70, 1, 1), padding=1),
    "conv of volumes": conv((1, 2, 6, 7, 8), (4, 2, 2, 3, 1), stride=(1, 2, 1)),
    "cross_entropy": cross_entropy((20, 5003)),
    "cross_entropy of each": cross_entropy((4, 5, 6), has_weight=True, reduction="none"),
    "cross_entropy, smoothed": cross_entropy((9, 11), has_weight=True, label_smoothing=0.25),
    "cross_entropy of probabilities": cross_entropy((4, 5, 3), True, True, "mean", 0.125),
    "cross_entropy, summed": cross_entropy((7, 3), reduction="sum"),
}
