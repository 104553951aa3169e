"""Every array function and method is classified, and gives float32's answer, rounded once."""

import importlib

import numpy as np
import pytest
from numpy.testing import overrides
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    MAIN,
    as_array,
    assert_same,
    astype,
    peak_bytes,
    quiet,
    scope,
    uses_fix,
    wide,
    wrapper,
)

import autocast
from autocast._numerics.dispatch import function_table, ufunc_table
from autocast._numerics.dispatch.function_table import Kind

# NumPy lists a function only once its module has been imported.
for module in "char fft lib.recfunctions lib.scimath linalg ma polynomial rec strings".split():
    importlib.import_module(f"numpy.{module}")
FUNCTIONS = {
    function_table.key_of(function)
    for function in overrides.get_overridable_numpy_array_functions()
    if function.__module__.startswith("numpy")
}
MEMBERS = {name for name in dir(np.ndarray) if not name.startswith("_")}


def test_every_ufunc_is_classified():
    names = {ufunc.__name__ for ufunc in overrides.get_overridable_numpy_ufuncs()}
    assert len(names) > 80
    assert names - set(ufunc_table.ROLES) == set()


def test_every_function_is_classified():
    assert len(FUNCTIONS) > 300
    unknown = FUNCTIONS - set(function_table.KINDS)
    assert {key for key in unknown if key[0] not in function_table.TEXT_MODULES} == set()


def test_an_array_has_every_member_of_ndarray():
    removed = {"itemset", "newbyteorder", "ptp", "tostring"}  # which NumPy keeps only to refuse
    assert MEMBERS - set(dir(autocast.Array)) <= removed


# The arguments to try each function with. v, w: vectors. m: a square matrix, positive definite.
# t: three axes. n: a vector with a NaN. The names are those of function_table.py.
CALLS = {
    "v": """
        all amax amin angle any argmax argmin argsort argwhere around atleast_1d atleast_2d
        atleast_3d average copy count_nonzero cumprod cumsum cumulative_prod cumulative_sum diag
        diagflat diff ediff1d fix flatnonzero flip gradient i0 imag iscomplex iscomplexobj
        isneginf isposinf isreal isrealobj max mean median min minmax ndim nonzero ones_like poly
        polyder polyint prod ptp ravel real real_if_close roots round shape sinc size sort_complex
        squeeze std sum trapezoid trim_zeros unique unique_all unique_counts unique_inverse
        unique_values unwrap vander var zeros_like fft.fft fft.fftshift fft.hfft fft.ifft
        fft.ifftshift fft.ihfft fft.irfft fft.rfft linalg.norm linalg.vector_norm lib.scimath.arccos
        lib.scimath.arcsin lib.scimath.log lib.scimath.log10 lib.scimath.log2 lib.scimath.sqrt
    """,
    "w / 8": "lib.scimath.arctanh",
    "n": """
        nan_to_num nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod
        nanstd nansum nanvar sort
    """,
    "m": """
        corrcoef cov diag_indices_from diagonal fliplr flipud matrix_transpose rot90 trace transpose
        tril tril_indices_from triu triu_indices_from unstack lexsort
        fft.fft2 fft.fftn fft.ifft2 fft.ifftn fft.irfft2 fft.irfftn fft.rfft2 fft.rfftn
        linalg.cholesky linalg.cond linalg.det linalg.diagonal linalg.eig linalg.eigh linalg.eigvals
        linalg.eigvalsh linalg.inv linalg.matrix_norm linalg.matrix_rank linalg.matrix_transpose
        linalg.pinv linalg.qr linalg.slogdet linalg.svd linalg.svdvals linalg.trace
    """,
    "v, w": """
        allclose append array_equal array_equiv broadcast_arrays convolve correlate cross dot inner
        intersect1d isclose isin kron meshgrid outer polyadd polydiv polymul polysub polyval
        setdiff1d setxor1d union1d vdot may_share_memory shares_memory
        linalg.cross linalg.outer linalg.vecdot lib.scimath.power
    """,
    "w, w * 2": "geomspace linspace logspace lib.scimath.logn",
    "w, v": "searchsorted",
    "v, w, w": "interp clip",
    "v, w, m": "polynomial.polynomial.polygrid2d polynomial.polynomial.polyval2d",
    "(v, w), m": "polynomial.polynomial.polyvalnd",
    "v, w, 1": "polyfit",
    "m, v": "linalg.solve linalg.lstsq linalg.matmul linalg.tensorsolve",
    "m, m": "tensordot linalg.tensordot",
    "m, 1": "linalg.tensorinv",
    "m, 2": "linalg.matrix_power top_k",
    "v, 1": """
        argpartition array_split delete expand_dims full_like pad partition quantile roll take tile
    """,
    "n, 0.3": "nanpercentile nanquantile",
    "v, np.array([30.0, 50])": "percentile",
    "v, np.int16": "astype",
    "v, 3": "broadcast_to repeat reshape resize split hsplit lib.stride_tricks.sliding_window_view",
    "t, 1": "dsplit vsplit rollaxis",
    "t, 0, 2": "moveaxis swapaxes",
    "[v, w]": "block column_stack concatenate dstack hstack stack vstack",
    "[m, m, v]": "linalg.multi_dot",
    "v, w[::-1]": "digitize",
    "'ij,j->i', m, v": "einsum",
    "[0, 1, 1], w": "bincount compress extract",
    "[0, 1, 1], [v, w]": "choose",
    "v > 0, v, w": "where",
    "[v > 0], [w], 0.3": "select",
    "v, [v > 0], [np.exp, 0.3]": "piecewise",
    "v, 1, 0.3": "insert",
    "v, np.array([2, 0]), 0": "take_along_axis",
    "np.sum, 0, m": "apply_along_axis",
    "np.sum, t, (0, 1)": "apply_over_axes",
}
UNROUNDED = {"w": "histogram histogram_bin_edges histogramdd", "v, w": "histogram2d"}
VALUES = {
    "v": [1.5, -0.75, 3],
    "w": [0.875, 1.25, 1.5],
    "n": [2, np.nan, -1.25],
    "m": [[3, 0.5, 1], [0.5, 2.5, -0.25], [1, -0.25, 1.75]],
    "t": np.arange(-4, 8).reshape(2, 2, 3) / 4,
}


def cases(table):
    for arguments, names in table.items():
        for name in names.split():
            module, _, last = f"numpy.{name}".rpartition(".")
            if (module, last) in FUNCTIONS:  # some came after NumPy 2.0
                yield pytest.param(f"np.{name}({arguments})", id=name)


def evaluate(call, make):
    return eval(call, {"np": np} | {name: make(value) for name, value in VALUES.items()})


def assert_all_same(actual, expected, dtype):
    if isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_all_same(*pair, dtype)
    elif dtype is not None and np.asarray(expected).dtype.kind == "f":
        assert_same(actual, astype(expected, dtype))
    else:
        assert_same(actual, expected)


def check(call, dtype):
    expected = evaluate(call, lambda value: wide(astype(value, dtype)))
    assert_all_same(evaluate(call, lambda value: as_array(value, dtype)), expected, dtype)
    with scope(dtype):
        from_variables = evaluate(call, lambda value: wrapper(value, F32))
        if hasattr(from_variables, "read_value"):  # a live view
            from_variables = from_variables.read_value()
    assert_all_same(from_variables, expected, F32 if "_like" in call else dtype)


@pytest.mark.parametrize("call", [*cases(CALLS)])
@quiet
@uses_fix
def test_function(call):
    for dtype in MAIN:
        check(call, dtype)


@pytest.mark.parametrize("call", [*cases(UNROUNDED)])
def test_histograms_are_not_rounded(call):
    actual = evaluate(call, lambda value: as_array(value, BF16))
    assert_all_same(actual, evaluate(call, wide), None)


def test_every_function_that_computes_is_tried():
    tried = {f"numpy.{name}" for names in CALLS.values() for name in names.split()}
    computing = (Kind.COMPUTE, Kind.PRODUCT, Kind.JOIN)
    wanted = {".".join(key) for key in FUNCTIONS if function_table.KINDS.get(key) in computing}
    assert wanted - tried <= {"numpy.arange", "numpy.full"}  # which test_like tries


METHOD_CALLS = """
    m.all() m.any(0) m.argmax(0) n.argmin() n.argsort() v.argpartition(1) v.clip(0,2.3)
    v.clip(max=0.3) v.compress([1,0,1]) v.conj() v.conjugate() v.copy() m.cumprod(1) m.cumsum()
    m.diagonal() m.dot(v) m.flatten() v.imag m.max(0) m.mean() m.min() v.nonzero() m.prod(0)
    m.ravel() v.real v.repeat(2) v.round(1) w.searchsorted(v) t.squeeze() m.std(0,ddof=1)
    m.sum(1,None,None,True) t.swapaxes(0,1) m.take([2],1) m.trace() m.var(axis=1,keepdims=True)
    v.astype(int) v.to_device("cpu") v.__contains__(3)
""".split()


@pytest.mark.parametrize("call", METHOD_CALLS)
def test_method(call):
    for dtype in MAIN:
        check(call, dtype)


def test_long_accumulations():
    ones = as_array(np.ones(1000), BF16)
    assert [ones.sum(), ones.mean(), ones.var(), ones.cumsum()[-1]] == [1000, 1, 0, 1000]
    assert np.einsum("i,i", ones, ones) == np.einsum("i->", ones) == 1000
    assert as_array(np.ones(10_000), BF16).sum() == 9984  # the nearest bfloat16


def test_nothing_overflows_on_the_way():
    assert as_array([-200, 200], F16).var() == 40000
    assert np.linalg.norm(as_array([300, 400], F16)) == 500


def test_bfloat16_is_seen_as_a_float():
    assert np.nansum(as_array([np.nan, 1], BF16)) == 1
    assert np.common_type(as_array([1], BF16)) is np.float32


def test_out_and_dtype_by_position():
    m, out = as_array(VALUES["m"], E4M3), np.zeros(3, F32)
    assert np.mean(m, 0, None, out) is out
    assert_same(out, wide(m).mean(0))
    assert_same(np.var(m, 0, F32), wide(m).var(0))
    assert np.dot(m, m[0], out) is out
    assert_same(out, wide(m) @ wide(m[0]))
    assert np.take(m, [0, 1, 2], None, out) is out
    assert_same(out, wide(m[0]))
    assert np.argmax(m, 0, indices := np.zeros(3, np.intp)) is indices


def test_like():
    x = as_array([1], BF16)
    assert_same(np.ones(2, BF16, like=x), np.ones(2, BF16))
    assert_same(np.asarray([1.0], like=x), np.ones(1))
    assert_same(np.zeros(2, F16, like=wrapper(1.0)), np.zeros(2, F16))


@pytest.mark.parametrize("like", [as_array([1], BF16), wrapper(1.0)])
def test_like_rounds_once(like):
    assert_same(np.arange(1000, 1010, dtype=BF16, like=like), astype(np.arange(1000, 1010), BF16))
    with pytest.warns(RuntimeWarning, match="overflow"):
        np.full(2, 1e3, E4M3, like=like)


def test_tolerances_and_sorted_tables_are_not_rounded():
    one = as_array(1, BF16)
    assert np.isclose(one, 1.004, atol=0.005, rtol=0)
    assert not np.allclose(one, [1.003], atol=0, rtol=1e-7)
    assert np.digitize(one, [0.0, 1.001, 2.0]) == 1
    assert np.searchsorted(as_array([0.1, 0.2], BF16), 0.1, "right") == 1
    with scope(BF16):
        assert np.searchsorted(np.linspace(0, 1, 10_001), as_array(0.75, BF16)) == 7500


def test_a_narrow_out_takes_truths():
    out = as_array([5, 5], F16)
    assert np.isposinf(as_array([np.inf, 1], F16), out) is out
    assert out.tolist() == [1, 0]


LARGE = """
    np.where(x>0,x,-1e4) np.where(x>0,x,np.float64(0.1)) np.round(x,1) np.nan_to_num(x,nan=2)
    np.isclose(x,0.5,atol=0.1) np.sinc(x) np.dot(x,2) np.multiply.outer(x[:,0],x[0])
    np.append(x,np.ones((1,1024),np.int8),0) np.take(x,[0],0,out=x[:1].copy())
""".split()


@pytest.mark.parametrize("call", LARGE)
def test_large_operands_are_not_widened_whole(call):
    x = as_array(np.random.default_rng(0).normal(size=(2048, 1024)), F16)
    assert_all_same(eval(call), eval(call, {"np": np, "x": wide(x)}), F16)
    assert peak_bytes(lambda: eval(call, {"np": np, "x": x})) < 4 * x.size
