"""An audit leaves things as it found them, however many runs it makes."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, in_threads, seeds, wrapper

import autocast
from autocast import audit, cast, layers, train, value_and_grad

X = np.array([[1.0, 2, 300, 400], [-5, 0.5, 3, 1]])


@pytest.mark.parametrize("raises", [False, True])
def test_an_audit_leaves_things_as_they_were(raises):
    stack = [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5)]
    model = train.Sequential([layers.InputLayer((4,)), *stack])
    model.compile("adam", "mse")
    named, passed, drawn = np.random.default_rng(0), np.random.default_rng(1), []

    def step(rng):
        drawn.append((np.random.rand(), random.random(), named.random(), rng.random()))  # noqa: NPY002
        model.fit(X / 100, X[:, :3] / 100, verbose=0)
        if raises and autocast.current_dtype() == F16:
            raise KeyError
        return model(X / 100, training=True)

    def state():
        variables = [*model.weights, stack[2]._random.state]
        return [v.numpy().tolist() for v in variables], model.optimizer.iterations, np.geterr()

    with np.errstate(all="raise", under="ignore", call=print):
        before = state()
        if raises:
            with pytest.raises(KeyError):
                audit(step, passed)
        else:
            assert audit(step, passed).relative_error < 0.1  # the masks were the same
        assert (state(), np.geterrcall()) == (before, print)
    runs = max(len(drawn), 2)  # Trying advice takes more than the first two.
    assert drawn == [(np.random.rand(), random.random(), named.random(), passed.random())] * runs  # noqa: NPY002


def test_other_threads_are_not_audited():
    def other():
        with np.errstate(over="raise"):
            for _ in range(200):
                with pytest.raises(FloatingPointError):
                    cast(X, F16) * 1000

    report, _ = in_threads(lambda: audit(lambda x: [x + i for i in range(200)], X), other)
    assert report.findings == []


NOISE = np.random.default_rng(0)


def noisy(x):
    return sum(x * NOISE.random() for _ in range(2))


def test_a_generator_that_a_helper_names_is_put_back():
    w, before = wrapper(1.0), NOISE.bit_generator.state
    assert audit(value_and_grad(lambda: noisy(w), w)).relative_error < 1e-3
    assert NOISE.bit_generator.state == before


def test_a_layer_built_in_an_audit_has_weights_of_its_own():
    first, second = layers.Dense(4), layers.Dense(4)
    audit(first, X)
    second(X)
    assert (first.kernel.numpy() != second.kernel.numpy()).all()


class Model:
    def __init__(self, seed):
        self.params = {"w": wrapper([1.0, 2.0]), "steps": [autocast.Variable(0)]}
        self.rng, self.seen = np.random.default_rng(seed), []

    def state(self):
        w, steps = self.params["w"], self.params["steps"][0]
        return id(w), w.numpy().tolist(), int(steps), self.rng.bit_generator.state

    @staticmethod
    def spread(x):
        return np.mean(x * x) - np.mean(x) ** 2

    def step(self, x, changes, raises_at):
        self.seen.append(self.state())
        for change in changes:
            change(self)
        if len(self.seen) == raises_at:
            raise KeyError
        return self.spread(x)


CHANGES = [
    lambda model: model.params["w"].__iadd__(1),
    lambda model: model.params["steps"][0].assign_add(1),
    lambda model: model.params.update(w=model.params["w"] * 2),
    lambda model: model.params.update(steps=[autocast.Variable(7)]),
    lambda model: model.rng.random(),
]


@given(seeds, st.permutations(CHANGES), st.integers(0, 5), st.integers(3, 12))
def test_every_run_starts_from_the_same_model(seed, changes, count, raises_at):
    model, methods = Model(seed), dict(vars(Model))
    before, changes = model.state(), sorted(changes[:count], key=CHANGES.index)
    report = audit(model.step, 100 + np.arange(8) / 2, changes, raises_at, dtype=BF16)
    assert report.findings[0].kind == "rounding" and 2 < len(model.seen) <= 18
    assert [*model.seen, model.state()] == [before] * (len(model.seen) + 1)
    assert dict(vars(Model)) == methods


def test_another_thread_never_meets_a_trial():
    def elsewhere():
        dtypes.add(square(cast(np.ones(1), F16)).dtype.name)

    def square(x):
        return x * x

    def fn(x):
        in_threads(elsewhere)
        return square(x)

    dtypes = set()
    assert "full_precision(cast_back=False) on square" in str(audit(fn, X))
    assert dtypes == {"float16"}


def test_each_run_gets_its_own_copy_of_an_argument_that_is_not_cast():
    def advance(x, places):
        places += 1
        return x[0, places]

    places = np.array([0, 1])
    assert (audit(advance, X, places).relative_error, places.tolist()) == (0, [0, 1])
