"""Calls the audited function under an observer, and puts back what the call changes."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

import numpy as np

from autocast import _nest
from autocast._audit import decorating, outputs, randomness, reach
from autocast._audit.observing import Observer
from autocast._audit.replacements import Replacements
from autocast._audit.sites import Site, is_users
from autocast._context import OBSERVER, errstate, setting
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import is_float
from autocast._numerics.formats.weights import Weights
from autocast._variables.scope import enable_auto_cast_variables
from autocast._variables.undoing import writes_undone


@dataclasses.dataclass(frozen=True)
class Program:
    """``fn(*args)``, as it is written or with some advice followed."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    caller: Site
    casts_inputs: bool
    weights: Weights | None
    in_full_precision: Collection[CodeType] = ()
    cast_back: bool = True

    @property
    def start(self) -> Site:
        """The line for a finding that no operation can be blamed for."""
        code = getattr(inspect.unwrap(self.fn), "__code__", None)
        if code is None or not is_users(code.co_filename):
            return self.caller
        return Site(code.co_filename, code.co_firstlineno)

    def _argument(self, x: Any, observer: Observer) -> Any:
        if self.casts_inputs and is_float(x) and not isinstance(x, float):
            return cast(x, observer.scope_dtype)
        return x.copy() if isinstance(x, np.ndarray) else x

    def run(self, observer: Observer) -> outputs.Output:
        weights = None if self.weights is None else self.weights.given
        with (
            writes_undone(),
            errstate(all="log", under="ignore", call=observer),
            enable_auto_cast_variables(observer.scope_dtype, weights=weights),
            contextlib.ExitStack() as undo,
        ):
            with setting(OBSERVER, observer):
                copies = _nest.substitute(lambda x: self._argument(x, observer), self.args)
            call = [self.fn, *copies]  # This is a list, so that a function in it can be replaced.
            places = reach.places_from(call, self.args)
            undo.enter_context(randomness.draws_undone(place.value for place in places))
            undo.callback((replacements := Replacements(places)).undo)
            if codes := self.in_full_precision:
                undo.enter_context(decorating.decorated(places, codes, self.cast_back, observer))
            observer.begin(places, replacements, self.args)
            result = None
            try:
                with setting(OBSERVER, observer):
                    result = call[0](*call[1:])
            finally:
                observer.end(result, self.start)
            if inspect.isgenerator(result) or inspect.iscoroutine(result):
                result.close()
                raise TypeError(f"{self.fn!r:.60} did not run: audit a function that does the work")
            with errstate(all="ignore"):
                return outputs.output_of(result)

    def try_run(self, observer: Observer) -> outputs.Output | None:
        """Return None if it raises, as a program may when the audit has changed it."""
        try:
            return self.run(observer)
        except Exception:
            return None
