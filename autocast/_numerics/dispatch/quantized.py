"""`QuantizedArray`: weights that are held in a block format, and decoded as they are used."""

import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_index

from autocast._context import SCOPE
from autocast._numerics import disguise
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.value import Value, posing_class
from autocast._numerics.formats import FLOAT32, BlockFormat, DType, NDArray
from autocast._numerics.formats.block_formats import row_bytes
from autocast._numerics.kernels import blocks as kernels
from autocast._numerics.kernels.frozen import freeze
from autocast._numerics.kernels.tiles import spans

_TRANSPOSES = {
    np.transpose,
    np.matrix_transpose,
    np.linalg.matrix_transpose,
    np.swapaxes,
    np.moveaxis,
    np.rollaxis,
}
_SMALL = 1 << 16  # It is quicker to decode so few values than to pick from them.
_GATHERED = 1 << 11  # values that are picked at a time, each of which may need a block


def picks_rows(key: Any, ndim: int) -> bool:
    """Return whether an index into `ndim` axes leaves the last one whole, and last."""
    if type(key) is int or (type(key) is np.ndarray and key.dtype.kind in "iu"):
        return ndim > 1
    parts = [x for x in (key if type(key) is tuple else (key,)) if x is not ...]
    if parts and parts[-1] is None:
        return False
    arrays = [np.asarray(x) for x in parts if x is not None and type(x) is not slice]
    used = sum(x.ndim if x.dtype == bool else 1 for x in arrays)
    used += sum(type(x) is slice for x in parts)
    if used < ndim and not (type(key) is tuple and any(x is ... for x in key[:-1])):
        return True
    return bool(parts) and type(parts[-1]) is slice and parts[-1] == slice(None)


def reading_dtype() -> DType:
    """Return the dtype that a QuantizedArray counts as: that of a narrow scope, or else float32."""
    scope = SCOPE.get()
    return scope.dtype if scope.narrow and scope.dtype is not None else FLOAT32


def as_read(values: Any) -> Any:
    """Return a decoded array or scalar in `reading_dtype`."""
    rounded = round_to(values, reading_dtype())
    return wrap(rounded if isinstance(values, np.ndarray) else rounded[()])


class QuantizedArray(Value):
    """Weights in a format such as ``q4_0``, which NumPy code uses as it would their float32 values.

    A use of it equals that use of `dequantize()`, rounded once. In a narrow scope it counts as an
    operand of the scope's dtype. Elsewhere it counts as a number does, and alone gives float32.
    Products and reads of rows decode as they go. Transposes stay quantized. Other uses decode it.

    It has ndarray's operators and methods, but never changes: a write is a TypeError. It copies and
    pickles, and is a constant to gradients. Make one with `quantize` or `load`.

    Notes
    -----
    Activations are never rounded to 8 bits. But on x86, a product of more than six rows with a
    narrow result may hold each 32 terms of a row as 16-bit integers under one scale. The weights
    stay exact, and infinity and NaN come through. A term ``x * w`` is then off by at most 2⁻¹⁴
    times:

    - ``abs(w)`` × the largest ``abs(x)`` of the 32, if the blocks run along the sum;
    - the largest of the 32 ``abs(x * top)``, if they run along the result. Here ``top`` is the
      largest value that the weight's block can hold.

    The kernel estimates what that comes to, for each row and each 32 columns. If it is over 2⁻⁹ of
    their mean size, as when a huge activation meets weights of zero, the product is done in
    float32. With ``dtype=np.float32``, or in a float32 scope, it always is.

    Examples
    --------
    >>> q = autocast.quantize(np.full((2, 64), 0.5), "q4_0")
    >>> q, q.nbytes
    (QuantizedArray(shape=(2, 64), format='q4_0', axis=1), 72)
    >>> np.ones(64, np.float32) @ q.T
    array([32., 32.], dtype=float32)
    """

    __module__ = "autocast"
    __slots__ = ("__weakref__", "_blocks", "_format", "_layout", "_order", "_reversed", "_shape")

    _blocks: NDArray  # uint8, in C order and read-only; the last axis has a row's bytes
    _format: BlockFormat
    _order: tuple[int, ...]  # This gives the blocks' axis for each of its own.
    _shape: tuple[int, ...]
    _reversed: "QuantizedArray | None"  # `T`, once it has been asked for
    _layout: Any  # how the C extension reads it: see `_layout_of`

    _is_quantized = True
    __class__ = posing_class(disguise.class_of_variable, disguise.VARIABLE_POSES)

    def __new__(cls, *args: Any, **kwargs: Any) -> "QuantizedArray":
        raise TypeError("QuantizedArray cannot be called: use autocast.quantize(values, format)")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values, without any padding."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """That of `dequantize()`, which is float32."""
        return FLOAT32

    @property
    def format(self) -> BlockFormat:
        """The `Format`, which equals its name in any letter case.

        A block has its `block_size` values in `block_bytes` bytes. Its `bits` are those that a
        weight takes, with its share of the scales.
        """
        return self._format

    @property
    def axis(self) -> int:
        """The axis that the blocks run along, counted from the first."""
        return self._order.index(self.ndim - 1)

    @property
    def nbytes(self) -> int:
        """The size of the blocks, with their scales and padding."""
        return self._blocks.nbytes

    def dequantize(self) -> npt.NDArray[np.float32]:
        """Return the values as a new, plain float32 array."""
        length = self._shape[self.axis]
        return kernels.decode(self._format, self._blocks, length).transpose(self._order)

    def to_blocks(self) -> npt.NDArray[np.uint8]:
        """Return the bytes as ggml lays them out, in a read-only array of uint8.

        Its axes are the other axes, in their order, and then the bytes of a row along `axis`.
        """
        return self._blocks.transpose(*(x for x in self._order if x != self.ndim - 1), -1)

    @property
    def T(self) -> "QuantizedArray":
        """The same blocks, with the axes reversed."""
        if self._reversed is None:
            self._reversed = self._transposed(range(self.ndim)[::-1])
        return self._reversed

    def _transposed(self, axes: Any) -> "QuantizedArray":
        order, shape = (tuple(x[axis] for axis in axes) for x in (self._order, self._shape))
        return _made(self._blocks, self._format, order, shape)

    # As a Value

    if TYPE_CHECKING:  # The dtype keeps NumPy's stubs from making `Any` of a product with it.

        def __array__(
            self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
        ) -> npt.NDArray[np.float32]: ...

    @property
    def _reads_as(self) -> DType:
        return reading_dtype()

    def _materialize(self, unrounded: bool = False) -> Any:
        values = self.dequantize() if unrounded else as_read(self.dequantize())
        values.flags.writeable = False  # A write through a view of it must raise.
        return values

    _decoded = _materialize

    def _answer(self, operation: Operation) -> Any:
        function = operation.function
        if function in _TRANSPOSES:
            # NumPy reads the arguments, on an empty array whose lengths are the axes' numbers.
            numbered = np.empty(range(self.ndim))
            axes = operation.replaced(lambda x: numbered if x is self else x).call().shape
            return self._transposed(axes)
        if function is operator.getitem:
            return self._picked(operation.args[1])
        if function is np.take and operation.kwargs.get("out") is None:
            return self._taken(**{k: x for k, x in operation.arguments.items() if k != "a"})
        return NotImplemented

    def _taken(self, indices: Any, axis: Any = None, mode: Any = "raise", out: None = None) -> Any:
        if axis is None:
            return NotImplemented
        axis = normalize_axis_index(axis, self.ndim)
        places = np.take(np.arange(self._shape[axis]), indices, mode=mode)
        return self._picked((*[slice(None)] * axis, np.asarray(places)))

    def _picked(self, key: Any) -> Any:
        """Return ``self[key]`` having decoded little more than that, or NotImplemented."""
        if self.axis == self.ndim - 1 and picks_rows(key, self.ndim):
            source = self._blocks.transpose(self._order)
            values = kernels.decode(self._format, picked := source[key], self._shape[-1])
        else:
            source = np.broadcast_to(np.zeros((), bool), self._shape)
            if self.size <= _SMALL or (picked := source[key]).size > self.size / 4:
                return NotImplemented
            values = self._gathered(key)
        result = as_read(values if isinstance(picked, np.ndarray) else values[()])
        if np.may_share_memory(picked, source):  # NumPy gives a view, which no write may reach.
            result.flags.writeable = False
        return result

    def _part(self, place: tuple[slice, ...]) -> NDArray:
        """Return ``self.dequantize()[place]``, for a slice of each axis."""
        axis = self.axis
        blocks = self.to_blocks()[(*place[:axis], *place[axis + 1 :])]
        values = kernels.decode(self._format, blocks, self._shape[axis])
        return np.moveaxis(values[..., place[axis]], -1, axis)

    def _gathered(self, key: Any) -> NDArray:
        format, axes = self._format, np.ix_(*map(np.arange, self._shape))
        steps = zip(axes, _steps_of(self), strict=True)
        places = np.asarray(sum(np.broadcast_to(x * step, self._shape)[key] for x, step in steps))
        blocks, flat = self._blocks.reshape(-1, format.block_bytes), places.ravel()
        values = np.empty(flat.size, FLOAT32)
        for span in spans(flat.size, _GATHERED):
            numbers, within = np.divmod(flat[span], format.block_size)
            needed, which = np.unique(numbers, return_inverse=True)
            values[span] = kernels.decode(format, blocks[needed], format.block_size)[which, within]
        return values.reshape(places.shape)

    def _before_write(self, how: str) -> NoReturn:
        raise TypeError(
            f"cannot change a QuantizedArray through {how}, since it is immutable: change its "
            "dequantize(), and quantize that"
        )

    def __getitem__(self, key: Any) -> npt.NDArray[np.float32]:
        """A decoder reads rows for each token, and the dispatcher would add nothing but time."""
        is_plain = type(key) in (int, np.ndarray) and not disguise.is_called_by_library()
        picked = self._picked(key) if is_plain else NotImplemented
        return Value.__getitem__(self, key) if picked is NotImplemented else picked  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_blocks, (self.to_blocks(), self._format, self._shape, self.axis)

    def __copy__(self) -> "QuantizedArray":
        return self

    def __deepcopy__(self, memo: Any) -> "QuantizedArray":
        return self

    def __repr__(self) -> str:
        return f"QuantizedArray(shape={self._shape}, format='{self._format}', axis={self.axis})"


def dequantized(x: Any) -> Any:
    """Return a QuantizedArray's values in float32, and anything else as it is."""
    return x.dequantize() if type(x) is QuantizedArray else x


def _steps_of(q: QuantizedArray) -> list[int]:
    """Return the strides in values, which count the padding too."""
    lengths = [*q._blocks.shape]
    lengths[-1] = lengths[-1] // q._format.block_bytes * q._format.block_size
    return [math.prod(lengths[axis + 1 :]) for axis in q._order]


def _layout_of(q: QuantizedArray) -> Any:
    """Return an array of 16-bit floats; or a kind, the shape and the steps; or else None."""
    if q._format.block_size == 1:
        return q._blocks.view(q._format.storage).transpose(q._order)
    kind = kernels.KINDS.get(q._format.name)
    return None if kind is None else np.array([kind, *q._shape, *_steps_of(q)], np.intp).tobytes()


def _made(
    blocks: NDArray, format: BlockFormat, order: tuple[int, ...], shape: tuple[int, ...]
) -> QuantizedArray:
    q = object.__new__(QuantizedArray)
    q._blocks, q._format, q._order, q._shape = blocks, format, order, shape
    q._layout, q._reversed = _layout_of(q), None
    return q


def from_blocks(
    blocks: NDArray, format: BlockFormat, shape: tuple[int, ...], axis: int
) -> QuantizedArray:
    """Undo `to_blocks`. It keeps the memory, which nobody may change. Pickles name this function.

    Raises
    ------
    ValueError
        If there are too many bytes for `shape`, or too few.
    """
    others = [*range(len(shape) - 1)]
    stored = (*shape[:axis], *shape[axis + 1 :], row_bytes(format, shape[axis]))
    frozen = freeze(np.ascontiguousarray(blocks)).view(np.uint8).reshape(stored)
    return _made(frozen, format, (*others[:axis], len(others), *others[axis:]), tuple(shape))
