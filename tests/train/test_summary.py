"""Summaries, read back with TensorBoard's own reader."""

import functools
import os
import pathlib
import signal
import sys

import numpy as np
import pytest
from own_parts import Gan
from support import run_python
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


def test_each_scalar_can_be_read_as_soon_as_it_is_written(tmp_path):
    with summary.create_file_writer(tmp_path).as_default():
        for step in range(97):
            summary.scalar("a", step, step)
            if step in (0, 96):
                assert events(tmp_path) == [("a", i, i) for i in range(step + 1)]


def test_every_kind_of_number_is_written(tmp_path):
    narrow = autocast.cast(np.array([3.0]), "float16")
    values = [np.float32(3), np.int64(3), np.uint8(3), np.array(3.0), narrow, narrow[0], 3, [3]]
    values += [narrow.sum(), narrow.dtype.storage.type(3), autocast.Variable(3.0), np.longdouble(3)]
    with summary.create_file_writer(tmp_path).as_default(np.array(5)):
        for value in values:
            summary.scalar("a", value)
        summary.scalar("b", np.True_, np.uint8(6))
    assert events(tmp_path) == [("a", 5, 3)] * len(values) + [("b", 6, 1)]


@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_a_path_may_start_at_home_but_is_no_url(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    with pytest.raises(ValueError, match="use a local path"):
        summary.create_file_writer(kind("scheme://name"))
    summary.create_file_writer(kind("~/logs")).close()
    assert (os.listdir(), events(tmp_path / "home" / "logs")) == (["home"], [])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forks_amid_writes_repeat_nothing_and_a_kill_loses_nothing(tmp_path):
    code = f"""
        import os, signal, sys, threading
        from autocast.train import summary

        def write(tag, steps):
            with writer.as_default():
                for step in steps:
                    summary.scalar(tag, 0, step)

        writer = summary.create_file_writer({str(tmp_path)!r})
        (thread := threading.Thread(target=write, args=("thread", range(2000)))).start()
        for step in range(3):
            write("parent", [step])
            if not (child := os.fork()):
                signal.alarm(60)
                write("child", [step])
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        thread.join()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(code, check=False).returncode == -signal.SIGKILL
    counts = {"child": 3, "parent": 3, "thread": 2000}
    assert sorted(events(tmp_path)) == [(tag, i, 0) for tag in counts for i in range(counts[tag])]


@pytest.mark.skipif(sys.platform == "win32", reason="needs limits on resources")
def test_events_after_a_failed_write_can_be_read(tmp_path):
    run_python(f"""
        import resource
        from autocast.train import summary

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with summary.create_file_writer({str(tmp_path)!r}).as_default(0):
            summary.scalar("before", 1)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
            try:
                summary.scalar("torn", 2)
            except OSError:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                summary.scalar("after", 3)
    """)
    loaders = (LegacyEventFileLoader(str(path)) for path in sorted(tmp_path.iterdir()))
    tags = [x.tag for loader in loaders for event in loader.Load() for x in event.summary.value]
    assert tags == ["before", "after"]


def test_the_advice_of_each_error_works(tmp_path):
    (closed := summary.create_file_writer(tmp_path / "closed")).close()
    writer, values = summary.create_file_writer(tmp_path / "open"), np.array([1, 3])

    def write(writer, value, default=None, **options):
        with writer.as_default(default):
            return summary.scalar("a", value, **options)

    def checked(spec):
        return summary.OptionalSummariesFunction(abs, input_signature=[spec]).with_summaries(-1)

    for text, wrong, mended in [
        ("pass step=", lambda: write(writer, 2), lambda: write(writer, 2, step=0)),
        ("as_default", lambda: write(writer, 2), lambda: write(writer, 2, default=0)),
        ("its mean", lambda: write(writer, values, 0), lambda: write(writer, values.mean(), 0)),
        ("make another", lambda: write(closed, 2, 0), lambda: write(writer, 2, 0)),
        (r"pass \(shape, dtype\)", lambda: checked("int32"), lambda: checked(((), "int32"))),
    ]:
        with pytest.raises((ValueError, TypeError), match=text):
            wrong()
        assert mended()
    assert events(tmp_path / "open") == [("a", 0, 2)] * 4


def test_steps_are_counted_by_a_models_own_optimizers(tmp_path):
    (model := Gan()).compile(train.SGD(), train.SGD())
    board = train.callbacks.TensorBoard(tmp_path, update_freq=2)
    model.fit(np.ones((5, 2)), np.ones((5, 2)), 1, verbose=0, callbacks=[board])
    found = events(tmp_path / "train")
    assert [step for tag, step, _ in found if tag == "batch_critic_loss"] == [0, 2, 4]
