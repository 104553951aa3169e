"""What each floating-point dtype can represent."""

import dataclasses
import functools
from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np
import numpy.typing as npt

from autocast._numerics.disguise import PosesAsFloat32, teach_finfo

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = npt.NDArray[Any]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True)
class Format(PosesAsFloat32):
    """A narrow dtype as autocast hands it out, such as an Array's `dtype`.

    NumPy converts it to float32, so ``np.zeros(n, h.dtype)`` makes a buffer that adds up right.
    autocast's functions, and NumPy's on an Array, take it for the narrow dtype. It prints and
    hashes as that dtype, and equals it, its type and its name. `np.finfo` gives its limits.

    With an `np.dtype` on the left of ``==``, as among the keys of a dict, NumPy converts it first:
    compare `storage` there. Its `itemsize`, `kind` and `type` are float32's. From NumPy 2.6 on,
    ``isinstance(format, np.dtype)`` is false.

    The `format` of a `QuantizedArray` is a Format too, but is no dtype to compute in.

    Attributes
    ----------
    storage
        The real dtype, NumPy's or ml_dtypes'. Use it to read raw bytes.
    mantissa_bits
        The bits of a value after its leading one.
    min_exponent
        The exponent of the smallest normal value.
    max
        The largest finite value.
    has_infinity
        Whether overflow gives infinity. If not, it gives NaN.

    Examples
    --------
    >>> dtype = autocast.cast(np.ones(2), "bfloat16").dtype
    >>> dtype == "bfloat16", np.zeros(2, dtype).dtype, dtype.storage.itemsize
    (True, dtype('float32'), 2)
    """

    __module__ = "autocast"

    storage: DType
    mantissa_bits: int
    min_exponent: int
    max: float
    has_infinity: bool
    _lacks: str  # what keeps it from being a target, or ""

    @property
    def name(self) -> str:
        """The full name, such as ``"bfloat16"``."""
        return self.storage.name

    @property
    def quantum_exponent(self) -> int:
        """The smallest positive value is 2 to this power."""
        return self.min_exponent - self.mantissa_bits

    def __eq__(self, other: Any) -> bool:
        return self is other if type(other) is Format else bool(self.storage == other)

    def __hash__(self) -> int:
        return hash(self.storage)

    def __repr__(self) -> str:
        return repr(self.storage)

    def __str__(self) -> str:
        return str(self.storage)

    def __reduce__(self) -> tuple[Any, ...]:
        return public_dtype, (self.storage,)


def _describe(scalar_type: type[Any]) -> Format:
    info = ml_dtypes.finfo(scalar_type)  # type: ignore[no-untyped-call]
    inf, nan, zero, minus = np.array([np.inf, np.nan, 0, -1]).astype(scalar_type).tolist()
    needs = {"NaN": nan != nan, "zero": zero == 0, "sign": minus == -1}
    return Format(
        storage=np.dtype(scalar_type),
        mantissa_bits=int(info.nmant),
        min_exponent=int(info.minexp),
        max=info.max.item(),
        has_infinity=bool(inf == np.inf),
        _lacks=" and no ".join(name for name, present in needs.items() if not present),
    )


_ML_FLOATS = [
    getattr(ml_dtypes, name) for name in ml_dtypes.__all__ if name.startswith(("float", "bfloat"))
]

# Keyed by scalar type, which a dtype keeps in either byte order.
FORMATS: dict[type[Any], Format] = {
    scalar_type: _describe(scalar_type)
    for scalar_type in (np.float16, np.float32, np.float64, np.longdouble, *_ML_FLOATS)
}
NARROW = frozenset(t for t, f in FORMATS.items() if f.storage.itemsize <= 2 and not f._lacks)

for _type in NARROW:
    teach_finfo(FORMATS[_type], FORMATS[_type].storage)


def public_dtype(dtype: DType) -> DType:
    """Return a real dtype as users get it: a narrow one as its Format. Pickles name this."""
    return cast(DType, FORMATS[dtype.type]) if dtype.type in NARROW else dtype


def storage_of(dtype: DType | Format) -> DType:
    """Return the real dtype of what may be a Format. autocast's own code works with those alone."""
    return dtype.storage if type(dtype) is Format else cast(DType, dtype)


@functools.cache
def holds(outer: DType, inner: DType) -> bool:
    """Return whether every value of `inner` is also a value of the float dtype `outer`."""
    a = FORMATS[outer.type]
    if inner.type not in FORMATS:
        bits = 8 * inner.itemsize - (inner.kind == "i")
        is_held = inner.kind in "iu" and bits <= a.mantissa_bits + 1 and 2**bits <= a.max
        return is_held or inner.kind == "b"
    b = FORMATS[inner.type]
    return a is b or bool(
        not a._lacks
        and a.mantissa_bits >= b.mantissa_bits
        and a.quantum_exponent <= b.quantum_exponent
        and a.max >= b.max
        and a.has_infinity >= b.has_infinity
    )
