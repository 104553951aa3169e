"""How a number is rounded where it is compared with narrow values, bounds them, or is selected."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autocast._context import errstate
from autocast._numerics.dispatch.operands import as_plain, is_narrow
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.ufunc_table import BOUNDS
from autocast._numerics.dispatch.value import Value
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, NARROW, DType, NDArray
from autocast._numerics.kernels.conversion import convert


def comparable(operand: Any, dtype: DType | None) -> Any:
    """Return an operand of a comparison whose operands promote to `dtype`.

    Numbers in the range of a narrow `dtype` are rounded to it. Those that would become zero or
    overflow stay as they are, so that ``0 < 1e-10`` and ``inf > 1e10`` hold in every format.
    """
    if dtype is None or dtype.type not in NARROW or is_narrow(operand):
        return widen(operand)
    number = np.asarray(float(operand)) if isinstance(operand, int) else as_plain(operand)
    if number.dtype.kind in "biu":
        if number.ndim:
            return number.astype(FLOAT32)
        number = number.astype(FLOAT64)
    if number.dtype.type not in FORMATS:
        return operand
    number = widen(number)
    rounded = widen(convert(number, dtype)[0])
    with errstate(invalid="ignore"):
        in_range = (np.abs(number) <= FORMATS[dtype.type].max) & (rounded != 0)
        return np.where(in_range, rounded, number)


def _as_numbers(operand: Any) -> NDArray | None:
    """Return a real number, or a list of them, in float64. Return None for anything else."""
    if operand is None or isinstance(operand, Value) or getattr(operand, "shape", ()) != ():
        return None
    numbers = np.asarray(float(operand)) if isinstance(operand, int) else as_plain(operand)
    is_real = numbers.dtype.type in FORMATS or numbers.dtype.kind in "iu"
    return numbers.astype(FLOAT64) if is_real else None


def _or_changed(operand: Any, numbers: NDArray, is_changed: NDArray, changed: NDArray) -> Any:
    return np.where(is_changed, changed, numbers).tolist() if is_changed.any() else operand


def _inwards(operand: Any, dtype: DType, side: int) -> Any:
    """Return a lower (`side` 1) or an upper (-1) bound that still guards once it is rounded."""
    if (bounds := _as_numbers(operand)) is None or not bounds.any():  # Every format has zero.
        return operand
    format, lower = FORMATS[dtype.type], side * bounds
    nearest, step = convert(np.asarray(lower), dtype)[0].astype(FLOAT64), 2.0**-format.mantissa_bits
    cases = (nearest == 0, nearest == 1, nearest == -1, lower < -format.max)
    above = np.select(cases, (2.0**format.quantum_exponent, 1 + step, step / 2 - 1, -format.max))
    is_lost = np.isfinite(lower) & (above != 0) & ~(nearest >= lower)
    return _or_changed(operand, bounds, is_lost, side * above)


def guarded(name: str, operands: Sequence[Any], dtype: DType) -> list[Any]:
    """Return the operands of `maximum`, `minimum` or `clip`, whose result is in a narrow `dtype`.

    A number that would round to 0, ±1 or infinity, and so out of the range that it allows, becomes
    the nearest value within that range. So ``1e-12`` and ``1 - 1e-15`` still guard.
    """
    pairs = zip(operands, BOUNDS[name], strict=True)
    return [_inwards(operand, dtype, side) if side else operand for operand, side in pairs]


def kept_finite(operand: Any, dtype: DType) -> Any:
    """Return a choice of `np.where`, with any finite number within the range of `dtype`."""
    if (numbers := _as_numbers(operand)) is None:
        return operand
    limit = FORMATS[dtype.type].max
    is_beyond = np.isfinite(numbers) & (abs(numbers) > limit)
    return _or_changed(operand, numbers, is_beyond, np.copysign(limit, numbers))
