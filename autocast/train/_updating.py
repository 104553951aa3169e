"""One variable's part of a step: computed and checked first, and written only if all parts pass."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autocast._context import setting
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import dtype_of
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import NARROW, NDArray
from autocast._variables.sparse import IndexedSlices
from autocast._variables.undoing import undoer
from autocast._variables.variable import Variable
from autocast._variables.wrapper import is_plain
from autocast.distribute._strategy_variables import WRITES_IN_SYNC
from autocast.train._gradients import Gradient, changed, evaluated, is_finite, values_in

_HASHED = 1 << 10  # This many of a variable's new values go into the seed of its rounding.


class Proposal(NamedTuple):
    """`write` changes the `rows` of `variable`, or all if None. `state` is for its slots."""

    variable: Variable
    rows: NDArray | None
    write: Callable[[], Any]
    state: list[NDArray]
    is_finite: bool


def _stays_finite(old: Any, new: Any) -> bool:
    """Return whether all entries are finite that were. A mask may hold infinities."""
    return is_finite(new) or bool((np.isfinite(new) | ~np.isfinite(old)).all())


def _rounded(values: NDArray, variable: Variable, seeds: list[int] | None) -> Any:
    if seeds is None:
        return cast(values, variable.dtype)
    # Variables need different draws, but their order and their names may change between runs.
    key = zlib.crc32(np.asarray(values).flat[:_HASHED].tobytes())
    rng = np.random.default_rng([*seeds, key])
    return cast(values, variable.dtype, rounding="stochastic", rng=rng)


def propose(
    variable: Variable,
    gradient: Gradient,
    state: list[NDArray],
    formula: Callable[..., list[NDArray]],
    seeds: list[int] | None,
    fuses: bool,
) -> Proposal:
    """Compute ``descent, *state = formula(g, w, *state)``, and what ``w - descent`` is to be.

    With `seeds`, a narrow variable is rounded stochastically. If it `fuses`, the formula is made of
    ufuncs alone, and may be called on symbols in place of arrays.
    """
    rows = gradient.indices if isinstance(gradient, IndexedSlices) else None
    old = variable.read_value() if rows is None else variable[rows]
    is_narrow = dtype_of(variable).type in NARROW
    # A plain variable adopts its new values with no copy. Another kind may override `assign_sub`.
    subtracts = not is_narrow and not (is_plain(variable) and rows is None)

    def step(g: NDArray, w: NDArray, *state: NDArray) -> list[NDArray]:
        descent, *rest = formula(g, w, *state)
        return [descent if subtracts else w - descent, *rest]

    operands = [values_in(gradient), old, *state]
    result, *state = evaluated(step, operands, len(state) + 1, fuses)
    method: Callable[[Any], Any] = variable._replace
    if is_narrow:
        result = _rounded(result, variable, seeds)
        method = variable.assign if rows is None else variable.scatter_update
    elif subtracts:
        method = variable.assign_sub if rows is None else variable.scatter_sub
    finite = _stays_finite(old, old - result if subtracts else result) and all(
        map(is_finite, state)
    )
    write = functools.partial(method, changed(gradient, lambda _: result))
    return Proposal(variable, rows, write, state, finite)


def constrain(proposals: Sequence[Proposal], undo: contextlib.ExitStack) -> Variable | None:
    """Apply the variables' constraints, and return any variable whose result is not finite."""
    # A constraint may give each process a different result, so these writes are compared.
    with setting(WRITES_IN_SYNC, None):
        for variable, *_ in proposals:
            if variable.constraint is not None:
                old = variable.read_value()
                undo.callback(undoer(variable))
                variable.assign(variable.constraint(widen(variable.numpy())))
                if not _stays_finite(old, variable.read_value()):
                    return variable
    return None
