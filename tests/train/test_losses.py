"""Losses and metrics, against scikit-learn and SciPy."""

import numpy as np
import pytest
import scipy.special as sp
from finite_differences import check_gradients
from sklearn import metrics as sk
from sklearn.metrics.pairwise import paired_cosine_distances
from support import F16, F32, assert_same, scope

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


def test_what_would_give_a_wrong_loss_raises():
    for text, call in [
        ("shape", lambda: losses.mean_squared_error(LABELS, LOGITS)),
        ("sparse", lambda: losses.categorical_crossentropy(LABELS, P)),
        ("one-hot", lambda: losses.sparse_categorical_crossentropy(ONE_HOT, P)),
        ("label 4", lambda: losses.sparse_categorical_crossentropy(LABELS + 1, P)),
        ("label -1", lambda: losses.sparse_categorical_crossentropy(LABELS - 1, P)),
        ("from_logits", lambda: losses.categorical_crossentropy(ONE_HOT, LOGITS)),
        ("sample weights", lambda: losses.Huber()(TARGETS, LOGITS, WEIGHTS[:4])),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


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
    (lambda: metrics.AUC(10**5), [TRUTHS, SCORES], sk.roc_auc_score(TRUTHS, SCORES, **W)),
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
