"""Planted faults are found at the lines that are marked, and sound programs give no alarm."""

import inspect
import json
import random
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, in_threads, peak_bytes, wrapper
from test_examples import small_gpt2

import autocast
from autocast import audit, cast, full_precision, layers, train, value_and_grad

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


def an_escaped_array(x):
    plain = np.asarray(x)
    return plain @ plain.T  # overflow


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
    scores = x + np.array([[0], [-1e9]])  # overflow
    return scores - scores.max(1, keepdims=True)  # nan


def a_naive_softmax(x):
    odds = np.exp(x / 10)  # overflow
    return odds / odds.sum()  # nan


def after_a_sigmoid(x):
    gate = 1 / (1 + np.exp(x / 10 - 10))
    return (gate * 400) ** 2  # overflow


def out_of_sight(x):
    plain = np.asarray(x + 1)  # nan
    return np.einsum("ij,ij", plain, plain)


def a_negative_root(x):
    return np.sqrt(x)  # nan


def two_formats(x):
    return x + cast(x, BF16)  # promotion


def to_float64(x):
    return x.astype(np.float64) + 1  # promotion


def by_asarray(x):
    return np.asarray(x + 1) * np.ones(4)  # promotion


def nothing_narrow(x):  # promotion
    return np.ones(3) @ np.ones(3)


def marks(function):
    lines, first = inspect.getsourcelines(function)
    return [(x.split("# ")[1].strip(), first + i) for i, x in enumerate(lines) if "  # " in x]


@pytest.mark.parametrize(
    "function",
    [
        *(squares, a_product, in_place, a_huge_weight, a_small_weight, on_the_way_back),
        *(a_naive_softmax, after_a_sigmoid, out_of_sight),
        *(a_plain_array, an_escaped_array, a_small_variance, a_vanished_epsilon),
        *(the_log_of_a_tail, all_masked, a_negative_root, two_formats, to_float64, by_asarray),
    ],
)
def test_a_planted_fault(function):
    findings = audit(function, X).findings
    assert [(x.kind, x.lineno) for x in findings] == marks(function)
    for finding in findings:
        assert (finding.filename, finding.count > 0) == (__file__, True)
        assert "full_precision" in finding.advice
    assert X[0, 0] == 1


def test_a_program_that_never_becomes_narrow():
    (finding,) = audit(nothing_narrow, 1).findings
    assert ([(finding.kind, finding.lineno)], "as_variables" in finding.advice) == (
        marks(nothing_narrow),
        True,
    )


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
        lambda x: (x - x.mean(0)).mean(0),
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


@pytest.mark.parametrize(("dtype", "epsilon"), [(F16, 2**-10), (BF16, 2**-7)], ids=str)
def test_a_sound_model_and_its_gradients(dtype, epsilon):
    model = small_gpt2(autocast.as_variables)

    def loss():
        return model.logits(model.hidden([3, 7, 20, 1], {})).var()

    report = audit(value_and_grad(loss, model.weights), dtype=dtype)
    assert (report.findings, report.loss_scale) == ([], None)
    assert epsilon / 10 < report.relative_error < 8 * epsilon
    assert {x.name for x in report.variables} == set(model.weights)
    for found in report.variables:
        master = model.weights[found.name].numpy()
        error = np.linalg.norm(master.astype(dtype).astype(F32) - master) / np.linalg.norm(master)
        assert (found.min, found.max, found.shape) == (master.min(), master.max(), master.shape)
        assert found.rounding_error == pytest.approx(error, rel=1e-5)


@pytest.mark.parametrize(("factor", "kind"), [(1e-5, "underflow"), (1e9, "overflow")])
def test_a_fault_in_the_backward_pass_names_the_forward_line_and_a_scale(factor, kind):
    w = wrapper(np.ones(4, F32))

    def loss(x, scale=1):
        h = x * w
        y = h / 4000  # here
        return np.sum(y, dtype=np.float32) * factor * scale

    report = audit(value_and_grad(loss, w), X)
    first, line = report.findings[0], marks(loss)[0][1] + (kind == "overflow")
    assert (first.kind, first.lineno, first.backward) == (kind, line, True)
    assert f"2**{np.log2(report.loss_scale):.0f}" in first.advice and "loss scaling" in first.advice
    mended = audit(value_and_grad(loss, w), X, report.loss_scale)
    assert (mended.findings, mended.relative_error < 2e-3) == ([], True)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_model_of_any_policy(policy, replicas):
    with autocast.distribute.MirroredStrategy(replicas).scope():
        options = {"kernel_initializer": layers.initializers.Constant(30), "dtype": policy}
        model = train.Sequential([layers.Dense(4, name=name, **options) for name in "abc"])
    x = np.stack([X[0], -X[0]]).astype(F32)  # replicas race, so each row must overflow in "b"
    before = model(np.ones((1, 4), F32) / 1000)
    for fn in (model, lambda x: model.predict(x, verbose=0)):
        first = audit(fn, x).findings[0]
        assert (first.kind, first.layer, first.filename) == ("overflow", "b", __file__)
    report = audit(model, x, dtype="bfloat16")
    assert (report.findings, len(report.variables)) == ([], 6)
    assert 0 < report.relative_error < 0.02
    assert_same(model(np.ones((1, 4), F32) / 1000), before)


@pytest.mark.parametrize("raises", [False, True])
def test_an_audit_leaves_things_as_they_were(raises):
    stack = [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5)]
    model = train.Sequential([layers.InputLayer((4,)), *stack])
    model.compile("adam", "mse")
    named, given, drawn = np.random.default_rng(0), np.random.default_rng(1), []

    def step(rng):
        drawn.append((np.random.rand(), random.random(), named.random(), rng.random()))  # noqa: NPY002
        model.fit(X / 100, X[:, :3] / 100, verbose=0)
        if raises and autocast.current_dtype() == F16:
            raise KeyError
        return model(X / 100, training=True)

    def state():
        variables = [*model.weights, stack[2]._random.state]
        return [v.numpy().tolist() for v in variables], model.optimizer.iterations, np.geterr()

    with np.errstate(all="raise", under="ignore", call=print):
        before = state()
        if raises:
            with pytest.raises(KeyError):
                audit(step, given)
        else:
            assert audit(step, given).relative_error < 0.1  # the masks were the same
        assert (state(), np.geterrcall()) == (before, print)
    assert drawn == [(np.random.rand(), random.random(), named.random(), given.random())] * 2  # noqa: NPY002


def test_other_threads_are_not_audited():
    def other():
        with np.errstate(over="raise"):
            for _ in range(200):
                with pytest.raises(FloatingPointError):
                    cast(X, F16) * 1000

    report, _ = in_threads(lambda: audit(lambda x: [x + i for i in range(200)], X), other)
    assert report.findings == []


def test_memory_does_not_grow_with_the_operations():
    def work(count):
        def loop(x):
            for _ in range(count):
                y = x * x + x * 1e-9
            return y

        return lambda: audit(loop, X)

    work(1000)()  # which fills Python's lists of spare objects
    assert peak_bytes(work(1000)) < peak_bytes(work(250)) + 20_000


def test_the_report_in_each_form():
    name = "<script>\x1b[31m$"
    w = wrapper([1e6, np.nan], name=name)
    report = audit(lambda: w[:1] * 1 if "<b>" else None)
    assert "\x1b" not in str(report) and "overflow" in str(report)
    fields = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (fields["variables"][0]["name"], fields["relative_error"]) == (name, None)
    assert fields["findings"][0]["lineno"] == report.findings[0].lineno

    tags, text, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "p", "table", "tr", "th", "td", "details", "summary"}
    assert name in text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "e4m3"])
def test_the_plot(dtype, tmp_path, monkeypatch):
    from matplotlib import pyplot

    w = wrapper(np.full(4, 3, F32))
    report = audit(value_and_grad(lambda x: (x * w).sum(), w), X / 100, dtype=dtype)
    for figure in (audit(lambda: 1, dtype=dtype).plot(), report.plot()):
        figure.savefig(tmp_path / "plot.png")
        pyplot.close(figure)
    assert [axes.get_ylabel() for axes in figure.axes] == ["variables", "activations", "gradients"]
    counts, edges, _ = figure.axes[0].patches[-1].get_data()
    assert (edges[:-1][counts > 0].tolist(), counts.sum()) == ([2], 4)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        report.plot()


def test_bad_calls():
    for error, call in [
        (ValueError, lambda: audit(np.tanh, X, dtype="float32")),
        (TypeError, lambda: audit(X)),
        (TypeError, lambda: audit(lambda: (x for x in X))),
        (RuntimeError, lambda: audit(audit, np.tanh, X)),
    ]:
        with pytest.raises(error):
            call()


def test_the_suggested_scale_suits_a_narrow_loss():
    w = wrapper(np.full(4, 0.01, F32))

    def loss(x, scale=1):
        return np.mean(np.square(x * w)) * 1e-6 * scale

    report = audit(value_and_grad(loss, w), np.tile(X / 100, (50, 1)))
    assert report.loss_scale == 2**13
    assert "gradient of mean" in [finding.operation for finding in report.findings]
    assert np.isfinite(audit(value_and_grad(loss, w), X, report.loss_scale).relative_error)


def test_an_error_in_the_narrow_run_carries_the_findings():
    def fussy(x):
        assert np.isfinite(x * x).all()

    with pytest.raises(AssertionError) as caught:
        audit(fussy, X)
    assert "overflow" in caught.value.__notes__[0]


NOISE = np.random.default_rng(0)


def noisy(x):
    return sum(x * NOISE.random() for _ in range(2))


def test_a_generator_that_a_helper_names_is_put_back():
    w, before = wrapper(1.0), NOISE.bit_generator.state
    assert audit(value_and_grad(lambda: noisy(w), w)).relative_error < 1e-3
    assert NOISE.bit_generator.state == before


def test_a_layer_built_in_an_audit_has_weights_of_its_own():
    first, second = layers.Dense(4), layers.Dense(4)
    audit(first, X)
    second(X)
    assert (first.kernel.numpy() != second.kernel.numpy()).all()


def test_sampling_is_no_promotion():
    rng = np.random.default_rng(0)
    assert audit(lambda p: rng.choice(2, p=p), np.array([0.5, 0.5])).findings == []
