"""Runs batches through a strategy, between the hooks of callbacks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from autocast import _nest
from autocast._context import STRATEGY, errstate, setting
from autocast.distribute._per_replica import PerReplica
from autocast.distribute._replica import is_first
from autocast.distribute._strategy import Strategy
from autocast.train import summary
from autocast.train._data import Batch
from autocast.train._progress import Progress
from autocast.train.callbacks import Callback
from autocast.train.callbacks._checkpoint import in_order


class Loop:
    """One call of `fit`, `evaluate` or `predict`. Within it, the strategy is the current one."""

    def __init__(
        self,
        model: Any,
        strategy: Strategy,
        callbacks: Iterable[Callback] | Callback | None,
        verbose: Any,
        **params: Any,
    ) -> None:
        self.callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"expected a callback, got {callback!r:.60}: subclass Callback")
        self.callbacks = in_order(self.callbacks)
        if verbose not in ("auto", 0, 1, 2):
            raise ValueError(f"verbose must be 0, 1 (a bar), 2 (a line) or 'auto', got {verbose!r}")
        self.has_users_callbacks = any(
            not type(callback).__module__.startswith("autocast.") for callback in self.callbacks
        )
        self._model, self._strategy = model, strategy
        self._params = params | {"verbose": 1 if verbose == "auto" else int(verbose)}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Loop":
        self._strategy._require_cross_replica("run")
        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(STRATEGY, self._strategy._as_current))
            if self._params["verbose"] and is_first():
                self.callbacks.insert(0, Progress(self._params["verbose"]))
            stack.enter_context(self._stack)
            for callback in self.callbacks:
                callback.set_model(self._model)
                callback.set_params(self._params)
                callback._open(self._stack)
            self._leave = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave.close()

    def call(self, hook: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, f"on_{hook}")(*args)

    def run(self, step: Callable[..., Any], batch: Batch) -> Any:
        if not any(isinstance(leaf, PerReplica) for leaf in _nest.leaves(batch)):
            (batch,) = self._strategy.distribute_dataset([batch])

        def on_share(x: Any, *rest: Any) -> Any:
            if len(_nest.leaves(x)[0]):
                return step(x, *rest)
            try:
                with errstate(all="ignore"):
                    return step(x, *rest)
            except ValueError as error:
                raise ValueError(
                    f"{error}. This replica's share of the batch has no rows. If that is the "
                    "cause: in a reshape, write lengths in place of -1"
                ) from error

        return self._strategy.run(on_share, batch)

    def epoch(
        self,
        mode: str,
        batches: Iterator[Batch],
        step: Callable[[Batch], Any],
        logs: Callable[[], dict[str, Any]],
        per_execution: int,
    ) -> int:
        """Call `step` on each batch, with hooks around each execution. Return how many ran.

        Only the first step of an execution records summaries.
        """
        count, steps = 0, summary.OptionalSummariesFunction(step)
        for first in batches:
            self.call(f"{mode}_batch_begin", count, {})
            steps.with_summaries(first)
            count += 1
            for batch in itertools.islice(batches, per_execution - 1):
                steps.without_summaries(batch)
                count += 1
            self.call(f"{mode}_batch_end", count - 1, logs())
            if mode == "train" and self._model.stop_training:
                break
        return count
