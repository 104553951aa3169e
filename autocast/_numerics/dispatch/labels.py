"""Products as sums over labelled axes: a label for each axis of each operand, and of the result."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Labels = Sequence[Hashable]


def _spelled_out(term: str, ndim: int) -> Labels:
    """An ellipsis becomes negative numbers, which line up as broadcasting does."""
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before + after) - ndim, 0) if dots else ()), *after]


def of_einsum(subscripts: str, ndims: Sequence[int]) -> tuple[list[Labels], Labels]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [_spelled_out(term, ndim) for term, ndim in zip(inputs.split(","), ndims, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    broadcast = {x for term in terms for x in term if isinstance(x, int)}
    if broadcast and "..." not in output:
        raise ValueError(f"the output of {subscripts!r} has no place for the axes of '...'")
    return terms, _spelled_out(output, len(output.replace(".", "")) + len(broadcast))


def of_tensordot(axes: Any, m: int, n: int) -> tuple[list[Labels], Labels]:
    """For operands of `m` and `n` axes."""
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    of_first, of_second = axes
    first, second = normalize_axis_tuple(of_first, m), normalize_axis_tuple(of_second, n)
    shared = dict(zip(second, first, strict=True))
    right = [shared.get(axis, m + axis) for axis in range(n)]
    return [range(m), right], [x for x in (*range(m), *right) if x not in first]
