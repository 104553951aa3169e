"""Counts values by their power of two, for a report's plot."""

import collections

import numpy as np

from autocast._numerics.formats import NDArray

EXPONENTS = range(-150, 151)  # The two ends also take what is beyond them.
_KINDS = ("variables", "activations", "gradients")
_SMALL, _BATCH = 256, 16  # Arrays of so few values are counted so many at a time.


def _binades(values: NDArray) -> NDArray:
    """Count the finite values other than zero."""
    if not (is_finite := np.isfinite(values)).all():
        values = values[is_finite]
    exponents = np.frexp(values)[1] - (1 + EXPONENTS.start)
    if values.itemsize > 4:
        exponents = np.clip(exponents, 0, len(EXPONENTS) - 1)
    counts = np.bincount(exponents, None, len(EXPONENTS))
    # `frexp` gives zero the exponent of 0.5.
    counts[-1 - EXPONENTS.start] -= np.count_nonzero(values == 0)
    return counts


class Histograms:
    def __init__(self) -> None:
        self._counts = {kind: np.zeros(len(EXPONENTS)) for kind in _KINDS}
        self._waiting: dict[str, list[NDArray]] = collections.defaultdict(list)

    def add(self, kind: str, sample: NDArray, size: int) -> None:
        """Count a vector of values that stands for `size` of them."""
        if size > _SMALL:
            self._counts[kind] += _binades(sample) * (size / sample.size)
            return
        (waiting := self._waiting[kind]).append(sample.copy())
        if len(waiting) >= _BATCH:
            self._count_waiting(kind)

    def _count_waiting(self, kind: str) -> None:
        if waiting := self._waiting.pop(kind, None):
            self._counts[kind] += _binades(np.concatenate(waiting))

    def totals(self) -> dict[str, NDArray]:
        for kind in _KINDS:
            self._count_waiting(kind)
        return self._counts
