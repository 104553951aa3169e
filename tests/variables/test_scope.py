"""The scope belongs to a thread or task, nests, and unwinds."""

import asyncio
import contextlib
import contextvars
import gc
import inspect
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    COPIERS,
    F16,
    F32,
    F64,
    as_array,
    in_threads,
    scope,
    scope_dtypes,
    wrapper,
)

from autocast import current_dtype, full_precision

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


@given(scope_dtypes)
def test_only_a_narrow_scope_keeps_float64_out(dtype):
    with scope(dtype):
        result = as_array([1], F16) + np.ones(1)
    assert result.dtype == (F32 if dtype is not None and dtype.itemsize < 4 else F64)


def test_a_scope_works_in_an_exit_stack_and_by_hand():
    half = scope(F16)
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        stack.enter_context(half)
        half.__enter__()
        half.__exit__(None, None, None)
        assert is_now(F16)
        raise KeyError
    assert is_now(None)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_scope_can_be_copied(copier):
    with copier(scope(BF16)):
        assert is_now(BF16)


def test_a_generator_that_is_closed_in_another_thread_leaves_its_scopes_alone():
    def generator():
        with scope(F16):
            yield

    def close(outer):
        contextvars.Context().run(next, body := generator())
        with outer:
            body.close()
            return current_dtype()

    outers = [scope(BF16), contextlib.nullcontext()]
    assert [contextvars.Context().run(close, outer) for outer in outers] == [BF16, None]


def test_a_generator_cleans_up_in_its_scope_when_the_wrapper_raises():
    seen = []

    @scope(F16)
    @full_precision
    def generator(x, y):
        try:
            x += 1  # Since `y` overlaps, the wrapper refuses this at the yield.
            yield
        finally:
            seen.append(current_dtype())

    x = as_array([1, 2], F16)
    with pytest.raises(ValueError, match="overlaps") as caught:
        next(generator(x, x[::-1]))
    assert seen == [None] and caught.traceback
