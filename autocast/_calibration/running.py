"""Calls the user's function with stand-ins for some of its variables, which stay as they are."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.threads import follow_work
from autocast._context import TRACER, setting
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.value import Value
from autocast._variables.scope import enable_auto_cast_variables
from autocast._variables.undoing import writes_undone
from autocast._variables.variable import Reference, Variable
from autocast._variables.wrapper import unwrap

# For some variables, what turns the value of a read into its stand-in.
StandIns = Mapping[Reference, Callable[[Any], Any]]


@dataclasses.dataclass
class _Substitution:
    """A tracer that takes no gradient. As one, it also reaches the threads that are given work."""

    stand_ins: StandIns
    is_open: bool = True

    def follows(self, variable: Variable) -> bool:
        return unwrap(variable).ref() in self.stand_ins

    def read(self, variable: Variable, value: Any) -> Any:
        stand_in = self.stand_ins.get(unwrap(variable).ref())
        return value if stand_in is None else stand_in(value)

    def stored(self, variable: Variable, value: Any) -> Any:
        return value._concrete() if isinstance(value, Value) else value

    def adopt(self, traced: Any) -> bool:
        return False


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _plain(leaf: Any) -> Any:
    return widen(as_plain(leaf)) if isinstance(leaf, Value) else leaf


def run(fn: Callable[[Any], Any], x: Any, stand_ins: StandIns) -> Any:
    """Return ``fn(x)`` in float32, with plain arrays for ours. It changes neither `x` nor them."""
    follow_work()
    substitution = _Substitution(stand_ins)
    try:
        with writes_undone(), enable_auto_cast_variables("float32"), setting(TRACER, substitution):
            output = fn(_nest.substitute(_copied, x))
            if inspect.isgenerator(output) or inspect.iscoroutine(output):
                output.close()
                raise TypeError(f"{fn!r:.60} did not run: pass a function that does the work")
            return _nest.substitute(_plain, output)
    finally:
        substitution.is_open = False


def reference(fn: Callable[[Any], Any], x: Any, counters: StandIns | None = None) -> Any:
    """Return the output on the masters, safe from a function that uses its buffers again."""
    return _nest.substitute(_copied, run(fn, x, counters or {}))
