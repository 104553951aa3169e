"""Models that override `train_step` and `test_step`."""

import functools

import numpy as np
import pytest
from own_parts import Accumulating, Gan
from support import F32, assert_same

import autocast
from autocast import distribute, layers, train
from autocast.train import SGD, Adam, Sequential, callbacks

X, Y = np.random.default_rng(0).normal(size=(2, 8, 2)).astype(F32)
QUIET = {"verbose": 0, "shuffle": False}
STRATEGIES = [distribute.get_strategy(), distribute.MirroredStrategy(3)]
STRATEGIES += [distribute.CentralStorageStrategy(2)]


def made(cls=Sequential, *stack, policy="float32", optimizer=None, **options):
    np.random.seed(0)  # noqa: NPY002
    model = cls([layers.InputLayer((2,)), *stack, layers.Dense(2, dtype=policy)])
    model.compile(optimizer or Adam(0.1), "mse", **options)
    return model


def scaled():
    """Its scale is low enough not to overflow at first."""
    return train.LossScaleOptimizer(SGD(0.1), initial_scale=128)


def stepping(step):
    step = functools.wraps(Sequential.train_step)(step)  # It must not pass for the built-in one.
    return type("Stepping", (Sequential,), {"train_step": step, "test_step": step})


def flat(weights):
    return np.concatenate([w.numpy().ravel() for w in weights])


class Passing(Sequential):
    def train_step(self, data):
        return super().train_step(data)

    def test_step(self, data):
        return super().test_step(data)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_an_override_that_calls_the_base_changes_nothing(strategy):
    def run(cls):
        with strategy.scope():
            stack = layers.BatchNormalization(), layers.Dropout(0.5, seed=1)
            model = made(cls, *stack, policy="mixed_float16", optimizer=scaled(), metrics=["mae"])
        batches = [(X, Y), (X, Y * 1e30), (X[:2], Y[:2], np.array([1, 3]))]
        model.fit(batches, **QUIET)
        assert model.optimizer.skipped_steps == 1
        return flat(model.weights), model.fit(X, Y, 5, validation_data=(X, Y), **QUIET).history

    (weights, logs), (expected, expected_logs) = run(Passing), run(Sequential)
    assert_same(weights, expected)
    assert logs == {name: pytest.approx(x, rel=1e-12) for name, x in expected_logs.items()}


def test_the_steps_can_be_called_outside_fit():
    model, other = made(), made()
    assert model.test_step((X, Y)) == other.evaluate(X, Y, verbose=0, return_dict=True)
    model.train_step((X, Y))
    other.fit(X, Y, **QUIET)
    assert_same(flat(model.weights), flat(other.weights))
    with pytest.raises(RuntimeError, match="not compiled"):
        Sequential().train_step((X, Y))


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-6), ("mixed_float16", 1e-3)])
def test_two_accumulated_batches_equal_one_of_twice_the_size(strategy, policy, tolerance):
    with strategy.scope():
        model = made(Accumulating, policy=policy, optimizer=scaled(), metrics=["mae"])
    other = made(policy=policy, optimizer=scaled(), metrics=["mae"])
    logs, expected = model.fit(X, Y, 2, 3, **QUIET).history, other.fit(X, Y, 4, 3, **QUIET).history
    assert model.optimizer.iterations == 6
    np.testing.assert_allclose(flat(model.trainable_weights), flat(other.weights), atol=tolerance)
    assert logs == {name: pytest.approx(x, abs=tolerance) for name, x in expected.items()}


def test_a_run_resumes_amid_an_accumulation(tmp_path):
    def fitted(model, **options):
        model.fit(X, Y, 3, verbose=0, **options)  # An epoch has three batches.
        return flat(model.weights)

    fitted(model := made(Accumulating, policy="mixed_float16"))
    model.save_weights(tmp_path / "run", include_optimizer=True)
    (resumed := made(Accumulating, policy="mixed_float16")).load_weights(tmp_path / "run")
    expected = fitted(made(Accumulating, policy="mixed_float16"), epochs=4)
    assert_same(fitted(resumed, initial_epoch=1, epochs=4), expected)
    assert resumed.optimizer.iterations >= 3


def test_an_accumulator_that_has_overflowed_stays_cleared():
    model = made(Accumulating)
    model.fit([(X, Y), (X, Y * np.inf), (X, Y), (X, Y)], **QUIET)
    assert (model.optimizer.iterations, model.optimizer.skipped_steps) == (1, 1)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_logs_are_of_the_whole_batch(strategy):
    def step(self, data):
        x, y = data
        self.total.update_state(x)
        mean = x.mean() if len(x) else np.nan
        loss = self.compute_loss(y=y, y_pred=self(x))
        return {"whole": loss, "sum": self.total.result(), "mean": mean, "note": "text"}

    with strategy.scope():
        model = made(stepping(step))
        model.total = train.metrics.Sum()
    x, y = X[:4], Y[:4]  # Three replicas get 2, 2 and 0 rows.
    logs = model.fit(x, y, epochs=2, validation_data=(X[:5], Y[:5]), **QUIET).history
    loss = np.mean((x @ model.get_weights()[0] - y) ** 2)
    expected = {"loss": loss, "whole": loss, "sum": x.sum(), "mean": x.mean()}
    for name, value in (expected | {"val_sum": X[:5].sum(), "val_mean": X[:5].mean()}).items():
        assert logs[name] == pytest.approx([value] * 2, rel=1e-5), name
    assert logs["note"] == ["text"] * 2


def test_data_comes_in_the_form_that_fit_was_given():
    seen = []
    model = made(stepping(lambda self, data: seen.append(data) or {}))
    model.fit(X, **QUIET)
    model.fit([((X, X),)], **QUIET)
    model.fit(X, np.arange(8) % 2, class_weight={0: 2, 1: 3}, **QUIET)
    assert_same(seen[0], X)
    assert np.shape(seen[1]) == (1, 2, 8, 2)
    assert seen[2][2].tolist() == [2, 3] * 4


def test_mistakes_in_an_override_are_named():
    with pytest.raises(TypeError, match=r"Stepping.train_step must return a dict"):
        made(stepping(lambda self, data: None)).fit(X, Y, **QUIET)
    with pytest.raises(TypeError, match="needs the outputs"):
        made().compute_loss(X, Y)
    with pytest.raises(NotImplementedError, match="defines compute_loss"):
        made(type("Own", (Sequential,), {"compute_loss": print}))


def gan(policy=None, compiles=True):
    np.random.seed(0)  # noqa: NPY002
    model = Gan(policy)
    if compiles:
        model.compile(Adam(0.1), SGD(0.1, momentum=0.9))
    return model


def test_a_gan_trains_alike_on_replicas():
    with distribute.MirroredStrategy(3).scope():
        model = gan()
    other = gan()
    found, expected = (
        x.fit(X, Y, 4, 2, validation_data=(Y, X), **QUIET).history for x in (model, other)
    )
    assert list(found) == ["critic_loss", "val_critic_loss"]
    assert found == {name: pytest.approx(x, rel=1e-5) for name, x in expected.items()}
    np.testing.assert_allclose(flat(model.weights), flat(other.weights), atol=1e-5)
    assert other.evaluate(Y, X, verbose=0) == expected["val_critic_loss"][-1]


@pytest.mark.parametrize("compiles_first", [True, False])
def test_a_gan_resumes_with_its_optimizers_and_their_scales(compiles_first, tmp_path):
    def fitted(model, *chosen, **options):
        model.fit(X, Y * 4, 3, verbose=0, callbacks=chosen, **options)
        state = [x.state(model.weights)["loss_scale"] for x in model.optimizers.values()]
        return flat([*model.weights, *(x for scale in state for x in scale.values())])

    saving = callbacks.ModelCheckpoint(tmp_path / "{epoch}")
    stopping = callbacks.EarlyStopping("critic_loss", patience=9, restore_best_weights=True)
    expected = fitted(gan("mixed_float16"), saving, epochs=4)
    (model := gan("mixed_float16", compiles_first)).load_weights(tmp_path / "2")
    if not compiles_first:
        model.compile(Adam(0.1), SGD(0.1, momentum=0.9))
    assert_same(fitted(model, initial_epoch=2, epochs=4), expected)
    assert not np.array_equal(fitted(model, stopping, epochs=2), expected)


def test_a_gan_refuses_the_state_of_other_optimizers(tmp_path):
    (model := gan()).fit(X, Y, **QUIET)
    model.save_weights(path := tmp_path / "gan", include_optimizer=True)
    assert "optimizers.optimizers.critic.optimizer.mean.critic.layers.0.bias" in autocast.load(path)
    (other := gan(compiles=False)).compile(Adam(), Adam())
    before = flat(other.weights)
    with pytest.raises(ValueError, match=r"'SGD\(velocity\)' for 'optimizers.generator'"):
        other.load_weights(path)
    assert_same(flat(other.weights), before)
    assert other.optimizers["critic"].iterations == 0
    (other := gan(compiles=False)).load_weights(path)
    other.compile(Adam(), Adam())
    with pytest.raises(ValueError, match="compile it alike"):
        other.fit(X, Y, initial_epoch=1, epochs=2, **QUIET)
