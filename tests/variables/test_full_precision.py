"""A function under full_precision does what it did without, in float32."""

import asyncio
import collections
import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, F32, as_array, assert_same, real, scope, scope_dtypes, wrapper

from autocast import Variable, current_dtype, full_precision, value_and_grad


@given(scope_dtypes, st.booleans())
def test_full_precision(dtype, cast_back):
    v, ids = wrapper(1.001), np.arange(2)

    @full_precision(cast_back=cast_back)
    def function(nest, *, weight):
        assert current_dtype() is None
        assert_same(nest["x"][0], np.array([3], F32))
        assert weight is v
        return {"y": nest["x"][0] * weight, "ids": nest["ids"], "v": weight}

    with scope(dtype):
        result = function({"x": [as_array([3], F16)], "ids": ids}, weight=v)
        assert real(current_dtype()) is dtype
    exact = np.array([3], F32) * np.float32(1.001)
    assert_same(result["y"], exact.astype(dtype) if cast_back and dtype is not None else exact)
    assert result["ids"] is ids
    assert result["v"] is v


def test_full_precision_mends_a_norm():
    def variance(x):
        return np.mean((x - x.mean()) ** 2)

    x = as_array([3000] + [0] * 767, F16)
    with scope(F16):
        with pytest.warns(RuntimeWarning, match="overflow"):
            assert np.isinf(variance(x))
        assert_same(full_precision(variance)(x), np.float16(np.var([3000] + [0] * 767)))


def test_full_precision_leaves_containers_without_narrow_values_shared():
    log = []
    full_precision(lambda log: log.append(1))(log)
    assert log == [1]


def test_full_precision_generators():
    @full_precision
    def generator(x):
        yield x * Variable(2.0), x.dtype

    with scope(BF16):
        ((doubled, inner),) = generator(as_array(1, BF16))
    assert (doubled.dtype, inner) == (BF16, F32)


def test_full_precision_widens_narrow_masters_and_returns_python_floats():
    square = full_precision(lambda x: float(x * x))
    with scope(BF16):
        assert square(wrapper(301.0, F16)) == 301**2
        assert type(square(1.001)) is float


@given(st.sampled_from([F16, BF16]), st.integers(0, 3))
def test_full_precision_passes_on_writes_and_only_those(dtype, row):
    cache, expected = as_array(np.zeros((5, 2)), dtype), np.zeros((5, 2))

    def store(lent, values):
        lent[row] = values / 3
        cache[4] = 7  # which the copy does not have

    full_precision(store)(cache, as_array([1, 2], dtype))
    expected[row], expected[4] = np.float32([1, 2]) / 3, 7
    assert_same(cache, expected.astype(dtype))


def test_full_precision_passes_on_writes_under_a_gradient():
    def loss():
        x = v * 1
        full_precision(lambda x: np.multiply(x, 3, out=x))(x)
        return x.sum()

    v = wrapper([1.0, 2.0])
    with scope(F16):
        value, gradient = value_and_grad(loss, v)()
    assert (value, gradient.tolist()) == (9, [3, 3])


def test_full_precision_refuses_writes_that_could_not_reach_a_variable():
    clear, w = full_precision(lambda w: w.fill(0)), Variable([1.0], dtype=F16)
    for call in (clear, value_and_grad(clear, w)):
        with pytest.raises(ValueError, match="read-only"):
            call(w)


def test_full_precision_coroutines():
    @full_precision
    async def third(x):
        return x / 3

    with scope(F16):
        assert_same(asyncio.run(third(as_array([1], F16))), np.float16([1 / 3]))


# Programs whose values are exact in float16. `wide` is full_precision, or does nothing.


def rebinds_a_scalar(wide, h):
    def triple(total):
        total *= 3
        return total

    total = h.sum()
    return wide(triple)(total) + total


def takes_an_array_twice(wide, h):
    def twice(x, out):
        np.multiply(x, 2, out=out)
        out += x

    wide(twice)(h, out=h)
    return h


def writes_to_interleaved_views(wide, h):
    def both(even, odd):
        even *= 10
        odd *= odd

    wide(both)(h[::2], h[1::2])
    return h


def reads_overlapping_views(wide, h):
    return wide(np.multiply)(h[1:], h[:-1])


def fills_a_cache(wide, h):
    def store(cache, x):
        cache["keys"][cache["length"]] = x * x
        cache["length"] += 1
        cache["all"] = np.concatenate([cache["all"], x[None]])
        cache.pop("spare", None)

    cache = {"keys": np.zeros_like(h), "length": 0, "all": h[:0], "spare": h[0]}
    for x in h:
        wide(store)(cache, x)
    return np.concatenate([cache["keys"], cache["all"], [cache["length"], len(cache)]])


def keeps_a_queue(wide, h):
    def push(queues, x):
        queues[0].append(x)
        del queues[0][:-2]

    queue = [h[:1]]
    for part in (h[1:2], h[2:]):
        wide(push)((queue,), part)
    queue[0] *= 5  # which is still a view of h
    return np.concatenate([*queue, h])


def writes_and_raises(wide, h):
    def fail(x):
        x[0] = x[1] * 9
        raise KeyError

    with contextlib.suppress(KeyError):
        wide(fail)(h)
    return h


def writes_between_yields(wide, h):
    def steps(x):
        try:
            x[0] *= 2
            yield
            x[1] *= 3
            yield
        finally:
            x[2] *= 5

    generator = wide(steps)(h)
    seen = [h.copy() for _ in zip(range(2), generator, strict=False)]
    generator.close()
    return np.concatenate([*seen, h])


def is_written_to_between_yields(wide, h):
    def steps(x):
        x[0] *= 2
        yield
        yield

    for _ in wide(steps)(h):
        h[1] *= 3
    return h


def refills_between_yields(wide, h):
    def steps(x, seen):
        for _ in range(3):
            x[0] = 1
            seen.append(x.sum())
            yield

    seen = [h[1]]
    for _ in wide(steps)(h, seen):
        h *= 2
        seen.append(h[0])
    return np.stack(seen)


def reorders_a_dict(wide, h):
    cache = collections.OrderedDict(a=h[:1], b=h[1:])
    wide(lambda cache: cache.move_to_end("a"))(cache)
    return np.concatenate(list(cache.values()))


def has_state_beside_its_items(wide, h):
    class Cache(dict):
        length = 0

        @wide
        def push(self, x):
            self["keys"][self.length] = x * x
            self.length += 1

    cache = Cache(keys=np.zeros_like(h))
    for x in h:
        cache.push(x)
    return cache["keys"]


def takes_a_cycle(wide, h):
    tree = {"value": h}
    tree["child"] = {"parent": tree}
    return wide(lambda tree: tree["value"] * 2)(tree)


PROGRAMS = [
    refills_between_yields,
    reorders_a_dict,
    has_state_beside_its_items,
    takes_a_cycle,
    rebinds_a_scalar,
    takes_an_array_twice,
    writes_to_interleaved_views,
    reads_overlapping_views,
    fills_a_cache,
    keeps_a_queue,
    writes_and_raises,
    writes_between_yields,
    is_written_to_between_yields,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_writes_are_those_of_the_plain_function(program):
    def loss(wide):
        values = np.ravel(program(wide, w * 1))
        return np.dot(values, np.arange(1, len(values) + 1))

    w = wrapper([1.0, 2.0, 3.0])
    expected = program(lambda function: function, np.array([1.0, 2.0, 3.0]))
    exact, exact_gradient = value_and_grad(loss, w)(lambda function: function)
    with scope(F16):
        assert program(full_precision, w * 1).tolist() == expected.tolist()
        value, gradient = value_and_grad(loss, w)(full_precision)
    assert (value, np.asarray(gradient).tolist()) == (exact, np.asarray(exact_gradient).tolist())


@pytest.mark.parametrize("traced", [False, True])
def test_a_write_that_another_argument_would_miss_is_refused(traced):
    @full_precision
    def store(cache, seen):
        cache[0] = 6
        return seen.sum()

    def loss():
        h = w * 1
        return store(h, h[:2])

    w = wrapper([1.0, 2.0, 3.0])
    with scope(F16), pytest.raises(ValueError, match="overlaps another"):
        (value_and_grad(loss, w) if traced else loss)()


def test_a_traced_argument_that_is_written_in_two_ways_is_refused():
    def loss():
        @full_precision
        def both(lent):
            lent[0] *= 10
            h[2] *= 100

        both(h := w * 1)
        return h.sum()

    w = wrapper([1.0, 2.0, 3.0])
    with scope(F16), pytest.raises(ValueError, match="in another way"):
        value_and_grad(loss, w)()


def test_a_list_that_is_changed_in_two_ways_is_refused():
    def both(lent):
        lent.append(1)
        items.append(2)

    items = [as_array([1], F16)]
    with pytest.raises(ValueError, match="in another way"):
        full_precision(both)(items)
    assert items[1:] == [2]


def test_tasks_share_a_list():
    @full_precision
    async def append(items, i):
        await asyncio.sleep(0)
        items.append(i)

    async def main():
        await asyncio.gather(*(append(items, i) for i in range(3)))

    items = [as_array([1], F16)]
    asyncio.run(main())
    assert items[1:] == [0, 1, 2]


def test_a_traced_value_that_has_outlived_its_call_is_an_array():
    w, kept = wrapper([1.0, 2.0]), []
    with scope(F16):
        value_and_grad(lambda: kept.append(w * 1) or kept[0].sum(), w)()
    full_precision(lambda x: np.multiply(x, 3, out=x))(kept[0])
    assert kept[0].tolist() == [3, 6]


def test_read_only_arguments_stay_so():
    h = as_array([1, 2], F16)
    masked = np.ma.array(np.float16([2, 4, 8]), mask=[0, 0, 1])
    for x in (np.broadcast_to(h, (2, 2)), np.broadcast_arrays(h, np.ones((2, 2)))[0], masked):
        assert full_precision(np.sum)(x) == 6
        with pytest.raises(ValueError, match="read-only"):
            full_precision(lambda x: x.fill(0))(x)
