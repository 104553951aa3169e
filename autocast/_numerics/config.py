"""How many threads the kernels use, and a report of the whole configuration."""

import functools
import os
import platform
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from autocast import _arguments
from autocast._numerics.backend import KERNELS, NATIVE, native

_MAX_THREADS = 256
_DESCRIPTIONS = {
    "avx2": "native, avx2 (AVX2, F16C and FMA)",
    "neon": "native, neon",
    "portable": "native, portable (plain C)",
    "numpy": "numpy (the slow twins of the C kernels)",
}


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


@functools.cache
def _blas_libraries() -> list[Any]:
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def limit_threads(count: int) -> Callable[[], None]:
    """Lower the kernels' and BLAS's threads to `count`, and return a function that undoes it."""
    chosen, blas = _chosen, [(library, library.num_threads) for library in _blas_libraries()]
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
    for library in _blas_libraries():
        library.set_num_threads(min(count, _available_cpus()))
    _choose(count)


def show_config() -> None:
    """Print which kernels are in use, on how many threads, and with which libraries."""
    blas = [f"{x.internal_api} {x.version}, {x.num_threads} threads" for x in _blas_libraries()]
    rows = {
        "kernels": _DESCRIPTIONS[KERNELS],
        "threads": get_num_threads(),
        "blas": "; ".join(blas) or "unknown",
        "numpy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }
    for name, value in rows.items():
        print(f"{name + ':':<11}{value}")
