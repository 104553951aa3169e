"""What variables and files need of higher layers: the strategy, and the tracer of gradients."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from autocast._numerics.state import OBSERVER

T = TypeVar("T")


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


def traced(variable: Any, value: T) -> T:
    """Return the result of a read of `variable` that found `value`."""
    if (observer := OBSERVER.get()) is not None:
        observer.read(variable)
    tracer = TRACER.get()
    return value if tracer is None else tracer.read(variable, value)
