"""The usual functions of neural networks, each as one threaded, differentiable operation.

They take Arrays, variables and plain arrays alike, compute in float32, and round once. Names and
arguments are those of `jax.nn`, or where it has none, of `torch.nn.functional`.

>>> import numpy as np
>>> softmax(autocast.cast(np.array([1000.0, 1000.0]), "float16"))
Array([0.5, 0.5], dtype=float16)
"""

from autocast.nn._activations import gelu, sigmoid, silu
from autocast.nn._attention import dot_product_attention
from autocast.nn._convolution import conv
from autocast.nn._losses import cross_entropy
from autocast.nn._norms import layer_norm, rms_norm
from autocast.nn._softmax import log_softmax, logsumexp, softmax

__all__ = [
    "conv",
    "cross_entropy",
    "dot_product_attention",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
]
