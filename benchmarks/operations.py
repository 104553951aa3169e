"""The rows that time one operation. Each gives a Row for a narrow dtype."""

import contextlib
import functools
import operator
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import scipy.special

import autocast
from benchmarks import peers


class Row(NamedTuple):
    """Ways to do some work, and the one that autocast's speed is given against."""

    sides: dict
    baseline: str = "float32"
    reads: int | None = None  # bytes of narrow weights
    rivals: int = 0  # other processes, which keep a CPU busy each


@contextlib.contextmanager
def busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def numpy_sides(dtype, arrays, work):
    versions = {
        "autocast": autocast.cast(arrays, dtype),
        "float32": arrays,
        "plain": [array.astype(dtype) for array in arrays],
    }
    return {name: functools.partial(work, *values) for name, values in versions.items()}


@functools.lru_cache(1)
def weights(size, scale, transposed):
    return normal(size * scale, size) if transposed else normal(size, size * scale)


def product(dtype, rows, size, transposed=False, scale=1):
    def work(x, w):
        return x @ (w.T if transposed else w)

    def in_keras(x, w):
        return peers.tf.matmul(x, w, transpose_b=transposed)

    arrays = [normal(rows, size), weights(size, scale, transposed)]
    sides = numpy_sides(dtype, arrays, work) | peers.sides(dtype, arrays, work, work, in_keras)
    return Row(sides, reads=arrays[1].nbytes // 2)


def float8_product(dtype, format, transposed, scale=1):
    x, w = normal(1, 4096), weights(4096, scale, transposed)
    operands = {
        "autocast": (autocast.cast(x, dtype), autocast.cast(w, format)),
        "16-bit": autocast.cast((x, w), dtype),
        "float32": (x, w),
    }
    sides = {
        name: functools.partial(operator.matmul, x, w.T if transposed else w)
        for name, (x, w) in operands.items()
    }
    return Row(sides, "16-bit", reads=w.size)


def between_float32(dtype, scale=1):
    """Each product with a narrow weight follows one of plain arrays, as after a float32 mask."""
    x, first, w = normal(128 * scale, 768), normal(768, 768), normal(768, 3072)
    weights = {"autocast": autocast.as_variables(w), "float32": w}
    return Row({name: lambda w=w: x @ first @ w for name, w in weights.items()})


def beside_rivals(dtype, scale=1):
    sides = numpy_sides(dtype, [normal(2048, 2048), normal(2048, 256 * scale)], operator.matmul)
    return Row({name: sides[name] for name in ("autocast", "float32")}, rivals=2)


def cast(dtype, down, scale=1):
    source, target = ("float32", dtype) if down else (dtype, "float32")
    wide = normal(1_000_000 * scale)
    x = wide.astype(source)
    sides = {
        "autocast": lambda: autocast.cast(x, target),
        "float32": wide.copy,
        "plain": lambda: x.astype(target),
    }
    functions = (
        peers.torch and operator.methodcaller("to", getattr(peers.torch, target)),
        lambda x: x.astype(target),
        lambda x: peers.tf.cast(x, target),
    )
    return Row(sides | peers.sides(source, [wide], *functions), "torch")


def stochastic(dtype, scale=1):
    x, rng = normal(1_000_000 * scale), np.random.default_rng(0)
    sides = {
        "autocast": lambda: autocast.cast(x, dtype, rounding="stochastic", rng=rng),
        "nearest": lambda: autocast.cast(x, dtype),
    }
    return Row(sides | {"float32": x.copy}, "nearest")


def elementwise(dtype, name, size, scale=1):
    x = abs(normal(size * scale)) if name == "log" else normal(size * scale)
    arrays = [x, x[::-1].copy()] if name in ("add", "maximum") else [x]
    functions = [
        peers.torch and getattr(peers.torch, name),
        peers.jax and getattr(peers.jax.lax if name == "erf" else peers.jnp, name),
        peers.keras and getattr(peers.tf.math, name.replace("sum", "reduce_sum")),
    ]
    function = getattr(scipy.special if name == "erf" else np, name)
    return Row(numpy_sides(dtype, arrays, function) | peers.sides(dtype, arrays, *functions))


def of_variable(dtype, work, array, *others):
    """Return the sides of `work` whose first operand is a float32 variable, where they have one."""
    arrays = [array, *others]
    sides = numpy_sides(dtype, arrays, work) | peers.sides(dtype, arrays, work, work, work)
    operands = autocast.as_variables(array), *autocast.cast(others, dtype)
    sides["autocast"] = functools.partial(work, *operands)
    return sides | peers.keras_variable(array, dtype, work, *others)


def small_add(dtype, scale=1):
    x = normal(8 * scale)
    return Row(of_variable(dtype, operator.add, x, x + 1))


def table_row(dtype, scale=1):
    return Row(of_variable(dtype, lambda table: table[17], normal(50257 * scale, 768)))


def _rows():
    bind, layouts = functools.partial, {"w": False, "w.T": True}
    for name, transposed in layouts.items():
        for rows in (1, 2, 8, 32):
            yield (
                f"{rows}x4096 @ {name}",
                bind(product, rows=rows, size=4096, transposed=transposed),
            )
        for format in ("e4m3fn", "e5m2"):
            options = {"format": format, "transposed": transposed}
            yield f"1x4096 @ {name} in {format}", bind(float8_product, **options)
    yield "1024^3 product", bind(product, rows=1024, size=1024)
    yield "256x1024 @ 1024x1024", bind(product, rows=256, size=1024)
    yield "beside two busy processes", beside_rivals
    yield "between float32 products", between_float32
    yield "cast 1M down", bind(cast, down=True)
    yield "cast 1M up", bind(cast, down=False)
    yield "stochastic cast 1M", stochastic
    for name in ("add", "maximum", "sum", "exp", "tanh", "log", "erf"):
        yield f"{name} 1M", bind(elementwise, name=name, size=1_000_000)
    for name in ("exp", "tanh", "log", "erf"):
        yield f"{name} 50k", bind(elementwise, name=name, size=50_000)
    yield "v + x, 8 values", small_add
    yield "row of 50257x768", table_row


ROWS = dict(_rows())
