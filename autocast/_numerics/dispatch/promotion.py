"""Which dtype an operation rounds to, and how its operands enter and its results leave."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from autocast import _nest
from autocast._context import SCOPE
from autocast._numerics.dispatch.operands import (
    NUMPY_VALUES,
    is_float,
    is_narrow,
    is_special,
    plain,
)
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.dispatch.value import read
from autocast._numerics.formats import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    NARROW,
    DType,
    NDArray,
    holds,
)
from autocast._numerics.kernels.conversion import convert

_STRICT_CASTING = ("no", "equiv", "safe")


def as_array(value: Any) -> NDArray:
    """`np.asarray`, also of a list in which narrow values stand beside other dtypes."""
    if isinstance(value, list | tuple):
        value = _nest.map_leaves(read, value)
        if len({getattr(leaf, "dtype", None) for leaf in _nest.leaves(value)}) > 1:
            value = _nest.map_leaves(widen, value)
    return np.asarray(value)


@functools.cache
def join(dtypes: frozenset[type[Any]]) -> DType:
    """Return the float dtype among these that holds all the others, else float32."""
    formats = [FORMATS[scalar_type].dtype for scalar_type in dtypes]
    return next((a for a in formats if all(holds(a, b) for b in formats)), FLOAT32)


def promote(operands: Iterable[Any]) -> DType | None:
    """Return the dtype of a float result, or None if no operand is narrow."""
    narrow_scope = SCOPE.get().narrow
    counted = set()
    for operand in operands:
        if isinstance(operand, NUMPY_VALUES) and (kind := operand.dtype.type) in FORMATS:
            if kind is np.float64 and (narrow_scope or operand.ndim == 0):
                continue
            if not (kind is np.float32 and narrow_scope):
                counted.add(kind)
    return None if counted.isdisjoint(NARROW) else join(frozenset(counted))


class Plan(NamedTuple):
    """How one operation is done. A dtype of None leaves the matter to NumPy."""

    name: str
    promoted: DType | None = None  # of the operands
    compute: DType | None = None
    result: DType | None = None  # None also where `out` alone decides

    @classmethod
    def make(cls, name: str, operands: Any, kwargs: dict[str, Any]) -> "Plan":
        """Plan for a nest of operands. A narrow ``dtype`` in `kwargs` is replaced by a wide one."""
        promoted = result = promote(_nest.leaves(operands))
        compute = FLOAT32 if result is not None and result.type in NARROW else result
        if kwargs.get("dtype") is not None:
            result = np.dtype(kwargs["dtype"])
            if result.type in NARROW:
                kwargs["dtype"] = compute = FLOAT64 if compute is None else compute
            else:
                compute, result = (result if result.type in FORMATS else None), None
        elif kwargs.get("out") is not None:
            result = None
        return cls(name, promoted, compute, result)

    def enter(self, operand: Any) -> Any:
        """Return a float operand in the compute dtype, and any array as a plain one."""
        if self.compute is None or not is_float(operand) or is_special(operand):
            return widen(plain(operand))
        return round_to(operand, self.compute)

    def leave(self, value: Any) -> Any:
        """Round a float result."""
        if self.result is None or not is_float(value) or is_special(value):
            return value
        if value.dtype == self.result:
            return value
        rounded = round_to(value, self.result, self.name)
        return rounded if isinstance(value, np.ndarray) else rounded[()]

    def stand_in(self, out: Any) -> Any:
        """Return what NumPy should write to in place of `out`: a wide copy, if rounding is due."""
        if not is_float(out) or (self.result is None and out.dtype.type not in NARROW):
            return plain(out)
        require_writeable(out)
        single = self.compute is not None and self.compute.itemsize <= 4 and out.itemsize <= 4
        return convert(out, FLOAT32 if single else FLOAT64)[0]

    def check_casting(self, out: Any, casting: Any) -> None:
        require_castable(self.promoted if self.result is None else self.result, out, casting)

    def deliver(self, value: Any, out: NDArray, where: Any = True) -> NDArray:
        """Round a result that was computed apart into `out`."""
        target = np.asarray(out)
        if not np.may_share_memory(value, target):
            if where is not True:
                value = np.where(where, value, 0)
            np.copyto(target, storable(self.leave(value), out.dtype, self.name), where=where)
        return out


def require_writeable(array: NDArray) -> None:
    if not array.flags.writeable:
        raise ValueError(
            "output array is read-only: write to a copy, or, if it was read from a variable, use "
            "the variable's assign and scatter methods"
        )


def require_castable(dtype: DType | None, out: Any, casting: Any) -> None:
    """Honour a strict ``casting=``, which NumPy cannot do for the wide stand-in of `out`."""
    strict = casting in _STRICT_CASTING and is_float(out)
    if strict and dtype is not None and dtype.type in FORMATS and not holds(out.dtype, dtype):
        raise TypeError(
            f"cannot cast from {dtype} to {out.dtype} with casting={casting!r}: "
            "use 'same_kind' to allow rounding"
        )


def storable(value: Any, dtype: DType, operation: str = "cast") -> Any:
    """Return `value` ready to be put in an array of `dtype`, with any overflow reported."""
    value = read(value)
    if dtype.type not in NARROW:
        return widen(plain(value))
    array = as_array(value)
    if array.dtype.kind in "biu" or isinstance(value, int):
        array = array.astype(FLOAT64)
    if array.dtype.type not in FORMATS:
        return value  # NumPy converts it, or says why not
    return round_to(array, FORMATS[dtype.type].dtype, operation)


def comparable(operand: Any, dtype: DType | None) -> Any:
    """Return an operand of a comparison whose operands promote to `dtype`.

    Numbers in the range of a narrow `dtype` are rounded to it. Those that would become zero or
    overflow stay as they are, so that ``0 < 1e-10`` and ``inf > 1e10`` hold in every format.
    """
    if dtype is None or dtype.type not in NARROW or is_narrow(operand) or is_special(operand):
        return widen(plain(operand))
    number = np.asarray(float(operand)) if isinstance(operand, int) else as_array(operand)
    if number.dtype.kind in "biu":
        if number.ndim:
            return number.astype(FLOAT32)
        number = number.astype(FLOAT64)
    if number.dtype.type not in FORMATS:
        return operand
    number = widen(number)
    rounded = widen(convert(number, dtype)[0])
    with np.errstate(invalid="ignore"):
        in_range = (np.abs(number) <= FORMATS[dtype.type].max) & (rounded != 0)
        return np.where(in_range, rounded, number)
