"""Turns what a user passes into values that a variable can hold."""

from typing import Any

import numpy as np
import numpy.typing as npt

from autocast import _nest
from autocast._context import errstate
from autocast._numerics.dispatch.array import Array, wrap
from autocast._numerics.dispatch.operands import as_plain, dtype_of, refuse_masked
from autocast._numerics.dispatch.quantized import QuantizedArray, dequantized
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.value import Tracked, read, read_master
from autocast._numerics.formats import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    NARROW,
    DType,
    NDArray,
    as_dtype,
    as_float_dtype,
    holds,
)


def storable_dtype(dtype: Any) -> DType:
    found = as_dtype(dtype)
    if found.type in FORMATS:
        return as_float_dtype(found)
    if found.kind not in "biuc":
        raise TypeError(
            f"a variable holds numbers or booleans, not {found}: convert the value first"
        )
    return found


def _numbers(value: Any, purpose: str) -> tuple[NDArray, list[Any]]:
    """Return `value` as a plain array of numbers, and its leaves. A variable gives its master."""
    is_list = isinstance(value, list | tuple)
    value = _nest.map_leaves(read_master, value) if is_list else read_master(value)
    leaves = _nest.leaves(value)
    if any(type(leaf) is QuantizedArray for leaf in leaves):
        value = _nest.map_leaves(dequantized, value)
    for leaf in leaves:
        refuse_masked(leaf)
    array = as_plain(value)
    if array.dtype.hasobject and all(isinstance(x, int | float) for x in array.flat):
        array = array.astype(FLOAT64)  # These are integers beyond 64 bits.
    if array.dtype.type not in FORMATS and array.dtype.kind not in "biuc":
        raise TypeError(f"{purpose} must be numbers, got {value!r:.80}: pass an array or a number")
    return array, leaves


def _is_python(leaves: list[Any]) -> bool:
    return not any(hasattr(leaf, "dtype") or hasattr(leaf, "__array__") for leaf in leaves)


def _in_dtype(array: NDArray, leaves: list[Any], dtype: DType, purpose: str) -> NDArray:
    """Convert, and refuse whatever would lose more than a float's last digits."""
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(
            f"{purpose} must be real, got {array.dtype}: take its real part if you mean to"
        )
    if dtype.type in FORMATS:
        return round_to(array if array.dtype.type in FORMATS else array.astype(FLOAT64), dtype)
    array = round_to(array, FLOAT64) if array.dtype.type in FORMATS else array
    if dtype.kind == "c" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    if any(type(leaf) is float for leaf in leaves):
        raise TypeError(f"{purpose} must be {dtype}, got a Python float: pass integers")
    with errstate(invalid="ignore"):
        converted = array.astype(dtype)
    # These may be integers that NumPy could only round.
    if array.dtype.kind == "f" and _is_python(leaves):
        array = np.array(leaves, object).reshape(array.shape)
    if (changed := np.asarray(converted != array)).any():
        raise ValueError(
            f"{purpose} must fit {dtype}, but has {array[changed][0]}: round or clip it first"
        )
    return converted


def initial_array(value: Any, dtype: Any, purpose: str) -> NDArray:
    """Return `value` in `dtype`, or in its own: for Python's numbers, float32 or int64."""
    array, leaves = _numbers(value, purpose)
    if dtype is None:
        dtype = FLOAT32 if _is_python(leaves) and array.dtype.kind == "f" else array.dtype
    return _in_dtype(array, leaves, storable_dtype(dtype), purpose)


def replacement(value: Any, dtype: DType, name: str) -> NDArray:
    """Return what replaces values of the variable `name`, in its `dtype`."""
    purpose = f"a value for {dtype} variable {name!r}"
    array, leaves = _numbers(value, purpose)
    for leaf in leaves if dtype.type in FORMATS else ():
        if type(leaf) is QuantizedArray:
            raise ValueError(
                f"cannot assign {leaf.format} values to {dtype} variable {name!r}: they would "
                "round the master. Use assign_add for an update, or accept the rounding by "
                "assigning their dequantize() outside any scope with weights."
            )
        if type(leaf) is Array and not holds(dtype_of(leaf), dtype):
            raise ValueError(
                f"cannot assign a {leaf.dtype.name} value to {dtype} variable {name!r}: it was "
                "computed in reduced precision and would round the master. Use assign_add or "
                "scatter_add for an update, compute it from the variable's numpy(), or accept "
                "the rounding with "
                f'autocast.cast(value, "{dtype}").'
            )
    return _in_dtype(array, leaves, dtype, purpose)


def operand(value: Any, dtype: DType, name: str) -> NDArray:
    """Return what is combined with values of the variable `name`, in the dtype to do that in."""
    purpose = f"an update of {dtype} variable {name!r}"
    return _in_dtype(*_numbers(value, purpose), FLOAT32 if dtype.type in NARROW else dtype, purpose)


def convert_to_array(x: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> NDArray:
    """Return `x` as an array, never changing the dtype that it reads as.

    Parameters
    ----------
    x
        An array, numbers, or a variable, which gives what it reads as now.
    dtype
        The dtype that `x` must have. Python's numbers and lists of them have none of their own:
        they take this one, or else float32 or int64.

    Returns
    -------
    array
        An `Array` if the dtype is narrow. It may share the memory of `x`.

    Raises
    ------
    ValueError
        If `dtype` is given and is not the one that `x` reads as, or cannot hold Python's integers.
    TypeError
        If `x` is not numbers, is a masked array, or has Python floats for an integer `dtype`.
    """
    x = _nest.substitute(read, x)
    array: Any
    array, leaves = (x, [x]) if isinstance(x, Tracked) else _numbers(x, "the value to convert")
    if _is_python(leaves):
        array = initial_array(x, dtype, "the value to convert")
    elif dtype is not None and as_dtype(dtype) != as_dtype(array.dtype):
        raise ValueError(
            f"asked for {as_dtype(dtype)}, but the value reads as {array.dtype}: leave dtype out, "
            "or change it on purpose with autocast.cast"
        )
    array = x if type(x) is Array else wrap(array)  # Keeping `x` keeps the origin of a read.
    return array  # type: ignore[no-any-return]
