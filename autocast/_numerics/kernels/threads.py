"""How many threads the kernels use."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._numerics.kernels.backend import NATIVE, native

_MAX_THREADS = 256


def _available_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _environment_limit() -> int:
    # OpenMP allows a list, one count for each level of nesting, and ignores what is no count.
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(first) if first.isdecimal() else 0, _MAX_THREADS) or _MAX_THREADS


_default_limit = min(_environment_limit(), os.cpu_count() or 1)
_chosen: int | None = None


def _choose(count: int | None) -> None:
    global _chosen
    _chosen = count
    if NATIVE:
        native.set_threads(count or _default_limit, count is None)


_choose(None)
if NATIVE:
    native.find_blas_threads(os.fsencode(np._core._multiarray_umath.__file__))  # type: ignore[attr-defined]


@functools.cache
def blas_libraries() -> list[Any]:
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def limit_threads(count: int) -> Callable[[], None]:
    """Lower the kernels' and BLAS's threads to `count`, and return a function that undoes it."""
    chosen, blas = _chosen, [(library, library.num_threads) for library in blas_libraries()]
    _choose(min(count, get_num_threads()))
    for library, threads in blas:
        library.set_num_threads(min(count, threads))

    def undo() -> None:
        _choose(chosen)
        for library, threads in blas:
            library.set_num_threads(threads)

    return undo


def get_num_threads() -> int:
    """Return how many threads a kernel may use, the calling thread included.

    Until `set_num_threads` is called, that is the number of CPUs in the affinity mask, but no more
    than ``OMP_NUM_THREADS`` was when autocast was imported.
    """
    return _chosen or min(_default_limit, _available_cpus())


def set_num_threads(count: int) -> None:
    """Use `count` threads from now on, in the whole process.

    This also sets NumPy's BLAS, which does the large products, though to no more threads than
    there are CPUs. The kernels give the same bits for any count.
    """
    count = _arguments.integer("the number of threads", count, most=_MAX_THREADS)
    for library in blas_libraries():
        library.set_num_threads(min(count, _available_cpus()))
    _choose(count)
