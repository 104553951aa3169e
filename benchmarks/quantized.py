"""Prints the speed of weights below 16 bits, beside bfloat16's and llama.cpp's.

The words "product", "gpt2", "decoder" and "quantize" choose tables. llama.cpp takes part if
`pip install llama-cpp-python` has built it for this CPU.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np

import autocast
from autocast._numerics.dispatch.quantized import from_blocks
from autocast._numerics.formats import BLOCK_FORMATS
from benchmarks import decoding, machine, report, timing
from benchmarks.networks import functions, in_llama_cpp, shapes
from benchmarks.peers import llama_cpp
from examples import gpt2

MODEL_FORMATS = ("q8_0", "q5_0", "q4_0", "iq4_nl", "mxfp4", "e4m3")
ALL_FORMATS = (*MODEL_FORMATS, "q6_k", "q5_k", "q4_k", "q5_1", "q4_1")
PROMPT = 128
in_bfloat16 = autocast.enable_auto_cast_variables("bfloat16")


def held(weight, name, axis):
    """Quantize `weight`. A format that autocast only reads gets bytes that are small numbers."""
    if name in MODEL_FORMATS:
        return autocast.quantize(weight, name, axis=axis)
    format = BLOCK_FORMATS[name]
    size = weight.size // format.block_size * format.block_bytes
    blocks = np.random.default_rng(0).integers(16, 48, size, np.uint8)
    return from_blocks(blocks, format, weight.shape, axis)


def product_table(options):
    rng = np.random.default_rng(0)
    for rows, columns in ((1, 40960), (4, 4096), (PROMPT, 4096)):
        x, w = (rng.standard_normal(shape, np.float32) for shape in [(rows, 4096), (4096, columns)])
        h, titles = autocast.cast(x, "bfloat16"), ("blocks along the sum", "along the result")
        report.print_titles([f"{rows}×4096 @ 4096×{columns}, against float32", *titles])
        for name in ("bfloat16", *options.formats):
            sides = {"float32": functools.partial(np.matmul, x, w)}
            for axis in (0, 1):
                make = autocast.quantize if name == "bfloat16" else held
                sides[axis] = in_bfloat16(functools.partial(np.matmul, h, make(w, name, axis=axis)))
            seconds = timing.medians(sides, options.rounds)
            speeds = (f"{seconds['float32'] / seconds[axis]:.2f}" for axis in (0, 1))
            report.print_cells([name, *speeds])


def as_loaded(weights, name):
    """Return what ``load(dtype="bfloat16", weights=name)`` would."""
    return {
        key: autocast.cast(w, "bfloat16")
        if w.ndim == 1 or name == "bfloat16"
        else autocast.quantize(w, name)
        for key, w in weights.items()
    }


def compare(title, ours, theirs, options):
    """Print a table of `ours(format)` and `theirs(format)`, each of which makes a side."""
    report.print_titles([title, "Time", "Against bfloat16", "llama.cpp", "Against llama.cpp"])
    baseline = ours("bfloat16")
    for name in ("bfloat16", *(x for x in options.formats if x in MODEL_FORMATS)):
        sides = {"bfloat16": baseline, name: ours(name)}
        if llama_cpp and name in in_llama_cpp.FILE_TYPES:
            sides["llama.cpp"] = theirs(name)
        seconds = timing.medians(sides, options.rounds)
        cells = [name, report.cell([seconds[name]], report.SECONDS)]
        cells.append(f"{seconds['bfloat16'] / seconds[name]:.2f}")
        if peer := seconds.get("llama.cpp"):
            cells += report.cell([peer], report.SECONDS), f"{peer / seconds[name]:.2f}"
        report.print_cells(cells)


@functools.cache
def gpt2_weights(model):
    weights, config, _ = gpt2.load_model(gpt2.find_model(model))
    return {name.removeprefix("transformer."): w for name, w in weights.items()}, config


def gpt2_table(options):
    weights, config = gpt2_weights(options.model)
    prompt = [decoding.TOKEN] * PROMPT
    write = functools.partial(in_llama_cpp.write_gpt2, weights=weights, config=config)

    def ours(name, is_prompt):
        model = gpt2.GPT2(as_loaded(weights, name), config)
        if is_prompt:
            return in_bfloat16(lambda: next(model.generate(prompt)))
        return in_bfloat16(decoding.token_by_token(model.generate, prompt[:1]))

    def theirs(name, is_prompt):
        ids, cached = (prompt, 0) if is_prompt else (prompt[:1], decoding.CONTEXT // 2)
        return in_llama_cpp.forward_pass(write, name, ids, cached)

    for title, is_prompt in (("one token", False), (f"a prompt of {PROMPT}", True)):
        sides = (functools.partial(side, is_prompt=is_prompt) for side in (ours, theirs))
        compare(f"GPT-2, {title}", *sides, options)


def decoder_table(options):
    def ours(network, name):
        weights = as_loaded(network.weights, name)
        inputs = autocast.cast(network.inputs, "bfloat16")
        return in_bfloat16(functools.partial(network.run, functions.WithNN(), weights, *inputs))

    for title, sizes in (("one token", (1, PROMPT)), (f"a prompt of {PROMPT}", (PROMPT, 0))):
        network = shapes.decoder(*sizes)
        sides = (functools.partial(side, network) for side in (ours, in_llama_cpp.side))
        compare(f"A decoder of 135M, {title}", *sides, options)


def quantize_table(options):
    def seconds(work, *arguments):
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    weights, config = gpt2_weights(options.model)
    report.print_titles(["Quantizing GPT-2", "Time", "llama.cpp, from and to a file"])
    with tempfile.TemporaryDirectory() as folder:
        if llama_cpp:
            in_llama_cpp.write_gpt2(path := Path(folder, "model.gguf"), weights, config)
        for name in (x for x in options.formats if x in MODEL_FORMATS):
            works = [(autocast.quantize, weights, name)]
            if llama_cpp and name in in_llama_cpp.FILE_TYPES:
                works.append((in_llama_cpp.quantized, path, name))
            times = (np.median([seconds(*work) for _ in range(3)]) for work in works)
            report.print_cells([name, *(report.cell([x], report.SECONDS) for x in times)])


def main():
    tables = product_table, gpt2_table, decoder_table, quantize_table
    tables = {table.__name__.removesuffix("_table"): table for table in tables}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("only", nargs="*", help=", ".join(tables))
    parser.add_argument("--formats", nargs="+", default=ALL_FORMATS, choices=ALL_FORMATS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    options = parser.parse_args()
    if unknown := {*options.only} - {*tables}:
        parser.error(f"there is no table {unknown.pop()!r}: choose from {', '.join(tables)}")
    machine.describe()
    for name in options.only or tables:
        tables[name](options)


if __name__ == "__main__":
    main()
