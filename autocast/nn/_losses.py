"""`cross_entropy`."""

import functools
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from autocast import _arguments
from autocast._autodiff.recording import wide
from autocast._autodiff.sums import accumulator_of
from autocast._context import errstate
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import as_plain, dtype_of, refuse_masked
from autocast._numerics.dispatch.value import Readable, Value, read
from autocast._numerics.formats import FORMATS, NARROW, NDArray
from autocast._numerics.kernels.backend import native
from autocast._variables.scope import CASTING_OFF
from autocast.nn._fused import Result, Wanted, floats, fused, has_kernel
from autocast.nn._softmax import OF_LOG_SOFTMAX, log_shares_of, shares_of

# The operation gives a loss for each row of logits. A label of -1 is ignored.


@errstate(all="ignore")
def _reference(x: NDArray, *, labels: NDArray, dtype: Any) -> Any:
    chosen = np.take_along_axis(log_shares_of(x, (-1,)), labels[..., None], -1)[..., 0]
    return np.where(labels < 0, 0, 0 - chosen)


def _kernel(_: Any, x: NDArray, /, *, labels: NDArray, dtype: Any) -> Any:
    return native.rows("cross_entropy", dtype, 1, x, None, None, labels)


@errstate(all="ignore")
def _gradient(wanted: Wanted, g: NDArray, x: NDArray, *, labels: NDArray) -> list[Any]:
    part: Any = NotImplemented
    if has_kernel(g):
        part = native.rows("cross_entropy_gradient", wanted[0], 1, x, g, None, labels)
    if part is NotImplemented:
        g, x = wide(g, x)
        is_label = labels[..., None] == np.arange(x.shape[-1])
        others = np.where(is_label, 0, shares_of(x, (-1,)) * g[..., None])
        part = np.where(is_label, -others.sum(-1, keepdims=True), others)
        part = np.where(labels[..., None] < 0, 0, part)
    return [part]


_OF_LABELS = fused("cross_entropy", _reference, _kernel, _gradient)


def _checked_labels(target: Any, logits: Any, ignore_index: int) -> NDArray:
    labels, classes = as_plain(target), logits.shape[-1]
    if labels.dtype.kind not in "iu" or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"target must be integers of shape {logits.shape[:-1]}, or probabilities of the "
            f"input's shape, got {labels.dtype} of shape {labels.shape}. The classes are the "
            "input's second axis: for logits of (batch, steps, classes), reshape both to rows"
        )
    counts = labels != ignore_index
    if (wrong := labels[counts & ((labels < 0) | (labels >= classes))]).size:
        raise ValueError(
            f"target must be in [0, {classes}), got {wrong[0]}: if that marks padding, pass it as "
            "ignore_index"
        )
    return np.where(counts, labels.astype(np.intp), -1)


def _operand(is_wide: bool, x: Any) -> Any:
    """Read an operand. As in any wide operation, a variable gives its master or what holds that."""
    return read(x._materialize(True) if is_wide and isinstance(x, Readable) else x, unrounded=True)


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> Result:
    """Return the cross-entropy of logits and their targets, in float32, or float64 for such logits.

    Parameters
    ----------
    input
        Logits, of shape ``(classes,)``, ``(batch, classes)`` or ``(batch, classes, ...)``.
    target
        Each sample's class, in the input's shape without the classes. Or floats of the input's
        shape, which are the classes' probabilities.
    weight
        A factor for each class.
    ignore_index
        A target that counts for nothing.
    reduction
        "mean", "sum", or "none" for each sample's loss. With classes for targets, the mean divides
        by their weights. It is 0 if no target counts, where torch's is NaN.
    label_smoothing
        The share of each target that is spread evenly over all classes.

    Returns
    -------
    array
        A single value, or with "none" one for each sample.

    Raises
    ------
    TypeError, ValueError
        If the shapes do not fit, a target is no class, or a setting is not one of these.
    """
    kind = _arguments.choice("reduction", reduction, ("mean", "sum", "none"))
    smoothing = _arguments.number("label_smoothing", label_smoothing, "[0, 1]")
    ignore_index = _arguments.integer("ignore_index", ignore_index, -np.inf)
    x = read(floats("input", input), unrounded=True)
    if not x.ndim or not x.shape[min(x.ndim - 1, 1)]:
        raise ValueError(f"input must have a logit for each class, got shape {x.shape}")
    refuse_masked(target)
    reading = functools.partial(_operand, dtype_of(x).type not in NARROW)
    target = reading(target) if isinstance(target, Value) else as_plain(target)
    are_classes = dtype_of(target).type not in FORMATS or target.shape != x.shape
    if x.ndim > 2:
        x, target = np.moveaxis(x, 1, -1), target if are_classes else np.moveaxis(target, 1, -1)
    dtype, classes = accumulator_of(dtype_of(x)), x.shape[-1]
    factors = (
        np.ones((), dtype) if weight is None else cast(reading(floats("weight", weight)), dtype)
    )
    if weight is not None and factors.shape != (classes,):
        raise ValueError(
            f"weight must have the shape {(classes,)}, got {factors.shape}: reshape it"
        )

    with CASTING_OFF:
        # Each branch uses the logits once, so that their gradient is rounded once.
        if are_classes:
            labels = _checked_labels(target, x, ignore_index)
            own = (factors[labels] if factors.ndim else factors) * (labels >= 0)
            count = own.sum()
        if are_classes and not smoothing:
            losses = _OF_LABELS(x, labels=labels, dtype=dtype) * own
        elif are_classes:
            # Ignored rows may hold anything, so they are kept out of the arithmetic.
            counts = labels[..., None] >= 0
            logs = OF_LOG_SOFTMAX(x, axes=1, where=counts, left_out=-np.inf, dtype=dtype)
            logs = np.where(counts, logs, 0)
            chosen = np.take_along_axis(logs, labels[..., None], -1)[..., 0] * own
            spread = np.sum(logs * factors, -1) / classes
            losses = 0 - ((1 - smoothing) * chosen + smoothing * spread)
        else:
            logs = OF_LOG_SOFTMAX(x, axes=1, where=None, dtype=dtype)
            shares = (cast(target, dtype) * (1 - smoothing) + smoothing / classes) * factors
            # A class that has no share adds nothing, even if its logit is -inf.
            losses = -np.sum(np.where((shares == 0) & np.isneginf(logs), 0, logs) * shares, -1)
            count = losses.size
        total: Result = losses if kind == "none" else losses.sum()
        return total / count if kind == "mean" and count != 0 else total
