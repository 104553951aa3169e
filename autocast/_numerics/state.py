"""What this layer needs to know of those above it: the scope, variables and traced values."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from autocast._numerics.formats import DType, NDArray


class Frame(NamedTuple):
    """One open scope. Frames are immutable, so contexts that are copied can share them."""

    dtype: DType | None
    narrow: bool  # the C extension reads this field by its position
    owner: object
    outer: "Frame | None"


SCOPE: ContextVar[Frame] = ContextVar("autocast_scope", default=Frame(None, False, None, None))  # noqa: B039


class Readable:
    """Something that stands for an array, which it gives when read."""

    __slots__ = ()

    def read_value(self) -> NDArray:
        raise NotImplementedError

    def _operand(self) -> NDArray:
        """As `read_value`, for an operator, which may be lent an array object that others share."""
        return self.read_value()


class Tracked:
    """Something that stands for an array of floats while a gradient is taken through it."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def _converted(self, convert: Callable[[Any], Any], limit: float | None) -> Any:
        """Return ``convert(its array)``, a cast that clamps to `limit` if that is not None."""
        raise NotImplementedError


def read(value: Any) -> Any:
    return value.read_value() if isinstance(value, Readable) else value
