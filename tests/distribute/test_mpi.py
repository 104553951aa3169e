"""MPIStrategy on real ranks. Each job has a time limit, so a hang is a failure."""

import textwrap

import pytest
from support import mpiexec

PRELUDE = """
import atexit, os, signal, sys, time
import numpy as np
from mpi4py import MPI
import autocast
from autocast.distribute import MPIStrategy, get_replica_context
from tests import own_conversions

own_conversions.watch()
atexit.register(lambda: own_conversions.found and say(f"converted: {own_conversions.found}"))
signal.signal(signal.SIGINT, signal.default_int_handler)
rank = MPI.COMM_WORLD.rank

def all_reduce(value, op="sum"):
    return get_replica_context().all_reduce(op, value)

def say(text):
    os.write(1, f"{text}\\n".encode())
"""


def run(code, ranks=2):
    program = PRELUDE + textwrap.dedent(code)
    status, output = mpiexec(ranks, "-W", "error", "-c", program, timeout=60)
    assert "converted: " not in output, output
    return status, output


def passes(code, ranks=2):
    status, output = run(textwrap.dedent(code) + "\nsay('passed')", ranks)
    assert (status, output.count("passed\n")) == (0, ranks), output


@pytest.mark.parametrize(
    ("file", "ranks"),
    [
        ("distribute/test_conformance", 2),
        ("distribute/test_conformance", 3),
        ("train/test_strategies", 2),
    ],
)
def test_what_every_strategy_does(file, ranks, tmp_path):
    status, output = mpiexec(
        ranks,
        *f"-m pytest -qx -p no:cacheprovider tests/{file}.py".split(),
        AUTOCAST_TEST_MPI_FOLDER=str(tmp_path),
        PYTEST_DEBUG_TEMPROOT=str(tmp_path),  # or the ranks race to clear old runs' folders
        HYPOTHESIS_PROFILE="quick",  # seeded, so that all ranks draw the same examples
    )
    assert (status, output.count(" passed")) == (0, ranks), output


@pytest.mark.parametrize("ranks", [2, 3])
def test_what_is_sent(ranks):
    passes(
        """
        from benchmarks.traffic import CountingComm
        comm = CountingComm(MPI.COMM_WORLD)

        def traffic(arrays, **options):
            strategy = MPIStrategy(comm, **options)
            CountingComm.sent = CountingComm.exchanges = 0
            strategy.run(all_reduce, (arrays,))
            return CountingComm.sent, CountingComm.exchanges

        x = np.ones(1_200_000, np.float32)
        sent = traffic(x)[0]
        assert abs(sent / (2 * x.nbytes * (comm.size - 1) / comm.size) - 1) < 1e-4
        assert traffic(x, communication_dtype="bf16")[0] * 2 == sent
        assert traffic(np.split(x[:100_000], 500))[1] == 2
        """,
        ranks,
    )


def test_a_narrow_wire_has_a_wide_accumulator():
    passes(
        """
        def total(values, dtype, op="sum"):
            strategy = MPIStrategy(communication_dtype=dtype)
            result = strategy.run(all_reduce, (np.float32(values[rank]), op)).values[0]
            assert result.dtype == np.float32
            return result.tolist()

        assert total([[256], [1], [1]], "bfloat16") == [258]  # which bfloat16 sums to 256
        assert total([[1.001], [0], [0]], "bfloat16") == [1]
        assert total([1001, 0, 0], "bfloat16") == 1001
        assert total([[40000, 2**-24]] * 3, "float16", "mean") == [40000, 2**-24]
        assert total([[40000]] * 3, "float16") == [120000]
        assert total([[0], [1e6], [0]], "float16") == [1e6]
        assert total([[np.inf], [1], [1]], "float16") == [np.inf]
        """,
        ranks=3,
    )


def test_one_rank_writes_and_the_ranks_share_the_cpus(tmp_path):
    passes(
        f"""
        threads = autocast.get_num_threads()
        with MPIStrategy().scope():
            v = autocast.Variable(1.0)
        assert autocast.get_num_threads() == min(threads, max(1, len(os.sched_getaffinity(0)) // 2))
        autocast.save(os.path.join({str(tmp_path)!r}, str(rank)), [v])
        assert os.listdir({str(tmp_path)!r}) == ["0"]
        """
    )


def test_other_communicators():
    passes(
        """
        strategy = MPIStrategy(MPI.COMM_WORLD.Split(rank // 2))
        assert strategy.run(all_reduce, (rank,)).values == ([1, 1, 2][rank],)
        """,
        ranks=3,
    )


def test_an_error_that_cannot_be_pickled_still_arrives():
    passes(
        """
        def step():
            if rank:
                raise ValueError("boom", lambda: 0)
        try:
            MPIStrategy().run(step)
        except Exception as error:
            assert "boom" in str(error) and type(error) is (RuntimeError, ValueError)[rank]
        else:
            sys.exit(1)
        """
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise KeyError('boom')", "rank 1 has exited"),
        ("sys.exit(0)", "rank 1 has exited"),
        ("strategy.reduce('sum', autocast.distribute.PerReplica([1.0]))", "out of step"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal 9"),
        ("strategy.run(os.kill, (os.getpid(), signal.SIGKILL))", "signal 9"),
    ],
)
def test_a_rank_that_leaves_ends_the_job(fault, message):
    status, output = run(
        f"""
        strategy = MPIStrategy()
        if rank == 1:
            {fault}
        while True:
            strategy.run(all_reduce, (1.0,))
        """
    )
    assert status != 0
    assert message in output


def test_ctrl_c_reaches_every_rank():
    status, output = run(
        """
        strategy, x = MPIStrategy(), np.ones(10**6)
        if rank == 0:  # as a terminal does: to mpiexec, which passes it on
            import threading
            launcher = int(open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1])
            threading.Timer(0.5, os.kill, (launcher, signal.SIGINT)).start()
        try:
            while True:
                strategy.run(all_reduce, (x,))
        except KeyboardInterrupt:
            say("interrupted")
        """
    )
    assert (status, output.count("interrupted\n")) == (0, 2), output


def test_ctrl_c_ends_the_job_though_a_rank_never_answers():
    status, output = run(
        """
        strategy = MPIStrategy()
        first = MPI.COMM_WORLD.bcast(os.getpid())

        def step():
            if rank == 1:
                time.sleep(0.5)
                os.kill(first, signal.SIGINT)
                time.sleep(1000)
            all_reduce(1.0)

        strategy.run(step)
        """
    )
    assert status != 0
    assert "did not answer" in output


def test_a_fault_on_one_rank_between_steps_does_not_leave_the_ranks_a_step_apart():
    passes(
        """
        strategy, PerReplica = MPIStrategy(), autocast.distribute.PerReplica
        faults = [
            lambda: strategy.run(id, (PerReplica([1.0] * (2 + rank)),)),
            lambda: (strategy.reduce("sum", PerReplica([1.0])) if rank else 1 / 0),
        ]
        for i, fault in enumerate(faults):
            try:
                fault()
                sys.exit(1)
            except (ValueError, ZeroDivisionError, RuntimeError):
                assert strategy.run(all_reduce, (i,)).values == (2 * i,)
        """
    )


def test_copies_stay_equal_when_one_rank_fails_or_is_interrupted_in_a_write():
    passes(
        """
        import threading
        strategy = MPIStrategy()
        with strategy.scope():
            v = autocast.Variable(3e38, aggregation="mean")

        def assert_equal():
            assert len(set(MPI.COMM_WORLD.allgather(float(v)))) == 1

        def overflow():
            with np.errstate(over="raise" if rank else "ignore"):
                v.assign_add(1e38)

        def count():
            if rank:
                threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                v.assign_add(1.0)

        for step in [overflow] + [count] * 40:
            try:
                strategy.run(step)
                sys.exit(1)
            except (FloatingPointError, KeyboardInterrupt):
                assert_equal()
            v.assign(0.0)
        """
    )


def test_variables_pass_between_ranks_and_reads_must_agree():
    passes(
        """
        strategy = MPIStrategy()
        with strategy.scope():
            v = autocast.Variable([1.0, 2.0], aggregation="sum", synchronization="on_read")
        assert MPI.COMM_WORLD.bcast(v).distribute_strategy is strategy
        try:
            v[rank]
            sys.exit(1)
        except ValueError as error:
            assert "the index [1]" in str(error)
        """
    )


def test_a_step_sends_only_gradients_and_needs_equal_settings():
    passes(
        """
        from benchmarks.traffic import CountingComm
        strategy = MPIStrategy(CountingComm(MPI.COMM_WORLD), communication_dtype="bfloat16")
        with strategy.scope():
            v = autocast.as_variables(np.zeros(100_000))
        optimizer = autocast.train.SGD(1)

        def step():
            optimizer.minimize(lambda: v.sum() * (rank + 1), v)

        CountingComm.sent = 0
        strategy.run(step)
        assert CountingComm.sent < 0.51 * v.nbytes and (v.numpy() == -3).all()
        optimizer.learning_rate = 1 + rank
        try:
            strategy.run(step)
        except ValueError as error:
            assert "rate 2.0" in str(error)
        assert (v.numpy() == -3).all()
        """
    )
