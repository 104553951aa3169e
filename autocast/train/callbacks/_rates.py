"""The callbacks that set the learning rate."""

import inspect
from collections.abc import Callable
from typing import Any

from autocast import _arguments
from autocast.train._optimizer import Plateau
from autocast.train._scaled_optimizer import inner
from autocast.train.callbacks._base import Callback, Logs, Run, say
from autocast.train.callbacks._monitor import Mode, PatientMonitor


class _RateSetter(Callback):
    """It logs the compiled optimizer's rate, and refuses one that it would set in vain."""

    _active_optimizers: Callable[[], list[Any]] = list

    def _begin_fit(self, run: Run) -> None:
        if callable(inner(self.model.optimizer)._rate):
            raise ValueError(
                f"{type(self).__name__} would replace the optimizer's schedule: give the optimizer "
                "a number as its learning_rate, or leave out the callback"
            )
        super()._begin_fit(run)
        self._active_optimizers = run.active_optimizers

    def _log_rate(self, logs: Logs) -> None:
        optimizer = self.model.optimizer
        has_stepped = optimizer.iterations or optimizer.skipped_steps
        if not has_stepped and any(x is not optimizer for x in self._active_optimizers()):
            raise ValueError(
                f"{type(self).__name__} sets the rate of the compiled optimizer, but train_step "
                "used only others: pass one of those to Model.compile, give them schedules, or "
                "set their learning_rate in a callback of your own"
            )
        if logs is not None:
            logs["lr"] = optimizer.learning_rate


def _takes_two(function: Callable[..., float]) -> bool:
    try:
        inspect.signature(function).bind(0, 0.0)
    except (TypeError, ValueError):  # The second means a built-in with no signature.
        return False
    return True


class LearningRateScheduler(_RateSetter):
    """Sets the compiled optimizer's learning rate before each epoch, and logs it as "lr".

    For a rate that changes at each step, give the optimizer one of `train.schedules` instead.

    Parameters
    ----------
    schedule
        A function of the epoch, from 0, and the present rate; or of the epoch alone.
    verbose
        Print each rate.

    Raises
    ------
    ValueError
        In `fit`, if the optimizer has a schedule, or a rate is negative or not finite. Also
        after the first epoch, if `train_step` has used only other optimizers.
    """

    def __init__(
        self, schedule: Callable[[int, float], float] | Callable[[int], float], verbose: int = 0
    ) -> None:
        if not callable(schedule):
            raise TypeError(f"expected a function of the epoch and the rate, got {schedule!r:.60}")
        self.schedule: Callable[..., float] = schedule
        self.verbose = verbose

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        optimizer = self.model.optimizer
        args = (epoch, optimizer.learning_rate) if _takes_two(self.schedule) else (epoch,)
        rate = _arguments.number("the schedule's result", self.schedule(*args), "[0, inf)")
        optimizer.learning_rate = rate
        say(self.verbose, f"Epoch {epoch + 1}: the learning rate is {rate:g}")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._log_rate(logs)


class ReduceLROnPlateau(_RateSetter, PatientMonitor):
    """Lowers the compiled optimizer's learning rate when a value has stopped improving.

    It logs each epoch's rate as "lr". Its `best`, `wait` and `cooldown_counter` are kept with the
    optimizer, and saved with it by `Model.save_weights`. A `fit` with an `initial_epoch` goes on
    from them, and any other starts afresh.

    Parameters
    ----------
    factor
        What the rate is multiplied by, below 1.
    patience
        Lower it after this many epochs in a row with no improvement.
    min_delta
        A smaller gain is no improvement.
    cooldown
        After a reduction, start to count again this many epochs later.
    min_lr
        The floor of the rate.

    Raises
    ------
    ValueError
        In `fit`, if the optimizer has a schedule. Also after the first epoch, if `train_step` has
        used only other optimizers.
    """

    _kind = "rate"

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: Mode = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        super().__init__(monitor, mode, verbose)
        self.factor = _arguments.number("factor", factor, "[0, 1)")
        self.patience = _arguments.integer("patience", patience, 0)
        self.min_delta = _arguments.number("min_delta", min_delta)
        self.cooldown = _arguments.integer("cooldown", cooldown, 0)
        self.min_lr = _arguments.number("min_lr", min_lr, "[0, inf)")
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self.best, self.wait, self.cooldown_counter = counts = self._take_counts()
        self._keep(counts)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._log_rate(logs)
        if (value := self._current(logs)) is None:
            return
        optimizer, self.cooldown_counter = self.model.optimizer, max(self.cooldown_counter - 1, 0)
        if self._beats(value, self.best, self.min_delta):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience and optimizer.learning_rate > self.min_lr:
                rate = max(optimizer.learning_rate * self.factor, self.min_lr)
                optimizer.learning_rate, self.wait, self.cooldown_counter = rate, 0, self.cooldown
                say(self.verbose, f"Epoch {epoch + 1}: lowering the learning rate to {rate:g}")
        self._keep(Plateau(self.best, self.wait, self.cooldown_counter))
