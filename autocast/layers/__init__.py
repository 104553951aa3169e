"""Layers with Keras's names, arguments and weight layout, written in plain NumPy."""

from autocast.layers import activations, constraints, initializers, regularizers
from autocast.layers._core import Activation, Dense, InputLayer, Masking, TimeDistributed
from autocast.layers._layer import Layer
from autocast.layers._normalization import BatchNormalization

__all__ = [
    "Activation",
    "BatchNormalization",
    "Dense",
    "InputLayer",
    "Layer",
    "Masking",
    "TimeDistributed",
    "activations",
    "constraints",
    "initializers",
    "regularizers",
]
