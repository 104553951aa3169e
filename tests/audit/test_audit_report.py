"""What a report holds besides findings, and its forms."""

import json
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from marking import marks
from support import BF16, F32, wrapper

import autocast
from autocast import audit, cast, value_and_grad

X = np.array([[1.0, 2, 300, 400], [-5, 0.5, 3, 1]])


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


def test_a_program_that_never_becomes_narrow():
    report = audit(lambda: np.ones(3) @ np.ones(3))
    assert report.findings == [] and "as_variables" in report.notes[0] in str(report)


@pytest.mark.parametrize("output", [lambda w, ids: w[ids] @ w.T, lambda w, ids: w[ids].argmax(1)])
def test_nothing_wide_to_compare_with(output, tmp_path):
    autocast.save(path := tmp_path / "w", {"w": np.random.default_rng(0).normal(size=(9, 8))})
    w = autocast.load(path, dtype="bfloat16")["w"]
    report = audit(lambda ids: output(w, ids), np.arange(3), dtype="bfloat16")
    assert report.relative_error is None and "relative error" not in str(report)
    for form in (str(report), report._repr_html_(), report.to_dict()["notes"][0]):
        assert "Nothing wide was compared" in form
    w = autocast.as_variables(autocast.load(path, dtype="float32"))["w"]
    mended = audit(lambda ids: output(w, ids), np.arange(3), dtype="bfloat16")
    assert mended.notes == [] and mended.relative_error is not None


def test_narrow_weights_with_wide_inputs():
    w = cast(np.ones((4, 4)) / 3, BF16)
    report = audit(lambda x: x @ w, X, dtype=BF16)
    assert report.relative_error > 0 and "narrow values of its own" in report.notes[0]


def test_large_arrays_that_stay_wide():
    square = np.ones((128, 128), F32) / 128
    model = {"<b>": square.copy(), "bias": square[0].copy(), "wrapped": wrapper(square)}
    unwrapped = autocast.Variable(square, name="unwrapped")

    def fn(x):
        x = x @ model["<b>"].T @ model["wrapped"]  # model.<b>
        x = x @ unwrapped  # unwrapped
        asked = np.matmul(x, x, dtype=F32).sum()
        x = x + model["bias"]  # the result of add
        return x @ model["wrapped"] + asked  # an operand of matmul

    report = audit(fn, square)
    assert sorted((x.name, x.lineno) for x in report.wide_arrays) == sorted(marks(fn))
    assert {(x.shape, x.dtype, x.nbytes) for x in report.wide_arrays} == {
        ((128, 128), "float32", 1 << 16)
    }
    assert report.findings == [] and "model.<b>" in str(report)
    assert "model.&lt;b&gt;" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["wide_arrays"][0]["shape"] == [128, 128]


def test_the_new_members_are_in_every_form():
    from matplotlib import pyplot

    x = np.vstack([np.random.default_rng(0).normal(size=(200, 8)), 100 + np.arange(8) / 4])
    report = audit(lambda x: x - x.mean(1, keepdims=True), x, dtype=BF16, tolerance=0.05)
    (finding,), fields, figure = report.findings, report.to_dict(), report.plot()
    assert (type(report), type(finding)) == (autocast.Report, autocast.Finding)
    assert (fields["worst_row_error"], fields["tolerance"]) == (report.worst_row_error, 0.05)
    assert fields["findings"][0]["remaining_error"] == finding.remaining_error
    for form in (str(report), report._repr_html_(), figure.get_suptitle()):
        assert f"{report.worst_row_error:.2g} in its worst row" in form
        assert f"{finding.remaining_error:.2g}" in form
    pyplot.close(figure)


def test_asking_a_variable_for_its_shape_is_no_wide_work():
    w, x = autocast.as_variables(np.ones((256, 256))), np.ones((1, 256), np.float32)
    assert autocast.audit(lambda x: x.dot(w), x).wide_arrays == []
    assert autocast.audit(lambda: (np.zeros_like(w).sum(), x @ w)).notes == []
