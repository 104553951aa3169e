"""What variables and files need of a distribution strategy, which lives in a higher layer."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class Distributor(Protocol):
    def _create_variable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the variable for a call of `Variable`, or None if a plain one will do."""

    def _once(self, label: str, action: Callable[[], None]) -> None:
        """Do `action` for all replicas together. If it raises, they all do."""


STRATEGY: ContextVar[Any] = ContextVar("autocast_strategy", default=None)  # a Distributor, or None
