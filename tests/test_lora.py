"""The LoRA example computes GPT-2's loss, follows torch's training, and resumes bit for bit."""

import functools

import gpt2
import lora
import numpy as np
import pytest
from scipy.special import log_softmax
from support import assert_same
from test_examples import small_gpt2

import autocast
from benchmarks import finetuning

IDS = np.arange(400) * 7 % 50


def small(dtype, format=None):
    weights = small_gpt2(dict).weights
    weights = autocast.quantize(weights, {"*.c_*.weight": format}) if format else weights
    held = {k: x for k, x in weights.items() if isinstance(x, autocast.QuantizedArray)}
    config = {"n_layer": 2, "n_head": 4, "n_embd": 16}
    return lora.AdaptedGPT2(autocast.cast(weights, dtype) | held, config)


@pytest.mark.parametrize("sequences", [2, 30], ids=["kept", "recomputed"])
def test_the_loss_is_that_of_gpt2_with_the_adapters_merged(sequences):
    model, merged, rng = small("float32"), small_gpt2(dict), np.random.default_rng(0)
    for name, adapter in model.adapters.items():
        adapter["up"].assign(rng.normal(0, 0.1, adapter["up"].shape))
        merged.weights[f"{name}.attn.c_attn.weight"] += adapter["down"] @ adapter["up"] * lora.SCALE
    batch = lora.batch_of(IDS, 0, sequences, 19)
    logs = [log_softmax(merged.hidden(ids[:-1], {}) @ merged.output, -1) for ids in batch]
    expected = -np.take_along_axis(np.array(logs), batch[:, 1:, None], -1).mean()
    loss, _ = autocast.value_and_grad(model.loss, model.adapters)(batch)
    assert loss == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "format"), [("bfloat16", None), ("float16", None), ("bfloat16", "q4_0")]
)
def test_a_run_that_stops_and_resumes_has_the_same_bits(dtype, format, tmp_path):
    def run(*arguments):
        usual = f"--dtype {dtype} --steps 12 --tokens 19 --sequences 16 --rate 0.03".split()
        model, options = small(dtype, format), lora.make_parser().parse_args([*usual, *arguments])
        return model, list(lora.fine_tune(model, IDS, options))

    whole, losses = run()
    checkpoint = "--checkpoint", str(tmp_path / "run")
    (_, first), (resumed, rest) = run(*checkpoint, "--stop-after", "5"), run(*checkpoint)
    assert (len(first), first + rest) == (5, losses)
    with pytest.raises(ValueError, match="is of a run with --steps 12: repeat"):
        run(*checkpoint, "--steps", "20")
    assert losses[-1][1] < losses[0][1]
    for name, adapter in whole.adapters.items():
        for part, variable in adapter.items():
            assert_same(resumed.adapters[name][part].numpy(), variable.numpy())


@pytest.mark.peers
@pytest.mark.parametrize("format", [None, "q4_0"])
def test_distilgpt2_s_losses_follow_torch_s(format, monkeypatch):
    monkeypatch.setattr(lora, "topics", {"": gpt2.TEXT})
    expected, found = (
        finetuning.losses(functools.partial(*side, format), tokens=24, count=8)
        for side in ((finetuning.in_torch, "float32"), (finetuning.ours, "bfloat16"))
    )
    untrained = finetuning.ours("bfloat16", format, tokens=24)(finetuning.batches(24)[7])
    assert np.abs(found - expected).max() < 0.05 < (untrained - found[-1]) / 2
