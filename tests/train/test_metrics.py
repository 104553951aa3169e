"""Metrics and losses as `compile` sets them up."""

import copy
import functools

import numpy as np
import pytest
import scipy.special as sp
from sklearn import metrics as sk
from support import F32

from autocast import distribute, layers, train
from autocast.train import losses, metrics
from autocast.train._targets import predictions


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(
    ("activation", "exact"), [("softmax", lambda x: sp.softmax(x, -1)), ("sigmoid", sp.expit)]
)
def test_a_final_activation_is_given_unrounded(activation, exact, policy):
    logits = np.array([[-30, -20, 8, 9, 10]], F32)
    output = layers.Activation(activation, dtype=policy)(logits)
    np.testing.assert_allclose(predictions(output), exact(logits), rtol=1e-6, strict=True)
    output[...] = 0.25
    assert predictions(output).tolist() == [[0.25] * 5]


class ErrorRate(metrics.BinaryAccuracy):
    def result(self):
        return 1 - super().result()


RISING = ["accuracy", "acc", "auc", "precision", "Recall", "binary_accuracy", "cosine_similarity"]
RISING += [metrics.Accuracy, metrics.CategoricalAccuracy, metrics.TopKCategoricalAccuracy]
FALLING = ["mse", "mean_absolute_error", "root_mean_squared_error", "hinge", "bce", losses.Huber]
FALLING += [losses.cosine_similarity, losses.CosineSimilarity, metrics.MeanSquaredError]
UNKNOWN = [metrics.Mean, metrics.Sum, ErrorRate, lambda y_true, y_pred: y_pred]


@pytest.mark.parametrize(
    ("identifiers", "expected"), [(RISING, True), (FALLING, False), (UNKNOWN, None)]
)
def test_a_metric_knows_which_way_is_better(identifiers, expected):
    for identifier in identifiers:
        assert metrics._get(identifier, None)._higher_is_better is expected, identifier


def test_the_loss_of_each_output_is_better_when_lower():
    class Twice(train.Model):
        def call(self, x):
            return [x, x]

    model, x = Twice(), np.ones((2, 1), F32)
    model.compile(loss="mse", metrics=[["accuracy"], []])
    model.evaluate(x, [x, x], verbose=0)
    trackers = copy.deepcopy(model._objective).trackers()
    assert [metric._higher_is_better for metric in trackers.values()] == [False, False, True]


class Traced(layers.Layer):
    """It gives its input, but as a value that depends on a weight."""

    def build(self, input_shape):
        self.one = self.add_weight("one", (), initializer="ones")

    def call(self, inputs):
        return inputs * self.one


def logs_of(x, y, loss, chosen=(), stack=(), weights=None, **options):
    """Return the logs of `stack` for `x`, which must be the same in `fit` and `evaluate`."""
    model = train.Sequential([Traced(), *stack])
    model.compile(train.SGD(0), loss, list(chosen), **options)
    x, y = np.array(x, F32), np.array(y)
    logs = model.evaluate(x, y, len(x), 0, weights, return_dict=True)
    history = model.fit(x, y, len(x), verbose=0, shuffle=False, sample_weight=weights).history
    assert {name: value for name, (value,) in history.items()} == pytest.approx(logs)
    return list(logs.values())


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_top_k_ranks_by_logits_where_probabilities_underflow(policy):
    rng = np.random.default_rng(0)
    logits, labels = (
        rng.permuted(np.tile(np.arange(100) * 128, (400, 1)), axis=1),
        np.arange(400) % 100,
    )
    top, stack = metrics.SparseTopKCategoricalAccuracy(5), [layers.Softmax(dtype=policy)]
    logs = logs_of(logits, labels, "sparse_categorical_crossentropy", [top], stack)
    assert logs[1] == pytest.approx(sk.top_k_accuracy_score(labels, logits, k=5))


def test_a_narrow_sigmoid_reaches_the_metrics_unrounded():
    def itself(y_true, y_pred):
        return y_pred[:, 0]

    stack = [layers.Activation("sigmoid", dtype="mixed_bfloat16")]
    logs = logs_of([7, 8, 20, 30], [0, 0, 0, 1], "bce", ["auc", itself], stack)
    assert logs == pytest.approx(
        [np.logaddexp([7, 8, 20, -30], 0).mean(), 1, sp.expit([7, 8, 20, 30]).mean()], 1e-5
    )


class F1(metrics.Metric):
    def __init__(self):
        super().__init__()
        self.parts = [metrics.Precision(), metrics.Recall()]

    def update_state(self, y_true, y_pred, sample_weight=None):
        for part in self.parts:
            part.update_state(y_true, y_pred, sample_weight)

    def result(self):
        return 2 / sum(1 / part.result() for part in self.parts)


def binary_metrics():
    classes = [metrics.Precision, metrics.Recall, metrics.BinaryAccuracy, metrics.AUC, F1]
    return ["precision", "recall", "binary_accuracy", "auc", "accuracy", *(x() for x in classes)]


@pytest.mark.parametrize("size", [1e-10, 0.3, 30])
@pytest.mark.parametrize(
    ("loss", "negative"),
    [
        (losses.BinaryCrossentropy(from_logits=True), 0),
        (functools.partial(losses.binary_crossentropy, from_logits=True), 0),
        ("hinge", -1),
    ],
)
def test_metrics_follow_a_loss_that_takes_logits(loss, negative, size):
    assert logs_of([-size, size], [negative, 1], loss, binary_metrics())[1:] == [1] * 10


def test_metrics_beside_from_logits_still_take_a_sigmoid_for_probabilities():
    loss, stack = losses.BinaryCrossentropy(from_logits=True), [layers.Activation("sigmoid")]
    logs = logs_of([-0.3, 0.3], [0, 1], loss, binary_metrics(), stack)
    assert logs == pytest.approx([np.logaddexp(-0.3, 0), *[1] * 10])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_from_logits_after_a_softmax_in_a_model(policy):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    for last in (
        layers.Softmax(dtype=policy),
        layers.Lambda(layers.activations.softmax, dtype=policy),
    ):
        assert logs_of([[9, 0]], [1], loss, stack=[last]) == pytest.approx([np.logaddexp(9, 0)])


def test_a_threshold_that_is_given_is_for_the_outputs_as_they_are():
    loss, recall = losses.BinaryCrossentropy(from_logits=True), metrics.Recall()
    chosen = [metrics.Recall(0), metrics.Recall(0.4), metrics.BinaryAccuracy(threshold=-1), recall]
    assert logs_of([-0.3, 0.3], [0, 1], loss, chosen)[1:] == [1, 0, 0.5, 1]
    recall.reset_state()
    assert recall([1], [0.3]) == 0


def test_metrics_follow_a_loss_that_takes_the_logits_of_classes():
    logits = np.random.default_rng(0).normal(size=(20, 3)) + 3
    p, y = sp.softmax(logits, 1), np.eye(3)[np.arange(20) % 3]
    chosen = [
        "precision",
        "auc",
        "categorical_crossentropy",
        losses.CategoricalCrossentropy(),
        "kld",
    ]
    logs = logs_of(logits, y, losses.CategoricalCrossentropy(from_logits=True), chosen)
    expected = [
        sk.precision_score(y.ravel(), p.ravel() > 0.5),
        sk.roc_auc_score(y.ravel(), p.ravel()),
    ]
    assert logs[1:] == pytest.approx([*expected, *[sk.log_loss(y, p)] * 3], 1e-5)


def test_accuracy_follows_the_axis_of_the_loss():
    logits, y = [[[3, 2], [1, 0], [0, 5]]], [[[1, 0], [0, 0], [0, 1]]]
    loss = losses.CategoricalCrossentropy(from_logits=True, axis=1)
    assert logs_of(logits, y, loss, ["accuracy"])[1] == 1


def hits(y_true, y_pred):
    return y_pred.argmax(-1) == y_true


def whole_rows(y_true, y_pred):
    return np.all(hits(y_true, y_pred) | (y_true == -1), 1)


class Hits(metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(hits(y_true, y_pred), sample_weight)


@pytest.mark.parametrize("ignored", [-1, 0, 255])
@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 1)])
def test_metrics_leave_out_what_the_loss_ignores(ignored, shape):
    x, y = np.tile([0, 2, 1], (*shape, 1)), np.reshape([1, ignored, ignored, ignored], shape)
    chosen = ["accuracy", "sparse_categorical_accuracy", metrics.SparseTopKCategoricalAccuracy(1)]
    chosen += [hits, lambda *y: hits(*y).mean(), Hits(), "sparse_categorical_crossentropy"]
    loss = losses.SparseCategoricalCrossentropy(True, ignored)
    weights = np.arange(1, len(y) + 1)
    logs = logs_of(x, y, loss, chosen, weights=weights, weighted_metrics=["accuracy"])
    cost = sp.logsumexp([0, 2, 1]) - 2
    assert logs == pytest.approx([cost, *[1] * 6, cost, 1])


def test_a_metric_of_whole_rows_goes_with_ignored_steps():
    x, y = np.tile([0, 1], (3, 2, 1)), [[1, -1], [1, 0], [-1, -1]]
    assert logs_of(x, y, losses.SparseCategoricalCrossentropy(True, -1), [whole_rows])[1] == 0.5


def test_a_metric_that_writes_to_its_predictions_disturbs_no_other():
    def rounding(y_true, y_pred):
        y_pred[...] = 0
        return y_pred

    assert logs_of([3], [0], "mse", [rounding, "mae"]) == [9, 0, 3]


# Functions that give one number


def mean(y_true, y_pred):
    return np.mean((y_pred - y_true) ** 2)


def total(y_true, y_pred):
    return np.sum((y_pred - y_true) ** 2)


def root(y_true, y_pred):
    return np.sqrt(mean(y_true, y_pred))


def own_mask(y_true, y_pred):
    return np.sum((y_pred - y_true) ** 2 * (y_true != -1)) / np.sum(y_true != -1)


STEPS = np.array([[[1], [2], [0]], [[4], [0], [0]]])


@pytest.mark.parametrize("function", [mean, total, root, own_mask])
def test_one_number_leaves_out_masked_steps(function):
    y = np.where(STEPS, 7, -1)
    expected = function(np.full(3, 7), np.array([1, 2, 4]))
    logs = logs_of(STEPS, y, function, [function], [layers.Masking()])
    assert logs == pytest.approx([expected] * 2)


def test_one_number_of_no_samples_is_zero():
    assert logs_of(STEPS * 0, STEPS, mean, [mean], [layers.Masking()]) == [0, 0]


def test_one_number_keeps_the_logits_behind_a_masked_softmax():
    def crossentropy(y_true, y_pred):
        return losses.sparse_categorical_crossentropy(y_true, y_pred).mean()

    stack = [layers.Masking(), layers.Activation("softmax", dtype="mixed_float16")]
    assert logs_of([[[50, 0], [0, 0]]], [[1, 0]], crossentropy, stack=stack) == [50]


def trained(strategy, loss, policy="float32", masks=False, weights=None, chosen=None):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(11, 3, 2)), rng.integers(0, 2, (11, 3, 1))
    x[rng.random((11, 3)) < 0.3] = 0
    with strategy.scope():
        start = layers.initializers.GlorotUniform(0)
        dense = layers.Dense(1, "sigmoid", kernel_initializer=start, dtype=policy)
        model = train.Sequential([*[layers.Masking()] * masks, dense])
        model.compile(train.SGD(0.1), loss, weighted_metrics=chosen or [loss, "mae", "auc"])
    options = {"sample_weight": weights, "validation_data": (x, y), "verbose": 0}
    history = model.fit(x, y, 5, 2, **options).history
    return np.concatenate([*history.values(), *model.get_weights()], axis=None)


class Total(losses.Loss):
    def call(self, y_true, y_pred):
        return total(y_true, y_pred)


def squeezed(y_true, y_pred):
    """It gives one number only for a share of one row."""
    return np.squeeze(np.mean((y_pred - y_true) ** 2, (1, 2)))


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        *((loss, {}) for loss in (mean, total, root, Total("sum"), squeezed)),
        *((loss, {"masks": True}) for loss in (mean, total, root)),
        (total, {"weights": np.full(11, 2)}),
        (total, {"policy": "mixed_bfloat16"}),
        ("mse", {"chosen": [total]}),
    ],
)
def test_one_number_is_the_same_on_any_number_of_replicas(loss, options):
    one, several = (
        trained(strategy, loss, **options)
        for strategy in (distribute.get_strategy(), distribute.MirroredStrategy(3))
    )
    # Each replica rounds its own part of a narrow gradient.
    np.testing.assert_allclose(several, one, rtol=2**-6 if "policy" in options else 1e-5)


def test_a_masked_mean_has_the_gradient_of_the_mean_of_the_steps():
    one, other = (trained(distribute.get_strategy(), x, masks=True) for x in (mean, "mse"))
    np.testing.assert_allclose(one, other, rtol=1e-5)


def test_the_auc_of_many_scores_adds_up_over_replicas():
    rng, strategy = np.random.default_rng(0), distribute.MirroredStrategy(3)
    truths = rng.random(30_000) < 0.5
    scores = 0.7 + 1e-9 * (rng.normal(size=30_000) + truths)
    with strategy.scope():
        metric = metrics.AUC()
    with pytest.raises(ValueError, match="inside run"):
        metric.update_state(truths, scores)
    batches = [(truths[i::10], scores[i::10]) for i in range(10)]
    for batch in strategy.distribute_dataset(batches):
        strategy.run(metric.update_state, batch)
    assert metric.result() == pytest.approx(sk.roc_auc_score(truths, scores), abs=1 / 2048)


# Errors


def changes(y_true, y_pred):
    return np.mean((y_pred - y_pred[:, :1]) ** 2)


def changes_by_step(y_true, y_pred):
    return np.mean((y_pred - y_pred[:, :1]) ** 2, axis=-1)


class Unweighted(metrics.Mean):
    def update_state(self, y_true, y_pred):
        super().update_state(y_pred)


class Weighted(metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_pred, sample_weight)


def masked(loss, *chosen):
    return logs_of(STEPS, STEPS * 0, loss, chosen, [layers.Masking()])[-1]


class Outputs(train.Model):
    def call(self, x):
        return self.arrange(x)


def evaluated(arrange, y, loss="mse", **options):
    model = Outputs()
    model.arrange = arrange
    model.compile(loss=loss, **options)
    return model.evaluate(np.full((2, 1), 3.0), y, verbose=0, return_dict=True)["loss"]


def pair(x):
    return [x, x]


def named(x):
    return {"a": x, "b": x}


Y, MAE = np.ones((2, 1)), metrics.MeanAbsoluteError
ADVICE = [
    ("masked.*for each sample", lambda: masked(changes), lambda: masked(changes_by_step), 1 / 3),
    (
        "masked.*for each sample",
        lambda: masked("mse", lambda y, p: p[:, 2].mean()),
        lambda: masked("mse", lambda y, p: p.mean(axis=-1)),
        7 / 3,
    ),
    (
        "a mask of shape.*for each sample",
        lambda: masked(lambda y, p: p.mean((1, 2))),
        lambda: masked(lambda y, p: p.mean(axis=-1)),
        7 / 3,
    ),
    (
        "an argument sample_weight",
        lambda: masked("mse", Unweighted()),
        lambda: masked("mse", Weighted()),
        7 / 3,
    ),
    ("expected 2 of them", lambda: evaluated(pair, Y), lambda: evaluated(pair, [Y, Y]), 8),
    (
        r"a dict with keys among \['a', 'b'\]",
        lambda: evaluated(named, named(Y), {"c": "mse"}),
        lambda: evaluated(named, named(Y), {"a": "mse"}),
        4,
    ),
    (
        "a flat list",
        lambda: evaluated(lambda x: [pair(x)], [Y, Y]),
        lambda: evaluated(pair, [Y, Y]),
        8,
    ),
    (
        "twice.*make two",
        lambda: evaluated(pair, [Y, Y], metrics=[[MAE()]] * 2),
        lambda: evaluated(pair, [Y, Y], metrics=[[MAE()], [MAE()]]),
        8,
    ),
    ("no loss: give one", lambda: evaluated(abs, Y, None), lambda: evaluated(abs, Y, "mse"), 4),
    ("no targets: pass y", lambda: evaluated(abs, None), lambda: evaluated(abs, Y), 4),
]


@pytest.mark.parametrize(("text", "wrong", "mended", "expected"), ADVICE)
def test_the_advice_of_an_error_works(text, wrong, mended, expected):
    with pytest.raises((ValueError, TypeError), match=text):
        wrong()
    assert mended() == pytest.approx(expected)
