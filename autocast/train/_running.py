"""Runs a model's epochs, with each step whole in the eyes of other threads and of callbacks."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from autocast._variables.transactions import claiming
from autocast._variables.undoing import writes_undone
from autocast.distribute._strategy_variables import SyncOnReadVariable
from autocast.train import _data, _steps, _weights_file
from autocast.train._loop import Loop
from autocast.train._objective import Objective

# This has the ids of the objectives and metrics that are keeping a run's logs.
_IN_USE: dict[int, object] = {}


@contextlib.contextmanager
def own_objective(model: Any, objective: Objective) -> Iterator[Objective]:
    """Yield `objective`; or a copy while another run, as of a callback or a thread, has it.

    That may be a run of another model, which was compiled with the same metric objects.
    """

    def copied() -> Objective:
        return copy.deepcopy(objective, {id(model): model})

    run, keys = object(), [id(x) for x in (objective, *objective.given_metrics)]
    try:
        is_free = all(_IN_USE.setdefault(key, run) is run for key in keys)
        yield objective if is_free else claiming(model._all_state(), copied, writes=False)
    finally:
        for key in keys:
            if _IN_USE.get(key) is run:
                del _IN_USE[key]


def share_statistics(model: Any) -> None:
    """Give all replicas the mean of their moving statistics, as a saved file would."""
    for variable in model.weights:
        if isinstance(variable, SyncOnReadVariable) and variable.aggregation == "mean":
            variable.assign(variable.numpy())


def read_only_epoch(
    model: Any, loop: Loop, mode: str, batches: _data.Batches, step: Any, logs: Any
) -> None:
    """Run an epoch in which each batch sees the weights of a whole step of any other thread.

    All see the same step, unless callbacks or a generator run in between, and might wait for
    that thread.
    """
    state = model._all_state()

    def claimed(batch: _data.Batch) -> None:
        claiming(state, lambda: step(batch), writes=False)

    def epoch() -> None:
        loop.epoch(mode, batches.epoch(False), claimed, logs, model._steps_per_execution)

    is_unbroken = batches.is_in_memory and not loop.has_users_callbacks
    claiming(state, epoch, writes=False) if is_unbroken else epoch()


def run_test(
    model: Any, loop: Loop, objective: Objective, batches: _data.Batches
) -> dict[str, Any]:
    steps = _steps.Steps(model, loop.run, objective, "test_step")
    steps.reset()
    loop.call("test_begin", {})
    read_only_epoch(model, loop, "test", batches, steps.run, steps.logs)
    loop.call("test_end", logs := steps.logs())
    return logs


def logs_of_file(model: Any, path: str, batches: _data.Batches) -> dict[str, Any]:
    """Return what `evaluate` gives with the weights of a file, and leave the model as it is."""
    objective, strategy = model._compiled()
    loop = Loop(model, strategy, [], 0)

    def measure() -> dict[str, Any]:
        with own_objective(model, objective) as own, loop, writes_undone():
            _weights_file.read(model, path, False)
            return run_test(model, loop, own, batches)

    return claiming(model._all_state(), measure, writes=True)
