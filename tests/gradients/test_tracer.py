"""`value_and_grad` itself: what it returns, what it refuses, and what it holds."""

import copy
import math
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.special
from finite_differences import assert_slopes, check_gradients, dense
from support import BF16, F16, F32, assert_same, in_threads, peak_bytes, scope, wrapper
from test_examples import small_gpt2

import autocast
from autocast import (
    IndexedSlices,
    Variable,
    cast,
    custom_gradient,
    full_precision,
    stop_gradient,
    value_and_grad,
)


def gradient(fn, variables):
    return value_and_grad(fn, variables)()[1]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_gradients_have_the_form_of_the_variables():
    params = autocast.as_variables({"a": [np.ones(2), np.ones(3)], "heads": 4, "b": np.ones(())})
    params["count"] = Variable(3)

    def fn(scale, *, offset):
        y = params["a"][0] * scale * params["count"]
        return y.sum() + params["b"] + offset, {"y": y, "note": "text"}

    with scope(BF16):
        (value, aux), grads = value_and_grad(fn, params, has_aux=True)(2, offset=1)
    assert_same(value, np.float32(14))
    assert_same(aux["y"], cast(np.full(2, 6.0), BF16))
    assert (aux["note"], grads["a"][1], grads["heads"], grads["count"]) == ("text", *[None] * 3)
    assert_same(grads["a"][0], np.full(2, 6, F32))
    assert_same(grads["b"], np.ones((), F32))
    assert gradient(lambda: 1.0, params["a"]) == [None, None]


USES = [
    lambda v: v * 1,
    lambda v: cast(np.ones(1), F16) * v,
    lambda v: np.ones(1) * v,
    lambda v: v.read_value(),
    lambda v: v.value(),
    autocast.convert_to_array,
    lambda v: np.sum(a=v * np.ones_like(a=v * 1), axis=()),
    lambda v: v.numpy(),
    lambda v: v.T.T,
    lambda v: v.T[::-1],
    lambda v: v.reshape(3, 2, order="F"),
    lambda v: v.astype(F32),
    lambda v: v.ravel(),
    lambda v: v[:, ::-1],
    lambda v: v.take([0, 1, 2], 1),
    lambda v: v.sparse_read([1, 0]),
    lambda v: v.gather_nd([[0], [1]]),
    lambda v: np.concatenate(v),
    lambda v: np.stack([v]),
    lambda v: sum(v),
    lambda v: cast([v], BF16)[0],
    lambda v: copy.deepcopy(v * 1),
    lambda v: full_precision(lambda x: x * 1)(v),
    lambda v: full_precision(lambda x: x * 1)(v * 1),
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [None, F16])
@pytest.mark.parametrize("make", [Variable, wrapper, lambda x: wrapper(x, F16)])
def test_every_use_of_a_variable_is_traced_and_gives_the_same(use, dtype, make):
    v = make(normal(2, 3))
    with scope(dtype):
        expected = use(v) * 1
        (_, found), grad = value_and_grad(lambda: (use(v).sum(), use(v) * 1), v, has_aux=True)()
    assert_same(found, expected)
    assert grad.dtype == v.dtype
    assert np.asarray(grad).tolist() == [[1] * 3] * 2


def test_gradients_are_arrays_of_their_own():
    a, b = Variable(np.ones(2)), Variable(np.ones(2))
    first, second = gradient(lambda: ((a + b) * 2).sum(), [a, b])
    first += 1
    assert not np.shares_memory(*gradient(a.sum, [a, a]))
    assert (first.tolist(), second.tolist()) == ([3, 3], [2, 2])


def test_two_wrappers_share_a_gradient():
    v = Variable(2.0)
    a, b = map(autocast.create_autocast_variable, (v, v))
    assert gradient(lambda: a * b + v, [a, b, v]) == [5, 5, 5]


def test_a_table_indexed_by_rows_has_a_sparse_gradient():
    table = wrapper(np.ones((100_000, 8), F32))

    def fn():
        return table[[[5, -1], [5, 5]]].sum() + table[4:6].sum() + np.take(table, 4, 0).sum()

    with scope(F16):
        assert peak_bytes(lambda: gradient(fn, table)) < 50_000
        grad = gradient(fn, table)
        both = gradient(lambda: fn() + table[0, 0], table)
    assert isinstance(grad, IndexedSlices)
    assert (grad.indices.tolist(), grad.values[:, 0].tolist()) == ([4, 5, 99_999], [2, 4, 1])
    assert_same(np.asarray(grad)[4:7, 0], np.array([2, 4, 0], F32))
    assert ((0.5 * grad).sum(), (grad != 0).sum()) == (28, 24)
    assert (type(both), both.sum()) == (np.ndarray, 57)
    with pytest.raises(ValueError, match="dense_shape"):
        np.asarray(IndexedSlices(grad.values, grad.indices))


# Precision


def test_a_bias_read_as_bfloat16_sums_its_rows_in_float32():
    b = wrapper(np.zeros(2, F32))
    with scope(BF16):
        assert_same(gradient(lambda: (np.ones((1000, 2)) + b).sum(), b), np.full(2, 1000, F32))


def test_uses_sum_in_float32():
    v = wrapper(1.0)

    def fn():
        h = v * 1
        return np.stack([h] * 4096).sum()

    with scope(F16):
        assert gradient(fn, v) == 4096
        assert gradient(lambda: np.stack([v] * 4097).sum(), v) == 4097


def test_a_rule_does_not_overflow_on_the_way():
    y = wrapper(300.0)
    with scope(F16):
        assert gradient(lambda: 300 / y, y) == np.float16(-1 / 300)


def test_float16_gradients_underflow_and_overflow():
    v, x = wrapper([1.0]), np.ones(1)
    loss = full_precision(lambda x, scale: x * scale, cast_back=False)
    with scope(F16):
        found = [gradient(lambda s=s: loss(x @ v, s), v)[0] for s in (2**-26, 2**-24, 2.0**16)]
        with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="the gradient"):
            gradient(lambda: loss(x @ v, 2.0**16), v)
    assert found == [0, 2**-24, np.inf]


def test_gpt2():
    ids = [3, 7, 7, 20, 1, 9]

    def loss(model):
        cache = {}
        hidden = np.concatenate([model.hidden(part, cache) for part in (ids[:3], ids[3:-1])])
        logits = hidden @ model.output
        return np.mean(np.log(np.exp(logits).sum(-1)) - logits[range(5), ids[1:]])

    weights = small_gpt2(dict).weights
    model = small_gpt2(lambda w: autocast.as_variables(w, dtype="float64"))
    exact = gradient(lambda: loss(model), model.weights)
    assert isinstance(exact["wpe.weight"], IndexedSlices)
    assert_slopes(
        lambda arrays: loss(small_gpt2(lambda _: dict(zip(weights, arrays, strict=True)))),
        list(weights.values()),
        [dense(exact[name], weights[name]) for name in weights],
    )
    for dtype, epsilon in ((F16, 2**-10), (BF16, 2**-7)):
        model = small_gpt2(autocast.as_variables)
        with scope(dtype):
            grads = gradient(lambda m=model: m.logits(m.hidden(ids, {})).var(), model.weights)
        wide = gradient(lambda m=model: m.logits(m.hidden(ids, {})).var(), model.weights)
        found, wanted = (np.concatenate([np.ravel(x[k]) for k in weights]) for x in (grads, wide))
        assert 0 < np.linalg.norm(found - wanted) < 8 * epsilon * np.linalg.norm(wanted)


# Writes


def residual(x, y):
    h = x * 1
    alias = h
    h += y
    h *= h
    return alias


def through_views(x, y):
    h = np.tanh(x)
    row, columns = h[1], h.T[::2]
    before = row * row
    columns[0] *= y[0]
    h[:, 1] -= y[1:]
    row += 1
    return h, row, columns, before


def recurrence(x, y):
    states = np.zeros_like(x, shape=(4, 3))
    for t in range(1, 4):
        states[t] = np.tanh(states[t - 1] * y + x[t % 2])
    return states


def scalars(x, y):
    total = first = x.sum()
    total += y[0]
    return total, first


def reused_buffer(x, y):
    buffer, index, total = np.zeros(3), [0], 0
    for i in range(3):
        buffer[i], index[0] = i + 1, i
        total = total + x @ buffer * y[index]
    return total


def rarer_views(x, y):
    h = x[:, :2] * 1
    np.einsum("ii->i", h)[:] = y[:2]
    for view in (
        np.einsum("ij->ji", h),
        h.real,
        h.conj(),
        np.diff(h, 0),
        h.T.reshape(4, order="F"),
    ):
        view *= y[2]
    return h


def writing_functions(x, y):
    h = x * 1
    np.fill_diagonal(h, y[0])
    np.put_along_axis(h, np.array([[2], [0]]), y[1:, None] * h[:, :1], 1)
    np.copyto(h, y * h, where=[True, False, True])
    np.subtract.at(h, [0, 0], y)
    np.nan_to_num(h, copy=False)
    return h


def custom_with_buffer(x, y):
    times = custom_gradient(lambda a, b: (a * b, lambda g: [g * b, None]))
    buffer = np.zeros(3)
    return [buffer.fill(k) or times(y, buffer) for k in (1, 10)]


WRITERS = [residual, through_views, recurrence, scalars, reused_buffer, rarer_views]


@pytest.mark.parametrize("function", [*WRITERS, writing_functions, custom_with_buffer])
def test_writes_act_as_in_numpy(function):
    check_gradients(function, normal(2, 3), normal(3))


def test_a_large_array_that_is_changed_after_use_is_noticed():
    v, batch = Variable(np.ones(100_000)), np.ones(100_000)

    def fn():
        loss = v @ batch
        batch[-1] = 2
        return loss

    with pytest.raises(ValueError, match="changed in place"):
        gradient(fn, v)


def test_a_traced_value_can_be_stored_but_carries_no_gradient_back():
    v, average = Variable(3.0), Variable(0.0)

    def fn():
        average.assign(average / 2 + v / 2)
        return v * stop_gradient(average)

    assert (gradient(fn, v), average.numpy()) == (1.5, 1.5)
    with pytest.raises(TypeError, match="reading it back"):
        gradient(lambda: average.assign(v * 2) * 1, v)


# Refusals


def assign_item(x):
    np.zeros((2, 2))[0] = x


@pytest.mark.parametrize(
    "escape",
    [
        np.asarray,
        np.array,
        np.float32,
        np.unique,
        np.fft.fft,
        np.modf,
        np.histogram,
        scipy.special.gammaln,
        scipy.special.softmax,
        Variable,
        assign_item,
        lambda x: math.exp(x[0]),
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.view(np.int32),
        lambda x: x.astype(object),
        lambda x: x * 1j,
        lambda x: np.sum([x, x]),
        lambda x: x + [x[0], x[1]],  # noqa: RUF005
        lambda x: np.ones(2).dot(x),
        lambda x: np.ones(2).__iadd__(x),
        lambda x: np.copyto(np.ones(2), x),
        lambda x: np.pad(x, 1, constant_values=x[0]),
        lambda x: np.pad(x, 1, "mean"),
        lambda x: np.max(x, initial=x[0]),
        lambda x: np.var(x, mean=np.zeros(1)),
        lambda x: np.nanvar(x, mean=np.zeros(1)),
        lambda x: np.add(x, [x, x]),
        lambda x: np.subtract.reduce(x),
        lambda x: x * np.ma.masked_array([1, 2], [0, 1]),
        lambda x: pickle.dumps(x * 1),
    ],
)
@pytest.mark.parametrize("prepare", [lambda v: v, lambda v: v * 1])
def test_what_would_drop_a_gradient_raises(escape, prepare):
    v = wrapper(np.ones(2, F32))
    with pytest.raises(TypeError, match="stop_gradient"):
        gradient(lambda: escape(prepare(v)), v)
    assert type(v.read_value()) is np.ndarray


def test_questions_need_no_rule():
    v = wrapper([1.0, 3.0])

    def fn():
        x = v * 1
        assert (x.argmax(), np.shape(x), len(x), int(x[1]), bool(x[0])) == (1, (2,), 2, 3, True)
        assert (f"{x[0]:.1f}", str(x), np.isfinite(x).all(), x.all()) == ("1.0", "[1. 3.]", 1, 1)
        assert "numpy=array([1., 3.]" in repr(v)
        assert (np.where(x)[0].tolist(), 3 in x, np.shares_memory(x, x.T)) == ([0, 1], True, True)
        assert x.astype(int).tolist() == [1, 3]
        return x[x > 2].sum()

    assert gradient(fn, v).tolist() == [0, 1]


def test_bad_calls():
    v = Variable(np.ones(2))
    for error, text, call in [
        (ValueError, r"shape \(2,\)", lambda: gradient(lambda: v * 1, v)),
        (TypeError, "has_aux", lambda: gradient(lambda: (v.sum(), 1), v)),
        (TypeError, "int64", lambda: gradient(v.argmax, v)),
        (TypeError, "has_aux", value_and_grad(v.sum, v, has_aux=True)),
        (TypeError, "ndarray at 'w'", lambda: value_and_grad(v.sum, {"w": np.ones(2)})),
        (TypeError, "VariableView", lambda: value_and_grad(v.sum, v.T)),
        (TypeError, "uncalled", lambda: value_and_grad(v.sum(), v)),
        (NotImplementedError, "second", lambda: gradient(lambda: gradient(v.sum, v).sum(), v)),
        (ValueError, "read-only", lambda: gradient(lambda: v.read_value().fill(0), v)),
    ]:
        with pytest.raises(error, match=text):
            call()


# custom_gradient


def test_custom_gradient_with_several_arguments_and_results():
    @custom_gradient
    def function(x, pair, count, *, power):
        a, b = pair
        assert type(x) is np.ndarray

        def backward(first, second, label):
            return first * a * power * x ** (power - 1), [first * x**power, second * count], None

        return (a * x**power, b * count, np.int64(1)), backward

    check_gradients(lambda x, a, b: function(x, [a, b], 3, power=2)[:2], *normal(3, 4))
    check_gradients(lambda x, a, b: function(x, [a, b], 3, power=2)[0], *normal(3, 4))


def test_custom_gradient_runs_in_its_scope_and_dtype():
    v, seen = wrapper(1.0), []

    @custom_gradient
    def function(x):
        return x, lambda g: seen.append((autocast.current_dtype(), g.dtype)) or 1 + 2**-20

    assert gradient(scope(F16)(lambda: function(v)), v) == 1
    assert seen == [(F16, F16)]


@pytest.mark.parametrize(
    ("error", "body"),
    [
        (TypeError, lambda v, x, y: x),
        (TypeError, lambda v, x, y: (x * v, lambda g: (g, g))),
        (TypeError, lambda v, x, y: (iter([x]), lambda g: (g, g))),
        (ValueError, lambda v, x, y: (x, lambda g: g)),
        (ValueError, lambda v, x, y: (x, lambda g: (g[:1], g))),
        (ValueError, lambda v, x, y: (x.fill(0), lambda g: (g, g))),
    ],
)
def test_a_faulty_custom_gradient(error, body):
    v = Variable(np.ones(2))
    function = custom_gradient(lambda x, y: body(v, x, y))
    with pytest.raises(error):
        gradient(lambda: function(v * 1, v).sum(), v)


# Threads, depth and memory


def test_threads_do_not_share_a_trace():
    v = wrapper(1.0)

    def job(dtype, factor):
        def run():
            with scope(dtype):
                return {float(gradient(lambda: v * factor + v * 0, v)) for _ in range(100)}

        return run

    plain = lambda: {type(v * 1) for _ in range(1000)}  # noqa: E731
    assert in_threads(job(F16, 2), job(BF16, 3), plain) == [{2}, {3}, {np.float32}]


def test_a_long_loop():
    v, steps = Variable(np.ones(1)), 5 * sys.getrecursionlimit()

    def fn():
        h = v * 1
        for _ in range(steps):
            h = (h + v).T
        return h.sum()

    assert gradient(fn, v) == [steps + 1]


def test_a_batched_product_builds_one_weight_gradient():
    w, x = Variable(normal(256, 256)), normal(64, 2, 256)
    for fn in (lambda: (x @ w).sum(), lambda: (w @ x.mT).sum(), lambda: np.dot(x, w).sum()):
        assert peak_bytes(lambda fn=fn: gradient(fn, w)) < 5 * w.nbytes


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
@pytest.mark.parametrize(
    ("use", "most"),
    [
        (lambda x: x.sum(), 4),
        (lambda x: x.mean(-1).sum() * 16, 5),
        (lambda x: (x @ np.ones(16, F32)).sum(), 16 + 5),  # whose own gradient is the windows'
    ],
)
def test_the_gradient_of_windows_takes_little_memory(use, most, dtype):
    w, found = wrapper(np.ones((10_000, 64), F32)), []

    def fn():
        loss = use(np.lib.stride_tricks.sliding_window_view(w, 16, 0))
        tracemalloc.reset_peak()
        return loss

    with scope(dtype):
        assert peak_bytes(lambda: found.append(gradient(fn, w))) < most * w.nbytes
    assert_same(found[0][:, 0], np.convolve(np.ones(9985, F32), np.ones(16, F32)))


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_the_gradient_of_every_nth_window_takes_little_memory(dtype):
    w, found = wrapper(np.ones(160_000, F32)), []

    def fn():
        return np.lib.stride_tricks.sliding_window_view(w, 400)[::200].sum()

    with scope(dtype):
        assert peak_bytes(lambda: found.append(gradient(fn, w))) < 8 * w.nbytes
    assert_same(found[0], np.repeat(F32.type([1, 2, 1]), [200, 159_600, 200]))


@pytest.mark.parametrize(
    "key", [np.s_[::2], np.s_[:, 1::3], np.s_[::-2, ::2], np.s_[9::2]], ids=str
)
@pytest.mark.parametrize(("window", "axis"), [((3, 2), None), (3, 1), ((2, 3), (0, 0))])
def test_every_nth_window_gives_its_gradient_to_its_own_places(window, axis, key):
    def picked(x):
        return np.lib.stride_tricks.sliding_window_view(x, window, axis)[key]

    w, places = Variable(np.ones((7, 8))), picked(np.arange(56).reshape(7, 8))
    weights = np.arange(1.0, places.size + 1).reshape(places.shape)

    def fn():
        windows = picked(x := w * 1)
        x *= 3  # which shows in the windows
        return np.sum(windows * weights)

    expected = 3.0 * np.bincount(places.ravel(), weights.ravel(), 56).reshape(7, 8)
    assert_same(gradient(fn, w), expected)


def test_filling_a_buffer_does_not_keep_each_version():
    w = Variable(normal(64, 64) / 8)

    def fn():
        states = np.ones_like(w * 1, shape=(100, 64, 64))
        for t in range(1, 100):
            states[t] = states[t - 1] @ w
        return states[-1].sum()

    assert peak_bytes(lambda: gradient(fn, w)) < 8 * 100 * w.nbytes


@pytest.mark.parametrize("activation", [np.tanh, lambda x: np.maximum(x, 0)])
def test_saved_activations_stay_narrow(activation):
    x, weights = normal(256, 128), autocast.as_variables([normal(128, 128) / 12] * 2)

    def held(dtype):
        def fn():
            loss = (activation(activation(x @ weights[0]) @ weights[1]) @ weights[0]).mean()
            return loss, tracemalloc.get_traced_memory()[0]

        with scope(dtype):
            fn()  # which makes the casts
            found = []
            peak_bytes(lambda: found.append(value_and_grad(fn, weights, has_aux=True)()[0][1]))
        return found[0]

    assert max(held(F16), held(BF16)) < 0.55 * held(None)


@pytest.mark.parametrize("dtype", [None, F16, BF16], ids=str)
def test_a_value_can_lie_on_a_bound_in_any_dtype(dtype):
    v = wrapper([0.1, 0.3])
    with scope(dtype):
        assert gradient(lambda: np.clip(v, 0.1, 0.3).sum(), v).tolist() == [1, 1]
        assert gradient(lambda: np.maximum(v, 0.1).sum(), v).tolist() == [0.5, 1]


def test_a_long_chain_of_views():
    v = Variable(np.ones(1501))

    def fn():
        whole = rest = v * 1
        for _ in range(1500):
            rest = rest[1:]
        rest *= 2
        return whole.sum()

    assert gradient(fn, v)[-2:].tolist() == [1, 2]


def test_what_a_loop_uses_again_is_held_once():
    v, large, small = Variable(normal(256, 128)), normal(256, 256), normal(128, 64)

    def fn():
        return sum((v[:200].sum(0) @ large[:128, :128] @ small).sum() for _ in range(100))

    assert peak_bytes(lambda: gradient(fn, v)) < 2_500_000  # a copy for each use makes 20 MB
