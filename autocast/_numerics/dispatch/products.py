"""Matrix products that do not widen a large operand as a whole."""

import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from autocast._context import OBSERVER, SCOPE
from autocast._numerics.dispatch.labels import Labels, of_einsum, of_tensordot
from autocast._numerics.dispatch.operands import ARRAYS, as_plain, dtype_of, is_float, is_narrow
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import FLOAT32, FORMATS, DType, NDArray
from autocast._numerics.kernels import reference
from autocast._numerics.kernels.backend import NATIVE, native

_LARGE = 1 << 14  # With fewer values, it is quicker to widen everything.
_TERM = r"[a-zA-Z]*(?:\.{3}[a-zA-Z]*)?"
_EINSUM = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")


def is_factor(value: Any) -> bool:
    """Return whether `value` is an array of real numbers, with at least one axis."""
    is_array = isinstance(value, ARRAYS) and value.ndim > 0
    return is_array and (is_float(value) or dtype_of(value).kind in "biu")


def takes(operands: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether `multiply` can do this call of a ufunc."""
    return kwargs.keys() <= {"casting", "dtype"} and all(map(is_factor, operands))


def _cast(name: str, array: NDArray, dtype: DType) -> NDArray:
    return round_to(array, dtype, name) if array.dtype.type in FORMATS else array.astype(dtype)


def is_bfloat16(array: NDArray) -> bool:
    return array.dtype.type is ml_dtypes.bfloat16


def may_round(final: DType) -> bool:
    """Return whether a plain operand may be rounded for a CPU's own bfloat16 instructions."""
    return final.type is ml_dtypes.bfloat16 and SCOPE.get().narrow


def matmul(
    name: str, a: NDArray, b: NDArray, wide: DType, final: DType, rounds: bool = False
) -> NDArray:
    """Return ``a @ b``, computed in `wide`, in `final`. During an audit, it stays in `wide`.

    A gradient `rounds` a plain operand, as `may_round` has it, where its forward pass might have.
    """
    rounds = rounds or may_round(final)
    final = final if OBSERVER.get() is None else wide  # An audit judges a result as a whole.
    if NATIVE and wide == FLOAT32 and (is_narrow(a) or is_narrow(b)):
        product = native.product(name, a, b, final, rounds)
        if product is not NotImplemented:
            return np.asarray(product)
    return reference.product(a, b, wide, final, functools.partial(_cast, name))


def multiply(name: str, a: NDArray, b: NDArray, wide: DType, final: DType) -> NDArray:
    """Return the result of `matmul`, `matvec`, `vecmat` or `vecdot`, in `wide` or in `final`."""
    if name == "vecdot" and min(a.ndim, b.ndim) == 1:
        return matmul(name, *((a, b) if b.ndim == 1 else (b, a)), wide, final)
    if name == "matvec" and a.ndim > 1:
        return matmul(name, a, b[..., None], wide, final)[..., 0]
    if name == "vecmat" and b.ndim > 1:
        return matmul(name, a[..., None, :], b, wide, final)[..., 0, :]
    if name == "vecdot" and a.shape[-1] == b.shape[-1]:
        return matmul(name, a[..., None, :], b[..., None], wide, final)[..., 0, 0]
    if name == "matmul":
        return matmul(name, a, b, wide, final)
    return np.asarray(getattr(np, name)(_cast(name, a, wide), _cast(name, b, wide)))


class Contraction(NamedTuple):
    """A product of two operands, as fast_products.c takes it."""

    name: str
    left: bytes  # the order that makes its axes (*batch, *rows, *summed)
    right: bytes  # and (*batch, *summed, *columns)
    groups: tuple[int, int, int]  # how many are batch, rows and summed
    order: tuple[int, ...] | None  # that makes the result of (*batch, *rows, *columns)


def _groups(left: Labels, right: Labels, result: Labels) -> list[list[Hashable]] | None:
    """Return the labels of the batch, rows, sum and columns, if the product is one of matrices."""
    batch = [x for x in result if x in left and x in right]
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    summed, made = [x for x in left if x in right and x not in batch], [*batch, *rows, *columns]
    are_distinct = all(len(set(labels)) == len(labels) for labels in (left, right, result))
    return (
        [batch, rows, summed, columns] if are_distinct and summed and {*made} == {*result} else None
    )


def _contraction(name: str, setting: Any, m: int, n: int) -> Contraction | None:
    """Plan a call on operands of `m` and `n` axes. `setting` is its subscripts or its axes."""
    if not (m and n) or (setting is not None and name in ("dot", "inner")):
        return None
    try:
        if name == "einsum":
            if not _EINSUM.fullmatch(setting.replace(" ", "")):
                return None
            (left, right), result = of_einsum(setting, (m, n))
        else:
            usual = {"dot": (-1, -min(2, n)), "inner": (-1, -1), "tensordot": 2}[name]
            (left, right), result = of_tensordot(usual if setting is None else setting, m, n)
    except (TypeError, ValueError):
        return None
    # Only tensordot gives a single value as an array.
    if (len(left), len(right)) != (m, n) or (name == "tensordot" and not result):
        return None
    return contraction_of(name, left, right, result)


def contraction_of(name: str, left: Labels, right: Labels, result: Labels) -> Contraction | None:
    if (groups := _groups(left, right, result)) is None:
        return None
    batch, rows, summed, columns = groups
    made = [*batch, *rows, *columns]
    return Contraction(
        name,
        bytes(map(left.index, (*batch, *rows, *summed))),
        bytes(map(right.index, (*batch, *summed, *columns))),
        (len(batch), len(rows), len(summed)),
        None if made == list(result) else tuple(map(made.index, result)),
    )


def planner(name: str) -> Any:
    return functools.lru_cache(256)(functools.partial(_contraction, name))


def _run_of(array: NDArray, labels: Labels, group: Labels) -> int:
    """Return the length of a group's last axis, or 0 if its values lie far apart."""
    if not group or not isinstance(array, ARRAYS):
        return 0
    values, axis = as_plain(array), labels.index(group[-1])
    return values.shape[axis] if abs(values.strides[axis]) <= 2 * values.itemsize else 0


def contract(a: NDArray, left: Labels, b: NDArray, right: Labels, result: Labels, **kw: Any) -> Any:
    """Return the `einsum` of two operands by way of `np.matmul`, or NotImplemented."""
    sizes: dict[Hashable, int] = {}
    for array, labels in ((a, left), (b, right)):
        if array.ndim != len(labels):
            return NotImplemented
        if any(sizes.setdefault(x, n) != n for x, n in zip(labels, array.shape, strict=True)):
            return NotImplemented
    groups = _groups(left, right, result)
    if groups is None or not (groups[1] or groups[3]):
        return NotImplemented
    batch, rows, summed, columns = groups
    # In the larger operand's order, so that it is more often reshaped without a copy.
    summed = [x for x in (left if a.size > b.size else right) if x in summed]
    made = [*batch, *rows, *columns]

    def matrices(array: NDArray, labels: Labels, first: Labels, second: Labels) -> NDArray:
        # Windows have to be copied, which is quick only if the last axis is long and dense.
        is_turned = _run_of(array, labels, first) > _run_of(array, labels, second) > 0
        groups = (second, first) if is_turned else (first, second)
        order = [labels.index(x) for group in (batch, *groups) for x in group]
        lengths = [math.prod(sizes[x] for x in group) for group in groups]
        stacked = array.transpose(order).reshape([sizes[x] for x in batch] + lengths)
        return stacked.mT if is_turned else stacked

    product = np.matmul(matrices(a, left, rows, summed), matrices(b, right, summed, columns), **kw)
    return product.reshape([sizes[x] for x in made]).transpose([made.index(x) for x in result])


def _tensordot(a: NDArray, b: NDArray, axes: Any = 2) -> Any:
    try:
        (left, right), result = of_tensordot(axes, a.ndim, b.ndim)
    except (TypeError, ValueError):
        return NotImplemented
    order: Any = right  # If all of a's axes are summed, this is an order of them.
    if not result and a.transpose(order).shape == b.shape:
        every: Any = [*range(a.ndim)]
        return np.einsum(a, every, b, order, [])  # This sums in blocks, and reshapes nothing.
    return contract(a, left, b, right, result)


def _einsum(subscripts: Any, a: NDArray, b: NDArray, **kwargs: Any) -> Any:
    kwargs.pop("optimize", None)
    is_usual = isinstance(subscripts, str) and _EINSUM.fullmatch(subscripts.replace(" ", ""))
    if not is_usual or set(kwargs) - {"dtype"}:
        return NotImplemented
    try:
        (left, right), result = of_einsum(subscripts, (a.ndim, b.ndim))
    except ValueError:
        return NotImplemented
    return contract(a, left, b, right, result, **kwargs)


def as_matmul(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Do `dot` or one of its kin as a matrix product or an `einsum`, or return NotImplemented.

    What is unusual or wrong is declined, so that NumPy's own function answers.
    """
    operands = args[1:] if name == "einsum" else args[:2]
    if len(operands) != 2 or not all(map(is_factor, operands)):
        return NotImplemented
    a, b = operands
    if name == "dot" and b.ndim <= 2 and a.shape[-1] == b.shape[0]:
        return np.matmul(a, b, **kwargs)
    if max(a.size, b.size) < _LARGE or "out" in kwargs:
        return NotImplemented
    if name == "einsum":
        return _einsum(*args, **kwargs)
    if name == "vdot":
        return _tensordot(a, b.reshape(a.shape), a.ndim) if a.size == b.size else NotImplemented
    if name == "tensordot":
        return _tensordot(*args, **kwargs)
    return _tensordot(a, b, (-1, -1 if name == "inner" else -min(2, b.ndim)))
