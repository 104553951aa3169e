"""Layers hold no lock, memory or time beyond their need."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import F32, run_python

import autocast
from autocast import layers, train
from autocast.layers import Dense, Layer

X = np.ones((1, 2), F32)


def test_a_child_that_is_forked_during_a_build_can_build_that_layer_and_others():
    run_python("""
        import os, signal, threading, warnings
        import numpy as np
        from autocast import layers

        parent, started, forked = os.getpid(), threading.Event(), threading.Event()

        class Slow(layers.Dense):
            def build(self, input_shape):
                super().build(input_shape)
                if os.getpid() == parent:
                    started.set()
                    forked.wait()

        slow, x = Slow(2), np.ones((1, 3))
        (thread := threading.Thread(target=slow, args=[x])).start()
        started.wait()
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            signal.alarm(60)
            slow(x), layers.Dense(2)(x)
            os._exit(len(slow.weights))
        forked.set()
        thread.join()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(slow.weights) == 2
    """)


def test_a_build_may_wait_for_threads_that_make_weights():
    class Parallel(Layer):
        def build(self, input_shape):
            self.dense = Dense(2)
            pool.submit(self.dense.build, input_shape).result(30)
            pool.submit(self.add_weight, "gain").result(30)

    with ThreadPoolExecutor(1) as pool:
        (layer := Parallel())(X)
    assert len(layer.weights) == 3


def use_in_a_thread(model):
    (thread := threading.Thread(target=model, args=[X])).start()
    thread.join()


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(X),
        lambda model: model.compile("adam", "mse") or model.fit(X, X, verbose=0),
        lambda model: model.build(X.shape) or model.summary(print_fn=len),
        lambda model: autocast.audit(model, X),
        use_in_a_thread,
    ],
)
def test_nothing_keeps_what_a_dropped_model_used(use):
    refs = []

    def make_and_use():
        captured = np.ones(2, F32)

        class Local(Layer):
            def build(self, input_shape):
                super().build(input_shape)
                self.w = self.add_weight("w", (2,), regularizer="l2")

            def call(self, x):
                y = layers.activations.sigmoid(x * self.w * captured)
                self.add_loss(lambda: np.sum(self.w) + np.sum(y))
                refs.extend(map(weakref.ref, (Local, self, self.w, y, captured)))
                return y

        use(train.Sequential([layers.Masking(), Local(dtype="mixed_bfloat16"), Dense(2)]))

    make_and_use()
    for _ in range(3):  # What a weak table holds for an object is freed in the pass after it.
        gc.collect()
    assert refs and [ref() for ref in refs] == [None] * len(refs)


def calls_in(work):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


class Around(Layer):
    def __init__(self, inner):
        super().__init__(dtype="mixed_bfloat16")
        self.inner, self.gain = inner, self.add_weight(regularizer="l2")

    def call(self, x):
        return self.inner(x)


def nested(count):
    layer = layers.LayerNormalization()
    for _ in range(count):
        layer = Around(layer)
    return layer


def deep(count, make=lambda: Dense(2, activity_regularizer="l2")):
    parts = [make() for _ in range(count)]
    return train.Sequential([layers.InputLayer((2,)), *parts, layers.LayerNormalization()])


def adding(count, shape):
    model = train.Sequential([layers.InputLayer(shape)])
    return lambda: [model.add(Dense(2)) for _ in range(count)]


def adding_weights(count):
    layer = Layer()
    return lambda: [layer.add_weight() for _ in range(count)]


def using(make, use):
    return lambda count: (lambda made: lambda: use(made))(make(count))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda count: adding(count, (2,)),
        lambda count: adding(count, (None, 2)),
        lambda count: adding_weights(10 * count),
        using(deep, lambda model: (model(X), model(X), model.losses)),
        using(deep, lambda model: model.summary(print_fn=len)),
        using(lambda n: deep(n, lambda: layers.Flatten(dtype="bf16")), lambda model: model(X)),
        using(nested, lambda layer: (layer(X), layer(X))),
        using(nested, lambda layer: (layer.weights, layer.losses)),
    ],
)
def test_ten_times_the_layers_are_ten_times_the_work(prepare):
    calls_in(prepare(1))
    assert calls_in(prepare(120)) < 11 * calls_in(prepare(12))


def test_an_added_layer_is_built_as_a_run_of_the_whole_model_would_build_it():
    def parts():
        return [
            layers.Embedding(5, 3, mask_zero=True),
            layers.Lambda(lambda x, mask: x * mask[..., None]),
            layers.Conv1D(2, 300),  # which is longer than the first lengths that are tried
            layers.LSTM(4, return_state=True),
            layers.Concatenate(),
            Dense(1),
        ]

    model = train.Sequential([layers.InputLayer((None,), dtype="int32")])
    for layer in parts():
        model.add(layer)
    with pytest.raises(ValueError, match="expects inputs of shape"):
        model.add(layers.Conv2D(1, 1))
    model.add(Dense(3))
    assert [w.shape for w in model.weights[-4:]] == [(12, 1), (1,), (1, 3), (3,)]
    assert (len(model.layers), model.output_shape) == (7, (None, 3))
