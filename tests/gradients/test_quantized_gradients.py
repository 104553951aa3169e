"""Gradients through QuantizedArrays, and straight through to the masters that a scope holds."""

import gc
import tracemalloc

import numpy as np
import pytest
from block_cases import decoded, made
from finite_differences import assert_slopes, dense, traced_gradients, weighted_sum
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from support import (
    BF16,
    F32,
    F64,
    assert_same,
    astype,
    peak_bytes,
    scope,
    uses_dot_of_stacks,
    uses_fix,
    wrapper,
)
from test_rules import CASES, UFUNCS, Draws, other_case, ufunc_case

import autocast
from autocast import nn, quantize, train, value_and_grad

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(F32)


def gradients_of(function, operands):
    variables = [x for x in operands if isinstance(x, autocast.Variable)]

    def loss():
        read = (x.read_value() if isinstance(x, autocast.Variable) else x for x in operands)
        return weighted_sum(function(*read))

    value, found = value_and_grad(loss, variables)()
    return [value, *map(dense, found, variables)]


def assert_close(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * (1 + np.abs(b).max(initial=0)), rtol=0)


WRITE_TO_THE_FIRST = ("out and where", "put", "putmask", "place", "setitem", "add.at", "select")


def check(name, data):
    function, arrays = (ufunc_case if name in UFUNCS else other_case)(name, Draws(data))
    masters = [x.astype(F32) for x in arrays]
    quantized = [quantize(x, "q8_0") if x.ndim else x for x in masters]
    values = [decoded(q) if q.ndim else q for q in quantized]
    expected = gradients_of(function, [*map(wrapper, values)])
    with scope(F32, weights={"*": "q8_0"}):
        assert_close(gradients_of(function, [*map(wrapper, masters)]), expected, 1e-5)
    for i, value in enumerate(values[:1] if name in WRITE_TO_THE_FIRST else values):
        found = gradients_of(function, [*quantized[:i], wrapper(value), *quantized[i + 1 :]])
        assert_close(found, [expected[0], expected[1 + i]], 1e-5)


@uses_fix
@uses_dot_of_stacks
@pytest.mark.parametrize("start", range(4))
@settings(max_examples=max(2, settings().max_examples // 30), suppress_health_check=[*HealthCheck])
@given(data=st.data())
def test_every_rule(start, data):
    """test_rules.py checks the gradients of plain values, which are the oracle here."""
    for name in ["multiply", "power", "maximum", "tanh", *CASES][start::4]:
        note(name)
        check(name, data)


# The shapes of x and of q, and their product.
PRODUCTS = {
    "x @ q": ((3, 1024), (1024, 2048), lambda x, q: x @ q),
    "x @ q.T": ((2, 3, 1024), (2048, 1024), lambda x, q: x @ q.T),
    "q @ x": ((2, 1024, 3), (2048, 1024), lambda x, q: q @ x),
    "vector": ((1024,), (2048, 1024), lambda x, q: np.dot(q, x)),
    "experts": ((2, 3, 1024), (2, 1024, 1024), lambda x, q: x @ q.mT),
    "shared by experts": ((3, 1024), (2, 1024, 1024), lambda x, q: x @ q),
    "stack on the left": ((1024, 3), (2, 1024, 1024), lambda x, q: q @ x),
    "broadcast": ((2, 3, 1024), (1, 1024, 2048), lambda x, q: x @ q),
    "einsum": ((3, 1024), (1024, 2, 1024), lambda x, q: np.einsum("mk,kbn->bmn", x, q)),
    "tensordot": ((1024, 3), (2048, 1024), lambda x, q: np.tensordot(q, x, 1)),
    "inner": ((3, 1024), (2048, 1024), np.inner),
}


@pytest.mark.parametrize("use", PRODUCTS)
def test_products_never_hold_it_wide(use):
    *shapes, function = PRODUCTS[use]
    x, q = wrapper(astype(normal(*shapes[0]), BF16), F32), made("q4_0", shapes[1])
    expected, found = traced_gradients(lambda x: function(x, decoded(q)), [x.numpy()])[1], []
    for dtype, tolerance in [(None, 1e-5), (BF16, 2**-8)]:
        with scope(dtype):
            peak = peak_bytes(lambda: found.append(gradients_of(function, [x, q])[1:]))
        assert peak < 2 * q.size
        assert_close(found.pop(), expected, tolerance)


@autocast.custom_gradient
def scaled(x, w):
    return x * w, lambda g: (g * w, g * x)


OTHERS = {
    "multiply": lambda x, q: x * q,
    "clip": lambda x, q: np.clip(x, q, None),
    "average": lambda x, q: np.average(q, 1, x * x),
    "multi_dot": lambda x, q: np.linalg.multi_dot([x[None], q, x]),
    "conv": lambda x, q: nn.conv(x.reshape(1, 512, 1), q),
    "custom": scaled,
}


@pytest.mark.parametrize("use", OTHERS)
def test_no_decoded_copy_waits_for_the_backward_pass(use):
    x, q, sizes = wrapper(normal(512)), made("q4_0", (512, 512, 1)[: 2 + (use == "conv")], 1), []

    def loss():
        before = tracemalloc.get_traced_memory()[0]
        total = OTHERS[use](x, q).sum()
        gc.collect()  # The reference implementation of a sum leaves its operand in a cycle.
        sizes.append(tracemalloc.get_traced_memory()[0] - before)
        raise InterruptedError(total)

    with scope(BF16), pytest.raises(InterruptedError):
        peak_bytes(value_and_grad(loss, x))
    assert sizes[0] < q.size / 2


@pytest.mark.parametrize("name", ["q4_0", "bfloat16"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_master_gets_the_gradient_at_the_held_values_unrounded(name, dtype):
    w, x = wrapper(normal(64, 40)), astype(astype(normal(5, 64), BF16), F32)
    with scope(dtype, weights=name):
        _, found = value_and_grad(lambda: np.sum(x @ w) + np.sum(w * w, dtype=F32), w)()
    held = decoded(quantize(w, name)).astype(F64)
    assert found.dtype == F32
    np.testing.assert_allclose(found, x.sum(0, F64)[:, None] + 2 * held, atol=1e-5)


def test_rows_of_a_held_table_have_a_sparse_gradient():
    table, ids = wrapper(normal(20000, 64)), np.array([3, 19999, 3])
    step, found = value_and_grad(lambda: np.sum(table[ids] ** 2), table), []
    with scope(F32, weights="q4_0"):
        assert peak_bytes(lambda: found.append(step()[1])) < table.size / 10
    assert found[0].indices.tolist() == [3, 19999]
    assert_same(found[0].values, decoded(quantize(table[ids[:2]], "q4_0")) * np.float32([[4], [2]]))


def test_a_quantized_array_is_a_constant():
    params = autocast.as_variables({"q": (q := made("q4_0", (2, 32))), "b": np.ones(32)})
    _, found = value_and_grad(lambda: np.sum(params["q"] @ params["b"]), params)()
    assert params["q"] is q is autocast.stop_gradient(q) and found["q"] is None
    np.testing.assert_allclose(found["b"], decoded(q).sum(0), atol=1e-6)
    for nest in (q, {"q": q}):
        with pytest.raises(TypeError, match="only QuantizedArrays, which are constants"):
            value_and_grad(np.sum, nest)


def test_adapters_train_over_four_bit_weights():
    """The teacher differs from the base by a matrix of rank 2, which the adapters can learn."""
    base = {"up": normal(64, 96) / 8, "down": normal(96, 32) / 10}
    base, x = quantize(base, "q4_0"), normal(128, 64)
    plain = {name: decoded(q) for name, q in base.items()}
    y = np.tanh(x @ (plain["up"] + normal(64, 2) @ normal(2, 96) / 40)) @ plain["down"]

    def loss(p):
        hidden = np.tanh(x @ p["up"] + x @ p["a"] @ p["b"])
        return np.mean((hidden @ p["down"] - y) ** 2)

    params = autocast.as_variables(base | {"a": normal(64, 4) / 8, "b": np.zeros((4, 96))})
    optimizer, first = train.Adam(0.02), loss(params)
    for step in range(120):
        with scope(BF16):
            optimizer.minimize(lambda: loss(params), params)
        if step == 3:
            _, found = value_and_grad(lambda: loss(params), params)()
            arrays = [params[name].numpy().astype(F64) for name in "ab"]
            slopes = [found[name] for name in "ab"]
            assert_slopes(lambda ab: loss(plain | dict(zip("ab", ab, strict=True))), arrays, slopes)
    assert loss(plain | {name: params[name].numpy() for name in "ab"}) < first / 100
    assert all(params[name] is q for name, q in base.items())
