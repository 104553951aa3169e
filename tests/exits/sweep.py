"""Hands narrow Arrays and variables to the public functions of NumPy, SciPy, scikit-learn, pandas.

    python tests/exits/sweep.py [PATTERN]

Each function is tried in float32 until arguments are found that give numbers, and the same ones
twice. It then gets the same values as Arrays and as variables, in a scope, and is right, raises,
or is silently wrong. Those that are not right are printed. The sweep fails if any is wrong, if too
many raise, or if it reaches too few. PATTERN, a regular expression, chooses functions by name.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import numbers
import os
import re
import resource
import signal
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import discovery
import numpy as np
import pandas as pd
import threadpoolctl
from scipy import sparse

import autocast

TOLERANCES = {"bfloat16": 0.03, "float16": 0.005}  # of the largest value: a few roundings
KINDS = {"Array": autocast.cast, "variable": lambda x, dtype: autocast.as_variables(x)}
MOST_RAISING, FEWEST_FUNCTIONS = 0.015, 700
SIGNATURES_EACH = 2
CPU_SECONDS, NARROW_CPU_SECONDS, WALL_SECONDS, MEMORY = 5, 30, 120, 8 << 30  # for one call
FORK = multiprocessing.get_context("fork")

Outcome = collections.namedtuple("Outcome", "verdict arguments side detail")

# Comparing results


def leaves(x, depth=4):
    """Yield the numbers in a result, as pairs of a wide array and whether it was an Array."""
    if isinstance(x, autocast.Array) or hasattr(type(x), "read_value"):  # a variable, or a view
        yield np.array(x, np.float64), isinstance(x, autocast.Array)
    elif sparse.issparse(x):
        yield from leaves(x.toarray(), depth)
    elif isinstance(x, np.ma.MaskedArray):
        for data, narrow in leaves(x.data, depth):
            yield np.where(x.mask, np.nan, data) if np.ma.is_masked(x) else data, narrow
    elif isinstance(x, pd.DataFrame | pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        # With their sums, since it is in pandas' own arithmetic that narrow storage would show.
        yield from leaves(x.to_numpy(), depth)
        if x.to_numpy().dtype.kind not in "OSU" and not isinstance(x, pd.Categorical | pd.Index):
            yield from leaves(np.asarray(x.sum()), depth)
    elif isinstance(x, np.ndarray | np.generic | numbers.Number):
        x = np.asarray(x)
        if x.dtype.kind in "biu":
            yield x.copy(), False
        elif x.dtype.kind == "O":
            yield from leaves(list(x.flat) if x.ndim else [], depth)
        elif np.can_cast(x.dtype, np.clongdouble):
            yield x.astype(np.complex128 if x.dtype.kind == "c" else np.float64), False
    elif depth and isinstance(x, list | tuple):
        for part in x:
            yield from leaves(part, depth - 1)
    elif depth and not isinstance(x, type):
        fields = x if isinstance(x, dict) else getattr(x, "__dict__", {})
        for key, part in fields.items():
            if not str(key).startswith("_"):
                yield from leaves(part, depth - 1)


def difference(got, expected, dtype):
    """Say how the leaves `got` differ from those `expected` by more than rounding, or give None."""
    if len(got) != len(expected):
        return f"{len(got)} arrays, not {len(expected)}"
    for (x, narrow), (wanted, _) in zip(got, expected, strict=True):
        if x.shape != wanted.shape:
            return f"shape {x.shape}, not {wanted.shape}"
        if wanted.dtype.kind in "biu":
            if (x != wanted).any():
                return f"{np.mean(x != wanted):.2%} of the integers differ"
            continue
        same = (x == wanted) | np.isnan(x) & np.isnan(wanted)
        if narrow:  # one rounding may overflow or underflow
            same |= x == wanted.real.astype(dtype).astype(np.float64)
        same |= x == wanted.real.astype(np.float32)  # as where integers meet an Array
        if not same.all():
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-300)
            error = np.abs(x[~same] - wanted[~same]).max() / largest
            if not error <= TOLERANCES[dtype]:
                return f"off by {error:.2g}"
    return None


def identical(first, second):
    return len(first) == len(second) and all(
        np.array_equal(x, y, equal_nan=True) for (x, _), (y, _) in zip(first, second, strict=True)
    )


# Calling one function


def run(function, arguments, keywords, dtype, kind=None):
    """Return the leaves of a call's result and of its arguments afterwards, which it may write.

    Float arrays are rounded to `dtype`, and passed as that `kind`, or else in float32.
    """

    def convert(x):
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
            return x.copy() if isinstance(x, np.ndarray) else x
        x = x.astype(dtype).astype(np.float32)
        return KINDS[kind](x, dtype) if kind else x

    arguments = [convert(x) for x in arguments]
    np.random.seed(0)  # noqa: NPY002, for the functions that draw from the global generator
    with autocast.enable_auto_cast_variables(dtype if kind else None):
        result = function.call(*arguments, **keywords)
    return list(leaves(result)), list(leaves(arguments))


def references(name, function, by_length, keywords, begin):
    """Return the arguments to use and float32's leaves for each format, or None if none suit."""

    def once(dtype):
        begin("float32", CPU_SECONDS)
        return run(function, arguments, keywords, dtype)

    first, arguments = next(iter(TOLERANCES)), by_length[discovery.SHORT]
    try:
        result, after = once(first)
        quadratic = sum(x.size for x, _ in result) > discovery.SHORT**2 / 8
        if not quadratic and not discovery.SLOW.fullmatch(name):
            arguments = by_length[discovery.LONG]
            result, after = once(first)
        finite = max((np.isfinite(x).mean() for x, _ in result if x.size), default=0)
        changes = (
            np.abs(x - before).max() for (x, _), before in zip(after, arguments, strict=True)
        )
        if not (finite > 0.9 or max(changes) > 0.1 or name.startswith("numpy.testing")):
            return None
        expected = {dtype: list(itertools.chain(*once(dtype))) for dtype in TOLERANCES}
    except Exception:
        return None
    return (arguments, expected) if identical(result + after, expected[first]) else None


def outcomes(name, function, announce):
    """Yield a function's Outcomes. Before each call, `announce` gets the one that a crash means."""
    suited = 0
    for words, by_length, keywords in discovery.attempts(function):

        def begin(side, seconds, words=words):
            verdict = "left out" if side == "float32" else "WRONG"
            announce(Outcome(verdict, words, side, "crashes or hangs"), seconds)

        if not (found := references(name, function, by_length, keywords, begin)):
            continue
        arguments, expected = found
        for dtype, kind in itertools.product(TOLERANCES, KINDS):
            begin(side := f"{dtype} {kind}", NARROW_CPU_SECONDS)
            try:
                result, after = run(function, arguments, keywords, dtype, kind)
            except Exception as error:
                message = " ".join(str(error).split())
                yield Outcome("raises", words, side, f"{type(error).__name__}: {message:.100}")
            else:
                detail = difference(result + after, expected[dtype], dtype)
                yield Outcome("WRONG" if detail else "right", words, side, detail)
        if (suited := suited + 1) == SIGNATURES_EACH:
            return


def _child(name, function, pipe, folder):
    def announce(outcome, seconds):
        pipe.send(("if it dies", outcome))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # which ends the process, even in C
        signal.alarm(WALL_SECONDS)

    os.chdir(folder)
    for stream in (1, 2):  # LAPACK complains there
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    warnings.simplefilter("ignore")  # a wrong number is wrong with a warning too
    for outcome in outcomes(name, function, announce):
        pipe.send(("outcome", outcome))


def examine(name, function=None):
    """Return a function's Outcomes, from a process of its own, so that a crash costs no others."""
    function = function or discovery.functions()[name]
    found, if_it_dies = [], Outcome("WRONG", "", "", "the sweep could not start it")
    reader, writer = FORK.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, reader:
        child = FORK.Process(target=_child, args=(name, function, writer, folder))
        child.start()
        writer.close()
        with contextlib.suppress(EOFError):
            while True:
                label, outcome = reader.recv()
                if label == "outcome":
                    found.append(outcome)
                else:
                    if_it_dies = outcome
        child.join()
    return [*found, if_it_dies] if child.exitcode else found


# Reporting


def report(name, found):
    """Print what is not right, and return the worst verdict, or None if nothing was compared."""
    for verdict in ("WRONG", "raises", "left out"):
        if chosen := [x for x in found if x.verdict == verdict]:
            first = chosen[0]
            sides = ", ".join(x.side for x in chosen if x.arguments == first.arguments)
            print(f"{verdict:8} {name}({first.arguments}) [{sides}] {first.detail}", flush=True)
    verdicts = {x.verdict for x in found}
    return next((x for x in ("WRONG", "raises", "right") if x in verdicts), None)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", type=re.compile)
    pattern = parser.parse_args(arguments).pattern
    names = list(filter(pattern.search, discovery.functions()))
    threadpoolctl.threadpool_limits(1)
    autocast.set_num_threads(1)
    with ProcessPoolExecutor(min(os.cpu_count(), 4), FORK) as pool:
        counts = collections.Counter(map(report, names, pool.map(examine, names)))
    reached = len(names) - counts[None]
    print(
        f"{reached} of {len(names)} functions reached: {counts['right']} right, "
        f"{counts['raises']} raise, {counts['WRONG']} silently wrong"
    )
    if reached < (fewest := 1 if pattern.pattern else FEWEST_FUNCTIONS):
        sys.exit(f"expected to reach {fewest} or more")
    if counts["WRONG"] or counts["raises"] > MOST_RAISING * reached:
        sys.exit(f"none may be wrong, and at most {MOST_RAISING:.1%} may raise")


if __name__ == "__main__":
    main()
