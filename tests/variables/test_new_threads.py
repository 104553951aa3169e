"""A new thread is in no scope, even on a Python whose threads inherit their starter's context."""

import re

from support import ROOT, run_python

_PREAMBLE = """
import asyncio, contextvars, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import autocast
from autocast import current_dtype, enable_auto_cast_variables as scope
from autocast.distribute import MirroredStrategy, get_strategy

def in_thread(job, **options):
    results = []
    thread = threading.Thread(target=lambda: results.append(job()), **options)
    thread.start()
    thread.join()
    return results.pop()
"""


def run_inheriting(code):
    """Python 3.14 obeys the variable. Older ones show that the results are those of any build."""
    run_python(f"exec({_PREAMBLE!r})\nif True:{code}", PYTHON_THREAD_INHERIT_CONTEXT="1")


def test_a_pools_thread_keeps_nothing_of_the_place_where_it_started():
    run_inheriting(
        """
        from autocast.train import summary

        w = autocast.as_variables(np.ones(2))

        def state():
            names = [x.name for x in contextvars.copy_context() if x.name.startswith("autocast")]
            kinds = type(w * 2), type(autocast.Variable(1.0))
            return names, kinds, current_dtype(), get_strategy(), np.geterr(), np.geterrcall()

        def within(context):
            def place(start):
                with context:
                    start()
            return place

        def gradient(start):
            autocast.value_and_grad(lambda: (start(), w.sum())[1], w)()

        def backward_pass(start):
            @autocast.custom_gradient
            def same(x):
                return x + 0, lambda gradient: (start(), gradient)[1]
            autocast.value_and_grad(lambda: same(w).sum(), w)()

        def layer(start):
            class Starter(autocast.layers.Layer):
                def call(self, x):
                    start()
                    return x
            Starter(dtype="mixed_float16")(np.ones((1, 2)), training=True)

        expected = in_thread(state)
        for place in [
            within(scope("bfloat16")),
            within(MirroredStrategy(2).scope()),
            within(summary.record_if(False)),
            lambda start: MirroredStrategy(1).run(start),
            gradient,
            lambda start: autocast.audit(lambda: (start(), w * 2)[1]),
            backward_pass,
            layer,
        ]:
            seen = []
            with ThreadPoolExecutor(1) as pool:
                place(lambda: seen.append(pool.submit(state).result()))
                assert seen
                seen.append(pool.submit(state).result())
            if place is gradient:  # which follows that one task, and no later one
                assert sorted(seen.pop(0)[0]) == ["autocast_journal", "autocast_tracer"]
            assert seen == [expected] * len(seen), (place, seen)
        """
    )


def test_a_context_that_is_asked_for_has_the_scope():
    run_inheriting(
        """
        async def dtype():
            return current_dtype()

        async def main():
            with scope("float16"):
                # The first call starts the pool's thread, in the very scope that it is to have.
                assert await asyncio.to_thread(current_dtype) == "float16"
                assert await asyncio.create_task(dtype()) == "float16"
                assert await asyncio.get_running_loop().run_in_executor(None, current_dtype) is None

        asyncio.run(main())
        with scope("float16"):
            context = contextvars.copy_context()
            assert in_thread(lambda: context.run(current_dtype)) == "float16"
            assert in_thread(lambda: contextvars.copy_context().run(current_dtype)) is None
            assert in_thread(lambda: asyncio.run(dtype())) is None
            if sys.version_info >= (3, 14):
                assert in_thread(current_dtype, context=context) == "float16"
            seen = []
            step = lambda: seen.append((current_dtype(), in_thread(current_dtype)))
            MirroredStrategy(2).run(step)
            assert seen == [("float16", None)] * 2
        """
    )


def test_other_context_variables_are_inherited_as_python_says():
    run_inheriting(
        """
        inherits = sys.version_info >= (3, 14)
        own = contextvars.ContextVar("autocast_of_the_user", default=False)
        own.set(True)
        with scope("float16"):
            assert in_thread(own.get) == inherits
        with np.errstate(over="raise"):
            assert (in_thread(np.geterr)["over"] == "raise") == inherits
        """
    )


def test_every_context_variable_comes_from_the_factory():
    sources = (ROOT / "autocast").rglob("*.py")
    makers = [x.name for x in sources if re.search(r"ContextVar(\[.*\])?\(", x.read_text("utf-8"))]
    assert makers == ["_context.py"]
