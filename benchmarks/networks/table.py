"""The table of whole models: each side's time, and the peak memory of a process that runs it."""

import ctypes
import functools
import gc
import multiprocessing
import sys
from pathlib import Path

import numpy as np

from benchmarks import memory, report, timing
from benchmarks.networks import shapes
from benchmarks.networks.sides import makers

NETWORKS = {
    "decoder, a prompt of 128": functools.partial(shapes.decoder, 128, 0),
    "decoder, one token": functools.partial(shapes.decoder, 1, 128),
    "encoder, 1 sentence": functools.partial(shapes.encoder, 1),
    "encoder, 32 sentences": functools.partial(shapes.encoder, 32),
    "convolutional network": shapes.convolutional,
}
_LIBRARIES = ("by hand", "nn", "torch", "onnxruntime", "llama.cpp")


def _peak(name, scale, side):
    """Return the most bytes that a side holds while it runs, its weights included."""
    libraries = memory.resident("RssAnon")
    network = NETWORKS[name](scale=scale)
    work = makers(network)[side](network)
    del network
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    work()
    return memory.resident("VmHWM") - memory.resident("RssFile") - libraries


def _seconds(name, scale, rounds):
    network = NETWORKS[name](scale=scale)
    sides = {side: make(network) for side, make in makers(network).items()}
    outputs = [work() for work in sides.values()]
    expected, *others = (np.asarray(x) for x in outputs if x is not None)
    assert all(np.linalg.norm(x - expected) < 0.1 * np.linalg.norm(expected) for x in others)
    return timing.medians(sides, rounds, repeats_all=True)


def _cells(figures, units):
    return [
        report.cell([x for (own, _), x in figures.items() if own == library], units)
        for library in _LIBRARIES
    ]


def print_table(names, scale, rounds, with_memory):
    print("\nCells are for float32 / float16 / bfloat16; torch's for float32 / bfloat16.")
    print("onnxruntime runs in float32, and llama.cpp in bfloat16.")
    report.print_titles([f"Model, at {scale}× the size", *_LIBRARIES])
    for name in names:
        seconds = _seconds(name, scale, rounds)
        report.print_cells([name, *_cells(seconds, report.SECONDS)])
        if with_memory and sys.platform == "linux":
            own = [side for side in seconds if side[0] != "llama.cpp"]  # which maps its weights
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([__name__])
            with context.Pool(1, maxtasksperchild=1) as pool:
                peaks = {side: pool.apply(_peak, (name, scale, side)) for side in own}
            report.print_cells(["its peak memory", *_cells(peaks, report.BYTES)])
