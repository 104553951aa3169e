"""`audit`."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _nest
from autocast._audit import measures, randomness, reach
from autocast._audit.findings import Key
from autocast._audit.replacements import Replacements
from autocast._audit.report import Report
from autocast._audit.sites import Site, users_line
from autocast._audit.watching import Reference, Watcher
from autocast._context import OBSERVER, setting
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.operands import is_float, is_narrow
from autocast._numerics.formats import FORMATS, NARROW, DType, as_float_dtype
from autocast._variables.scope import enable_auto_cast_variables
from autocast._variables.undoing import writes_undone


def _run(fn: Callable[..., Any], args: tuple[Any, ...], observer: Reference) -> list[list[Any]]:
    """Return the floats of each part of the result. What the call changes is put back."""
    casts_inputs = not hasattr(getattr(fn, "__self__", fn), "dtype_policy")  # a layer does its own

    def argument(x: Any) -> Any:
        if casts_inputs and is_float(x) and not isinstance(x, float):
            return cast(x, observer.dtype)
        return x.copy() if isinstance(x, np.ndarray) else x

    with (
        writes_undone(),
        np.errstate(all="log", under="ignore", call=observer),
        enable_auto_cast_variables(observer.dtype),
        contextlib.ExitStack() as undo,
    ):
        with setting(OBSERVER, observer):
            copies = _nest.substitute(argument, args)
        places = reach.places_from(fn, copies, args)
        undo.enter_context(randomness.draws_undone(place.value for place in places))
        undo.callback((replacements := Replacements(places)).undo)
        if isinstance(observer, Watcher):
            observer.replacements = replacements
            undo.callback(lambda: replacements.report(observer.ledger, _start_of(fn, observer)))
        with setting(OBSERVER, observer):
            result = fn(*copies)
        if inspect.isgenerator(result) or inspect.iscoroutine(result):
            result.close()
            raise TypeError(f"{fn!r:.60} did not run: audit a function that does the work")
        parts = result if isinstance(result, tuple) else [result]
        if isinstance(observer, Watcher):
            _check_result(fn, result, observer)
        with np.errstate(all="ignore"):
            return [measures.floats_in(part) for part in parts]


def _start_of(fn: Any, observer: Reference) -> Site:
    """Return the line for a finding that no operation can be blamed for."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return Site(code.co_filename, code.co_firstlineno) if code else observer.site()


def _check_result(fn: Any, result: Any, watcher: Watcher) -> None:
    """Work can leave by a way that nothing sees, such as `np.asarray`. The result then shows it."""
    wide = [x for x in _nest.leaves(result) if is_float(x) and not is_narrow(x)]
    if wide and not watcher.has_widened:
        site, detail = watcher.last_site, f"The result is {wide[0].dtype}"
        if site is None:
            site = _start_of(fn, watcher)
            detail += (
                ", and nothing was narrow: wrap the weights with as_variables or wrap_weights."
            )
        else:
            detail += ": the work left on this line or after it, perhaps through np.asarray."
        watcher.ledger.enter(Key("promotion", site, False), "result", wide[0].size, detail)


def audit(fn: Callable[..., Any], *args: Any, dtype: Any = "float16") -> Report:
    """Call ``fn(*args)`` in float32 and in `dtype`, and report where precision is lost.

    `fn` is plain NumPy, a layer or model, or a function from `value_and_grad`. Each call runs in a
    scope, which overrides layers' policies, and gets copies of the arrays in `args`, with their
    floats cast. Variables, random state and `np.errstate` are left as they were, and a variable
    that `fn` replaces is put back. If only the second call raises, its error has the findings so
    far as a note.

    >>> report = audit(lambda x: np.mean(x**2), np.full(4, 300.0))
    >>> report.findings[0].kind, report.findings[0].count, report.relative_error
    ('overflow', 4, inf)
    """
    narrow: DType = as_float_dtype(dtype)
    if narrow.type not in NARROW:
        raise ValueError(f"can only audit a narrow dtype, such as 'float16', got {narrow}")
    if not callable(fn):
        raise TypeError(f"expected a function to audit, got {fn!r:.60}: pass it uncalled")
    if OBSERVER.get() is not None:
        raise RuntimeError("cannot audit inside an audit: call the function itself there")
    caller = users_line() or Site("<unknown>", 0)
    exact = _run(fn, args, reference := Reference(caller))
    watcher = Watcher(caller, narrow, reference)
    try:
        found = _run(fn, args, watcher)
    except Exception as error:
        note = f"This did not happen in float32. {_report(watcher, None)}"
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
        raise
    with np.errstate(all="ignore"):
        errors = [measures.distance(a, b) for a, b in zip(found, exact, strict=False) if a or b]
    return _report(watcher, max(errors, default=None))


def _report(watcher: Watcher, error: float | None) -> Report:
    ledger = watcher.ledger
    if error is None:  # nothing shows whether it was a sigmoid's
        ledger.blame("overflow", "exp")
    elif error > 16 * 2.0 ** -FORMATS[watcher.dtype.type].mantissa_bits:
        ledger.blame("overflow")
    if error == np.inf and not ledger.has_cause():
        detail = "The result is not finite, or differs in form, and the cause was out of sight."
        ledger.enter(Key("nan", watcher.last_site or watcher.site(), False), "result", 1, detail)
    scale = ledger.helpful(watcher.loss_scale())
    findings, variables = ledger.findings(watcher.dtype, scale), list(watcher.variables.values())
    return Report(watcher.dtype, findings, variables, error, scale, watcher.histograms)
