"""Values and gradients of `autocast.nn`, against float64 NumPy, finite differences and torch."""

import numpy as np
import pytest
from finite_differences import check_gradients, traced_gradients, weighted_sum
from nn_cases import CASES
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    as_array,
    assert_rounded,
    astype,
    lay_out,
    quiet,
    scope,
)

import autocast
from autocast._numerics.kernels.backend import native

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def in_dtype(arrays, dtype):
    return [x.astype(dtype) if dtype in (F32, F64) else as_array(x, dtype) for x in arrays]


@each_case
@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16, E4M3], ids=str)
@quiet  # The -inf of a masked log_softmax overflows e4m3.
def test_a_result_is_rounded_once(case, dtype):
    arrays = in_dtype(case.arrays(), dtype)
    exact = case.oracle(*(astype(x, F64) for x in arrays))
    slack = (1e-13 if dtype == F64 else 3e-6) * (abs(exact) + np.sqrt(np.mean(exact**2)))
    assert_rounded(
        case.ours(*arrays), exact, F32 if case.is_loss and dtype != F64 else dtype, slack
    )


@each_case
def test_float64_gradients_match_finite_differences(case):
    # In C order, so that the checker's sums do not depend on which temporaries NumPy reuses.
    check_gradients(lambda *arrays: case.ours(*arrays).copy(), *case.arrays())


@each_case
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_a_gradient_is_float64s_rounded_once(case, dtype):
    arrays = in_dtype(case.arrays(), dtype)
    found = traced_gradients(case.ours, arrays)[1]
    expected = traced_gradients(case.ours, [astype(x, F64) for x in arrays])[1]
    # Some cases have a second operation, whose gradient is rounded too and may be subnormal.
    info = np.finfo(arrays[0].dtype)
    for own, exact in zip(found, expected, strict=True):
        slack = (
            float(info.eps) * abs(exact)
            + 1e-5 * abs(exact).max()
            + 4 * float(info.smallest_subnormal)
        )
        assert (abs(own - exact) <= slack).all()


@each_case
@pytest.mark.parametrize("layout", ["F", "strided", "reversed"])
def test_any_layout_gives_the_same_values(case, layout):
    arrays = [astype(x, F16) for x in case.arrays()]
    exact = case.oracle(*(astype(x, F64) for x in arrays))
    found = case.ours(*(lay_out(x, layout) for x in arrays))
    slack = 3e-6 * (abs(exact) + np.sqrt(np.mean(exact**2)))
    assert_rounded(found, exact, F32 if case.is_loss else F16, slack)


@each_case
def test_variables_read_in_the_scopes_dtype_also_under_an_audit(case):
    variables = autocast.as_variables(case.arrays())
    with scope(F16):
        found, expected = case.ours(*variables), case.ours(*autocast.cast(variables, F16))
    assert_rounded(found, astype(expected, F64), expected.dtype, 3e-7 * abs(astype(expected, F64)))
    report = autocast.audit(lambda: case.ours(*variables), dtype="float16")
    assert 0 < report.relative_error < 2e-3
    assert {finding.kind for finding in report.findings} <= {"underflow"}


@each_case
@pytest.mark.native
def test_any_number_of_threads_gives_the_same_bits(case):
    def bits(threads):
        native.set_threads(threads, False)
        value, gradients = traced_gradients(case.ours, in_dtype(case.arrays(), BF16))
        return [x.tobytes() for x in (value, *gradients)]

    try:
        assert bits(1) == bits(2) == bits(5)
    finally:
        native.set_threads(autocast.get_num_threads(), True)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.in_torch])
def test_values_and_gradients_are_torchs(name):
    import torch

    case = CASES[name]
    arrays = in_dtype(case.arrays(), F32)
    tensors = [torch.tensor(x.astype(F64), requires_grad=True) for x in arrays]
    result = case.in_torch(torch, *tensors)
    upstream = autocast.Variable(np.zeros(result.shape))
    factors = autocast.value_and_grad(lambda: weighted_sum(upstream.read_value()), upstream)()[1]
    expected = [result, *torch.autograd.grad(result, tensors, torch.tensor(factors))]
    found = [case.ours(*arrays), *traced_gradients(case.ours, arrays)[1]]
    for own, exact in zip(found, (x.detach().numpy() for x in expected), strict=True):
        np.testing.assert_allclose(own, exact, rtol=0, atol=1e-5 * abs(exact).max())
