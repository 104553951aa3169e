import numpy as np
import pytest
import scipy.special as sp
from finite_differences import check_gradients
from support import BF16, F16, as_array, assert_rounded

from autocast.layers import activations

EXACT = {
    "elu": lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1),
    "exponential": np.exp,
    "gelu": lambda x: x * sp.ndtr(x),
    "hard_sigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "leaky_relu": lambda x: np.maximum(x, x / 5),
    "linear": lambda x: x,
    "log_softmax": lambda x: sp.log_softmax(x, -1),
    "mish": lambda x: x * np.tanh(-sp.log_expit(-x)),
    "relu": lambda x: x * (x > 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "sigmoid": sp.expit,
    "silu": lambda x: x * sp.expit(x),
    "softmax": lambda x: sp.softmax(x, -1),
    "softplus": lambda x: -sp.log_expit(-x),
    "softsign": lambda x: x / (1 + abs(x)),
    "swish": lambda x: x * sp.expit(x),
    "tanh": np.tanh,
}
X = np.random.default_rng(0).uniform(-8, 8, (20, 5))


@pytest.mark.parametrize("name", activations.__all__)
def test_values_and_gradients(name):
    function = getattr(activations, name)
    np.testing.assert_allclose(function(X), EXACT[name](X), rtol=1e-11, atol=1e-15)
    check_gradients(function, X)
    for dtype in (F16, BF16):
        x = as_array(X, dtype)
        exact = EXACT[name](x.astype(float))
        assert_rounded(function(x), exact, dtype, 1e-5 * abs(exact) + 2e-7)


@pytest.mark.parametrize("name", sorted(set(activations.__all__) - {"exponential"}))
def test_large_inputs_stay_finite(name):
    assert np.isfinite(getattr(activations, name)(as_array([[-30000, 0, 30000]], F16))).all()
