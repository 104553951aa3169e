"""Matrix products that do not widen a large operand as a whole."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from autocast._numerics import twins
from autocast._numerics.backend import NATIVE, native
from autocast._numerics.formats import FLOAT32, FORMATS, DType, NDArray
from autocast._numerics.operands import is_narrow, is_special
from autocast._numerics.rounding import round_to

Labels = Sequence[Hashable]

_LARGE = 1 << 14  # values; below this, widening everything is the quicker way
_EINSUM = re.compile(r"([a-zA-Z.]*),([a-zA-Z.]*)(?:->([a-zA-Z.]*))?")


def is_factor(value: Any) -> bool:
    """Return whether `value` is an ordinary array of real numbers, with at least one axis."""
    if not isinstance(value, np.ndarray) or is_special(value):
        return False
    return value.ndim > 0 and (value.dtype.type in FORMATS or value.dtype.kind in "biu")


def takes(operands: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether `multiply` can do this call of a ufunc."""
    return kwargs.keys() <= {"casting", "dtype"} and all(map(is_factor, operands))


def in_kernel(name: str, a: NDArray, b: NDArray, dtype: DType) -> NDArray | None:
    """Return ``a @ b``, summed in float32 and rounded to `dtype`, if the kernel takes it."""
    if not (NATIVE and (is_narrow(a) or is_narrow(b))):
        return None
    product = native.product(name, a, b, dtype)
    return None if product is NotImplemented else np.asarray(product)


def multiply(name: str, a: NDArray, b: NDArray, dtype: DType) -> NDArray:
    """Return the result of `matmul`, `matvec`, `vecmat` or `vecdot`, computed in a wide `dtype`."""

    def enter(array: NDArray) -> NDArray:
        return round_to(array, dtype) if array.dtype.type in FORMATS else array.astype(dtype)

    a, b = np.asarray(a), np.asarray(b)
    if name == "vecdot" and min(a.ndim, b.ndim) == 1:
        name, (a, b) = "matmul", (a, b) if b.ndim == 1 else (b, a)
    if name == "matvec" and a.ndim > 1:
        return multiply("matmul", a, b[..., None], dtype)[..., 0]
    if name == "vecmat" and b.ndim > 1:
        return multiply("matmul", a[..., None, :], b, dtype)[..., 0, :]
    if name != "matmul":
        return np.asarray(getattr(np, name)(enter(a), enter(b)))
    product = in_kernel(name, a, b, dtype) if dtype == FLOAT32 else None
    return twins.product(a, b, enter) if product is None else product


def contract(a: NDArray, left: Labels, b: NDArray, right: Labels, result: Labels, **kw: Any) -> Any:
    """Return the `einsum` of two operands by way of `np.matmul`, or NotImplemented."""
    sizes: dict[Hashable, int] = {}
    for array, labels in ((a, left), (b, right)):
        if not array.ndim == len(labels) == len(set(labels)):
            return NotImplemented
        if any(sizes.setdefault(x, n) != n for x, n in zip(labels, array.shape, strict=True)):
            return NotImplemented
    batch = [x for x in result if x in left and x in right]
    rows = [x for x in left if x not in right]
    columns = [x for x in right if x not in left]
    # In the larger operand's order, so that it is more often reshaped without a copy.
    summed = [x for x in (left if a.size > b.size else right) if x not in (*batch, *rows, *columns)]
    made = [*batch, *rows, *columns]
    if not summed or not (rows or columns) or len(made) != len(result) or set(made) != set(result):
        return NotImplemented

    def matrices(array: NDArray, labels: Labels, *groups: Labels) -> NDArray:
        order = [labels.index(x) for group in (batch, *groups) for x in group]
        lengths = [math.prod(sizes[x] for x in group) for group in groups]
        return array.transpose(order).reshape([sizes[x] for x in batch] + lengths)

    product = np.matmul(matrices(a, left, rows, summed), matrices(b, right, summed, columns), **kw)
    return product.reshape([sizes[x] for x in made]).transpose([made.index(x) for x in result])


def _tensordot(a: NDArray, b: NDArray, axes: Any = 2) -> Any:
    if isinstance(axes, int):
        axes = (range(-axes, 0), range(axes)) if axes > 0 else ((), ())
    try:
        first, second = (
            np.lib.array_utils.normalize_axis_tuple(chosen, array.ndim)
            for chosen, array in zip(axes, (a, b), strict=True)
        )
        shared = dict(zip(second, first, strict=True))
    except (TypeError, ValueError):
        return NotImplemented
    left = range(a.ndim)
    right = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return contract(a, left, b, right, [x for x in (*left, *right) if x not in first])


def labels_of(term: str, ndim: int) -> list[Hashable]:
    """Spell out an ellipsis as negative numbers, which line up as broadcasting does."""
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before + after) - ndim, 0) if dots else ()), *after]


def _einsum(subscripts: Any, a: NDArray, b: NDArray, **kwargs: Any) -> Any:
    match = isinstance(subscripts, str) and _EINSUM.fullmatch(subscripts.replace(" ", ""))
    kwargs.pop("optimize", None)
    if not match or set(kwargs) - {"dtype"} or "." in match[0].replace("...", ""):
        return NotImplemented
    left, right = labels_of(match[1], a.ndim), labels_of(match[2], b.ndim)
    letters = (match[1] + match[2]).replace(".", "")
    output = match[3]
    if output is None:
        output = "..." + "".join(sorted(x for x in letters if letters.count(x) == 1))
    broadcast = len({x for x in (*left, *right) if isinstance(x, int)})
    if broadcast and "..." not in output:
        return NotImplemented
    result = labels_of(output, len(output.replace(".", "")) + broadcast)
    return contract(a, left, b, right, result, **kwargs)


def as_matmul(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Do `dot`, `inner`, `tensordot` or `einsum` as a matrix product, or return NotImplemented.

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
    if name == "tensordot":
        return _tensordot(*args, **kwargs)
    return _tensordot(a, b, (-1, -1 if name == "inner" else -min(2, b.ndim)))
