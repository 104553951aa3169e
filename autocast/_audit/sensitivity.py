"""Finds the weights whose format harms the output, and a ``weights=`` that mends it."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from autocast._audit import outputs, patterns
from autocast._audit.findings import Advice, Entry, Key
from autocast._audit.observing import Observer
from autocast._audit.program import Program
from autocast._audit.watching import Watcher
from autocast._numerics.formats import BLOCK_FORMATS, FLOAT32, DType
from autocast._numerics.formats.weights import as_weights

Formats = Mapping[str, str | None]  # by the name of each variable that the audit's `weights` hold

_MOST_GROUPS = 12
_MOST_HALVINGS = 6
# This is a share of a group's error. Errors add in squares, so an even half has 0.71 of it.
_DOMINANT = 0.8
_FINEST = "q8_0"
_GAIN = 10  # about how much less it loses than the other block formats


@dataclasses.dataclass(frozen=True)
class WeightError:
    """The output's error if only these weights are held in their format, and work is in float32."""

    label: str
    names: list[str]
    count: int
    error: float


class Verdict(NamedTuple):
    key: Key
    entry: Entry
    advice: Advice
    errors: list[WeightError]  # the largest first
    weights: dict[str, str | None]  # as in the advice


class Weigher:
    """Runs a program again, with its weights in other formats."""

    def __init__(self, program: Program, watcher: Watcher, exact: outputs.Output) -> None:
        self._program, self._exact, self._dtype = program, exact, watcher.scope_dtype
        self._held = [watcher.variables[key] for key in watcher.held]
        self._sites = {watcher.variables[key].name: x for key, x in reversed(watcher.held.items())}
        self._formats: Formats = {x.name: x.format for x in self._held}
        known = {x.name for x in watcher.variables.values()}
        self._families = patterns.families(self._formats, known)

    def _weights_for(self, formats: Formats) -> dict[str, str | None]:
        """Return a ``weights=`` that gives these formats, and keeps the user's other rules."""
        assert self._program.weights is not None
        given = {} if self._program.weights.bare else self._program.weights.given
        rules: dict[str, str | None] = {}
        for pattern, names in self._families.items():
            if not given or any(formats[x] != self._formats[x] for x in names):
                rules |= patterns.mapping_for(pattern, {x: formats[x] for x in names})
        return rules | {pattern: x for pattern, x in given.items() if pattern not in rules}

    def _with(self, formats: Formats) -> Program:
        return dataclasses.replace(self._program, weights=as_weights(self._weights_for(formats)))

    def holding(self, names: Collection[str], formats: Formats | None = None) -> Program:
        """Return the program with only these of its weights held, by default as they were given."""
        formats = formats or self._formats
        return self._with(dict.fromkeys(formats) | {name: formats[name] for name in names})

    def error_of(self, program: Program, dtype: DType = FLOAT32) -> float:
        found = program.try_run(Observer(program.caller, dtype))
        return math.inf if found is None else outputs.error_between(found, self._exact).worst

    # Which weights matter

    def _measured(self, names: list[str]) -> WeightError:
        label = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        label = next((k for k, x in self._families.items() if x == names and x[1:]), label)
        count = sum(math.prod(x.shape) for x in self._held if x.name in names)
        return WeightError(label, names, count, self.error_of(self.holding(names)))

    def _dominant_in(self, group: WeightError) -> WeightError:
        """Return the smallest part of a group that halving shows to have most of its error."""
        part = group
        for _ in range(_MOST_HALVINGS):
            if not (middle := len(part.names) // 2):
                break
            halves = map(self._measured, (part.names[:middle], part.names[middle:]))
            if not (half := next((x for x in halves if x.error >= _DOMINANT * group.error), None)):
                break
            part = half
        return part

    def _errors(self) -> list[WeightError]:
        groups = [[name] for name in self._formats]
        groups = [*self._families.values()] if len(groups) > _MOST_GROUPS else groups
        count = min(len(groups), _MOST_GROUPS)
        found = [self._measured([x for xs in groups[i::count] for x in xs]) for i in range(count)]
        worst = max(found, key=lambda x: x.error)
        if (part := self._dominant_in(worst)) is not worst:
            found.remove(worst)
            found += part, self._measured([x for x in worst.names if x not in part.names])
        return sorted(found, key=lambda x: -x.error)

    # What to hold them in

    def _refinements(self, errors: list[WeightError], tolerance: float) -> Iterator[Formats]:
        """Yield ever finer formats, by refining the worst group each time, until none is held."""
        formats, left = self._formats, [(x.error, x.names) for x in errors]
        while left:
            error, names = left.pop(left.index(max(left)))
            coarse = [x for x in names if _is_coarse(formats[x])]
            formats = {**formats, **dict.fromkeys(coarse or names, _FINEST if coarse else None)}
            if coarse and error / _GAIN > tolerance:  # A guess would cost them 16 bits or more.
                left.append((self.error_of(self.holding(names, formats)), names))
            elif coarse:
                left.append((error / _GAIN, names))
            yield formats

    def _bits(self, formats: Formats) -> float:
        sizes = [(math.prod(x.shape), BLOCK_FORMATS.get(formats[x.name] or "")) for x in self._held]
        total = sum(size * (x.bits if x else 8 * self._dtype.itemsize) for size, x in sizes)
        return total / max(sum(size for size, _ in sizes), 1)

    def verdict(self, dtype: DType, tolerance: float) -> Verdict:
        """Blame the weights. With none held, work in `dtype` must be within the `tolerance`."""
        errors = self._errors()
        worst, steps = errors[0], [*self._refinements(errors, tolerance)]
        remaining = functools.cache(lambda i: self.error_of(self._with(steps[i]), dtype))
        chosen = bisect.bisect(
            range(len(steps) - 1), False, key=lambda i: remaining(i) <= tolerance
        )
        weights = self._weights_for(steps[chosen])
        held_in = " and ".join(sorted({str(self._formats[x]) for x in worst.names}))
        after, before = (f"{self._bits(x):.3g}" for x in (steps[chosen], self._formats))
        size = f"{after} bits a weight in place of {before}" if after != before else "no more room"
        advice = (
            f"Use weights={weights}, which takes {size}: the error is then "
            f"{remaining(chosen):.2g}{' with work in float32' * (dtype != self._dtype)}."
        )
        detail = f"Holding {worst.label!r} alone in {held_in} gives an error of {worst.error:.2g}."
        return Verdict(
            Key("rounding", self._sites[worst.names[0]], False),
            Entry(f"read of {worst.label!r}", worst.count, detail),
            Advice(advice, remaining(chosen)),
            errors,
            weights,
        )


def _is_coarse(format: str | None) -> bool:
    return format is not None and format != _FINEST and BLOCK_FORMATS[format].block_size > 1
