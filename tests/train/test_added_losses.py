"""Values given to `add_loss`, on several replicas."""

import numpy as np
import pytest

from autocast import distribute, layers, train

X = np.random.default_rng(0).normal(size=(7, 2))


class Penalised(train.Model):
    def __init__(self, penalty, start="ones", only_in_training=False):
        super().__init__()
        self.penalty, self.only_in_training = penalty, only_in_training
        self.dense = layers.Dense(2, kernel_initializer=start, kernel_regularizer="l2")
        self.calls = train.metrics.Sum()

    def call(self, x, training=False):
        y = self.dense(x)
        self.calls.update_state(1)
        if training or not self.only_in_training:
            self.add_loss(self.penalty(y))
        return y


def compiled(replicas, *args, **options):
    with distribute.MirroredStrategy(replicas).scope():
        model = Penalised(*args, **options)
        model.compile(train.SGD(0.01), "mse")
    return model


def trained(model):
    history = model.fit(X, X, 7, 3, 0).history
    return np.concatenate([history["loss"], *model.get_weights()], axis=None)


def total(y):
    return np.sum(y**2)


@pytest.mark.parametrize(
    ("penalty", "options"),
    [
        (total, {}),
        (np.square, {}),
        (np.linalg.norm, {}),
        (lambda y: 1 + total(y), {}),
        (total, {"start": "zeros"}),
        (total, {"only_in_training": True}),
    ],
)
def test_a_sum_over_the_rows_is_refused(penalty, options):
    model = compiled(2, penalty, **options)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"add_loss.*np.mean.*times the size"):
            trained(model)
    assert model.optimizer.iterations == ("start" in options)


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_mean_times_the_batch_size_is_the_sum(only_in_training):
    model = compiled(3, lambda y: np.mean(np.sum(y**2, 1)) * 7, only_in_training=only_in_training)
    np.testing.assert_allclose(trained(model), trained(compiled(1, total)), rtol=1e-5)
    assert model.calls.result() == 3 * 3


def test_a_mean_is_checked_once():
    calls = []
    model = compiled(2, lambda y: calls.append(len(y)) or np.mean(y))
    trained(model)
    calls.clear()
    trained(model)
    assert len(calls) == 2 * 3


def test_a_mean_that_is_random_or_needs_its_batch_size_is_not_refused():
    rng = np.random.default_rng(0)
    for penalty in (lambda y: np.mean(y) * rng.lognormal(0, 2), lambda y: y.reshape(3, 2).mean()):
        for _ in range(5):
            assert np.isfinite(compiled(2, penalty).evaluate(X[:6], X[:6], verbose=0))
