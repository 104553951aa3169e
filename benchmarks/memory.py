"""Peak memory: of one call, and as Linux sees it, for cases in processes of their own."""

import multiprocessing
import re
import tempfile
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import autocast

SHAPE, TENSORS = (4096, 4096), 8
TENSOR_BYTES = 4 * 4096 * 4096


def peak_of(work):
    """Return the most bytes that NumPy and Python allocate during a call, its result included."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def resident(field):
    """Return the bytes of one of this process's figures, such as its peak, ``"VmHWM"``."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _growth(work):
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmHWM")
    work()
    return resident("VmHWM") - before


def masters(dtype, path):
    def work():
        variables = [
            autocast.as_variables(np.broadcast_to(np.float32(1), SHAPE)) for _ in range(TENSORS)
        ]
        with autocast.enable_auto_cast_variables(dtype):
            return [variable.read_value() for variable in variables]

    return _growth(work) / TENSORS


def load(dtype, path):
    return _growth(lambda: autocast.load(path, dtype=dtype)) / TENSORS


def elementwise(dtype, path):
    w = autocast.cast(np.ones(SHAPE), dtype)
    return _growth(lambda: w + w)


def thin_product(dtype, path):
    w = autocast.cast(np.ones(SHAPE), dtype)
    return _growth(lambda: (w[:8] @ w, w[:1] @ w.T))


CASES = {
    "masters and one cached cast": (masters, "1.5"),
    f"load(dtype=...) of {TENSORS} tensors": (load, f"0.5, and one tensor: {0.5 + 1 / TENSORS}"),
    "w + w": (elementwise, "the result, 0.5, and no float32 copy"),
    "thin products with w and w.T": (thin_product, "no float32 copy"),
}


def measure(dtype):
    """Yield each case's name, its peak in units of the float32 size, and its bound."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.safetensors")
        autocast.save(path, [np.ones(SHAPE, np.float32)] * TENSORS)
        for name, (case, bound) in CASES.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                yield name, process.submit(case, dtype, path).result() / TENSOR_BYTES, bound
