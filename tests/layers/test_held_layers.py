"""Layers in a scope with ``weights=``. The oracle is a layer that was given the decoded values."""

import catalogue
import numpy as np
import pytest
from block_cases import decoded, made
from catalogue import BASIC, VARIED, built, weights_like
from finite_differences import dense
from support import BF16, F32, assert_same, astype, peak_bytes, scope

import autocast
from autocast import layers, quantize

WITH_MATRICES = "Dense Conv Connected Embedding RNN GRU LSTM MultiHead PReLU".split()


def results(case, layer):
    def forward():
        outputs = case.call(layer, case.inputs())
        return catalogue.projection(outputs), outputs

    variables = layer.trainable_weights
    (_, outputs), found = autocast.value_and_grad(forward, variables, has_aux=True)()
    return [*case.call(layer, case.inputs()), *outputs, *map(dense, found, variables)]


@pytest.mark.parametrize(
    "case", [x for x in BASIC + VARIED if any(word in x.name for word in WITH_MATRICES)], ids=str
)
def test_outputs_and_gradients(case):
    oracle, masters = built(case), weights_like(built(case).get_weights())
    oracle.set_weights([decoded(quantize(x, "q4_0")) if x.ndim > 1 else x for x in masters])
    expected = results(case, oracle)
    for policy, tolerance in [("float32", 1e-5), ("mixed_float16", 8 * 2**-11)]:
        with scope(None, weights="q4_0"):
            (layer := built(case, policy)).set_weights(masters)
            for found, exact in zip(results(case, layer), expected, strict=True):
                bound = tolerance * np.max(abs(exact), initial=1)
                np.testing.assert_allclose(astype(found, F32), exact, rtol=0, atol=bound)
            for found, master in zip(layer.get_weights(), masters, strict=True):
                assert_same(found, master.astype(F32))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_an_embedding_quantizes_only_the_rows_that_it_reads(policy):
    layer, ids = layers.Embedding(20000, 64, dtype=policy), np.array([[3, 19999]])
    layer(ids)
    rows = decoded(quantize(layer.get_weights()[0][ids], "q4_0"))
    with scope(None, weights={"*.embeddings": "q4_0"}):
        assert_same(layer(ids), astype(rows, layer.compute_dtype))
        assert peak_bytes(lambda: layer(ids)) < layer.embeddings.size / 10


@pytest.mark.parametrize(
    ("make", "count"),
    [(lambda: layers.MultiHeadAttention(16, 64), 2), (lambda: layers.SimpleRNN(1024), 1)],
)
def test_no_kernel_is_decoded_whole(make, count):
    layer, inputs = make(), [np.ones((1, 2, 1024), F32)] * count
    with scope(None, weights={"*kernel": "q8_0"}):
        layer(*inputs)
        assert peak_bytes(lambda: layer(*inputs)) < 3 * 1024**2


def test_a_layer_of_adapters_holds_a_quantized_array():
    class Adapted(layers.Layer):
        def __init__(self, base, **options):
            super().__init__(**options)
            self.base, self.scale = base, self.add_weight("scale", (), initializer="ones")

        def call(self, inputs):
            return inputs @ self.base * self.scale

    layer = Adapted(made("bfloat16", (32, 8)), dtype="mixed_bfloat16")
    assert_same(layer(np.eye(32)), astype(decoded(layer.base), BF16))
    assert layer.count_params() == 1
    base, model = layer.base, {"base": layer.base, "bias": np.zeros(8)}
    assert list(autocast.wrap_weights(model)) == ["bias"] and model["base"] is base


def test_set_weights_decodes():
    layer, q = layers.Dense(8, use_bias=False), made("q4_0", (32, 8))
    layer.build((None, 32))
    with scope(BF16, weights="q4_0"):
        layer.set_weights([q])
    assert_same(layer.get_weights()[0], decoded(q))
