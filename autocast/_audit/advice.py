"""Tries the changes that a user could make, and words those that help."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from autocast import _nest
from autocast._audit import decorating, outputs, reach
from autocast._audit.findings import DIVISION, Advice, Key
from autocast._audit.observing import Observer, Run
from autocast._audit.program import Program
from autocast._audit.sites import Site, is_users
from autocast._audit.watching import Watcher
from autocast._numerics.dispatch.operands import is_float, is_narrow
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.formats import FLOAT32, DType, as_float_dtype

_MOST_TRIALS = 7  # besides that of the other dtype
_USELESS = 0.75  # An error this large is no help, however much larger it was before.

LATER = Advice("Mend the first finding, and audit again.")


class Change(NamedTuple):
    """Something to try, and the words that tell a user to do the same."""

    words: str
    program: Program
    dtype: DType | None = None
    loss_scale: float = 1
    product: Site | None = None  # the line whose products get dtype=np.float32
    layers: Collection[str] = ()  # those that get dtype="float32"


class Outcome(NamedTuple):
    change: Change
    error: float | None
    losses: Collection[Key]  # those that are still there


class _Trial(Watcher):
    """Watches a run with a change, and makes those changes that are in no function's definition."""

    def __init__(self, reference: Observer, dtype: DType, change: Change) -> None:
        super().__init__(reference, change.dtype or dtype, change.loss_scale)
        self._change = change

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self._thread.layer in self._change.layers else self.scope_dtype

    def operation(self, operation: Operation, run: Run) -> Any:
        takes_dtype = operation.ufunc is not None or operation.function is np.einsum
        if takes_dtype and operation.is_product() and self.site() == self._change.product:
            kwargs = {"dtype": np.float32} | operation.kwargs
            operation = Operation(operation.function, operation.args, kwargs)
        return super().operation(operation, run)


def _listed(names: Collection[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _lowered(words: str) -> str:
    return words[0].lower() + words[1:]


def _name_of(code: CodeType) -> str:
    if code.co_name == "<lambda>":
        return f"the lambda at {Site(code.co_filename, code.co_firstlineno)}"
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has no `co_qualname`.
    return name.rpartition("<locals>.")[2]


class Adviser:
    """Looks for a mend of the first finding, among the changes that are least work first."""

    def __init__(
        self,
        program: Program,
        watcher: Watcher,
        exact: outputs.Output,
        error: float,
        tolerance: float,
    ) -> None:
        self._program, self._watcher, self._exact = program, watcher, exact
        self._error, self._tolerance = error, tolerance
        self._losses = watcher.ledger.losses()
        self._first = next(iter(self._losses))
        self._functions = decorating.codes_in(reach.places_from([program.fn], program.args))
        self.loss_scale: float | None = None  # one that was found to help

    # What to try

    def _functions_around(self, site: Site) -> list[CodeType]:
        calls = dict.fromkeys(self._watcher.calls.get(site, ()))
        found = [code for code in calls if code in self._functions]
        own = decorating.function_in(self._program.fn)
        is_own = own and is_users(own.__code__.co_filename) and site == self._program.start
        return found or ([own.__code__] if own and is_own else [])

    def _full_precision(self, codes: Collection[CodeType], cast_back: bool = True) -> Change:
        decorator = "full_precision" if cast_back else "full_precision(cast_back=False)"
        program = dataclasses.replace(self._program, in_full_precision=codes, cast_back=cast_back)
        return Change(f"Put {decorator} on {_listed([*map(_name_of, codes)])}", program)

    def _scaling(self) -> Iterator[Change]:
        """Yield a loss scale, if one could mend the first finding in the backward pass."""
        key = next((key for key in self._losses if key.backward), None)
        if key is None or (scale := self._watcher.loss_scale() or 1) == 1:
            return
        mendable = "underflow" if scale > 1 else "overflow"
        if key.kind == mendable and self._losses[key].detail != DIVISION:
            words = "Use loss scaling (LossScaleOptimizer), or multiply the loss by"
            yield Change(f"{words} 2**{math.log2(scale):.0f}", self._program, loss_scale=scale)

    def _changes(self, product: Site | None) -> Iterator[Change]:
        program, site = self._program, self._first.site
        yield from self._scaling()
        if layers := dict.fromkeys(key.site.layer for key in self._losses if key.site.layer):
            words = f"Give dtype='float32' to the layer{'s' * (len(layers) > 1)}"
            widest = Change(f"{words} {_listed([*map(repr, layers)])}", program, layers=layers)
            yield widest
        product = site if site in self._watcher.products else product
        if product is not None and product.layer is None and not self._first.backward:
            words = f"Write the product at {product} with dtype=np.float32, as np.matmul takes it"
            yield Change(words, program, product=product)

        around = self._functions_around(site)
        if around:
            yield self._full_precision(around[:1])
            all_around = (self._functions_around(key.site)[:1] for key in self._losses)
            if len(each := dict.fromkeys(code for codes in all_around for code in codes)) > 1:
                yield self._full_precision(each)
            yield self._full_precision(around[:1], cast_back=False)
        if len(around) > 2:
            yield self._full_precision(around[1:2])
        if len(around) > 1:
            yield self._full_precision(around[-1:], cast_back=False)
        floats = (x for x in _nest.leaves(program.args) if is_float(x) and not isinstance(x, float))
        if program.casts_inputs and not all(map(is_narrow, floats)):
            words = "Pass the inputs as they are, with no cast"
            yield Change(words, dataclasses.replace(program, casts_inputs=False))
            if around and not layers:
                widest = self._full_precision(around[-1:], cast_back=False)
            if around or layers:
                uncast = dataclasses.replace(widest.program, casts_inputs=False)
                words = f"{words}, and {_lowered(widest.words)}"
                yield widest._replace(words=words, program=uncast)

    def _other_dtype(self) -> Change:
        dtype = self._watcher.scope_dtype
        needs_range = dtype.itemsize == 1 and self._first.kind != "rounding"
        name = "bfloat16" if dtype == np.float16 or needs_range else "float16"
        return Change(f"Use {name}", self._program, as_float_dtype(name))

    # Trying

    def _try(self, change: Change) -> Outcome | None:
        """Return what comes of a change, or None if it does not help."""
        reference, exact = self._watcher.reference, self._exact
        if change.loss_scale != 1:  # Then float32's gradients are larger too.
            reference = Observer(reference.caller, FLOAT32, change.loss_scale)
            exact = self._program.try_run(reference) or []
        trial = _Trial(reference, self._watcher.scope_dtype, change)
        if (found := change.program.try_run(trial)) is None:
            return None
        error, losses = outputs.error_between(found, exact), trial.ledger.losses()
        if self._error > self._tolerance:
            helps = error.worst <= self._tolerance or error.worst < min(self._error / 2, _USELESS)
        else:  # The output does not show the loss, so the finding itself has to go.
            helps = error.worst <= self._tolerance and len(losses) < len(self._losses)
            helps = helps and self._first not in losses
        if not helps:
            return None
        if change.loss_scale != 1:
            self.loss_scale = change.loss_scale
        return Outcome(change, None if error.whole is None else error.worst, losses)

    def _is_enough(self, outcome: Outcome) -> bool:
        return (outcome.error or 0) <= self._tolerance

    def _outcomes(self, product: Site | None) -> list[Outcome]:
        """Return the first change to the code that is enough, or else the best, and the dtype's."""
        changes, helpful = list(self._changes(product)), []
        if len(changes) > _MOST_TRIALS:  # The last is the likeliest to work.
            changes[_MOST_TRIALS - 1 : -1] = []
        for change in changes:
            if (outcome := self._try(change)) is not None:
                helpful.append(outcome)
                if self._is_enough(outcome):
                    break
        chosen = [min(helpful, key=lambda x: x.error or 0)] if helpful else []
        # The small change is worth knowing of even where only a larger one is enough.
        chosen += [x for x in helpful if x.change.product and x is not chosen[0]]
        chosen += filter(None, [self._try(self._other_dtype())])
        return sorted(chosen, key=lambda x: 0 if self._is_enough(x) else x.error or 0)

    def advise(self, product: Site | None) -> dict[Key, Advice]:
        """Return advice for each loss. `product` is the line of one that leads to the first."""
        outcomes = self._outcomes(product)
        advice = dict.fromkeys(self._losses, LATER)
        if not outcomes:
            return advice | {self._first: Advice("None of the changes that were tried helps.")}
        for key in self._losses:
            if mends := [x for x in outcomes if key == self._first or key not in x.losses]:
                advice[key] = Advice(_in_words(mends), mends[0].error)
        return advice


def _in_words(outcomes: list[Outcome]) -> str:
    sentences: list[str] = []
    for change, error, _ in outcomes:
        words = f"Or {_lowered(change.words)}" if sentences else change.words
        effect = "this finding then goes" if error is None else f"the error is then {error:.2g}"
        sentences.append(f"{words}: {effect}.")
    return " ".join(sentences)
