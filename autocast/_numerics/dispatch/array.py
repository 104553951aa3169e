"""`Array`: narrow values that answer NumPy's dispatch."""

import inspect
import operator
import os
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from autocast._numerics import disguise
from autocast._numerics.dispatch.origins import Origin, note_write
from autocast._numerics.dispatch.value import Value, posing_class
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, NDArray, as_numpy_dtype


def _of_narrow(name: str) -> Any:
    return property(operator.attrgetter(f"_narrow.{name}"))


class Array(Value):
    """An array of float16, bfloat16 or float8 values on which NumPy rounds only once.

    Every ufunc, array function and method widens it to float32, computes there, and rounds the
    result. Narrow results are Arrays again, and all others are plain NumPy. A single value is a
    0-d Array, which prints, formats, rounds and converts like a scalar. Make one with `cast`.

    It has ndarray's operators and methods, but is no subclass of it. `np.asarray`, and so any other
    library, gets its exact values in float32. Its `dtype` is a `Format`. In annotations, write
    ``NDArray``, which is what autocast's functions are declared to return.

    Notes
    -----
    The error of a sum does not grow with its length, on any axis. Where float32 would not do, as
    down a column of over 4096 values or for the norm of values near 1e20, it is taken in float64.

    The result of `np.float_power`, and the counts and edges of histograms, are left wide.
    `np.isclose`, `np.allclose` and the sorted table of `np.searchsorted` or `np.digitize` are never
    rounded. `np.nextafter`, `np.spacing` and the limits of `np.nan_to_num` are the narrow format's.

    `nbytes` is the narrow size, but `itemsize` and `strides` describe the float32 copy. A view with
    wide gaps, such as a column, has no `strides`: take those of its `copy()`. The copy of such a
    view is compact, so give `as_strided` the view itself, not ``np.asarray`` of it.

    ``h.view(np.uint16)`` views the narrow bits, and a view as a wider dtype is of the float32 copy.
    There is no buffer, `data`, `ctypes`, `tobytes`, `tofile`, `byteswap` or `getfield`, since
    either meaning would be misread. Nor is there `resize` or `setfield`.

    ``rng.shuffle(h)`` shuffles, though NumPy warns that it may not. pandas holds a list of single
    values as objects, which it cannot plot: give it ``np.asarray`` of the list.

    Examples
    --------
    >>> ones = autocast.cast(np.ones(1000), "bfloat16")
    >>> ones.sum(), np.asarray(ones).dtype
    (Array(1000, dtype=bfloat16), dtype('float32'))
    """

    __module__ = "autocast"
    __slots__ = ("__weakref__", "_is_scalar", "_narrow", "_origin", "_rebinds")

    _narrow: NDArray  # plain, and in native byte order
    _origin: Any  # see origins.py

    def __new__(cls, *args: Any, **kwargs: Any) -> "Array":
        raise TypeError("Array cannot be called: use autocast.cast(np.asarray(values), dtype)")

    __class__ = posing_class(disguise.class_of_array, disguise.ARRAY_POSES)
    ndim, size, nbytes, flags = map(_of_narrow, ("ndim", "size", "nbytes", "flags"))

    def _reshape_in_place(self, shape: Any) -> None:
        view = self._narrow.reshape(shape)
        if view.size and not np.may_share_memory(view, self._narrow):
            raise AttributeError(f"this view cannot take the shape {shape} in place: use reshape")
        note_write(self)
        self._narrow = view

    shape = _of_narrow("shape").setter(_reshape_in_place)

    @property
    def dtype(self) -> Any:
        """The `Format`."""
        return FLOAT32 if disguise.is_called_by_library() else FORMATS[self._narrow.dtype.type]

    @property
    def base(self) -> Any:
        """The Array whose memory this is a view of, or None."""
        base = wrap(self._narrow.base)
        self._before_export()
        return base if type(base) is Array else None

    _reads_as = _of_narrow("dtype")

    def _materialize(self, unrounded: bool = False) -> "Array":
        return self

    def _plain(self, how: str = "", unrounded: bool = False) -> NDArray:
        return self._narrow

    def _before_write(self, how: str) -> None:
        if self._is_scalar:
            raise TypeError(
                f"cannot change a single value through {how}: make an array with x[...]"
            )

    def _before_export(self) -> None:
        if self._narrow.flags.writeable:
            note_write(self)

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        """Return a view of the narrow bits, such as ``h.view(np.uint16)``.

        A dtype of four bytes or more, or a subclass of ndarray, views the float32 copy instead,
        which is read-only. Those are the bits that `itemsize` describes.
        """
        if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
            dtype, type = None, dtype
        if type is not None:
            return np.asarray(self if dtype is None else self.view(dtype)).view(type=type)
        if dtype is None:
            return self[...]
        if (
            dtype := as_numpy_dtype(dtype)
        ).itemsize >= self.itemsize or disguise.is_called_by_library():
            return np.asarray(self).view(dtype)
        self._before_export()
        return wrap(unwrap(self).view(dtype))

    @property
    def flat(self) -> "_Flat":
        """As `ndarray.flat`."""
        return _Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    def dump(self, file: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write a pickle to a file, or to a path."""
        (file.write if hasattr(file, "write") else Path(file).write_bytes)(pickle.dumps(self))

    def __len__(self) -> int:
        return len(self._narrow)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._narrow, self._is_scalar)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> "Array":
        return _unpickled(self._narrow.copy("K"), self._is_scalar)

    def __repr__(self) -> str:
        text = "Array" + repr(self._narrow).removeprefix("array")
        name = self._narrow.dtype.name  # NumPy's versions print this name in three forms.
        return re.sub(rf"dtype=(dtype\({name}\)|'{name}')", f"dtype={name}", text)

    def __str__(self) -> str:
        return str(self._narrow)


class _Flat:
    """An Array's values in C order, to iterate over, index and assign to."""

    def __init__(self, array: Any) -> None:
        self.base, self._values = array, array._narrow.flat

    def __len__(self) -> int:
        return self.base.size  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return wrap(next(self._values))

    def __getitem__(self, key: Any) -> Any:
        return wrap(self.base._narrow.flat[key])

    def __setitem__(self, key: Any, values: Any) -> None:
        if isinstance(key, slice):
            key = np.arange(*key.indices(len(self)))
        elif key is ... or np.asarray(key).dtype == bool:
            key = np.arange(len(self))[key]
        np.put(self.base, key, values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(self.base.ravel(), dtype, copy=copy)


def new_array(
    narrow: NDArray, is_scalar: bool = False, origin: Origin | NDArray | None = None
) -> Array:
    array = object.__new__(Array)
    array._narrow, array._origin = narrow, origin
    array._is_scalar = array._rebinds = is_scalar
    return array


def _unpickled(narrow: NDArray, is_scalar: bool) -> Array:
    """Pickles name this function: do not move it."""
    return new_array(narrow, is_scalar)


def wrap(value: Any) -> Any:
    """Return a plain narrow array or scalar as an Array, and anything else as it is."""
    if type(value) is np.ndarray:
        is_narrow = value.dtype.type in NARROW and value.dtype.isnative
        return new_array(value) if is_narrow else value
    return new_array(np.asarray(value), is_scalar=True) if type(value) in NARROW else value


def unwrap(value: Any) -> Any:
    """Undo `wrap`."""
    if type(value) is not Array:
        return value
    return value._narrow[()] if value._is_scalar else value._narrow
