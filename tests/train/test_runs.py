"""`fit` and its callbacks lose no work: bad batches, resumed runs, other threads."""

import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from support import F32, assert_same, in_threads, run_python

import autocast
from autocast import layers, train
from autocast.layers import Dense, InputLayer
from autocast.train import SGD, Adam, Sequential
from autocast.train.callbacks import Callback, EarlyStopping, ModelCheckpoint, TensorBoard

X = np.random.default_rng(0).normal(size=(16, 2)).astype(F32)
Y = X @ [1, -1]
QUIET = {"verbose": 0}


def made(*stack, policy="float32", optimizer=None, compiles=True, **options):
    np.random.seed(0)  # noqa: NPY002
    model = Sequential([InputLayer((2,)), *stack, Dense(1, dtype=policy)])
    if compiles:
        model.compile(optimizer or Adam(0.1), "mse", **options)
    return model


def assert_same_weights(model, other):
    for a, b in zip(model.get_weights(), other.get_weights(), strict=True):
        assert_same(a, b)


def hook(name, function):
    return type("Hook", (Callback,), {name: function})()


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("bad", [(X * np.nan, Y), (X * np.inf, Y), (X, Y * np.nan), (X, Y * 1e30)])
def test_a_bad_batch_leaves_no_trace(policy, bad, capsys):
    def trained(batches):
        stack = layers.BatchNormalization(dtype=policy), layers.Dropout(0.5, seed=1, dtype=policy)
        (model := made(*stack, policy=policy)).fit(batches, verbose=2)
        return model

    assert_same_weights(trained([(X, Y), bad, (X, Y)]), trained([(X, Y)] * 2))
    assert ["skipped=1" in line for line in capsys.readouterr().out.splitlines()] == [True, False]


@pytest.mark.parametrize("activation", [None, "tanh"])
@pytest.mark.parametrize("dtype", [F32, np.int64])
def test_an_input_too_large_for_float16_is_named(activation, dtype):
    def fitted(x, policy="mixed_float16"):
        model = made(Dense(2, activation, dtype=policy), policy=policy)
        model.fit(x, Y, epochs=20, **QUIET)
        return model.optimizer.iterations

    x = X.astype(dtype)
    x[3, 1] = 250_000
    with pytest.raises(FloatingPointError, match=r"x\[:, 1\] has the value 250000.*standardise"):
        fitted(x)
    assert fitted(x / x.std(0)) > 10 and fitted(x, "mixed_bfloat16") == 20


@pytest.mark.parametrize(
    ("x", "y", "policy"), [(X, Y * 1e7, "mixed_float16"), (X * [1, np.nan], Y, "mixed_bfloat16")]
)
def test_a_fit_that_applies_no_step_is_an_error(x, y, policy):
    with pytest.raises(FloatingPointError, match="all 80 steps"):
        made(policy=policy).fit(x, y, 2, 10, **QUIET)


def test_steps_with_no_batch_size_cover_all_rows():
    x, model = np.random.default_rng(0).normal(size=(1001, 2)), made()
    assert model.predict(x, steps=2, **QUIET).shape == (1001, 1)
    assert model.predict(x[:5], steps=4, **QUIET).shape == (5, 1)
    assert model.predict(x, 32, steps=2, **QUIET).shape == (64, 1)
    whole = np.mean((model.predict(x, **QUIET) - x[:, :1]) ** 2)
    assert model.evaluate(x, x[:, 0], steps=2, **QUIET) == pytest.approx(whole, 1e-5)


def test_predictions_keep_an_order_that_rounding_would_lose():
    model = Sequential([layers.Activation("sigmoid", dtype="mixed_bfloat16")])
    logits = np.array([[6.5], [7], [8], [10]])
    found = model.predict(logits, **QUIET)
    assert found.dtype == F32
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-logits)), rtol=1e-6)


# Other runs at the same time


@pytest.mark.parametrize("of_another_model", [False, True])
def test_evaluate_in_a_callback_leaves_the_epochs_logs(of_another_model):
    def evaluate(self, batch, logs):
        found.append(evaluated.evaluate(X, Y + 100, **QUIET))

    metrics, found = [train.metrics.MeanAbsoluteError()], []
    model = made(optimizer=SGD(0), metrics=metrics)
    evaluated = made(metrics=metrics) if of_another_model else model
    expected = model.fit(X, Y, 4, shuffle=False, **QUIET).history
    options = {"shuffle": False, "callbacks": [hook("on_train_batch_end", evaluate)]}
    assert model.fit(X, Y, 4, **options, **QUIET).history == expected
    assert found == [model.evaluate(X, Y + 100, **QUIET)] * 4


class Lockstep(train.Model):
    """All its weights, and its count of calls, are equal after any whole step of SGD(1)."""

    def build(self, input_shape):
        self.parts = [self.add_weight("w", initializer="zeros") for _ in range(8)]
        self.calls = self.add_weight("calls", initializer="zeros", trainable=False)

    def call(self, inputs, training):
        if training:
            self.calls.assign_add(1)
            return inputs - sum(self.parts)
        return inputs * 0 + np.stack([*self.parts, self.calls])


def test_other_threads_see_whole_steps(tmp_path):
    model, done, x = Lockstep(), threading.Event(), np.zeros((4, 1))
    model.compile(SGD(1), lambda y, p: np.ptp(p, -1) + p[:, 0] * (p.shape[1] == 1) + y[:, 0])
    model.fit(x, x, **QUIET)

    def trains():
        try:
            return model.fit(x, x, 4, 150, **QUIET).history["loss"]
        finally:
            done.set()

    def until_done(check):
        def work():
            while not done.is_set():
                check()

        return work

    def saves():
        model.save_weights(tmp_path / "run", include_optimizer=True)
        found = autocast.load(tmp_path / "run")
        assert {float(v) for k, v in found.items() if "weights" in k} == {
            float(found["optimizer.iterations"])
        }

    def evaluates():
        assert model.evaluate(x, x + 7, 2, **QUIET) == 7
        assert np.ptp(model.predict(x, 1, **QUIET)) == 0
        assert np.ptp(model.get_weights()) == 0

    losses, *_ = in_threads(trains, until_done(saves), until_done(evaluates))
    assert losses == [-8 * step for step in range(1, 151)]


def test_a_callback_of_evaluate_may_wait_for_another_threads_step():
    def wait(self, batch, logs):
        in_threads(lambda: self.model.fit(X, Y, **QUIET))

    model = made(optimizer=SGD(0))
    expected = model.evaluate(X, Y + 9, 8, **QUIET)
    assert model.evaluate(X, Y + 9, 8, 0, callbacks=[hook("on_test_batch_end", wait)]) == expected


def test_a_progress_bar_leaves_multiprocessing_alone():
    run_python("""
        import multiprocessing, numpy as np
        from autocast import layers, train
        (model := train.Sequential([layers.Dense(1)])).compile("sgd", "mse")
        model.fit(np.ones((2, 1)), np.ones(2))
        multiprocessing.set_start_method("spawn")
    """)


# Resuming


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("rate", [0.1, lambda step: 0.1 / (1 + step)])
@pytest.mark.parametrize("compiles", [True, False])
def test_the_state_is_kept_whether_compile_comes_before_or_after(policy, rate, compiles, tmp_path):
    def make(compiles):
        stack = [layers.Dropout(0.5, dtype=policy)]
        return made(*stack, policy=policy, optimizer=Adam(rate), compiles=compiles)

    (model := make(True)).fit(X, Y, 4, 2, **QUIET)
    if not callable(rate):
        model.optimizer.learning_rate = 0.03
    model.save_weights(tmp_path / "run", include_optimizer=True)
    (resumed := make(compiles)).load_weights(tmp_path / "run")
    if not compiles:
        resumed.compile(Adam(rate), "mse")
    for own in (model, resumed):
        own.fit(X, Y, 4, 4, initial_epoch=2, **QUIET)
    assert_same_weights(model, resumed)
    assert resumed.optimizer.skipped_steps == model.optimizer.skipped_steps


def test_batches_that_are_indexed_resume_where_they_stopped():
    class Indexed:
        def __len__(self):
            return len(X)

        def __getitem__(self, i):
            seen.append(i)
            return X[i : i + 1], Y[i : i + 1]

    seen = []
    made().fit(Indexed(), epochs=3, initial_epoch=2, steps_per_epoch=3, **QUIET)
    assert seen[-3:] == [6, 7, 8]


def test_what_is_newly_chosen_after_a_load_stays(tmp_path):
    def loaded(optimizer, **options):
        (model := made(compiles=False)).load_weights(path, **options)
        model.compile(optimizer, "mse")
        return model

    (saved := made()).fit(X, Y, **QUIET)
    saved.save_weights(path := tmp_path / "run", include_optimizer=True)
    tuned = loaded(Adam(1e-5)).optimizer
    assert (tuned.learning_rate, tuned.iterations) == (1e-5, 1)
    (scheduled := made(optimizer=Adam(lambda step: step / 4))).load_weights(path)
    assert scheduled.optimizer.learning_rate == 0.25
    assert loaded("sgd").fit(X, Y, **QUIET).epoch == [0]
    with pytest.raises(ValueError, match="include_optimizer=False"):
        loaded("sgd").fit(X, Y, epochs=2, initial_epoch=1)
    afresh = loaded("sgd", include_optimizer=False)
    assert afresh.fit(X, Y, epochs=2, initial_epoch=1, **QUIET).epoch == [1]
    saved.save_weights(path)
    with pytest.raises(ValueError, match="save it with include_optimizer=True"):
        saved.load_weights(path, include_optimizer=True)


def test_models_that_share_an_optimizer_keep_their_own_state(tmp_path):
    optimizer = Adam()
    models = [made(optimizer=optimizer), made(Dense(3), optimizer=optimizer)]
    for model in models:
        model.fit(X, Y, **QUIET)
    for i, model in enumerate(models):
        model.save_weights(tmp_path / str(i), include_optimizer=True)
    held, expected = optimizer.variables, pickle.dumps(optimizer.variables)
    for i, model in enumerate(models):
        model.fit(X, Y, **QUIET)
        model.load_weights(tmp_path / str(i))
    assert len(held) == 13 and pickle.dumps(optimizer.variables) == pickle.dumps(held) == expected


@pytest.mark.parametrize("monitor", ["val_loss", "loss"])
@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    "how", ["initial_epoch", "load", "load link", "load folder", "load last", "same model"]
)
def test_a_run_that_goes_on_must_beat_the_best_file(monitor, recorded, how, tmp_path):
    def fit(model, y, **options):
        checkpoint = ModelCheckpoint(best, monitor, save_best_only=True)
        model.fit(X, y, validation_data=(X, Y), callbacks=[checkpoint], **options, **QUIET)
        return best.read_bytes()

    best, model = tmp_path / "best.safetensors", made(optimizer=SGD(0.1))
    (tmp_path / "link").symlink_to(best)
    fit(model, Y, epochs=5)
    model.save_weights(tmp_path / "last", include_optimizer=True)
    if not recorded:
        model.save_weights(best)
    kept = best.read_bytes()
    if how != "same model":
        model = made(optimizer=SGD(0.1))
    if how.startswith("load"):
        paths = {"load": best, "load link": tmp_path / "link", "load folder": tmp_path}
        model.load_weights(paths.get(how, tmp_path / "last"))
    model.set_weights([w + 5 for w in model.get_weights()])
    first = 10 * (how == "initial_epoch")
    assert fit(model, Y, epochs=first + 1, initial_epoch=first) == kept
    assert fit(model, Y, epochs=200) != kept
    better = best.read_bytes()
    assert fit(made(), Y) != better  # A run that starts afresh has nothing to beat.


def test_a_resumed_run_with_a_file_for_each_best_epoch(tmp_path):
    def fit(model, y, **options):
        checkpoint = ModelCheckpoint(tmp_path / "{epoch}", "loss", save_best_only=True)
        model.fit(X, y, callbacks=[checkpoint], **options, **QUIET)

    fit(made(), Y, epochs=2)
    (model := made()).load_weights(tmp_path / "2")
    fit(model, Y + 50, epochs=3, initial_epoch=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


@pytest.mark.parametrize("monitor", ["loss", "val_loss"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_sample_neither_prevents_a_checkpoint_nor_replaces_one(monitor, bad, tmp_path):
    def fit(model, y):
        checkpoint = ModelCheckpoint(best, monitor, save_best_only=True)
        model.fit(X, y, 4, 3, 0, [checkpoint], validation_data=(X, y))
        return best.read_bytes()

    best, spoiled = tmp_path / "best", np.append(Y[:-1], bad)
    first = fit(model := made(), spoiled)
    (loaded := made()).load_weights(best)
    assert_same_weights(loaded, model)
    assert (kept := fit(model, Y)) != first
    assert fit(model, spoiled) == fit(made(), spoiled) == kept


def test_a_best_file_that_cannot_be_measured_is_not_replaced(tmp_path):
    def fit(**options):
        checkpoint = ModelCheckpoint(best, "loss", save_best_only=True, **options)
        made().fit(X, Y, epochs=2, initial_epoch=1, callbacks=[checkpoint], **QUIET)

    made(Dense(3)).save_weights(best := tmp_path / "best")
    kept = best.read_bytes()
    with pytest.raises(ValueError, match="initial_value_threshold"):
        fit()
    fit(initial_value_threshold=0)
    assert best.read_bytes() == kept


# Monitors


@pytest.mark.parametrize(
    ("name", "best"),
    [
        *((x, 3) for x in ("val_acc_top5", "fmeasure", "macroF1", "val_auc_1", "mean_iou", "hits")),
        *((x, 1) for x in ("dice_loss", "val_perplexity", "accuracy_error", "gap")),
    ],
)
def test_a_monitor_knows_what_is_better(name, best):
    def log(self, epoch, logs):
        logs[name] = [2, 3, 1, 2][epoch]

    metrics = train.metrics.BinaryAccuracy("hits"), train.metrics.MeanAbsoluteError("gap")
    stopper = EarlyStopping(name, patience=9)
    chosen = [hook("on_epoch_end", log), stopper]
    made(metrics=metrics).fit(X, Y, epochs=4, callbacks=chosen, **QUIET)
    assert stopper.best == best


@pytest.mark.parametrize("kind", [EarlyStopping, ModelCheckpoint])
def test_a_monitor_that_could_not_work_is_an_error(kind, tmp_path):
    def fit(monitor, mode="auto", first=(), **options):
        more = {"filepath": tmp_path / "best", "save_best_only": True}
        more["filepath"].unlink(missing_ok=True)
        callback = kind(monitor=monitor, mode=mode, **(more if kind is ModelCheckpoint else {}))
        model.fit(X, Y, epochs=2, callbacks=[*first, callback], **options, **QUIET)
        return callback.best

    model, scoring = made(), [hook("on_epoch_end", lambda self, i, logs: logs.update(score=i))]
    with pytest.raises(ValueError, match="pass validation_data, or monitor='loss'"):
        fit("val_loss")
    assert model.optimizer.iterations == 0
    assert fit("val_loss", validation_data=(X, Y), validation_freq=2) > 0 and fit("loss") > 0
    with pytest.raises(ValueError, match=r"monitor one of \['loss'\], or put the callback"):
        fit("score")
    with pytest.raises(ValueError, match="pass mode='max'"):
        fit("score", first=scoring)
    assert fit("score", "max", scoring) == 1


def test_a_monitor_keeps_no_data_alive_and_can_be_pickled():
    x, stopper = X.copy(), EarlyStopping("loss")
    made().fit(x, Y, callbacks=[stopper], **QUIET)
    x = weakref.ref(x)
    gc.collect()
    assert x() is None and pickle.loads(pickle.dumps(stopper)).best == stopper.best


def test_validation_cannot_choose_among_batches(tmp_path):
    with pytest.raises(ValueError, match="save_freq='epoch', or monitor='loss'"):
        ModelCheckpoint(tmp_path / "best", save_best_only=True, save_freq=1)
    checkpoint = ModelCheckpoint(tmp_path / "best", "loss", save_best_only=True, save_freq=1)
    made().fit(X, Y, callbacks=[checkpoint], **QUIET)
    assert (tmp_path / "best").exists()


def test_paths_and_numbers_of_callbacks(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def log(self, epoch, logs):
        logs.update(a=np.float32(0.5), b=np.int64(3), c=autocast.cast(2.0, "bf16"), d="text")

    monkeypatch.setenv("HOME", str(tmp_path))
    chosen = [hook("on_epoch_end", log), ModelCheckpoint("~/run/last"), TensorBoard("~/logs")]
    made().fit(X, Y, callbacks=chosen, **QUIET)
    made().load_weights("~/run/last")
    events = EventAccumulator(str(tmp_path / "logs" / "train")).Reload()
    assert [events.Scalars(f"epoch_{name}")[0].value for name in "abc"] == [0.5, 3, 2]
    for kind in (ModelCheckpoint, TensorBoard):
        with pytest.raises(ValueError, match="local path"):
            kind("s3://bucket/run")
