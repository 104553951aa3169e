"""How the plain operands of an operation are widened, and its results rounded and stored."""

from typing import Any, NamedTuple

import numpy as np

from autocast._numerics.dispatch.operands import as_plain, is_float
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, NARROW, DType, NDArray, holds
from autocast._numerics.kernels.conversion import convert, to_integers

_STRICT_CASTING = ("no", "equiv", "safe")


class Plan(NamedTuple):
    """How one operation is done. A dtype of None leaves the matter to NumPy."""

    name: str
    promoted: DType | None = None  # The operands promote to this.
    compute: DType | None = None
    result: DType | None = None  # None also where `out` alone decides

    @classmethod
    def make(cls, name: str, promoted: DType | None, kwargs: dict[str, Any]) -> "Plan":
        """A narrow ``dtype`` in `kwargs` is replaced by the wide one to compute in."""
        result = promoted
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
        """Return a float operand in the compute dtype."""
        if self.compute is None or not is_float(operand):
            return widen(operand)
        return round_to(operand, self.compute)

    def leave(self, value: Any) -> Any:
        """Round a float result."""
        if self.result is None or not is_float(value) or value.dtype == self.result:
            return value
        rounded = round_to(value, self.result, self.name)
        return rounded if isinstance(value, np.ndarray) else rounded[()]

    def stand_in(self, out: Any) -> Any:
        """Return what NumPy should write to in place of `out`: a wide copy, if rounding is due."""
        if not is_float(out) or (self.result is None and out.dtype.type not in NARROW):
            return out
        require_writeable(out)
        single = self.compute is not None and self.compute.itemsize <= 4 and out.itemsize <= 4
        return convert(out, FLOAT32 if single else FLOAT64)[0]

    def check_casting(self, out: Any, casting: Any) -> None:
        require_castable(self.promoted if self.result is None else self.result, out, casting)

    def deliver(self, value: Any, out: NDArray, where: Any = True) -> NDArray:
        """Round a result that was computed apart into `out`."""
        if not np.may_share_memory(value, out):
            if where is not True:
                value = np.where(where, value, 0)
            np.copyto(out, storable(self.leave(value), out.dtype, self.name), where=where)
        return out


def require_writeable(array: NDArray) -> None:
    if not array.flags.writeable:
        raise ValueError(
            "output array is read-only: write to a copy, or, if it was read from a variable, use "
            "v[i, j] = x or the variable's assign and scatter methods"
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
    if dtype.type not in NARROW:
        return widen(value)
    array = as_plain(value)
    if array.dtype.kind in "biu" or isinstance(value, int):
        array = array.astype(FLOAT64)
    if array.dtype.type not in FORMATS:
        return value  # NumPy converts it, or says why not
    return round_to(array, FORMATS[dtype.type].storage, operation)


def converted(value: Any, dtype: DType) -> Any:
    """As `storable`, for a cast that may be to integers. From a narrow dtype, that saturates."""
    if dtype.kind in "iu" and is_float(value) and value.dtype.type in NARROW:
        return to_integers(np.asarray(widen(value)), dtype)
    return storable(value, dtype)
