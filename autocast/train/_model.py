"""`Model`: its public methods, and the checks of their arguments."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, final, overload

import numpy as np
import numpy.typing as npt

from autocast import _arguments, _nest
from autocast._checkpoint.model_files import file_at
from autocast._context import STRATEGY, setting
from autocast._nest import Nest
from autocast._numerics.dispatch.operands import is_narrow
from autocast._numerics.formats import NDArray
from autocast._variables.variable import Variable
from autocast.distribute._strategies import _default_strategy
from autocast.distribute._strategy import Strategy
from autocast.layers import _shapes
from autocast.layers._layer import Layer
from autocast.layers._types import LayerOptions
from autocast.train import (
    _data,
    _optimizers,
    _overview,
    _running,
    _skips,
    _steps,
    _targets,
    _weights_file,
)
from autocast.train._base_optimizer import BaseOptimizer
from autocast.train._loop import Loop
from autocast.train._objective import Objective
from autocast.train._optimizer import Optimizer
from autocast.train._saved_optimizer import SavedOptimizer
from autocast.train._scaled_optimizer import LossScaleOptimizer
from autocast.train.callbacks import Callback, History
from autocast.train.callbacks._base import Run
from autocast.train.losses import Loss
from autocast.train.metrics import Metric

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Path = str | os.PathLike[str]
_Verbose = Literal["auto", 0, 1, 2] | bool
_Callbacks = Iterable[Callback] | Callback | None
_Loss = str | Loss | type[Loss] | Callable[[NDArray, NDArray], npt.ArrayLike]
_Metric = _Loss | Metric | type[Metric]
_Losses = _Loss | Sequence[_Loss | None] | Mapping[str, _Loss | None] | None
_OfOutput = _Metric | Sequence[_Metric] | None
_Metrics = _OfOutput | Sequence[_OfOutput] | Mapping[str, _OfOutput]

# What to do in place of the attributes that a `train_step` written for Keras reads.
_INSTEAD = {
    "compiled_loss": "call compute_loss(x, y, y_pred, sample_weight)",
    "compiled_metrics": "call compute_loss(x, y, y_pred, sample_weight), which updates them",
    "metrics": (
        "compute_loss updates and logs the compiled metrics, so a step may return {}. Keep others "
        "in attributes, and return their results"
    ),
}


class Model(Layer):
    """A layer that can be compiled, trained and saved. A subclass writes `call`.

    It runs under the strategy in whose scope it was made, or else compiled. It takes the keywords
    of `layers.Layer`.

    Attributes
    ----------
    optimizer
        The one that was compiled, within a `LossScaleOptimizer` if one was added.
    history
        What the latest `fit` returned.
    stop_training
        A callback sets it to end `fit`.
    """

    __module__ = "autocast.train"
    _lists_children_first = True
    _rounds_outputs = False

    def __init__(self, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.optimizer: Optimizer | LossScaleOptimizer | Any = None  # It is None until `compile`.
        self.history: History | None = None
        self.stop_training = self._skipped_validation = self._has_stepped = False
        self._objective: Objective | None = None
        self._steps_per_execution = 1
        self._shuffler = _data.Shuffler()
        self._waiting: dict[str, SavedOptimizer] = {}  # what was loaded before its optimizer came
        self._loaded_from: str | None = None

    if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

        def __getattr__(self, name):
            if name in _INSTEAD and not hasattr(type(self), name):
                raise AttributeError(f"{type(self).__name__} has no {name}: {_INSTEAD[name]}")
            return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, (BaseOptimizer, *_nest.CONTAINERS)):
            _weights_file.restore_waiting(self, vars(self).get("_waiting", {}))

    def call(self, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define call(self, inputs)")

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Model, method)

    def _has_call(self) -> bool:
        return self._overrides("call") or self._overrides("__call__")

    def _require_test_step(self) -> None:
        if not (self._has_call() or self._overrides("test_step")):
            raise NotImplementedError(
                f"{type(self).__name__} must define call(self, inputs) or test_step(self, data), "
                "to be evaluated or validated"
            )

    def _build_for(self, specs: Any) -> None:
        self._build_once(specs)
        with contextlib.suppress(_shapes.NotAdapted):
            _shapes.output_specs(self, specs)  # Running the model builds the layers within.
        self._input_specs = specs

    def reset_states(self) -> None:
        """Reset each stateful layer within."""
        for _, layer in self._walk():
            if layer is not self and getattr(layer, "stateful", False):
                layer.reset_states()

    def _is_complete(self) -> bool:
        # `built` is not enough, because only a call that succeeds builds the layers within.
        return self._input_specs is not None

    def _require_built(self, purpose: str, weight: str = "") -> None:
        """With no `call`, check its layers; or given a `weight`'s path, the one that holds that."""
        if self._has_call() or not (self.layers or self.weights):
            super()._require_built(purpose)
        # A layer that the step does not call is never built.
        elif weight or not (self._has_stepped or self._loaded_from):
            for path, layer in self._members(Layer):
                if not weight or weight.startswith(f"{path}."):
                    layer._require_built(f"{purpose} (it is {type(self).__name__}.{path})")

    @property
    def layers(self) -> list[Layer]:
        """The layers that its attributes hold, without the layers within those."""
        return list({id(layer): layer for _, layer in self._members(Layer)}.values())

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        """Return one of `layers`.

        Parameters
        ----------
        name, index
            Its name or its place. Give one of them.

        Raises
        ------
        ValueError, IndexError
            If there is no layer of that name, or at that place.
        """
        if (name is None) == (index is None):
            raise ValueError("get_layer takes a name or an index: give one of them")
        named = {layer.name: layer for layer in self.layers}
        if index is None and name not in named:
            raise ValueError(f"there is no layer named {name!r}: use one of {list(named)}")
        return named[str(name)] if index is None else self.layers[index]

    def summary(self, *, print_fn: Callable[[str], object] | None = None) -> None:
        """Print each layer's output shape, policy and size. This runs the model on zeros.

        A model with no `call` shows no shapes.

        Parameters
        ----------
        print_fn
            It is called with each line, in place of `print`.

        Raises
        ------
        ValueError
            If the model is not built.
        """
        self._require_built("print a summary")

        def any_batch(spec: Any) -> Any:
            return spec and _shapes.Spec((None, *spec.shape[1:])[: len(spec.shape)], spec.dtype)

        specs = self._declared or _nest.map_leaves(any_batch, self._input_specs)
        outputs = _shapes.output_specs(self, specs) if self._has_call() else {}
        for line in _overview.lines(self, outputs):
            (print_fn or print)(line)

    # Compiling

    def _current_strategy(self) -> Strategy:
        """Return the strategy to run under, and check that all variables were made under it."""
        strategy = STRATEGY.get() or self._strategy
        owners = {f"variable {v.name!r}": v._strategy for v in self.weights}
        if strategy is None:
            strategy = next(filter(None, owners.values()), None)
        for what, owner in owners.items() if strategy else ():
            _require_made_under(strategy, what, owner)
        return strategy or _default_strategy()

    def compile(
        self,
        optimizer: str | Optimizer | LossScaleOptimizer | type[Optimizer] = "rmsprop",
        loss: _Losses = None,
        metrics: _Metrics = None,
        loss_weights: float | Sequence[float | None] | Mapping[str, float | None] | None = None,
        weighted_metrics: _Metrics = None,
        *,
        steps_per_execution: int | None = None,
    ) -> None:
        """Choose how to train.

        Parameters
        ----------
        optimizer
            An optimizer, or the name of a built-in one. If any layer computes in float16, it gets a
            loss scale.
        loss
            A `Loss`, the name of a function in `losses`, "mse", "mae", "kld" or "bce", or a
            function like `Loss.call`. For several outputs, it may be a list or a dict like them,
            and so may the next three.
        metrics, weighted_metrics
            Metrics, losses, functions, or names such as "accuracy" and "auc". Only the second kind
            get the sample weights. Both follow the loss of their output: they leave out its
            `ignore_class`, and take the outputs for logits if it does.
        loss_weights
            The factor of each output's loss.
        steps_per_execution
            Batch hooks are called, and summaries recorded, once in this many steps.

        Raises
        ------
        ValueError
            If a name is unknown, or a layer or a metric was made under another strategy.
        NotImplementedError
            If the class defines `predict_step`, `compute_loss` or `compute_metrics`, which Keras
            would call.
        """
        for name in ("predict_step", "compute_loss", "compute_metrics"):
            if getattr(type(self), name, None) is not getattr(Model, name, None):
                raise NotImplementedError(
                    f"{type(self).__name__} defines {name}, which would not be called: rename it, "
                    "and call it from a train_step, test_step or call of your own"
                )
        strategy = self._current_strategy()
        optimizer = _arguments.named("optimizer", optimizer, _optimizers.BY_NAME)
        if not isinstance(optimizer, Optimizer | LossScaleOptimizer):
            raise TypeError(
                f"expected an optimizer of autocast.train or its name, got {optimizer!r}"
            )
        steps = 1 if steps_per_execution is None else steps_per_execution
        steps = _arguments.integer("steps_per_execution", steps)
        with setting(STRATEGY, strategy._as_current):
            objective = Objective(loss, loss_weights, metrics, weighted_metrics)
        for metric in objective.given_metrics:
            if strategy._as_current or metric._strategy:
                _require_made_under(strategy, f"metric {metric.name!r}", metric._strategy)
        self.optimizer, self._objective, self._steps_per_execution = optimizer, objective, steps
        self._strategy = strategy._as_current
        self._add_loss_scale()

    def _add_loss_scale(self) -> None:
        narrow = any(layer.dtype_policy.compute_dtype == np.float16 for _, layer in self._walk())
        if narrow and isinstance(self.optimizer, Optimizer):
            scaling = self.optimizer._scaling
            is_wrapped = isinstance(scaling, LossScaleOptimizer)
            self.optimizer = scaling if is_wrapped else LossScaleOptimizer(self.optimizer)

    def _require_compiled(self) -> Objective:
        if self._objective is None:
            raise RuntimeError(
                f"{self.name!r} is not compiled: call compile(optimizer, loss) first"
            )
        return self._objective

    def _compiled(self) -> tuple[Objective, Strategy]:
        objective, strategy = self._require_compiled(), self._current_strategy()
        _require_made_under(strategy, "compiled model", self._strategy)
        self._add_loss_scale()  # Layers may have been added since `compile`.
        return objective, strategy

    @property
    def metrics_names(self) -> list[str]:
        """The names of the loss and the compiled metrics, once a batch has been seen."""
        return ["loss", *self._objective.trackers()] if self._objective else []

    # Steps

    def train_step(self, data: Any) -> dict[str, Any]:
        """Train on one batch. `fit` calls this on each replica, and a subclass may override it.

        An override takes its steps as a loop of your own would. With `value_and_grad`, pass the
        loss through `get_scaled_loss` and the gradients through `get_unscaled_gradients`. In
        float16 that takes a `LossScaleOptimizer`, which `compile` adds only to its own optimizer.

        Gradients are summed over the replicas. So use `compute_loss`, or divide the sum of the
        rows' losses by ``distribute.get_replica_context().all_reduce("sum", len(x))``, the size of
        the whole batch. That quotient is only this replica's part of the loss, so do not log it.
        Log the mean of the rows' losses, or the result of a `metrics.Mean` that was given them.

        Metrics in the model's attributes are reset before each epoch, and in a step their `result`
        is that of all replicas. Optimizers there are saved by `save_weights`. If a step is skipped,
        what an override has written to variables stays; `fit` undoes only this method's
        forward pass.

        Parameters
        ----------
        data
            The replica's share of ``x``, ``(x, y)`` or ``(x, y, sample_weight)``, as `fit` was
            given it. It may have no rows. `class_weight` arrives within `sample_weight`.

        Returns
        -------
        Logs by name, which join or replace those of `compute_loss`. An epoch's are those of its
        last step, so keep an average in a metric. A number that differs between replicas is
        averaged, weighted by their rows.

        Raises
        ------
        RuntimeError
            If the model is not compiled.
        """
        self._require_compiled()
        _steps.descend(self, *_data.unpacked(data))
        return _steps.compiled_logs(self)

    def test_step(self, data: Any) -> dict[str, Any]:
        """Measure one batch, for `evaluate` and validation. A subclass may override it.

        Its argument, its result and its errors are those of `train_step`.
        """
        _steps.measure(self, *_data.unpacked(data))
        return _steps.compiled_logs(self)

    @final
    def compute_loss(
        self, x: Nest = None, y: Nest = None, y_pred: Nest = None, sample_weight: Nest = None
    ) -> NDArray:
        """Compute the compiled loss, and add the batch to the logs and the compiled metrics.

        Call it once in a `train_step` or `test_step` of your own, on every replica.

        Parameters
        ----------
        x, y, sample_weight
            The step's `data`. `x` may be left out, unless there are several replicas and a layer
            has called `add_loss`.
        y_pred
            The outputs of the model's latest call.

        Returns
        -------
        The loss of the whole batch, with the model's `losses`, in float32 or wider. Its gradient is
        this replica's part of the whole.

        Raises
        ------
        RuntimeError
            If the model is not compiled.
        TypeError, ValueError
            If `y_pred` is missing, the model has no loss, or the targets do not match the outputs.
        """
        if y_pred is None:
            raise TypeError("compute_loss needs the outputs: call compute_loss(x, y, y_pred)")
        return _steps.whole_loss(self, x, y, sample_weight, y_pred)

    # Running

    def _all_state(self) -> list[Variable]:
        """Return what to claim for a step. An optimizer's count stands for all of its state."""
        counts = [] if self.optimizer is None else [self.optimizer._iterations]
        return [*self.weights, self._shuffler.passes, *counts]

    def _takes_one_array(self) -> bool:
        return False

    def _make_batches(self, data: _data.Batch, *args: Any) -> _data.Batches:
        is_batched = _data.is_dataset(data[0], self._takes_one_array() and data[1] is None)
        return _data.Batches(data, is_batched, *args)

    def fit(
        self,
        x: Nest = None,
        y: Nest = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: _Verbose = "auto",
        callbacks: _Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Nest = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Nest = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
        *,
        seed: int = 0,
    ) -> History:
        """Train, by calling `train_step` on each batch.

        Parameters
        ----------
        x, y, sample_weight
            Arrays with a row for each sample, in a list or a dict for several inputs or outputs.
            Or `x` alone, as an iterable of batches: ``x``, ``(x, y)`` or ``(x, y, sample_weight)``.
        batch_size
            The rows of a step, on all replicas together. It is 32 by default.
        initial_epoch, epochs
            The run covers ``range(initial_epoch, epochs)``.
        verbose
            1 or "auto" for a progress bar, 2 for a line per epoch, and 0 for nothing.
        callbacks
            They are called in order, but see `ModelCheckpoint`.
        validation_data, validation_split
            ``(x, y)``, ``(x, y, sample_weight)`` or batches to evaluate after an epoch; or else the
            share of the last rows to hold out for that. Its logs have names that start with "val_".
        shuffle, seed
            Arrays are shuffled for each pass, by `seed` and the number of passes that the model has
            made, so a run repeats. Batches are not shuffled.
        class_weight
            A factor of the sample weights for each class.
        steps_per_epoch
            With it, an epoch goes on where the last one stopped, and data that can start again
            does. Without it, endless data is read until you interrupt it.
        validation_steps, validation_batch_size
            As `steps` and `batch_size` are for `evaluate`. The second defaults to `batch_size`.
        validation_freq
            Validate once in this many epochs, or after those that it lists, counted from 1.

        Returns
        -------
        The logs of each epoch.

        Raises
        ------
        RuntimeError
            If the model is not compiled.
        ValueError
            If the data is empty, does not match the outputs, or is an iterator that would have to
            be read twice.
        FloatingPointError
            If an input overflows float16, or 100 steps in a row are skipped at the lowest loss
            scale. Also if any of the model's optimizers skips ten or more and applies none, and no
            lower scale would help.
        """
        objective, strategy = self._compiled()
        first = _arguments.integer("initial_epoch", initial_epoch, 0)
        if first:
            _weights_file.require_resumable(self, self._waiting)
        todo = range(first, _arguments.integer("epochs", epochs, 0))
        data, held_out = (x, y, sample_weight), _data.validation_of(validation_data)
        if validation_split and held_out is None:
            data, held_out = _data.split_off(data, validation_split)
        order = functools.partial(self._shuffler.order, _arguments.integer("seed", seed, 0))
        batches = self._make_batches(
            data, batch_size, steps_per_epoch, "steps_per_epoch", order if shuffle else None
        )
        batches.require(len(todo))
        batches.skip_epochs(first)
        if not isinstance(validation_freq, Collection):
            period = _arguments.integer("validation_freq", validation_freq)
            validation_freq = range(period, epochs + 1, period)
        validated = [epoch for epoch in todo if epoch + 1 in validation_freq] if held_out else []
        if held_out:
            self._require_test_step()
            size = validation_batch_size or (None if _data.is_dataset(held_out[0]) else batch_size)
            validation = self._make_batches(held_out, size, validation_steps, "validation_steps")
            validation.require(len(validated))
            lacks_targets = not _data.is_dataset(held_out[0]) and held_out[1] is None
            if y is not None and lacks_targets and not self._overrides("test_step"):
                raise ValueError("validation_data has no targets: pass (x, y)")

        def logs_of_file(path: str, is_validation: bool) -> dict[str, Any]:
            if is_validation:
                validation.require(2)
                return _running.logs_of_file(self, path, validation)
            unshuffled = self._make_batches(data, batch_size, steps_per_epoch, "steps_per_epoch")
            unshuffled.require(2)
            return _running.logs_of_file(self, path, unshuffled)

        loop = Loop(self, strategy, callbacks, verbose, epochs=epochs, steps=batches.steps)
        self.history, self.stop_training, logs = History(), False, {}
        loop.callbacks.append(self.history)
        skips = _skips.Skips(self, loop)
        with _running.own_objective(self, objective) as objective, loop:
            steps = _steps.Steps(self, loop.run, objective, "train_step", class_weight)
            step = functools.partial(skips.watch, steps.train)
            _weights_file.restore_waiting(self, self._waiting)
            may_validate = bool(validated) or loop.has_users_callbacks
            run = Run(first, may_validate, objective, loop.callbacks, logs_of_file, skips.active)
            for callback in loop.callbacks:
                callback._begin_fit(run)
            self._waiting = {}
            loop.call("train_begin", {})
            for epoch in todo:
                steps.reset()
                loop.call("epoch_begin", epoch, {})
                per_execution = self._steps_per_execution
                if not loop.epoch("train", batches.epoch(True), step, steps.logs, per_execution):
                    break
                _running.share_statistics(self)
                skips.end_epoch((logs := steps.logs()).get("loss", 0))
                self._skipped_validation = bool(validated) and epoch not in validated
                if epoch in validated:
                    results = _running.run_test(self, loop, objective, validation)
                    logs |= {f"val_{name}": value for name, value in results.items()}
                loop.call("epoch_end", epoch, logs)
                self._skipped_validation = False
                getattr(x, "on_epoch_end", lambda: None)()
                if self.stop_training or batches.is_exhausted:
                    break
            loop.call("train_end", logs)
        skips.require_progress()
        return self.history

    @overload
    def evaluate(
        self,
        x: Nest = ...,
        y: Nest = ...,
        batch_size: int | None = ...,
        verbose: _Verbose = ...,
        sample_weight: Nest = ...,
        steps: int | None = ...,
        callbacks: _Callbacks = ...,
        *,
        return_dict: Literal[True],
    ) -> dict[str, Any]: ...
    @overload
    def evaluate(
        self,
        x: Nest = ...,
        y: Nest = ...,
        batch_size: int | None = ...,
        verbose: _Verbose = ...,
        sample_weight: Nest = ...,
        steps: int | None = ...,
        callbacks: _Callbacks = ...,
        *,
        return_dict: bool = ...,
    ) -> Any: ...
    def evaluate(
        self,
        x: Nest = None,
        y: Nest = None,
        batch_size: int | None = None,
        verbose: _Verbose = "auto",
        sample_weight: Nest = None,
        steps: int | None = None,
        callbacks: _Callbacks = None,
        *,
        return_dict: bool = False,
    ) -> Any:
        """Measure the loss and the metrics, by calling `test_step` on each batch.

        Parameters
        ----------
        x, y, batch_size, verbose, sample_weight, callbacks
            As for `fit`.
        steps
            How many batches to read. With arrays and no `batch_size`, all the rows are divided
            among that many.
        return_dict
            Return the logs by name.

        Returns
        -------
        The loss; or with metrics, a list of it and them; or the dict.

        Raises
        ------
        RuntimeError, ValueError
            As `fit` does.
        """
        objective, strategy = self._compiled()
        self._require_test_step()
        batches = self._make_batches((x, y, sample_weight), batch_size, steps)
        batches.require(1)
        loop = Loop(self, strategy, callbacks, verbose, epochs=1, steps=batches.steps)
        with _running.own_objective(self, objective) as own, loop:
            logs = _running.run_test(self, loop, own, batches)
        values = list(logs.values())
        return logs if return_dict else values[0] if len(values) == 1 else values

    def predict(
        self,
        x: Nest,
        batch_size: int | None = None,
        verbose: _Verbose = "auto",
        steps: int | None = None,
        callbacks: _Callbacks = None,
    ) -> Nest:
        """Compute the outputs, batch by batch. The model need not be compiled.

        Parameters
        ----------
        x, batch_size, verbose, steps, callbacks
            As for `evaluate`.

        Returns
        -------
        The outputs for all rows, with narrow ones in float32. A final softmax or sigmoid is not
        rounded at all, so that close scores keep their order.

        Raises
        ------
        ValueError
            If an iterable gives no batches.
        """
        strategy = self._current_strategy()
        batches = self._make_batches((x, None, None), batch_size, steps)
        parts: list[Any] = []

        def on_share(x: Any, *_: Any) -> Any:
            return _nest.map_leaves(
                lambda y: _targets.predictions(y) if is_narrow(y) else y, self(x, training=False)
            )

        def step(batch: _data.Batch) -> None:
            outputs = loop.run(on_share, batch)
            # The outputs are copied because they may view a buffer that the next batch reuses.
            parts.append(_nest.map_leaves(np.copy, strategy.gather(outputs, 0)))

        def latest() -> dict[str, Any]:
            return {"outputs": parts[-1]}

        with Loop(self, strategy, callbacks, verbose, epochs=1, steps=batches.steps) as loop:
            loop.call("predict_begin", {})
            _running.read_only_epoch(self, loop, "predict", batches, step, latest)
            loop.call("predict_end", {})
        joined = map(np.concatenate, zip(*map(_nest.leaves, parts), strict=True))
        return _nest.map_leaves(lambda _: next(joined), parts[0])

    # Files

    def save_weights(self, filepath: _Path, *, include_optimizer: bool = False) -> None:
        """Write the masters to a safetensors file, whatever its suffix.

        Parameters
        ----------
        include_optimizer
            Also write what resuming needs: each optimizer's state, rate and loss scale, the counts
            of `ReduceLROnPlateau` and `EarlyStopping`, and the random state of layers and of
            shuffling. An "on_read" variable is saved as its aggregate over the replicas, so sums
            of gradients that are under way on several resume only up to rounding.

        Raises
        ------
        ValueError
            If the model is not built, and `fit` has taken no step.
        RuntimeError
            With `include_optimizer`, if it is not compiled.
        OSError
            If the write fails. An earlier file is then left whole.
        """
        # A step of the model's own may call its layers, and never the model itself.
        is_built = self.layers and all(layer._is_complete() for layer in self.layers)
        is_ready = self._has_stepped or (is_built and self._overrides("train_step"))
        if not (is_ready or any(layer._tables() for _, layer in self._walk())):
            self._require_built("save its weights")
        strategy = self._compiled()[1] if include_optimizer else self._current_strategy()
        _weights_file.restore_waiting(self, self._waiting)  # A list or a dict may have gained one.
        with setting(STRATEGY, strategy._as_current):
            _weights_file.write(self, filepath, include_optimizer)

    def load_weights(self, filepath: _Path, *, include_optimizer: bool | None = None) -> None:
        """Read a file of `save_weights`, from any policy or strategy: all of it, or nothing.

        A compiled model's optimizer gets the file's state and rate, though a new schedule stays.
        If the model is not compiled, the state waits for the first optimizer of its kind. That one
        gets the file's rate too, unless it has another than the saved run began with. An optimizer
        of another kind then starts afresh, and is a ValueError in a `fit` with `initial_epoch`.
        The same holds for each optimizer in the model's attributes.

        Layers with weights must be built first. In a model with no `call`, build each of them.

        Parameters
        ----------
        include_optimizer
            Whether to restore the training state. By default it is, if the file has it.

        Raises
        ------
        ValueError
            If the model is not built, or the file is damaged or of another model. Also if the
            state is asked for but missing, or is of another kind of optimizer than the model's.
        """
        path = _arguments.path("filepath", filepath)
        self._add_loss_scale()
        self._waiting = _weights_file.read(self, path, include_optimizer)
        self._loaded_from = os.path.realpath(file_at(path))


def _require_made_under(strategy: Strategy, what: str, owner: Any) -> None:
    if owner is not strategy._as_current:
        place = "outside any strategy's scope" if owner is None else f"in the scope of {owner!r}"
        raise ValueError(
            f"the {what} was made {place}, but the model runs under {strategy!r}: make the layers, "
            "the model and its metrics inside one `with strategy.scope():`"
        )
