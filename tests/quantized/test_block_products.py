"""Each way that the kernels multiply by blocks: for one row, for a few, and for many."""

import numpy as np
import pytest
from block_cases import ALL, decoded, made
from support import (
    BF16,
    F16,
    F32,
    F64,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    plain,
    quiet,
    scope,
)

import autocast
from autocast._numerics.dispatch.quantized import from_blocks
from autocast._numerics.formats import BLOCK_FORMATS
from autocast._numerics.kernels.backend import native

IN_BLOCKS = [name for name in ALL if BLOCK_FORMATS[name].block_size > 1]
ROWS = (1, 3, 20)
either_axis = pytest.mark.parametrize("axis", [0, 1])


def product(x, q, dtype):
    with scope(dtype):
        return as_array(x, dtype) @ q


def largest_nearby(values, axis):
    """Give each value the greatest magnitude of its group of 32."""
    tops = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[axis], 32), axis)
    return np.repeat(tops, 32, axis).take(range(values.shape[axis]), axis)


def stated_bound(x, values, axis):
    """The bound in QuantizedArray's docstring, and float32's own."""
    rounding = 2.0**-20 * np.abs(x) @ np.abs(values)
    if axis == 0:
        return rounding + 2.0**-14 * largest_nearby(x, 1) @ np.abs(values)
    terms = np.abs(x)[:, :, None] * largest_nearby(values, 1)[:, ::32]
    return rounding + 2.0**-14 * largest_nearby(terms, 1).sum(1).repeat(32, 1)[:, : values.shape[1]]


@either_axis
@pytest.mark.parametrize("name", IN_BLOCKS)
def test_long_sums_and_many_rows_keep_to_the_bound(name, axis):
    rng = np.random.default_rng(0)
    for rows, terms, columns in [(1, 8300, 37), (2, 8300, 5), (5, 70, 4500), (150, 800, 290)]:
        q = made(name, (terms, columns), axis)
        x = astype(rng.normal(0, 1, (rows, terms)) * rng.choice([1, 1, 1, 300], terms), BF16)
        x, values = astype(x, F64), decoded(q).astype(F64)
        assert_rounded(product(x, q, BF16), x @ values, BF16, stated_bound(x, values, axis))
        assert_rounded(x.astype(F32) @ q, x @ values, F32, 2.0**-20 * np.abs(x) @ np.abs(values))


@either_axis
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "e4m3"])
def test_one_hot_rows_pick_weights_of_any_size(name, axis):
    rng = np.random.default_rng(0)
    sizes = 10.0 ** rng.integers(-3, 4, (64, 1))
    q = autocast.quantize(rng.normal(0, 1, (64, 64)) * sizes, name, axis=axis)
    values = decoded(q).astype(F64)
    for rows in (*ROWS, 64):
        expected = values[:rows]
        assert_rounded(product(np.eye(rows, 64), q, F16), expected, F16, 2e-7 * abs(expected))


@either_axis
@pytest.mark.parametrize("outlier", [1e3, 1e5, 1e20])
def test_an_outlier_whose_weights_are_zeros_does_not_drown_the_rest(axis, outlier):
    rng = np.random.default_rng(0)
    x, w = astype(rng.normal(size=(20, 64)), BF16).astype(F64), rng.normal(size=(64, 96))
    x[7, 0], w[0] = astype(outlier, BF16), 0
    q = autocast.quantize(w, "q8_0", axis=axis)
    exact = (x @ decoded(q).astype(F64))[7]
    errors = astype(product(x, q, BF16), F64)[7] - exact
    assert np.linalg.norm(errors) < 2**-8 * np.linalg.norm(exact)


@either_axis
@pytest.mark.parametrize("rows", ROWS)
def test_a_sum_beyond_float16_is_not_made_in_it(rows, axis):
    q = autocast.quantize(np.full((32, 32), 3000.0), "q8_0", axis=axis)
    with scope(F16):
        found = np.matmul(as_array(np.ones((rows, 32)), F16), q, dtype=F32)
    np.testing.assert_allclose(found, 96_000, rtol=2**-11)


def at_extremes(name, shape, axis, byte):
    """Return weights whose scales are one, and whose other bytes are all `byte`."""
    format = BLOCK_FORMATS[name]
    blocks = np.full((np.prod(shape) // format.block_size, format.block_bytes), byte, np.uint8)
    if name == "mxfp4":
        blocks[:, 0] = 128
    else:
        for place in {"q6_k": [208], "q8_0": [0]}.get(name, [0, 2] if name[-1] in "1k" else [0]):
            blocks[:, place : place + 2] = np.ones(1, "<f2").view(np.uint8)
    if name == "q6_k":
        blocks[:, 192:208] = 0x80
    return from_blocks(blocks, format, shape, axis)


@either_axis
@pytest.mark.parametrize("name", [name for name in IN_BLOCKS if "e4m3" not in name])
def test_extreme_codes_and_activations_are_exact(name, axis):
    for byte in (0x00, 0x77, 0x7F, 0x80, 0xFF):
        q = at_extremes(name, (256, 256), axis, byte)
        for rows in ROWS:
            x = np.ones((rows, 256)) * np.resize([-255, 255, -256, 256], (rows, 1))
            exact = x @ decoded(q).astype(F64)
            assert_rounded(product(x, q, BF16), exact, BF16, 2.0**-22 * np.abs(exact))


def test_float32_activations_just_under_a_power_of_two_do_not_wrap_round():
    x = np.full((20, 32), np.nextafter(F32.type(1), 0))
    with scope(BF16):
        assert (x @ at_extremes("q8_0", (32, 32), 0, 0x80) == -4096).all()


@either_axis
@pytest.mark.parametrize("name", ["q4_0", "q4_k", "e4m3"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@quiet
def test_infinity_and_nan_come_through_to_their_row_alone(name, axis, value):
    q = made(name, (70, 40), axis)
    values = decoded(q).astype(F64)
    for rows in ROWS:
        x = np.ones((rows, 70))
        x[-1, 33] = value
        found = astype(product(x, q, BF16), F64)
        np.testing.assert_array_equal(found[-1], value * values[33])
        np.testing.assert_allclose(found[:-1], x[:-1] @ values, rtol=2**-8, atol=1e-4)


@either_axis
@pytest.mark.parametrize("size", [2.0**120, 2.0**-125])
def test_activations_at_the_ends_of_the_range(axis, size):
    q = autocast.quantize(np.full((32, 32), 127 / 16), "q8_0", axis=axis)
    for rows in ROWS:
        expected = as_array(np.full((rows, 32), 254 * size), BF16)
        assert_same(product(np.full((rows, 32), size), q, BF16), expected)


@either_axis
@pytest.mark.parametrize("rows", ROWS)
def test_no_padding_shows(rows, axis):
    q = autocast.quantize(np.ones((5, 5)), "e4m3_32", axis=axis)
    blocks = q.to_blocks().copy()
    blocks[:, 4 + 5 :] = 0x7F  # NaN
    found = product(np.ones((rows, 5)), from_blocks(blocks, q.format, q.shape, axis), BF16)
    assert (found == 5).all()


@either_axis
@pytest.mark.parametrize("rows", ROWS)
@quiet
def test_an_infinite_scale_from_a_file_gives_what_its_values_do(rows, axis):
    blocks = np.ones((32, 34), np.uint8)
    blocks[:, :2], blocks[:, 2] = np.array([np.inf], "<f2").view(np.uint8), 0
    q, x = from_blocks(blocks, BLOCK_FORMATS["q8_0"], (32, 32), axis), np.ones((rows, 32))
    assert_same(product(x, q, BF16), as_array(x @ decoded(q), BF16))


@pytest.mark.parametrize("rows", ROWS)
def test_an_overflow_is_reported(rows):
    with pytest.warns(RuntimeWarning, match="overflow"):
        product(np.full((rows, 32), 6e4), autocast.quantize(np.ones((32, 32)), "q8_0"), F16)


@pytest.mark.native
@either_axis
@pytest.mark.parametrize("name", ["q4_0", "q6_k"])
def test_any_number_of_threads_gives_the_same_bits(name, axis, thread_count):
    q, x = made(name, (1100, 2100), axis), np.random.default_rng(0).normal(size=(140, 1100))
    found = set()
    for count in (1, 2, 7):
        native.set_threads(count, False)
        results = [product(x[:rows], q, F16) for rows in (*ROWS, 140)]
        results += [x[:rows].astype(F32) @ q for rows in ROWS]
        found.add(b"".join(plain(result).tobytes() for result in results))
    assert len(found) == 1
