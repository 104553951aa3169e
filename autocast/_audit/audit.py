"""`audit`."""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy.typing as npt

from autocast import _nest
from autocast._audit import blame, outputs
from autocast._audit.advice import LATER, Adviser
from autocast._audit.findings import DIVISION, Advice, Entry, Key, Ledger
from autocast._audit.observing import Observer
from autocast._audit.program import Program
from autocast._audit.report import Report
from autocast._audit.sensitivity import Weigher
from autocast._audit.sites import Site, users_line
from autocast._audit.watching import Watcher
from autocast._context import OBSERVER
from autocast._numerics.dispatch.operands import is_float, is_narrow
from autocast._numerics.formats import FLOAT32, NARROW, as_float_dtype, public_dtype
from autocast._numerics.formats.weights import Weights, WeightsLike, as_weights

if TYPE_CHECKING:
    from typing_extensions import TypeVarTuple, Unpack

    Args = TypeVarTuple("Args")

_NOTHING_WIDE = (
    "Nothing wide was compared: the run in float32 was narrow too. Audit the model on float32 "
    "weights, such as as_variables(load(path, dtype='float32'))."
)
_PARTLY_NARROW = (
    "The run in float32 had narrow values of its own, and the error leaves out their rounding."
)
_NOTHING_NARROW = "Nothing was narrow: wrap the weights with as_variables or wrap_weights."
_QUANTIZED = (
    "Both runs had the same QuantizedArrays, so the error leaves out their rounding. To measure "
    "that, audit the model on float32 variables, with weights=."
)
_NOTHING_HELD = (
    "No weight was held in another format: wrap the weights with as_variables or wrap_weights. A "
    "format's name alone is for those of two or more axes."
)
_UNMATCHED = "A pattern matched no variable that was read: {!r} must match a whole dotted name."
_BOTH = (
    "The dtype and the weights each lose too much, so the advice on each was tried without the "
    "other."
)
_NOTHING_RETURNED = "No error was measured, since the function returned no values."
_UNSTEADY = (
    "Two runs in float32 differ by {:.2g}, so the error need not come from rounding. Give the "
    "function the same state and the same random draws on each call."
)


def audit(
    fn: Callable[[Unpack[Args]], object],
    *args: Unpack[Args],
    dtype: npt.DTypeLike = "float16",
    weights: WeightsLike | None = None,
    tolerance: float = 0.1,
) -> Report:
    """Call ``fn(*args)`` in float32 and in `dtype`, and report where precision is lost.

    If there is a loss, `fn` is called again to find what is to blame and to try advice: about six
    times in all, and at most 18, or 65 with `weights`.

    Parameters
    ----------
    fn
        Plain NumPy, a layer or model, or a function from `value_and_grad`. Each call runs in a
        scope, which overrides layers' policies. It may return arrays, variables, numbers, text,
        nests, dataclasses and other objects, data frames, sparse matrices or tensors.
    *args
        Its arguments. Each call gets copies of the arrays in them, with their floats cast. To keep
        an input in float32, pass ``lambda: fn(x)``.
    dtype
        The narrow dtype to try. With `weights`, it may be float32.
    weights
        The formats to try the variables in, as `enable_auto_cast_variables` takes them. The run in
        float32 has the masters. A `QuantizedArray` is the same in both runs, so its own rounding is
        not measured.
    tolerance
        If the relative error of the output, or of its worst row, is over this, there is a finding.

    Returns
    -------
    Report
        The findings, the output's error, and each variable's range.

    Raises
    ------
    ValueError
        If `dtype` is not narrow, `weights` names no format, or `tolerance` is negative or not
        finite.
    TypeError
        If `fn` is not callable, or returns a generator.
    RuntimeError
        If it is called inside another audit.
    Exception
        Whatever `fn` raises. If it does so only in `dtype`, the error has the findings as a note.

    Notes
    -----
    **Side effects.** After each call, even one that raises, writes to variables and changes to
    `np.errstate` are undone. So are draws from layers, `np.random`, `random`, and generators that
    `fn` is given or can reach by name. A variable that `fn` replaces in a dict, a list, an
    attribute, a closure or a global is put back. Other side effects are repeated.

    **Rounding.** Each operation is done again on the values that its operands would have had with
    no rounding. The worst lines are then given those better results, and the one that mends the
    output is blamed. If none does, the finding says that its line is only the likeliest. In the
    backward pass, the line blamed is the first whose largest gradient is off, or else a line of
    the forward pass.

    **Plain arrays** are not watched. If work on them magnifies a rounding, the finding names the
    line that made the values, or the function's first line if they are an input. NumPy's own
    overflow and NaN flags are still seen. A product of two plain arrays runs in float32 and is no
    "promotion"; its result is in `wide_arrays` if it meets a narrow value or is returned.

    **Weights.** If they are to blame, they are held one at a time. Of more than 12, those whose
    names differ only in a number are measured together, as ``h.*.mlp.weight``. The worst group is
    then halved while one half has most of its error, so a single bad tensor is still named. If
    `dtype` and `weights` each exceed `tolerance`, both have findings, and the advice on each is
    tried without the other.

    **Samples.** Histograms, weights' rounding errors and the first look for underflow use a few
    thousand evenly spaced values of a large array. Overflow, NaN and the output's errors use all.

    Examples
    --------
    >>> report = audit(lambda x: np.mean(x**2), np.full(4, 300.0))
    >>> report.findings[0].kind, report.findings[0].count, report.relative_error
    ('overflow', 4, inf)
    """
    narrow, held = as_float_dtype(dtype), as_weights(weights)
    if narrow.type not in NARROW and (held is None or narrow != FLOAT32):
        raise ValueError(
            "can only audit a narrow dtype, such as 'float16', or float32 with weights=, got "
            f"{narrow}"
        )
    if not callable(fn):
        raise TypeError(f"expected a function to audit, got {fn!r:.60}: pass it uncalled")
    if not isinstance(tolerance, numbers.Real):
        raise TypeError(f"tolerance must be a number, such as 0.1, got {tolerance!r:.60}")
    if not 0 <= (tolerance := float(tolerance)) < math.inf:
        raise ValueError(f"tolerance must be finite and not negative, such as 0.1, got {tolerance}")
    if OBSERVER.get() is not None:
        raise RuntimeError("cannot audit inside an audit: call the function itself there")

    # A layer casts its own.
    casts_inputs = not hasattr(getattr(fn, "__self__", fn), "dtype_policy")
    program = Program(fn, args, users_line() or Site("<unknown>", 0), casts_inputs, held)
    exact = dataclasses.replace(program, weights=None).run(reference := Observer(program.caller))
    watcher = Watcher(reference, narrow)
    try:
        found = program.run(watcher)
    except Exception as failure:
        watcher.ledger.blame("overflow", "exp")
        note = f"This did not happen in float32. {_report(watcher, outputs.Error(), tolerance)}"
        failure.__notes__ = [*getattr(failure, "__notes__", ()), note]
        raise
    error = outputs.error_between(found, exact)
    may_be_weights = held is not None and watcher.held and error.worst > tolerance
    investigate = _investigate_weights if may_be_weights else _investigate
    report = investigate(program, watcher, exact, error, tolerance)
    notes = [*report.notes, *[_QUANTIZED] * reference.has_seen_quantized, *_notes_on(held, watcher)]
    return dataclasses.replace(report, notes=notes, weights=held and copy.copy(held.given))


def _notes_on(weights: Weights | None, watcher: Watcher) -> list[str]:
    """Say where `weights` had no effect, which would otherwise look like a clean result."""
    if weights is None:
        return []
    variables = watcher.variables.values()
    notes = [*map(_UNMATCHED.format, weights.unmatched([x.name for x in variables]))]
    return notes or [_NOTHING_HELD] * (not any(x.format for x in variables))


def _investigate_weights(
    program: Program,
    watcher: Watcher,
    exact: outputs.Output,
    error: outputs.Error,
    tolerance: float,
) -> Report:
    """Find out whether the weights' formats are to blame for an error, or the dtype, or both."""
    weigher, dtype = Weigher(program, watcher, exact), watcher.scope_dtype
    unheld, control = weigher.holding(()), Watcher(watcher.reference, dtype)
    of_dtype = outputs.error_between(unheld.try_run(control) or [], exact)
    if of_dtype.worst <= tolerance:
        verdict = weigher.verdict(dtype, tolerance)
        watcher.ledger.enter_first(verdict.key, verdict.entry)
        advice = dict.fromkeys(watcher.ledger.losses(), LATER) | {verdict.key: verdict.advice}
        report = _report(watcher, error, tolerance, advice=advice)
    elif weigher.error_of(program) > tolerance >= weigher.error_of(unheld):
        verdict, ledger = weigher.verdict(FLOAT32, tolerance), Ledger()
        ledger.enter_first(verdict.key, verdict.entry)
        alone = _investigate(unheld, control, exact, of_dtype, tolerance)
        report = dataclasses.replace(
            _report(watcher, error, tolerance, [*alone.notes, _BOTH], None, alone.loss_scale),
            findings=alone.findings + ledger.findings({verdict.key: verdict.advice}),
        )
    else:
        return _investigate(program, watcher, exact, error, tolerance)
    return dataclasses.replace(
        report, weight_errors=verdict.errors, advised_weights=verdict.weights
    )


def _investigate(
    program: Program,
    watcher: Watcher,
    exact: outputs.Output,
    error: outputs.Error,
    tolerance: float,
) -> Report:
    """Make the further runs, if the first two call for any."""
    ledger, notes, product = watcher.ledger, [], None
    if error.whole is None:
        notes.append(_NOTHING_RETURNED)
        ledger.blame("overflow", "exp")  # No output shows whether it was a sigmoid's.
    elif watcher.reference.has_seen_narrow or any(map(is_narrow, _nest.leaves(exact))):
        has_inputs = any(is_float(x) and not is_narrow(x) for x in _nest.leaves(program.args))
        is_compared = error.worst or has_inputs or watcher.variables
        notes.append(_PARTLY_NARROW if is_compared else _NOTHING_WIDE)
        error = error if is_compared else outputs.Error()
    elif watcher.last_site is None and not error.worst:
        notes.append(_NOTHING_NARROW)

    if error.worst > tolerance and not _starts_with_overflow(watcher):
        culprit = blame.find_culprit(program, watcher, exact, error.worst, tolerance)
        if not (culprit.is_confirmed or ledger.losses()):
            again = program.try_run(Observer(program.caller)) or []
            if (drift := outputs.error_between(again, exact).worst) > tolerance:
                entry = Entry("result", 1, _UNSTEADY.format(drift))
                ledger.enter_first(Key("rounding", program.start, False), entry)
                return _report(watcher, error, tolerance, notes)
            # Values may have left the range where that seemed harmless.
            if error.worst == math.inf or not culprit.has_evidence:
                ledger.blame("overflow")
        product = culprit.product
        if _is_news(culprit, watcher):
            ledger.enter_first(culprit.key, culprit.entry)
            # If the line has several callers, these are from the call that went worst.
            if culprit.calls:
                watcher.calls[culprit.key.site] = culprit.calls
    if not ledger.losses():
        return _report(watcher, error, tolerance, notes)
    adviser = Adviser(program, watcher, exact, error.worst, tolerance)
    advice = adviser.advise(product)
    return _report(watcher, error, tolerance, notes, advice, adviser.loss_scale)


def _starts_with_overflow(watcher: Watcher) -> bool:
    """Return whether the first loss needs no explaining. NaN or a division by zero does."""
    key, entry = next(iter(watcher.ledger.losses().items()), (None, None))
    return bool(key and entry and key.kind == "overflow" and entry.detail != DIVISION)


def _is_news(culprit: blame.Culprit, watcher: Watcher) -> bool:
    """Return whether a culprit is more than the consequence of a loss that has been found."""
    if not (losses := watcher.ledger.losses()):
        return True
    lost_range = {key.site for key in losses if key.kind == "underflow"}
    return culprit.is_confirmed and culprit.key.site not in lost_range


def _report(
    watcher: Watcher,
    error: outputs.Error,
    tolerance: float,
    notes: list[str] | None = None,
    advice: dict[Key, Advice] | None = None,
    loss_scale: float | None = None,
) -> Report:
    return Report(
        dtype=public_dtype(watcher.scope_dtype),
        findings=watcher.ledger.findings(advice or {}),
        variables=list(watcher.variables.values()),
        relative_error=error.whole,
        loss_scale=loss_scale,
        worst_row_error=error.row,
        tolerance=tolerance,
        wide_arrays=watcher.wide.largest_first(),
        notes=notes or [],
        _histograms=watcher.histograms.totals(),
    )
