"""The base class of variables that have a copy on each replica."""

import copy
import textwrap
from collections.abc import Iterable

from autocast._numerics.formats import DType
from autocast._variables.storage import Storage
from autocast._variables.variable import Variable
from autocast._variables.wrapper import unwrap


class DistributedVariable(Variable):
    """A variable made of several copies.

    It reads as the first copy, whose name and options it has, and writes to all of them. A subclass
    may override `read_value` and the methods that write; `create_autocast_variable` honours both.

    Parameters
    ----------
    values
        The copies: distinct variables of one shape and dtype.
    """

    __module__ = "autocast.distribute"

    def __init__(self, values: Iterable[Variable]) -> None:
        copies = [values] if isinstance(values, Variable) else list(values)
        if not copies or not all(
            isinstance(value, Variable) and not isinstance(unwrap(value), DistributedVariable)
            for value in copies
        ):
            kinds = [type(value).__name__ for value in copies]
            raise TypeError(f"expected a plain Variable for each replica, got {kinds}")
        self._copies = tuple(map(unwrap, copies))
        layouts = [(value.shape, value.dtype.name) for value in copies]
        if len(set(layouts)) > 1:
            raise ValueError(f"the copies must have one shape and dtype, got {layouts}")
        if len(set(map(id, self._copies))) < len(copies):
            raise ValueError("got one variable twice, so it would be updated twice: pass copies")
        first = self._copies[0]
        self._name, self._trainable = first.name, first.trainable
        self._constraint = first.constraint
        self._synchronization, self._aggregation = first.synchronization, first.aggregation

    @property
    def values(self) -> tuple[Variable, ...]:
        """The copies, which are never cast."""
        return self._copies

    @property
    def shape(self) -> tuple[int, ...]:
        return self._copies[0].shape

    @property
    def dtype(self) -> DType:
        return self._copies[0].dtype

    def _source(self) -> Storage:
        return self._copies[0]._master()

    def _storages(self) -> tuple[Storage, ...]:
        return tuple(value._source() for value in self._copies)

    def __copy__(self) -> "DistributedVariable":
        duplicate = object.__new__(type(self))
        duplicate.__setstate__(
            self.__getstate__() | {"_copies": tuple(map(copy.copy, self._copies))}
        )
        return duplicate

    def __repr__(self) -> str:
        rows = ",\n".join(f"{i}: {value!r}" for i, value in enumerate(self._copies))
        return f"{type(self).__name__}:{{\n{textwrap.indent(rows, '  ')}\n}}"
