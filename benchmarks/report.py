"""Results as Markdown tables, and as a chart. A line has one result for each dtype."""

from typing import NamedTuple

from benchmarks.operations import Row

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
    row: Row
    seconds: dict
    peaks: dict

    @property
    def speed(self):
        return self.seconds.get(self.row.baseline, float("nan")) / self.seconds["autocast"]


def _cell(values, units):
    known = [value for value in values if value is not None]
    if not known:
        return ""
    unit, scale = next((unit for unit in units if max(known) >= unit[1]), units[-1])
    texts = ("-" if x is None else f"{float(f'{x / scale:.3g}'):g}" for x in values)
    return f"{' / '.join(texts)} {unit}"


def _verdict(results):
    row, results = results[0].row, results[:2]
    if not row.target:
        return ""
    met = all(result.speed >= row.target for result in results)
    if row.beats_torch:
        best = min(result.seconds.get("torch", float("inf")) for result in results)
        met = met and all(result.seconds["autocast"] < best for result in results)
    return f"{row.target:g}{', over torch' * row.beats_torch}: {'met' if met else '**missed**'}"


def _print(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(title):
    cells = [title, "Speed", "Target", *SIDES.values(), "Memory's limit", "Peak", "float32's peak"]
    print()
    _print(cells)
    _print(["---"] * len(cells))


def print_line(name, results, bandwidth):
    row = results[0].row
    speeds = " / ".join(f"{result.speed:.2f}" for result in results)
    times = [_cell([x.seconds.get(side) for x in results], SECONDS) for side in SIDES]
    limit = _cell([row.reads and row.reads / bandwidth], SECONDS)
    peaks = [_cell([max(x.peaks[side] for x in results)], BYTES) for side in results[0].peaks]
    _print([name, f"{speeds}× {row.baseline}", _verdict(results), *times, limit, *peaks])


def draw(usual, large, path):
    from matplotlib.figure import Figure

    names = [name for name, results in usual.items() if results[0].row.target]
    figure = Figure((8.5, 1.2 + 0.25 * len(names)), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(names):
        axes.plot(usual[name][0].row.target, place, "k|", markersize=13, label="target")
        for lines, fill, size in ((usual, "full", ""), (large, "none", ", ten times the size")):
            for i, result in enumerate(lines.get(name, ())):
                style = {"color": f"C{i}", "fillstyle": fill, "markersize": 5}
                label = ("float16", "bfloat16")[i] + size
                axes.plot(result.speed, place + 0.3 * i - 0.15, "o", label=label, **style)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_yticks(range(len(names)), [f"{x} [{usual[x][0].row.baseline}]" for x in names])
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="autocast's speed against [the baseline]")
    axes.axvline(1, color="0.6", zorder=0)
    axes.grid(color="0.92")
    handles = {line.get_label(): line for line in axes.lines if line.get_label()[0] != "_"}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
