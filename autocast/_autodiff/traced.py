"""`Traced`: a value that depends on the variables being differentiated."""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.tape import Tape
from autocast._numerics.dispatch.function_table import Kind, kind_of, parameters_of, respell
from autocast._numerics.dispatch.operands import NUMPY_VALUES, is_float, is_scalar
from autocast._numerics.dispatch.ufunc_table import Role, role_of
from autocast._numerics.dispatch.value import Readable, Tracked, read
from autocast._numerics.formats import DType
from autocast._variables.array_like import refuse_change
from autocast._variables.updates import Shape

Function = Callable[..., Any]

# How each operation is traced: ``handler(function, *args, **kwargs)``, in which `function` does it
# on plain values. The keys are array functions, and for ufuncs names such as "add.reduce".
# "cast" is `autocast.cast`. "out" is special: it runs another handler for a call that has ``out=``.
HANDLERS: dict[Any, Function] = {}

_ASKING_KINDS = (Kind.INSPECT, Kind.COMPARE, Kind.SHAPE, Kind.FORMAT)
_ASKING_FUNCTIONS = (
    np.all,
    np.any,
    np.iscomplexobj,
    np.isrealobj,
    np.shares_memory,
    np.may_share_memory,
)
_UFUNC_MODULES = ("numpy", "scipy.special")


def is_live(value: Any) -> bool:
    """Return whether `value` is traced. One that outlives its trace is a constant."""
    return type(value) is Traced and value._tape.is_open


def live_in(*nests: Any) -> list["Traced"]:
    return [leaf for leaf in _nest.leaves(nests) if type(leaf) is Traced and leaf._tape.is_open]


def value_of(leaf: Any) -> Any:
    return leaf._value if type(leaf) is Traced else leaf


def values_of(nest: Any) -> Any:
    return _nest.substitute(value_of, nest)


def would_drop(what: str, advice: str = "") -> TypeError:
    return TypeError(
        f"{what} would drop the gradient of a traced value. {advice}{advice and ' '}If no gradient "
        "is to flow here, take autocast.stop_gradient(x) first."
    )


def no_rule(name: str) -> TypeError:
    return would_drop(
        f"{name} has no derivative rule, and",
        "Write it with other NumPy functions, or give it a rule with autocast.custom_gradient.",
    )


def dispatch(key: Any, function: Function, args: Any, kwargs: Any, asks: bool = False) -> Any:
    """Do an operation that has a Traced operand. If it only `asks` something, it needs no rule."""
    args, kwargs = _nest.substitute(read, args), kwargs and _nest.substitute(read, kwargs)
    handler = HANDLERS.get(key)
    if not is_live(args[0] if args else None) and not live_in(args, kwargs):
        return function(*values_of(args), **values_of(kwargs))
    if handler is not None:
        if "out" in kwargs:
            return HANDLERS["out"](handler, function, args, kwargs)
        return handler(function, *args, **kwargs)
    if asks and not any(map(is_float, _nest.leaves(values_of(kwargs.get("out"))))):
        result = function(*values_of(args), **values_of(kwargs))
        if not any(map(is_float, _nest.leaves(result))):
            return result
    raise no_rule(getattr(key, "__name__", key))


@functools.cache
def _key_of(ufunc: np.ufunc, method: str) -> str:
    """Name a ufunc's method so that another library's ufunc of the same name has no rule."""
    name = ufunc.__name__
    known = any(getattr(sys.modules.get(module), name, None) is ufunc for module in _UFUNC_MODULES)
    return (name if known else repr(ufunc)) + ("" if method == "__call__" else f".{method}")


def _operators(name: str, key: str) -> tuple[Function, Function, Function]:
    function, ufunc = getattr(operator, name), getattr(np, key)

    def in_place(self: "Traced", other: Any) -> Any:
        if is_scalar(self._value):
            return NotImplemented  # as NumPy's scalars, it is replaced and not changed
        return ufunc(self, other, out=(self,))

    return (
        lambda self, other: dispatch(key, function, (self, other), {}),
        lambda self, other: dispatch(key, function, (other, self), {}),
        in_place,
    )


def _comparison(function: Function) -> Function:
    return lambda self, other: function(self._value, value_of(read(other)))


def _method(name: str) -> Function:
    function = getattr(np, name)
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _of_value(name: str) -> Any:
    return property(lambda self: getattr(self._value, name))


class Traced(Tracked):
    """Acts as its array in NumPy code, and records what is done with it.

    It is not an ndarray, so that no code can take its values and leave the gradient behind.
    """

    __slots__ = ("__weakref__", "_node", "_source", "_tape", "_value", "_views", "_written")

    def __init__(self, value: Any, tape: Tape, node: int) -> None:
        self._value, self._tape, self._node = value, tape, node
        # What writes.py needs to make a write show through views.
        self._source: tuple[Traced, Function] | None = None
        self._views: list[weakref.ref[Traced]] = []
        self._written = False

    @property
    def dtype(self) -> DType:
        return self._value.dtype  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        return self._value.shape  # type: ignore[no-any-return]

    ndim, size, itemsize = map(_of_value, ("ndim", "size", "itemsize"))
    nbytes, flags, strides = map(_of_value, ("nbytes", "flags", "strides"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        targets = inputs[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(target, Readable) for target in targets):
            refuse_change("out=")
        asks = role_of(ufunc) in (Role.PREDICATE, Role.COMPARISON)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return dispatch(_key_of(ufunc, method), function, inputs, kwargs, asks)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = respell(function, args, kwargs)
        if not args and (first := next(iter(parameters_of(function)), None)) in kwargs:
            args = (kwargs.pop(first),)
        if function is np.where and len(args) == 1:
            function = np.nonzero
        if isinstance(kwargs.get("out"), Readable):
            refuse_change("out=")
        asks = kind_of(function) in _ASKING_KINDS or function in _ASKING_FUNCTIONS
        return dispatch(function, function, args, kwargs, asks)

    def _array(self) -> Any:
        return self._value

    def _converted(self, convert: Function, limit: float | None) -> Any:
        def cast(x: Any, limit: float | None) -> Any:
            return convert(x)

        return dispatch("cast", cast, (self, limit), {})

    def __getitem__(self, key: Any) -> Any:
        return dispatch(operator.getitem, operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch(operator.setitem, operator.setitem, (self, key, value), {})

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    __add__, __radd__, __iadd__ = _operators("add", "add")
    __sub__, __rsub__, __isub__ = _operators("sub", "subtract")
    __mul__, __rmul__, __imul__ = _operators("mul", "multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv", "divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv", "floor_divide")
    __mod__, __rmod__, __imod__ = _operators("mod", "remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow", "power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul", "matmul")
    __neg__, __pos__, __abs__ = map(_method, ("negative", "positive", "absolute"))
    __lt__, __le__, __gt__ = map(_comparison, (operator.lt, operator.le, operator.gt))
    __ge__, __eq__, __ne__ = map(_comparison, (operator.ge, operator.eq, operator.ne))
    __contains__ = _comparison(operator.contains)
    __hash__ = None  # type: ignore[assignment]

    sum, mean, var, std, prod = map(_method, ("sum", "mean", "var", "std", "prod"))
    max, min, cumsum, cumprod = map(_method, ("max", "min", "cumsum", "cumprod"))
    all, any, argmax, argmin = map(_method, ("all", "any", "argmax", "argmin"))
    argsort, argpartition, nonzero = map(_method, ("argsort", "argpartition", "nonzero"))
    dot, take, repeat, diagonal = map(_method, ("dot", "take", "repeat", "diagonal"))
    trace, round = map(_method, ("trace", "round"))
    conj = conjugate = _method("real")
    ravel, squeeze, swapaxes = map(_method, ("ravel", "squeeze", "swapaxes"))
    T, mT, real = (property(_method(name)) for name in ("transpose", "matrix_transpose", "real"))

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, np.empty(range(self.ndim)).transpose(*axes).shape)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def copy(self, order: Any = "C") -> Any:
        return np.copy(self, order)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        def astype(x: Any) -> Any:
            return x.astype(*args, **kwargs)

        return dispatch(np.astype, astype, (self,), {})

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return np.clip(self, min, max, out)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def fill(self, value: Any) -> None:
        self[...] = value

    # The ways out

    def _constant(self, how: str, advice: str = "") -> Any:
        if is_live(self):
            raise would_drop(how, advice)
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        value = self._constant(
            "Conversion to an ndarray",
            "That happens in np.asarray, np.array and plain.dot(x), in a list where NumPy expects "
            "an array, and in plain[i] = x. Use the value itself, the @ operator, np.stack, or a "
            "buffer from np.zeros_like(x).",
        )
        return np.array(value, dtype, copy=copy, subok=True)

    def __float__(self) -> float:
        return float(self._constant("float()", "Use NumPy's functions in place of math's."))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not any(hasattr(kind, name) for kind in NUMPY_VALUES):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        return getattr(self._constant(f"ndarray.{name}"), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._constant("Pickling").__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    # What is constant almost everywhere has no gradient to drop.

    def __bool__(self) -> bool:
        return bool(self._value)

    def __int__(self) -> int:
        return int(self._value)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._value, ndigits)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __str__(self) -> str:
        return str(self._value)

    def __repr__(self) -> str:
        return f"Traced({self._value!r})" if is_live(self) else repr(self._value)
