"""What this layer needs to know of the one above it: the current scope, and what a variable is."""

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


def read(value: Any) -> Any:
    return value.read_value() if isinstance(value, Readable) else value
