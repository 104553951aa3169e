"""Where layers get their random numbers."""

from __future__ import annotations  # This keeps np.random from being imported.

import itertools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._context import context_variable, setting
from autocast._variables.variable import Variable
from autocast.distribute._replica import REPLICA

_SALT, _SALTS = context_variable("salt", 0), itertools.count(1)


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else _arguments.integer("seed", seed, 0) % 2**63


def seed_or_draw(seed: int | None) -> int:
    """With no seed, draw one from NumPy's global state, so that `np.random.seed` repeats a run."""
    if seed is not None:
        return seed
    return int(np.random.randint(2**63, dtype=np.int64)) ^ _SALT.get()  # noqa: NPY002


def salted(is_wanted: bool) -> AbstractContextManager[None]:
    """Return a context for draws that will be rewound, so that later layers do not repeat them."""
    return setting(_SALT, next(_SALTS) if is_wanted else _SALT.get())


class RandomStream:
    """A seed and a count of uses, which is all that a checkpoint needs to go on from here."""

    def __init__(self, seed: int | None) -> None:
        self.state = Variable(
            np.array([seed_or_draw(seed), 0], np.int64),
            name="random_state",
            synchronization="on_read",
            aggregation="only_first_replica",
        )

    def next(self) -> np.random.Generator:
        """Return a generator that no other use, and no other replica, gets."""
        replica, key = REPLICA.get(), self.state.numpy().tolist()
        self.state.assign_add([0, 1])
        return np.random.default_rng([*key, replica.replica_id_in_sync_group if replica else 0])


def stream_for(layer: Any) -> RandomStream:
    """Return a new stream, or the one that `load_weights` gave a layer before it was built."""
    return getattr(layer, "_random", None) or RandomStream(layer.seed)
