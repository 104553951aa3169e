"""Limits on threads that come from outside: threadpoolctl's, and a container's CPU quota."""

import os
import textwrap
import threading

import pytest
from support import run_python

from autocast._numerics.kernels import blas
from autocast._numerics.kernels.cpus import cpu_quota
from autocast.distribute import MirroredStrategy

linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")

# The process believes that it has eight CPUs, so that there is something to divide and to limit.
PRELUDE = """
import os, threading, numpy as np, autocast
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info, threadpool_limits
from autocast.distribute import MirroredStrategy

os.sched_getaffinity = lambda process: set(range(8))
autocast._numerics.kernels.cpus.cpu_quota = lambda: None
autocast.set_num_threads(8)
strategy = MirroredStrategy(2)

def counts():
    [blas] = [x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"]
    return f"{autocast.get_num_threads()} {blas}"

def in_replicas(function=counts):
    return strategy.local_results(strategy.run(function))[0]

def limited(count, function=counts):
    with threadpool_limits(count):
        return function()

def in_a_thread(function):
    return ThreadPoolExecutor(1).submit(function).result()
"""


def test_limits_and_steps_do_not_undo_one_another():
    cases = {
        "counts()": "8 8",
        "limited(3)": "3 3",
        "in_a_thread(lambda: limited(1))": "1 1",  # after set_num_threads
        "in_replicas()": "4 4",
        "in_a_thread(lambda: limited(2))": "2 2",  # after a step
        "limited(1, in_replicas)": "1 1",
        "limited(6, in_replicas)": "3 3",
        "limited(6, lambda: in_replicas() and counts())": "6 6",
        "in_a_thread(lambda: limited(4, in_replicas))": "2 2",
        "in_replicas(lambda: is_first() and limited(1))": "1 1",
        "in_replicas() and counts()": "8 8",
        "in_replicas(lambda: autocast.set_num_threads(4)) or counts()[0]": "4",
    }
    code = "from autocast.distribute._replica import is_first\n"
    done = run_python(PRELUDE + code + "\n".join(f"print({case})" for case in cases))
    assert dict(zip(cases, done.stdout.splitlines(), strict=True)) == cases


@pytest.mark.parametrize("limit", [1, 4])  # The second is what the step has lowered BLAS to.
def test_a_limit_taken_during_a_step_outlasts_it(limit):
    code = f"""
    taken, ended, other = threading.Event(), threading.Event(), ThreadPoolExecutor(1)

    def hold():
        taken.set()
        ended.wait()
        return counts()

    started = threading.Barrier(3)
    result = other.submit(lambda: (started.wait(), limited({limit}, hold))[1])
    strategy.run(lambda: (started.wait(), taken.wait()))
    ended.set()
    print(result.result())
    """
    assert run_python(PRELUDE + textwrap.dedent(code)).stdout == f"{limit} {limit}\n"


def test_steps_that_overlap_give_all_threads_back():
    code = """
    def work():
        own = MirroredStrategy(2)
        for _ in range(100):
            own.run(autocast.get_num_threads)

    for future in [ThreadPoolExecutor(1).submit(work) for _ in range(3)]:
        future.result()
    print(counts())
    """
    assert run_python(PRELUDE + textwrap.dedent(code)).stdout == "8 8\n"


@linux
@pytest.mark.native
@pytest.mark.parametrize(
    ("call", "workers"),
    [
        ("work()", 7),
        ("limited(1, work)", 0),
        ("limited(3, work)", 2),
        ("limited(3, work) and work()", 7),
        ("in_replicas(work)", 3),
    ],
)
def test_the_kernels_start_no_more_threads_than_the_limit(call, workers):
    code = f"""
    def tasks():
        return {{*map(int, os.listdir("/proc/self/task"))}}

    def work():
        before.add(threading.get_native_id())
        return autocast.cast(np.ones(10**6), "f16").size

    before = tasks()
    {call}
    print(len(tasks() - before))
    """
    assert run_python(PRELUDE + textwrap.dedent(code)).stdout == f"{workers}\n"


def test_each_replica_is_limited_where_blas_has_a_limit_for_each_thread(monkeypatch):
    class OpenMPBlas(threading.local):
        internal_api, threading_layer, num_threads = "openblas", "openmp", 64

        def set_num_threads(self, count):
            self.num_threads = count

    library, strategy = OpenMPBlas(), MirroredStrategy(256)
    monkeypatch.setattr(blas, "libraries", lambda: [library])
    assert strategy.run(lambda: library.num_threads) == 1
    assert library.num_threads == 64


V1 = "33 25 0:28 {root} {mount} rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "29 23 0:26 {root} {mount} rw - cgroup2 cgroup2 rw,nsdelegate"


def v1(quota, folder="."):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "mount", "root", "files", "expected"),
    [
        ("0::/", V2, "/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", V2, "/", {"cpu.max": "max 100000"}, None),
        ("0::/", V2, "/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", V2, "/", {"cpu.max": "125000 50000"}, 3),
        ("0::/", V2, "/", {"cpu.max": ""}, None),
        ("0::/a/b", V2, "/", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", V2, "/", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a/b", V2, "/", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "300000 100000"}, 3),
        ("0::/a:b c", V2, "/", {"a:b c/cpu.max": "300000 100000"}, 3),
        ("0::/a", V2, "/", {"b/cpu.max": "200000 100000"}, None),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a\n0::/", V1, "/", v1(400_000, "a") | v1(1, "x"), 4),
        ("4:cpu,cpuacct:/a/b", V1, "/", v1(-1) | v1(200_000, "a") | v1(-1, "a/b"), 2),
        ("4:cpu,cpuacct:/a", V1, "/", v1(-1, "a"), None),
        ("4:cpu,cpuacct:/docker/id", V1, "/docker/id", v1(200_000), 2),
        ("4:cpu,cpuacct:/docker/id/job", V1, "/docker/id", v1(400_000) | v1(100_000, "job"), 1),
        ("4:cpu,cpuacct:/a", V1, "/docker/id", v1(200_000), None),
        ("", "", "/", {}, None),
    ],
)
def test_the_quota_is_the_least_of_a_cgroup_and_its_ancestors(
    groups, mount, root, files, expected, tmp_path
):
    folder = tmp_path / "c group"
    mount = mount.format(root=root, mount=str(folder).replace(" ", r"\040"))
    files = {folder / name: text for name, text in files.items()}
    files[tmp_path / "cgroup"] = groups
    files[tmp_path / "mountinfo"] = f"23 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n{mount}"
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == expected


def test_there_is_no_quota_on_a_system_without_cgroups(tmp_path):
    assert cpu_quota(tmp_path) is None


@linux
@pytest.mark.native
def test_a_quota_bounds_the_threads_that_start():
    done = run_python(
        """
        import os, pathlib, numpy
        files = {
            "/proc/self/cgroup": b"0::/job",
            "/proc/self/mountinfo": b"29 23 0:26 / /groups rw - cgroup2 cgroup2 rw",
            "/groups/job/cpu.max": b"100000 100000",
        }
        pathlib.Path.read_bytes = lambda path: files.get(str(path), b"")
        import autocast
        before = len(os.listdir("/proc/self/task"))
        autocast.cast(numpy.ones(10**6), "f16")
        print(len(os.listdir("/proc/self/task")) - before + 1, autocast.get_num_threads())
        """,
        OMP_NUM_THREADS=None,
    )
    assert done.stdout == "1 1\n"
