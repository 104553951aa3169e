"""The check that the values given to `add_loss` can be averaged over replicas.

A replica's number does not show whether it is a mean over its rows or their sum, and only the model
can compute it. So the model is run on the rows twice over, which leaves a mean as it is.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.traced import values_of
from autocast._context import BEFORE_WRITE, TRACER, errstate, setting
from autocast._variables.undoing import writes_undone
from autocast.distribute._strategies import get_replica_context
from autocast.distribute._strategy_variables import SyncOnReadVariable
from autocast.layers._precision import widened
from autocast.layers._shapes import TRIAL
from autocast.train._summary_writer import record_if


@contextlib.contextmanager
def _trial() -> Iterator[None]:
    """Return a context in which a replica's run of a model leaves no trace."""
    replica: Any = get_replica_context()
    with writes_undone(), setting(TRIAL, {}), setting(TRACER, None), record_if(False):
        keep: Any = BEFORE_WRITE.get()

        def keep_own(variable: Any) -> None:
            # The other replicas are writing to their copies meanwhile, and undo that themselves.
            is_own = isinstance(variable, SyncOnReadVariable)
            keep(variable._copies[replica._index] if is_own else variable)

        with setting(BEFORE_WRITE, keep_own), errstate(all="ignore"):
            yield


def require_means(model: Any, x: Any, count: int) -> None:
    """Raise if any of the `count` losses that `model` adds grows with the rows of `x`."""

    def terms(x: Any, training: bool) -> list[float]:
        model(x, training=training)
        return [abs(float(np.sum(widened(loss)))) for loss in values_of(model.losses)]

    doubled = _nest.map_leaves(lambda rows: np.concatenate([rows, rows]), x)
    runs: list[list[float]] = []
    # A model whose batch size is fixed cannot be tried.
    with _trial(), contextlib.suppress(ValueError):
        training = len(terms(x, False)) < count  # Dropout is left off if it can be.
        runs = [terms(rows, training) for rows in (x, x, doubled)]
    for once, again, twice in zip(*runs, strict=False):
        # A sum doubles, and a norm grows by 41%. A term that is random shows nothing.
        if once == again and twice > 1.25 * once + 1e-6:
            raise ValueError(
                f"a value given to add_loss went from {once:g} to {twice:g} when the rows were "
                "repeated, but replicas can share only a mean over the rows: give np.mean of a "
                "value for each row, times the size of the whole batch if you want their sum"
            )
    replica: Any = get_replica_context()
    with setting(TRACER, None):
        replica.all_reduce("sum", 0)  # This raises if another replica has.
