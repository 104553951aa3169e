"""Training and prediction in a scope with ``weights=``, against the same in plain NumPy."""

import numpy as np
import pytest
from block_cases import decoded
from support import BF16, F32, assert_same, in_threads, scope, wrapper

import autocast
from autocast import distribute, layers, quantize, train

RNG = np.random.default_rng(0)
X, Y, KERNEL = (RNG.normal(size=shape).astype(F32) for shape in [(12, 8), (12, 32), (8, 32)])
STRATEGIES = [
    distribute.get_strategy(),
    distribute.MirroredStrategy(2),
    distribute.CentralStorageStrategy(3),
]


def held(x):
    return decoded(quantize(x, "q4_0"))


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_fit_updates_the_masters_by_the_gradients_at_the_held_values(strategy, policy):
    with strategy.scope():
        dense = layers.Dense(32, use_bias=False, dtype=policy, kernel_regularizer="l2")
        model = train.Sequential([layers.InputLayer((8,)), dense])
        model.compile(train.SGD(0.25), "mse")
    model.set_weights([KERNEL])
    tolerance = 1e-5 if policy == "float32" else 2**-10
    for _ in range(3):
        (master,) = model.get_weights()
        with scope(None, weights="q4_0"):
            predictions, loss = model.predict(X, verbose=0), model.evaluate(X, Y, verbose=0)
            model.fit(X, Y, batch_size=12, verbose=0)
        exact = X @ held(master)
        np.testing.assert_allclose(predictions, exact, atol=10 * tolerance)
        penalty = 0.01 * np.sum(master**2)
        assert loss == pytest.approx(np.mean((exact - Y) ** 2) + penalty, rel=tolerance)
        gradient = 2 * X.T @ (exact - Y) / Y.size + 0.02 * master
        np.testing.assert_allclose(model.get_weights()[0], master - gradient / 4, atol=tolerance)


@pytest.mark.parametrize("kind", [train.SGD, train.RMSprop, train.Adam, train.AdamW])
def test_an_optimizer_sees_only_the_masters(kind):
    def trained(weights):
        w, optimizer = wrapper(KERNEL, constraint=lambda x: x * 0.999), kind(1e-3)
        table = wrapper(KERNEL)
        with scope(BF16, weights=weights):
            for _ in range(3):
                rows = autocast.IndexedSlices(Y[:2], [5, 1])
                optimizer.apply_gradients([(Y[:8], w), (rows, table)])
                for v in (w, table):
                    assert_same(np.asarray(v), held(v.numpy()) if weights else v.numpy())
        return np.stack([w.numpy(), table.numpy()])

    assert_same(trained("q4_0"), trained(None))


@pytest.mark.parametrize("strategy", STRATEGIES[1:], ids=repr)
def test_replicas_have_the_callers_weights(strategy):
    with strategy.scope():
        w = autocast.as_variables({"w": KERNEL}, aggregation="mean")["w"]
    q = quantize(KERNEL, "q8_0")

    def step(q):
        before = +w, w[[3]], +q
        w[1:3] += 1
        w.assign_add(Y[:8])
        return *before, +w

    with scope(F32, weights={"w": "q4_0"}):
        results = strategy.local_results(strategy.run(step, (q,)))
    after = KERNEL + np.isin(np.arange(8), (1, 2))[:, None] + Y[:8]
    np.testing.assert_allclose(w.numpy(), after, atol=1e-6)
    for found in results:
        expected = held(KERNEL), held(KERNEL)[[3]], decoded(q), held(w.numpy())
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)


def test_a_new_thread_has_no_weights():
    w = wrapper(KERNEL)
    with scope(F32, weights="q4_0"):
        assert_same(in_threads(lambda: +w)[0], KERNEL)
