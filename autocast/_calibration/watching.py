"""Follows a variable's values through transposes, reshapes and indices, into products."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch import origins
from autocast._numerics.dispatch.function_table import Kind
from autocast._numerics.dispatch.labels import Labels, of_product
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.value import Tracked
from autocast._numerics.formats import FLOAT32, DType, NDArray

_MOST_MATRICES = 256  # One product is taken apart into at most so many matrices.
_CHECKED = 64  # So many places are checked to see that a matrix is whole rows and columns.


class Use(NamedTuple):
    """A matrix of a variable's values, of which each row was multiplied by each of `inputs`."""

    summed: tuple[int, ...]  # the variable's axes that the columns count through
    rows: NDArray  # their places among the other axes, in C order
    columns: NDArray  # their places among the summed axes
    inputs: NDArray  # The last axes of these count through the columns.


class Listener(Protocol):
    """Hears how one variable is used."""

    shape: tuple[int, ...]

    def multiplied(self, use: Use) -> None: ...

    def used_otherwise(self) -> None: ...


def _place_among(axes: Sequence[int], shape: tuple[int, ...], places: NDArray) -> NDArray:
    indices = np.unravel_index(places, shape)
    found = np.zeros(places.shape, np.intp)
    for axis in axes:
        found = found * shape[axis] + indices[axis]
    return found


def _uses_in(places: NDArray, split: int, inputs: NDArray, shape: tuple[int, ...]) -> list[Use]:
    """Return none unless `places`, whose rows are its axes before `split`, is made of such."""
    firsts = places[(slice(None),) * split + (0,) * (places.ndim - split)].ravel()
    line = places[(0,) * split].ravel()
    summed = tuple(i for i, x in enumerate(np.unravel_index(line, shape)) if np.ptp(x))
    others = [axis for axis in range(len(shape)) if axis not in summed]
    rows, starts = (_place_among(axes, shape, firsts) for axes in (others, summed))
    steps = _place_among(summed, shape, line) - starts[0]
    i, j = (np.linspace(0, len(x) - 1, _CHECKED).astype(np.intp) for x in (firsts, line))
    some = places.flat[(i[:, None] * len(line) + j).ravel()].reshape(_CHECKED, -1)
    is_grid = (_place_among(others, shape, some) == rows[i, None]).all() and (
        _place_among(summed, shape, some) == starts[i, None] + steps[j]
    ).all()
    distinct = np.unique(starts)  # There are several if a reshape has cut a summed axis in two.
    if not is_grid or not summed or len(distinct) > _MOST_MATRICES:
        return []
    return [Use(summed, rows[starts == start], start + steps, inputs) for start in distinct]


def _uses_of(
    own: Labels, places: NDArray, other: Labels, x: NDArray, result: Labels, shape: tuple[int, ...]
) -> list[Use]:
    """Take a product apart into matrices, one for each index of the axes that both sides keep."""
    lengths, of_other = (dict(zip(t, y.shape, strict=True)) for t, y in [(own, places), (other, x)])
    shared = [label for label in own if lengths[label] == of_other.get(label)]
    batch, summed = ([k for k in shared if (k in result) == kept] for kept in (True, False))
    stack = [lengths[label] for label in batch]
    # A label that is repeated would take a diagonal.
    is_plain = len(lengths) == len(own) and len(of_other) == len(other)
    if not (is_plain and summed and places.size and x.size) or math.prod(stack) > _MOST_MATRICES:
        return []
    places, x = (
        y.transpose([t.index(k) for k in (*batch, *(k for k in t if k not in shared), *summed)])
        for t, y in [(own, places), (other, x)]
    )
    split = len(own) - len(shared)
    return [use for i in np.ndindex(*stack) for use in _uses_in(places[i], split, x[i], shape)]


class Watched(Tracked):
    """A read of a variable, or values that have been moved or scaled since."""

    __slots__ = ("_arrange", "_listener", "_value")

    def __init__(self, listener: Listener, value: Any, arrange: Callable[[Any], Any]) -> None:
        """`arrange` moves the values of any array of the variable's shape as these have been."""
        self._listener, self._value, self._arrange = listener, value, arrange

    def _places(self) -> NDArray:
        """Return each value's flat index in the variable. A row of a table costs only its size."""
        shape = self._listener.shape
        dtype = np.min_scalar_type(-math.prod(shape) - 1)
        axes = np.indices(shape, dtype, sparse=True)
        parts = (np.broadcast_to(x * math.prod(shape[i + 1 :]), shape) for i, x in enumerate(axes))
        return functools.reduce(np.add, map(self._arrange, parts))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self._value.dtype  # type: ignore[no-any-return]

    def _materialize(self, unrounded: bool = False) -> Any:
        return self

    def _concrete(self, how: str = "", unrounded: bool = False) -> Any:
        if how:
            self._listener.used_otherwise()
        return self._value

    def _before_write(self, how: str) -> None:
        """The values themselves refuse a write, unless they are a copy."""
        self._listener.used_otherwise()

    def _unrounded(self) -> Any:
        origin = origins.origin_of(self._value)
        return self._converted(
            lambda x: x if origin is None else origins.unrounded(x, origin), None
        )

    def _converted(self, convert: Callable[[Any], Any], limit: float | None) -> Any:
        return Watched(self._listener, convert(self._value), self._arrange)

    def _trace(self, operation: Operation) -> Any:
        result = operation.replaced(_value_of).call()
        watched = [x for x in operation.leaves() if type(x) is Watched]
        if operation.kind in (Kind.SHAPE, Kind.LIKE):
            return result
        if operation.is_product():
            _report_product(operation, watched)
            return result
        if len(watched) == 1 and (moved := self._moved(operation, result)) is not None:
            return moved
        for x in watched:
            x._listener.used_otherwise()
        return result

    def _moved(self, operation: Operation, result: Any) -> Any:
        """Return the result as watched values, or None if it is more than these, rearranged."""
        parts = _nest.leaves(result)
        if operation.targets() or not all(is_float(x) and x.ndim for x in parts):
            return None
        is_scaled = operation.name in ("multiply", "negative") or (
            operation.name == "divide" and operation.first is self
        )
        if operation.kind is Kind.CAST or (
            is_scaled and all(x is self or np.size(x) == 1 for x in operation.args)
        ):
            return self._converted(lambda _: result, None) if result.shape == self.shape else None
        if operation.kind is not Kind.MOVE or operation.first is not self:
            return None

        def arrange(index: int, array: NDArray) -> Any:
            before = self._arrange(array)
            moved = operation.replaced(lambda x: before if x is self else x).call()
            return _nest.leaves(moved)[index]

        arrangers = (functools.partial(arrange, index) for index in range(len(parts)))
        return _nest.map_leaves(lambda x: Watched(self._listener, x, next(arrangers)), result)

    def __repr__(self) -> str:
        return repr(self._value)


def watch(listener: Listener, value: Any) -> Watched:
    return Watched(listener, value, lambda array: array)


def _value_of(x: Any) -> Any:
    return x._value if type(x) is Watched else x


def _contractions(operation: Operation) -> Iterator[tuple[Sequence[Any], list[Labels], Labels]]:
    """Yield the operands and the labels of the sums that a product is, if those are known."""
    if unfold := getattr(operation.function, "contractions", None):
        yield from unfold(*operation.args, **operation.kwargs)
    elif (found := of_product(operation.name, operation.args, dict(operation.kwargs))) is not None:
        yield found


def _report_product(operation: Operation, watched: list[Watched]) -> None:
    heard = set()
    for operands, terms, result in _contractions(operation):
        for side, w in enumerate(operands if len(operands) == 2 else ()):
            if type(w) is Watched and w._listener.shape:
                x, shape = np.asarray(_value_of(operands[1 - side]), FLOAT32), w._listener.shape
                labels = list(terms[side]), list(terms[1 - side])
                for use in _uses_of(labels[0], w._places(), labels[1], x, result, shape):
                    w._listener.multiplied(use)
                    heard.add(id(w._listener))
    for w in watched:
        if id(w._listener) not in heard:
            w._listener.used_otherwise()
