"""A layer's forward and backward pass. "float32" is the same layer of ours, in that policy."""

import functools

import numpy as np

import autocast
from benchmarks import peers
from benchmarks.operations import Row, normal

LAYERS = {
    "Conv2D": ({"filters": 64, "kernel_size": 3, "padding": "same"}, (32, 32, 32, 64)),
    "LSTM": ({"units": 256, "return_sequences": True}, (64, 50, 128)),
    "MultiHeadAttention": ({"num_heads": 8, "key_dim": 32}, (16, 128, 256)),
}


def called(layer, x):
    return layer(x, x) if type(layer).__name__ == "MultiHeadAttention" else layer(x)


def ours(name, policy):
    options, shape = LAYERS[name]
    layer, x = (
        getattr(autocast.layers, name)(dtype=policy, **options),
        autocast.Variable(normal(*shape)),
    )
    called(layer, x)
    gradients = autocast.value_and_grad(lambda: np.mean(called(layer, x)), [x, *layer.weights])

    def work():
        for weight in layer.weights:
            weight.clear_cache()  # as an update would
        return gradients()

    return work


def in_keras(name, policy):
    tf, (options, shape) = peers.tf, LAYERS[name]
    layer, x = (
        getattr(peers.keras.layers, name)(dtype=policy, **options),
        tf.constant(normal(*shape)),
    )

    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_mean(called(layer, tf.cast(x, layer.compute_dtype)))
        return tape.gradient(loss, [x, *layer.trainable_weights])

    return lambda: gradients(x)[0].numpy()


def in_torch(name, dtype):
    torch, x = peers.torch, peers.torch.tensor(normal(*LAYERS[name][1]), requires_grad=True)
    module, call = {
        "Conv2D": (torch.nn.Conv2d(64, 64, 3, padding=1), lambda m: m(x.permute(0, 3, 1, 2))),
        "LSTM": (torch.nn.LSTM(128, 256, batch_first=True), lambda m: m(x)[0]),
        "MultiHeadAttention": (
            torch.nn.MultiheadAttention(256, 8, batch_first=True),
            lambda m: m(x, x, x, need_weights=False)[0],
        ),
    }[name]

    def gradients():
        narrow = torch.autocast("cpu", getattr(torch, dtype), enabled=dtype != "float32")
        with torch.enable_grad(), narrow:
            return torch.autograd.grad(call(module).mean(), [x, *module.parameters()])

    return gradients


def row(dtype, name):
    policy = dtype if dtype == "float32" else f"mixed_{dtype}"
    sides = {"autocast": ours(name, policy), "float32": ours(name, "float32")}
    if peers.keras:
        sides["keras"] = in_keras(name, policy)
    if peers.torch:
        try:
            (work := in_torch(name, dtype))()
            sides["torch"] = work
        except RuntimeError:  # it has no kernel for this dtype on this CPU
            pass
    return Row(sides)


ROWS = {f"layer {name}": functools.partial(row, name=name) for name in LAYERS}
