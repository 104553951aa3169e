"""Live transposes and reshapes of a variable."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from autocast._numerics.formats import DType, NDArray
from autocast._variables.array_like import ArrayLike


class Viewable(ArrayLike):
    """An ArrayLike whose transposes and reshapes follow it. Subclasses also give `numpy`."""

    __slots__ = ()

    def numpy(self) -> NDArray:
        raise NotImplementedError

    @property
    def T(self) -> "VariableView":
        """A live, read-only view with the axes reversed."""
        return VariableView(self, "transpose", (), self.shape[::-1])

    @property
    def mT(self) -> "VariableView":
        """A live, read-only view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the shape is {self.shape}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Any) -> "VariableView":
        """Return a live, read-only view with the axes permuted, as `ndarray.transpose` has them."""
        # NumPy reads the arguments, on an empty array whose lengths are the numbers of its axes.
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        return VariableView(self, "transpose", order, tuple(self.shape[axis] for axis in order))

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        """Return a live, read-only view in another shape; with ``copy=True``, a copy of a read."""
        if order not in ("C", "F"):
            raise ValueError(f"a variable is reshaped with order 'C' or 'F', got {order!r}")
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

    def _arrange(self, array: NDArray) -> NDArray:
        return getattr(array, self._method)(*self._arguments)  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self._source.dtype

    @property
    def cast_dtype(self) -> DType:
        return self._source.cast_dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def _strategy(self) -> Any:
        return getattr(self._source, "_strategy", None)

    def read_value(self) -> NDArray:
        """Return a read-only snapshot, cast as the variable's is."""
        value = self._arrange(self._source.read_value())
        if self._method == "reshape":
            value.flags.writeable = False  # it may have had to copy
        return value

    def numpy(self) -> NDArray:
        """Return a copy in the master's dtype, whatever the scope."""
        return self._arrange(self._source.numpy())

    def _select(self, pick: Callable[[NDArray], Any], key: Any) -> Any:
        return self._source._select(lambda array: pick(self._arrange(array)), [self._shape, key])

    def __reduce__(self) -> tuple[Any, ...]:
        return VariableView, (self._source, self._method, self._arguments, self._shape)

    def __repr__(self) -> str:
        return f"<view with shape={self.shape} of {self._source!r}>"

    def _refuse(self, *args: Any) -> NoReturn:
        raise TypeError(
            "a transposed or reshaped view of a variable is read-only: write to the variable "
            "itself, with assign, assign_add, scatter_* or v[i] = x"
        )

    # Without these, ``view += x`` would quietly bind the name to a sum and change nothing.
    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = _refuse
    __imod__ = __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _refuse
    __ilshift__ = __irshift__ = _refuse
