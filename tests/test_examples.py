"""The examples run, and are as accurate in half precision as they claim."""

import inspect
import re

import architectures
import audit
import char_rnn
import data_parallel
import digits
import gguf
import gpt2
import llama
import numpy as np
import pytest
import train
from support import BF16, F16, mpiexec, scope

import autocast
from benchmarks import gguf_files


def test_digits(capsys):
    digits.main()
    rows = re.findall(r"(\w+) +accuracy ([\d.]+)%", capsys.readouterr().out)
    assert [dtype for dtype, _ in rows] == ["float32", "float16", "bfloat16"]
    assert min(float(accuracy) for _, accuracy in rows) >= 95


def test_model_code_never_mentions_autocast():
    for module in (digits, gpt2):
        model = re.search(r"# The model.*# Running it", inspect.getsource(module), re.DOTALL)
        assert "autocast" not in model[0]


def small_gpt2(wrap):
    rng, width = np.random.default_rng(0), 16
    shapes = {"wte.weight": (50, width), "wpe.weight": (20, width)}
    for layer in range(2):
        for name, (n, m) in {
            "attn.c_attn": (1, 3),
            "attn.c_proj": (1, 1),
            "mlp.c_fc": (1, 4),
            "mlp.c_proj": (4, 1),
        }.items():
            shapes[f"h.{layer}.{name}.weight"] = (n * width, m * width)
            shapes[f"h.{layer}.{name}.bias"] = m * width
    for norm in ("h.0.ln_1", "h.0.ln_2", "h.1.ln_1", "h.1.ln_2", "ln_f"):
        shapes[f"{norm}.weight"] = shapes[f"{norm}.bias"] = width
    weights = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    return gpt2.GPT2(wrap(weights), {"n_layer": 2, "n_head": 4})


@pytest.mark.parametrize(("dtype", "epsilon"), [(F16, 2**-10), (BF16, 2**-7)], ids=str)
def test_a_small_gpt2_with_its_cache_follows_float64_without(dtype, epsilon):
    ids = list(range(3, 13))
    exact = small_gpt2(dict).hidden(ids, {})
    model, cache = small_gpt2(autocast.as_variables), {}
    with scope(dtype):
        hidden = np.concatenate(
            [model.hidden(part, cache) for part in (ids[:6], ids[6:9], ids[9:])]
        )
    assert hidden.dtype == dtype
    assert np.linalg.norm(hidden - exact) < 4 * epsilon * np.linalg.norm(exact)


def small_llama(wrap, dtype):
    config = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"num_hidden_layers": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    block = {f"self_attn.{x}_proj": (16 if x in "kv" else 32, 32) for x in "qkvo"}
    block |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    block |= {"input_layernorm": 32, "post_attention_layernorm": 32}
    shapes = {f"layers.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    shapes |= {"embed_tokens": (50, 32), "norm": 32}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    return llama.Llama(wrap(weights), config, dtype, context=12)


@pytest.mark.parametrize(("dtype", "epsilon"), [(F16, 2**-10), (BF16, 2**-7)], ids=str)
def test_a_small_llama_with_its_cache_follows_float64_without(dtype, epsilon):
    ids = list(range(3, 13))
    exact, model = small_llama(dict, "float64")(ids), small_llama(autocast.as_variables, dtype)
    with scope(dtype):
        logits = np.concatenate([model(ids[i:j], i) for i, j in ((0, 6), (6, 9), (9, 10))])
        assert len([*model.generate(ids, np.random.default_rng(0))]) == 3
    assert logits.dtype == dtype
    assert np.linalg.norm(logits - exact) < 4 * epsilon * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_llama_from_gguf_follows_float64_on_the_same_weights(kind, tmp_path):
    config = gguf_files.WIDE_CONFIG | {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 50}
    weights, kind = gguf_files.random_weights(config), gguf.GGMLQuantizationType[kind]
    gguf_files.write_gguf(path := tmp_path / "llama.gguf", weights, config, kind=kind)
    for weight in weights.values():
        if weight.ndim == 2:
            weight[...] = gguf.dequantize(gguf.quantize(weight.astype(np.float32), kind), kind)
    ids, metadata = list(range(3, 13)), autocast.load_metadata(path)
    exact = llama.Llama(weights, config, "float64")(ids)
    for dtype, epsilon in (("float32", 2**-23), (BF16, 2**-7)):
        tensors = autocast.load(path, dtype=dtype)
        assert tensors["blk.0.attn_q.weight"].format == kind.name
        logits = gguf_files.logits_of_example(tensors, metadata, ids, dtype)
        assert np.linalg.norm(logits - exact) < 8 * epsilon * np.linalg.norm(exact)


def test_the_rnns_backward_pass_is_right():
    arguments = char_rnn.IDS[:5], char_rnn.IDS[1:6], np.ones((char_rnn.HIDDEN, 1))
    weights = autocast.as_variables(char_rnn.first_weights(), dtype="float64")
    for w, gradient in zip(
        weights, char_rnn.loss_and_gradients(weights, *arguments)[1], strict=True
    ):
        place, losses = np.unravel_index(abs(gradient).argmax(), w.shape), []
        for change in (1e-6, -2e-6, 1e-6):
            w[place] += change
            losses.append(5 * char_rnn.loss_and_gradients(weights, *arguments)[0])
        assert gradient[place] == pytest.approx((losses[0] - losses[1]) / 2e-6, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_rnn_learns_its_text(dtype):
    assert char_rnn.train(dtype) < 0.1 * np.log(len(char_rnn.ALPHABET))


@pytest.mark.peers
def test_distilgpt2_keeps_its_perplexity(capsys):
    for options in ("--dtype float16", "--weights q8_0 q4_0"):
        gpt2.main(["--model", "distilbert/distilgpt2", "--tokens", "5", *options.split()])
    rows = re.findall(r"^(\w+) +[\d.]+ +(\d+) +([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    sizes, scores = ({row[0]: float(row[i]) for row in rows} for i in (1, 2))
    assert sizes == {"float32": 328, "float16": 164, "bfloat16": 164, "q8_0": 87, "q4_0": 66}
    assert 10 < scores["float32"] < 40  # a model that is wired wrongly scores in the thousands
    assert len(set(scores.values())) == 5
    assert scores["float16"] == pytest.approx(scores["float32"], rel=0.005)
    assert scores["bfloat16"] == pytest.approx(scores["float32"], rel=0.02)
    assert scores["q8_0"] == pytest.approx(scores["float32"], rel=0.05)
    assert scores["q4_0"] == pytest.approx(scores["float32"], rel=0.3)


@pytest.mark.large
def test_data_parallel_is_the_same_on_threads_and_on_ranks(capsys):
    data_parallel.main([])
    kind, result = capsys.readouterr().out.splitlines()
    assert kind == "MirroredStrategy, 2 replicas"
    assert float(re.search(r"accuracy ([\d.]+)%", result)[1]) >= 95
    assert mpiexec(2, "examples/data_parallel.py") == (0, f"MPIStrategy, 2 replicas\n{result}\n")


def test_data_parallel_on_uneven_and_empty_shares_equals_one_replica():
    # The last batch has 3 rows, which leaves the fourth replica none.
    strategies = autocast.distribute.OneDeviceStrategy(), autocast.distribute.MirroredStrategy(4)
    one, four = (data_parallel.train(strategy, "float32", epochs=1)[1] for strategy in strategies)
    for name in one:
        np.testing.assert_allclose(four[name].numpy(), one[name].numpy(), atol=1e-5)


@pytest.mark.large
def test_mixed_training_ends_within_a_point_of_float32(capsys):
    train.main()
    rows = re.findall(r"(\w+) +(fit|loop) +accuracy ([\d.]+)%", capsys.readouterr().out)
    assert [row[0] for row in rows] == ["float32", "mixed_float16", "mixed_bfloat16"] * 2
    for wide, *mixed in np.reshape([float(row[2]) for row in rows], (2, 3)):
        assert wide >= 96 and mixed == pytest.approx([wide] * 2, abs=1)


@pytest.mark.large
@pytest.mark.parametrize("name", ["cnn", "lstm", "attention"])
def test_architectures_train_within_a_point_of_float32(name):
    make_layers = getattr(architectures, name)
    wide, *mixed = (architectures.accuracy(make_layers, x) for x in architectures.POLICIES)
    assert wide >= 0.95 and mixed == pytest.approx([wide] * 2, abs=0.01)


@pytest.mark.peers
def test_the_audit_of_distilgpt2_names_the_line_that_squares(capsys):
    (broken, wrong), (mended, right), (bfloat16, _) = audit.main(
        ["--model", "distilbert/distilgpt2"]
    )
    exact = float(re.search(r"in float32: (.*)", capsys.readouterr().out)[1])
    assert (broken.findings[0].kind, "centred**2" in broken.findings[0].source) == (
        "overflow",
        True,
    )
    assert mended.findings == bfloat16.findings == []
    assert right == pytest.approx(exact, rel=0.005) != wrong
