"""Models on one replica: data, logs, callbacks and files."""

import pickle
import re

import numpy as np
import pytest
from support import BF16, F32, ROOT, assert_same, run_python

import autocast
from autocast import layers, train
from autocast.layers import Dense, InputLayer
from autocast.train import SGD, LossScaleOptimizer, Sequential, callbacks

X = np.arange(10.0)[:, None]


class Noting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seen = {True: "", False: ""}

    def call(self, inputs, training):
        self.seen[training] += "".join(f"{x:.0f}" for x in inputs.ravel()) + " "
        return inputs


def identity(*others, optimizer=None, loss="mse", **options):
    model = Sequential([*others, Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(optimizer or SGD(0), loss, **options)
    return model


def visited(*args, **options):
    identity(noting := Noting()).fit(*args, verbose=0, **options)
    return noting.seen[True].strip(), noting.seen[False].strip()


def test_which_rows_fit_visits():
    plain, batches = {"shuffle": False}, [(X[:2], X[:2]), (X[2:3], X[2:3]), (X[3:4], X[3:4])]
    assert visited(X, X, 4, **plain) == ("0123 4567 89", "")
    assert visited(X, X, 4, validation_split=0.25, **plain) == ("0123 456", "789")
    assert visited(X, X, 4, 2, steps_per_epoch=2, **plain)[0] == "0123 4567 89 0123"
    assert visited(X, X, 4, 2, steps_per_epoch=2, initial_epoch=1, **plain)[0] == "89 0123"
    assert visited(X.tolist(), X.tolist(), **plain)[0] == "0123456789"
    assert visited(batches, epochs=2)[0] == "01 2 3 01 2 3"
    assert visited(batches, epochs=2, steps_per_epoch=2)[0] == "01 2 3 01"
    assert visited(iter(batches))[0] == visited(map(list, batches))[0] == "01 2 3"
    held_out = {"validation_data": batches, "validation_steps": 2, "validation_freq": 2}
    assert visited(X, X, epochs=5, **held_out)[1] == "01 2 01 2"
    first, second = visited(X, X, epochs=2)[0].split()
    assert first != second and sorted(first) == sorted(second) == list("0123456789")
    assert visited(X, X)[0] == first != visited(X, X, seed=1)[0]
    with pytest.warns(UserWarning, match="ran out after 1 of 2"):
        assert visited(iter(batches), epochs=9, steps_per_epoch=2)[0] == "01 2 3"


def test_bad_data_and_arguments():
    model = identity(InputLayer((1,)))
    for error, text, call in [
        (ValueError, "same number of rows", lambda: model.fit(X, X[:5])),
        (ValueError, "no rows", lambda: model.evaluate(X[:0], X[:0])),
        (ValueError, "no targets", lambda: model.fit(X, verbose=0)),
        (ValueError, "only once", lambda: model.fit(iter([(X, X)]), epochs=2)),
        (ValueError, "no batches", lambda: model.evaluate(iter([]), verbose=0)),
        (ValueError, "batch_size", lambda: model.fit(X, X, 0)),
        (
            ValueError,
            r"\(None, 1\), got \(10, 2\)",
            lambda: model.predict(X.repeat(2, 1), verbose=0),
        ),
        (ValueError, "class 2", lambda: model.fit(X, X, verbose=0, class_weight={0: 1, 1: 1})),
        (ValueError, "no loss named", lambda: model.compile("sgd", "msee")),
        (ValueError, "no metric named", lambda: model.compile("sgd", "mse", ["akk"])),
        (ValueError, "no optimizer named", lambda: model.compile("adamm")),
        (ValueError, "no loss", lambda: identity(loss=None).fit(X, X, verbose=0)),
        (RuntimeError, "not compiled", lambda: Sequential([Dense(1)]).fit(X, X)),
        (TypeError, "Layer", lambda: Sequential([np.tanh])),
        (ValueError, "not built", Sequential([Dense(1)]).summary),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert model.predict(X[:0], verbose=0).shape == (0, 1)
    assert_same(model.predict([X[:4], X[4:]], verbose=0), X.astype(F32))


@pytest.mark.parametrize("batch_size", [3, 10])
@pytest.mark.parametrize("loss", ["mse", lambda y, p: np.mean((y - p) ** 2, -1)])
def test_logs_are_means_over_all_rows(batch_size, loss):
    model, weights = identity(loss=loss, metrics="mae", weighted_metrics=["mae"]), X[:, 0] % 3
    logs = model.evaluate(X, np.zeros(10), batch_size, 0, weights, return_dict=True)
    expected = [np.mean(weights * X.T**2), 4.5, np.average(X[:, 0], weights=weights)]
    assert list(logs) == model.metrics_names == ["loss", "mae", "weighted_mae"]
    assert list(logs.values()) == pytest.approx(expected)
    history = model.fit(X, X % 2, batch_size, verbose=0, class_weight={0: 0, 1: 2}).history
    assert history["loss"] == pytest.approx([2 * np.sum((X[1::2] - 1) ** 2) / 10])


def test_accuracy_follows_the_loss_and_the_shapes():
    def accuracy(x, y, loss):
        model = Sequential([layers.Activation(None)])
        model.compile(loss=loss, metrics=["accuracy"])
        return model.evaluate(np.array(x), np.array(y), verbose=0)[1]

    scores = [[0.2, 0.8], [0.6, 0.4]]
    assert accuracy(scores, [1, 1], "sparse_categorical_crossentropy") == 0.5
    assert accuracy(scores, [[0, 1], [1, 0]], "categorical_crossentropy") == 1
    assert accuracy(scores, [[0, 1], [1, 1]], "binary_crossentropy") == 0.75
    assert accuracy([[0.2], [-1]], [1, 0], train.losses.BinaryCrossentropy(from_logits=True)) == 1


def test_several_inputs_and_outputs_and_added_losses():
    class Pair(train.Model):
        def call(self, inputs):
            self.add_loss(np.mean(inputs[0]))
            return [inputs[0] + inputs[1], inputs[0][:, 0]]

    model = Pair()
    model.compile(loss=["mae", "mse"], loss_weights=[1, 2], metrics=[train.metrics.Accuracy()])
    assert model.evaluate([X, X], [X, X + 1], 4, 0, return_dict=True) == pytest.approx(
        {"loss": 11, "output_1_loss": 4.5, "output_2_loss": 1}
        | {"output_1_accuracy": 0.1, "output_2_accuracy": 0}
    )
    assert [y.shape for y in model.predict((X, X), 4, 0)] == [(10, 1), (10,)]


def test_frozen_layers_do_not_train():
    model = identity(
        frozen := Dense(1, trainable=False, kernel_initializer="ones"), optimizer="sgd"
    )
    model.fit(X, -X, verbose=0)
    assert frozen.kernel.numpy() == 1 != model.layers[1].kernel.numpy()


@pytest.mark.parametrize(
    ("policy", "scales"), [("mixed_float16", True), ("float16", True), ("mixed_bfloat16", False)]
)
def test_compile_adds_loss_scaling_for_float16(policy, scales):
    class Late(train.Model):
        def build(self, input_shape):
            self.inner = Dense(1, dtype=policy)

        def call(self, inputs):
            return self.inner(inputs)

    model = identity(Sequential([Dense(1, dtype=policy)]), optimizer=(inner := SGD()))
    first = model.optimizer
    model.compile(inner, "mse")
    assert model.optimizer is first
    (late := Late()).compile("sgd", "mse")
    late.fit(X, X, verbose=0)
    assert [isinstance(x.optimizer, LossScaleOptimizer) for x in (model, late)] == [scales] * 2


def test_the_loss_and_predictions_are_float32():
    model = Sequential([layers.Activation(None, dtype="mixed_float16")])
    model.compile(loss="mse")
    assert model.evaluate(np.full((1, 1), 300), np.zeros(1), verbose=0) == 90_000
    assert_same(model.predict(X, 4, 0), X.astype(F32))


@pytest.mark.parametrize("verbose", [0, 1, 2])
def test_progress(verbose, capsys):
    model = identity(Dense(1, dtype="mixed_float16"))
    model.fit(X, X + np.inf, 5, 2, verbose)
    printed = "".join(capsys.readouterr())
    assert bool(re.search(r"Epoch 2/2.*loss=inf, loss_scale=2048, skipped=4", printed)) == bool(
        verbose
    )
    assert ("2/2 |" in printed, bool(printed)) == (verbose == 1, bool(verbose))
    model.evaluate(iter([(X, X)]), verbose=verbose)
    model.predict(X, verbose=verbose)
    assert ("Evaluating" in capsys.readouterr().out) == bool(verbose)


def test_summary_and_pickle():
    model = Sequential([InputLayer((None, 3))], name="net")
    model.add(Dense(400, name="wide", dtype="mixed_bfloat16"))
    model.add(layers.BatchNormalization(name="norm"))
    model.summary(print_fn=(lines := []).append)
    assert re.split(r"  +", lines[3]) == [
        "wide",
        "Dense",
        "(None, None, 400)",
        "mixed_bfloat16",
        "1,600",
    ]
    assert lines[-3:] == [
        "Total params: 3,200",
        "Trainable params: 2,400",
        "Non-trainable params: 800",
    ]
    model.compile("adam", "mse", ["mae"])
    data = np.ones((2, 1, 3)), np.ones((2, 1, 400))
    model.fit(*data, verbose=0)
    twin = pickle.loads(pickle.dumps(model))
    assert twin.fit(*data, verbose=0).history == model.fit(*data, verbose=0).history
    assert twin.get_layer("wide")(data[0]).dtype == BF16


class Scripted(callbacks.Callback):
    """Puts a score in the logs, and the epoch in the weight."""

    def on_epoch_end(self, epoch, logs):
        logs["score"] = [5, 3, 4, 2.5, 6, 7, 8][epoch]
        self.model.set_weights([np.full((1, 1), epoch)])


@pytest.mark.parametrize(
    ("options", "epochs", "weight"),
    [
        ({}, 3, 2),
        ({"patience": 2}, 6, 5),
        ({"patience": 2, "restore_best_weights": True}, 6, 3),
        ({"patience": 9, "restore_best_weights": True}, 7, 3),
        ({"patience": 2, "min_delta": 1}, 4, 3),
        ({"patience": 2, "baseline": 1}, 3, 2),
        ({"mode": "max", "start_from_epoch": 3}, 7, 6),
    ],
)
def test_early_stopping(options, epochs, weight):
    model, stopper = identity(), callbacks.EarlyStopping("score", **{"mode": "min"} | options)
    history = model.fit(X, X, epochs=7, verbose=0, callbacks=[Scripted(), stopper])
    assert (len(history.epoch), model.get_weights()[0].item()) == (epochs, weight)


def test_model_checkpoint(tmp_path):
    chosen = [
        Scripted(),
        callbacks.ModelCheckpoint(
            tmp_path / "new" / "{epoch}-{score}", "score", save_best_only=True, mode="min"
        ),
        callbacks.ModelCheckpoint(
            tmp_path / "{epoch}.{batch}", save_freq=5, save_weights_only=True
        ),
    ]
    identity().fit(X, X, 5, 7, 0, chosen)
    files = sorted(path.name for path in tmp_path.rglob("*") if path.is_file())
    assert files == ["1-5", "2-3", "3.1", "4-2.5", "5.2"]
    assert autocast.load(tmp_path / "new" / "2-3")["optimizer.iterations"] == 4
    assert list(autocast.load(tmp_path / "3.1")) == ["weights.layers.0.kernel"]


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    def make(units=2, optimizer="adam", *more):
        model = Sequential([InputLayer((1,)), Dense(units, dtype="mixed_float16"), *more, Dense(1)])
        model.compile(optimizer, "mse")
        return model

    def altered(arrays=(), **metadata):
        autocast.save(
            changed := tmp_path / "changed",
            autocast.load(path) | dict(arrays),
            metadata=autocast.load_metadata(path) | metadata,
        )
        return changed

    path, saved = tmp_path / "weights", make()
    saved.fit(X / 100, X / 100, verbose=0)
    saved.save_weights(path, include_optimizer=True)
    autocast.save(tmp_path / "plain", saved.weights)
    for model, file, text in [
        (make(3), lambda: path, "shape"),
        (make(2, "adam", Dense(2)), lambda: path, "missing"),
        (make(2, "sgd"), lambda: path, "include_optimizer=False"),
        (make(), lambda: tmp_path / "plain", "not written by save_weights"),
        (make(), lambda: altered(autocast_weights_version="2"), "upgrade"),
        (make(), lambda: altered(learning_rate="fast"), "damaged"),
        (make(), lambda: altered({"loss_scale.scale": np.float32(0)}), "damaged"),
        (make(), lambda: altered({"weights.extra": np.ones(1)}), "no weight"),
        (make(), lambda: altered({"optimizer.mean.layers.0.bias": None}), "missing"),
    ]:
        before = pickle.dumps([model.get_weights(), model.optimizer.variables])
        with pytest.raises(ValueError, match=text):
            model.load_weights(file())
        assert pickle.dumps([model.get_weights(), model.optimizer.variables]) == before
    (model := make(2, "sgd")).load_weights(path, include_optimizer=False)
    assert_same(model.get_weights()[0], saved.get_weights()[0])


WATCHED = """
import sys
sys.path.append({tests!r})
import own_conversions
own_conversions.watch()
{code}
assert not own_conversions.found, own_conversions.found
"""
RUN = """
import numpy as np
import autocast
from autocast import layers, train

class Slower(train.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        self.model.optimizer.learning_rate *= 0.9

def run(strategy, seed, first, last, start, end):
    np.random.seed(seed)
    autocast.set_global_policy("mixed_float16")
    with strategy.scope():
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.1), layers.Dense(1)]
        model = train.Sequential([layers.InputLayer((3,)), *stack])
        model.compile(train.LossScaleOptimizer(train.Adam(0.01), True, 2**17, 3), "mse")
    if start:
        model.load_weights(start)
    x = np.random.default_rng(0).normal(size=(50, 3))
    model.fit(x, x[:, 0], 8, last, 0, [Slower()], initial_epoch=first, steps_per_epoch=5)
    model.save_weights(end, include_optimizer=True)
    assert model.optimizer.skipped_steps and model.optimizer.iterations

distribute, folder = autocast.distribute, {folder!r}
for i, strategy in enumerate([distribute.get_strategy(), distribute.MirroredStrategy(3)]):
    for *numbers, start, end in {runs}:
        run(strategy, *numbers, start and f"{{folder}}/{{start}}{{i}}", f"{{folder}}/{{end}}{{i}}")
"""


def test_a_run_resumed_in_a_new_process_matches_an_unbroken_one(tmp_path):
    for runs in ([(0, 0, 6, "", "whole"), (0, 0, 3, "", "half")], [(1, 3, 6, "half", "resumed")]):
        run_python(
            WATCHED.format(
                code=RUN.format(runs=runs, folder=str(tmp_path)), tests=str(ROOT / "tests")
            )
        )
    for i in "01":
        whole, resumed = (autocast.load(tmp_path / (name + i)) for name in ("whole", "resumed"))
        assert whole.keys() == resumed.keys()
        for name in whole:
            assert_same(resumed[name], whole[name])


def test_a_loss_scale_is_added_for_layers_that_come_after_compile():
    model = identity(InputLayer((1,)))
    model.add(Dense(1, dtype="mixed_float16"))
    model.fit(X, X, verbose=0)
    assert isinstance(model.optimizer, LossScaleOptimizer)


def test_losses_and_metrics_that_give_a_single_value():
    class Total(train.losses.Loss):
        def call(self, y_true, y_pred):
            return np.sum(y_pred - y_true)

    def mean(y_true, y_pred):
        return np.mean(y_pred - y_true)

    assert identity(loss=Total("sum")).evaluate(X, X - 1, verbose=0) == 10
    masked = identity(layers.Masking(), loss=mean, metrics=[mean])
    assert masked.evaluate(X.reshape(2, 5, 1), np.zeros((2, 5)), verbose=0) == [5, 5]


def test_metrics_within_metrics_alike_and_with_ignored_labels():
    class Both(train.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.parts = [train.metrics.Sum()]

        def update_state(self, y_true, y_pred):
            self.parts[0].update_state(y_true)

        def result(self):
            return {"labels": self.parts[0].result()}

    loss = train.losses.SparseCategoricalCrossentropy(ignore_class=255)
    model = Sequential([layers.Activation(None)])
    model.compile(loss=loss, metrics=[loss, "acc", "acc", Both()])
    for _ in range(2):
        logs = model.evaluate([[0.75, 0.25]] * 2, [0, 255], verbose=0, return_dict=True)
        assert list(logs)[2:] == ["acc", "acc_1", "labels"]
        assert list(logs.values()) == pytest.approx([-np.log(0.75)] * 2 + [1, 1, 255])


def test_a_dataset_is_told_of_each_epochs_end():
    class Indexed:
        ends = 0

        def __len__(self):
            return 2

        def __getitem__(self, i):
            return X[i::2], X[i::2]

        def on_epoch_end(self):
            self.ends += 1

    assert (visited(data := Indexed(), epochs=2)[0], data.ends) == ("02468 13579 02468 13579", 2)


def test_a_rate_that_was_set_is_resumed_over_a_schedule(tmp_path):
    model, other = (identity(InputLayer((1,)), optimizer=SGD(lambda step: 0.1)) for _ in range(2))
    model.optimizer.learning_rate = 0.025
    model.save_weights(tmp_path / "run", include_optimizer=True)
    other.load_weights(tmp_path / "run")
    assert other.optimizer.learning_rate == 0.025


def test_trial_runs_and_failed_calls_leave_no_state(tmp_path):
    class Counting(train.Model):
        def build(self, input_shape):
            self.count = self.add_weight("count", initializer="zeros").assign(5)

        def call(self, inputs):
            return inputs["x"] * self.count.assign_add(1)

    model = Counting()
    with pytest.raises(IndexError):
        model(X)
    with pytest.raises(ValueError, match="not built"):
        model.save_weights(tmp_path / "nothing")
    model({"x": X})
    model.summary(print_fn=len)
    assert model.count.numpy() == 6
