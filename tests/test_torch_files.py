"""Files pass both ways between autocast and torch, in every dtype that both know."""

import numpy as np
import pytest

import autocast

pytestmark = pytest.mark.peers

NAMES = """
    bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
    complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
""".split()


@pytest.mark.parametrize("name", NAMES)
def test_exchange(name, tmp_path):
    import safetensors.torch
    import torch

    path, values = tmp_path / "weights", [[1, 2, 4], [8, 16, 32]]
    array = np.array(values).astype(name).T
    tensor = torch.tensor(values, dtype=torch.float32).to(getattr(torch, name)).T.contiguous()

    autocast.save(path, {"w": array})
    theirs = safetensors.torch.load_file(path)["w"]
    assert (theirs.dtype, theirs.tolist()) == (tensor.dtype, tensor.tolist())

    safetensors.torch.save_file({"w": tensor}, path, metadata={"format": "pt"})
    ours = autocast.load(path)["w"]
    assert (ours.dtype, ours.tolist()) == (array.dtype, array.tolist())
    assert autocast.load_metadata(path) == {"format": "pt"}


def test_float4_is_packed_as_torch_packs_it(tmp_path):
    import safetensors.torch
    import torch

    # torch has no arithmetic for this dtype. Its first value is in the low half of a byte.
    path, packed = tmp_path / "weights", torch.tensor([[0x21, 0xF4]], dtype=torch.uint8)
    safetensors.torch.save_file({"w": packed.view(torch.float4_e2m1fn_x2)}, path)
    assert autocast.load(path, dtype="float32")["w"].tolist() == [[0.5, 1, 2, -6]]
    autocast.save(path, autocast.load(path))
    assert safetensors.torch.load_file(path)["w"].view(torch.uint8).tolist() == packed.tolist()
