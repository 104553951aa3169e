"""Each kind of advice, followed to the letter, leaves the error that it promised."""

import functools
import re

import numpy as np
import pytest
from support import BF16, F16, F32, F64, scope, wrapper

from autocast import audit, cast, full_precision, value_and_grad

RNG = np.random.default_rng(0)
X = 100 + RNG.normal(size=500)


def error_of(fn, *args, dtype, casts=True):
    """The oracle: the error of a vector, or the share of its integers that differ."""
    with scope("float32"):
        exact = np.asarray(fn(*cast(args, F32)))
    with scope(dtype), np.errstate(all="ignore"):
        found = np.asarray(fn(*(cast(args, dtype) if casts else args)), F64)
    if exact.dtype.kind == "i":
        return np.mean(found != exact)
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def promised(report, words):
    """Return the error that comes with the advice that has these words."""
    match = re.search(
        f"{re.escape(words)}[^:]*: the error is then (\\S+)\\.( |$)", report.findings[0].advice
    )
    assert match, report
    return pytest.approx(float(match[1]), rel=0.06, abs=1e-6)


def variance(x):
    return np.mean(x * x) - np.mean(x) ** 2


class Norm:
    static = staticmethod(variance)

    def spread(self, x):
        return np.mean(x * x) - np.mean(x) ** 2

    def __call__(self, x):
        return 2 * self.spread(x)


def test_full_precision_on_a_function():
    bound = functools.partial(variance)
    for fn in (lambda x: 2 * variance(x), lambda x: 2 * Norm.static(x), lambda x: 2 * bound(x)):
        report = audit(fn, X, dtype=BF16)
        error = error_of(lambda x: 2 * full_precision(variance)(x), X, dtype=BF16)
        assert error == promised(report, "Put full_precision on variance")
        assert report.findings[0].remaining_error == pytest.approx(error, rel=1e-4)


def test_full_precision_on_a_method(monkeypatch):
    reports = [audit(fn, X, dtype=BF16) for fn in (Norm(), Norm().__call__)]
    monkeypatch.setattr(Norm, "spread", full_precision(Norm.spread))
    for report in reports:
        assert error_of(Norm(), X, dtype=BF16) == promised(report, "spread")
    assert audit(Norm(), X, dtype=BF16).findings == []


def test_a_function_that_is_defined_in_the_call_is_mended_from_outside():
    def outer(x):
        def inner():
            return np.mean(x * x) - np.mean(x) ** 2

        return inner()

    report = audit(outer, X, dtype=BF16)
    assert error_of(full_precision(outer), X, dtype=BF16) == promised(report, "on outer")


def test_the_caller_is_named_if_the_operands_come_rounded():
    def slope(h):
        return 1 - h * h

    def gradient(x):
        return slope(np.tanh(x))

    report = audit(gradient, x := 3 + RNG.random(50), dtype=BF16)
    error = error_of(full_precision(gradient, cast_back=False), x, dtype=BF16)
    assert error == promised(report, "Put full_precision(cast_back=False) on gradient")
    assert "on slope" not in report.findings[0].advice


def test_a_result_that_does_not_fit_is_not_cast_back():
    def square(x):
        return x * x

    report = audit(square, X * 3)
    error = error_of(full_precision(square, cast_back=False), X * 3, dtype=F16)
    assert error == promised(report, "Put full_precision(cast_back=False) on square")
    assert error_of(square, X * 3, dtype=BF16) == promised(report, "Or use bfloat16")


def test_two_faults_are_mended_together():
    def norm(x):
        return np.sqrt(np.sum(x * x))

    def rms(x):
        return np.sqrt(np.mean(x * x))

    report = audit(lambda x: norm(x) + rms(x), X * 3)
    error = error_of(lambda x: full_precision(norm)(x) + full_precision(rms)(x), X * 3, dtype=F16)
    assert error == promised(report, "Put full_precision on norm and rms")
    assert len({x.remaining_error for x in report.findings}) == 1 < len(report.findings)


def test_bfloat16_is_not_advised_where_it_is_no_better():
    def standardise(x):
        return (x - np.mean(x)) / np.sqrt(variance(x))

    x = 300 + RNG.normal(size=100) * 2
    (first, *_) = audit(standardise, x).findings
    assert not error_of(standardise, x, dtype=BF16) < 0.5
    assert (first.kind, "bfloat16" in first.advice) == ("overflow", False)


@pytest.mark.parametrize("product", [np.matmul, np.dot, functools.partial(np.einsum, "ij,j")])
def test_a_wide_product_breaks_ties(product):
    def rank(docs, query):
        scores = product(docs, query)
        return np.argsort(-scores)

    # The documents are exact in bfloat16, so that only their scores are rounded.
    query = np.asarray(cast(RNG.normal(size=64), BF16))
    docs = np.asarray(cast(query + RNG.normal(size=(2000, 64)) / 4, BF16))
    report = audit(rank, docs, query, dtype=BF16)
    assert report.relative_error == error_of(rank, docs, query, dtype=BF16) > 0.9
    error = error_of(lambda a, b: np.argsort(-np.matmul(a, b, dtype=F32)), docs, query, dtype=BF16)
    line = rank.__code__.co_firstlineno + 1
    assert error == promised(
        report, f"product at test_audit_advice.py:{line} with dtype=np.float32"
    )


def test_float16_breaks_ties():
    def best(x):
        return np.argmax(1 / (1 + np.exp(-x)), keepdims=True)

    report = audit(best, x := np.array([6, 6.5, 7, 8]), dtype=BF16)
    assert error_of(best, x, dtype=F16) == promised(report, "use float16") == 0


def test_an_input_that_must_not_be_cast():
    rates = wrapper(RNG.random(500))

    def rotate(positions):
        return np.cos(positions * rates)

    report = audit(rotate, positions := np.arange(500, dtype=F32) * 7, dtype=BF16)
    error = error_of(rotate, positions, dtype=BF16, casts=False)
    assert error == promised(report, "Pass the inputs as they are")


def test_a_loss_scale():
    def gradient(x, scale=1):
        return value_and_grad(lambda: scale * (np.sum(x * w, dtype=F32) * 1e-9), w)()[1] / scale

    w = wrapper(np.ones(500))
    report = audit(gradient, X)
    power = int(re.search(r"multiply the loss by 2\*\*(\d+)", report.findings[0].advice)[1])
    error = error_of(functools.partial(gradient, scale=2**power), X, dtype=F16)
    assert (report.loss_scale, error) == (2**power, promised(report, "multiply the loss"))


def test_no_advice_is_given_if_nothing_helps():
    (finding,) = audit(lambda x: np.sqrt(-x), X).findings
    assert finding.remaining_error is None and "full_precision" not in finding.advice


def test_the_error_that_remains_is_that_of_the_worst_row():
    x = RNG.normal(1, 0.2, (200, 8))
    report = audit(lambda x: x + 40 - 40, x, dtype=BF16, tolerance=0.05)
    with scope(F16):
        misses = np.asarray(cast(x, F16) + 40 - 40, F64) - x
    rows = np.linalg.norm(misses, axis=1) / np.linalg.norm(x, axis=1)
    assert rows.max() == promised(report, "se float16")
