"""However a function gets at a weight, its products give the axis and shape the codes."""

import concurrent.futures

import numpy as np
import pytest
import scipy.special
from block_cases import decoded
from calibration_cases import bits_of, calibrated, correlated, normal, relative_error
from support import BF16, F32, scope
from test_examples import small_gpt2

import autocast
from autocast import layers, nn, train
from autocast._calibration import statistics


def in_a_thread(w, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x @ w).result()


def in_a_scope(w, x):
    with scope(BF16):
        return x @ w


def sliced(w, x):
    return np.hstack([x @ w[:, :24], x[:, ::-1] @ w[:, 24:]])


# The weight's shape, the axis that its blocks must take, and its use on inputs 64 wide.
USES = {
    "on the right": ((64, 48), 0, lambda w, x: x @ w),
    "transposed": ((48, 64), 1, lambda w, x: np.dot(x, w.T)),
    "on the left": ((48, 64), 1, lambda w, x: w @ x.T),
    "a vector at a time": ((48, 64), 1, lambda w, x: np.stack([w.dot(row) for row in x])),
    "inner": ((48, 64), 1, lambda w, x: np.inner(x, w)),
    "einsum": ((3, 64, 16), 1, lambda w, x: np.einsum("td,hdk->htk", x, w)),
    "two summed axes": ((32, 48, 2), 0, lambda w, x: np.einsum("tab,bna", x.reshape(-1, 2, 32), w)),
    "reshaped": ((64, 3, 16), 0, lambda w, x: x @ w.reshape(64, -1)),
    "copied by a reshape": ((3, 64, 16), 1, lambda w, x: x @ w.transpose(1, 0, 2).reshape(64, -1)),
    "sliced": ((64, 48), 0, sliced),
    "sliced along the sum": ((128, 48), 0, lambda w, x: x @ w[:64] + x[::-1, ::-1] @ w[64:]),
    "split": ((64, 48), 0, lambda w, x: np.hstack([x @ part for part in np.split(w, 3, 1)])),
    "stacked": ((2, 64, 32), 1, lambda w, x: np.hstack([x @ w[0], x[:, ::-1] @ w[1]])),
    "batched": ((2, 64, 32), 1, lambda w, x: np.stack([x, x[:, ::-1]]) @ w),
    "heads of one axis": ((128, 32), 0, lambda w, x: np.stack([x, -x]) @ w.reshape(2, 64, 32)),
    "some rows": ((48, 64), 1, lambda w, x: x @ w[np.argsort(x[0, :48])[:20]].T),
    "twice": ((64, 48), 0, lambda w, x: x @ w + np.roll(x, 5, 1) @ w),
    "scaled": ((64, 48), 0, lambda w, x: x @ (w / 8).astype(F32)),
    "scaled from the left": ((64, 48), 0, lambda w, x: x @ -(2 * w)),
    "a short block": ((57, 48), 0, lambda w, x: x[:, :57] @ w),
    "before SciPy": ((64, 48), 0, lambda w, x: scipy.special.erf(np.asarray(x @ w) / 50)),
    "full_precision": ((64, 48), 0, autocast.full_precision(lambda w, x: x @ w)),
    "in its own scope": ((64, 48), 0, in_a_scope),
    "in a thread": ((64, 48), 0, in_a_thread),
    "nn.conv": ((16, 64, 3), 1, lambda w, x: nn.conv(x.T, w)),
    "nn.conv in groups": ((32, 32, 1), 1, lambda w, x: nn.conv(x.T, w, groups=2)),
}


@pytest.mark.parametrize("name", USES)
def test_the_products_give_the_axis_and_halve_the_error(name):
    shape, axis, use = USES[name]
    w, inputs, others = normal(5, *shape), correlated(5, 80, 64), correlated(2, 80, 64, seed=7)
    nearest = autocast.quantize(w, "iq4_nl", axis=axis)
    result = calibrated(use, w, inputs, bits=bits_of(nearest))
    assert (result.weights.format, result.weights.axis) == ("iq4_nl", axis)
    errors = [relative_error(use, decoded(q), w, others) for q in (result.weights, nearest)]
    assert errors[0] < 0.7 * errors[1]
    assert result.choices[0].use == "products"


OTHER_USES = {
    "rows": lambda w, x: w[np.argsort(x[0])[:9] % 48] * 2,
    "elementwise": lambda w, x: np.tanh(w * x[0]),
    "converted": lambda w, x: x.dot(np.asarray(w).T),
    "numpy()": lambda w, x: x @ (w.numpy() if hasattr(w, "numpy") else w).copy().T + w[0, 0],
    "joined": lambda w, x: x @ np.concatenate([w, w]).T,
    "three operands": lambda w, x: np.einsum("tk,nk,tk->tn", x, w, x),
    "a diagonal": lambda w, x: np.einsum("ii,ti->t", w[:, :48], x[:, :48]),
    "rows that are flattened": lambda w, x: (
        w[np.array([[1, 7], [9, 2]])].reshape(2, -1) @ x[:2].ravel()
    ),
    "written to": lambda w, x: np.add(y := w.copy(), x[0], out=y),
    "returned": lambda w, x: w,
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_is_measured_all_the_same(name):
    use, w, inputs = OTHER_USES[name], normal(5, 48, 64), correlated(2, 20, 64)
    result = calibrated(use, w, inputs, bits=5.5)
    assert result.weights.format == "q5_0"
    found = relative_error(use, decoded(result.weights), w, inputs[1:])
    assert result.error == pytest.approx(found, rel=1e-3) and 0 < found < 0.15


def test_tied_weights_stay_tied_and_count_once():
    def model(w, ids):
        return np.tanh((w["table"][ids] + 1) @ w["mix"]) @ w["head"]

    arrays = {"table": (table := normal(1, 96, 64)), "mix": normal(2, 64, 64) / 8, "head": table.T}
    arrays["again"] = table
    result = calibrated(model, arrays, np.arange(96).reshape(4, 24), bits=5.5)
    w = result.weights
    assert w["again"] is w["table"] and np.shares_memory(
        *(w[x].to_blocks() for x in ("head", "table"))
    )
    assert (w["table"].axis, w["head"].axis, len(result.choices)) == (1, 0, 2)
    assert result.bits == bits_of(w) <= 5.5
    assert result.choices[0].use == "products, other"
    assert result.formats.keys() == arrays.keys()


def test_a_weight_that_is_summed_over_both_axes_beats_nearest_in_both():
    def model(w, x):
        return np.tanh(x @ w / 16) @ w.T

    w, inputs, others = normal(1, 64, 64), correlated(5, 80, 64), correlated(2, 80, 64, seed=7)
    error = relative_error(model, calibrated(model, w, inputs, bits=4.5).weights, w, others)
    for axis in (0, 1):
        assert error < relative_error(model, autocast.quantize(w, "iq4_nl", axis=axis), w, others)


def test_what_is_not_used_takes_the_least_and_what_is_not_floats_passes_through():
    arrays = {"used": normal(1, 64, 64), "unused": normal(2, 64, 64), "heads": 4}
    variables = autocast.as_variables(arrays) | {"steps": autocast.Variable(np.arange(3))}
    result = autocast.calibrate(
        lambda x: x @ variables["used"], variables, correlated(2, 9, 64), bits=6.5
    )
    assert result.formats == {"used": "q8_0", "unused": "mxfp4"}
    assert [x.use for x in result.choices] == ["products", "none"]
    assert repr(result).splitlines()[1].endswith("nothing of them: unused")
    assert result.weights["heads"] == 4 and type(result.weights["steps"]) is np.ndarray


def test_a_sum_that_is_wider_than_a_segment(monkeypatch):
    monkeypatch.setattr(statistics, "_WIDEST", 64)
    w, use = normal(5, 150, 48), lambda w, x: x @ w
    inputs, others = correlated(5, 80, 150), correlated(2, 80, 150, seed=7)
    nearest = autocast.quantize(w, "iq4_nl", axis=0)
    result = calibrated(use, w, inputs, bits=bits_of(nearest))
    assert relative_error(use, result.weights, w, others) < 0.7 * relative_error(
        use, nearest, w, others
    )


def test_a_decoder_beats_rounding_to_nearest():
    def model(w, ids):
        gpt2 = small_gpt2(lambda _: w)
        return gpt2.logits(gpt2.hidden(ids, {}))

    arrays = {name: np.float32(x) for name, x in small_gpt2(dict).weights.items()}
    ids = np.random.default_rng(0).integers(0, len(arrays["wte.weight"]), (24, 12))
    nearest = autocast.quantize(arrays, "iq4_nl")
    result = calibrated(model, arrays, ids[:12], bits=bits_of(nearest))
    errors = [relative_error(model, w, arrays, ids[12:]) for w in (result.weights, nearest)]
    assert errors[0] < 0.8 * errors[1]


def test_a_model_of_layers_is_calibrated_and_restored(tmp_path):
    model = train.Sequential([layers.Conv1D(32, 3), layers.LSTM(32), layers.Dense(32)])
    inputs = correlated(4, 16, 6, 32)
    expected = model(inputs[-1])
    result = autocast.calibrate(model, model.weights, inputs, bits=6)
    assert [x.axis for x in result.choices if len(x.shape) > 1] == [1, 0, 0, 0]
    autocast.save(tmp_path / "small", result.weights)
    autocast.restore(tmp_path / "small", model.weights)
    error = np.linalg.norm(model(inputs[-1]) - expected) / np.linalg.norm(expected)
    assert error == pytest.approx(result.error, rel=1e-3)


@pytest.mark.parametrize("axis", [0, 1])
def test_blocks_run_along_the_axis_that_does_more_work(axis):
    def both_ways(w, x):
        matrix = w["w"].T if axis else w["w"]
        return np.vstack([x @ matrix, x[:1] @ matrix.T])

    result = calibrated(both_ways, {"w": normal(1, 64, 64)}, correlated(2, 30, 64), bits=5)
    assert result.weights["w"].axis == axis
