"""`autocast.nn` on QuantizedArrays, and on variables that the scope holds so."""

import numpy as np
import pytest
import scipy.special
from block_cases import decoded, made
from finite_differences import dense, traced_gradients, weighted_sum
from nn_cases import CASES
from support import BF16, F16, F32, F64, assert_rounded, scope, wrapper

import autocast
from autocast import nn

NAMES = """
    sigmoid, softmax masked, logsumexp of all, layer_norm of two axes, rms_norm alone, attention,
    cross_entropy of each, conv of volumes
"""


@pytest.mark.parametrize("name", [x.strip() for x in NAMES.split(",")])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_values_and_gradients_are_those_at_the_decoded_values(name, dtype):
    case = CASES[name]
    ours, oracle = (nn.sigmoid, scipy.special.expit) if name == "sigmoid" else case[:2]
    variables = [wrapper(x, F32) for x in case.arrays()]
    quantized = [autocast.quantize(x, "q8_0") for x in variables]
    values = [decoded(q).astype(F64) for q in quantized]
    exact, slopes = oracle(*values), traced_gradients(ours, values)[1]
    slack = 3e-6 * (abs(exact) + np.sqrt(np.mean(exact**2)))
    with scope(dtype, weights={"*": "q8_0"}):
        for operands in (quantized, variables):
            assert_rounded(ours(*operands), exact, F32 if case.is_loss else dtype, slack)
        _, found = autocast.value_and_grad(lambda: weighted_sum(ours(*variables)), variables)()
    for own, expected in zip(map(dense, found, variables), slopes, strict=True):
        np.testing.assert_allclose(own, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_factors_and_targets():
    w, logits = wrapper(np.random.default_rng(0).random((50, 32)), F32), made("q8_0", (50, 32))
    values, x = decoded(autocast.quantize(w, "q4_0")).astype(F64), decoded(logits)
    with scope(BF16, weights="q4_0"):
        total, loss = nn.logsumexp(logits, 1, w), nn.cross_entropy(x, w, reduction="none")
    assert_rounded(total, scipy.special.logsumexp(x.astype(F64), 1, values), BF16, 1e-5)
    assert_rounded(loss, -np.sum(values * scipy.special.log_softmax(x, 1), 1), F32, 1e-4)
