"""A compiled model's losses and metrics: what a step minimises, and what the logs show."""

import copy
import itertools
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._autodiff.traced import values_of
from autocast._context import TRACER, setting
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.rounding import widen
from autocast._variables.scope import CASTING_OFF
from autocast.distribute._replica import once
from autocast.distribute._strategies import get_replica_context
from autocast.layers._precision import widened
from autocast.train import _added_losses, losses, metrics
from autocast.train._output import Output, Share


def _per_output(what: str, given: Any, outputs: Any, shared: bool = True) -> list[Any]:
    """Return an item for each output, of a dict or list like them, or of one for all."""
    keys = _nest.keys(outputs) if isinstance(outputs, _nest.CONTAINERS) else [0]
    if isinstance(given, dict):
        if given.keys() <= set(keys):
            return [*map(given.get, keys)]
    elif isinstance(given, list | tuple):
        if len(given) == len(keys) and not isinstance(outputs, dict):
            return list(given)
    elif shared or given is None or len(keys) == 1:
        return [given] * len(keys)
    form = f"a dict with keys among {keys}" if isinstance(outputs, dict) else f"{len(keys)} of them"
    found = list(given) if isinstance(given, dict) else type(given).__name__
    raise ValueError(f"the {what} do not match the model's outputs: expected {form}, got {found}")


def _metrics_per_output(given: Any, outputs: Any) -> list[list[Any]]:
    if not isinstance(given, dict) and not any(isinstance(x, list | tuple) for x in given or ()):
        count = len(_per_output("metrics", None, outputs))
        # Each output needs its own state.
        return [list(copy.deepcopy(given or ()) if i else given or ()) for i in range(count)]
    return [_nest.leaves(own or []) for own in _per_output("metrics", given, outputs)]


class Objective:
    """Which outputs there are shows in the first batch, so their trackers are made then."""

    def __init__(self, loss: Any, loss_weights: Any, plain: Any, with_weights: Any) -> None:
        self._losses = _nest.map_leaves(lambda x: None if x is None else losses._get(x), loss)
        self._weights = _nest.map_leaves(
            lambda x: None if x is None else _arguments.number("a loss weight", x), loss_weights
        )
        self._metrics = [
            x if x is None or isinstance(x, _nest.CONTAINERS) else [x]
            for x in (plain, with_weights)
        ]
        self.given_metrics = [
            x for x in _nest.leaves(self._metrics) if isinstance(x, metrics.Metric)
        ]
        for identifier in filter(None, _nest.leaves(self._metrics)):
            metrics._get(identifier, None)  # so that an unknown name fails now
        self._added = metrics.Mean("added_losses")
        self._outputs: list[Output] = []
        self._is_named = False
        self.has_logs = False  # whether it has seen a batch since `reset`
        self._checked = 0  # the most added losses that were not zero when they were checked

    def _prepare(self, outputs: Any) -> None:
        if len(_nest.leaves(outputs)) != len(_per_output("losses", None, outputs)):
            raise ValueError(
                "got outputs that are nested: have the model return an array, or a flat list or "
                "dict of arrays"
            )
        names = outputs if isinstance(outputs, dict) else range(1, len(_nest.leaves(outputs)) + 1)
        made = []
        for name, loss, weight, *chosen in zip(
            names,
            _per_output("losses", self._losses, outputs),
            _per_output("loss weights", self._weights, outputs),
            *(_metrics_per_output(given, outputs) for given in self._metrics),
            strict=True,
        ):
            prefix = f"{name}_" if isinstance(outputs, dict) else f"output_{name}_"
            own = [(metrics._get(x, loss), bool(i)) for i in (0, 1) for x in chosen[i]]
            weight = 1.0 if weight is None else weight
            tracker = metrics._MeanLoss("loss")
            made.append(Output(prefix * (len(names) > 1), loss, weight, tracker, own))
        given = [id(metric) for output in made for metric, _ in output.metrics]
        if len(set(given)) < len(given):
            raise ValueError("got one metric object twice, so its values would mix: make two")
        self._outputs, self._is_named = made, isinstance(outputs, dict)

    def loss(self, x: Any, y: Any, weights: Any, outputs: Any, model: Any) -> Any:
        """Note a share of a batch, and return its part of the whole batch's loss.

        The parts of all replicas add up to what one replica would find for the whole batch.
        """
        if not self._outputs:
            once("the making of metrics", lambda: self._prepare(outputs))
        replica: Any = get_replica_context()
        self.has_logs = True
        rows, added = len(_nest.leaves(outputs if x is None else x)[0]), model.losses
        # A term that is zero cannot be checked until a later step. Each replica reads the count
        # before the all-reduce, and they all write the same after it.
        checked, nonzero = self._checked, 0
        if rows and replica.num_replicas_in_sync > 1:
            nonzero = sum(bool(np.any(loss)) for loss in values_of(added))
        arrays = zip(
            self._outputs,
            _per_output("targets", y, outputs, shared=False),
            _nest.leaves(outputs),
            _per_output("sample weights", weights, outputs),
            strict=True,
        )
        with CASTING_OFF:
            shares = [Share(*own, rows) for own in arrays]
            if not added and all(output.loss is None for output in self._outputs):
                raise ValueError("the model has no loss: give one to compile, or use add_loss")
            with setting(TRACER, None):
                # One array is quicker to add up than a nest of them.
                counts = np.array([rows, nonzero, *(n for share in shares for n in share.counts)])
                totals = iter(replica.all_reduce("sum", counts).tolist())
            all_rows, nonzero = next(totals), next(totals)
        if nonzero > checked:
            if x is None:
                raise ValueError(
                    "replicas need the inputs to check the values given to add_loss: pass x to "
                    "compute_loss"
                )
            _added_losses.require_means(model, x, len(added))
            self._checked = nonzero
        with CASTING_OFF:
            total: Any = 0.0
            for share in shares:
                total = total + share.finish(all_rows, [next(totals) for _ in share.counts])
            if rows and added:
                extra = sum(np.sum(widened(loss)) for loss in added)
                self._added.update_state(extra, rows)
                total = total + extra * (rows / all_rows)
            else:
                self._added.update_state(0, rows)
        return total

    def trackers(self) -> dict[str, metrics.Metric]:
        """Return what the logs show besides the loss, by name."""
        found: dict[str, metrics.Metric] = {}
        outputs = sorted(self._outputs, key=lambda x: x.prefix) if self._is_named else self._outputs
        for output in outputs:
            if output.prefix and output.loss is not None:
                found[f"{output.prefix}loss"] = output.tracker
        for output in outputs:
            for metric, takes_weights in output.metrics:
                stem = output.prefix + metric.name
                if takes_weights and stem in found:
                    stem = f"{output.prefix}weighted_{metric.name}"
                names = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(1)))
                found[next(x for x in names if x not in found and x != "loss")] = metric
        return found

    def logs(self) -> dict[str, float]:
        parts = (output.weight * float(output.tracker.result()) for output in self._outputs)
        logs = {"loss": float(self._added.result()) + sum(parts)}
        for name, metric in self.trackers().items():
            result = metric.result()
            logs |= _nest.map_leaves(
                as_logged, result if isinstance(result, dict) else {name: result}
            )
        return logs

    def reset(self) -> None:
        self.has_logs = False
        own = [self._added, *(output.tracker for output in self._outputs)]
        for metric in (*own, *(self.trackers().values() if self._outputs else self.given_metrics)):
            metric.reset_state()


def as_logged(result: Any) -> Any:
    return float(result) if np.ndim(result) == 0 else np.array(widen(as_plain(result)))
