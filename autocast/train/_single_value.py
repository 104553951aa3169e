"""Weights and masks for a function of the user's that gives one number for a whole batch.

That number may be a mean, a sum or neither, so it cannot be shared out among the samples.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._autodiff.traced import value_of
from autocast.layers._precision import widened
from autocast.train._targets import moved, spread, untraced, weighted


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name!r} gives one number for the whole batch, so {reason}: return a value for each "
        "sample, as np.mean(errors, axis=-1) does"
    )


def common_weight(name: str, weights: Any, counted: Any) -> float:
    """Return the weight that all the samples that count have."""
    found = np.unique(widened(weights)[counted])
    if len(found) > 1:
        raise _refusal(name, f"it cannot take the weights {found[0]:g} and {found[-1]:g}")
    return float(found.sum())


def of_counted(
    name: str, function: Callable[..., Any], y_true: Any, y_pred: Any, whole: Any, counted: Any
) -> Any:
    """Return the value of `function` for the samples that count. `whole` is that for all."""
    if counted.all():
        return whole
    if not counted.any():
        return np.sum(weighted(y_pred, 0))

    def of(chosen: Any, y_pred: Any) -> Any:
        def as_rows(x: Any) -> Any:
            features = x.shape[chosen.ndim :]
            rows = spread(x, chosen.shape + features)[chosen]
            return rows.reshape(len(rows), *[1] * (chosen.ndim - 1), *features)

        return widened(function(as_rows(y_true), moved(as_rows, y_pred))).reshape(())

    refusal = _refusal(name, "the samples that are masked or ignored cannot be left out of it")
    if y_true.shape[: counted.ndim] != counted.shape:
        raise refusal
    if counted.ndim > 1:
        # Each step becomes a row, which is right only if the function treats all steps alike.
        try:
            flat = of(np.ones_like(counted), untraced(y_pred))
        except (ValueError, IndexError) as error:
            raise refusal from error
        if not np.isclose(value_of(flat), value_of(whole), 1e-4, 1e-6, equal_nan=True):
            raise refusal
    return of(counted, y_pred)
