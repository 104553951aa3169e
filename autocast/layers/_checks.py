"""A layer's checks of the shapes that it is given."""

from collections.abc import Sequence
from typing import Any

from autocast._numerics.dispatch.operands import as_plain
from autocast.layers import _shapes

_MENDS = {
    "inputs": "reshape them, or make a layer for their shape",
    "outputs": "change its output_shape, or leave that out",
}


class InputChecks:
    """Each error has the layer's name, what it expects, what it got, and what to do."""

    _expected: _shapes.Pattern | None = None  # the shape of the input, if that is a single array

    @property
    def name(self) -> str:
        raise NotImplementedError

    def _require_shape(self, shape: Any, pattern: _shapes.Pattern, what: str = "inputs") -> None:
        is_shape = isinstance(shape, tuple) and not any(isinstance(n, tuple) for n in shape)
        if not (is_shape and _shapes.matches(shape, pattern)):
            raise ValueError(
                f"layer {self.name!r} expects {what} of shape {_shapes.spelled(pattern)}, got "
                f"{shape}: {_MENDS.get(what, 'bring that to this shape')}"
            )

    def _require_axes(self, shape: Any, axes: Sequence[int]) -> None:
        least = max((axis + 1 if axis >= 0 else -axis for axis in axes), default=0)
        self._require_shape(shape, (*[None] * least, ...))

    def _known_length(self, shape: _shapes.Shape, axis: int) -> int:
        """Return a length that the weights depend on."""
        if not (length := shape[axis]):
            raise ValueError(
                f"layer {self.name!r} cannot be built for shape {shape}: the length of axis {axis} "
                "must be known, and not zero, so give it"
            )
        return length

    def _checked_mask(self, mask: Any, shape: tuple[int, ...], broadcasts: bool = False) -> Any:
        """Return a mask as booleans, in `shape` or in one that `broadcasts` to it."""
        mask = as_plain(mask).astype(bool)
        given = mask.shape
        if broadcasts and mask.ndim <= len(shape):
            mask = mask[(None,) * (len(shape) - mask.ndim)]
        if not (
            broadcasts and _shapes.matches(shape, tuple(None if n == 1 else n for n in mask.shape))
        ):
            self._require_shape(given, shape, "a mask")
        return mask

    def _checked_masks(self, masks: Any, count: int) -> list[Any]:
        """Return the masks of `count` inputs, each of which may be None."""
        masks = [None] * count if masks is None else masks
        if not isinstance(masks, list | tuple) or len(masks) != count:
            raise ValueError(
                f"layer {self.name!r} expects a list of {count} masks, got {masks!r:.60}: give one "
                "for each input, with None for an input that has none"
            )
        return list(masks)

    def _check_input_shapes(self, shapes: Any) -> None:
        """Raise unless the layer can take inputs of these shapes."""
        if self._expected is not None:
            self._require_shape(shapes, self._expected)
