"""`Array`: the ndarray subclass that carries the rules."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import numpy as np

from autocast import _nest
from autocast._context import OBSERVER
from autocast._numerics.dispatch import fast_paths, functions, ufuncs
from autocast._numerics.dispatch.function_table import METHODS, respell
from autocast._numerics.dispatch.operands import NUMPY_VALUES, is_scalar, is_special
from autocast._numerics.dispatch.promotion import require_castable, storable
from autocast._numerics.dispatch.rounding import report_widening, widen
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import FORMATS, NARROW, NDArray

_view: Callable[..., Any] = np.ndarray.view
_getitem: Callable[[Any, Any], Any] = np.ndarray.__getitem__


def wrap(value: Any) -> Any:
    """Return a narrow array or scalar as an Array, and no other value as one."""
    if type(value) is Array:
        return value if value.dtype.type in NARROW else np.asarray(value)
    if isinstance(value, NUMPY_VALUES) and value.dtype.type in NARROW and not is_special(value):
        array = _view(np.asarray(value), Array)
        if not isinstance(value, np.ndarray):
            array._is_scalar = True
        return array
    return value


def _wrap_results(results: Any, outs: Iterable[Any]) -> Any:
    if isinstance(results, _nest.CONTAINERS):
        return _nest.map_leaves(lambda result: _wrap_results(result, outs), results)
    for out in outs:
        if results is out:
            return out
    return wrap(results)


def _overrides(cls: type, hook: str) -> bool:
    """Return whether `cls` has its own idea of a NumPy hook, and so must be asked first."""
    default = getattr(np.ndarray, hook)
    return getattr(cls, hook, default) is not default and not issubclass(cls, Array)


class Array(np.ndarray[Any, np.dtype[Any]]):
    """An array of float16, bfloat16 or float8 values on which NumPy rounds only once.

    Every ufunc, array function and method widens it to float32, computes there, and rounds the
    result. Narrow results are Arrays again, and all others are plain NumPy. A single value is a
    0-d Array. Make one with `autocast.cast`.

    >>> autocast.cast(np.ones(1000), "bfloat16").sum()
    Array(1000, dtype=bfloat16)
    """

    __module__ = "autocast"
    __slots__ = ("_is_scalar",)  # set where NumPy would have given a scalar

    def __new__(cls, *args: Any, **kwargs: Any) -> "Array":
        raise TypeError(
            "Array cannot be called, because ndarray's constructor would take the values for a "
            "shape. Use autocast.cast(np.asarray(values), dtype)."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        outs = kwargs.get("out", ())
        for value in (*inputs, *outs, kwargs.get("where")):
            if _overrides(type(value), "__array_ufunc__"):
                return NotImplemented
        if (observer := OBSERVER.get()) is None:
            return _wrap_results(ufuncs.apply(ufunc, method, inputs, kwargs), outs)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        run = functools.partial(ufuncs.apply, ufunc, method, inputs, dict(kwargs))
        return _wrap_results(
            observer.operation(name, [inputs, kwargs.get("initial")], kwargs, run), outs
        )

    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        if len(types) > 1 and any(_overrides(cls, "__array_function__") for cls in types):
            return NotImplemented
        # A variable gets here if NumPy took it for a sequence, and found Arrays in it.
        args, kwargs = respell(func, tuple(map(read, args)), kwargs)
        outs = (kwargs.get("out"),)
        if (observer := OBSERVER.get()) is None:
            return _wrap_results(functions.apply(func, args, kwargs), outs)
        run = functools.partial(functions.apply, func, args, dict(kwargs))
        return _wrap_results(observer.operation(func.__name__, [args, kwargs], kwargs, run), outs)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return wrap(np.asarray(array)[()] if return_scalar else np.asarray(array))

    def __getitem__(self, key: Any) -> Any:
        item = _getitem(self, key)
        return item if type(item) is Array else wrap(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is not Array or value.dtype is not self.dtype:
            value = storable(value, self.dtype)
        super().__setitem__(key, value)

    def astype(
        self,
        dtype: Any,
        order: Any = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: Any = True,
    ) -> Any:
        dtype, source = np.dtype(dtype), np.asarray(self)
        if dtype.type in FORMATS and dtype.type not in NARROW:
            report_widening(dtype)
        if dtype != self.dtype:
            if dtype.type in FORMATS and casting in ("safe", "same_kind"):
                require_castable(self.dtype, np.empty(0, dtype), casting)
            elif casting not in ("unsafe", "same_value"):
                np.empty(0, self.dtype).astype(dtype, casting=casting)  # raises if it should
            if dtype.type in FORMATS or dtype.kind in "biuc":
                source = storable(source, dtype)
                copy = copy and np.may_share_memory(source, self)
        result = source.astype(dtype, order, copy=copy)
        if casting == "same_value" and not np.array_equal(
            widen(result), widen(np.asarray(self)), equal_nan=True
        ):
            raise ValueError(f"some {self.dtype} values change in {dtype}: use casting='unsafe'")
        if not subok:
            return result
        if result is source and dtype == self.dtype:
            return self
        return wrap(result[()] if is_scalar(self) and not dtype.hasobject else result)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        view = _view(self, *args, **kwargs)
        if view.dtype.kind == "c" and self.dtype.type in NARROW:
            raise TypeError(
                f"cannot view {self.dtype} as {view.dtype}, whose parts are wider floats: widen it "
                "with astype first, in a function under full_precision"
            )
        return wrap(view) if type(view) is Array else view

    def getfield(self, dtype: Any, offset: Any = 0) -> Any:
        return wrap(np.asarray(self).getfield(dtype, offset))

    def fill(self, value: Any) -> None:
        np.asarray(self).fill(storable(value, self.dtype))

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self._rearrange("sort", args, kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self._rearrange("partition", args, kwargs)

    def _rearrange(self, method: str, args: Any, kwargs: Any) -> None:
        wide = widen(np.asarray(self))  # ml_dtypes' own ordering goes wrong at NaN
        getattr(wide, method)(*args, **kwargs)
        self[...] = wide

    def compress(self, condition: Any, axis: Any = None, out: Any = None) -> Any:
        return np.compress(condition, self, axis, out)

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        np.put(self, indices, values, mode)

    def __imatmul__(self, other: Any) -> Any:  # type: ignore[misc]
        # ndarray's own passes `axes`, which keeps a thin product from its kernel.
        if np.ndim(other) < 2 or np.shape(other)[-1] != np.shape(other)[-2]:
            return super().__imatmul__(other)  # which raises
        return np.matmul(self, other, out=self)

    def __trunc__(self) -> int:
        return int(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Unpickling a byte-swapped ml_dtypes array swaps that dtype for the whole process.
        native_order = self if self.dtype.isnative else self.astype(self.dtype.type)
        return np.ndarray.__reduce_ex__(native_order, protocol)

    def __repr__(self) -> str:
        text = "Array" + repr(np.asarray(self)).removeprefix("array")
        name = self.dtype.name  # which NumPy's versions spell in three ways
        return re.sub(rf"dtype=(dtype\({name}\)|'{name}')", f"dtype={name}", text)

    def __str__(self) -> str:
        return str(np.asarray(self))

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __round__(self, ndigits: int | None = None) -> Any:
        if self.ndim:
            raise TypeError(
                f"round() takes a single value, not an Array of shape {self.shape}: use np.round"
            )
        return round(self.item()) if ndigits is None else self.round(ndigits)


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: NDArray, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__ = function.__name__
    method.__qualname__ = f"Array.{function.__name__}"
    method.__doc__ = f"As `numpy.{function.__name__}`."
    return method


def _in_place(name: str) -> Callable[[Array, Any], Any]:
    inherited = getattr(np.ndarray, name)

    def method(self: Array, other: Any) -> Any:
        if is_scalar(self):
            return NotImplemented  # so `total += x` makes a new value, as it does of a scalar
        return inherited(self, other)

    return method


for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(Array, f"__i{_name}__", _in_place(f"__i{_name}__"))
for _name in METHODS["function"].split():
    setattr(Array, _name, _as_method(getattr(np, _name)))

# C goes in front of these methods, and calls them with whatever it declines.
fast_paths.register(Array)
fast_paths.install(
    Array,
    fast_paths.OPERATORS
    | fast_paths.METHODS
    | {
        "__array_function__": ("function", fast_paths.functions()),
        "__getitem__": ("getitem", wrap),
        "__setitem__": ("setitem", None),
        "astype": ("astype", None),
    },
)
