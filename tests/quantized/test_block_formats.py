"""The bytes of each format, against gguf and ml_dtypes."""

import gguf
import numpy as np
import pytest
from block_cases import (
    ALL,
    AS_GGUF_WRITES,
    WRITTEN,
    decoded,
    ggml_type,
    made,
    quantized_arrays,
    written_formats,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    COPIERS,
    E4M3,
    F16,
    F32,
    F64,
    assert_same,
    lay_out,
    layouts,
    peak_bytes,
    quiet,
    scope,
    seeds,
    wrapper,
)

import autocast
from autocast import quantize
from autocast._numerics.dispatch.quantized import from_blocks
from autocast._numerics.formats import BLOCK_FORMATS
from autocast._numerics.kernels import blocks as kernels

any_shapes = hnp.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=70)
SCALED = [name for name in WRITTEN if "float" not in name]


def awkward(seed, rows):
    """Rows of two blocks, of many sizes, with ties, zeros and values next to powers of two."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 1, (rows, 64))
    x[1::4] = rng.integers(-16, 17, x[1::4].shape) / 2
    x[2::8, :32] = np.where(rng.random(32) < 0.5, 0.0, -0.0)
    x[3::8] = np.clip(x[3::8], -1, 1) * (1 - rng.integers(0, 12, (len(x[3::8]), 1)) * 2.0**-24)
    return (x * 2.0 ** rng.integers(-6, 12, (rows, 1))).astype(F32)


def test_the_cases_cover_the_table():
    assert sorted(ALL) == sorted(BLOCK_FORMATS)


@pytest.mark.parametrize("name", AS_GGUF_WRITES)
@given(seeds, st.integers(1, 40))
def test_the_bytes_are_those_of_gguf(name, seed, rows):
    x = awkward(seed, rows)
    np.testing.assert_array_equal(quantize(x, name).to_blocks(), gguf.quantize(x, ggml_type(name)))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_sixteen_bits_are_those_of_the_cast(dtype):
    x = awkward(0, 9) / 4
    q = quantize(x, dtype.name)
    assert q.format == dtype.name and q.format == dtype and q.nbytes == 2 * x.size
    np.testing.assert_array_equal(q.to_blocks(), x.astype(dtype).view(np.uint8))


@pytest.mark.parametrize("name", ALL)
@quiet
def test_any_bytes_decode_as_they_do_for_gguf(name):
    format = BLOCK_FORMATS[name]
    blocks = np.random.default_rng(1).integers(0, 256, (400, 3 * format.block_bytes), np.uint8)
    q = from_blocks(blocks, format, (400, 3 * format.block_size), 1)
    assert_same(q.dequantize(), decoded(q))


@pytest.mark.native
@pytest.mark.parametrize("name", SCALED)
def test_c_encodes_as_the_reference_does(name, monkeypatch):
    x = awkward(2, 3000)[:, :50]
    x[::7] *= 1e-6
    x[::11] *= 1e-38
    on_kernel = quantize(x, name).to_blocks()
    monkeypatch.setattr(kernels, "KINDS", {})
    np.testing.assert_array_equal(on_kernel, quantize(x, name).to_blocks())


@given(written_formats, any_shapes, st.data(), layouts, st.sampled_from([F32, F64, BF16]))
def test_blocks_run_along_any_axis_of_any_shape(name, shape, data, layout, dtype):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = np.random.default_rng(data.draw(seeds)).normal(0, 1, shape).astype(dtype)
    q = quantize(lay_out(x, layout), name.upper(), axis=axis)
    assert (q.shape, q.ndim, q.axis, q.format) == (shape, len(shape), axis % len(shape), name)
    rows = np.moveaxis(x.astype(F32), axis, -1)
    padded = np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, -shape[axis] % q.format.block_size)])
    np.testing.assert_array_equal(q.to_blocks(), quantize(padded, name).to_blocks())
    assert q.nbytes == q.to_blocks().size == padded.size * q.format.bits / 8
    assert_same(q.dequantize(), decoded(q))


@pytest.mark.parametrize("shape", [(2, 48), (5, 1), (0, 32), (3, 0)])
@pytest.mark.parametrize("name", WRITTEN)
def test_short_blocks_and_no_rows_multiply(name, shape):
    q = quantize(np.full(shape, 0.5), name)
    np.testing.assert_allclose(q @ np.ones(shape[1], F32), [shape[1] / 2] * shape[0], 2e-3)
    np.testing.assert_allclose(np.ones(shape[0], F32) @ q, [shape[0] / 2] * shape[1], 2e-3)


@pytest.mark.parametrize(
    ("name", "error"),
    [("q8_0", 0.006), ("e4m3", 0.027), ("q5_0", 0.044), ("iq4_nl", 0.077), ("q4_0", 0.087)],
)
def test_the_error_on_normal_values(name, error):
    x = np.random.default_rng(0).normal(0, 0.02, (256, 256)).astype(F32)
    found = np.linalg.norm(decoded(quantize(x, name)) - x) / np.linalg.norm(x)
    assert 0.85 * error < found < error


def test_iq4_nl_has_the_nearest_codes_and_beats_a_scale_from_the_extreme():
    x = np.random.default_rng(0).standard_t(4, (500, 32)).astype(F32)
    levels, q = np.array(gguf.quants.IQ4_NL.kvalues), quantize(x, "iq4_nl")

    def errors(scales):
        return np.abs(x[..., None] - scales[..., None] * levels).min(-1)

    np.testing.assert_allclose(
        np.abs(decoded(q) - x), errors(q.to_blocks()[:, :2].copy().view("<f2")), atol=1e-6
    )
    extremes = np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1)
    assert (((decoded(q) - x) ** 2).sum(1) <= 1.001 * (errors(extremes / -127) ** 2).sum(1)).all()


def test_e4m3_has_scales_and_so_keeps_small_weights():
    x = np.random.default_rng(0).normal(0, 1e-4, (4, 128)).astype(F32)
    scales = np.abs(x).max(1, keepdims=True) / 448
    assert_same(quantize(x, "float8_e4m3fn").dequantize(), (x / scales).astype(E4M3) * scales)


def test_mxfp4_rounds_a_tie_towards_zero():
    ties = np.array([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    for sign in (1, -1):
        found = quantize(sign * ties, "mxfp4").dequantize()
        np.testing.assert_array_equal(found, sign * np.array([6, 0, 0.5, 1, 1.5, 2, 3, 4]))


@pytest.mark.parametrize("small", [0, 1e-38, 1e-44])
@pytest.mark.parametrize("name", SCALED)
def test_a_block_of_nothing_is_zeros(name, small):
    x = np.ones((2, 256), F32)
    x[0, :128] = small
    np.testing.assert_array_equal(decoded(quantize(x, name))[0, :128], 0)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        *[(name, x, "NaN, infinity") for name in WRITTEN for x in (np.nan, -np.inf, 1e300)],
        *[(name, 1e7, "overflows") for name in ("q8_0", "q5_0", "q4_0", "iq4_nl", "float16")],
        ("mxfp4", np.finfo(F32).min, "overflows"),
    ],
)
def test_a_value_that_cannot_be_held_names_its_tensor(name, value, cause):
    x = np.ones((40, 40))
    x[39, 39] = value
    with pytest.raises(ValueError, match=f"'h.0.w' to {name}.*{cause}"):
        quantize({"h": [{"w": x}]}, name)


@pytest.mark.parametrize(
    ("name", "size"),
    [("q8_0", 1e-5), ("q4_0", 1e-6), ("iq4_nl", 1e-5), ("float16", 1e-7), ("mxfp4", 1e-39)]
    + [(name, 1e-44) for name in WRITTEN],
)
def test_underflow_of_a_whole_tensor_is_refused(name, size):
    x = np.random.default_rng(0).normal(0, size, (8, 128)).astype(F32)
    with pytest.raises(ValueError, match=r"'w'.*underflow loses \d+%"):
        quantize({"w": x}, name)
    x[0] = 1
    assert quantize({"w": x}, name)["w"].format == name


def test_a_bare_name_is_for_matrices_of_floats():
    nest = {"w": np.ones((2, 32)), "b": np.ones(32), "ids": np.eye(2, dtype=int), "n": 1.5}
    found = quantize(nest, "q8_0")
    assert found.pop("w").format == "q8_0"
    assert all(found[key] is nest[key] for key in found)


def test_a_bare_name_leaves_what_padding_would_swell():
    nest = {"conv": np.ones((128, 64, 3, 3), F32), "head": np.ones((768, 2), F32)}
    small = quantize(nest, "q8_0")
    assert small["conv"] is nest["conv"] and small["head"].format == "q8_0"
    assert quantize(nest, "q8_0", axis=1)["conv"].nbytes == 128 * 64 * 9 * 8.5 / 8
    assert quantize(nest, {"conv": "q8_0"})["conv"].format == "q8_0"
    with scope(F32, weights="q8_0"):
        assert type(wrapper(nest["conv"]).read_value()) is np.ndarray


def test_a_list_of_numbers_is_refused():
    with pytest.raises(TypeError, match="Python numbers"):
        quantize([[1.0, 2.0]], "q8_0")


def test_the_first_pattern_wins():
    names = ["rope.inv_freq", "wte.weight", "h.mlp.up.weight", "h.mlp.gate.weight", "h.bias", "x"]
    nest = {name: np.full((2, 32) if "weight" in name else 32, 1.001) for name in names}
    patterns = {"*.inv_freq": "F32", "wte.*": "q8_0", "*gate*": None, "h.*": "q4_0"}
    found = quantize(nest, patterns)
    formats = [getattr(x, "format", None) for x in found.values()]
    assert formats == [None, "q8_0", "q4_0", None, "q4_0", None]
    np.testing.assert_array_equal(found["rope.inv_freq"], np.full(32, 1.001, F32), strict=True)
    assert found["h.mlp.gate.weight"] is nest["h.mlp.gate.weight"]


def test_tied_weights_stay_tied():
    w = np.ones((4, 32))
    found = quantize({"a": w, "b": [w], "c": w.copy()}, "q4_0")
    assert found["a"] is found["b"][0] is not found["c"]


def test_a_variable_gives_its_master_in_any_scope():
    x = np.random.default_rng(0).normal(0, 1, (4, 64)).astype(F32)
    with scope("e5m2", weights="q4_0"):
        q = quantize(wrapper(x), "q8_0")
    np.testing.assert_array_equal(q.to_blocks(), gguf.quantize(x, ggml_type("q8_0")))


def test_a_quantized_array_is_quantized_anew_in_parts():
    q = made("q6_k", (4096, 2048))
    again = quantize(q, "q8_0")
    assert quantize(again, "q8_0") is again
    np.testing.assert_array_equal(again.to_blocks()[-9:], quantize(q[-9:], "q8_0").to_blocks())
    assert peak_bytes(lambda: quantize(q, "q4_0")) < 2 * q.size


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w: quantize(w, "q3_0"), ValueError, "'q3_0' is not a format.*q8_0"),
        (lambda w: quantize(w, "Q4_K"), ValueError, "does not write.*llama-quantize"),
        (lambda w: quantize(w, 4), TypeError, "4 is not a format"),
        (lambda w: quantize(w, None), TypeError, "got None"),
        (lambda w: quantize(w, "q8_0", axis=2), ValueError, "axis 2"),
        (lambda w: quantize(w.astype(int), "q8_0"), TypeError, "only quantize floats"),
        (lambda w: quantize(np.ma.array(w), "q8_0"), TypeError, "masked"),
        (lambda w: quantize({"a.w": w}, {"w": "q8_0"}), ValueError, "'w' matches no.*'a.w'"),
        (lambda w: quantize({"w": w}, {1: "q8_0"}), TypeError, "pattern"),
        (lambda w: scope("q8_0"), ValueError, "weights='q8_0'"),
        (lambda w: autocast.cast(w, quantize(w, "q4_0").format), ValueError, "quantize"),
        (lambda w: scope("bfloat16", weights="int8"), ValueError, "not a format"),
        (lambda w: autocast.QuantizedArray(w), TypeError, "quantize"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(np.ones((2, 32)))


@given(quantized_arrays(any_shapes), st.sampled_from(COPIERS), st.data())
def test_transposes_copies_and_pickles_keep_the_blocks(q, copier, data):
    axes, values = data.draw(st.permutations(range(q.ndim))), decoded(q)
    copied = copier(q.transpose(axes))
    assert type(copied) is autocast.QuantizedArray and isinstance(copied.format, autocast.Format)
    assert (copied.format, copied.axis, copied.nbytes) == (q.format, axes.index(q.axis), q.nbytes)
    assert_same(copied.dequantize(), values.transpose(axes))
    assert_same(decoded(copied), values.transpose(axes))


def test_nothing_changes_it():
    x = np.ones((4, 64), F32)
    q = quantize(x, "q4_0")
    x[...] = 2
    q.dequantize()[...] = 3
    q[[0]][...] = 4
    writes = [
        lambda: q.__setitem__(0, 5),
        lambda: q.__iadd__(1),
        lambda: np.negative(x, out=q),
        lambda: q.fill(0),
        lambda: q[0].fill(0),
        lambda: q.reshape(-1).fill(0),
        lambda: np.asarray(q).fill(0),
        lambda: q.to_blocks().fill(0),
        lambda: q.to_blocks().setflags(write=True),
    ]
    for write in writes:
        with pytest.raises((TypeError, ValueError)):
            write()
    np.testing.assert_array_equal(q.dequantize(), 1)


def test_a_large_tensor_is_checked_in_all_its_parts():
    x = np.ones((3, 1 << 20), F32)
    x[-1] = 1e-12  # All of this row underflows, but it is nothing beside the others.
    assert not quantize(x, "q8_0")[-1].any()
    x[0, 0], x[-1] = np.nan, 1
    with pytest.raises(ValueError, match="NaN"):
        quantize(x, "q8_0")


def test_quantizing_again_takes_the_new_axis():
    q = quantize(np.random.default_rng(0).normal(size=(32, 64)), "q8_0")
    expected = gguf.quantize(np.ascontiguousarray(decoded(q).T), ggml_type("q8_0"))
    assert_same(quantize(q, "q8_0", axis=0).to_blocks(), expected)


def test_each_name_of_a_tied_array_gets_its_own_format():
    x, formats = np.ones((2, 32), F32), {"a": "q8_0", "b": "q4_0"}
    assert {k: q.format.name for k, q in quantize({"a": x, "b": x}, formats).items()} == formats
