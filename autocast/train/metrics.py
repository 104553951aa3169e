"""Metrics, which add up over batches and over replicas. Totals are float64, results float32.

Each takes a `name` as `Metric` does, and checks the shapes of its targets as the losses do.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from autocast import _arguments, _nest
from autocast._autodiff.traced import values_of
from autocast._context import STRATEGY, TRACER, context_variable, errstate, setting
from autocast._numerics.formats import FLOAT64, NDArray, as_dtype, public_dtype
from autocast._variables.scope import CASTING_OFF
from autocast._variables.variable import Variable
from autocast.distribute._replica import REPLICA
from autocast.distribute._strategies import get_strategy
from autocast.layers import activations, initializers
from autocast.layers._notes import mask_of, notes_of
from autocast.layers._precision import as_value, in_dtype, widened
from autocast.train import _hits, _ranking, _single_value, losses
from autocast.train._targets import (
    activation_for,
    logits_of,
    over_samples,
    paired,
    predictions,
    probabilities,
    spread,
    targets_for,
    untraced,
    weighted,
)

__all__ = [
    "AUC",
    "Accuracy",
    "BinaryAccuracy",
    "CategoricalAccuracy",
    "Mean",
    "MeanAbsoluteError",
    "MeanMetricWrapper",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Recall",
    "RootMeanSquaredError",
    "SparseCategoricalAccuracy",
    "SparseTopKCategoricalAccuracy",
    "Sum",
    "TopKCategoricalAccuracy",
]


# It is set in a model's own step, whose logs must be those of all replicas.
_IN_OWN_STEP = context_variable("in_own_step", False)


def _of_all_replicas(result: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(result)
    def method(*args: Any, **kwargs: Any) -> Any:
        if (replica := REPLICA.get()) is None or not _IN_OWN_STEP.get():
            return result(*args, **kwargs)
        return replica._rendezvous("a metric's result", None, lambda _: result(*args, **kwargs))

    return method


def _ratio(top: Any, bottom: Any) -> Any:
    return top / np.where(bottom == 0, np.inf, bottom)


def _threshold(name: str, value: float | None) -> float | None:
    return None if value is None else _arguments.number(name, value)


class Metric:
    """The base class of metrics. A subclass writes `update_state` and `result`.

    It makes its state with `add_weight`. Make a metric in the scope of the strategy that it is to
    be used under.

    Parameters
    ----------
    name
        Its name in the logs. By default it is the class's, in snake case.
    """

    _rises: bool | None = None  # whether the value rises as the model improves, if that is known

    def __init__(self, name: str | None = None) -> None:
        self.name = _arguments.label("name", name or _arguments.snake_case(type(self).__name__))
        self._strategy = STRATEGY.get()
        self._state: list[tuple[Variable, NDArray]] = []

    def add_weight(
        self,
        name: str,
        shape: Sequence[int] = (),
        initializer: str | Callable[..., npt.ArrayLike] = "zeros",
        dtype: npt.DTypeLike | None = None,
    ) -> Variable:
        """Make a variable that each replica adds to, and that reads as their sum.

        Parameters
        ----------
        initializer
            The name of an initializer, or a function of the shape and the dtype. `reset_state`
            brings its values back.
        dtype
            float64 by default.

        Returns
        -------
        The variable, which is now among `variables`.
        """
        chosen = FLOAT64 if dtype is None else public_dtype(as_dtype(dtype))
        first = initializers._get(initializer)(shape, chosen)
        variable = Variable(
            np.zeros_like(first),
            dtype=chosen,
            name=f"{self.name}.{name}",
            synchronization="on_read",
            aggregation="sum",
        )
        self._state.append((variable.assign(first), first))
        return variable

    @property
    def variables(self) -> list[Variable]:
        """Its own variables, and those of the metrics in its attributes."""
        return [v for v, _ in self._state] + [v for part in self._parts() for v in part.variables]

    @property
    def _higher_is_better(self) -> bool | None:
        """None if that is not known, as for a subclass that computes something of its own."""
        methods = (type(self).update_state, type(self).result)
        return self._rises if all(x.__module__ == __name__ for x in methods) else None

    def _parts(self) -> list["Metric"]:
        return [x for x in _nest.leaves(vars(self)) if isinstance(x, Metric)]

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Add a batch.

        Parameters
        ----------
        *args, **kwargs
            `y_true`, `y_pred` and an optional `sample_weight`, with a weight for each sample or
            each step of a sequence. `Mean` and `Sum` take `values` in place of the first two.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update_state")

    def result(self) -> Any:
        """Return the value for all batches since the last `reset_state`.

        A subclass may also return an array, or a dict of logs. In `Strategy.run` it is one
        replica's own, but in a model's `train_step` or `test_step` it is that of all replicas, so
        all must ask for it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define result")

    def reset_state(self) -> None:
        """Give the `variables` their first values again, as `fit` does before each epoch."""
        for variable, first in self._state:
            variable.assign(first)
        for part in self._parts():
            part.reset_state()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "reset_states" in vars(cls):
            raise TypeError(f"{cls.__name__}.reset_states would not be called: name it reset_state")
        if inspect.isfunction(result := vars(cls).get("result")):
            cls.result = _of_all_replicas(result)  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Update, and return the result so far."""
        self.update_state(*args, **kwargs)
        return self.result()


class _Total(Metric):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        # The first item sums the values, and the second sums their weights.
        self._totals = self.add_weight("totals", (2,))

    def update_state(
        self, values: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> None:
        with setting(TRACER, None):
            wide, weights = in_dtype(values_of(values), FLOAT64), values_of(sample_weight)
            terms = (weighted(x, weights).sum() for x in (wide, np.ones(wide.shape)))
            self._totals.assign_add([*terms])


class Mean(_Total):
    """The weighted mean of the values given, or 0 before there are any."""

    def result(self) -> np.float32:
        return np.float32(_ratio(*self._totals.numpy()))


class Sum(_Total):
    """The weighted sum of the values given."""

    def result(self) -> np.float32:
        return np.float32(self._totals.numpy()[0])


class _Measured(NamedTuple):
    values: Any
    weights: Any
    is_single: bool  # whether the function gave one number for all samples


class MeanMetricWrapper(Mean):
    """The mean of a function's values.

    Parameters
    ----------
    fn
        It is called as ``fn(y_true, y_pred, **options)``, and returns what `Loss.call` does.
    name
        By default it is the function's.
    """

    def __init__(
        self, fn: Callable[..., npt.ArrayLike], name: str | None = None, **options: Any
    ) -> None:
        super().__init__(name or getattr(fn, "__name__", None))
        self._function, self._options = fn, options
        self._rises = next((rises for known, rises in _RISES if fn is known), None)

    def _values(self, y_true: Any, y_pred: Any) -> Any:
        return as_value(self._function(y_true, y_pred, **self._options))

    def _measure(self, y_true: Any, y_pred: Any, weights: Any) -> _Measured:
        """Return what `update_state` would add to the mean."""
        with setting(TRACER, None), CASTING_OFF:
            y_pred, weights = predictions(untraced(y_pred)), values_of(weights)
            y_true = targets_for(values_of(y_true), y_pred)
            values = self._values(y_true, y_pred)
            if values.ndim == 0:
                (weights,) = over_samples(y_pred, weights)
                counted = weights != 0
                total = _single_value.common_weight(self.name, weights, counted) * counted.sum()
                args = (self.name, self._values, y_true, y_pred, values, counted)
                return _Measured(_single_value.of_counted(*args), total, True)
        if notes_of(y_pred).get("counted") is not None and mask_of(y_pred) is None:
            # A function that gives a value for a whole row sees for itself which labels to ignore.
            steps = tuple(range(values.ndim, np.ndim(weights)))
            weights = np.max(weights, steps, initial=0) if steps else weights
        return _Measured(values, weights, False)

    def update_state(  # type: ignore[override]
        self,
        y_true: npt.ArrayLike,
        y_pred: npt.ArrayLike,
        sample_weight: npt.ArrayLike | None = None,
    ) -> None:
        super().update_state(*self._measure(y_true, y_pred, sample_weight)[:2])


class _MeanLoss(Mean):
    _rises = False


class _LossMetric(MeanMetricWrapper):
    def __init__(self, loss: losses.Loss) -> None:
        super().__init__(loss._values, loss.name)
        self._loss, self._rises = loss, False

    def _measure(self, y_true: Any, y_pred: Any, weights: Any) -> _Measured:
        if (counted := self._loss._counted(y_true)) is not None:
            weights = weighted(*over_samples(y_pred, widened(counted), weights))
        return super()._measure(y_true, y_pred, weights)


class _Preset(MeanMetricWrapper):
    _preset: Callable[..., Any]

    def __init__(self, name: str | None = None) -> None:
        super().__init__(type(self)._preset, name or _arguments.snake_case(type(self).__name__))


class Accuracy(_Preset):
    """How often predictions equal their targets."""

    _preset = _hits.equal


class CategoricalAccuracy(_Preset):
    """How often the highest score is at the class of a one-hot target."""

    _preset = _hits.categorical


class SparseCategoricalAccuracy(_Preset):
    """How often the highest score is at the class that the target numbers."""

    _preset = _hits.sparse


class MeanAbsoluteError(_Preset):
    """The mean of ``abs(y_pred - y_true)``."""

    _preset = losses.mean_absolute_error


class MeanSquaredError(_Preset):
    """The mean of ``(y_pred - y_true)**2``."""

    _preset = losses.mean_squared_error


class RootMeanSquaredError(MeanSquaredError):
    """The square root of `MeanSquaredError`, taken over all batches together."""

    def result(self) -> np.float32:
        return np.float32(np.sqrt(super().result()))


class BinaryAccuracy(_Preset):
    """How often ``y_pred > threshold`` equals the target.

    Parameters
    ----------
    threshold
        It is compared with the outputs as they are. By default it is 0.5, or 0 beside a compiled
        loss that takes logits, as `Hinge` does.
    """

    _preset = _hits.binary

    def __init__(self, name: str | None = None, *, threshold: float | None = None) -> None:
        super().__init__(name)
        self._options = {"threshold": _threshold("threshold", threshold)}


class TopKCategoricalAccuracy(_Preset):
    """How often the class of a one-hot target is among the highest scores.

    Classes that tie share the places that they take, here and in the other accuracies. A model that
    gives 100 classes one score has a top-5 accuracy of 0.05.

    Parameters
    ----------
    k
        How many of the highest scores count.
    """

    _preset = _hits.categorical

    def __init__(self, k: int = 5, name: str | None = None) -> None:
        super().__init__(name)
        self._options = {"k": _arguments.integer("k", k)}


class SparseTopKCategoricalAccuracy(TopKCategoricalAccuracy):
    """As `TopKCategoricalAccuracy`, for targets that number their classes."""

    _preset = _hits.sparse


def _binary_samples(
    score: Callable[[Any], Any], y_true: Any, y_pred: Any, weights: Any
) -> tuple[NDArray, NDArray, NDArray]:
    """Return three vectors: which targets are true, ``score(y_pred)``, and the weights."""
    with setting(TRACER, None), CASTING_OFF:
        y_true, scores = paired(values_of(y_true), score(predictions(untraced(y_pred))))
        weights = spread(1.0 if weights is None else values_of(weights), y_true.shape)
        return y_true.ravel() > 0, scores.ravel(), in_dtype(weights, FLOAT64).ravel()


class _Confusion(Metric):
    _rises = True

    def __init__(self, thresholds: float | None = None, *, name: str | None = None) -> None:
        super().__init__(name)
        self._threshold = _threshold("thresholds", thresholds)
        # The weights of true negatives, false positives, false negatives and true positives.
        self._counts = self.add_weight("counts", (4,))

    def update_state(
        self,
        y_true: npt.ArrayLike,
        y_pred: npt.ArrayLike,
        sample_weight: npt.ArrayLike | None = None,
    ) -> None:
        truths, guesses, weights = _binary_samples(
            lambda y: _hits.guesses(y, self._threshold), y_true, y_pred, sample_weight
        )
        self._counts.assign_add(np.bincount(2 * truths + (guesses > 0), weights, 4))


class Precision(_Confusion):
    """The share of the scores above a threshold whose targets are true.

    Parameters
    ----------
    thresholds
        A single number, as `BinaryAccuracy`'s `threshold` is.
    """

    def result(self) -> np.float32:
        _, false, _, true = self._counts.numpy()
        return np.float32(_ratio(true, true + false))


class Recall(_Confusion):
    """The share of the true targets whose scores are above `thresholds`, as in `Precision`."""

    def result(self) -> np.float32:
        *_, missed, found = self._counts.numpy()
        return np.float32(_ratio(found, found + missed))


class AUC(Metric):
    """The area under the ROC curve. A score of NaN counts as the worst.

    It uses only the order of the scores, so they may be tiny or crowd anywhere.

    Parameters
    ----------
    num_thresholds
        The area is exact for up to twice this many different scores on each replica. With more, it
        keeps this many quantiles, and its error is below about ``1 / num_thresholds``.
    from_logits
        The scores are logits. It is not needed beside a compiled loss that takes logits.
    """

    _rises = True

    def __init__(
        self, num_thresholds: int = 2048, *, from_logits: bool = False, name: str | None = None
    ) -> None:
        super().__init__(name)
        room = 2 * _arguments.integer("num_thresholds", num_thresholds, 2)
        self._tables = self.add_weight("tables", (get_strategy().num_replicas_in_sync, 3, room))
        self._from_logits = from_logits

    def _log_odds(self, y_pred: Any) -> Any:
        """Put logits and probabilities on one scale, on which no two scores become one."""
        if (logits := logits_of(y_pred, activations.sigmoid)) is not None:
            return logits
        activation = activation_for(y_pred)
        if activation is activations.sigmoid or (self._from_logits and activation is None):
            return y_pred
        p = np.clip(probabilities(y_pred, 1), 0, 1).astype(FLOAT64)
        with errstate(divide="ignore"):
            return np.log(p) - np.log1p(-p)

    def update_state(
        self,
        y_true: npt.ArrayLike,
        y_pred: npt.ArrayLike,
        sample_weight: npt.ArrayLike | None = None,
    ) -> None:
        _ranking.add(self._tables, *_binary_samples(self._log_odds, y_true, y_pred, sample_weight))

    def result(self) -> np.float32:
        return np.float32(_ranking.area(self._tables.numpy()))


_BY_NAME: dict[str, Callable[..., Any]] = losses._BY_NAME | {
    _arguments.snake_case(name): globals()[name]
    for name in __all__
    if name not in ("Metric", "Mean", "Sum", "MeanMetricWrapper")
}


def _cosine(y_true: Any, y_pred: Any) -> Any:
    return -losses.cosine_similarity(y_true, y_pred)


_BY_NAME["cosine_similarity"] = _cosine  # The loss is negated, but for a metric higher is better.
_RISES = [
    *((loss, False) for loss in losses._BY_NAME.values()),
    *(
        (x, True)
        for x in (_hits.equal, _hits.binary, _hits.sparse, _hits.categorical, _hits.by_shapes)
    ),
    (_cosine, True),
]


def _get(identifier: Any, loss: losses.Loss | None) -> Metric:
    """Return the metric that `compile` means, beside an output's `loss`."""
    name = identifier if isinstance(identifier, str) else None
    if name in ("accuracy", "acc"):
        if getattr(loss, "_function", None) is losses.binary_crossentropy:
            return MeanMetricWrapper(_hits.binary, name)
        axis = getattr(loss, "_options", {}).get("axis", -1)
        return MeanMetricWrapper(_hits.by_shapes, name, axis=axis)
    found = _arguments.function("metric", identifier, _BY_NAME)
    if isinstance(found, Metric):
        if name and name.islower():
            found.name = name
        return found
    if isinstance(found, losses.Loss):
        return _LossMetric(found)
    return MeanMetricWrapper(found, name)
