"""Optimizers, schedules and models as a user writes them. tests/keras compares them with Keras."""

import numpy as np

from autocast import train


class Lion(train.Optimizer):
    def initial_slots(self):
        return {"mean": 0}

    def compute_step(self, gradient, weight, slots, learning_rate):
        direction = np.sign(0.9 * slots["mean"] + 0.1 * gradient)
        slots["mean"] = 0.99 * slots["mean"] + 0.01 * gradient
        return learning_rate * direction


class Adagrad(train.Optimizer):
    """It works in place."""

    def __init__(self, learning_rate, initial_accumulator_value=0.1, **options):
        super().__init__(learning_rate, **options)
        self.initial_accumulator_value = initial_accumulator_value

    def initial_slots(self):
        return {"total": self.initial_accumulator_value}

    def compute_step(self, gradient, weight, slots, learning_rate):
        slots["total"] += gradient**2
        gradient *= learning_rate / np.sqrt(slots["total"] + 1e-7)
        return gradient


class Lamb(train.Optimizer):
    def initial_slots(self):
        return {"m": 0, "v": 0}

    def compute_step(self, gradient, weight, slots, learning_rate):
        t = self.iterations + 1
        m = slots["m"] = 0.9 * slots["m"] + 0.1 * gradient
        v = slots["v"] = 0.999 * slots["v"] + 0.001 * gradient**2
        step = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.01 * weight
        above, below = np.linalg.norm(weight.ravel()), np.linalg.norm(step.ravel())
        return learning_rate * (above / below if above and below else 1) * step


STEPS = [0, 1, 4, 5, 6, 10, 14, 15, 16, 40]
SCHEDULES = [
    ("CosineDecay", (0.1, 12, 0.2), {}),
    ("CosineDecay", (0.01, 10), {"alpha": 0.1, "warmup_target": 0.3, "warmup_steps": 5}),
    ("CosineDecay", (0.01, 10), {"warmup_target": 0.3}),
    ("CosineDecayRestarts", (0.1, 5), {}),
    ("CosineDecayRestarts", (0.1, 5, 1.0, 0.5, 0.1), {}),
    ("ExponentialDecay", (0.1, 5, 0.5), {}),
    ("ExponentialDecay", (0.1, 5, 0.5, True), {}),
    ("InverseTimeDecay", (0.1, 5, 0.5), {}),
    ("InverseTimeDecay", (0.1, 5, 0.5, True), {}),
    ("PolynomialDecay", (0.1, 15), {}),
    ("PolynomialDecay", (0.1, 5, 0.01, 2.0, True), {}),
    ("PiecewiseConstantDecay", ([4, 15], [0.3, 0.2, 0.1]), {}),
]
