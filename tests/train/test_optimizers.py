"""The optimizers against their papers' formulas in float64, and loss scaling."""

import math
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from support import BF16, COPIERS, F16, F32, assert_same, peak_bytes, scope, wrapper

import autocast
from autocast import IndexedSlices, Variable, cast, train, value_and_grad
from autocast.train import SGD, Adam, AdamW, LossScaleOptimizer, RMSprop

INF, NAN = np.inf, np.nan


def sgd(w, gs, momentum=0, nesterov=False):
    v = 0
    for g in gs:
        v = momentum * v - 0.1 * g
        w = w + (momentum * v - 0.1 * g if nesterov else v)
    return w


def rmsprop(w, gs, momentum=0, centered=False):
    square = mean = v = 0
    for g in gs:
        square, mean = 0.9 * square + 0.1 * g * g, 0.9 * mean + 0.1 * g
        v = momentum * v + 0.1 * g / np.sqrt(square - centered * mean**2 + 1e-7)
        w = w - v
    return w


def adam(w, gs, amsgrad=False, weight_decay=0, beta_2=0.999):
    m = v = top = 0
    for t, g in enumerate(gs, 1):
        m, v = 0.9 * m + 0.1 * g, beta_2 * v + (1 - beta_2) * g * g
        top = np.maximum(top, v) if amsgrad else v
        rate = 0.1 * math.sqrt(1 - beta_2**t) / (1 - 0.9**t)
        w = w * (1 - 0.1 * weight_decay) - rate * m / (np.sqrt(top) + 1e-7)
    return w


CASES = [
    (SGD, sgd, {}),
    (SGD, sgd, {"momentum": 0.9}),
    (SGD, sgd, {"momentum": 0.9, "nesterov": True}),
    (RMSprop, rmsprop, {}),
    (RMSprop, rmsprop, {"momentum": 0.5, "centered": True}),
    (Adam, adam, {}),
    (Adam, adam, {"amsgrad": True, "beta_2": 0.5}),
    (AdamW, adam, {"weight_decay": 0.3}),
]


def test_every_optimizer_has_a_case():
    found = {x for x in map(vars(train).get, train.__all__) if hasattr(x, "apply_gradients")}
    assert found == {train.Optimizer, LossScaleOptimizer, *(cls for cls, _, _ in CASES)}


@pytest.mark.parametrize(("cls", "reference", "options"), CASES)
@pytest.mark.parametrize("sparse", [False, True])
def test_formulas(cls, reference, options, sparse):
    rng = np.random.default_rng(0)
    start, optimizer = rng.normal(size=(5, 2)), cls(0.1, **options)
    w, steps = wrapper(start, F32), []
    for _ in range(6):
        values, rows = cast(rng.normal(size=(4, 2)), BF16), rng.integers(-5, 5, 4)
        steps.append(np.zeros((5, 2)))
        np.add.at(steps[-1], rows, values.astype(float))
        with scope(BF16):
            gradient = IndexedSlices(values, rows) if sparse else steps[-1]
            assert optimizer.apply_gradients([(gradient, w)]) is True
    np.testing.assert_allclose(w.numpy(), reference(start, steps, **options), atol=2e-6)
    assert optimizer.iterations == 6
    assert {slot.dtype for slot in optimizer.variables[1:]} <= {F32}


def test_plain_sgd_touches_only_the_rows_named():
    table, optimizer = wrapper(np.ones((100_000, 8), F32)), SGD(1, clipnorm=100)
    with scope(F16):
        assert peak_bytes(lambda: optimizer.minimize(lambda: table[[3, 3]].sum(), table)) < 50_000
    assert table[2:4, 0].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clipvalue": 3.5}, [3, 3.5, -3.5]),
        ({"clipnorm": 1}, [0.6, 0.8, -1]),
        ({"global_clipnorm": 6.5}, [1.5, 2, -6]),
        ({"global_clipnorm": 20}, [3, 4, -12]),
    ],
)
def test_clipping_follows_unscaling(options, expected):
    a, b = Variable([0.0, 0.0]), Variable(0.0)
    optimizer = LossScaleOptimizer(SGD(1, **options), initial_scale=1024)
    optimizer.minimize(lambda: a @ np.array([3, 4]) - 12 * b, {"a": a, "b": b})
    np.testing.assert_allclose([*-a.numpy(), -b.numpy()], expected, rtol=1e-6)


def test_a_huge_gradient_is_clipped_and_not_lost():
    v = Variable([0.0, 0.0])
    SGD(1, clipnorm=1).apply_gradients([([3e30, 4e30], v)])
    np.testing.assert_allclose(v.numpy(), [-0.6, -0.8], rtol=1e-6)


def test_schedules_constraints_and_exclusions():
    v, kept = wrapper(1.0, constraint=lambda x: np.maximum(x, -1.5)), Variable(1.0, name="a.bias")
    optimizer = SGD(lambda step: 2.0**-step)
    found = [optimizer.apply_gradients([(1.5, v), (None, kept)]) and float(v) for _ in range(3)]
    assert (found, optimizer.learning_rate) == ([-0.5, -1.25, -1.5], 0.125)
    optimizer = SGD(1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply_gradients([(0, v), (0, kept)])
    assert (float(v), float(kept)) == (-0.75, 1)


def test_adam_on_a_float16_weight_with_no_gradient():
    v, optimizer = Variable(1.0, dtype=F16), Adam()
    optimizer.apply_gradients([(np.float16(0), v)])
    assert (float(v), optimizer.variables[1].dtype) == (1, F32)


def test_two_wrappers_share_their_state_and_take_one_step():
    v, optimizer = Variable(0.0), SGD(1, momentum=0.5)
    a, b = map(autocast.create_autocast_variable, (v, v))
    optimizer.minimize(lambda: a + b, [a, b])
    optimizer.minimize(lambda: a + b, b)
    assert (float(v), len(optimizer.variables)) == (-5, 2)


def test_a_bad_step_changes_nothing():
    v, other, optimizer = Variable([1.0]), Variable([1.0, 2.0]), Adam()
    for error, text, rest in [
        (ValueError, "shape", (np.ones(3), other)),
        (IndexError, "out of bounds", (IndexedSlices([1.0], [2]), other)),
        (ValueError, "twice", ([2.0], v)),
        (TypeError, "pairs", (other, np.ones(2))),
        (TypeError, "int64", (1, Variable(1))),
        (TypeError, "real", ([1j, 1j], other)),
    ]:
        with pytest.raises(error, match=text):
            optimizer.apply_gradients([([1.0], v), rest])
    with pytest.raises(ValueError, match="no gradient"):
        optimizer.apply_gradients([(None, v)])
    assert (v.numpy(), len(optimizer.variables), optimizer.iterations) == (1, 1, 0)


def test_ctrl_c_waits_for_the_step():
    def interrupt(value):
        signal.raise_signal(signal.SIGINT)
        return value + 10

    a, b = Variable(0.0, constraint=interrupt), Variable(0.0, constraint=lambda x: x + 10)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            SGD(1).apply_gradients([(1, a), (1, b)])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (float(a), float(b)) == (9, 9)


# Loss scaling


def test_defaults():
    optimizer = LossScaleOptimizer(inner := SGD())
    assert_same(optimizer.loss_scale, np.float32(32768))
    assert (optimizer.dynamic_growth_steps, optimizer.min_scale, optimizer.dynamic) == (2000, 1, 1)
    optimizer.learning_rate = 0.5
    assert (optimizer.inner_optimizer, inner.learning_rate) == (inner, 0.5)
    fixed = LossScaleOptimizer(SGD(), False, 8)
    assert (fixed.dynamic_growth_steps, fixed.dynamic_counter, fixed.initial_scale) == (
        None,
        None,
        8,
    )


def test_the_course_of_a_dynamic_scale():
    v, optimizer, found = Variable(10.0), LossScaleOptimizer(SGD(1), True, 4, 2), []
    for g in (1, 1, 1, INF, NAN, INF, INF, 1):
        applied = optimizer.apply_gradients([(g, v)])
        found.append((applied, float(v), optimizer.loss_scale, optimizer.dynamic_counter))
    assert found == [
        *[(True, 9, 4, 1), (True, 8, 8, 0), (True, 7, 8, 1), (False, 7, 4, 0)],
        *[(False, 7, 2, 0), (False, 7, 1, 0), (False, 7, 1, 0), (True, 6, 1, 1)],
    ]
    assert (optimizer.iterations, optimizer.skipped_steps) == (4, 4)


@given(st.lists(st.sampled_from([1.0, -2.0, INF, NAN]), max_size=12), st.booleans(), st.booleans())
def test_skipped_steps_leave_no_trace(gradients, dynamic, sparse):
    v, twin, plain = Variable([1.0]), Variable([1.0]), Adam(0.1, clipvalue=1)
    optimizer = LossScaleOptimizer(Adam(0.1, clipvalue=1), dynamic, 8)
    for g in gradients:
        gradient = IndexedSlices([g], [0]) if sparse else [g]
        assert optimizer.apply_gradients([(gradient, v)]) == math.isfinite(g)
        if math.isfinite(g):
            plain.apply_gradients([([g], twin)])
    state = zip([v, *optimizer.inner_optimizer.variables], [twin, *plain.variables], strict=True)
    assert all(a.numpy() == b.numpy() for a, b in state)
    assert optimizer.skipped_steps == len(gradients) - plain.iterations
    assert optimizer.loss_scale == (max(1, 8 / 2**optimizer.skipped_steps) if dynamic else 8)


@pytest.mark.parametrize(
    ("options", "count", "floor"),
    [
        ({}, 115, 1),
        ({"min_scale": 0.25}, 117, 0.25),
        ({"dynamic": False, "initial_scale": 8}, 100, 8),
    ],
)
def test_the_scale_does_not_collapse(options, count, floor):
    v, optimizer = Variable(1.0, name="culprit"), LossScaleOptimizer(SGD(1), **options)
    for _ in range(count - 1):
        optimizer.apply_gradients([(NAN, v)])
    with pytest.raises(FloatingPointError, match="'culprit'"):
        optimizer.apply_gradients([(NAN, v)])
    assert optimizer.minimize(lambda: v * 3, v)
    assert (float(v), optimizer.loss_scale) == (-2, floor)


def test_the_scale_does_not_grow_beyond_float32():
    optimizer = LossScaleOptimizer(SGD(), True, 2.0**127, 1)
    optimizer.apply_gradients([(1, Variable(1.0))])
    assert optimizer.loss_scale == 2.0**127


def test_scaling_and_unscaling_are_in_float32():
    optimizer = LossScaleOptimizer(SGD())
    with scope(F16):
        assert_same(optimizer.get_scaled_loss(cast(2.0, F16)), np.float32(65536))
        assert optimizer.get_scaled_loss(lambda: 3.0)() == 3 * 32768
        tiny = cast(np.full(1, 2.0**-14), F16)
        found = optimizer.get_unscaled_gradients({"a": [tiny, None, IndexedSlices(tiny, [0])]})["a"]
    assert_same(found[0], np.full(1, 2.0**-29, F32))
    assert (found[1], found[2].values, found[2].indices) == (None, 2.0**-29, [0])


def test_gradients_must_be_unscaled():
    v, optimizer = Variable(1.0), LossScaleOptimizer(SGD(1))
    grad = value_and_grad(lambda: optimizer.get_scaled_loss(v * 2), v)()[1]
    with pytest.raises(RuntimeError, match="get_unscaled_gradients"):
        optimizer.apply_gradients([(grad, v)])
    assert optimizer.apply_gradients([(optimizer.get_unscaled_gradients(grad), v)])
    with pytest.raises(RuntimeError, match="unscaled"):
        optimizer.minimize(optimizer.get_scaled_loss(lambda: v * 2), v)
    assert float(v) == -1


def through_a_file(path):
    def copier(pair):
        autocast.save(path, {"v": pair[0], "optimizer": pair[1].variables})
        v, optimizer = Variable(0.0), LossScaleOptimizer(Adam())
        optimizer.build(v)
        autocast.restore(path, {"v": v, "optimizer": optimizer.variables})
        return v, optimizer

    return copier


@pytest.mark.parametrize("copier", [None, *COPIERS[1:]])
def test_the_whole_state_survives(copier, tmp_path):
    v, optimizer = wrapper(1.0), LossScaleOptimizer(Adam(), True, 8, 3, min_scale=4)
    for g in (1, 2):
        optimizer.apply_gradients([(g, v)])
    twin, copied = (copier or through_a_file(tmp_path / "state"))((v, optimizer))
    optimizer.apply_gradients([(5, v)])
    copied.apply_gradients([(5, twin)])
    assert (copied.loss_scale, copied.min_scale, float(twin)) == (16, 4, float(v))


def test_bad_arguments():
    wrapped = LossScaleOptimizer(SGD())
    for error, call in [
        (TypeError, lambda: LossScaleOptimizer("sgd")),
        (TypeError, lambda: LossScaleOptimizer(wrapped)),
        (TypeError, lambda: LossScaleOptimizer(SGD(), 1024)),
        (ValueError, lambda: LossScaleOptimizer(SGD(), False)),
        (ValueError, lambda: LossScaleOptimizer(SGD(), False, 2, 10)),
        (ValueError, lambda: LossScaleOptimizer(wrapped.inner_optimizer)),
        (ValueError, lambda: LossScaleOptimizer(SGD(), initial_scale=-1)),
        (ValueError, lambda: LossScaleOptimizer(SGD(), initial_scale=2, min_scale=4)),
        (AttributeError, lambda: setattr(wrapped, "loss_scale", 1)),
        (ValueError, lambda: SGD(-1)),
        (ValueError, lambda: SGD(NAN)),
        (ValueError, lambda: Adam(beta_1=1)),
        (ValueError, lambda: Adam(clipnorm=1, clipvalue=1)),
        (TypeError, lambda: Adam(lr=1)),
    ]:
        with pytest.raises(error):
            call()


# Each ingredient is needed


def fitted(w, optimizer, dtype, size):
    """Return `w` after 200 steps on ``size * (w - 2)**2``. A product makes an activation of `w`."""
    loss = autocast.full_precision(lambda y: size * (y - 2) ** 2, cast_back=False)
    with scope(dtype):
        for _ in range(200):
            optimizer.minimize(lambda: loss(w[None] @ np.ones(1)), w)
    return float(w.numpy())


def test_gradients_vanish_without_loss_scaling():
    assert fitted(wrapper(1.0), LossScaleOptimizer(SGD(1e8), False, 1), F16, 1e-9) == 1
    assert fitted(wrapper(1.0), SGD(1e8), F16, 1e-9) == pytest.approx(2, 1e-3)
    assert fitted(wrapper(1.0), LossScaleOptimizer(SGD(1e8)), F16, 1e-9) == pytest.approx(2, 1e-3)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_small_updates_vanish_without_masters(dtype):
    assert fitted(Variable(1.0, dtype=dtype), SGD(2e-4, rounding="nearest"), dtype, 1) == 1
    assert fitted(wrapper(1.0), SGD(2e-4), dtype, 1) == pytest.approx(2 - 0.9996**200, 1e-3)


def test_state_is_in_the_order_of_the_variables_whichever_is_used_first():
    a, b, optimizer = Variable(1.0, name="a"), Variable(1.0, name="b"), SGD(momentum=0.5)
    optimizer.minimize(lambda: b * b, [a, b])
    assert [v.name for v in optimizer.variables] == ["iterations", "a.velocity", "b.velocity"]


def test_settings_reach_the_inner_optimizer():
    optimizer = LossScaleOptimizer(inner := SGD(momentum=0.5))
    optimizer.lr, optimizer.clipnorm = 0.25, 2
    assert (inner.learning_rate, inner.clipnorm, optimizer.momentum) == (0.25, 2, 0.5)


@pytest.mark.parametrize("sparse", [False, True])
def test_stochastic_rounding_keeps_small_updates_on_average(sparse):
    def trained(**options):
        v, optimizer = Variable(np.ones((2, 5000)), dtype=BF16), SGD(1e-3, **options)
        for _ in range(100):
            ones = np.ones(5000)
            optimizer.apply_gradients([(IndexedSlices(ones, 1) if sparse else [0 * ones, ones], v)])
        return v.numpy().astype(float)

    found = trained()
    assert (trained(rounding="nearest") == 1).all() and (found[0] == 1).all()
    assert found[1].mean() == pytest.approx(0.9, abs=1e-3)
    assert (found == trained(rounding="stochastic")).all()
    assert (found != trained(rounding="stochastic", seed=1)).any()


def test_pure_bfloat16_trains_on_digits_only_with_stochastic_rounding():
    x, y = load_digits(return_X_y=True)
    x = (x / 16 - (x / 16).mean(0)).astype(F32)
    start = np.random.default_rng(0).choice([-1.5, 1.5], (64, 10))
    crossentropy = train.losses.SparseCategoricalCrossentropy(from_logits=True)

    def accuracy(dtype, **options):
        w, optimizer = Variable(start, dtype=dtype), Adam(0.002, beta_1=0.5, **options)
        with scope(dtype):
            for step in range(2500):
                rows = slice(step % 6 * 250, (step % 6 + 1) * 250)
                optimizer.minimize(lambda rows=rows: crossentropy(y[rows], x[rows] @ w), w)
            return np.mean((x[:1500] @ w).argmax(1) == y[:1500])

    assert accuracy(BF16, rounding="nearest") < 0.3
    assert accuracy(BF16) == pytest.approx(accuracy(F32), abs=0.01)


@pytest.mark.parametrize("size", [4, 40_000])
def test_a_setting_in_float64_widens_nothing(size):
    v, optimizer = wrapper(np.ones(size, np.float32)), train.SGD(0.5, momentum=0.9)
    optimizer.momentum = optimizer.weight_decay = np.float64(0.5)
    optimizer.apply_gradients([(np.ones(size), v)])
    assert (v.dtype, optimizer.variables[1].dtype, v[0]) == (np.float32, np.float32, 0.25)


@given(st.lists(st.sampled_from([3.0, np.inf, np.nan]), max_size=20))
def test_a_scale_by_itself(gradients):
    scaling = train.LossScale(initial_scale=4, dynamic_growth_steps=2)
    scale, good = 4, 0
    for gradient in gradients:
        found = scaling.unscale_and_update({"w": np.float16([gradient]), "unused": None})
        if gradient == 3:
            assert_same(found["w"], np.float32([3 / scale]))
            scale, good = (scale * 2, 0) if good else (scale, 1)
        else:
            assert found is None
            scale, good = max(scale / 2, 1), 0
        assert scaling.loss_scale == scale
    assert scaling.skipped_steps == len(gradients) - gradients.count(3)


def test_a_scale_by_itself_refuses_misuse():
    scaling = train.LossScale()
    with pytest.raises(ValueError, match="no gradient"):
        scaling.unscale_and_update([None])
    with pytest.raises(TypeError, match="make a list"):
        scaling.unscale_and_update({"w": np.ones(1)}.values())
    with pytest.raises(ValueError, match="several replicas"):
        autocast.distribute.MirroredStrategy(2).run(scaling.unscale_and_update, [np.ones(1)])
    assert (scaling.dynamic_counter, SGD().loss_scale) == (0, 1)


def test_a_fixed_scale_and_a_dynamic_one_do_not_take_each_others_state(tmp_path):
    fixed, dynamic = train.LossScale(dynamic=False, initial_scale=8), train.LossScale()
    for saved, other in ((fixed, dynamic), (dynamic, fixed)):
        autocast.save(tmp_path / "scale", saved.variables)
        with pytest.raises(ValueError, match="no variable was changed"):
            autocast.restore(tmp_path / "scale", other.variables)
    assert (fixed.loss_scale, dynamic.loss_scale, dynamic.min_scale) == (8, 32768, 1)
