"""The schedules, against rates that tests/keras/test_keras_training.py has recorded from Keras."""

import json
from pathlib import Path

import numpy as np
import pytest
from own_parts import SCHEDULES, STEPS

from autocast import Variable
from autocast.train import SGD, schedules

RECORDED = json.loads(Path(__file__).with_name("keras_rates.json").read_text())


@pytest.mark.parametrize(("case", "expected"), [*zip(SCHEDULES, RECORDED, strict=True)])
def test_rates(case, expected):
    name, args, options = case
    schedule = getattr(schedules, name)(*args, **options)
    np.testing.assert_allclose([*map(schedule, STEPS)], expected, rtol=1e-6, atol=2e-8)


def test_every_schedule_has_a_case():
    assert {name for name, *_ in SCHEDULES} == {*schedules.__all__} - {"LearningRateSchedule"}


@pytest.mark.parametrize("growth", [1, 2, 3, 10])
def test_a_restart_comes_at_its_very_step(growth):
    schedule = schedules.CosineDecayRestarts(1, 7, growth)
    for start in np.cumsum([7 * growth**i for i in range(8)]).tolist():
        assert schedule(start) == 1
        assert schedule(start - 1) < 0.05


def test_a_skipped_step_does_not_move_a_schedule():
    w, optimizer = Variable(0.0), SGD(schedules.PiecewiseConstantDecay([0, 1], [1, 10, 100]))
    for gradient in (1, np.nan, 1):
        optimizer.apply_gradients(np.float32(gradient), w)
    assert (w.numpy(), optimizer.learning_rate) == (-11, 100)


@pytest.mark.parametrize(
    ("name", "args", "error", "text"),
    [
        ("CosineDecay", (0.1, 0), ValueError, "decay_steps must be in"),
        ("CosineDecay", (0.1, 9, 0, None, None, 5), ValueError, "no warmup_target"),
        ("CosineDecayRestarts", (0.1, 9, 0.5), ValueError, "t_mul must be in"),
        ("ExponentialDecay", (-1, 9, 0.5), ValueError, "initial_learning_rate must be in"),
        ("InverseTimeDecay", (1, 9, 0.5, "no"), TypeError, "staircase must be True or False"),
        ("PolynomialDecay", ("1", 9), TypeError, "must be a number"),
        ("PiecewiseConstantDecay", ([1], [1]), ValueError, "1 boundaries and 1 values"),
        ("PiecewiseConstantDecay", ([2, 1], [1, 1, 1]), ValueError, "sort them"),
        ("LearningRateSchedule", (), NotImplementedError, "must define __call__"),
    ],
)
def test_bad_settings(name, args, error, text):
    with pytest.raises(error, match=text):
        getattr(schedules, name)(*args)(0)
