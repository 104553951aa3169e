"""Models and optimizers of the user's, with checkpoints, callbacks and decorators."""

import numpy as np
import pytest
from own_parts import Gan, scripted
from support import F32, assert_same

import autocast
from autocast import distribute, layers, train
from autocast.train import SGD, Adam, Sequential, callbacks

X, Y = np.random.default_rng(0).normal(size=(2, 8, 2)).astype(F32)
DECORATORS = [autocast.full_precision, autocast.enable_auto_cast_variables("bfloat16")]


def made(step=None, optimizer="sgd", policy=None, **options):
    cls = type("Own", (Sequential,), {"train_step": step, "test_step": step} if step else {})
    dense = layers.Dense(2, kernel_initializer="ones", dtype=policy)
    model = cls([layers.InputLayer((2,)), dense])
    model.compile(optimizer, "mse", **options)
    return model


def gan(*optimizers):
    model = Gan()
    model.compile(*optimizers or (Adam(0.1), Adam(0.2)))
    return model


class Denoiser(train.Model):
    """It has no `call`, and a layer that it never uses."""

    def __init__(self):
        super().__init__()
        self.noise, self.unused = layers.GaussianNoise(1), layers.Activation("relu")
        self.dense = layers.Dense(2, kernel_initializer="ones")
        self.compile("adam")

    def train_step(self, x):
        def loss():
            return np.sum((self.dense(self.noise(x, training=True)) - x) ** 2)

        self.optimizer.minimize(loss, lambda: self.trainable_weights)
        return {}


@pytest.mark.parametrize("decorator", DECORATORS)
def test_a_decorated_step_is_called(decorator):
    model = made(decorator(lambda self, data: {"mine": 1}))
    logs = model.fit(X, Y, validation_data=(X, Y), verbose=0).history
    assert logs == {"mine": [1], "val_mine": [1]}


def test_a_decorated_formula_gets_the_whole_weight():
    class Decay(train.Optimizer):
        @autocast.full_precision
        def compute_step(self, gradient, weight, slots, learning_rate):
            return learning_rate * (gradient + weight)

    v = autocast.Variable(np.ones((3, 1), F32))
    Decay(0.25).minimize(lambda: v[np.array([0])].sum(), v)
    assert v.numpy().ravel().tolist() == [0.5, 0.75, 0.75]


def test_a_slot_named_square_may_be_negative(tmp_path):
    class Negative(train.Optimizer):
        def initial_slots(self):
            return {"square": -1}

        def compute_step(self, gradient, weight, slots, learning_rate):
            slots["square"] -= 1
            return gradient

    (model := made(optimizer=Negative(1))).fit(X, Y, verbose=0)
    model.save_weights(tmp_path / "run", include_optimizer=True)
    (model := made(optimizer=Negative(1))).load_weights(tmp_path / "run")
    assert model.optimizer.variables[-1].numpy().tolist() == [-2, -2]


@pytest.mark.parametrize("strategy", [distribute.get_strategy(), distribute.MirroredStrategy(2)])
def test_a_model_with_no_call_resumes_its_noise(strategy, tmp_path):
    with strategy.scope():
        unbroken, resumed = Denoiser(), Denoiser()
    unbroken.fit(X, epochs=2, verbose=0, callbacks=callbacks.ModelCheckpoint(tmp_path / "{epoch}"))
    with pytest.raises(ValueError, match=r"not built.*Denoiser\.dense.*build\(input_shape\)"):
        resumed.load_weights(tmp_path / "1")
    resumed.dense.build((None, 2))
    resumed.load_weights(tmp_path / "1")
    resumed.save_weights(tmp_path / "copy", include_optimizer=True)
    assert_same(*(autocast.load(tmp_path / name)["random.noise.random"] for name in ("1", "copy")))
    resumed.fit(X, initial_epoch=1, epochs=2, verbose=0)
    assert_same(resumed.get_weights()[0], unbroken.get_weights()[0])


def test_a_model_with_no_call_says_what_it_lacks(tmp_path):
    model, lines = Denoiser(), []
    for action in model.summary, lambda: model.save_weights(tmp_path / "run"):
        with pytest.raises(ValueError, match=r"not built.*Denoiser\.noise"):
            action()
    with pytest.raises(NotImplementedError, match="or test_step"):
        model.fit(X, validation_split=0.5, verbose=0)
    assert model.optimizer.iterations == 0
    model.fit(X, verbose=0)
    model.summary(print_fn=lines.append)
    assert "Total params: 6" in lines


def test_a_model_of_weights_alone_is_saved(tmp_path):
    (model := train.Model()).add_weight("w", (2,), initializer="ones")
    model.save_weights(tmp_path / "run")
    assert autocast.load(tmp_path / "run")["weights.w"].tolist() == [1, 1]


def test_an_optimizer_that_is_set_after_loading_is_restored_at_once(tmp_path):
    (model := gan()).fit(X, Y, 4, verbose=0)
    model.save_weights(path := tmp_path / "run", include_optimizer=True)
    (model := Gan()).load_weights(path)
    model.compile(critic := Adam(0.1), None)
    assert critic.iterations == 2
    model.optimizers["generator"] = generator = Adam(0.2)
    critic.learning_rate = generator.learning_rate = 0.5
    model.save_weights(path, include_optimizer=True)
    assert autocast.load(path)["optimizers.optimizers.generator.optimizer.iterations"] == 2
    model.fit(X, Y, 4, initial_epoch=1, epochs=2, verbose=0)
    assert [(x.iterations, x.learning_rate) for x in (critic, generator)] == [(4, 0.5)] * 2


def test_optimizers_in_attributes_are_saved_whatever_the_step(tmp_path):
    def outer(inner):
        model = Sequential([layers.InputLayer((2,)), inner])
        model.compile("sgd", "mse")
        model.save_weights(tmp_path / "without", include_optimizer=True)
        model.extra = Adam()
        return model

    model = outer(made())
    model.extra.minimize(lambda: model(X).sum(), model.weights)
    model.save_weights(tmp_path / "with", include_optimizer=True)
    other = outer(Sequential([layers.Dense(2)]))  # The model within need not be compiled.
    for name in "with", "without":
        other.load_weights(tmp_path / name)
        other.fit(X, Y, initial_epoch=1, epochs=2, verbose=0)
        assert other.extra.iterations == 1


def test_a_step_that_forgets_the_loss_scale_is_refused():
    def step(self, data):
        (x, y), weights = data, self.trainable_weights
        _, grads = autocast.value_and_grad(lambda: self.compute_loss(x, y, self(x)), weights)()
        self.optimizer.apply_gradients(grads, weights)
        return {}

    model = made(step, policy="mixed_float16")
    with pytest.raises(RuntimeError, match=r"not scaled.*get_scaled_loss"):
        model.fit(X, Y, verbose=0)
    model.train_step((X, Y))  # A loop of the user's may do so.
    assert model.optimizer.iterations == 1


def test_the_advice_for_replicas_gives_the_step_and_the_log_of_one():
    def step(self, data):
        x, y = data
        rows = distribute.get_replica_context().all_reduce("sum", len(x))

        def loss():
            losses = train.losses.mean_squared_error(y, self(x))
            return np.sum(losses) / rows, losses

        *_, losses = self.optimizer.minimize(loss, self.weights, has_aux=True)
        return {"loss": np.mean(losses)}

    with distribute.MirroredStrategy(3).scope():
        model = made(step)
    logs = (other := made()).fit(X, Y, verbose=0).history
    assert model.fit(X, Y, verbose=0).history["loss"] == pytest.approx(logs["loss"])
    np.testing.assert_allclose(model.get_weights()[0], other.get_weights()[0], rtol=1e-6)


def test_skips_of_any_optimizer_are_shown_and_refused(capsys):
    with pytest.raises(FloatingPointError, match=r"all 16 steps of 'optimizers\.critic'"):
        gan().fit(X, Y * np.nan, 1, 2, verbose=2)
    assert capsys.readouterr().out.endswith("skipped=16\n")


@pytest.mark.parametrize(
    "callback", [callbacks.LearningRateScheduler(float), callbacks.ReduceLROnPlateau("critic_loss")]
)
def test_a_rate_that_nothing_uses_is_refused(callback):
    with pytest.raises(ValueError, match=r"pass one of those to Model\.compile"):
        (model := gan()).fit(X, Y, verbose=0, callbacks=callback)
    train.Model.compile(model, critic := model.optimizers["critic"])
    assert model.fit(X, Y, verbose=0, callbacks=callback).history["lr"] == [critic.learning_rate]


@pytest.mark.parametrize("rate", [0.1, lambda step: 0.1])
def test_early_stopping_resumes(rate, tmp_path):
    def last_epoch(first, **options):
        model = made(optimizer=SGD(rate))
        if first:
            model.load_weights(tmp_path / str(first))
        saving = callbacks.ModelCheckpoint(tmp_path / ("again" if first else "{epoch}"))
        stopping = callbacks.EarlyStopping("scripted_loss", 0.1, 3, **options)
        chosen = [scripted(callbacks), saving, stopping]
        return model.fit(X, Y, 8, 16, 0, chosen, initial_epoch=first).epoch[-1], stopping.best_epoch

    assert [last_epoch(first) for first in range(5)] == [(4, 1)] * 5
    assert last_epoch(5) == (9, 6)  # It had stopped, and so starts afresh.
    assert last_epoch(3, restore_best_weights=True) == (9, 6)


def test_habits_from_keras_get_advice():
    for name in "compiled_loss", "compiled_metrics", "metrics":
        with pytest.raises(AttributeError, match=f"no {name}: .*compute_loss"):
            getattr(made(), name)
    with pytest.raises(RuntimeError, match=r"Own.__init__ must call super"):
        made(optimizer=type("Own", (SGD,), {"__init__": lambda self: None})()).fit(X, Y, verbose=0)
    outputs = (model := made())(X)
    with pytest.raises(ValueError, match="call the model inside the function"):
        model.optimizer.minimize(lambda: model.compute_loss(X, Y, outputs), model.weights)
