"""Shares bytes among tensors: the choices of least cost, for every size."""

from collections.abc import Sequence

import numpy as np

from autocast._numerics.formats import NDArray

_POINTS = 4096  # At most so many points of the curve are kept.


class Frontier:
    """The ways to pick one option for each tensor that no smaller way beats, by rising size."""

    def __init__(self, sizes: Sequence[Sequence[int]], costs: Sequence[NDArray]) -> None:
        """Take the size and the cost of each option of each tensor."""
        self.sizes, self.costs = np.zeros(1, np.int64), np.zeros(1)
        self._order = sorted(range(len(sizes)), key=lambda i: -max(sizes[i]))
        self._steps: list[tuple[NDArray, NDArray]] = []
        for i in self._order:
            size, cost = (
                (self.sizes[:, None] + sizes[i]).ravel(),
                (self.costs[:, None] + costs[i]).ravel(),
            )
            kept = np.lexsort((cost, size))
            least = np.minimum.accumulate(cost[kept])
            kept = kept[np.r_[True, least[1:] < least[:-1]]]
            if len(kept) > _POINTS:
                ranges = np.geomspace(size[kept[0]], size[kept[-1]] + 1, _POINTS)
                kept = kept[np.union1d(0, np.searchsorted(size[kept], ranges[1:], "right") - 1)]
            self.sizes, self.costs = size[kept], cost[kept]
            self._steps.append(np.divmod(kept.astype(np.int32), len(sizes[i])))

    def choices(self, point: int) -> list[int]:
        """Return each tensor's option at a point of the curve."""
        chosen = [0] * len(self._order)
        for i, (before, option) in zip(self._order[::-1], self._steps[::-1], strict=True):
            point, chosen[i] = before[point], int(option[point])
        return chosen
