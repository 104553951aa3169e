"""A use of a QuantizedArray equals that use of its values, rounded once."""

import numpy as np
import pytest
import scipy.special
from block_cases import ALL, decoded, made, quantized_arrays
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    E5M2,
    F16,
    F32,
    F64,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    peak_bytes,
    scope,
    seeds,
    wide,
)

import autocast

dtypes = st.sampled_from([None, F16, BF16, E5M2, F32])


def rounded(values, dtype):
    return values if dtype in (None, F32) or values.dtype != F32 else astype(values, dtype)


ALONE = {
    "negative": lambda q: -q,
    "number": lambda q: 1 - q * 0.3,
    "tanh": np.tanh,
    "square": lambda q: q**2,
    "max": lambda q: q.max(0),
    "cumsum": lambda q: np.cumsum(q, 1),
    "clip": lambda q: np.clip(q, -0.5, 0.75),
    "sort": np.sort,
    "reshape": lambda q: q.reshape(-1),
    "ravel": np.ravel,
    "copy": lambda q: q.copy(),
    "split": lambda q: np.split(q, 3)[1],
    "concatenate": lambda q: np.concatenate([q, q]),
    "where": lambda q: np.where(np.eye(3, 40, dtype=bool), q, 0),
    "take": lambda q: np.take(q, [2, -1], 0),
    "take wrapped": lambda q: np.take(q, [7, -50], np.int64(-1), mode="wrap"),
    "take flat": lambda q: q.take([5, 50]),
    "iteration": lambda q: np.stack(list(q)),
    "outer": lambda q: np.einsum("ij,kl->ijkl", q, q),
    "argmax": lambda q: q.argmax(1),
    "greater": lambda q: q > 0.1,
}


@pytest.mark.parametrize("use", ALONE)
@given(quantized_arrays((3, 40)), dtypes)
def test_alone_it_gives_the_dtype_of_the_scope(use, q, dtype):
    function, values = ALONE[use], decoded(q)
    if use == "number":  # which is two operations
        expected = 1 - wide(rounded(values * F32.type(0.3), dtype))
    else:
        expected = function(values)
    with scope(dtype):
        assert_same(function(q), rounded(expected, dtype))


@pytest.mark.parametrize(
    ("dtype", "other", "result", "product"),
    [
        (None, F32, F32, F32),
        (None, F64, F64, F64),
        (None, "bfloat16", BF16, BF16),
        (F32, "float16", F16, F16),
        (BF16, "bfloat16", BF16, BF16),
        (BF16, "float16", F32, F32),
        (BF16, F32, F32, BF16),
        (F16, F64, F32, F16),
        (F16, np.dtype(int), F32, F16),
    ],
)
def test_what_it_counts_as(dtype, other, result, product):
    q, x = made("q8_0", (3, 40)), np.arange(40) % 5
    operand = as_array(x, np.dtype(other)) if isinstance(other, str) else x.astype(other)
    with scope(dtype):
        assert_rounded(operand + q, x + decoded(q).astype(F64), result, 1e-6)
        assert_rounded(q @ operand, decoded(q).astype(F64) @ x, product, 1e-3)


@given(quantized_arrays((3, 40)), dtypes)
def test_other_code_gets_its_exact_values(q, dtype):
    values = decoded(q)
    with scope(dtype):
        assert_same(np.asarray(q), values)
        assert_same(q.astype(F64), values.astype(F64))
        assert_same(q.astype(BF16), astype(values, BF16))
        assert_same(autocast.Variable(q).numpy(), values)
        assert_same(scipy.special.softmax(q, 1), scipy.special.softmax(values, 1))
        assert_same(np.zeros_like(q), np.zeros_like(values))
        assert (q == values).all() and np.shape(q) == (3, 40) and len(q) == 3


@given(st.sampled_from([(5, 70), (2, 3, 33), (300, 250), (40, 45, 40)]), dtypes, st.data())
def test_any_index(shape, dtype, data):
    q = data.draw(quantized_arrays(shape))
    lists = st.lists(st.integers(-2, 1), max_size=3)
    keys = [
        hnp.basic_indices(shape, allow_newaxis=True),
        hnp.integer_array_indices(shape),
        lists,
        st.tuples(st.just(slice(None)), lists),
        st.tuples(st.just(...), lists),
        st.tuples(lists, st.slices(shape[1])),
        st.integers(1, len(shape)).map(lambda n: np.indices(shape[:n]).sum(0) % 7 == 0),
    ]
    key = data.draw(st.one_of(keys))
    with scope(dtype):
        assert_same(q[key], rounded(decoded(q)[key], dtype))


def test_a_row_that_is_not_there():
    q = made("q4_0", (3, 32))
    for read in (lambda: q[3], lambda: q[[-4]], lambda: np.take(q, [3], 0), lambda: q[0, 32]):
        with pytest.raises(IndexError):
            read()


PRODUCTS = {
    "x @ q": ("mk", "kn", lambda x, q: x @ q),
    "q @ x": ("km", "nk", lambda x, q: q @ x),
    "x @ q.T": ("mk", "nk", lambda x, q: x @ q.T),
    "q.T @ x": ("km", "kn", lambda x, q: q.T @ x),
    "vector": ("k", "kn", lambda x, q: x @ q),
    "of a vector": ("mk", "k", lambda x, q: x @ q),
    "vectors": ("k", "k", lambda x, q: x @ q),
    "batch": ("bmk", "kn", lambda x, q: x @ q),
    "experts": ("bmk", "bnk", lambda x, q: x @ q.mT),
    "broadcast": ("b1mk", "bkn", lambda x, q: x @ q),
    "dot": ("mk", "kn", np.dot),
    "method": ("k", "nk", lambda x, q: q.dot(x)),
    "inner": ("bmk", "nk", np.inner),
    "vecdot": ("k", "nk", np.vecdot),
    "tensordot": ("mbk", "bkn", np.tensordot),
    "axes": ("kmb", "nbk", lambda x, q: np.tensordot(q, x, axes=([2, 1], [0, 2]))),
    "einsum": ("mk", "kbn", lambda x, q: np.einsum("mk,kbn->bmn", x, q, optimize=True)),
    "heads": ("mbk", "nkb", lambda x, q: np.einsum("mbk,nkb->mnb", x, q)),
    "summed alone": ("mk", "kn", lambda x, q: np.einsum("mk,kn->m", x, q)),
    "three": ("mk", "kn", lambda x, q: np.einsum("mk,kn,mk->mn", x, q, x)),
}


def assert_product(found, function, x, values, dtype):
    """The slack is float32's, and for a narrow result that of holding `x` in 16-bit integers."""
    x, values = astype(x, F64), values.astype(F64)
    slack = 2.0**-20 * function(np.abs(x), np.abs(values))
    if dtype.itemsize < 4:
        sizes = [np.full_like(y, np.abs(y).max(initial=0)) for y in (x, values)]
        slack = slack + 2.0**-15 * function(*sizes) / 4
    assert_rounded(found, function(x, values), dtype, slack)


@pytest.mark.parametrize("use", PRODUCTS)
@given(st.sampled_from([F16, BF16, F32, F64]), seeds, st.data())
def test_products(use, dtype, seed, data):
    *terms, function = PRODUCTS[use]
    sizes = {"b": 2, "1": 1, "m": data.draw(st.sampled_from([1, 1, 2, 5, 7, 33]))}
    sizes |= {x: data.draw(st.sampled_from([1, 31, 64, 130, 300])) for x in "kn"}
    shapes = [tuple(sizes[x] for x in term) for term in terms]
    q = data.draw(quantized_arrays(shapes[1]))
    x = as_array(np.random.default_rng(seed).normal(0, 1, shapes[0]), dtype)
    with scope(dtype if dtype.itemsize < 4 else None):
        assert_product(function(x, q), function, x, decoded(q), dtype)


def test_a_product_of_two():
    a, b = made("q4_0", (40, 70)), made("q6_k", (9, 70))
    with scope(F16):
        assert_product(a @ b.T, np.inner, decoded(a), decoded(b), F16)


def test_dtype_and_out_choose_the_rounding():
    q, x = made("q4_0", (64, 40)), as_array(np.linspace(-1, 1, 64), BF16)
    with scope(BF16):
        assert_product(np.matmul(x, q, dtype=np.float32), np.dot, x, decoded(q), F32)
        for out in (np.zeros(40, F32), as_array(np.zeros(40), F16)):
            assert np.matmul(x, q, out=out) is out
            assert_product(out, np.dot, x, decoded(q), F32 if out.dtype == F32 else F16)


def test_a_wrong_shape_is_numpys_error():
    with pytest.raises(ValueError, match="mismatch"):
        np.ones((2, 33), F32) @ made("q4_0", (32, 32))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["q4_0", "bfloat16"])
def test_products_and_rows_never_hold_it_wide(name, axis):
    q, x = made(name, (2048, 2048), axis), np.ones((12, 2048), F32)
    uses = [
        *(lambda: x @ q, lambda: q.T @ x.T, lambda: x.astype(F64) @ q, lambda: np.dot(x[0], q)),
        *(lambda: np.einsum("mk,nk->nm", x, q), lambda: np.tensordot(q, x, (0, 1))),
        *(lambda: q[[1, 5]], lambda: q[3:9], lambda: q.T[7], lambda: np.take(q, [1], axis=0)),
    ]
    for dtype in (None, BF16):
        with scope(dtype):
            assert max(map(peak_bytes, uses)) < 2 * q.size


@pytest.mark.parametrize("name", ALL)
def test_functions_for_networks_take_it(name):
    kernel, x = made(name, (32, 8, 3), 0), np.random.default_rng(0).normal(0, 1, (2, 8, 9))
    with scope(BF16):
        found = autocast.nn.conv(x := as_array(x, BF16), kernel)
    assert_rounded(found, autocast.nn.conv(astype(x, F64), decoded(kernel)), BF16, 1e-4)


@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_write_to_a_reshaped_view_raises(dtype):
    with scope(dtype), pytest.raises(ValueError, match="read-only"):
        made("q8_0", (3, 32), 1).reshape(-1)[0] = 1


def test_a_long_product_in_float64_sums_over_all_rows():
    q, x = made("q8_0", (9000, 64), 1), np.random.default_rng(0).normal(size=(2, 9000))
    np.testing.assert_allclose(x @ q, x @ decoded(q).astype(F64), 1e-9)
