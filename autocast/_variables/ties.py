"""Finds tied weights: arrays that are transposes or reshapes of one another."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from autocast._numerics.dispatch.operands import is_special, plain
from autocast._numerics.formats import NDArray
from autocast._variables.variable import Variable
from autocast._variables.views import VariableView
from autocast._variables.wrapper import unwrap


def source_of(x: Any) -> Any:
    """Return the variable that `x` is a live view of, or else `x`."""
    while isinstance(x, VariableView):
        x = x._source
    return x


def viewed_as(view: Any, x: Any) -> Any:
    """Return `x`, an array or a variable, transposed and reshaped as `view` has its variable."""
    if not isinstance(view, VariableView):
        return x
    return view._arrange(viewed_as(view._source, x))


def _memory_order(array: NDArray) -> list[int]:
    """Return the axes from the outermost to the innermost."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _footprint(array: NDArray) -> Hashable:
    """Return a key for the memory of `array`, which no transpose or reshape changes."""
    runs: list[tuple[int, int]] = []  # Each has a length and a stride.
    for axis in _memory_order(array):
        length, stride = array.shape[axis], array.strides[axis]
        if length > 1:
            if runs and runs[-1][1] == length * stride:
                length *= runs.pop()[0]
            runs.append((length, stride))
    return array.__array_interface__["data"][0], array.dtype, *runs


def groups(weights: Sequence[Any]) -> list[list[int]]:
    """Return the indices of `weights`, which are arrays, variables and views, grouped by tie.

    Each group starts with the weight that the others are to be views of.
    """
    found: dict[Hashable, list[int]] = {}
    originals, weights = weights, [plain(x) for x in weights]
    for i, x in enumerate(weights):
        key: Hashable
        if isinstance(source := source_of(x), Variable):
            key = unwrap(source).ref()
        elif not isinstance(x, np.ndarray):
            key = "scalar", i  # It cannot be written to, so to share it is not to tie it.
        else:
            key = _footprint(x) if x.size and not is_special(x) else id(originals[i])
        found.setdefault(key, []).append(i)
    for group in found.values():
        first = weights[min(group, key=lambda i: _how_derived(weights[i]))]
        group.sort(key=lambda i: not _is_arranged_as(weights[i], first))
    return list(found.values())


def _how_derived(x: Any) -> tuple[bool, bool]:
    """Return a key by which the original sorts before its views, as far as that can be told."""
    if not isinstance(x, np.ndarray):
        return isinstance(x, VariableView), False
    return isinstance(x.base, np.ndarray), not x.flags.c_contiguous


def _is_arranged_as(x: Any, other: Any) -> bool:
    """Return whether two tied weights have the same element at every index."""
    if not isinstance(x, np.ndarray):
        return not isinstance(x, VariableView)
    steps = zip(x.shape, x.strides, other.strides, strict=False)
    return x.shape == other.shape and all(a == b for length, a, b in steps if length > 1)


def _transposed(x: Any, axes: list[int]) -> Any:
    if axes == sorted(axes):
        return x
    return x.T if axes == sorted(axes, reverse=True) else x.transpose(axes)


def view_like(array: NDArray, original: NDArray, variable: Variable) -> Any:
    """Return what is to `variable` as `array` is to `original`, to which it is tied."""
    array, original = plain(array), plain(original)
    if _is_arranged_as(array, original):
        return variable
    source, target = _memory_order(original), _memory_order(array)
    back, shape = np.argsort(target).tolist(), [array.shape[axis] for axis in target]
    if shape == [original.shape[axis] for axis in source]:
        return _transposed(variable, [source[axis] for axis in back])
    return _transposed(_transposed(variable, source).reshape(shape), back)
