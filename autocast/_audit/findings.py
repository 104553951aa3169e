"""Findings, merged by line and put in the order of cause and consequence."""

import collections
import dataclasses
import linecache
import threading
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from autocast._audit.sites import Site

FindingKind = Literal["overflow", "underflow", "nan", "rounding", "master", "promotion"]

DIVISION = "It divides by zero, or takes its logarithm."
LOSSES = ("overflow", "underflow", "nan", "rounding")  # the kinds that make values wrong


@dataclasses.dataclass(frozen=True)
class Finding:
    """One kind of loss on one line of the audited code. A `Report` has a list of them.

    Attributes
    ----------
    kind
        One of these:

        - "overflow": a finite value became infinite, or was divided by a zero that float32 does
          not have.
        - "underflow": over 3% of a result's norm was lost below the normal range, or half the
          values of an elementwise product became zero.
        - "nan": an operation made NaN of operands that had none, or a format with no infinity was
          given one.
        - "rounding": the error is over the tolerance, and no overflow or underflow accounts for it.
        - "master": a rounded array had taken a variable's place when the function ended.
        - "promotion": a matrix product ran wide unasked, as that of float16 and bfloat16 does.
    operation
        The name of what went wrong, such as "square" or "gradient of sum".
    filename, lineno, source
        The line, which is in the caller's code even if the work was done in a library.
    count
        How many values it befell. For plain arrays, it is how many operations.
    advice
        What happened, and then each change that was tried and found to help. A change helps if it
        brings the error within the tolerance, or halves it to below 0.75. Where the output shows no
        loss, it has to remove the finding. The mend for "master" is not tried. A function that is
        defined during the call cannot be decorated for a trial, so the advice names one around it.
    layer
        The name of the innermost layer that was being called, or None.
    backward
        Whether it happened in the gradient of this line.
    remaining_error
        The output's error, or its worst row's if that is larger, once the first change in `advice`
        is made. It is None if no change was found to help, or if there was no output to measure.
    """

    __module__ = "autocast"

    kind: FindingKind
    operation: str
    filename: str
    lineno: int
    count: int
    advice: str
    source: str
    layer: str | None
    backward: bool
    remaining_error: float | None = None


class Key(NamedTuple):
    kind: FindingKind
    site: Site
    backward: bool


class Advice(NamedTuple):
    text: str
    remaining_error: float | None = None


@dataclasses.dataclass
class Entry:
    operation: str
    count: int
    detail: str
    is_harmless: bool = False


class Ledger:
    """Its size follows the number of lines, not the number of operations.

    What is usual in a sound program, such as a mask of -1e9 or the tail of a softmax, is entered as
    harmless. It is reported only if it turns out to be the cause of something.
    """

    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}
        self._recent: collections.deque[Key] = collections.deque(maxlen=4)  # of the harmless
        self._lock = threading.Lock()

    def enter(
        self, key: Key, operation: str, count: int, detail: str = "", harmless: bool = False
    ) -> None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or (entry.is_harmless and not harmless):
                self._entries.pop(key, None)
                self._entries[key] = Entry(operation, count, detail, harmless)
            elif entry.is_harmless == harmless:
                entry.count += count
            if harmless and key not in self._recent:
                self._recent.append(key)

    def enter_first(self, key: Key, entry: Entry) -> None:
        """Enter what has turned out to be the first cause."""
        self._entries = {key: entry} | self._entries

    def losses(self, kinds: Iterable[str] = LOSSES) -> dict[Key, Entry]:
        """Return the entries of these kinds that are to be reported, in the order they arose."""
        entries = list(self._entries.items())  # A replica may be adding one.
        return {key: x for key, x in entries if key.kind in kinds and not x.is_harmless}

    def blame(self, kind: str, operation: str | None = None) -> None:
        """Something has gone wrong. With no cause so far, suspect a recent harmless loss."""
        with self._lock:
            suspects = [self._entries[key] for key in self._recent if key.kind == kind]
            suspects = [entry for entry in suspects if operation in (None, entry.operation)]
            if suspects and not self.losses(("overflow", kind)):
                entry = max(reversed(suspects), key=lambda entry: entry.count)
                entry.is_harmless = False
                entry.detail += " That is often harmless, but may be the cause here."

    def findings(self, advice: Mapping[Key, Advice]) -> list[Finding]:
        # A promotion costs time and not digits, so it comes last.
        reported = self.losses() | self.losses(["master"]) | self.losses(["promotion"])
        found = []
        for key, entry in reported.items():
            (filename, lineno, layer), given = key.site, advice.get(key, Advice(""))
            source = linecache.getline(filename, lineno).strip()
            text = f"{entry.detail} {given.text}".strip()
            fields = filename, lineno, entry.count, text, source, layer, key.backward
            found.append(Finding(key.kind, entry.operation, *fields, given.remaining_error))
        return found
