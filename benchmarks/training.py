"""Gradients of a 784-1024-1024-10 network on 256 rows, against a hand-written backward pass."""

import functools
import itertools
import tracemalloc

import numpy as np

import autocast
from benchmarks import peers
from benchmarks.operations import Row, normal

BATCH, SIZES = 256, (784, 1024, 1024, 10)


def problem(batch=BATCH):
    layers = [(normal(n, m) * (2 / n) ** 0.5, normal(m) / 10) for n, m in itertools.pairwise(SIZES)]
    return layers, normal(batch, SIZES[0]), np.arange(batch) % SIZES[-1]


def loss(layers, x, labels, xp=np):
    for w, b in layers[:-1]:
        x = xp.maximum(x @ w + b, 0)
    logits = x @ layers[-1][0] + layers[-1][1]
    logits = logits - logits.max(axis=1, keepdims=True)
    return (xp.log(xp.exp(logits).sum(axis=1)) - logits[np.arange(len(x)), labels]).mean()


def by_hand(layers, x, labels):
    inputs = [x]
    for w, b in layers[:-1]:
        inputs.append(np.maximum(inputs[-1] @ w + b, 0))
    logits = inputs[-1] @ layers[-1][0] + layers[-1][1]
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(x)), labels] -= 1
    error /= len(x)
    gradients = []
    for i in reversed(range(len(layers))):
        gradients.insert(0, (inputs[i].T @ error, error.sum(axis=0)))
        if i:
            error = error @ layers[i][0].T * (inputs[i] > 0)
    return gradients


def in_torch(layers, x, labels, dtype):
    torch = peers.torch
    weights = [torch.tensor(w, requires_grad=True) for layer in layers for w in layer]
    x, labels = torch.tensor(x), torch.tensor(labels)

    def gradients():
        with torch.enable_grad(), torch.autocast("cpu", getattr(torch, dtype)):
            h = x
            for i in range(0, len(weights), 2):
                h = torch.addmm(weights[i + 1], h.relu() if i else h, weights[i])
            return torch.autograd.grad(torch.nn.functional.cross_entropy(h, labels), weights)

    return gradients


def in_jax(layers, x, labels, dtype):
    jax = peers.jax

    @jax.jit
    @jax.grad
    def gradients(layers, x):
        layers, x = jax.tree.map(lambda array: array.astype(dtype), (layers, x))
        return loss(layers, x, labels, peers.jnp)

    arguments = jax.device_put((layers, x))
    return lambda: jax.block_until_ready(gradients(*arguments))


def in_keras(layers, x, labels, dtype):
    keras, tf = peers.keras, peers.tf
    model = keras.Sequential(
        [
            keras.layers.Dense(n, "relu" if n != SIZES[-1] else None, dtype=f"mixed_{dtype}")
            for n in SIZES[1:]
        ]
    )
    model.build(x.shape)
    model.set_weights([*itertools.chain(*layers)])

    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            errors = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(x))
        return tape.gradient(errors, model.weights)

    return functools.partial(gradients, tf.constant(x))


def gradients_row(dtype, scale=1):
    layers, x, labels = problem(BATCH * scale)
    variables = autocast.as_variables(layers)
    gradients = autocast.value_and_grad(loss, variables)

    def ours():
        for variable in itertools.chain(*variables):
            variable.clear_cache()  # as an update would
        return gradients(variables, x, labels)[1]

    sides = {"autocast": ours, "float32": functools.partial(by_hand, layers, x, labels)}
    with autocast.enable_auto_cast_variables(dtype):
        found, expected = (side()[0][0] for side in sides.values())
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)
    for name, make in (("torch", in_torch), ("jax", in_jax), ("keras", in_keras)):
        if getattr(peers, name):
            sides[name] = make(layers, x, labels, dtype)
    return Row(sides)


def held_bytes(dtype):
    """Return what is alive at the end of the forward pass, besides the weights and the batch."""
    layers, x, labels = problem()
    variables = autocast.as_variables(layers)

    def forward():
        return loss(variables, x, labels), tracemalloc.get_traced_memory()[0]

    with autocast.enable_auto_cast_variables(dtype):
        forward()
        tracemalloc.start()
        (_, held), _ = autocast.value_and_grad(forward, variables, has_aux=True)()
        tracemalloc.stop()
    return held


ROWS = {"MLP gradients": gradients_row}
