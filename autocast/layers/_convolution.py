"""Convolution layers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from autocast import _arguments
from autocast._nest import Nest
from autocast._numerics.formats import NDArray
from autocast.layers import activations
from autocast.layers._core import project
from autocast.layers._types import (
    ActivationLike,
    CausalPadding,
    DataFormat,
    DepthwiseOptions,
    Integers,
    KernelOptions,
    Padding,
    SeparableOptions,
)
from autocast.layers._windows import Windowed
from autocast.nn._convolution import convolve, convolve_back
from autocast.nn._windows import Sides

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Convolution(Windowed):
    _needs_floats = True
    _roles: ClassVar = {"kernel": "glorot_uniform", "bias": "zeros"}
    _paddings: tuple[str, ...] = ("valid", "same")

    def __init__(
        self,
        kernel_size: Integers,
        strides: Integers,
        padding: str,
        data_format: DataFormat,
        dilation_rate: Integers,
        activation: ActivationLike,
        use_bias: bool,
        **options: Any,
    ) -> None:
        super().__init__(data_format, **options)
        self.kernel_size = self._sides("kernel_size", kernel_size)
        self._set_windows(self.kernel_size, strides, dilation_rate, padding, self._paddings)
        self.activation = activations._get(activation)
        self.use_bias = _arguments.flag("use_bias", use_bias)

    def _add_kernels(self, sides: Any, channels: int) -> Sides:
        """Make the kernels, and return the shape of the bias."""
        raise NotImplementedError

    def _linear(self, inputs: Any) -> Any:
        raise NotImplementedError

    def build(self, input_shape: Nest) -> None:
        self._expected = (*[None] * (self.rank + 1), self._known_length(input_shape, -1))
        bias_shape = self._add_kernels(input_shape[1:-1], input_shape[-1])
        self.bias = self._add_role("bias", bias_shape) if self.use_bias else None

    def call(self, inputs: NDArray) -> NDArray:
        outputs = self._linear(inputs)
        outputs = outputs if self.bias is None else outputs + self.bias
        return self.activation(outputs)


class _Conv(_Convolution):
    """This is cross-correlation with a kernel ``(*kernel_size, channels / groups, filters)``.

    Parameters
    ----------
    filters
        The number of output channels.
    kernel_size, strides
        The sides of a window, and the steps between windows.
    padding
        "valid" adds none. "same" adds zeros, so that a side becomes ``ceil(side / stride)``; an odd
        one goes at the end. In 1D, "causal" puts them all at the start.
    dilation_rate
        The steps between the cells of a window.
    activation, use_bias
        As for `Dense`.
    data_format
        Only "channels_last" is supported.
    groups
        Splits the channels and the filters into this many sets, which do not mix.
    **options
        As for `Layer`.

    Raises
    ------
    ValueError
        If `groups` does not divide `filters`, or, when the layer is built, the channels.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Integers,
        strides: Integers = 1,
        padding: CausalPadding = "valid",
        data_format: DataFormat = None,
        dilation_rate: Integers = 1,
        groups: int = 1,
        activation: ActivationLike = None,
        use_bias: bool = True,
        **options: Unpack[KernelOptions],
    ) -> None:
        windows = kernel_size, strides, padding, data_format, dilation_rate
        super().__init__(*windows, activation, use_bias, **options)
        self.filters = _arguments.integer("filters", filters)
        self.groups = _arguments.integer("groups", groups)
        if self.filters % self.groups:
            raise ValueError(
                f"got {filters} filters in {groups} groups: use a multiple of {groups}"
            )

    def _add_kernels(self, sides: Any, channels: int) -> Sides:
        if channels % self.groups:
            raise ValueError(
                f"layer {self.name!r} expects a multiple of {self.groups} channels, one for each "
                f"group, got {channels}: use a number of groups that divides them"
            )
        self.kernel = self._add_role(
            "kernel", (*self.kernel_size, channels // self.groups, self.filters)
        )
        return (self.filters,)

    def _linear(self, inputs: Any) -> Any:
        return convolve(inputs, self.kernel, None, windows=self._windows, groups=self.groups)


class Conv1D(_Conv):
    """Convolution of ``(batch, steps, channels)``."""

    rank, _paddings = 1, ("valid", "same", "causal")


class Conv2D(_Conv):
    """Convolution of ``(batch, rows, columns, channels)``."""

    rank = 2


class Conv3D(_Conv):
    """Convolution of ``(batch, planes, rows, columns, channels)``."""

    rank = 3


class _ConvTranspose(_Convolution):
    """The kernel is ``(*kernel_size, filters, channels)``.

    Parameters
    ----------
    filters
        The number of output channels.
    kernel_size, strides, padding, dilation_rate
        Those of the convolution that takes the output's shape back to the input's. With "same", a
        side becomes ``side * stride``.
    output_padding
        Chooses among the output sides which that convolution takes to the same input side.
    activation, use_bias
        As for `Dense`.
    data_format
        Only "channels_last" is supported.
    **options
        As for `Layer`.

    Raises
    ------
    ValueError
        If `output_padding` is not below the strides, or is 0 with "same" and an even kernel.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Integers,
        strides: Integers = 1,
        padding: Padding = "valid",
        output_padding: Integers | None = None,
        data_format: DataFormat = None,
        dilation_rate: Integers = 1,
        activation: ActivationLike = None,
        use_bias: bool = True,
        **options: Unpack[KernelOptions],
    ) -> None:
        windows = kernel_size, strides, padding, data_format, dilation_rate
        super().__init__(*windows, activation, use_bias, **options)
        self.filters, self.output_padding = _arguments.integer("filters", filters), None
        if output_padding is not None:
            self.output_padding = self._sides("output_padding", output_padding, 0)
            if self._windows.count(self._output_sides((2,) * self.rank)) != (2,) * self.rank:
                raise ValueError(
                    f"no convolution with these strides and {self.padding} padding has "
                    f"output_padding={output_padding}: it must be below the strides, and with "
                    "same padding and an even kernel, above zero"
                )

    def _least_sides(self) -> Sides:
        return (1,) * self.rank

    def _output_sides(self, sides: Sides) -> Sides:
        same, found = self.padding == "same", []
        for i, (n, stride, reach) in enumerate(
            zip(sides, self.strides, self._windows.reach, strict=True)
        ):
            if self.output_padding is None:
                found.append(n * stride + (0 if same else max(reach - stride, 0)))
            else:
                found.append(
                    (n - 1) * stride + (reach % 2 if same else reach) + self.output_padding[i]
                )
        return tuple(found)

    def _add_kernels(self, sides: Any, channels: int) -> Sides:
        self.kernel = self._add_role("kernel", (*self.kernel_size, self.filters, channels))
        return (self.filters,)

    def _linear(self, inputs: Any) -> Any:
        sides = self._output_sides(inputs.shape[1:-1])
        return convolve_back(inputs, self.kernel, windows=self._windows, sides=sides)


class Conv1DTranspose(_ConvTranspose):
    """Transposed convolution of ``(batch, steps, channels)``."""

    rank = 1


class Conv2DTranspose(_ConvTranspose):
    """Transposed convolution of ``(batch, rows, columns, channels)``."""

    rank = 2


class Conv3DTranspose(_ConvTranspose):
    """Transposed convolution of ``(batch, planes, rows, columns, channels)``."""

    rank = 3


class _Depthwise(_Convolution):
    _roles: ClassVar = {"depthwise": "glorot_uniform", "bias": "zeros"}

    def __init__(
        self,
        kernel_size: Integers,
        strides: Integers = 1,
        padding: CausalPadding = "valid",
        depth_multiplier: int = 1,
        data_format: DataFormat = None,
        dilation_rate: Integers = 1,
        activation: ActivationLike = None,
        use_bias: bool = True,
        **options: Unpack[DepthwiseOptions],
    ) -> None:
        windows = kernel_size, strides, padding, data_format, dilation_rate
        super().__init__(*windows, activation, use_bias, **options)
        self.depth_multiplier = _arguments.integer("depth_multiplier", depth_multiplier)

    def _add_kernels(self, sides: Any, channels: int) -> Sides:
        shape = *self.kernel_size, channels, self.depth_multiplier
        self.depthwise_kernel = self._add_role("depthwise", shape, "depthwise_kernel")
        return (channels * self.depth_multiplier,)

    def _linear(self, inputs: Any) -> Any:
        kernel = self.depthwise_kernel.reshape(*self.kernel_size, 1, -1)
        return convolve(inputs, kernel, None, windows=self._windows, groups=inputs.shape[-1])


class DepthwiseConv2D(_Depthwise):
    """Convolution of each channel of ``(batch, rows, columns, channels)`` by itself.

    Each channel gives `depth_multiplier` outputs, side by side. The kernel is
    ``(*kernel_size, channels, depth_multiplier)``, and its options begin with ``depthwise_``. The
    other arguments are those of `Conv2D`.
    """

    rank = 2


class _Separable(_Depthwise):
    """There are two kernels, and then a bias.

    They are ``(*kernel_size, channels, depth_multiplier)`` and
    ``(1, ..., channels * depth_multiplier, filters)``. Their options begin with ``depthwise_`` and
    ``pointwise_``.

    Parameters
    ----------
    filters
        The number of output channels.
    depth_multiplier
        How many channels the depthwise kernel makes of each.
    kernel_size, strides, padding, data_format, dilation_rate, activation, use_bias
        As for `Conv2D`.
    **options
        As for `Layer`.
    """

    _roles: ClassVar = _Depthwise._roles | {"pointwise": "glorot_uniform"}

    def __init__(
        self,
        filters: int,
        kernel_size: Integers,
        strides: Integers = 1,
        padding: CausalPadding = "valid",
        data_format: DataFormat = None,
        dilation_rate: Integers = 1,
        depth_multiplier: int = 1,
        activation: ActivationLike = None,
        use_bias: bool = True,
        **options: Unpack[SeparableOptions],
    ) -> None:
        windows = kernel_size, strides, padding, depth_multiplier, data_format, dilation_rate
        others: dict[str, Any] = dict(options)  # These have more keys than the base declares.
        super().__init__(*windows, activation, use_bias, **others)
        self.filters = _arguments.integer("filters", filters)

    def _add_kernels(self, sides: Any, channels: int) -> Sides:
        shape = *[1] * self.rank, *super()._add_kernels(sides, channels), self.filters
        self.pointwise_kernel = self._add_role("pointwise", shape, "pointwise_kernel")
        return (self.filters,)

    def _linear(self, inputs: Any) -> Any:
        return project(super()._linear(inputs), self.pointwise_kernel.reshape(-1, self.filters))


class SeparableConv1D(_Separable):
    """Depthwise and then pointwise convolution of ``(batch, steps, channels)``."""

    rank, _paddings = 1, Conv1D._paddings


class SeparableConv2D(_Separable):
    """Depthwise and then pointwise convolution of ``(batch, rows, columns, channels)``."""

    rank = 2


class _LocallyConnected(_Convolution):
    """The inputs' sides are fixed when the layer is built.

    The kernel is ``(windows, prod(kernel_size) * channels, filters)``, and the bias has the shape
    of a sample's output.

    Parameters
    ----------
    filters
        The number of output channels.
    kernel_size, strides, data_format, activation, use_bias
        As for `Conv2D`.
    padding
        Only "valid" is supported.
    **options
        As for `Layer`.
    """

    _paddings = ("valid",)

    def __init__(
        self,
        filters: int,
        kernel_size: Integers,
        strides: Integers = 1,
        padding: Literal["valid"] = "valid",
        data_format: DataFormat = None,
        activation: ActivationLike = None,
        use_bias: bool = True,
        **options: Unpack[KernelOptions],
    ) -> None:
        super().__init__(
            kernel_size, strides, padding, data_format, 1, activation, use_bias, **options
        )
        self.filters = _arguments.integer("filters", filters)

    def _add_kernels(self, sides: Any, channels: int) -> Sides:
        shape = None, *sides, channels
        self._expected = None, *(self._known_length(shape, axis) for axis in range(1, len(shape)))
        count = self._windows.count(sides)
        self._layout = *count, *self.kernel_size, channels, self.filters
        shape = math.prod(count), math.prod(self.kernel_size) * channels, self.filters
        self.kernel = self._add_role("kernel", shape)
        return *count, self.filters

    def _linear(self, inputs: Any) -> Any:
        kernel = self.kernel.reshape(self._layout)
        return convolve(inputs, kernel, None, windows=self._windows, is_local=True)


class LocallyConnected1D(_LocallyConnected):
    """Convolution of ``(batch, steps, channels)``, with weights for each window."""

    rank = 1


class LocallyConnected2D(_LocallyConnected):
    """Convolution of ``(batch, rows, columns, channels)``, with weights for each window."""

    rank = 2
