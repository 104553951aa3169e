"""How far an output is from float32's, and how much of that each of several causes accounts for."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._context import errstate
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.formats import FLOAT64, NDArray
from autocast._numerics.kernels.tiles import spans

_PART = 1 << 16  # values that are compared at a time
_MASK = -1e4  # A value this low that no weight changes is one, and would drown the others' size.
_MEASURED = np.ndarray | np.generic | int | float | str | None

# An error is its sum over inputs of the first of these, divided by that of the second.
Fraction = tuple[float, float]


def floats_in(output: Any) -> list[NDArray]:
    return [np.asarray(x) for x in _nest.leaves(output) if is_float(x) or type(x) is float]


def _rows(output: Any, reference: Any, whole: bool) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield parts of both in float64; if `whole`, of whole rows."""
    for x, y in zip(floats_in(output), floats_in(reference), strict=True):
        if not y.size:
            continue
        length = y.shape[-1] if whole and y.ndim else 1
        x, y = x.reshape(-1, length), y.reshape(-1, length)
        for span in spans(len(y), max(1, _PART // length)):
            yield x[span].astype(FLOAT64), y[span].astype(FLOAT64)


def squared_error(output: Any, reference: Any) -> Fraction:
    error = size = 0.0
    for x, y in _rows(output, reference, False):
        error += np.sum(np.square(x - y), where=x != y)
        size += np.sum(np.square(y), where=np.isfinite(y) & ((y > _MASK) | (x != y)))
    return error, size


def divergence(output: Any, reference: Any) -> Fraction:
    total, count = 0.0, 0
    for x, y in _rows(output, reference, True):
        x -= x.max(1, keepdims=True)
        y -= y.max(1, keepdims=True)
        odds = np.exp(y)
        sums = odds.sum(1)
        gaps = np.where(odds > 0, y - x, 0)
        each = np.einsum("ij,ij->i", odds, gaps) / sums + np.log(np.exp(x).sum(1) / sums)
        total, count = total + each.sum(), count + len(y)
    return total, count


def _of_users(error: Callable[[Any, Any], Any], output: Any, reference: Any) -> Fraction:
    found = error(output, reference)
    if np.ndim(found) or isinstance(found, str | bytes | None):
        raise TypeError(f"the error function must return a number, got {found!r:.60}: take a mean")
    return float(found), 1


@dataclasses.dataclass(frozen=True)
class Measure:
    name: str
    compare: Callable[[Any, Any], Fraction]
    power: float = 1  # The error is the fraction to this power.
    is_additive: bool = True  # whether the fractions of independent, small changes add up

    def require_fit(self, output: Any) -> None:
        """Refuse an output, some or all of which one of our measures would be blind to."""
        if not self.is_additive:
            return
        floats = floats_in(output)
        if others := [x for x in _nest.leaves(output) if not isinstance(x, _MEASURED)]:
            raise TypeError(
                f"the function returned a {type(others[0]).__name__}: return an array, or dicts, "
                "lists and tuples of them, or pass an error function"
            )
        if not any(x.size for x in floats):
            raise ValueError(
                f"the function returned no floats, but {output!r:.60}: return an array or a nest "
                "of them, such as logits, or pass an error function"
            )
        if self.compare is divergence and (flat := [x for x in floats if x.shape[-1:] < (2,)]):
            raise ValueError(
                f"error='kl' needs two or more logits on the last axis, got the shape "
                f"{flat[0].shape}: for a binary logit, put a zero beside it, or use 'relative'"
            )

    def fraction(self, output: Any, reference: Any) -> NDArray:
        """Return an infinite one for an output of another form, or that cannot be measured."""
        shapes = ([x.shape for x in floats_in(each)] for each in (output, reference))
        if self.is_additive and next(shapes) != next(shapes):
            return np.array([math.inf, 1])
        with errstate(all="ignore"):
            return np.nan_to_num(self.compare(output, reference), nan=math.inf, posinf=math.inf)

    def error(self, fraction: NDArray) -> float:
        total, count = fraction.tolist()
        if self.is_additive:
            total = max(total, 0)
        return float((total / count) ** self.power if count else total and math.inf)


RELATIVE = Measure("relative error", squared_error, 0.5)
_MEASURES = {"relative": RELATIVE, "kl": Measure("KL divergence", divergence)}


def measure_for(error: Any) -> Measure:
    if callable(error):
        return Measure("error", lambda x, y: _of_users(error, x, y), is_additive=False)
    return _MEASURES[_arguments.choice("error, unless it is a function,", error, _MEASURES)]
