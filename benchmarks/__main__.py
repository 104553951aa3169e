"""Prints autocast's speed beside NumPy's and its peers', and its peak memory."""

import argparse
import functools
import sys

import numpy as np

import autocast
from benchmarks import (
    auditing,
    decoding,
    layers,
    machine,
    memory,
    operations,
    report,
    timing,
    training,
)

DTYPES = ("float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
SLOW = 0.2  # seconds: a side that takes longer is left out at ten times the size


def measure(row, dtype, rounds, left_out=()):
    sides = {name: work for name, work in row.sides.items() if name not in left_out}
    # The scope does nothing to plain arrays, so all sides can run in it.
    with autocast.enable_auto_cast_variables(dtype), np.errstate(all="ignore"):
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
    parser.add_argument("--chart", metavar="PNG", help="draw the ratios in this file")
    options = parser.parse_args()

    def chosen(rows):
        return [x for x in lines(rows) if any(word in x[0] for word in options.only or [""])]

    bandwidth = machine.describe()
    gpt2 = {"GPT-2, one token": functools.partial(decoding.row, model=options.model)}
    scalable = chosen(gpt2 | operations.ROWS | training.ROWS)
    usual, large = {}, {}

    report.print_header("Work")
    for name, make_row, dtypes in scalable + chosen(layers.ROWS | auditing.ROWS):
        usual[name] = [measure(make_row(dtype), dtype, options.rounds) for dtype in dtypes]
        report.print_line(name, usual[name], bandwidth)

    if not options.usual:
        report.print_header("Ten times the size")
        for name, make_row, dtypes in scalable:
            large[name] = []
            for dtype, result in zip(dtypes, usual[name], strict=True):
                slow = {side for side, seconds in result.seconds.items() if seconds > SLOW}
                slow -= {"autocast", "float32", result.row.baseline}
                large[name].append(measure(make_row(dtype, scale=10), dtype, options.rounds, slow))
            report.print_line(name, large[name], bandwidth)

    if options.chart:
        report.draw({name: usual[name] for name, *_ in scalable}, large, options.chart)

    if (not options.only or "memory" in options.only) and sys.platform == "linux":
        print("\n| Peak memory | dtype | Of the float32 size | Bound |\n| --- | --- | --- | --- |")
        for dtype in DTYPES:
            for name, ratio, bound in memory.measure(dtype):
                print(f"| {name} | {dtype} | {ratio:.3f} | {bound} |", flush=True)
            ratio = training.held_bytes(dtype) / training.held_bytes("float32")
            print(f"| held for the MLP's backward pass | {dtype} | {ratio:.3f} | 0.6 |")


if __name__ == "__main__":
    main()
