"""The C extension. A function that returns NotImplemented has declined, and changed nothing."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from autocast._numerics.formats import DType, NDArray

def register_format(dtype: DType, name: str, encoding: tuple[int, ...], values: bytes, /) -> None:
    """Describe a narrow format: its `Encoding` (see format.h), and a float8's 256 values."""

def instruction_sets() -> list[tuple[str, str | None]]:
    """List each one's name and description, the best first. A foreign one has only a name."""

def use_instruction_set(name: str | None, /) -> str | None:
    """Switch to `name`, or to the best there is. Return the name, or None if the CPU lacks it."""

def set_threads(threads: int, within_affinity: bool, blas_threads: int = 0, /) -> None:
    """As `pool_configure` in pool.h."""

def limit_this_thread(threads: int, /) -> None:
    """Bound the threads of the kernels that this thread calls, for the rest of its life."""

def find_blas_threads(path: bytes, get_limit: int, /) -> None:
    """Let kernels run on the threads of the OpenBLAS that the loaded library at `path` uses.

    `get_limit` is the address of the C function that returns BLAS's limit on threads, or 0.
    """

def register_rules(
    array: tuple[Any, ...],
    format: tuple[Any, ...],
    frame: tuple[Any, ...],
    quantized: tuple[Any, ...],
    scope: ContextVar[Any],
    observer: ContextVar[Any],
    promote_types: Callable[..., Any],
    tables: tuple[Callable[..., Any], Callable[..., Any]],
    callers: tuple[dict[str, bool], Callable[[], bool]],
    ufuncs: list[tuple[np.ufunc, str, float | None, bool]],
    limits: tuple[int, int, int, int],
    /,
) -> None:
    """Hand down what the fast paths need. A class comes with the descriptors of its slots.

    Each ufunc has its role, what its folds start from, and whether its operands are bounds. The
    `limits` are those of origins.py, and then that of sums.py.
    """

def register_variables(
    wrapper: type,
    plain: type,
    view: tuple[Any, ...],
    storage: tuple[Any, ...],
    tracer: ContextVar[Any],
    large_slice: int,
    /,
) -> None:
    """Name the classes whose cached casts the fast paths may read."""

class FastPath:
    """Calls a handler of fast_path.h, and if that declines calls `general`, unless it is None."""

    def __new__(cls, handler: str, detail: Any, general: Any, /) -> FastPath: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def convert(array: NDArray, dtype: DType, saturate: bool, /) -> tuple[NDArray, bool]:
    """As `reference.convert`."""

def stochastic(array: NDArray, dtype: DType, saturate: bool, key: int, /) -> tuple[NDArray, bool]:
    """As `stochastic.reference`, for float32 and narrow arrays."""

def block_kinds() -> list[str]:
    """List the block formats that the kernels read. A format's *kind* is its place here."""

def encode_blocks(kind: int, rows: NDArray, blocks: NDArray, /) -> Any:
    """As `blocks.encode`, with a plain tuple. Declines a format that has no encoder in C."""

def decode_blocks(kind: int, blocks: NDArray, length: int, /) -> NDArray:
    """As `blocks.decode`, for a C-contiguous matrix."""

def product(
    name: str,
    a: Any,
    b: Any,
    dtype: DType,
    may_round: bool,
    groups: tuple[int, int, int] = ...,
    /,
) -> Any:
    """``a @ b`` in float32, rounded to `dtype`. Declines what BLAS does faster.

    Each is a plain array or a QuantizedArray. With `groups`, it is a contraction: see `Groups` in
    binding.h.
    """

def checksum(memory: memoryview, /) -> int:
    """A sum of 64 bits that depends on each byte and its place."""

def table(ufunc: np.ufunc, dtype: DType, exponent: float = ..., /) -> bytes | None:
    """As `tabulate` in kernels.h. None if there is no float32 loop, or `dtype` has not 16 bits."""

def activation(name: str, dtype: Any, /, *operands: NDArray) -> Any:
    """One of FOR_EACH_ACTIVATION in isa.h, of ``x``. Of ``g, x``, it is the gradient."""

def rows(
    name: str,
    dtype: Any,
    axes: int,
    x: NDArray,
    g: NDArray | None = None,
    mask: NDArray | None = None,
    labels: NDArray | None = None,
    weight: NDArray | None = None,
    bias: NDArray | None = None,
    epsilon: float = 0,
    /,
) -> Any:
    """One of FOR_EACH_ROW_KERNEL in isa.h, along the last `axes`. A norm's gradient has `sums`."""

def attention(dtypes: Any, /, *arguments: Any) -> Any:
    """Takes query, key, value, bias, masks, scale, before and after: see `Attention` in kernels.h.

    With the result's gradient as well, and three dtypes, it returns the first three's gradients.
    """

def formula(
    name: str,
    inputs: tuple[NDArray, ...],
    steps: tuple[tuple[Any, ...], ...],
    outputs: tuple[tuple[int, DType], ...],
    /,
) -> list[NDArray]:
    """Run the steps that fusing.py has traced; formulas.c says how they are written."""
