"""Live transposes and reshapes of a variable."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import numpy as np
import numpy.typing as npt

from autocast import _nest
from autocast._context import SCOPE, without_weights
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.quantized import picks_rows
from autocast._numerics.dispatch.value import Readable, read
from autocast._numerics.formats import NARROW, DType, NDArray, public_dtype
from autocast._variables.selections import is_indexed_to_update

if TYPE_CHECKING:
    from autocast._numerics.dispatch.signatures import Ints, Order

_ANSWERED = (np.take, np.transpose, np.matrix_transpose, np.reshape)


def read_key(key: Any) -> Any:
    return tuple(map(read, key)) if isinstance(key, tuple) else read(key)


class Viewable(Readable):
    """A variable or a view of one. An index reads a part of it, and its transposes follow it."""

    __slots__ = ()

    @property
    def cast_dtype(self) -> DType:
        """The dtype that the variable reads as now. A narrow one is a `Format`."""
        return public_dtype(self._reads_as)

    def numpy(self) -> NDArray:
        raise NotImplementedError

    def _select(self, pick: Callable[[NDArray], Any], key: Any, are_rows: bool = False) -> NDArray:
        """Return a copy of ``pick(self.read_value())``, having cast no more than that.

        `key` is a nest of the indices that `pick` uses, which ranks that read together compare.
        `are_rows` says that it leaves the last axis whole, which matters under ``weights=`` alone.
        """
        raise NotImplementedError

    def __getitem__(self, key: Any) -> NDArray:
        key = read_key(key)
        if SCOPE.get().weights is None:
            return self._select(lambda array: array[key], key)
        caller = sys._getframe(1)
        if is_indexed_to_update(caller.f_code, caller.f_lasti):
            with without_weights():  # What is read will be written back, so it is the master's.
                return self._select(lambda array: array[key], key)
        return self._select(lambda array: array[key], key, picks_rows(key, self.ndim))

    @property
    def __array_struct__(self) -> Any:
        """NumPy tries this before `__array__`, from which ``plain.dot(v)`` would ask a copy."""
        if dtype_of(self).type in NARROW:
            raise AttributeError("__array_struct__")
        return np.asarray(self.__array__()).__array_struct__

    def __index__(self) -> int:
        return operator.index(self._plain())

    def _answer(self, operation: Operation) -> Any:
        function = operation.function
        if function not in _ANSWERED or "out" in operation.kwargs:
            return NotImplemented
        _, *rest = operation.arguments.items()
        options = _nest.map_leaves(read, dict(rest))
        if function is np.take:
            are_rows = options.get("axis") in range(self.ndim - 1)
            return self._select(lambda x: np.take(x, **options), [*options.values()], are_rows)
        if function is np.reshape:
            return self.reshape(options.pop("shape", options.pop("newshape", None)), **options)
        return self.transpose(options.get("axes")) if function is np.transpose else self.mT

    def _before_write(self, how: str) -> NoReturn:
        raise TypeError(
            f"cannot change a variable through {how}, which would only reach the value read from "
            "it. Use its assign, assign_add or scatter_* methods, or v[i] = x."
        )

    @property
    def T(self) -> VariableView:
        """A live, read-only view with the axes reversed."""
        return VariableView(self, "transpose", (), self.shape[::-1])

    @property
    def mT(self) -> VariableView:
        """A live, read-only view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the shape is {self.shape}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Ints | None) -> VariableView:
        """Return a live, read-only view with the axes permuted.

        Each use of the view reads the variable as it is then, in the scope that is open then.

        Parameters
        ----------
        *axes
            As for `ndarray.transpose`. By default they are reversed.

        Raises
        ------
        ValueError
            If `axes` does not name each axis once.
        """
        # NumPy reads the arguments, on an empty array whose lengths are the numbers of its axes.
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        return VariableView(self, "transpose", order, tuple(self.shape[axis] for axis in order))

    @overload
    def reshape(self, *shape: Ints, order: Order = ..., copy: Literal[True]) -> NDArray: ...
    @overload
    def reshape(
        self, *shape: Ints, order: Order = ..., copy: Literal[False] | None = ...
    ) -> VariableView: ...
    @overload
    def reshape(self, *shape: Ints, order: Order = ..., copy: bool) -> NDArray | VariableView: ...
    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        """Return a live, read-only view in another shape, as `transpose` does.

        Parameters
        ----------
        *shape, order
            As for `ndarray.reshape`.
        copy
            If true, return an array: a copy of what the view reads as now.

        Raises
        ------
        ValueError
            If `shape` has another size, or `order` is not ``"C"``, ``"F"`` or ``"A"``.
        """
        order = str(order or "C").upper()
        if order == "A":
            order = "F" if self.flags.fnc else "C"
        if order not in ("C", "F"):
            raise ValueError(f"a variable is reshaped with order 'C', 'F' or 'A', got {order!r}")
        found = np.broadcast_to(0, self.shape).reshape(*shape).shape
        if order == "F":
            view = self.T.reshape(found[::-1]).T
        else:
            view = VariableView(self, "reshape", (found,), found)
        return view.copy() if copy else view


class VariableView(Viewable):
    """A variable, transposed or reshaped. Each use reads the variable as it is then.

    Pickles name this class: do not move it.
    """

    __slots__ = ("_arguments", "_method", "_shape", "_source")

    def __init__(
        self, source: Viewable, method: str, arguments: tuple[Any, ...], shape: tuple[int, ...]
    ) -> None:
        self._source, self._method, self._arguments, self._shape = source, method, arguments, shape

    if TYPE_CHECKING:  # The dtype keeps NumPy's stubs from making `Any` of a product with it.

        def __array__(
            self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
        ) -> npt.NDArray[np.float32]: ...

    def _arrange(self, array: NDArray) -> NDArray:
        return getattr(array, self._method)(*self._arguments)  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self._source.dtype

    @property
    def _reads_as(self) -> DType:
        return self._source._reads_as

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def _strategy(self) -> Any:
        return getattr(self._source, "_strategy", None)

    def _materialize(self, unrounded: bool = False) -> Any:
        value = self._arrange(self._source._materialize(unrounded))
        if self._method == "reshape":
            value.flags.writeable = False  # It may be a copy, to which a write would be lost.
        return value

    def read_value(self) -> NDArray:
        """Return a read-only snapshot, cast as the variable's is."""
        return self._materialize()  # type: ignore[no-any-return]

    def numpy(self) -> NDArray:
        """Return a copy in the master's dtype, whatever the scope."""
        return self._arrange(self._source.numpy())

    def _select(self, pick: Callable[[NDArray], Any], key: Any, are_rows: bool = False) -> Any:
        return self._source._select(lambda array: pick(self._arrange(array)), [self._shape, key])

    def __reduce__(self) -> tuple[Any, ...]:
        return VariableView, (self._source, self._method, self._arguments, self._shape)

    def __repr__(self) -> str:
        return f"<view with shape={self.shape} of {self._source!r}>"

    def _before_write(self, how: str) -> NoReturn:
        raise TypeError(
            f"cannot change a variable through {how}: a transposed or reshaped view of it is "
            "read-only. Write to the variable, with assign, assign_add, scatter_* or v[i] = x."
        )
