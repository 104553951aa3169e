"""Brings targets, predictions, weights and masks into line, for losses and metrics.

Layers note a "mask" and "logits" on their outputs. For metrics, `compile` adds what the loss says:
"activation", which turns the predictions into probabilities if they are logits, and "counted", the
samples that are neither masked nor ignored.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.traced import is_live, value_of, values_of
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.formats import FLOAT32, NARROW, NDArray, is_floating
from autocast.layers._notes import note, notes_of, with_notes_of
from autocast.layers._precision import as_floats, as_value, in_dtype, widened


def moved(move: Callable[[Any], Any], y_pred: Any) -> Any:
    """Return ``move(y_pred)``, a new object, with the arrays noted of it moved in the same way."""
    result = move(y_pred)
    note(
        result,
        **_nest.map_leaves(lambda x: move(x) if hasattr(x, "shape") else x, notes_of(y_pred)),
    )
    return result


def untraced(y_pred: Any) -> Any:
    """Return a view of the predictions that has their notes, but no gradient."""
    if isinstance(y_pred, list | tuple):
        return values_of(y_pred)
    return moved(lambda x: as_value(value_of(x))[...], y_pred)


def _unrounded(y_pred: Any) -> Any:
    """Return a layer's softmax or sigmoid in float32 or wider, untraced, or None.

    It is None too if the predictions have been written to since the layer made them.
    """
    activation, logits = notes_of(y_pred).get("logits", (None, None))
    if activation is None:
        return None
    wide = activation(widened(value_of(logits)))
    unchanged = np.array_equal(in_dtype(wide, y_pred.dtype), value_of(y_pred), equal_nan=True)
    return wide if unchanged else None


def predictions(y_pred: Any) -> Any:
    """Return predictions in float32 or wider, with what layers have noted of them.

    A layer's narrow softmax or sigmoid is computed again, since rounding ties its close values.
    """
    y = in_dtype(y_pred, FLOAT32) if isinstance(y_pred, list | tuple) else as_floats(y_pred)
    if dtype_of(y).type not in NARROW or (wide := _unrounded(y_pred)) is None:
        wide = widened(y)
    elif is_live(y):
        activation, logits = notes_of(y_pred)["logits"]
        wide = activation(widened(logits))
    return with_notes_of(y_pred, wide)


def logits_of(y_pred: Any, activation: Any = None) -> Any:
    """Return the logits that a layer made these probabilities of, or None.

    With them a loss needs no clipping, and small probabilities keep their gradients in float16.
    If an `activation` is given, it must be the layer's.
    """
    noted, logits = notes_of(y_pred).get("logits", (None, None))
    is_known = activation in (None, noted) and _unrounded(y_pred) is not None
    return widened(logits) if is_known else None


def activation_for(y_pred: Any) -> Any:
    """Return what turns these predictions into probabilities, if the loss takes them for logits."""
    return notes_of(y_pred).get("activation")


def probabilities(y_pred: Any, most: float = np.inf) -> Any:
    """Return wide predictions as probabilities, or raise if they cannot be."""
    if (activation := activation_for(y_pred)) is not None:
        return activation(y_pred)
    values = value_of(y_pred)
    if (outside := (values < -0.01) | (values > most + 0.01)).any():
        raise ValueError(
            f"expected probabilities, got {values[outside][0]:g}: end the model with softmax or "
            "sigmoid, or pass from_logits=True to a crossentropy or to AUC"
        )
    return y_pred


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


def paired(y_true: Any, y_pred: Any) -> tuple[NDArray, NDArray]:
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
            f"expected whole numbers from 0 to {classes - 1}. Give the model an output for each "
            "class, or name a label that marks padding with ignore_class"
        )
    return labels.astype(np.intp), y_pred


def targets_for(y_true: Any, y_pred: Any) -> Any:
    """Return the targets for a function of the user's. Integers stay integers."""
    y_true = as_value(y_true)
    if y_pred.shape[-1:] == (1,) and y_true.shape == y_pred.shape[:-1]:
        y_true = y_true[..., None]  # or a subtraction would broadcast to a square
    dtype = np.dtype(float) if dtype_of(y_pred) == np.float64 else FLOAT32
    return in_dtype(y_true, dtype) if is_floating(y_true.dtype) else y_true


def blanked(y_true: Any, counted: Any) -> Any:
    """Put zeros for the targets that do not count, since they may be NaN or no valid label."""
    if counted is None or y_true.shape[: counted.ndim] != counted.shape:
        return y_true
    return np.where(spread(counted, y_true.shape), y_true, np.zeros_like(y_true))


def spread(factors: Any, shape: tuple[int, ...], what: str = "sample weights") -> Any:
    """Return weights or a mask, which go with the leading axes of `shape`, in that shape."""
    factors = as_value(factors)
    own = factors.shape[:-1] if factors.shape[len(shape) :] == (1,) else factors.shape
    if len(own) > len(shape) or any(n not in (1, m) for n, m in zip(own, shape, strict=False)):
        raise ValueError(
            f"got {what} of shape {factors.shape} for values of shape {shape}: give one for each "
            "row or each value, and have a loss or metric return a value for each sample"
        )
    return np.broadcast_to(factors.reshape(own + (1,) * (len(shape) - len(own))), shape)


def weighted(values: Any, weights: Any) -> Any:
    """Return ``values * weights``. What has no weight counts for nothing, even if it is NaN."""
    if weights is None:
        return values
    weights = in_dtype(spread(weights, values.shape), values.dtype)
    return np.where(weights == 0, 0, values) * weights


def over_samples(y_pred: Any, *factors: Any) -> list[Any]:
    """Return weights and masks in one shape, with an item for each row, or for each of its steps.

    None stands for ones.
    """
    given = [as_value(True if x is None else value_of(x)) for x in factors]
    rank = max(x.ndim - (x.ndim >= y_pred.ndim and x.shape[-1:] == (1,)) for x in given)
    return [spread(x, y_pred.shape[: max(rank, 1)]) for x in given]


def in_all(y_pred: Any, *masks: Any) -> Any:
    """Return which samples are in all of the masks, or None if they are all None."""
    given = [mask for mask in masks if mask is not None]
    return np.all([x != 0 for x in over_samples(y_pred, *given)], 0) if given else None
