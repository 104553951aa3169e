"""`Along`: a call of one of NumPy's functions that works along axes, lane by lane."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autocast._numerics.dispatch.function_table import parameters_of
from autocast._numerics.dispatch.labels import einsum_arguments, of_einsum
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.reductions import Unusual, require
from autocast._numerics.formats import FORMATS, NDArray

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Apply = Callable[[Args, Kwargs], Any]

_REDUCING = """
    argmax argmin average count_nonzero mean median nanargmax nanargmin nanmax nanmean nanmedian
    nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar norm percentile ptp quantile std
    var vector_norm
"""
_SCANS = "cumprod cumsum cumulative_prod cumulative_sum nancumprod nancumsum"
# Each function's default for its axis, and whether it reduces. A method stands for any ufunc's.
_FUNCTIONS: dict[str, tuple[Any, bool]] = {
    **dict.fromkeys(_REDUCING.split(), (None, True)),
    **dict.fromkeys(_SCANS.split(), (None, False)),
    **dict.fromkeys("argpartition argsort diff partition sort".split(), (-1, False)),
    **dict.fromkeys(("accumulate", "reduceat"), (0, False)),
    **dict.fromkeys(("trapezoid", "vecdot"), (-1, True)),
    "matrix_norm": ((-2, -1), True),
    "reduce": (0, True),
}
_PARAMETERS_OF_METHODS = {"__call__": ("x1", "x2"), "reduceat": ("array", "indices")}
_DEFAULTS = {"overwrite_input": False, "returned": False, "weights": None, "where": True}
_NOT_PER_LANE = frozenset("indices kth out q".split())
_MOST_AXES = {"norm": 2} | dict.fromkeys("argmax argmin nanargmax nanargmin".split(), 0)


class Along(NamedTuple):
    """An operation on the lanes of `operands`, which have been broadcast to one shape."""

    name: str
    operands: dict[Any, NDArray]
    axes: tuple[int, ...]
    drops_axes: bool
    options: Kwargs  # the other arguments, but for ``axis`` and ``keepdims``
    call: Callable[[dict[Any, NDArray]], Any]  # does it on parts of the operands, and of "out"
    order: Sequence[int] = ()  # This is the order of the result's axes, if it is not the operands'.

    @property
    def first(self) -> NDArray:
        return next(iter(self.operands.values()))

    @property
    def length(self) -> int:
        return math.prod(self.first.shape[i] for i in self.axes)

    def for_result(self, of_operands: Sequence[Any], for_lanes: Any) -> tuple[Any, ...]:
        """Turn a shape or an index of the operands into one of the result."""
        return tuple(
            for_lanes if i in self.axes else x
            for i, x in enumerate(of_operands)
            if not (self.drops_axes and i in self.axes)
        )


def is_real(x: Any) -> bool:
    return type(x) is np.ndarray and (x.dtype.type in FORMATS or x.dtype.kind in "biu")


def is_single(x: Any) -> bool:
    return not isinstance(x, list | tuple | range) and not getattr(x, "ndim", 0)


def _is_default(name: str, value: Any) -> bool:
    return value is np._NoValue or value is _DEFAULTS.get(name, np._NoValue)


def _of_function(apply: Apply, operation: Operation, args: Args, kwargs: Kwargs) -> Along:
    name, (default, reduces) = operation.name, _FUNCTIONS[operation.name.rpartition(".")[2]]
    if operation.ufunc is None:
        names = parameters_of(operation.function)
    else:
        names = _PARAMETERS_OF_METHODS.get(operation.method, ("array",))
    given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
    options = {key: x for key, x in given.items() if not _is_default(key, x)}
    if operation.ufunc is not None and "out" in options:
        (options["out"],) = options["out"]
    if "correction" in options and "ddof" not in options:
        options["ddof"] = options.pop("correction")
    keys = [*names[: 2 if name == "vecdot" else 1], "weights", "where"]
    operands = {key: options.pop(key) for key in keys if not is_single(options.get(key))}
    require(all(map(is_real, operands.values())))
    first, axis = operands[names[0]], options.pop("axis", default)
    if isinstance(axis, tuple | list):
        require(type(axis) is tuple and len(axis) <= _MOST_AXES.get(name, first.ndim))
    require(all(is_single(x) for key, x in options.items() if key not in _NOT_PER_LANE))
    require(options.keys().isdisjoint(_DEFAULTS))

    if name == "vecdot":
        other = operands[names[1]]
        require(first.shape[axis] == other.shape[axis] and (axis < 0 or first.ndim == other.ndim))
        # A product with one vector is a matmul, which has a kernel.
        require(min(first.ndim, other.ndim) > 1 or "axis" in given)
        first = np.broadcast_arrays(first, other)[0]
    axes = normalize_axis_tuple(range(first.ndim) if axis is None else axis, first.ndim)
    if (weights := operands.get("weights", first)).shape != first.shape:
        require(axis is not None and weights.shape == (first.shape[axes[0]],) and len(axes) == 1)
        operands["weights"] = weights.reshape(-1, *[1] * (first.ndim - 1 - axes[0]))
    operands = {key: np.broadcast_to(x, first.shape) for key, x in operands.items()}

    def call(parts: dict[Any, NDArray]) -> Any:
        changed = given | parts
        if operation.ufunc is not None and "out" in parts:
            changed["out"] = (parts["out"],)
        return apply(tuple(changed.pop(key) for key in names[: len(args)]), changed)

    drops_axes = reduces and not options.pop("keepdims", False)
    return Along(name, operands, axes, drops_axes, options, call)


def _of_einsum(apply: Apply, args: Args, kwargs: Kwargs) -> Along:
    """Describe an `einsum` in which one operand has all the labels, so that it is no matmul."""
    subscripts, arrays = einsum_arguments(args)
    require(all(map(is_real, arrays)) and kwargs.keys() <= {"dtype", "optimize"})
    terms, output = of_einsum(subscripts, [x.ndim for x in arrays])
    labels = [*dict.fromkeys(max(terms, key=lambda term: len(set(term))))]
    require(all(type(x) is int or str(x).encode().isalpha() for x in labels))
    every, kept = [*range(len(labels))], sorted(map(labels.index, output))
    require(len(set(kept)) == len(kept) and (len(arrays) > 1 or kept != every))

    def aligned(array: NDArray, term: list[int]) -> NDArray:
        # This also takes any diagonal.
        view = np.einsum(array, term, sorted(set(term))) if term else array
        return np.expand_dims(view, [i for i in every if i not in term])

    numbered = ([*map(labels.index, term)] for term in terms)
    operands = dict(enumerate(np.broadcast_arrays(*map(aligned, arrays, numbered))))
    options = {key: x for key, x in kwargs.items() if key == "dtype"}

    def call(parts: dict[Any, NDArray]) -> Any:
        return apply((*(x for part in parts.values() for x in (part, every)), kept), dict(options))

    axes, order = (
        tuple(i for i in every if i not in kept),
        [kept.index(labels.index(x)) for x in output],
    )
    return Along("einsum", operands, axes, True, options, call, order)


def along_axes(apply: Apply, operation: Operation, args: Args, kwargs: Kwargs) -> Along | None:
    """Describe a call that `apply` can do. Return None for one that is unusual or wrong."""
    try:
        if operation.name == "einsum":
            return _of_einsum(apply, args, kwargs)
        return _of_function(apply, operation, args, kwargs)
    except (Unusual, LookupError, TypeError, ValueError):
        return None  # NumPy says what is wrong, if anything is
