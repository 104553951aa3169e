"""A signal or a fork, at any moment, leaves no scope open, no lock held and no write half done."""

import signal
from pathlib import Path

import pytest
from support import in_threads, run_python

from autocast import Variable
from autocast._interrupts import answer_signals, uninterrupted


@pytest.mark.parametrize("loop", ["writes", "mirrored_writes"])
def test_an_interrupted_write_is_whole_or_not_made(loop):
    run_loop(loop)


@pytest.mark.parametrize("loop", ["contexts", "layer_calls"])
def test_an_interrupt_leaves_no_context_open(loop):
    run_loop(loop)


@pytest.mark.native
def test_an_interrupt_leaves_numpys_warnings_on():
    run_loop("warnings_stay_on")


def test_an_interrupt_leaves_the_arguments_of_full_precision_whole():
    run_loop("arguments")


def test_a_handler_that_reads_during_a_write_leaves_nothing_stale():
    run_loop("reads_in_a_handler")


def test_an_uninterrupted_block_is_done_whole_and_restores_the_handlers():
    run_loop("whole_blocks")


def run_loop(name):
    path = Path(__file__).with_name("interrupted.py")
    run_python(f"import runpy; runpy.run_path({str(path)!r})[{name!r}]()")


@pytest.fixture
def handle():
    """Return `signal.signal`, whose changes end with the test."""
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.signal
    for number, handler in handlers.items():
        signal.signal(number, handler)


def time_out(*_):
    raise TimeoutError


def test_every_held_handler_runs_once_after_the_outermost_block(handle):
    events = []
    handle(signal.SIGUSR1, lambda number, frame: events.append(number))
    with pytest.raises(KeyboardInterrupt), uninterrupted() as arrivals:
        with uninterrupted() as inner_arrivals:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGUSR1)
            assert len(arrivals) == len(inner_arrivals) == 1
        events.append("end")
    assert events == ["end", signal.SIGUSR1]


def test_a_long_wait_learns_of_a_timeout_but_not_of_a_harmless_signal(handle):
    events = []
    handle(signal.SIGUSR1, lambda *_: events.append("harmless"))
    handle(signal.SIGUSR2, time_out)
    with pytest.raises(TimeoutError), uninterrupted() as arrivals:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.raise_signal(number)
            answer_signals()
            events.append(len(arrivals))
    assert events == ["harmless", 0, 1]


def test_a_handler_that_is_installed_in_the_block_stays_and_can_be_undone(handle):
    with uninterrupted():
        previous = handle(signal.SIGINT, time_out)
    assert handle(signal.SIGINT, previous) is time_out
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_another_thread_holds_nothing_back(handle):
    def handler():
        with uninterrupted():
            return signal.getsignal(signal.SIGINT)

    assert in_threads(handler) == [signal.default_int_handler]


def test_an_event_loop_hears_once_of_a_held_signal():
    run_python(
        """
        import asyncio, signal
        from autocast._interrupts import uninterrupted

        async def main():
            heard, done = [], asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.append, 1)
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, done.set)
            with uninterrupted():
                signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
            await done.wait()
            assert heard == [1]

        asyncio.run(main())
        """
    )


def test_a_wait_for_a_variables_lock_can_be_interrupted():
    run_python(
        """
        import signal, threading
        import autocast

        w, taken, done = autocast.Variable([1.0]), threading.Event(), threading.Event()

        def hold():
            with w._storage._lock:
                taken.set()
                done.wait()

        threading.Thread(target=hold, daemon=True).start()
        taken.wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for use in (w.numpy, lambda: w.assign([2.0])):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                use()
                raise AssertionError("it did not wait")
            except KeyboardInterrupt:
                pass
        done.set()
        assert w.assign_add([2.0]).numpy() == 3
        """
    )


_FORKING = """
        import os, signal, threading, traceback
        import numpy as np
        import autocast

        def in_child(check):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(60)  # This ends a child that hangs.
                    check()
                    os._exit(0)
                finally:
                    traceback.print_exc()
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0

        def mirrored(shape):
            with autocast.distribute.MirroredStrategy(2).scope():
                return autocast.as_variables(np.zeros(shape))

        def check_whole(w):
            value = w.values[0].numpy()
            assert value.min() == value.max() and (w.values[1].numpy() == value).all()
            with autocast.enable_auto_cast_variables("float16"):
                assert (w.read_value() == value).all() and (w[:1] == value[:1]).all()
            assert (w.assign_add(np.ones_like(value)).numpy() == value + 1).all()
"""


@pytest.mark.parametrize(("pause", "value"), [(1, 0), (2, 1), (3, 1)])
def test_a_child_has_all_of_another_threads_write_or_none(pause, value):
    """The writer pauses with the locks held, before the first copy, or between the two."""
    run_python(
        f"""{_FORKING}
        from autocast._variables.storage import commit

        w, paused, forked, places = mirrored(1), threading.Event(), threading.Event(), [0]

        class Index:
            def __index__(self):
                places[0] += 1
                if places[0] == {pause}:
                    paused.set()
                    forked.wait()
                return 0

        changes = dict.fromkeys(w._storages(), lambda master: (Index(), np.float32(1)))
        writer = threading.Thread(target=commit, args=(changes, Index().__index__), daemon=True)
        writer.start()
        paused.wait()

        def check():
            assert w.numpy() == {value}
            check_whole(w)

        in_child(check)
        forked.set()
        writer.join()
        check_whole(w)
        """
    )


def test_a_child_has_whole_values_while_another_thread_writes_in_place():
    run_python(
        f"""{_FORKING}
        w = mirrored(1 << 20)

        def write():
            while True:
                w[:] = 1.0
                w[:] = 2.0

        threading.Thread(target=write, daemon=True).start()
        for _ in range(20):
            in_child(lambda: check_whole(w))
        os._exit(0)
        """
    )


def test_a_child_of_another_thread_can_be_interrupted():
    run_python(
        f"""{_FORKING}
        from concurrent.futures import ThreadPoolExecutor
        from autocast._interrupts import uninterrupted

        def check():
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            with uninterrupted():
                assert signal.getsignal(signal.SIGINT) is not signal.default_int_handler

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with uninterrupted(), ThreadPoolExecutor(1) as pool:
            pool.submit(in_child, check).result()
        """
    )


def test_a_write_that_stops_halfway_does_not_forget_a_snapshot():
    w = Variable([1.0, 2.0])
    snapshot = w.read_value()
    with pytest.raises(IndexError):
        w[2] = 5
    w.read_value()
    w[0] = 5
    assert (snapshot.tolist(), w.numpy().tolist()) == ([1, 2], [5, 2])
