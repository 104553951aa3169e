"""Brings targets, predictions, weights and masks into line, for losses and metrics."""

from typing import Any

import numpy as np

from autocast._autodiff.traced import value_of
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.formats import FLOAT32, NARROW, NDArray, is_floating
from autocast.layers._notes import note, notes_of
from autocast.layers._precision import as_floats, as_value, in_dtype, widened


def _activation_of(y_pred: Any) -> tuple[Any, Any]:
    """Return the activation by which a layer made these predictions, and its argument.

    Both are None if no layer did, or if the predictions have been written to since.
    """
    activation, logits = notes_of(y_pred).get("logits", (None, None))
    if activation is None:
        return None, None
    again = in_dtype(activation(widened(value_of(logits))), y_pred.dtype)
    unchanged = np.array_equal(again, value_of(y_pred), equal_nan=True)
    return (activation, logits) if unchanged else (None, None)


def predictions(y_pred: Any) -> Any:
    """Return predictions in float32 or wider, with what layers have noted of them.

    A layer's narrow softmax or sigmoid is computed again, since rounding ties its close values.
    """
    y = in_dtype(y_pred, FLOAT32) if isinstance(y_pred, list | tuple) else as_floats(y_pred)
    activation, logits = _activation_of(y_pred) if dtype_of(y).type in NARROW else (None, None)
    wide = widened(y) if activation is None else activation(widened(logits))
    if wide is not y_pred:
        note(wide, **notes_of(y_pred))
    return wide


def logits_of(y_pred: Any, activation: Any) -> Any:
    """Return the logits that a layer made these probabilities of, or None.

    With them a loss needs no clipping, and small probabilities keep their gradients in float16.
    """
    noted, logits = _activation_of(y_pred)
    return widened(logits) if noted is activation else None


def _mismatch(y_true: Any, y_pred: Any, expected: Any) -> ValueError:
    return ValueError(
        f"got targets of shape {y_true.shape} for predictions of shape {y_pred.shape}: expected "
        f"{expected}. Integer labels go with the sparse losses and metrics, one-hot rows with the "
        "others."
    )


def _fitted(y_true: Any, shape: tuple[int, ...]) -> Any:
    """Return targets in `shape` if they differ by a last axis of length one, or else None."""
    fits = shape in (y_true.shape, (*y_true.shape, 1)) or y_true.shape == (*shape, 1)
    return y_true.reshape(shape) if fits else None


def paired(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    """Return targets and predictions in one shape, with at least one axis, and one wide dtype."""
    y_true, y_pred = as_value(y_true), predictions(y_pred)
    if y_pred.ndim == 0:
        y_pred = y_pred[None]
    if (fitted := _fitted(y_true, y_pred.shape)) is None:
        raise _mismatch(y_true, y_pred, y_pred.shape)
    return in_dtype(fitted, y_pred.dtype), y_pred


def labelled(y_true: Any, y_pred: Any, axis: int = -1, ignored: Any = None) -> tuple[NDArray, Any]:
    """Return integer labels, and wide predictions with a score for each class along `axis`.

    A label that is no class must be the one that is `ignored`; ``...`` allows any.
    """
    y_true, y_pred = as_value(value_of(y_true)), predictions(y_pred)
    *shape, classes = np.moveaxis(value_of(y_pred), axis, -1).shape
    if (labels := _fitted(y_true, tuple(shape))) is None:
        raise _mismatch(y_true, y_pred, tuple(shape))
    labels = in_dtype(labels, np.dtype(float))
    wrong = labels != np.floor(labels)
    if ignored is not ...:
        wrong |= ((labels < 0) | (labels >= classes)) & (labels != ignored)
    if wrong.any():
        raise ValueError(
            f"got the label {labels[wrong][0]:g}, but the predictions have {classes} classes: "
            f"expected whole numbers from 0 to {classes - 1}"
        )
    return labels.astype(np.intp), y_pred


def for_custom(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    """Return the arguments for a function of the user's. Integer targets stay integers."""
    y_true, y_pred = as_value(y_true), predictions(y_pred)
    if y_pred.shape[-1:] == (1,) and y_true.shape == y_pred.shape[:-1]:
        y_true = y_true[..., None]  # or a subtraction would broadcast to a square
    return in_dtype(y_true, y_pred.dtype) if is_floating(y_true.dtype) else y_true, y_pred


def spread(factors: Any, shape: tuple[int, ...], what: str = "sample weights") -> Any:
    """Return weights or a mask, which go with the leading axes of `shape`, in that shape."""
    factors = as_value(factors)
    own = factors.shape[:-1] if factors.shape[len(shape) :] == (1,) else factors.shape
    if len(own) > len(shape) or any(n not in (1, m) for n, m in zip(own, shape, strict=False)):
        raise ValueError(
            f"got {what} of shape {factors.shape} for values of shape {shape}: give one for each "
            "row, or for each value"
        )
    return np.broadcast_to(factors.reshape(own + (1,) * (len(shape) - len(own))), shape)


def weighted(values: Any, weights: Any) -> Any:
    """Return ``values * weights``. What has no weight counts for nothing, even if it is NaN."""
    if weights is None:
        return values
    weights = in_dtype(spread(weights, values.shape), values.dtype)
    return np.where(weights == 0, 0, values) * weights


def per_sample(values: Any, y_pred: Any, *factors: Any) -> Any:
    """Return a value for each sample. A single one is a mean, and stands for all of them."""
    if np.ndim(values):
        return values
    rank = max([1, *(np.ndim(x) for x in factors if x is not None)])
    return np.broadcast_to(values, y_pred.shape[:rank])
