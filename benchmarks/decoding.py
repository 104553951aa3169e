"""The row that decodes with GPT-2 124M: the example's model code, and the peers' equivalents."""

import functools
import itertools

import numpy as np

import autocast
from benchmarks.operations import Row
from benchmarks.peers import jax, jnp, keras, tf, to_torch, torch
from examples import gpt2

TOKEN = 464  # "The"
CONTEXT = 64  # a sequence starts again, from its prompt, after this many tokens


def token_by_token(generate, prompt):
    """Return a function that decodes one token for each call."""
    count = CONTEXT if len(prompt) == 1 else 1024 - len(prompt)  # a long prompt is read once
    sequences = (itertools.islice(generate(prompt), count) for _ in itertools.count())
    return functools.partial(next, itertools.chain.from_iterable(sequences))


def _keys_of(ids, config):
    """Stand-ins for the keys, or values, of a prompt. Their values do not affect the time."""
    return np.zeros((config["n_head"], len(ids) - 1, config["n_embd"] // config["n_head"]))


def _block(h, x, linear, norm, gelu, attend):
    x = x + linear(h + "attn.c_proj", attend(linear(h + "attn.c_attn", norm(h + "ln_1", x))))
    return x + linear(h + "mlp.c_proj", gelu(linear(h + "mlp.c_fc", norm(h + "ln_2", x))))


def _torch_generate(weights, config, dtype):
    """Eager torch with its fused operations, and weights laid out for `linear`, its fastest."""
    functional = torch.nn.functional
    w = {
        name: to_torch(array.T if ".c_" in name else array, dtype).contiguous()
        for name, array in weights.items()
    }

    def linear(name, x):
        return functional.linear(x, w[name + ".weight"], w[name + ".bias"])

    def norm(name, x):
        return functional.layer_norm(x, x.shape[-1:], w[name + ".weight"], w[name + ".bias"])

    def attend(cache, projected):
        query, *new = projected.view(3, 1, config["n_head"], 1, -1)
        cache[:] = [torch.cat(pair, 2) for pair in zip(cache, new, strict=True)]
        return functional.scaled_dot_product_attention(query, *cache).reshape(1, -1)

    def generate(ids):
        token, seen = ids[-1], to_torch(_keys_of(ids, config)[None], dtype)
        caches = [[seen, seen] for _ in range(config["n_layer"])]
        gelu = functools.partial(functional.gelu, approximate="tanh")
        for position in itertools.count(len(ids) - 1):
            x = (w["wte.weight"][token] + w["wpe.weight"][position])[None]
            for layer, cache in enumerate(caches):
                x = _block(f"h.{layer}.", x, linear, norm, gelu, functools.partial(attend, cache))
            token = int(functional.linear(norm("ln_f", x), w["wte.weight"]).argmax())
            yield token

    return generate


def _jax_generate(weights, config, dtype):
    """One compiled function for a token, with a cache of fixed size."""
    layers, heads = config["n_layer"], config["n_head"]
    weights = {name: jnp.asarray(array, dtype) for name, array in weights.items()}

    @jax.jit
    def step(w, token, position, caches):
        def linear(name, x):
            return x @ w[name + ".weight"] + w[name + ".bias"]

        def norm(name, x):
            normal = jax.nn.standardize(x.astype("float32")).astype(dtype)
            return normal * w[name + ".weight"] + w[name + ".bias"]

        def attend(layer, projected):
            projected = projected.reshape(3, 1, heads, -1)
            caches[layer] = caches[layer].at[:, position].set(projected[1:, 0])
            query, (keys, values) = projected[0, 0], caches[layer]
            scores = jnp.einsum("hd,thd->ht", query, keys) / query.shape[-1] ** 0.5
            odds = jax.nn.softmax(jnp.where(jnp.arange(len(keys)) <= position, scores, -jnp.inf))
            return jnp.einsum("ht,thd->hd", odds, values).reshape(1, -1)

        x = (w["wte.weight"][token] + w["wpe.weight"][position])[None]
        for layer in range(layers):
            x = _block(
                f"h.{layer}.", x, linear, norm, jax.nn.gelu, functools.partial(attend, layer)
            )
        return (norm("ln_f", x) @ w["wte.weight"].T).argmax(), caches

    def generate(ids):
        token, room = ids[-1], len(ids) + CONTEXT
        caches = [jnp.zeros((2, room, heads, config["n_embd"] // heads), dtype)] * layers
        for position in itertools.count(len(ids) - 1):
            token, caches = step(weights, token, position, caches)
            yield (token := int(token))

    return generate


def _keras_generate(weights, config, dtype):
    """The TensorFlow operations behind Keras's layers, in one `tf.function` for a token."""
    w = {name: tf.constant(array.astype(dtype)) for name, array in weights.items()}
    w = {name: tf.Variable(value) for name, value in w.items()}  # which stay out of the graph

    def linear(name, x):
        return x @ w[name + ".weight"] + w[name + ".bias"]

    def norm(name, x):
        mean, variance = tf.nn.moments(wide := tf.cast(x, "float32"), -1)
        normal = tf.cast((wide - mean) * tf.math.rsqrt(variance + 1e-5), dtype)
        return normal * w[name + ".weight"] + w[name + ".bias"]

    def attend(cache, projected):
        query, *new = tf.unstack(tf.reshape(projected, (3, config["n_head"], 1, -1)))
        cache[:] = [tf.concat(pair, 1) for pair in zip(cache, new, strict=True)]
        scores = tf.matmul(query, cache[0], transpose_b=True) / query.shape[-1] ** 0.5
        return tf.reshape(tf.nn.softmax(scores) @ cache[1], (1, -1))

    keys = tf.TensorSpec((config["n_head"], None, config["n_embd"] // config["n_head"]), dtype)
    number, gelu = tf.TensorSpec((), "int64"), functools.partial(tf.nn.gelu, approximate=True)

    @tf.function(
        input_signature=[number, number, [[keys, keys]] * config["n_layer"]], autograph=False
    )
    def step(token, position, caches):
        x = (tf.gather(w["wte.weight"], token) + tf.gather(w["wpe.weight"], position))[None]
        caches = [list(cache) for cache in caches]
        for layer, cache in enumerate(caches):
            x = _block(f"h.{layer}.", x, linear, norm, gelu, functools.partial(attend, cache))
        return tf.argmax(tf.matmul(norm("ln_f", x), w["wte.weight"], transpose_b=True)[0]), caches

    def generate(ids):
        token, seen = ids[-1], tf.constant(_keys_of(ids, config).astype(dtype))
        caches = [[seen, seen]] * config["n_layer"]
        for position in itertools.count(len(ids) - 1):
            token, caches = step(token, position, caches)
            yield int(token)

    return generate


def row(dtype, model, scale=1):
    weights, config, _ = gpt2.load_model(gpt2.find_model(model))
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    versions = {
        "autocast": autocast.as_variables(weights),
        "float32": weights,
        "plain": {name: array.astype(dtype) for name, array in weights.items()},
    }
    generators = {name: gpt2.GPT2(w, config).generate for name, w in versions.items()}
    for name, peer, make in (
        ("torch", torch, _torch_generate),
        ("jax", jax, _jax_generate),
        ("keras", keras, _keras_generate),
    ):
        if peer:
            generators[name] = make(weights, config, dtype)
    prompt = [TOKEN] * (1 if scale == 1 else CONTEXT * scale)
    sides = {name: token_by_token(generate, prompt) for name, generate in generators.items()}
    reads = sum(2 * array.size for name, array in weights.items() if name != "wpe.weight")
    return Row(sides, reads=reads)
