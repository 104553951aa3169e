"""torch, JAX and Keras 2, each None if it is not installed."""

import importlib
import importlib.util

import numpy as np

import autocast


def _optional(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


torch, jax = _optional("torch"), _optional("jax")
keras, tf = _optional("tf_keras"), _optional("tensorflow")
jnp = jax and jax.numpy
if torch:
    torch.set_num_threads(autocast.get_num_threads())
    torch.set_grad_enabled(False)


def to_torch(array, dtype):
    return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, dtype))


def sides(dtype, arrays, in_torch, in_jax):
    """Return the installed peers' ways to do some work on `arrays` in `dtype`."""
    found = {}
    if torch and in_torch:
        tensors = [to_torch(array, dtype) for array in arrays]
        found["torch"] = lambda: in_torch(*tensors)
    if jax and in_jax:
        compiled, values = jax.jit(in_jax), [jnp.asarray(array, dtype) for array in arrays]
        found["jax"] = lambda: compiled(*values).block_until_ready()
    return found
