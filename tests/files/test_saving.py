"""What `save` does to links, permissions and folders, and when it fails or is killed."""

import contextlib
import errno
import fcntl
import os
import platform
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st
from support import in_threads, run_python

from autocast import Variable, layers, load, load_metadata, restore, save, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def mode_of(path):
    return stat.S_IMODE(path.lstat().st_mode)


def small_model():
    return train.Sequential([layers.InputLayer((2,)), layers.Dense(1)])


def test_permissions_are_those_of_an_ordinary_write(path):
    (ordinary := path.with_name("ordinary")).touch()
    save(path, [1.0])
    assert mode_of(path) == mode_of(ordinary)
    path.chmod(0o640)
    save(path, [2.0])
    assert (mode_of(path), load(path)) == (0o640, {"0": 2})


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_replaced_and_the_file_that_it_shared_stays(path, link):
    save(blob := path.with_name("blob"), [1.0])
    link(blob, path)
    save(path, [2.0])
    assert (load(blob), load(path), path.is_symlink()) == ({"0": 1}, {"0": 2}, False)


def test_a_link_to_a_read_only_private_file_becomes_a_private_file(path):
    save(blob := path.with_name("blob"), [1.0])
    blob.chmod(0o400)
    path.symlink_to(blob)
    save(path, [2.0])
    assert (load(blob), load(path), mode_of(path)) == ({"0": 1}, {"0": 2}, 0o600)


def test_a_broken_link_is_replaced_and_a_linked_folder_is_followed(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to(folder)
    (folder / "weights").symlink_to("absent")
    save(tmp_path / "link" / "weights", [1.0])
    assert os.listdir(folder) == ["weights"] and load(folder / "weights") == {"0": 1}


def test_a_read_only_file_is_kept(path):
    save(path, [1.0])
    path.chmod(0o444)
    for write in (lambda: save(path, [2.0]), lambda: small_model().save_weights(path)):
        with pytest.raises(PermissionError, match=r"weights.*read-only.*writeable") as caught:
            write()
        assert (caught.value.errno, load(path)) == (errno.EACCES, {"0": 1})
    path.chmod(0o644)
    save(path, [2.0])
    assert load(path) == {"0": 2}


@pytest.mark.parametrize(
    ("name", "code", "advice", "mended"),
    [
        ("folder", errno.EISDIR, "Name a file", "folder/weights"),
        ("new/", errno.EISDIR, "Name a file", "new"),
        ("pipe", errno.EINVAL, "Name a file", "weights"),
        ("absent/weights", errno.ENOENT, "create the folder", "absent/weights"),
        ("pipe/weights", errno.ENOTDIR, "Save elsewhere", "weights"),
        pytest.param("x" * 300, errno.ENAMETOOLONG, "shorter name", "x" * 250, id="too long"),
    ],
)
def test_a_path_that_cannot_be_written(tmp_path, name, code, advice, mended):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=f"cannot save to '{tmp_path}/{name}'.*{advice}") as caught:
        save(f"{tmp_path}/{name}", [1.0])
    assert (caught.value.errno, type(caught.value)) == (code, type(OSError(code, "")))
    assert sorted(os.listdir(tmp_path)) == ["folder", "pipe"]
    (tmp_path / mended).parent.mkdir(exist_ok=True)
    save(tmp_path / mended, [1.0])
    assert load(tmp_path / mended) == {"0": 1}


def test_a_tilde_is_the_home_folder_and_a_url_is_refused(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    model, nest = small_model(), [Variable(0.0)]
    uses = [
        model.save_weights,
        model.load_weights,
        lambda path: save(path, [1.0]),
        lambda path: restore(path, nest),
        load,
        load_metadata,
    ]
    for use in uses:
        use("~/weights")
        with pytest.raises(ValueError, match="local path"):
            use("scheme://name")
    assert (os.listdir(tmp_path), os.listdir(home), nest[0]) == (["home"], ["weights"], 1)


@given(st.dictionaries(st.text(), st.text(), min_size=2), st.text())
def test_the_same_nest_and_metadata_give_the_same_bytes(tmp_path_factory, metadata, name):
    path, contents = tmp_path_factory.getbasetemp() / "same", set()
    nest = {f"w{name}": np.arange(3), "empty": np.ones(0), "none": np.ones((0, 2)), "x": 1.0}
    for step in (1, -1, 1):
        save(path, dict([*nest.items()][::step]), metadata=dict([*metadata.items()][::step]))
        contents.add(path.read_bytes())
    assert len(contents) == 1
    with safetensors.safe_open(path, "np") as theirs:
        assert theirs.metadata() == metadata == load_metadata(path)
        assert theirs.get_tensor(f"w{name}").tolist() == [0, 1, 2]


def test_a_write_that_fails_has_its_errno_and_leaves_the_earlier_file(path):
    save(path, {"old": 1.0})
    done = run_python(
        f"""
        import resource, numpy, autocast, safetensors
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            autocast.save({str(path)!r}, [numpy.ones(1_000_000)])
        except OSError as error:
            print(error.errno, error.strerror)
        """
    )
    cause = os.strerror(errno.EFBIG)
    assert done.stdout.startswith(f"{errno.EFBIG} cannot save to '{path}': {cause}")
    assert (load(path), os.listdir(path.parent)) == ({"old": 1}, [path.name])


def test_killed_saves_leave_nothing_after_a_good_one(path):
    """The system kills each child at some point in the library's write, or soon before or after."""
    save(path, {"old": 1.0})
    done = run_python(
        f"""
        import os, pathlib, resource, signal, numpy, autocast, safetensors
        for i in range(15):
            if os.fork() == 0:
                die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
                if i % 3 == 0:
                    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
                elif i % 3 == 1:
                    pathlib.Path.open = die
                else:
                    os.fsync = die
                autocast.save({str(path)!r} + str(i % 2 or ""), [numpy.ones(100_000)])
                os._exit(0)
            print(os.WIFSIGNALED(os.wait()[1]))
        """,
        OPENBLAS_NUM_THREADS="1",
    )
    assert done.stdout == "True\n" * 15
    assert load(path) == {"old": 1} and len(os.listdir(path.parent)) > 1
    save(path, {"new": 2.0})
    assert os.listdir(path.parent) == [path.name]


@contextlib.contextmanager
def paused_save(path):
    """Yield a process that has written its file, and renames it when its input ends."""
    code = """
import os, sys, autocast
os.fsync = lambda _: (print(flush=True), sys.stdin.read())
autocast.save(sys.argv[1], {"theirs": 1.0})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as saver:
        saver.stdout.readline()
        yield saver
        saver.communicate(timeout=60)


def two_days_later(monkeypatch):
    later = time.time() + 48 * 3600
    monkeypatch.setattr(time, "time", lambda: later)


def test_a_live_save_by_another_process_is_left_alone_however_old(path, monkeypatch):
    with paused_save(path) as saver, monkeypatch.context() as patch:
        two_days_later(patch)
        save(path, {"ours": 1.0})
        assert load(path) == {"ours": 1}
    assert (saver.returncode, load(path), os.listdir(path.parent)) == (
        0,
        {"theirs": 1},
        [path.name],
    )


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize(
    "patch",
    [(platform, "node", lambda: "another host"), (fcntl, "flock", no_locks)],
    ids=["another host", "no locks"],
)
def test_where_a_lock_proves_nothing_only_old_files_are_removed(path, monkeypatch, patch):
    with paused_save(path) as saver:
        saver.send_signal(signal.SIGKILL)
    monkeypatch.setattr(*patch)
    save(path, [1.0])
    assert len(os.listdir(path.parent)) == 2
    two_days_later(monkeypatch)
    save(path, [1.0])
    assert os.listdir(path.parent) == [path.name]


def test_threads_save_to_one_folder_at_once(tmp_path):
    def saver(name, value):
        return lambda: [save(tmp_path / name, [np.full(9, value)]) for _ in range(30)]

    in_threads(*(saver(name, i) for i, name in enumerate("aabb")))
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]
    assert load(tmp_path / "a")["0"].sum() in (0, 9)


def test_a_save_that_is_taken_for_dead_before_it_has_its_lock_starts_again(path, monkeypatch):
    flock = fcntl.flock

    def after_another_save(*args):
        monkeypatch.undo()
        save(path, {"other": 1.0})
        flock(*args)

    monkeypatch.setattr(fcntl, "flock", after_another_save)
    save(path, {"ours": 1.0})
    assert (load(path), os.listdir(path.parent)) == ({"ours": 1}, [path.name])


def test_other_hidden_files_are_left_alone(path, monkeypatch):
    (kept := path.with_name(".autocast-notes.tmp")).mkdir()
    (kept / "note").touch()
    path.with_name(f".autocast-{'0' * 8}-{'0' * 16}.tmp").symlink_to(kept)
    path.with_name(".tmpAbCdEf").touch()
    two_days_later(monkeypatch)
    save(path, [1.0])
    assert (len(os.listdir(path.parent)), os.listdir(kept)) == (4, ["note"])
