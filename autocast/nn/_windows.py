"""`Windows`: where a convolution or a pooling looks."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

Sides = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Windows:
    """Windows that slide over the spatial axes. "same" padding puts the odd cell at the end."""

    size: Sides
    strides: Sides
    dilation: Sides
    padding: (
        str | tuple[tuple[int, int], ...]
    )  # "valid", "same", "causal", or the cells at each end

    @property
    def reach(self) -> Sides:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def pads(self, sides: Sequence[int]) -> list[tuple[int, int]]:
        if not isinstance(self.padding, str):
            return list(self.padding)
        if self.padding != "same":
            return [((reach - 1) * (self.padding == "causal"), 0) for reach in self.reach]
        axes = zip(sides, self.reach, self.strides, strict=True)
        totals = [max(reach - (n - 1) % stride - 1, 0) for n, reach, stride in axes]
        return [(total // 2, total - total // 2) for total in totals]

    def count(self, sides: Sequence[int]) -> Sides:
        """Return how many windows there are along each axis."""
        axes = zip(sides, self.pads(sides), self.reach, self.strides, strict=True)
        return tuple((n + sum(pad) - reach) // stride + 1 for n, pad, reach, stride in axes)

    def cells(self, count: Sequence[int]) -> Iterator[tuple[Sides, tuple[slice, ...]]]:
        """Yield each place in a window, and the key that picks it from all of a padded batch's."""
        for place in itertools.product(*map(range, self.size)):
            axes = zip(place, self.dilation, count, self.strides, strict=True)
            yield (
                place,
                (slice(None), *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in axes)),
            )
