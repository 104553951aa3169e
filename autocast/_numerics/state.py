"""What this layer needs to know of those above it: scopes, variables, tracing and audits."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from autocast._numerics.formats import DType, NDArray


class Frame(NamedTuple):
    """One open scope. Frames are immutable, so contexts that are copied can share them."""

    dtype: DType | None  # the C extension reads this field and the next by their positions
    narrow: bool
    owner: object
    outer: "Frame | None"


SCOPE: ContextVar[Frame] = ContextVar("autocast_scope", default=Frame(None, False, None, None))  # noqa: B039


class Observer(Protocol):
    """Is told of all narrow work, which then takes the general path."""

    dtype: DType  # what layers are to compute in, whatever their policies

    def operation(self, name: str, operands: Any, options: Any, run: Callable[[], Any]) -> Any:
        """Return ``run()``, which is an operation on an Array."""

    def rounded(self, wide: NDArray, narrow: NDArray, overflowed: bool, name: str) -> None: ...
    def read(self, variable: Any) -> None: ...
    def widened(self, dtype: DType) -> None:
        """Note that a wide dtype was asked for."""

    def within(self, layer: str | None) -> AbstractContextManager[None]:
        """Return a context for the call of a layer, or with None for a backward pass."""

    def pullback(
        self, pullback: Callable[[Any], Any], name: str, size: int
    ) -> Callable[[Any], Any]:
        """Return what is to be called in place of the pullback to an operand of `size` values."""


OBSERVER: ContextVar[Observer | None] = ContextVar("autocast_observer", default=None)


class Readable:
    """Something that stands for an array, which it gives when read."""

    __slots__ = ()

    def read_value(self) -> NDArray:
        raise NotImplementedError


class Tracked:
    """Something that stands for an array of floats while a gradient is taken through it."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def _converted(self, convert: Callable[[Any], Any], limit: float | None) -> Any:
        """Return ``convert(its array)``, a cast that clamps to `limit` if that is not None."""
        raise NotImplementedError

    def _array(self) -> Any:
        """Return its values, which are another object after each write."""
        raise NotImplementedError


def read(value: Any) -> Any:
    return value.read_value() if isinstance(value, Readable) else value
