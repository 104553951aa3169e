"""The runs of the function: to see what it does, to fit its weights, and to measure its error."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._calibration import fitting, running
from autocast._calibration.measures import RELATIVE, Measure, floats_in
from autocast._calibration.statistics import Layout, Moments, Survey
from autocast._calibration.watching import Watched, watch
from autocast._calibration.weights import Weight
from autocast._context import errstate
from autocast._numerics.dispatch.operands import is_float

Step = Callable[[float], None]  # is told of each share of a stage that is done

_REPEATS_WITHIN = 1e-5  # Threads that add in any order may cause a relative error of this size.
_LEAST_ROOM = 1 << 26  # Moments get a third of the masters' bytes, but at least so many.


def _watching(survey: Survey, value: Any) -> Watched:
    survey.reads += 1
    return watch(survey, value)


def _constant(stand_in: Any) -> Callable[[Any], Any]:
    return lambda _: stand_in


def holding(chosen: Mapping[Weight, fitting.Candidate]) -> running.StandIns:
    return {w.key: _constant(x.values()) for w, x in chosen.items() if x.format != "float32"}


def _are_alike(first: Any, again: Any) -> bool:
    pairs = zip(_nest.leaves(first), _nest.leaves(again), strict=False)
    exact = [(a, b) for a, b in pairs if isinstance(a, np.ndarray | np.generic | int | str)]
    are_close = RELATIVE.error(RELATIVE.fraction(again, first)) <= _REPEATS_WITHIN
    return are_close and all(is_float(a) or np.array_equal(a, b) for a, b in exact)


@dataclasses.dataclass
class Job:
    fn: Callable[[Any], Any]
    weights: list[Weight]
    measure: Measure
    fitted: dict[int, Any]  # the inputs, by their places
    held_out: dict[int, Any]
    held_out_values: int = 0  # Their outputs have so many values.

    def _checked(self, place: int, output: Any) -> Any:
        self.measure.require_fit(output)
        has_nan = any(np.isnan(x).any() for x in floats_in(output))
        if has_nan or not np.isfinite(self.measure.fraction(output, output)).all():
            raise ValueError(
                f"the output for input {place} has NaN, or its error from itself is not finite, "
                "even in float32: mend the function, or leave that input out"
            )
        return output

    def _reads_of(self, place: int, x: Any) -> tuple[Any, set[Weight]]:
        """Return an output, and the weights that were read for it."""
        read = set()

        def noted(weight: Weight, value: Any) -> Any:
            read.add(weight)
            return value

        counters = {w.key: functools.partial(noted, w) for w in self.weights}
        return self._checked(place, running.reference(self.fn, x, counters)), read

    def _require_repeatable(self) -> None:
        start = next(iter(self.fitted.items()))
        (first, read), (again, read_again) = self._reads_of(*start), self._reads_of(*start)
        if not _are_alike(first, again):
            raise ValueError(
                "the function is not repeatable: two calls on one input gave different outputs. "
                "Turn off dropout and sampling, and start each call with an empty cache"
            )
        if kept := [w.names[0] for w in self.weights if w in read - read_again]:
            raise ValueError(
                f"the function is not repeatable: it read {kept[0]!r} in its first call alone, so "
                "it keeps a copy that cannot be quantized. Have it read the variable, or a live "
                "view such as its T, in each call"
            )

    def survey(self, step: Step) -> None:
        """Have each weight's survey hear of its uses, and refuse a function that is unfit."""
        self._require_repeatable()
        watchers = {w.key: functools.partial(_watching, w.survey) for w in self.weights}
        for place, x in sorted((self.fitted | self.held_out).items()):
            if place in self.fitted:
                self._checked(place, running.run(self.fn, x, watchers))
            else:
                output, read = self._reads_of(place, x)
                self.held_out_values += sum(y.size for y in floats_in(output))
                for weight in read:
                    weight.survey.reads = max(weight.survey.reads, 1)
            step(1 / (len(self.fitted) + len(self.held_out)))
        if not any(w.survey.reads for w in self.weights):
            raise ValueError(
                f"the function uses no variable of the {len(self.weights)} given: have it read "
                "those very variables, and not the arrays that they were made from"
            )

    def fit(self, layouts: Mapping[Weight, Layout], step: Step) -> None:
        """Give these weights their candidates, for as many at a time as have room for moments."""
        room = max(_LEAST_ROOM, sum(w.master.size for w in self.weights) * 4 // 3)
        waiting, total = [*layouts][::-1], sum(w.master.size for w in layouts)
        while waiting:
            batch: dict[Weight, Moments] = {}
            left = room
            while waiting and (not batch or layouts[waiting[-1]].moment_bytes <= left):
                weight = waiting.pop()
                batch[weight] = Moments(layouts[weight])
                left -= layouts[weight].moment_bytes
            watchers = {
                w.key: functools.partial(watch, x) for w, x in batch.items() if w.survey.work
            }
            for x in self.fitted.values() if watchers else ():
                running.run(self.fn, x, watchers)
                step(0)
            for weight, moments in batch.items():
                weight.candidates = fitting.candidates_for(weight.master, layouts[weight], moments)
                step(weight.master.size / total)

    def outputs(self, x: Any, stand_ins: Sequence[running.StandIns]) -> Iterator[tuple[Any, Any]]:
        """Yield the output with each of `stand_ins`, and float32's."""
        reference = running.reference(self.fn, x)
        for each in stand_ins:
            with errstate(all="ignore"):  # Whatever goes wrong shows in the error.
                output = running.run(self.fn, x, each)
            yield output, reference

    def error_of(self, chosen: Mapping[Weight, fitting.Candidate]) -> float:
        """Return the error on the inputs that are held out."""
        held = [holding(chosen)]
        pairs = (pair for x in self.held_out.values() for pair in self.outputs(x, held))
        return self.measure.error(sum((self.measure.fraction(*x) for x in pairs), np.zeros(2)))
