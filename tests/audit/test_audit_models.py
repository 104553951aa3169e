"""Audits of gradients and of layers."""

import numpy as np
import pytest
from marking import marks
from support import BF16, F16, F32, assert_same, wrapper
from test_examples import small_gpt2

import autocast
from autocast import audit, layers, train, value_and_grad

X = np.array([[1.0, 2, 300, 400], [-5, 0.5, 3, 1]])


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


def test_the_suggested_scale_suits_a_narrow_loss():
    w = wrapper(np.full(4, 0.01, F32))

    def loss(x, scale=1):
        return np.mean(np.square(x * w)) * 1e-6 * scale

    report = audit(value_and_grad(loss, w), np.tile(X / 100, (50, 1)))
    assert report.loss_scale == 2**13
    assert "gradient of mean" in [finding.operation for finding in report.findings]
    assert np.isfinite(audit(value_and_grad(loss, w), X, report.loss_scale).relative_error)


def test_a_loss_scale_that_does_not_help_is_not_given():
    w = wrapper(np.ones(2, F32))

    def loss(x):
        large, small = np.sum(x * w[0], dtype=F32), np.sum(x * w[1], dtype=F32)
        return large * 1e2 + small * 1e-14

    report = audit(value_and_grad(loss, w), np.ones(4))
    assert (report.findings[0].kind, report.loss_scale) == ("underflow", None)
    assert "loss scaling" not in str(report)


def test_the_advice_for_a_layer():
    def made(policy):
        options = {"kernel_initializer": layers.initializers.Constant(30)}
        first = layers.Dense(4, name="first", dtype="mixed_float16", **options)
        return train.Sequential([first, layers.Dense(4, name="last", dtype=policy, **options)])

    (finding,) = audit(made("mixed_float16"), X).findings
    assert "Give dtype='float32' to the layer 'last'" in finding.advice
    mended, exact = made("float32")(X), X @ np.full((4, 4), 30.0) @ np.full((4, 4), 30.0)
    assert finding.remaining_error == pytest.approx(np.abs(mended / exact - 1).max(), rel=0.05)
