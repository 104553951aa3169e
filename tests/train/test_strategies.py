"""Training under every strategy. tests/distribute/test_mpi.py runs this file again on MPI ranks."""

import collections
import contextlib
import itertools
import os

import numpy as np
import pytest
from finite_differences import assert_slopes
from own_parts import Gan
from support import BF16, as_array, assert_same, scope, wrapper

import autocast
from autocast import distribute, layers, train, value_and_grad
from autocast.distribute import PerReplica, get_replica_context
from autocast.layers import BatchNormalization, Dense, InputLayer
from autocast.train import SGD, LossScaleOptimizer, Sequential

MPI_FOLDER = os.environ.get("AUTOCAST_TEST_MPI_FOLDER")
if MPI_FOLDER:
    ALL = REAL = SEVERAL = TWO = [distribute.MPIStrategy()]
else:
    TWO = [distribute.MirroredStrategy(2)]
    SEVERAL = [*TWO, distribute.MirroredStrategy(3), distribute.CentralStorageStrategy(2)]
    REAL = [distribute.OneDeviceStrategy(), *TWO]
    ALL = [distribute.get_strategy(), *REAL]
on_all, on_real, on_two, on_several = (
    pytest.mark.parametrize("strategy", chosen, ids=repr) for chosen in (ALL, REAL, TWO, SEVERAL)
)

BATCH = np.zeros((10, 3), np.float32), np.zeros((10, 4), np.float32)
DATASET = [BATCH] * 100


@pytest.fixture
def path(tmp_path, request):
    return os.path.join(MPI_FOLDER or tmp_path, request.node.originalname)


def me():
    return get_replica_context().replica_id_in_sync_group


def copies(strategy, variable):
    return strategy.gather(strategy.run(lambda: variable.numpy()[None]), 0)


def standard(strategy, optimizer="sgd", batch_size=None, **options):
    with strategy.scope():
        model = Sequential([InputLayer((3,), batch_size), Dense(4)])
        model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


class Recorder(train.callbacks.Callback):
    def __init__(self):
        self.calls = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            self.calls.append(name[3:])
        return super().__getattribute__(name)


def pairs(**counts):
    return {f"{name}_{end}": count for name, count in counts.items() for end in ("begin", "end")}


@on_all
@pytest.mark.parametrize(("per_execution", "batches", "tests"), [(1, 10, 6), (2, 6, 4)])
def test_callbacks_in_fit(strategy, per_execution, batches, tests):
    model = standard(strategy, steps_per_execution=per_execution)
    history = model.fit(
        DATASET,
        epochs=2,
        steps_per_epoch=5,
        verbose=0,
        validation_data=DATASET,
        validation_steps=3,
        callbacks=[recorder := Recorder()],
    )
    expected = pairs(train=1, epoch=2, train_batch=batches, batch=batches, test=2, test_batch=tests)
    assert collections.Counter(recorder.calls) == expected
    step = ["train_batch_begin", "batch_begin", "train_batch_end", "batch_end"]
    test = ["test_begin", *["test_batch_begin", "test_batch_end"] * (tests // 2), "test_end"]
    epoch = ["epoch_begin", *step * (batches // 2), *test, "epoch_end"]
    assert recorder.calls == ["train_begin", *epoch * 2, "train_end"]
    assert list(history.history) == ["loss", "mae", "val_loss", "val_mae"]
    assert model.optimizer.iterations == 10


@on_all
def test_callbacks_in_evaluate_and_predict(strategy):
    model, options = standard(strategy), {"steps": 5, "verbose": 0}
    assert model.evaluate(DATASET, callbacks=[recorder := Recorder()], **options) == [0, 0]
    assert collections.Counter(recorder.calls) == pairs(test=1, test_batch=5)
    assert model.predict(DATASET, callbacks=[recorder := Recorder()], **options).shape == (50, 4)
    assert collections.Counter(recorder.calls) == pairs(predict=1, predict_batch=5)


@on_two
def test_shares_may_differ_in_rows_but_not_in_dtype(strategy):
    model = standard(strategy)
    x, y = (PerReplica([array[:1], array[:2]]) for array in BATCH)
    assert model.fit([(x, y)], verbose=0).history["loss"] == [0]
    with pytest.raises(ValueError, match=r"(?s)dtypes.*PerReplica"):
        model.fit([(PerReplica([np.ones((1, 3), np.int32), np.ones((2, 3))]), y)], verbose=0)


@on_all
def test_what_does_not_go_with_a_dataset(strategy):
    model = standard(strategy)
    with pytest.raises(ValueError, match="validation_split"):
        model.fit(DATASET, validation_split=0.5)
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(DATASET, sample_weight=np.ones(10))


@on_all
def test_endless_data_is_read_for_the_steps_given(strategy):
    model, endless = standard(strategy), itertools.repeat(BATCH)
    model.fit(endless, epochs=2, steps_per_epoch=3, verbose=0)
    assert model.optimizer.iterations == 6
    assert len(model.predict(endless, steps=2, verbose=0)) == 2 * len(BATCH[0])


class Subclassed(train.Model):
    def __init__(self, layer=None):
        super().__init__()
        self.dense = layer or Dense(3)

    def call(self, inputs):
        return self.dense(inputs)


@on_all
@pytest.mark.parametrize(
    "make", [Subclassed, lambda: Sequential([Dense(16, "relu"), Dense(3, "softmax")])]
)
def test_an_unbuilt_model_compiles_and_is_built_by_its_first_step(strategy, make):
    with strategy.scope():
        model = make()
        model.compile("sgd")
    model.compile("sgd", "mse")
    history = model.fit(np.ones((6, 2)), np.eye(3)[[0] * 6], epochs=2, verbose=0).history
    assert history["loss"][1] < history["loss"][0]
    for variable in model.weights:
        assert len(np.unique(copies(strategy, variable), axis=0)) == 1


@on_real
@pytest.mark.parametrize("reduction", ["auto", "sum_over_batch_size"])
def test_a_mean_loss_is_refused_under_a_strategy(strategy, reduction):
    def call(reduction=reduction):
        return train.losses.MeanSquaredError(reduction)([1, 0], [1, 0])

    with strategy.scope(), pytest.raises(ValueError, match="SUM or NONE"):
        call()
    with pytest.raises(ValueError, match="SUM or NONE"):
        strategy.run(call)
    with strategy.scope():
        assert call("sum") == 0
    assert call() == 0


@on_all
@pytest.mark.parametrize(("masks", "target", "loss"), [(True, 1, 0), (False, 1, 0.5), (True, 3, 4)])
def test_masking(strategy, masks, target, loss):
    x = np.tile([[[1.0], [1]], [[0], [0]]], (5, 1, 1))
    with strategy.scope():
        dense = layers.TimeDistributed(Dense(1, kernel_initializer="ones"))
        model = Sequential([InputLayer((2, 1)), *[layers.Masking(0)] * masks, dense])
        model.compile(SGD(0.001 * (loss == 0)), "mse")
    y = np.full_like(x, target)
    assert model.fit([(x, y)] * 100, steps_per_epoch=2, verbose=0).history["loss"] == [loss]
    # Here the second replica's share is all masked.
    assert model.fit(x[:2], y[:2], shuffle=False, verbose=0).history["loss"] == [loss]
    assert np.isfinite(model.get_weights()[0]).all()


@on_all
@pytest.mark.parametrize("options", [{"fused": True}, {"fused": False}, {"renorm": True}], ids=str)
def test_batch_normalization(strategy, options):
    x = 5 + 10 * np.random.default_rng(0).standard_normal((1000, 10, 20, 30), np.float32)
    dataset = itertools.cycle([(x[i : i + 32],) * 2 for i in range(0, 992, 32)])
    with strategy.scope():
        norm = BatchNormalization(input_shape=(10, 20, 30), momentum=0.8, **options)
        model = Sequential([norm])
        model.compile(SGD(0.001), "mse")
    model.fit(dataset, epochs=4, steps_per_epoch=10, verbose=0)
    gamma, beta, mean, variance = norm.get_weights()[:4]
    out = (model.predict(dataset, steps=2, verbose=0) - beta) / gamma
    assert (out.mean(), out.std()) == pytest.approx((0, 1), abs=0.1)
    assert (mean.mean(), variance.mean()) == pytest.approx((5, 100), rel=0.01)


@on_all
@pytest.mark.parametrize("include_optimizer", [False, True])
def test_saving_and_loading(strategy, include_optimizer, path):
    data = [tuple(np.random.default_rng(0).normal(size=array.shape) for array in BATCH)] * 2
    model, other = (standard(strategy, train.RMSprop(0.001)) for _ in range(2))
    model.fit(data, steps_per_epoch=1, verbose=0)
    model.save_weights(f"{path}.h5", include_optimizer=include_optimizer)
    other.load_weights(f"{path}.h5")
    for variable, expected in zip(other.weights, model.get_weights(), strict=True):
        assert (copies(strategy, variable) == expected).all()
    assert other.predict(data, steps=2, verbose=0).shape == (20, 4)
    for each in (model, other):
        each.fit(data, steps_per_epoch=1, verbose=0)
    assert other.optimizer.iterations == 1 + include_optimizer
    assert np.array_equal(model.get_weights()[0], other.get_weights()[0]) == include_optimizer


@on_all
def test_what_was_made_outside_the_scope(strategy):
    def refused():
        is_default = strategy is distribute.get_strategy() and get_replica_context() is not None
        return contextlib.nullcontext() if is_default else pytest.raises(ValueError, match="scope")

    dense, metric = Dense(4), train.metrics.MeanAbsoluteError()
    whole = Sequential([InputLayer((3,)), dense])
    with strategy.scope():
        for model in (Subclassed(dense), whole):
            with refused():
                model.compile("sgd", "mse")
        inside = Sequential([InputLayer((3,)), Dense(4)])
        with refused():
            inside.compile("sgd", "mse", [metric])
    inside.compile("sgd", "mse", ["mae"])
    assert inside.evaluate(*BATCH, verbose=0) == [0, 0]


@on_two
def test_a_fixed_batch_size_is_divided(strategy):
    with strategy.scope(), pytest.raises(ValueError, match=r"5 .* 2 replicas"):
        InputLayer((3,), batch_size=5)
    model = standard(strategy, batch_size=10)
    assert (model.input_shape, model.output_shape) == ((5, 3), (5, 4))
    model.fit(DATASET, steps_per_epoch=5, verbose=0)
    assert model.evaluate(DATASET, steps=5, verbose=0) == [0, 0]
    assert model.predict(DATASET, verbose=0).shape == (1000, 4)


# Any number of replicas takes the step that one does


@on_several
@pytest.mark.parametrize(("x", "expected"), [([1, 2, 3], 1 / 15), ([2], 0.2)])
def test_uneven_shares_do_not_bias_the_gradient(strategy, x, expected):
    with strategy.scope():
        model = Sequential([Dense(1, use_bias=False, kernel_initializer="ones")])
        model.compile(SGD(0.1), "mse")
    model.fit(np.reshape(x, (-1, 1)), np.zeros(len(x)), verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(expected, rel=1e-5)


class Everything(train.Model):
    def __init__(self):
        super().__init__()
        start = {"kernel_initializer": layers.initializers.GlorotUniform(0)}
        self.table = self.add_weight("table", (7, 3), initializer=start["kernel_initializer"])
        self.masking, self.norm = layers.Masking(), BatchNormalization(synchronized=True)
        self.hidden = Dense(3, "tanh", kernel_regularizer="l2", activity_regularizer="l1", **start)
        self.classes, self.size = Dense(2, "softmax", **start), Dense(1, **start)

    def call(self, inputs):
        steps = self.norm(self.hidden(self.masking(inputs["steps"])))
        pooled = steps.mean(1) + self.table[inputs["ids"]]
        return {"classes": self.classes(steps), "size": self.size(pooled)}


@on_several
@pytest.mark.parametrize("rows", [11, 13])
def test_a_step_equals_that_of_one_replica(strategy, rows):
    rng = np.random.default_rng(rows)
    x = {"steps": rng.normal(size=(rows, 4, 2)), "ids": rng.integers(0, 7, rows)}
    x["steps"][rng.random((rows, 4)) < 0.3] = 0
    y = {"classes": rng.integers(0, 2, (rows, 4)), "size": rng.normal(size=rows)}
    weights = rng.random(rows)

    def trained(strategy):
        with strategy.scope():
            model = Everything()
            model.compile(
                SGD(0.1, 0.9, global_clipnorm=1),
                {
                    "classes": "sparse_categorical_crossentropy",
                    "size": train.losses.Huber(1, "sum"),
                },
                metrics={"classes": "accuracy"},
                loss_weights={"size": 0.5},
                weighted_metrics={"size": ["mae"]},
            )
        history = model.fit(x, y, 5, 2, 0, sample_weight=weights, validation_data=(x, y)).history
        return [*history.values(), *model.get_weights(), *model.predict(x, 4, 0).values()]

    for several, one in zip(trained(strategy), trained(distribute.get_strategy()), strict=True):
        np.testing.assert_allclose(several, one, rtol=1e-4, atol=1e-5)


@on_several
def test_gradients_may_be_sparse_dense_or_missing_on_each_replica(strategy):
    with strategy.scope():
        a, b, c = (wrapper(np.zeros(3, np.float32)) for _ in range(3))
    optimizer, others = SGD(1), strategy.num_replicas_in_sync - 1
    strategy.run(lambda: optimizer.minimize(lambda: a[1] + b[0] if me() else b.sum(), [a, b, c]))
    assert (copies(strategy, a) == [0, -others, 0]).all()
    assert (copies(strategy, b) == [-1 - others, -1, -1]).all()


@on_two
def test_replicas_agree_on_skipping(strategy):
    with strategy.scope():
        v, optimizer = wrapper(0.0), LossScaleOptimizer(SGD(1, clipvalue=2), initial_scale=8)

    def step(*gradients):
        applied = strategy.run(
            lambda: np.array([optimizer.apply_gradients([(gradients[me()], v)])])
        )
        return strategy.gather(applied, 0).tolist(), optimizer.loss_scale, *copies(strategy, v)

    assert step(np.inf, 1) == ([False, False], 4, 0, 0)
    assert step(3e38, 3e38) == ([False, False], 2, 0, 0)
    assert step(1.5, 1.5) == ([True, True], 2, -2, -2)
    with strategy.scope(), pytest.raises(ValueError, match="cross-replica"):
        optimizer.apply_gradients([(1, v)])


@on_two
def test_mixed_float16_finds_its_scale(strategy):
    with strategy.scope():
        model = Sequential([Dense(1, kernel_initializer="zeros", dtype="mixed_float16")])
        model.compile(SGD(0.1), "mse")
    model.fit(np.ones((4, 1)), np.full(4, 20), epochs=30, verbose=0)
    assert 0 < model.optimizer.skipped_steps < 10
    assert_same(model.predict(np.ones((1, 1)), verbose=0), np.full((1, 1), 20, np.float32))


@on_several
def test_gradients_flow_through_collectives(strategy):
    count = strategy.num_replicas_in_sync
    starts = [np.random.default_rng(i).normal(size=(2, i + 1)) for i in range(count)]

    def own_loss(i, mean, whole):
        return np.sum(np.tanh(mean * (i + 1))) + np.sum(np.sin(whole + i))

    def total(arrays):
        mean, whole = np.mean([x[:, 0] for x in arrays], 0), np.concatenate(arrays, -1)
        return sum(own_loss(i, mean, whole) for i in range(count))

    def step():
        context, v = get_replica_context(), variables[me()]

        def loss():
            mean = context.all_reduce("mean", {"x": v[:, 0], "n": 1, "none": None})["x"]
            return own_loss(me(), mean, context.all_gather([v], -1)[0])

        with scope("float64"):
            return value_and_grad(loss, v)()[1]

    variables = [*map(wrapper, starts)]
    found = strategy.gather(strategy.run(step), 1)
    assert_slopes(total, starts, np.split(found, np.cumsum(range(1, count)), 1))


@on_two
def test_a_checkpoint_loads_under_another_policy_and_strategy(strategy, path):
    def make(policy):
        model = Sequential([Dense(2, input_shape=(3,), dtype=policy), BatchNormalization()])
        model.compile("adam", "mse")
        return model

    with strategy.scope():
        model = make("mixed_float16")
    model.fit(np.eye(3).repeat(2, 0), np.ones((6, 2)), epochs=8, verbose=0)
    model.save_weights(path, include_optimizer=True)
    (plain := make("float32")).load_weights(path)
    assert plain.optimizer.iterations == model.optimizer.iterations > 0
    for found, expected in zip(plain.get_weights(), model.get_weights(), strict=True):
        assert_same(found, expected)
    assert "loss_scale.scale" in autocast.load(path)


@on_two
def test_every_replica_takes_part_in_each_collective_of_the_backward_pass(strategy):
    with strategy.scope():
        v = wrapper(1.0)

    def apart():
        a, b = (get_replica_context().all_reduce("sum", v * k) for k in (2, 300))
        return 10 * b if me() else a

    def one_constant():
        return get_replica_context().all_reduce("sum", np.float32(0) if me() else v * 3)

    def found(fn):
        gradients = strategy.run(lambda: np.array([value_and_grad(fn, v)()[1] or 0.0], float))
        return strategy.gather(gradients, 0).tolist()

    assert found(apart) == [3002, 3002]
    assert found(one_constant) == [6, 0]
    assert found(lambda: v.values[0] * 5) == [5, 5]


def test_a_read_in_a_merge_call_is_traced():
    v = wrapper(3.0)
    gradient = value_and_grad(lambda: v + get_replica_context().merge_call(lambda _: v * v), v)
    assert distribute.OneDeviceStrategy().run(gradient) == (12, 7)


@on_two
def test_a_weight_made_in_call_and_a_model_that_cannot_take_an_empty_share(strategy):
    class Lazy(train.Model):
        def call(self, inputs):
            if not self.weights:
                self.w = self.add_weight("w", initializer="ones", regularizer="l2")
            return inputs.reshape(len(inputs), -1) * self.w

    with strategy.scope():
        model = Lazy()
        model.compile("sgd", "mse")
    assert model.fit(*[np.ones((2, 1))] * 2, verbose=0).history["loss"] == pytest.approx([0.01])
    with pytest.raises(ValueError, match="no rows"):
        model.fit(*[np.ones((1, 1))] * 2, verbose=0)


@on_all
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_preprocessing(strategy, policy):
    def predicted(name, x, adapt=None, **options):
        with strategy.scope():
            model = Sequential([layer := getattr(layers, name)(dtype=policy, **options)])
            if adapt:
                layer.adapt(adapt)
        return model.predict(np.array(x), 2, verbose=0).tolist()

    found = predicted("CategoryEncoding", np.int32([[1, 2, 3, 1], [0, 3, 1, 0]]), num_tokens=6)
    assert found == [[0, 1, 1, 1, 0, 0], [1, 1, 0, 1, 0, 0]]
    x = [[-1.5, 1, 3.4, 0.5], [0, 3, 1.3, 0]]
    assert predicted("Discretization", x, bin_boundaries=[0, 1, 2]) == [[0, 2, 3, 1], [1, 3, 2, 1]]
    x = [["omar"], ["stringer"], ["marlo"], ["wire"]]
    assert predicted("Hashing", x, num_bins=2) == [[0], [0], [1], [0]]
    words = ["earth"] * 4 + ["wind"] * 3 + ["and"] * 2 + ["fire"]
    x = [["earth", "wind", "and", "fire"], ["fire", "and", "earth", "michigan"], ["and"] * 4]
    assert predicted("StringLookup", x, words, mask_token="") == [
        [2, 3, 4, 5],
        [5, 4, 2, 1],
        [4] * 4,
    ]
    assert predicted("StringLookup", x, words) == [[1, 2, 3, 4], [4, 3, 1, 0], [3] * 4]
    assert predicted("IntegerLookup", [2049.0, 2048, 7], [2049, 2049, 2048]) == [1, 2, 0]


@on_two
def test_each_replica_has_its_own_dropout_masks(strategy):
    def masks():
        with strategy.scope():
            layer = layers.Dropout(0.5, seed=3)
        return strategy.gather(strategy.run(lambda: layer(np.ones((1, 64)), training=True)), 0)

    assert_same(found := masks(), masks())
    assert (found[0] != found[1]).any()


@on_all
@pytest.mark.parametrize("optimizer", [SGD, train.AdamW])
def test_narrow_masters_targets_and_weights_stay_narrow(strategy, optimizer, path):
    with strategy.scope():
        stack = [layers.Embedding(4, 2, dtype=BF16), layers.Flatten(dtype=BF16)]
        model = Sequential([InputLayer((3,)), *stack, Dense(1, "sigmoid", dtype=BF16)])
        model.compile(optimizer(0.1, rounding="stochastic"), "bce", weighted_metrics=["auc"])
    x, y = np.arange(24).reshape(8, 3) % 4, as_array(np.arange(8) % 2, BF16)
    before = model.get_weights()
    model.fit(x, y, 4, verbose=0, sample_weight=y + 1)
    model.save_weights(path, include_optimizer=True)
    trained, saved = model.get_weights(), autocast.load(path)
    assert all((a != b).any() for a, b in zip(before, trained, strict=True))
    assert all(v.dtype == BF16 for name, v in saved.items() if name.startswith("weights."))
    model.set_weights(before)
    model.load_weights(path)
    for variable, weight in zip(model.weights, trained, strict=True):
        assert_same(copies(strategy, variable)[-1], weight)


@on_real
@pytest.mark.parametrize("synchronization", ["on_read", "on_write"])
def test_a_narrow_variable_is_aggregated_in_its_own_dtype(strategy, synchronization):
    with strategy.scope():
        v = autocast.Variable(
            [0, 0], dtype=BF16, synchronization=synchronization, aggregation="sum"
        )
    strategy.run(lambda: v.assign_add(as_array([1, 2], BF16)))
    expected = as_array(np.array([1, 2]) * strategy.num_replicas_in_sync, BF16)
    assert_same(v.numpy(), expected)
    assert_same(v[1], expected[1])


@on_two
def test_an_own_step_with_a_log_and_a_plateau(strategy, path):
    x, y = np.random.default_rng(0).normal(size=(2, 5, 2))

    def run(*logger):
        np.random.seed(0)  # noqa: NPY002
        (model := Gan()).compile(critic := SGD(0.001), SGD(0.1))
        train.Model.compile(model, critic)
        plateau = train.callbacks.ReduceLROnPlateau("critic_loss", 0.5, 1, min_delta=99)
        return model.fit(x, y, 4, 3, 0, [plateau, *logger]).history["critic_loss"]

    expected = run()
    with strategy.scope():
        run(train.callbacks.CSVLogger(path, append=True))
        with pytest.raises(OSError, match=r"exists|directory"):  # Every rank gets rank 0's error.
            run(train.callbacks.CSVLogger(os.path.join(path, "log")))
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    rates = [0.001, 0.001, 0.0005]
    np.testing.assert_allclose(table.T, [range(3), expected, rates], rtol=1e-5)


@on_several
def test_a_loss_of_the_whole_batch_counts_once_among_replicas(strategy):
    with strategy.scope():
        dense = Dense(1, use_bias=False, kernel_initializer="ones")
        model = Sequential([InputLayer((1,)), dense])
        model.compile(SGD(1), lambda y_true, y_pred: np.mean(y_pred - y_true))
    model.fit(np.float32([[1], [2], [6]]), np.zeros((3, 1)), verbose=0)
    assert dense.kernel.item() == pytest.approx(1 - (1 + 2 + 6) / 3)
