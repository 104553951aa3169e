"""Metrics, which add up over batches and over replicas. Totals are float64, results float32."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._autodiff.traced import values_of
from autocast._context import STRATEGY, TRACER, setting
from autocast._numerics.formats import FLOAT64, NDArray, as_dtype, public_dtype
from autocast._variables.scope import CASTING_OFF
from autocast._variables.variable import Variable
from autocast.layers import activations, initializers
from autocast.layers._precision import in_dtype
from autocast.train import losses
from autocast.train._targets import for_custom, labelled, paired, per_sample, spread, weighted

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


def _ratio(top: Any, bottom: Any) -> Any:
    return top / np.where(bottom == 0, np.inf, bottom)


class Metric:
    """A subclass makes its state with `add_weight`, and writes `update_state` and `result`.

    Make it in the scope of the strategy that it is to be used under.
    """

    _rises: bool | None = None  # whether the value rises as the model improves, if that is known

    def __init__(self, name: str | None = None) -> None:
        self.name = _arguments.label("name", name or _arguments.snake_case(type(self).__name__))
        self._strategy = STRATEGY.get()
        self._state: list[tuple[Variable, NDArray]] = []

    def add_weight(
        self, name: str, shape: Sequence[int] = (), initializer: Any = "zeros", dtype: Any = None
    ) -> Variable:
        """Make a variable that each replica adds to, and that reads as their sum."""
        dtype = FLOAT64 if dtype is None else public_dtype(as_dtype(dtype))
        first = initializers._get(initializer)(shape, dtype)
        variable = Variable(
            np.zeros_like(first),
            dtype=dtype,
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
        """Add a batch. `fit` passes ``y_true`` and ``y_pred``, and any ``sample_weight``."""
        raise NotImplementedError(f"{type(self).__name__} must define update_state")

    def result(self) -> Any:
        """Return the value for all batches since the last `reset_state`."""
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Update, and return the result so far."""
        self.update_state(*args, **kwargs)
        return self.result()


class _Total(Metric):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        # The first item sums the values, and the second sums their weights.
        self._totals = self.add_weight("totals", (2,))

    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        with setting(TRACER, None):
            values, weights = in_dtype(values_of(values), FLOAT64), values_of(sample_weight)
            terms = (weighted(x, weights).sum() for x in (values, np.ones(values.shape)))
            self._totals.assign_add([*terms])


class Mean(_Total):
    """The weighted mean of the values given, or 0 before there are any."""

    def result(self) -> np.float32:
        return np.float32(_ratio(*self._totals.numpy()))


class Sum(_Total):
    """The weighted sum of the values given."""

    def result(self) -> np.float32:
        return np.float32(self._totals.numpy()[0])


class MeanMetricWrapper(Mean):
    """The mean of ``fn(y_true, y_pred, **options)``, which gives a value for each sample."""

    def __init__(self, fn: Callable[..., Any], name: str | None = None, **options: Any) -> None:
        super().__init__(name or getattr(fn, "__name__", None))
        self._function, self._options = fn, options
        self._rises = next((rises for known, rises in _RISES if fn is known), None)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        with setting(TRACER, None), CASTING_OFF:
            y_true, y_pred = for_custom(y_true, y_pred)
            values = self._function(values_of(y_true), values_of(y_pred), **self._options)
        super().update_state(per_sample(values, y_pred, sample_weight), sample_weight)


class _MeanLoss(Mean):
    _rises = False


class _LossMetric(_MeanLoss):
    def __init__(self, loss: losses.Loss) -> None:
        super().__init__(loss.name)
        self._loss = loss

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        values = per_sample(self._loss.call(y_true, y_pred), y_pred, sample_weight)
        if (counted := self._loss._counted(y_true)) is not None:
            sample_weight = weighted(spread(counted, values.shape).astype(float), sample_weight)
        super().update_state(values, sample_weight)


def _equal(y_true: Any, y_pred: Any) -> Any:
    return np.equal(*paired(y_true, y_pred))


def _binary_hits(y_true: Any, y_pred: Any, threshold: float = 0.5) -> Any:
    y_true, y_pred = paired(y_true, y_pred)
    return np.mean((y_true == (y_pred > threshold)) & ~np.isnan(y_pred), -1)


def _sparse_hits(y_true: Any, y_pred: Any, k: int | None = None) -> Any:
    """A label that is no class, such as one that a loss ignores, is a miss."""
    labels, y_pred = labelled(y_true, y_pred, ignored=...)
    sound = (labels >= 0) & (labels < y_pred.shape[-1]) & ~np.isnan(y_pred).any(-1)
    if k is None:
        return sound & (y_pred.argmax(-1) == labels)
    own = np.take_along_axis(y_pred, (labels * sound)[..., None], -1)
    return sound & ((y_pred > own).sum(-1) < k)


def _categorical_hits(y_true: Any, y_pred: Any, k: int | None = None) -> Any:
    y_true, y_pred = paired(y_true, y_pred)
    return _sparse_hits(y_true.argmax(-1), y_pred, k)


def _any_hits(y_true: Any, y_pred: Any, threshold: float) -> Any:
    """What "accuracy" means to `compile`, which depends on the shapes."""
    if y_pred.shape[-1] == 1:
        return _binary_hits(y_true, y_pred, threshold)
    return (_categorical_hits if y_true.shape == y_pred.shape else _sparse_hits)(y_true, y_pred)


class _Preset(MeanMetricWrapper):
    _preset: Callable[..., Any]

    def __init__(self, name: str | None = None) -> None:
        super().__init__(type(self)._preset, name or _arguments.snake_case(type(self).__name__))


class Accuracy(_Preset):
    """How often predictions equal their targets."""

    _preset = _equal


class CategoricalAccuracy(_Preset):
    """How often the highest score is at the class of a one-hot target."""

    _preset = _categorical_hits


class SparseCategoricalAccuracy(_Preset):
    """How often the highest score is at the class that the target numbers."""

    _preset = _sparse_hits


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
    """How often ``y_pred > threshold`` equals the target."""

    _preset = _binary_hits

    def __init__(self, name: str | None = None, *, threshold: float = 0.5) -> None:
        super().__init__(name)
        self._options = {"threshold": _arguments.number("threshold", threshold)}


class TopKCategoricalAccuracy(_Preset):
    """How often the class of a one-hot target is among the `k` highest scores."""

    _preset = _categorical_hits

    def __init__(self, k: int = 5, name: str | None = None) -> None:
        super().__init__(name)
        self._options = {"k": _arguments.integer("k", k)}


class SparseTopKCategoricalAccuracy(TopKCategoricalAccuracy):
    """As `TopKCategoricalAccuracy`, for targets that number their classes."""

    _preset = _sparse_hits


class _Confusion(Metric):
    """Weighs the negative and the positive samples by how many thresholds their score exceeds."""

    _rises = True

    def __init__(self, thresholds: NDArray, name: str | None) -> None:
        super().__init__(name)
        self._thresholds = thresholds
        self._bins = self.add_weight("bins", (2, len(thresholds) + 1))

    def _scores(self, y_pred: NDArray) -> NDArray:
        return y_pred

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        with setting(TRACER, None), CASTING_OFF:
            y_true, y_pred = paired(*values_of([y_true, y_pred]))
        weights = spread(1.0 if sample_weight is None else sample_weight, y_true.shape)
        scores = self._scores(y_pred)
        places = np.searchsorted(self._thresholds.astype(scores.dtype), scores)
        places = places * ~np.isnan(scores) + (y_true != 0) * self._bins.shape[1]
        totals = np.bincount(places.ravel(), in_dtype(weights, FLOAT64).ravel(), self._bins.size)
        self._bins.assign_add(totals.reshape(self._bins.shape))

    def _above(self) -> NDArray:
        """Return the weight of negatives and of positives: in all, and above each threshold."""
        return np.cumsum(self._bins.numpy()[:, ::-1], 1)[:, ::-1]


class _AtThreshold(_Confusion):
    def __init__(self, thresholds: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(np.array([_arguments.number("thresholds", thresholds)]), name)


class Precision(_AtThreshold):
    """The share of the scores above `thresholds`, a single number, whose targets are true."""

    def result(self) -> np.float32:
        (_, false), (_, true) = self._above()
        return np.float32(_ratio(true, true + false))


class Recall(_AtThreshold):
    """The share of the true targets whose scores are above `thresholds`."""

    def result(self) -> np.float32:
        positives, found = self._above()[1]
        return np.float32(_ratio(found, positives))


class AUC(_Confusion):
    """The area under the ROC curve, by trapezoids between evenly spaced thresholds."""

    def __init__(
        self, num_thresholds: int = 200, *, from_logits: bool = False, name: str | None = None
    ) -> None:
        count = _arguments.integer("num_thresholds", num_thresholds, 2)
        super().__init__(np.linspace(0, 1, count)[1:-1], name)
        self._from_logits = from_logits

    def _scores(self, y_pred: NDArray) -> NDArray:
        if self._from_logits:
            return activations.sigmoid(y_pred)  # type: ignore[no-any-return]
        return losses._probabilities(y_pred, 1)  # type: ignore[no-any-return]

    def result(self) -> np.float32:
        false, true = (np.append(_ratio(row, row[0]), 0) for row in self._above())
        return np.float32(np.sum(-np.diff(false) * (true[:-1] + true[1:]) / 2))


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
    *((x, True) for x in (_equal, _binary_hits, _sparse_hits, _categorical_hits, _any_hits)),
    (_cosine, True),
]


def _get(identifier: Any, loss: losses.Loss | None) -> Metric:
    """Return the metric that `compile` means, beside an output's `loss`."""
    name = identifier if isinstance(identifier, str) else None
    from_logits = getattr(loss, "_options", {}).get("from_logits", False)
    if name in ("accuracy", "acc"):
        function = getattr(loss, "_function", None)
        hits = _binary_hits if function is losses.binary_crossentropy else _any_hits
        return MeanMetricWrapper(hits, name, threshold=0.0 if from_logits else 0.5)
    found = _arguments.function("metric", identifier, _BY_NAME)
    if isinstance(found, Metric):
        if name and name.islower():
            found.name = name
        return found
    if isinstance(found, losses.Loss):
        return _LossMetric(found)
    return MeanMetricWrapper(found, name)
