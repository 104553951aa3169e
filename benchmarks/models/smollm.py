"""A Llama decoder, as dataclasses, with the casts that ports from torch keep."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, softmax


@dataclass
class RMSNorm:
    weight: np.ndarray
    epsilon: float

    def __call__(self, x):
        wide = x.astype(np.float32)
        wide = wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + self.epsilon)
        return self.weight * wide.astype(x.dtype)


def rotate(x, cos, sin):
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@dataclass
class Attention:
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    output: np.ndarray

    def __call__(self, x, cos, sin, mask, cache):
        """`cache` holds the keys and values so far, and ends with room for those of `x`."""
        length, (keys, values) = len(x), cache
        groups, seen, size = keys.shape
        q, k, v = (
            (x @ weight.T).reshape(length, -1, size).swapaxes(0, 1)
            for weight in (self.query, self.key, self.value)
        )
        keys[:, -length:], values[:, -length:] = rotate(k, cos, sin), v
        q = rotate(q, cos, sin).reshape(groups, -1, size)  # a group's heads share their keys
        scores = (q @ keys.swapaxes(1, 2)).reshape(-1, length, seen) * size**-0.5 + mask
        weights = softmax(scores.astype(np.float32), axis=-1).astype(x.dtype)
        mixed = (weights.reshape(groups, -1, seen) @ values).reshape(-1, length, size)
        return mixed.swapaxes(0, 1).reshape(length, -1) @ self.output.T


@dataclass
class FeedForward:
    gate: np.ndarray
    up: np.ndarray
    down: np.ndarray

    def __call__(self, x):
        gate = x @ self.gate.T
        return (gate * expit(gate) * (x @ self.up.T)) @ self.down.T


@dataclass
class Block:
    attention_norm: RMSNorm
    attention: Attention
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward


@dataclass
class Decoder:
    embedding: np.ndarray
    head: np.ndarray
    rates: np.ndarray
    blocks: list[Block]
    norm: RMSNorm
    groups: int
    context: int
    cache: np.ndarray | None = field(default=None, init=False)

    @classmethod
    def from_weights(cls, weights, config, context=256):
        def norm(name):
            return RMSNorm(weights[f"model.{name}.weight"], config["rms_norm_eps"])

        def projections(name, parts):
            return [weights[f"model.{name}.{part}_proj.weight"] for part in parts]

        blocks = [
            Block(
                norm(f"layers.{i}.input_layernorm"),
                Attention(*projections(f"layers.{i}.self_attn", "qkvo")),
                norm(f"layers.{i}.post_attention_layernorm"),
                FeedForward(*projections(f"layers.{i}.mlp", ("gate", "up", "down"))),
            )
            for i in range(config["num_hidden_layers"])
        ]
        size = config["hidden_size"] // config["num_attention_heads"]
        rates = (config["rope_theta"] ** -(np.arange(0, size, 2) / size)).astype(np.float32)
        embedding = weights["model.embed_tokens.weight"]
        head = weights.get("lm_head.weight", embedding)
        groups = config["num_key_value_heads"]
        return cls(embedding, head, rates, blocks, norm("norm"), groups, context)

    def __call__(self, ids, start=0):
        """Return the logits after each of `ids`, which follow the first `start` tokens read."""
        x, end = self.embedding[np.asarray(ids)], start + len(ids)
        if start == 0:
            shape = len(self.blocks), 2, self.groups, self.context, 2 * len(self.rates)
            self.cache = np.zeros(shape, x.dtype)
        angles = np.arange(start, end, dtype=np.float32)[:, None] * self.rates
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        mask = (1 - np.tri(len(ids), end, start, dtype=x.dtype)) * -1e10
        for block, cache in zip(self.blocks, self.cache[..., :end, :], strict=True):
            x = x + block.attention(block.attention_norm(x), cos, sin, mask, cache)
            x = x + block.feed_forward(block.feed_forward_norm(x))
        return self.norm(x) @ self.head.T
