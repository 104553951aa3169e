"""One output of a compiled model, and what a replica's share of a batch adds to its logs."""

import dataclasses
import functools
import inspect
from typing import Any

import numpy as np

from autocast._autodiff.traced import value_of
from autocast.distribute._strategies import get_replica_context
from autocast.layers._notes import mask_of, note, notes_of, with_notes_of
from autocast.layers._precision import as_value, widened
from autocast.train import losses, metrics
from autocast.train._targets import (
    in_all,
    logits_of,
    moved,
    over_samples,
    predictions,
    targets_for,
    untraced,
    weighted,
)


@dataclasses.dataclass
class Output:
    prefix: str  # of its names in the logs
    loss: losses.Loss | None
    weight: float
    tracker: metrics.Mean
    metrics: list[tuple[metrics.Metric, bool]]  # and whether each takes the sample weights


def _with_rows(y: Any) -> Any:
    """Give a vector an axis for features, so that a loss does not take its rows for them."""
    if getattr(y, "ndim", None) != 1:
        return y
    column = moved(lambda x: x[:, None], y)
    note(column, mask=mask_of(y))
    return column


def _takes_weights(update_state: Any) -> bool:
    parameters = inspect.signature(update_state).parameters.values()
    return any(x.name == "sample_weight" or x.kind is x.VAR_KEYWORD for x in parameters)


def _can_wait(metric: Any) -> bool:
    """Return whether a metric's values can be computed now, and added to it later."""
    return type(metric).update_state is metrics.MeanMetricWrapper.update_state


class Share:
    """A replica's rows of an output. The replicas add up their `counts`, and then `finish`.

    A function that gives one number for its rows may be a mean, a sum or neither. So where there
    are several replicas, it is called again on the whole batch.
    """

    def __init__(self, output: Output, y_true: Any, y_pred: Any, weights: Any, rows: int) -> None:
        if y_true is None and (output.loss is not None or output.metrics):
            raise ValueError("got no targets: pass y, or batches that are tuples (x, y)")
        self._output, self._rows = output, rows
        self._y_true, self._y_pred, self._weights = y_true, _with_rows(y_pred), weights
        self._terms = losses._Terms(0.0, 0, False)
        self._measured: dict[int, metrics._Measured] = {}
        if output.loss is not None and rows:
            self._terms = output.loss._terms(y_true, self._y_pred, weights)
        elif output.loss is not None:  # It still takes part in the backward pass's collectives.
            self._terms = losses._Terms(widened(y_pred), 0, False)
        for i, (metric, takes_weights) in enumerate(output.metrics if rows else ()):
            if _can_wait(metric):
                self._measured[i] = metric._measure(*self._arguments(metric, takes_weights))  # type: ignore[attr-defined]
        singles = {i for i, measured in self._measured.items() if measured.is_single}
        self.counts = [
            *self._terms[1:],
            *(i in singles for i in range(len(output.metrics))),
        ]

    @functools.cached_property
    def _arrays_for_metrics(self) -> tuple[Any, Any]:
        """Return the targets, and wide predictions that have notes of what the loss says."""
        y_pred, loss = predictions(untraced(self._y_pred)), self._output.loss
        y_true = targets_for(self._y_true, y_pred)
        note(y_pred, counted=in_all(y_pred, mask_of(y_pred), loss and loss._counted(y_true)))
        if loss and (activation := loss._activation()) and logits_of(y_pred) is None:
            note(y_pred, activation=activation)
        return y_true, y_pred

    def _arguments(self, metric: metrics.Metric, takes_weights: bool) -> tuple[Any, Any, Any]:
        y_true, y_pred = self._arrays_for_metrics
        if metric._higher_is_better is None:  # The user's code may write to its argument.
            y_pred = with_notes_of(y_pred, y_pred.copy())
        weights, counted = self._weights if takes_weights else None, notes_of(y_pred)["counted"]
        if counted is not None:
            weights = weighted(*over_samples(y_pred, counted.astype(float), weights))
        return y_true, y_pred, weights

    def _update(self, metric: metrics.Metric, takes_weights: bool) -> None:
        y_true, y_pred, weights = self._arguments(metric, takes_weights)
        if weights is None:
            metric.update_state(y_true, y_pred)
        elif _takes_weights(metric.update_state):
            metric.update_state(y_true, y_pred, sample_weight=weights)
        elif mask_of(y_pred) is None and (self._weights is None or not takes_weights):
            metric.update_state(y_true, y_pred)  # It sees for itself which labels to ignore.
        else:
            raise TypeError(
                f"got sample weights or a mask for the metric {metric.name!r}, which takes none: "
                "give its update_state an argument sample_weight, and weigh each sample by that"
            )

    def _whole(self, replica: Any, all_rows: int) -> "Share":
        """Return the share of a replica that has the whole batch."""
        y_pred = moved(lambda x: replica.all_gather(x, 0), predictions(self._y_pred))
        y_true, weights = replica.all_gather(as_value(self._y_true), 0), self._weights
        if weights is not None:
            weights = replica.all_gather(over_samples(self._y_pred, weights)[0], 0)
        return Share(self._output, y_true, y_pred, weights, all_rows)

    def finish(self, all_rows: int, totals: list[int]) -> Any:
        """Update the logs, and return this share's part of the whole batch's weighted loss."""
        replica: Any = get_replica_context()
        output, replicas = self._output, replica.num_replicas_in_sync
        count, loss_is_single, *singles = totals
        whole = self._whole(replica, all_rows) if replicas > 1 and any(totals[1:]) else self
        for i, (metric, takes_weights) in enumerate(output.metrics):
            # Of a whole batch, which all replicas have, each adds an equal part.
            share, parts = (whole, replicas) if singles[i] else (self, 1)
            if i in share._measured:
                values, weights, _ = share._measured[i]
                weights = weights if parts == 1 else (1 if weights is None else weights) / parts
                metrics.Mean.update_state(metric, values, weights)  # type: ignore[arg-type]
            elif self._rows:
                self._update(metric, takes_weights)
        if output.loss is None:
            return 0.0
        share, parts = (whole, replicas) if loss_is_single else (self, 1)
        term, own = np.sum(share._terms.values), share._terms.samples / parts
        value, count = (
            float(value_of(term)) / parts,
            share._terms.samples if loss_is_single else count,
        )
        if output.loss.reduction in ("sum", "none"):
            # The logs show the mean of the batches' sums, each weighed by its rows.
            value, own, count = value * all_rows, self._rows, 1
        output.tracker._totals.assign_add([value, own])
        return term * (output.weight / parts / max(count, 1))
