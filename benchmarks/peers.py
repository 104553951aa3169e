"""torch, JAX, onnxruntime, llama.cpp and Keras 2, each None if it is not installed."""

import importlib
import importlib.util

import numpy as np

import autocast


def _optional(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


torch, jax, onnxruntime, llama_cpp = map(_optional, ("torch", "jax", "onnxruntime", "llama_cpp"))
keras, tf = _optional("tf_keras"), _optional("tensorflow")
jnp = jax and jax.numpy
if torch:
    torch.set_num_threads(autocast.get_num_threads())
    torch.set_grad_enabled(False)


def to_torch(array, dtype):
    return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, dtype))


def sides(dtype, arrays, in_torch, in_jax, in_keras):
    """Return the installed peers' ways to do some work on `arrays` in `dtype`."""
    found = {}
    if torch:
        tensors = [to_torch(array, dtype) for array in arrays]
        found["torch"] = lambda: in_torch(*tensors)
    if jax:
        compiled, values = jax.jit(in_jax), [jnp.asarray(array, dtype) for array in arrays]
        found["jax"] = lambda: compiled(*values).block_until_ready()
    if keras:
        constants = [tf.constant(array.astype(dtype)) for array in arrays]
        found["keras"] = lambda: in_keras(*constants)
    return found


def keras_variable(array, dtype, work, *others):
    """Return a side that calls `work` on Keras's own AutoCastVariable, in its scope."""
    if not keras:
        return {}
    module = importlib.import_module("tf_keras.src.mixed_precision.autocast_variable")
    variable = module.create_autocast_variable(tf.Variable(array))
    constants = [tf.constant(other.astype(dtype)) for other in others]

    def side():
        with module.enable_auto_cast_variables(tf.as_dtype(dtype)):
            return work(variable, *constants)

    return {"keras": side}
