"""What each floating-point dtype can represent."""

import dataclasses
import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = npt.NDArray[Any]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


@dataclasses.dataclass(frozen=True)
class Format:
    """What a floating-point dtype can represent."""

    dtype: DType
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    max: Any
    has_infinity: bool
    lacks: str  # what keeps it from being a target, or ""

    @classmethod
    def of(cls, scalar_type: type[Any]) -> "Format":
        info = ml_dtypes.finfo(scalar_type)  # type: ignore[no-untyped-call]
        inf, nan, zero, minus = np.array([np.inf, np.nan, 0, -1]).astype(scalar_type).tolist()
        needs = {"NaN": nan != nan, "zero": zero == 0, "sign": minus == -1}
        return cls(
            dtype=np.dtype(scalar_type),
            mantissa_bits=int(info.nmant),
            min_exponent=int(info.minexp),
            max=info.max.item(),
            has_infinity=bool(inf == np.inf),
            lacks=" and no ".join(name for name, present in needs.items() if not present),
        )

    @property
    def quantum_exponent(self) -> int:
        """The smallest positive value is 2 to this power."""
        return self.min_exponent - self.mantissa_bits


_ML_FLOATS = [
    getattr(ml_dtypes, name) for name in ml_dtypes.__all__ if name.startswith(("float", "bfloat"))
]

# Keyed by scalar type, which a dtype keeps in either byte order.
FORMATS: dict[type[Any], Format] = {
    scalar_type: Format.of(scalar_type)
    for scalar_type in (np.float16, np.float32, np.float64, np.longdouble, *_ML_FLOATS)
}
NARROW = frozenset(t for t, f in FORMATS.items() if f.dtype.itemsize <= 2 and not f.lacks)


@functools.cache
def holds(outer: DType, inner: DType) -> bool:
    """Return whether every value of the float dtype `inner` is also a value of `outer`."""
    a, b = FORMATS[outer.type], FORMATS[inner.type]
    return a is b or bool(
        not a.lacks
        and a.mantissa_bits >= b.mantissa_bits
        and a.quantum_exponent <= b.quantum_exponent
        and a.max >= b.max
        and a.has_infinity >= b.has_infinity
    )
