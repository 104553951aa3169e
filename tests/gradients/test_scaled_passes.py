"""What `minimize` asks of a trace: scaled backward passes, which it may have to repeat."""

import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, scope, wrapper

import autocast
from autocast import Variable, cast, custom_gradient, layers
from autocast._autodiff.gradients import among, depends_on, tracing
from autocast.distribute import MirroredStrategy, get_replica_context

X = np.random.default_rng(0).standard_normal((4, 6, 4), np.float32)


@custom_gradient
def both(a, b):
    def backward(of_sum, of_product):
        of_sum += of_product * b  # It may write to what it is given.
        return of_sum, of_sum + of_product * (a - b)

    return (a + b, a * b), backward


def written(w):
    h = X[0] @ w
    h[0] += h[1]
    h.T[2] *= 2
    np.add.at(h, [0, 0], w[0])
    return h + h + h


def through(make):
    layer = make()
    layer(X)
    return lambda w: layer(X @ w, training=True)


PROGRAMS = {
    "sums in place": lambda w: w * w + w + w.T + np.tanh(w),
    "rows": lambda w: w[[0, 0, 3]] * w[1],
    "writes": written,
    "joint results": lambda w: np.stack(both(w, w * 2)),
    "an unused joint result": lambda w: both(w, w.T)[1],
    "formulas": lambda w: np.linalg.norm(w, axis=0) + np.outer(w[0], w[1]),
    "moves": lambda w: np.tile(np.hstack([w, w * 2]), 2),
    "softmax": lambda w: layers.activations.softmax(X @ w) * X,
    "lstm": through(lambda: layers.LSTM(3, dtype="mixed_float16")),
    "gru": through(lambda: layers.GRU(3, dtype="mixed_float16")),
    "batch norm": through(lambda: layers.BatchNormalization(dtype="mixed_float16")),
    "convolution": through(lambda: layers.Conv1D(2, 3, dtype="mixed_float16")),
    "pooling": through(lambda: layers.MaxPool1D(dtype="mixed_float16")),
}


def assert_repeats(program, w):
    """Compare passes over one tape with runs that multiply the loss by hand."""

    def loss():
        return np.mean(program(w).astype(F32) ** 2)

    scales = 2.0**40, 8.0, 1.0, 8.0
    with np.errstate(all="ignore"):
        fresh = [autocast.value_and_grad(lambda s=s: loss() * s, w)()[1] for s in scales]
    with tracing(among([w])) as trace:
        value = loss()
        found = [trace.gradients(value, [w], scale=s, repeatable=True)[0] for s in scales]
    assert np.isfinite(fresh[1]).all()
    assert np.any(fresh[1])
    for a, b in zip(found, fresh, strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


@pytest.mark.parametrize("dtype", [None, F16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_repeated_pass_equals_a_fresh_run(name, dtype):
    with scope(dtype):
        assert_repeats(PROGRAMS[name], wrapper(X[1, :4] / 2))


def test_a_repeated_pass_repeats_its_collectives():
    w = wrapper(X[1, :4])

    def program(w):
        replica = get_replica_context()
        h = X[replica.replica_id_in_sync_group] @ w
        return replica.all_gather(h * replica.all_reduce("mean", h), 0)

    with scope(F16):
        MirroredStrategy(2).run(lambda: assert_repeats(program, w))


def test_scaled_gradients_of_a_narrow_master_are_wide():
    w = Variable(np.ones(2), dtype=F16)
    with tracing(among([w])) as trace:
        loss = (w + w + w).sum()
        scaled = trace.gradients(loss, [w], scale=2.0**14, repeatable=True)[0]
        assert_same(scaled, np.full(2, 3 * 2**14, F32))
        assert trace.gradients(loss, [w])[0].dtype == F16


@custom_gradient
def hidden_product(x):
    ones = cast(np.ones((2, 2)), autocast.current_dtype())
    return (x @ ones).astype(F32), lambda g: g @ ones


@pytest.mark.parametrize(
    ("dtype", "program", "expected"),
    [
        (None, lambda w: w * 2, False),
        (BF16, lambda w: w * 2, False),
        (F16, lambda w: w * 2, True),
        ("e5m2", lambda w: w * 2, True),
        (F16, lambda w: w * np.ones(2, F32), False),
        (None, lambda w: cast(w, F16).astype(F32), True),
        (None, lambda w: layers.activations.softmax(cast(w, F16)), True),
        (F16, lambda w: hidden_product(w * np.ones(2, F32)), True),
        (BF16, lambda w: hidden_product(w * np.ones(2, F32)), False),
    ],
)
def test_scaling_is_needed_where_a_gradient_has_little_range(dtype, program, expected):
    w = wrapper(np.ones(2, F32))
    with scope(dtype), tracing(among([w])) as trace:
        program(w).sum()
        assert trace.needs_scaling is expected


def test_what_a_value_depends_on():
    w = Variable(np.ones(2))
    with tracing(among([w])):
        earlier = w * 2
    with tracing(among([w])):
        a, b = w * 2, w * 3
        c = both(a, a)[1].sum()
        assert depends_on(a, [a])
        assert depends_on(c, [b, a])
        assert not any(depends_on(a, others) for others in ([], [b], [c], [earlier], [1.0]))
        assert not depends_on(autocast.stop_gradient(c), [a])
