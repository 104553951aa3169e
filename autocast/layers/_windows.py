"""What the layers over 1, 2 or 3 spatial axes share: their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autocast import _arguments
from autocast.layers._layer import Layer
from autocast.layers._types import DataFormat, Integers, LayerOptions
from autocast.nn._windows import Sides, Windows

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Spatial(Layer):
    """Channels come last. A size is one number, or one for each axis between batch and channels."""

    rank: int

    def __init__(self, data_format: DataFormat = None, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        if data_format not in (None, "channels_last"):
            raise ValueError(
                f"data_format must be 'channels_last', got {data_format!r}: move the channels to "
                "the end with Permute"
            )
        self._expected = (None,) * (self.rank + 2)

    def _sides(self, name: str, value: Any, least: int = 1) -> Sides:
        """Return an argument that has a number for each spatial axis, or one for all."""
        values = value if isinstance(value, tuple | list) else (value,) * self.rank
        if len(values) != self.rank:
            raise ValueError(f"{name} must be an integer or {self.rank} of them, got {value!r}")
        return tuple(_arguments.integer(name, x, least) for x in values)

    def _require_room(self, shape: Any, least: Sequence[int]) -> None:
        if any(
            n is not None and n < m for n, m in zip(shape[-self.rank - 1 :], least, strict=False)
        ):
            raise ValueError(
                f"layer {self.name!r} expects inputs with sides of at least {tuple(least)}, got "
                f"shape {shape}: pad them, or use larger ones"
            )


class Windowed(Spatial):
    def _set_windows(
        self, size: Sides, strides: Integers, dilation: Any, padding: str, paddings: Sequence[str]
    ) -> None:
        self.strides = self._sides("strides", strides)
        self.dilation_rate = self._sides("dilation_rate", dilation)
        self.padding = _arguments.choice("padding", padding, paddings)
        self._windows = Windows(size, self.strides, self.dilation_rate, self.padding)

    def _check_input_shapes(self, shapes: Any) -> None:
        super()._check_input_shapes(shapes)
        self._require_room(shapes, self._least_sides())

    def _has_used(self, name: str) -> bool:
        of_windows = name in ("kernel_size", "pool_size", "strides", "dilation_rate", "padding")
        is_fixed = of_windows and "_windows" in vars(self) and self._is_set_up()
        return is_fixed or super()._has_used(name)

    def _least_sides(self) -> Sides:
        return self._windows.reach if self.padding == "valid" else (1,) * self.rank
