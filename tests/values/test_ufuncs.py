"""One rounding, for ufuncs and their methods: widen, compute in float32, round."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    FLOATS,
    LAYOUTS,
    MAIN,
    adopt,
    arrays,
    as_array,
    assert_rounded,
    assert_same,
    assert_same_values,
    astype,
    filled_shapes,
    largest,
    lay_out,
    narrow_dtypes,
    peak_bytes,
    plain,
    quiet,
    real,
    scope,
    wide,
)

UFUNCS = sorted(
    {
        ufunc
        for ufunc in vars(np).values()
        if isinstance(ufunc, np.ufunc)
        and not ufunc.signature
        and any(types.startswith("f" * ufunc.nin + "-") for types in ufunc.types)
    }
    - {np.nextafter, np.spacing},
    key=str,
)
FOLDS = [np.add, np.multiply, np.maximum, np.minimum, np.logaddexp, np.hypot]
# These may give either zero when both compete, by the length of the run that NumPy is given.
EITHER_ZERO = {np.maximum, np.minimum, np.fmax, np.fmin}


def rounded(result, dtype):
    return astype(result, dtype) if result.dtype == F32 else result


def broadcastable(count):
    return hnp.mutually_broadcastable_shapes(num_shapes=count, min_side=0, max_side=4, max_dims=3)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
@settings(max_examples=settings.default.max_examples // 4)
@given(narrow_dtypes, st.data())
@quiet
def test_every_ufunc(ufunc, dtype, data):
    shapes = data.draw(broadcastable(ufunc.nin)).input_shapes
    operands = [data.draw(arrays(dtype, shape)) for shape in shapes]
    if ufunc in (np.signbit, np.copysign, np.fmax, np.fmin):  # which tell one NaN from another
        operands = [as_array(np.nan_to_num(wide(x), nan=1), dtype) for x in operands]
    if ufunc is np.power:  # NumPy takes a lone exponent of 0.5 for sqrt, which differs at -inf, -0
        operands[0] = abs(operands[0])[...]
    actual, expected = ufunc(*operands), ufunc(*map(wide, operands))
    if ufunc.nout == 1:
        actual, expected = [actual], [expected]
    for result, exact in zip(actual, expected, strict=True):
        if ufunc in EITHER_ZERO:
            result, exact = result[...] + 0, exact + 0
        assert_same(result, rounded(exact, dtype))


@given(arrays(shape=filled_shapes), st.sampled_from(FOLDS), st.data())
@quiet
def test_methods_fold_in_float32(x, ufunc, data):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    starts = data.draw(st.lists(st.integers(0, x.shape[axis] - 1), min_size=1, max_size=3))
    for call in (
        lambda x: ufunc.accumulate(x, axis),
        lambda x: ufunc.reduceat(x, starts, axis),
        lambda x: ufunc.outer(x, x[..., 0]),
    ):
        assert_same(call(x) + 0, astype(call(wide(x)), x.dtype) + np.zeros((), real(x.dtype)))


@given(arrays(special=False), st.data(), st.booleans())
@quiet
def test_reductions_on_any_axes(x, data, keepdims):
    axes = data.draw(st.none() | hnp.valid_tuple_axes(x.ndim))
    exact = astype(x, F64)
    slack = 1e-5 * np.abs(exact).sum(axes, keepdims=keepdims)
    for name in ["sum"] + ["mean", "max", "min"] * (x.size > 0):
        expected = getattr(exact, name)(axis=axes, keepdims=keepdims)
        assert_rounded(getattr(x, name)(axis=axes, keepdims=keepdims), expected, x.dtype, slack)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    "shape", [(300_007,), (3, 70_001), (2500, 33), (7, 9, 2100), (40, 50, 40), (70_000, 1)]
)
def test_large_reductions_have_the_bits_of_float32(dtype, shape):
    x = as_array(np.random.default_rng(0).normal(size=shape), dtype)
    for axis in [None, *range(x.ndim), tuple(range(1, x.ndim)), tuple(range(x.ndim - 1))]:
        for function in (np.sum, np.mean, np.max, np.min):
            assert_same(function(x, axis), astype(function(wide(x), axis), dtype))


@pytest.mark.parametrize("shape", [(5,), (200_000,), (3000, 40)])
def test_reductions_keep_nan(shape):
    x = as_array(np.ones(shape), BF16)
    x.reshape(-1)[-2] = np.nan
    for function in (np.sum, np.max, np.min):
        assert_same(function(x, 0), astype(function(wide(x), 0), BF16))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_sums_in_any_layout(layout):
    ones = adopt(lay_out(np.ones((4096, 2), F16), layout))
    assert ones.sum(0).tolist() == ones.T.sum(1).tolist() == [4096, 4096]


@given(
    arrays(shape=st.tuples(st.integers(1, 5), st.integers(0, 3))),
    st.sampled_from(FOLDS[:2]),
    st.data(),
)
@quiet
def test_at_accumulates_in_float32(x, ufunc, data):
    rows = data.draw(hnp.arrays(int, st.integers(0, 9), elements=st.integers(-len(x), len(x) - 1)))
    updates = data.draw(arrays(real(x.dtype), (len(rows), x.shape[1])))
    expected = wide(x)
    ufunc.at(expected, rows, wide(updates))
    ufunc.at(x, rows, updates)
    assert_same(x, astype(expected, x.dtype))


def test_at_into_one_slot():
    for total in (as_array([0, 0], F16), np.zeros(2, F16), np.zeros(2, F32)):
        np.add.at(total, np.zeros(4096, int), as_array(np.ones(4096), F16))
        assert total.tolist() == [4096, 0]


def test_at_respects_the_read_only_flag():
    x = as_array([1], F16)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        np.add.at(x, [0], 1)
    assert x[0] == 1


@given(narrow_dtypes, st.sampled_from(FLOATS), st.data())
@quiet
def test_dtype_and_out_choose_what_is_rounded_to(dtype, target, data):
    a, b = (data.draw(arrays(dtype, (2, 3), special=False)) for _ in "ab")
    for call in (
        lambda a, b, **options: np.multiply(a, b, **options),
        lambda a, b, **options: np.add.reduce(a, 1, **options),
        lambda a, b, **options: np.add.accumulate(a, 1, **options),
        lambda a, b, **options: np.matmul(a, b.T, **options),
        lambda a, b, **options: np.einsum("ij,kj", a, b, **options),
        lambda a, b, **options: np.mean(a, 0, **options),
        lambda a, b, **options: a.cumsum(1, **options),
        lambda a, b, **options: np.concatenate([a, b], **options),
    ):
        exact = call(astype(a, F64), astype(b, F64))
        assert_rounded(call(a, b, dtype=target), exact, target, 1e-5)
        out = np.empty(exact.shape, target)
        assert call(a, b, out=out) is out
        assert_rounded(
            as_array(out, target)[...] if target.itemsize < 4 else out, exact, target, 1e-5
        )


def test_dtype_rounds_before_out_widens():
    out = np.zeros(2, F32)
    np.add(as_array([1, 1], F16), 2**-20, dtype=F16, out=out, where=[True, False])
    assert out.tolist() == [1, 0]
    np.add(as_array([1, 1], F16), 2**-20, out=out)
    assert out.tolist() == [1 + 2**-20] * 2


def test_dtype_float64_computes_in_float64():
    assert np.add(as_array(1, F16), 2**-40, dtype=F64) == 1 + 2**-40
    assert as_array([1.5, 2.5], BF16).sum(dtype=int) == 3


@pytest.mark.parametrize("size", [5, 70_001])
@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_where_leaves_the_rest_alone(dtype, size):
    x, mask = as_array(np.full(size, largest(dtype)), dtype), np.arange(size) % 2 == 0
    x[mask] = 1
    out = as_array(np.full(size, 3), dtype)
    assert np.multiply(x, 2, out=out, where=mask) is out
    assert_same(out, astype(np.where(mask, 2, 3), dtype))
    assert (np.multiply(x, 2, out=None, where=mask)[mask] == 2).all()
    assert x.sum(where=mask, initial=-mask.sum()) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", [F16, BF16, F32, F64, np.dtype(np.int16)], ids=str)
def test_large_elementwise(layout, other):
    rng = np.random.default_rng(0)
    x = adopt(lay_out(astype(rng.normal(size=(37, 11, 203)), F16), layout))
    y = lay_out(astype(rng.normal(5, size=(11, 1)), other), layout)
    dtype = other if other in (F16, F64) else F32
    compute = F64 if dtype == F64 else F32
    for actual, expected in zip(
        (x / y, x < y, *np.divmod(x, y)),
        (lambda x, y: (x / y, x < y, *np.divmod(x, y)))(astype(x, compute), astype(y, compute)),
        strict=True,
    ):
        assert_same(actual, expected if expected.dtype == bool else astype(expected, dtype))
    assert plain(x.T + 1).strides == (plain(x).T + 1).strides


@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_large_operands_are_not_widened_whole(dtype):
    x = as_array(np.ones((1024, 2048)), dtype)
    other = as_array(np.ones(2048), BF16 if dtype.itemsize == 1 else dtype)
    for work in (lambda: x + x, lambda: np.exp(x.T), lambda: x * other, lambda: x > 0.5):
        assert peak_bytes(work) < 3 * x.size
    assert peak_bytes(lambda: np.add(x, 1, out=x)) < x.size


@pytest.mark.parametrize("dtype", MAIN, ids=str)
@pytest.mark.parametrize("size", [1, 200_000])
def test_errors_obey_errstate(dtype, size):
    x = as_array(np.ones(size), dtype)
    x[-1] = largest(dtype)
    for kind, work in [
        ("over", lambda: x * 2),
        ("over", lambda: np.concatenate([x, x[-1:]]).sum()),
        ("over", lambda: x @ x),
        ("divide", lambda: x / (x - x)),
        ("invalid", lambda: np.sqrt(-x)),
    ]:
        with np.errstate(all="ignore", **{kind: "raise"}), pytest.raises(FloatingPointError):
            work()
    with np.errstate(all="raise"):
        assert_same(x * 1, x)
        assert np.isnan(x + np.nan).all()


def test_warnings_name_the_callers_line():
    x = as_array([300], F16)
    with pytest.warns(RuntimeWarning, match="overflow encountered in multiply") as caught:
        x * x
    assert caught[0].filename == __file__


def test_ufuncs_with_their_own_ideas_of_types():
    x = as_array([1.5, 3], E4M3)
    assert_same(np.ldexp(x, [1, 2]), astype([3, 12], E4M3))
    assert_same(np.float_power(x, 20), np.array([1.5, 3]) ** 20)
    assert_same(x * 1j, np.array([1.5j, 3j], np.complex64))
    assert_same(scipy.special.erf(x), astype(scipy.special.erf(wide(x)), E4M3))
    assert np.allclose(scipy.special.lambertw(x), scipy.special.lambertw([1.5, 3]))
    assert_same(np.spacing(x, dtype=F32), np.array([0.125, 0.25], F32))
    with pytest.raises(TypeError):
        x & 1


def test_strict_casting_is_honoured():
    x = as_array([1], F16)
    assert np.add(x, x, out=x, casting="no") == 2
    for work in (
        lambda: np.add(x, np.ones(1), out=x, casting="safe"),
        lambda: np.copyto(x, np.ones(1), casting="safe"),
        lambda: x.astype(BF16, casting="safe"),
        lambda: np.add(x, 1, out=np.zeros(1, int)),
    ):
        with pytest.raises(TypeError):
            work()
    assert x == 2


def test_bad_shapes_and_axes_give_numpys_errors():
    x = as_array(np.ones((2, 3)), BF16)
    for work in (lambda: x + x.T, lambda: x @ x, lambda: np.add(x, 1, out=x[0]), x[:0].max):
        with pytest.raises(ValueError, match=r"broadcast|mismatch|zero-size"):
            work()
    with pytest.raises(np.exceptions.AxisError):
        x.sum(2)


def test_other_array_types_keep_their_say():
    class Other:
        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            return "ufunc"

        def __array_function__(self, function, types, args, kwargs):
            return "function"

    x = as_array([1, 2], BF16)
    assert (x + Other(), np.concatenate([x, Other()])) == ("ufunc", "function")
    with scope(BF16):
        masked = x + np.ma.array([1.0, 1.0], mask=[False, True])
    assert masked.tolist() == [2, None]
    assert_same_values(x + memoryview(np.ones(2, F32)), np.array([2, 3], F32))
