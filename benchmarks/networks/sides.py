"""Each library's way to run a `Network`. A side is a function that gives its output or gradient."""

import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np

import autocast
from benchmarks.networks import in_llama_cpp
from benchmarks.networks.functions import ByHand, ForExport, InTorch, WithNN
from benchmarks.peers import llama_cpp, onnxruntime, to_torch, torch


def _in_numpy(functions, dtype, network):
    weights, inputs = network.weights, network.inputs
    if dtype != "float32":
        weights = autocast.as_variables(weights)
    work = functools.partial(network.run, functions, weights, *autocast.cast(inputs, dtype))
    return autocast.enable_auto_cast_variables(dtype)(work)


def _tensors(dtype, network):
    def tensor(x):
        found = to_torch(x, dtype) if x.dtype == np.float32 else torch.from_numpy(x)
        is_image = x.ndim == 4 and x.dtype == np.float32
        return found.contiguous(memory_format=torch.channels_last) if is_image else found

    return {name: tensor(x) for name, x in network.weights.items()}, [*map(tensor, network.inputs)]


def _in_torch(dtype, network):
    weights, inputs = _tensors(dtype, network)
    return lambda: network.run(InTorch(), weights, *inputs).float()


def _in_onnxruntime(network):
    weights, inputs = _tensors("float32", network)

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return network.run(ForExport(), weights, *inputs)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = autocast.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(Module().eval(), tuple(inputs), path, dynamo=False)
        session = onnxruntime.InferenceSession(path, options)
    weights.clear()
    feed = {x.name: value for x, value in zip(session.get_inputs(), network.inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def makers(network):
    """Return the function that makes each side, by the side's library and dtype."""
    found = {}
    for dtype in ("float32", "float16", "bfloat16"):
        found["by hand", dtype] = functools.partial(_in_numpy, ByHand(), dtype)
        found["nn", dtype] = functools.partial(_in_numpy, WithNN(), dtype)
    for dtype in ("float32", "bfloat16") if torch else ():
        found["torch", dtype] = functools.partial(_in_torch, dtype)
    if torch and onnxruntime:
        found["onnxruntime", "float32"] = _in_onnxruntime
    if llama_cpp and "0.gate" in network.weights:
        found["llama.cpp", "bfloat16"] = in_llama_cpp.side
    return found
