"""Optimizers, schedules and models as a user writes them. tests/keras compares them with Keras."""

import numpy as np

import autocast
from autocast import layers, train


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


# These values of a loss have plateaus of several lengths, gains below `min_delta`, and a NaN.
LOSSES = [5, 4, 4, 4.5, 3.99995, 4, 3, 3, np.nan, 3, 3.1, 3, 2.95, 3, 3, 3]
# Settings of ReduceLROnPlateau, and how often Keras has halved the rate before each epoch.
PLATEAUS = [
    ({}, "0000111112223334"),
    ({"cooldown": 0, "min_lr": 0.025}, "0000112222222222"),
    ({"patience": 1, "cooldown": 3, "min_delta": 0.1}, "0001112223334445"),
    ({"mode": "max", "patience": 5}, "0000001111112222"),
]


def scripted(callbacks):
    """Return a callback of ours or of Keras's, which logs those values as "scripted_loss"."""

    class Scripted(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["scripted_loss"] = LOSSES[epoch]

    return Scripted()


class Accumulating(train.Sequential):
    """Takes a step once in two batches."""

    def compile(self, *args, **kwargs):
        super().compile(*args, **kwargs)
        local = {"trainable": False, "synchronization": "on_read"}
        self.count = autocast.Variable(0, aggregation="only_first_replica", **local)
        self.sums = [
            autocast.Variable(np.zeros_like(w), aggregation="sum", **local)
            for w in self.trainable_weights
        ]

    def train_step(self, data):
        (x, y), optimizer, weights = data, self.optimizer, self.trainable_weights

        def loss():
            return optimizer.get_scaled_loss(self.compute_loss(x, y, self(x, training=True)))

        gradients = optimizer.get_unscaled_gradients(autocast.value_and_grad(loss, weights)()[1])
        for total, gradient in zip(self.sums, gradients, strict=True):
            total.assign_add(gradient / 2)
        if self.count.assign_add(1).numpy() % 2 == 0:
            optimizer.apply_gradients([total.numpy() for total in self.sums], weights)
            for total in self.sums:
                total.assign(np.zeros_like(total))
        return {}


class Gan(train.Model):
    """It has no `call`, and two optimizers of its own. Its batches are noise and real samples."""

    def __init__(self, dtype=None):
        super().__init__()
        self.generator, self.critic = (
            train.Sequential([layers.InputLayer((2,)), layers.Dense(units, dtype=dtype)])
            for units in (2, 1)
        )
        self.tracker = train.metrics.Mean("critic_loss")

    def compile(self, critic_optimizer, generator_optimizer):
        super().compile()
        self.optimizers = {"critic": critic_optimizer, "generator": generator_optimizer}

    def _losses(self, noise, real):
        fake, real = self.critic(self.generator(noise)), self.critic(real)
        return train.losses.mean_squared_error(np.ones(real.shape), real) + fake[:, 0] ** 2

    def train_step(self, data):
        noise, real = data
        rows = autocast.distribute.get_replica_context().all_reduce("sum", len(real))

        def critic_loss():
            self.tracker.update_state(losses := self._losses(noise, real))
            return np.sum(losses) / rows

        def generator_loss():
            return np.sum((self.critic(self.generator(noise)) - 1) ** 2) / rows

        self.optimizers["critic"].minimize(critic_loss, self.critic.trainable_weights)
        self.optimizers["generator"].minimize(generator_loss, self.generator.trainable_weights)
        return {"critic_loss": self.tracker.result()}

    def test_step(self, data):
        return {"critic_loss": self.tracker(self._losses(*data))}
