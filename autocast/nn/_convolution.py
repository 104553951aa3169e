"""`conv`, and the operations behind it and the layers. Those have their channels last."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from autocast import _arguments
from autocast._autodiff.sums import accumulator_of
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import FLOAT32, DType, NDArray
from autocast.nn._correlation import Correlation
from autocast.nn._fused import Result, Wanted, floats, fused, optional
from autocast.nn._windows import Sides, Windows


def _outputs(dtype: DType, x: NDArray, w: NDArray, bias: Any, **settings: Any) -> NDArray:
    return Correlation(x.shape, w.shape, accumulator_of(dtype), **settings).outputs(
        x, w, bias, dtype
    )


def _of_bias(g: NDArray) -> Any:
    return np.add.reduce(wrap(g), (*range(g.ndim - 1),), dtype=accumulator_of(g.dtype))


def _gradient(wanted: Wanted, g: NDArray, x: NDArray, w: NDArray, _: Any, **settings: Any) -> Any:
    tie = Correlation(x.shape, w.shape, accumulator_of(g.dtype), **settings)
    return [
        None if wanted[0] is None else tie.inputs(g, w),
        None if wanted[1] is None else tie.kernel(x, g),
        None if wanted[2] is None else _of_bias(g),
    ]


def _tie_of(dtype: DType, y: NDArray, w: NDArray, windows: Windows, sides: Sides) -> Correlation:
    return Correlation((len(y), *sides, w.shape[-2]), w.shape, accumulator_of(dtype), windows)


def _inputs(dtype: DType, y: NDArray, w: NDArray, **settings: Any) -> NDArray:
    return round_to(_tie_of(dtype, y, w, **settings).inputs(y, w), dtype, "conv_transpose")


def _gradient_back(wanted: Wanted, g: NDArray, y: NDArray, w: NDArray, **settings: Any) -> Any:
    tie = _tie_of(g.dtype, y, w, **settings)
    return [
        None if wanted[0] is None else tie.outputs(g, w, None, tie.dtype),
        None if wanted[1] is None else tie.kernel(g, y),
    ]


def _contractions(x: Any, w: Any, bias: Any, **settings: Any) -> Any:
    """Tell `calibrate` which products a convolution is."""
    tie = Correlation(x.shape, w.shape, FLOAT32, **settings)
    return tie.contractions(np.asarray(x, FLOAT32), w)


def _on_wide(kernel: Any) -> Any:
    return lambda x, *others, **settings: kernel(x.dtype, x, *others, **settings)


# (x, kernel, bias, windows=, groups=, is_local=), as Correlation has them.
convolve = fused("conv", _on_wide(_outputs), _outputs, _gradient, is_product=True)
vars(convolve).update(contractions=_contractions)
# (y, kernel, windows=, sides=): the transpose of the convolution from inputs with those sides.
convolve_back = fused("conv_transpose", _on_wide(_inputs), _inputs, _gradient_back, is_product=True)


def _per_axis(name: str, value: Any, rank: int, least: int) -> Sides:
    values = _arguments.integers(name, value, least)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be an integer or {rank} of them, got {value!r}")
    return values * (rank // len(values))


def conv(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["valid", "same"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Result:
    """Return the cross-correlation over one, two or three axes, as torch's `conv2d` and its kin do.

    Parameters
    ----------
    input
        Of shape ``(batch, channels, *sides)``, or without the batch.
    weight
        Of shape ``(filters, channels // groups, *size)``.
    bias
        One value for each filter.
    stride, dilation
        The steps between windows, and between the places of one. Each is one integer for all axes,
        or one for each.
    padding
        The zeros at both ends of each axis, given likewise. Or "valid" for none, or "same" for as
        many as make the result's sides the input's over the stride, with an odd one at the end.
    groups
        How many parts the channels and the filters are cut into. A filter sees its own part alone.

    Returns
    -------
    array
        Of shape ``(batch, filters, *sides)``, in the dtype that a product would have. In memory its
        filters come last, which is the layout that the next convolution reads fastest.

    Raises
    ------
    TypeError, ValueError
        If the shapes do not fit, a window is larger than the padded input, or a setting is wrong.
    """
    x, w, bias = floats("input", input), floats("weight", weight), optional("bias", bias)
    groups, rank, shape, kernel = _arguments.integer("groups", groups), w.ndim - 2, x.shape, w.shape
    if rank not in (1, 2, 3) or x.ndim - rank not in (1, 2) or 0 in kernel[2:]:
        raise ValueError(
            f"cannot convolve an input of shape {shape} with a weight of shape {kernel}: expected "
            "(batch, channels, *sides) and (filters, channels, *size), with one to three sides"
        )
    if shape[-rank - 1] != kernel[1] * groups or kernel[0] % groups:
        raise ValueError(
            f"a weight of shape {kernel} in {groups} groups needs {kernel[1] * groups} channels, "
            f"and as many filters in each group, got an input of shape {shape}: channels come "
            "before the sides, so move them there with np.moveaxis"
        )
    if bias is not None and bias.shape != kernel[:1]:
        raise ValueError(f"bias must have the shape {kernel[:1]}, got {bias.shape}: reshape it")
    windows = Windows(
        kernel[2:],
        _per_axis("stride", stride, rank, 1),
        _per_axis("dilation", dilation, rank, 1),
        _arguments.choice("padding", padding, ("valid", "same"))
        if isinstance(padding, str)
        else tuple((n, n) for n in _per_axis("padding", padding, rank, 0)),
    )
    if min(windows.count(shape[-rank:])) < 1:
        raise ValueError(
            f"windows that reach over {windows.reach} do not fit an input with sides "
            f"{shape[-rank:]}: add padding, or use a larger input"
        )
    sides, is_single = range(2, rank + 2), x.ndim == rank + 1
    x = (x[None] if is_single else x).transpose(0, *sides, 1)
    y = convolve(x, w.transpose(*sides, 1, 0), bias, windows=windows, groups=groups)
    y = y.transpose(0, rank + 1, *range(1, rank + 1))
    return y[0] if is_single else y
