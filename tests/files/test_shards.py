"""A sharded model loads whole, or not at all."""

import json

import numpy as np
import pytest
import safetensors.numpy
from support import run_python

from autocast import Variable, load, load_metadata, restore

NUMBERED = "model-{:05}-of-{:05}.safetensors"
INDEX = "model.safetensors.index.json"
WHOLE = {"w1": 1, "w2": 2, "w3": 3}


def write(path, tensors):
    safetensors.numpy.save_file({name: np.array(x) for name, x in tensors.items()}, path)


def write_shards(folder, numbers=(1, 2, 3), pattern=NUMBERED):
    places = {f"w{i}": pattern.format(i, max(3, *numbers)) for i in numbers}
    for i, (name, shard) in zip(numbers, places.items(), strict=True):
        write(folder / shard, {name: i})
    return places


def write_index(path, places):
    path.write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("numbers", [(1,), (3,), (1, 2), (1, 2, 3)])
@pytest.mark.parametrize(
    "pattern", [NUMBERED, "model.fp16-{:05}-of-{:05}.safetensors", "m_{}_of_{}.fp16.safetensors"]
)
def test_shards_with_no_index_are_not_a_model(tmp_path, numbers, pattern):
    write_shards(tmp_path, numbers, pattern)
    for read in (load, load_metadata, lambda x: restore(x, {"w1": Variable(0)}, partial=True)):
        with pytest.raises(ValueError, match=r"no index\. Download every shard, and the"):
            read(tmp_path)
    assert load(tmp_path / pattern.format(numbers[0], 3)) == {f"w{numbers[0]}": numbers[0]}
    write_index(tmp_path / INDEX, write_shards(tmp_path, pattern=pattern))
    assert load(tmp_path) == WHOLE


def test_the_only_shard_of_one_is_a_model(tmp_path):
    write(tmp_path / NUMBERED.format(1, 1), WHOLE)
    assert load(tmp_path) == WHOLE


def test_tensors_and_shards_that_the_index_leaves_out_are_loaded(tmp_path):
    places = write_shards(tmp_path)
    write(tmp_path / places["w1"], {"w1": 1, "extra": 4, "w2": -1})
    write(tmp_path / NUMBERED.format(1, 2), {"of another model": 0})
    write_index(tmp_path / INDEX, {name: places[name] for name in ("w1", "w2")})
    assert load(tmp_path) == WHOLE | {"extra": 4}
    with pytest.raises(ValueError, match="'extra' is not in the nest"):
        restore(tmp_path, {name: Variable(0) for name in WHOLE})


def test_a_tensor_in_two_shards_needs_the_index_to_choose(tmp_path):
    places = write_shards(tmp_path)
    for i in (1, 2):
        write(tmp_path / places[f"w{i}"], {f"w{i}": i, "both": i})
    write_index(tmp_path / INDEX, places)
    with pytest.raises(ValueError, match=r"'both' is in both.*Add it to the index"):
        load(tmp_path)
    write_index(tmp_path / INDEX, places | {"both": places["w2"]})
    assert load(tmp_path) == WHOLE | {"both": 2}


@pytest.mark.parametrize(
    "index", ["model.safetensors.index.fp16.json", "unet.safetensors.fp16.index.json"]
)
def test_a_variant_is_loaded_if_the_folder_has_nothing_else(tmp_path, index):
    write_index(tmp_path / index, write_shards(tmp_path))
    assert load(tmp_path) == WHOLE
    write(tmp_path / f"{index.partition('.')[0]}.safetensors", {"original": 1})
    assert load(tmp_path) == {"original": 1}


def test_one_of_several_variants_must_be_named(tmp_path):
    for variant in ("fp16", "bf16"):
        write_index(tmp_path / f"model.safetensors.index.{variant}.json", write_shards(tmp_path))
    with pytest.raises(ValueError, match=r"bf16\.json, model\S*fp16\.json\)\. Name one"):
        load(tmp_path)
    assert load(tmp_path / "model.safetensors.index.bf16.json") == WHOLE


@pytest.mark.parametrize("prefix", ["./", ".//./"])
def test_an_index_may_name_its_own_folder(tmp_path, prefix):
    write_index(tmp_path / INDEX, {k: prefix + x for k, x in write_shards(tmp_path).items()})
    assert load(tmp_path) == WHOLE


@pytest.mark.parametrize(
    ("shard", "error", "advice"),
    [
        ("./../outside", ValueError, "Put the shard or a link to it there"),
        ("link", FileNotFoundError, "Download it too"),
    ],
)
def test_a_shard_must_be_in_the_folder(tmp_path, shard, error, advice):
    (folder := tmp_path / "model").mkdir()
    write(tmp_path / "outside", WHOLE)
    write_index(folder / INDEX, {"w1": shard})
    with pytest.raises(error, match=advice):
        load(folder)
    (folder / "link").symlink_to(tmp_path / "outside")
    write_index(folder / INDEX, {"w1": "link"})
    assert load(folder) == WHOLE


def test_more_shards_than_can_be_open_at_once(tmp_path):
    write_index(tmp_path / INDEX, write_shards(tmp_path, range(1, 301)))
    run_python(
        f"""
        import resource, autocast
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        expected = {{f"w{{i}}": i for i in range(1, 301)}}
        nest = {{name: autocast.Variable(0) for name in expected}}
        autocast.restore({str(tmp_path)!r}, nest)
        assert autocast.load({str(tmp_path)!r}) == nest == expected
        """
    )
