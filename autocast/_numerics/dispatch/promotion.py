"""Which dtype the result of an operation has."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from autocast._context import SCOPE
from autocast._numerics.dispatch.function_table import COMPUTING, Kind
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.ufunc_table import BOUNDS
from autocast._numerics.dispatch.value import Value
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, DType, holds

Types = tuple[type[Any], ...]

_HAVE_DTYPES = (Value, np.ndarray, np.generic)


class Promotion(NamedTuple):
    dtype: DType | None  # A float result has this dtype. It is None if no operand is narrow.
    is_widened: bool = False  # whether it is wide for another reason than the narrow operands'


@functools.cache
def join(types: frozenset[type[Any]]) -> DType:
    """Return the float dtype among these that holds all the others, else float32."""
    dtypes = [FORMATS[scalar_type].storage for scalar_type in types]
    return next((a for a in dtypes if all(holds(a, b) for b in dtypes)), FLOAT32)


def _promote_types(
    scope: type[Any] | None, is_product: bool, narrow: Types, plain: Types
) -> Promotion:
    """The rule itself, on scalar types, which the C extension calls too.

    `scope` is that of a narrow scope, or None. `narrow` are those of the narrow operands, and
    `plain` those of the plain arrays, so a plain narrow array is in both. Numbers do not count.
    """
    if not narrow:
        return Promotion(None)
    if scope is not None and is_product and plain:
        return Promotion(FORMATS[scope].storage)
    joined, others = join(frozenset(narrow)), set(plain) - NARROW
    if all(joined.type in NARROW and holds(joined, np.dtype(other)) for other in others):
        return Promotion(joined)
    floats = others & FORMATS.keys() if scope is None else set()
    return Promotion(join(frozenset({np.float32, *floats})), is_widened=True)


promote_types: Callable[..., Promotion] = functools.lru_cache(1024)(_promote_types)


def is_plain_array(operand: Any) -> bool:
    """Return whether an operand has axes, and is or reads as an array that is not narrow."""
    if not issubclass(type(operand), _HAVE_DTYPES) or not operand.ndim:
        return False
    return (operand._reads_as if isinstance(operand, Value) else operand.dtype).type not in NARROW


def promote(operands: Iterable[Any], is_product: bool = False) -> Promotion:
    scope = SCOPE.get()
    narrow: dict[type[Any], None] = {}
    plain: dict[type[Any], None] = {}
    for operand in operands:
        if not issubclass(type(operand), _HAVE_DTYPES):
            continue
        is_ours = issubclass(type(operand), Value)
        scalar_type = (operand._reads_as if is_ours else operand.dtype).type
        if is_ours and scalar_type in NARROW:
            narrow[scalar_type] = None
        elif is_ours and operand._is_quantized:
            continue  # With no narrow scope, it counts as a number.
        elif operand.ndim or not (scope.narrow or scalar_type is np.float64):
            plain[scalar_type] = None
            if scalar_type in NARROW:
                narrow[scalar_type] = None
    scope_type = scope.dtype.type if scope.narrow and scope.dtype is not None else None
    return promote_types(scope_type, is_product, tuple(narrow), tuple(plain))


def _is_single(operand: Any) -> bool:
    """Return whether an operand is a number, or one narrow value from an index or a reduction."""
    if issubclass(type(operand), Value) and operand._reads_as.type in NARROW:
        return bool(operand._is_scalar)
    return isinstance(operand, int | float) or getattr(operand, "ndim", None) == 0


def promotion_of(operation: Operation) -> Promotion:
    operands = operation.operands()
    promotion = promote(operands, operation.is_product())
    if promotion.is_widened:
        if operation.kind in COMPUTING and (scope := SCOPE.get()).narrow:
            scope.was_widened = True
    elif operation.ufunc is operation.function and all(map(_is_single, operation.args)):
        # A running total must not stall. A bound only selects, and must guard in the format.
        is_arithmetic = operation.kind is Kind.COMPUTE and operation.name not in BOUNDS
        if is_arithmetic and promotion.dtype is not None and promotion.dtype.type in NARROW:
            return Promotion(FLOAT32, is_widened=True)
    return promotion
