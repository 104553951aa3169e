"""What each of NumPy's ufuncs does with narrow operands.

A ufunc that is not listed, such as one of SciPy's, is treated as `MIXED`.
"""

import enum
import math

import numpy as np


class Role(enum.Enum):
    ARITHMETIC = "arithmetic"  # widen, compute, round once
    PREDICATE = "predicate"  # widen, and give booleans
    COMPARISON = "comparison"  # a predicate whose numbers are first rounded to the format
    PRODUCT = "product"  # arithmetic with a kernel of its own
    MIXED = "mixed"  # arithmetic whose integer operands stay integers
    STEP = "step"  # about the format itself
    WIDE = "wide"  # exists to compute in float64, so is not rounded
    NOT_FOR_FLOATS = "not for floats"  # NumPy raises its usual error


_TABLE = {
    Role.ARITHMETIC: """
        absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil clip conjugate
        copysign cos cosh deg2rad degrees divide divmod exp exp2 expm1 fabs floor floor_divide fmax
        fmin fmod frexp heaviside hypot log log10 log1p log2 logaddexp logaddexp2 maximum minimum
        minimummaximum modf multiply negative positive power rad2deg radians reciprocal remainder
        rint sign sin sinh sqrt square subtract tan tanh trunc _ones_like
    """,
    Role.PREDICATE: """
        isfinite isinf isnan logical_and logical_not logical_or logical_xor signbit
    """,
    Role.COMPARISON: "equal greater greater_equal less less_equal not_equal",
    Role.PRODUCT: "matmul matvec vecdot vecmat",
    Role.MIXED: "ldexp _unwrap",
    Role.STEP: "nextafter spacing",
    Role.WIDE: "float_power",
    Role.NOT_FOR_FLOATS: """
        bitwise_and bitwise_count bitwise_or bitwise_xor gcd imag invert isnat lcm left_shift real
        right_shift

        count endswith find index isalnum isalpha isdecimal isdigit islower isnumeric isspace
        istitle isupper rfind rindex startswith str_len _center _expandtabs _expandtabs_length
        _ljust _lstrip_chars _lstrip_whitespace _partition _partition_index _replace _rjust
        _rpartition _rpartition_index _rstrip_chars _rstrip_whitespace _slice _strip_chars
        _strip_whitespace _zfill
    """,
}
ROLES = {name: role for role, names in _TABLE.items() for name in names.split()}

UMATH = np._core.umath  # type: ignore[attr-defined]  # the only place that has the ufunc `clip`

# For each operand: 1 if it is a lower bound, and -1 if it is an upper one.
BOUNDS = {
    "maximum": (1, 1),
    "fmax": (1, 1),
    "minimum": (-1, -1),
    "fmin": (-1, -1),
    "clip": (0, 1, -1),
}

# The reductions that the C extension does itself, with the value that each starts from.
_FOLDS = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}


def role_of(ufunc: np.ufunc) -> Role:
    return ROLES.get(ufunc.__name__, Role.MIXED)


def rows_for_c() -> list[tuple[np.ufunc, str, float | None, bool]]:
    """List the ufuncs for the C extension, which skips the roles that it does not know."""
    found = {name: getattr(UMATH, name, None) for name in ROLES}
    found.update(dict.fromkeys(_TABLE[Role.PRODUCT].split()), matmul=np.matmul, vecdot=np.vecdot)
    return [
        (ufunc, ROLES[name].value, _FOLDS.get(name), name in BOUNDS)
        for name, ufunc in found.items()
        if isinstance(ufunc, np.ufunc)
    ]
