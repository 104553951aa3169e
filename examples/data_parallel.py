"""Trains a digits classifier on several replicas: threads, or MPI ranks if launched as such.

    python examples/data_parallel.py --replicas 2
    mpiexec -n 2 python examples/data_parallel.py

Each replica takes a share of every batch. A step is the same for any number, up to rounding.
"""

import argparse
import os

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import autocast
from autocast import distribute

RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")  # which launchers set


def forward(p, x):
    hidden = np.maximum(x @ p["w1"] + p["b1"], 0)
    return hidden, hidden @ p["w2"] + p["b2"]


def gradients(p, x, labels):
    """Return the gradients of the loss, summed over the rows of `x`, which may have none."""
    hidden, logits = forward(p, x)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = odds / odds.sum(axis=1, keepdims=True) - (labels[:, None] == np.arange(10))
    inner = error @ p["w2"].T * (hidden > 0)
    return {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}


def train_step(p, x, labels, rate):
    # Shares differ in size, so weigh by the whole batch's rows, not by this replica's.
    rows = distribute.get_replica_context().all_reduce("sum", len(x))
    for name, gradient in autocast.cast(gradients(p, x, labels), "float32").items():
        p[name] -= rate / rows * gradient  # the variable sums the replicas' updates


def hits(p, x, labels):
    return forward(p, x)[1].argmax(axis=1) == labels


def train(strategy, dtype, epochs, batch=64):
    """Return the accuracy on held-out rows, and the weights."""
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.25, random_state=0)
    rng = np.random.default_rng(0)  # the same on every rank, so that all cut the same batches
    weights = {"w1": rng.normal(0, 0.18, (64, 128)), "w2": rng.normal(0, 0.12, (128, 10))}
    with strategy.scope():
        p = autocast.as_variables(
            weights | {"b1": np.zeros(128), "b2": np.zeros(10)}, aggregation="sum"
        )
    with autocast.enable_auto_cast_variables(dtype):
        for _ in range(epochs):
            batches = np.split(rng.permutation(len(x)), range(batch, len(x), batch))
            for share in strategy.distribute_dataset((x[rows], y[rows]) for rows in batches):
                strategy.run(train_step, (p, *share), {"rate": 0.3})
        (share,) = strategy.distribute_dataset([(x_test, y_test)])
        return strategy.reduce("mean", strategy.run(hits, (p, *share)), axis=0), p


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicas", type=int, default=2, help="how many threads, without MPI")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(arguments)
    if any(name in os.environ for name in RANK_VARIABLES):
        strategy = distribute.MPIStrategy()
    else:
        strategy = distribute.MirroredStrategy(options.replicas)
    accuracy, p = train(strategy, options.dtype, options.epochs)

    def report():
        if distribute.get_replica_context().replica_id_in_sync_group == 0:
            print(f"{type(strategy).__name__}, {strategy.num_replicas_in_sync} replicas")
            print(f"accuracy {accuracy:.1%}, norm of the weights {np.linalg.norm(p['w1']):.5f}")

    strategy.run(report)


if __name__ == "__main__":
    main()
