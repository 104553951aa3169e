"""Time and error of real models, given only `wrap_weights` and a scope.

python -m benchmarks.models [--rounds 7] [--only whisper]
"""

import argparse

from benchmarks import timing
from benchmarks.models.workloads import WORKLOADS, errors, in_float32, in_scope

DTYPES = ("float16", "bfloat16")


def measure(workload, rounds):
    """Yield the cells of a workload's line."""
    sides = {"float32": in_float32(workload)} | {x: in_scope(workload, x) for x in DTYPES}
    outputs = {name: work() for name, work in sides.items()}
    seconds = timing.medians(sides, rounds, repeats_all=True)
    yield f"{1000 * seconds['float32']:.0f} ms"
    for dtype in DTYPES:
        yield f"{seconds[dtype] / seconds['float32']:.2f}×"
        yield from (f"{error:.2g}" for error in errors(outputs[dtype], outputs["float32"]))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side takes")
    parser.add_argument("--only", default="", help="a part of the names of the lines to run")
    options = parser.parse_args(arguments)
    names = [name for name in WORKLOADS if options.only.lower() in name.lower()]
    if not names or options.rounds < 1:
        parser.error(f"give at least one round, and a part of one of {list(WORKLOADS)}")

    titles = ["Model", "float32's time"]
    for dtype in DTYPES:
        titles += [f"{dtype}'s time", "error", "worst row"]
    print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
    for name in names:
        print(f"| {name} | {' | '.join(measure(WORKLOADS[name](), options.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
