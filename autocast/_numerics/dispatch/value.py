"""`Value`: the one place where ndarray's operators, methods and protocols are spelled out."""

from __future__ import annotations

import functools
import math
import opcode
import operator
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, SupportsIndex

import numpy as np
import numpy.typing as npt

from autocast._context import SCOPE, without_weights
from autocast._numerics import disguise, dlpack
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, DType, NDArray, storage_of
from autocast._numerics.kernels.backend import NATIVE, native
from autocast._numerics.kernels.conversion import to_float32, to_integers

if TYPE_CHECKING:
    from autocast._numerics.dispatch import signatures
    from autocast._numerics.dispatch.signatures import Casting, Ints, Order

Function = Callable[..., Any]
Operator = Callable[[Any, npt.ArrayLike], NDArray]
InPlace = Callable[[Any, npt.ArrayLike], Any]

_ARRAY_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_function__", "__array_priority__")
USUAL_POWERS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}  # ndarray's `**` uses these too.


def _is_foreign(cls: type) -> bool:
    """Return whether `cls` is another library's array, such as a Series or a masked array."""
    if issubclass(cls, Value | np.generic):
        return False
    if not issubclass(cls, np.ndarray):
        return any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS)
    if isinstance(priority := cls.__array_priority__, int | float) and priority < 0:
        return False  # It yields to plain arrays, as a memory map does.
    return any(getattr(cls, name) is not getattr(np.ndarray, name) for name in _ARRAY_PROTOCOLS)


is_foreign: Callable[[type], bool] = functools.lru_cache(256)(_is_foreign)


def _operator(ufunc: np.ufunc, python: Function, reflected: bool = False) -> Operator:
    def method(self: Value, other: Any) -> Any:
        if isinstance(other, _OPERANDS) and not is_foreign(type(other)):
            return ufunc(other, self) if reflected else ufunc(self, other)
        if getattr(other, "__array_ufunc__", NotImplemented) is None:
            return NotImplemented
        # ndarray's own operator knows when to defer, as to a sparse matrix.
        own = np.asarray(self._concrete(unrounded=True) if ufunc in _COMPARISONS else self)
        return python(other, own) if reflected else python(own, other)

    return method


def require_assigned_back() -> None:
    """Refuse an in-place operator on a variable's slice, unless the statement is ``v[key] += x``.

    Python applies the operator alike in that statement and in ``row = v[key]; row += x``, where the
    write would be lost. They differ only in the instruction that stores the result.
    """
    caller = sys._getframe(2)
    following = caller.f_code.co_code[caller.f_lasti :: 2]
    names = (opcode.opname[code] for code in following)
    if next((x for x in names if x.startswith("STORE_")), "") not in (
        "STORE_SUBSCR",
        "STORE_SLICE",
    ):
        raise ValueError(
            "this slice of a variable is read-only, since a write to it would not reach the "
            "variable: write v[key] += x with a plain array x, or change a copy() of the slice"
        )


def _operators(ufunc: np.ufunc, python: Function) -> tuple[Operator, Operator, InPlace]:
    """Return an operator, its reflection and its in-place form."""

    def in_place(self: Value, other: Any) -> Any:
        if not self._rebinds:
            return self._update(ufunc, other)
        if not self._is_scalar:
            require_assigned_back()
        return NotImplemented

    return _operator(ufunc, python), _operator(ufunc, python, reflected=True), in_place


def _method(function: Any, name: str = "") -> Callable[..., NDArray]:
    def method(self: Value, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__ = name or function.__name__
    method.__qualname__ = f"Value.{method.__name__}"
    method.__doc__ = f"As `numpy.{function.__name__}`."
    return method


def _of_bytes(name: str) -> Any:
    """Return a member of ndarray that deals in raw bytes, and so is refused for a narrow dtype."""

    def get(self: Value) -> Any:
        if storage_of(self.dtype).type in NARROW:
            raise AttributeError(
                f"{self.dtype} values have no {name}, since their dtype converts to float32 and "
                "their bytes would be misread. Use np.asarray(x) for float32, or "
                "np.asarray(x, x.dtype.storage) for the narrow bits."
            )
        return getattr(np.asarray(self), name)

    return property(get, doc=f"`ndarray.{name}` of ``np.asarray(self)``, unless that is narrow.")


def posing_class(class_of: Callable[[Any], type], poses: dict[str, bool]) -> Any:
    """Return a ``__class__`` of disguise.py's. It is fast, since every failing isinstance asks."""
    return property(native.FastPath("class", poses, class_of) if NATIVE else class_of)


def astype(x: Any, dtype: Any, **options: Any) -> Any:
    """The method as a function, since `np.astype` lacks most of its options."""
    return x.astype(dtype, **options)


class Value:
    """Stands for an array in NumPy code. Arrays, variables and traced values are all of this class.

    Each operator and method is a call of a NumPy function, and each such call comes back through
    NumPy's protocols to the dispatcher. A subclass gives `shape`, `dtype` and `_materialize`.
    """

    __slots__ = ()

    _dispatch: ClassVar[Function]  # dispatcher.py sets this, and NumPy's two protocols.
    __array_ufunc__: ClassVar[Function]
    __array_function__: ClassVar[Function]

    _is_scalar: Any = False  # whether NumPy would have a scalar in its place
    _is_quantized: Any = False  # whether it is a QuantizedArray, traced or not
    # For a scalar, or a variable's slice, ``x += y`` makes a new value.
    _rebinds: Any = False

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    __numpy_dtype__ = property(disguise.dtype_for_finfo)

    def _materialize(self, unrounded: bool = False) -> Any:
        """Return a plain array, an Array or a traced value. `unrounded` asks for a master."""
        raise NotImplementedError

    # What a subclass may also override

    @property
    def _reads_as(self) -> DType:
        """The real dtype of what `_materialize` gives."""
        return storage_of(self.dtype)

    def _decoded(self, unrounded: bool = False) -> Any:
        """Return a quantized value as an array, traced if it is, and any other as it is."""
        return self

    def _answer(self, operation: Any) -> Any:
        """Do an operation whose first argument this is without materializing it all, if it can."""
        return NotImplemented

    def _before_write(self, how: str) -> None:
        """Raise unless NumPy may write to the values."""
        raise TypeError(f"cannot change {type(self).__name__} through {how}: write to a copy()")

    def _before_export(self) -> None:
        """Prepare for the values' memory to be handed out."""

    def _update(self, ufunc: np.ufunc, other: Any) -> Any:
        """Do an in-place operator."""
        if ufunc is np.matmul and np.ndim(other) < 2:
            raise ValueError(f"@= needs a matrix on its right, got shape {np.shape(other)}: use @")
        return ufunc(self, other, out=(self,))

    def _concrete(self, how: str = "", unrounded: bool = False) -> Any:
        """Return a plain array or an Array. Where a gradient would be lost, `how` says to what."""
        value = self._materialize(unrounded)
        is_final = value is self or not isinstance(value, Value)
        return value if is_final else value._concrete(how, unrounded)

    def _plain(self, how: str = "", unrounded: bool = False) -> Any:
        """As `_concrete`, with a plain narrow array in place of an Array."""
        value: Any = self._concrete(how, unrounded)
        return value._narrow if issubclass(type(value), Value) else value

    # Description

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the values in their real dtype."""
        return self.size * storage_of(self.dtype).itemsize

    @property
    def itemsize(self) -> int:
        """That of ``np.asarray(self)``, which is 4 for a narrow dtype."""
        dtype = storage_of(self.dtype)
        return (FLOAT32 if dtype.type in NARROW else dtype).itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of ``np.asarray(self)``, which count 4 bytes for a narrow value.

        Raises
        ------
        AttributeError
            For a narrow view with wide gaps, such as a column. Take the strides of its `copy()`.
        """
        array: NDArray = self._plain(unrounded=True)
        return disguise.float32_strides(array) if array.dtype.type in NARROW else array.strides

    @property
    def flags(self) -> Any:
        """The flags of the memory that holds the values, or of a variable's master."""
        return self._plain(unrounded=True).flags

    @property
    def device(self) -> str:
        """Always ``"cpu"``."""
        return "cpu"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    # Conversions

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        array = np.asarray(self._plain("Conversion to an ndarray", unrounded=True))
        wanted = None if dtype is None else np.dtype(dtype)
        if array.dtype.type not in NARROW:
            return np.array(array, wanted, copy=copy)
        if wanted is not None and wanted == array.dtype:
            self._before_export()
            return np.array(array, copy=copy)
        if copy is False:
            raise ValueError(
                f"cannot convert {array.dtype} values without a copy, since NumPy gets them as "
                "float32: allow one, or ask for the narrow bits with np.asarray(x, x.dtype.storage)"
            )
        if wanted is not None and wanted.kind in "iu":
            return to_integers(to_float32(array), wanted)
        if copy or (wanted is not None and wanted != FLOAT32):
            return np.asarray(to_float32(array), wanted)
        return disguise.float32_copy(array, to_float32, sys._getframe().f_back)

    def __dlpack__(self, **options: Any) -> Any:
        """Export the values in their real dtype, as for ``torch.from_dlpack``."""
        if disguise.is_called_by_library():
            return dlpack.export(np.asarray(self), **options)
        self._before_export()
        return dlpack.export(np.asarray(self._plain("DLPack", unrounded=True)), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._plain())

    def __int__(self) -> int:
        return int(self._plain())

    __trunc__ = __int__

    def __float__(self) -> float:
        return float(self._plain("float()"))

    def __complex__(self) -> complex:
        return complex(self._plain("complex()"))

    def __round__(self, ndigits: int | None = None) -> Any:
        if self.ndim:
            raise TypeError(
                f"round() takes a single value, not an array of shape {self.shape}: use np.round"
            )
        return round(self._plain().item()) if ndigits is None else np.round(self, ndigits)

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        return format(self._plain() if self.ndim else self._plain().item(), spec)

    def item(self, *index: Ints) -> Any:
        """As `ndarray.item`."""
        return self._plain("item()").item(*index)

    def tolist(self) -> Any:
        """As `ndarray.tolist`."""
        return self._plain("tolist()").tolist()

    def view(self, *args: Any, **kwargs: Any) -> Any:
        """As `ndarray.view`."""
        return self._concrete("view()").view(*args, **kwargs)

    def astype(
        self,
        dtype: npt.DTypeLike,
        order: Order = "K",
        casting: Casting = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> NDArray:
        """As `ndarray.astype`. A narrow value stays an Array, and a cast to integers saturates.

        Like NumPy, it knows only full names, so ``"f16"`` means 16 bytes. `cast` knows short ones.
        """
        options = {"order": order, "casting": casting, "subok": subok, "copy": copy}
        return Value._dispatch(astype, (self, dtype), options)  # type: ignore[no-any-return]

    def to_device(self, device: str, /, *, stream: None = None) -> Any:
        """As `ndarray.to_device`. The only device is ``"cpu"``."""
        np.empty(0).to_device(device, stream=stream)  # type: ignore[arg-type]  # which checks them
        return self

    def dumps(self) -> bytes:
        """Return a pickle."""
        return pickle.dumps(self)

    def dump(self, file: str | os.PathLike[str] | IO[bytes]) -> None:
        """As `ndarray.dump`."""
        self._concrete("dump()", unrounded=True).dump(file)

    data, ctypes, tobytes, tofile = map(_of_bytes, ("data", "ctypes", "tobytes", "tofile"))
    byteswap, getfield = map(_of_bytes, ("byteswap", "getfield"))

    # Items

    def __getitem__(self, key: Any) -> Any:
        return Value._dispatch(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: npt.ArrayLike) -> None:
        Value._dispatch(operator.setitem, (self, key, value), {})

    def __iter__(self) -> Iterator[Any]:
        value = self._materialize()
        return map(value.__getitem__, range(len(value)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    @property
    def flat(self) -> Any:
        """As `ndarray.flat`."""
        return self._concrete("flat").flat

    # Operators

    __add__, __radd__, __iadd__ = _operators(np.add, operator.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _operators(np.multiply, operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(np.remainder, operator.mod)
    __divmod__, __rdivmod__, _ = _operators(np.divmod, divmod)
    _power, __rpow__, __ipow__ = _operators(np.power, operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul, operator.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor, operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift, operator.rshift)
    del _

    __lt__, __le__ = _operator(np.less, operator.lt), _operator(np.less_equal, operator.le)
    __gt__, __ge__ = _operator(np.greater, operator.gt), _operator(np.greater_equal, operator.ge)
    __eq__: Function = _operator(np.equal, operator.eq)
    __ne__: Function = _operator(np.not_equal, operator.ne)
    __hash__ = None  # type: ignore[assignment]

    __neg__, __pos__ = _method(np.negative, "__neg__"), _method(np.positive, "__pos__")
    __abs__, __invert__ = _method(np.absolute, "__abs__"), _method(np.invert, "__invert__")

    def __pow__(self, other: Any) -> NDArray:
        is_usual = type(other) in (int, float) and self._reads_as.type in FORMATS
        ufunc = USUAL_POWERS.get(other) if is_usual else None
        return self._power(other) if ufunc is None else ufunc(self)

    # Methods that are NumPy's functions

    all: signatures.Truth
    any: signatures.Truth
    max: signatures.Extreme
    min: signatures.Extreme
    argmax: signatures.Position
    argmin: signatures.Position
    sum: signatures.Total
    prod: signatures.Total
    mean: signatures.Mean
    var: signatures.Spread
    std: signatures.Spread

    all, any, max, min = map(_method, (np.all, np.any, np.max, np.min))
    sum, prod, cumsum, cumprod = map(_method, (np.sum, np.prod, np.cumsum, np.cumprod))
    mean, var, std, trace, dot = map(_method, (np.mean, np.var, np.std, np.trace, np.dot))
    argmax, argmin, argsort = map(_method, (np.argmax, np.argmin, np.argsort))
    argpartition, searchsorted = map(_method, (np.argpartition, np.searchsorted))
    nonzero, choose, round = map(_method, (np.nonzero, np.choose, np.round))
    take, repeat, diagonal = map(_method, (np.take, np.repeat, np.diagonal))
    ravel, squeeze, swapaxes = map(_method, (np.ravel, np.squeeze, np.swapaxes))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real, imag = property(_method(np.real)), property(_method(np.imag))

    # Methods whose arguments differ from the functions'

    def transpose(self, *axes: Any) -> Any:
        """As `ndarray.transpose`."""
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """As `ndarray.reshape`."""
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def flatten(self, order: Order = "C") -> NDArray:
        """As `ndarray.flatten`."""
        return np.copy(np.ravel(self, order))

    def copy(self, order: Order = "C") -> NDArray:
        """As `ndarray.copy`."""
        copied = np.copy(self, order)
        return copied[()] if self._is_scalar else copied

    def conjugate(self) -> NDArray:
        """As `ndarray.conjugate`, which of real values is no copy."""
        return np.conjugate(self) if self._reads_as.kind == "c" else self._materialize()

    conj = conjugate

    def clip(
        self,
        min: npt.ArrayLike | None = None,
        max: npt.ArrayLike | None = None,
        out: Any = None,
        **options: Any,
    ) -> NDArray:
        """As `ndarray.clip`."""
        return np.clip(self, min, max, out, **options)  # type: ignore[no-any-return]

    def compress(
        self, condition: Any, axis: SupportsIndex | None = None, out: NDArray | None = None
    ) -> NDArray:
        """As `ndarray.compress`."""
        return np.compress(condition, self, axis, out)

    # Methods that write

    def fill(self, value: npt.ArrayLike) -> None:
        """As `ndarray.fill`."""
        self._before_write("fill()")
        self[...] = np.reshape(value, ()) if np.ndim(value) else value

    def put(
        self,
        indices: npt.ArrayLike,
        values: npt.ArrayLike,
        mode: Literal["raise", "wrap", "clip"] = "raise",
    ) -> None:
        """As `ndarray.put`."""
        np.put(self, indices, values, mode)  # type: ignore[arg-type]

    def sort(self, axis: SupportsIndex = -1, *args: Any, **kwargs: Any) -> None:
        """As `ndarray.sort`."""
        self._before_write("sort()")
        self[...] = np.sort(self, operator.index(axis), *args, **kwargs)

    def partition(self, kth: Any, axis: SupportsIndex = -1, *args: Any, **kwargs: Any) -> None:
        """As `ndarray.partition`."""
        self._before_write("partition()")
        self[...] = np.partition(self, kth, operator.index(axis), *args, **kwargs)

    def setflags(self, *args: Any, **kwargs: Any) -> None:
        """As `ndarray.setflags`."""
        self._before_write("setflags()")
        self._plain().setflags(*args, **kwargs)

    def resize(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: use `numpy.resize`."""
        self._before_write("resize()")
        raise TypeError("cannot resize these values in place: use np.resize, or np.pad")

    def setfield(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: write to a `view`."""
        self._before_write("setfield()")
        raise TypeError("cannot set a field of these values: write to a view() of their bits")


_OPERANDS = (
    Value,
    float,
    int,
    np.ndarray,
    np.generic,
    list,
    tuple,
    range,
    deque,
    complex,
    type(None),
)
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


class Readable(Value):
    """A variable, or a view of one: its values are read anew for each use."""

    __slots__ = ()

    __class__ = posing_class(disguise.class_of_variable, disguise.VARIABLE_POSES)

    def read_value(self) -> NDArray:
        raise NotImplementedError


class Tracked(Value):
    """Stands for an array of floats while a gradient is taken through it, or it is watched."""

    __slots__ = ()

    copy: Function  # These give traced values, not arrays.
    ravel: Function

    def _trace(self, operation: Any) -> Any:
        """Do an operation that has this among its arguments, and record it."""
        raise NotImplementedError

    def _unrounded(self) -> Any:
        """Return this as it is computed from masters, if its Array has an origin."""
        raise NotImplementedError

    def _converted(self, convert: Callable[[Any], Any], limit: float | None) -> Any:
        """Return ``convert(its array)``, a cast that clamps to `limit` if that is not None."""
        raise NotImplementedError


def read_variable(value: Any) -> Any:
    """Return what a variable reads as, which may be a QuantizedArray, and all else as it is."""
    return value.read_value() if issubclass(type(value), Readable) else value


def read(value: Any, unrounded: bool = False) -> Any:
    """As `read_variable`, but decode what is quantized: to float32 if it is to be `unrounded`."""
    value = read_variable(value)
    return value._decoded(unrounded) if issubclass(type(value), Value) else value


def read_master(value: Any) -> Any:
    """Return a variable's master, and anything else as it is."""
    if not issubclass(type(value), Readable):
        return value
    if SCOPE.get().weights is None:
        return value._materialize(unrounded=True)
    with without_weights():
        return value._materialize(unrounded=True)
