"""Metrics and losses as `compile` sets them up."""

import copy

import numpy as np
import pytest
import scipy.special as sp
from support import F32

from autocast import layers, train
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
