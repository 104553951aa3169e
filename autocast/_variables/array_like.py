"""Makes something that can be read act, in every use, as the array that it reads as."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch import functions
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.function_table import Kind, arguments_of, kind_of, respell
from autocast._numerics.dispatch.value import Readable, read
from autocast._numerics.formats import DType, NDArray, holds

T = TypeVar("T")


def refuse_change(how: str) -> NoReturn:
    raise TypeError(
        f"cannot change a variable through {how}, which would only reach the value read from it. "
        "Use its assign, assign_add or scatter_* methods, or v[i] = x."
    )


def read_key(key: Any) -> Any:
    return tuple(map(read, key)) if isinstance(key, tuple) else read(key)


def _require_unrounded(variable: "ArrayLike", how: str) -> None:
    if variable.cast_dtype != variable.dtype and not holds(variable.cast_dtype, variable.dtype):
        raise TypeError(
            f"{how} of a variable in this scope would store its rounded cast, not its master. Use "
            "autocast.save, or the variable's numpy()."
        )


def _unary(function: Callable[[Any], T]) -> Callable[["ArrayLike"], T]:
    return lambda self: function(self.read_value())


def _binary(function: Callable[[Any, Any], T]) -> Callable[["ArrayLike", Any], T]:
    return lambda self, other: function(self.read_value(), other)


def _operator(function: Callable[[Any, Any], Any]) -> Callable[["ArrayLike", Any], NDArray]:
    return _binary(function)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[["ArrayLike", Any], NDArray]:
    return lambda self, other: function(other, self.read_value())


def _attribute(name: str) -> Any:
    return property(lambda self: getattr(self.read_value(), name), doc=f"`{name}` of the value.")


def _named(method: Callable[..., Any], name: str, doc: str) -> Callable[..., Any]:
    method.__name__, method.__qualname__, method.__doc__ = name, f"Variable.{name}", doc
    return method


def _method(name: str) -> Callable[..., Any]:
    def method(self: "ArrayLike", /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _nest.map_leaves(read, (args, kwargs))
        return getattr(self.read_value(), name)(*args, **kwargs)

    return _named(method, name, f"`ndarray.{name}` of the value that is read.")


def _file_writer(name: str) -> Callable[..., Any]:
    write = _method(name)

    @functools.wraps(write)
    def method(self: "ArrayLike", /, *args: Any, **kwargs: Any) -> Any:
        _require_unrounded(self, f"{name}()")
        return write(self, *args, **kwargs)

    return method


def _function(name: str) -> Callable[..., Any]:
    """Make a method of the NumPy function that does the same, and can look at ``out``."""
    function = getattr(np, name)

    def method(self: "ArrayLike", /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    return _named(method, name, f"`numpy.{name}` of the value that is read.")


def _refused(name: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: refuse_change(f"{name}()")


class ArrayLike(Readable):
    """Subclasses give `read_value`, `dtype`, `cast_dtype`, `shape` and `_select`."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def cast_dtype(self) -> DType:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _select(self, pick: Callable[[NDArray], Any], key: Any) -> Any:
        """Return a copy of ``pick(self.read_value())``, having cast no more than that.

        `key` is a nest of the indices that `pick` uses, which ranks that read together compare.
        """
        raise NotImplementedError

    # What needs no read

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        return "cpu"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a variable with no axes")
        return self.shape[0]

    # Partial reads

    def __getitem__(self, key: Any) -> Any:
        key = read_key(key)
        return self._select(lambda array: array[key], key)

    # NumPy's protocols

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        value = np.asanyarray(self.read_value())  # which raises while the variable is traced
        if dtype is None or value.dtype == dtype:
            return value.copy() if copy else value
        if copy is False:
            raise ValueError(f"cannot read {value.dtype} as {dtype} without a copy: allow one")
        return value.astype(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at" and isinstance(inputs[0], Readable):
            refuse_change(f"{ufunc.__name__}.at")
        if kwargs:
            if any(isinstance(out, Readable) for out in kwargs.get("out", ())):
                refuse_change("out=")
            kwargs = {key: read(value) for key, value in kwargs.items()}
        return getattr(ufunc, method)(*map(read, inputs), **kwargs)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        args, kwargs = respell(function, args, kwargs)
        arguments = arguments_of(function, args, kwargs)
        first, kind = next(iter(arguments.values()), None), kind_of(function)
        if isinstance(kwargs.get("out"), Readable) and kind is not Kind.SAVE:
            refuse_change("out=")
        variables = [x for x in _nest.leaves([args, kwargs]) if isinstance(x, ArrayLike)]
        if not variables:
            return wrap(functions.apply(function, args, kwargs))  # called with like=
        for variable in variables if kind is Kind.SAVE else ():
            _require_unrounded(variable, f"np.{function.__name__}")

        def with_first() -> Callable[[Any], Any]:
            """Return the call less its first argument. It reads nothing, so is safe in a lock."""
            named = {key: kwargs[key] for key in list(arguments)[1:] if key in kwargs}
            rest, named = _nest.map_leaves(read, (args[1:], named))
            return lambda value: function(value, *rest, **named)

        if isinstance(first, ArrayLike):
            if kind is Kind.WRITE or (function is np.nan_to_num and arguments.get("copy") is False):
                refuse_change(f"np.{function.__name__}")
            if kind in (Kind.LIKE, Kind.SHAPE):
                blank = np.broadcast_to(np.zeros((), first.dtype), first.shape)
                return wrap(with_first()(wrap(blank)))
            if function is np.take and "out" not in kwargs:
                return first._select(with_first(), list(arguments.values())[1:])
        args, kwargs = _nest.map_leaves(read, (args, kwargs))
        return function(*args, **kwargs)

    # Python's protocols

    __hash__ = None  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read_value())

    def __format__(self, spec: str) -> str:
        return format(self.read_value(), spec) if spec else str(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        value: Any = self.read_value()
        return round(value[()], ndigits)

    __bool__, __int__, __float__ = _unary(bool), _unary(int), _unary(float)
    __complex__, __index__ = _unary(complex), _unary(operator.index)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(abs), _unary(operator.invert)
    __contains__ = _binary(operator.contains)

    __add__, __radd__ = _operator(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _operator(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _operator(operator.mod), _reflected(operator.mod)
    __divmod__, __rdivmod__ = _binary(divmod), _binary(lambda a, b: divmod(b, a))
    __pow__, __rpow__ = _operator(operator.pow), _reflected(operator.pow)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _reflected(operator.matmul)
    __and__, __rand__ = _operator(operator.and_), _reflected(operator.and_)
    __or__, __ror__ = _operator(operator.or_), _reflected(operator.or_)
    __xor__, __rxor__ = _operator(operator.xor), _reflected(operator.xor)
    __lshift__, __rlshift__ = _operator(operator.lshift), _reflected(operator.lshift)
    __rshift__, __rrshift__ = _operator(operator.rshift), _reflected(operator.rshift)

    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)

    # ndarray's other members. They are spelled out so that editors and type checkers see them.

    real, imag, flat = map(_attribute, ("real", "imag", "flat"))
    flags, strides = map(_attribute, ("flags", "strides"))

    all, any, max, min = map(_function, ("all", "any", "max", "min"))
    sum, prod, cumsum, cumprod = map(_function, ("sum", "prod", "cumsum", "cumprod"))
    mean, var, std, trace = map(_function, ("mean", "var", "std", "trace"))
    argmax, argmin, dot, round = map(_function, ("argmax", "argmin", "dot", "round"))
    take, conj, conjugate = _function("take"), _method("conj"), _method("conjugate")

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """`numpy.clip` of the value that is read."""
        return np.clip(self, min, max, out, **kwargs)

    def compress(self, condition: Any, axis: Any = None, out: Any = None) -> Any:
        """`numpy.compress` of the value that is read."""
        return np.compress(condition, self, axis, out)

    argsort, argpartition, nonzero = map(_method, ("argsort", "argpartition", "nonzero"))
    searchsorted, choose, repeat = map(_method, ("searchsorted", "choose", "repeat"))
    ravel, flatten, squeeze = map(_method, ("ravel", "flatten", "squeeze"))
    swapaxes, diagonal, view = map(_method, ("swapaxes", "diagonal", "view"))
    astype, copy, byteswap, getfield = map(_method, ("astype", "copy", "byteswap", "getfield"))
    item, tolist, tobytes = map(_method, ("item", "tolist", "tobytes"))
    dumps, to_device = map(_method, ("dumps", "to_device"))
    tofile, dump = map(_file_writer, ("tofile", "dump"))

    fill, put, sort, partition = map(_refused, ("fill", "put", "sort", "partition"))
    resize, setfield, setflags = map(_refused, ("resize", "setfield", "setflags"))
