"""A step is checked, scaled where it needs to be, and applied whole or not at all."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, F32, assert_same, in_threads, scope, wrapper

import autocast
from autocast import IndexedSlices, Variable, train, value_and_grad
from autocast.distribute import CentralStorageStrategy, MirroredStrategy, get_replica_context
from autocast.train import SGD, Adam, AdamW, LossScaleOptimizer, RMSprop

INF, NAN = np.inf, np.nan
OPTIMIZERS = [
    lambda: SGD(0.1),
    lambda: SGD(0.1, momentum=0.9, clipvalue=1),
    lambda: RMSprop(0.1, momentum=0.5, centered=True, global_clipnorm=1),
    lambda: AdamW(0.1, amsgrad=True),
]


def frozen(optimizer, variables):
    """Return all that a skipped step must leave alone."""
    own = optimizer.state(variables)[
        type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
    ]
    return pickle.dumps([variables, own])


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("bad", [NAN, INF, -INF, 1e300])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_any_optimizer_skips_a_gradient_that_is_not_finite(make, bad, sparse, dtype):
    optimizer, variables = make(), [wrapper([1.0, 2.0], dtype) for _ in range(3)]
    assert optimizer.apply_gradients([np.ones(2)] * 3, variables)
    before = frozen(optimizer, variables)
    last = IndexedSlices(np.array([bad]), [1]) if sparse else np.array([0, bad])
    assert optimizer.apply_gradients([np.ones(2), None, last], variables) is False
    assert frozen(optimizer, variables) == before
    assert (optimizer.iterations, optimizer.skipped_steps) == (1, 1)


@pytest.mark.parametrize(
    ("optimizer", "start", "gradient", "options"),
    [
        (Adam(), 1.0, 1e20, {}),
        (RMSprop(), 1.0, 1e20, {}),
        (SGD(1), -3e38, 3e38, {}),
        (SGD(1), -60_000.0, 10_000, {"dtype": F16}),
        (SGD(1), 1.0, 1, {"constraint": lambda x: x / x}),
    ],
)
def test_a_finite_gradient_whose_step_is_not_is_skipped(optimizer, start, gradient, options):
    first, v = Variable([1.0]), Variable([start], **options)
    assert not optimizer.apply_gradients([([1], first), ([gradient], v)])
    assert (first[0], v[0], optimizer.iterations) == (1, np.float32(start), 0)
    assert not any(slot.numpy().any() for slot in optimizer.variables)


@pytest.mark.parametrize("make", [*OPTIMIZERS, lambda: SGD(0.1, weight_decay=0.5)])
@pytest.mark.parametrize("size", [1, 40_000])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_mask_stays_while_the_rest_trains(make, size, dtype):
    masked, twin = (wrapper(np.tile([x, -x, 1], size), dtype) for x in (INF, 5))
    for v in (masked, twin):
        (optimizer := make()).rounding = "nearest"
        assert all(optimizer.apply_gradients([(np.tile([0, 0, 1], size), v)]) for _ in range(3))
    assert masked[:2].tolist() == [INF, -INF]
    assert masked[2] == twin[2] < 1


def test_a_hundred_skips_in_a_row_are_an_error_with_no_scale_too():
    v, optimizer = Variable(1.0, name="culprit"), SGD(1)
    for gradient in [NAN] * 99 + [1] + [NAN] * 99:
        optimizer.apply_gradients([(gradient, v)])
    with pytest.raises(FloatingPointError, match=r"100 steps.*'culprit'"):
        optimizer.apply_gradients([(NAN, v)])
    assert (float(v), optimizer.skipped_steps) == (0, 199)


def test_the_advice_for_gradients_too_large_for_float16():
    def trained(optimizer, dtype):
        w = wrapper([0.0])
        with scope(dtype):
            for _ in range(100):
                optimizer.minimize(lambda: (np.ones((1, 1)) @ w).astype(F32).sum() * 2**20, w)
        return w[0]

    with pytest.raises(FloatingPointError, match=r"bfloat16, or a LossScaleOptimizer .* min_scale"):
        trained(SGD(2**-20), F16)
    assert trained(SGD(2**-20), BF16) == -100
    assert trained(LossScaleOptimizer(SGD(2**-20), min_scale=2**-8), F16) == -80


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("cause", ["constraint", "subclass"])
def test_a_step_that_fails_halfway_is_undone(sparse, cause):
    def refuse(*args):
        raise OSError("no")

    kind = type("Refusing", (Variable,), {"assign_sub": refuse})
    last = kind([1.0]) if cause == "subclass" else Variable([1.0], constraint=refuse)
    first, optimizer = Variable([1.0, 2.0], constraint=abs), SGD(3, momentum=0 if sparse else 0.5)
    gradient = IndexedSlices([1.0], [0]) if sparse else [1, 1]
    with pytest.raises(OSError, match="no"):
        optimizer.apply_gradients([(gradient, first), ([1], last)])
    assert (first.tolist(), last[0], len(optimizer.variables), optimizer.iterations) == (
        [1, 2],
        1,
        1,
        0,
    )


def test_steps_and_writes_from_several_threads_are_all_applied():
    v, total, optimizer = Variable(0.0), Variable(0.0), SGD(1, momentum=1)
    plain = SGD(1)

    def work():
        for _ in range(100):
            optimizer.apply_gradients([(1, v)])
            plain.apply_gradients([(1, total)])
            total.assign_sub(1)

    in_threads(*[work] * 4)
    assert (optimizer.iterations, float(optimizer.variables[1])) == (400, 400)
    assert (float(v), float(total)) == (-400 * 401 / 2, -800)


def test_a_variable_that_is_not_trainable_is_left_alone():
    params = {"w": Variable(1.0), "fixed": Variable(2.0, trainable=False)}
    optimizer = AdamW(0.5)

    def loss():
        return params["w"] * params["fixed"]

    optimizer.minimize(loss, params)
    optimizer.apply_gradients(value_and_grad(loss, params)()[1], params)
    assert float(params["w"]) < 0.1 and float(params["fixed"]) == 2
    with pytest.raises(ValueError, match="no gradient for a trainable one"):
        optimizer.minimize(loss, params["fixed"])


def test_gradients_are_matched_to_variables_by_path():
    params = autocast.as_variables({"a": np.zeros(1), "b": [np.zeros(1)], "heads": 2})
    optimizer = SGD(1)
    for grads in ({"a": np.ones(1)}, {"a": np.ones(1), "b": [None], "c": np.ones(1)}):
        with pytest.raises(ValueError, match="with None for a variable"):
            optimizer.apply_gradients(grads, params)
    with pytest.raises(TypeError, match="as two arguments"):
        optimizer.apply_gradients(zip({"a": 1}, params, strict=False))
    optimizer.apply_gradients({"b": [np.ones(1) * 2], "a": np.ones(1)}, params)
    optimizer.apply_gradients({"b": [None], "a": np.ones(1) * 3}, params)
    assert (params["a"][0], params["b"][0][0]) == (-4, -2)


@pytest.mark.parametrize("make", [lambda: SGD(1), lambda: LossScaleOptimizer(SGD(1), True, 8, 2.0)])
def test_keras_arguments_and_aux(make):
    w, optimizer = Variable(3.0), make()
    assert optimizer.minimize(lambda: w * 2, var_list=[w]) is True
    with pytest.raises(TypeError, match="has_aux=True"):
        optimizer.minimize(lambda: (w * 2, {"w": w + 1}), w)
    found = optimizer.minimize(lambda: (w * 2, {"w": w + 1}), w, has_aux=True)
    assert found == (True, 2, {"w": 2}) and type(found[1]) is np.float32
    with pytest.raises(TypeError, match=r"minimize\(fn, nest\)"):
        optimizer.minimize(lambda: w * 2)


def test_settings_are_checked_when_they_are_set():
    for optimizer in (Adam(clipnorm=2), LossScaleOptimizer(Adam(clipnorm=2))):
        for error, name, value in [
            (ValueError, "clipnorm", -1.0),
            (ValueError, "clipvalue", 1),
            (ValueError, "beta_1", 1),
            (ValueError, "weight_decay", NAN),
            (ValueError, "rounding", "up"),
            (ValueError, "learning_rate", -1),
            (TypeError, "amsgrad", "no"),
            (AttributeError, "use_ema", True),
            (AttributeError, "momentum", 0.9),
            (AttributeError, "iterations", 3),
        ]:
            with pytest.raises(error, match=name):
                setattr(optimizer, name, value)
        assert (optimizer.clipnorm, optimizer.clipvalue, optimizer.beta_1) == (2, None, 0.9)
        optimizer.clipnorm, optimizer.clipvalue = None, 1


def test_an_optimizer_keeps_no_variable_alive():
    optimizer, kept, references = AdamW(), wrapper(1.0), []
    for _ in range(100):
        v = wrapper(np.ones(3))
        optimizer.exclude_from_weight_decay([v])
        optimizer.minimize(lambda v=v: v.sum() * kept, [v, kept])
        references += map(weakref.ref, (v._variable, optimizer.variables[-1]))
    del v
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 1  # a slot of `kept`
    assert len(optimizer.variables) == 3


def test_adam_moves_a_bfloat16_master_whatever_the_order():
    def trained(order):
        params = {k: wrapper(np.full(4000, x), BF16) for k, x in (("a", 1), ("b", 1.5))}
        optimizer = Adam(1e-3)
        for _ in range(100):
            optimizer.apply_gradients([(np.ones(4000), params[k]) for k in order])
        return params["a"].numpy()

    assert trained("ab").mean(dtype=F32) == pytest.approx(0.9, abs=2e-3)
    assert_same(trained("ab"), trained("ba"))


# The scale of `minimize`


@pytest.mark.parametrize("size", [1e-8, 1, 1000])
@pytest.mark.parametrize("where", ["around", "within"])
def test_minimize_scales_float16_by_itself(size, where):
    w, optimizer, calls = wrapper([0.0]), SGD(1 / size), []

    def loss():
        calls.append(1)
        return (np.ones((1, 1)) @ w).astype(F32).sum() * size

    with scope(F16 if where == "around" else None):
        assert optimizer.minimize(loss if where == "around" else scope(F16)(loss), w)
    assert w[0] == pytest.approx(-1, 1e-3)
    assert (len(calls), optimizer.skipped_steps, optimizer.loss_scale) == (1, 0, 1)
    assert float(optimizer.state(w)["loss_scale"]["scale"]) == (64 if size == 1000 else 2**15)


@pytest.mark.parametrize("x", [NAN, 1e30])
def test_a_bad_batch_does_not_cost_minimize_its_scale(x):
    w, optimizer = wrapper([0.0]), SGD(1)
    with scope(F16):
        assert not optimizer.minimize(lambda: (np.ones((1, 1)) @ w).astype(F32).sum() * x, w)
    assert (w[0], optimizer.skipped_steps) == (0, 1)
    assert float(optimizer.state(w)["loss_scale"]["scale"]) == 2**15


@pytest.mark.parametrize("kind", [MirroredStrategy, CentralStorageStrategy])
def test_replicas_repeat_the_backward_pass_together(kind):
    with (strategy := kind(2)).scope():
        w, optimizer = wrapper([0.0]), SGD(1)

    def loss():
        size = [2.0**-4, 512][get_replica_context().replica_id_in_sync_group]
        return (np.ones((1, 1)) @ w).astype(F32).sum() * size

    with scope(F16):
        assert strategy.run(lambda: optimizer.minimize(loss, w)) is True
    assert (w[0], optimizer.iterations, optimizer.skipped_steps) == (-512.0625, 1, 0)


# Scalings and unscalings pair up


class Loop:
    """The parts of a step whose true gradient is 1."""

    def __init__(self, **options):
        self.w, self.optimizer = Variable([0.0]), LossScaleOptimizer(SGD(1), True, 8, **options)
        self.scale, self.unscale = (
            self.optimizer.get_scaled_loss,
            self.optimizer.get_unscaled_gradients,
        )

    def gradient(self, change=None):
        return value_and_grad(lambda: (change or self.scale)(self.w.sum()), self.w)()[1]

    def apply(self, gradient):
        return self.optimizer.apply_gradients([(gradient, self.w)])


MISTAKES = {
    "no loss was scaled": lambda s: s.apply(s.unscale(s.gradient(lambda x: x))),
    "unscaled twice": lambda s: s.apply(s.unscale(s.unscale(s.gradient()))),
    "once for each": lambda s: s.apply(s.unscale(np.clip(s.unscale(s.gradient()), -9, 9))),
    "scaled twice": lambda s: s.apply(s.unscale(s.gradient(lambda x: s.scale(s.scale(x))))),
    "on the whole loss": lambda s: s.gradient(lambda x: s.scale(s.scale(x) + 1)),
    "scaled already": lambda s: s.scale(s.scale(1.0)),
    "were not unscaled": lambda s: s.apply(s.gradient()),
    "give minimize": lambda s: s.optimizer.minimize(lambda: s.scale(s.w.sum()) / 2, s.w),
}
LOOPS = [
    lambda s: s.apply(s.unscale(s.gradient())),
    lambda s: s.apply(s.gradient(lambda x: x)),
    lambda s: s.apply(s.unscale(s.gradient() + s.gradient()) / 2),
    lambda s: s.apply((s.unscale(s.gradient()) + s.unscale(s.gradient())) / 2),
    lambda s: s.apply(s.unscale(s.gradient(lambda x: s.scale(x / 2) + s.scale(x / 2)))),
    lambda s: s.apply(s.unscale(np.ones(1) * s.optimizer.loss_scale)),
    lambda s: s.apply(s.unscale(in_threads(s.gradient)[0])),
    lambda s: s.optimizer.minimize(s.w.sum, s.w),
]


@pytest.mark.parametrize("text", MISTAKES)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_step_whose_scalings_do_not_pair_up_is_an_error(text, steps):
    loop = Loop()
    for _ in range(steps):
        LOOPS[0](loop)
    with pytest.raises(RuntimeError, match=text):
        MISTAKES[text](loop)
    assert LOOPS[0](loop) and loop.w[0] == -steps - 1


@given(st.lists(st.sampled_from(LOOPS), max_size=6))
def test_loops_that_pair_up_take_the_true_step_as_the_scale_moves(steps):
    loop = Loop(dynamic_growth_steps=1)
    assert all(step(loop) for step in steps)
    assert loop.w[0] == -len(steps)


def test_threads_share_a_loss_scale():
    loop = Loop(dynamic_growth_steps=10)
    in_threads(*[lambda: [LOOPS[0](loop) for _ in range(50)]] * 4)
    assert (loop.w[0], loop.optimizer.loss_scale) == (-200, 8 * 2**20)


def test_a_step_may_be_spread_over_several_runs():
    strategy, loop = MirroredStrategy(2), Loop(dynamic_growth_steps=1)
    for step in range(1, 4):
        gradients = strategy.run(loop.gradient)
        with pytest.raises(RuntimeError, match="were not unscaled"):
            strategy.run(loop.apply, [gradients])
        strategy.run(lambda g: loop.apply(loop.unscale(g)), [gradients])
        assert loop.w[0] == -2 * step


def test_a_scale_by_itself_counts_the_steps_of_all_threads():
    scaling = train.LossScale(initial_scale=1, dynamic_growth_steps=10)

    def steps():
        return [scaling.unscale_and_update(np.ones(1) * scaling.loss_scale) for _ in range(50)]

    assert (np.array(in_threads(*[steps] * 4)) == 1).all()
    assert scaling.loss_scale == 2**20


def test_the_scale_stops_at_a_floor_that_halving_would_pass():
    w, optimizer = Variable(1.0), LossScaleOptimizer(SGD(1), initial_scale=8, min_scale=3)
    for expected in (4, 3, 3):
        assert not optimizer.minimize(lambda: w * NAN, w)
        assert optimizer.loss_scale == expected
