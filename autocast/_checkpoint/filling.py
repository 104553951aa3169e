"""Restores the leaves of a nest that are not variables."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from autocast._checkpoint.matching import is_fillable, refusal
from autocast._numerics.dispatch.casting import imported
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF


def _equals(leaf: Any, values: NDArray) -> bool:
    try:
        with CASTING_OFF:  # A scope would round a QuantizedArray.
            return np.array_equal(widen(as_plain(imported(leaf))), widen(values), equal_nan=True)
    except (TypeError, ValueError):  # The leaf is not numbers.
        return False


@contextlib.contextmanager
def filled(path: Any, leaves: dict[str, Any], arrays: dict[str, NDArray]) -> Iterator[None]:
    """Give leaves the values of `arrays`, and put the old ones back if anything raises.

    A leaf that cannot be written to must have its values already. All are compared after the
    writes, because leaves can share memory in any way.
    """
    with contextlib.ExitStack() as undo:
        for name, values in arrays.items():
            if is_fillable(leaf := leaves[name]):
                undo.callback(leaf.__setitem__, ..., as_plain(leaf).copy())
                leaf[...] = values
        for name, values in arrays.items():
            if _equals(leaf := leaves[name], values):
                continue
            if is_fillable(leaf):
                cause = (
                    f"{name!r} shares memory that the file has other values for. Put a copy of it "
                    "in the nest."
                )
            else:
                kind = type(leaf).__name__
                own = kind if kind in str(leaf) else f"{kind} {leaf!s:.60}"
                cause = (
                    f"{name!r} is {values!s:.60} in the file, and the nest's {own} cannot be "
                    "changed in place. Put a Variable or a writeable array there, or leave it out "
                    "and pass partial=True."
                )
            raise refusal(path, cause)
        yield
        undo.pop_all()
