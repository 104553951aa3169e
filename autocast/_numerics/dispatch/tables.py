"""Tables of all 65,536 results of a function of one 16-bit value.

A table is made by the ufunc's own float32 loop, at first use. So a look-up has the bits of the
general path, and raises the same floating-point errors.
"""

import functools
import sys
from typing import Any

import numpy as np

from autocast._context import errstate
from autocast._numerics.dispatch.ufunc_table import UMATH, Role, role_of
from autocast._numerics.formats import FORMATS
from autocast._numerics.kernels.backend import native
from autocast._numerics.kernels.conversion import to_float32

# A vector loop does these sooner than a table could.
_CHEAP = frozenset(
    """
    absolute ceil conjugate fabs floor negative positive reciprocal rint square trunc _ones_like
    """.split()
)
_UNUSUAL = 32 << 16  # This is STATUS_UNUSUAL of status.h, in its place in an entry.
# Only whole and half powers have tables, or an exponent that varies would make one in each call.
_EXPONENTS = frozenset(n / 2 for n in range(-16, 17))


def _of_scipy(ufunc: np.ufunc, dtype: np.dtype[Any]) -> bytes | None:
    """SciPy has an errstate of its own, so results that it might report are left to it."""
    with sys.modules["scipy.special"].errstate(all="ignore"), errstate(all="ignore"):
        if (table := native.table(ufunc, dtype)) is None:
            return None
        x = to_float32(np.arange(1 << 16, dtype=np.uint16).view(dtype))
        y = ufunc(x)
    is_unusual = np.isfinite(x) & (~np.isfinite(y) | ((y == 0) & (x != 0)))
    entries = np.frombuffer(table, np.uint32)
    return np.where(is_unusual | (entries >> 16 != 0), np.uint32(_UNUSUAL), entries).tobytes()


@functools.lru_cache(64)  # Each table takes 256 KB.
def table_of(ufunc: np.ufunc, scalar_type: type[Any], *exponent: float) -> bytes | None:
    name, dtype = ufunc.__name__, FORMATS[scalar_type].storage
    if getattr(UMATH, name, None) is ufunc:
        is_worthwhile = role_of(ufunc) is Role.ARITHMETIC and name not in _CHEAP
        return native.table(ufunc, dtype, *exponent) if is_worthwhile else None
    # Another library's ufunc may not be a function of its argument alone.
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is ufunc
    return _of_scipy(ufunc, dtype) if is_scipys else None


def power_table(scalar_type: Any, exponent: float) -> bytes | None:
    return table_of(np.power, scalar_type, exponent) if exponent in _EXPONENTS else None
