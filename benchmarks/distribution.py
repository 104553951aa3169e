"""All-reduce beside mpi4py's, and how replicas scale: ``python -m benchmarks.distribution``."""

import os
import shutil
import statistics
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import autocast
from autocast import distribute

VALUES, ROUNDS = 25_000_000, 11  # 100 MB of float32


def all_reduce(value):
    return distribute.get_replica_context().all_reduce("sum", value)


def medians(sides, before=lambda: None):
    """Return the median seconds of one call of each side. All ranks make the same calls."""
    samples = {name: [] for name in sides}
    for _ in range(ROUNDS + 1):
        for name, work in sides.items():
            before()
            start = time.perf_counter()
            work()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def on_ranks():
    from mpi4py import MPI

    from benchmarks.traffic import CountingComm

    comm = CountingComm(MPI.COMM_WORLD)
    show = print if comm.rank == 0 else lambda *_: None
    x, total = np.ones(VALUES, np.float32), np.empty(VALUES, np.float32)
    parts = [part.copy() for part in np.split(x, 200)]
    wide, narrow = (distribute.MPIStrategy(comm, communication_dtype=d) for d in (None, "bf16"))
    sides = {
        "1 array": lambda: wide.run(all_reduce, (x,)),
        "200 arrays": lambda: wide.run(all_reduce, (parts,)),
        "1 array as bfloat16": lambda: narrow.run(all_reduce, (x,)),
    }
    seconds = medians(sides | {"bare": lambda: comm.Allreduce(x, total)}, comm.Barrier)
    for name, work in sides.items():
        CountingComm.sent = 0
        tracemalloc.start()
        work()
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        ours, bare = seconds[name], seconds["bare"]
        show(
            f"| {comm.size} | {name} | {ours * 1e3:.0f} ms | {bare * 1e3:.0f} ms | "
            f"{bare / ours:.2f}x | {CountingComm.sent / 1e6:.0f} MB | {held / 1e6:.0f} MB |"
        )


def scaling():
    """Compare two replicas on two cores with one on one, each replica doing the same work."""
    cpus = sorted(os.sched_getaffinity(0))
    x = np.random.default_rng(0).standard_normal((4096, 1024), np.float32) / 32

    def products(w):
        hidden = x @ w @ w @ w
        return hidden.T @ hidden

    def side(replicas, dtype):
        strategy = distribute.MirroredStrategy(replicas)
        with strategy.scope():
            w = autocast.as_variables(x[:1024], aggregation="mean")

        def work():
            os.sched_setaffinity(0, cpus[:replicas])
            autocast.set_num_threads(replicas if dtype else 1)
            if dtype is None:  # what the machine allows: bare threads, with no update
                with ThreadPoolExecutor(replicas) as pool:
                    list(pool.map(products, [x[:1024]] * replicas))
                return
            with autocast.enable_auto_cast_variables(dtype):
                strategy.run(lambda: w.assign_sub(products(w) * 1e-6))

        return work

    print("\n| product-bound step | 1 replica, 1 core | 2 replicas, 2 cores | work done |")
    print("| --- | --- | --- | --- |")
    names = {"float32": "float32", "bfloat16": "bfloat16", None: "NumPy on bare threads"}
    sides = {(dtype, n): side(n, dtype) for dtype in names for n in (1, 2)}
    seconds = medians(sides, lambda: time.sleep(0.2))
    for dtype, name in names.items():
        one, two = seconds[dtype, 1], seconds[dtype, 2]
        print(f"| {name} | {one * 1e3:.0f} ms | {two * 1e3:.0f} ms | {2 * one / two:.2f}x |")


def main():
    print(
        "| ranks | all-reduce of 100 MB | autocast | Allreduce | speed | a rank sends | and holds |"
    )
    print("| --- " * 7 + "|", flush=True)
    launcher = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    for ranks in ("2", "3", "4"):
        command = [launcher, "-n", ranks, sys.executable, "-m", "benchmarks.distribution", "rank"]
        subprocess.run(command, check=True)
    scaling()


if __name__ == "__main__":
    on_ranks() if sys.argv[1:] == ["rank"] else main()
