"""Casts are cached and never stale, and partial reads and writes cost what they touch."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, E4M3, F16, F32, F64, in_threads, peak_bytes, scope, wrapper
from support import plain as plain_values

from autocast import AutoCastVariable, IndexedSlices, Variable, value_and_grad


def read(v, dtype):
    with scope(dtype):
        return v.read_value()


@given(st.lists(st.sampled_from([F16, BF16, E4M3, F64, None, "write", "clear"]), max_size=12))
def test_the_two_latest_casts_are_kept(steps):
    plain = Variable(np.ones(4, F32))
    wrappers, cached, last_read = [AutoCastVariable(plain), AutoCastVariable(plain)], [], {}
    for turn, step in enumerate(steps):
        v = wrappers[turn % 2]
        if isinstance(step, str):
            v.clear_cache() if step == "clear" else plain.assign(np.ones(4))
            cached = []
        elif step is None:
            read(v, None)
        else:
            value = plain_values(read(v, step))
            assert np.shares_memory(value, last_read.get(step, np.empty(0))) == (step in cached)
            cached, last_read[step] = [step, *(d for d in cached if d != step)][:2], value


def test_never_stale():
    plain = Variable(1.0)
    v, other = AutoCastVariable(plain), AutoCastVariable(plain)
    with scope(BF16):
        seen = [float(v)]
        for write in (
            lambda: v.assign_add(1),
            lambda: other.assign_add(1),
            lambda: in_threads(lambda: plain.assign_add(1)),
        ):
            write()
            seen.append(float(v))
        with scope(F16):
            assert v.read_value().dtype == F16
        assert v.read_value().dtype == BF16
    assert seen == [1, 2, 3, 4]


def test_a_write_that_races_with_a_cast_is_seen():
    v = wrapper(np.zeros(100_000, F32))

    @scope(F16)
    def write_then_read():
        for step in range(300):
            v[0] = step
            assert v.read_value()[0] == step

    in_threads(write_then_read, *[lambda: [read(v, F16).size for _ in range(600)]] * 2)


PARTIAL = {
    "index": lambda v: v[[3, 5]],
    "slice": lambda v: v[3:5, ::2],
    "transposed": lambda v: v.T[:, 3],
    "reshaped": lambda v: v.reshape(-1, 8)[3],
    "take": lambda v: np.take(v, [3], axis=0),
    "take method": lambda v: v.take([3], 0),
    "sparse_read": lambda v: v.sparse_read([3]),
    "gather_nd": lambda v: v.gather_nd([[3, 1]]),
    "shape": lambda v: (np.shape(v), np.size(v), np.ndim(v), len(v)),
    "scatter": lambda v: v.scatter_add(IndexedSlices(1.0, [3, 3])),
    "scatter_nd": lambda v: v.scatter_nd_update([[3, 1]], [1.0]),
    "setitem": lambda v: v.__setitem__(3, 1.0),
}


@pytest.mark.parametrize("use", PARTIAL.values(), ids=PARTIAL)
@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_rows_cost_rows(use, dtype):
    v = wrapper(np.ones((20_000, 64), F32))
    use(v)
    with scope(dtype):
        (v + 1).sum()  # a whole read that is over
        assert peak_bytes(lambda: use(v)) < v.nbytes / 100


def test_a_held_read_is_copied_from_only_once():
    v = wrapper(np.ones((20_000, 64), F32))
    held = v.read_value()[:1]
    assert peak_bytes(lambda: v.__setitem__(0, 2.0)) >= v.nbytes
    assert peak_bytes(lambda: v.__setitem__(0, 3.0)) < v.nbytes / 100
    assert (held == 1).all()


@pytest.mark.parametrize("dtype", [None, F32, BF16])
@pytest.mark.parametrize("key", [0, np.s_[:2], np.s_[:5000], np.s_[:, 0], np.s_[None, 0], ...])
def test_a_slice_keeps_its_values_through_a_write(key, dtype):
    v = wrapper(np.ones((20_000, 64), F32))
    with scope(dtype):
        held = v[key]
    v[0] = 2.0
    assert (held == 1).all()


KEPT = {
    "a norm": lambda v: np.sqrt(np.sum(v * v)),
    "a loss": lambda v: value_and_grad(lambda: np.sum(v * v), v)()[0],
    "a row": lambda v: v[3],
    "some rows": lambda v: v[[3, 5]] * 2,
    "a value": lambda v: v[3, 5],
    "rows of a result": lambda v: (v * 2)[[3, 5]],
    "a product": lambda v: np.ones((1, len(v))) @ v,
}


def held_bytes(work):
    tracemalloc.start()
    try:
        kept = work()  # noqa: F841
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("use", KEPT.values(), ids=KEPT)
def test_a_log_of_small_results_holds_no_old_masters(use):
    v = wrapper(np.ones((2000, 64), F32))
    with scope(BF16):
        held = held_bytes(lambda: [use(v.assign_add(np.ones(v.shape))) for _ in range(20)])
    assert held < 3 * v.nbytes


@pytest.mark.parametrize("traced", [False, True])
def test_a_running_average_holds_a_bounded_number_of_masters(traced):
    v = wrapper(np.ones((500, 64), F32))

    def average(steps):
        total = v * 1
        for _ in range(steps):
            total = total * 0.5 + v.assign_add(np.ones(v.shape))
        return total

    def outliving(steps):
        kept = []
        value_and_grad(lambda: kept.append(average(steps)) or 0.0, v)()
        return kept

    with scope(BF16):
        assert held_bytes(lambda: (outliving if traced else average)(300)) < 40 * v.nbytes


def test_a_held_row_does_not_make_a_write_copy_the_master():
    v = wrapper(np.ones((20_000, 64), F32))
    with scope(BF16):
        held = [v[3], v[3:5] * 2, v[[3]], v.T[:, 3], v[3, 1]]  # noqa: F841
        assert peak_bytes(lambda: v.__setitem__(3, v[3] - np.ones(64))) < v.nbytes / 100


def test_masters_and_one_cast_take_one_and_a_half_times_float32():
    tracemalloc.start()
    try:
        v = wrapper(np.ones(2**20, F32))
        for _ in range(2):
            v += 1
            read(v, BF16)
        assert tracemalloc.get_traced_memory()[0] == pytest.approx(1.5 * v.nbytes, rel=0.02)
        v.clear_cache()
        assert tracemalloc.get_traced_memory()[0] == pytest.approx(v.nbytes, rel=0.02)
    finally:
        tracemalloc.stop()
