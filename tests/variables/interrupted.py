"""Loops that a real signal interrupts many times. test_interrupts.py runs each in a process."""

import asyncio
import contextlib
import contextvars
import random
import signal
import sys
import threading

import numpy as np

import autocast
from autocast import Policy, current_dtype, full_precision
from autocast import enable_auto_cast_variables as scope
from autocast._context import SCOPE, TRACER, errstate, setting
from autocast._interrupts import uninterrupted
from autocast.distribute import MirroredStrategy
from autocast.train import summary


def interrupt(work, check, times=1000, seconds=1e-4):
    """Call `check` after each interruption, while the traceback keeps alive all that it can."""
    swallowed, rng = [], random.Random(0)
    sys.unraisablehook = swallowed.append
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(times):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, seconds))
            while not swallowed:
                work()
            swallowed.clear()  # Python drops an exception that is raised in a finalizer.
        except KeyboardInterrupt:
            check()


def ours():
    """Return what is set, apart from the scope, whose variable stays when the last has closed."""
    return {key: value for key, value in contextvars.copy_context().items() if key is not SCOPE}


def entering(make):
    def work():
        with make():
            pass

    return work


def contexts():
    shared, strategy, policy = scope("bfloat16"), MirroredStrategy(2), Policy("mixed_float16")
    x = autocast.cast(np.ones(2), "float16")

    def nested():
        with shared, scope(None), strategy.scope(), shared:
            pass

    @shared
    def generator():
        with policy.scope():
            yield

    @shared
    async def coroutine():
        with policy.scope():
            await asyncio.sleep(0)

    def bare_generator():
        with shared:
            yield

    works = {
        "new": entering(lambda: scope("float16")),
        "shared": entering(lambda: shared),
        "nested": nested,
        "policy": entering(policy.scope),
        "decorator": shared(lambda: None),
        "generator": lambda: list(generator()),
        "coroutine": lambda: list(coroutine().__await__()),
        "bare generator": lambda: list(bare_generator()),
        "full_precision": lambda: full_precision(lambda x: x)(x),
        "strategy": entering(strategy.scope),
        "strategy as a decorator": strategy.scope()(lambda: None),
        "setting": entering(lambda: setting(TRACER, None)),
        "errstate": entering(lambda: errstate(all="ignore")),
        "summaries": entering(lambda: summary.record_if(False)),
    }
    for outer in (contextlib.nullcontext(), scope("float64")):
        with outer:
            for name, work in works.items():
                work()
                np.seterr()  # On the NumPy kernels, casts use NumPy's own errstate.
                before = SCOPE.get(), ours()

                def check(name=name, before=before):
                    assert SCOPE.get() is before[0], name
                    assert name == "full_precision" or ours() == before[1], name

                interrupt(work, check, 500)
    assert current_dtype() is None


def layer_calls():
    x, layer = np.ones((1, 2), np.float32), autocast.layers.Dropout(0.0, dtype="mixed_bfloat16")
    layer(x)

    def check():
        assert current_dtype() is None
        assert not [key.name for key in ours() if key.name.startswith("autocast")]

    interrupt(lambda: layer(x, training=True), check, seconds=3e-4)


def warnings_stay_on():
    w, strategy = autocast.as_variables(np.zeros(2)), MirroredStrategy(2)
    ones, optimizer = np.ones(2, np.float32), autocast.train.SGD()
    shares = autocast.distribute.PerReplica([ones, ones])
    works = {
        "masters": scope("bfloat16")(lambda: w * w - ones),
        "a write": lambda: w.assign_add(np.ones(2)),
        "a step": lambda: optimizer.apply_gradients([(ones, w)]),
        "a gradient": autocast.value_and_grad(w.sum, w),
        "a reduction": lambda: strategy.reduce("sum", shares, axis=0),
    }
    before = np.geterr()
    for name, work in works.items():

        def check(name=name):
            assert np.geterr() == before, name

        interrupt(work, check, 500, 3e-4)


def arguments():
    @full_precision
    def count(state):
        state["count"] += 1

    state = {"x": autocast.cast(np.ones(2), "float16"), "count": 0}

    def check():
        assert list(state) == ["x", "count"]

    interrupt(lambda: count(state), check, 3000, 3e-4)


def check_variable(w):
    """Check that other threads can use `w`, and that every kind of read finds one whole value."""
    seen = []
    thread = threading.Thread(target=lambda: seen.append(w.numpy()), daemon=True)
    thread.start()
    thread.join(30)
    assert seen, "a lock is held"
    [master] = seen
    assert (master == master[0, 0]).all()
    for copy in getattr(w, "values", ()):
        assert (copy.numpy() == master).all()
    assert (w.read_value() == master).all()
    for dtype in ("float16", "bfloat16"):
        with scope(dtype):
            assert (w.read_value() == master).all() and (+w == master).all()
            assert (w[0] == master[0]).all() and (w[:2] == master[:2]).all()


def writes(strategy=None):
    with strategy.scope() if strategy else contextlib.nullcontext():
        w = autocast.create_autocast_variable(autocast.Variable(np.zeros((2, 3), np.float32)))
    ones, rows = np.ones((2, 3), np.float32), np.arange(2)
    held = [(w.read_value(), 0.0)]

    def whole():
        w.assign_add(ones)
        w.assign_sub(ones)

    def in_place():
        w[:] = 5.0
        w[:] = 7.0

    def scatter():
        w.scatter_update(autocast.IndexedSlices(ones, rows))
        w.scatter_add(autocast.IndexedSlices(ones, rows))

    def with_reads():
        for dtype, value in (("float16", 1.0), ("bfloat16", 2.0), (None, 3.0)):
            w[:] = value
            with scope(dtype):
                held[0] = w.read_value(), value
                w[0], w.numpy()

    def check():
        check_variable(w)
        snapshot, value = held[0]
        assert (snapshot == value).all()
        w.assign(ones)  # Small integers are exact in every format.

    for work in (whole, in_place, scatter, with_reads):
        interrupt(work, check, 400, 3e-4)


def mirrored_writes():
    writes(MirroredStrategy(3))


def reads_in_a_handler():
    w, seen = autocast.as_variables(np.zeros(3)), []

    def read(*_):
        with scope("bfloat16"):
            w.read_value()
        seen.append((w.read_value(), w.numpy()))
        signal.setitimer(signal.ITIMER_REAL, random.uniform(5e-5, 2e-4))

    signal.signal(signal.SIGALRM, read)
    read()
    while len(seen) < 3000:
        for value in (1.0, 2.0):
            w[:] = value
            with scope("bfloat16"):
                assert (w.read_value() == value).all()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    assert all((snapshot == copy).all() for snapshot, copy in seen)


def whole_blocks():
    numbers, counts = (signal.SIGINT, signal.SIGALRM, signal.SIGTERM), [0, 0]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def work():
        with uninterrupted():
            counts[0] += 1
            with uninterrupted():
                sorted(counts)
            counts[1] += 1

    def check():
        assert counts[0] == counts[1]
        assert {signal.getsignal(number) for number in numbers} == {signal.default_int_handler}

    interrupt(work, check, 5000)
