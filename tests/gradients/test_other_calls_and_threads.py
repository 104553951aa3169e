"""What another thread or an earlier call has computed from a variable never lessens a gradient."""

import asyncio
import gc
import math
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
import scipy.special
from support import BF16, F32, assert_same, scope, wrapper

import autocast
from autocast import Variable, custom_gradient, layers, stop_gradient, value_and_grad
from autocast._context import TRACER

X = np.array([[1, 2], [0.5, -1]], F32)


def gradient(fn, variables):
    return value_and_grad(fn, variables)()[1]


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # Its thread is older than any gradient.
        yield pool


@pytest.fixture(scope="module")
def older_pool():
    with ThreadPool(2) as pool:
        yield pool


def in_a_thread(task):
    outcomes = []

    def run():
        try:
            outcomes.append(task())
        except TypeError as error:
            outcomes.append(error)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    if isinstance(outcomes[0], TypeError):
        raise outcomes[0]
    return outcomes[0]


def in_a_new_pool(task):
    with ThreadPoolExecutor() as pool:
        return next(pool.map(lambda _: task(), [0]))


async def in_a_loop(task):
    return await asyncio.get_running_loop().run_in_executor(None, task)


HANDOVERS = {
    "submit": lambda task, pool, _: pool.submit(task).result(),
    "a new pool": lambda task, *_: in_a_new_pool(task),
    "a thread": lambda task, *_: in_a_thread(task),
    "a thread's thread": lambda task, pool, _: pool.submit(in_a_thread, task).result(),
    "asyncio": lambda task, *_: asyncio.run(in_a_loop(task)),
    "apply": lambda task, _, pool: pool.apply(task),
    "map": lambda task, _, pool: pool.map(func=lambda _: task(), iterable=[0])[0],
    "imap": lambda task, _, pool: next(pool.imap(lambda _: task(), [0])),
    "starmap": lambda task, _, pool: pool.starmap_async(task, [()]).get()[0],
}
TASKS = [
    lambda w: w * 2,
    lambda w: np.tanh(X @ w).sum(),
    lambda w: w[1] * w.numpy(),
    scope(BF16)(lambda w: layers.activations.softmax(X @ w)[0]),
]


@pytest.mark.parametrize("handover", HANDOVERS)
@pytest.mark.parametrize("task", TASKS)
def test_a_gradient_follows_work_into_other_threads(task, handover, pool, older_pool):
    w = wrapper([0.5, 0.25])
    hand = HANDOVERS[handover]
    expected = gradient(lambda: np.sum(w + task(w)), w)
    assert (expected != 1).all()
    for _ in range(2):
        found = gradient(lambda: np.sum(w + hand(lambda: task(w), pool, older_pool)), w)
        assert_same(found, expected)
    assert type(hand(lambda: w * 2, pool, older_pool)) is np.ndarray


def test_many_threads_add_to_one_gradient():
    w = Variable(1.0)
    with ThreadPoolExecutor(4) as pool:
        assert gradient(lambda: sum(pool.map(lambda i: w * i, range(200))), w) == 19900


USES = [
    lambda w: float((w * 2).sum()),
    lambda w: np.asarray(w * 2),
    lambda w: X.dot(w),
    lambda w: w.numpy().tolist(),
    lambda w: pickle.loads(pickle.dumps(w * 2)),
    lambda w: gradient(lambda: (w * w).sum(), w),
    lambda w: np.testing.assert_array_equal(w, [1, 2]) or 0,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("handover", ["submit", "a thread"])
def test_a_thread_may_use_a_variable_for_other_ends(use, handover, pool):
    w, seen = wrapper([1.0, 2.0]), []
    hand = HANDOVERS[handover]
    assert gradient(lambda: seen.append(hand(lambda: use(w), pool, 0)) or w @ w, w).tolist() == [
        2,
        4,
    ]
    np.testing.assert_array_equal(seen[0], use(w))


def test_a_thread_that_was_given_no_work_gets_plain_arrays(pool):
    w, meeting = wrapper([1.0, 2.0]), threading.Barrier(2, timeout=60)

    def serve():
        meeting.wait()
        result = w * 2
        meeting.wait()
        return result

    served = pool.submit(serve)
    gradient(lambda: (meeting.wait(), meeting.wait(), w.sum())[-1], w)
    assert type(served.result()) is np.ndarray


def test_a_thread_that_outlives_the_gradient_is_free_of_it():
    w, ended, seen = Variable(1.0), threading.Event(), []
    other, alive = Variable(2.0), weakref.ref(w)
    thread = threading.Thread(
        target=lambda: ended.wait(60) and seen.extend([type(other * 1), TRACER.get()])
    )
    gradient(lambda w=w: thread.start() or w * 1, w)
    del w
    gc.collect()
    is_freed = alive() is None
    ended.set()
    thread.join()
    assert (is_freed, seen) == (True, [np.float32, None])


def test_what_a_task_computes_from_a_converted_value_takes_no_gradient(pool):
    w = Variable([1.0, 2.0])
    for task in (lambda: X.dot(w), lambda: np.mean([w, w]) * w):
        with pytest.raises(TypeError, match=r"in a thread's task.*@ for plain\.dot"):
            gradient(lambda task=task: np.sum(w + pool.submit(task).result()), w)
    assert gradient(lambda: np.sum(w + pool.submit(lambda: X @ w).result()), w).tolist() == [2.5, 2]
    constant = lambda: X.dot(stop_gradient(w))  # noqa: E731
    assert gradient(lambda: np.sum(w + pool.submit(constant).result()), w).tolist() == [1, 1]


@pytest.mark.parametrize(
    "convert", [float, math.exp, lambda x: x.item(), lambda x: x[None].tolist()[0]]
)
def test_a_number_that_a_task_takes_from_a_traced_value_takes_no_gradient(convert, pool):
    w = Variable(1.0)
    with pytest.raises(TypeError, match=r"or a number, in a thread's task.*the value itself"):
        gradient(lambda: w + pool.submit(lambda: convert(w * 2)).result(), w)
    assert gradient(lambda: w + pool.submit(lambda: w * 2).result(), w) == 3
    constant = lambda: convert(stop_gradient(w * 2))  # noqa: E731
    assert gradient(lambda: w + pool.submit(constant).result(), w) == 1


def test_a_thread_cannot_lose_a_gradient_in_a_buffer_or_a_library():
    w, buffer = Variable([1.0, 2.0]), np.zeros((1, 2))

    def fill():
        buffer[0] = w * 2

    for task in (fill, lambda: np.add(buffer, w, out=buffer), lambda: scipy.special.softmax(w)):
        with pytest.raises(TypeError, match="would drop the gradient"):
            gradient(lambda task=task: in_a_thread(task) or w.sum(), w)


# Values of earlier calls


def kept_from(compute, variables):
    kept = []
    gradient(lambda: kept.append(compute()) or 0.0, variables)
    return kept[0]


def into_a_buffer(kept, w):
    buffer = np.zeros_like(w * 1)
    buffer[:] = kept
    return buffer


MEETINGS = [
    lambda kept, w: w + kept,
    lambda kept, w: kept,
    lambda kept, w: w + np.tanh(kept[::-1] * 2),
    lambda kept, w: w + layers.activations.relu(kept),
    lambda kept, w: w + layers.activations.softmax(kept),
    lambda kept, w: w + custom_gradient(lambda x: (x, lambda g: g))(kept),
    lambda kept, w: w + autocast.cast(kept, "float32"),
    lambda kept, w: w + kept * np.ones(2, F32),
    lambda kept, w: w + in_a_thread(lambda: kept * 2),
    into_a_buffer,
]


@pytest.mark.parametrize("meet", MEETINGS)
@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_a_gradient_cannot_pass_through_a_value_of_an_earlier_call(meet, dtype):
    w = wrapper([1.0, 2.0], name="w")
    with scope(dtype):
        kept = kept_from(lambda: w * 2, w)
        for _ in range(2):
            with pytest.raises(TypeError, match=r"earlier gradient call computed from 'w'"):
                gradient(lambda: meet(kept, w).sum(), w)
        gradient(lambda: meet(stop_gradient(kept), w).sum(), w)


def test_the_loss_cannot_be_that_of_an_earlier_call():
    w = Variable(1.0)
    loss = kept_from(lambda: w * 2, w)
    with pytest.raises(TypeError, match="Compute it again"):
        gradient(lambda: loss, w)


def test_a_kept_value_is_a_constant_to_other_variables_and_outside_gradients():
    a, b = Variable([2.0]), Variable([5.0])
    of_a, of_b, of_both = kept_from(lambda: (a * 3, b * 1, a * b), [a, b])
    assert (np.asarray(of_a).tolist(), float(of_a[0]), of_a.tolist()) == ([6], 6, [6])
    assert type(pickle.loads(pickle.dumps(of_a))) is np.ndarray
    assert gradient(lambda: (of_a * b).sum(), b) == [6]
    assert gradient(lambda: (of_both * 0.9, (of_both > 1) * a)[1].sum(), a) == [1]
    with pytest.raises(TypeError, match="earlier gradient call"):
        gradient(lambda: (of_both * b).sum(), b)
    autocast.train.SGD(1).minimize(lambda: (of_b * a).sum(), lambda: [a])  # which watches all
    assert a.numpy() == [-3]
