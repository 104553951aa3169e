"""Planted faults are found at the lines that are marked, and sound programs give no alarm."""

import numpy as np
import pytest
from marking import marks
from support import BF16, F16, F32, peak_bytes, wrapper

from autocast import audit, cast, full_precision

X = np.array([[1.0, 2, 300, 400], [-5, 0.5, 3, 1]])
HUGE, SMALL = wrapper([1e5, 1, 1, 1], name="huge"), wrapper(np.full(4, 1e-9), name="small")


def squares(x):
    y = x * x  # overflow
    return y / y  # nan


def a_product(x):
    return x @ x.T  # overflow


def in_place(x):
    x[0, 0] = 1e5  # overflow
    x *= 200  # overflow
    return x


def a_huge_weight(x):
    small = full_precision(lambda: HUGE / 1000)()
    return small + HUGE  # overflow


def a_small_weight(x):
    return x + SMALL[:]  # underflow


def on_the_way_back(x):
    return full_precision(np.square)(x)  # overflow


def a_plain_array(x):
    plain = np.full(3, 300, np.float16)
    return plain * plain  # overflow


def a_small_variance(x):
    variance = np.mean((x * 1e-7) ** 2)  # underflow
    return x / np.sqrt(variance)  # overflow


def a_vanished_epsilon(x):
    zero = x * 0
    safe = zero + 1e-9  # underflow
    return zero / safe  # nan


def the_log_of_a_tail(x):
    odds = np.exp(-x / 10)  # underflow
    return np.log(odds)  # overflow


def all_masked(x):
    scores = np.add(x, [[0], [-1e9]])  # overflow
    return scores - scores.max(1, keepdims=True)  # nan


def a_naive_softmax(x):
    odds = np.exp(x / 10)  # overflow
    return odds / odds.sum()  # nan


def after_a_sigmoid(x):
    gate = 1 / (1 + np.exp(x / 10 - 10))
    return (gate * 400) ** 2  # overflow


def a_negative_root(x):
    return np.sqrt(x)  # nan


def two_formats(x):
    return x @ cast(x, BF16).T  # promotion


@pytest.mark.parametrize(
    "function",
    [
        *(squares, a_product, in_place, a_huge_weight, a_small_weight, on_the_way_back),
        *(a_naive_softmax, after_a_sigmoid),
        *(a_plain_array, a_small_variance, a_vanished_epsilon),
        *(the_log_of_a_tail, all_masked, a_negative_root, two_formats),
    ],
)
def test_a_planted_fault(function):
    findings = audit(function, X).findings
    assert [(x.kind, x.lineno) for x in findings] == marks(function)
    for finding in findings:
        assert (finding.filename, finding.count > 0) == (__file__, True)
    assert X[0, 0] == 1


def test_findings_are_merged_by_line_and_counted_exactly():
    x = np.zeros(200_000)
    x[[5, 77_777]] = 300
    (finding,) = audit(lambda x: [np.square(x) for _ in range(3)], x).findings
    assert (finding.operation, finding.count) == ("square", 6)
    assert "bfloat16" in finding.advice and "90000" in finding.advice


def test_infinity_in_a_format_that_has_none():
    def masked(x):
        return np.where(x > 0, x, -np.inf)  # nan

    assert [(x.kind, x.lineno) for x in audit(masked, X, dtype="e4m3").findings] == marks(masked)


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        softmax,
        full_precision(softmax),
        lambda x: softmax(np.where(np.tri(40, dtype=bool), x, -np.inf)) @ x,
        lambda x: softmax(np.where(np.tri(40, dtype=bool), x, -1e9)) @ x,
        lambda x: softmax(np.where(np.tri(40, dtype=bool), x, -1e5)),
        lambda x: softmax(x + (1 - np.tri(40)) * np.finfo(np.float16).min),
        lambda x: np.where(np.tri(40, dtype=bool), x, -1e9).argmax(1),
        lambda x: 1 / (1 + np.exp(-x)),
        lambda x: softmax(x + (1 - np.tri(40)) * -1e10),
        lambda x: softmax(x + np.errstate(divide="ignore")(np.log)(np.tri(40, like=x))),
        lambda x: (softmax(x)[..., None] * x).sum(1),
        lambda x: softmax(np.tile(x.ravel(), 100)),
        lambda x: x + (x - x.mean(0)).mean(0),
        lambda x: (x * 2, np.mean(x > 0)),
        lambda x: x + np.ones(40, F32),
        lambda x: x + cast(x, BF16) + cast(x, F16),
        lambda x: x.astype(np.float64) + 1,
        lambda x: np.asarray(x + 1) * np.ones(40),
        lambda x: np.asarray(x * 100) @ np.asarray(x * 100),
        lambda x: np.mean(x.astype(np.float32) ** 4),
        lambda x: np.matmul(x, x, dtype=np.float32),
        lambda x: float(np.tanh(x).sum()),
        lambda x: (x > 1e10) | (x == 1e-10),
    ],
)
def test_a_sound_function(function, dtype):
    assert (
        audit(function, np.random.default_rng(0).normal(0, 12, (40, 40)), dtype=dtype).findings
        == []
    )


def test_memory_does_not_grow_with_the_operations():
    def work(count):
        def loop(x):
            for _ in range(count):
                y = x * x + x * 1e-9
            return y

        return lambda: audit(loop, X)

    work(1000)()  # which fills Python's lists of spare objects
    assert peak_bytes(work(1000)) < peak_bytes(work(250)) + 20_000


def test_bad_calls():
    for error, call in [
        (ValueError, lambda: audit(np.tanh, X, dtype="float32")),
        (TypeError, lambda: audit(X)),
        (TypeError, lambda: audit(np.tanh, X, tolerance=None)),
        (ValueError, lambda: audit(np.tanh, X, tolerance=-1)),
        (ValueError, lambda: audit(np.tanh, X, tolerance=np.nan)),
        (TypeError, lambda: audit(lambda: (x for x in X))),
        (RuntimeError, lambda: audit(audit, np.tanh, X)),
    ]:
        with pytest.raises(error):
            call()


def test_an_error_in_the_narrow_run_carries_the_findings():
    def fussy(x):
        if not np.isfinite(x * x).all():  # An `assert` would lead the audit into pytest.
            raise AssertionError

    with pytest.raises(AssertionError) as caught:
        audit(fussy, X)
    assert "overflow" in caught.value.__notes__[0]


def test_sampling_is_no_promotion():
    rng = np.random.default_rng(0)
    assert audit(lambda p: rng.choice(2, p=p), np.array([0.5, 0.5])).findings == []


def test_a_product_into_a_wide_array_is_no_promotion():
    assert audit(lambda x: np.matmul(x, x.T, out=np.empty((2, 2), F32)), X).findings == []
