"""An error about a file gives the cause, the entry and advice that works."""

import collections
import json
import os
import pickle
import re
import struct

import h5py
import numpy as np
import pytest
from support import run_python

from autocast import Variable, load, load_metadata, restore, save

ENTRY = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def write(path, header, size):
    """Write a header, and that many bytes of zeros, which take no room on the disk."""
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + size)


@pytest.mark.parametrize("code", ["F12_E5M6", "F6_E2M3", "u8"])
def test_a_dtype_that_is_not_known_stops_only_its_own_tensor(path, code):
    odd = {"dtype": code, "shape": [4], "data_offsets": [1, 4]}
    write(path, {"__metadata__": {"a": "b"}, "w": ENTRY, "odd": odd}, 4)
    with pytest.raises(ValueError, match=f"'odd' has the dtype '{code}'.*BF16.*partial=True"):
        load(path)
    restore(path, nest := {"w": Variable([7])}, partial=True)
    assert (nest["w"].tolist(), load_metadata(path)) == ([0], {"a": "b"})


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        *(
            ({"w": entry}, 1, "'w' is .* should be an object with a dtype, a shape and two")
            for entry in [
                [*ENTRY.values()],
                None,
                {"dtype": "U8", "shape": [1]},
                ENTRY | {"dtype": {"U8": None}},
                *(ENTRY | {"shape": x} for x in (1, [True], [1.0], [-1, -1], [1] * 65)),
                *(ENTRY | {"data_offsets": x} for x in ([1, 0], [0, 1, 1], "01", [0, "1"])),
            ]
        ),
        ({"w": ENTRY | {"shape": [2]}}, 1, r"'w' has 1 bytes for U8 of shape \[2\]"),
        ({"w": ENTRY | {"dtype": "F4"}}, 1, "'w' has 1 bytes for F4"),
        ({"v": ENTRY, "w": ENTRY}, 1, "'w' does not start where"),
        ({"w": ENTRY | {"data_offsets": [1, 2]}}, 2, "'w' does not start where"),
        ({"w": ENTRY}, 2, "it has 70 bytes, but its header describes 69"),
        ({"__metadata__": {"step": 7}}, 0, "{'step': 7}, but should map strings to strings"),
        ({"__metadata__": []}, 0, "should map strings to strings"),
        ({"\ud800": ENTRY}, 1, "surrogates"),
    ],
)
def test_a_damaged_header_is_explained(path, header, size, cause):
    write(path, header, size)
    for read in (load, load_metadata, lambda path: restore(path, {"w": Variable([0])})):
        with pytest.raises(ValueError, match=f"weights'.*{cause}.*save it again"):
            read(path)


def test_a_pipe_is_refused_without_waiting(path):
    os.mkfifo(path)
    done = run_python(f"import autocast; autocast.load({str(path)!r})", check=False)
    assert re.search("ValueError.*not a regular file", done.stderr)


def under_a_memory_limit(path, call):
    """Return what `call` prints or raises, with 250 MB of address space to spare."""
    code = f"""
        import resource, autocast
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 250_000_000,) * 2)
        path = {str(path)!r}
        try:
            print({call})
        except ValueError as error:
            print(error)
    """
    return run_python(code).stdout


def test_a_file_larger_than_the_address_space_can_be_read_in_part(path):
    large = {"dtype": "U8", "shape": [2**32], "data_offsets": [1, 2**32 + 1]}
    write(path, {"__metadata__": {"a": "b"}, "w": ENTRY, "large": large}, 2**32 + 1)
    restored = "autocast.restore(path, {'w': (w := autocast.Variable([7]))}, partial=True) or w[0]"
    assert (
        under_a_memory_limit(path, f"autocast.load_metadata(path), {restored}") == "{'a': 'b'} 0\n"
    )


@pytest.mark.parametrize("is_index", [False, True])
def test_a_header_that_does_not_fit_in_memory_is_refused(path, is_index):
    text = '{"w":[' + "{}," * 6_000_000 + "{}]}"
    path.write_text(text) if is_index else write(path, text, 0)
    assert "does not fit in memory" in under_a_memory_limit(path, "autocast.load(path)")


def test_a_header_too_large_to_be_read_is_not_written(path):
    save(path, {"old": 1.0})
    text = "x" * 100_000_000
    with pytest.raises(ValueError, match=r"100 MB.*array of bytes"):
        save(path, {}, metadata={"notes": text})
    assert (load(path), os.listdir(path.parent)) == ({"old": 1}, [path.name])
    save(path, {"notes": np.frombuffer(text.encode(), np.uint8)})
    assert load(path)["notes"].size == len(text)
    path.unlink()


def as_hdf5(file):
    with h5py.File(file, "w") as hdf5:
        hdf5["w"] = np.ones(2)


def from_hdf5(path):
    with h5py.File(path) as hdf5:
        save(path.with_name("new"), hdf5)


@pytest.mark.parametrize(
    ("create", "advice", "follow"),
    [
        (as_hdf5, "Read it with h5py, then write it with autocast.save", from_hdf5),
        (
            lambda file: np.save(file, np.ones(2)),
            "`np.load(path)`",
            lambda path: save(path.with_name("new"), {"w": np.load(path)}),
        ),
        (
            lambda file: pickle.dump({"w": np.ones(2)}, file),
            "unpickle it where you trust it, and write its arrays with autocast.save",
            lambda path: save(path.with_name("new"), pickle.loads(path.read_bytes())),
        ),
    ],
    ids=["hdf5", "npy", "pickle"],
)
def test_other_formats_can_be_converted_as_advised(path, create, advice, follow):
    with path.open("w+b") as file:
        create(file)
    with pytest.raises(ValueError, match=re.escape(advice)):
        load(path)
    follow(path)
    assert load(path.with_name("new"))["w"].tolist() == [1, 1]


MASKED = np.ma.array([1.0, 2.0], mask=[0, 1])
MAPPING = collections.UserDict({0: 1.0})
ODD = np.ones(3, "float4_e2m1fn")


@pytest.mark.parametrize(
    ("nest", "metadata", "message", "mended_nest", "mended_metadata"),
    [
        (np.ones(1), None, "give an array a name", {"weights": np.ones(1)}, None),
        ({1: 1.0, "1": 2.0}, None, "'1': rename one", {1: 1.0, "one": 2.0}, None),
        ({"__metadata__": 1.0}, None, "rename the entry", {"metadata": 1.0}, None),
        ({"a": "text"}, None, "'a'.*str.*put text in metadata=", {}, {"a": "text"}),
        (
            {"a": np.ones(1, "c16")},
            None,
            "'a'.*complex128.*complex64",
            {"a": np.ones(1, "c8")},
            None,
        ),
        ({"a": 2**70}, None, "'a'.*int.*float64", {"a": float(2**70)}, None),
        ({"a": MASKED}, None, r"'a'.*filled\(np.nan\)", {"a": MASKED.filled(np.nan)}, None),
        ({"a": ODD}, None, "'a'.*pad the last axis", {"a": np.pad(ODD, (0, 1))}, None),
        ({}, {"step": 1}, "'step'.*Convert with str", {}, {"step": str(1)}),
        ({"a": MAPPING}, None, "'a'.*convert it with dict", {"a": dict(MAPPING)}, None),
        ({}, "text", "must be a dict of strings", {}, {"note": "text"}),
        ({"\ud800": 1.0}, None, "ud800.*ascii", {ascii("\ud800"): 1.0}, None),
        ({}, {"a": "\ud800"}, "ud800.*ascii", {}, {"a": ascii("\ud800")}),
    ],
)
def test_what_cannot_be_saved_can_be_mended_as_advised(
    path, nest, metadata, message, mended_nest, mended_metadata
):
    with pytest.raises((TypeError, ValueError), match=message):
        save(path, nest, metadata=metadata)
    assert not os.listdir(path.parent)
    save(path, mended_nest, metadata=mended_metadata)
    assert len(load(path)) == len(mended_nest)
    assert load_metadata(path) == (mended_metadata or {})
