"""Real models, written with no thought of autocast, need only `wrap_weights` and a scope."""

import functools

import ml_dtypes
import numpy as np
import pytest
from scipy.io import wavfile

import autocast
from benchmarks.models import workloads
from examples import whisper

pytestmark = pytest.mark.peers

DTYPES = ["float16", "bfloat16"]
WHISPER, MINILM, PROMPT, SINGLE_TOKENS = workloads.WORKLOADS

# Relative errors against float32, in units of the format's epsilon: overall, and of the worst row.
BOUNDS = {WHISPER: (4, 64), MINILM: (2, 3), PROMPT: (4, 16), SINGLE_TOKENS: (4, 8)}
# Its logits on these sounds are ill-conditioned. Rounding the weights alone to bfloat16 costs 3,
# and a whole run costs 4 to 10, according to the order of BLAS's sums.
WHISPER_LOGITS_BOUND = 16
# Storing the output alone in the format costs about 0.2. Far less means that nothing ran narrow.
LEAST_ERROR = 0.02


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


@functools.cache
def float32_output(name):
    return workloads.in_float32(workloads.WORKLOADS[name]())()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BOUNDS)
def test_a_model_follows_its_float32_run(name, dtype):
    output, expected = (
        workloads.in_scope(workloads.WORKLOADS[name](), dtype)(),
        float32_output(name),
    )
    assert (output.shape, expected.dtype) == (expected.shape, np.float32)
    overall, worst_row = np.divide(workloads.errors(output, expected), epsilon(dtype))
    assert LEAST_ERROR < overall < BOUNDS[name][0]
    assert worst_row < BOUNDS[name][1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_whispers_decoder_follows_its_float32_run(dtype):
    model, tokenizer = whisper.load_model("openai/whisper-tiny")
    features = whisper.log_mel(workloads.chirps(), 80)[:500]
    ids = tokenizer.encode(" The river rises in the hills.").ids[:-1]

    def logits():
        memories = model.listen(features)
        return np.stack([model.logits(ids[:end], memories) for end in range(2, len(ids))])

    expected = logits()
    autocast.wrap_weights(model)
    with autocast.enable_auto_cast_variables(dtype):
        overall, _ = workloads.errors(logits(), expected)
    assert LEAST_ERROR < overall / epsilon(dtype) < WHISPER_LOGITS_BOUND


def test_the_example_hears_in_bfloat16_what_float32_hears(tmp_path, capsys):
    wavfile.write(path := tmp_path / "silence.wav", 22050, np.zeros((22050, 2), np.int16))
    whisper.main([str(path), "--dtype", "bfloat16"])
    assert capsys.readouterr().out == "you\n"  # as it does in float32, and in transformers


@pytest.mark.parametrize(
    ("dtype", "scale", "zero"), [("u1", 2**7, 2**7), ("i2", 2**15, 0), ("f4", 1, 0)]
)
def test_the_example_reads_any_kind_of_sample_at_any_rate(tmp_path, dtype, scale, zero):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    wavfile.write(path := tmp_path / "tone.wav", 44100, (tone(44100) * scale + zero).astype(dtype))
    np.testing.assert_allclose(whisper.read_sound(path)[50:-50], tone(16000)[50:-50], atol=0.01)
