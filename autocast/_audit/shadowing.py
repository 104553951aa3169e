"""The observer of a run in which each operation is also done on its operands' shadows."""

import dataclasses
import math
from collections.abc import Collection
from types import CodeType
from typing import Any

import numpy as np

from autocast import _nest
from autocast._audit import measures, outputs
from autocast._audit.observing import Observer, Run
from autocast._audit.shadows import Shadow, Shadows, owner_of
from autocast._audit.sites import Site, users_calls
from autocast._context import OBSERVER, errstate, setting
from autocast._numerics.dispatch.array import Array
from autocast._numerics.dispatch.function_table import Kind
from autocast._numerics.dispatch.operands import as_plain, is_float, is_narrow
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.quantized import dequantized
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import FLOAT32, NARROW, DType, Format, NDArray
from autocast._numerics.kernels.conversion import convert

_WITHOUT_ARITHMETIC = (Kind.LIKE, Kind.SHAPE, Kind.SAVE, Kind.FORMAT)


@dataclasses.dataclass
class Suspect:
    """A line on which the error grows. The fields after the first two describe its worst step."""

    site: Site
    growth: float = 0.0  # The square of the error grows by this much, over all the line's steps.
    steps: int = 0
    step_growth: float = 0.0
    operation: str = ""
    count: int = 0
    error_before: float = 0.0
    error_after: float = 0.0
    largest_error: float = 0.0  # after any step
    is_discrete: bool = False
    product: Site | None = None
    calls: tuple[CodeType, ...] = ()


def _error(found: Any, exact: Any) -> float:
    """Return an error of at most 1, or infinity if rounding has left the finite numbers."""
    found, exact = widen(as_plain(found)), np.asarray(exact)
    if not (is_float(found) and is_float(exact)):
        return 0.0 if found.dtype.kind in "cO" else measures.share_that_differs(found, exact)
    if found.shape != exact.shape:
        return 1.0
    if not np.isfinite(found).all() and (np.isfinite(exact) & ~np.isfinite(found)).any():
        return math.inf
    return min(measures.row_error(found, exact), 1.0)


def _is_narrow_dtype(x: Any) -> bool:
    if isinstance(x, np.dtype):
        return x.type in NARROW
    return type(x) is Format or (isinstance(x, type) and x in NARROW)


def _are_views(results: Any, operands: list[Any]) -> bool:
    owners = {id(owner_of(as_plain(x))) for x in operands if type(x) is Array}
    parts = _nest.leaves(results)
    return all(type(x) is Array and id(owner_of(as_plain(x))) in owners for x in parts)


class Shadower(Observer):
    """Measures on which lines the narrow values move away from their shadows.

    On the `healed` lines, each result is replaced by its shadow, rounded once. If the output is
    then right, its error did come through those lines.
    """

    def __init__(self, caller: Site, dtype: DType, healed: Collection[Site] = ()) -> None:
        super().__init__(caller, dtype)
        self._healed, self._shadows = healed, Shadows(self._note_release)
        self.suspects: dict[Site, Suspect] = {}
        # These values were never read by an operation, so they went where nothing is seen.
        self.departures: dict[Site | None, Suspect] = {}
        self._has_begun = False

    def begin(self, *_: Any) -> None:
        self._has_begun = True

    def end(self, result: Any, start: Site) -> None:
        for shadow in self._sources([*outputs.arrays_in(result), *_nest.leaves(result)]):
            shadow.is_used = True
        self._shadows.release_all()

    def _note_release(self, shadow: Shadow) -> None:
        known = self.departures.get(shadow.site)
        # An infinite error is an overflow, which is the ledger's to judge.
        if not shadow.is_used and (known.error_after if known else 0) < shadow.error < math.inf:
            self.departures[shadow.site] = Suspect(
                shadow.site or self.caller,
                operation=shadow.operation,
                count=shadow.values.size,
                error_after=shadow.error,
                product=shadow.product,
            )

    def _record(self, narrow: NDArray, exact: Any, name: str) -> Shadow | None:
        """Make `exact` the shadow of an array that has just been computed."""
        if np.shape(exact) != narrow.shape or (shadow := self._shadows.add(narrow)) is None:
            return None
        self._shadows.values_of(narrow)[...] = exact
        shadow.site, shadow.operation = self.site() if self._has_begun else None, name
        return shadow

    def rounded(self, wide: NDArray, narrow: NDArray, overflowed: bool, name: str) -> None:
        if not self._thread.backward:
            with errstate(all="ignore"):
                exact = self._shadow_of(wide)
                for source in self._sources([wide]):
                    source.is_used = True
                if shadow := self._record(narrow, exact, name):
                    shadow.error = _error(narrow, exact)

    def read(self, variable: Any, value: Any) -> None:
        if is_narrow(value) and self._shadows.get(narrow := as_plain(value)) is None:
            master = widen(as_plain(variable._master().read(None)))
            with errstate(all="ignore"):
                if shadow := self._record(narrow, master, f"read of {variable.name!r}"):
                    shadow.error = _error(measures.sample(narrow), measures.sample(master))

    def _shadow_of(self, x: Any) -> Any:
        if is_narrow(x):
            return self._shadows.values_of(as_plain(x))
        if shadow := self._shadows.of_scalar(x):
            return shadow.values[()]
        return FLOAT32 if _is_narrow_dtype(x) else dequantized(x)

    def _sources(self, values: list[Any]) -> list[Shadow]:
        shadows = self._shadows
        found = (shadows.get(as_plain(x)) if is_narrow(x) else shadows.of_scalar(x) for x in values)
        return [shadow for shadow in found if shadow is not None]

    def _on_shadows(self, operation: Operation) -> list[Any]:
        """Return the operation's results on shadows, or what it writes to."""
        targets, stand_ins = operation.targets(), {}
        for x in targets:
            if is_narrow(x):
                self._shadows.add(as_plain(x))
            stand_ins[id(x)] = self._shadow_of(x) if is_narrow(x) else np.copy(x)
        results = operation.replaced(
            lambda x: stand_ins[id(x)] if id(x) in stand_ins else self._shadow_of(x)
        ).call()
        return [stand_ins[id(x)] for x in targets] or [*map(widen, _nest.leaves(results))]

    def operation(self, operation: Operation, run: Run) -> Any:
        leaves = operation.leaves()
        calls_back = any(callable(x) and not isinstance(x, type | Format) for x in leaves)
        if self._thread.backward or operation.kind in _WITHOUT_ARITHMETIC or calls_back:
            return run(operation)
        with setting(OBSERVER, None), errstate(all="ignore"):
            before = max(map(self._error_of, leaves))
            results = run(operation) if operation.kind is Kind.MOVE else None
            if _are_views(results, leaves):
                return results
            try:
                exact = self._on_shadows(operation)
            except (ArithmeticError, ValueError, TypeError, LookupError):
                exact = []  # If the call itself is at fault, the real one raises too.
            results = results if operation.kind is Kind.MOVE else run(operation)
            found = operation.targets() or _nest.leaves(results)
            if len(found) != len(exact):
                return results
            healed = {}
            for x, shadow in zip(found, exact, strict=True):
                if isinstance(x, np.ndarray | np.generic):
                    healed[id(x)] = self._compare(operation, before, x, shadow)
        return _nest.substitute(lambda x: healed.get(id(x), x), results)

    def _error_of(self, x: Any) -> float:
        if not (sources := self._sources([x])):
            return 0.0
        is_whole = x.size == sources[0].values.size
        return min(sources[0].error if is_whole else _error(x, self._shadow_of(x)), 1.0)

    def _compare(self, operation: Operation, before: float, result: Any, exact: Any) -> Any:
        """Note how far a result is from its shadow, and return what the program is to get."""
        site, name, sources = self.site(), operation.name, self._sources(operation.leaves())
        if site in self._healed and np.shape(exact) == result.shape:
            result = _healed(result, exact)
        error, products = _error(result, exact), (source.product for source in sources)
        product = site if operation.is_product() else next(filter(None, products), None)
        for source in sources:
            source.is_used |= operation.kind is not Kind.INSPECT or error > 0
        if type(result) is Array:
            if shadow := self._record(as_plain(result), exact, name):
                shadow.error = (
                    error if result.size == shadow.values.size else max(error, shadow.error)
                )
                shadow.product = product
        elif is_float(result):
            self._shadows.add_wide(result, Shadow(np.asarray(exact), error, site, name, product))
        # Squares let the small steps of a stalling sum add up, and not those of a sound line.
        if before < error < math.inf:
            suspect, growth = self.suspects.setdefault(site, Suspect(site)), error**2 - before**2
            suspect.growth, suspect.steps = suspect.growth + growth, suspect.steps + 1
            suspect.largest_error = max(suspect.largest_error, error)
            if growth > suspect.step_growth:
                suspect.step_growth, suspect.operation, suspect.count = growth, name, result.size
                suspect.error_before, suspect.error_after = before, error
                suspect.is_discrete, suspect.product = not is_float(result), product
                suspect.calls = users_calls()
        return result


def _healed(result: Any, exact: Any) -> Any:
    """Return `result` with the values of `exact`. It is changed in place, as it may be `out`."""
    if isinstance(result, np.generic):
        return type(result)(exact)
    if (array := as_plain(result)).flags.writeable:
        array[...] = convert(np.asarray(exact), array.dtype)[0] if is_narrow(array) else exact
    return result
