"""`show_config`."""

import platform

import ml_dtypes
import numpy as np

from autocast._numerics.kernels import blas
from autocast._numerics.kernels.backend import KERNELS, NATIVE, native
from autocast._numerics.kernels.threads import get_num_threads


def _kernels() -> str:
    if not NATIVE:
        return "numpy (the slow reference implementations of the C kernels)"
    return f"native, {KERNELS} ({dict(native.instruction_sets())[KERNELS]})"


def show_config() -> None:
    """Print which kernels are in use, on how many threads, and with which libraries.

    If the kernels are ``numpy`` and not ``native``, the C extension is not in use, and narrow
    arithmetic is slow.
    """
    found = [f"{x.internal_api} {x.version}, {x.num_threads} threads" for x in blas.libraries()]
    rows = {
        "kernels": _kernels(),
        "threads": get_num_threads(),
        "blas": "; ".join(found) or "unknown",
        "numpy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }
    for name, value in rows.items():
        print(f"{name + ':':<11}{value}")
