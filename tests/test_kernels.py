"""Which kernels run, on how many threads, and that they agree with their references."""

import itertools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    F16,
    F32,
    F64,
    NARROW,
    as_array,
    assert_same_values,
    every_value,
    in_threads,
    plain,
    plain_arrays,
    quiet,
    run_python,
)

import autocast
from autocast._numerics.kernels import backend, reference, stochastic
from autocast._numerics.kernels.backend import native

DEFAULTS = {"AUTOCAST_KERNELS": None, "OMP_NUM_THREADS": None}
linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")


def test_the_extension_is_in_use_unless_the_twins_were_asked_for(capsys):
    autocast.show_config()
    asked = os.environ.get("AUTOCAST_KERNELS")
    expected = "numpy" if asked == "numpy" else f"native, {asked or ''}"
    assert capsys.readouterr().out.startswith(f"kernels:   {expected}")


def test_without_the_extension_there_is_one_warning():
    done = run_python(
        """
        import sys, warnings
        warnings.simplefilter("always")
        sys.modules["autocast._numerics._native"] = None
        import autocast, numpy
        print(autocast.cast(numpy.ones(1000), "bf16").sum())
        autocast.show_config()
        """,
        **DEFAULTS,
    )
    assert done.stdout.startswith("1000\nkernels:   numpy")
    assert done.stderr.count("RuntimeWarning") == done.stderr.count("C compiler") == 1


def test_an_unknown_choice_of_kernels_is_refused():
    assert (
        "'avx2', 'neon', 'portable'"
        in run_python("import autocast", False, AUTOCAST_KERNELS="x").stderr
    )


def test_importing_loads_no_other_library():
    done = run_python(
        """
        import sys, numpy, ml_dtypes
        before = set(sys.modules)
        import autocast
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(loaded - sys.stdlib_module_names - {"numpy"})
        """
    )
    assert done.stdout == "{'autocast'}\n"


@pytest.mark.native
@given(
    plain_arrays(st.sampled_from([*NARROW, F32, F64]), st.integers(1, 2100)),
    st.sampled_from(NARROW),
    st.booleans(),
)
def test_casts_agree_with_their_twin(x, dtype, saturate):
    x = np.require(x, x.dtype.type, "A")
    (values, overflow), expected = (
        backend.native.convert(x, dtype, saturate),
        reference.convert(x, dtype, saturate),
    )
    assert_same_values(values, expected[0])
    assert overflow == expected[1]


@pytest.fixture
def thread_count():
    yield
    native.set_threads(autocast.get_num_threads(), False)


def large_results(x, w):
    products = [np.matmul(x[:rows], b, dtype=F32) for rows in (1, 5, 11, 30) for b in (w, w.T)]
    products += [
        np.matmul(w[:300], w[:, :200], dtype=F32),
        np.matmul(w.ravel(), w.ravel(), dtype=F32),
    ]
    folds = [fold(w, axis, F32) for fold in (np.mean, np.var) for axis in (None, 0, 1)]
    return [*products, *folds, np.exp(w), autocast.cast(w, "e5m2")]


@pytest.mark.native
def test_any_number_of_threads_gives_the_same_bits(thread_count):
    rng = np.random.default_rng(0)
    x, w = as_array(rng.normal(size=(30, 1111)), F16), as_array(rng.normal(size=(1111, 1111)), F16)
    native.set_threads(1, False)  # and not BLAS's, which promises nothing of the kind
    expected = [plain(result).tobytes() for result in large_results(x, w)]

    def check():
        assert [plain(result).tobytes() for result in large_results(x, w)] == expected

    for count in (2, 3, 7):
        native.set_threads(count, False)
        check()
    in_threads(check, check, check, lambda: [native.set_threads(n, False) for n in (1, 4, 2)])


@pytest.mark.parametrize(
    ("count", "error"),
    [(0, ValueError), (10**6, ValueError), (1.5, TypeError), (np.True_, TypeError)],
)
def test_bad_thread_counts(count, error):
    with pytest.raises(error, match=str(count)):
        autocast.set_num_threads(count)


@linux
@pytest.mark.native
@pytest.mark.parametrize(
    ("omp", "setup", "expected"),
    [
        (None, "", len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1),
        ("1", "", 1),
        ("1,4", "", 1),
        ("64", "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", 1),
        ("1", "autocast.set_num_threads(numpy.array(3))", 3),
    ],
)
def test_threads_started(omp, setup, expected):
    done = run_python(
        f"""
        import os, numpy, autocast
        {setup}
        before = len(os.listdir("/proc/self/task"))
        autocast.cast(numpy.ones(10**6), "f16")
        print(len(os.listdir("/proc/self/task")) - before + 1, autocast.get_num_threads())
        """,
        OMP_NUM_THREADS=omp,
        OPENBLAS_NUM_THREADS=str(os.cpu_count()),
    )
    assert done.stdout.split() == [str(expected)] * 2


@linux
@pytest.mark.native
def test_idle_workers_sleep():
    run_python(
        """
        import pathlib, time, numpy, autocast
        tasks = pathlib.Path("/proc/self/task")
        autocast.set_num_threads(3)
        before = set(tasks.iterdir())
        autocast.cast(numpy.ones(10**6), "f16")
        first, second = (task / "status" for task in set(tasks.iterdir()) - before)
        while not all("(sleeping)" in status.read_text() for status in (first, second)):
            time.sleep(0.01)
        """
    )


@linux
@pytest.mark.native
def test_work_that_follows_a_float32_product_has_the_same_bits_after_a_fork_too():
    """OpenBLAS's threads are awake then, and do the work in place of autocast's own."""
    done = run_python(
        """
        import os, signal, warnings, numpy, autocast
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        x = numpy.random.default_rng(0).standard_normal((400, 400), numpy.float32)
        h = autocast.cast(x, "bf16")

        def work():
            x @ x
            few = numpy.matmul(h[:8], h, dtype="f4")  # more rows go to BLAS, whose bits may vary
            return few.tobytes() + numpy.exp(h).view("u2").tobytes()

        autocast.set_num_threads(1)
        expected = work()
        autocast.set_num_threads(2)
        for _ in range(5):
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(any(work() != expected for _ in range(20)))
            print(os.wait()[1], all(work() == expected for _ in range(20)))
        """
    )
    assert done.stdout == "0 True\n" * 5


@linux
def test_forking_while_other_threads_work():
    done = run_python(
        """
        import os, signal, threading, warnings, numpy, autocast
        warnings.simplefilter("ignore", DeprecationWarning)  # about this test's own thread
        autocast.set_num_threads(3)
        v, done = autocast.as_variables(numpy.ones(10**6)), threading.Event()

        @autocast.enable_auto_cast_variables("f16")
        def work():
            v.clear_cache()
            return v.mean() == 1

        def keep_working():
            while not done.is_set():
                work()

        threading.Thread(target=keep_working).start()
        for _ in range(20):
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(not work())
            print(os.wait()[1], work())
        done.set()
        """
    )
    assert done.stdout == "0 True\n" * 20


@pytest.mark.native
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("saturate", [False, True])
@quiet
def test_stochastic_rounding_has_its_references_bits_on_any_threads(dtype, saturate):
    rng, before = np.random.default_rng(0), autocast.get_num_threads()
    any_bits = rng.integers(0, 2**32, 100_000, np.uint32).view(F32)
    near = (rng.normal(size=50_000) * 2.0 ** rng.integers(-30, 17, 50_000)).astype(F32)
    arrays = (
        np.concatenate([any_bits, near]).reshape(500, -1).T,
        every_value(F16),
        every_value(BF16),
    )
    try:
        for array, threads in itertools.product(arrays, (1, 3)):
            native.set_threads(threads, False)
            found, expected = (
                f(array, dtype, saturate, 2**63 + 5)
                for f in (native.stochastic, stochastic.reference)
            )
            assert_same_values(found[0], expected[0])
            assert found[1] == expected[1]
    finally:
        native.set_threads(before, True)
