"""Dtype arguments."""

import ml_dtypes
import numpy as np
import pytest
from support import BF16, E4M3, E5M2, F16, F32, F64, FLOATS, scope

import autocast

UNFIT = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu", "float8_e5m3fnu"]
SPELLINGS = {
    F16: ["float16", "FLOAT16", "f16", "F16", "fp16", "half", "Half", np.float16, ">f2"],
    BF16: ["bfloat16", "BFloat16", "bf16", "BF16", ml_dtypes.bfloat16, BF16.newbyteorder()],
    F32: ["F32", "fp32", "single", "f4", np.float32],
    F64: ["f64", "FP64", "double", float],
    E4M3: ["float8_e4m3fn", "e4m3fn", "E4M3", "F8_E4M3", "fp8_e4m3"],
    E5M2: ["Float8_E5M2", "e5m2"],
}


@pytest.mark.parametrize(("dtype", "name"), [(d, n) for d in SPELLINGS for n in SPELLINGS[d]])
def test_spellings(dtype, name):
    assert autocast.cast(np.ones(1), name).dtype == dtype
    with scope(name):
        assert autocast.current_dtype() == dtype


@pytest.mark.parametrize("name", ["fp8", "f8", "float8", "FP8"])
def test_float8_alone_is_ambiguous(name):
    with pytest.raises(ValueError, match=r"ambiguous.*float8_e4m3fn.*float8_e5m2"):
        scope(name)


@pytest.mark.parametrize("name", UNFIT)
def test_formats_that_hide_faults_are_sources_but_not_targets(name):
    assert autocast.is_floating(name)
    assert autocast.cast(np.ones(2, name), "f16").tolist() == [1, 1]
    for use in (scope, lambda d: autocast.cast(1.0, d), lambda d: autocast.Variable(1.0, dtype=d)):
        with pytest.raises(ValueError, match=f"{name}: it has no"):
            use(name)


@pytest.mark.parametrize(
    ("dtype", "error"),
    [
        *[(name, ValueError) for name in ("float17", "", "a,(", "int8", "complex64")],
        *[(thing, TypeError) for thing in (None, 16, dict, np.float16(1), np.ones(1))],
    ],
)
def test_bad_targets(dtype, error):
    with pytest.raises(error, match="float"):
        autocast.cast(1.0, dtype)


def test_is_floating():
    assert all(map(autocast.is_floating, [*FLOATS, np.longdouble]))
    others = ["int32", "bool", "complex64", "U3", "V2", ml_dtypes.int4, ml_dtypes.bcomplex32]
    assert not any(map(autocast.is_floating, others))
