"""Results as Markdown tables. A line has one result for each dtype."""

from typing import Any, NamedTuple

SIDES = {
    "autocast": "autocast",
    "float32": "float32 NumPy",
    "plain": "plain NumPy",
    "torch": "torch",
    "jax": "JAX",
    "keras": "Keras",
}
SECONDS = (("s", 1), ("ms", 1e-3), ("µs", 1e-6))
BYTES = (("MB", 1e6), ("kB", 1e3))


class Result(NamedTuple):
    row: Any  # a Row of operations.py, which would import the peers
    seconds: dict
    peaks: dict

    @property
    def speed(self):
        return self.seconds.get(self.row.baseline, float("nan")) / self.seconds["autocast"]


def cell(values, units):
    known = [value for value in values if value is not None]
    if not known:
        return ""
    unit, scale = next((unit for unit in units if max(known) >= unit[1]), units[-1])
    texts = ("-" if x is None else f"{float(f'{x / scale:.3g}'):g}" for x in values)
    return f"{' / '.join(texts)} {unit}"


def _against_torch(results):
    speeds = [x.seconds["torch"] / x.seconds["autocast"] for x in results if "torch" in x.seconds]
    return " / ".join(f"{speed:.2f}" for speed in speeds)


def print_cells(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_titles(titles):
    print()
    print_cells(titles)
    print_cells(["---"] * len(titles))


def print_header(title):
    others = "Memory's limit", "Peak", "float32's peak"
    print_titles([title, "Speed", "Against torch", *SIDES.values(), *others])


def print_line(name, results, bandwidth):
    row = results[0].row
    speeds = " / ".join(f"{result.speed:.2f}" for result in results)
    times = [cell([x.seconds.get(side) for x in results], SECONDS) for side in SIDES]
    limit = cell([row.reads and row.reads / bandwidth], SECONDS)
    peaks = [cell([max(x.peaks[side] for x in results)], BYTES) for side in results[0].peaks]
    print_cells([name, f"{speeds}× {row.baseline}", _against_torch(results), *times, limit, *peaks])
