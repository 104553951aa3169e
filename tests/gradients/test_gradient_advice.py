"""Each error of a gradient says what to do, and doing that gives the right gradient."""

import contextvars
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.special
import scipy.stats
import sklearn.preprocessing
from finite_differences import assert_slopes

import autocast
from autocast import Variable, custom_gradient, stop_gradient, value_and_grad

VALUES = np.array([[0.5, 1.0, 2.0], [1.5, 0.25, 3.0]])
PLAIN = np.array([1.0, -2.0])


@custom_gradient
def gammaln(x):
    return scipy.special.gammaln(x), lambda g: g * scipy.special.digamma(x)


def doubled(rule, result=lambda x: 2 * x):
    return custom_gradient(lambda x: (result(x), rule))


def filled(buffer, x):
    buffer[0] = x[1]
    return buffer


def added_in_place(total, x):
    total += x
    return total


def shuffled(x):
    with pytest.warns(UserWarning, match="shuffling"):
        np.random.default_rng(1).shuffle(x := np.vstack([x, 2 * x]))
    return x


def changed_later(x, take):
    batch = np.ones((10_000, 2))
    result = take(batch) @ x
    batch[0] = 2
    return result / 100


def stored(x, use):
    return use(Variable(np.zeros(x.shape)).assign(x)) * 1


def in_another_call(x, combine):
    other = Variable(1.0)
    return contextvars.Context().run(value_and_grad(lambda: combine(x, other), other))


def nested(x):
    other = Variable(2.0)
    return x * value_and_grad(lambda: other**2, other)()[1]


# What the message must say, a function that provokes it, and that function once it is mended.
ADVICE = [
    (r"Use the value itself", np.asarray, lambda x: x),
    (r"the @ operator", PLAIN.dot, lambda x: PLAIN @ x),
    (r"np\.stack", lambda x: np.mean([x, x]), lambda x: np.mean(np.stack([x, x]))),
    (
        r"np\.zeros_like",
        lambda x: filled(np.zeros((2, 3)), x),
        lambda x: filled(np.zeros_like(x), x),
    ),
    (
        r"NumPy's functions in place of math's",
        lambda x: math.exp(x[0, 0]),
        lambda x: np.exp(x[0, 0]),
    ),
    (r"x\.reshape\(-1\)", lambda x: x.flat[::2], lambda x: x.reshape(-1)[::2]),
    (r"Write a = a \+ x", lambda x: added_in_place(np.ones((2, 3)), x), lambda x: np.ones(3) + x),
    (
        r"make the array with np\.zeros_like",
        lambda x: added_in_place(np.zeros((2, 3)), x),
        lambda x: added_in_place(np.zeros_like(x), x),
    ),
    (
        r"Join it with np\.stack",
        lambda x: filled(x * 1, [0, [*x[1]]]),
        lambda x: filled(x * 1, [0, np.stack([*x[1]])]),
    ),
    (
        r"x\[None\]",
        lambda x: np.exp(x[0, 0], out=x.sum()),
        lambda x: np.exp(x[0, 0], out=x.sum()[None]),
    ),
    (r"x\[rng\.permutation", shuffled, lambda x: x[np.random.default_rng(3).permutation(len(x))]),
    (
        r"sinc has no derivative rule.*other NumPy functions",
        np.sinc,
        lambda x: np.sin(np.pi * x) / (np.pi * x),
    ),
    (
        r"average with these arguments.*other NumPy",
        lambda x: np.average(x, returned=True)[0],
        np.mean,
    ),
    (
        r"level of a quantile.*stop_gradient",
        lambda x: np.quantile(x, x[0, 0]),
        lambda x: np.quantile(x, stop_gradient(x[0, 0] * 0 + 0.5)),
    ),
    (r"full_matrices=False", np.linalg.svd, lambda x: np.linalg.svd(x, full_matrices=False).Vh),
    (
        r"hermitian=False",
        lambda x: np.linalg.pinv(x @ x.T, hermitian=True),
        lambda x: np.linalg.pinv(x @ x.T, hermitian=False),
    ),
    (r"no more columns than rows", np.linalg.qr, lambda x: np.linalg.qr(x.T).Q),
    (r"complex128.*plain real arrays", lambda x: abs(x + 1j), lambda x: np.hypot(x, 1)),
    (
        r"^scipy\.special\.softmax .*autocast\.nn has softmax",
        lambda x: scipy.special.softmax(x, -1),
        autocast.nn.softmax,
    ),
    (
        r"^scipy\.special\.log_softmax .*log_softmax",
        lambda x: scipy.special.log_softmax(x, -1),
        autocast.nn.log_softmax,
    ),
    (
        r"^scipy\.special\.logsumexp .*logsumexp",
        scipy.special.logsumexp,
        autocast.nn.logsumexp,
    ),
    (r"^scipy\.special\.gammaln .*custom_gradient", scipy.special.gammaln, gammaln),
    (
        r"use a copy of it",
        lambda x: changed_later(x, np.asarray),
        lambda x: changed_later(x, np.copy),
    ),
    (
        r"reading it back.*Use the value itself",
        lambda x: stored(x, lambda v: v),
        lambda x: stored(x, lambda v: x),
    ),
    (
        r"Mixing.*Compute both in one",
        lambda x: in_another_call(x, lambda x, v: x.sum() * v),
        lambda x: x.sum() * Variable(1.0),
    ),
    (
        r"Returning.*Compute it in this one",
        lambda x: in_another_call(x, lambda x, v: x.sum()),
        np.sum,
    ),
    (r"Take it before, and pass it in", nested, lambda x: x * 4.0),
    (r"return both", custom_gradient(lambda x: 2 * x), doubled(lambda g: 2 * g)),
    (r"a gradient, or None, for each", doubled(lambda g: (g, g)), doubled(lambda g: (2 * g,))),
    (
        r"np\.asarray\(result, float\)",
        doubled(lambda g: 2 * g, lambda x: memoryview(2 * x)),
        doubled(lambda g: 2 * g, lambda x: np.asarray(memoryview(2 * x), float)),
    ),
    (
        r"sum over the axes that were broadcast",
        doubled(lambda g: g, lambda x: x + np.zeros((4, 1, 1))),
        doubled(lambda g: g.sum(0), lambda x: x + np.zeros((4, 1, 1))),
    ),
    (
        r"in the form of its argument",
        lambda x: doubled(lambda g: {"b": g}, lambda x: x["a"])({"a": x}),
        lambda x: doubled(lambda g: {"a": g}, lambda x: x["a"])({"a": x}),
    ),
    (
        r"pass that as a positional argument",
        lambda x: custom_gradient(lambda y: (2 * y, lambda g: 2 * g))(y=x),
        lambda x: custom_gradient(lambda y: (2 * y, lambda g: 2 * g))(x),
    ),
]


def loss_of(function, x):
    return np.sum(np.sin(function(x)))


def gradient_of(function):
    v = Variable(VALUES)
    return np.asarray(value_and_grad(lambda: loss_of(function, v * 1), v)()[1])


@pytest.mark.parametrize(("message", "wrong", "mended"), ADVICE, ids=[row[0] for row in ADVICE])
def test_advice_about_the_function(message, wrong, mended):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        gradient_of(wrong)
    gradient = gradient_of(mended)
    assert gradient.any()
    assert_slopes(lambda arrays: loss_of(mended, arrays[0]), [VALUES], [gradient])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("scipy.special.softmax", scipy.special.softmax),
        ("scipy.linalg.norm", scipy.linalg.norm),
        ("scipy.linalg.pinv", scipy.linalg.pinv),
        ("scipy.ndimage.gaussian_filter", lambda x: scipy.ndimage.gaussian_filter(x, 1)),
        ("scipy.stats.entropy", scipy.stats.entropy),
        ("scipy.stats", scipy.stats.norm.pdf),
        ("sklearn.preprocessing.normalize", sklearn.preprocessing.normalize),
    ],
)
@pytest.mark.parametrize("prepare", [lambda v: v, lambda v: v * 1])
def test_an_error_in_a_library_names_the_call_that_the_user_made(name, function, prepare):
    v = Variable(VALUES)
    with pytest.raises(TypeError, match=rf"^{name} works on plain arrays.*stop_gradient") as error:
        value_and_grad(lambda: function(prepare(v)).sum(), v)()
    assert "np.asarray" not in str(error.value)
    gradient = value_and_grad(lambda: v.sum() * function(stop_gradient(prepare(v))).sum(), v)()[1]
    np.testing.assert_allclose(gradient, function(VALUES).sum())


def test_advice_about_the_call():
    v = Variable(VALUES)
    made = autocast.as_variables({"w": VALUES})
    for message, wrong, mended in [
        ("its sum or its mean", (lambda: v * 1, v), (v.sum, v)),
        ("pass has_aux=True", (lambda: (v.sum(), 0), v), (lambda: (v.sum(), 0), v, True)),
        ("return the loss, as a float", (lambda: None, v), (v.sum, v)),
        ("leave has_aux out", (v.sum, v, True), (v.sum, v)),
        ("pass it uncalled", (v.sum(), v), (v.sum, v)),
        ("pass the variable itself", (v.T.sum, v.T), (v.T.sum, v)),
        ("autocast.as_variables", (v.sum, {"w": VALUES}), (made["w"].sum, made)),
    ]:

        def call(fn, variables, has_aux=False):
            return value_and_grad(fn, variables, has_aux=has_aux)()[1]

        with pytest.raises((TypeError, ValueError), match=message):
            call(*wrong)
        gradient = call(*mended)
        assert (gradient["w"] if isinstance(gradient, dict) else gradient).tolist() == [[1] * 3] * 2
