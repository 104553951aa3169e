"""The scope belongs to a thread or task, nests, and unwinds."""

import asyncio
import contextlib
import gc
import inspect
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    F16,
    F32,
    F64,
    as_array,
    assert_same,
    in_threads,
    scope,
    scope_dtypes,
    wrapper,
)

from autocast import Variable, current_dtype, full_precision, value_and_grad

off = st.sampled_from(["int32", np.complex64, bool])
trees = st.recursive(
    st.just([]),
    lambda inner: st.lists(st.tuples(scope_dtypes | off, st.booleans(), inner), max_size=3),
)


def is_now(dtype):
    return current_dtype() is None if dtype is None else current_dtype() == dtype


def walk(tree, outer, scopes):
    """Enter the scopes of a tree, leaving some by an exception, and check the dtype all the way."""
    for dtype, raises, children in tree:
        expected = dtype if isinstance(dtype, np.dtype) else None
        shared = scopes.setdefault(str(dtype), scope(dtype))
        with contextlib.suppress(KeyError), shared as value:
            assert value is None
            assert is_now(expected)
            walk(children, expected, scopes)
            if raises:
                raise KeyError
        assert is_now(outer)


@given(trees)
def test_scopes_nest_and_unwind(tree):
    walk(tree, None, {})


@given(st.lists(trees, min_size=2, max_size=3))
def test_threads_share_scope_objects_but_not_scopes(forest):
    scopes = {}
    with scope(F64):
        in_threads(*(lambda tree=tree: walk(tree * 10, None, scopes) for tree in forest))
        assert is_now(F64)


def test_a_new_thread_starts_with_none():
    seen = []
    with scope(F16):
        thread = threading.Thread(target=lambda: seen.append(current_dtype()))
        thread.start()
        thread.join()
    assert seen == [None]


def test_tasks_copy_the_scope_and_do_not_leak_it():
    v = wrapper(1.0)

    async def read():
        return v.read_value().dtype

    async def holder(entered, done):
        with scope(F16):
            entered.set()
            await done.wait()
            return await asyncio.create_task(read())

    async def main():
        entered, done = asyncio.Event(), asyncio.Event()
        task = asyncio.create_task(holder(entered, done))
        await entered.wait()
        other = await read()
        done.set()
        return await task, other

    assert asyncio.run(main()) == (F16, F32)


def test_decorated_functions():
    class Model:
        @scope(F16)
        def method(self, depth):
            """Doc."""
            return self.method(depth - 1) if depth else current_dtype()

        @scope(BF16)
        @staticmethod
        def static():
            return current_dtype()

        @scope(BF16)
        async def coroutine(self):
            await asyncio.sleep(0)
            return current_dtype()

    assert (Model().method(3), Model().static(), asyncio.run(Model().coroutine())) == (
        F16,
        BF16,
        BF16,
    )
    assert (Model.method.__name__, Model.method.__doc__) == ("method", "Doc.")
    assert inspect.iscoroutinefunction(Model.coroutine)


def test_a_suspended_generator_keeps_its_scopes_to_itself():
    seen = []

    @scope(F16)
    def generator():
        try:
            seen.append((yield current_dtype()))
            with scope(BF16):
                yield current_dtype()
                yield current_dtype()
        except KeyError:
            yield current_dtype()
            return "done"
        finally:
            seen.append(current_dtype())

    body = generator()
    assert (next(body), current_dtype()) == (F16, None)
    with scope(F64):
        assert (body.send("sent"), current_dtype()) == (BF16, F64)
    assert (next(body), current_dtype()) == (BF16, None)
    assert body.throw(KeyError()) == F16
    with pytest.raises(StopIteration, match="done"):
        next(body)
    next(body := generator())
    body.close()
    assert seen == ["sent", F16, F16]


def test_async_generators():
    seen = []

    @scope(F16)
    async def generator():
        try:
            while True:
                await asyncio.sleep(0)
                yield current_dtype()
        finally:
            seen.append(current_dtype())

    async def main():
        async with contextlib.aclosing(generator()) as body:
            seen.extend([await anext(body), current_dtype()])

    asyncio.run(main())
    assert seen == [F16, None, F16]


def test_an_undecorated_generator_closes_only_its_own_scope():
    def generator():
        with scope(F16):
            yield

    next(body := generator())
    with scope(BF16):
        del body
        gc.collect()
        assert is_now(BF16)
    assert is_now(None)


@pytest.mark.parametrize(
    "misuse", [lambda: scope(lambda: 0), lambda: scope(F16)(dict), lambda: full_precision(False)]
)
def test_misused_decorators(misuse):
    with pytest.raises(TypeError, match="decorat"):
        misuse()


@given(scope_dtypes, st.booleans())
def test_full_precision(dtype, cast_back):
    v, ids = wrapper(1.001), np.arange(2)

    @full_precision(cast_back=cast_back)
    def function(nest, *, weight):
        assert is_now(None)
        assert_same(nest["x"][0], np.array([3], F32))
        assert weight is v
        return {"y": nest["x"][0] * weight, "ids": nest["ids"], "v": weight}

    with scope(dtype):
        result = function({"x": [as_array([3], F16)], "ids": ids}, weight=v)
        assert is_now(dtype)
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


def test_an_abandoned_coroutine_leaves_the_collectors_scope_alone():
    @scope(BF16)
    async def job():
        await asyncio.sleep(0)

    (abandoned := job()).send(None)
    assert is_now(None)
    with scope(F16):
        abandoned.close()
        assert is_now(F16)


def test_an_event_loop_closes_an_async_generator_once_and_in_its_scope():
    seen, kept = [], []

    @scope(BF16)
    async def generator():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            seen.append(current_dtype())

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda loop, error: seen.append(error))
        for _ in range(8):
            kept.append(generator())
            await anext(kept[-1])

    asyncio.run(main())
    assert seen == [BF16] * 8


def test_the_scope_reaches_through_another_decorator():
    def generator():
        yield current_dtype()

    async def coroutine():
        return current_dtype()

    async def async_generator():
        yield current_dtype()

    hidden = scope(BF16)(lambda function: function())

    async def main():
        return [
            *hidden(generator),
            await hidden(coroutine),
            *[x async for x in hidden(async_generator)],
        ]

    assert asyncio.run(main()) == [BF16] * 3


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
    with pytest.raises(ValueError, match="read-only"):
        full_precision(lambda w: w.fill(0))(Variable([1.0], dtype=F16))


def test_full_precision_coroutines():
    @full_precision
    async def third(x):
        return x / 3

    with scope(F16):
        assert_same(asyncio.run(third(as_array([1], F16))), np.float16([1 / 3]))


@given(scope_dtypes)
def test_only_a_narrow_scope_takes_wide_arrays_for_numbers(dtype):
    with scope(dtype):
        result = as_array([1], F16) + np.ones(1)
    assert result.dtype == (F16 if dtype is not None and dtype.itemsize < 4 else F64)
