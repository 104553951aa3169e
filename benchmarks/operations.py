"""The rows that time one operation. Each gives a Row for a narrow dtype."""

import functools
import operator
from typing import NamedTuple

import numpy as np

import autocast
from benchmarks import peers


class Row(NamedTuple):
    """Ways to do some work, and the least speed that autocast is to have against one of them."""

    sides: dict
    baseline: str = "float32"
    target: float | None = None


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def numpy_sides(dtype, arrays, work):
    versions = {
        "autocast": autocast.cast(arrays, dtype),
        "float32": arrays,
        "plain": [array.astype(dtype) for array in arrays],
    }
    return {name: functools.partial(work, *values) for name, values in versions.items()}


def product(dtype, rows, size, transposed, target):
    arrays = [normal(rows, size), normal(size, size)]
    work = (lambda x, w: x @ w.T) if transposed else operator.matmul
    return Row(
        numpy_sides(dtype, arrays, work) | peers.sides(dtype, arrays, work, work), "float32", target
    )


def float8_product(dtype, weights, transposed):
    x, w = autocast.cast(normal(1, 4096), dtype), normal(4096, 4096)
    versions = {"autocast": autocast.cast(w, weights), "16-bit": autocast.cast(w, dtype)}
    sides = {
        name: functools.partial(operator.matmul, x, w.T if transposed else w)
        for name, w in versions.items()
    }
    wide = functools.partial(operator.matmul, normal(1, 4096), w.T if transposed else w)
    return Row(sides | {"float32": wide}, "16-bit")


def cast(dtype, down):
    source, target = ("float32", dtype) if down else (dtype, "float32")
    wide = normal(1_000_000)
    x = wide.astype(source)
    sides = {
        "autocast": lambda: autocast.cast(x, target),
        "float32": wide.copy,
        "plain": lambda: x.astype(target),
    }
    in_torch = peers.torch and operator.methodcaller("to", getattr(peers.torch, target))
    return Row(
        sides | peers.sides(source, [wide], in_torch, lambda x: x.astype(target)), "torch", 0.7
    )


def stochastic(dtype):
    x, rng = normal(1_000_000), np.random.default_rng(0)
    sides = {
        "autocast": lambda: autocast.cast(x, dtype, rounding="stochastic", rng=rng),
        "nearest": lambda: autocast.cast(x, dtype),
    }
    return Row(sides | {"float32": x.copy}, "nearest")


def elementwise(dtype, name):
    arrays = [normal(1_000_000), normal(1_000_000)[::-1].copy()][: 1 + (name in ("add", "maximum"))]
    others = [library and getattr(library, name) for library in (peers.torch, peers.jnp)]
    sides = numpy_sides(dtype, arrays, getattr(np, name)) | peers.sides(dtype, arrays, *others)
    return Row(sides, "float32", 0.5)


def small_add(dtype):
    arrays = [normal(8), normal(8)]
    sides = numpy_sides(dtype, arrays, operator.add)
    v, x = autocast.as_variables(arrays[0]), autocast.cast(arrays[1], dtype)
    sides["autocast"] = functools.partial(operator.add, v, x)
    return Row(sides | peers.sides(dtype, arrays, operator.add, operator.add), "float32", 1 / 6)


def table_row(dtype, rows):
    def work(table):
        return table[17]

    table = normal(rows, 768)
    sides = numpy_sides(dtype, [table], work)
    sides["autocast"] = functools.partial(work, autocast.as_variables(table))
    return Row(sides | peers.sides(dtype, [table], work, work))


def _rows():
    bind = functools.partial
    for rows in (1, 2, 8, 32):
        for name, transposed in (("w", False), ("w.T", True)):
            target = 1.4 if rows == 1 else 0.7
            yield (
                f"{rows}x4096 @ {name}",
                bind(product, rows=rows, size=4096, transposed=transposed, target=target),
            )
    for weights in ("float8_e4m3fn", "float8_e5m2"):
        for name, transposed in (("w", False), ("w.T", True)):
            yield (
                f"1x4096 @ {name}, {weights[7:]}",
                bind(float8_product, weights=weights, transposed=transposed),
            )
    yield "1024^3 product", bind(product, rows=1024, size=1024, transposed=False, target=0.75)
    for name, down in (("down", True), ("up", False)):
        yield f"cast 1M {name}", bind(cast, down=down)
    yield "cast 1M stochastic", stochastic
    for name in ("add", "maximum", "tanh", "exp", "sum"):
        yield f"{name} 1M", bind(elementwise, name=name)
    yield "v + x, 8 values", small_add
    for rows in (503, 50257):  # a row costs the same in a table of any height
        yield f"row of {rows}x768", bind(table_row, rows=rows)


ROWS = dict(_rows())
