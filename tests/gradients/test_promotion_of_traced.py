"""A traced value is promoted and rounded as its Array is, and has the gradient to match."""

import copy
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, F32, F64, as_array, assert_same, scope, seeds, wrapper

import autocast
from autocast import Variable, custom_gradient, stop_gradient, value_and_grad

dtypes = st.sampled_from([F16, BF16])


def traced(function, values, dtype):
    """Return ``function(h)`` and the gradient of its sum, for a traced activation `h`."""
    v = Variable(as_array(values, dtype))

    def loss():
        result = function(v * 1)
        return np.sum(result, dtype=F32), result

    (_, result), gradient = value_and_grad(loss, v, has_aux=True)()
    return result, np.asarray(gradient)


OTHERS = [
    *(3, 0.3, [0.3, 0.7], np.sqrt(64), np.float32(0.3), np.array(0.3)),
    *(np.float32([0.3, 0.7]), np.array([0.3, 0.7]), np.array([1001, 50257]), np.ones(2, bool)),
    *(as_array([0.3, 0.7], F16), as_array([0.3, 0.7], BF16), as_array([0.3], BF16)[0]),
]
USES = [
    *(operator.add, operator.truediv, np.maximum, np.multiply.outer, np.append),
    lambda h, x: x * h,
    lambda h, x: h[0] * x,
    lambda h, x: np.dot(x, h),
    lambda h, x: np.where([True, False], h, x),
    lambda h, x: operator.iadd(h, x),
    lambda h, x: operator.iadd(h[0], x),
]


@pytest.mark.parametrize("use", USES)
@given(st.none() | dtypes, dtypes, st.sampled_from(OTHERS), seeds)
def test_promotion(use, scope_dtype, dtype, other, seed):
    values = np.asarray(as_array(np.random.default_rng(seed).uniform(0.4, 0.6, 2), dtype), F64)
    with scope(scope_dtype):
        result, gradient = traced(lambda h: use(h, other), values, dtype)
        assert_same(result, use(as_array(values, dtype), other))
    other = np.asarray(other, F64)
    slopes = [
        np.sum(use(values + step, other) - use(values - step, other)) / 2e-4
        for step in np.eye(2) * 1e-4
    ]
    np.testing.assert_allclose(gradient, slopes, rtol=2**-7, atol=1e-6)


@given(dtypes, st.booleans())
def test_guarded_bounds(dtype, in_scope):
    with scope(dtype if in_scope else None):
        result, gradient = traced(lambda x: x / np.maximum(abs(x), 1e-12), [0, 2], dtype)
        assert (result.tolist(), gradient[1]) == ([0, 1], 0)
        assert traced(lambda x: np.maximum(x, 1e-50), [0, 2], dtype)[1].tolist() == [0, 1]
        result, gradient = traced(lambda p: np.log(1 - np.clip(p, 0, 1 - 1e-15)), [1, 0.5], dtype)
        assert np.isfinite(result).all()
        assert gradient.tolist() == [0, -2]


def test_a_huge_number_that_masks_stays_finite():
    def softmax(x):
        masked = np.where([[True, False], [False, False]], x, -1e10)
        weights = np.exp(masked - masked.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) * x

    result, gradient = traced(softmax, [[1, 2], [3, 4]], F16)
    assert (result.tolist(), gradient.tolist()) == ([[1, 0], [1.5, 2]], [[1, 0], [0.5, 0.5]])


@given(dtypes)
def test_single_values_add_up_in_float32(dtype):
    result, gradient = traced(sum, np.ones(2100), dtype)
    assert_same(result, np.float32(2100))
    assert (gradient == 1).all()


@given(dtypes)
def test_a_wide_value_stays_wide_in_a_narrow_ones_dtype(dtype):
    with scope(dtype):
        result, gradient = traced(lambda x: x.astype("f4").astype(x.dtype).sum(), [1] * 4097, dtype)
        mask = traced(lambda x: x + (1 - np.tri(2, dtype=x.dtype)) * -1e10, [1, 1], dtype)[0]
    assert_same(result, np.float32(4097))
    assert (gradient == 1).all()
    assert_same(mask, np.float32([[1, -1e10], [1, 1]]))


def test_an_in_place_operator_keeps_the_dtype_of_a_variables_row():
    def function():
        row = w[[0]]
        row += np.ones(2)
        return row.sum()

    w = wrapper(np.ones((2, 2), F32))
    value, gradient = value_and_grad(function, w)()
    assert_same(value, function())
    assert np.asarray(gradient).tolist() == [[1, 1], [0, 0]]


def test_a_write_through_a_view_with_wide_gaps():
    def function(h):
        h[::8][1:] *= 3
        return h

    assert traced(function, np.ones(17), F16)[1][::8].tolist() == [1, 3, 3]


@pytest.mark.parametrize("pick", [lambda w: w * 3, lambda w: w[0], lambda w: w @ w])
@pytest.mark.parametrize("other", [3.001, np.float32([3.001])], ids=["number", "array"])
def test_custom_and_stopped_gradients_change_no_value(pick, other):
    times = custom_gradient(lambda x: (x * other, lambda g: g.sum() * np.ones(x.shape)))
    w = wrapper([1.001])
    with scope(BF16):
        for function in (times, lambda x: stop_gradient(x) * other):
            value = value_and_grad(lambda f=function: f(pick(w)), w)()[0]
            assert_same(value, function(pick(w)))
        assert value_and_grad(lambda: stop_gradient(w * 3) * np.ones(1), w)()[1] is None


# The members of an Array

ARGUMENTS = {
    "argpartition partition round take repeat searchsorted item fill": (1,),
    "astype view": (F32,),
    "choose": ([1, 2],),
    "clip put swapaxes": (0, 1),
    "compress": ([True, False],),
    "dot": (np.eye(2),),
    "reshape resize": (4,),
    "setfield": (0, F16),
    "to_device": ("cpu",),
}
ARGUMENTS = {name: args for names, args in ARGUMENTS.items() for name in names.split()}
OPERATORS = "add sub mul truediv floordiv mod pow matmul divmod and or xor lshift rshift".split()
ARGUMENTS |= {f"__{x}{name}__": (np.eye(2) + 1,) for name in OPERATORS for x in ("", "r", "i")}
ARGUMENTS |= {f"__{name}__": (1,) for name in "lt le eq ne gt ge contains getitem".split()}
ARGUMENTS |= {f"__{name}__": () for name in "neg pos abs invert len copy dlpack".split()}
MEMBERS = [x for x in dir(autocast.Array) if x in ARGUMENTS or not x.startswith("_")]


def outcome(name, x, file):
    try:
        member = getattr(x, name)
        args = (file,) if name == "dump" else ARGUMENTS.get(name, ())
        result = member(*args) if callable(member) else member
        return copy.deepcopy(stop_gradient([str(result) if name == "flags" else result, x]))
    except (AttributeError, TypeError, ValueError) as error:
        return error


@pytest.mark.parametrize("name", sorted({*MEMBERS} - {"flat", "__dlpack__"}))
def test_a_member_acts_as_an_arrays_or_says_why_not(name, tmp_path):
    values, found = [[1.5, 0.25], [3, 2]], []
    expected = outcome(name, as_array(values, F16), tmp_path / "file")
    traced(lambda h: found.append(outcome(name, h, tmp_path / "file")) or h, values, F16)
    if isinstance(found[0], Exception):
        assert type(found[0]) is type(expected) or "stop_gradient" in str(found[0])
    else:
        assert repr(found[0]) == repr(expected)


@pytest.mark.parametrize("escape", [lambda x: x.flat, np.from_dlpack])
def test_memory_is_not_handed_out(escape):
    with pytest.raises(TypeError, match="stop_gradient"):
        traced(escape, [1], F16)


def test_a_view_has_a_base():
    assert traced(lambda h: h[1:][1:].base, [1, 2, 3], F16)[1].tolist() == [1, 1, 1]


def test_a_number_can_come_first_in_divmod():
    result, gradient = traced(lambda x: divmod(2.0, x)[1], [0.75], BF16)
    assert (result.tolist(), gradient.tolist()) == ([0.5], [-2])
