"""Training: optimizers, loss scaling, and models that can `fit`."""

from autocast.train import callbacks, losses, metrics, schedules, summary
from autocast.train._loss_scale import LossScale
from autocast.train._model import Model
from autocast.train._optimizer import Optimizer
from autocast.train._optimizers import SGD, Adam, AdamW, RMSprop
from autocast.train._scaled_optimizer import LossScaleOptimizer
from autocast.train._sequential import Sequential

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "LossScale",
    "LossScaleOptimizer",
    "Model",
    "Optimizer",
    "RMSprop",
    "Sequential",
    "callbacks",
    "losses",
    "metrics",
    "schedules",
    "summary",
]
