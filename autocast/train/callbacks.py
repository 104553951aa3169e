"""Objects that `fit`, `evaluate` and `predict` call at each stage: once, not once per replica."""

import contextlib
import math
import os
import warnings
from typing import Any

from autocast import _arguments
from autocast.distribute._replica import is_first
from autocast.train import summary
from autocast.train._scaled_optimizer import LossScaleOptimizer
from autocast.train._summary_writer import import_tensorboardx

__all__ = ["Callback", "EarlyStopping", "History", "ModelCheckpoint", "TensorBoard"]

_Logs = dict[str, Any] | None
_RISING = ("acc", "accuracy", "auc", "precision", "recall", "cosine_similarity")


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
    """Follows one name in the logs. "auto" takes accuracies to rise, and losses to fall."""

    def __init__(self, monitor: str, mode: str, verbose: int) -> None:
        self.monitor, self.verbose = _arguments.label("monitor", monitor), verbose
        mode = _arguments.choice("mode", mode, ("auto", "min", "max"))
        rises = mode == "max" or (mode == "auto" and monitor.lower().endswith(_RISING))
        self._sign = -1 if rises else 1
        self.best = self._sign * math.inf

    def _current(self, logs: _Logs) -> float | None:
        if logs and self.monitor in logs:
            return float(logs[self.monitor])
        if not (self.monitor.startswith("val_") and self.model._skipped_validation):
            warnings.warn(
                f"{type(self).__name__} does nothing, since the logs have no {self.monitor!r}: "
                f"monitor one of {list(logs or ())}",
                stacklevel=2,
            )
        return None

    def _beats(self, value: float, other: float, margin: float = 0) -> bool:
        return self._sign * value + margin < self._sign * other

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
        self.best, self.best_weights = self._sign * math.inf, None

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
        self.filepath = os.fspath(filepath)
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.save_freq = _frequency("save_freq", save_freq)
        if initial_value_threshold is not None:
            self.best = _arguments.number("initial_value_threshold", initial_value_threshold)
        self._epoch = self._last_batch = self._unsaved = 0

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

    def _save(self, logs: _Logs) -> None:
        if self.save_best_only:
            if (value := self._current(logs)) is None or not self._beats(value, self.best):
                return
            self.best = value
        fields = {**(logs or {}), "epoch": self._epoch + 1, "batch": self._last_batch + 1}
        try:
            path = self.filepath.format_map(fields)
        except KeyError as error:
            raise ValueError(f"the filepath names {error}: use one of {list(fields)}") from None
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        self.model.save_weights(path, include_optimizer=not self.save_weights_only)
        self._say(f"Epoch {self._epoch + 1}: saved {path!r}")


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
        self.log_dir, self.update_freq = os.fspath(log_dir), _frequency("update_freq", update_freq)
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
                for key, value in logs.items():
                    if isinstance(value, int | float):
                        summary.scalar(prefix + key, value)

    def _steps_taken(self) -> int:
        optimizer = self.model.optimizer
        return optimizer.iterations + getattr(optimizer, "skipped_steps", 0)  # type: ignore[no-any-return]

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
        if isinstance(optimizer, LossScaleOptimizer):
            own |= {
                "loss_scale": float(optimizer.loss_scale),
                "skipped_steps": optimizer.skipped_steps,
            }
        self._write("train", "epoch_", own, epoch)
        held_out = {name[4:]: x for name, x in logs.items() if name.startswith("val_")}
        self._write("validation", "epoch_", held_out, epoch)

    def on_test_end(self, logs: _Logs = None) -> None:
        if not self._is_training:
            self._write("validation", "evaluation_", logs or {}, self._steps_taken())
