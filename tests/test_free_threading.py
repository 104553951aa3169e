"""The fast paths need no GIL. These races bite on free-threaded Python, and must pass on any."""

import itertools

import numpy as np
import pytest
from support import BF16, F16, in_threads, run_python, scope

import autocast
from autocast._numerics.dispatch.origins import origin_of

ROUNDS = 2000


def test_importing_leaves_the_gil_as_it_was():
    done = run_python(
        """
        import sys
        is_enabled = getattr(sys, "_is_gil_enabled", lambda: True)
        before = is_enabled()
        import autocast, autocast.distribute, autocast.layers, autocast.train
        print(is_enabled() == before)
        """,
        PYTHON_GIL=None,
    )
    assert (done.stdout, done.stderr) == ("True\n", "")


def race(write, *reads):
    """Call each of `reads` again and again in a scope, while another thread calls `write`."""
    finished = []

    def writer():
        while len(finished) < len(reads):
            write()

    def reader(read):
        try:
            with scope(F16):
                for _ in range(ROUNDS):
                    read()
        finally:
            finished.append(read)

    in_threads(writer, *(lambda read=read: reader(read) for read in reads))


@pytest.mark.parametrize("key", [1, slice(1, 3), [1, 2]], ids=str)
def test_a_partial_read_never_sees_half_a_write(key):
    v = autocast.as_variables(np.zeros((4, 4000)))
    rows = (np.full((2, 4000), i % 100, np.float32) for i in itertools.count())

    def read():
        part = v[key]
        rounded, master = np.asarray(part), part + np.zeros(4000, np.float32)
        assert rounded.min() == rounded.max() == master.min() == master.max()

    race(lambda: v.__setitem__(slice(1, 3), next(rows)), read, read)


def test_a_cached_cast_outlives_its_replacement():
    v, ones = autocast.as_variables(np.zeros((8, 8))), np.ones((8, 8), np.float32)

    def write():
        v.assign(1 - v.numpy())
        with scope(BF16):
            v.read_value()

    def check(value):
        assert value.min() == value.max() and value.max() in (0, 1)

    race(write, lambda: check(v * 1), lambda: check(v * ones), lambda: check(v.T.dot(ones) / 8))


def test_an_array_that_threads_share_may_change_its_origin_and_shape():
    v, ones = autocast.as_variables(np.ones((2, 8))), np.ones(8, np.float32)
    with scope(F16):
        shared = [v[0] * 2]

    @scope(F16)
    def write():
        shared[0] = value = v[0] * 2
        origin_of(value)  # which replaces the tuple that the extension wrote
        value.shape = (1, 8)  # which replaces its plain array

    def read():
        sums = [shared[0] + 1 for _ in range(10)]
        copies = [shared[0].astype(np.float32) for _ in range(10)]
        assert (sums[-1] * ones == copies[-1] + 1).all()

    race(write, read, read)


def test_a_list_may_change_while_it_is_an_index():
    h, index = autocast.cast(np.ones(1000), F16), [999] * 50

    def write():
        index[:] = range(950, 1000)  # These integers are new objects, and the old ones are freed.

    race(write, lambda: h[index])
