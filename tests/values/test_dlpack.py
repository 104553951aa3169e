"""Narrow values go to torch and JAX, and come back, in their own dtype."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    MAIN,
    arrays,
    as_array,
    assert_same,
    astype,
    plain,
    quiet,
    scope,
    wrapper,
)

import autocast
from autocast import cast

VALUES = [[1.5, -0.25, 3], [0, 448, 0.125]]


class Tensor:
    """Another library's tensor, which has DLPack alone to offer."""

    __array_priority__ = 1000

    def __init__(self, h):
        self.__dlpack__, self.__dlpack_device__ = h.__dlpack__, h.__dlpack_device__


@given(arrays())
@quiet
def test_a_round_trip_keeps_the_dtype_and_the_bits(h):
    assert_same(cast(Tensor(h), h.dtype), plain(h))


def test_copy_false_adopts_what_is_in_the_format(tmp_path):
    mapped = np.memmap(tmp_path / "weights", BF16, "w+", shape=(2,))
    for source in (np.zeros(2, BF16), mapped, as_array([0, 0], BF16)):
        cast(source, BF16, copy=False)[0] = 3
        cast(source, BF16)[1] = 3
        assert source.tolist() == [3, 0]
    assert_same(cast(np.ones(1), BF16, copy=False), np.ones(1, BF16))


def test_floats_that_cannot_be_converted_are_refused():
    for floats in (scipy.sparse.eye_array(2), pd.DataFrame({"text": ["a"], "number": [0.1]})):
        with pytest.raises(TypeError, match="dense tensor of numbers"):
            cast({"w": floats}, BF16)


@pytest.mark.peers
@pytest.mark.parametrize("dtype", MAIN, ids=str)
def test_torch_shares_the_memory(dtype):
    import torch

    h = as_array(VALUES, dtype)
    tensor = torch.from_dlpack(h.T)
    assert str(tensor.dtype) == f"torch.{dtype}" and tensor.float().T.tolist() == VALUES
    assert_same(cast(tensor, F32), astype(VALUES, F32).T)
    tensor[0, 0] = 2
    cast(tensor, dtype, copy=False)[1, 0] = 4
    assert h[0].tolist() == [2, 4, 3]
    assert torch.from_dlpack(h[::-1]).float().tolist() == h[::-1].tolist()


@pytest.mark.peers
def test_torch_cannot_write_to_a_variable_or_its_cache():
    import torch

    w = wrapper([1.0])
    for dtype in (None, BF16):
        with scope(dtype):
            for source in (w, w.read_value()) if dtype else (w,):
                torch.from_dlpack(source).mul_(2)
            assert w.tolist() == [1]


@pytest.mark.peers
def test_a_state_dict_is_converted():
    import torch

    layer = torch.nn.BatchNorm1d(2).to(torch.bfloat16)
    state = cast(layer.state_dict(), F16)
    assert_same(state["weight"], np.ones(2, F16))
    assert state["num_batches_tracked"].dtype == torch.int64
    assert_same(autocast.as_variables(layer.state_dict())["weight"].numpy(), np.ones(2, F32))
    with pytest.raises(TypeError, match="detach"):
        cast(layer.weight, F16)


@pytest.mark.peers
@pytest.mark.parametrize("dtype", [F16, BF16, E4M3, E5M2], ids=str)
def test_jax(dtype):
    import jax.numpy as jnp

    tensor = jnp.from_dlpack(as_array(VALUES, dtype))
    assert tensor.dtype == dtype and tensor.astype(F32).tolist() == VALUES
    assert_same(cast({"x": -tensor}, dtype)["x"], astype(-np.array(VALUES, F32), dtype))
