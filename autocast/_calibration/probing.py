"""Measures each weight's effect on the output, by running with it alone in a coarse format."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._calibration.job import Job, Step, holding
from autocast._calibration.measures import RELATIVE, Measure
from autocast._calibration.weights import Weight
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.formats import NDArray
from autocast._numerics.kernels.tiles import spans

_WORK = 1e13  # multiplications, beyond which there are fewer inputs, and then fewer runs
_READ_WORK = 4e6  # that take as long as the Python around one use of a variable
_RUINOUS = 1e30  # the effect of a weight that leaves no finite error
_FALLBACK = 0.1  # the say of the relative error, beside a user's that may move in steps


def _families(weights: Sequence[Weight], size: int) -> list[list[Weight]]:
    """Return groups of at most `size` weights, of one shape and of names that differ in numbers."""
    alike = collections.defaultdict(list)
    for weight in weights:
        alike[re.sub(r"\d+", "", weight.names[0]), weight.master.shape].append(weight)
    return [members[span] for members in alike.values() for span in spans(len(members), size)]


def _plan(job: Job) -> tuple[list[list[Weight]], list[Any]]:
    """Return the groups of weights to try, and the inputs. No clock has a say, so calls repeat."""
    probed, inputs = (
        [w for w in job.weights if w.survey.reads and w.probe.cost],
        [*job.fitted.values()],
    )
    work = sum(sum(w.survey.work.values()) + w.survey.reads * _READ_WORK for w in job.weights)
    runs = _WORK / work * len(inputs)
    groups = _families(probed, max(1, math.ceil(len(probed) / runs)))
    count = min(len(inputs), max(1, int(runs / max(len(groups), 1))))
    return groups, [inputs[i * len(inputs) // count] for i in range(count)]


def _growth(measure: Measure, output: Any, reference: Any) -> NDArray:
    """Return a user's error for no change, for this change of the output, and for twice that."""
    others = iter(_nest.leaves(reference))

    def doubled(x: Any) -> Any:
        y = next(others, x)
        return 2 * x - y if is_float(x) and np.shape(x) == np.shape(y) else x

    outputs = reference, output, _nest.map_leaves(doubled, output)
    return np.array([measure.error(measure.fraction(x, reference)) for x in outputs])


def probe(job: Job, step: Step) -> Callable[[float], float]:
    """Set the weights' effects, which add up. Return what turns a sum of them into an error."""
    groups, inputs = _plan(job)
    measure, stand_ins = job.measure, [holding({w: w.probe for w in group}) for group in groups]
    fractions, growths = np.zeros((len(groups), 2)), np.zeros((len(groups), 3))
    for x in inputs:
        for i, (output, reference) in enumerate(job.outputs(x, stand_ins)):
            fractions[i] += (measure if measure.is_additive else RELATIVE).fraction(
                output, reference
            )
            if not measure.is_additive:
                growths[i] += _growth(measure, output, reference) / len(inputs)
            step(1 / len(inputs) / len(groups))
    effects = np.clip(fractions[:, 0] / np.where(fractions[:, 1], fractions[:, 1], 1), 0, _RUINOUS)
    own, power, base = effects, measure.power, 0.0
    if groups and not measure.is_additive:
        # Independent changes add up in their squares. An error grows as some power of the change.
        base = growths[0, 0]
        once, twice = np.minimum(np.abs(growths[:, 1:] - base), _RUINOUS).T
        ratios = twice[once > 0] / once[once > 0]
        power = math.log2(np.clip(np.median(ratios), 2, 4)) / 2 if ratios.size else 1
        own = once ** (1 / power)
        effects = own + effects * _FALLBACK * (np.median(own) or own.mean() or 1) / (
            np.median(effects) or 1
        )
    for group, effect, alone in zip(groups, effects / [*map(len, groups)], own, strict=True):
        for weight in group:
            # A weight that is read may matter on other inputs, so spare bytes do go to it.
            weight.effect = max(effect, 1 / _RUINOUS)
            weight.alone = float(base + (alone / len(group)) ** power)
    return lambda effect: float(base + effect**power)
