"""Runs a formula of ufuncs in one pass over memory, on all threads.

The formula is called once on symbols, and the C extension runs NumPy's own float32 loops on one
block after another. So its reference is the formula itself, called on float32 arrays. Only
autocast's own formulas come here, and each is tested against its reference.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from autocast._context import OBSERVER
from autocast._numerics.dispatch.operands import ARRAYS, NUMPY_VALUES, as_plain, is_special
from autocast._numerics.formats import FLOAT32, DType, NDArray
from autocast._numerics.kernels.backend import NATIVE, native

_WORTHWHILE = 1 << 15  # On fewer values, tracing costs more than the passes that it saves.


class _Unfusable(Exception):
    pass


class _Trace:
    """Inputs are numbered from 0 up, and steps from -1 down, until all inputs are known."""

    def __init__(self) -> None:
        self.inputs: list[NDArray] = []
        self.steps: list[tuple[np.ufunc | None, list[int]]] = []

    def enter(self, value: Any) -> "Symbol":
        self.inputs.append(as_plain(value))
        return Symbol(self, len(self.inputs) - 1)

    def step(self, ufunc: np.ufunc | None, operands: Sequence[Any]) -> "Symbol":
        for x in operands:
            is_number = type(x) in (bool, int, float, np.bool_, np.float32)
            if not (is_number or isinstance(x, Symbol) or getattr(x, "dtype", None) == FLOAT32):
                raise _Unfusable
        symbols = [x if isinstance(x, Symbol) else self.enter(np.float32(x)) for x in operands]
        self.steps.append((ufunc, [symbol.number for symbol in symbols]))
        return Symbol(self, -len(self.steps))

    def run(self, name: str, results: Sequence["Symbol"], dtypes: Sequence[DType]) -> Any:
        def place(number: int) -> int:
            return number if number >= 0 else len(self.inputs) - 1 - number

        steps = tuple((ufunc, *map(place, numbers)) for ufunc, numbers in self.steps)
        outputs = tuple(zip((place(x.number) for x in results), dtypes, strict=True))
        return native.formula(name, tuple(self.inputs), steps, outputs)


class Symbol(NDArrayOperatorsMixin):
    """Stands for an array of float32, or of booleans as 0 and 1, of which `|` is the maximum."""

    __slots__ = ("_trace", "number")

    def __init__(self, trace: _Trace, number: int) -> None:
        self._trace, self.number = trace, number

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            raise _Unfusable
        if ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2:  # `**` squares too.
            ufunc, inputs = np.square, inputs[:1]
        return self._trace.step(np.maximum if ufunc is np.bitwise_or else ufunc, inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.where:
            raise _Unfusable
        return self._trace.step(None, args)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Unfusable

    __bool__ = astype = __array__


def may_occur(mask: Any) -> bool:
    """Return whether a formula must allow for the case `mask`, which on symbols it always must."""
    return isinstance(mask, Symbol) or bool(mask.any())


def fused(
    name: str,
    formula: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    dtypes: Sequence[DType],
) -> list[NDArray] | None:
    """Return the results of `formula` on `operands` in float32, each rounded to its dtype.

    They are new arrays, of the shape that the operands broadcast to. None means that the caller is
    to call the formula itself. `name` is for the messages of `np.errstate`.
    """
    is_large = any(isinstance(x, ARRAYS) and x.size >= _WORTHWHILE for x in operands)
    if not (is_large and NATIVE and OBSERVER.get() is None):
        return None
    if not all(isinstance(x, (*NUMPY_VALUES, int, float)) and not is_special(x) for x in operands):
        return None
    trace = _Trace()
    try:
        results = formula(*map(trace.enter, operands))
    except _Unfusable:
        return None
    if not all(isinstance(result, Symbol) for result in results):
        return None
    arrays = trace.run(name, results, dtypes)
    return None if arrays is NotImplemented else arrays
