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

_WORK = 1e13  # Beyond so many multiplications, there are fewer inputs, and then fewer runs.
_READ_WORK = 4e6  # So many multiplications take as long as the Python around one use of a variable.
_RUINOUS = 1e30  # the effect of a weight that leaves no finite error
# A user's error may move in steps, so the relative error is mixed in with this weight.
_FALLBACK = 0.1


def _families(weights: Sequence[Weight], size: int) -> list[list[Weight]]:
    """Return groups of at most `size` weights, of one shape and of names that differ in numbers."""
    alike = collections.defaultdict(list)
    for weight in weights:
        alike[re.sub(r"\d+", "", weight.names[0]), weight.master.shape].append(weight)
    return [members[span] for members in alike.values() for span in spans(len(members), size)]


def _plan(job: Job) -> tuple[list[list[Weight]], list[Any]]:
    """Return the groups of weights to try, and the inputs. No clock has a say, so calls repeat."""
    probed = [w for w in job.weights if w.survey.reads and w.probe.cost]
    inputs = [*job.fitted.values()]
    work = sum(sum(w.survey.work.values()) + w.survey.reads * _READ_WORK for w in job.weights)
    runs = _WORK / work * len(inputs)
    groups = _families(probed, max(1, math.ceil(len(probed) / runs)))
    count = min(len(inputs), max(1, int(runs / max(len(groups), 1))))
    return groups, [inputs[i * len(inputs) // count] for i in range(count)]


def _growth(measure: Measure, output: Any, reference: Any) -> NDArray:
    """Return a user's error for no change, for half this change of the output, and for all."""
    others = iter(_nest.leaves(reference))

    def halfway(x: Any) -> Any:
        y = next(others, x)
        return x / 2 + y / 2 if is_float(x) and np.shape(x) == np.shape(y) else x

    outputs = reference, _nest.map_leaves(halfway, output), output
    return np.array([measure.error(measure.fraction(x, reference)) for x in outputs])


def _typical(effects: NDArray) -> float:
    return float(np.median(effects[effects > 0])) if effects.any() else 1


def _in_squares(growths: NDArray) -> tuple[NDArray, float]:
    """Return a user's errors as effects, which add up, and the power of those that they are.

    Independent changes add up in their squares. An error grows as some power of the change.
    """
    half, whole = np.minimum(np.abs(growths[:, 1:] - growths[:, :1]), _RUINOUS).T
    power = math.log2(np.clip(_typical(whole / np.where(half, half, np.inf)), 2, 4)) / 2
    return whole ** (1 / power), power


def probe(job: Job, step: Step) -> Callable[[float], float]:
    """Set the weights' effects, which add up. Return what turns a sum of them into an error."""
    groups, inputs = _plan(job)
    if not groups:
        return float
    additive = job.measure if job.measure.is_additive else RELATIVE
    stand_ins = [holding({w: w.probe for w in group}) for group in groups]
    fractions, growths = np.zeros((len(groups), 2)), np.zeros((len(groups), 3))
    for x in inputs:
        for i, (output, reference) in enumerate(job.outputs(x, stand_ins)):
            fractions[i] += additive.fraction(output, reference)
            if additive is not job.measure:
                growths[i] += _growth(job.measure, output, reference) / len(inputs)
            step(1 / len(inputs) / len(groups))
    totals, counts = fractions.T
    own = effects = np.clip(totals / np.where(counts, counts, 1), 0, _RUINOUS)
    power, base = additive.power, growths[0, 0]
    if additive is not job.measure:
        own, power = _in_squares(growths)
        effects = own + _FALLBACK * _typical(own) * effects / _typical(effects)
    # This is for a weight that is read, but matters only on other inputs.
    unseen = _typical(effects)
    for group, effect, alone in zip(groups, effects, own, strict=True):
        for weight in group:
            weight.effect = (effect or unseen) / len(group)
            weight.alone = float(base + (alone / len(group)) ** power)
    return lambda effect: float(base + effect**power)
