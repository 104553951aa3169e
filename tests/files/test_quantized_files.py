"""`load` quantizes or maps as it reads, and QuantizedArrays survive `save`."""

import io
import json
import os

import gguf
import numpy as np
import pytest
import safetensors.numpy
from block_cases import ALL, AS_GGUF_WRITES, decoded, ggml_type, made, quantized_arrays
from hypothesis import given
from hypothesis.extra import numpy as hnp
from support import BF16, F16, F32, F64, assert_same, peak_bytes, scope, wrapper

from autocast import QuantizedArray, load, load_metadata, quantize, restore, save

KEY = "autocast_quantized"
WEIGHT = np.random.default_rng(0).normal(0, 1, (4200, 64)).astype(F32)  # more than one part
SMALL = WEIGHT[:4]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same_blocks(actual, expected):
    assert type(actual) is QuantizedArray and repr(actual) == repr(expected)
    assert_same(actual.to_blocks(), expected.to_blocks())


# Quantizing


@pytest.mark.parametrize(
    ("format", "dtype"), [*zip(AS_GGUF_WRITES, [F32, BF16, F16, F64], strict=True)]
)
def test_matrices_get_the_bytes_that_gguf_gives(path, format, dtype):
    stored, ids = WEIGHT.astype(dtype).reshape(2, -1, 64), np.ones((2, 32), int)
    save(path, {"w": stored, "b": SMALL[0], "ids": ids, "step": 12345.0})
    loaded = load(path, dtype=BF16, weights=format)
    assert_same(loaded["w"].to_blocks(), gguf.quantize(stored.astype(F32), ggml_type(format)))
    for name, expected in {
        "b": SMALL[0].astype(BF16),
        "ids": ids,
        "step": np.array(12345.0),
    }.items():
        assert_same(loaded[name], expected)


@pytest.mark.parametrize("shape", [(2, 48), (5, 1), (0, 32), (3, 0), (2, 300_001)])
def test_any_shape_is_quantized(path, shape):
    save(path, {"w": (weight := np.resize(WEIGHT, shape))})
    assert_same_blocks(load(path, weights="q4_0")["w"], quantize(weight, "q4_0"))


def test_patterns_choose_among_the_tensors_of_all_shards(path):
    save(path.with_name("a"), {"wte": SMALL, "inv_freq": SMALL[0], "h.0.mask": SMALL})
    save(path.with_name("b"), {"h.0.w": SMALL, "h.0.b": SMALL[0], "other": SMALL})
    index = {"weight_map": {"wte": "a", "other": "b"}}
    path.with_suffix(".safetensors.index.json").write_text(json.dumps(index))
    weights = {"inv_*": "float32", "wte": "bfloat16", "*.mask": None, "h.*": "Q8_0"}
    loaded = load(path.parent, dtype=F16, weights=weights)
    formats = {name: x.format for name, x in loaded.items() if type(x) is QuantizedArray}
    assert formats == {"wte": "bfloat16", "h.0.w": "q8_0", "h.0.b": "q8_0"}
    assert_same(loaded["inv_freq"], SMALL[0])
    for name in ("h.0.mask", "other"):
        assert_same(loaded[name], SMALL.astype(F16))


def test_a_pattern_that_matches_nothing_is_refused_before_any_tensor_is(path):
    save(path, {"mask": np.full((2, 32), -np.inf)})
    with pytest.raises(ValueError, match=r"'wte\.\*' matches no weight.*'mask'"):
        load(path, weights={"mask": "q8_0", "wte.*": "q8_0"})
    with pytest.raises(ValueError, match=r"cannot quantize 'mask'.*infinity"):
        load(path, weights="q8_0")


def test_bad_arguments_are_refused_before_the_file_is_looked_for(path):
    with pytest.raises(ValueError, match="'q3' is not a format"):
        load(path, weights="q3")
    with pytest.raises(TypeError, match="mmap must be True or False"):
        load(path, mmap="r")


def test_a_tensor_is_never_held_wide(path):
    save(path, {"w": np.ones((2048, 2048), F32)})
    assert peak_bytes(lambda: load(path, weights="q4_0")) < 2048**2 * 18 / 32 + 6e6


def test_only_a_long_load_shows_a_progress_bar(path, capsys, monkeypatch):
    save(path, {"w": WEIGHT, "too large": np.full(9, 1e9)})
    monkeypatch.setattr("autocast._checkpoint.loading.QUIET_SECONDS", 3600)
    load(path, dtype=F16)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("autocast._checkpoint.loading.QUIET_SECONDS", 0)
    load(path, dtype=F16)
    out, err = capsys.readouterr()
    assert not out and "Loading: 100%" in err and "1.08M/1.08M" in err


# Mapping


def test_only_what_needs_no_conversion_is_mapped(path):
    nest = {"h": WEIGHT.astype(BF16), "q": made("q4_0", WEIGHT.shape), "w": SMALL, "e": SMALL[:0]}
    save(path, nest)
    loaded = load(path, dtype=BF16, mmap=True)
    assert peak_bytes(lambda: load(path, dtype=BF16, mmap=True)) < 90_000 + io.DEFAULT_BUFFER_SIZE
    assert_same(loaded["h"], nest["h"])
    assert_same_blocks(loaded["q"], nest["q"])
    loaded["w"][0] = 0
    with pytest.raises(ValueError, match="read-only"):
        loaded["h"][0] = 0


def test_mapped_tensors_outlive_the_file(path):
    save(path, {"w": WEIGHT, "q": (q := made("q8_0", (9, 70)))})
    mapped = load(path, mmap=True)
    save(path, mapped | {"a": np.ones(1000)})
    assert_same(load(path)["w"], WEIGHT)
    save(path, {})
    path.unlink()
    assert_same(mapped["w"], WEIGHT)
    assert_same_blocks(mapped["q"], q)


def test_blocks_are_aligned_wherever_they_lie(path):
    save(path, {"a": np.ones(1, np.uint8), "q": (q := made("e4m3", (2, 128)))})
    assert_same_blocks(loaded := load(path, mmap=True)["q"], q)
    assert loaded.to_blocks().ctypes.data % 4 == 0


# Saving


@given(quantized_arrays(hnp.array_shapes(min_side=0, max_side=35)))
def test_a_quantized_array_comes_back_or_is_decoded(tmp_path_factory, q):
    path, turned = tmp_path_factory.getbasetemp() / "quantized", np.moveaxis(q, 0, -1)
    save(path, nest := {"turned": turned, "w": q})
    for options in ({}, {"mmap": True}, {"dtype": F16, "weights": "stored"}):
        loaded = load(path, **options)
        for name in nest:
            assert_same_blocks(loaded[name], nest[name])
    restore(path, masters := {name: wrapper(np.zeros(x.shape, F32)) for name, x in nest.items()})
    for name, array in load(path, weights={"*": "float32"}).items():
        assert_same(array, decoded(nest[name]))
        assert_same(masters[name].numpy(), decoded(nest[name]))


@pytest.mark.parametrize("format", ALL)
def test_other_readers_see_the_blocks(path, format):
    with scope(F16, weights="q4_0"):
        save(path, {"w": (q := made(format, (40, 3), axis=0))}, metadata={"a": "b"})
    [(name, tensor)] = safetensors.deserialize(path.read_bytes())
    assert (name, tensor["data"]) == ("w", q.to_blocks().tobytes())
    assert load_metadata(path) == {"a": "b"}
    assert_same_blocks(load(path)["w"], q)


def test_a_file_with_no_blocks_has_no_notes(path):
    save(path, {"w": SMALL})
    assert path.read_bytes() == safetensors.numpy.save({"w": SMALL})


def test_ties_are_stored_once_and_stay_ties(path):
    q = made("q8_0", (4, 64))
    save(path, nest := {"wte": q, "head": q.T, "again": q})
    first = path.read_bytes()
    save(path, dict(reversed(nest.items())))
    assert path.read_bytes() == first and len(safetensors.deserialize(first)) == 1
    for loaded in (load(path), load(path, weights="q4_0")):
        assert loaded["wte"] is loaded["again"]
        assert np.shares_memory(loaded["wte"].to_blocks(), loaded["head"].to_blocks())
    mixed = load(path, weights={"head": "float32"})
    assert_same(mixed["head"], decoded(q).T)
    assert_same_blocks(mixed["wte"], q)
    w = wrapper(np.zeros((4, 64), F32))
    restore(path, {"wte": w, "head": w.T, "again": w})
    assert_same(w.numpy(), decoded(q))


def test_blocks_keep_their_axis_in_another_format(path):
    save(path, {"w": (q := made("q8_0", (64, 5), axis=0))})
    assert_same_blocks(load(path, weights="q8_0")["w"], q)
    expected = gguf.quantize(decoded(q).T.copy(), ggml_type("q4_0"))
    assert_same(load(path, weights="q4_0")["w"].to_blocks(), expected)


def test_a_quantized_array_in_a_nest_must_have_the_files_values(path):
    save(path, {"base": (q := made("q4_0", (4, 64))), "adapter": SMALL})
    adapter = wrapper(np.zeros_like(SMALL))
    with pytest.raises(ValueError, match=r"'base'.*QuantizedArray.*cannot be changed"):
        restore(path, {"base": made("q4_0", (4, 64), seed=1), "adapter": adapter})
    assert not adapter.numpy().any()
    with scope(BF16):
        restore(path, {"base": q, "adapter": adapter})
    assert_same(adapter.numpy(), SMALL)


def test_the_key_of_the_notes_is_reserved(path):
    with pytest.raises(ValueError, match=f"{KEY}' is reserved"):
        save(path, {}, metadata={KEY: ""})
    assert not os.listdir(path.parent)


NOTE = {"format": "q4_0", "shape": [2, 32], "axis": 1}


def notes(version=1, **tensors):
    return json.dumps({"version": version, "tensors": tensors})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (notes(2), "version 2.*reads version 1. Upgrade autocast"),
        (notes(w=NOTE | {"format": "q1_9"}), "'w' is in the format 'q1_9'.*Upgrade autocast"),
        *((x, "damaged") for x in ("{", "[]", "[" * 9999, '{"version": 1}')),
        *((notes(x), "needs the version 1") for x in (0, "1", True, None)),
        (notes(w=NOTE | {"shape": [2, 33]}), r"damaged.*needs \('U8', \(2, 36\)\)"),
        (notes(w=NOTE | {"format": "float16", "shape": [2, 18]}), r"needs \('F16'"),
        *(
            (notes(w=NOTE | x), "needs a format, a shape and an axis")
            for x in ({"axis": 2}, {"axis": -1}, {"shape": [2, 10**400]}, {"format": []})
        ),
        (notes(v=NOTE), "'v'.*has no tensor"),
        (notes(v={"same_as": "v", "axes": [0, 1]}), "'v'.*no transpose"),
        (notes(w=NOTE, v={"same_as": "w", "axes": [0, 0]}), "'v'.*no transpose"),
    ],
    ids=lambda x: x[:20],
)
def test_a_later_version_or_damaged_notes_are_explained(path, text, cause):
    safetensors.numpy.save_file({"w": np.zeros((2, 18), np.uint8)}, path, {KEY: text})
    for read in (load, load_metadata, lambda path: restore(path, {"w": np.zeros((2, 32))})):
        with pytest.raises(ValueError, match=rf"model\.safetensors.*{cause}"):
            read(path)
