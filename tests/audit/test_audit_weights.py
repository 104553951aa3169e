"""Audits with ``weights=``, and of models that have QuantizedArrays. gguf gives the oracle."""

import ast
import fnmatch
import json
import re

import gguf
import numpy as np
import pytest
from marking import found, marks
from support import BF16, F32, F64, assert_same, scope

import autocast
from autocast import audit, layers, quantize, train

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 64)).astype(F32)


def held(x, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    return gguf.dequantize(gguf.quantize(x, kind), kind)


def error_between(found, exact):
    """Return the larger of the relative errors of the whole and of its worst row."""
    found, exact = np.asarray(found, F64), np.asarray(exact, F64)
    return np.max(np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1))


def stack(depth, fragile):
    """Return a residual network. In one matrix, a large column that is never used sets scales."""
    rng, masters = np.random.default_rng(1), {}
    for i in range(depth):
        masters[f"h.{i}.up"] = rng.normal(0, 0.02, (64, 64)).astype(F32)
        masters[f"h.{i}.down"] = rng.normal(0, 0.1, (64, 64)).astype(F32)
        masters[f"h.{i}.bias"] = rng.normal(0, 0.01, 64).astype(F32)
    masters[f"h.{fragile}.up"] *= 8
    masters[f"h.{fragile}.up"][:, ::32] = 2
    for i in range(depth):
        masters[f"h.{i}.down"][::32] = 0

    def run(params, x):
        for i in range(depth):
            h = np.tanh(x @ params[f"h.{i}.up"])  # rounding
            x = x + h @ params[f"h.{i}.down"] + params[f"h.{i}.bias"]
        return x

    return masters, run


@pytest.mark.parametrize("depth", [2, 9])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_weight_that_matters_is_named_and_the_advice_works(depth, dtype):
    masters, run = stack(depth, 1)
    params, exact, calls = autocast.as_variables(masters), run(masters, X), []
    report = audit(lambda x: calls.append(0) or run(params, x), X, dtype=dtype, weights="q4_0")
    (finding,), worst = report.findings, report.weight_errors[0]
    assert found(report) == marks(run) and len(calls) <= 20
    assert (finding.operation, finding.count, worst.names) == ("read of 'h.1.up'", 4096, ["h.1.up"])
    for group in report.weight_errors:
        alone = masters | {name: held(masters[name], "q4_0") for name in group.names}
        assert group.error == pytest.approx(error_between(run(alone, X), exact), rel=1e-3)
    assert sum(len(x.names) for x in report.weight_errors) == 2 * depth

    advised = ast.literal_eval(re.search("weights=({.*})", finding.advice)[1])
    with scope(dtype, weights=advised):
        error = error_between(run(params, autocast.cast(X, dtype)), exact)
        formats = {k: getattr(x.read_value(), "format", None) for k, x in params.items()}
    assert finding.remaining_error == pytest.approx(error, rel=1e-2) and error < 0.1
    assert advised == report.advised_weights and len(advised) <= 3
    assert {k: x for k, x in formats.items() if x != "q4_0"} == {
        "h.1.up": "q8_0",
        **dict.fromkeys(fnmatch.filter(masters, "*.bias")),
    }
    assert f"takes {4.5 + 4 / (2 * depth):.3g} bits a weight in place of 4.5" in finding.advice
    for name, master in masters.items():
        assert_same(params[name].numpy(), master)


def test_a_clean_audit_gives_the_error_of_each_format():
    masters, run = stack(2, 1)
    params, calls = autocast.as_variables(masters), []
    weights = {"h.0.bias": "float32", "*.up": "q8_0", "*.down": "q5_0"}
    report = audit(lambda x: calls.append(0) or run(params, x), X, dtype="f32", weights=weights)
    assert (report.findings, report.notes, report.weight_errors, len(calls)) == ([], [], [], 2)
    formats = {x.name: x.format for x in report.variables}
    assert [*formats.values()] == ["q8_0", "q5_0", "float32", "q8_0", "q5_0", None]
    rounded = {k: held(x, formats[k]) if x.ndim > 1 else x for k, x in masters.items()}
    expected = error_between(run(rounded, X), run(masters, X))
    assert report.worst_row_error == pytest.approx(expected, rel=1e-3)
    for x in report.variables:
        error = error_between(*(y[x.name].reshape(1, -1) for y in (rounded, masters)))
        assert x.rounding_error == pytest.approx(error, rel=1e-4)


def test_advice_keeps_the_other_rules():
    """The rates would be to blame too, if a trial lost their rule."""
    masters, run = stack(2, 1)
    params = autocast.as_variables(masters | {"rates": 100 + RNG.random(64)})
    weights = {"rates": "float32", "h.*.up": "q4_0", "*.down": "q5_0"}
    report = audit(
        lambda x: run(params, x) * np.cos(params["rates"]), X, dtype=BF16, weights=weights
    )
    assert len(report.findings) == 1 and report.weights == weights
    assert report.advised_weights.items() > {"rates": "float32", "*.down": "q5_0"}.items()


def test_a_weight_that_no_block_format_can_hold_is_left_out():
    table = autocast.as_variables({"a[0]": 300 + RNG.normal(size=(9, 64)), "b": np.eye(64)})
    report = audit(lambda: (table["a[0]"][[1, 2]] - 300) @ table["b"], weights="q4_0", dtype=F32)
    assert report.advised_weights == {"a[[]0]": None, "b": "q4_0"}
    assert report.findings[0].remaining_error < 1e-6


def test_eight_bits_are_tried_where_the_error_is_huge():
    p = autocast.as_variables({name: np.array([[127.0, 9.0]]) for name in "ab"})
    report = audit(lambda: np.exp(p["a"][0, 1]) * p["b"][0, 1], weights="q4_0", dtype=F32)
    assert report.relative_error > 100 and report.advised_weights == {"a": "q8_0", "b": "q8_0"}


def variance(x):
    return np.mean(x * x, 1) - np.mean(x, 1) ** 2  # rounding


def test_a_line_is_blamed_if_the_weights_are_sound():
    w = autocast.as_variables(np.eye(64))
    report = audit(lambda x: variance(x @ w + 30), X, dtype=BF16, weights="q8_0")
    assert found(report) == marks(variance) and report.advised_weights is None
    assert report.findings[0].remaining_error < 0.1


def test_the_dtype_and_the_weights_are_both_to_blame():
    masters, run = stack(2, 1)
    params = autocast.as_variables(masters)

    def fn(x):
        return run(params, x), variance(x + 30)

    report = audit(fn, X, dtype=BF16, weights="q4_0")
    assert found(report) == marks(variance, run) and "each lose too much" in report.notes[0]
    assert all(x.remaining_error < 0.1 for x in report.findings)
    assert report.findings[1].advice.endswith("with work in float32.")


def test_a_function_that_is_not_repeatable_is_no_fault_of_the_weights():
    w, calls = autocast.as_variables(np.eye(64)), []
    report = audit(lambda x: calls.append(0) or x @ w * len(calls), X, weights="q8_0")
    assert "Two runs in float32 differ" in report.findings[0].advice and not report.weight_errors


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_layers(policy):
    parts = [layers.Embedding(9, 64, name="table"), layers.Dense(64, name="out", dtype=policy)]
    model, ids = train.Sequential(parts), np.array([[1, 2, 8]])
    model(ids)
    parts[0].embeddings[:, ::32] = 1
    parts[1].kernel[::32] = 0
    report = audit(model, ids, dtype=BF16, weights="q4_0")
    assert (report.findings[0].layer, report.weight_errors[0].label) == (
        "table",
        "table.embeddings",
    )
    assert audit(model, ids, dtype=BF16, weights=report.advised_weights).findings == []


def test_gradients():
    masters, run = stack(2, 1)
    params = autocast.as_variables(masters)
    step = autocast.value_and_grad(lambda x: np.sum(run(params, x) ** 2), params)
    report = audit(step, X, dtype=BF16, weights="q4_0")
    assert report.weight_errors[0].label == "h.1.up"
    assert audit(step, X, dtype=BF16, weights=report.advised_weights).findings == []


def test_an_update_that_replaces_a_held_variable():
    params = autocast.as_variables({"w": X})

    def update():
        params["w"] = params["w"] - X / 100  # master

    w, report = params["w"], audit(update, dtype=F32, weights="q8_0")
    assert found(report) == marks(update) and params["w"] is w


def test_weights_that_have_no_effect_are_noted():
    w = autocast.as_variables({"w": X, "b": X[0]})
    assert "'w.*' must match" in audit(lambda: +w["w"], weights={"w.*": "q4_0"}).notes[0]
    assert "No weight was held" in audit(lambda: +w["b"], weights="q4_0").notes[0]


def test_bad_arguments():
    mask = autocast.as_variables({"mask": np.full((2, 32), -np.inf)})["mask"]
    for options, message in [
        ({"dtype": "float32"}, "or float32 with weights="),
        ({"dtype": "float64", "weights": "q8_0"}, "can only audit"),
        ({"weights": "q3_0"}, "not a format for weights"),
        ({"weights": "q8_0"}, "cannot quantize 'mask'"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit(lambda: mask + 1, **options)


def test_each_form_of_the_report():
    from matplotlib import pyplot

    masters, run = stack(2, 1)
    params = autocast.as_variables(masters)
    report = audit(lambda x: run(params, x), X, dtype="float32", weights="Q4_0")
    fields, figure = json.loads(json.dumps(report.to_dict(), allow_nan=False)), report.plot()
    assert (fields["weights"], fields["advised_weights"]) == ("q4_0", report.advised_weights)
    assert fields["weight_errors"][0]["names"] == ["h.1.up"]
    assert fields["variables"][0]["format"] == "q4_0"
    for form in (str(report), report._repr_html_(), figure.get_suptitle()):
        assert "Audit in float32 with q4_0 weights: 1 finding" in form
    assert "held alone" in str(report) and "held alone" in report._repr_html_()
    pyplot.close(figure)


def test_quantized_parameters():
    masters, run = stack(2, 1)
    params = quantize(masters, "q4_0")
    for fn, args in [(run, (params, X)), (lambda ids: params["h.0.up"][ids], ([1],))]:
        report = audit(fn, *args, dtype=BF16)
        assert 0 < report.relative_error < 0.01 and not (report.findings or report.wide_arrays)
        (note,) = report.notes
        assert "same QuantizedArrays" in note


def test_findings_among_quantized_parameters():
    q, large = quantize(np.eye(64), "q8_0"), quantize(np.full((64, 2), 3000.0), "q8_0")

    def overflows(x):
        return abs(x) @ large  # overflow

    def cancels(x):
        shifted = (x + 30) @ q
        return variance(shifted)

    assert found(audit(overflows, X)) == marks(overflows)
    assert found(audit(cancels, X, dtype=BF16)) == marks(variance)
