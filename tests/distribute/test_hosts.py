"""MPI across two hosts, which are network namespaces joined by a veth pair. It needs root and `ip`.

mpiexec runs on the first host, and starts ranks through a script that stands in for ssh.
"""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

pytestmark = pytest.mark.large

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # which exist in the namespaces alone
# The script drops ssh's options. Each host has its own name, and its own shared memory.
LAUNCHER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {prefix}-"$host" unshare --uts --ipc --mount sh -c \\
    "hostname $host && mount -t tmpfs tmpfs /dev/shm && exec $*"
"""
TRAINING = """
import os, signal, socket
import numpy as np
import autocast
from autocast import layers, train

def fit(strategy, callbacks=(), epochs=3):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(250, 200)), rng.normal(size=(250, 4))
    with strategy.scope():
        model = train.Sequential(
            [layers.InputLayer((200,)), layers.Dense(500, activation="tanh"), layers.Dense(4)]
        )
        model.set_weights([rng.normal(0, 0.05, w.shape) for w in model.get_weights()])
        model.compile(train.SGD(0.05), "mse")
    model.fit(x, y, batch_size=32, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
    return np.concatenate([w.ravel() for w in model.get_weights()])
"""
STEPS = 3 * 8


def ip(command):
    return subprocess.run(
        ["ip", *command.split()], check=True, capture_output=True, text=True
    ).stdout


class Hosts:
    def __init__(self, folder):
        prefix = f"autocast{os.getpid()}"
        self.names = [f"{prefix}-{address}" for address in ADDRESSES]
        self.launcher = folder / "launcher"
        self.launcher.write_text(LAUNCHER.format(prefix=prefix))
        self.launcher.chmod(0o755)
        self.program = folder / "program.py"

    def connect(self):
        ip("link add wire netns {} type veth peer name wire netns {}".format(*self.names))
        for name, address in zip(self.names, ADDRESSES, strict=True):
            for command in (
                f"address add {address}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                ip(f"-n {name} {command}")

    def bytes_sent(self):
        counter = "cat /sys/class/net/wire/statistics/tx_bytes"
        return np.array([int(ip(f"netns exec {name} {counter}")) for name in self.names])

    def processes(self):
        return [int(pid) for name in self.names for pid in ip(f"netns pids {name}").split()]

    def run(self, code):
        """Run a rank on each host. A job that hangs fails the test."""
        self.program.write_text(TRAINING + textwrap.dedent(code))
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
        options = f"-launcher ssh -launcher-exec {self.launcher} -iface wire -ppn 1 -n 2"
        job = f"{mpiexec} {options} -hosts {','.join(ADDRESSES)} {sys.executable} {self.program}"
        done = subprocess.run(
            [self.launcher, ADDRESSES[0], job],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.returncode, done.stdout + done.stderr


@pytest.fixture
def hosts(tmp_path, request):
    hosts = Hosts(tmp_path)

    def remove(name):
        for pid in ip(f"netns pids {name}").split():
            subprocess.run(["kill", "-KILL", pid], capture_output=True)
        ip(f"netns delete {name}")

    for name in hosts.names:
        ip(f"netns add {name}")
        request.addfinalizer(lambda name=name: remove(name))
    hosts.connect()
    return hosts


@pytest.mark.parametrize(("wire", "itemsize", "error"), [(None, 4, 1e-6), ("float16", 2, 1e-4)])
def test_two_hosts_train_to_the_weights_of_one_process(hosts, tmp_path, wire, itemsize, error):
    before = hosts.bytes_sent()
    status, output = hosts.run(
        f"""
        weights = fit(autocast.distribute.MPIStrategy(communication_dtype={wire!r}))
        np.save(os.path.join({str(tmp_path)!r}, socket.gethostname()), weights)
        """
    )
    assert status == 0, output
    exec(TRAINING, names := {})
    alone = names["fit"](names["autocast"].distribute.get_strategy())
    first, second = (np.load(tmp_path / f"{address}.npy") for address in ADDRESSES)
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, alone, rtol=0, atol=error)
    # Each host sends the size of the gradients in each step, and little else.
    sent = (hosts.bytes_sent() - before) / (STEPS * alone.size * itemsize)
    assert ((sent > 1) & (sent < 1.5)).all(), sent


@pytest.mark.parametrize(
    ("fault", "waiting", "shown"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "pass", "EXIT CODE: 9"),
        ("raise KeyError('bo' + 'om')", "pass", "KeyError: 'boom'"),
        ("raise KeyError('bo' + 'om')", "MPI.COMM_WORLD.Barrier()", "KeyError: 'boom'"),
    ],
)
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_dies_or_raises_ends_the_job_on_both(hosts, fault, waiting, shown, culprit):
    mark = hosts.program.with_name("time of the fault")
    status, output = hosts.run(
        f"""
        from mpi4py import MPI

        class Fault(train.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                if MPI.COMM_WORLD.rank == {culprit}:
                    open({str(mark)!r}, "w").close()
                    {fault}
                {waiting}

        fit(autocast.distribute.MPIStrategy(), [Fault()], epochs=10**9)
        """
    )
    assert status != 0
    assert shown in output
    deadline = time.monotonic() + 10
    while hosts.processes():  # The other host's may outlive mpiexec by a moment.
        assert time.monotonic() < deadline
    print(seconds := time.time() - mark.stat().st_mtime, "seconds from the fault to the end")
    assert seconds < 15
