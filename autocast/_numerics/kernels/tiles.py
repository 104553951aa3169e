"""Cuts a shape into tiles."""

import itertools
from collections.abc import Iterator, Sequence


def spans(length: int, most: int) -> list[slice]:
    """Cut an axis into the fewest slices of at most `most`, all about as long."""
    count = -(-length // most)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def tiles(shape: Sequence[int], most: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Return the indices of tiles that cover `shape`, and are no larger than the shape `most`."""
    return itertools.product(*map(spans, shape, most))
