"""What belongs to the current thread or task: the scope, and the hooks of the higher layers.

Imports point downwards only. Where a lower layer has to call a higher one, the higher one sets one
of the context variables here.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

T = TypeVar("T")


@dataclasses.dataclass(slots=True, eq=False)
class Frame:
    """One open scope. Its place in the stack never changes, so copied contexts can share it."""

    dtype: np.dtype[Any] | None
    narrow: bool
    owner: object
    outer: "Frame | None"
    was_widened: bool = False  # whether a plain array has made a result float32, which layers ask


SCOPE: ContextVar[Frame] = ContextVar("autocast_scope", default=Frame(None, False, None, None))  # noqa: B039


class Observer(Protocol):
    """Is told of all narrow work, which then takes the general path."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """What the layer that is being called is to compute in, whatever its policy."""

    def operation(self, operation: Any, run: Callable[[Any], Any]) -> Any:
        """Return ``run(operation)``, for an `Operation` on Arrays."""

    def rounded(
        self, wide: npt.NDArray[Any], narrow: npt.NDArray[Any], overflowed: bool, name: str
    ) -> None:
        """Note that `wide` was rounded to `narrow`. An overflow is the observer's to report."""

    def read(self, variable: Any, value: Any) -> None:
        """Note that a read of `variable` found `value`, which is None if a part was read."""

    def within(self, layer: str | None) -> AbstractContextManager[None]:
        """Return a context for the call of a layer, or with None for a backward pass."""

    def pullback(
        self, pullback: Callable[[Any], Any], name: str, size: int
    ) -> Callable[[Any], Any]:
        """Return what is to be called in place of the pullback to an operand of `size` values."""


OBSERVER: ContextVar[Observer | None] = ContextVar("autocast_observer", default=None)


class Distributor(Protocol):
    def _create_variable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the variable for a call of `Variable`."""

    def _once(self, label: str, action: Callable[[], None]) -> None:
        """Do `action` for all replicas together. If it raises, they all do."""


STRATEGY: ContextVar[Any] = ContextVar("autocast_strategy", default=None)  # a Distributor, or None


class Tracer(Protocol):
    def follows(self, variable: Any) -> bool:
        """Return whether reads of `variable` are traced."""

    def read(self, variable: Any, value: Any) -> Any:
        """Return what a read of `variable` gives in place of `value`."""

    def stored(self, variable: Any, value: Any) -> Any:
        """Return `value`, which is being written to `variable`, with nothing traced in it."""


TRACER: ContextVar[Tracer | None] = ContextVar("autocast_tracer", default=None)


# Called with each variable that is about to be written.
BEFORE_WRITE: ContextVar[Callable[[Any], None] | None] = ContextVar("autocast_write", default=None)


@contextlib.contextmanager
def setting(hook: ContextVar[T], value: T) -> Iterator[None]:
    token = hook.set(value)
    try:
        yield
    finally:
        hook.reset(token)
