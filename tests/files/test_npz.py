"""An .npz file loads as NumPy loads it, but never a pickle, nor much more than its own size."""

import io
import zipfile

import gguf
import numpy as np
import pytest
from support import BF16, F32, assert_same, peak_bytes

from autocast import Variable, load, load_metadata, restore, save

WEIGHT = np.random.default_rng(0).normal(0, 1, (4200, 64)).astype(F32)
SMALL = WEIGHT[:6]
writers = pytest.mark.parametrize("write", [np.savez, np.savez_compressed])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.npz"


@writers
@pytest.mark.parametrize("mmap", [False, True])
def test_arrays_are_as_numpy_gives_them(path, write, mmap):
    arrays = {x: SMALL.astype(x) for x in "f2 f4 >f4 f8 >i2 ? c16 U3".split()}
    arrays |= {"columns": SMALL.reshape(2, 3, 64).T, "empty": SMALL[:0], "a/b.npy": np.array(7)}
    write(path, **arrays, records=np.ones(2, "i2,>f4"))
    loaded = load(path, mmap=mmap)
    assert [*loaded] == [*arrays, "records"] and load_metadata(path) == {}
    assert loaded["records"].tolist() == [(1, 1), (1, 1)]
    for name, array in arrays.items():
        assert_same(loaded[name], array)
    assert loaded["f4"].flags.writeable != (mmap and write is np.savez)
    write(path)
    assert load(path) == {}


@writers
@pytest.mark.parametrize("weight", [WEIGHT, np.asfortranarray(WEIGHT), WEIGHT.astype(">f8")])
def test_arrays_are_converted_and_restored(path, write, weight):
    write(path, w=weight)
    assert_same(load(path, dtype=BF16)["w"], WEIGHT.astype(BF16))
    blocks = gguf.quantize(WEIGHT, gguf.GGMLQuantizationType.Q8_0)
    assert_same(load(path, weights="q8_0")["w"].to_blocks(), blocks)
    restore(path, nest := {"w": Variable(np.zeros_like(WEIGHT))})
    assert_same(nest["w"].numpy(), WEIGHT)


@pytest.mark.parametrize(
    ("odd", "cause"), [(np.array([print]), "is a pickle"), (SMALL.astype(BF16), "such as bfloat16")]
)
def test_what_is_not_numbers_stops_only_its_own_array(path, odd, cause):
    np.savez(path, w=SMALL, odd=odd)
    with pytest.raises(ValueError, match=f"'odd' has the dtype.*{cause}.*partial=True"):
        load(path)
    restore(path, nest := {"w": np.zeros_like(SMALL)}, partial=True)
    assert_same(nest["w"], SMALL)


def test_an_archive_that_expands_too_far_is_refused(path, monkeypatch):
    np.savez_compressed(path, w=np.zeros(10**6))
    assert load(path)["w"].size == 10**6
    monkeypatch.setattr("autocast._checkpoint.npz_file._ALWAYS_ALLOWED_BYTES", 10**6)
    with pytest.raises(ValueError, match=r"to 8,000,128.*100 times.*save\(new_path, np.load"):
        load(path)
    with np.load(path) as trusted:
        save(path.with_name("new"), trusted)
    assert load(path.with_name("new"))["w"].size == 10**6


def npy(shape, descr="|u1"):
    file, header = io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "claims", "cause"),
    [
        (npy((2**40,)), {}, "has 0 bytes for uint8"),
        (npy((2**40,)), {"file_size": 2**40 + 128}, "would unpack"),
        (npy((10**5,)) + bytes(20_000), {"file_size": 10**5 + 128}, "ends too soon"),
        (npy((1,)) + bytes(5_000_000), {"file_size": 129}, "CRC"),
        (npy((-1, -1)) + b"1", {}, "of shape"),
        (npy((1,) * 65) + b"1", {}, "of shape"),
        (npy((0, 2**63)), {}, "cannot hold the shape"),
        (npy((2**60,), "<U0"), {}, "has the dtype"),
        (npy((1,), "nonsense"), {}, "damaged"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + bytes(5_000_000), {}, "damaged"),
        (b"\x93NUMPY\x01\x00\x00\x10" + b"(" * 4096, {}, "damaged"),
        (b"\x93NUMPY\x09\x00", {}, "version"),
        (npy((0,)), {"compress_type": zipfile.ZIP_BZIP2}, "compressed by a method"),
        (npy((0,)), {"flag_bits": 1}, "encrypted"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_false_claims_are_refused_in_little_memory(path, content, claims, cause):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", content)
        for field, value in claims.items():
            setattr(archive.getinfo("w.npy"), field, value)

    def refused():
        with pytest.raises(ValueError, match=rf"weights\.npz.*{cause}"):
            load(path)

    assert peak_bytes(refused) < 3_000_000


@writers
def test_a_file_that_is_cut_or_changed_anywhere_loads_right_or_is_refused(path, write):
    write(path, w=SMALL[0, :2])
    whole = path.read_bytes()
    changed = (whole[:i] + bytes([255 - x]) + whole[i + 1 :] for i, x in enumerate(whole))
    for content in (*changed, *(whole[:i] for i in range(0, len(whole), 9))):
        path.write_bytes(content)
        try:
            [loaded] = load(path).values()
        except ValueError as error:
            assert "weights.npz" in str(error)
        else:
            assert_same(loaded, SMALL[0, :2])
