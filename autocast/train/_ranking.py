"""A table of bounded size that keeps the order of scores, for the area under a ROC curve.

A table has three rows: scores, the weight of the negative samples at each, and that of the positive
ones. Columns with no weight are free. Only the order of the scores is used, so the error is the
same whatever their scale and wherever they crowd.
"""

from typing import Any

import numpy as np

from autocast._context import is_repeating
from autocast._numerics.formats import NDArray
from autocast._variables.distributed import DistributedVariable
from autocast._variables.storage import WHOLE, commit
from autocast._variables.variable import Variable
from autocast.distribute._replica import REPLICA


def _sorted(*tables: NDArray) -> NDArray:
    """Join tables, with a column for each score that has weight, in rising order."""
    table = np.concatenate(tables, 1)
    used = np.flatnonzero(table[1:].any(0))
    table = table.take(used[np.argsort(table[0, used], kind="stable")], 1)
    return _joined(table, table[0]) if table.size else table


def _joined(table: NDArray, keys: NDArray) -> NDArray:
    """Make one column of each run of equal `keys`, at its first score."""
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    if len(starts) == len(keys):
        return table
    return np.vstack([table[0, starts], np.add.reduceat(table[1:], starts, 1)])


def _shrunk(table: NDArray, count: int) -> NDArray:
    """Join the neighbours of a sorted table into at most `count` columns of about equal weight."""
    # Both classes count equally, so that a rare one is not lumped together with the other.
    mass = sum(row / (row.sum() or 1) for row in abs(table[1:]))
    ends = np.cumsum(mass)
    groups = np.minimum((ends - mass / 2) * (count / ends[-1]), count - 1).astype(np.intp)
    # Each group takes its median score, so that later samples fall on either side of it fairly.
    joined = _joined(np.vstack([ends - mass, table[1:]]), groups)
    middles = (joined[0] + np.append(joined[0, 1:], ends[-1])) / 2
    joined[0] = table[0, np.searchsorted(ends, middles)]
    return joined


def add(variable: Variable, truths: NDArray, scores: NDArray, weights: NDArray) -> None:
    """Add samples, atomically, to a variable that stacks a table for each replica.

    A replica leaves the others' tables zero, so the sum of the copies has them all.
    """
    replica = REPLICA.get()
    if replica is None and isinstance(variable, DistributedVariable):
        raise ValueError(
            f"cannot add to {variable.name!r} across replicas, since each has its own samples: "
            "call update_state inside run"
        )
    index = replica.replica_id_in_sync_group % len(variable) if replica else 0
    # A score of NaN ranks beyond all the others, on the wrong side.
    worst = np.where(truths, -np.inf, np.inf)
    scores = np.where(np.isnan(scores), worst, np.nan_to_num(scores.astype(float)))
    samples = variable._values(np.add, np.stack([scores, weights * ~truths, weights * truths]))

    def change(master: NDArray) -> tuple[Any, NDArray]:
        table, room = _sorted(master[index], samples), master.shape[-1]
        if table.shape[1] > room:
            table = _shrunk(table, room // 2)
        tables = master.copy()
        tables[index] = 0
        tables[index, :, : table.shape[1]] = table
        return WHOLE, tables

    if not is_repeating():
        commit({variable._source(): change})


def area(tables: NDArray) -> float:
    """Return the chance that a positive sample outscores a negative one. A tie counts half."""
    _, negatives, positives = _sorted(*tables)
    pairs = negatives.sum() * positives.sum()
    return float(np.sum(positives * (np.cumsum(negatives) - negatives / 2)) / (pairs or np.inf))
