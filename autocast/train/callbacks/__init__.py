"""Objects that `fit`, `evaluate` and `predict` call at each stage: once, not once per replica."""

from autocast.train.callbacks._base import Callback, History
from autocast.train.callbacks._checkpoint import ModelCheckpoint
from autocast.train.callbacks._csv import CSVLogger
from autocast.train.callbacks._monitor import EarlyStopping
from autocast.train.callbacks._rates import LearningRateScheduler, ReduceLROnPlateau
from autocast.train.callbacks._tensorboard import TensorBoard

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "History",
    "LearningRateScheduler",
    "ModelCheckpoint",
    "ReduceLROnPlateau",
    "TensorBoard",
]
