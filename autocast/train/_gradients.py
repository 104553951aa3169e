"""What happens to gradients on their way to an update: checks, the sum over replicas, clipping."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.gradients import key_of, variables_in
from autocast._autodiff.sums import accumulator_of
from autocast._context import errstate
from autocast._numerics.dispatch.fusing import fused
from autocast._numerics.dispatch.operands import dtype_of, is_float
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.formats import FLOAT32, NDArray, is_floating
from autocast._variables.scope import CASTING_OFF
from autocast._variables.sparse import IndexedSlices, distinct_rows
from autocast._variables.values import operand
from autocast._variables.variable import Reference, Variable
from autocast.distribute._collectives import describe
from autocast.distribute._group import ReplicaGroup
from autocast.layers._precision import widened

# A checked gradient is float32 or wider. If it is sparse, no row appears in it twice.
Gradient = NDArray | IndexedSlices
Pairs = list[tuple[Any, Variable]]


def values_in(gradient: Gradient) -> NDArray:
    return gradient.values if isinstance(gradient, IndexedSlices) else gradient


def changed(gradient: Any, change: Callable[[NDArray], NDArray]) -> Any:
    if isinstance(gradient, IndexedSlices):
        return dataclasses.replace(gradient, values=change(gradient.values))
    return None if gradient is None else change(gradient)


def is_finite(gradient: Any) -> bool:
    return gradient is None or bool(np.isfinite(values_in(gradient)).all())


def divided(gradients: Any, scale: float) -> Any:
    """Return a nest of gradients divided by a loss scale, in float32 or wider."""
    divisor = np.float32(scale)

    def divide(x: Any) -> Any:
        is_single = is_float(x) and dtype_of(x).itemsize <= 4
        parts = is_single and fused("the step", lambda x: [x / divisor], [x], [FLOAT32])
        return parts[0] if parts else widened(x) / divisor

    with CASTING_OFF, errstate(all="ignore"):
        return _nest.map_leaves(lambda gradient: changed(gradient, divide), gradients)


def evaluated(
    formula: Callable[..., Any], operands: list[Any], results: int, fuses: bool
) -> list[NDArray]:
    """Return the `results` of a formula, in float32 unless the first operand is wider."""
    dtype = accumulator_of(operands[0].dtype)
    fuses = fuses and dtype == FLOAT32
    found = fused("the step", formula, operands, [dtype] * results) if fuses else None
    # The results are rounded because a setting that is a float64 scalar would widen them.
    return found or [round_to(x, dtype, "the step") for x in formula(*map(widen, operands))]


def _checked(gradient: Any, variable: Variable) -> Gradient | None:
    if gradient is None:
        return None
    if not is_floating(variable.dtype):
        raise TypeError(f"cannot train {variable.name!r}, which is {variable.dtype}: leave it out")
    if not variable.trainable:
        return None
    with CASTING_OFF, errstate(over="ignore"):  # An overflow shows as a skipped step.
        gradient = changed(gradient, lambda x: operand(x, dtype_of(variable), variable.name))
    if isinstance(gradient, IndexedSlices) and gradient.dense_shape in (None, variable.shape):
        return IndexedSlices(*distinct_rows(gradient, variable.shape), variable.shape)
    if gradient.shape != variable.shape:
        raise ValueError(
            f"got a gradient of shape {gradient.shape} for variable {variable.name!r} of shape "
            f"{variable.shape}: pass them in the same order"
        )
    return gradient  # type: ignore[no-any-return]


def by_path(nest: Any) -> dict[str, Variable]:
    """Return the variables of a nest by their dotted paths."""
    variables_in(nest)
    found: dict[str, Variable] = {}
    for path, leaf in _nest.leaves_with_paths(nest):
        if isinstance(leaf, Variable) and found.setdefault(path, leaf) is not leaf:
            raise ValueError(f"two variables have the dotted path {path!r}: rename one of them")
    return found


def matched(gradients: Any, variables: Any) -> Pairs:
    """Return each variable of a nest with the gradient that has its path in another."""
    named, found = by_path(variables), dict(_nest.leaves_with_paths(gradients))
    faults = [f"{path!r} has no gradient" for path in named if path not in found]
    faults += [f"{k!r} has no variable" for k, g in found.items() if not (g is None or k in named)]
    if faults:
        raise ValueError(
            f"the gradients' paths differ from the variables' ({faults[0]}): pass nests of one "
            "form, with None for a variable that is to stay as it is"
        )
    return [(found[path], variable) for path, variable in named.items()]


def checked_pairs(grads_and_vars: Any) -> Pairs:
    """Return each variable once, with its gradient in float32 or wider."""
    found: dict[Reference, tuple[Any, Variable]] = {}
    for pair in grads_and_vars:
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Variable)
        ):
            raise TypeError(
                f"expected pairs of a gradient and a variable, got {pair!r:.80}: pass "
                "the nest of gradients and the nest of variables as two arguments"
            )
        gradient, variable = _checked(*pair), pair[1]
        first = found.get(key_of(variable), (None,))[0]
        if first is None:
            found[key_of(variable)] = gradient, variable
        elif gradient is not None and not np.array_equal(first, gradient, equal_nan=True):
            raise ValueError(
                f"got variable {variable.name!r} twice, with different gradients: pass it once, "
                "with their sum"
            )
    return list(found.values())


def summed(group: ReplicaGroup, shares: Sequence[Pairs], settings: str) -> Pairs:
    """Return the sums over all replicas, given the pairs of those in this process.

    A gradient may be missing, or sparse, on some replicas alone. All must have the same `settings`.
    """
    collectives, label = group.collectives, "apply_gradients"
    variables = [variable for _, variable in shares[0]]
    if len({tuple(key_of(variable) for _, variable in share) for share in shares}) > 1:
        raise ValueError("the replicas gave apply_gradients different variables: give each all")
    gradients = [[gradient for gradient, _ in share] for share in shares]
    signatures = [[settings, *(describe(variable) for variable in variables)]] * len(shares)
    counts = [
        [np.array([[isinstance(g, cls) for g in own] for cls in (np.ndarray, IndexedSlices)], int)]
        for own in gradients
    ]
    ((dense, sparse),) = collectives.sum(label, signatures, counts, False)

    def filled(gradient: Any, variable: Variable) -> NDArray:
        dtype = accumulator_of(variable.dtype)
        return np.zeros(variable.shape, dtype) if gradient is None else np.asarray(gradient)

    chosen = np.flatnonzero(dense).tolist()
    arrays = [[filled(own[i], variables[i]) for i in chosen] for own in gradients]
    sums = collectives.sum(label, signatures, arrays, False, group.wire_dtype)
    totals: dict[int, Any] = dict(zip(chosen, sums, strict=True))
    if chosen := np.flatnonzero(sparse * (dense == 0)).tolist():
        rows = collectives.gather(
            label, signatures, [[own[i] for i in chosen] for own in gradients]
        )
        for i, *parts in zip(chosen, *rows, strict=True):
            pieces = [(part.values, part.indices) for part in parts if part is not None]
            values, indices = map(np.concatenate, zip(*pieces, strict=True))
            totals[i] = _checked(IndexedSlices(values, indices), variables[i])
    return [(totals.get(i), variable) for i, variable in enumerate(variables)]


def norm(gradient: Gradient) -> float:
    values = values_in(gradient).reshape(-1)
    return math.sqrt(np.einsum("i,i", values, values, dtype=np.float64, casting="same_kind"))


def within_norm(gradients: list[Gradient], limit: float) -> list[Gradient]:
    """Return the gradients scaled so that their joint norm is at most `limit`."""
    total = math.hypot(*sorted(map(norm, gradients)))  # Their order must not change its last bit.
    if total <= limit:
        return gradients
    return [changed(gradient, lambda x: x * (limit / total)) for gradient in gradients]
