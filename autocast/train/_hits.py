"""Whether each sample is predicted rightly, from 0 to 1. The accuracies are means of these."""

from typing import Any

import numpy as np

from autocast._numerics.formats import NDArray
from autocast.layers import activations
from autocast.train._targets import activation_for, labelled, logits_of, moved, paired


def equal(y_true: Any, y_pred: Any) -> Any:
    return np.equal(*paired(y_true, y_pred))


def guesses(y_pred: Any, threshold: float | None) -> Any:
    """Return which predictions are above `threshold`, or with None, above even odds."""
    activation = activation_for(y_pred)
    if threshold is not None:
        return y_pred > threshold
    if activation is activations.sigmoid:
        return y_pred > 0
    return (y_pred if activation is None else activation(y_pred)) > 0.5


def binary(y_true: Any, y_pred: Any, threshold: float | None = None) -> Any:
    """A target of -1, as the hinge loss takes, counts as 0."""
    y_true, guessed = paired(y_true, guesses(y_pred, threshold))
    return np.mean((np.where(y_true == -1, 0, y_true) == guessed) & ~np.isnan(y_pred), -1)


def _places(scores: NDArray, labels: NDArray) -> tuple[NDArray, NDArray]:
    """Return how many classes outscore each label's, and how many share its score."""
    own = np.take_along_axis(scores, labels[..., None], -1)
    return (scores > own).sum(-1), (scores == own).sum(-1)


def sparse(y_true: Any, y_pred: Any, k: int = 1) -> Any:
    """Return the chance that the label is among the first `k`, if ties are broken at random.

    A label that is no class is a miss.
    """
    labels, y_pred = labelled(y_true, y_pred, ignored=...)
    sound = (labels >= 0) & (labels < y_pred.shape[-1]) & ~np.isnan(y_pred).any(-1)
    above, level = _places(y_pred, labels * sound)
    # Logits still tell classes apart where their probabilities have become 0 or 1.
    if (level > 1).any() and (logits := logits_of(y_pred)) is not None:
        above, level = _places(logits, labels * sound)
    return sound * np.clip((k - above) / np.maximum(level, 1), 0, 1)


def categorical(y_true: Any, y_pred: Any, k: int = 1) -> Any:
    y_true, y_pred = paired(y_true, y_pred)
    return sparse(y_true.argmax(-1), y_pred, k)


def by_shapes(y_true: Any, y_pred: Any, axis: int) -> Any:
    """What "accuracy" means to `compile`, with the classes along `axis`."""
    if y_pred.shape[axis] == 1:
        return binary(y_true, y_pred)
    is_one_hot = y_true.shape == y_pred.shape
    if axis != -1:
        y_pred = moved(lambda x: np.moveaxis(x, axis, -1) if x.ndim == y_pred.ndim else x, y_pred)
        y_true = np.moveaxis(y_true, axis, -1) if is_one_hot else y_true
    return (categorical if is_one_hot else sparse)(y_true, y_pred)
