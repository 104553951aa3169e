"""Finds the line most to blame for a wrong output, when no overflow accounts for it."""

import bisect
import math
from types import CodeType
from typing import NamedTuple

from autocast._audit import outputs
from autocast._audit.findings import Entry, Key
from autocast._audit.program import Program
from autocast._audit.shadowing import Shadower, Suspect
from autocast._audit.sites import Site
from autocast._audit.watching import Watcher

_MOST_SUSPECTS = 16
_LEAST_GROWTH = 0.1  # A suspect's error grows by at least this share of the tolerance.


class Culprit(NamedTuple):
    key: Key
    entry: Entry
    has_evidence: bool = True  # This is False for a line that was merely the last one seen.
    is_confirmed: bool = False  # whether healing it mends the output
    product: Site | None = None  # the latest that the line's values come from
    calls: tuple[CodeType, ...] = ()


def _description(suspect: Suspect) -> str:
    before, after = suspect.error_before, suspect.error_after
    if suspect.is_discrete:
        return f"Rounding has made ties or moved values past each other: {after:.0%} differ here."
    if suspect.step_growth < suspect.largest_error**2 / 10:
        total = suspect.largest_error
        return f"Rounding piles up over {suspect.steps:,} steps, to an error of {total:.2g}."
    return f"The error grows here from {before:.2g} to {after:.2g}{' or more' * (after == 1)}."


def _accuse(suspect: Suspect, detail: str, is_confirmed: bool = False) -> Culprit:
    key, entry = (
        Key("rounding", suspect.site, False),
        Entry(suspect.operation, suspect.count, detail),
    )
    return Culprit(key, entry, True, is_confirmed, suspect.product, suspect.calls)


def _in_backward_pass(watcher: Watcher, tolerance: float) -> Culprit | None:
    """Return the first step whose largest gradient is not float32's. Gradients have no shadows."""
    for step, found in watcher.largest_gradients.items():
        exact = watcher.reference.largest_gradients.get(step)
        if step is not None and exact and abs(found - exact) > tolerance * exact:
            detail = f"The largest gradient here is off by {abs(found - exact) / exact:.0%}."
            return Culprit(
                Key("rounding", step[0], True), Entry(f"gradient of {step[1]}", 1, detail)
            )
    return None


def _out_of_sight(program: Program, watcher: Watcher, shadower: Shadower) -> Culprit:
    """Blame the worst values that went to a library, a thread or Python's own arithmetic."""
    if not shadower.departures:
        site = watcher.last_site or program.start
        site = program.start if site == program.caller else site
        detail = "No line that the audit can see accounts for the error. This is the last it saw."
        return Culprit(Key("rounding", site, False), Entry("result", 1, detail), False)
    origin, suspect = max(shadower.departures.items(), key=lambda pair: pair[1].error_after)
    suspect.site = origin or program.start
    detail = (
        f"The likeliest cause: {'this result' if origin else 'an input'} is off by "
        f"{suspect.error_after:.2g}, and is then used where the audit cannot follow, as in another "
        "library, a thread or Python's floats."
    )
    return _accuse(suspect, detail)


def find_culprit(
    program: Program, watcher: Watcher, exact: outputs.Output, error: float, tolerance: float
) -> Culprit:
    """Rank the lines in one run with shadows, and confirm one in at most six more."""
    program.try_run(shadower := Shadower(program.caller, watcher.scope_dtype))
    ranked = sorted(shadower.suspects.values(), key=lambda x: -x.growth)[:_MOST_SUSPECTS]
    ranked = [x for x in ranked if math.sqrt(x.growth) > _LEAST_GROWTH * min(tolerance, 1)]

    def is_mended_by(last: int) -> bool:
        healer = Shadower(program.caller, watcher.scope_dtype, {x.site for x in ranked[: last + 1]})
        if (found := program.try_run(healer)) is None:
            return False
        remaining = outputs.error_between(found, exact).worst
        return remaining <= tolerance or remaining < error / 2

    # A line can lose all its digits and not matter, as when it takes the mean of centred values.
    # So the culprit is the suspect whose healing, on top of those before it, mends the output.
    if ranked and is_mended_by(0):
        return _accuse(ranked[0], _description(ranked[0]), is_confirmed=True)
    if len(ranked) > 1 and is_mended_by(len(ranked) - 1):
        suspect = ranked[bisect.bisect_left(range(len(ranked) - 1), True, 1, key=is_mended_by)]
        return _accuse(suspect, _description(suspect), is_confirmed=True)
    if culprit := _in_backward_pass(watcher, tolerance):
        return culprit
    if ranked and (ranked[0].largest_error > tolerance or not shadower.departures):
        detail = f"{_description(ranked[0])} No line adds more, but it is not the only cause."
        return _accuse(ranked[0], detail)
    return _out_of_sight(program, watcher, shadower)
