"""What each of NumPy's array functions does with narrow operands.

Functions are listed by name, because which exist depends on NumPy's version and on the submodules
imported. One that is not listed is treated as `COMPUTE`.
"""

import enum
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np


class Kind(enum.Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python

    COMPUTE = enum.auto()  # widen, compute, round once
    PRODUCT = enum.auto()  # the same, and it may sum products over an axis
    THROUGH = enum.auto()  # is a call of a ufunc or a method, which has the rules
    CAST = enum.auto()  # the method astype
    INSPECT = enum.auto()  # widen; the result is an index, a count, a bin edge or a truth
    COMPARE = enum.auto()  # the same, with numbers first rounded to the format
    MOVE = enum.auto()  # no arithmetic: NumPy works on the narrow values, and views stay views
    JOIN = enum.auto()  # moves values from several arrays, in their promoted dtype
    LIKE = enum.auto()  # makes an array with another's shape and dtype
    SHAPE = enum.auto()  # needs no values
    WRITE = enum.auto()  # changes its first argument
    SAVE = enum.auto()  # writes NumPy's file format, which gets float32
    FORMAT = enum.auto()  # answers for the format itself


COMPUTING = (Kind.COMPUTE, Kind.PRODUCT, Kind.THROUGH, Kind.JOIN)  # These promote their operands.
MOVING_PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")  # These do no arithmetic.

_TABLE = {
    Kind.COMPUTE: {
        "numpy": """
            angle apply_along_axis apply_over_axes around average bincount choose convolve corrcoef
            correlate cov cross cumprod cumsum cumulative_prod cumulative_sum diff ediff1d fix
            geomspace gradient i0 insert interp intersect1d kron linspace logspace mean median
            minmax nancumprod nancumsum nanmax nanmean nanmedian nanmin nanpercentile nanprod
            nanquantile nanstd nansum nanvar outer pad partition percentile piecewise poly polyadd
            polyder polydiv polyfit polyint polymul polysub polyval ptp quantile roots round select
            setdiff1d setxor1d sinc sort sort_complex std top_k trace trapezoid trapz union1d unique
            unique_all unique_counts unique_inverse unique_values unwrap vander var

            arange full
        """,  # The second group comes here through like=.
        "numpy.fft": """
            fft fft2 fftn hfft ifft ifft2 ifftn ihfft irfft irfft2 irfftn rfft rfft2 rfftn
        """,
        "numpy.lib.scimath": "arccos arcsin arctanh log log10 log2 logn power sqrt",
        "numpy.linalg": """
            cholesky cond cross det eig eigh eigvals eigvalsh inv lstsq matrix_norm matrix_power
            norm outer pinv qr slogdet solve svd svdvals tensorinv tensorsolve trace
            vector_norm
        """,
        "numpy.polynomial.polynomial": "polygrid2d polyval2d polyvalnd",
    },
    Kind.PRODUCT: {
        "numpy": "dot einsum inner tensordot vdot",
        "numpy.linalg": "matmul multi_dot tensordot vecdot",
    },
    Kind.THROUGH: {"numpy": "all amax amin any astype clip max min prod sum"},
    Kind.INSPECT: {
        "numpy": """
            argmax argmin argpartition argsort argwhere busday_count busday_offset count_nonzero
            datetime_as_string einsum_path flatnonzero histogram histogram2d histogram_bin_edges
            histogramdd is_busday iscomplex isneginf isposinf isreal lexsort nanargmax nanargmin
            allclose isclose nonzero packbits ravel_multi_index savetxt unpackbits unravel_index
        """,
        "numpy.linalg": "matrix_rank",
    },
    Kind.COMPARE: {"numpy": "array_equal array_equiv digitize in1d isin searchsorted"},
    Kind.MOVE: {
        "numpy": """
            array2string array_repr array_split array_str atleast_1d atleast_2d atleast_3d
            broadcast_arrays broadcast_to can_cast compress copy delete diag diagflat diagonal
            dsplit expand_dims extract flip fliplr flipud hsplit imag iscomplexobj isrealobj ix_
            matrix_transpose may_share_memory meshgrid min_scalar_type moveaxis ravel real
            real_if_close repeat reshape resize roll rollaxis rot90 shares_memory split squeeze
            swapaxes take take_along_axis tile transpose tril trim_zeros triu unstack vsplit

            array asanyarray asarray ascontiguousarray asfortranarray empty eye frombuffer
            fromfile fromfunction fromiter fromstring genfromtxt identity loadtxt ones require
            tri zeros
        """,  # The second group comes here through like=.
        "numpy.fft": "fftshift ifftshift",
        "numpy.lib.recfunctions": """
            append_fields apply_along_fields assign_fields_by_name drop_fields find_duplicates
            join_by merge_arrays rec_append_fields rec_drop_fields rec_join recursive_fill_fields
            rename_fields repack_fields require_fields stack_arrays structured_to_unstructured
            unstructured_to_structured
        """,
        "numpy.lib.stride_tricks": "sliding_window_view",
        "numpy.linalg": "diagonal matrix_transpose",
    },
    Kind.JOIN: {"numpy": "append block column_stack concatenate dstack hstack stack vstack where"},
    Kind.LIKE: {"numpy": "empty_like full_like ones_like zeros_like"},
    Kind.SHAPE: {"numpy": "diag_indices_from ndim shape size tril_indices_from triu_indices_from"},
    Kind.WRITE: {"numpy": "copyto fill_diagonal place put put_along_axis putmask"},
    Kind.SAVE: {"numpy": "save savez savez_compressed"},
    Kind.FORMAT: {"numpy": "common_type nan_to_num result_type"},
}
KINDS = {
    (module, name): kind
    for kind, modules in _TABLE.items()
    for module, names in modules.items()
    for name in names.split()
}

# These work value by value, so large operands can go in blocks.
ELEMENTWISE = frozenset(
    "around fix i0 isclose isneginf isposinf nan_to_num round sinc where".split()
)

# The shape of these functions' results depends on which values are equal, and so on rounding.
DATA_DEPENDENT = frozenset(
    """
    intersect1d polydiv roots setdiff1d setxor1d trim_zeros union1d unique unique_all unique_counts
    unique_inverse unique_values
    """.split()
)

# Of a comparison's two sides, this one is a sorted table, which rounding would fill with ties.
TABLES = {"digitize": "bins", "searchsorted": "a"}

# Everything in these modules is about text, and is left to refuse floats as it usually does.
TEXT_MODULES = ("numpy.char", "numpy.strings")

# The parameters that are positions, sizes, masks and options. They take no part in promotion.
_SETTINGS = frozenset(
    """
    axes axis axis1 axis2 axisa axisb axisc condition condlist correction ddof decimals deg dtype
    edge_order initial k kth labels minlength N n num obj offset ord out pad_width q s shape
    sorter stat_length where
    """.split()
)
_OWN_SETTINGS = {"bincount": "x", "choose": "a", "polyder": "m", "polyint": "m"}

# The parameters of functions written in C, which have no signature before NumPy 2.4.
_C_PARAMETERS = {
    "bincount": "x weights minlength",
    "concatenate": "arrays axis out",
    "copyto": "dst src casting where",
    "dot": "a b out",
    "empty_like": "prototype dtype order subok shape",
    "putmask": "a mask values",
    "where": "condition x y",
}


def key_of(function: Callable[..., Any]) -> tuple[str, str]:
    module = getattr(function, "__module__", "").replace("_scimath_impl", "scimath")  # NumPy 2.0
    return module, function.__name__


@functools.cache
def kind_of(function: Callable[..., Any]) -> Kind:
    """Those of autocast.nn say their own kind."""
    key = key_of(function)
    other = Kind.MOVE if key[0] in TEXT_MODULES else getattr(function, "kind", Kind.COMPUTE)
    return KINDS.get(key, other)


@functools.cache
def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of the parameters that can be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return tuple(_C_PARAMETERS.get(function.__name__, "").split())
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


@functools.cache
def settings_of(function: Callable[..., Any]) -> frozenset[str | int]:
    """Return the names and the positions of the parameters that take no part in promotion."""
    names = _SETTINGS | {_OWN_SETTINGS.get(function.__name__, "out")}
    return names | {i for i, name in enumerate(parameters_of(function)) if name in names}


@functools.cache
def takes_like(function: Callable[..., Any]) -> bool:
    """Return whether `function` makes an array, and dispatches on ``like=`` alone."""
    return key_of(function)[0].startswith("numpy") and type(function) is not type(np.sum)


@functools.cache
def implementation_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return NumPy's own code for a function, which does not dispatch again.

    It is for plain arrays alone: how that code treats any other argument changes between releases.
    """
    return getattr(function, "__wrapped__", function)


@functools.cache
def free_positions(function: Callable[..., Any]) -> int:
    """Return how many arguments can be given by position before ``dtype`` or ``out``."""
    if function.__name__ == "astype":  # Its dtype cannot be a keyword.
        return sys.maxsize
    names = parameters_of(function)
    return min(
        (names.index(name) for name in ("dtype", "out") if name in names), default=sys.maxsize
    )


def respell(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Respell a call: ``dtype`` and ``out`` as keywords, no ``out=None``, a deque as a list."""
    if args and type(args[0]) is deque:
        args = (list(args[0]), *args[1:])
    free, kwargs = free_positions(function), dict(kwargs)
    if len(args) > free:
        kwargs.update(zip(parameters_of(function)[free:], args[free:], strict=False))
    if kwargs.get("out") is None:
        kwargs.pop("out", None)
    return args[:free], kwargs


def arguments_of(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return a call's arguments by name, in the order of the parameters."""
    names = parameters_of(function)
    given = dict(zip(names, args, strict=False), **kwargs)
    return {name: given[name] for name in names if name in given} | given
