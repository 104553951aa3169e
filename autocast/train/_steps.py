"""Runs a model's `train_step` or `test_step` on the replicas, and keeps the logs."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.gradients import trainable_but, without_warnings
from autocast._autodiff.traced import value_of
from autocast._context import TRACER, context_variable, setting
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF
from autocast._variables.transactions import claiming
from autocast._variables.undoing import UndoLog
from autocast.distribute._replica import REPLICA
from autocast.train import _data, metrics
from autocast.train._objective import Objective, as_logged

_RUNNING: ContextVar["Steps | None"] = context_variable("steps", None)


class Steps:
    """The steps of one kind in a call of `fit` or `evaluate`."""

    def __init__(
        self,
        model: Any,
        on_replicas: Callable[..., Any],
        objective: Objective,
        name: str,
        class_weight: Any = None,
    ) -> None:
        self.model, self.objective, self.forward_writes = model, objective, UndoLog()
        self._on_replicas, self._name, self._class_weight = on_replicas, name, class_weight
        self._is_overridden = model._overrides(name)
        self._returned: dict[str, Any] = {}

    def reset(self) -> None:
        self.objective.reset()
        self._returned = {}
        for _, layer in self.model._walk() if self._is_overridden else ():
            for _, metric in layer._members(metrics.Metric):
                metric.reset_state()

    def logs(self) -> dict[str, Any]:
        return (self.objective.logs() if self.objective.has_logs else {}) | self._returned

    def run(self, batch: _data.Batch) -> None:
        with setting(_RUNNING, self):
            self._on_replicas(self._on_share, batch)

    def train(self, batch: _data.Batch) -> None:
        """Take a step. If it was not applied, or has failed, undo what `descend` has written.

        That is moving statistics, recurrent states and the counts of random draws. An override's
        own writes stay, or else a sum of gradients that has overflowed could never be cleared.
        """
        model = self.model

        def step() -> None:
            before, self.forward_writes = model.optimizer.iterations, UndoLog()
            try:
                with without_warnings():  # What is not finite shows as a skipped step.
                    self.run(batch)
            finally:
                if model.optimizer.iterations == before:
                    self.forward_writes.undo()

        was_built = model._is_complete()
        claiming(model._all_state(), step, writes=True)
        model._has_stepped = True
        if not was_built:  # Building may have added layers.
            model._add_loss_scale()

    def _on_share(self, x: Any, y: Any, weights: Any) -> None:
        if self._class_weight is not None:
            weights = _data.class_weighted(y, weights, self._class_weight)
        if not self._is_overridden:
            # This leaves out the method's logs, which are needed only once in an execution.
            (descend if self._name == "train_step" else measure)(self.model, x, y, weights)
            return
        with setting(metrics._IN_OWN_STEP, True):
            logs = getattr(self.model, self._name)(_data.packed(x, y, weights))
        if not isinstance(logs, Mapping) or not all(isinstance(name, str) for name in logs):
            raise TypeError(
                f"{type(self.model).__name__}.{self._name} must return a dict of logs by name, got "
                f"{logs!r:.60}: return {{'loss': loss}}, or {{}}"
            )
        logs = _averaged(logs, len(_nest.leaves(x)[0]))
        if (replica := REPLICA.get()) is None or replica._index == 0:
            self._returned = logs


def _averaged(logs: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Return logs whose numbers are plain, and are means over the rows of all replicas."""

    def is_numeric(x: Any) -> bool:
        kind = getattr(getattr(x, "dtype", None), "kind", "O")
        return isinstance(x, int | float) or is_float(x) or kind in "biuf"

    with CASTING_OFF:
        numbers = {name: as_logged(x) for name, x in logs.items() if is_numeric(x)}
    if (replica := REPLICA.get()) is not None and replica.num_replicas_in_sync > 1:
        # The mean of a share with no rows is NaN, which must not count.
        parts = {k: np.where(rows, x, 0).astype(float) * rows for k, x in sorted(numbers.items())}
        sums, all_rows = replica.all_reduce("sum", (parts, rows))
        numbers = {name: as_logged(total / max(all_rows, 1)) for name, total in sums.items()}
    return {**logs, **numbers}


def _objective_of(model: Any) -> Objective:
    """A run may have a copy of the objective. A step can also be called outside any run."""
    if (steps := _RUNNING.get()) is not None and steps.model is model:
        return steps.objective
    return model._require_compiled()  # type: ignore[no-any-return]


def _share_of_loss(model: Any, x: Any, y: Any, weights: Any, outputs: Any) -> Any:
    # A replica with no rows does not update the compiled metrics, so they must not wait for it.
    with setting(metrics._IN_OWN_STEP, False):
        return _objective_of(model).loss(x, y, weights, outputs, model)


def whole_loss(model: Any, x: Any, y: Any, weights: Any, outputs: Any) -> NDArray:
    """Return the loss of the whole batch, with the gradient of this replica's share of it."""
    loss: NDArray = _share_of_loss(model, x, y, weights, outputs)
    if (replica := REPLICA.get()) is not None and replica.num_replicas_in_sync > 1:
        own = np.asarray(value_of(loss), float)
        with setting(TRACER, None):
            others = float(replica.all_reduce("sum", own)) - float(own)
        loss = loss + others
    return loss


def descend(model: Any, x: Any, y: Any, weights: Any) -> None:
    steps = _RUNNING.get()
    writes = steps.forward_writes if steps is not None and steps.model is model else UndoLog()

    def loss() -> Any:
        with writes.recording():
            outputs = model(x, training=True)
        return _share_of_loss(model, x, y, weights, outputs)

    # The trainable weights cannot be listed yet, because this step may build more of them.
    watches = trainable_but(model.non_trainable_weights)
    model.optimizer._minimize(loss, watches, lambda: model.trainable_weights)


def measure(model: Any, x: Any, y: Any, weights: Any) -> None:
    _share_of_loss(model, x, y, weights, model(x, training=False))


def compiled_logs(model: Any) -> dict[str, Any]:
    """Return the loss and the compiled metrics so far, of all replicas."""
    logs, replica = _objective_of(model).logs, REPLICA.get()
    return dict(logs() if replica is None else replica._rendezvous("logs", None, lambda _: logs()))
