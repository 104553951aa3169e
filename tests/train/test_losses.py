"""Losses and metrics, against scikit-learn and SciPy."""

import functools
import itertools

import numpy as np
import pytest
import scipy.special as sp
from finite_differences import check_gradients
from sklearn import metrics as sk
from sklearn.metrics.pairwise import paired_cosine_distances
from support import F16, F32, assert_same, in_threads, scope

import autocast
from autocast import cast, layers
from autocast.train import losses, metrics

rng = np.random.default_rng(0)
LOGITS, TARGETS = rng.normal(size=(2, 40, 4)) * 2
LABELS, WEIGHTS = rng.integers(0, 4, 40), rng.uniform(0, 2, 40)
ONE_HOT, P = np.eye(4)[LABELS], sp.softmax(LOGITS, -1)
TRUTHS, SCORES = LABELS % 2, sp.expit(LOGITS[:, :1])
W = {"sample_weight": WEIGHTS}
SMOOTH = ONE_HOT * 0.8 + 0.05


def mean(values):
    return np.average(values, weights=WEIGHTS)


LOSSES = [
    (losses.MeanSquaredError(), TARGETS, LOGITS, sk.mean_squared_error(TARGETS, LOGITS, **W)),
    (losses.MeanAbsoluteError(), TARGETS, LOGITS, sk.mean_absolute_error(TARGETS, LOGITS, **W)),
    (losses.Huber(2), TARGETS, LOGITS, mean(sp.huber(2, TARGETS - LOGITS).mean(1))),
    (losses.Hinge(), TRUTHS, LOGITS[:, :1], sk.hinge_loss(TRUTHS, LOGITS[:, 0], **W)),
    (losses.KLDivergence(), SMOOTH, P, mean(sp.rel_entr(SMOOTH, P).sum(1))),
    (
        losses.CosineSimilarity(),
        TARGETS,
        LOGITS,
        mean(paired_cosine_distances(TARGETS, LOGITS) - 1),
    ),
    (losses.BinaryCrossentropy(), TRUTHS, SCORES, sk.log_loss(TRUTHS, SCORES, **W)),
    (losses.BinaryCrossentropy(True), TRUTHS, LOGITS[:, :1], sk.log_loss(TRUTHS, SCORES, **W)),
    (losses.CategoricalCrossentropy(), ONE_HOT, P, sk.log_loss(LABELS, P, **W)),
    (losses.CategoricalCrossentropy(True, 0.2), ONE_HOT, LOGITS, mean(-sp.xlogy(SMOOTH, P).sum(1))),
    (losses.SparseCategoricalCrossentropy(), LABELS[:, None], P, sk.log_loss(LABELS, P, **W)),
    (losses.SparseCategoricalCrossentropy(True), LABELS, LOGITS, sk.log_loss(LABELS, P, **W)),
]


@pytest.mark.parametrize(("loss", "y_true", "y_pred", "expected"), LOSSES)
def test_loss(loss, y_true, y_pred, expected):
    assert loss(y_true, y_pred, WEIGHTS) == pytest.approx(expected * WEIGHTS.mean(), rel=1e-5)
    check_gradients(lambda y: loss(y_true, y, WEIGHTS), y_pred)
    with scope(F16):
        found = loss(y_true, narrow := cast(y_pred, F16))
    assert found.dtype == F32
    assert_same(found, loss(y_true, narrow.astype(F32)))


def test_every_loss_has_a_case():
    classes = {name for name in losses.__all__ if not name.islower()} - {"Loss"}
    assert classes == {type(case[0]).__name__ for case in LOSSES}


def test_reductions_and_ignored_labels():
    y_true, y_pred = [[0], [0]], cast(np.array([[300.0], [2]]), F16)
    assert losses.MeanSquaredError("none")(y_true, y_pred).tolist() == [90_000, 4]
    assert losses.MeanSquaredError("SUM")(y_true, y_pred, 0.5) == 45_002
    loss = losses.SparseCategoricalCrossentropy(ignore_class=-1)
    assert loss([0, -1], [[0.5, 0.5], [0.1, 0.9]]) == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("activation", "loss", "y_true"),
    [
        ("softmax", losses.sparse_categorical_crossentropy, [0]),
        ("sigmoid", losses.binary_crossentropy, [[1, 1]]),
    ],
)
def test_a_probability_that_underflows_keeps_its_gradient(activation, loss, y_true):
    v, layer = (
        autocast.Variable([[-30.0, 30]]),
        layers.Activation(activation, dtype="mixed_float16"),
    )
    value, grad = autocast.value_and_grad(lambda: loss(y_true, layer(v)).sum(), v)()
    assert (value, grad[0, 0]) == ((60, -1) if activation == "softmax" else (15, -0.5))
    changed = layer(v)
    changed[...] = 0.5
    assert loss(y_true, changed) == pytest.approx(np.log(2), 1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("loss", "y_true", "expected"),
    [
        (losses.SparseCategoricalCrossentropy(True), [1], np.logaddexp(9, 0)),
        (losses.CategoricalCrossentropy(True), [[0, 1]], np.logaddexp(9, 0)),
        (losses.BinaryCrossentropy(True), [[0, 1]], np.logaddexp([9, 0], 0).mean()),
    ],
)
def test_from_logits_finds_the_logits_behind_an_activation(
    loss, y_true, expected, activation, policy
):
    output = layers.Activation(activation, dtype=policy)(np.array([[9, 0]], F32))
    assert loss(y_true, output) == pytest.approx(expected)


def test_a_perfect_prediction_costs_nothing_among_many_classes():
    right, wrong = np.eye(2, 50_257, dtype=F32)
    assert losses.categorical_crossentropy(right, right) == 0
    assert losses.sparse_categorical_crossentropy([0], [right]) == 0
    assert losses.kl_divergence(right, right) == 0
    for y_pred in (wrong, wrong * 0):
        assert losses.categorical_crossentropy(right, y_pred) == pytest.approx(-np.log(1e-7))
    assert losses.categorical_crossentropy([0, 1], [1e-9, 3e-9]) == pytest.approx(np.log(4 / 3))


def test_a_hinge_label_of_zero_is_negative_whatever_else_is_in_the_batch():
    assert losses.hinge([[0], [1], [-1]], [[0.5]] * 3).tolist() == [1.5, 0.5, 1.5]


class Mean(losses.Loss):
    def call(self, y_true, y_pred):
        return np.mean((y_pred - y_true) ** 2)


class PerSample(losses.Loss):
    def call(self, y_true, y_pred):
        return np.mean((y_pred - y_true) ** 2, axis=-1)


def on_replicas(loss):
    strategy = autocast.distribute.MirroredStrategy(2)
    (batch,) = strategy.distribute_dataset([(TARGETS, LOGITS)])
    return strategy.reduce("sum", strategy.run(loss, batch))


LOG_LOSS, PADDED = sk.log_loss(LABELS, P), np.append(-1, LABELS[1:])
DENSE, SPARSE = losses.CategoricalCrossentropy, losses.SparseCategoricalCrossentropy
ERRORS = np.mean((TARGETS - LOGITS) ** 2, -1)
ADVICE = [
    ("shape.*sparse", lambda: DENSE()(LABELS, P), lambda: SPARSE()(LABELS, P), LOG_LOSS),
    ("shape.*one-hot", lambda: SPARSE()(ONE_HOT, P), lambda: DENSE()(ONE_HOT, P), LOG_LOSS),
    (
        "label 3.*an output for each class",
        lambda: SPARSE()(LABELS, P[:, :3]),
        lambda: SPARSE()(LABELS, P),
        LOG_LOSS,
    ),
    (
        "label -1.*ignore_class",
        lambda: SPARSE()(PADDED, P),
        lambda: SPARSE(ignore_class=-1)(PADDED, P),
        sk.log_loss(LABELS[1:], P[1:]),
    ),
    (
        "from_logits=True to a crossentropy",
        lambda: DENSE()(ONE_HOT, LOGITS),
        lambda: DENSE(from_logits=True)(ONE_HOT, LOGITS),
        LOG_LOSS,
    ),
    (
        "from_logits=True .* to AUC",
        lambda: metrics.AUC()(TRUTHS, LOGITS[:, :1]),
        lambda: metrics.AUC(from_logits=True)(TRUTHS, LOGITS[:, :1]),
        sk.roc_auc_score(TRUTHS, SCORES),
    ),
    (
        "end the model with softmax",
        lambda: losses.KLDivergence()(SMOOTH, LOGITS),
        lambda: losses.KLDivergence()(SMOOTH, layers.Softmax()(LOGITS)),
        sp.rel_entr(SMOOTH, P).sum(1).mean(),
    ),
    (
        "sample weights.*one for each row",
        lambda: PerSample()(TARGETS, LOGITS, WEIGHTS[:4]),
        lambda: PerSample()(TARGETS, LOGITS, WEIGHTS),
        np.mean(ERRORS * WEIGHTS),
    ),
    (
        "one number.*weights.*a value for each sample",
        lambda: Mean()(TARGETS, LOGITS, WEIGHTS),
        lambda: PerSample()(TARGETS, LOGITS, WEIGHTS),
        np.mean(ERRORS * WEIGHTS),
    ),
    (
        "one number.*weights.*a value for each sample",
        lambda: metrics.MeanMetricWrapper(Mean().call)(TARGETS, LOGITS, WEIGHTS),
        lambda: metrics.MeanMetricWrapper(PerSample().call)(TARGETS, LOGITS, WEIGHTS),
        mean(ERRORS),
    ),
    (
        "use reduction 'sum'.*divide",
        lambda: on_replicas(PerSample()),
        lambda: on_replicas(PerSample("sum")) / 40,
        ERRORS.mean(),
    ),
]


@pytest.mark.parametrize(("text", "wrong", "mended", "expected"), ADVICE)
def test_the_advice_of_an_error_works(text, wrong, mended, expected):
    with pytest.raises(ValueError, match=text):
        wrong()
    assert mended() == pytest.approx(expected, rel=1e-5)


def test_the_advice_to_subclasses_works():
    with pytest.raises(NotImplementedError, match="define call"):
        losses.Loss()(TARGETS, LOGITS)
    with pytest.raises(NotImplementedError, match="define update_state"):
        metrics.Metric()(1)
    with pytest.raises(NotImplementedError, match="define result"):
        metrics.Metric().result()
    with pytest.raises(TypeError, match="name it reset_state"):
        type("Old", (metrics.Metric,), {"reset_states": print})

    class Calls(metrics.Metric):
        def reset_state(self):
            self.count = 0

        def update_state(self):
            self.count += 1

        def result(self):
            return self.count

    (calls := Calls()).reset_state()
    assert calls() == 1


@pytest.mark.parametrize(("reduction", "weights"), [("auto", 3), ("sum", [3] * 40), ("none", 3)])
def test_one_number_takes_a_weight_that_all_samples_have(reduction, weights):
    assert Mean(reduction)(TARGETS, LOGITS, weights) == pytest.approx(3 * ERRORS.mean())


HITS, GUESSES = sk.accuracy_score(LABELS, P.argmax(1), **W), SCORES > 0.5
TOP, SQUARED = sk.top_k_accuracy_score(LABELS, P, **W), sk.mean_squared_error(TARGETS, LOGITS, **W)
METRICS = [
    (metrics.Mean, [LABELS], mean(LABELS)),
    (metrics.Sum, [LABELS], LABELS @ WEIGHTS),
    (metrics.Accuracy, [LABELS, P.argmax(1)], HITS),
    (metrics.CategoricalAccuracy, [ONE_HOT, P], HITS),
    (metrics.SparseCategoricalAccuracy, [LABELS, P], HITS),
    (lambda: metrics.TopKCategoricalAccuracy(2), [ONE_HOT, P], TOP),
    (lambda: metrics.SparseTopKCategoricalAccuracy(2), [LABELS, P], TOP),
    (metrics.BinaryAccuracy, [TRUTHS, SCORES], sk.accuracy_score(TRUTHS, GUESSES, **W)),
    (metrics.Precision, [TRUTHS, SCORES], sk.precision_score(TRUTHS, GUESSES, **W)),
    (metrics.Recall, [TRUTHS, SCORES], sk.recall_score(TRUTHS, GUESSES, **W)),
    (metrics.AUC, [TRUTHS, SCORES], sk.roc_auc_score(TRUTHS, SCORES, **W)),
    (metrics.MeanSquaredError, [TARGETS, LOGITS], SQUARED),
    (metrics.RootMeanSquaredError, [TARGETS, LOGITS], SQUARED**0.5),
    (metrics.MeanAbsoluteError, [TARGETS, LOGITS], sk.mean_absolute_error(TARGETS, LOGITS, **W)),
]


@pytest.mark.parametrize(("make", "arrays", "expected"), METRICS)
def test_metric(make, arrays, expected):
    metric = make()
    for rows in (slice(7), slice(7, 7), slice(7, None)):
        metric.update_state(*(array[rows] for array in arrays), sample_weight=WEIGHTS[rows])
    assert metric.result().dtype == F32
    assert metric.result() == pytest.approx(expected, rel=1e-6)
    metric.reset_state()
    assert metric.result() == 0


def test_a_prediction_of_nan_is_a_miss():
    assert metrics.SparseCategoricalAccuracy()([0], [[np.nan, 0]]) == 0
    assert metrics.SparseTopKCategoricalAccuracy(1)([0], [[np.nan, 0]]) == 0
    assert metrics.BinaryAccuracy()([0], [[np.nan]]) == 0
    assert metrics.AUC()([0, 1], [np.nan, 1]) == metrics.AUC()([0, 1], [0, np.nan]) == 0


@pytest.mark.parametrize("k", [1, 2, 3])
def test_tied_classes_share_their_places(k):
    scores = np.random.default_rng(k).integers(0, 3, (40, 4))
    expected = np.mean(
        [
            sk.top_k_accuracy_score(LABELS, scores + np.array(order) / 4, k=k)
            for order in itertools.permutations(range(4))
        ]
    )
    found = [
        metrics.SparseTopKCategoricalAccuracy(k)(LABELS, scores),
        metrics.TopKCategoricalAccuracy(k)(ONE_HOT, scores),
    ]
    if k == 1:
        found += [metrics.SparseCategoricalAccuracy()(LABELS, scores)]
        found += [metrics.CategoricalAccuracy()(ONE_HOT, scores)]
    assert found == pytest.approx([expected] * len(found))


def test_the_auc_of_tiny_scores():
    assert metrics.AUC()([0, 0, 1, 1], [1e-4, 2e-4, 3e-3, 4e-3]) == 1


CROWDS = {
    "near 0": lambda z: 1e-30 * np.exp(z),
    "near 1": lambda z: 1 - 1e-9 * np.exp(-z),
    "within": lambda z: (0.3 + 1e-4 * z).astype(F32),
    "among others": lambda z: np.where(np.arange(len(z)) % 3, 0.3 + 1e-9 * z, sp.expit(z)),
    "drifting": lambda z: sp.expit(z + np.linspace(-20, 20, len(z))),
}


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize("rate", [0.5, 0.002])
@pytest.mark.parametrize(("count", "tolerance"), [(4000, 1e-7), (40_000, 1 / 2048)])
def test_the_auc_wherever_the_scores_crowd(crowd, rate, count, tolerance):
    rng = np.random.default_rng(0)
    truths, weights = rng.random(count) < rate, rng.random(count)
    scores = CROWDS[crowd](rng.normal(size=count) + truths)
    expected = sk.roc_auc_score(truths, scores, sample_weight=weights)
    for order in (np.arange(count), np.argsort(scores), np.argsort(truths)):
        metric = metrics.AUC()
        for rows in np.array_split(order, 20):
            metric.update_state(truths[rows], scores[rows], weights[rows])
        assert metric.result() == pytest.approx(expected, abs=tolerance)


def test_the_auc_takes_logits_and_probabilities_in_turn():
    metric, sigmoid = metrics.AUC(), layers.Activation("sigmoid")
    metric.update_state([0, 1], sigmoid(np.array([40.0, 50])))
    assert metric([0, 1], [0.7, 1]) == 1


def test_threads_lose_no_samples_of_an_auc():
    metric = metrics.AUC()
    in_threads(*(functools.partial(metric, TRUTHS[[i]], SCORES[[i]]) for i in range(40)))
    assert metric.result() == pytest.approx(sk.roc_auc_score(TRUTHS, SCORES))
