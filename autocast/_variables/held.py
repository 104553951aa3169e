"""Keeps a master from being replaced by what was computed from its quantized values.

In a scope with ``weights=``, ``w - step`` is computed from the held values, and is a plain float32
array like any other. So no type shows that ``w.assign(w - step)`` would round the master for good.
"""

import contextlib
from typing import Any

import numpy as np

from autocast._context import SCOPE, errstate
from autocast._numerics.dispatch.operands import as_plain, dtype_of
from autocast._numerics.dispatch.quantized import picks_rows, reading_dtype
from autocast._numerics.dispatch.quantizing import quantize_array
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import FLOAT64, FORMATS, BlockFormat, NDArray
from autocast._numerics.kernels.conversion import convert

_SAMPLE = 1 << 14  # values that are looked at
_FEWEST = 16
_CERTAINTY = 8  # Chance does not reach so many standard errors.
# An update keeps a share of the errors in this range. A moving average keeps less than all.
_SHARES = 0.25, 2


def _carries_rounding(new: NDArray, master: NDArray, held: NDArray) -> bool:
    """Return whether `new` has in it the errors by which `held` differs from `master`.

    Those errors are like noise, so nothing that was computed in another way follows them. This fits
    ``new = a + b * master + share * errors``, and asks if `share` is near 1 beyond doubt.
    """
    new, master, held = (widen(x).ravel()[:_SAMPLE].astype(FLOAT64) for x in (new, master, held))
    if len(new) < _FEWEST or not np.isfinite(new).all():
        return False
    with errstate(all="ignore"):
        trend = np.stack([np.ones_like(master), master], 1)
        both = np.stack([new, held - master], 1)
        change, errors = (both - trend @ np.linalg.lstsq(trend, both)[0]).T
        share = change @ errors / (errors @ errors)
        doubt = np.std(change - share * errors) / np.linalg.norm(errors)
    is_noisy = np.count_nonzero(held != master) >= _FEWEST
    return bool(is_noisy and _CERTAINTY * doubt < share and _SHARES[0] < share < _SHARES[1])


def refuse_rounded(variable: Any, key: Any, new: NDArray) -> None:
    """Raise ValueError if ``variable[key] = new`` would round the master in this way."""
    scope = SCOPE.get()
    if (weights := scope.weights) is None or dtype_of(variable).type not in FORMATS:
        return
    if type(format := weights.format_of(variable.name, variable.shape)) is not BlockFormat:
        return
    is_rounded, storage = False, variable._storages()[0]
    # A bad key or shape is the write's to report, and a master with NaN has no held values.
    with contextlib.suppress(IndexError, TypeError, ValueError):
        are_rows = picks_rows(key, variable.ndim)
        master = as_plain(storage.select(lambda x: x[key if are_rows else ...], None))
        held = quantize_array(master, format, "", is_whole=False).dequantize()
        master, held = (master, held) if are_rows else (master[key], held[key])
        # A narrow scope rounds the held values again, which can hide their own errors.
        reads = [held, convert(np.asarray(held), reading_dtype())[0]] if scope.narrow else [held]
        new = np.broadcast_to(new, master.shape)
        is_rounded = any(_carries_rounding(new, master, x) for x in reads)
    if is_rounded:
        raise ValueError(
            f"cannot assign this value to variable {variable.name!r}: it was computed from the "
            f"{format} values that the scope holds, and would round the master. Use assign_add or "
            "-= for an update, compute it from the variable's numpy(), or accept the rounding by "
            "assigning outside the scope."
        )
