"""Layers that take a list of inputs and give one output."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autocast import _arguments
from autocast._autodiff.sums import accumulator_of
from autocast._nest import Nest
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.formats import NDArray, is_floating
from autocast.layers._input_dtypes import output_dtype
from autocast.layers._layer import Layer
from autocast.layers._normalization import unit_length
from autocast.layers._precision import in_dtype, in_float32
from autocast.layers._types import Integers, LayerOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Merge(Layer):
    supports_masking = _moves_values = True
    _count: int | None = None  # This is the number of inputs, if it is fixed.

    def _check_input_shapes(self, shapes: Any) -> None:
        is_list = isinstance(shapes, list | tuple) and all(isinstance(x, tuple) for x in shapes)
        if not (is_list and shapes and self._count in (None, len(shapes))):
            raise ValueError(
                f"layer {self.name!r} expects a list of {self._count or 'several'} arrays, got "
                f"shapes {shapes}: call it as layer([a, b])"
            )
        if fault := self._fault(shapes):
            raise ValueError(
                f"layer {self.name!r} expects {fault}, got shapes {list(shapes)}: reshape, crop or "
                "pad them"
            )

    def _fault(self, shapes: Sequence[Any]) -> str | None:
        """Say what was expected of these shapes, if they are wrong."""
        raise NotImplementedError

    def _alike(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the inputs in one dtype. Integers stay integers, unless they are beside floats."""
        floats = [dtype_of(x) for x in inputs if is_floating(x.dtype)]
        if not floats or floats.count(floats[0]) == len(inputs):
            return list(inputs)
        dtype = max(floats, key=lambda x: x.itemsize)
        if len(set(floats)) > 1 or output_dtype(self) != dtype:
            dtype = accumulator_of(dtype)
        return [in_dtype(x, dtype) for x in inputs]


def _agree(lengths: Any, free: tuple[Any, ...] = (None,)) -> bool:
    return len(set(lengths) - set(free)) < 2


def _with_rank(shape: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """The batch axis stays first, and the others line up from the end."""
    return *shape[:1], *[1] * (rank - len(shape)), *shape[1:]


class _Elementwise(_Merge):
    """Inputs broadcast. A step is masked if it is in any of them."""

    _rounds_last = True
    _combine: Callable[..., Any]

    def _formula(self, *inputs: Any) -> Any:
        return functools.reduce(self._combine, inputs)

    def _fault(self, shapes: Sequence[Any]) -> str | None:
        rank = max(map(len, shapes))
        axes = zip(*(_with_rank(shape, rank) for shape in shapes), strict=True)
        return None if all(_agree(axis, (None, 1)) for axis in axes) else "inputs that broadcast"

    def call(self, inputs: Sequence[NDArray]) -> NDArray:
        rank = max(x.ndim for x in inputs)
        inputs = self._alike(
            [x.reshape(_with_rank(x.shape, rank)) if x.ndim < rank else x for x in inputs]
        )
        has_steps = self._needs_floats or (len(inputs) > 2 and is_floating(inputs[0].dtype))
        return (in_float32(self._formula) if has_steps else self._formula)(*inputs)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        masks = [x for x in self._checked_masks(mask, len(inputs)) if x is not None]
        rank = max(map(np.ndim, masks), default=0)
        masks = [x.reshape(_with_rank(x.shape, rank)) for x in masks]
        return functools.reduce(np.logical_and, masks) if masks else None


class Add(_Elementwise):
    """The sum of a list of inputs.

    Inputs broadcast, with their batch axes lined up first and the other axes from the end. Partial
    results stay in float32. A step is masked if it is in any input.
    """

    _combine = staticmethod(operator.add)


class Subtract(_Elementwise):
    """The first of two inputs, less the second. They broadcast as for `Add`."""

    _combine, _count = staticmethod(operator.sub), 2


class Multiply(_Elementwise):
    """The elementwise product of a list of inputs. They broadcast as for `Add`."""

    _combine = staticmethod(operator.mul)


class Average(_Elementwise):
    """The elementwise mean of a list of inputs. They broadcast as for `Add`."""

    _needs_floats = True

    def _formula(self, *inputs: Any) -> Any:
        return functools.reduce(operator.add, inputs) / len(inputs)


class Maximum(_Elementwise):
    """The elementwise maximum of a list of inputs. They broadcast as for `Add`."""

    def _combine(self, a: Any, b: Any) -> Any:
        return np.where((a >= b) | np.isnan(a), a, b)  # In a tie, the first gets the gradient.


class Minimum(_Elementwise):
    """The elementwise minimum of a list of inputs. They broadcast as for `Add`."""

    def _combine(self, a: Any, b: Any) -> Any:
        return np.where((a <= b) | np.isnan(a), a, b)


class Concatenate(_Merge):
    """Joins a list of inputs.

    Parameters
    ----------
    axis
        The only axis along which their shapes may differ.
    **options
        As for `Layer`.
    """

    def __init__(self, axis: int = -1, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.axis = _arguments.integer("axis", axis, -math.inf)

    def _fault(self, shapes: Sequence[Any]) -> str | None:
        rank = len(shapes[0])
        if _agree(map(len, shapes)) and -rank <= self.axis < rank:
            axes = enumerate(zip(*shapes, strict=True))
            if all(_agree(lengths) for i, lengths in axes if i != self.axis % rank):
                return None
        return f"inputs that differ only along axis {self.axis}"

    def call(self, inputs: Sequence[NDArray]) -> NDArray:
        return np.concatenate(self._alike(inputs), self.axis)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        masks = self._checked_masks(mask, len(inputs))
        if not (given := [x for x in masks if x is not None]):
            return None
        rank, axis = given[0].ndim, self.axis % inputs[0].ndim
        pairs = zip(inputs, masks, strict=True)
        masks = [np.ones(x.shape[:rank], bool) if own is None else own for x, own in pairs]
        return np.concatenate(masks, axis) if axis < rank else np.all(masks, 0)


_unit = in_float32(unit_length)


class Dot(_Merge):
    """For each sample, the product of a list of two inputs.

    Parameters
    ----------
    axes
        The axis to sum over, or one for each input. The batch axis is 0, and cannot be chosen.
    normalize
        Scale both to unit length along it first, which gives their cosine.
    **options
        As for `Layer`.
    """

    supports_masking = _moves_values = False
    _needs_floats, _count = True, 2

    def __init__(
        self, axes: Integers, normalize: bool = False, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        pair = axes if isinstance(axes, tuple | list) else (axes, axes)
        if len(pair) != 2:
            raise ValueError(f"axes must be an integer, or one for each of two inputs, got {axes}")
        self.axes = tuple(_arguments.integer("axes", axis, -math.inf) for axis in pair)
        self.normalize = self._computes_wide = _arguments.flag("normalize", normalize)

    def _fault(self, shapes: Sequence[Any]) -> str | None:
        pairs = list(zip(shapes, self.axes, strict=True))
        if not all(0 < abs(axis) < len(shape) for shape, axis in pairs):
            return f"inputs with axes {self.axes} besides their batch axes"
        if _agree(shape[0] for shape in shapes) and _agree(shape[axis] for shape, axis in pairs):
            return None
        return f"equal batches, and equal lengths along axes {self.axes}"

    def call(self, inputs: Sequence[NDArray]) -> NDArray:
        a, b = (
            np.moveaxis(_unit(x, axis) if self.normalize else x, axis, -1)
            for x, axis in zip(inputs, self.axes, strict=True)
        )
        left, right = (x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1]) for x in (a, b))
        return (left @ right.mT).reshape(len(a), *(a.shape[1:-1] + b.shape[1:-1] or [1]))
