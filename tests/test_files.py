"""save, load, load_metadata and restore."""

import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    as_array,
    assert_same,
    astype,
    peak_bytes,
    plain_arrays,
    quiet,
    scope,
    scope_dtypes,
    wrapper,
)

from autocast import Variable, as_variables, cast, load, load_metadata, restore, save
from autocast._checkpoint.model_files import open_checkpoint
from autocast.distribute import DistributedVariable

stored_dtypes = st.sampled_from([F16, BF16, F32, F64, E4M3, E5M2])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.bin"


@pytest.fixture(scope="module")
def reused_path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "weights"


@given(st.lists(plain_arrays(stored_dtypes), max_size=3), scope_dtypes, st.none() | stored_dtypes)
@quiet
def test_round_trip(reused_path, arrays, scope_dtype, dtype):
    with scope(scope_dtype):
        save(reused_path, {"a": arrays, "v": [wrapper(array) for array in arrays]})
        loaded = load(reused_path, dtype=dtype)
    assert set(loaded) == {f"{key}.{i}" for key in "av" for i in range(len(arrays))}
    for name, value in loaded.items():
        array = arrays[int(name[2:])]
        expected = array if dtype is None or not array.ndim else astype(array, dtype)
        before, after = astype(array, F64), astype(expected, F64)
        overflows = np.isfinite(before) & ~np.isfinite(after) | np.isinf(before) & np.isnan(after)
        assert_same(value, array if overflows.any() else expected)
        assert value.flags.writeable


def test_the_safetensors_library_agrees(path):
    names = (
        "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"
    )
    arrays = {name: np.arange(6).reshape(2, 3).astype(name).T for name in names.split()}
    save(path, arrays, metadata={"step": "7", "é": "<b>\n"})
    assert load_metadata(path) == {"step": "7", "é": "<b>\n"}
    theirs = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(theirs, path)
    ours = load(path)
    assert load_metadata(path) == {}
    for name, array in arrays.items():
        np.testing.assert_array_equal(theirs[name], array, strict=True)
        assert_same(ours[name], array)
    assert load(path, dtype=BF16)["int64"].dtype == np.int64


def test_a_file_is_the_same_with_wrappers_or_without(path):
    value, contents = np.array([[1.001, 2]], F32), set()
    distributed = DistributedVariable([Variable(value), Variable(value)])
    for leaf in (
        value,
        Variable(value),
        wrapper(value),
        wrapper(value.T).T,
        as_variables(distributed),
    ):
        with scope(F16):
            save(path, {"w": leaf, "step": 3, "unused": None})
        contents.add(path.read_bytes())
    assert len(contents) == 1


def test_restore_widens_and_reaches_stored_views(path):
    save(path, {"h": [{"w": as_array([[1, 2]], BF16)}], "ids": np.arange(2), "step": 3})
    nest = as_variables(
        {"h": [{"w": np.zeros((1, 2))}], "ids": np.ones(2, int), "step": Variable(0)}
    )
    transposed = nest["h"][0]["w"].T
    with scope(F16):
        transposed.read_value()
        restore(path, nest)
        assert_same(transposed.read_value(), np.array([[1], [2]], F16))
    assert (nest["h"][0]["w"].dtype, int(nest["step"]), nest["ids"].tolist()) == (F32, 3, [0, 1])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({}, "'b' is missing"),
        ({"b": np.ones(3)}, r"'b' has shape \(3,\) in the file, \(2,\)"),
        ({"b": np.ones(2, int)}, "'b' is int64 in the file, float32"),
        ({"b": np.ones(2), "c": 1.0}, "'c' is not in the nest"),
        ({"b": np.ones(2), "n": 2**40}, "must fit int32"),
    ],
)
def test_a_mismatch_changes_no_variable(path, saved, message):
    save(path, {"a": np.ones(2), "n": 1} | saved)
    nest = {"a": wrapper([0.0, 0.0]), "b": wrapper([0.0, 0.0]), "n": Variable(np.int32(0))}
    with pytest.raises(ValueError, match=rf"weights\.bin.*{message}"):
        restore(path, nest)
    assert not any(v.any() for v in nest.values())


def test_partial_restore(path):
    save(path, {"a": 1.0, "b": 2.0})
    restore(path, nest := {"a": wrapper(0.0)}, partial=True)
    assert nest["a"] == 1
    with pytest.raises(ValueError, match="no variables"):
        restore(path, {"model": object()}, partial=True)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (np.float32(12345), "bf16"),
        (np.float16(0.1), "float32"),
        (np.float32([1, 792]), "e4m3"),
        (np.float32([1, -np.inf]), "e4m3"),
        (np.array([0, -1e9], BF16), "float16"),
        (np.array([1e300]), "float32"),
        (np.r_[np.ones(2**19), 1e6], "float16"),
    ],
)
def test_single_values_and_tensors_that_would_overflow_are_left_as_stored(path, stored, dtype):
    save(path, {"kept": stored, "cast": [np.array([1.001, np.nan])]})
    with np.errstate(all="raise"):
        loaded = load(path, dtype=dtype)
    assert_same(loaded["kept"], stored)
    assert_same(loaded["cast.0"], cast(np.array([1.001, np.nan]), dtype))


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))
    return path.read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (pickle.dumps({"w": [1.0]}), "pickle"),
        (pickle.dumps({"w": [1.0]}, 2), "pickle"),
        (zipped, "zip archive"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (b"some notes about the model", "not a safetensors file"),
        (b'{"n_layer": 12}', "weight_map"),
        (
            with_header({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}, bytes(4)),
            "damaged",
        ),
        (
            with_header(
                {"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}, bytes(3)
            ),
            "F6_E2M3",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_named_with_the_cause(path, content, cause):
    path.write_bytes(content(path) if callable(content) else content)
    for read in (load, lambda path: restore(path, {"w": wrapper(0.0)})):
        with pytest.raises(ValueError, match=rf"weights\.bin.*{cause}"):
            read(path)


@pytest.mark.parametrize("content", ['{"weight_map": {"w": ', '{"a":' * 100_000, "[]"], ids=len)
def test_a_damaged_index_is_named(tmp_path, content):
    (index := tmp_path / "index.json").write_text(content)
    with pytest.raises(ValueError, match=r"index\.json.*damaged index"):
        load(index)


def test_a_truncated_file_that_starts_like_a_pickle_is_not_called_one(path):
    path.write_bytes(struct.pack("<Q", 0x280) + b'{"w":')
    with pytest.raises(ValueError, match="truncated"):
        load(path)


def test_tensors_are_found_after_packed_and_empty_ones(path):
    header = {
        "a": {"dtype": "U8", "shape": [2], "data_offsets": [5, 7]},
        "empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [5, 5]},
        "four": {"dtype": "F4", "shape": [2, 2], "data_offsets": [3, 5]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]},
    }
    path.write_bytes(with_header(header, bytes(range(7))))
    restore(path, nest := {"a": Variable(np.zeros(2, np.uint8))}, partial=True)
    assert nest["a"].tolist() == [5, 6]


def test_a_file_that_is_replaced_while_it_is_read_is_not_mixed_up(path):
    save(path, {"old": 1.0})
    with open_checkpoint(path) as checkpoint:
        save(path, {"a longer name": 2.0})
        assert checkpoint.files["old"].read("old", None) == 1


def test_a_shard_that_is_replaced_while_it_is_read_is_refused(sharded):
    with open_checkpoint(sharded) as checkpoint:
        save(sharded.with_name("part-2.safetensors"), {"b": 3.0})
        with pytest.raises(ValueError, match=r"part-2.*changed while being read. Load it again"):
            checkpoint.files["b"].read("b", None)
    assert load(sharded) == {"a": 1, "b": 3}


def test_the_suffix_does_not_decide_what_a_file_is(sharded):
    assert load(sharded.rename(sharded.with_name("index"))) == {"a": 1, "b": 2}
    save(sharded, {"c": 3.0})
    assert load(sharded) == {"c": 3}


def test_every_truncation_is_noticed(path):
    save(path, {"a": np.ones(3), "b": np.ones(3)})
    whole, nest = path.read_bytes(), as_variables({"a": np.zeros(3), "b": np.zeros(3)})
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        for read in (load, load_metadata, lambda path: restore(path, nest)):
            with pytest.raises(ValueError, match=r"weights\.bin.*truncated"):
                read(path)
    assert not nest["a"].any()


def test_a_header_length_that_looks_like_json_is_not_an_index(path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}).ljust(ord("{"))
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + b"\x07")
    assert load(path)["w"] == 7


@pytest.fixture
def sharded(tmp_path):
    save(tmp_path / "part-1.safetensors", {"a": 1.0}, metadata={"format": "pt"})
    save(tmp_path / "part-2.safetensors", {"b": 2.0})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}})
    )
    return index


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards(sharded, encoding):
    sharded.write_text("\r\n" + sharded.read_text(), encoding)
    assert load(sharded) == load(str(sharded.parent)) == {"a": 1, "b": 2}
    assert load_metadata(sharded) == {"format": "pt"}


@pytest.mark.parametrize(
    ("shard", "error", "message"),
    [
        ("part-3.safetensors", FileNotFoundError, "'part-3.safetensors' is missing"),
        pytest.param("9" * 5000, FileNotFoundError, "is missing", id="too long"),
        ("part-2.safetensors", ValueError, "'a'.*lacks it"),
        *(
            (shard, ValueError, "no file in its folder")
            for shard in ("../part-1.safetensors", "..\\x", "C:x", "/x", "x/", ".", "..", "", 3)
        ),
    ],
)
def test_bad_indexes(sharded, shard, error, message):
    sharded.write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(error, match=rf"index\.json.*{message}"):
        load(sharded)


def test_folders(sharded):
    folder = sharded.parent
    sharded.unlink()
    with pytest.raises(ValueError, match="several files"):
        load(folder)
    (cache := folder / "cache").mkdir()
    with pytest.raises(FileNotFoundError, match=r"cache.*safetensors"):
        load(cache)
    (cache / "only.safetensors").symlink_to(folder / "part-1.safetensors")
    (cache / "._only.safetensors").touch()  # as macOS leaves them
    assert load(cache) == {"a": 1}
    with pytest.raises(FileNotFoundError, match="absent"):
        load(folder / "absent")


@pytest.mark.parametrize(
    ("nest", "metadata", "error", "message"),
    [
        ({"a.b": 1.0, "a": {"b": 2.0}}, None, ValueError, "'a.b'"),
        ({1: 1.0, "1": 2.0}, None, ValueError, "'1'"),
        ({"__metadata__": 1.0}, None, ValueError, "reserved"),
        ({"a": "text"}, None, TypeError, "metadata="),
        ({"a": object()}, None, TypeError, "object"),
        ({"a": np.ones(1, "float8_e3m4")}, None, TypeError, "float8_e3m4"),
        ({"a": np.ones(3, "float4_e2m1fn")}, None, ValueError, "pairs"),
        (np.ones(1), None, TypeError, "give an array a name.*save_weights"),
        ({"a": 1.0}, {"step": 1}, TypeError, "strings"),
    ],
)
def test_bad_saves_leave_the_earlier_file(path, nest, metadata, error, message):
    save(path, {"old": 1.0})
    with pytest.raises(error, match=message):
        save(path, nest, metadata=metadata)
    assert load(path) == {"old": 1}
    assert os.listdir(path.parent) == [path.name]


def test_a_narrow_load_never_holds_the_wide_weights(path):
    tensors = [np.ones(2**21, F32)] * 2
    save(path, tensors)
    assert peak_bytes(lambda: load(path, dtype=BF16)) < 0.75 * sum(x.nbytes for x in tensors)


def test_restore_is_undone_if_a_variable_refuses(path):
    class Frozen(DistributedVariable):
        def assign(self, value):
            raise PermissionError

    save(path, [1.0, 1.0])
    nest = [wrapper(0.0), Frozen([Variable(0.0)])]
    with pytest.raises(PermissionError):
        restore(path, nest)
    assert nest[0] == 0


def test_tied_variables_need_equal_arrays(path):
    tied = [wrapper(0.0)] * 2
    save(path, [1.0, 2.0])
    with pytest.raises(ValueError, match="'0' and '1' are one variable"):
        restore(path, tied)
    assert tied[0] == 0
    save(path, [2.0, 2.0])
    restore(path, tied)
    assert tied[0] == 2


def test_numpy_does_not_save_a_rounded_master(tmp_path):
    v, path = wrapper([1.001]), tmp_path / "v.npz"
    master = np.array([1.001], F32)
    with scope(F16):
        v.tofile(path)
        assert_same(np.fromfile(path, F32), master)
        v.dump(path)
        assert_same(pickle.loads(path.read_bytes()), master)
    for dtype in (F16, F64):
        with scope(dtype):
            np.savez(path, out=v, view=v.T, n=Variable(1))
        with np.load(path) as saved:
            assert_same(saved["out"], master)
            assert_same(saved["view"], master)


def test_an_npz_file_is_a_nest(path, tmp_path):
    np.savez(tmp_path / "w.npz", w=[1.001])
    with np.load(tmp_path / "w.npz") as saved:
        assert_same(cast(saved, F16)["w"], np.float16([1.001]))
        save(path, saved)
    assert load(path) == {"w": 1.001}
