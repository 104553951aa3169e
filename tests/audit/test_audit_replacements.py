"""An audit reports a variable that is replaced by a narrow array, and puts it back."""

import collections
import contextlib
import dataclasses
import functools
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marking import found, marks
from support import F16, seeds, wrapper

import autocast
from autocast import audit

X = np.ones(2)
GLOBAL = wrapper([1.0, 2.0], name="w")


def step(p, x):
    y = x * p["w"]
    p["w"] = p["w"] - 0.5 * y  # master
    p["w"] = np.clip(p["w"], -1, 1)
    return p["w"] * 2


def in_a_loop(p, x):
    for _ in range(3):
        decayed = p["w"] * 0.9
        p["w"] = decayed - 0.5 * x  # master
    return x + 1


def at_the_end(p, x):
    y = x * p["w"]
    p["w"] = y * 2  # master


def removed_first(p, x):
    p["w"] = p.pop("w") - x  # master


@pytest.mark.parametrize("function", [step, in_a_loop, at_the_end, removed_first])
@pytest.mark.parametrize("extra", [1, np.ones(1)])  # with an array in it, fn gets a copy of `p`
def test_the_line_is_named(function, extra):
    w = wrapper([1.0, 2.0], name="w")
    p = {"w": w, "extra": extra}
    report = audit(function, p, X)
    assert found(report) == marks(function)
    (finding,) = report.findings
    assert (finding.filename, finding.count, "-=" in finding.advice) == (__file__, 2, True)
    assert p["w"] is w and list(p) == ["w", "extra"]


def test_the_advice_works():
    def mended(p, x):
        p["w"] -= 0.5 * (x * p["w"])
        p["w"].assign_sub(0.5 * x)

    p = {"w": wrapper([1.0, 2.0])}
    assert (audit(mended, p, X).findings, p["w"].tolist()) == ([], [1, 2])


def test_a_variable_that_fn_puts_back_is_no_finding():
    def borrow(x):
        kept, p["w"] = p["w"], p["w"] + x
        y, p["w"] = p["w"] * 2, kept
        return y

    p = {"w": wrapper([1.0, 2.0])}
    assert audit(borrow, X).findings == []


@dataclasses.dataclass(slots=True)
class Model:
    w: object

    def update(self, x):
        self.w = self.w - x  # master

    def rebuild(self, x):
        self.w = {name: w - x for name, w in self.w.items()}  # master


def test_self_a_closure_and_a_global():
    def by_closure(x):
        nonlocal w
        w = w - x  # master

    def by_global(x):
        global GLOBAL
        GLOBAL = GLOBAL - x  # master

    w = original = GLOBAL
    flat, nested = Model(w), Model(params := {"w": w})
    for function in (by_closure, by_global, flat.update, nested.rebuild):
        assert found(audit(function, X)) == marks(function)
        assert found(audit(functools.partial(function, autocast.cast(X, F16)))) == marks(function)
    assert w is GLOBAL is flat.w is params["w"] is original and nested.w is params


def test_a_layers_weight():
    def update(x):
        layer.kernel = layer.kernel - x  # master

    layer = autocast.layers.Dense(2, dtype="mixed_float16")
    layer(np.ones((1, 2)))
    kernel = layer.kernel
    assert found(audit(update, X)) == marks(update)
    assert layer.kernel is kernel


def contents(x):
    """The oracle: the structure of a model, with the identity of all that is in it."""
    if isinstance(x, types.SimpleNamespace):
        return id(x), sorted((k, contents(v)) for k, v in vars(x).items())
    if isinstance(x, dict):
        return id(x), [(k, contents(v)) for k, v in x.items()]
    return id(x), [*map(contents, x)] if isinstance(x, list | tuple | collections.deque) else ()


models = st.recursive(
    st.builds(wrapper, st.just([1.0, 2.0])),
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).flatmap(
            lambda items: st.sampled_from([items, tuple(items), collections.deque(items)])
        ),
        st.fixed_dictionaries({"a": inner, "b": inner}),
        st.builds(types.SimpleNamespace, a=inner, b=inner),
    ),
    max_leaves=8,
)


@given(
    models,
    seeds,
    st.sampled_from([None, "float32", "float16"]),
)
def test_the_model_is_as_it_was(inner, seed, raises_in):
    def change(x):
        x = vars(x) if isinstance(x, types.SimpleNamespace) else x
        if isinstance(x, autocast.Variable):
            x += 1
            return
        for key in list(x) if isinstance(x, dict) else range(len(x))[::-1]:
            change(old := x[key])
            if not isinstance(x, tuple) and (choice := rng.random()) < 0.6:
                if choice < 0.2:
                    del x[key]
                else:
                    x[key] = old * 2 if isinstance(old, autocast.Variable) else None

    def fn():
        seen.append(repr(contents(model)))
        change(model)
        if autocast.current_dtype().name == raises_in:
            raise KeyError

    model, seen, rng = [inner], [], np.random.default_rng(seed)
    before = contents(model)
    with pytest.raises(KeyError) if raises_in else contextlib.nullcontext():
        audit(fn)
    assert contents(model) == before
    assert set(seen) == {repr(before)}


def test_an_error_carries_the_finding():
    def failing(x):
        p["w"] = p["w"] - x
        if x.dtype == F16:  # An `assert` would lead the audit into pytest.
            raise AssertionError

    p = {"w": wrapper([1.0, 2.0])}
    with pytest.raises(AssertionError) as caught:
        audit(failing, X)
    assert "master" in caught.value.__notes__[0]


def test_a_generator_is_found_however_far_it_is():
    rng = np.random.default_rng(0)
    before, chain = rng.bit_generator.state, Model(rng)
    for _ in range(25_000):
        chain = Model(chain)

    def draw(x):
        while isinstance(x, Model):
            x = x.w
        return x.random()

    assert audit(draw, chain).relative_error == 0
    assert rng.bit_generator.state == before


def test_a_wide_array_in_a_variables_place_is_no_finding():
    w = wrapper([1.0, 2.0])
    p = {"w": w}
    assert audit(lambda: p.update(w=p["w"] - np.float32([0.5, 0.5]))).findings == []
    assert p["w"] is w
