"""`Callback`, and what the built-in callbacks share."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autocast import _arguments
from autocast._numerics.formats import is_floating
from autocast.distribute._replica import is_first
from autocast.train._objective import Objective

Logs = dict[str, Any] | None


def say(verbose: int, text: str) -> None:
    if verbose and is_first():
        print(text)


class Run(NamedTuple):
    """What the built-in callbacks need to know about a call of `fit`."""

    initial_epoch: int
    may_validate: bool  # whether the logs can get names that start with "val_"
    objective: Objective
    callbacks: list["Callback"]
    # It takes a path, and whether to use the validation data, and evaluates that file's weights.
    logs_of_file: Callable[[str, bool], dict[str, Any]]
    # It returns the optimizers that have tried a step in this run, or else the compiled one.
    active_optimizers: Callable[[], list[Any]]


def numbers_in(logs: Logs) -> dict[str, float]:
    """Return the logs that are single real numbers, Python's or NumPy's."""

    def is_number(x: Any) -> bool:
        if getattr(x, "shape", None) == ():
            return is_floating(x.dtype) or np.dtype(x.dtype).kind in "biu"
        return isinstance(x, int | float)

    return {name: float(x) for name, x in (logs or {}).items() if is_number(x)}


class Callback:
    """The base class of callbacks. A subclass overrides any of the hooks.

    Hooks are called once, not once per replica. Those for batches are called once in
    `steps_per_execution` steps. `epoch` and `batch` count from 0. At the end of a batch, an epoch
    or a run, `logs` has the loss and the metrics of the epoch so far; after a batch of `predict`,
    its "outputs". What `on_epoch_end` adds to `logs`, later callbacks and the `History` see.

    Attributes
    ----------
    model
        Setting its `stop_training` ends `fit` after the present batch.
    params
        "epochs", "steps" and "verbose".
    """

    model: Any = None
    params: dict[str, Any]

    # A checkpoint must not be ahead of what such a callback has noted, so it is saved after it.
    _precedes_checkpoints = False

    def set_model(self, model: Any) -> None:
        """Take note of the model, before a run's first hook."""
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        """Take note of `params`, before a run's first hook."""
        self.params = params

    def on_train_begin(self, logs: Logs = None) -> None: ...
    def on_train_end(self, logs: Logs = None) -> None: ...
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None: ...
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None: ...
    def on_batch_begin(self, batch: int, logs: Logs = None) -> None: ...
    def on_batch_end(self, batch: int, logs: Logs = None) -> None: ...

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.on_batch_end(batch, logs)

    def on_test_begin(self, logs: Logs = None) -> None: ...
    def on_test_end(self, logs: Logs = None) -> None: ...
    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None: ...
    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None: ...
    def on_predict_begin(self, logs: Logs = None) -> None: ...
    def on_predict_end(self, logs: Logs = None) -> None: ...
    def on_predict_batch_begin(self, batch: int, logs: Logs = None) -> None: ...
    def on_predict_batch_end(self, batch: int, logs: Logs = None) -> None: ...

    def _open(self, stack: contextlib.ExitStack) -> None:
        """Take what must be given back however the run ends."""

    def _begin_fit(self, run: Run) -> None:
        """Refuse a run before it has changed anything, or take note of it."""


class History(Callback):
    """What `fit` returns.

    Attributes
    ----------
    epoch
        The epochs that have ended, counted from 0.
    history
        A list for each name in the logs, with an item for each epoch that logged it.
    """

    def __init__(self) -> None:
        self.epoch: list[int] = []
        self.history: dict[str, list[Any]] = {}

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)


def frequency(name: str, value: Any) -> int | str:
    if isinstance(value, str):
        return 1 if _arguments.choice(name, value, ("epoch", "batch")) == "batch" else "epoch"
    return _arguments.integer(name, value)
