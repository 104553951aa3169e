"""Float8 codes get their scales when they are converted, and other quantized models are refused."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    assert_same,
    astype,
    peak_bytes,
    plain,
    wrapper,
)

from autocast import QuantizedArray, Variable, load, restore, save

E8M0, FLOAT4 = np.dtype(ml_dtypes.float8_e8m0fnu), np.dtype(ml_dtypes.float4_e2m1fn)
CODES, SCALE = np.full((2, 4), 448, E4M3), np.float32(0.01 / 448)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def quantized(shape, block, dtype=E4M3, scales_as=F32):
    """Return codes, a scale for each block, and the weights that they stand for."""
    rng = np.random.default_rng(0)
    codes = rng.normal(0, 20, shape).astype(dtype)
    scales = rng.uniform(0.1, 1, [-(-n // b) for n, b in zip(shape, block, strict=True)])
    scales, weights = scales.astype(E8M0 if scales_as is np.uint8 else scales_as), codes.astype(F64)
    for index in np.ndindex(scales.shape):
        part = tuple(slice(i * b, (i + 1) * b) for i, b in zip(index, block, strict=True))
        weights[part] *= float(scales[index])
    return codes, scales.view(scales_as), weights


@pytest.mark.parametrize("suffix", ["_scale_inv", "_scale"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_scale_is_applied_once(path, suffix, shape):
    save(path, {"l.weight": CODES, f"l.weight{suffix}": SCALE.reshape(shape)})
    for dtype in (F32, F64, F16, BF16, E5M2):
        expected = astype(np.full((2, 4), 448 * float(SCALE)), dtype)
        ((name, loaded),) = load(path, dtype=dtype).items()
        assert name == "l.weight"
        assert_same(loaded, expected)
        for partial in (False, True):
            for leaf in (wrapper(np.zeros((2, 4)), dtype), np.zeros((2, 4), dtype)):
                restore(path, {"l": {"weight": leaf}}, partial=partial)
                assert plain(leaf).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [
        ("weight_scale_inv", (256, 384), (128, 128)),
        ("weight_scale_inv", (192, 200), (128, 128)),
        ("weight_scale_inv", (576, 130), (128, 128)),
        ("weight_scale_inv", (1100, 300), (128, 128)),
        ("weight_scale_inv", (100, 129), (128, 128)),
        ("weight_scale_inv", (3, 40), (1, 32)),
        ("weight_scale_inv", (6, 7), (3, 2)),
        ("weight_scale_inv", (70,), (32,)),
        ("up_proj_scale_inv", (3, 130, 256), (1, 128, 128)),
        ("weight_scale", (5, 5), (1, 5)),
        ("weight_scale", (5, 5), (5, 1)),
        ("weight_scale", (3, 256), (1, 128)),
        ("weight_scale", (3, 192), (1, 96)),
        ("weight_scale", (192, 256), (128, 128)),
    ],
)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_each_block_gets_its_scale(path, name, shape, block, dtype):
    codes, scales, weights = quantized(shape, block, dtype)
    save(path, {(owner := name.partition("_scale")[0]): codes, name: scales})
    assert_same(load(path, dtype=F32)[owner], weights.astype(F32))


@pytest.mark.parametrize(("shape", "block"), [((4, 4), (1, 4)), ((4, 4, 4), (1, 4, 4))])
def test_a_vector_of_scales_is_for_the_first_axis(path, shape, block):
    codes, scales, weights = quantized(shape, block)
    save(path, {"weight": codes, "weight_scale": scales.ravel()})
    assert_same(load(path, dtype=F64)["weight"], weights)


@pytest.mark.parametrize(
    "scales",
    [np.uint8([[125, 130]]), *(np.array([[0.25, 8]]).astype(x) for x in (E8M0, BF16, F16, F64))],
    ids=lambda x: str(x.dtype),
)
def test_scales_of_every_dtype(path, scales):
    save(path, {"weight": np.ones((1, 64), E4M3), "weight_scale_inv": scales})
    assert load(path, dtype=BF16)["weight"].tolist() == [[0.25] * 32 + [8] * 32]


@pytest.mark.parametrize(
    ("config", "block"),
    [
        ({"weight_block_size": [96, 75]}, (96, 75)),
        ({"config_groups": {"g": {"weights": {"block_structure": [96, 75]}}}}, (96, 75)),
        ({"config_groups": {"g": {"weights": {"group_size": 75}}}}, (1, 75)),
    ],
)
def test_blocks_that_the_shapes_do_not_tell_come_from_the_config(path, config, block):
    codes, scales, weights = quantized((192, 369), block)
    save(path, {"weight": codes, "weight_scale": scales})
    for text in ("{", '{"quantization_config": 3}'):
        path.with_name("config.json").write_text(text)
        with pytest.raises(ValueError, match=r"'weight_scale' is float32.*config\.json"):
            load(path, dtype=F64)
    path.with_name("config.json").write_text(json.dumps({"quantization_config": config}))
    assert_same(load(path, dtype=F64)["weight"], weights)


def test_a_scale_may_be_in_another_shard(path):
    save(path.with_name("a"), {"weight": CODES})
    save(path.with_name("b"), {"weight_scale": SCALE})
    path.write_text(json.dumps({"weight_map": {"weight": "a", "weight_scale": "b"}}))
    assert load(path, dtype=F32)["weight"][0, 0] == pytest.approx(0.01)


@pytest.mark.parametrize("dtype", [None, E4M3])
def test_codes_that_are_not_converted_keep_their_scales(path, dtype):
    save(path, stored := {"l.weight": CODES, "l.weight_scale_inv": SCALE.reshape(1, 1)})
    loaded, nest = (
        load(path, dtype=dtype),
        {k: Variable(0 * x, dtype=x.dtype) for k, x in stored.items()},
    )
    restore(path, nest)
    for name, array in stored.items():
        assert_same(loaded[name], array)
        assert_same(nest[name].numpy(), array)


def test_a_nest_cannot_get_both_the_scaled_weights_and_the_scale(path):
    save(path, {"weight": CODES, "weight_scale": SCALE})
    nest = {"weight": wrapper(np.zeros((2, 4)))}
    with pytest.raises(ValueError, match=r"multiplied by 'weight_scale'.*leave that one out"):
        restore(path, nest | {"weight_scale": wrapper(0.0)})
    restore(path, nest)
    assert nest["weight"][0, 0] == pytest.approx(0.01)


def test_scaled_weights_never_overflow(path):
    save(path, {"weight": CODES, "weight_scale": 1000.0})
    assert_same(load(path, dtype=F16)["weight"], np.full((2, 4), 448_000, F32))
    with pytest.raises(ValueError, match="must fit float16"):
        restore(path, {"weight": np.zeros((2, 4), F16)})
    save(path, {"weight": CODES, "weight_scale": np.uint8(254)})
    for options in ({"dtype": BF16}, {"weights": "stored"}):
        with pytest.raises(ValueError, match="Use dtype='float64'"):
            load(path, **options)
    assert load(path, dtype="float64")["weight"][0, 0] == 448 * 2.0**127


@pytest.mark.parametrize(
    ("name", "shape", "block", "format"),
    [
        ("weight_scale_inv", (5, 7), (5, 7), "e4m3"),
        ("weight_scale_inv", (1100, 300), (128, 128), "e4m3"),
        ("weight_scale_inv", (3, 130, 256), (1, 128, 128), "e4m3"),
        ("weight_scale_inv", (3, 40), (1, 32), "e4m3_32"),
        ("weight_scale_inv", (70,), (32,), "e4m3_32"),
        ("weight_scale", (5, 200), (1, 200), "e4m3"),
        ("weight_scale", (3, 512), (1, 256), "e4m3"),
        ("weight_scale", (3, 192), (1, 96), "e4m3_32"),
    ],
)
@pytest.mark.parametrize("stored_as", [F32, BF16, E8M0, np.uint8])
def test_stored_keeps_codes_and_scales_exactly(path, name, shape, block, format, stored_as):
    codes, scales, weights = quantized(shape, block, scales_as=stored_as)
    save(path, {"weight": codes, name: scales, "other": SCALE.repeat(2)})
    for options in ({"weights": "stored", "dtype": BF16}, {"weights": {"weight": format}}):
        loaded = load(path, **options)
        assert loaded.keys() == {"weight", "other"}
        assert (type(loaded["weight"]), loaded["weight"].format) == (QuantizedArray, format)
        assert_same(loaded["weight"].dequantize(), weights.astype(F32))


@pytest.mark.parametrize(
    ("block", "dtype", "factor"),
    [((4, 1), E4M3, 1), ((1, 16), E4M3, 1), ((1, 32), E5M2, 1), ((1, 32), E4M3, np.float64(0.1))],
)
def test_stored_decodes_what_e4m3_cannot_hold_exactly(path, block, dtype, factor):
    codes, scales, _ = quantized((4, 64), block, dtype)
    save(path, {"weight": codes, "weight_scale": scales * factor})
    weights = codes.astype(F64) * np.kron(scales * factor, np.ones(block))
    assert_same(load(path, weights="stored")["weight"], weights.astype(F32))
    assert_same(load(path, weights="stored", dtype=F16)["weight"], weights.astype(F16))


def test_scales_are_applied_before_quantizing(path):
    codes, scales, weights = quantized((1100, 256), (128, 128))
    stored = {"weight": codes, "weight_scale_inv": scales}
    save(path, {"a": stored, "b": stored, "c": stored})
    loaded = load(path, weights={"a.*": "q4_0", "b.*": "float32"})
    assert loaded.keys() == {"a.weight", "b.weight", "c.weight", "c.weight_scale_inv"}
    blocks = gguf.quantize(weights.astype(F32), gguf.GGMLQuantizationType.Q4_0)
    assert_same(loaded["a.weight"].to_blocks(), blocks)
    assert_same(loaded["b.weight"], weights.astype(F32))
    assert_same(loaded["c.weight_scale_inv"], scales)


def test_scaling_never_holds_the_wide_weights(path):
    save(path, {"weight": np.ones((4096, 4096), E4M3), "weight_scale_inv": np.ones((32, 32))})
    assert peak_bytes(lambda: load(path, dtype=BF16)) < 3 * 4096**2


def ones(dtype, *shape):
    return np.ones(shape or (2, 4), dtype)


@pytest.mark.parametrize(
    ("tensors", "scheme"),
    [
        ({"qweight": ones("i4"), "qzeros": ones("i4"), "scales": ones(F16)}, "GPTQ or AWQ"),
        ({"weight": ones("u1"), "weight_scale": ones(BF16, 1)}, "BitNet"),
        ({"weight_packed": ones("u1"), "weight_scale": ones(E4M3)}, "packed FP4"),
        ({"weight": ones("u1"), "weight_scale": ones(E4M3), "weight_scale_2": 1.0}, "packed FP4"),
        ({"weight": ones("i1"), "weight_scale_inv": ones(E8M0)}, "packed FP4"),
        ({"weight": ones("i1"), "scale": ones(E8M0)}, "packed FP4"),
        ({"weight": ones(FLOAT4), "weight_scale": ones(E8M0)}, "packed FP4"),
        ({"up_proj_blocks": ones("u1"), "up_proj_scales": ones("u1")}, "MXFP4.*_blocks"),
        ({"weight.blocks": ones("u1"), "weight.scales": ones("u1")}, "MXFP4"),
        ({"weight_packed": ones("i4"), "weight_scale": ones(F16)}, "compressed-tensors"),
        ({"weight": ones("i1"), "weight_scale": ones(F16, 2, 1)}, "integer codes"),
        ({"weight": ones("u1"), "weight.absmax": ones(F32)}, "bitsandbytes"),
        ({"weight": ones("i1"), "SCB": ones(F32)}, "bitsandbytes"),
        ({"weight": ones("u4"), "scales": ones(F16), "biases": ones(F16)}, "MLX"),
        ({"W_q": ones("u1"), "scale": ones(F16)}, "HQQ"),
        ({"q_weight": ones("i4"), "q_scale": ones("i4")}, "EXL2"),
        ({"codes": ones("i2"), "codebooks": ones(F16)}, "AQLM"),
        *(
            ({"weight": CODES, name: SCALE}, f"float8 codes.*'l.{name}'")
            for name in """
                scale scales scale_weight weight_scales qscale_weight weight.scale
                weight_quantizer.scale _weight_scale w_scale scale_inv weight_inv_scale
            """.split()
        ),
        ({"weight._data": CODES, "weight._scale": SCALE}, "float8 codes"),
        ({"up_proj": CODES, "up_proj_scale": SCALE}, "float8 codes"),
        *(
            ({"weight": CODES, "weight_scale": SCALE, name: ones("i4")}, f"float8 codes.*{name}")
            for name in ("weight_scale_2", "weight_zero_point", "weight_g_idx")
        ),
        ({"weight": CODES, "weight_scale": ones(F32, 3, 4)}, "needs a float for the tensor"),
        ({"weight": CODES, "weight_scale": ones(F32, 4)}, "needs a float for the tensor"),
        ({"weight": CODES, "weight_scale": ones("i4")}, "needs a float for the tensor"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_schemes_are_named_and_load_only_as_stored(path, tensors, scheme):
    save(path, {"l": tensors})
    for options in ({"dtype": BF16}, {"weights": "q8_0"}, {"weights": "stored"}):
        with pytest.raises(ValueError, match=f"{scheme}.*Load it without a dtype or weights"):
            load(path, **options)
    with pytest.raises(ValueError, match=scheme):
        restore(path, {"l.weight": wrapper(np.zeros((2, 4)))}, partial=True)
    loaded, nest = load(path), {name: np.zeros_like(x) for name, x in tensors.items()}
    restore(path, {"l": nest})
    for name, stored in tensors.items():
        assert_same(loaded[f"l.{name}"], np.asarray(stored))
        assert nest[name].tobytes() == np.asarray(stored).tobytes()


@pytest.mark.parametrize(
    "others",
    [
        {"l.input_scale": SCALE, "l.activation_scale": SCALE, "l.k_scale": SCALE},
        {"l.scale": ones(E4M3), "l.bias": ones(E4M3)},
        {"l.weight_scale": 1.0, "l.weight_zero_point": np.zeros(1, E4M3)},
        {"norm.scale": ones(F32), "norm.bias": ones(E4M3), "loss_scale": 8.0, "ids": ones("i4")},
        {"m.weight": ones(BF16), "m.weight_scale": ones(F32)},
    ],
)
def test_what_only_looks_like_a_scheme_is_converted(path, others):
    save(path, {"l.weight": CODES} | others)
    assert_same(load(path, dtype=F32)["l.weight"], CODES.astype(F32))
