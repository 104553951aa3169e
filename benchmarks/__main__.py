"""Prints autocast's speed beside NumPy's and its peers', and its peak memory.

Besides rows' names, the words "models", "cliffs" and "memory" choose whole tables.
"""

import argparse
import functools
import sys

import numpy as np

import autocast
from benchmarks import (
    auditing,
    cliffs,
    decoding,
    layers,
    machine,
    memory,
    operations,
    report,
    timing,
    training,
)
from benchmarks.networks import table as networks

DTYPES = ("float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
SLOW = 0.2  # seconds: a side that takes longer is left out at ten times the size


def measure(row, dtype, rounds, left_out=()):
    sides = {name: work for name, work in row.sides.items() if name not in left_out}
    # The scope does nothing to plain arrays, so all sides can run in it.
    with autocast.enable_auto_cast_variables(dtype), np.errstate(all="ignore"):
        with operations.busy_processes(row.rivals):
            seconds = timing.medians(sides, rounds, ("autocast", row.baseline, "torch"))
        peaks = {name: memory.peak_of(sides[name]) for name in ("autocast", "float32")}
    return report.Result(row._replace(sides=None), seconds, peaks)


def lines(rows):
    """Yield the name of each line of a table, what makes its rows, and their dtypes."""
    for name, make_row in rows.items():
        yield name, make_row, DTYPES + ("float32",) * name.startswith("layer")
        if name.startswith("cast"):
            yield f"{name}, e4m3fn / e5m2", make_row, FLOAT8


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose names contain one of these")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--usual", action="store_true", help="skip the rows of ten times the size")
    parser.add_argument("--no-peaks", action="store_true", help="skip the whole models' memory")
    options = parser.parse_args()

    def is_chosen(name):
        return any(word in name for word in options.only or [""])

    def chosen(rows):
        return [line for line in lines(rows) if is_chosen(line[0])]

    bandwidth = machine.describe()
    if names := [name for name in networks.NETWORKS if is_chosen(f"models: {name}")]:
        networks.print_table(names, 1, options.rounds, not options.no_peaks)
        if not options.usual:
            names = [name for name in names if "1024" not in name]  # which is large already
            networks.print_table(names, 10, min(options.rounds, 3), not options.no_peaks)

    gpt2 = {"GPT-2, one token": functools.partial(decoding.row, model=options.model)}
    scalable, usual = chosen(gpt2 | operations.ROWS | training.ROWS), {}
    for name, make_row, dtypes in scalable + chosen(layers.ROWS | auditing.ROWS):
        if not usual:
            report.print_header("Work")
        usual[name] = [measure(make_row(dtype), dtype, options.rounds) for dtype in dtypes]
        report.print_line(name, usual[name], bandwidth)

    if scalable and not options.usual:
        report.print_header("Ten times the size")
        for name, make_row, dtypes in scalable:
            large = []
            for dtype, result in zip(dtypes, usual[name], strict=True):
                slow = {side for side, seconds in result.seconds.items() if seconds > SLOW}
                slow -= {"autocast", "float32", result.row.baseline}
                large.append(measure(make_row(dtype, scale=10), dtype, options.rounds, slow))
            report.print_line(name, large, bandwidth)

    if not options.only or "cliffs" in options.only:
        cliffs.print_table(options.rounds)

    if (not options.only or "memory" in options.only) and sys.platform == "linux":
        print("\n| Peak memory | dtype | Of the float32 size | Bound |\n| --- | --- | --- | --- |")
        for dtype in DTYPES:
            for name, ratio, bound in memory.measure(dtype):
                print(f"| {name} | {dtype} | {ratio:.3f} | {bound} |", flush=True)
            ratio = training.held_bytes(dtype) / training.held_bytes("float32")
            print(f"| held for the MLP's backward pass | {dtype} | {ratio:.3f} | 0.6 |")


if __name__ == "__main__":
    main()
