"""Processes that die, fork and spawn, threads that race, and Ctrl-C."""

import errno
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support import BF16, F16, in_threads, run_python, scope

import autocast


def test_a_process_killed_while_saving_leaves_a_whole_file(tmp_path):
    code = """
import itertools, sys, numpy, autocast
for step in itertools.count():
    autocast.save(sys.argv[1], [numpy.full(500_000, step)] * 2, metadata={"step": str(step)})
    print(flush=True)
"""
    path = tmp_path / "weights"
    for delay in (0.002, 0.007):
        with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        step = int(autocast.load_metadata(path)["step"])
        assert [np.unique(x).tolist() for x in autocast.load(path).values()] == [[step]] * 2


@pytest.mark.large
@pytest.mark.parametrize(
    "write", ['autocast.save("weights", model.weights)', 'model.save_weights("weights")']
)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, write):
    """The disk is one of 1 MB, which only the child can see."""
    code = f"""
import contextlib, os, numpy, autocast
from autocast import layers, train
model = train.Sequential([layers.InputLayer((50_000,)), layers.Dense(1, use_bias=False)])

def write(value):
    model.set_weights([numpy.full((50_000, 1), value)])
    {write}

def total():
    return sum(x.sum() for x in autocast.load("weights").values())

write(1.0)
with open("ballast", "wb", 0) as ballast, contextlib.suppress(OSError):
    while ballast.write(bytes(4096)):
        pass
for room in (0, 100_000):  # The write fails at its first byte, and then halfway.
    os.truncate("ballast", os.path.getsize("ballast") - room)
    try:
        write(2.0)
    except OSError as error:
        print(error.errno, error.strerror, sorted(os.listdir()), total())
os.remove("ballast")
write(2.0)
print(os.listdir(), total())
"""
    shell = 'mount -t tmpfs -o size=1m none "$0" && cd "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", shell, tmp_path, sys.executable]
    done = subprocess.run([*command, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    refusal = (
        f"{errno.ENOSPC} cannot save to 'weights': {os.strerror(errno.ENOSPC)}. Free some space, "
        "or save elsewhere. ['ballast', 'weights'] 50000.0"
    )
    assert done.stdout.splitlines() == [refusal, refusal, "['weights'] 100000.0"]


WORKERS = """
import multiprocessing, sys, warnings
import numpy as np
import autocast

def work(w, transposed):
    inherited = autocast.current_dtype()
    with autocast.enable_auto_cast_variables("bfloat16"):
        w += 1
        return inherited, np.ones((2, 1000)) @ transposed, w

if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside BLAS's threads
    autocast.set_num_threads(2)
    w = autocast.as_variables(np.ones((1000, 1000)))
    with autocast.enable_auto_cast_variables("float16"):
        assert w.mean() == 1  # which starts the kernels' threads
        with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
            for inherited, product, theirs in pool.starmap(work, [(w, w.T)] * 2):
                print(inherited, type(product).__name__, product.max(), theirs.mean(), w.mean())
"""


@pytest.mark.parametrize(("method", "inherited"), [("fork", "float16"), ("spawn", "None")])
def test_worker_processes(method, inherited, tmp_path):
    (script := tmp_path / "workers.py").write_text(WORKERS)
    done = subprocess.run([sys.executable, script, method], capture_output=True, timeout=120)
    assert done.stdout.decode() == f"{inherited} Array 2000 2.0 1.0\n" * 2, done.stderr


@pytest.mark.parametrize("seconds", [1, pytest.param(60, marks=pytest.mark.large)])
def test_many_threads_on_one_variable(seconds):
    """Each write keeps all values equal, so a read that has two values saw half a write."""
    v, end = autocast.as_variables(np.zeros((300, 300))), time.monotonic() + seconds
    every_row, ones = np.arange(300), np.ones((300, 300))

    def writer(write, amount):
        total = 0
        while time.monotonic() < end:
            write()
            total += amount
        return total

    def reader(dtype, read):
        while time.monotonic() < end:
            with scope(dtype):
                value = read()
            first = np.asarray(value).tobytes()
            v.clear_cache() if dtype is None else None
            assert value.min() == value.max() and np.asarray(value).tobytes() == first
        return 0

    writes = [
        (lambda: v.assign_add(ones / 4), 0.25),
        (lambda: v.__isub__(0.25), -0.25),
        (lambda: v.scatter_add(autocast.IndexedSlices(0.5, every_row)), 0.5),
    ]
    reads = [v.read_value, lambda: v[::2], lambda: v.T + 0]
    totals = in_threads(
        *(lambda x=x: writer(*x) for x in writes),
        *(lambda d=d, read=read: reader(d, read) for d in (None, F16, BF16) for read in reads),
    )
    assert all(totals[:3]) and (v.numpy() == sum(totals)).all()
    with scope(F16):
        assert (v == np.float16(sum(totals))).all()


@pytest.mark.parametrize("replicas", [1, 2])
def test_ctrl_c_in_fit_leaves_whole_steps(replicas):
    """Wherever it lands, the weights are those of some number of steps, and training goes on."""
    done = run_python(
        f"""
        import json, os, signal, threading
        import numpy as np
        import autocast
        from autocast import distribute, layers, train
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.random.default_rng(0).normal(size=(8, 4))

        def made():
            np.random.seed(0)
            with distribute.{["get_strategy()", "MirroredStrategy(2)"][replicas - 1]}.scope():
                dense = [layers.Dense(4, dtype="mixed_bfloat16") for _ in range(3)]
                model = train.Sequential([layers.InputLayer((4,)), *dense])
                model.compile("adam", "mse")
            return model

        class Interrupt(train.callbacks.Callback):
            def on_train_begin(self, logs=None):
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()

        model, unbroken = made(), made()
        for delay in np.linspace(0.01, 0.05, 12):
            try:
                model.fit(x, x, epochs=10**6, shuffle=False, verbose=0, callbacks=[Interrupt()])
            except KeyboardInterrupt:
                assert autocast.current_dtype() is None
                assert distribute.get_strategy().num_replicas_in_sync == 1
        model.fit(x, x, shuffle=False, verbose=0)
        unbroken.fit(x, x, epochs=model.optimizer.iterations, shuffle=False, verbose=0)
        print(json.dumps([[w.tolist() for w in m.get_weights()] for m in (model, unbroken)]))
        """
    )
    interrupted, unbroken = json.loads(done.stdout)
    assert interrupted == unbroken


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_more_than_two_to_the_31_values(dtype):
    rows, columns = 2**16 + 1, 2**15
    pattern = np.zeros(columns, np.float32)
    pattern[::4096] = 1
    x = autocast.cast(np.broadcast_to(pattern, (rows, columns)), dtype)
    assert x.size > 2**31 and (x[-1] == pattern).all()
    x[-1, -1] = 4
    flat, total = x.reshape(-1), 8 * rows + 4
    assert flat.sum(dtype=np.float32) == total and flat.max() == 4
    assert flat.mean(dtype=np.float32) == np.float32(total / x.size)
    assert x.sum(0, dtype=np.float32)[[0, 1, -1]].tolist() == [rows, 0, 4]
    assert x.max(1)[-2:].tolist() == [1, 4]
    assert np.matmul(flat, flat, dtype=np.float32) == total + 12
    assert np.matmul(x, x[-1], dtype=np.float32)[-2:].tolist() == [8, 24]
    flat += flat
    assert autocast.cast(flat[::-1], "e5m2")[[0, 1, -1]].tolist() == [8, 0, 2]
    assert autocast.cast(flat, "float32")[-2:].tolist() == [0, 8]
