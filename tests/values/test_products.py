"""Products against float64, in every shape and layout that takes another path."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib.stride_tricks import sliding_window_view as windows
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    MAIN,
    NARROW,
    adopt,
    arrays,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    every_value,
    narrow_dtypes,
    peak_bytes,
    plain_arrays,
    quiet,
    scope,
    uses_dot_of_stacks,
)

from autocast._numerics.kernels.backend import KERNELS


def assert_product(function, a, b, dtype):
    """The result must be the rounding of a sum that is as exact as float32 can make it."""
    a64, b64 = astype(a, F64), astype(b, F64)
    assert_rounded(function(a, b), function(a64, b64), dtype, 2e-6 * function(abs(a64), abs(b64)))


@given(narrow_dtypes, st.data())
@quiet
def test_any_shapes_and_layouts(dtype, data):
    signature = np.matmul.signature
    shapes = data.draw(
        hnp.mutually_broadcastable_shapes(signature=signature, min_side=0, max_side=9, max_dims=2)
    )
    a, b = (data.draw(arrays(dtype, shape, special=False)) for shape in shapes.input_shapes)
    assert_product(np.matmul, a, b, dtype)


@given(narrow_dtypes, st.integers(1, 70), st.integers(1, 300), st.integers(1, 300), st.data())
@quiet
def test_wide_inputs_against_narrow_weights(dtype, m, k, n, data):
    x = data.draw(plain_arrays(st.sampled_from([F32, F64]), (m, k), special=False))
    w = data.draw(arrays(dtype, (k, n), special=False))
    with scope(dtype):
        for a, b in ((x, w), (w.T, x.T)):
            found = a @ b
            # A CPU's own bfloat16 instructions may take the plain operand rounded.
            if KERNELS == "avx512bf16" and dtype == BF16:
                rounded = (as_array(a, BF16), as_array(b, BF16))
                a, b = rounded if np.array_equal(found, np.matmul(*rounded)) else (a, b)
            assert_product(np.matmul, a, b, dtype)


@pytest.mark.parametrize("dtype", [*MAIN, NARROW[-1]], ids=str)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("k", "n"), [(1031, 523), (77, 4999), (40_003, 13)])
def test_thin_products_of_odd_sizes(dtype, order, k, n):
    rng = np.random.default_rng(0)
    w = as_array(np.asarray(rng.normal(size=(k, n)), order=order), dtype)
    for rows in (1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 64, 65):
        x = as_array(rng.normal(size=(rows, k)) / 8, dtype)
        assert_product(np.matmul, x, w, dtype)
    assert_product(
        lambda x, w: np.matmul(x, w, dtype=F64 if w.dtype == F64 else F32), x[:3], w, F32
    )


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@quiet
def test_every_code_is_read_rightly(dtype):
    codes = adopt(every_value(dtype))
    expected = astype(codes, F32) + 0
    column = np.zeros((codes.size, 8), dtype)
    column[:, 3] = every_value(dtype)
    assert_same(np.matmul(np.ones(1, F32), codes[None]), expected)
    assert_same(np.matmul(adopt(column), np.ones(8, F32)), expected)


CONTRACTIONS = {
    "dot": lambda x, w: np.dot(x, w),
    "dot method": lambda x, w: x[None].dot(w),
    "dot 3-d": lambda x, w: np.dot(x, w[None]),
    "transposed": lambda x, w: w.T @ x.T,
    "vector": lambda x, w: w.T @ x[0],
    "batched": lambda x, w: x[:, None] @ w,
    "vecdot": lambda x, w: np.vecdot(x[0], w.T),
    "casting": lambda x, w: np.matmul(x, w, casting="same_kind"),
    "in place": lambda x, w: x.copy().__imatmul__(w[:, :1024]),
    "inner": lambda x, w: np.inner(x, w.T),
    "tensordot": lambda x, w: np.tensordot(x, w, 1),
    "tensordot axes": lambda x, w: np.tensordot(w.T, x, axes=([-1], [1])),
    "einsum": lambda x, w: np.einsum("bi,io->ob", x, w, optimize=True),
    "einsum implicit": lambda x, w: np.einsum("zi,oi", x, w.T),
    "einsum dots": lambda x, w: np.einsum("...i, io -> ...o", x[None], w),
    "einsum heads": lambda x, w: np.einsum("bi,ihd->hbd", x, w.reshape(len(w), 4, -1)),
    "einsum batch": lambda x, w: np.einsum("hi,hio->ho", x.reshape(4, -1), w.reshape(4, 512, -1)),
}
if hasattr(np, "matvec"):
    CONTRACTIONS |= {"matvec": lambda x, w: np.matvec(w.T, x), "vecmat": np.vecmat}


@pytest.mark.parametrize("function", CONTRACTIONS.values(), ids=CONTRACTIONS)
@uses_dot_of_stacks
def test_thin_products_however_written_stream_the_weights(function):
    rng = np.random.default_rng(0)
    x, w = as_array(rng.normal(size=(2, 1024)), BF16), as_array(rng.normal(size=(1024, 2048)), BF16)
    if function is CONTRACTIONS["einsum batch"]:
        w = w.reshape(2048, 1024)
    assert_product(function, x, w, BF16)
    assert peak_bytes(lambda: function(x, w)) < w.size


@pytest.mark.parametrize("subscripts", ["ij,jk->k", "ij,ij->ij", "ii,ij", "ij,ij", "...j,...j"])
def test_other_large_einsums(subscripts):
    a, b = as_array(np.random.default_rng(0).normal(size=(2, 130, 130)), F16)
    assert_product(lambda a, b: np.einsum(subscripts, a, b), a, b, F16)


def test_float8_weights_with_16_bit_inputs():
    rng = np.random.default_rng(0)
    x, w = as_array(rng.normal(size=(1, 700)), F16), as_array(rng.normal(size=(700, 900)), E4M3)
    assert_product(np.matmul, x, w, F16)


def test_wrong_contractions_give_numpys_errors():
    a = as_array(np.ones((200, 300)), F16)
    for work in (
        lambda: np.dot(a, a),
        lambda: np.tensordot(a, a, 1),
        lambda: np.einsum("ij,jk", a, a),
        lambda: np.einsum("ij,kj->iz", a, a),
        lambda: np.matmul(a, a.T, out=np.empty((3, 3), F16)),
        lambda: a @ 2,
    ):
        with pytest.raises(ValueError):
            work()


def test_a_float64_product_streams_the_weights_too():
    x, w = np.full((1, 2048), 1 + 2**-40), as_array(np.ones((2048, 2048)), F16)
    assert_same(x @ w, np.full((1, 2048), 2048 * (1 + 2**-40)))
    assert peak_bytes(lambda: x @ w) < w.size


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_batch_of_products(transposed):
    rng = np.random.default_rng(0)
    a, b = (as_array(rng.integers(-2, 3, x), BF16) for x in ((9, 1, 400, 330), (9, 2, 330, 65)))
    a, b = (b.mT[:, :1], a.mT) if transposed else (a, b[:, :1])
    assert (np.matmul(a, b, dtype=np.float32) == a.astype(float) @ b.astype(float)).all()


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("m", "k", "n"), [(259, 263, 517), (19, 9001, 21), (7, 5, 1100)])
def test_products_of_several_blocks(orders, m, k, n):
    rng = np.random.default_rng(0)
    a, b = (
        as_array(np.asarray(rng.normal(size=shape), order=order), BF16)
        for shape, order in zip([(m, k), (k, n)], orders, strict=True)
    )
    assert_product(np.matmul, a, b, BF16)


@pytest.mark.parametrize("dtype", [F16, BF16, E5M2], ids=str)
@pytest.mark.parametrize(("rows", "depth"), [(1, 37), (5, 37), (8, 37), (11, 7), (30, 7)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.native
def test_infinities_meet_no_padding(dtype, rows, depth, order):
    """An infinity times the zero that fills up a vector would be NaN, and a warning.

    Each shape has a short side, so that it stays away from BLAS, which does give that warning.
    """
    x, w = np.ones((rows, depth)), np.ones((depth, 21), order=order)
    x[-1, -1] = w[-1, -1] = np.inf
    expected = np.full((rows, 21), depth, F32)
    expected[-1] = expected[:, -1] = np.inf
    assert_same(np.matmul(as_array(x, dtype), as_array(w, dtype), dtype=F32), expected)


@pytest.mark.parametrize("order", "CF")
def test_huge_inputs_against_float8_weights(order):
    x, w = as_array([[2.0**126, 1]], BF16), as_array(np.full((2, 40), 2.0**-8, order=order), E4M3)
    assert_product(np.matmul, x, w, BF16)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_by_einsum(stride):
    def convolve(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
        return np.einsum("nchwij,ocij->nohw", windows[:, :, ::stride, ::stride], w)

    rng = np.random.default_rng(0)
    x, w = (as_array(rng.normal(size=shape), BF16) for shape in ((2, 8, 30, 31), (5, 8, 3, 3)))
    assert_product(convolve, x, w, BF16)


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("shape", [(13, 1, 33), (25, 63, 31), (70, 1601, 290), (601, 77, 1100)])
def test_products_of_several_tiles_and_blocks(order, dtype, shape):
    rng, (m, k, n) = np.random.default_rng(0), shape
    sides = zip([(m, k), (k, n)], order, strict=True)
    a, b = (as_array(np.asarray(rng.normal(size=x), order=own), dtype) for x, own in sides)
    assert_product(np.matmul, a, b, dtype)


@pytest.mark.parametrize("place", [0, 1700])
@pytest.mark.parametrize(
    ("left", "right"), [(2.0**-130, 2.0**100), (2.0**100, 2.0**-130), (2.0**-65, 2.0**-65)]
)
def test_no_instruction_flushes_a_subnormal(left, right, place):
    a, b = np.zeros((40, 2000)), np.ones((2000, 600))
    a[:, 5], a[3], a[3, place], b[place, 555] = 1, 0, left, right
    assert_product(np.matmul, as_array(a, BF16), as_array(b, BF16), BF16)
    with scope(BF16):
        assert_product(np.matmul, a.astype(F32), as_array(b, BF16), BF16)


@pytest.mark.parametrize(("left", "right", "error"), [(1e30, 1e30, "over"), (np.inf, 0, "invalid")])
def test_large_products_obey_errstate(left, right, error):
    a, b = as_array(np.ones((40, 100)), BF16), as_array(np.ones((100, 50)), BF16)
    a[7, 60], b[60, 9] = left, right
    with np.errstate(**{error: "raise"}), pytest.raises(FloatingPointError):
        a @ b


def test_a_plain_operand_is_not_rounded_for_a_wide_result():
    x, w = np.full((40, 64), 1 + 2.0**-12, F32), as_array(np.ones((64, 50)), BF16)
    with scope(BF16):
        assert (np.matmul(x, w, dtype=F32) == 64 + 2.0**-6).all()
    assert (x @ w == 64 + 2.0**-6).all()


BATCHES = {
    "tiny matrices": (np.matmul, (700, 3, 4), (700, 4, 5)),
    "tiny matrices, broadcast": (np.matmul, (30, 1, 2, 16), (20, 16, 3)),
    "short dots": (np.vecdot, (9000, 3), (9000, 3)),
    "dots": (np.vecdot, (5, 1, 333), (70, 333)),
    "one long dot": (np.dot, (300_001,), (300_001,)),
    "dots by einsum": (lambda a, b: np.einsum("ij,ji->i", a, b), (50, 70), (70, 50)),
    "axes that do not merge": (
        lambda a, b: np.einsum("abcd,dbe->eca", a, b),
        (9, 5, 8, 7),
        (7, 5, 40),
    ),
    "windows": (
        lambda a, b: np.tensordot(windows(a, (3, 2), (1, 2))[:, ::2], b, ([3, 4, 5], [1, 2, 3])),
        (2, 21, 20, 50),
        (37, 50, 3, 2),
    ),
}


@pytest.mark.parametrize(("function", "left", "right"), BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("dtype", MAIN[:3], ids=str)
def test_batches_and_contractions(function, left, right, dtype):
    rng = np.random.default_rng(0)
    a, b = (as_array(rng.normal(size=shape) / 4, dtype) for shape in (left, right))
    assert_product(function, a, b, dtype)
