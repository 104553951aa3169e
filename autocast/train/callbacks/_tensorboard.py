"""`TensorBoard`."""

import contextlib
import os
from typing import Any, Literal

from autocast import _arguments
from autocast.train import summary
from autocast.train._scaled_optimizer import LossScaleOptimizer
from autocast.train._summary_writer import import_tensorboardx
from autocast.train._weights_file import optimizers_of
from autocast.train.callbacks._base import Callback, Logs, frequency, numbers_in


class TensorBoard(Callback):
    """Writes the logs, the learning rate and the loss scale as summaries.

    Parameters
    ----------
    log_dir
        It gets the folders ``train`` and ``validation``.
    update_freq
        With "batch" or a number n, the logs of every n-th batch are written too, and so are the
        model's own calls of `summary.scalar`.

    Raises
    ------
    ImportError
        If tensorboardX is not installed.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        *,
        update_freq: int | Literal["epoch", "batch"] = "epoch",
    ) -> None:
        import_tensorboardx("event_file_writer")
        self.log_dir = _arguments.path("log_dir", log_dir)
        self.update_freq = frequency("update_freq", update_freq)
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
                for key, value in numbers_in(logs).items():
                    summary.scalar(prefix + key, value)

    def _steps_taken(self) -> int:
        # A model's own step may use other optimizers than the one that was compiled.
        return max(int(x.iterations + x.skipped_steps) for x in optimizers_of(self.model).values())

    def on_train_begin(self, logs: Logs = None) -> None:
        self._is_training, self._step, self._due = True, self._steps_taken(), False
        if isinstance(self.update_freq, int):
            self._next = self._step + -self._step % self.update_freq
            self._stack.enter_context(self._writer("train").as_default(lambda: self._step))
            self._stack.enter_context(summary.record_if(lambda: self._due))

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._step = self._steps_taken()
        if isinstance(self.update_freq, int) and self._step >= self._next:
            self._due, self._next = True, (self._step // self.update_freq + 1) * self.update_freq

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._due:
            self._write("train", "batch_", logs or {}, self._step)
        self._due = False

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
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

    def on_test_end(self, logs: Logs = None) -> None:
        if not self._is_training:
            self._write("validation", "evaluation_", logs or {}, self._steps_taken())
