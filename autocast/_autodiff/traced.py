"""`Traced`: a value that depends on the variables being differentiated."""

import dataclasses
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.callers import calling_library, is_assigning_item
from autocast._autodiff.tape import RECOMPUTATION, Tape, taken_once
from autocast._autodiff.threads import Helper, trace_served
from autocast._context import TRACER, errstate
from autocast._numerics.dispatch.array import Array, new_array, wrap
from autocast._numerics.dispatch.function_table import Kind
from autocast._numerics.dispatch.operands import dtype_of, is_float, is_narrow, is_scalar
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.origins import Origin, origin_of, unrounded
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.value import Function, Tracked, Value
from autocast._numerics.formats import DType, NDArray
from autocast._variables.selections import Selection
from autocast._variables.updates import Shape

# How each operation is traced: ``handler(function, *args, **kwargs)``, in which `function` does it
# on plain values. The keys are array functions, and for ufuncs names such as "add.reduce".
# "cast" is `autocast.cast`. "out" is special: it runs another handler for a call that has ``out=``.
HANDLERS: dict[Any, Function] = {}

_ASKING_KINDS = (Kind.INSPECT, Kind.COMPARE, Kind.SHAPE, Kind.FORMAT)
_ASKING_FUNCTIONS = (
    *(np.all, np.any, np.iscomplexobj, np.isrealobj),
    *(np.shares_memory, np.may_share_memory),
)
_CONVERSION = "Conversion to an ndarray"
_ADVICE = {
    _CONVERSION: (
        "That happens in np.asarray, np.array and plain.dot(x), in a list where NumPy expects an "
        "array, and in plain[i] = x. Use the value itself, the @ operator, np.stack, or a buffer "
        "from np.zeros_like(x)."
    ),
    "float()": "Use NumPy's functions in place of math's.",
    "flat": "Use x.reshape(-1) in place of x.flat.",
}
_INSTEAD_OF_A_LIBRARY = (
    "autocast.nn has softmax, log_softmax, logsumexp, sigmoid and their kin. Write anything "
    "else with NumPy's functions, or give it a rule with autocast.custom_gradient."
)
_UFUNC_MODULES = ("numpy", "scipy.special")


def is_live(value: Any) -> bool:
    """Return whether `value` is traced.

    One that outlives its trace is a constant, except to a later gradient of the same variables.
    """
    return type(value) is Traced and (value._tape.is_open or _is_adopted(value))


def _is_adopted(value: "Traced") -> bool:
    return (trace := trace_served()) is not None and trace.adopt(value)


def live_in(*nests: Any) -> list["Traced"]:
    return [leaf for leaf in _nest.leaves(nests) if type(leaf) is Traced and is_live(leaf)]


def value_of(leaf: Any) -> Any:
    return leaf._value if type(leaf) is Traced else leaf


def values_of(nest: Any) -> Any:
    return _nest.substitute(value_of, nest)


def would_drop(what: str, advice: str = "") -> TypeError:
    # A library's own calls would mean nothing to the user. In a backward pass, none is to blame.
    if trace_served() and (library := calling_library()):
        what, advice = f"{library} works on plain arrays, and", _INSTEAD_OF_A_LIBRARY
    return TypeError(
        f"{what} would drop the gradient of a traced value. {advice}{advice and ' '}If no gradient "
        "is to flow here, take autocast.stop_gradient(x) first."
    )


def no_rule(name: str, advice: str = "") -> TypeError:
    return would_drop(
        f"{name} has no derivative rule, and",
        advice
        or "Write it with other NumPy functions, or give it a rule with autocast.custom_gradient.",
    )


def _check_conversion(how: str) -> None:
    """Refuse to give away a traced array, unless a thread that may have other aims asks for it."""
    if type(helper := TRACER.get()) is not Helper or is_assigning_item() or calling_library():
        raise would_drop(how, _ADVICE.get(how, ""))
    helper.has_converted = True


def _traced_call(key: Any, function: Function, args: Any, kwargs: Any, asks: bool = False) -> Any:
    """Do an operation that has a Traced operand. If it only `asks` something, it needs no rule."""
    handler = HANDLERS.get(key)
    if not is_live(args[0] if args else None) and not live_in(args, kwargs):
        return function(*values_of(args), **values_of(kwargs))
    if handler is not None:
        if (run := RECOMPUTATION.get()) is not None:  # It hears of the arrays from `keep`.
            run.note([x for x in _nest.leaves((args, kwargs)) if isinstance(x, int | float | str)])
        if "out" in kwargs:
            return HANDLERS["out"](handler, function, args, kwargs)
        return handler(function, *args, **kwargs)
    if asks and not any(map(is_float, _nest.leaves(values_of(kwargs.get("out"))))):
        result = function(*values_of(args), **values_of(kwargs))
        if not any(map(is_float, _nest.leaves(result))):
            return result
    name = getattr(key, "__name__", key)
    if getattr(sys.modules.get("scipy.special"), name, None) is function and not hasattr(np, name):
        raise no_rule(f"scipy.special.{name}", _INSTEAD_OF_A_LIBRARY)
    raise no_rule(name)


@functools.cache
def _key_of(ufunc: np.ufunc, method: str) -> str:
    """Name a ufunc's method so that another library's ufunc of the same name has no rule."""
    name = ufunc.__name__
    known = any(getattr(sys.modules.get(module), name, None) is ufunc for module in _UFUNC_MODULES)
    return (name if known else repr(ufunc)) + ("" if method == "__call__" else f".{method}")


def origin_in(leaf: Any) -> Origin | None:
    """Return the origin of an Array, traced or not."""
    value = value_of(leaf)
    return origin_of(value) if type(value) is Array else None


def with_origin_in(leaf: Any, values: NDArray) -> Any:
    """Return a plain copy or view of a leaf's values, as an Array with its origin if narrow."""
    origin = origin_in(leaf)
    return wrap(values) if origin is None else new_array(values, False, origin)


def _unrounded_later(leaf: Any) -> Callable[[], Any]:
    """Return a function that gives `leaf` as it is now, but unrounded if it has an origin."""
    origin = origin_in(leaf)
    if type(leaf) is not Traced:
        kept = leaf.copy() if issubclass(type(leaf), np.ndarray) else leaf
        return (lambda: kept) if origin is None else origin.values
    tape, node = leaf._tape, leaf._node
    if origin is None:
        return functools.partial(Traced, leaf._value, tape, node)
    if leaf._retrace is None:
        return lambda: Traced(origin.values(), tape, node)
    # An origin that has been computed has let its operands go, and so must this.
    return leaf._retrace if origin.steps else _unrounded_later(leaf._retrace())


def _assigned(array: Any, key: Any, values: Any) -> Any:
    (changed := array.copy())[key] = values
    return changed


def _retraced(function: Function, arguments: Any, index: int, dtype: DType) -> Any:
    """Trace a call again. `arguments` is a nest of what `_unrounded_later` returns."""
    args, kwargs = _nest.map_leaves(lambda later: later(), arguments)
    # The narrow run has reported its errors.
    with errstate(all="ignore"), taken_once():
        return _nest.leaves(function(*args, **kwargs))[index].astype(dtype, copy=False)


@dataclasses.dataclass(slots=True)
class ViewCall:
    """A call that gave a view, less the argument that it is a view of."""

    function: Function
    before: Sequence[Any]
    after: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self, argument: Any, **options: Any) -> Any:
        return self.function(*self.before, argument, *self.after, **self.kwargs | options)


class Traced(Tracked):
    """Acts as its array in NumPy code, and records what is done with it.

    It is not an ndarray, so that no code can take its values and leave the gradient behind.

    Where the dispatcher computes an Array again from the masters (see origins.py), the gradient
    has to be that of the second computation. So `_retrace` repeats it on the tape.
    """

    __slots__ = (
        *("__weakref__", "_node", "_sources", "_tape", "_value"),
        *("_retrace", "_source", "_views", "_written"),
    )

    def __init__(self, value: Any, tape: Tape, node: int) -> None:
        self._value, self._tape, self._node = value, tape, node
        self._sources = tape.sources.get(node, -1)  # The tape forgets its sources when it closes.
        self._retrace: Callable[[], Any] | None = None
        # What writes.py needs to make a write show through views.
        self._source: tuple[Traced, ViewCall] | None = None
        self._views: list[weakref.ref[Traced]] = []
        self._written = False

    def _take_over(self, other: "Traced") -> None:
        """Stand for what `other` does, from now on."""
        self._value, self._tape, self._node = other._value, other._tape, other._node
        self._sources, self._retrace = other._sources, other._retrace

    @property
    def dtype(self) -> DType:
        return self._value.dtype  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def base(self) -> "Traced | None":
        """The traced value that this is a view of, or None."""
        base = self
        while base._source is not None:
            base = base._source[0]
        return None if base is self else base

    @property
    def _is_scalar(self) -> bool:
        return is_scalar(self._value)

    @property
    def _is_quantized(self) -> bool:
        return type(self._value) is QuantizedArray

    @property
    def _reads_as(self) -> DType:
        return self._value._reads_as if self._is_quantized else dtype_of(self._value)

    def _decoded(self, unrounded: bool = False) -> Any:
        return (
            self._converted(lambda x: x._decoded(unrounded), None) if self._is_quantized else self
        )

    @property
    def _rebinds(self) -> bool:
        return bool(self._value._rebinds) if type(self._value) is Array else self._is_scalar

    def _update(self, ufunc: np.ufunc, other: Any) -> Any:
        is_slice = type(self._value) is Selection and self._value._rebinds
        return Value._update(self.copy("K") if is_slice else self, ufunc, other)

    def _unrounded(self) -> Any:
        if (origin := origin_in(self)) is None:
            return None
        values, again = unrounded(self._value, origin), _unrounded_later(self)()
        # Where the origin has kept a guard, the second computation is not that of these values.
        is_same = origin.is_read and not self._retrace
        is_same = is_same or np.array_equal(value_of(again), values, equal_nan=True)
        return again if is_same else Traced(values, self._tape, self._node)

    def _materialize(self, unrounded: bool = False) -> Any:
        return self

    def _concrete(self, how: str = "", unrounded: bool = False) -> Any:
        if how and is_live(self):
            _check_conversion(how)
        return self._value._concrete(how, unrounded) if self._is_quantized else self._value

    def _before_write(self, how: str) -> None:
        """A write is an operation like any other: see rules/writes.py."""

    def _before_export(self) -> None:
        if isinstance(self._value, Value):
            self._value._before_export()

    def _trace(self, operation: Operation) -> Any:
        narrow = [x for x in operation.leaves() if is_narrow(value_of(x))]
        if not narrow or not all(map(origin_in, narrow)):
            return self._record(operation)
        before = {id(x): _unrounded_later(x) for x in narrow}  # It may write to one of them.
        result, targets = self._record(operation), operation.targets()
        function = _assigned if operation.function is operator.setitem else operation.function
        options = {name: x for name, x in operation.kwargs.items() if name != "out"}
        for i, part in enumerate(targets or _nest.leaves(result)):
            is_new = type(part) is Traced and (targets or id(part) not in before)
            if is_new and (origin := origin_in(part)) is not None:
                arguments = _nest.map_leaves(
                    lambda x: before.get(id(x)) or _unrounded_later(x), (operation.args, options)
                )
                retrace = functools.partial(_retraced, function, arguments, i, origin.dtype)
                part._retrace = functools.cache(retrace)
                part._retrace = _unrounded_later(part)  # This may run it at once.
        return result

    def _record(self, operation: Operation) -> Any:
        function, args, kwargs = operation.function, operation.args, dict(operation.kwargs)
        if not args and operation.arguments:
            args = (kwargs.pop(next(iter(operation.arguments))),)
        if function is np.where and len(args) == 1:
            return np.nonzero(*args)
        if operation.ufunc is None and function is not operator.setitem:
            for target in live_in(operation.targets()):
                target._before_export()  # These writes end an origin, but their rules would not.
        key = function if operation.ufunc is None else _key_of(operation.ufunc, operation.method)
        asks = operation.kind in _ASKING_KINDS or function in _ASKING_FUNCTIONS
        return _traced_call(key, function, args, kwargs, asks)

    def _converted(self, convert: Function, limit: float | None) -> Any:
        def cast(x: Any, limit: float | None) -> Any:
            return convert(x)

        result = _traced_call("cast", cast, (self, limit), {})
        if is_live(result) and not is_narrow(self._value) and (origin := origin_in(result)):
            # The origin is a copy of what was cast.
            result._retrace = functools.partial(Traced, origin.values(), self._tape, self._node)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._concrete("Pickling").__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def __str__(self) -> str:
        return str(self._value)

    def __repr__(self) -> str:
        return f"Traced({self._value!r})" if self._tape.is_open else repr(self._value)
