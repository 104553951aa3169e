"""Watches a narrow run for values that leave the range, and for what stays wide."""

import dataclasses
import math
import re
from types import CodeType
from typing import Any

import numpy as np

from autocast import _nest
from autocast._audit import measures
from autocast._audit.findings import DIVISION, FindingKind, Key, Ledger
from autocast._audit.histograms import Histograms
from autocast._audit.observing import Observer, Run, Step, Underway
from autocast._audit.replacements import Replacements
from autocast._audit.sites import Site, users_calls
from autocast._audit.wide import WideArrays
from autocast._context import OBSERVER, SCOPE, errstate
from autocast._numerics.dispatch.array import Array
from autocast._numerics.dispatch.operands import as_plain, dtype_of, is_narrow
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import FLOAT32, FORMATS, NARROW, BlockFormat, DType, Format, NDArray
from autocast._numerics.kernels.conversion import convert
from autocast._objects import Place
from autocast._variables.wrapper import AutoCastVariable, unwrap

_HARMFUL_ERROR = 0.03  # Losing this share of an array's norm below the normal range is harmful.
_HARMFUL_SHARE = 0.5  # So is turning this share of a product's values to zero.
_PRODUCTS = ("multiply", "square", "power")
_EXACT_NEAR_ZERO = ("add", "subtract", "maximum", "minimum")
_COUNTED = 1 << 11  # values of a result that is in range, for the plot
_MASK_CONSTANT = -0.99e5  # Values at or below this may be a mask's.


@dataclasses.dataclass(frozen=True)
class VariableReport:
    """A variable's range, and the relative error of rounding it to the audit's dtype.

    If the audit's `weights` give it a `format`, that is what it is rounded to.
    """

    name: str
    shape: tuple[int, ...]
    min: float
    max: float
    rounding_error: float
    format: str | None = None


def _overflowing(wide: NDArray, dtype: DType) -> NDArray:
    """Return the finite values that `dtype` cannot hold."""
    return np.extract(np.isfinite(wide) & ~np.isfinite(widen(convert(wide, dtype)[0])), wide)


@errstate(all="ignore")
def _unobserved(operation: Operation) -> Any:
    token = OBSERVER.set(None)  # `setting` would cost as much as a small operation does.
    try:
        return operation.call()
    finally:
        OBSERVER.reset(token)


def _is_weight(variable: Any) -> bool:
    is_learned = variable.trainable or isinstance(variable, AutoCastVariable)
    return is_learned and dtype_of(variable).type in FORMATS


class Watcher(Observer):
    """Watches a run in a narrow dtype, and keeps a ledger of what goes wrong in it."""

    def __init__(self, reference: Observer, dtype: DType, loss_scale: float = 1) -> None:
        super().__init__(reference.caller, dtype, loss_scale)
        self.reference, self.ledger, self.wide = reference, Ledger(), WideArrays()
        self.variables: dict[Any, VariableReport] = {}
        self.held: dict[Any, Site] = {}  # the first read of each variable in a block format
        self.histograms = Histograms()
        self.calls: dict[Site, tuple[CodeType, ...]] = {}  # the functions around each line
        self.products: set[Site] = set()  # the lines that have one
        self.last_site: Site | None = None  # This line was the last to do narrow work.
        self._eventful: set[Step] = set()
        self._reads: set[tuple[Any, bool, Format | None]] = set()
        self._replacements = Replacements([])
        self._narrow_gradients: set[Step] = set()

    def site(self) -> Site:
        if (site := super().site()) not in self.calls:
            self.calls[site] = users_calls()
        return site

    def begin(self, places: list[Place], replacements: Replacements, arguments: Any) -> None:
        self._replacements = replacements
        self.wide.note_held(places, arguments)

    def end(self, result: Any, start: Site) -> None:
        self._replacements.report(self.ledger, start, self.held)
        self.wide.note_used(_nest.leaves(result), "the result", start)

    def enter(
        self, kind: FindingKind, name: str, count: Any, detail: str = "", harmless: bool = False
    ) -> None:
        backward = self._thread.backward
        name = f"gradient of {backward[1]}" if backward else name
        key = Key(kind, self.site(), bool(backward))
        self.ledger.enter(key, name, int(count), detail, harmless)

    # Errors of arithmetic, on any arrays

    def write(self, message: str) -> None:
        if self._thread.underway is not None:
            self._thread.underway.errors.append(message)
        elif match := re.search(r"(\w+)[a-z ]* encountered in (.*)", message):
            self._error(match[1], match[2].strip(), 1)

    def _error(self, error: str, name: str, count: Any) -> None:
        is_in_both = (error, self.site()) in self.reference.errors
        if error == "divide" and (is_in_both or np.geterr()["divide"] == "ignore"):
            return  # This is the logarithm of a mask, or the like.
        if error != "overflow" and not is_in_both:
            for kind in ("overflow", "underflow")[error == "divide" :]:
                self.ledger.blame(kind)
        detail = DIVISION if error == "divide" else ""
        if is_in_both:
            detail = "It also happens with float32 inputs, so look at the code's own dtypes first."
        self.enter("nan" if error == "invalid" else "overflow", name, count, detail)

    # Operations on narrow values

    def operation(self, operation: Operation, run: Run) -> Any:
        thread = self._thread
        if thread.underway is not None:
            return run(operation)
        underway = thread.underway = Underway(operation, self.site())
        try:
            if (results := self._if_in_range(operation)) is None:
                results = run(operation)
        finally:
            thread.underway = None
        for message in () if underway.was_rounded else underway.errors:
            self.write(message)
        if not thread.backward and SCOPE.get().narrow:
            self._check_width(operation, results, underway.site)
        return results

    def _if_in_range(self, operation: Operation) -> Any:
        """Return a ufunc's result from the fast path, if it shows that nothing left the range.

        Most do. Any other is computed again on the general path, where it is seen before rounding.
        """
        is_plain_call = operation.function is operation.ufunc and not operation.kwargs
        step = (site := self.site()), operation.name
        if not is_plain_call or self._thread.backward or step in self._eventful:
            return None
        result = _unobserved(operation)
        # Near zero, a sum of narrow values is exact, and so is a choice among them.
        is_exact = operation.name in _EXACT_NEAR_ZERO and all(
            type(x) is Array or (type(x) in (int, float) and x == 0) for x in operation.args
        )
        values = widen(as_plain(result)) if type(result) is Array else None
        if values is None or not measures.is_in_range(values, dtype_of(result), is_exact):
            self._eventful.add(step)  # Otherwise it would be computed twice each time.
            return None
        self._note_work(site)
        self.histograms.add("activations", measures.sample(values, _COUNTED), values.size)
        return result

    def _note_work(self, site: Site) -> None:
        self.last_site = site
        self._replacements.note_work(site)

    def _check_width(self, operation: Operation, results: Any, site: Site) -> None:
        is_asked = operation.kwargs.get("dtype") is not None or "out" in operation.kwargs
        if is_product := operation.is_product():
            self.products.add(site)
        if is_product and not is_asked and hasattr(results, "dtype") and not is_narrow(results):
            detail = f"The product runs in {results.dtype}, which its operands promote to."
            self.enter("promotion", operation.name, results.size, detail)
        if site.layer is None:  # A layer is wide only where it means to be.
            if plain := [x for x in operation.args if type(x) is not Array]:
                self.wide.note_used(_nest.leaves(plain), f"an operand of {operation.name}", site)
            if not (is_asked or type(results) is Array or operation.name == "astype"):
                self.wide.note_used([results], f"the result of {operation.name}", site)

    def rounded(self, wide: NDArray, narrow: NDArray, overflowed: bool, name: str) -> None:
        underway, backward = self._thread.underway, self._thread.backward
        if underway is not None:
            name, underway.was_rounded = underway.operation.name, True
        if backward:
            self._narrow_gradients.add(backward)
        self._note_work(self.site())
        wide = widen(as_plain(wide))
        if not np.isfinite(wide).all():
            self._check_not_finite(wide, narrow.dtype, name)
        with errstate(all="ignore"):
            self._check_range(
                wide, narrow.dtype, overflowed, name, "gradients" if backward else "activations"
            )

    def _check_not_finite(self, wide: NDArray, dtype: DType, name: str) -> None:
        operands = self._thread.underway.values() if self._thread.underway else [wide]
        nans, infinities = np.isnan(wide).sum(), np.isinf(wide).sum()
        if nans and not any(np.isnan(x).any() for x in operands):
            self._error("invalid", name, nans)
        if infinities and all(np.isfinite(x).all() for x in operands):
            divides = any("divide" in x.split()[:2] for x in self._thread.underway.errors)  # type: ignore[union-attr]
            is_quiet = np.geterr()["divide"] == "ignore" and any((x == 0).any() for x in operands)
            self._error("divide" if divides or is_quiet else "overflow", name, infinities)
        elif infinities and not FORMATS[dtype.type].has_infinity:
            self.enter("nan", name, infinities, f"{dtype} has no infinity: use a finite value.")

    def _check_range(
        self, wide: NDArray, dtype: DType, overflowed: bool, name: str, kind: str
    ) -> None:
        values, format = measures.sample(wide), FORMATS[dtype.type]
        magnitudes = np.abs(values)
        held = np.where(magnitudes <= format.max, values, 0) if overflowed else values
        self.histograms.add(kind, held, wide.size)
        # The flag is also set by an infinity that becomes NaN, which has been entered as such.
        if overflowed and (lost := _overflowing(wide, dtype)).size:
            self.histograms.add(kind, lost, lost.size)  # All are counted, however few they are.
            low, high = float(lost.min()), float(lost.max())
            is_constant = high >= low >= 1.01 * high and (lost.size < wide.size or not wide.ndim)
            is_mask = is_constant and (
                high <= _MASK_CONSTANT or name in ("add", "subtract", "where")
            )
            # Masks overflow on purpose, and so does the `exp` of a sigmoid.
            is_usual = (is_mask or name == "exp") and format.has_infinity
            detail = (
                f"Values reach {max(low, high, key=abs):.5g} or beyond, and {dtype} ends at "
                f"{format.max:g}."
            )
            self.enter("overflow", name, lost.size, detail, is_usual and kind == "activations")
        if not ((magnitudes < 2.0**format.min_exponent) & (magnitudes > 0)).any():
            return
        loss = measures.Underflow.of(values, convert(values, dtype)[0])
        if self._is_harmful(loss, name) and values.size < wide.size:
            loss = measures.Underflow.of(wide, convert(wide, dtype)[0])
        harmful = self._is_harmful(loss, name)
        if harmful or (loss.vanished and kind == "activations"):
            detail = f"{dtype} has nothing between 0 and {2.0**format.quantum_exponent:.2g}."
            self.enter("underflow", name, loss.vanished or loss.blurred, detail, not harmful)

    def _is_harmful(self, loss: measures.Underflow, name: str) -> bool:
        if name == "mean":  # A mean is tiny only if its values cancel, or were tiny before.
            return False
        is_product = name in _PRODUCTS and not self._thread.backward
        return loss.error > _HARMFUL_ERROR or (is_product and loss.share >= _HARMFUL_SHARE)

    def read(self, variable: Any, value: Any) -> None:
        self._replacements.note_work(site := self.site(), variable)
        dtype, read_as = self.scope_dtype, variable._reads_as if value is None else dtype_of(value)
        key, format = unwrap(variable).ref(), variable._read_format()
        is_cast = read_as == dtype and format is None
        if (key, is_cast, format) in self._reads or not (format or _is_weight(variable)):
            return
        self._reads.add((key, is_cast, format))
        master = widen(as_plain(variable._master().read(None)))
        is_plain = variable._reads_as.type not in NARROW and SCOPE.get().narrow
        if is_plain and site.layer is None and format is None:
            self.wide.note_used([master], variable.name, site)
        with errstate(all="ignore"):
            ends = np.array([master.min(), master.max()] if master.size else [0.0, 0.0])
            overflows = convert(ends if np.isfinite(ends).all() else master, dtype)[1]
            if type(format) is BlockFormat:
                error, self.last_site = measures.quantization_error(master, format), site
                self.held.setdefault(key, site)
            elif overflows and format is None:
                error = math.inf
            else:
                error = measures.rounding_error(
                    measures.sample(master), FLOAT32 if format else dtype
                )
            if format is not None or key not in self.variables:  # full_precision has no formats.
                low, high = map(float, ends)
                self.variables[key] = VariableReport(
                    variable.name, variable.shape, low, high, error, format and format.name
                )
            if is_cast:
                self.last_site = site
                name = f"read of {variable.name!r}"
                self._check_range(master, dtype, overflows, name, "variables")

    def loss_scale(self) -> float | None:
        """Return the power of two that takes the largest narrow gradient near the format's top."""
        steps, runs = (None, *self._narrow_gradients), (self, self.reference)
        largest = max(run.largest_gradients.get(step, 0) for run in runs for step in steps)
        if not largest:
            return None
        room = FORMATS[self.scope_dtype.type].max / largest
        return 2.0 ** min(math.floor(math.log2(room)) - 2, 100)
