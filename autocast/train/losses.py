"""Losses, with Keras's formulas. All compute in float32, or in float64 if the predictions are.

Each function takes the targets `y_true` and the predictions `y_pred`, and returns a value for each
sample: an array without the last axis, or without `axis`. Each class also weighs and reduces those.

Targets must have the predictions' shape, give or take a last axis of length one. Other shapes are a
ValueError, and so are probabilities that are plainly not in [0, 1].

When probabilities come straight from a layer's softmax or sigmoid, a crossentropy uses the logits
behind them, with or without `from_logits`. So one that underflows in float16 keeps its gradient.
Other losses, and the metrics, get those probabilities unrounded.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from autocast import _arguments, nn
from autocast._context import STRATEGY
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF
from autocast.layers import activations
from autocast.layers._normalization import unit_length
from autocast.layers._notes import mask_of, notes_of
from autocast.layers._precision import as_value, widened
from autocast.train import _single_value
from autocast.train._targets import (
    activation_for,
    blanked,
    in_all,
    labelled,
    logits_of,
    over_samples,
    paired,
    predictions,
    probabilities,
    spread,
    targets_for,
    weighted,
)

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "CosineSimilarity",
    "Hinge",
    "Huber",
    "KLDivergence",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "SparseCategoricalCrossentropy",
    "binary_crossentropy",
    "categorical_crossentropy",
    "cosine_similarity",
    "hinge",
    "huber",
    "kl_divergence",
    "mean_absolute_error",
    "mean_squared_error",
    "sparse_categorical_crossentropy",
]

_EPSILON = 1e-7  # probabilities are kept this far from 0 and 1
_Reduction = Literal["auto", "sum_over_batch_size", "sum", "none"] | None


def _mean(values: Any, axis: int) -> NDArray:
    return np.mean(values, axis)  # type: ignore[no-any-return]


def _sum(values: Any, axis: int | None) -> NDArray:
    return np.sum(values, axis)  # type: ignore[no-any-return]


def mean_squared_error(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> NDArray:
    """``mean((y_pred - y_true)**2)``."""
    y_true, y_pred = paired(y_true, y_pred)
    return _mean(np.square(y_pred - y_true), -1)


def mean_absolute_error(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> NDArray:
    """``mean(abs(y_pred - y_true))``."""
    y_true, y_pred = paired(y_true, y_pred)
    return _mean(abs(y_pred - y_true), -1)


def huber(y_true: npt.ArrayLike, y_pred: npt.ArrayLike, delta: float = 1.0) -> NDArray:
    """The mean of half the squared error, which goes on as a straight line for large errors.

    Parameters
    ----------
    delta
        The error, above 0, at which it turns straight.
    """
    y_true, y_pred = paired(y_true, y_pred)
    error = abs(y_pred - y_true)
    near = np.clip(error, None, _arguments.number("delta", delta, "(0, inf)"))
    return _mean(near * (error - 0.5 * near), -1)


def hinge(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> NDArray:
    """``mean(maximum(1 - y_true * y_pred, 0))``. Targets are -1 and 1, and 0 counts as -1."""
    y_true, y_pred = paired(y_true, y_pred)
    return _mean(np.clip(1 - np.where(y_true == 0, -1, y_true) * y_pred, 0, None), -1)


def kl_divergence(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> NDArray:
    """``sum(y_true * log(y_true / y_pred))``, with both kept from 1e-7 to 1."""
    y_true, y_pred = paired(y_true, probabilities(predictions(y_pred)))
    y_true, y_pred = (np.clip(y, _EPSILON, 1) for y in (y_true, y_pred))
    return _sum(y_true * np.log(y_true / y_pred), -1)


def cosine_similarity(y_true: npt.ArrayLike, y_pred: npt.ArrayLike, axis: int = -1) -> NDArray:
    """Minus the cosine, so that it is least where the two agree.

    Parameters
    ----------
    axis
        The axis that the vectors lie along.
    """
    y_true, y_pred = (unit_length(y, axis) for y in paired(y_true, y_pred))
    return -_sum(y_true * y_pred, axis)


def _scores(y_pred: Any, from_logits: bool, activation: Any, axis: int = -1) -> tuple[Any, bool]:
    """Return logits if they are to be had, or else probabilities, and whether they are logits.

    A layer's probabilities give way to their logits even with `from_logits`, as in Keras.
    """
    logits = None
    if from_logits:
        logits = logits_of(y_pred)
    elif axis == -1 or axis == np.ndim(y_pred) - 1:  # A layer's softmax is over the last axis.
        logits = logits_of(y_pred, activation)
    if logits is not None:
        return logits, True
    return predictions(y_pred), from_logits or activation_for(y_pred) is not None


def _log_probabilities(scores: Any, are_logits: bool, axis: int) -> Any:
    if are_logits:
        return activations.log_softmax(scores, axis)
    # The clip comes last, because many clipped zeros would add up to a share of the total.
    total = np.sum(probabilities(scores), axis, keepdims=True)
    return np.log(np.clip(scores / np.where(total > 0, total, 1), _EPSILON, 1))


def _smoothed(y_true: Any, label_smoothing: float, classes: int) -> Any:
    share = _arguments.number("label_smoothing", label_smoothing, "[0, 1]")
    return y_true * (1 - share) + share / classes if share else y_true


def categorical_crossentropy(
    y_true: npt.ArrayLike,
    y_pred: npt.ArrayLike,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> NDArray:
    """``-sum(y_true * log(y_pred))``. Targets are one-hot rows, or any distributions.

    Parameters
    ----------
    from_logits
        The predictions are logits, not probabilities.
    label_smoothing
        The share of each target that is spread evenly over all classes.
    axis
        The axis of the classes.
    """
    scores, are_logits = _scores(y_pred, from_logits, activations.softmax, axis)
    y_true, scores = paired(y_true, scores)
    y_true = _smoothed(y_true, label_smoothing, y_true.shape[axis])
    logs = _log_probabilities(scores, are_logits, axis)
    return -_sum(y_true * np.where((y_true == 0) & np.isinf(logs), 0, logs), axis)


def sparse_categorical_crossentropy(
    y_true: npt.ArrayLike,
    y_pred: npt.ArrayLike,
    from_logits: bool = False,
    axis: int = -1,
    ignore_class: int | None = None,
) -> NDArray:
    """`categorical_crossentropy` for targets that are the numbers of classes.

    Parameters
    ----------
    y_true
        It has the shape of `y_pred` without `axis`.
    from_logits
        The predictions are logits, not probabilities.
    axis
        The axis of the classes.
    ignore_class
        A label, as for padding, whose samples have no loss and do not count in a `Loss`'s mean.

    Raises
    ------
    ValueError
        If a label is neither a class nor `ignore_class`.
    """
    scores, are_logits = _scores(y_pred, from_logits, activations.softmax, axis)
    y_true = blanked(as_value(y_true), notes_of(y_pred).get("counted"))
    labels, scores = labelled(y_true, scores, axis, ignore_class)
    counts = labels != ignore_class
    if are_logits:
        rows = np.moveaxis(scores, axis, -1).reshape(labels.size, scores.shape[axis])
        classes = np.where(counts, labels, -1).ravel()
        losses: NDArray = nn.cross_entropy(rows, classes, ignore_index=-1, reduction="none")
        return losses.reshape(labels.shape)
    logs = np.moveaxis(_log_probabilities(scores, are_logits, axis), axis, -1)
    return np.where(counts, -np.take_along_axis(logs, (labels * counts)[..., None], -1)[..., 0], 0)


def binary_crossentropy(
    y_true: npt.ArrayLike,
    y_pred: npt.ArrayLike,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> NDArray:
    """``-mean(y_true * log(y_pred) + (1 - y_true) * log(1 - y_pred))``.

    Parameters
    ----------
    from_logits
        The predictions are logits, not probabilities.
    label_smoothing
        The share of the way that targets are moved towards 0.5.
    axis
        The axis of the mean.
    """
    scores, are_logits = _scores(y_pred, from_logits, activations.sigmoid)
    y_true, scores = paired(y_true, scores)
    y_true = _smoothed(y_true, label_smoothing, 2)
    if are_logits:
        return _mean(np.logaddexp(scores, 0) - y_true * scores, axis)
    p = np.clip(probabilities(scores, 1), _EPSILON, 1 - _EPSILON)
    return -_mean(y_true * np.log(p + _EPSILON) + (1 - y_true) * np.log(1 - p + _EPSILON), axis)


class _Terms(NamedTuple):
    values: Any  # They are weighted.
    samples: int  # how many of them count in a mean
    is_single: bool  # whether the loss gave one number for all samples


class Loss:
    """The base class of losses. A subclass writes `call`.

    Parameters
    ----------
    reduction
        "sum", "none", or "sum_over_batch_size", which is the mean over the samples that are not
        masked. "auto" is that mean too.
    name
        Its name in the logs, if it is compiled as a metric.
    """

    def __init__(self, reduction: _Reduction = "auto", name: str | None = None) -> None:
        choices = ("auto", "sum_over_batch_size", "sum", "none")
        self.reduction = _arguments.choice("reduction", reduction or "none", choices)
        self.name = _arguments.label("name", name or _arguments.snake_case(type(self).__name__))

    def call(self, y_true: NDArray, y_pred: NDArray) -> npt.ArrayLike:
        """Compute the loss of each sample, as ``np.mean(errors, axis=-1)`` does.

        Parameters
        ----------
        y_true, y_pred
            The targets, and the predictions in float32 or wider.

        Returns
        -------
        A value for each sample, or else one number for the batch. On several replicas, `fit` gets
        such a number by gathering the whole batch. With a mask or ignored labels it is computed
        from the samples that count, which is a ValueError if the function tells one step of a
        sequence from another. Unequal sample weights are a ValueError for it too.
        """
        raise NotImplementedError(f"{type(self).__name__} must define call(y_true, y_pred)")

    def _counted(self, y_true: Any) -> Any:
        """Return which samples count, as far as the targets say, or None for all."""
        return None

    def _activation(self) -> Any:
        """Return what turns predictions into probabilities, if this takes them for logits."""
        return None

    def _values(self, y_true: Any, y_pred: Any) -> Any:
        return widened(self.call(y_true, predictions(y_pred)))

    def _terms(self, y_true: Any, y_pred: Any, weights: Any) -> _Terms:
        mask, y_true = mask_of(y_pred), targets_for(y_true, y_pred)
        masks = [x for x in (mask, self._counted(y_true)) if x is not None]
        y_true = blanked(y_true, mask)
        values = self._values(y_true, y_pred)
        if values.ndim == 0:
            weights, counted = over_samples(y_pred, weights, in_all(y_pred, *masks))
            value = _single_value.of_counted(
                self.name, self._values, y_true, y_pred, values, counted
            ) * _single_value.common_weight(self.name, weights, counted)
            count = 1 if self.reduction in ("sum", "none") else int(counted.sum())
            return _Terms(value * count, count, True)
        counts = np.ones(values.shape, bool)
        for mask in masks:
            counts &= spread(mask, values.shape, "a mask") != 0
        values = weighted(weighted(values, counts if masks else None), weights)
        return _Terms(values, int(counts.sum()), False)

    def __call__(
        self,
        y_true: npt.ArrayLike,
        y_pred: npt.ArrayLike,
        sample_weight: npt.ArrayLike | None = None,
    ) -> NDArray:
        """Compute, weigh and reduce the samples' losses.

        Parameters
        ----------
        sample_weight
            One number, or a weight for each sample or for each step of a sequence.

        Returns
        -------
        A single value, or with the reduction "none" an array, in float32 or wider.

        Raises
        ------
        ValueError
            If the shapes do not match. Under a strategy, also if the reduction is a mean, since a
            replica sees only its share.
        """
        if self.reduction not in ("sum", "none") and STRATEGY.get() is not None:
            raise ValueError(
                f"cannot use reduction={self.reduction!r} under a strategy, where a replica sees "
                "only its share: use reduction 'sum' or 'none' (SUM or NONE), and divide the sum "
                "by the size of the whole batch"
            )
        y_pred = predictions(y_pred) if isinstance(y_pred, list | tuple) else as_value(y_pred)
        with CASTING_OFF:
            values, count, _ = self._terms(y_true, y_pred, sample_weight)
        if self.reduction == "none":
            return values  # type: ignore[no-any-return]
        total = _sum(values, None)
        return total if self.reduction == "sum" else total / max(count, 1)


class _LossFunctionWrapper(Loss):
    _function: Callable[..., Any]

    def __init__(self, reduction: _Reduction = "auto", name: str | None = None) -> None:
        super().__init__(reduction, name)
        self._options: dict[str, Any] = {}

    def call(self, y_true: NDArray, y_pred: NDArray) -> Any:
        return self._function(y_true, y_pred, **self._options)

    def _values(self, y_true: Any, y_pred: Any) -> Any:
        if type(self).call is _LossFunctionWrapper.call and self._function in _BY_NAME.values():
            return self.call(y_true, y_pred)  # It widens for itself, and may need only the logits.
        return super()._values(y_true, y_pred)

    def _counted(self, y_true: Any) -> Any:
        ignored = self._options.get("ignore_class")
        return None if ignored is None else y_true != ignored

    def _activation(self) -> Any:
        from_logits = self._options.get("from_logits")
        if self._function is hinge or (from_logits and self._function is binary_crossentropy):
            return activations.sigmoid
        axis = self._options.get("axis", -1)
        return functools.partial(activations.softmax, axis=axis) if from_logits else None


class MeanSquaredError(_LossFunctionWrapper):
    """`mean_squared_error` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(mean_squared_error)


class MeanAbsoluteError(_LossFunctionWrapper):
    """`mean_absolute_error` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(mean_absolute_error)


class Hinge(_LossFunctionWrapper):
    """`hinge` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(hinge)


class KLDivergence(_LossFunctionWrapper):
    """`kl_divergence` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(kl_divergence)


class Huber(_LossFunctionWrapper):
    """`huber` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(huber)

    def __init__(
        self, delta: float = 1.0, reduction: _Reduction = "auto", name: str | None = None
    ) -> None:
        super().__init__(reduction, name)
        self._options = {"delta": delta}


class CosineSimilarity(_LossFunctionWrapper):
    """`cosine_similarity` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(cosine_similarity)

    def __init__(
        self, axis: int = -1, reduction: _Reduction = "auto", name: str | None = None
    ) -> None:
        super().__init__(reduction, name)
        self._options = {"axis": axis}


class _Crossentropy(_LossFunctionWrapper):
    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: _Reduction = "auto",
        name: str | None = None,
    ) -> None:
        super().__init__(reduction, name)
        self._options = {
            "from_logits": from_logits,
            "label_smoothing": label_smoothing,
            "axis": axis,
        }


class BinaryCrossentropy(_Crossentropy):
    """`binary_crossentropy` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(binary_crossentropy)


class CategoricalCrossentropy(_Crossentropy):
    """`categorical_crossentropy` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(categorical_crossentropy)


class SparseCategoricalCrossentropy(_LossFunctionWrapper):
    """`sparse_categorical_crossentropy` as a `Loss`. Those two describe the arguments."""

    _function = staticmethod(sparse_categorical_crossentropy)

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: _Reduction = "auto",
        name: str | None = None,
    ) -> None:
        super().__init__(reduction, name)
        self._options = {"from_logits": from_logits, "ignore_class": ignore_class}


_BY_NAME: dict[str, Callable[..., Any]] = {
    name: globals()[name] for name in __all__ if name.islower()
} | {
    "mse": mean_squared_error,
    "mae": mean_absolute_error,
    "kld": kl_divergence,
    "bce": binary_crossentropy,
    "huber_loss": huber,
}


def _get(identifier: Any) -> Loss:
    found = _arguments.function("loss", identifier, _BY_NAME)
    if isinstance(found, Loss):
        return found
    options = {}
    if isinstance(found, functools.partial) and found.func in _BY_NAME.values() and not found.args:
        options, found = found.keywords, found.func  # so that the metrics can follow them
    loss = _LossFunctionWrapper(name=getattr(found, "__name__", "loss"))
    loss._function, loss._options = found, options
    return loss
