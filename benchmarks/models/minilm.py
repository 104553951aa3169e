"""A BERT sentence encoder, as functions of nested dicts of weights."""

import numpy as np
from scipy.special import erf, softmax


def nested(weights):
    """Turn `{"a.b": w}` into `{"a": {"b": w}}`."""
    tree = {}
    for name, weight in weights.items():
        *parents, leaf = name.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = weight
    return tree


def dense(x, weight, bias):
    return np.dot(x, weight.T) + bias


def layer_norm(x, weight, bias):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return weight * centred / np.sqrt(np.var(x, axis=-1, keepdims=True) + 1e-12) + bias


def gelu(x):
    x = np.asarray(x)
    return x * (1 + erf(x * 0.7071067811865476)) / 2


def add_and_norm(residual, x, params):
    return layer_norm(residual + dense(x, **params["dense"]), **params["LayerNorm"])


def attention(x, params, mask, batch, heads):
    q, k, v = (
        dense(x, **params[name]).reshape(batch, len(x) // batch, heads, -1).transpose(0, 2, 1, 3)
        for name in ("query", "key", "value")
    )
    scores = np.matmul(q, k.transpose(0, 1, 3, 2)) * q.shape[-1] ** -0.5 + mask
    return np.matmul(softmax(scores, axis=-1), v).transpose(0, 2, 1, 3).reshape(x.shape)


def embed(params, ids, present, heads):
    """Return a unit vector for each row of `ids`, in which `present` is 0 at the padding."""
    ids, present = np.asarray(ids), np.asarray(present, dtype=np.float32)
    batch, length = ids.shape
    tables = params["embeddings"]
    x = tables["word_embeddings"]["weight"][ids] + tables["token_type_embeddings"]["weight"][0]
    x = x + tables["position_embeddings"]["weight"][:length]
    x = layer_norm(x, **tables["LayerNorm"]).reshape(batch * length, -1)
    mask = (1 - present[:, None, None, :]) * np.finfo(np.float32).min
    layers = params["encoder"]["layer"]
    for number in sorted(layers, key=int):
        layer = layers[number]
        mixed = attention(x, layer["attention"]["self"], mask, batch, heads)
        x = add_and_norm(x, mixed, layer["attention"]["output"])
        x = add_and_norm(x, gelu(dense(x, **layer["intermediate"]["dense"])), layer["output"])
    total = (x.reshape(batch, length, -1) * present[..., None]).sum(axis=1)
    mean = total / np.clip(present.sum(axis=1, keepdims=True), 1e-9, None)
    return mean / np.maximum(np.linalg.norm(mean, axis=1, keepdims=True), 1e-12)
