"""What only the strategies on threads do."""

import pickle
import textwrap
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
    with pytest.raises(RuntimeError, match="different duplicates"):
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


INTERRUPTIBLE = """
import os, signal, sys, threading, time, numpy, autocast, threadpoolctl
from concurrent.futures import ThreadPoolExecutor
from autocast.distribute import MirroredStrategy, _threads, get_replica_context
signal.signal(signal.SIGINT, signal.default_int_handler)
os.sched_getaffinity = lambda process: set(range(4))
autocast._numerics.kernels.cpus.cpu_quota = lambda: None
autocast.set_num_threads(4)
strategy, marks = MirroredStrategy(2), []
controller = threadpoolctl.ThreadpoolController().select(user_api="blas")

def counts():
    return {autocast.get_num_threads(), controller.lib_controllers[0].num_threads}

def is_in_order():
    # The limits are back, another thread can set them, and the next step divides them.
    def limited():
        with controller.limit(limits=1):
            return counts()

    other = ThreadPoolExecutor(1).submit(limited).result(30)
    return (counts(), other, strategy.run(lambda: max(counts()))) == ({4}, {1}, 2)
"""


def interruptible(code):
    return run_python(INTERRUPTIBLE + textwrap.dedent(code)).stdout


def test_ctrl_c_at_any_call_of_run_leaves_nothing_behind():
    """Mostly a second Ctrl-C follows, a few calls after the first has been raised."""
    code = """
        _threads._GRACE_SECONDS = 0

        def merge(strategy):
            marks.append("begun")
            time.sleep(0.001)
            marks.append("ended")

        def profile(frame, event, argument):
            global left
            if event != "c_call" and (left := left - 1) == 0:
                signal.raise_signal(signal.SIGINT)

        def handler(number, frame):
            global again
            if again:  # An exception in a profile function removes it, but leaves this one.
                sys.settrace(trace)
            raise KeyboardInterrupt

        def trace(frame, event, argument):
            global again
            if (again := again - 1) == 0:
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, handler)
        for place in range(1, 10**4):
            left, again, marks[:] = place, place % 4, []
            try:
                sys.setprofile(profile)
                strategy.run(lambda: get_replica_context().merge_call(merge))
                sys.setprofile(None)
                assert left > 0, "Ctrl-C was lost"
                break
            except KeyboardInterrupt:
                sys.setprofile(None)
                sys.settrace(None)
                again, seen = 0, list(marks)
            for thread in threading.enumerate():
                if thread.daemon:
                    thread.join()
            assert seen == marks != ["begun"] and is_in_order(), place
        print(place > 100)
    """
    assert interruptible(code) == "True\n"


@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM"])
def test_run_does_not_raise_until_a_merge_is_whole(number):
    code = f"""
        _threads._GRACE_SECONDS = 0
        signal.signal(signal.{number}, signal.default_int_handler)

        def merge(strategy):
            for _ in range(3):
                signal.pthread_kill(threading.main_thread().ident, signal.{number})
                time.sleep(0.05)
                marks.append("merging")

        def step():
            try:
                for _ in range(2):
                    get_replica_context().merge_call(merge)
            finally:
                marks.append("left")

        try:
            strategy.run(step)
        except KeyboardInterrupt:
            print(*marks[:3], is_in_order(), marks.count("merging"))
    """
    assert interruptible(code) == "merging merging merging True 3\n"


def test_a_handler_that_does_not_raise_leaves_the_step_running():
    code = """
        handled = threading.Event()
        signal.signal(signal.SIGINT, lambda *_: handled.set())

        def step():
            while not handled.wait(0.01):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return get_replica_context().all_reduce("sum", 1)

        print(*strategy.run(step).values)
    """
    assert interruptible(code) == "2 2\n"


def test_a_thread_that_cannot_start_ends_the_step():
    code = """
        _threads._GRACE_SECONDS, start = 0, threading.Thread.start

        def start_one(thread):
            threading.Thread.start = lambda thread: 1 / 0
            start(thread)

        threading.Thread.start = start_one
        try:
            strategy.run(lambda: get_replica_context().all_reduce("sum", 1))
        except ZeroDivisionError:
            threading.Thread.start = start
            [thread.join() for thread in threading.enumerate() if thread.daemon]
            print(is_in_order())
    """
    assert interruptible(code) == "True\n"


FORKING = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads

        def in_a_child(function):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                try:
                    print(function(), flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
"""


def test_forking_while_replicas_run_in_another_thread():
    code = """
        with strategy.scope():
            w = autocast.as_variables(autocast.Variable(numpy.ones(10**5), aggregation="mean"))

        @autocast.enable_auto_cast_variables("bf16")
        def step():
            w.assign_add(numpy.zeros(10**5))
            return get_replica_context().all_reduce("sum", (w * 2).mean())

        def keep_working():
            while not marks:
                strategy.run(step)

        (thread := threading.Thread(target=keep_working)).start()
        try:
            for _ in range(20):
                in_a_child(lambda: is_in_order() and strategy.run(step).values == (4, 4))
        finally:
            marks.append("stop")
    """
    assert interruptible(FORKING + code) == "True\n" * 20


def test_a_process_that_a_replica_forks_cannot_wait_for_the_others():
    code = """
        def step():
            return get_replica_context().all_reduce("sum", 1)

        strategy.run(lambda: get_replica_context().replica_id_in_sync_group or in_a_child(step))
        in_a_child(lambda: int(strategy.run(step).values[0]))
    """
    error, advised = interruptible(FORKING + code).splitlines()
    assert error.endswith("start the process outside run") and advised == "2"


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
