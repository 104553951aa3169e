"""Which kernels run, on how many threads, and that they agree with their references."""

import itertools
import os
import platform

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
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
from autocast._numerics.kernels import backend, frozen, reference, stochastic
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


HIDE_THE_EXTENSION = "import sys; sys.modules['autocast._numerics._native'] = None"
FOREIGN = "avx2" if platform.machine() in ("aarch64", "arm64") else "neon"


@pytest.mark.parametrize(
    ("setup", "choice", "message", "advised"),
    [
        ("", "x", "'avx2', 'neon', 'portable', 'numpy')", "portable"),
        ("", FOREIGN, f"asks for {FOREIGN!r}, but this CPU lacks it: unset it", None),
        (HIDE_THE_EXTENSION, None, "To do without it, set AUTOCAST_KERNELS=numpy", "numpy"),
    ],
)
@pytest.mark.native
def test_advice_on_the_choice_of_kernels(setup, choice, message, advised):
    code = f"{setup}\nimport autocast, numpy\nprint(autocast.cast(numpy.ones(9), 'f16').sum())"
    assert message in run_python(code, False, AUTOCAST_KERNELS=choice).stderr
    done = run_python(code, AUTOCAST_KERNELS=advised)
    assert (float(done.stdout), done.stderr) == (9, "")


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


def large_results(x, w):
    products = [np.matmul(x[:rows], b, dtype=F32) for rows in (1, 5, 11, 30) for b in (w, w.T)]
    products += [
        np.matmul(w[:300], w[:, :200], dtype=F32),
        np.matmul(w.ravel(), w.ravel(), dtype=F32),
    ]
    tall = autocast.cast(w, BF16)
    products += [np.matmul(tall[:rows], b, dtype=F32) for rows in (30, 700) for b in (tall, tall.T)]
    folds = [fold(w, axis, dtype=F32) for fold in (np.mean, np.var) for axis in (None, 0, 1)]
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


@pytest.mark.native
def test_huge_inputs_against_float8_weights_have_the_same_bits_on_any_threads(thread_count):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(1, 600)), as_array(rng.normal(size=(600, 4097)), E4M3)
    x[0, 0], w[0] = 2.0**126, 0
    found = set()
    for count in (1, 2, 16):
        native.set_threads(count, False)
        found.add((x.astype(F32) @ w).tobytes())
    assert len(found) == 1


def test_a_long_sum_reports_no_flag_of_an_earlier_call():
    x = as_array(np.ones((20_000, 32)), F16)
    with np.errstate(all="ignore"):
        np.ones(1, np.longdouble) / 0  # on x86, in a unit that has flags of its own
    assert (x.sum(0) == 20_000).all()


def test_attention_whose_scores_overflow_once_scaled():
    x = as_array(np.full((1, 3, 1, 1), 2.0**63), BF16)
    assert (autocast.nn.dot_product_attention(x, x, x, scale=16) == x).all()


@pytest.mark.parametrize("ufunc", [np.maximum, np.minimum])
def test_the_extreme_of_two_zeros_is_numpys(ufunc):
    a, b = np.tile(np.array([[0, 0, -0.0, -0.0], [0, -0.0, 0, -0.0]], F32), 16)
    assert_same_values(ufunc(as_array(a, F16), as_array(b, F16)), ufunc(a, b).astype(F16))


SMALL_STACK = """
import sys, threading, numpy as np, autocast
from autocast import nn, train
autocast.set_num_threads({threads})
x = np.random.default_rng(0).normal(size=(5000, 100)) / 8
square = np.ones((300, 300), np.float32)
jobs = []
for dtype in ("f16", "bf16", "e4m3", "e4m3fnuz"):
    h, w = autocast.cast(x, dtype), autocast.as_variables(x)
    jobs += [
        lambda h=h: np.exp(h),
        lambda h=h: np.where(x[::2] > 0, h[::2], x.astype(int)[1::2]),
        lambda h=h: h[:, ::2] + x[:, 1::2].astype("f4"),
        lambda h=h: h.astype("f4"),
        lambda dtype=dtype: autocast.cast(x[:, ::2], dtype),
        lambda h=h: autocast.cast(h.T, "e5m2", rounding="stochastic", rng=np.random.default_rng(0)),
        *(lambda h=h, axis=axis: h.var(axis) for axis in (None, 0, 1)),
        lambda h=h: h[:8, ::3].std(0),
        *(lambda h=h, rows=rows: h[:rows, ::2] @ h[:, 1::2].T for rows in (1, 8)),
        lambda h=h: h[:8] @ h.T,
        lambda h=h: h.T[:2] @ h,
        # With more rows it may go to BLAS, which needs a larger stack for plain arrays too.
        lambda h=h: np.einsum("abc,dcb", *[h.reshape(50, 100, 100)[:8, ::3, ::3]] * 2),
        lambda h=h: np.vecdot(h, h),
        lambda h=h: h.argmax(1),
        lambda h=h: nn.gelu(h[:, ::2]),
        lambda h=h: nn.softmax(h.T),
        lambda h=h: nn.dot_product_attention(*[h.reshape(2, 100, 25, 100)[..., ::2]] * 3),
        autocast.enable_auto_cast_variables(dtype)(lambda w=w: w[3] + w[4:9] * w.T[:, 0]),
    ]
for name, axis in ("q4_0", 0), ("iq4_nl", 1), ("e4m3", 0):
    held = lambda name=name, axis=axis: autocast.quantize(x[:100], name, axis=axis)
    jobs += [lambda held=held, rows=rows: h[:rows, :100] @ held() for rows in (1, 3, 8)]

def step():
    w = autocast.as_variables(x)
    with autocast.enable_auto_cast_variables("bf16"):
        train.Adam().minimize(lambda: np.tanh(w).mean(), [w])
    return w

def run(job, after_blas):
    if after_blas:
        square @ square  # which wakes the threads that a kernel borrows
    thread = threading.Thread(target=lambda: found.append(np.asarray(job()).tobytes()))
    thread.start()
    thread.join()

expected = [np.asarray(job()).tobytes() for job in [*jobs, step]]
threading.stack_size({size})
found = []
for job in [*jobs, step]:
    if job is step and sys.version_info < (3, 11):  # whose calls of Python use the C stack too
        threading.stack_size(2 * {size})
    run(job, {threads} > 1)
assert found == expected
"""


def smallest_stack():
    """Python allows 32 KB, but some of its builds, Arm's C library and NumPy 2.0 need more."""
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        return 128 * 1024  # It fences each local of each inlined call: one frame takes 70 KB.
    plain = """
        import threading, numpy as np
        threading.stack_size({})
        threading.Thread(target=lambda: np.ones((5000, 100), "f4").var()).start()
    """
    sizes = (kilobytes * 1024 for kilobytes in (32, 64, 128, 256))
    return next(x for x in sizes if not run_python(plain.format(x), check=False).returncode)


@pytest.mark.native
@pytest.mark.parametrize("threads", [1, 2])
def test_kernels_run_on_the_smallest_stack(threads):
    assert not run_python(SMALL_STACK.format(threads=threads, size=smallest_stack())).stderr


# Where glibc's fenv_t has the control register, and the bits that flush subnormals and round up.
CONTROL = {"x86_64": (7, 0x8040, 0x4000), "aarch64": (0, 1 << 24, 1 << 22)}


@linux
@pytest.mark.native
@pytest.mark.parametrize("after_blas", [False, True])
def test_workers_take_the_callers_floating_point_mode_and_keep_their_own(after_blas):
    index, flush, round_up = CONTROL[platform.machine()]
    run_python(
        f"""
        import ctypes, numpy as np, autocast
        libm, usual = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(usual)
        autocast.set_num_threads(2)
        rng = np.random.default_rng(0)
        h = autocast.cast(rng.uniform(1, 2, 10**6) * 10.0 ** rng.choice([-20, 0], 10**6), "bf16")
        x, tiny = np.asarray(h), np.full((300, 300), 2.0**-70, np.float32)

        for bits in [{flush}, 0, {round_up}, 0] * 5:
            if {after_blas}:  # BLAS's threads are awake after this, and are borrowed.
                assert ((tiny @ tiny) == 300 * 2.0**-140).all()
            mode = type(usual)(*usual)
            mode[{index}] |= bits
            libm.fesetenv(mode)
            found, expected = h * (x / 3), x * (x / 3)
            libm.fesetenv(usual)
            assert (expected.tobytes() == (x * (x / 3)).tobytes()) == (bits == 0)
            assert found.tobytes() == expected.tobytes()
        """
    )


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


def test_memory_that_is_used_again_belongs_to_one_result_at_a_time():
    h = as_array(np.ones(100_000), F16)

    def work():
        results = {}
        for n in range(200):
            results[n] = h[: 40_000 + 100 * (n % 50)] * n
            results.pop(n - n % 7 - 1, None)
        assert all((x == n).all() for n, x in results.items())
        wide = h.astype(F32)
        wide.resize(300_000, refcheck=False)
        assert wide.sum() == 100_000

    in_threads(work, work, work)


@pytest.mark.parametrize("size", [3, 8, 300_001])
def test_a_checksum_sees_any_byte_and_its_place(size):
    memory = np.random.default_rng(0).permutation(size).astype(np.uint8)
    sums = [frozen.checksum(memory), frozen.checksum(memory[::-1])]
    for place in (0, size // 2, size - 1):
        memory[place] ^= 0x80
        sums.append(frozen.checksum(memory))
    assert len(set(sums)) == 5


def test_a_kernels_rearranged_copy_is_never_stale_and_goes_with_its_cast():
    w, x = autocast.as_variables(np.ones((2, 3, 2, 2))), np.ones((1, 3, 2, 2), F32)
    before = len(frozen._COPIES)
    for dtype, total in itertools.product((F16, None), (13, 14)):
        w[0, 0, 0, 0] = total - 11
        with autocast.enable_auto_cast_variables(dtype):
            assert autocast.nn.conv(x, w)[0, 0, 0, 0] == autocast.nn.conv(x, w).max() == total
    del w
    assert len(frozen._COPIES) <= before
