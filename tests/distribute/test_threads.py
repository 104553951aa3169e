"""What only the strategies on threads do."""

import pickle
import threading

import pytest
import threadpoolctl
from support import run_python

import autocast
from autocast.distribute import (
    CentralStorageStrategy,
    MirroredStrategy,
    MPIStrategy,
    OneDeviceStrategy,
    get_replica_context,
)


def test_replicas_overlap():
    barrier = threading.Barrier(3)
    strategy = MirroredStrategy(3)
    assert sorted(strategy.run(barrier.wait, (30,)).values) == [0, 1, 2]


def test_one_device_runs_in_the_callers_thread():
    assert OneDeviceStrategy().run(threading.get_ident) == threading.get_ident()


def thread_counts():
    blas = {x["num_threads"] for x in threadpoolctl.threadpool_info() if "numpy" in x["filepath"]}
    return [autocast.get_num_threads(), *blas]


def test_replicas_share_the_threads_and_give_them_back():
    before, strategy = thread_counts(), MirroredStrategy(2)
    share = max(1, before[0] // 2)
    assert strategy.local_results(strategy.run(thread_counts))[0] == [min(share, n) for n in before]
    with pytest.raises(ZeroDivisionError):
        strategy.run(lambda: 1 / 0)
    assert thread_counts() == before


def test_a_plain_variable_is_updated_once_per_replica():
    v = autocast.Variable(0.0)
    MirroredStrategy(3).run(v.assign_add, (1.0,))
    assert v == 3


def test_central_storage_keeps_one_copy():
    strategy = CentralStorageStrategy(3)
    with strategy.scope():
        assert len(strategy.local_results(autocast.Variable(1.0))) == 1


def test_a_variable_and_its_copy_do_not_mix():
    strategy = MirroredStrategy(2)
    with strategy.scope():
        v = autocast.Variable(0.0, aggregation="sum")
    pair = [pickle.loads(pickle.dumps(v)) for _ in range(2)]
    with pytest.raises(RuntimeError, match="different copies"):
        strategy.run(lambda: pair[get_replica_context().replica_id_in_sync_group].assign(1.0))


def test_unpickling_in_another_process():
    with MirroredStrategy(2).scope():
        pair = autocast.as_variables([autocast.Variable(1.0, aggregation="sum") for _ in "ab"])
    done = run_python(
        f"""
        import pickle
        a, b = pickle.loads({pickle.dumps(pair)!r})
        print(a.distribute_strategy, float(b.distribute_strategy.run(lambda: a.assign_add(b))))
        """
    )
    assert done.stdout == "MirroredStrategy(num_replicas=2) 3.0\n"


def test_ctrl_c_ends_the_step_though_a_replica_never_does():
    done = run_python(
        """
        import os, signal, time, autocast
        from autocast.distribute import MirroredStrategy, get_replica_context
        signal.signal(signal.SIGINT, signal.default_int_handler)
        strategy = MirroredStrategy(2)

        def step(stuck):
            if stuck and get_replica_context().replica_id_in_sync_group:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(1000)
            return get_replica_context().all_reduce("sum", 1)

        try:
            strategy.run(step, (True,))
        except KeyboardInterrupt:
            print(*strategy.run(step, (False,)).values)
        """
    )
    assert done.stdout == "2 2\n"


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: MirroredStrategy(0), ValueError),
        (lambda: MirroredStrategy(["cpu:0"]), TypeError),
        (lambda: MirroredStrategy(2).run(len, "ab"), TypeError),
        (lambda: MPIStrategy(communication_dtype="e4m3"), ValueError),
    ],
)
def test_bad_arguments(make, error):
    with pytest.raises(error, match="got"):
        make()


def test_a_missing_mpi_says_what_to_install():
    code = "import sys, autocast; sys.modules['mpi4py'] = None; autocast.distribute.MPIStrategy()"
    assert "pip install mpi4py" in run_python(code, check=False).stderr
