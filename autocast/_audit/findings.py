"""Findings, merged by line and put in the order of cause and consequence."""

import dataclasses
import linecache
import threading
from typing import NamedTuple

from autocast._audit.sites import Site
from autocast._numerics.formats import FORMATS, DType


@dataclasses.dataclass(frozen=True)
class Finding:
    """One kind of loss on one line of the caller's code. `count` is of the values it befell."""

    kind: str  # "overflow", "underflow", "nan" or "promotion"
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
        self._latest_harmless: Key | None = None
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
            if harmless:
                self._latest_harmless = key

    def blame(self) -> None:
        """Something has gone wrong. If there is no cause so far, it is the latest harmless loss."""
        with self._lock:
            entries = self._entries.items()
            has_cause = any(not x.is_harmless and key.kind != "promotion" for key, x in entries)
            if self._latest_harmless is not None and not has_cause:
                self._entries[self._latest_harmless].is_harmless = False

    def findings(self, dtype: DType, loss_scale: float | None) -> list[Finding]:
        reported = [pair for pair in self._entries.items() if not pair[1].is_harmless]
        reported.sort(key=lambda pair: pair[0].kind == "promotion")  # which costs time, not digits
        found = []
        for i, (key, entry) in enumerate(reported):
            advice = f"{entry.detail} {_remedy(key, dtype, loss_scale)}".strip()
            if i and key.kind == "nan":
                advice = f"Mend the findings above first: this may follow from them. {advice}"
            filename, lineno, layer = key.site
            source = linecache.getline(filename, lineno).strip()
            place = filename, lineno, entry.count, advice, source, layer, key.backward
            found.append(Finding(key.kind, entry.operation, *place))
        return found


def _remedy(key: Key, dtype: DType, loss_scale: float | None) -> str:
    if key.kind == "promotion":
        return f"Keep the work in {dtype}, or widen it on purpose with full_precision."
    other = ", or use bfloat16" if FORMATS[dtype.type].max < 1e38 else ""
    if key.backward and key.kind != "nan" and loss_scale is not None:
        return f"Use loss scaling (LossScaleOptimizer): multiply the loss by {loss_scale:g}{other}."
    if key.site.layer is not None:
        return f"Give the layer dtype='float32', keep the step in full_precision{other}."
    return f"Keep this step in float32 with full_precision{other}."
