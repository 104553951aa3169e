"""Whisper in plain NumPy and SciPy, run in the precision of your choice.

    python examples/whisper.py speech.wav --dtype bfloat16

It transcribes the first 30 seconds of a WAV file of English speech. The model below is written
with no thought of precision. `main` wraps its weights and opens a scope.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from safetensors.numpy import load_file
from scipy import signal
from scipy.io import wavfile
from scipy.special import erf, softmax

import autocast

# The model

RATE, WINDOW, HOP, SECONDS = 16000, 400, 160, 30


def mel_filters(count):
    """Return Slaney's triangles up to 8 kHz: evenly spaced below 1 kHz, geometrically above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, count + 2)[:, None]
    edges = np.where(mels < 15, 1000 * mels / 15, 1000 * np.exp(step * (mels - 15)))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return np.maximum(triangles, 0) * 2 / (high - low)


def log_mel(samples, count):
    """Return `count` features for every 10 ms of `samples`, cut or padded to 30 seconds."""
    samples = np.asarray(samples)[: SECONDS * RATE]
    samples = np.pad(samples, (0, SECONDS * RATE - len(samples)))
    frames = sliding_window_view(np.pad(samples, WINDOW // 2, "reflect"), WINDOW)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", WINDOW))) ** 2
    levels = np.log10(np.maximum(power @ mel_filters(count).T, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)


def gelu(x):
    return 0.5 * x * (1 + erf(x / 2**0.5))


class Layer:
    def __init__(self, weights, name):
        self.weight, self.bias = weights[name + ".weight"], weights.get(name + ".bias", 0)


class Linear(Layer):
    def __call__(self, x):
        return x @ self.weight.T + self.bias


class LayerNorm(Layer):
    def __call__(self, x):
        mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
        return (x - mean) / np.sqrt(variance + 1e-5) * self.weight + self.bias


class Convolution(Layer):
    def __call__(self, x, stride):
        filters, channels, width = self.weight.shape
        x = np.pad(x, ((width // 2, width // 2), (0, 0)))
        length, (row, column) = (len(x) - width) // stride + 1, x.strides
        windows = as_strided(x, (length, channels, width), (stride * row, column, row))
        return windows.reshape(length, -1).dot(self.weight.reshape(filters, -1).T) + self.bias


class Attention:
    def __init__(self, weights, name, heads):
        self.norm, self.heads = LayerNorm(weights, name + "_layer_norm"), heads
        self.query, self.key, self.value, self.out = (
            Linear(weights, f"{name}.{part}_proj") for part in ("q", "k", "v", "out")
        )

    def split(self, x):
        return x.reshape(len(x), self.heads, -1).swapaxes(0, 1)

    def remember(self, x):
        return self.split(self.key(x)), self.split(self.value(x))

    def __call__(self, x, memory=None, mask=None):
        """Attend to the keys and values in `memory`, or else to `x` itself."""
        x = self.norm(x)
        queries, (keys, values) = self.split(self.query(x)), memory or self.remember(x)
        scores = queries / queries.shape[-1] ** 0.5 @ keys.swapaxes(1, 2)
        weights = softmax(scores if mask is None else scores + mask, axis=-1)
        return self.out((weights @ values).swapaxes(0, 1).reshape(x.shape))


class Block:
    def __init__(self, weights, name, heads):
        self.attention = Attention(weights, name + ".self_attn", heads)
        if "decoder" in name:
            self.cross_attention = Attention(weights, name + ".encoder_attn", heads)
        self.norm = LayerNorm(weights, name + ".final_layer_norm")
        self.up, self.down = Linear(weights, name + ".fc1"), Linear(weights, name + ".fc2")

    def __call__(self, x, memory=None, mask=None):
        x = x + self.attention(x, mask=mask)
        if memory:
            x = x + self.cross_attention(x, memory)
        return x + self.down(gelu(self.up(self.norm(x))))


class Stack:
    def __init__(self, weights, config, side):
        heads, depth = config[side + "_attention_heads"], config[side + "_layers"]
        self.positions = weights[f"model.{side}.embed_positions.weight"]
        self.blocks = [Block(weights, f"model.{side}.layers.{i}", heads) for i in range(depth)]
        self.norm = LayerNorm(weights, f"model.{side}.layer_norm")


class Whisper:
    def __init__(self, weights, config):
        self.config, self.tokens = config, weights["model.decoder.embed_tokens.weight"]
        self.convolutions = [Convolution(weights, f"model.encoder.conv{i}") for i in (1, 2)]
        self.encoder = Stack(weights, config, "encoder")
        self.decoder = Stack(weights, config, "decoder")

    def encode(self, features):
        x = np.asarray(features)
        for stride, convolution in enumerate(self.convolutions, 1):
            x = gelu(convolution(x, stride))
        x = x + self.encoder.positions[: len(x)]
        for block in self.encoder.blocks:
            x = block(x)
        return self.encoder.norm(x)

    def listen(self, features):
        """Return the keys and values of the sound, for each block of the decoder."""
        encoded = self.encode(features)
        return [block.cross_attention.remember(encoded) for block in self.decoder.blocks]

    def logits(self, ids, memories):
        """Return the scores of the token that follows `ids`."""
        x = self.tokens[ids] + self.decoder.positions[: len(ids)]
        mask = np.triu(np.full((len(ids), len(ids)), -np.inf, np.float32), 1)
        for block, memory in zip(self.decoder.blocks, memories, strict=True):
            x = block(x, memory, mask)
        return self.decoder.norm(x[-1]) @ self.tokens.T

    def transcribe(self, samples):
        """Return the likeliest token at each step, until the end of the text."""
        config = self.config
        memories = self.listen(log_mel(samples, config["num_mel_bins"]))
        prompt = [config["decoder_start_token_id"], *dict(config["forced_decoder_ids"]).values()]
        text = []
        while len(text) < len(self.decoder.positions) // 2:
            logits = self.logits(prompt + text, memories)
            logits[config["suppress_tokens"]] = -np.inf
            if (token := int(logits.argmax())) == config["eos_token_id"]:
                break
            text.append(token)
        return text


# Running it


def read_sound(path):
    """Return a WAV file as one channel at 16 kHz, between -1 and 1."""
    rate, samples = wavfile.read(path)
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)  # 8-bit files are unsigned
        samples = (samples - float(limits.min)) / 2.0 ** (limits.bits - 1) - 1
    return signal.resample_poly(samples.mean(1) if samples.ndim > 1 else samples, RATE, rate)


def load_model(name):
    """Return the model and its tokenizer, which are downloaded unless `name` is a folder."""
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "whisper":
        raise ValueError(f"{name} is not a Whisper model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from 1.0 on
        tokenizer = tokenizer.compile()
    return Whisper(load_file(folder / "model.safetensors"), config), tokenizer


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sound", help="a WAV file")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a Hub name or a folder")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "float16", "bfloat16"])
    options = parser.parse_args(arguments)
    try:
        samples = read_sound(options.sound)
        model, tokenizer = load_model(options.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    autocast.wrap_weights(model)
    with autocast.enable_auto_cast_variables(options.dtype):
        tokens = model.transcribe(samples)
    print(tokenizer.decode(tokens).strip())


if __name__ == "__main__":
    main()
