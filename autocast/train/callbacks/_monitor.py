"""`EarlyStopping`, and the base of the callbacks that follow one value in the logs."""

import math
from typing import Literal

from autocast import _arguments
from autocast.train import _directions
from autocast.train._objective import Objective
from autocast.train._optimizer import Plateau
from autocast.train._scaled_optimizer import inner
from autocast.train.callbacks._base import Callback, Logs, Run, say

Mode = Literal["auto", "min", "max"]


class Monitor(Callback):
    """The value to follow is chosen in the same way for all such callbacks.

    Parameters
    ----------
    monitor
        Its name in the logs. If they lack it, `fit` raises a ValueError; but an epoch that
        `validation_freq` leaves out is passed over.
    mode
        Whether its "min" or its "max" is best. With "auto", the metric of that name says so, or
        else a word in the name such as "loss" or "f1". If neither does, that is a ValueError too.
    verbose
        Print what the callback does.
    """

    def __init__(self, monitor: str, mode: Mode, verbose: int) -> None:
        self.monitor, self.verbose = _arguments.label("monitor", monitor), verbose
        self.mode = _arguments.choice("mode", mode, ("auto", "min", "max"))
        self.best = math.nan  # Any number beats this.
        self._objective: Objective | None = None

    def _begin_fit(self, run: Run) -> None:
        if self.monitor.startswith("val_") and not run.may_validate:
            raise ValueError(
                f"{type(self).__name__} monitors {self.monitor!r}, but this fit never validates: "
                f"pass validation_data, or monitor={self.monitor[4:]!r}"
            )
        self._objective = run.objective

    def _rises(self) -> bool:
        if self.mode != "auto":
            return self.mode == "max"
        metrics = self._objective.trackers() if self._objective else {}
        if (rises := _directions.higher_is_better(self.monitor, metrics)) is None:
            raise ValueError(
                f"{type(self).__name__} cannot tell whether a higher {self.monitor!r} is better: "
                "pass mode='max' if it is, and mode='min' if not"
            )
        return rises

    def _current(self, logs: Logs) -> float | None:
        if logs and self.monitor in logs:
            return float(logs[self.monitor])
        if self.monitor.startswith("val_") and self.model._skipped_validation:
            return None
        raise ValueError(
            f"{type(self).__name__} monitors {self.monitor!r}, which the logs lack: monitor one of "
            f"{list(logs or ())}, or put the callback that logs it first"
        )

    def _beats(self, value: float, other: float, margin: float = 0) -> bool:
        sign = -1 if self._rises() else 1
        return sign * value + margin < (math.inf if math.isnan(other) else sign * other)


class PatientMonitor(Monitor):
    """It keeps its counts with the optimizer, so that a resumed run goes on from them."""

    _precedes_checkpoints = True
    _kind: str  # It tells the keys of one class from those of another.
    _key, _resumes = "", False

    def _begin_fit(self, run: Run) -> None:
        super()._begin_fit(run)
        alike = [
            x for x in run.callbacks if isinstance(x, PatientMonitor) and x._kind == self._kind
        ]
        self._key = f"{self._kind}.{alike.index(self)}.{self.monitor}"
        self._resumes = run.initial_epoch > 0

    def _take_counts(self) -> Plateau:
        """Remove what the last run has kept, and return the counts to begin with."""
        kept = inner(self.model.optimizer)._plateaus.pop(self._key, None)
        return kept if kept and self._resumes else Plateau(math.nan, 0, 0)

    def _keep(self, counts: Plateau) -> None:
        inner(self.model.optimizer)._plateaus[self._key] = counts


class EarlyStopping(PatientMonitor):
    """Ends `fit` when a value has stopped improving.

    Its `best`, `wait` and `best_epoch` are kept with the optimizer, and saved with it by
    `Model.save_weights`. A `fit` with an `initial_epoch` goes on from them, unless it has stopped
    the run before. Any other starts afresh.

    Parameters
    ----------
    min_delta
        A smaller gain is no improvement.
    patience
        Stop after this many epochs in a row with no improvement.
    baseline
        An improvement restarts that count only if it also beats this value.
    restore_best_weights
        End with the weights of `best_epoch`, whether or not the run was stopped. Those weights are
        not saved, so every `fit` then starts afresh: a resumed run may stop later than an unbroken
        one, and ends with the best of its own epochs. `ModelCheckpoint` can keep the best of all.
    start_from_epoch
        Earlier epochs are ignored.
    """

    _kind = "stop"

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: Mode = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, verbose)
        self.min_delta = abs(_arguments.number("min_delta", min_delta))
        self.patience = _arguments.integer("patience", patience, 0)
        self.start_from_epoch = _arguments.integer("start_from_epoch", start_from_epoch, 0)
        self.baseline, self.restore_best_weights = baseline, restore_best_weights
        self._reset()

    def _reset(self) -> None:
        self.wait = self.stopped_epoch = self.best_epoch = 0
        self.best, self.best_weights = math.nan, None

    def on_train_begin(self, logs: Logs = None) -> None:
        self._reset()
        counts = self._take_counts()
        if not self.restore_best_weights:
            self.best, self.wait, self.best_epoch = counts
            self._keep(counts)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if (value := self._current(logs)) is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._beats(value, self.best, self.min_delta):
            self.best, self.best_epoch = value, epoch
            self.best_weights = self.model.get_weights() if self.restore_best_weights else None
            if self.baseline is None or self._beats(value, self.baseline, self.min_delta):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch, self.model.stop_training = epoch, True
            say(self.verbose, f"Epoch {epoch + 1}: stopping early")
        if self.stopped_epoch:  # Whoever goes on from here wants more than one epoch.
            self._take_counts()
        elif not self.restore_best_weights:
            self._keep(Plateau(self.best, self.wait, self.best_epoch))

    def on_train_end(self, logs: Logs = None) -> None:
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)
