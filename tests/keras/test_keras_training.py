"""Optimizers of one's own, schedules, callbacks and `train_step` against tf_keras.

As a script, this records Keras's rates for `make test`:

PYTHONPATH=tests/train .venv/bin/python tests/keras/test_keras_training.py
"""

import json
import warnings
from pathlib import Path

import numpy as np
import own_parts
import pytest
from own_parts import SCHEDULES, STEPS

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


if __name__ == "__main__":
    rows = (json.dumps(keras_rates(*case)) for case in SCHEDULES)
    RECORD.write_text("[\n" + ",\n".join(rows) + "\n]\n")
