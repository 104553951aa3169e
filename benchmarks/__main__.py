"""Prints autocast's speed beside NumPy's and its peers', and its peak memory."""

import argparse
import functools
import platform
import re
import sys
from pathlib import Path

import numpy as np

import autocast
from benchmarks import auditing, decoding, layers, memory, operations, peers, timing, training

DTYPES = ("float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
SIDES = ("autocast", "float32", "plain", "torch", "jax", "keras")


def duration(seconds):
    if seconds is None:
        return "-"
    unit, scale = next((u for u in (("s", 1), ("ms", 1e-3)) if seconds >= u[1]), ("us", 1e-6))
    return f"{seconds / scale:.3g} {unit}"


def print_row(*cells):
    widths = (24, 13, *[8] * len(SIDES), 15, 0)
    print("| " + " | ".join(map(str.ljust, cells, widths)) + " |", flush=True)


def print_speed(name, dtype, row, rounds):
    # The scope does nothing to plain arrays, so all sides can run in it.
    with autocast.enable_auto_cast_variables(dtype), np.errstate(all="ignore"):
        seconds = timing.medians(row.sides, rounds)
    speed = verdict = "-"
    if row.baseline in seconds:
        ratio = seconds[row.baseline] / seconds["autocast"]
        speed = f"{ratio:.2f}x {row.baseline}"
        if row.target and dtype in DTYPES:
            verdict = f"{row.target:.2f} {'met' if ratio >= row.target else 'MISSED'}"
    print_row(name, dtype, *(duration(seconds.get(side)) for side in SIDES), speed, verdict)


def print_machine():
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    print(f"cpu:       {model[1] if model else platform.processor()}")
    autocast.show_config()
    for peer in filter(None, (peers.torch, peers.jax, peers.keras)):
        print(f"{peer.__name__ + ':':<11}{peer.__version__}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the rows whose names contain this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    options = parser.parse_args()

    print_machine()
    print()
    print_row("work", "dtype", *SIDES, "speed", "target")
    print_row(*["---"] * (len(SIDES) + 4))
    rows = {"GPT-2, one token": functools.partial(decoding.row, model=options.model)}
    for name, make_row in (
        rows | operations.ROWS | training.ROWS | layers.ROWS | auditing.ROWS
    ).items():
        others = {"cast": FLOAT8, "layer": ("float32",)}.get(name.split()[0], ())
        for dtype in DTYPES + others if options.only in name else ():
            print_speed(name, dtype, make_row(dtype), options.rounds)

    if options.only in "memory" and sys.platform == "linux":
        print("\n| peak memory | dtype | of the float32 size | bound |\n| --- | --- | --- | --- |")
        for dtype in DTYPES:
            for name, ratio, bound in memory.measure(dtype):
                print(f"| {name} | {dtype} | {ratio:.3f} | {bound} |", flush=True)
            ratio = training.held_bytes(dtype) / training.held_bytes("float32")
            print(f"| held for the MLP's backward pass | {dtype} | {ratio:.3f} | 0.6 |")


if __name__ == "__main__":
    main()
