"""What an audit returns, as a table, as HTML, as a dict and as a picture."""

from __future__ import annotations

import dataclasses
import html
import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from autocast import _arguments, _nest, _tables
from autocast._audit.findings import Finding
from autocast._audit.histograms import EXPONENTS
from autocast._audit.sensitivity import WeightError
from autocast._audit.watching import VariableReport
from autocast._audit.wide import WideArray
from autocast._numerics.formats import FORMATS, DType, NDArray, storage_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 5  # rows of each table but the findings', in the text


def _place(x: Finding | WideArray) -> str:
    return "" if x.filename is None else f"{os.path.basename(x.filename)}:{x.lineno}"


def _as_dict(x: VariableReport | WideArray) -> dict[str, Any]:
    return dataclasses.asdict(x) | {"shape": list(x.shape)}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of `autocast.audit`.

    It prints as a table, and a notebook shows it as HTML.

    Attributes
    ----------
    dtype, weights, tolerance
        As they were given to `audit`.
    findings
        A list of `Finding`, the first cause first.
    relative_error
        The norm of the output's error over that of float32's output; for integers, booleans and
        labels, and for the words of a text, the share that differ. For a tuple, it is the largest
        of its items'. It is None if nothing could be compared, and `notes` then says why.
    worst_row_error
        The largest relative error of a row of floats, along the last axis, or None if there is
        none. A row counts as no smaller than a tenth of the median row, so that one near zero
        raises no alarm. Rows of n < 100 values are often small by chance, so for them that share is
        ``1 / sqrt(n)``.
    variables
        Each weight that was read, with `name`, `shape`, `min`, `max` and `rounding_error`, and the
        `format` that `weights` gave it, or None.
    weight_errors
        If `weights` are to blame, the output's `error` when a group of them alone is held, the
        largest first. Each has the group's `label`, its `names` and its `count` of values.
    advised_weights
        A mapping for ``weights=``, if one was tried and helped, and otherwise None. It gives the
        worst weights ``"q8_0"``, or failing that None, which leaves them in `dtype`. It keeps the
        other rules of `weights`, and in place of a bare name lists the weights that were read.
    wide_arrays
        The arrays of 16,384 values or more that stayed in float32 or float64, the largest first,
        with `name`, `shape`, `dtype`, `nbytes`, `filename` and `lineno`. They are the plain arrays
        that the function can reach, such as weights that were not wrapped, and the largest wide
        activation on each line.
    loss_scale
        What to multiply the loss by, if that was tried and helped, and otherwise None.
    notes
        Sentences on what the audit could not compare, and on `weights` that had no effect.
    """

    __module__ = "autocast"

    dtype: DType
    findings: list[Finding]
    variables: list[VariableReport]
    relative_error: float | None
    loss_scale: float | None
    worst_row_error: float | None
    tolerance: float
    wide_arrays: list[WideArray]
    notes: list[str]
    _histograms: dict[str, NDArray]
    weights: str | dict[str, str | None] | None = None
    weight_errors: list[WeightError] = dataclasses.field(default_factory=list)
    advised_weights: dict[str, str | None] | None = None

    def _headline(self) -> str:
        count, whole, row = len(self.findings), self.relative_error, self.worst_row_error
        held = self.weights if isinstance(self.weights, str) else "mixed"
        held = f" with {held} weights" if self.weights else ""
        text = f"Audit in {self.dtype}{held}: {count or 'no'} finding{'s' * (count != 1)}."
        if whole is None:
            return text
        is_worse = row is not None and row > whole and f"{row:.2g}" != f"{whole:.2g}"
        worst = f", and {row:.2g} in its worst row" if is_worse else ""
        return f"{text} The output's relative error is {whole:.2g}{worst}."

    def _finding_rows(self) -> _tables.Table:
        return [("kind", "operation", "count", "where")] + [
            (
                x.kind,
                x.operation + (f" in layer {x.layer!r}" if x.layer else ""),
                f"{x.count:,}",
                _place(x),
            )
            for x in self.findings
        ]

    def _variable_rows(self, count: int | None = None) -> _tables.Table:
        worst = sorted(self.variables, key=lambda x: -x.rounding_error)[:count]
        rows: _tables.Table = [("variable", "shape", "min", "max", "rounding error")] + [
            (x.name, str(x.shape), f"{x.min:.3g}", f"{x.max:.3g}", f"{x.rounding_error:.2g}")
            for x in worst
        ]
        formats = ["format", *(x.format or self.dtype.name for x in worst)]
        return [(*row, x) for row, x in zip(rows, formats, strict=True)] if self.weights else rows

    def _weight_rows(self, count: int | None = None) -> _tables.Table:
        return [("held alone", "count", "output's error")] + [
            (x.label, f"{x.count:,}", f"{x.error:.2g}") for x in self.weight_errors[:count]
        ]

    def _wide_rows(self, count: int | None = None) -> _tables.Table:
        return [("stayed wide", "shape", "dtype", "size", "where")] + [
            (x.name, str(x.shape), x.dtype, f"{x.nbytes / 1e6:.3g} MB", _place(x))
            for x in self.wide_arrays[:count]
        ]

    def __repr__(self) -> str:
        lines = [self._headline(), *self.notes]
        header, *rows = _tables.as_lines(self._finding_rows())
        lines += ["", header] if rows else []
        for row, finding in zip(rows, self.findings, strict=True):
            notes = filter(None, (finding.source, finding.advice))
            lines += [row, *(f"    {_tables.printable(note)}" for note in notes)]
        for count, table, rest in [
            (len(self.weight_errors), self._weight_rows(_SHOWN), ".weight_errors"),
            (len(self.variables), self._variable_rows(_SHOWN), ".variables, with smaller errors"),
            (len(self.wide_arrays), self._wide_rows(_SHOWN), ".wide_arrays"),
        ]:
            lines += ["", *_tables.as_lines(table)] if count else []
            if count > _SHOWN:
                lines.append(f"and {count - _SHOWN} more in {rest}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        notes = [("code", "what to do"), *((x.source, x.advice) for x in self.findings)]
        rows = [row + note for row, note in zip(self._finding_rows(), notes, strict=True)]
        parts = [f"<p>{html.escape(text)}</p>" for text in (self._headline(), *self.notes)]
        parts += [_tables.as_html(rows)] if self.findings else []
        for title, table in [
            ("groups of weights", self._weight_rows()),
            ("variables", self._variable_rows()),
            ("arrays that stayed wide", self._wide_rows()),
        ]:
            if len(table) > 1:
                summary = f"<summary>{title}: {len(table) - 1}</summary>"
                parts.append(f"<details>{summary}{_tables.as_html(table)}</details>")
        return f"<div>{''.join(parts)}</div>"

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain values.

        Returns
        -------
        dict
            It is valid JSON, since a number that is not finite is given as None.
        """
        fields = {
            "dtype": self.dtype.name,
            "findings": [*map(dataclasses.asdict, self.findings)],
            "variables": [*map(_as_dict, self.variables)],
            "relative_error": self.relative_error,
            "loss_scale": self.loss_scale,
            "worst_row_error": self.worst_row_error,
            "tolerance": self.tolerance,
            "wide_arrays": [*map(_as_dict, self.wide_arrays)],
            "notes": self.notes,
            "weights": self.weights,
            "weight_errors": [*map(dataclasses.asdict, self.weight_errors)],
            "advised_weights": self.advised_weights,
        }
        return _nest.map_leaves(  # type: ignore[no-any-return]
            lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, fields
        )

    def _caption(self) -> str:
        """Return the headline for a picture. It has none of the user's text, which could be TeX."""
        lines = [self._headline(), *(note.partition(":")[0] for note in self.notes)]
        if self.findings and (remaining := self.findings[0].remaining_error) is not None:
            lines.append(f"With the first advice, the error is {remaining:.2g}.")
        if size := sum(x.nbytes for x in self.wide_arrays):
            lines.append(f"Not shown: {size / 1e6:.3g} MB of arrays that stayed wide.")
        return "\n".join(lines)

    def plot(self) -> Figure:
        """Draw the magnitudes of values before rounding, against the format's range.

        Returns
        -------
        matplotlib.figure.Figure
            A histogram each for the variables, the activations and any gradients.

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        """
        pyplot = _arguments.optional_module("matplotlib.pyplot", "matplotlib", "plot")
        format = FORMATS[storage_of(self.dtype).type]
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
            figsize=(8, 1.5 + 1.7 * len(shown)),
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
        figure.suptitle(self._caption(), fontsize="medium")
        figure.supylabel("number of values", fontsize="medium")
        return figure  # type: ignore[no-any-return]
