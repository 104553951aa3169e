"""`ModelCheckpoint`."""

import math
import os
import string
from typing import Literal

from autocast import _arguments
from autocast._checkpoint.reading import load_metadata
from autocast._context import setting
from autocast.distribute._replica import is_first
from autocast.distribute._strategies import get_strategy
from autocast.train._weights_file import NOTES
from autocast.train.callbacks._base import Callback, Logs, Run, frequency, say
from autocast.train.callbacks._monitor import Mode, Monitor


class ModelCheckpoint(Monitor):
    """Calls `Model.save_weights` during `fit`.

    Wherever it is in the list, it runs after any `ReduceLROnPlateau`, `EarlyStopping` and
    `CSVLogger`, so that a resumed run finds their work for the saved epoch done.

    Parameters
    ----------
    filepath
        It may name the epoch, from 1, and the logs, as in ``"{epoch:02d}-{val_loss:.2f}"``.
        Missing folders are made.
    save_best_only
        Save only when `monitor` improves. A run must also beat the file that is there if it has an
        `initial_epoch`, has taken steps before, or has loaded that file. If the file does not
        record the value, its weights are evaluated. A run that starts afresh replaces the file.
        Until the value has been finite, the latest weights are saved, but replace no other file.
    save_weights_only
        Leave out the training state that resuming needs.
    save_freq
        "epoch", or a number of batches.
    initial_value_threshold
        The value to beat at first.

    Raises
    ------
    ValueError
        If `save_best_only` would have to compare a validation value after a batch. In `fit`, if
        `filepath` names what the logs lack.
    """

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: Mode = "auto",
        save_freq: int | Literal["epoch", "batch"] = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode, verbose)
        self.filepath = _arguments.path("filepath", filepath)
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.save_freq = frequency("save_freq", save_freq)
        if save_best_only and self.save_freq != "epoch" and monitor.startswith("val_"):
            raise ValueError(
                f"a batch's logs have no {monitor!r}, so nothing would be saved: pass "
                f"save_freq='epoch', or monitor={monitor[4:]!r}"
            )
        if initial_value_threshold is not None:
            self.best = _arguments.number("initial_value_threshold", initial_value_threshold)
        self._epoch = self._last_batch = self._unsaved = 0

    def _begin_fit(self, run: Run) -> None:
        if not self.save_best_only:
            return
        super()._begin_fit(run)
        if math.isnan(self.best):
            self.best = self._best_so_far(run)

    def _best_so_far(self, run: Run) -> float:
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

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._last_batch = epoch, -1

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._unsaved, self._last_batch = self._unsaved + batch - self._last_batch, batch
        if isinstance(self.save_freq, int) and self._unsaved >= self.save_freq:
            self._unsaved = 0
            self._save(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.save_freq == "epoch":
            self._save(logs)

    def _path_for(self, logs: Logs) -> str:
        fields = {**(logs or {}), "epoch": self._epoch + 1, "batch": self._last_batch + 1}
        try:
            return self.filepath.format_map(fields)
        except KeyError as error:
            raise ValueError(f"the filepath names {error}: use one of {list(fields)}") from None

    def _save(self, logs: Logs) -> None:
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
        say(self.verbose, f"Epoch {self._epoch + 1}: saved {path!r}")


def _metadata_of(path: str | None) -> dict[str, str] | None:
    """Return a file's metadata, or None if there is no file. It may be on rank 0's host alone."""
    notes = load_metadata(path) if path and is_first() and os.path.isfile(path) else None
    collectives = get_strategy()._group.collectives
    return collectives.broadcast("ModelCheckpoint", [[]], notes)  # type: ignore[no-any-return]


def _has_no_best(path: str) -> bool:
    """Return whether there is no file, or one that was saved for want of a finite value."""
    return (notes := _metadata_of(path)) is None or notes.get("monitored_value") == "nan"


def in_order(callbacks: list[Callback]) -> list[Callback]:
    """Return the callbacks, with each `ModelCheckpoint` moved behind those that must precede it."""
    end = max((i + 1 for i, x in enumerate(callbacks) if x._precedes_checkpoints), default=0)
    return sorted(callbacks[:end], key=lambda x: isinstance(x, ModelCheckpoint)) + callbacks[end:]
