"""Turns what `fit`, `evaluate` and `predict` are given into batches ``(x, y, sample_weight)``."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from autocast import _arguments, _nest
from autocast._numerics.dispatch.operands import ARRAYS
from autocast._numerics.formats import NDArray
from autocast._variables.state import StateVariable
from autocast.layers._calling import as_inputs
from autocast.train._targets import spread

Batch = tuple[Any, Any, Any]


def is_dataset(x: Any, single_input: bool = False) -> bool:
    """Return whether `x` yields batches.

    A list of arrays counts as one array for each input, unless the model has a `single_input`.
    """
    if isinstance(x, list):
        holds_arrays = any(not np.isscalar(leaf) for leaf in _nest.leaves(x[:1]))
        return holds_arrays and (single_input or all(isinstance(b, _nest.CONTAINERS) for b in x))
    if isinstance(x, tuple | Mapping | str | bytes) or hasattr(x, "__array__"):
        return False
    return isinstance(x, Iterable) or (isinstance(x, Sized) and hasattr(x, "__getitem__"))


def unpacked(batch: Any) -> Batch:
    parts = batch if isinstance(batch, tuple | list) else (batch,)
    if not 1 <= len(parts) <= 3:
        raise ValueError(
            f"got a batch of {len(parts)} parts: expected x, (x, y) or (x, y, sample_weight), with "
            "several inputs in a tuple or dict of their own"
        )
    x, y, weights = (*map(as_inputs, parts), None, None)[:3]
    return x, y, weights


def packed(x: Any, y: Any, weights: Any) -> Any:
    """Return a batch without the parts that it lacks, as `unpacked` takes it."""
    if weights is not None:
        return x, y, weights
    if y is not None:
        return x, y
    return (x,) if isinstance(x, tuple | list) else x


def _rows(batch: Batch, rows: Any) -> Batch:
    return _nest.map_leaves(lambda x: None if x is None else x[rows], batch)  # type: ignore[no-any-return]


def _length(batch: Batch) -> int:
    named = dict(zip(("x", "y", "sample_weight"), batch, strict=True))
    lengths = {}
    for path, leaf in _nest.leaves_with_paths(named):
        if isinstance(leaf, ARRAYS) and leaf.ndim:
            lengths[path] = len(leaf)
        elif leaf is not None or path == "x":
            raise TypeError(f"{path} must be an array with a row for each sample, got {leaf!r:.60}")
    if len(set(lengths.values())) != 1:
        raise ValueError(f"all arrays must have the same number of rows, got {lengths}")
    return max(lengths.values())


def validation_of(given: Any) -> Batch | None:
    """Return `validation_data` as ``(x, y, sample_weight)``."""
    if given is None:
        return None
    return (given, None, None) if is_dataset(given) else unpacked(given)


def split_off(data: Batch, fraction: float) -> tuple[Batch, Batch]:
    """Return the first rows, and the last `fraction` of them."""
    if is_dataset(data[0]):
        raise ValueError("cannot use validation_split with batches: pass validation_data")
    whole = unpacked(data)
    length = _length(whole)
    start = math.floor(length * (1 - _arguments.number("validation_split", fraction, "(0, 1)")))
    if not 0 < start < length:
        raise ValueError(
            f"validation_split={fraction} of {length} rows leaves one side empty: give more rows"
        )
    return _rows(whole, slice(start)), _rows(whole, slice(start, None))


def class_weighted(y: Any, weights: Any, class_weight: Mapping[int, float]) -> NDArray:
    """Return sample weights that are multiplied by the weight of each sample's class."""
    if not isinstance(y, ARRAYS):
        raise ValueError("class_weight needs a single array of targets: use sample_weight")
    if y.ndim > 1:
        y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
    labels, places = np.unique(y, return_inverse=True)
    if missing := [label for label in labels.tolist() if label not in class_weight]:
        raise ValueError(
            f"class_weight has no weight for the class {missing[0]}: give one for each"
        )
    factors = np.array([class_weight[label] for label in labels.tolist()], float)[places]
    factors = factors.reshape(y.shape)
    return factors if weights is None else factors * spread(weights, y.shape)


class Shuffler:
    """Derives each pass's order from a seed and a count, so that every rank gets the same one."""

    def __init__(self) -> None:
        self.passes = StateVariable(0, "data.passes")

    def order(self, seed: int, length: int, is_new: bool) -> NDArray:
        self.passes.assign_add(is_new)
        return np.random.default_rng([seed, int(self.passes)]).permutation(length)


class Batches:
    """Gives the batches of one epoch after another.

    With `steps`, an epoch goes on where the last one stopped, and the data starts again when it
    ends, if it can. `order` gives the order of the rows of arrays for a pass, given whether that
    pass is new or resumed. With `steps` and no `batch_size`, arrays are cut so that the steps cover
    all their rows, unless later epochs go on to the rest, as they do in training.
    """

    def __init__(
        self,
        data: Batch,
        is_batched: bool,
        batch_size: int | None,
        steps: int | None,
        steps_name: str = "steps",
        order: Callable[[int, bool], NDArray] | None = None,
    ) -> None:
        self._steps = None if steps is None else _arguments.integer(steps_name, steps)
        self._steps_name, self._order = steps_name, order
        self._current: Iterator[Any] | None = None
        self._source, self._arrays = data[0], None
        self.is_exhausted = self._has_begun = False
        if is_batched:
            extras = {"y": data[1], "sample_weight": data[2], "batch_size": batch_size}
            if given := [name for name, value in extras.items() if value is not None]:
                raise ValueError(
                    f"cannot use {given[0]} with an iterable of batches: leave it out, and have "
                    "each batch be (x, y) or (x, y, sample_weight)"
                )
            self._per_pass = len(self._source) if isinstance(self._source, Sized) else None
        else:
            self._arrays = unpacked(data)
            length = max(_length(self._arrays), 1)
            if batch_size is None and self._steps and steps_name != "steps_per_epoch":
                batch_size, self._steps = -(-length // self._steps), None
            self._size = _arguments.integer("batch_size", 32 if batch_size is None else batch_size)
            self._per_pass = -(-length // self._size)
        self.steps = self._steps or self._per_pass  # This is None if the length is unknown.

    @property
    def is_in_memory(self) -> bool:
        """Whether no code of the user's runs to make the batches."""
        return self._arrays is not None or type(self._source) is list

    def require(self, count: int) -> None:
        """Check that there is data for `count` epochs."""
        if self._arrays is not None and not _length(self._arrays):
            raise ValueError("got arrays with no rows: give at least one sample")
        if count > 1 and self._steps is None and isinstance(self._source, Iterator):
            raise ValueError(
                f"an iterator can be read only once, but {count} epochs need it: pass a list of "
                f"batches, or give {self._steps_name}="
            )

    def skip_epochs(self, count: int) -> None:
        """Start where `count` epochs would have stopped, if the data can be indexed."""
        can_skip = self._arrays is not None or hasattr(self._source, "__getitem__")
        if can_skip and self._per_pass and (start := count * (self._steps or 0) % self._per_pass):
            self._current = self._one_pass(start)

    def _one_pass(self, start: int = 0) -> Iterator[Batch]:
        if self._arrays is None:
            source = self._source
            if not isinstance(source, Iterable):
                source = map(source.__getitem__, range(len(source)))
            yield from map(unpacked, itertools.islice(source, start, None))
            return
        length = _length(self._arrays)
        order = np.arange(length) if self._order is None else self._order(length, start == 0)
        for first in range(start * self._size, max(length, 1), self._size):
            rows = slice(first, first + self._size)
            # An index array makes a copy, which is needed because a model may write to its batch.
            yield _rows(self._arrays, order[rows])

    def epoch(self, again: bool) -> Iterator[Batch]:
        """Yield an epoch. Unless it may start the data `again`, it ends where the data does."""
        if self._steps is None or not again:
            self._current = None
        taken = 0
        while self._steps is None or taken < self._steps:
            is_new = self._current is None
            self._current = self._current or self._one_pass()
            if (batch := next(self._current, None)) is not None:
                taken, self._has_begun = taken + 1, True
                yield batch
                continue
            self._current = None
            if is_new or not again or self._steps is None:
                break
        if not taken and not (again and self._has_begun and self._steps):
            raise ValueError(
                "got no batches: the data is empty, or is an iterator that was used up"
            )
        if self._steps is not None and taken < self._steps:
            self.is_exhausted = True
            warnings.warn(
                f"the data ran out after {taken} of {self._steps} batches: give more, or lower "
                f"{self._steps_name}",
                stacklevel=2,
            )
