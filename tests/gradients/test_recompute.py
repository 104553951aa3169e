"""`recompute` gives a function's own values and gradients, and keeps only its arguments."""

import copy
import gc
import pickle
import threading
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, scope

import autocast
from autocast import Variable, layers, nn, recompute, train, value_and_grad
from autocast.distribute import MirroredStrategy, get_replica_context

X = np.random.default_rng(0).standard_normal((6, 32), np.float32)


def weights(seed=1):
    rng = np.random.default_rng(seed)
    return autocast.as_variables({"w": rng.normal(0, 0.2, (32, 32)), "b": rng.normal(0, 1, 32)})


def as_it_is(fn):
    return fn


def assert_same_runs(run):
    """`run` takes a decorator, and returns a list of arrays."""
    for found, expected in zip(run(recompute), run(as_it_is), strict=True):
        assert_same(np.asarray(found), np.asarray(expected))


def in_place(p, x, outer):
    x += np.tanh(x @ p["w"])
    x[0] *= 0.5
    return x


def through_a_view(p, x, outer):
    rows = x[1:4]
    rows += p["b"]
    return x * rows[0]


def into_a_buffer(p, x, outer):
    buffer = np.empty_like(x, shape=(8, 32))
    buffer[:6] = x * p["b"]
    return buffer[:6]


def in_another_scope(p, x, outer):
    with scope("float16"):
        return autocast.cast(np.tanh(x) @ p["w"], x.dtype)


@autocast.custom_gradient
def both(a, b):
    return (a + b, a * b), lambda of_sum, of_product: (of_sum + of_product * b, of_sum * a)


STEPS = [
    lambda p, x, outer: nn.gelu(x @ p["w"] + p["b"]),
    lambda p, x, outer: nn.layer_norm(x, 32, p["b"]) + outer,
    lambda p, x, outer: x * p["w"][[1, 1, 2, 3, 5, 8]],
    lambda p, x, outer: x + X * (p["b"] - 1),  # which goes back to the master
    lambda p, x, outer: np.subtract(*both(np.tanh(x), outer)),
    lambda p, x, outer: x * autocast.stop_gradient(x.mean()) + 1,
    lambda p, x, outer: x,
    in_place,
    through_a_view,
    into_a_buffer,
    in_another_scope,
]
PROGRAMS = st.recursive(st.sampled_from(STEPS), lambda x: st.lists(x, min_size=1), max_leaves=8)


@given(
    st.lists(PROGRAMS, min_size=1, max_size=3),
    st.sampled_from(["float32", "float16", "bfloat16"]),
    st.sampled_from([None, "q8_0", "bfloat16"]),
)
def test_values_and_gradients_have_the_same_bits(program, dtype, held):
    """Each list of steps, however deep, is one function under `recompute`."""

    def run(decorate):
        p = weights()

        def loss():
            outer = np.tanh(X @ p["w"])

            def apply(step, x):
                if callable(step):
                    return step(p, x, outer)

                def block(x):
                    for inner in step:
                        x = apply(inner, x)
                    return x

                return decorate(block)(x)

            # The scope has ended by the time of the backward pass.
            with autocast.enable_auto_cast_variables(dtype, weights=held):
                base = np.stack([X, X]) @ p["w"]
                y = apply(program, base[1])
                y += 1
                return np.sum(y * X) + base.sum(), [y, base]

        with np.errstate(all="ignore"):
            (value, aux), gradients = value_and_grad(loss, p, has_aux=True)()
        return [value, *aux, *(x for x in gradients.values() if x is not None)]

    assert_same_runs(run)


def test_a_derivative_known_by_hand():
    w = Variable(np.float64(3))
    cube = recompute(lambda x, *, by: x * x * by)
    assert value_and_grad(lambda: cube(w * 2, by=w), w)() == (108, 108)


def peak_of(decorate, group):
    p, x = weights(), np.tile(X, (400, 1))

    @decorate
    def block(x):
        for _ in range(8):
            x = np.tanh(x @ p["w"]) * np.ones(x.shape, np.float32)
        return x

    def blocks(x):
        for _ in range(8):
            x = block(x)
        return x

    def loss():
        y = group(blocks)(group(blocks)(x))
        sizes.append(tracemalloc.get_traced_memory()[0])
        return y.sum()

    sizes = []
    gc.disable()  # Nothing may wait for the collector.
    tracemalloc.start()
    try:
        value_and_grad(loss, p)()
        return [size / x.nbytes for size in (sizes[0], *tracemalloc.get_traced_memory())]
    finally:
        tracemalloc.stop()
        gc.enable()


def test_only_the_arguments_are_kept():
    assert peak_of(as_it_is, as_it_is)[0] > 3 * 128
    kept, left, peak = peak_of(recompute, as_it_is)
    assert (kept < 16 + 4, left < 2, peak < 16 + 4 * 8 + 10) == (True, True, True)
    kept, left, peak = peak_of(recompute, recompute)
    assert (kept < 2 + 4, left < 2, peak < 10 + 4 * 8 + 10) == (True, True, True)


def test_variables_read_as_they_did_and_are_written_once():
    def run(decorate):
        p, count, table = weights(), Variable(1.0), Variable(X)

        @decorate
        def block(x):
            x = x * count + table[2]
            count.assign_add(1)
            table[2] = autocast.stop_gradient(x[0])
            own = Variable(0.0).assign_add(2)
            return np.tanh(x @ p["w"] * count * own + table[2])

        def loss():
            y = block(block(X))
            p["w"].assign(np.zeros((32, 32)))
            return y.sum()

        return [*value_and_grad(loss, p["w"])(), count, table, p["w"]]

    assert_same_runs(run)


def test_other_threads_never_see_the_old_values():
    w, count, seen = Variable(1.0), Variable(0.0), []
    asked, answered = threading.Semaphore(0), threading.Semaphore(0)

    def look():
        for _ in range(2):
            asked.acquire()
            seen.append(float(count))
            answered.release()

    @recompute
    def block():
        asked.release()
        answered.acquire()
        return w * count.assign_add(1)

    (thread := threading.Thread(target=look)).start()
    assert value_and_grad(block, w)() == (1, 1)
    thread.join()
    assert seen == [0, 1]


def test_work_in_other_threads():
    def run(decorate):
        p, count = weights(), Variable(0.0)

        def task(x):
            return np.tanh(x @ p["w"]) * count.assign_add(1)

        with ThreadPoolExecutor(1) as pool:
            block = decorate(lambda x: pool.submit(task, x * p["b"]).result() * x)
            value, gradients = value_and_grad(lambda: block(block(X)).sum(), p)()
        return [value, *gradients.values(), count]

    assert_same_runs(run)


class Block(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(32, activity_regularizer="l2", **options)
        self.norm, self.dropout = layers.BatchNormalization(**options), layers.Dropout(0.5)
        self.recurrent = layers.GRU(32, return_sequences=True, dropout=0.2, **options)

    def call(self, x, mask=None):
        return self.recurrent(self.dropout(self.dropout(self.norm(self.dense(x)))), mask=mask)


class Network(train.Model):
    def __init__(self, decorate, **options):
        super().__init__(**options)
        self.table = layers.Embedding(5, 32, mask_zero=True, **options)
        self.first, self.rest = decorate(Block(**options)), [decorate(Block(**options))]

    def call(self, ids):
        return self.rest[0](self.first(self.table(ids)))


IDS = np.random.default_rng(0).integers(0, 5, (8, 3))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_layers_keep_their_draws_statistics_masks_and_losses(policy, replicas):
    def run(decorate):
        np.random.seed(0)  # noqa: NPY002
        with MirroredStrategy(replicas).scope():
            model = Network(decorate, dtype=policy)
            model.compile("adam", "mse")
        history = model.fit(IDS, np.ones((8, 3, 32)), batch_size=4, shuffle=False, verbose=0)
        assert model.optimizer.iterations
        return [history.history["loss"], *model.get_weights()]

    assert_same_runs(run)


def test_a_sequential_s_layer_knows_again_who_takes_its_output():
    class Holder(layers.Layer):
        def __init__(self, inner):
            super().__init__(dtype="mixed_bfloat16")
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    def run(decorate):
        np.random.seed(0)  # noqa: NPY002
        mixed = {"dtype": "mixed_bfloat16"}
        inner = train.Sequential([layers.Dense(8, **mixed), layers.LayerNormalization(**mixed)])
        model = train.Sequential([Holder(decorate(inner)), layers.Dense(1, **mixed)])
        model(X)
        value, gradients = value_and_grad(lambda: model(X).sum(), model.trainable_variables)()
        return [value, *gradients]

    assert_same_runs(run)


def test_losses_metrics_and_summaries_count_once(tmp_path):
    dense, mean, auc = Block().dense, train.metrics.Mean(), train.metrics.AUC()
    dense(X)
    recorded = []

    @recompute
    def block():
        y = dense(X)
        mean.update_state(len(recorded))
        auc.update_state([0, 1], [len(recorded), 0.5])
        recorded.append(train.summary.scalar("size", 1.0, step=0))
        return y.sum()

    with train.summary.create_file_writer(tmp_path).as_default():
        value_and_grad(block, dense.trainable_variables)()
    assert (recorded, mean.result(), auc.result()) == ([True, False], 0, 1)
    assert len(dense.losses) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_has_its_own_layers(duplicate):
    model = Network(recompute)
    before = model(IDS)
    other = duplicate(model)
    model.set_weights([x * 0 for x in model.get_weights()])
    assert_same(other(IDS), before)


def test_collectives_and_mirrored_writes():
    def run(decorate):
        with (strategy := MirroredStrategy(2)).scope():
            p, total = weights(), Variable(1.0, aggregation="sum")

        def step():
            replica = get_replica_context()

            @decorate
            def block(x):
                total.assign_add(1)
                replica.merge_call(lambda _: total.assign_add(1))
                return replica.all_reduce("sum", np.tanh(x @ p["w"])) * total

            own = X + replica.replica_id_in_sync_group
            return value_and_grad(lambda: block(block(own)).sum(), p["w"])()[1]

        return [*strategy.local_results(strategy.run(step)), total]

    assert_same_runs(run)


def test_a_backward_pass_that_is_repeated_at_a_lower_scale():
    def run(decorate):
        p, calls = weights(), []

        @decorate
        def block(x):
            calls.append(None)
            return np.tanh(x @ p["w"])

        with scope("float16"):
            assert train.SGD().minimize(lambda: np.sum(block(X) * 50), p["w"])
        assert len(calls) == 1 or len(calls) > 2
        return [p["w"]]

    assert_same_runs(run)


def test_plain_arguments_are_kept_as_they_were():
    def run(decorate):
        p, buffer, notes = weights(), X.copy(), []

        @decorate
        def block(x, row, notes):
            notes.append(None)
            return np.sum(np.tanh(x @ p["w"]) * row) * len(notes)

        def loss():
            first = block(buffer, np.broadcast_to(X[0], X.shape), notes)
            buffer[:] *= 2
            return first + block(buffer, X[0], notes)

        return [*value_and_grad(loss, p["w"])(), buffer, len(notes)]

    assert_same_runs(run)


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_plain_argument_is_never_written_twice(size):
    w, counts = Variable(1.0), np.zeros(size)

    @recompute
    def block(counts):
        counts += 1
        return w * 2

    with pytest.raises(RuntimeError, match=r"read-only.* make a new one"):
        value_and_grad(block, w)(counts)
    assert (counts == 1).all()


class Cell:
    def __init__(self):
        self.w, self.state, self.calls, self.square = np.full(3, 0.9), np.ones(3), 0, None

    def __call__(self, x):
        self.calls += 1
        self.square = self.w * self.w if self.square is None else self.square
        h = np.tanh(x * self.square + self.state)
        self.state = autocast.stop_gradient(h)
        return h


@pytest.mark.parametrize("callable_of", [lambda cell: cell, lambda cell: cell.__call__])
def test_attributes_are_as_they_were_and_are_assigned_once(callable_of):
    def run(decorate):
        cell, holder = Cell(), types.SimpleNamespace()
        w = autocast.wrap_weights(cell, where=lambda path, _: path == "w")["w"]
        step, grow = decorate(callable_of(cell)), decorate(lambda holder: np.sin(holder.h) * w)

        def loss():
            holder.h = step(step(step(X[0, :3])))
            holder.h = grow(holder)
            return holder.h.sum()

        return [*value_and_grad(loss, w)(), cell.state, cell.calls, holder.h]

    assert_same_runs(run)


def test_wrap_weights_finds_what_a_recomputed_object_holds():
    model = types.SimpleNamespace(first=recompute(Cell()), rest=[recompute(Cell())])
    found = autocast.wrap_weights(model)
    assert list(found) == ["first.w", "first.state", "rest.0.w", "rest.0.state"]
    model.first.calls = 7
    assert (model.first.w is found["first.w"], model.first.__wrapped__.calls) == (True, 7)


def test_a_stateful_layer_advances_once():
    def run(decorate):
        np.random.seed(0)  # noqa: NPY002
        lstm, x = layers.LSTM(3, stateful=True), X.reshape(2, 3, 32)
        lstm(x)
        block = decorate(lambda: lstm(x) * lstm(x))
        _, gradients = value_and_grad(lambda: np.sum(block() + block()), lstm.weights)()
        return [*gradients, *lstm.states]

    assert_same_runs(run)


def test_a_layer_within_still_gets_the_unrounded_input():
    class Lazy(layers.Layer):
        def call(self, x):
            self.norm = getattr(self, "norm", None) or layers.LayerNormalization(dtype="float32")
            return self.decorate(lambda x: self.norm(x) * gain)(x)

    def run(decorate):
        layer = Lazy(dtype="mixed_bfloat16")
        layer.decorate = decorate
        return value_and_grad(lambda: np.sum(layer(X + 1000) * X), gain)()

    gain = Variable(np.ones(32, np.float32))
    assert_same_runs(run)


def with_own_generator(w, rng):
    return recompute(lambda: np.sum(w * rng.random(32)))()


def with_noise_that_only_the_gradient_shows(w, rng):
    def block():
        noisy = w * rng.random(32)
        return np.sum(w + (noisy - autocast.stop_gradient(noisy)))

    return recompute(block)()


def with_the_variable_of_a_loop(w, rng):
    total = 0
    for i in (1, 2):
        total = total + recompute(lambda: np.sum(w * i))()  # noqa: B023
    return total


def with_an_index_among_equal_values(w, rng):
    ones = w / autocast.stop_gradient(w)
    return sum([recompute(lambda: ones[i] ** 2)() for i in range(3)])  # noqa: B023


def with_a_mask_on_zeros(w, rng):
    return recompute(lambda: np.sum(w * 0 * (rng.random(32) < 0.5)))()


def with_an_axis_of_zeros(w, rng):
    square = np.outer(w, w) * 0
    return sum([recompute(lambda: square.sum(i)[0])() for i in (0, 1)])  # noqa: B023


def with_a_cache(w, rng):
    cache = {}
    return recompute(lambda: cache[0] if cache else cache.setdefault(0, w.sum()))()


def with_a_large_buffer(w, rng):
    buffer = np.ones((1000, 32), np.float32)
    total = recompute(lambda x: np.sum(w * 0 * x))(buffer)
    buffer += 1
    return total


@pytest.mark.parametrize(
    "loss",
    [
        with_own_generator,
        with_noise_that_only_the_gradient_shows,
        with_the_variable_of_a_loop,
        with_an_index_among_equal_values,
        with_a_mask_on_zeros,
        with_an_axis_of_zeros,
        with_a_cache,
        with_a_large_buffer,
    ],
)
def test_another_result_is_an_error(loss):
    w = weights()["b"]
    with pytest.raises(RuntimeError, match=r"gave another result .* Pass as an argument"):
        value_and_grad(loss, w)(w, np.random.default_rng(0))
    assert_same(value_and_grad(recompute(lambda: np.sum(w * 2)), w)()[1], np.full(32, 2, "f4"))


def test_a_buffer_that_is_reused_within_the_function_is_an_error():
    w = weights()["b"]

    @recompute
    def block():
        buffer = np.ones((1000, 32), np.float32)
        total = np.sum(buffer * w)
        buffer += 1
        return total

    with pytest.raises(ValueError, match="changed in place"):
        value_and_grad(block, w)()


def test_it_runs_once_where_no_gradient_needs_it():
    w, calls = Variable(2.0), []
    block = recompute(lambda: calls.append(None) or w * 3)
    assert block() == 6
    assert value_and_grad(lambda: (w * 1, block()), w, has_aux=True)() == ((2, 6), 1)
    assert len(calls) == 2


def test_an_audit_finds_the_same():
    def findings(decorate):
        p = weights()
        block = decorate(lambda x: np.exp(x @ p["w"] * 9))
        report = autocast.audit(value_and_grad(lambda: block(X).sum(), p["w"]))
        return [(x.kind, x.operation, x.count) for x in report.findings]

    assert findings(recompute) == findings(as_it_is) != []


@pytest.mark.parametrize("fn", [X, None, lambda: (yield)])
def test_what_is_no_plain_function_is_refused(fn):
    with pytest.raises(TypeError, match=r"write recompute\(fn\)"):
        recompute(fn)
