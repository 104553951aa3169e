"""The goals of `calibrate`, its result, and what it refuses."""

import itertools

import numpy as np
import pytest
import scipy.special
from block_cases import decoded
from calibration_cases import (
    bits_of,
    calibrated,
    correlated,
    mlp,
    mlp_weights,
    normal,
    relative_error,
)
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from support import BF16, F32, F64, scope, seeds

import autocast
from autocast._calibration import allocation, probing, rounding
from autocast._numerics.dispatch.quantized import from_blocks
from autocast._numerics.formats import BLOCK_FORMATS

INPUTS = correlated(10, 30, 64)
HELD_OUT = INPUTS[4::5]


def two_outputs(w, x):
    return {"loud": 30 * x @ w["loud"], "quiet": x @ w["quiet"]}


PAIR = {"loud": normal(1, 64, 64), "quiet": normal(2, 64, 64)}


def test_more_bits_give_less_error_and_the_size_and_the_error_are_true():
    arrays, errors = mlp_weights(), []
    for bits in (4.5, 5.2, 6, 9, 17, 32):
        result = calibrated(mlp, arrays, INPUTS, bits=bits)
        assert result.bits == bits_of(result.weights) <= bits
        found = relative_error(mlp, result.weights, arrays, HELD_OUT)
        assert result.error == pytest.approx(found, rel=1e-2)
        errors.append(result.error)
    assert all(a > b for a, b in itertools.pairwise(errors)) and errors[-1] == 0


def test_a_tolerance_is_met_in_about_the_least_size():
    for tolerance in (0.02, 0.005, 1e-3, 1e-9):
        result = calibrated(mlp, mlp_weights(), INPUTS, tolerance=tolerance)
        assert result.error <= tolerance
        assert calibrated(mlp, mlp_weights(), INPUTS, bits=result.bits - 0.1).error > tolerance


def test_the_inputs_that_are_held_out_have_no_say_in_the_weights():
    changed = [normal(i, 30, 64) if i % 5 == 4 else x for i, x in enumerate(INPUTS)]
    first, again, other = (
        calibrated(mlp, mlp_weights(), x, bits=5.2) for x in (INPUTS, INPUTS, changed)
    )
    for name, q in first.weights.items():
        assert np.asarray(q).tobytes() == np.asarray(again.weights[name]).tobytes()
        assert np.asarray(q).tobytes() == np.asarray(other.weights[name]).tobytes()
    assert first.error == again.error != other.error


def test_bits_go_to_the_weight_that_matters():
    result = calibrated(two_outputs, PAIR, INPUTS, bits=6.5)
    assert result.formats == {"loud": "q8_0", "quiet": "iq4_nl"}
    loud, quiet = (x.sensitivity for x in result.choices)
    assert loud / quiet == pytest.approx(30, rel=0.3)


@pytest.mark.parametrize(
    "error",
    [
        lambda x, y: np.abs(x["quiet"] - y["quiet"]).max(),
        lambda x, y: 5 + np.mean((x["quiet"] - y["quiet"]) ** 2),
        lambda x, y: np.mean(x["quiet"].argmax(1) != y["quiet"].argmax(1)),
    ],
)
def test_a_users_error_decides_which_matters(error):
    result = calibrated(two_outputs, PAIR, [*normal(0, 10, 30, 64)], bits=6.5, error=error)
    assert result.formats == {"loud": "iq4_nl", "quiet": "q8_0"}
    outputs = (
        [two_outputs(w, x) for w in (result.weights, PAIR)] for x in normal(0, 10, 30, 64)[4::5]
    )
    assert result.error == pytest.approx(np.mean([error(*x) for x in outputs]), rel=1e-3)


def test_kl_is_of_logits_that_may_be_masked():
    def model(w, x):
        return np.where(np.arange(32) < 30, mlp(w, x), -np.inf)

    arrays = mlp_weights()
    result = calibrated(model, arrays, INPUTS, bits=5, error="KL")
    p, q = (
        scipy.special.softmax(model(w, np.concatenate(HELD_OUT)).astype(F64), 1)
        for w in (arrays, result.weights)
    )
    assert result.error == pytest.approx(scipy.special.rel_entr(p, q).sum(1).mean(), rel=1e-3)


def test_a_large_model_is_probed_in_groups_on_fewer_inputs(monkeypatch):
    calls = []

    def model(w, x):
        calls.append(x)
        return sum(x @ each["loud"] * 30 + x @ each["quiet"] for each in w)

    monkeypatch.setattr(probing, "_WORK", 1.5e8)
    result = calibrated(
        model, [{k: normal(i, 64, 64) for k in PAIR} for i in range(4)], INPUTS, bits=6.5
    )
    assert result.formats == {
        f"{i}.{k}": x for i in range(4) for k, x in [("loud", "q8_0"), ("quiet", "iq4_nl")]
    }
    assert len(calls) < 35


def test_weights_that_no_block_can_hold_or_that_make_nan_stay_wide():
    def model(w, x):
        return (
            x @ w["w"] / np.sqrt(w["variance"])
            + w["mask"]
            + 1e-9 * x @ w["huge"]
            + 1e12 * x @ w["tiny"]
        )

    arrays = {
        "w": normal(1, 64, 64),
        "huge": normal(2, 64, 64) * 1e9,
        "tiny": normal(3, 64, 64) * 1e-12,
    }
    arrays |= {"variance": 10 ** normal(4, 64), "mask": np.where(normal(5, 64) > 2, -np.inf, 0)}
    result = calibrated(model, arrays, INPUTS, tolerance=0.01)
    assert result.formats["mask"] == "float32" and result.formats["variance"] != "iq4_nl"
    assert result.error <= 0.01 and result.bits < 14


def test_the_result_runs_in_any_scope_is_saved_and_names_its_formats(tmp_path):
    arrays = {"[first]": normal(1, 64, 64), "rest": [normal(2, 64, 32), normal(3, 32)]}

    def model(w, x):
        return x @ w["[first]"] @ w["rest"][0] + w["rest"][1]

    result = calibrated(model, arrays, INPUTS, bits=5.7)
    with scope(BF16):
        assert relative_error(model, result.weights, arrays, HELD_OUT) < 1.5 * result.error
    autocast.save(tmp_path / "small", result.weights)
    assert np.array_equal(autocast.load(tmp_path / "small")["rest.0"], result.weights["rest"][0])
    assert autocast.quantize(arrays, result.formats)["[first]"].format == result.choices[0].format
    with scope(F32, weights=result.formats):
        assert (
            autocast.as_variables(arrays)["[first]"].read_value().format == result.choices[0].format
        )


def test_the_table_and_the_plot_keep_names_as_text(capsys):
    name = "<b>$\\bad{$\n"
    result = calibrated(lambda w, x: x @ w[name], {name: normal(1, 64, 8)}, INPUTS, bits=5.5)
    assert "100%" in capsys.readouterr().err
    headline, _, header, row = repr(result).splitlines()
    assert headline.startswith("5.50 bits") and "format" in header and "q5_0" in row
    assert "<b>" not in result._repr_html_()
    (figure := result.plot()).canvas.draw()
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[result.bits, result.error]]
    pyplot.close(figure)


@pytest.mark.parametrize("calls", [1, 5, 15, 30, 52, None])
def test_ctrl_c_or_a_function_that_writes_leaves_all_as_it_was(calls):
    arrays, count, inputs = mlp_weights(), itertools.count(1), [x.copy() for x in INPUTS]
    variables = autocast.as_variables(arrays)

    def model(x):
        variables["bias"].assign_add(np.ones(64))
        x *= 2
        if next(count) == calls:
            raise KeyboardInterrupt
        return mlp(variables, x)

    if calls:
        with pytest.raises(KeyboardInterrupt):
            autocast.calibrate(model, variables, inputs, bits=5)
    else:
        autocast.calibrate(model, variables, inputs, bits=5)
    assert np.array_equal(inputs, INPUTS)
    for name, variable in variables.items():
        assert type(variable.read_value()) is np.ndarray and np.array_equal(variable, arrays[name])


def test_a_branch_that_only_a_held_out_input_takes_gets_its_bits():
    inputs = [(x, "loud") for x in INPUTS[:4]] + [(INPUTS[4], "quiet")]
    result = calibrated(lambda w, x: x[0] @ w[x[1]], PAIR, inputs, tolerance=0.01)
    assert result.error <= 0.01 and result.bits <= 8.5


def test_bits_that_are_spare_go_to_a_weight_that_is_not_read():
    result = calibrated(lambda w, x: x @ w["loud"], PAIR, INPUTS, bits=32)
    assert result.formats["quiet"] == "float32"


def test_a_tolerance_is_not_met_by_the_luck_of_one_number():
    def score(w, x):
        return mlp(w, x)[0]

    for seed in range(8):
        result = calibrated(score, mlp_weights(), normal(seed, 5, 64), tolerance=0.02)
        assert relative_error(score, result.weights, mlp_weights(), normal(9, 99, 64)) < 0.04


def test_a_mask_does_not_drown_the_relative_error():
    def model(w, x):
        return np.where(np.arange(32) < 30, mlp(w, x), -1e9)

    result = calibrated(model, mlp_weights(), INPUTS, tolerance=0.002)
    found = relative_error(lambda w, x: mlp(w, x)[:, :30], result.weights, mlp_weights(), HELD_OUT)
    assert result.error == pytest.approx(found, rel=1e-2)


def test_a_function_that_keeps_a_copy_of_a_weight_is_refused():
    kept = []

    def model(w, x):
        kept.extend([] if kept else [w["loud"].T.copy()])
        return x @ kept[0] @ w["quiet"]

    with pytest.raises(ValueError, match="'loud' in its first call alone"):
        calibrated(model, PAIR, INPUTS, bits=5)


def with_nan(w, x):
    return mlp(w, x) * (np.nan if np.array_equal(x, INPUTS[9]) else 1)


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("model", "changes", "error", "words"),
    [
        (mlp, {"inputs": INPUTS[:1]}, ValueError, "too few inputs: got 1"),
        (mlp, {"inputs": iter([])}, ValueError, "too few inputs: got 0"),
        (mlp, {"inputs": {"x": 1}}, TypeError, "must be a list"),
        (lambda w, x: mlp(w, x) * RNG.random(), {}, ValueError, "not repeatable"),
        (lambda w, x: (mlp(w, x), RNG.integers(99, size=9)), {}, ValueError, "not repeatable"),
        (lambda w, x: mlp(mlp_weights(), x), {}, ValueError, "uses no variable"),
        (with_nan, {}, ValueError, "input 9 has NaN"),
        (lambda w, x: mlp(w, x).argmax(1), {}, ValueError, "no floats"),
        (lambda w, x: (mlp(w, row) for row in x), {}, TypeError, "did not run"),
        (lambda w, x: [mlp(w, x), slice(x)], {}, TypeError, "returned a slice"),
        (lambda w, x: mlp(w, x)[:, :1], {"error": "kl"}, ValueError, "two or more logits"),
        (mlp, {"bits": 3}, ValueError, "cannot reach 3 bits.*best is 4.25"),
        (mlp, {"bits": None}, ValueError, "one goal"),
        (mlp, {"tolerance": 0.1}, ValueError, "one goal"),
        (mlp, {"bits": np.nan}, ValueError, "bits must be"),
        (mlp, {"bits": "4"}, TypeError, "bits must be"),
        (mlp, {"error": "mse"}, ValueError, "'relative', 'kl'"),
        (mlp, {"error": np.subtract}, TypeError, "must return a number"),
        (
            mlp,
            {"bits": None, "tolerance": 0.5, "error": lambda x, y: 1 + np.abs(x - y).max()},
            ValueError,
            "best is an error of 1, at 32.00 bits",
        ),
    ],
)
def test_what_is_refused(model, changes, error, words):
    with pytest.raises(error, match=words):
        calibrated(model, mlp_weights(), **{"inputs": INPUTS, "bits": 5} | changes)


def test_plain_arrays_are_refused():
    with pytest.raises(ValueError, match=r"no variable.*as_variables"):
        autocast.calibrate(lambda x: x, mlp_weights(), INPUTS, bits=5)


@pytest.mark.parametrize("name", rounding.GRIDS)
def test_the_cost_of_rounding_is_that_of_the_blocks_as_gguf_decodes_them(name):
    x, rows = np.concatenate(INPUTS), normal(0, 20, 64)
    rows[3], rows[4, :32] = 0, 1e-30
    factors = rounding.factors_of(x.T @ x, len(x), np.ones(64, bool), False)
    blocks, cost = rounding.round_rows(rounding.GRIDS[name], rows, factors)
    errors = rows - decoded(from_blocks(blocks, BLOCK_FORMATS[name], rows.shape, 1))
    terms = errors[:, factors.order].astype(F64) @ factors.upper
    assert cost == pytest.approx(np.sum(terms**2 * factors.weights), rel=1e-3)
    assert not errors[3].any()


@given(seeds, st.integers(1, 5))
def test_the_frontier_is_that_of_trying_every_choice(seed, count):
    rng = np.random.default_rng(seed)
    sizes, costs = rng.integers(1, 50, (count, 3)), rng.random((count, 3))
    frontier, tensors = allocation.Frontier(sizes, costs), np.arange(count)
    ways = np.array([*itertools.product(range(3), repeat=count)])
    all_sizes, all_costs = (x[tensors, ways].sum(1) for x in (sizes, costs))
    for size in np.unique(all_sizes):
        chosen = frontier.choices(np.searchsorted(frontier.sizes, size, "right") - 1)
        assert sizes[tensors, chosen].sum() <= size
        assert costs[tensors, chosen].sum() == pytest.approx(all_costs[all_sizes <= size].min())


def test_floats_that_are_no_variables_count_in_the_size():
    w = {"w": autocast.as_variables(normal(1, 64, 64)), "fixed": normal(2, 64, 16)}
    result = autocast.calibrate(lambda x: x @ w["w"] @ w["fixed"], w, INPUTS[:2], bits=12)
    assert result.bits == pytest.approx(bits_of(result.weights)) and result.bits <= 12
