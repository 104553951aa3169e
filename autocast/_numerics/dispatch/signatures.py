"""Types of the arguments of ndarray's methods, and of `cast` and its kin, for type checkers."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from autocast._numerics.formats import NDArray

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Order: TypeAlias = Literal["K", "A", "C", "F"] | None
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


class ArrayObject(Protocol):
    """An array or a NumPy scalar, a variable, or another library's tensor, but no list or number.

    Overloads for these and for containers must not overlap, as one for `object` would. If they did,
    mypy would make `Any` of the result for an ``NDArray[Any]``.
    """

    def __array__(self) -> Any: ...


class Truth(Protocol):
    def __call__(
        self,
        axis: Ints | None = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        *,
        where: npt.ArrayLike = True,
    ) -> npt.NDArray[np.bool_]: ...


class Extreme(Protocol):
    def __call__(
        self,
        axis: Ints | None = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        initial: npt.ArrayLike = ...,
        where: npt.ArrayLike = True,
    ) -> NDArray: ...


class Position(Protocol):
    def __call__(
        self,
        axis: SupportsIndex | None = None,
        out: NDArray | None = None,
        *,
        keepdims: bool = False,
    ) -> npt.NDArray[np.intp]: ...


class Total(Protocol):
    def __call__(
        self,
        axis: Ints | None = None,
        dtype: npt.DTypeLike | None = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        initial: npt.ArrayLike = ...,
        where: npt.ArrayLike = True,
    ) -> NDArray: ...


class Mean(Protocol):
    def __call__(
        self,
        axis: Ints | None = None,
        dtype: npt.DTypeLike | None = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        *,
        where: npt.ArrayLike = True,
    ) -> NDArray: ...


class Spread(Protocol):
    def __call__(
        self,
        axis: Ints | None = None,
        dtype: npt.DTypeLike | None = None,
        out: NDArray | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: npt.ArrayLike = True,
        mean: npt.ArrayLike = ...,
        correction: float = ...,
    ) -> NDArray: ...
