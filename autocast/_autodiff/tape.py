"""The record of a forward pass, and the backward pass over it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from autocast._autodiff.sums import Patch, Sum
from autocast._context import OBSERVER, context_variable, setting
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.formats import DType, NDArray
from autocast._numerics.kernels.frozen import checksum, is_frozen
from autocast._variables.updates import Shape

# Takes the gradient of a result, and returns an operand's. It may be called again, so it must
# change neither its argument nor what it has kept.
Pullback = Callable[[Any], Any]

ALWAYS_COPIED = 1 << 16  # bytes
NOWHERE = -1  # the number of no node


class Recomputation(Protocol):
    """A run of a function under `recompute`."""

    @property
    def drops_pullbacks(self) -> bool:
        """Whether those that are made now will never be called, so need nothing kept for them."""

    def note(self, value: Any) -> None:
        """Take an operand or a setting on which the next operation's pullbacks depend."""

    def exchange(self, name: str, value: Any, pullbacks: list[Pullback]) -> list[Pullback]:
        """Take an operation's name, result and pullbacks, and return those for the tape."""


RECOMPUTATION: ContextVar[Recomputation | None] = context_variable("recomputation", None)


def taken_once() -> contextlib.AbstractContextManager[None]:
    """Return a context for steps that a second run of the same function may not take again."""
    return setting(RECOMPUTATION, None)


class Edge(NamedTuple):
    """How the gradient of a result reaches one operand."""

    node: int
    dtype: DType
    shape: Shape
    pullback: Pullback


def _contents(array: NDArray) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()


class Tape:
    """Nodes are numbered as they are made, so each comes after its operands."""

    def __init__(self) -> None:
        self.is_open = True
        self._numbers = itertools.count()
        self._edges: dict[int, list[Edge]] = {}
        self._borrowed: dict[tuple[int, int], NDArray] = {}
        self._copies: dict[int, NDArray] = {}
        self._required: list[tuple[int, NDArray]] = []
        self._is_spent = False
        self.rounded_to: set[DType] = set()  # the dtypes that gradients will be rounded to
        self.sources: dict[int, int] = {}  # for each node, a bit for each variable that it is from

    def add(self, edges: list[Edge]) -> int:
        node, sources = next(self._numbers), 0
        for edge in edges:
            self.rounded_to.add(edge.dtype)
            sources |= self.sources.get(edge.node, 0)
        self._edges[node], self.sources[node] = edges, sources
        return node

    def reaches(self, node: int, others: set[int]) -> bool:
        """Return whether `node` is one of `others`, or was computed from one."""
        pending, seen, earliest = [node], {node}, min(others, default=node)
        while pending:
            if (node := pending.pop()) in others:
                return True
            operands = {x.node for x in self._edges.get(node, ()) if x.node >= earliest} - seen
            pending += operands
            seen |= operands
        return False

    def keep(self, array: NDArray) -> NDArray:
        """Return the present values of a caller's plain array, for use in the backward pass.

        A small array is copied, so that its buffer can be reused. A large one, such as a batch or a
        frozen weight, is borrowed, and `backward` checks that it has not changed.
        """
        if is_frozen(array) or ((run := RECOMPUTATION.get()) and run.drops_pullbacks):
            return array
        if array.nbytes > ALWAYS_COPIED:
            self._borrowed[id(array), checksum(array)] = array
            return array
        copy = self._copies.get(address := array.__array_interface__["data"][0])
        if copy is None or _contents(copy) != _contents(array):
            copy = self._copies[address] = array.copy("K")
        return copy

    def _check_borrowed(self) -> None:
        for (_, before), array in self._borrowed.items():
            if checksum(array) != before:
                raise ValueError(
                    f"an array of shape {array.shape} was changed in place after it was used, but "
                    "the gradient needs its earlier values: use a copy of it, or a new array"
                )

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """Return a context, within a backward pass, in which steps are traced and then dropped."""
        kept = self._edges, self._borrowed, self._copies, self._required, self.is_open
        self._edges, self._borrowed, self._copies, self._required = {}, {}, {}, []
        self.is_open = True
        try:
            yield
            self._check_borrowed()
        finally:
            self._edges, self._borrowed, self._copies, self._required, self.is_open = kept

    def require(self, node: int) -> None:
        """Have the backward pass visit `node`, a single value, even if no gradient reaches it."""
        self._required.append((node, np.zeros((), np.float32)))

    def backward(
        self, seeds: Iterable[tuple[int, NDArray]], wanted: Sequence[int], repeatable: bool = False
    ) -> list[Sum]:
        """Return the gradients of the nodes `wanted`, which have no operands, from `seeds`.

        This ends the recording. Each saved value is let go once it has been used, unless the pass
        is to be `repeatable`.
        """
        assert not self._is_spent, "the last backward pass was not repeatable"
        self.is_open, self._is_spent = False, not repeatable
        self._check_borrowed()
        sums = {node: Sum(keeps_rows=True) for node in wanted}
        results = [sums[node] for node in wanted]
        for node, seed in (*seeds, *self._required):
            sums.setdefault(node, Sum()).add(seed, dtype_of(seed), seed.shape, is_new=False)
        observer = OBSERVER.get()
        with observer.within(None) if observer else contextlib.nullcontext():
            for node in sorted(self._edges, reverse=True):
                edges = self._edges[node] if repeatable else self._edges.pop(node)
                if edges and node in sums:
                    self._pull(wrap(sums.pop(node).dense()), edges, sums)
        return results

    def _pull(self, gradient: NDArray, edges: list[Edge], sums: dict[int, Sum]) -> None:
        for node, dtype, shape, pullback in edges:
            part = pullback(gradient)
            if part is None:
                continue
            if node not in sums:
                sums[node] = Sum()
            if isinstance(part, Patch):
                sums[node].add_patch(part, dtype, shape)
            else:
                is_new = part is not gradient and type(part) is np.ndarray and part.base is None
                sums[node].add(part, dtype, shape, is_new)

    def close(self) -> None:
        self.is_open, self._is_spent = False, True
        self._edges.clear()
        self.sources.clear()
        self._borrowed.clear()
        self._copies.clear()
