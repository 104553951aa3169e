"""Trains on scikit-learn's digits under three policies, with `fit` and with a loop of its own."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import autocast
from autocast import layers, train

EPOCHS, BATCH, RATE = 20, 32, 0.002


def with_fit(policy, x, y, x_test):
    np.random.seed(0)  # noqa: NPY002 (layers with no seed of their own draw from it)
    model = train.Sequential(
        [
            layers.InputLayer((64,)),
            layers.Dense(128, activation="relu", dtype=policy),
            layers.BatchNormalization(momentum=0.9, dtype=policy),
            layers.Dense(10, activation="softmax", dtype=policy),
        ]
    )
    model.compile(train.Adam(RATE), "sparse_categorical_crossentropy")  # adds any loss scale
    model.fit(x, y, batch_size=BATCH, epochs=EPOCHS, verbose=0)
    return model.predict(x_test, verbose=0)


def network(params, x):
    """The model of the loop: plain NumPy."""
    return np.maximum(x @ params["w1"] + params["b1"], 0) @ params["w2"] + params["b2"]


def with_loop(policy, x, y, x_test):
    rng = np.random.default_rng(0)
    params = autocast.as_variables(
        {
            "w1": rng.normal(0, 0.18, (64, 128)),
            "b1": np.zeros(128),
            "w2": rng.normal(0, 0.12, (128, 10)),
            "b2": np.zeros(10),
        }
    )
    optimizer = train.Adam(RATE)
    if policy.compute_dtype == np.float16:
        optimizer = train.LossScaleOptimizer(optimizer)
    crossentropy = train.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(x, y):
        optimizer.minimize(lambda: crossentropy(y, network(params, x)), params)

    with policy.scope():
        for _ in range(EPOCHS):
            for rows in np.array_split(rng.permutation(len(x)), len(x) // BATCH):
                step(x[rows], y[rows])
        return network(params, x_test)


def main():
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, random_state=0
    )
    for way, function in (("fit", with_fit), ("loop", with_loop)):
        for policy in map(autocast.Policy, ("float32", "mixed_float16", "mixed_bfloat16")):
            start = time.perf_counter()
            scores = function(policy, x, y, x_test)
            seconds, accuracy = time.perf_counter() - start, np.mean(scores.argmax(1) == y_test)
            print(
                f"{policy.name:<15} {way:<5} accuracy {accuracy:.1%} on held-out digits "
                f"({scores.dtype}, {seconds:.1f} s)"
            )


if __name__ == "__main__":
    main()
