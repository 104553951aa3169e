"""Files pass both ways between autocast and torch, in every dtype that both know."""

import re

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


@pytest.mark.parametrize("name", NAMES)
def test_torch_tensors_are_saved_in_their_own_dtype(name, tmp_path):
    import safetensors.torch
    import torch

    tensor = torch.tensor([[1.0, 2, 4], [8, 16, 32]]).to(getattr(torch, name)).T
    autocast.save(tmp_path / "weights", {"w": tensor})
    saved = safetensors.torch.load_file(tmp_path / "weights")["w"]
    assert (saved.dtype, saved.tolist()) == (tensor.dtype, tensor.tolist())


def test_a_torch_tensor_that_cannot_be_saved_is_named(tmp_path):
    import torch

    path, dense = tmp_path / "weights", torch.ones(2, dtype=torch.bfloat16)
    for tensor in (torch.nn.Parameter(dense), dense.to_sparse()):
        with pytest.raises(TypeError, match=r"cannot save 'h\.0'.*dense.*detached"):
            autocast.save(path, {"h": [tensor]})
        autocast.save(path, {"h": [tensor.detach().to_dense()]})
        assert autocast.load(path)["h.0"].tolist() == [1, 1]


def tied_model():
    import torch

    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 3, bias=False) for name in "eh"})
    model["h"].weight = model["e"].weight
    return model.bfloat16()


def test_a_model_that_was_saved_with_one_of_two_tied_names_is_restored(tmp_path):
    import safetensors.torch

    safetensors.torch.save_model(model := tied_model(), path := str(tmp_path / "weights"))
    assert len(autocast.load(path)) == 1
    nest = autocast.as_variables(dict.fromkeys(["h.weight", "e.weight"], np.zeros((3, 2))))
    autocast.restore(path, nest)
    assert [x.tolist() for x in nest.values()] == [model["e"].weight.tolist()] * 2


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("error", [ValueError, FileNotFoundError], ids=["file", "folder"])
def test_the_recipe_for_a_file_of_torch_works(zipped, error, tmp_path):
    import torch

    path, new_path, state = tmp_path / "model.pt", tmp_path / "new", tied_model().state_dict()
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(error) as caught:
        autocast.load(path if error is ValueError else tmp_path)
    recipe = re.search(r"torch's, convert it with `(.*?)`", str(caught.value))[1]
    eval(recipe, {"autocast": autocast, "torch": torch, "path": path, "new_path": new_path})
    loaded = autocast.load(new_path)
    assert {k: x.tolist() for k, x in loaded.items()} == {k: x.tolist() for k, x in state.items()}
