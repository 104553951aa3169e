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

def raises(error, message, call):
    try:
        call()
    except error as raised:
        assert message in str(raised), raised
    else:
        raise AssertionError(f"no {error}")

def shorten_the_grace():
    from autocast.distribute import _mpi_channel
    _mpi_channel.GRACE_SECONDS = 0.2

def say(text):
    os.write(1, f"{text}\\n".encode())
"""


def run(code, ranks=2, launcher=""):
    program = PRELUDE + textwrap.dedent(code)
    status, output = mpiexec(ranks, "-W", "error", *launcher.split(), "-c", program, timeout=60)
    assert "converted: " not in output, output
    return status, output


def passes(code, ranks=2):
    status, output = run(textwrap.dedent(code) + "\nsay('passed')", ranks)
    assert (status, output.count("passed\n")) == (0, ranks), output


@pytest.mark.parametrize(
    ("file", "ranks"),
    [
        ("distribute/test_conformance", 2),
        pytest.param("distribute/test_conformance", 3, marks=pytest.mark.large),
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
        for values in (x, x * 1e-30, x * 1e30, np.geomspace(1e-20, 1e20, x.size, dtype="f4")):
            assert traffic(values, communication_dtype="float16")[0] * 2 == sent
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


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_float16_wire_neither_underflows_nor_overflows(ranks):
    passes(
        """
        strategy, size = MPIStrategy(communication_dtype="float16"), MPI.COMM_WORLD.size

        def arrays_of(rank):
            rng = np.random.default_rng(rank)
            like = lambda: rng.uniform(1, 2, 70_000)
            close = [like() * 10.0**n for n in (-36, -8, 0, 5, 30, -8)]
            close += [np.full(8, 1e-8), np.full(2, 1e-8), like() * (rank == 1) * 1e-9, np.zeros(9)]
            close += [like() * 2.0 ** rng.integers(-40, -16, 70_000) * rng.integers(0, 2, 70_000)]
            apart = [like() * 10.0 ** rng.integers(-30, 30, 70_000), np.tile([6e4, 1e-8], 5)]
            apart += [np.tile([1e-8, np.inf, np.nan], 3), like() * 1e37]
            apart += [np.tile([1, 1e-12 * (rank == 1)], 5), like() * 1e-38]
            return [np.float32(x) for x in close], [np.float32(x) for x in apart]

        everyone = [arrays_of(r) for r in range(size)]
        for op, divisor in (("sum", 1), ("mean", size)):
            with np.errstate(all="raise"):
                results = strategy.run(all_reduce, (everyone[rank], op))
            for kind, error in enumerate([2**-10, 2**-6]):
                for total, *parts in zip(results[kind], *(own[kind] for own in everyone)):
                    (total,), exact = total.values, np.sum(parts, 0, np.float64) / divisor
                    np.testing.assert_allclose(total, exact, error)
                    assert total.dtype == "f4"
                    assert len(set(MPI.COMM_WORLD.allgather(total.tobytes()))) == 1

        with strategy.scope():
            w = autocast.as_variables({"small": np.zeros(50), "large": np.zeros(50)})
        optimizer = autocast.train.SGD(1)
        gradients = np.full(50, 1e-8, "f4"), np.full(50, 1e6, "f4")
        strategy.run(lambda: optimizer.apply_gradients(zip(gradients, w.values())))
        np.testing.assert_allclose(w["small"].numpy(), size * -1e-8, 2**-10)
        np.testing.assert_allclose(w["large"].numpy(), size * -1e6, 2**-10)
        """,
        ranks,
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


FINALIZING = "try:\n    {}\nfinally:\n    MPI.Finalize()"


@pytest.mark.parametrize(
    ("launcher", "fault", "shown"),
    [
        ("", "raise KeyError('bo' + 'om')", "KeyError: 'boom'"),
        ("-m mpi4py", "raise KeyError('bo' + 'om')", "KeyError: 'boom'"),
        ("", FINALIZING.format("raise KeyError('bo' + 'om')"), "KeyError: 'boom'"),
        ("", "atexit.register(MPI.Finalize); raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("", "sys.exit('bo' + 'om')", "boom"),
        ("", FINALIZING.format("raise SystemExit(3)"), "SystemExit: 3"),
        ("-m mpi4py", "raise SystemExit('bo' + 'om')", "boom"),
    ],
)
def test_a_rank_that_fails_ends_a_job_that_waits_in_a_call_of_its_own(launcher, fault, shown):
    code = "MPIStrategy()\nshorten_the_grace()\nif rank == 0:\n    MPI.COMM_WORLD.Barrier()\n"
    status, output = run(code + fault, launcher=launcher)
    assert status != 0
    assert shown in output


def test_a_status_that_main_returns_ends_the_job_under_mpi4pys_launcher():
    status, _ = run(
        """
        def main():
            MPIStrategy()
            shorten_the_grace()
            return 3 if rank else MPI.COMM_WORLD.Barrier()
        sys.exit(main())
        """,
        launcher="-m mpi4py",
    )
    assert status != 0


def test_a_rank_may_start_processes():
    passes(
        """
        import multiprocessing, warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        strategy = MPIStrategy()
        if rank:
            child = multiprocessing.get_context("fork").Process(target=sys.exit, args=(3,))
            child.start()
            child.join()
            assert child.exitcode == 3
        assert strategy.run(all_reduce, (1,)).values == (2,)
        """
    )


def test_a_replica_that_raises_waits_for_slow_ones_but_not_for_ever():
    status, output = run(
        """
        strategy = MPIStrategy()
        shorten_the_grace()
        strategy.run(time.sleep, (1,))
        raises(KeyError, "0", lambda: strategy.run(lambda: {}[0] if rank else time.sleep(1)))
        say("recovered")
        strategy.run(lambda: 1 / (1 - rank) and MPI.COMM_WORLD.Barrier())
        """
    )
    assert (status != 0, output.count("recovered\n")) == (True, 2), output
    assert "ZeroDivisionError" in output


@pytest.mark.parametrize("before", ["pass", "MPIStrategy(MPI.COMM_SELF)"])
def test_a_rank_that_fails_with_no_strategy_in_common_ends_the_job(before):
    status, output = run(f"{before}\n1 / (1 - rank)\nMPIStrategy()")
    assert status != 0
    assert "ZeroDivisionError" in output


def test_ranks_that_all_fail_end_by_themselves():
    status, output = run(
        """
        try:
            MPIStrategy().run(lambda: 1 / rank)
        finally:
            time.sleep(0.3 * rank)
            print("tidied up")
        """
    )
    assert (status, output.count("tidied up"), "Abort" in output) == (1, 2, False), output


def test_ranks_that_finish_early_leave_the_others_alone():
    status, output = run(
        """
        strategy = MPIStrategy()
        shorten_the_grace()
        if rank == 1:
            raises(SystemExit, "3", lambda: sys.exit(3))
        elif rank == 2:
            try:
                sys.exit(0)
            finally:
                MPI.Finalize()
        else:
            raises(RuntimeError, "has exited", lambda: strategy.run(int))
            time.sleep(1)
            say("finished")
        """,
        ranks=3,
    )
    assert (status, output) == (0, "finished\n")


def test_a_strategy_needs_mpi_to_be_running():
    program = """
import mpi4py, pytest, autocast
mpi4py.rc(initialize=False)
from mpi4py import MPI
pytest.raises(RuntimeError, autocast.distribute.MPIStrategy).match(r"call MPI.Init\\(\\) first")
MPI.Init()
strategy = autocast.distribute.MPIStrategy()
with strategy.scope():
    v = autocast.Variable(1.0)
calls = [autocast.distribute.MPIStrategy, lambda: strategy.run(int), lambda: v.assign(2.0)]
for call in calls:
    call()
MPI.Finalize()
for call in calls:
    pytest.raises(RuntimeError, call).match("after MPI.Finalize.*call that last")
assert v == 2
"""
    assert mpiexec(2, "-c", program, timeout=60) == (0, "")


def test_communicators_are_freed():
    passes(
        """
        kept = []
        for i in range(2100):  # MPICH has 2048
            comm = MPI.COMM_WORLD.Dup()
            strategy = MPIStrategy(comm)
            comm.Free()
            if i % 500 == 0:
                assert strategy.run(all_reduce, (i,)).values == (2 * i,)
                kept += [strategy] * rank
        raises(TypeError, "None for MPI.COMM_WORLD", lambda: MPIStrategy(comm))
        assert MPIStrategy(None).num_replicas_in_sync == 2
        """
    )


def test_ranks_must_be_given_the_same_batches():
    passes(
        """
        strategy, rows = MPIStrategy(), np.random.default_rng(0).normal(size=(64, 128))

        def total(batch):
            (shares,) = strategy.distribute_dataset([batch])
            return strategy.reduce("sum", strategy.run(np.sum, (shares,)))

        with strategy.scope():
            model = autocast.train.Sequential([autocast.layers.Dense(1)])
            model.compile("sgd", "mse")
        shuffled = np.random.default_rng(rank).permutation
        for call in (
            lambda: total(shuffled(rows)),
            lambda: total(shuffled(64)),
            lambda: total(autocast.cast(rows[rank::2], "bfloat16")),
            lambda: total(np.ones(64 + rank)),
            lambda: model.fit(rows[rank::2], np.ones(32), verbose=0),
        ):
            raises(ValueError, "different batches", call)
        assert np.isclose(total(np.random.default_rng(0).permutation(rows)), rows.sum())
        assert np.isclose(total(rows * (1 + 1e-9 * rank)), rows.sum())
        own = autocast.distribute.PerReplica([rows[rank::2]])
        assert np.isclose(strategy.reduce("sum", strategy.run(np.sum, (own,))), rows.sum())
        model.fit([(own, autocast.distribute.PerReplica([np.ones(32)]))], verbose=0)
        """
    )


def test_a_thread_that_a_replica_starts_cannot_write_behind_its_back():
    passes(
        """
        import contextvars
        from concurrent.futures import ThreadPoolExecutor
        strategy = MPIStrategy()
        with strategy.scope():
            v = autocast.Variable(0.0, aggregation="sum")

        def in_thread(*call):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(*call).result()

        write = lambda: strategy.run(in_thread, (v.assign_add, rank + 1.0))
        raises(RuntimeError, "return its values to the replica", write)
        strategy.run(lambda: v.assign_add(in_thread(float, rank + 1)))
        strategy.run(lambda: in_thread(contextvars.copy_context().run, v.assign_add, 1.0))
        in_thread(v.assign_add, 10.0)
        assert v == 15
        """
    )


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
        shorten_the_grace()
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
