"""What the benchmarks run on, and how fast it reads its memory."""

import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import autocast
from benchmarks import peers, timing


def bandwidth():
    """Return the bytes a second at which NumPy or its BLAS, on all threads, read 1 GB."""
    matrix, threads = np.ones((1 << 16, 1 << 12), np.float32), autocast.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        passes = {
            "blas": lambda: matrix @ matrix[0],
            "numpy": lambda: list(pool.map(np.max, np.array_split(matrix.view("u4"), threads))),
        }
        return matrix.nbytes / min(timing.medians(passes, 5).values())


def describe():
    """Print the machine and the libraries, and return the `bandwidth`."""
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    print(f"cpu:       {model[1] if model else platform.processor()}")
    print(f"memory:    reads {(rate := bandwidth()) / 1e9:.1f} GB/s")
    autocast.show_config()
    for peer in filter(
        None, (peers.torch, peers.jax, peers.onnxruntime, peers.llama_cpp, peers.keras)
    ):
        print(f"{peer.__name__ + ':':<11}{peer.__version__}")
    return rate
