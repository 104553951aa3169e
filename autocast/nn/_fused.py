"""Makes one operation of a reference implementation, a kernel and a gradient.

The operation goes through the dispatcher as one of NumPy's functions does. So it reads variables,
promotes, is traced and is audited by the same rules, and the dispatcher widens and rounds around
its reference implementation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from autocast import _nest
from autocast._autodiff.recording import Pairs, keep_plain, rounded_dtype, rule_for, shared
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.traced import is_live
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.function_table import Kind
from autocast._numerics.dispatch.operands import as_plain, dtype_of, refuse_masked
from autocast._numerics.dispatch.quantized import dequantized
from autocast._numerics.dispatch.value import Function, Value
from autocast._numerics.formats import FLOAT32, FORMATS, DType, NDArray
from autocast._numerics.kernels.backend import NATIVE, native

# An Array passes for float32, and NumPy's stubs make float64 of arithmetic on an unknown dtype. So
# this is what a type checker is told of all results, though float64 operands give float64.
Result = npt.NDArray[np.float32]
Fused = Callable[..., Result]
# What each operand's gradient may be rounded to, or None where none is wanted.
Wanted = Sequence[DType | None]

_on_kernel = native.FastPath("fused", None, None) if NATIVE else lambda *args: NotImplemented


def floats(name: str, x: Any) -> Any:
    """Return an argument as an operand. Integers and booleans become float32."""
    if type(x) is np.ndarray and x.dtype.type in FORMATS:
        return wrap(x)
    if not isinstance(x, Value):
        refuse_masked(x)
        x = as_plain(x)
    if dtype_of(x).type in FORMATS:
        return wrap(x)
    if dtype_of(x).kind not in "biu":
        raise TypeError(f"{name} must be real numbers, got {x.dtype}: convert or encode them first")
    return x.astype(FLOAT32)


def optional(name: str, x: Any) -> Any:
    return None if x is None else floats(name, x)


def mask_for(name: str, mask: Any, shape: tuple[int, ...]) -> NDArray:
    """Return a boolean array that broadcasts to `shape`."""
    refuse_masked(mask)
    found = as_plain(mask)
    if found.dtype != bool:
        raise TypeError(
            f"{name} must be booleans, true where a value counts, got {found.dtype}: for ones and "
            f"zeros write {name}=({name} != 0), and for zeros and -inf write {name}=({name} == 0)"
        )
    require_broadcast(name, found.shape, shape)
    return found


def require_broadcast(name: str, own: tuple[int, ...], shape: tuple[int, ...]) -> None:
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(n not in (1, wanted) for n, wanted in pairs):
        raise ValueError(
            f"{name} must broadcast to the shape {shape}, got {own}: reshape it, with a length "
            "of 1 along the axes that it shares"
        )


def has_kernel(g: NDArray) -> bool:
    """Return whether the gradient `g` is to be taken back in float32, on the C kernels."""
    return NATIVE and accumulator_of(g.dtype) == FLOAT32


def _rule(gradient: Function, /, *operands: Any, **settings: Any) -> Pairs:
    def kept(x: Any) -> Any:
        return keep_plain(x) if isinstance(x, Value | np.ndarray) else x

    dtypes = [dtype_of(x) if is_live(x) else None for x in operands]
    values, settings = _nest.map_leaves(kept, (operands, settings))
    settings.pop("dtype", None)

    def pullback(g: Any) -> Any:
        wanted = [None if dtype is None else rounded_dtype(dtype, True) for dtype in dtypes]
        return gradient(wanted, as_plain(g), *map(dequantized, values), **settings)

    return shared(operands, pullback)


def fused(
    name: str, reference: Function, kernel: Function, gradient: Function, is_product: bool = False
) -> Fused:
    """Return a function of operands, of which some may be None, and of settings by keyword.

    All three take those last. `reference` gets float32 or wider. `kernel` first takes the result's
    dtype, and may return NotImplemented. `gradient` first takes a `Wanted` and the result's
    gradient, and returns one for each operand. Those two get plain arrays in their own dtypes.
    """

    def operation(*operands: Any, **settings: Any) -> Any:
        result = _on_kernel(kernel, is_product, settings, *operands)
        if result is not NotImplemented:
            return result
        if any(isinstance(x, Value) for x in operands):
            return Value._dispatch(operation, operands, settings)
        dtype = np.result_type(*(x for x in operands if x is not None))
        if NATIVE and dtype == FLOAT32:
            result = kernel(FLOAT32, *operands, **settings)
        if result is not NotImplemented:
            return result
        return reference(*(x if x is None else np.asarray(x, dtype) for x in operands), **settings)

    operation.__name__ = operation.__qualname__ = name
    vars(operation).update(__wrapped__=reference, kind=Kind.PRODUCT if is_product else Kind.COMPUTE)
    rule_for(operation)(functools.partial(_rule, gradient))
    return operation
