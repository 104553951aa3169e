"""The base classes of values that stand for an array."""

from collections.abc import Callable
from typing import Any

from autocast._numerics.formats import DType, NDArray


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
