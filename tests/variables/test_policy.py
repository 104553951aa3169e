import pickle

import numpy as np
import pytest
from support import BF16, F16, F32, in_threads, wrapper

from autocast import Format, Policy, current_dtype, global_policy, set_global_policy


@pytest.mark.parametrize(
    ("name", "canonical", "compute", "variable"),
    [
        ("mixed_float16", "mixed_float16", F16, F32),
        ("Mixed_BFloat16", "mixed_bfloat16", BF16, F32),
        ("half", "float16", F16, F16),
        ("int32", "int32", np.dtype("int32"), np.dtype("int32")),
    ],
)
def test_policies_are_frozen_values(name, canonical, compute, variable):
    policy = Policy(name)
    assert (policy.name, policy.compute_dtype, policy.variable_dtype) == (
        canonical,
        compute,
        variable,
    )
    assert isinstance(policy.compute_dtype, np.dtype | Format)
    assert repr(policy) == f'<Policy "{canonical}">'
    same = [
        Policy(canonical),
        Policy.from_config(policy.get_config()),
        pickle.loads(pickle.dumps(policy)),
    ]
    assert {policy, *same} == {policy} != {Policy("float64")}
    for attribute in ("name", "compute_dtype"):
        with pytest.raises(AttributeError):
            setattr(policy, attribute, "float64")


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("mixed_float64", ValueError),
        ("U3", ValueError),
        ("fp8", ValueError),
        (F16, TypeError),
        (None, TypeError),
    ],
)
def test_bad_names(name, error):
    with pytest.raises(error, match="mixed_float16"):
        Policy(name)


def test_scope_and_cast():
    nest = {"x": np.ones(1), "ids": np.arange(1)}
    policy = Policy("mixed_bfloat16")
    assert [x.dtype for x in policy.cast_to_compute(nest).values()] == [BF16, nest["ids"].dtype]
    assert Policy("int32").cast_to_compute(nest) is nest
    with policy.scope():
        assert wrapper(1.0).cast_dtype == BF16
        with Policy("int32").scope():
            assert current_dtype() is None


def test_the_global_policy_is_shared_by_threads():
    in_threads(lambda: set_global_policy("mixed_float16"))
    try:
        with pytest.raises(ValueError, match="floating-point"):
            set_global_policy("int32")
        assert global_policy() == Policy("mixed_float16")
        assert current_dtype() is None
    finally:
        set_global_policy(None)
    assert global_policy() == Policy("float32")
