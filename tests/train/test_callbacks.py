"""The callbacks that set the learning rate, and `CSVLogger`."""

import csv
import itertools

import numpy as np
import pytest
from own_parts import LOSSES, PLATEAUS, scripted
from support import F32, assert_same

import autocast
from autocast import layers, train
from autocast.train import callbacks
from autocast.train.callbacks import (
    CSVLogger,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
)

X = np.random.default_rng(0).normal(size=(4, 2)).astype(F32)


def made(rate=0.1, compiles=True):
    np.random.seed(0)  # noqa: NPY002
    model = train.Sequential([layers.InputLayer((2,)), layers.Dense(2, dtype="mixed_float16")])
    if compiles:
        model.compile(train.Adam(rate), "mse")
    return model


def fit(model, *chosen, epochs=None, first=0, **options):
    chosen, epochs = [scripted(callbacks), *chosen], epochs or len(LOSSES)
    return model.fit(X, X / 4, 4, epochs, 0, chosen, initial_epoch=first, **options).history


def logging(function):
    hook = {"on_epoch_end": lambda self, epoch, logs: logs.update(function(epoch))}
    return type("Logging", (callbacks.Callback,), hook)()


def plateau(**options):
    return ReduceLROnPlateau("scripted_loss", 0.5, **{"patience": 2, "cooldown": 2} | options)


def rows(path, separator=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize(("options", "halvings"), PLATEAUS)
def test_reductions(options, halvings):
    model, callback = made(), plateau(**options)
    assert fit(model, callback)["lr"] == [0.1 / 2 ** int(n) for n in halvings]
    model.optimizer.learning_rate = 0.1  # A run from epoch 0 starts afresh.
    assert fit(model, callback, epochs=6)["lr"] == [0.1 / 2 ** int(n) for n in halvings[:6]]


def test_a_scheduler_sets_the_rate_of_the_epochs_steps(capsys):
    assert fit(made(), LearningRateScheduler(lambda e, r: r / 2), epochs=2)["lr"] == [0.05, 0.025]
    model, other = made(), made(lambda step: 0.1 / (1 + step))
    fit(model, LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch), verbose=1), epochs=3)
    fit(other, epochs=3)
    assert model.optimizer.iterations == 3
    assert_same(model.get_weights()[0], other.get_weights()[0])
    assert "Epoch 2: the learning rate is 0.05\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("callback", "rate", "error", "text"),
    [
        (plateau, lambda step: 1, ValueError, "would replace the optimizer's schedule"),
        (lambda: LearningRateScheduler(float), lambda step: 1, ValueError, "would replace"),
        (lambda: LearningRateScheduler(lambda e, r: len(r)), 1, TypeError, "has no len"),
        (lambda: LearningRateScheduler(lambda e: None), 1, TypeError, "the schedule's result"),
        (lambda: LearningRateScheduler(0.1), 1, TypeError, "expected a function"),
        (ReduceLROnPlateau, 1, ValueError, "never validates"),
        (lambda: ReduceLROnPlateau(factor=1), 1, ValueError, "factor must be in"),
        (lambda: CSVLogger("log", "; "), 1, ValueError, "one character"),
        (lambda: CSVLogger("."), 1, OSError, "no regular file"),
    ],
)
def test_mistakes_come_before_any_step(callback, rate, error, text):
    model = made(rate)
    with pytest.raises(error, match=text):
        model.fit(X, X / 4, verbose=0, callbacks=[callback()])
    assert model.optimizer.iterations + model.optimizer.skipped_steps == 0


@pytest.mark.parametrize("checkpoint_first", [True, False])
def test_a_run_resumes_from_any_epoch(checkpoint_first, tmp_path):
    def chosen(name):
        decay = LearningRateScheduler(lambda epoch, rate: rate * 0.99)
        rest = [decay, plateau(), plateau(patience=3), CSVLogger(tmp_path / "log")]
        saving = ModelCheckpoint(tmp_path / name)
        return [saving, *rest] if checkpoint_first else [*rest, saving]

    rates = fit(unbroken := made(), *chosen("{epoch}"), epochs=10)["lr"]
    log = (tmp_path / "log").read_bytes()
    for first, compiles in zip(range(1, 10), itertools.cycle([True, False])):
        (model := made(compiles=compiles)).load_weights(tmp_path / str(first))
        if not compiles:
            model.compile(train.Adam(0.1), "mse")
        assert fit(model, *chosen("again"), epochs=10, first=first)["lr"] == rates[first:]
        assert_same(model.get_weights()[0], unbroken.get_weights()[0])
        assert (tmp_path / "log").read_bytes() == log


def test_a_plateau_goes_with_its_optimizer(tmp_path):
    fit(model := made(), plateau(), epochs=3)
    model.save_weights(path := tmp_path / "run", include_optimizer=True)
    (loaded := made()).load_weights(path)
    assert fit(loaded, plateau(), first=3, epochs=5)["lr"] == [0.1, 0.05]
    model.compile(train.Adam(0.1), "mse")
    assert fit(model, plateau(), first=3, epochs=5)["lr"] == [0.1, 0.1]
    for text in ("[", "[]", '{"a": [1, -1, 0]}', '{"a": [1]}', '{"a": [null, 0, 0]}'):
        metadata = autocast.load_metadata(path) | {"plateaus": text}
        autocast.save(tmp_path / "damaged", autocast.load(path), metadata=metadata)
        with pytest.raises(ValueError, match="is damaged: its state of ReduceLROnPlateau"):
            model.load_weights(tmp_path / "damaged")


def test_the_log_has_every_value_exactly(tmp_path):
    logger = CSVLogger(path := tmp_path / "new" / "log", ";")
    logs = fit(made(), logger, epochs=3, validation_data=(X, X), validation_freq=2)
    assert rows(path, ";") == [
        ["epoch", "loss", "scripted_loss", "val_loss"],
        ["0", repr(logs["loss"][0]), "5", "NA"],
        ["1", repr(logs["loss"][1]), "4", repr(logs["val_loss"][0])],
        ["2", repr(logs["loss"][2]), "4", "NA"],
    ]


def test_text_stays_text(tmp_path):
    plain = ["é", 'a,"b"\r\nc', "", "a=1"]
    marked = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "007", "'a"]
    values = [*plain, *marked, -1.5, np.array([-1, 2])]
    chosen = logging(lambda epoch: {"=name": values[epoch]}), CSVLogger(tmp_path / "log")
    fit(model := made(), *chosen, epochs=9)
    fit(model, *chosen, first=9)
    expected = ["'=name", *plain, *(f"'{x}" for x in marked), "-1.5", "[-1, 2]"]
    assert [row[1] for row in rows(tmp_path / "log")] == expected


def test_which_rows_are_kept(tmp_path):
    def epochs_after(append=False, **options):
        fit(made(), CSVLogger(path, append=append), **options)
        return "".join(row[0] for row in rows(path)[1:])

    path = tmp_path / "log"
    assert epochs_after(first=1, epochs=3) == "12"
    assert epochs_after(epochs=2) == "01"
    assert epochs_after(append=True, epochs=3) == "01012"
    assert epochs_after(append=True, first=1, epochs=2) == "010121"
    path.write_bytes(path.read_bytes() + b"2")  # the start of a row that a killed run left
    assert epochs_after(first=2, epochs=3) == "010112"
    with pytest.raises(ZeroDivisionError):
        fit(made(), logging(lambda epoch: 1 / 0), CSVLogger(path))
    assert len(rows(path)) == 7


@pytest.mark.parametrize("text", [b"a,b\n1,2\n", b"epoch;loss\n0;1\n", b"epoch\nx\n", b"\xff\n"])
def test_another_file_is_not_added_to(text, tmp_path):
    (path := tmp_path / "log").write_bytes(text)
    with pytest.raises(ValueError, match="no log of CSVLogger"):
        fit(made(), CSVLogger(path, append=True))
    assert path.read_bytes() == text


def test_a_scheduler_gets_the_epoch_from_zero_and_the_rate():
    scheduler = LearningRateScheduler(lambda epoch, rate: rate / 2**epoch)
    assert fit(made(), scheduler, epochs=3)["lr"] == [0.1, 0.05, 0.0125]


def test_a_reduction_stops_at_min_lr():
    assert set(fit(made(), plateau(min_lr=0.07))["lr"]) == {0.1, 0.07}
