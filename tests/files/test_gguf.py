"""GGUF files load as the gguf package reads them, and a bad one is refused quickly."""

import json
import struct
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_cases import random_blocks, write_gguf
from support import BF16, F16, F32, assert_same, peak_bytes, run_python

from autocast import QuantizedArray, Variable, load, load_metadata, restore

KEPT = "Q8_0 Q5_0 Q4_0 IQ4_NL MXFP4 Q4_1 Q5_1 Q4_K Q5_K Q6_K".split()
DECODED = "Q2_K Q3_K IQ4_XS IQ2_XXS IQ1_M TQ1_0 NVFP4".split()
WEIGHT = np.random.default_rng(0).normal(0, 1, (3, 64)).astype(F32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("kind", KEPT + DECODED)
def test_blocks_are_kept_or_decoded(path, kind):
    write_gguf(path, {"w": (stored := random_blocks(Type[kind], 2, 3, 512))})
    values = gguf.dequantize(*stored)
    for options in ({}, {"weights": "stored"}, {"mmap": True}, {"dtype": BF16}):
        loaded = load(path, **options)["w"]
        if kind in KEPT:
            assert (type(loaded), loaded.format, loaded.axis) == (QuantizedArray, kind, 2)
            assert_same(loaded.to_blocks(), stored[0])
            assert_same(loaded.dequantize(), values)
        else:
            assert_same(loaded, values.astype(options.get("dtype", F32)))
    assert_same(load(path, weights="float32")["w"], values)
    restore(path, nest := {"w": Variable(np.zeros_like(values))})
    assert_same(nest["w"].numpy(), values)


@pytest.mark.parametrize("kind", ["Q6_K", "Q3_K"])
def test_blocks_are_quantized_anew_in_parts(path, kind):
    write_gguf(path, {"w": (stored := random_blocks(Type[kind], 1100, 256))})
    expected = gguf.quantize(gguf.dequantize(*stored), Type.Q4_0)
    assert_same(load(path, weights="q4_0")["w"].to_blocks(), expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_names_order_and_plain_tensors_are_as_stored(path, mmap):
    arrays = {f"z.{x}": (9 * WEIGHT).astype(x) for x in "f2 f4 f8 i1 i2 i4 i8".split()}
    arrays |= {"blk.0.attn_q.weight": WEIGHT, "empty": WEIGHT[:0], "é": WEIGHT[0]}
    write_gguf(path, arrays | {"brain": (WEIGHT.astype(BF16).view(np.uint8), Type.BF16)})
    loaded = load(path, mmap=mmap)
    assert [*loaded] == [*arrays, "brain"]
    for name, array in (arrays | {"brain": WEIGHT.astype(BF16)}).items():
        assert_same(loaded[name], array)
    assert loaded["z.f4"].flags.writeable != mmap
    assert_same(load(path, dtype=F16)["z.f4"], arrays["z.f2"])


def test_a_count_of_tensors_that_reads_as_a_brace(path):
    write_gguf(path, {str(i): WEIGHT[0] for i in range(ord("{"))})
    assert len(load(path)) == ord("{")


def test_metadata_is_as_stored(path):
    metadata = {"n": 7, "x": 0.5, "on": True, "text": "é", "none": "", "words": ["a", "", "été"]}
    write_gguf(path, {}, metadata | {"ints": [1, -2], "floats": [0.25], "byte": [b"\xff"]})
    expected = {"general.architecture": "llama", **metadata, "ints": [1, -2], "floats": [0.25]}
    assert repr(load_metadata(path)) == repr(expected | {"byte": ["\udcff"]})


def test_a_vocabulary_takes_no_memory_until_it_is_asked_for(path):
    write_gguf(path, {"w": WEIGHT}, {"tokens": (tokens := [*map(str, range(20_000))])})
    assert load_metadata(path)["tokens"] == tokens
    assert_same(load(path)["w"], WEIGHT)
    assert peak_bytes(lambda: load(path)) < 200_000


def test_a_type_that_cannot_be_decoded_stops_only_its_own_tensor(path):
    write_gguf(path, {"w": WEIGHT, "odd": random_blocks(Type.Q8_K, 1, 256)})
    with pytest.raises(ValueError, match=r"'odd' has the dtype 'Q8_K'.*partial=True"):
        load(path)
    restore(path, nest := {"w": np.zeros_like(WEIGHT)}, partial=True)
    assert_same(nest["w"], WEIGHT)


def test_a_split_model_loads_whole_from_any_part(path):
    write_gguf(path, arrays := {x: WEIGHT + i for i, x in enumerate("abc")}, split_max_tensors=1)
    first, second, third = parts = sorted(path.parent.iterdir())
    for part in parts:
        assert load_metadata(part)["general.architecture"] == "llama"
        np.testing.assert_equal(load(part), arrays)
    third.rename(path)
    with pytest.raises(FileNotFoundError, match=r"'model-00003-of-00003\.gguf' is missing"):
        load(first)
    with pytest.raises(ValueError, match=r"one of 3 parts.*Give each its name"):
        load(path)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match="not those of one model"):
        load(first)


def test_without_the_package_the_error_says_what_to_install(path, monkeypatch):
    write_gguf(path, {})
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "autocast._checkpoint.gguf_header", raising=False)
    with pytest.raises(ImportError, match=r"model\.gguf.*pip install gguf"):
        load(path)


def test_a_file_that_is_cut_or_changed_anywhere_loads_or_is_refused(path):
    write_gguf(path, {"w": random_blocks(Type.Q4_0, 16, 32)}, {"a": ["b"], "c": [1]})
    whole = path.read_bytes()
    for end in [*range(0, 200, 3), len(whole) - 1]:
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"model\.gguf.*(truncated|empty)"):
            load(path)
    for place in range(len(whole) - 16 * 18):
        path.write_bytes(whole[:place] + bytes([255 - whole[place]]) + whole[place + 1 :])
        try:
            load(path), load_metadata(path)
        except ValueError as error:
            assert "model.gguf" in str(error)


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def listed(kind, count):
    return text(b"key") + struct.pack("<IIQ", 9, kind, count)


def tensor(shape, kind=0, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


BAD_HEADERS = [
    (header(version=1), "version 1"),
    (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    (header(keys=2**60), "keys of metadata, and the limit is 16,384"),
    (header(tensors=2**60), "tensors, and the limit is 16,384"),
    (header(keys=1) + struct.pack("<Q", 2**63), "bytes of metadata, and the limit is 100,000,000"),
    (header(keys=1) + text(b"key") + struct.pack("<IQ", 8, 10**8), "bytes of metadata"),
    (header(keys=1) + listed(8, 1) + struct.pack("<Q", 10**8), "bytes of metadata"),
    (header(keys=1) + listed(8, 2) + struct.pack("<Q", 2**64 - 1), "but its header needs"),
    (header(keys=1) + listed(8, 2**40), "items in lists, and the limit is 4,000,000"),
    (header(keys=1) + listed(0, 2**64 - 1), "items in lists"),
    (header(keys=1) + listed(9, 1) + struct.pack("<IQ", 9, 1) * 5000, "nested lists"),
    (header(keys=1) + listed(77, 1), "77 is not a valid"),
    (header(keys=2) + listed(0, 0) * 2, "Duplicate key"),
    (header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment"),
    (header(1) + text(b"w") + struct.pack("<I", 10**7), "axes in a tensor, and the limit is 4"),
    (header(1) + tensor([2**32, 2**32]), "values in a tensor"),
    (header(1) + tensor([0, 2**63]), "values in a tensor"),
    (header(1) + tensor([2**20, 2**20]), "but its header needs 4,398,046,511,200"),
    (header(1) + tensor([1], offset=2**64 - 1), "but its header needs"),
    (header(1) + tensor([32], kind=999), "'w' has the type 999"),
    (header(1) + tensor([256], kind=Type.Q8_K), "'w' has the dtype 'Q8_K'"),
    (header(1) + tensor([33], kind=Type.Q4_0), "not a multiple of Q4_0"),
    (header(1) + tensor([], kind=Type.Q4_0), "damaged"),
    (header(2) + tensor([1]) * 2, "duplicated tensor"),
    (header(2) + tensor([64]) + tensor([64], offset=32, name=b"v"), "'w' and 'v' overlap"),
    (b"lmgg", "not a safetensors file"),
]


def test_bad_headers_are_refused_under_caps_on_memory_and_time(tmp_path):
    """Each is followed by 120 MB of zeros, which read as endless empty keys and strings."""
    paths = [str(tmp_path / str(i)) for i in range(len(BAD_HEADERS) + 1)]
    sizes = [120_000_000] * len(BAD_HEADERS) + [2**32]
    cases = [*BAD_HEADERS, (header(), "more address space")]
    for path, size, (start, _) in zip(paths, sizes, cases, strict=True):
        with open(path, "wb") as file:
            file.write(start)
            file.truncate(size)
    code = f"""
        import json, resource, autocast, gguf
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for path in {paths}:
            try:
                autocast.load(path)
            except ValueError as error:
                print(json.dumps(str(error)))
    """
    errors = map(json.loads, run_python(code, PYTHONWARNINGS="error").stdout.splitlines())
    for path, (_, cause), error in zip(paths, cases, errors, strict=True):
        assert path in error and cause in error
