"""Optimizers of one's own, schedules, callbacks and `train_step` against tf_keras.

As a script, this records Keras's rates for `make test`:

PYTHONPATH=tests/train .venv/bin/python tests/keras/test_keras_training.py
"""

import csv
import json
import warnings
from pathlib import Path

import numpy as np
import own_parts
import pytest
from own_parts import LOSSES, PLATEAUS, SCHEDULES, STEPS

import autocast
from autocast import train

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # TensorFlow's own, as it is imported
    import tensorflow as tf
    import tf_keras

pytestmark = pytest.mark.filterwarnings("ignore:::(tf_keras|tensorflow).*")

RECORD = Path(own_parts.__file__).with_name("keras_rates.json")


def keras_rates(name, args, options):
    schedule = getattr(tf_keras.optimizers.schedules, name)(*args, **options)
    return [float(f"{float(schedule(step)):.8g}") for step in STEPS]


def test_the_recorded_rates_are_those_of_keras():
    found = [keras_rates(*case) for case in SCHEDULES]
    np.testing.assert_allclose(json.loads(RECORD.read_text()), found, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["Lion", "Adagrad"])
@pytest.mark.parametrize("options", [{}, {"clipnorm": 1.0}, {"weight_decay": 0.2}], ids=str)
def test_an_optimizer_of_ones_own(name, options):
    start, *gradients = np.random.default_rng(0).normal(size=(8, 3, 2)).astype(np.float32)
    ours = getattr(own_parts, name)(train.schedules.CosineDecay(0.1, 9), **options)
    schedule = tf_keras.optimizers.schedules.CosineDecay(0.1, 9)
    theirs = getattr(tf_keras.optimizers, name)(schedule, **options)
    w, v = autocast.Variable(start), tf.Variable(start)
    for gradient in gradients:
        ours.apply_gradients([(gradient, w)])
        theirs.apply_gradients([(tf.constant(gradient), v)])
    np.testing.assert_allclose(w.numpy(), v.numpy(), atol=1e-6)


X, Y = np.random.default_rng(0).normal(size=(2, 10, 2)).astype(np.float32)
KERNEL = np.float32([[1, 2], [-1, 0.5]])


def trained(library, cls, callbacks, epochs):
    """Return the logs and the weights of a fit. `library` is `autocast.train` or `tf_keras`."""
    layers, optimizers = (
        (autocast.layers, train) if library is train else (library.layers, library.optimizers)
    )
    model = cls([layers.InputLayer((2,)), layers.Dense(2, use_bias=False)])
    model.set_weights([KERNEL])
    model.compile(optimizers.Adam(0.1), "mse", metrics=["mae"])
    history = model.fit(X, Y, 4, epochs, 0, callbacks, validation_data=(Y, X), shuffle=False)
    return history.history, model.get_weights()[0]


def assert_alike(ours, theirs):
    assert list(ours[0]) == list(theirs[0])
    for name, values in ours[0].items():
        np.testing.assert_allclose(values, theirs[0][name], rtol=1e-4, err_msg=name)
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-4)


@pytest.mark.parametrize(("options", "halvings"), PLATEAUS)
def test_reduce_lr_on_plateau(options, halvings):
    def run(library):
        settings = {"patience": 2, "cooldown": 2} | options
        plateau = library.callbacks.ReduceLROnPlateau("scripted_loss", 0.5, **settings)
        chosen = [own_parts.scripted(library.callbacks), plateau]
        return trained(library, library.Sequential, chosen, len(LOSSES))

    assert_alike(run(train), theirs := run(tf_keras))
    np.testing.assert_allclose(theirs[0]["lr"], [0.1 / 2 ** int(n) for n in halvings], rtol=1e-6)


@pytest.mark.parametrize("schedule", [lambda e, rate: rate * 0.5**e, lambda e: 0.1 / (1 + e)])
def test_a_scheduler_and_a_log(schedule, tmp_path):
    def run(library):
        path, module = tmp_path / library.__name__, library.callbacks
        for _ in range(2):
            chosen = [module.LearningRateScheduler(schedule), module.CSVLogger(path, ";", True)]
            result = trained(library, library.Sequential, chosen, 3)
        return result, list(csv.reader(path.read_text().splitlines(), delimiter=";"))

    (ours, our_rows), (theirs, their_rows) = run(train), run(tf_keras)
    assert_alike(ours, theirs)
    assert our_rows[0] == their_rows[0]
    np.testing.assert_allclose(np.float64(our_rows[1:]), np.float64(their_rows[1:]), rtol=1e-4)


def test_a_step_of_ones_own():
    """Both minimize the square of the compiled loss, and log its mean and a batch's size."""

    class Ours(train.Sequential):
        def __init__(self, layers):
            super().__init__(layers)
            self.square = train.metrics.Mean("square")

        def train_step(self, data):
            def square():
                loss = self.compute_loss(*data, self(data[0], training=True)) ** 2
                self.square.update_state(loss)
                return loss

            self.optimizer.minimize(square, self.trainable_variables)
            return {"square": self.square.result(), "rows": len(data[0])}

    class Theirs(tf_keras.Sequential):
        def __init__(self, layers):
            super().__init__(layers)
            self.square = tf_keras.metrics.Mean("square")

        def train_step(self, data):
            with tf.GradientTape() as tape:
                y_pred = self(data[0], training=True)
                loss = self.compute_loss(*data, y_pred) ** 2
            self.optimizer.minimize(loss, self.trainable_variables, tape)
            self.square.update_state(loss)
            return self.compute_metrics(*data, y_pred, None) | {"rows": tf.shape(data[0])[0]}

    (logs, kernel), theirs = trained(train, Ours, [], 3), trained(tf_keras, Theirs, [], 3)
    assert_alike((logs, kernel), ({name: theirs[0][name] for name in logs}, theirs[1]))
    assert list(logs) == ["loss", "mae", "square", "rows", "val_loss", "val_mae"]


if __name__ == "__main__":
    rows = (json.dumps(keras_rates(*case)) for case in SCHEDULES)
    RECORD.write_text("[\n" + ",\n".join(rows) + "\n]\n")
