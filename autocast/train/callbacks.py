"""Objects that `fit`, `evaluate` and `predict` call at each stage: once, not once per replica."""

import contextlib
import math
import os
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autocast import _arguments
from autocast._checkpoint.reading import load_metadata
from autocast._context import setting
from autocast._numerics.formats import is_floating
from autocast.distribute._replica import is_first
from autocast.distribute._strategies import get_strategy
from autocast.train import _directions, summary
from autocast.train._objective import Objective
from autocast.train._scaled_optimizer import LossScaleOptimizer
from autocast.train._summary_writer import import_tensorboardx
from autocast.train._weights_file import NOTES

__all__ = ["Callback", "EarlyStopping", "History", "ModelCheckpoint", "TensorBoard"]

_Logs = dict[str, Any] | None


class _Run(NamedTuple):
    """What the built-in callbacks need to know about a call of `fit`."""

    initial_epoch: int
    may_validate: bool  # whether the logs can get names that start with "val_"
    objective: Objective
    # It takes a path, and whether to use the validation data, and evaluates that file's weights.
    logs_of_file: Callable[[str, bool], dict[str, Any]]


def _numbers_in(logs: _Logs) -> dict[str, float]:
    """Return the logs that are single real numbers, Python's or NumPy's."""

    def is_number(x: Any) -> bool:
        if getattr(x, "shape", None) == ():
            return is_floating(x.dtype) or np.dtype(x.dtype).kind in "biu"
        return isinstance(x, int | float)

    return {name: float(x) for name, x in (logs or {}).items() if is_number(x)}


class Callback:
    """Override any hooks. They can use `model`, and `params`: "epochs", "steps" and "verbose".

    Setting ``self.model.stop_training = True`` ends `fit` after the present batch.
    """

    model: Any = None
    params: dict[str, Any]

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def on_train_begin(self, logs: _Logs = None) -> None: ...
    def on_train_end(self, logs: _Logs = None) -> None: ...
    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None: ...
    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None: ...
    def on_batch_begin(self, batch: int, logs: _Logs = None) -> None: ...
    def on_batch_end(self, batch: int, logs: _Logs = None) -> None: ...

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self.on_batch_end(batch, logs)

    def on_test_begin(self, logs: _Logs = None) -> None: ...
    def on_test_end(self, logs: _Logs = None) -> None: ...
    def on_test_batch_begin(self, batch: int, logs: _Logs = None) -> None: ...
    def on_test_batch_end(self, batch: int, logs: _Logs = None) -> None: ...
    def on_predict_begin(self, logs: _Logs = None) -> None: ...
    def on_predict_end(self, logs: _Logs = None) -> None: ...
    def on_predict_batch_begin(self, batch: int, logs: _Logs = None) -> None: ...
    def on_predict_batch_end(self, batch: int, logs: _Logs = None) -> None: ...

    def _open(self, stack: contextlib.ExitStack) -> None:
        """Take what must be given back however the run ends."""

    def _begin_fit(self, run: _Run) -> None:
        """Refuse a run before it has changed anything, or take note of it."""


class History(Callback):
    """What `fit` returns. `history` has a list for each name in the logs, by `epoch`."""

    def __init__(self) -> None:
        self.epoch: list[int] = []
        self.history: dict[str, list[Any]] = {}

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)


class _Monitor(Callback):
    """Follows one name in the logs. With mode "auto", its metric or words say what is better."""

    def __init__(self, monitor: str, mode: str, verbose: int) -> None:
        self.monitor, self.verbose = _arguments.label("monitor", monitor), verbose
        self.mode = _arguments.choice("mode", mode, ("auto", "min", "max"))
        self.best = math.nan  # Any number beats this.
        self._objective: Objective | None = None

    def _begin_fit(self, run: _Run) -> None:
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

    def _current(self, logs: _Logs) -> float | None:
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

    def _say(self, text: str) -> None:
        if self.verbose and is_first():
            print(text)


class EarlyStopping(_Monitor):
    """Stops when `monitor` has not improved by `min_delta` for `patience` epochs.

    An epoch counts as progress only if it also beats `baseline`. With `restore_best_weights`, the
    model ends with the weights of `best_epoch`, whether or not it was stopped.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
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

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._reset()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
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
            self._say(f"Epoch {epoch + 1}: stopping early")

    def on_train_end(self, logs: _Logs = None) -> None:
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)


class ModelCheckpoint(_Monitor):
    """Calls `Model.save_weights` after each epoch, or after every `save_freq` batches.

    `filepath` may name the epoch, from 1, and the logs, as in ``"{epoch:02d}-{val_loss:.2f}"``.
    The file also has all that is needed to resume, unless `save_weights_only`.

    With `save_best_only`, a run that goes on from earlier training or from that file must beat the
    file. A run that starts afresh replaces it. Until `monitor` has been finite, the latest weights
    are saved, but they replace no other file.
    """

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: int | str = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode, verbose)
        self.filepath = _arguments.path("filepath", filepath)
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.save_freq = _frequency("save_freq", save_freq)
        if save_best_only and self.save_freq != "epoch" and monitor.startswith("val_"):
            raise ValueError(
                f"a batch's logs have no {monitor!r}, so nothing would be saved: pass "
                f"save_freq='epoch', or monitor={monitor[4:]!r}"
            )
        if initial_value_threshold is not None:
            self.best = _arguments.number("initial_value_threshold", initial_value_threshold)
        self._epoch = self._last_batch = self._unsaved = 0

    def _begin_fit(self, run: _Run) -> None:
        if not self.save_best_only:
            return
        super()._begin_fit(run)
        if math.isnan(self.best):
            self.best = self._best_so_far(run)

    def _best_so_far(self, run: _Run) -> float:
        """Return the monitored value of the file that a resumed run has to beat, or NaN."""
        loaded = self.model._loaded_from
        if any(field is not None for _, field, _, _ in string.Formatter().parse(self.filepath)):
            path, may_be_replaced = loaded if run.initial_epoch else None, False
        else:
            path, may_be_replaced = os.path.realpath(self.filepath.format()), True
            if not (run.initial_epoch or self.model.optimizer.iterations or path == loaded):
                path = None
        notes = _metadata_of(path)
        try:
            if notes and notes.get("monitor") == self.monitor:
                return float(notes["monitored_value"])
            if path is None or notes is None or not may_be_replaced:
                return math.nan
            name = self.monitor.removeprefix("val_")
            return float(run.logs_of_file(path, name != self.monitor)[name])
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"ModelCheckpoint would replace '{path}', but cannot find its {self.monitor!r} "
                f"({error!r}): pass that as initial_value_threshold, or name another file"
            ) from None

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._epoch, self._last_batch = epoch, -1

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._unsaved, self._last_batch = self._unsaved + batch - self._last_batch, batch
        if isinstance(self.save_freq, int) and self._unsaved >= self.save_freq:
            self._unsaved = 0
            self._save(logs)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if self.save_freq == "epoch":
            self._save(logs)

    def _path_for(self, logs: _Logs) -> str:
        fields = {**(logs or {}), "epoch": self._epoch + 1, "batch": self._last_batch + 1}
        try:
            return self.filepath.format_map(fields)
        except KeyError as error:
            raise ValueError(f"the filepath names {error}: use one of {list(fields)}") from None

    def _save(self, logs: _Logs) -> None:
        notes = {}
        if self.save_best_only:
            if (value := self._current(logs)) is None:
                return
            if not self._beats(value, self.best):
                # One bad sample makes every epoch's loss NaN, though the weights go on learning.
                if not (math.isnan(self.best) and _has_no_best(self._path_for(logs))):
                    return
                value = math.nan
            notes = {"monitor": self.monitor, "monitored_value": repr(value)}
        path = self._path_for(logs)
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with setting(NOTES, notes):
            self.model.save_weights(path, include_optimizer=not self.save_weights_only)
        if notes:  # This comes last, so that a save that fails leaves the value to beat.
            self.best = float(notes["monitored_value"])
        self._say(f"Epoch {self._epoch + 1}: saved {path!r}")


def _metadata_of(path: str | None) -> dict[str, str] | None:
    """Return a file's metadata, or None if there is no file. It may be on rank 0's host alone."""
    notes = load_metadata(path) if path and is_first() and os.path.isfile(path) else None
    collectives = get_strategy()._group.collectives
    return collectives.broadcast("ModelCheckpoint", [[]], notes)  # type: ignore[no-any-return]


def _has_no_best(path: str) -> bool:
    """Return whether there is no file, or one that was saved for want of a finite value."""
    return (notes := _metadata_of(path)) is None or notes.get("monitored_value") == "nan"


def _frequency(name: str, value: Any) -> int | str:
    if isinstance(value, str):
        return 1 if _arguments.choice(name, value, ("epoch", "batch")) == "batch" else "epoch"
    return _arguments.integer(name, value)


class TensorBoard(Callback):
    """Writes the logs, learning rate and loss scale to ``train`` and ``validation`` folders.

    With an `update_freq` of "batch" or n, the logs of every n-th batch are written too, and so are
    the model's own calls of `summary.scalar`.
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] = "logs", *, update_freq: int | str = "epoch"
    ) -> None:
        import_tensorboardx("event_file_writer")
        self.log_dir = _arguments.path("log_dir", log_dir)
        self.update_freq = _frequency("update_freq", update_freq)
        self._writers: dict[str, summary.SummaryWriter] = {}
        self._is_training = False

    def _open(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._writers, self._is_training = stack, {}, False

    def _writer(self, name: str) -> summary.SummaryWriter:
        if name not in self._writers:
            self._writers[name] = summary.create_file_writer(os.path.join(self.log_dir, name))
            self._stack.callback(self._writers[name].close)
        return self._writers[name]

    def _write(self, name: str, prefix: str, logs: dict[str, Any], step: int) -> None:
        if logs:
            with self._writer(name).as_default(step), summary.record_if(True):
                for key, value in _numbers_in(logs).items():
                    summary.scalar(prefix + key, value)

    def _steps_taken(self) -> int:
        optimizer = self.model.optimizer
        return optimizer.iterations + optimizer.skipped_steps  # type: ignore[no-any-return]

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._is_training, self._step, self._due = True, self._steps_taken(), False
        if isinstance(self.update_freq, int):
            self._next = self._step + -self._step % self.update_freq
            self._stack.enter_context(self._writer("train").as_default(lambda: self._step))
            self._stack.enter_context(summary.record_if(lambda: self._due))

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._step = self._steps_taken()
        if isinstance(self.update_freq, int) and self._step >= self._next:
            self._due, self._next = True, (self._step // self.update_freq + 1) * self.update_freq

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if self._due:
            self._write("train", "batch_", logs or {}, self._step)
        self._due = False

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        optimizer, logs = self.model.optimizer, logs or {}
        own = {name: x for name, x in logs.items() if not name.startswith("val_")}
        own["learning_rate"] = optimizer.learning_rate
        if is_scaled := isinstance(optimizer, LossScaleOptimizer):
            own["loss_scale"] = optimizer._scale
        if is_scaled or optimizer.skipped_steps:
            own["skipped_steps"] = optimizer.skipped_steps
        self._write("train", "epoch_", own, epoch)
        held_out = {name[4:]: x for name, x in logs.items() if name.startswith("val_")}
        self._write("validation", "epoch_", held_out, epoch)

    def on_test_end(self, logs: _Logs = None) -> None:
        if not self._is_training:
            self._write("validation", "evaluation_", logs or {}, self._steps_taken())
