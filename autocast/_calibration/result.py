"""What `calibrate` returns."""

from __future__ import annotations

import dataclasses
import html
from typing import TYPE_CHECKING, NamedTuple

from autocast import _arguments, _tables
from autocast._nest import Nest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 20  # rows of the printed table
_NAMED = 5  # points of the plot
_LIST_STYLE = {"size": "small", "va": "top", "parse_math": False}  # A name could look like TeX.


class Choice(NamedTuple):
    """One weight's row of a `Calibration`."""

    name: str
    shape: tuple[int, ...]
    format: str
    axis: int | None
    nbytes: int
    use: str
    sensitivity: float | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The weights that `calibrate` has made. It prints as a table, the most sensitive first.

    Attributes
    ----------
    weights
        The nest of variables, with a `QuantizedArray` or a plain float32 array for each.
    formats
        Each weight's format, as a mapping for ``weights=``. That rounds to nearest, along the last
        axis, and so has more error than `weights` do.
    bits
        The mean size of all float weights, with their scales and padding.
    error
        That of `weights`, on the inputs that were kept out of the fitting.
    choices
        For each weight its `name`, `shape`, `format`, `axis`, `nbytes`, `use` and `sensitivity`.
        The last is the output's error with it alone at 4.5 bits, or None if it was not tried. `use`
        is one of these, or "products, other":

        - "products": `@`, `dot`, `einsum`, `tensordot` or `nn.conv` of two operands, after any
          transposes, reshapes, slices, indices and scaling by a number. Its codes are fitted to
          the inputs.
        - "other": anything else, such as adding a table's rows, `w + delta`, `np.concatenate`,
          `np.asarray(w)` or a plain array's `dot` method. It is rounded to nearest, under a
          searched scale.
        - "none": it was not read. It is rounded to nearest, and gets only bits that are spare.
    """

    __module__ = "autocast"

    weights: Nest
    formats: dict[str, str]
    bits: float
    error: float
    choices: list[Choice]
    _measure: str
    _inputs: tuple[int, int]  # how many were fitted, and how many held out
    _predicted: tuple[list[float], list[float]]  # bits, and errors
    _measured: list[tuple[float, float]]

    def _headline(self) -> str:
        megabytes = sum(x.nbytes for x in self.choices) / 1e6
        return (
            f"{self.bits:.2f} bits a weight ({megabytes:.3g} MB), with {self._measure} "
            f"{self.error:.2g}; inputs: {self._inputs[0]} fitted, {self._inputs[1]} held out"
        )

    def _notes(self) -> list[str]:
        unread = [_tables.printable(x.name) for x in self.choices if x.use == "none"]
        names = ", ".join(unread[:_NAMED]) + f" and {len(unread) - _NAMED} more" * (
            len(unread) > _NAMED
        )
        return [f"Never read, so the error says nothing of them: {names}"] if unread else []

    def _ranked(self) -> list[Choice]:
        return sorted(self.choices, key=lambda x: -(x.sensitivity or 0))

    def _rows(self) -> _tables.Table:
        return [("weight", "shape", "use", "format", "axis", "error at 4.5 bits")] + [
            (
                *(x.name, str(x.shape), x.use, x.format),
                "" if x.axis is None else str(x.axis),
                "" if x.sensitivity is None else f"{x.sensitivity:.2g}",
            )
            for x in self._ranked()
        ]

    def __repr__(self) -> str:
        lines = [
            self._headline(),
            *self._notes(),
            "",
            *_tables.as_lines(self._rows()[: _SHOWN + 1]),
        ]
        rest = len(self.choices) - _SHOWN
        return "\n".join(lines + [f"and {rest} more in .choices"] * (rest > 0))

    def _repr_html_(self) -> str:
        texts = "".join(f"<p>{html.escape(x)}</p>" for x in (self._headline(), *self._notes()))
        return f"<div>{texts}{_tables.as_html(self._rows())}</div>"

    def plot(self) -> Figure:
        """Draw error against size.

        Returns
        -------
        matplotlib.figure.Figure
            The model's predicted and measured errors, and each weight's `sensitivity`.

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        """
        pyplot = _arguments.optional_module("matplotlib.pyplot", "matplotlib", "plot")
        figure, (whole, each) = pyplot.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
        whole.plot(*self._predicted, label="predicted", color="#2f5d8a")
        if measured := [(bits, error) for bits, error in self._measured if error > 0]:
            whole.plot(*zip(*measured, strict=True), "o", label="measured", color="#c4452f")
        whole.axvline(self.bits, label="chosen", color="grey", linestyle=":")
        whole.set(xlabel="bits a weight", ylabel=self._measure, title="The model")
        whole.legend()
        ranked = [x for x in self._ranked() if x.sensitivity]
        for format in dict.fromkeys(x.format for x in ranked):
            own = [x for x in ranked if x.format == format]
            each.plot([x.nbytes for x in own], [x.sensitivity for x in own], "o", label=format)
        names = []
        for rank, x in enumerate(ranked[:_NAMED], 1):
            place, offset = (x.nbytes, x.sensitivity), (6 if rank % 2 else -11, -3)
            each.annotate(str(rank), place, offset, textcoords="offset points")
            names.append(f"{rank}  {_tables.printable(x.name)[-48:]}")
        each.text(0.02, 0.98, "\n".join(names), transform=each.transAxes, **_LIST_STYLE)
        each.set(xlabel="bytes", ylabel=f"{self._measure}, alone at 4.5 bits", title="Each weight")
        if ranked:
            whole.set(yscale="log")
            each.set(xscale="log", yscale="log")
            each.margins(0.08, 0.25)
            each.legend(loc="lower right")
        figure.suptitle(self._headline(), fontsize="medium")
        return figure  # type: ignore[no-any-return]
