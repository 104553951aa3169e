"""NumPy's functions, methods and operators on QuantizedArrays and on the variables held so."""

import re

import numpy as np
import pytest
from block_cases import decoded
from support import (
    BF16,
    F16,
    F32,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    quiet,
    scope,
    uses_fix,
    wrapper,
)
from test_functions import CALLS, METHOD_CALLS, VALUES, assert_all_same, cases

import autocast

# No narrow format holds these, so a rounding on the way in would show.
MASTERS = {name: np.nan_to_num(np.float32(x), nan=0.7) * 1.013 for name, x in VALUES.items()}
QUANTIZED = {name: autocast.quantize(x, "q8_0") for name, x in MASTERS.items()}
DECODED = {name: decoded(q) for name, q in QUANTIZED.items()}

OTHERS = """
    v+w v-1 2/v v//w v%w divmod(v,w) v**2 w**v w**0.5 -v abs(v) v<w v>1.52 m@m m@v m.T[1] m[1,2]
    m[None] m[::-1] m[:,1:] m[m>1] m[[]] m[()] m[np.array(1)] m[np.array([[2]])] m[np.eye(3)>0]
    t[np.array([1,0])] t.T[1] t.mT[1] t.swapaxes(0,1)[1] v[1] v[np.array([1])] list(m) m.reshape(9)
    np.add.reduce(m) np.add.accumulate(m) np.add.outer(v,w) np.add.reduceat(v,[0,2]) np.frexp(v)
    np.maximum(v,0.1) np.einsum("ii",m) np.einsum("ij->ji",m) np.einsum("ii,i->i",m,v)
    np.take(m,1,0) np.take(m,[],0) np.take(m,[[1]],axis=-1) np.rollaxis(t,2) np.isin(v,v)
""".split()
PRODUCT = re.compile(r"@|dot\(|inner\(|matmul\(")
CHOSEN = [x.values[0] for x in cases(CALLS)] + METHOD_CALLS + OTHERS


def evaluate(call, values, **others):
    *statements, last = call.split("; ")
    exec("\n".join(statements), names := {"np": np, "cast": autocast.cast} | values | others)
    result = eval(last, names)
    return +result if hasattr(result, "cast_dtype") or hasattr(result, "format") else result


def operands():
    return QUANTIZED, {name: wrapper(x) for name, x in MASTERS.items()}


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@quiet
@uses_fix
def test_a_use_is_that_of_the_decoded_values_rounded_once(dtype):
    for call in (x for x in CHOSEN if not any(inner in x for inner in ("w * 2", "w / 8"))):
        expected = evaluate(call, DECODED)
        for values in operands():
            with scope(dtype, weights={"*": "q8_0"}):
                found = evaluate(call, values)
            if dtype == F32 and PRODUCT.search(call):  # Kernels group float32 sums unlike BLAS.
                exact = evaluate(call, {name: np.float64(x) for name, x in DECODED.items()})
                sizes = evaluate(call, {name: np.abs(x) for name, x in DECODED.items()})
                assert_rounded(found, exact, F32, 2.0**-22 * sizes)
                continue
            try:
                assert_all_same(found, expected, None if "_like" in call or dtype == F32 else dtype)
            except AssertionError as error:
                raise AssertionError(call) from error


UNROUNDED = [
    *("p[...] = m; p", "p += m; p", "np.copyto(p, m); p", "np.add.at(p, [0, 0, 1], m); p"),
    *("np.take(m, [2, 1, 0], 0, out=p)", "np.multiply(m, 3, out=p)", "np.concatenate([m, p])"),
    *("np.sum(m, 0, np.float32)", "np.maximum(m, p)", "np.full_like(p, m)", "np.asarray(m.T)"),
    *("cast(m, 'float32')", "m.astype(np.float32)", "m == float(np.asarray(m)[0, 1])"),
]


@pytest.mark.parametrize("call", UNROUNDED)
def test_a_wide_result_is_not_rounded_by_the_scope(call):
    for values in operands():
        with scope(BF16, weights="q8_0"):
            found = evaluate(call, values, p=np.ones((3, 3), F32))
        assert_same(found, evaluate(call, DECODED, p=np.ones((3, 3), F32)))


@pytest.mark.parametrize("call", ["h[...] = m; h", "h += m; h", "cast(m, h.dtype)"])
def test_another_narrow_dtype_is_not_rounded_by_the_scope_first(call):
    for values in operands():
        with scope(BF16, weights="q8_0"):
            found = evaluate(call, values, h=as_array(np.zeros((3, 3)), F16))
        assert_same(found, astype(DECODED["m"], F16))


def test_a_library_that_reads_rows_gets_float32():
    with scope(BF16):
        row = eval("m[1]", {"__name__": "scipy.stats"} | QUANTIZED)
    assert_same(row, DECODED["m"][1])
