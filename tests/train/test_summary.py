"""Summaries, read back with TensorBoard's own reader."""

import functools
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import autocast
from autocast import layers, train
from autocast.train import summary

SIGNATURE = (((), "int32"),)


def events(folder):
    (path,) = folder.iterdir()
    version, *rest = LegacyEventFileLoader(str(path)).Load()
    assert version.file_version
    return [(x.tag, event.step, x.simple_value) for event in rest for x in event.summary.value]


class Training(summary.OptionalSummariesFunction):
    def __call__(self, steps):
        result = None
        if steps and summary.should_record_summaries():
            result, steps = self.with_summaries(1), steps - 1
        return self.without_summaries(steps) if steps else result


class Trainer:
    def __init__(self):
        self.counter = autocast.Variable(np.int64(0))

    def plain(self, steps):
        """Take some steps."""
        for _ in range(steps):
            summary.scalar("step", self.counter, step=self.counter)
            self.counter.assign_add(1)
        return self.counter.read_value()

    decorated = Training(plain)
    with_signature = functools.partial(Training, input_signature=SIGNATURE)(plain)


@pytest.mark.parametrize(("period", "steps"), [(20, [0, 20]), (5, [0, 10, 20, 30]), (15, [0, 30])])
@pytest.mark.parametrize("kind", ["decorated", "with_signature", "by hand"])
def test_only_the_first_step_of_a_call_records(kind, period, steps, tmp_path):
    trainer = Trainer()
    function = getattr(trainer, kind, None) or Training(trainer.plain)
    writer = summary.create_file_writer(tmp_path)
    with writer.as_default(), summary.record_if(lambda: trainer.counter % period == 0):
        assert [function(10) for _ in range(4)][-1] == 40
    assert events(tmp_path) == [("step", step, step) for step in steps]


def test_the_two_callables():
    trainer = Trainer()
    assert trainer.decorated is not trainer.decorated
    for function, signature in ((trainer.decorated, None), (trainer.with_signature, SIGNATURE)):
        assert type(function) is Training
        for version in (function.with_summaries, function.without_summaries):
            assert (version.__name__, version.__doc__) == ("plain", "Take some steps.")
            assert version.input_signature == signature
    assert trainer.with_signature.without_summaries(steps=np.int32(2)) == 2
    for wrong in (1.0, [1], np.int64(1), 2**40):
        with pytest.raises(TypeError, match="int32"):
            trainer.with_signature.with_summaries(wrong)
    with pytest.raises(TypeError):
        summary.OptionalSummariesFunction(print)()


def test_when_summaries_are_recorded(tmp_path):
    assert (summary.scalar("a", 1), summary.should_record_summaries()) == (False, False)
    writer = summary.create_file_writer(tmp_path / "new")
    with writer.as_default():
        with pytest.raises(ValueError, match="no step"):
            summary.scalar("a", 1)
        with pytest.raises(ValueError, match="single number"):
            summary.scalar("a", np.ones(2), 0)
        with summary.record_if(False):
            assert not summary.scalar("a", 1, 0)
            with summary.record_if(True):
                assert summary.scalar("é <b>", autocast.cast(1.5, "bf16"), 7)
    with writer.as_default(step=8):
        replica = autocast.distribute.get_replica_context
        autocast.distribute.MirroredStrategy(2).run(
            lambda: summary.scalar("id", replica().replica_id_in_sync_group)
        )
    writer.close()
    assert events(tmp_path / "new") == [("é <b>", 7, 1.5), ("id", 8, 0)]
    with writer.as_default(), pytest.raises(ValueError, match="closed"):
        summary.scalar("a", 1, 0)


@pytest.mark.parametrize(("per_execution", "steps"), [(1, [0, 3, 6]), (2, [0, 4, 6])])
def test_the_callback(per_execution, steps, tmp_path):
    class Reporting(layers.Layer):
        def call(self, inputs):
            summary.scalar("mean", inputs.mean())
            return inputs

    x = np.ones((4, 1))
    model = train.Sequential([layers.Dense(1, dtype="mixed_float16"), Reporting()])
    model.compile("sgd", "mse", steps_per_execution=per_execution)
    board = train.callbacks.TensorBoard(tmp_path, update_freq=3)
    history = model.fit(x, x, 1, 2, 0, [board], validation_data=(x, x)).history
    found = events(tmp_path / "train")
    for name in ("mean", "batch_loss"):
        assert [step for tag, step, _ in found if tag == name] == steps
    assert ("epoch_loss", 1, np.float32(history["loss"][1])) in found
    assert ("epoch_loss_scale", 1, model.optimizer.loss_scale) in found
    expected = [("epoch_loss", i, np.float32(x)) for i, x in enumerate(history["val_loss"])]
    assert events(tmp_path / "validation") == expected
    assert not summary.should_record_summaries()


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.event_file_writer", None)
    with pytest.raises(ImportError, match="pip install tensorboardX"):
        summary.create_file_writer(tmp_path)
