"""The models with their inputs, for the benchmark and for the tests."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import autocast
from benchmarks.models import minilm, smollm
from examples import gpt2, whisper

PROMPT, STEPS = 128, 8  # tokens that the decoder reads at once, and then one by one


class Workload(NamedTuple):
    load: Callable[[], Any]
    """Returns a new model, of plain float32 arrays."""
    prepare: Callable[[Any], Callable[[], Any]]
    """Takes the model and returns the work, a function that gives rows of output."""


def chirps(seconds=5):
    """Return a sound like a voice: a gliding pitch with harmonics, in bursts, over some noise."""
    time = np.arange(seconds * whisper.RATE) / whisper.RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(3 * time)) / whisper.RATE
    voice = sum(np.sin(n * phase) / n for n in range(1, 20)) * np.sin(7 * time) ** 2
    return 0.2 * voice + np.random.default_rng(0).normal(0, 0.003, len(time))


def _whisper():
    def prepare(model):
        features = whisper.log_mel(chirps(), model.config["num_mel_bins"])
        return lambda: model.encode(features)

    return Workload(lambda: whisper.load_model("openai/whisper-tiny")[0], prepare)


def _fetch(name):
    """Return a function that loads the weights, the configuration and the tokenizer."""
    folder = gpt2.find_model(name)
    config = json.loads((folder / "config.json").read_bytes())
    return lambda: autocast.load(folder, dtype="float32"), config, gpt2.load_tokenizer(folder)


def padded_sentences(tokenizer):
    """Return the ids of the sentences of a text, padded with zeros to the longest."""
    rows = [np.trim_zeros(tokenizer.encode(line).ids) for line in gpt2.TEXT.split(". ")]
    length = max(map(len, rows))
    return np.array([np.pad(row, (0, length - len(row))) for row in rows])


def _minilm():
    weights, config, tokenizer = _fetch("sentence-transformers/all-MiniLM-L6-v2")
    ids, heads = padded_sentences(tokenizer), config["num_attention_heads"]

    def prepare(params):
        return lambda: minilm.embed(params, ids, ids != 0, heads)

    return Workload(lambda: minilm.nested(weights()), prepare)


def _smollm(one_by_one):
    weights, config, tokenizer = _fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer.encode(gpt2.TEXT).ids

    def prepare(model):
        if not one_by_one:
            return lambda: model(ids[:PROMPT])
        model(ids[:PROMPT])
        places = range(PROMPT, PROMPT + STEPS)
        return lambda: np.concatenate([model([ids[place]], place) for place in places])

    return Workload(lambda: smollm.Decoder.from_weights(weights(), config), prepare)


WORKLOADS = {
    "Whisper's encoder": _whisper,
    "MiniLM, a padded batch": _minilm,
    f"SmolLM2, a prompt of {PROMPT} tokens": lambda: _smollm(one_by_one=False),
    f"SmolLM2, {STEPS} single tokens": lambda: _smollm(one_by_one=True),
}


def in_float32(workload):
    """Return the work on plain arrays, with no part for autocast."""
    return workload.prepare(workload.load())


def in_scope(workload, dtype):
    """Return the work with all that a user adds: `wrap_weights` and a scope."""
    model, scope = workload.load(), autocast.enable_auto_cast_variables(dtype)
    autocast.wrap_weights(model)
    with scope:
        return scope(workload.prepare(model))


def errors(got, expected):
    """Return the relative error of the whole matrix `got`, and that of its worst row."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    misses, sizes = np.linalg.norm(got - expected, axis=1), np.linalg.norm(expected, axis=1)
    return np.linalg.norm(misses) / np.linalg.norm(sizes), np.max(misses / sizes)
