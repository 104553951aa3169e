"""Derivatives that follow from a formula, which is traced in float32 during the backward pass.

Only the operands are kept, in their own dtypes, and their gradients are rounded once.
"""

import functools
from typing import Any

from autocast import _nest
from autocast._autodiff.recording import Pairs, apply_rule, keep, shared, wide
from autocast._autodiff.tape import Tape
from autocast._autodiff.traced import Traced, is_live, live_in, values_of
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.dispatch.quantized import dequantized
from autocast._numerics.dispatch.value import Function, read_variable
from autocast._numerics.formats import NDArray


def _by_formula(formula: Function, /, *args: Any, **kwargs: Any) -> Pairs:
    operands = _nest.leaves([args, kwargs])
    traced = [i for i, operand in enumerate(operands) if is_live(operand)]
    kept = _nest.map_leaves(keep, [args, kwargs])

    def pullback(g: NDArray) -> list[Any]:
        tape = Tape()
        leaves = [wide(g, x)[1] if is_float(x) else x for x in map(dequantized, _nest.leaves(kept))]
        nodes = [tape.add([]) for _ in traced]
        for i, node in zip(traced, nodes, strict=True):
            leaves[i] = Traced(leaves[i], tape, node)
        remaining = iter(leaves)
        args, kwargs = _nest.map_leaves(lambda _: next(remaining), kept)
        result = formula(*args, **kwargs)
        seeds = [(result._node, wide(g)[0].reshape(result.shape))] if is_live(result) else []
        return [total.dense() for total in tape.backward(seeds, nodes)]

    return shared([operands[i] for i in traced], pullback)


def as_one_step(function: Function, formula: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Return ``function(*args, **kwargs)``, with the derivative of `formula`."""
    args, kwargs = _nest.substitute(read_variable, (args, kwargs))
    if not live_in(args, kwargs):
        return function(*values_of(args), **values_of(kwargs))
    return apply_rule(functools.partial(_by_formula, formula), function, *args, **kwargs)
