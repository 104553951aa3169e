"""The row that decodes with GPT-2 124M: the example's model code, and the peers' equivalents."""

import functools
import itertools

import autocast
from benchmarks.operations import Row
from benchmarks.peers import jax, jnp, to_torch, torch
from examples import gpt2

FIRST_TOKEN = 464  # "The"
CONTEXT = 64  # a sequence starts again, from its first token, when it gets this long


def _stepper(generate):
    """Return a function that decodes one token for each call."""
    sequences = (itertools.islice(generate([FIRST_TOKEN]), CONTEXT) for _ in itertools.count())
    return functools.partial(next, itertools.chain.from_iterable(sequences))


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
        cache[:] = [torch.cat(pair, 2) for pair in zip(cache, new, strict=True)] if cache else new
        return functional.scaled_dot_product_attention(query, *cache).reshape(1, -1)

    def generate(ids):
        token, caches = ids[0], [[] for _ in range(config["n_layer"])]
        gelu = functools.partial(functional.gelu, approximate="tanh")
        for position in itertools.count():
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
            odds = jax.nn.softmax(jnp.where(jnp.arange(CONTEXT) <= position, scores, -jnp.inf))
            return jnp.einsum("ht,thd->hd", odds, values).reshape(1, -1)

        x = (w["wte.weight"][token] + w["wpe.weight"][position])[None]
        for layer in range(layers):
            x = _block(
                f"h.{layer}.", x, linear, norm, jax.nn.gelu, functools.partial(attend, layer)
            )
        return (norm("ln_f", x) @ w["wte.weight"].T).argmax(), caches

    def generate(ids):
        token = ids[0]
        caches = [jnp.zeros((2, CONTEXT, heads, config["n_embd"] // heads), dtype)] * layers
        for position in itertools.count():
            token, caches = step(weights, token, position, caches)
            yield (token := int(token))

    return generate


def row(dtype, model):
    weights, config, _ = gpt2.load_model(gpt2.find_model(model))
    weights = {
        name.removeprefix("transformer."): array
        for name, array in weights.items()
        if not name.endswith(".attn.bias")  # a mask that the model does not use
    }
    versions = {
        "autocast": autocast.as_variables(weights),
        "float32": weights,
        "plain": {name: array.astype(dtype) for name, array in weights.items()},
    }
    generators = {name: gpt2.GPT2(w, config).generate for name, w in versions.items()}
    if torch:
        generators["torch"] = _torch_generate(weights, config, dtype)
    if jax:
        generators["jax"] = _jax_generate(weights, config, dtype)
    return Row({name: _stepper(generate) for name, generate in generators.items()}, "float32", 1.0)
