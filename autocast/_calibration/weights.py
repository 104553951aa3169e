"""The variables of a nest as `calibrate` deals with them, and the nest of their results."""

import dataclasses
import glob
from collections.abc import Mapping
from typing import Any

import numpy as np

from autocast import _nest
from autocast._calibration.fitting import Candidate, unrounded
from autocast._calibration.statistics import Survey
from autocast._numerics.dispatch.operands import as_plain, is_float
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.formats import NDArray, is_floating
from autocast._variables import ties
from autocast._variables.variable import Reference, Variable
from autocast._variables.wrapper import unwrap


@dataclasses.dataclass(eq=False)
class Weight:
    """A float variable, however many names it has."""

    key: Reference
    names: list[str]
    master: NDArray
    survey: Survey
    candidates: list[Candidate]
    # This is its probe's effect on the output. With the default, it gets only bits that are spare.
    effect: float = 1e-30
    alone: float | None = None  # the output's error with only this in its probe's format

    @property
    def probe(self) -> Candidate:
        """The candidate whose effect is measured. Those of the others are in step with it."""
        lossy = [x for x in self.candidates if x.cost > 0] or self.candidates
        return next((x for x in lossy if x.format == "iq4_nl"), lossy[0])

    def effects(self) -> NDArray:
        costs = np.array([x.cost for x in self.candidates])
        return np.asarray(costs / (self.probe.cost or 1) * self.effect)


def _key_of(leaf: Any) -> Reference | None:
    source = ties.source_of(leaf)
    is_weight = isinstance(source, Variable) and is_floating(source.dtype)
    return unwrap(source).ref() if is_weight else None


def weights_in(nest: Any) -> list[Weight]:
    found: dict[Reference, Weight] = {}
    for path, leaf in _nest.flat_dict(nest).items():
        if (key := _key_of(leaf)) is None:
            continue
        if key not in found:
            master = as_plain(key.deref()._master().read(None))
            found[key] = Weight(key, [], master, Survey(master.shape), [unrounded(master)])
        found[key].names.append(path or key.deref().name)
    if not any(x.master.size for x in found.values()):
        kinds = sorted({type(x).__name__ for x in _nest.leaves(nest)})
        raise ValueError(
            f"the function can use no variable of a nest of {', '.join(kinds) or 'nothing'}: have "
            "it read what as_variables(weights) or wrap_weights(model) returns, and pass that"
        )
    return [*found.values()]


def constants_in(nest: Any) -> tuple[int, int]:
    """Return the count and the bytes of the floats that are no variables, and stay as they are."""
    arrays = [x for x in _nest.leaves(nest) if type(x) is QuantizedArray or is_float(x)]
    distinct = {id(x): x for x in arrays if hasattr(x, "nbytes") and _key_of(x) is None}.values()
    return sum(x.size for x in distinct), sum(x.nbytes for x in distinct)


def nest_with(nest: Any, chosen: Mapping[Weight, Candidate]) -> Any:
    values = {weight.key: candidate.values() for weight, candidate in chosen.items()}

    def result_for(leaf: Any) -> Any:
        if (key := _key_of(leaf)) is not None:
            return ties.viewed_as(leaf, values[key])
        return leaf.numpy() if isinstance(ties.source_of(leaf), Variable) else leaf

    return _nest.map_leaves(result_for, nest)


def formats_of(chosen: Mapping[Weight, Candidate]) -> dict[str, str]:
    """Name each weight as a scope knows it, unless those names do not tell them apart."""
    own = [weight.key.deref().name for weight in chosen]
    are_distinct = len({*own}) == len(own)
    return {
        glob.escape(name): candidate.format
        for (weight, candidate), known in zip(chosen.items(), own, strict=True)
        for name in ([known] if are_distinct and known not in weight.names else weight.names)
    }
