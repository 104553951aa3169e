"""Findings, merged by line and put in the order of cause and consequence."""

import collections
import dataclasses
import linecache
import math
import threading
from typing import NamedTuple

from autocast._audit.sites import Site
from autocast._numerics.formats import FORMATS, DType

DIVISION = "It divides by zero, or takes its logarithm."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One kind of loss on one line of the caller's code. `count` is of the values it befell."""

    kind: str  # "overflow", "underflow", "nan", "master" or "promotion"
    operation: str
    filename: str
    lineno: int
    count: int
    advice: str
    source: str
    layer: str | None
    backward: bool  # whether it was in the gradient of this line


class Key(NamedTuple):
    kind: str
    site: Site
    backward: bool


@dataclasses.dataclass
class _Entry:
    operation: str
    count: int
    detail: str
    is_harmless: bool


class Ledger:
    """Its size follows the number of lines, not the number of operations.

    What is usual in a sound program, such as a mask of -1e9 or the tail of a softmax, is entered as
    harmless. It is reported only if it turns out to be the cause of something.
    """

    def __init__(self) -> None:
        self._entries: dict[Key, _Entry] = {}
        self._recent: collections.deque[Key] = collections.deque(maxlen=4)  # of the harmless
        self._lock = threading.Lock()

    def enter(
        self, key: Key, operation: str, count: int, detail: str = "", harmless: bool = False
    ) -> None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or (entry.is_harmless and not harmless):
                self._entries.pop(key, None)
                self._entries[key] = _Entry(operation, count, detail, harmless)
            elif entry.is_harmless == harmless:
                entry.count += count
            if harmless and key not in self._recent:
                self._recent.append(key)

    def has_cause(self, kinds: tuple[str, ...] = ("overflow", "underflow", "nan")) -> bool:
        return any(key.kind in kinds and not x.is_harmless for key, x in self._entries.items())

    def blame(self, kind: str, operation: str | None = None) -> None:
        """Something has gone wrong. With no cause so far, suspect a recent harmless loss."""
        with self._lock:
            suspects = [self._entries[key] for key in self._recent if key.kind == kind]
            suspects = [entry for entry in suspects if operation in (None, entry.operation)]
            if suspects and not self.has_cause(("overflow", kind)):
                entry = max(reversed(suspects), key=lambda entry: entry.count)
                entry.is_harmless = False
                entry.detail += " That is often harmless, but may be the cause here."

    def helpful(self, loss_scale: float | None) -> float | None:
        """Return a loss scale if it would mend the first finding in the backward pass."""
        for key, entry in self._entries.items():
            if loss_scale and key.backward and not entry.is_harmless:
                wanted = "underflow" if loss_scale > 1 else "overflow" if loss_scale < 1 else None
                return loss_scale if key.kind == wanted and entry.detail != DIVISION else None
        return None

    def findings(self, dtype: DType, loss_scale: float | None) -> list[Finding]:
        reported = [pair for pair in self._entries.items() if not pair[1].is_harmless]
        reported.sort(key=lambda pair: pair[0].kind == "promotion")  # which costs time, not digits
        found = []
        for i, (key, entry) in enumerate(reported):
            advice = f"{entry.detail} {_remedy(key, entry, dtype, loss_scale)}".strip()
            if i and key.kind == "nan":
                advice = f"Mend the findings above first: this may follow from them. {advice}"
            filename, lineno, layer = key.site
            source = linecache.getline(filename, lineno).strip()
            place = filename, lineno, entry.count, advice, source, layer, key.backward
            found.append(Finding(key.kind, entry.operation, *place))
        return found


def _remedy(key: Key, entry: _Entry, dtype: DType, loss_scale: float | None) -> str:
    if key.kind == "promotion":
        return f"Keep the work in {dtype}, or widen it on purpose with full_precision."
    if key.kind == "master":
        return "Update the variable in place: write w -= step or w.assign_sub(step)."
    if key.kind == "nan" or entry.detail == DIVISION:
        return "Its operands went wrong earlier: keep the steps that lead here in full_precision."
    other = ", or use bfloat16" if FORMATS[dtype.type].max < 1e38 else ""
    if key.backward and loss_scale is not None:
        factor = f"2**{round(math.log2(loss_scale))}"
        return f"Use loss scaling (LossScaleOptimizer): multiply the loss by {factor}{other}."
    if key.site.layer is not None:
        return (
            f"Give the layer dtype='float32' (which an audit overrides), or put the step in "
            f"full_precision{other}."
        )
    if entry.operation == "cast":
        return (
            "The values themselves do not fit: rescale them, or leave them in float32 with "
            f"full_precision(cast_back=False){other}."
        )
    return f"Keep this step in float32 with full_precision{other}."
