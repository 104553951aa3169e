"""The progress bar."""

import contextlib
import sys
from typing import Any

from autocast._bars import bar_class
from autocast.train._scaled_optimizer import LossScaleOptimizer
from autocast.train.callbacks._base import Callback, Run, numbers_in


class Progress(Callback):
    """A bar for each epoch, or with ``verbose=2`` a line."""

    def __init__(self, verbose: int) -> None:
        self._has_bar, self._is_training = verbose == 1, False
        self._bar: Any = None

    def _open(self, stack: contextlib.ExitStack) -> None:
        stack.callback(lambda: None if self._bar is None else self._bar.close())

    def _begin_fit(self, run: Run) -> None:
        self._active_optimizers = run.active_optimizers

    def _describe(self, logs: Any) -> str:
        parts = [f"{name}={x:.4g}" for name, x in numbers_in(logs).items()]
        if self._is_training:
            optimizers = self._active_optimizers()
            if scales := [f"{x._scale:g}" for x in optimizers if isinstance(x, LossScaleOptimizer)]:
                parts.append(f"loss_scale={'/'.join(scales)}")
            if (skipped := sum(x.skipped_steps for x in optimizers)) or scales:
                parts.append(f"skipped={skipped}")
        return ", ".join(parts)

    def _begin(self, title: str) -> None:
        self._title = title
        if self._has_bar:
            form = "{desc}: {n_fmt}/{total_fmt} |{bar:10}| {elapsed}<{remaining}{postfix}"
            self._bar = bar_class()(
                desc=title, total=self.params["steps"], file=sys.stdout, bar_format=form
            )

    def _advance(self, batch: int, logs: Any = None) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(self._describe(logs), refresh=False)
            self._bar.update(batch + 1 - self._bar.n)

    def _end(self, logs: Any = None) -> None:
        if self._bar is None:
            print(f"{self._title}: {self._describe(logs) or 'done'}", flush=True)
        else:
            self._bar.set_postfix_str(self._describe(logs), refresh=False)
            self._bar.ncols = None  # the last line stays, so is not cut to the terminal's width
            self._bar.close()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_training = True
        self._begin(f"Epoch {epoch + 1}/{self.params['epochs']}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end(logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._is_training:
            self._begin("Evaluating")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._is_training:
            self._advance(batch, logs)

    def on_test_end(self, logs: Any = None) -> None:
        if not self._is_training:
            self._end(logs)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("Predicting")

    on_train_batch_end = on_predict_batch_end = _advance
    on_predict_end = _end
