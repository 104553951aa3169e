"""Large operands are widened a part at a time, and give what they would whole."""

import functools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    adopt,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    lay_out,
    layouts,
    peak_bytes,
    plain,
    seeds,
    wide,
)

from autocast._numerics.dispatch import lanes, panels, sums
from autocast._numerics.kernels import reference

# Each is tried with `axis` None, 0 and -1.
ALONG_AXES = """
    x.sum(axis, dtype="f4"); x.sum(axis, dtype="f8", keepdims=True); x.T.sum(axis)
    x.sum(axis, where=mask, initial=3); x.mean(axis, where=mask); x.mean(axis, dtype="f4")
    x.var(axis, dtype="f4", ddof=1); x.T.std(axis, keepdims=True); x.var(axis, where=mask)
    np.nansum(x, axis); np.nanmean(x, axis); np.nanstd(x, axis, ddof=1); np.nanvar(x, axis)
    np.var(x, axis, correction=1); np.linalg.norm(x.ravel(), np.int64(2))
    np.average(x, axis); np.average(x, axis, weights=y); np.ptp(x, axis); ones.prod(axis)
    np.hypot.reduce(x, axis); x.T.max(axis); x.min(axis, where=mask, initial=1)
    np.nanmax(x, axis); np.nanmin(x, axis); np.fmax.reduce(x, axis); x.any(axis); x.all(axis)
    x.argmax(axis); x.T.argmin(axis, keepdims=True); np.nanargmax(x, axis); np.nanargmin(x, axis)
    np.count_nonzero(x, axis); np.linalg.norm(x, axis=axis); np.linalg.vector_norm(x, axis=axis)
    np.linalg.vector_norm(x, axis=axis, ord=3); np.linalg.vector_norm(x, axis=axis, ord=0)
    np.linalg.norm(x, 1, axis); np.linalg.norm(x, -np.inf, axis); np.linalg.norm(x, np.inf, axis)
"""
OTHERS = """
    np.vecdot(x, y); np.vecdot(x, y, axis=0); np.linalg.vecdot(x, y[:1])
    np.vecdot(x, y, keepdims=True); np.einsum("ii", square); windows @ windows[0]
    np.vdot(x, y); np.tensordot(x, y); np.tensordot(x, y.T, ([0, 1], [1, 0])); x.ravel() @ y.ravel()
    np.inner(x.ravel(), y.ravel()); np.dot(x.ravel(), y.ravel()); np.linalg.matrix_norm(x)
    np.trace(x); x.trace(1, dtype="f4"); np.linalg.trace(x[None], offset=-1)
    np.einsum("ij->", x); np.einsum("...j->j...", x[None]).sum(0); np.einsum("ij->j", x)
    np.einsum("ij,ij", x, y); np.einsum("ij,ji->i", x, y.T); np.einsum("ij,j->ji", x, y[0])
    np.einsum("i,ij,j", x[:, 0], y, x[0]); np.einsum(x, [0, 1], y, [0, 1], [1], dtype="f8")
    np.average(x, 0, weights=y[:, 0]); np.average(x, 1, y[0]); x.sum(0, out=y[0].copy())
    x.T.mean(1, out=np.empty(x.shape[1], "f4")); np.add.reduceat(x, [0, 1], 1)
    np.median(x, 1); np.quantile(x, [0.25, 0.5], 0); np.sort(x); np.argsort(x, 0, kind="stable")
    np.cumsum(x, 1); np.maximum.accumulate(x); np.diff(x, axis=0); np.trapezoid(x)
    np.allclose(x, x); np.allclose(x, 1); np.array_equal(x, x); np.array_equal(x, y)
    np.searchsorted(ordered, [1, 2], "right"); ordered.searchsorted(1.0)
    np.broadcast_to(x[0, 0], x.size).sum(); np.broadcast_to(x[0], x.shape).var(0, dtype="f4")
    windows.sum(dtype="f4"); windows.argmax(1); np.linalg.norm(windows, axis=0)
"""


def split(table):
    return [call.strip() for line in table.strip().splitlines() for call in line.split(";")]


CALLS = [f"(lambda axis: {x})({axis})" for x in split(ALONG_AXES) for axis in (None, 0, -1)]
CALLS += split(OTHERS)


def names_for(x, y, width=2):
    return {
        "np": np,
        "x": x,
        "y": y,
        "ones": np.sign(x),
        "mask": np.indices(x.shape).sum(0) % 3 > 0,
        "square": x[: min(x.shape), : min(x.shape)],
        "ordered": np.sort(x, None),
        "windows": np.lib.stride_tricks.sliding_window_view(
            x.ravel()[: 2 * x.size // width], width
        ),
    }


@pytest.fixture
def small_blocks(monkeypatch):
    """Let small arrays take every path that large ones do."""
    for module, name, value in [
        (lanes, "BLOCK", 24),
        (panels, "BLOCK", 24),
        (panels, "_SIDE_BY_SIDE", 2),
        (sums, "LONG", 8),
        (reference, "_THIN_PANEL", 12),
        (reference, "_LARGE_PANEL", 40),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shape", [(3, 70), (41, 3), (7, 8), (30, 31)])
@settings(max_examples=settings.default.max_examples // 20)
@given(st.sampled_from([BF16, F16]), layouts, seeds)
def test_parts_give_what_the_whole_does(shape, dtype, layout, seed):
    x, y = astype(
        np.random.default_rng(seed).integers(0, 16, (2, *shape)) / 4 + [[[0]], [[1]]], dtype
    )
    ours = names_for(adopt(lay_out(x, layout)), adopt(y))
    theirs = names_for(astype(x, F64), astype(y, F64))
    for call in CALLS:
        found, exact = eval(call, ours), eval(call, theirs)
        if type(exact) is int:  # Older NumPy's `count_nonzero` gives that in place of an intp.
            found, exact = np.intp(operator.index(found)), np.intp(exact)
        if np.result_type(exact).kind != "f":
            assert type(found) is type(exact) and np.array_equal(found, exact), call
            continue
        asked = F32 if '"f4"' in call else F64 if '"f8"' in call else dtype
        assert_rounded(found, exact, asked, 2e-6 * abs(exact))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("share", [0.02, 1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_special_values_come_through(special, share):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((30, 31)) < share, special, rng.integers(0, 3, (30, 31)))
    ours, theirs = names_for(as_array(x, F16), as_array(x, F16)), names_for(x, x)
    for call in CALLS:
        try:
            exact = eval(call, theirs)
        except (ValueError, ZeroDivisionError) as error:
            with pytest.raises(type(error)):
                eval(call, ours)
        else:
            np.testing.assert_allclose(wide(eval(call, ours)), exact, 2e-3, err_msg=call)


@pytest.mark.usefixtures("small_blocks")
def test_wrong_calls_give_numpys_errors_and_warnings():
    x = as_array(np.ones((30, 31)), F16)
    for call in split(
        """
        x.sum(2); x.T.sum((0, 0)); x.argmax((0, 1)); x.sum(where=x); x.T.max(where=x > 0)
        x.sum(0, out=np.empty(30)); x.cumsum(0, out=np.empty((30, 30))); x.T.mean([0, 1])
        np.vecdot(x, x[:, :1]); np.vdot(x, x[1:]); np.average(x, weights=x[0]); np.trace(x[0])
        np.average(x, weights=0 * x); np.linalg.norm(x[None], 1); np.linalg.norm(x.ravel(), "fro")
        np.einsum("ij->k", x); np.einsum("ij->ii", x); np.einsum("ii", x); np.einsum("i1->", x)
        np.subtract.reduce(x, None); np.allclose(x, x.T); x @ x
        np.stack([x] * 2) @ np.stack([x.T] * 3)
        np.nanmean(x * np.nan); np.nanmax(x * np.nan); x.T.var(ddof=930); np.sort(x, (0, 1))
        """
    ):
        with pytest.raises(Exception) as theirs:
            eval(call, {"np": np, "x": wide(x)})
        with pytest.raises(theirs.type):
            eval(call, {"np": np, "x": x})


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("scale", [2.0**-120, 2.0**125])
def test_results_in_range_are_right_at_any_scale(scale):
    x = astype(np.random.default_rng(0).uniform(1, 2, (5, 6)) * scale, BF16).T
    for function in (np.linalg.norm, np.std, np.mean, np.nanmean, np.average):
        exact = function(astype(x / x.dtype.type(2), F64))
        assert_rounded(function(adopt(x) / 2), exact, BF16, 1e-5 * exact)


@pytest.mark.usefixtures("small_blocks")
@given(st.sampled_from([F16, E4M3, F32, F64]), seeds, st.data())
def test_a_product_in_panels(dtype, seed, data):
    sides = {"min_side": 1, "max_side": 12, "max_dims": 2}
    shapes = data.draw(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, **sides))
    a, b = (np.random.default_rng(seed).integers(-3, 4, x) for x in shapes.input_shapes)
    found = reference.product(astype(a, dtype), astype(b, BF16), F32, F16, np.ndarray.astype)
    assert_same(adopt(found), astype(a @ b, F16))


def test_contiguous_sums_have_the_bits_of_numpys():
    x = as_array(np.random.default_rng(0).normal(1, size=(3, 501, 701)), F16)
    for function in (np.sum, np.mean, np.var, np.std):
        for axis in (None, (1, 2), 2):
            with np.errstate():
                np.setbufsize(2**21)  # Older NumPy sums pairwise only within a buffer.
                expected = function(wide(x), axis)
            assert_same(function(x, axis, dtype=F32), expected)


@functools.cache
def large(shape):
    x, y = as_array(np.random.default_rng(0).integers(1, 4, (2, *shape), np.int8), BF16)
    return names_for(x, y, 64)


@pytest.mark.parametrize("call", CALLS)
def test_no_operand_is_widened_whole(call):
    names, results = large((1536, 1536)), []
    peak = peak_bytes(lambda: results.append(eval(call, names)))
    assert peak - plain(results[0]).nbytes < 2.5 * names["x"].size  # a float32 copy takes 4


def test_a_huge_broadcast_costs_a_block():
    ones = np.broadcast_to(as_array(1, BF16), 2**27)
    assert peak_bytes(lambda: assert_same(ones.sum(), astype(2**27, BF16))) < 2**22


@pytest.mark.parametrize(("m", "k", "n"), [(1040, 8192, 4096), (4096, 1040, 4096)])
def test_a_product_that_is_long_on_every_side_is_done_in_panels(m, k, n):
    rng, results = np.random.default_rng(0), []
    a, b = (adopt(rng.integers(-2, 3, x, np.int8).astype(BF16)) for x in ((m, k), (k, n)))
    assert peak_bytes(lambda: results.append(a @ b)) - 2 * m * n < 1.7 * (a.size + b.size + m * n)
    assert_same(results[0], astype(wide(a) @ wide(b), BF16))
