"""What the observers of all an audit's runs have in common."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from autocast._audit.replacements import Replacements
from autocast._audit.sites import Site, users_line
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.operands import as_plain, dtype_of, is_float, is_narrow
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.rounding import round_to, widen
from autocast._numerics.formats import FLOAT32, DType, NDArray
from autocast._objects import Place

Run = Callable[[Operation], Any]
Step = tuple[Site, str]  # the line and the name of an operation

_OPERATORS = {"mul": "multiply", "pow": "power", "sub": "subtract", "truediv": "divide"}


@dataclasses.dataclass(slots=True)
class Underway:
    """The operation that the user called. It may be done as several others."""

    operation: Operation
    site: Site
    was_rounded: bool = False
    errors: list[str] = dataclasses.field(default_factory=list)

    def values(self) -> list[NDArray]:
        floats = (x for x in self.operation.leaves() if is_float(x) or isinstance(x, float))
        return [widen(as_plain(x)) for x in floats]


class _Thread(threading.local):
    underway: Underway | None = None
    layer: str | None = None
    backward: Step | None = None
    seed: Any = None  # the first gradient of the backward pass


class Observer:
    """Knows where a run is: on which line, in which layer, and in the gradient of what.

    As it is, it watches the run in float32, for gradients' sizes and for its own errors.
    """

    def __init__(self, caller: Site, dtype: DType = FLOAT32, loss_scale: float = 1) -> None:
        self.scope_dtype, self.caller, self._thread = dtype, caller, _Thread()
        self._loss_scale = loss_scale
        self.errors: set[tuple[str, Site]] = set()  # those that NumPy has flagged
        self.has_seen_narrow = self.has_seen_quantized = False
        self.largest_gradients: dict[Step | None, float] = {}  # under None, of any narrow one

    @property
    def dtype(self) -> DType:
        return self.scope_dtype

    def site(self) -> Site:
        thread = self._thread
        if thread.backward:
            return thread.backward[0]
        if thread.underway:
            return thread.underway.site
        return users_line(thread.layer) or self.caller._replace(layer=thread.layer)

    def begin(self, places: list[Place], replacements: Replacements, arguments: Any) -> None:
        """Note what the function can reach, just before it is called."""
        self.has_seen_quantized = any(type(place.value) is QuantizedArray for place in places)

    def end(self, result: Any, start: Site) -> None:
        """Note the result, or None after an error. `start` is the function's first line."""

    def write(self, message: str) -> None:
        """Take what `np.errstate` logs, such as "Warning: overflow encountered in exp"."""
        self.errors.add((message.split()[1], self.site()))

    def operation(self, operation: Operation, run: Run) -> Any:
        if QuantizedArray in map(type, operation.leaves()):
            self.has_seen_quantized = True
        else:
            self.has_seen_narrow = True
        return run(operation)

    def rounded(self, wide: NDArray, narrow: NDArray, overflowed: bool, name: str) -> None:
        self.has_seen_narrow = True

    def read(self, variable: Any, value: Any) -> None: ...

    @contextlib.contextmanager
    def within(self, layer: str | None) -> Iterator[None]:
        thread = self._thread
        before = thread.layer, thread.backward, thread.seed
        thread.layer = layer or thread.layer
        try:
            yield
        finally:
            thread.layer, thread.backward, thread.seed = before

    def pullback(
        self, pullback: Callable[[Any], Any], name: str, size: int
    ) -> Callable[[Any], Any]:
        step = self._thread.backward or (self.site(), _OPERATORS.get(name, name))

        def watched(gradient: Any) -> Any:
            thread = self._thread
            if thread.backward is None:
                thread.seed = gradient
            thread.backward = step  # This stays set while the result is rounded.
            if gradient is thread.seed and self._loss_scale != 1:
                scaled = widen(as_plain(gradient)) * self._loss_scale
                gradient = wrap(round_to(scaled, dtype_of(gradient)))
            part = pullback(gradient)
            self._note_gradient(step, getattr(part, "values", part), size)
            if is_narrow(gradient):
                self._note_gradient(None, gradient, gradient.size)
            return part

        return watched

    def _note_gradient(self, step: Step | None, values: Any, size: int) -> None:
        """Keep a bound on a step's gradients, once they are summed to `size` values."""
        if is_float(values) and values.size:
            values = widen(as_plain(values))
            largest = max(float(values.max()), -float(values.min()))
            largest *= max(values.size / max(size, 1), 1)
            if self.largest_gradients.get(step, -1) < largest < math.inf:
                self.largest_gradients[step] = largest
