"""Puts operations on the tape, by their derivative rules.

A *rule* takes the arguments of a call that has succeeded, and returns a pair for each operand: the
operand, and its pullback. A pullback gives an array that broadcasts with the operand, a `Patch`, or
None for no contribution. It may hold only what went through `keep`, so that nothing else stays in
memory. It computes in float32 or wider, from the operands and never from the rounded result; the
tape then sums over broadcast axes and rounds once. Where there is nothing to sum, a pullback may
save a pass by rounding to `rounded_dtype` itself.

Only a recurrence saves rounded results, for speed: see `kept_in`.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.tape import NOWHERE, RECOMPUTATION, Edge, Pullback, Tape
from autocast._autodiff.threads import trace_served
from autocast._autodiff.traced import (
    HANDLERS,
    Traced,
    ViewCall,
    is_live,
    live_in,
    no_rule,
    value_of,
    values_of,
    would_drop,
)
from autocast._context import OBSERVER, context_variable, setting
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.fusing import Symbol
from autocast._numerics.dispatch.operands import (
    NUMPY_VALUES,
    as_plain,
    dtype_of,
    is_float,
    is_special,
    plain,
)
from autocast._numerics.dispatch.quantized import QuantizedArray, dequantized
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.value import Function
from autocast._numerics.formats import FLOAT32, NARROW, DType, NDArray, storage_of
from autocast._numerics.kernels.conversion import convert
from autocast._variables.updates import Shape

Pairs = Iterable[tuple[Any, Pullback]]
Rule = Callable[..., Pairs]
F = TypeVar("F", bound=Function)

_ROUNDED: ContextVar[tuple[DType, dict[int, NDArray]] | None] = context_variable("kept", None)


def shape_of(operand: Any) -> Shape:
    value = value_of(operand)
    return value.shape if isinstance(value, NUMPY_VALUES) else np.shape(value)


def kept_in(dtype: DType) -> AbstractContextManager[None]:
    """Return a context in which traced operands are kept rounded to a narrow `dtype`."""
    return setting(_ROUNDED, (storage_of(dtype), {}) if storage_of(dtype).type in NARROW else None)


def keep(operand: Any) -> Any:
    """Return an operand's values as they are now, in their own dtype or block format."""
    kept = _kept(operand)
    if (run := RECOMPUTATION.get()) is not None:
        run.note(kept)
    return kept


def _kept(operand: Any) -> Any:
    if type(value_of(operand)) is QuantizedArray:
        return value_of(operand)
    if is_live(operand) and (rounding := _ROUNDED.get()):
        dtype, by_node = rounding
        if operand._node not in by_node:
            by_node[operand._node] = convert(as_plain(operand._value), dtype, saturate=True)[0]
        return by_node[operand._node]
    if is_live(operand):
        # No write changes this array. But each makes a new one, which a view would hold whole.
        value = plain(operand._value)  # A plain array holds no origin.
        return wrap(value.copy() if operand._written and operand._source else value)
    value = value_of(operand)
    if isinstance(value, list | tuple):
        return as_plain(values_of(value))
    if not isinstance(value, np.ndarray):
        is_sequence = hasattr(value, "__len__") and not isinstance(value, str)
        return np.array(value) if is_sequence else value
    tape, value = trace_served(), plain(value)
    return wrap(value.copy("K") if tape is None else tape.keep(value))


def keep_plain(operand: Any) -> Any:
    """As `keep`, with a plain array in place of an Array or a number."""
    kept = keep(operand)
    return kept if type(kept) is QuantizedArray else as_plain(kept)


def wide(gradient: NDArray, *operands: Any) -> list[Any]:
    """Return a result's gradient, and kept operands, in the dtype that it was computed in."""
    dtype = accumulator_of(gradient.dtype)

    def enter(value: Any) -> Any:
        if is_float(value := dequantized(value)):
            return round_to(value, dtype)
        return None if value is None else np.asarray(value, dtype)

    return [enter(value) for value in (gradient, *operands)]


def rounded_dtype(operand_dtype: DType, is_whole: bool) -> DType:
    """Return what a float32 gradient may be rounded to. It `is_whole` if no sum is to come."""
    is_unwatched = OBSERVER.get() is None  # An audit has to see the value before it is rounded.
    dtype = storage_of(operand_dtype)
    return dtype if is_whole and is_unwatched and dtype.type in NARROW else FLOAT32


def only(mask: Any, gradient: NDArray) -> NDArray:
    """Return ``np.where(mask, gradient, 0)``, without its unpredictable branches."""
    if Symbol in (type(mask), type(gradient)) or as_plain(gradient).itemsize > 8:
        return np.where(mask, gradient, 0)
    gradient = as_plain(gradient)
    return np.asarray(gradient.view(f"u{gradient.itemsize}") * mask).view(gradient.dtype)


def _tape_of(operands: Sequence[Traced]) -> Tape:
    tape = operands[0]._tape
    if any(operand._tape is not tape for operand in operands):
        raise would_drop("Mixing the values of two gradient calls", "Compute both in one.")
    return tape


def record(value: Any, pairs: Pairs, name: str = "the layer") -> Any:
    """Return the result `value`, traced if it is floating-point and an operand is traced."""
    live = [(operand, pullback) for operand, pullback in pairs if is_live(operand)]
    if not live or (isinstance(value, NUMPY_VALUES) and dtype_of(value).kind in "biu"):
        return value
    if not (is_float(value) or type(value) is QuantizedArray) or is_special(value):
        kind = value.dtype if type(value) in (np.ndarray, np.complex64) else type(value).__name__
        raise would_drop(f"A result of type {kind}", "Compute with plain real arrays.")
    tape = _tape_of([operand for operand, _ in live])
    if (observer := OBSERVER.get()) is not None:
        live = [(x, observer.pullback(pullback, name, x.size)) for x, pullback in live]
    if (run := RECOMPUTATION.get()) is not None:
        operands, pullbacks = zip(*live, strict=True)
        live = list(zip(operands, run.exchange(name, value, list(pullbacks)), strict=True))
    edges = [Edge(x._node, dtype_of(x), x._value.shape, pullback) for x, pullback in live]
    return Traced(value, tape, tape.add(edges))


def shared(operands: Sequence[Any], pullback: Callable[[Any], Sequence[Any]]) -> Pairs:
    """Return the pairs for operands whose gradients all come from one call of `pullback`."""
    live = [i for i, operand in enumerate(operands) if is_live(operand)]
    found: dict[int, Any] = {}

    def of_operand(index: int, gradient: Any) -> Any:
        if index == live[0]:  # The tape goes through a result's operands in order.
            parts = pullback(gradient)
            found.update((i, parts[i]) for i in live)
        return found.pop(index)

    return [(operands[i], functools.partial(of_operand, i)) for i in live]


def record_jointly(
    values: Sequence[Any],
    operands: Sequence[Any],
    pullback: Callable[[list[Any]], Sequence[Any]],
    required_on: Tape | None = None,
) -> list[Any]:
    """As `record`, for several results whose operands' gradients come from a single call.

    `pullback` gets each result's gradient in that result's dtype, and None for what is not a float.
    If it is `required_on` a tape, it is called even if no operand is traced and no result used.
    """
    zeros = [
        np.broadcast_to(np.zeros((), dtype_of(x)), x.shape) if is_float(x) else None for x in values
    ]
    arrived: dict[int, NDArray] = {}

    def arrive(index: int, dtype: Any, gradient: NDArray) -> Any:
        arrived[index] = round_to(gradient, dtype, "the gradient")
        return FLOAT32.type(0)

    def of_operands(_: NDArray) -> list[Any]:
        return [*pullback([arrived.pop(i, zero) for i, zero in enumerate(zeros)]), None]

    # The results hang on one node, whose turn comes when all their gradients have arrived.
    anchor = required_on and Traced(FLOAT32.type(0), required_on, NOWHERE)
    joint = record(FLOAT32.type(0), shared([*operands, anchor], of_operands))
    if required_on:
        required_on.require(joint._node)
    return [
        record(x, [(joint, functools.partial(arrive, i, dtype_of(x)))]) if is_float(x) else x
        for i, x in enumerate(values)
    ]


def note_view(result: Any, function: Function, args: Sequence[Any], kwargs: Any) -> Any:
    """Return the result of a call. If it is a view of an argument, writes will show in both."""
    if type(result) is not Traced or not isinstance(value := result._value, np.ndarray):
        return result
    for i, source in enumerate(args):
        if type(source) is not Traced or not isinstance(source._value, np.ndarray):
            continue
        if value is source._value:
            return source
        if np.may_share_memory(as_plain(value), as_plain(source._value)):
            result._source = source, ViewCall(function, args[:i], args[i + 1 :], kwargs)
            result._written = source._written
            source._views.append(weakref.ref(result))
            break
    return result


def require_arguments(name: str, rule: Function, args: Any, kwargs: Any) -> None:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise no_rule(f"{name} with these arguments ({error})") from None


def apply_rule(rule: Rule, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    value = function(*values_of(args), **(kwargs and values_of(kwargs)))
    name = getattr(function, "__name__", "this call")
    try:
        pairs = [pair for pair in rule(*args, **kwargs) if is_live(pair[0])]
    except TypeError:
        require_arguments(name, rule, args, kwargs)
        raise
    if len(pairs) < len(live_in(args, kwargs)):
        raise no_rule(f"that argument of {name}, or a list in place of an array,")
    return note_view(record(value, pairs, name), function, args, kwargs)


def handles(*keys: Any) -> Callable[[F], F]:
    """Enter a handler for the operations `keys`."""

    def enter(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(keys, handler))
        return handler

    return enter


def rule_for(*keys: Any) -> Callable[[F], F]:
    """Enter a rule for the operations `keys`."""

    def enter(rule: F) -> F:
        handles(*keys)(functools.partial(apply_rule, rule))
        return rule

    return enter


def no_gradient(gradient: NDArray) -> Any:
    """The pullback of a step function."""
    return np.zeros((), accumulator_of(gradient.dtype))
