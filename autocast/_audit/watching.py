"""The observers of an audit's two runs."""

import contextlib
import dataclasses
import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autocast import _nest
from autocast._audit import measures
from autocast._audit.findings import DIVISION, Key, Ledger
from autocast._audit.replacements import Replacements
from autocast._audit.sites import Site, users_line
from autocast._context import SCOPE
from autocast._numerics.dispatch.operands import is_float, is_narrow
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import FLOAT32, FORMATS, DType, NDArray
from autocast._numerics.kernels.conversion import convert
from autocast._variables.wrapper import AutoCastVariable, unwrap

_HARMFUL_ERROR = 0.03  # of an array's norm, lost below the normal range
_HARMFUL_SHARE = 0.5  # of a product's values, turned to zero
_PRODUCTS = ("multiply", "square", "power")
_MASK_CONSTANT = -0.99e5  # and below
_OPERATORS = {"mul": "multiply", "pow": "power", "sub": "subtract", "truediv": "divide"}
_EXEMPT_FROM_PROMOTION = ("astype", "float_power", "histogram")  # which exist to give wide results


@dataclasses.dataclass(frozen=True)
class VariableReport:
    """A variable's range, and the relative error of rounding it to the audit's dtype."""

    name: str
    shape: tuple[int, ...]
    min: float
    max: float
    rounding_error: float


@dataclasses.dataclass
class _Operation:
    name: str
    operands: Any
    was_rounded: bool = False
    errors: list[str] = dataclasses.field(default_factory=list)

    def values(self) -> list[NDArray]:
        floats = (x for x in _nest.leaves(self.operands) if is_float(x) or isinstance(x, float))
        return [widen(np.asarray(x)) for x in floats]


class _Place(threading.local):
    operation: _Operation | None = None
    layer: str | None = None
    backward: tuple[Site, str] | None = None  # the forward step whose gradient is being taken


class Reference:
    """Watches the run in float32, for gradients' sizes and for errors that it has too."""

    def __init__(self, caller: Site, dtype: DType = FLOAT32) -> None:
        self.dtype, self._caller, self._place = dtype, caller, _Place()
        self.errors: set[tuple[str, Site]] = set()
        self.largest_gradients: dict[tuple[Site, str] | None, float] = {}  # None: any narrow one
        self.has_widened = False

    def site(self) -> Site:
        if self._place.backward:
            return self._place.backward[0]
        return (users_line() or self._caller)._replace(layer=self._place.layer)

    def write(self, message: str) -> None:
        """Take what `np.errstate` logs, such as "Warning: overflow encountered in exp"."""
        self.errors.add((message.split()[1], self.site()))

    def operation(self, name: str, operands: Any, options: Any, run: Callable[[], Any]) -> Any:
        return run()

    def rounded(self, wide: NDArray, narrow: NDArray, overflowed: bool, name: str) -> None: ...
    def read(self, variable: Any) -> None: ...
    def widened(self, dtype: DType) -> None: ...

    @contextlib.contextmanager
    def within(self, layer: str | None) -> Iterator[None]:
        place, self.has_widened = self._place, True
        before = place.layer, place.backward
        place.layer = layer or place.layer
        try:
            yield
        finally:
            place.layer, place.backward = before

    def pullback(
        self, pullback: Callable[[Any], Any], name: str, size: int
    ) -> Callable[[Any], Any]:
        step = self._place.backward or (self.site(), _OPERATORS.get(name, name))

        def watched(gradient: Any) -> Any:
            self._place.backward = step  # and stays, while the result is rounded
            part = pullback(gradient)
            self._note_gradient(step, getattr(part, "values", part), size)
            if is_narrow(gradient):
                self._note_gradient(None, gradient, gradient.size)
            return part

        return watched

    def _note_gradient(self, step: tuple[Site, str] | None, values: Any, size: int) -> None:
        """Keep a bound on a step's gradients, once they are summed to `size` values."""
        if is_float(values) and values.size:
            largest = float(np.max(np.abs(widen(np.asarray(values)))))
            largest *= max(values.size / max(size, 1), 1)
            if self.largest_gradients.get(step, 0) < largest < math.inf:
                self.largest_gradients[step] = largest


class Watcher(Reference):
    """Watches the run in the narrow dtype."""

    def __init__(self, caller: Site, dtype: DType, reference: Reference) -> None:
        super().__init__(caller, dtype)
        self._reference, self.ledger = reference, Ledger()
        self.variables: dict[Any, VariableReport] = {}
        self._reads: set[tuple[Any, bool]] = set()
        kinds = ("variables", "activations", "gradients")
        self.histograms = {kind: np.zeros(len(measures.EXPONENTS)) for kind in kinds}
        self.last_site: Site | None = None  # of narrow work
        self.replacements = Replacements([])
        self._narrow_gradients: set[tuple[Site, str]] = set()

    def enter(
        self, kind: str, name: str, count: Any, detail: str = "", harmless: bool = False
    ) -> None:
        backward = self._place.backward
        name = f"gradient of {backward[1]}" if backward else name
        self.ledger.enter(
            Key(kind, self.site(), bool(backward)), name, int(count), detail, harmless
        )

    # Errors of arithmetic, on any arrays

    def write(self, message: str) -> None:
        if self._place.operation is not None:
            self._place.operation.errors.append(message)
        elif match := re.search(r"(\w+)[a-z ]* encountered in (.*)", message):
            self._error(match[1], match[2].strip(), 1)

    def _error(self, error: str, name: str, count: Any) -> None:
        is_in_both = (error, self.site()) in self._reference.errors
        if error == "divide" and (is_in_both or np.geterr()["divide"] == "ignore"):
            return  # the logarithm of a mask, or the like
        if error != "overflow" and not is_in_both:
            for kind in ("overflow", "underflow")[error == "divide" :]:
                self.ledger.blame(kind)
        detail = DIVISION if error == "divide" else ""
        if is_in_both:
            detail = "It also happens with float32 inputs, so look at the code's own dtypes first."
        self.enter("nan" if error == "invalid" else "overflow", name, count, detail)

    # Operations on narrow values

    def operation(self, name: str, operands: Any, options: Any, run: Callable[[], Any]) -> Any:
        if self._place.operation is not None:
            return run()
        operation = self._place.operation = _Operation(name, operands)
        try:
            results = run()
        finally:
            self._place.operation = None
        for message in () if operation.was_rounded else operation.errors:
            self.write(message)
        if options.get("dtype") is not None or options.get("out") is not None:
            self.has_widened = True
        elif not self._place.backward and not name.startswith(_EXEMPT_FROM_PROMOTION):
            # np.random converts an Array to float64, and goes on with that.
            for result in _nest.leaves(results) * any(map(is_narrow, _nest.leaves(operands))):
                self._check_promotion(name, result)
        return results

    def _check_promotion(self, name: str, result: Any) -> None:
        if not isinstance(result, np.ndarray | np.generic) or is_narrow(result):
            return
        is_wide = is_float(result) or result.dtype.kind == "c"
        if is_wide and (SCOPE.get().narrow or result.itemsize > 4):
            self.enter("promotion", name, result.size, f"The result is {result.dtype}.")

    def widened(self, dtype: DType) -> None:
        self.has_widened = True
        if dtype.itemsize > 4 and SCOPE.get().narrow and self._place.layer is None:
            self.enter("promotion", "astype", 1, f"The result is {dtype}.")

    def rounded(self, wide: NDArray, narrow: NDArray, overflowed: bool, name: str) -> None:
        operation, backward = self._place.operation, self._place.backward
        if operation is not None:
            name, operation.was_rounded = operation.name, True
        if backward:
            self._narrow_gradients.add(backward)
        self.last_site, wide = self.site(), widen(np.asarray(wide))
        self.replacements.note_work(self.last_site)
        if not np.isfinite(wide).all():
            self._check_not_finite(wide, narrow.dtype, name)
        with np.errstate(all="ignore"):
            self._check_range(
                wide, narrow.dtype, overflowed, name, "gradients" if backward else "activations"
            )

    def _check_not_finite(self, wide: NDArray, dtype: DType, name: str) -> None:
        operands = self._place.operation.values() if self._place.operation else [wide]
        nans, infinities = np.isnan(wide).sum(), np.isinf(wide).sum()
        if nans and not any(np.isnan(x).any() for x in operands):
            self._error("invalid", name, nans)
        if infinities and all(np.isfinite(x).all() for x in operands):
            divides = any("divide" in x.split()[:2] for x in self._place.operation.errors)  # type: ignore[union-attr]
            is_quiet = np.geterr()["divide"] == "ignore" and any((x == 0).any() for x in operands)
            self._error("divide" if divides or is_quiet else "overflow", name, infinities)
        elif infinities and not FORMATS[dtype.type].has_infinity:
            self.enter("nan", name, infinities, f"{dtype} has no infinity: use a finite value.")

    def _check_range(
        self, wide: NDArray, dtype: DType, overflowed: bool, name: str, kind: str
    ) -> None:
        values, format = measures.sample(wide), FORMATS[dtype.type]
        counts = measures.binades(values[abs(values) <= format.max] if overflowed else values)
        self.histograms[kind] += counts * (wide.size / max(values.size, 1))
        if overflowed:
            rounded = widen(convert(wide, dtype)[0])
            lost = wide[np.isfinite(wide) & ~np.isfinite(rounded)]
            self.histograms[kind] += measures.binades(lost)  # all, however few
            low, high = float(lost.min()), float(lost.max())
            is_constant = high >= low >= 1.01 * high and (lost.size < wide.size or not wide.ndim)
            is_mask = is_constant and (
                high <= _MASK_CONSTANT or name in ("add", "subtract", "where")
            )
            is_usual = (is_mask or name == "exp") and format.has_infinity  # as in a sigmoid
            detail = (
                f"Values reach {max(low, high, key=abs):.5g} or beyond, and {dtype} ends at "
                f"{format.max:g}."
            )
            self.enter("overflow", name, lost.size, detail, is_usual and kind == "activations")
        if not counts[: format.min_exponent - measures.EXPONENTS.start].any():
            return
        loss = measures.Underflow.of(values, convert(values, dtype)[0])
        if self._is_harmful(loss, name) and values.size < wide.size:
            loss = measures.Underflow.of(wide, convert(wide, dtype)[0])
        harmful = self._is_harmful(loss, name)
        if harmful or (loss.vanished and kind == "activations"):
            detail = f"{dtype} has nothing between 0 and {2.0**format.quantum_exponent:.2g}."
            self.enter("underflow", name, loss.vanished or loss.blurred, detail, not harmful)

    def _is_harmful(self, loss: measures.Underflow, name: str) -> bool:
        if name == "mean":  # which is tiny only if its values cancel, or were tiny before
            return False
        is_product = name in _PRODUCTS and not self._place.backward
        return loss.error > _HARMFUL_ERROR or (is_product and loss.share >= _HARMFUL_SHARE)

    def read(self, variable: Any) -> None:
        self.replacements.note_work(self.site(), variable)
        key, is_cast = unwrap(variable).ref(), variable.cast_dtype == self.dtype
        is_weight = variable.trainable or isinstance(variable, AutoCastVariable)
        if (key, is_cast) in self._reads or not is_weight or variable.dtype.type not in FORMATS:
            return
        self._reads.add((key, is_cast))
        master = widen(np.asarray(variable._master().read(None)))
        with np.errstate(all="ignore"):
            ends = np.array([master.min(), master.max()] if master.size else [0.0, 0.0])
            overflows = convert(ends if np.isfinite(ends).all() else master, self.dtype)[1]
            error = measures.rounding_error(measures.sample(master), self.dtype)
            self.variables[key] = VariableReport(
                variable.name,
                variable.shape,
                float(ends[0]),
                float(ends[1]),
                math.inf if overflows else error,
            )
            if is_cast:
                self.last_site = self.site()
                self._check_range(
                    master, self.dtype, overflows, f"read of {variable.name!r}", "variables"
                )

    def loss_scale(self) -> float | None:
        """Return the power of two that takes the largest narrow gradient near the format's top."""
        steps, runs = (None, *self._narrow_gradients), (self, self._reference)
        largest = max(run.largest_gradients.get(step, 0) for run in runs for step in steps)
        if not largest:
            return None
        return 2.0 ** min(math.floor(math.log2(FORMATS[self.dtype.type].max / largest)) - 2, 100)
