"""Compares `calibrate` with llama.cpp's files of the same size, and with rounding to nearest.

    python -m benchmarks.calibration llama.cpp [--model gpt2]
    python -m benchmarks.calibration nearest

The first needs llama-imatrix and llama-quantize on the PATH. Its files are run on their decoded
weights in float32, so llama.cpp's 8-bit activations are not held against them. The text is the
prose of the language reference that comes with Python. It exits with an error if `calibrate` loses.
"""

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

import autocast
from benchmarks import gguf_files, report
from benchmarks.gguf_files import gpt2, llama
from benchmarks.models import minilm, resnet
from benchmarks.networks import in_llama_cpp

DECODERS = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
LENGTH, TEXTS = 256, 8  # of the calibration set, and of the one that is held out
SIZES, TARGET = (5.35, 6.2), 0.9
FILE_TYPES = "Q4_0 IQ4_NL IQ4_XS Q4_K_S Q4_K_M Q5_0 Q5_K_S Q5_K_M".split()
# Its usual files spend 6.6 or 8.5 bits on the embedding. With fewer, larger types fit a size too.
EMBEDDINGS = None, "q5_1"


class Model(NamedTuple):
    weights: dict
    run: Callable  # of the weights and an input
    inputs: list
    held_out: list
    error: str


def paragraphs():
    from pydoc_data.topics import topics

    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    found = sorted({" ".join(x.split()) for x in blocks if len(x) > 200 and x[0].isalpha()})
    return np.random.default_rng(0).permutation(found).tolist()


def fetch(name):
    folder = gpt2.find_model(name)
    weights = autocast.load(folder, dtype="float32")
    used = {k: x for k, x in weights.items() if x.dtype.kind == "f" and ".attn.bias" not in k}
    return folder, used, json.loads((folder / "config.json").read_bytes())


def decoder(name="smollm"):
    folder, weights, config = fetch(DECODERS[name])

    def run(weights, ids):
        if name == "smollm":
            return llama.Llama(weights, config, "float32", len(ids))(ids)
        model = gpt2.GPT2(weights, config)
        return model.logits(model.hidden(ids, {}))

    ids = gpt2.load_tokenizer(folder).encode("\n\n".join(paragraphs())).ids
    inputs, _, held_out = np.reshape(ids[: 3 * TEXTS * LENGTH], (3, TEXTS, LENGTH))
    return Model(weights, run, [*inputs], [*held_out], "kl")


def encoder():
    folder, weights, config = fetch("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer, heads = gpt2.load_tokenizer(folder), config["num_attention_heads"]
    ids = [np.pad(tokenizer.encode(x).ids, (0, 48))[:48] for x in paragraphs()[:160]]
    batches = [*np.reshape(ids, (20, 8, 48))]

    def run(weights, ids):
        return minilm.embed(minilm.nested(weights), ids, ids != 0, heads)

    return Model(weights, run, batches[:10], batches[10:], "relative")


def convolutional():
    _, weights, _ = fetch("timm/resnet18.a1_in1k")
    *fitted, other = resnet.photographs()
    inputs = [resnet.crops(fitted[seed % 2], 4, seed) for seed in range(10)]
    return Model(weights, resnet.logits, inputs, [resnet.crops(other, 32, 0)], "relative")


def error_of(model, weights):
    """Measure on the held-out inputs, with none of the code that `calibrate` measures with."""
    outputs = ([model.run(w, x) for w in (weights, model.weights)] for x in model.held_out)
    if model.error == "kl":
        logs = ([log_softmax(np.float64(y), -1) for y in pair] for pair in outputs)
        return np.mean([np.sum(np.exp(p) * (p - q), -1) for q, p in logs])
    found, expected = map(np.concatenate, zip(*outputs, strict=True))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def bits_of(weights):
    return 8 * sum(x.nbytes for x in weights.values()) / sum(x.size for x in weights.values())


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _calibrate(make, bits, path):
    libraries = _peak()
    model = make()
    variables = {
        name: autocast.as_variables({name: model.weights.pop(name)})[name]
        for name in [*model.weights]
    }
    start = time.perf_counter()
    run = functools.partial(model.run, variables)
    result = autocast.calibrate(run, variables, model.inputs, bits=bits, error=model.error)
    seconds, peak = time.perf_counter() - start, _peak() - libraries
    autocast.save(path, result.weights)
    return seconds, peak / sum(x.nbytes for x in variables.values())


def calibrated(make, bits):
    """Return the weights, the seconds, and the peak memory, with the masters, over their size."""
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))
    with pool, tempfile.TemporaryDirectory() as folder:
        costs = pool.submit(_calibrate, make, bits, path := Path(folder, "weights")).result()
        return autocast.load(path), *costs


def files_of_llama_cpp(name, model):
    """Yield the description, the bits and the error of each file, with an importance matrix."""
    import gguf

    folder, _, config = fetch(DECODERS[name])
    with tempfile.TemporaryDirectory() as temporary:
        wide, text, matrix, small = (
            Path(temporary, x) for x in ("w.gguf", "t", "i.gguf", "s.gguf")
        )
        if name == "smollm":
            gguf_files.write_gguf(wide, model.weights, config, folder)
        else:
            add = functools.partial(
                gguf_files.add_tokenizer, folder=folder, config=config, splitting="gpt-2"
            )
            in_llama_cpp.write_gpt2(wide, model.weights, config, add)
        text.write_text(
            gpt2.load_tokenizer(folder).decode(np.ravel(model.inputs).tolist()), "utf-8"
        )
        options = "-c", str(LENGTH), "--no-ppl", "--process-output"
        gguf_files.run_tool("llama-imatrix", "-m", wide, "-f", text, "-o", matrix, *options)
        for kind, embedding in ((x, y) for y in EMBEDDINGS for x in FILE_TYPES):
            options = ["--token-embedding-type", embedding] if embedding else []
            gguf_files.run_tool("llama-quantize", "--imatrix", matrix, *options, wide, small, kind)
            bits = 8 * sum(x.n_bytes for x in gguf.GGUFReader(small).tensors)
            tensors = autocast.load(small, weights={"*": "float32"})
            if name == "smollm":
                own = llama.from_gguf(tensors, autocast.load_metadata(small))
                run = functools.partial(llama.Llama, *own, "float32", LENGTH)
                weights = run()
            else:
                names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
                stored = {
                    k: tensors[names.get_name(k, (".weight", ".bias"))] for k in model.weights
                }
                weights = {k: x.T if ".c_" in k else x for k, x in stored.items()}
            either = model._replace(run=lambda w, x: w(x) if callable(w) else model.run(w, x))
            label = kind + f", embedding in {embedding}" * bool(embedding)
            yield label, bits / sum(x.size for x in tensors.values()), error_of(either, weights)


def beside_llama_cpp(options):
    if not shutil.which("llama-imatrix"):
        sys.exit("llama-imatrix is not on the PATH: install llama.cpp, as from conda-forge")
    model, files, wins = decoder(options.model), [], True
    report.print_titles(["llama.cpp's file", "Bits", "KL"])
    for label, bits, error in files_of_llama_cpp(options.model, model):
        report.print_cells([label, f"{bits:.2f}", f"{error:.4f}"])
        files.append((error, bits, label))
    report.print_titles(["Bits", "KL", "llama.cpp's best", "Ratio", "Seconds", "Peak, in masters"])
    for size in options.bits:
        weights, seconds, peak = calibrated(functools.partial(decoder, options.model), size)
        error, (best, bits, label) = (
            error_of(model, weights),
            min(x for x in files if x[1] < size + 0.01),
        )
        cells = f"{bits_of(weights):.2f}", f"{error:.4f}", f"{best:.4f}: {label}, {bits:.2f} bits"
        report.print_cells([*cells, f"{error / best:.2f}", f"{seconds:.0f}", f"{peak:.1f}"])
        wins &= error <= TARGET * best
    return wins


def beside_nearest(options):
    makers, wins = {"SmolLM2": decoder, "MiniLM": encoder, "ResNet-18": convolutional}, True
    report.print_titles(["Model", "Error", "Bits", "q4_0", "iq4_nl", "calibrate"])
    for name, make in makers.items():
        model = make()
        # Their blocks run along the sums too, and kernels of three channels stay as they are.
        wide = {k: x for k, x in model.weights.items() if x.ndim < 2 or x.shape[1] < 32}
        rounded = [autocast.quantize(model.weights, x, axis=1) | wide for x in ("q4_0", "iq4_nl")]
        weights, *_ = calibrated(make, bits := bits_of(rounded[0]))
        *errors, own = (error_of(model, x) for x in (*rounded, weights))
        cells = (f"{x:.3f}" for x in (*errors, own))
        report.print_cells([name, model.error, f"{bits:.2f}", *cells])
        wins &= own < min(errors) and bits_of(weights) <= bits
    return wins


def main():
    tables = {"llama.cpp": beside_llama_cpp, "nearest": beside_nearest}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=tables)
    parser.add_argument("--model", choices=DECODERS, default="smollm", help="beside llama.cpp")
    parser.add_argument("--bits", type=float, nargs="+", default=SIZES, help="beside llama.cpp")
    options = parser.parse_args()
    if not tables[options.peer](options):
        sys.exit("calibrate has missed its target")


if __name__ == "__main__":
    main()
