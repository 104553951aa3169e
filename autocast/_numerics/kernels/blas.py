"""Reads and sets the limits on the threads of BLAS."""

import ctypes
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

# BLAS is among the libraries that this one has loaded.
NUMPY_LIBRARY: str = np._core._multiarray_umath.__file__  # type: ignore[attr-defined]

_SERIAL, _OPENMP = 0, 2  # results of openblas_get_parallel


def _find_get_limit() -> Any:
    """Return the C function that gives the limit of NumPy's BLAS, or None if we know of none.

    It is the one that threadpoolctl reads, which cannot be asked: the kernels call this without the
    GIL, and importing autocast loads no other library.
    """
    library = ctypes.CDLL(NUMPY_LIBRARY)
    for prefix, suffix in itertools.product(("", "scipy_"), ("", "64_", "_64")):
        if get_parallel := getattr(library, f"{prefix}openblas_get_parallel{suffix}", None):
            if get_parallel() == _SERIAL:
                return None
            own = f"{prefix}openblas_get_num_threads{suffix}"
            return getattr(library, "omp_get_max_threads" if get_parallel() == _OPENMP else own)
    return getattr(library, "MKL_Get_Max_Threads", None)


get_limit = _find_get_limit()


@functools.cache
def _controller() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def libraries() -> list[Any]:
    """Return threadpoolctl's controller of each BLAS in the process."""
    return list(_controller().lib_controllers)


def is_per_thread(library: Any) -> bool:
    """Return whether a limit holds only for the thread that sets it."""
    layer = getattr(library, "threading_layer", None)
    return (library.internal_api, layer) == ("openblas", "openmp") or library.internal_api == "mkl"


def set_limits(limits: Mapping[Any, int]) -> None:
    # Once a thread has set OpenBLAS's limit, threadpoolctl ignores all other threads until that one
    # leaves its outermost `with`. So this is done inside a `with` that selects no library.
    with _controller().select().limit():
        for library, count in limits.items():
            library.set_num_threads(count)
