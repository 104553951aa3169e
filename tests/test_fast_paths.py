"""The C extension's fast paths and fused formulas: the same answers as Python, and no leaks."""

import contextlib
import functools
import gc
import inspect
import itertools
import operator
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    MAIN,
    ROOT,
    arrays,
    as_array,
    assert_same_values,
    every_value,
    filled_shapes,
    in_threads,
    narrow_dtypes,
    plain_arrays,
    quiet,
    run_python,
    scope,
    wide,
)

import autocast
from autocast import train
from autocast._autodiff.rules import elementwise
from autocast._context import OBSERVER, setting
from autocast._numerics.dispatch import fast_paths, fusing

pytestmark = pytest.mark.native


class Bystander:
    """An observer that does nothing. While there is one, every call takes the general path."""

    def operation(self, operation, run):
        return run(operation)

    def rounded(self, *args):
        pass

    read = widened = rounded


def outcome(work):
    try:
        return work()
    except Exception as error:
        return type(error)


def assert_alike(found, expected):
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same_values(found, expected)
        assert found.flags.writeable == expected.flags.writeable
        for field in ("_is_scalar", "_rebinds"):
            assert getattr(found, field, None) == getattr(expected, field, None)
        if isinstance(found, autocast.Array):
            with scope(found.dtype):  # which shows their origins
                assert_same_values(found * np.ones(1, F32), expected * np.ones(1, F32))
    else:
        assert found == expected


def assert_paths_agree(work):
    found = outcome(work)
    with setting(OBSERVER, Bystander()):
        assert_alike(found, outcome(work))


def variable_of(array):
    variable = autocast.as_variables(np.asarray(array, F32))
    variable.read_value()  # so that a cast is cached
    return variable


def assigned(x, y):
    x = x.copy()
    x[...] = y
    return x


BINARY = {
    **{name: lambda x, y, name=name: getattr(x, name)(y) for name in ("__add__", "__rsub__")},
    "multiply": lambda x, y: x * y,
    "reflected": lambda x, y: y / x,
    "maximum": np.maximum,
    "clip": lambda x, y: np.clip(x, y, 1 - 1e-9),
    "product": lambda x, y: np.ones((2, 1), F32) @ x.reshape(1, -1)[:, :1] * y,
    "in place": lambda x, y: operator.isub(x.copy(), y),
    "single": lambda x, y: x.ravel()[0] * y,
    "other alone": lambda x, y: y * 0.3 - np.ones(1, F32),
    "logical": np.logical_or,
    "less": lambda x, y: y < x,
    "unrounded": lambda x, y: np.subtract(x, y, dtype=F32),
    "rounded": lambda x, y: np.maximum(x, y, dtype=x.dtype),
    "out": lambda x, y: np.add(x, y, out=np.zeros(x.shape, F16)),
    "out where": lambda x, y: np.divide(x, y, out=x.copy(), where=np.arange(x.shape[-1]) % 3 > 0),
    "greater": lambda x, y: (y >= x) ^ (x != y) ^ np.isfinite(x),
    "outer": np.outer,
    "where": lambda x, y: np.where(np.arange(x.shape[-1]) % 3 == 0, x, y),
    "where swapped": lambda x, y: np.where(np.eye(1, dtype=bool), y, x),
    "concatenate": lambda x, y: np.concatenate([x, y], axis=-1),
    "stack": lambda x, y: np.stack((x, y)),
    "assignment": assigned,
}


@pytest.mark.parametrize("function", BINARY.values(), ids=BINARY)
@given(narrow_dtypes, filled_shapes, st.booleans(), st.booleans(), st.data())
@quiet
def test_two_operands(function, dtype, shape, in_scope, as_variable, data):
    x = data.draw(arrays(dtype, shape))
    other_shape = data.draw(st.sampled_from([shape, shape[-1:], (), (7,)]))
    y = data.draw(
        arrays(st.just(dtype) | narrow_dtypes, other_shape)
        | plain_arrays(st.sampled_from([dtype, F32, F64]), other_shape)
        | st.sampled_from(
            [
                0.1,
                -1e6,
                1e-300,
                1 + 1e-9,
                np.int64(3),
                3,
                True,
                10**400,
                np.float32(0.1),
                np.float64(0.1),
                1j,
            ]
        )
        | st.sampled_from([bool, np.int8, np.int16]).map(lambda t: np.ones(other_shape, t))
    )
    with scope(dtype if in_scope else None):
        if as_variable and isinstance(y, np.ndarray):
            y = variable_of(y)
            y = y.T.T if data.draw(st.booleans()) else y
        assert_paths_agree(lambda: function(x, y))


@pytest.mark.parametrize("name", ["sum", "max", "min", "mean", "var", "std"])
@given(
    narrow_dtypes, st.sampled_from([(5,), (3, 4, 5), (2, 1500), (1100, 3), (70_000,)]), st.data()
)
@quiet
def test_reductions(name, dtype, shape, data):
    x = data.draw(arrays(dtype, shape, special=data.draw(st.booleans())))
    x = x.copy()  # other layouts sum in another order
    choices = {
        "axis": st.sampled_from([None, 0, -1, 1, (0, 1), (1, 0), (0, 2), (0, 0), (), 9, 1.0]),
        "keepdims": st.booleans(),
        "dtype": st.sampled_from([None, F32, np.float32, F64]),
    }
    if name in ("var", "std"):
        choices["ddof"] = st.sampled_from([0, 1, -1, 0.5])
    options = data.draw(st.fixed_dictionaries({}, optional=choices))
    # NumPy's maximum of 0.0 and -0.0 depends on the order in which it meets them.
    assert_paths_agree(lambda: getattr(np, name)(x, **options) + 0)
    assert_paths_agree(lambda: getattr(x, name)(**options) + 0)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("length", [1, 3, 16, 37, 1024, 5001])
@pytest.mark.parametrize("dtype", MAIN, ids=str)
@quiet
def test_the_first_of_equal_extremes_or_of_nans_is_found(name, length, dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(-3, 4, (40, length)) * (rng.random((40, length)) < 20 / length)
    x = as_array(values, dtype)
    x[:3] = [[-np.inf], [np.inf], [-0.0]]
    x[np.arange(30, 40).repeat(2), rng.integers(0, length, 20)] = np.nan
    for part, axis in itertools.product((x, x[3:30], x.T, x[:, ::-1]), (None, 0, 1)):
        assert_alike(getattr(np, name)(part, axis), getattr(np, name)(wide(part), axis))


@pytest.mark.parametrize("length", [*range(1, 20), 127, 129, 255, 257, 511, 513, 1000, 2729])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_sums_along_memory_have_numpys_bits(length, dtype):
    """NumPy 2.0 cuts a sum of over 8192 values into buffers, which later ones do not."""
    x = as_array(np.random.default_rng(0).normal(size=(3, length)), dtype)
    for part, axis in ((x, 1), (x.T, 0), (x, 0), (x.T, 1), (x.T, None)):
        for fold in (np.mean, np.var):
            assert_same_values(fold(part, axis, dtype=F32), fold(wide(part), axis))
    assert_paths_agree(lambda: np.linalg.norm(x, axis=1))


@pytest.mark.parametrize("rows", [[2, 0, 2, -3, 2], [1], [3, 4]])
def test_long_rows_that_repeat_are_added_in_float32(rows):
    x, others = as_array(np.full((5, 300), 256), BF16), as_array(np.ones((len(rows), 300)), BF16)
    expected = wide(x)
    np.add.at(expected, np.array(rows), wide(others))
    np.add.at(x, np.array(rows), others)
    assert_same_values(x, as_array(expected, BF16))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "function", fast_paths._functions(), ids=lambda function: function.__name__
)
@quiet
def test_every_function_with_any_settings(function):
    """Each call that works on float32 is compared, and the first that does not."""
    x, indices = as_array(np.arange(16).reshape(2, 2, 4), BF16), np.zeros((1, 1, 1), int)
    settings = [(), (0,), (1,), (-1, 0), (2, 1), ((1, 0, 2),), ([1],), (None,), ((4, 4),), (True,)]
    settings += [(x,), (x > 3, x), (x[0].T,), (indices, 0), (F32,), ((2, 2, 4),)]
    calls = {True: [], False: []}
    for part in (x, x[0], x[0, :, :2], x[0, 0], x[0, 0, 0, ...]):
        for args in itertools.product((part, [part, part], part > 3), settings):
            args = (args[0], *args[1])
            widened = [np.asarray(a) if isinstance(a, autocast.Array) else a for a in args]
            calls[not isinstance(outcome(functools.partial(function, *widened)), type)].append(args)
    assert calls[True]
    for args in calls[True] + calls[False][:1]:
        if function is np.empty_like:
            assert_paths_agree(lambda args=args: np.zeros_like(function(*args)))
        else:
            assert_paths_agree(functools.partial(function, *args))


KEYS = [
    0,
    -1,
    9,
    np.int8(1),
    True,
    slice(1, 3),
    [2, 0],
    [],
    (1, 2),
    (..., None, 1),
    np.array([[1]]),
]


@pytest.mark.parametrize("key", KEYS, ids=str)
@given(narrow_dtypes, plain_arrays(F32, (4, 5)))
@quiet
def test_indexing(key, dtype, values):
    with scope(dtype):
        for x in (variable_of(values), as_array(values, dtype)):
            assert_paths_agree(lambda x=x: x[key])


@pytest.mark.parametrize("step", [1, 2, -1])
def test_windows_that_overlap_are_written_as_numpy_writes_them(step):
    x = as_array(np.zeros(3000), F16)
    windows = np.lib.stride_tricks.sliding_window_view(x, 4, writeable=True, subok=True)[::step]
    windows += 1
    assert (x == 1).all()


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_results_lie_in_memory_as_numpys_do(order):
    x = np.ones((4, 3, 2), F32).transpose(order)
    for work in (lambda x: x.sum(0), lambda x: x.max(1), lambda x: x * 2, lambda x: x + x[0]):
        found, expected = work(as_array(x, F16)), work(x)
        assert found.strides == expected.strides


@given(
    plain_arrays(st.sampled_from(FLOATS)) | arrays() | st.just(np.arange(3)),
    st.sampled_from([*FLOATS, "F16", np.float16, "fp8", int, [], None]),
    st.sampled_from(["ignore", "raise"]),
)
def test_casts(x, dtype, overflow):
    with np.errstate(all="ignore", over=overflow):
        assert_alike(
            outcome(lambda: autocast.cast(x, dtype)), outcome(lambda: autocast.cast([x], dtype)[0])
        )


def test_a_row_is_never_read_halfway_through_a_write():
    table, done = autocast.as_variables(np.zeros((2, 100_000))), threading.Event()

    def write():
        for value in range(1, 300):
            table[1] = value
        done.set()

    @scope(F16)
    def read():
        while not done.is_set():
            row = table[1].view("u2")
            assert row.min() == row.max()

    in_threads(write, read, read)


@pytest.mark.parametrize("name", "add subtract multiply divide maximum minimum".split())
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_basic_ufuncs_on_every_code(name, dtype):
    def result_and_errors(ufunc, *operands):
        errors = set()
        with np.errstate(all="call", call=lambda kind, _: errors.add(kind)):
            return ufunc(*operands, dtype=F32), errors

    x = wide(every_value(dtype))
    for y in (x[::-1], -x, np.roll(x, 1), np.zeros_like(x), np.full_like(x, np.nan)):
        for pair in ((x, y), (y, x)):
            found = result_and_errors(getattr(np, name), *(as_array(z, dtype) for z in pair))
            assert_alike(found, result_and_errors(getattr(np, name), *pair))


def usual_calls(x, v, transposed, mask):
    y = np.tanh(np.maximum(x @ v + v[0], 0) / np.sqrt(4) * mask[0]) ** 2 @ transposed
    y = np.where(mask, -y, 0.5) - y.max(-1, keepdims=True) + np.sum(y, axis=0) * (y > 0.5)
    y = (y - np.mean(y, -1, keepdims=True)) / (y.std(axis=-1, keepdims=True) + 1)
    y = np.concatenate([y, np.dot(x, v)], axis=1)[:, ::2]
    y[1:] = np.add(y.T.reshape(3, 4), x, out=y.copy())[:2]
    return y.astype(np.float32)


def usual_operands(dtype):
    v = variable_of(np.ones((4, 4)))
    return as_array(np.ones((3, 4)), dtype), v, v.T, np.tri(3, 4, dtype=bool)


@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_the_usual_calls_run_none_of_our_python(dtype):
    called = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("autocast"):
            called.append(frame.f_code.co_name)

    with scope(dtype):
        operands = usual_operands(dtype)
        usual_calls(*operands)  # which fills the tables that Python keeps for C
        sys.setprofile(note)
        try:
            usual_calls(*operands)
        finally:
            sys.setprofile(None)
    assert called == []


def check_a_million_operations():
    x, v, *_ = operands = usual_operands(F16)
    wide, other = np.ones(4, F32), as_array(np.ones(4), "float8_e4m3fn")
    declined = [
        lambda: x + x.T,
        lambda: x.mean(axis=7),
        lambda: v[9],
        lambda: np.concatenate([x, x.T]),
        lambda: x * 1e9,  # a warning, which is an error here
        lambda: (x + other, x.sum(), x[0, 0], np.float32(1) * x, np.split(x, 2, 1)),
        lambda: (autocast.cast(wide, F16), autocast.cast(wide * 1e9, F16)),
        lambda: fusing.fused("", lambda a: [a + 1], [np.broadcast_to(x[0, 0], 1 << 15)], [F16]),
    ]
    watched = [*operands, v._master(), x.dtype, wide.dtype, NotImplemented, autocast.Array]

    def work(turns, declining_every=40):
        for turn in range(turns):
            usual_calls(*operands)  # over 25 operations
            if turn % declining_every == 0:
                for call in declined:
                    outcome(call)
        gc.collect()
        return np.array([sys.getallocatedblocks(), *map(sys.getrefcount, watched)])

    with scope(F16):
        before = work(1100, 1)  # Python 3.10 gives a function a cache at its 1024th call
        assert abs(work(40_000) - before).max() < 200
        tracemalloc.start()  # which sees the values of arrays too
        try:
            work(2000)
            assert tracemalloc.get_traced_memory()[0] < 20_000
        finally:
            tracemalloc.stop()


def test_a_million_operations_leak_nothing():
    """In a process of its own, where no other test's memory can be freed during the count."""
    run_python(
        f"""
        import sys, warnings
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import test_fast_paths
        warnings.simplefilter("error")
        test_fast_paths.check_a_million_operations()
        """
    )


def test_fast_paths_pass_for_the_methods_that_they_stand_before():
    method = autocast.Array.astype
    assert pickle.loads(pickle.dumps(method)) is method
    assert [*inspect.signature(method).parameters][:3] == ["self", "dtype", "order"]


@contextlib.contextmanager
def fusing_from(size):
    """Fuse formulas on arrays of at least `size` values, and yield the list of those that ran."""
    ran, run = [], fusing._Trace.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusing, "_WORTHWHILE", size)
        patch.setattr(fusing._Trace, "run", lambda *args: ran.append(run(*args)) or ran[-1])
        yield ran


UNFUSED = {"ldexp", "floor_divide", "ceil floor rint sign trunc", "add", "positive conjugate"}


@pytest.mark.parametrize("names", sorted(elementwise.DERIVATIVES.keys() - UNFUSED))
@settings(max_examples=8)
@given(st.sampled_from([F16, BF16, F32]), st.data())
@quiet
def test_a_fused_derivative_has_the_bits_of_its_formula(names, dtype, data):
    name = names.split()[0]
    ufunc = getattr(np, name, None) or getattr(pytest.importorskip("scipy.special"), name)
    shapes = [(3, 700), data.draw(st.sampled_from([(3, 700), (700,)]))][: ufunc.nin]
    variables = autocast.as_variables([data.draw(plain_arrays(F32, shape)) for shape in shapes])
    gradients = autocast.value_and_grad(lambda: (ufunc(*variables) * 0.3).sum(), variables)
    with scope(dtype):
        with fusing_from(1) as ran:
            found = gradients()[1]
        with fusing_from(np.inf):
            assert_alike(found, gradients()[1])
    assert sum(arrays is not NotImplemented for arrays in ran) >= 2 - (name == "subtract")


OPTIMIZERS = {
    "sgd": lambda: train.SGD(0.1, momentum=0.9, nesterov=True),
    "rmsprop": lambda: train.RMSprop(0.1, momentum=0.5, centered=True),
    "adam": lambda: train.Adam(0.1, amsgrad=True),
    "adamw": lambda: train.LossScaleOptimizer(train.AdamW(0.1)),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_fused_step_has_the_bits_of_its_formula(make, dtype):
    start, x = np.random.default_rng(0).normal(size=(2, 150, 130))

    def trained():
        w, optimizer = autocast.as_variables(start, dtype=dtype), make()
        for _ in range(3):
            optimizer.minimize(lambda: np.sum(w.T.astype(F32) * x.T.astype(F32)) ** 2 / 1e6, [w])
        return [w.numpy(), *(state.numpy() for state in optimizer.variables)]

    with fusing_from(1000) as ran:
        found = trained()
    assert len(ran) >= 3 and not any(arrays is NotImplemented for arrays in ran)
    with fusing_from(np.inf):
        assert_alike(found, trained())
