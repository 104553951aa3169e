"""A wrong output always has a finding, and one for rounding names the line most to blame."""

import concurrent.futures
import dataclasses
import types

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from marking import found, marks
from support import BF16, F16, F64, scope, seeds, wrapper

import autocast
from autocast import audit, cast

RNG = np.random.default_rng(0)
NEAR_100 = 100 + RNG.normal(size=(40, 16)) / 2
RATES = wrapper(RNG.random(16))


def variance(x):
    square = np.mean(x * x)
    mean = np.mean(x) ** 2
    difference = square - mean  # rounding
    return difference * 2


def deviation(x):
    variance = np.mean(x * x, 1) - np.mean(x, 1) ** 2  # rounding
    return np.sqrt(variance)  # nan


def increments(x):
    total = np.cumsum(x)
    steps = np.diff(total)  # rounding
    return steps / 3


def slope(h):
    return 1 - h * h  # rounding


def among_harmless_calls(x):
    for _ in range(50):
        harmless = slope(np.tanh(x / 1000)) * 1.01
    return slope(np.tanh(x / 33)) * harmless


def among_idle_cancellations(x):
    a = (x - x.mean(0)).mean(0)
    b = (x - x.mean(1, keepdims=True)).mean(1)
    c = np.diff(np.cumsum(x))
    centred = x - 100.2  # rounding
    return centred + (a.sum() + b.sum() + c.sum()) * 1e-12


def running_sum(x):
    total = np.zeros_like(x[0, :2])
    for pair in np.tile(x, (2, 1)).reshape(-1, 2):
        share = pair / 7
        total += share  # rounding
    return total


def through_views_and_writes(x):
    buffer = np.zeros_like(x)
    buffer[::-1].T[:] = x.T * 1.01
    left, right = np.split(buffer, 2, axis=1)
    left -= right  # rounding
    return buffer[:, :8] * 2


def among_other_operations(x):
    copy = x.astype("bfloat16")
    np.add.at(copy, [0, 0], 1)
    np.copyto(copy, x, where=x > 100)
    np.apply_along_axis(np.sum, 0, np.unique(copy))
    np.lib.stride_tricks.sliding_window_view(x, 2, 0).sum(-1)
    return x - 100  # rounding


def a_weight(x):
    angles = RATES * 1000
    return np.cos(angles)  # rounding


def ties(x):
    odds = 1 / (1 + np.exp(-x / 14))
    return odds.argmax(1)  # rounding


def in_scipy(x):
    small = x / 7  # rounding
    return scipy.stats.zscore(small)


def beside_a_mask(x):
    masked = x / 100 + np.where(np.arange(16) < 9, 0, -1e9).tolist()
    small = x * 7.01  # rounding
    return np.exp(masked) + np.asarray(small) % 1 * 9


def in_python(x):
    first = x[0] * 1.01  # rounding
    return [value - 101 for value in first.tolist()]


def in_a_thread(x):  # rounding
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(variance, x).result()


def in_scikit_learn(x):  # rounding
    from sklearn.preprocessing import StandardScaler

    return StandardScaler().fit_transform(x)


@pytest.mark.parametrize(
    "function",
    [
        *(variance, deviation, increments, among_harmless_calls, among_idle_cancellations),
        *(running_sum, through_views_and_writes, among_other_operations, a_weight, ties),
        *(in_scipy, in_python, in_a_thread, in_scikit_learn),
    ],
)
def test_the_line_most_to_blame(function):
    report = audit(function, NEAR_100, dtype=BF16)
    assert found(report) == marks(slope if function is among_harmless_calls else function)
    assert report.findings[0].filename == __file__ and report.findings[0].count > 0
    assert report.findings[0].remaining_error <= 0.1


def test_a_mask_is_not_blamed_for_rounding_out_of_sight():
    assert found(audit(beside_a_mask, NEAR_100, dtype=F16)) == marks(beside_a_mask)


def test_cancellation_in_the_backward_pass():
    w = wrapper(np.ones(16))

    def loss(x):
        y = x * w  # rounding
        return np.sum(y, dtype=np.float32) - np.sum(y * 1.001, dtype=np.float32)

    report = audit(lambda x: autocast.value_and_grad(loss, w)(x)[1], NEAR_100, dtype=BF16)
    assert (found(report), report.findings[0].backward) == (marks(loss), True)


def test_a_function_that_does_not_repeat_itself():
    calls = []
    (finding,) = audit(lambda x: calls.append(0) or x * len(calls), NEAR_100).findings
    assert "Two runs in float32 differ" in finding.advice and finding.remaining_error is None


@dataclasses.dataclass(slots=True)
class Result:
    name: str
    values: object


def frame(x):
    import pandas as pd

    return pd.DataFrame({"label": "a", "large": np.full(len(x), 1e6), "values": x})


@pytest.mark.parametrize(
    "form",
    [
        lambda x: float(x[0]),
        lambda x: x.tolist(),
        lambda x: list(x),
        lambda x: np.asarray(x) * 1j,
        lambda x: autocast.Variable(np.asarray(x)),
        lambda x: {"large": np.full(9, 1e4), "deep": [(None, "text", x)]},
        lambda x: Result("name", x),
        lambda x: types.SimpleNamespace(_private=x),
        lambda x: scipy.sparse.csr_array(np.asarray(x)[None]),
        lambda x: np.ma.masked_array(np.asarray(x), np.arange(len(x)) == 1),
        lambda x: np.round(np.asarray(x), 1).astype(str),
        lambda x: " ".join(f"{value:.1f}" for value in x),
        lambda x: int(x[0] * 100),
        lambda x: np.unique(x),
        frame,
        lambda x: frame(x)["values"],
    ],
)
def test_any_output_counts(form):
    x = 100.1 + np.arange(8) / 64
    assert audit(lambda x: form(x - 100), x, dtype=BF16).findings[0].kind == "rounding"
    sound = audit(lambda x: form(x - 100), np.arange(101.0, 109), dtype=BF16)
    assert (sound.findings, sound.relative_error) == ([], 0)


def test_integers_and_booleans_count_by_the_share_that_differs():
    x = np.array([1.0, 2, 3, 100.1])
    assert audit(lambda x: x.astype(np.float32) > 100, x, dtype=BF16).relative_error == 0.25
    assert audit(lambda x: (x.astype(np.float32) * 20).astype(int), x, dtype=BF16).findings
    assert not audit(lambda x: x.astype(F64) > 100, x, dtype=BF16, tolerance=0.25).findings


def test_one_wrong_row_among_many():
    def centre(x):
        return x - x.mean(-1, keepdims=True)  # rounding

    x = np.concatenate([RNG.normal(size=(999, 16)), NEAR_100[:1]]).reshape(10, 100, 16)
    report = audit(centre, x, dtype=BF16)
    assert report.relative_error < 0.03 < 0.1 < report.worst_row_error
    assert found(report) == marks(centre)


@given(seeds, st.sampled_from([1, 2, 3, 8, 64]), st.sampled_from([F16, BF16]))
def test_rows_near_zero_raise_no_alarm(seed, width, dtype):
    rng = np.random.default_rng(seed)
    first, last = (wrapper(rng.normal(size=(32, n)) / 6) for n in (32, width))
    x = rng.normal(size=(500, 32)) * (rng.random((500, 1)) > 0.2)
    assert audit(lambda x: np.tanh(x @ first) @ last, x, dtype=dtype).findings == []


# Random programs

MATRIX = wrapper(RNG.normal(size=(16, 16)) / 4)
STEPS = [
    lambda x: x + 100,
    lambda x: x * 300,
    lambda x: x / 3000,
    lambda x: x * x,
    lambda x: 1 - x * x,
    lambda x: x - x.mean(-1, keepdims=True),
    lambda x: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6),
    lambda x: np.tanh(x),
    lambda x: np.sin(x),
    lambda x: np.cumsum(x, -1),
    lambda x: np.diff(x, prepend=0),
    lambda x: x @ MATRIX,
    lambda x: x + np.linspace(0, 1, 16, dtype=np.float32),
    lambda x: np.sort(x)[::-1],
    lambda x: np.where(x > 0.5, x, 0),
    lambda x: np.asarray(x) - np.asarray(x)[0, 0],
    lambda x: scipy.special.softmax(x, -1),
]


@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=6),
    seeds,
    st.sampled_from([F16, BF16]),
    st.sampled_from([0.003, 0.03, 0.1]),
)
def test_no_wrong_result_is_clean(steps, seed, dtype, tolerance):
    def program(x):
        runs.append(0)
        for step in steps:
            x = step(x)
        return x

    def run(dtype):
        with scope(dtype), np.errstate(all="ignore"):
            return np.asarray(program(cast(x, dtype)), F64)

    x, runs = np.random.default_rng(seed).normal(size=(6, 16)), []
    report, count = audit(program, x, dtype=dtype, tolerance=tolerance), len(runs)
    assert count <= 18 if report.findings else count == 2
    exact, narrow = run("float32"), run(dtype)
    if not (np.isfinite(exact).all() and exact.any()):
        return
    misses, sizes = (np.linalg.norm(y, axis=1) for y in (narrow - exact, exact))
    whole = np.nan_to_num(np.linalg.norm(misses) / np.linalg.norm(sizes), nan=np.inf, posinf=np.inf)
    assert report.relative_error == pytest.approx(whole, rel=1e-3, abs=1e-6)
    is_large = sizes > max(np.median(sizes[sizes > 0]), sizes.mean() / 100) / 4
    worst = max(whole, *(misses[is_large] / sizes[is_large]))
    if worst > tolerance * 1.001:
        assert report.findings
    if (misses <= tolerance * 0.999 * sizes).all():
        assert "rounding" not in [x.kind for x in report.findings]
    if report.findings and (remaining := report.findings[0].remaining_error) is not None:
        assert remaining <= tolerance or remaining < max(whole, report.worst_row_error) / 2


@given(st.lists(st.sampled_from(range(4)), max_size=12), st.data())
def test_one_cancellation_among_sound_lines(order, data):
    def cancel(x):
        return (x + 300) - 300  # rounding

    def program(x):
        for step in steps:
            x = step(x)
        return x

    sound = [lambda x: x * 1.01, lambda x: x[::-1], lambda x: x + x / 64, lambda x: np.negative(x)]
    steps = [sound[i] for i in order]
    steps.insert(data.draw(st.integers(0, len(steps))), cancel)
    assert found(audit(program, NEAR_100 - 100, dtype=BF16)) == marks(cancel)
