"""Where the master is used in place of a read, and that no expression can round it."""

import contextlib
import ctypes
import io
import operator

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    as_array,
    assert_same,
    astype,
    peak_bytes,
    plain,
    scope,
    seeds,
    wrapper,
)

import autocast
from autocast import IndexedSlices, Variable, full_precision, value_and_grad
from autocast.distribute import DistributedVariable, MirroredStrategy

SHAPE = (3, 3)
MASK = np.tri(3, dtype=bool)
MANY = settings(max_examples=5 * settings().max_examples)


def draw(seed):
    """Return values that no narrow format holds, away from zero."""
    rng = np.random.default_rng(seed)
    return (rng.uniform(0.5, 2, SHAPE) * rng.choice([-1, 1], SHAPE)).astype(F32)


def mirrored(master):
    with MirroredStrategy(2).scope():
        return wrapper(master)


def distributed(master):
    copies = DistributedVariable([Variable(master), Variable(master)])
    return autocast.create_autocast_variable(copies)


# Each gives a variable, and what stands for `master` in the model: it, or a live view of it.
KINDS = {
    "wrapper": lambda master: [wrapper(master)] * 2,
    "distributed": lambda master: [distributed(master)] * 2,
    "mirrored": lambda master: [mirrored(master)] * 2,
    "transposed": lambda master: [v := wrapper(master.T), np.transpose(v)],
    "reshaped": lambda master: [v := distributed(master.ravel()), np.reshape(v, SHAPE)],
}
arrays = seeds.map(draw)
kinds = st.sampled_from(list(KINDS))
dtypes = st.sampled_from([BF16, F16, E4M3])


def evaluated(function, v, traced):
    """Return ``function()``, as computed with or without a gradient being taken."""
    if not traced:
        return function()
    return value_and_grad(lambda: (0.0, function()), v, has_aux=True)()[0][1]


def gradient_of(function, kind, master):
    v, w = KINDS[kind](master)
    gradient = np.asarray(value_and_grad(lambda: function(w), v)()[1])
    return gradient.T if kind == "transposed" else gradient.reshape(SHAPE)


# Reading

WIDENING = [
    *(operator.add, operator.mul, operator.truediv, np.maximum, np.hypot, np.multiply.outer),
    lambda w, x: x - w,
    lambda w, x: np.outer(x, w),
    lambda w, x: np.einsum("ij,ij->ij", w, x),
    lambda w, x: np.where(MASK, w, x),
    lambda w, x: np.concatenate([w, x]),
    lambda w, x: np.column_stack([x, w]),
    lambda w, x: w.clip(-abs(x), abs(x)),
    lambda w, x: w[1:] * x[0],
    lambda w, x: w[[2, 0, 2]] / x,
    lambda w, x: w[0, 1] * x,
]
widening = st.sampled_from(WIDENING)


@MANY
@given(
    kinds, dtypes, widening, arrays, arrays, st.sampled_from([F32, F64, np.int64]), st.booleans()
)
def test_a_plain_array_meets_the_master(kind, dtype, use, master, x, x_dtype, traced):
    (v, w), x = KINDS[kind](master), (x * 4).astype(x_dtype)
    with scope(dtype):
        result = evaluated(lambda: use(w, x), v, traced)
    assert (type(result), result.dtype) == (np.ndarray, F32)
    np.testing.assert_allclose(result, use(astype(master, F64), x), rtol=2e-7, atol=1e-6)


@MANY
@given(kinds, dtypes, widening, arrays, arrays, st.sampled_from([1e-12, 1, 1e12]))
def test_the_gradient_of_a_master_is_not_rounded(kind, dtype, use, master, x, scale):
    def loss(w):
        return np.sum(np.sin(use(w, x))) * scale

    with scope(dtype):
        found = gradient_of(loss, kind, master)
    expected = gradient_of(loss, "wrapper", astype(master, F64))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * scale)


@given(kinds, dtypes, arrays, st.sampled_from("lt le eq ne gt ge".split()), st.booleans())
def test_a_plain_array_is_compared_with_the_master(kind, dtype, master, name, traced):
    (v, w), compare = KINDS[kind](master), getattr(operator, name)
    x = np.where(MASK, master, astype(astype(master, dtype), F32))
    with scope(dtype):
        found = evaluated(
            lambda: (compare(w, x), compare(x, w), np.array_equal(w, master)), v, traced
        )
    assert_same(found[0], compare(master, x))
    assert_same(found[1], compare(x, master))
    assert found[2]


READING = [
    lambda w, x: w * 3,
    lambda w, x: w * np.float32(3),
    lambda w, x: w * MASK,
    lambda w, x: w * as_array(x, F16),
    lambda w, x: x @ w,
    lambda w, x: np.einsum("ij,ij->i", w, x),
    lambda w, x: w > 1.001,
    lambda w, x: w.astype(F32),
    lambda w, x: w.sum(dtype=F32),
    lambda w, x: np.multiply(w, 3, dtype=F32),
    lambda w, x: np.matmul(x, w, dtype=F32),
    lambda w, x: np.add(w, x, dtype=F16),
]


@MANY
@given(kinds, dtypes, st.sampled_from(READING), arrays, arrays, st.booleans())
def test_every_other_use_is_that_of_the_cast(kind, dtype, use, master, x, traced):
    (v, w), x = KINDS[kind](master), np.round(x * 8) / 8  # Sums are then exact in any order.
    with scope(dtype):
        assert_same(evaluated(lambda: use(w, x), v, traced), use(as_array(master, dtype), x))


@given(kinds, dtypes, arrays)
def test_what_is_stored_is_the_master(kind, dtype, master):
    w, file, copies = KINDS[kind](master)[1], io.BytesIO(), np.zeros((2, *SHAPE), F32)
    with scope(dtype):
        np.save(file, w)
        np.copyto(copies[0], w)
        copies[1] = w
        others = [Variable(w), wrapper(master * 0).assign(w), wrapper(master * 0).assign_add(w)]
        for stored in (np.asarray(w), *copies, *(other.numpy() for other in others)):
            assert_same(stored, master)
    assert_same(np.load(io.BytesIO(file.getvalue())), master)


# Assigning back


def in_place(update, operand):
    return lambda h, w, g: update(h * 1, {"w": w, "g": g}.get(operand, operand))


def written(write):
    def step(h, w, g):
        write(h := h * 1, w, g)
        return h

    return step


def set_a_row(h, w, g):
    h[0] = w[2]


def set_a_row_from_another(h, w, g):
    h[0] = h[1]


def doubled(x):
    return x * 2.001


# Each takes the result so far, the variable, and a plain array.
STEPS = {
    "scale": lambda h, w, g: h * 0.999,
    "number first": lambda h, w, g: 1.001 - h,
    "tanh": lambda h, w, g: np.tanh(h),
    "variable": lambda h, w, g: h + w,
    "view": lambda h, w, g: h * w.T,
    "row": lambda h, w, g: h - w[1],
    "single": lambda h, w, g: h * w[0, 1],
    "singles": lambda h, w, g: h + w[0, 1] * w[2].sum(),
    "plain": lambda h, w, g: h - 0.01 * g,
    "bound": lambda h, w, g: np.maximum(h, g),
    "mask": lambda h, w, g: h * MASK,
    "where": lambda h, w, g: np.where(MASK, h, 0.1),
    "clip": lambda h, w, g: np.clip(h, -100, 100),
    "transpose": lambda h, w, g: h.T,
    "reshape": lambda h, w, g: h.T.reshape(-1).reshape(SHAPE),
    "reverse": lambda h, w, g: h[::-1],
    "gather": lambda h, w, g: h[[2, 0, 0]],
    "take": lambda h, w, g: np.take(h, [1, 1, 0], 1),
    "sort": lambda h, w, g: np.sort(h.T, 0),
    "roll": lambda h, w, g: np.roll(h, 1),
    "copy": lambda h, w, g: h.copy(),
    "iterate": lambda h, w, g: np.stack([*h][1:2] * 3),
    "split": lambda h, w, g: np.tile(np.split(h, 3)[1], (3, 1)),
    "join": lambda h, w, g: np.concatenate([h[:2], g[:1]]),
    "centre": lambda h, w, g: h - h.mean(0),
    "normalize": lambda h, w, g: h / np.linalg.norm(w[0]),
    "*= number": in_place(operator.imul, 0.999),
    "+= variable": in_place(operator.iadd, "w"),
    "-= plain": in_place(operator.isub, "g"),
    "set a row": lambda h, w, g: h + written(set_a_row)(w, w, g),
    "set by a mask": written(lambda h, w, g: operator.setitem(h, MASK, g[MASK])),
    "fill": written(lambda h, w, g: h.fill(0.1)),
    "full_precision, writing": written(lambda h, w, g: full_precision(operator.imul)(h, 1.001)),
    "full_precision, closure": lambda h, w, g: h + full_precision(lambda: w * 0.999)(),
    "full_precision": lambda h, w, g: full_precision(doubled)(h),
    "full_precision, plain": lambda h, w, g: full_precision(np.subtract)(h, g),
    "full_precision, wide": lambda h, w, g: full_precision(doubled, cast_back=False)(h),
}
# After these, an Array is an activation like any other.
FORGETTING = {
    "product": lambda h, w, g: h @ w,
    "activation": lambda h, w, g: h * as_array(g, BF16),
    "through a view": written(lambda h, w, g: operator.imul(h[1:], 1.001)),
    "beside a view": written(lambda h, w, g: [h.T, operator.imul(h, 1.001)]),
    "from a view": written(set_a_row_from_another),
    "into a plain array": lambda h, w, g: written(set_a_row)(h - g, w, g),
    "copyto": written(lambda h, w, g: np.copyto(h, 0.1, where=MASK)),
    "fill_diagonal": written(lambda h, w, g: np.fill_diagonal(h, 0.1)),
    "at": written(lambda h, w, g: np.add.at(h, 0, 0.1)),
    "out": written(lambda h, w, g: np.multiply(w, 1.001, out=h)),
    "where=": written(lambda h, w, g: np.multiply(h, 1.001, out=h, where=MASK)),
    "nan_to_num": written(lambda h, w, g: np.nan_to_num(h, copy=False)),
}
programs = st.lists(st.sampled_from(list(STEPS)), max_size=6)
any_programs = st.lists(st.sampled_from([*FORGETTING, *STEPS]), max_size=6)


def run(program, w, g):
    h = w
    for name in program:
        h = (STEPS | FORGETTING)[name](h, w, g)
    return h


WRITES = [
    lambda v, x: v.assign(x),
    lambda v, x: v.__setitem__([0, 1, 2], x),
    lambda v, x: v.scatter_update(IndexedSlices(x, [0, 1, 2])),
]


@MANY
@given(kinds, dtypes, programs, st.booleans(), st.sampled_from(WRITES), arrays, arrays)
def test_an_assignment_is_refused_or_exact(kind, dtype, program, ends_wide, write, master, g):
    program = [*program, "plain"] if ends_wide else program
    w, target = KINDS[kind](master)[1], wrapper(g)
    with scope(dtype), np.errstate(all="ignore"):
        result = run(program, w, g)
        if is_narrow := type(result) is autocast.Array:
            assert not ends_wide
            with pytest.raises(ValueError, match="would round the master"):
                write(target, result)
        else:
            write(target, result)
    assert_same(target.numpy(), g if is_narrow else run(program, master, g))


@MANY
@given(kinds, st.none() | dtypes, any_programs, arrays, arrays)
@example("transposed", E4M3, ["reverse"], draw(2), draw(0))
def test_tracing_changes_no_value(kind, dtype, program, master, g):
    def function():
        h = run(program, w, g)
        return h * 1, h - g, h.sum() * 2

    v, w = KINDS[kind](master)
    with scope(dtype), np.errstate(all="ignore"):
        for found, expected in zip(evaluated(function, v, True), function(), strict=True):
            assert_same(found, expected)


@MANY
@given(kinds, dtypes, st.lists(st.sampled_from(list(STEPS)), max_size=3), arrays, arrays)
def test_an_unrounded_value_has_an_unrounded_gradient(kind, dtype, program, master, g):
    def loss(w):
        return np.sum(np.sin(run(program, w, g) * g))

    with scope(dtype), np.errstate(all="ignore"):
        found = gradient_of(loss, kind, master)
    expected = gradient_of(loss, "wrapper", master)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("looks", [False, True])
def test_a_long_computation_stays_exact(looks):
    def loss():
        h = w
        for _ in range(1200):
            h = h * 0.999
            if looks:
                autocast.stop_gradient(h) * x
        return h * x

    w, x = wrapper([1.001]), np.ones(1, F32)
    expected = value_and_grad(loss, w)()
    with scope(BF16):
        assert_same(loss(), expected[0])
        assert value_and_grad(loss, w)() == expected


def test_the_gradient_is_finite_where_only_the_rounded_value_is_singular():
    w, x = wrapper([1.001]), np.ones(1, F32)
    with scope(BF16), np.errstate(divide="ignore"):
        for loss, slope in [(lambda: x / (w - 1), -1e6), (lambda: x * np.log(w - 1), 1e3)]:
            assert value_and_grad(loss, w)()[1] == pytest.approx([slope], rel=1e-3)


def through_dlpack(h):
    first = np.from_dlpack(h)[:1]  # which NumPy 2.0 makes read-only
    ctypes.memmove(first.ctypes.data, np.full_like(first, 5).tobytes(), first.nbytes)


def through_bits(h):
    h.view(np.uint16)[0] = np.float16(5).view(np.uint16)


def through_an_earlier_view(h):
    view = h.T
    h[...] = h
    view[:, 0] = 5


# Each sets the first row of a float16 Array to 5.
ROUTES = [
    through_dlpack,
    through_bits,
    through_an_earlier_view,
    lambda h: h.__setitem__(0, 5),
    lambda h: h[0].fill(5),
    lambda h: h.T[:, 0].__setitem__(..., 5),
    lambda h: h[:1].__imul__(0).__iadd__(5),
    lambda h: next(iter(h)).fill(5),
    lambda h: np.split(h, 3)[0].fill(5),
    lambda h: np.einsum("ij->ji", h)[:, 0].fill(5),
    lambda h: h.view()[0].fill(5),
    lambda h: h[1:].base[0].fill(5),
    lambda h: h.astype(h.dtype, copy=False)[0].fill(5),
    lambda h: autocast.cast(h, F16, copy=False)[0].fill(5),
    lambda h: np.asarray(h, like=h)[0].fill(5),
    lambda h: plain(h)[0].fill(5),
    lambda h: h.flat.__setitem__(slice(3), 5),
    lambda h: np.add(2, 3, out=h[0]),
    lambda h: np.add(as_array(2, F16), 3, out=h, where=[[True], [False], [False]]),
    lambda h: np.matmul(as_array([5, 0, 0], F16), as_array(np.ones(SHAPE), F16), out=h[0]),
    lambda h: np.sum(as_array(np.ones((5, 3)), F16), 0, out=h[0]),
    lambda h: np.maximum.at(h, 0, 5),
    lambda h: np.copyto(h[0], 5),
    lambda h: np.put(h, [0, 1, 2], 5),
    lambda h: full_precision(lambda x: x[0].fill(5))(h),
    lambda h: full_precision(lambda x: x["row"].fill(5))({"row": h[0]}),
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", [lambda w: w * 1, lambda w: w[[0, 1, 2]], lambda w: w.copy()])
def test_a_write_leaves_no_stale_origin(route, make):
    master, zeros = draw(0), np.zeros(3, F32)
    w = wrapper(master)
    with scope(F16):
        h = make(w)
        row, earlier = h[0], h * 1
        route(h)
        seen = [(h + zeros)[0], row + zeros, h[0] * 1 + zeros, full_precision(np.copy)(h)[0]]
        assert [x.tolist() for x in seen] == [[5, 5, 5]] * 4
        assert_same(earlier + zeros, master)
        assert_same(w + zeros, master)


@pytest.mark.parametrize("route", ROUTES)
def test_a_write_to_a_traced_value_leaves_no_stale_origin(route):
    def loss():
        h = w * 1
        row = h[0]
        route(h)
        return np.sum(h * ones) + np.sum(row * ones), (h * ones)[0]

    w, ones = wrapper(draw(0)), np.ones(3, F32)
    with scope(F16):
        try:
            (_, row), gradient = value_and_grad(loss, w, has_aux=True)()
        except TypeError as error:
            refusal = str(error)
        else:
            refusal = None
            assert (row.tolist(), gradient.tolist()) == ([5] * 3, [[0] * 3, [1] * 3, [1] * 3])
    assert refusal is None or "stop_gradient" in refusal


@pytest.mark.parametrize("traced", [False, True])
def test_a_later_change_of_a_plain_operand_does_not_reach_an_origin(traced):
    def loss():
        mask, rows = MASK.copy(), [2, 1, 1]
        h = (w * mask)[rows]
        mask[:], rows[0] = False, 0
        return np.sum(h * np.ones(3, F32))

    w = wrapper(master := draw(0))
    with scope(BF16):
        assert evaluated(loss, w, traced) == np.sum((master * MASK)[[2, 1, 1]])
        assert value_and_grad(loss, w)()[1].tolist() == [[0, 0, 0], [2, 2, 0], [1, 1, 1]]


# Writing to what was read

CHANGES = [
    lambda x, g: operator.setitem(x[0], 0, 5),
    lambda x, g: operator.setitem(x[1:], ..., 5),
    lambda x, g: operator.setitem(x[:, 0][::2], 0, 5),
    lambda x, g: operator.setitem(x[...].T, 0, 5),
    lambda x, g: operator.setitem(x.ravel(), 0, 5),
    lambda x, g: operator.setitem(x.flat, 0, 5),
    lambda x, g: operator.setitem(x[0].flat, 0, 5),
    lambda x, g: operator.setitem(x, slice(1, 3), operator.iadd(x[1:3], g[0])),
    lambda x, g: operator.setitem(x, 0, operator.imul(x[0], 2)),
    lambda x, g: operator.setitem(x, (0, 1), operator.imul(x[0, 1], 2)),
    lambda x, g: operator.setitem(x, [0, 2], operator.isub(x[[0, 2]], g[0])),
    lambda x, g: operator.setitem(x[0], 1, operator.iadd(x[0][1], 1)),
    lambda x, g: operator.iadd(x[0][1:], 1),
    lambda x, g: [operator.iadd(row, 1) for row in x],
    lambda x, g: x[0].fill(7),
    lambda x, g: x[0].sort(),
    lambda x, g: x[0].put(0, 5),
    lambda x, g: np.copyto(x[0], 5),
    lambda x, g: np.add(g, g, out=x[:]),
    lambda x, g: np.cumsum(g, 0, out=x[:]),
    lambda x, g: np.add.at(x[0], [0], 1),
    lambda x, g: np.fill_diagonal(x[:2], 5),
    lambda x, g: np.swapaxes(x, 0, 1).fill(5),
    lambda x, g: full_precision(lambda row: row.fill(5))(x[0]),
]


@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=max(20, settings().max_examples // 3))
@given(kinds, st.none() | dtypes | st.just(F64), arrays, arrays, st.booleans())
def test_a_write_lands_or_raises(change, kind, dtype, master, g, traced):
    (v, w), expected = KINDS[kind](master), master.copy("F" if kind == "transposed" else "C")
    with contextlib.suppress(TypeError, ValueError):
        with scope(dtype):
            evaluated(lambda: change(w, g), v, traced)
        change(expected, g)
    assert_same(w.numpy(), expected)


@given(st.none() | dtypes, arrays, arrays, st.booleans())
def test_a_slice_can_be_updated_in_place(dtype, master, g, traced):
    def update():
        w[1:3] += g[0]
        w[0, 0] *= 2

    w, expected = wrapper(master), master.copy()
    with scope(dtype):
        evaluated(update, w, traced)
    expected[1:3] += g[0]
    expected[0, 0] *= 2
    assert_same(w.numpy(), expected)


def test_a_plain_arrays_dot_method_copies_no_master():
    w, x = wrapper(np.ones((512, 512), F32)), np.ones(512, F32)
    with scope(BF16):
        assert peak_bytes(lambda: (x.dot(w), x.dot(w.T))) < w.nbytes / 10
        assert np.array(w).flags.writeable and not np.asarray(w).flags.writeable


def test_a_guard_from_rounded_values_still_guards():
    zero = np.zeros(1, F32)
    with scope(BF16), np.errstate(invalid="ignore"):
        z, w = wrapper([100.2, 0]) * 1000, wrapper([0.9999])
        assert (np.exp(z - float(z.max())) + zero).tolist() == [1, 0]
        assert (np.where(w < 1, 0, np.sqrt(w - 1)) + zero).tolist() == [0]


def test_a_cross_entropy_of_variables_alone_stays_finite():
    w, label = wrapper([20.0]), np.ones(1, F32)

    def loss():
        p = np.clip(1 / (1 + np.exp(-w)), 1e-15, 1 - 1e-15)
        return np.sum((1 - label) * np.log(1 - p) + (1 - label) / (1 - p))

    with scope(BF16):
        value, gradient = autocast.value_and_grad(loss, w)()
        assert loss() == value == 0 and gradient.tolist() == [0]


def test_values_that_rounding_has_made_equal_stay_equal():
    with scope(BF16):
        unique, inverse = np.unique(wrapper([1, 1.001, 1.002, 2]), return_inverse=True)
        assert (unique[inverse] + np.zeros(4, F32)).tolist() == [1, 1, 1, 2]


def test_sums_of_masters_are_as_accurate_as_sums_of_arrays():
    with scope(BF16):
        mean = wrapper(np.full((1_000_000, 2), 0.8, F32)).mean(0) + np.zeros(2, F32)
        assert_same(mean, np.full(2, 0.8, F32))
        assert np.linalg.norm(wrapper([3e20, 4e20])) / 2 == pytest.approx(2.5e20, rel=2**-7)


def test_an_index_that_changes_later_changes_no_value():
    start = autocast.Variable(1)
    with scope(BF16):
        tail = (wrapper([1.0, 2, 3]) * 1)[start:]
        start.assign(0)
        assert (tail + np.zeros(1, F32)).tolist() == [2, 3]


@pytest.mark.parametrize("keep", [np.nan_to_num, lambda w: np.multiply(w, 1, dtype=None)])
def test_more_ways_to_assign_a_variable_to_itself(keep):
    w = wrapper([1.001])
    with scope(BF16):
        w.assign(keep(w) - np.zeros(1, F32))
    assert w.numpy() == np.float32(1.001)


def test_slices_and_totals_keep_few_old_masters():
    w, slices = wrapper(np.ones((500, 500), F32)), []

    @scope(BF16)
    def work():
        total = w * 0
        for _ in range(40):
            slices.append(w[:40])
            total += w
            w.__iadd__(1)

    assert peak_bytes(work) < 20 * w.nbytes
    with scope(BF16):
        assert (slices[0] + np.zeros(1, F32) == 1).all()


def test_what_is_made_of_a_slice_is_plain():
    row = wrapper(np.ones((2, 2)))[0]
    made = row.copy(), row.astype(F32), row.argsort(), np.zeros_like(row), row + 1
    assert {type(x) for x in made} == {np.ndarray}


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_an_in_place_operator_on_a_named_slice_is_refused(dtype):
    w, step = wrapper(np.ones((2, 3), F32)), np.ones(3, F32)
    with scope(dtype):
        for block in (w[:1], w[1]):
            with pytest.raises(ValueError, match=r"v\[key\] \+= x"):
                block -= step
        w[:1] -= step
        w[1] += step
    assert w.numpy().tolist() == [[0, 0, 0], [2, 2, 2]]


def test_a_float64_master_is_not_narrowed_by_a_plain_operand():
    w = wrapper([1 + 2.0**-40], F64)
    with scope(BF16):
        assert_same(w - np.float32([0.5]), np.float64([0.5 + 2.0**-40]))
