"""What an audit returns, as a table, as HTML, as a dict and as a picture."""

import dataclasses
import html
import math
import os
from typing import Any

import numpy as np

from autocast import _arguments, _nest, _tables
from autocast._audit.findings import Finding
from autocast._audit.measures import EXPONENTS
from autocast._audit.watching import VariableReport
from autocast._numerics.formats import FORMATS, DType, NDArray

_SHOWN_VARIABLES = 5


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of `autocast.audit`.

    Attributes
    ----------
    findings
        The first cause first, each with `kind`, `operation`, `filename`, `lineno`, `count`,
        `advice`, `source`, `layer` and `backward`.
    variables
        Each weight that was read, with `name`, `shape`, `min`, `max` and `rounding_error`.
    relative_error
        Of the output against float32's, by their norms; None if it has no floats. For a tuple, the
        largest of its items'.
    loss_scale
        What to multiply the loss by, if gradients underflowed or overflowed, and otherwise None.
    """

    dtype: DType
    findings: list[Finding]
    variables: list[VariableReport]
    relative_error: float | None
    loss_scale: float | None
    _histograms: dict[str, NDArray]

    def _headline(self) -> str:
        count = len(self.findings)
        text = f"Audit in {self.dtype}: {count or 'no'} finding{'s' * (count != 1)}."
        if self.relative_error is None:
            return text
        return f"{text} The output's relative error is {self.relative_error:.2g}."

    def _finding_rows(self) -> _tables.Table:
        return [("kind", "operation", "count", "where")] + [
            (
                x.kind,
                x.operation + (f" in layer {x.layer!r}" if x.layer else ""),
                f"{x.count:,}",
                f"{os.path.basename(x.filename)}:{x.lineno}",
            )
            for x in self.findings
        ]

    def _variable_rows(self, count: int | None = None) -> _tables.Table:
        worst = sorted(self.variables, key=lambda x: -x.rounding_error)[:count]
        return [("variable", "shape", "min", "max", "rounding error")] + [
            (x.name, str(x.shape), f"{x.min:.3g}", f"{x.max:.3g}", f"{x.rounding_error:.2g}")
            for x in worst
        ]

    def __repr__(self) -> str:
        lines = [self._headline()]
        header, *rows = _tables.as_lines(self._finding_rows())
        lines += ["", header] if rows else []
        for row, finding in zip(rows, self.findings, strict=True):
            notes = filter(None, (finding.source, finding.advice))
            lines += [row, *(f"    {_tables.printable(note)}" for note in notes)]
        if self.variables:
            lines += ["", *_tables.as_lines(self._variable_rows(_SHOWN_VARIABLES))]
        if (more := len(self.variables) - _SHOWN_VARIABLES) > 0:
            lines.append(f"and {more} more in .variables, with smaller errors")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        notes = [("code", "what to do"), *((x.source, x.advice) for x in self.findings)]
        rows = [row + note for row, note in zip(self._finding_rows(), notes, strict=True)]
        variables = f"<summary>{len(self.variables)} variables</summary>"
        findings = _tables.as_html(rows) if self.findings else ""
        return (
            f"<div><p>{html.escape(self._headline())}</p>{findings}"
            f"<details>{variables}{_tables.as_html(self._variable_rows())}</details></div>"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as valid JSON, in which a number that is not finite is None."""
        fields = {
            "dtype": self.dtype.name,
            "findings": [*map(dataclasses.asdict, self.findings)],
            "variables": [dataclasses.asdict(x) | {"shape": list(x.shape)} for x in self.variables],
            "relative_error": self.relative_error,
            "loss_scale": self.loss_scale,
        }
        return _nest.map_leaves(  # type: ignore[no-any-return]
            lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, fields
        )

    def plot(self) -> Any:
        """Return a matplotlib figure of magnitudes before rounding, and the format's range."""
        pyplot = _arguments.optional_module("matplotlib.pyplot", "matplotlib", "plot")
        format = FORMATS[self.dtype.type]
        shown: dict[str, Any] = {k: x for k, x in self._histograms.items() if x.any()} or {
            "nothing was rounded": None
        }
        used = np.flatnonzero(sum(self._histograms.values())) + EXPONENTS.start
        low = max(min([*used, format.quantum_exponent - 4]), format.quantum_exponent - 24)
        high = max([*(used + 1), math.log2(format.max) + 4])
        limits = [
            2.0**low,
            2.0 ** (format.quantum_exponent - 1),
            2.0**format.min_exponent,
            format.max,
            2.0**high,
        ]
        bands = {
            "zero": "#f6c9c4",
            "subnormal": "#fdeab8",
            "normal": "#e4f3e1",
            "overflow": "#f6c9c4",
        }
        figure, axes = pyplot.subplots(
            len(shown),
            sharex=True,
            squeeze=False,
            figsize=(8, 1 + 1.7 * len(shown)),
            layout="constrained",
        )
        for plot, (kind, counts) in zip(axes[:, 0], shown.items(), strict=True):
            for start, end, (name, colour) in zip(limits, limits[1:], bands.items(), strict=False):
                plot.axvspan(start, end, color=colour, linewidth=0)
                if plot is axes[0, 0]:
                    middle = math.sqrt(start) * math.sqrt(end)
                    plot.text(middle, 1.03, name, ha="center", transform=plot.get_xaxis_transform())
            if counts is not None:
                edges = 2.0 ** np.arange(EXPONENTS.start, EXPONENTS.stop + 1)
                plot.stairs(counts, edges, fill=True, color="#2f5d8a", baseline=0.5)
            plot.set(xscale="log", yscale="log", xlim=limits[::4], ylabel=kind, ylim=(0.5, None))
        axes[-1, 0].set_xlabel(f"magnitude before rounding to {self.dtype}")
        figure.supylabel("number of values", fontsize="medium")
        return figure
