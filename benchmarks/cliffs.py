"""Everyday NumPy calls on Arrays, as multiples of their time in float32."""

import statistics
import time
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, expit

import autocast
from benchmarks import report

DTYPES = ("float32", "float16", "bfloat16")
# The shape of a matrix, the sides of an image, and the most that any call should take.
SIZES = {
    "small": ((1, 768), (6, 8), 4),
    "medium": ((64, 768), (48, 64), 1.5),
    "large": ((2048, 2048), (256, 256), 1.5),
}

# Each is evaluated with the names of `_operands`.
CALLS = """
x + y
x * row
x - column
x + plain
x * mask
x.T + y.T
x[:, ::2] * y[:, 1::2]
np.add(x, y, out=buffer, where=mask)
x**2
positive**-0.5
np.exp(x)
np.log(positive)
np.tanh(x)
erf(x)
expit(x)
np.maximum(x, 0)
x > 0
np.isfinite(x).all()
np.where(mask, x, -1e4)
np.clip(x, -1, 1)
np.round(x)
np.nan_to_num(x)
x.max(-1, keepdims=True)
x.max(0)
x.sum(-1, keepdims=True)
x.sum(0)
x.T.sum(-1)
x.mean(-1, keepdims=True)
x.mean(0)
x.var(-1, keepdims=True)
np.linalg.norm(x, axis=-1)
x.argmax(-1)
np.cumsum(x, -1)
np.sort(x, -1)
np.argpartition(x, -40, -1)
image.reshape(1, image.shape[1] // 2, 2, -1, 2, 16).max((2, 4))
softmax(x)
wide_softmax(x)
(x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * row + row
x @ w
x.T @ y[:, :256]
x @ row
q @ k.mT
scores @ k
x.reshape(-1, 4, 4) @ y.reshape(-1, 4, 4)
np.einsum("hqd,hkd->hqk", q, k)
np.einsum("hqd,hkd->hqk", q, k, optimize=True)
np.einsum("ij,ij->i", x, y)
np.vecdot(x, y)
np.dot(x.ravel(), y.ravel())
np.tensordot(x, w, 1)
np.trace(x)
np.outer(column, row)
np.tensordot(windows(image, (3, 3), (1, 2)), kernel, ((4, 5, 3), (0, 1, 2)))
windows(x[:256], 8, -1).mean(-1)
np.concatenate([x, y], -1)
np.stack([x, y])
np.split(x, 4, -1)
np.pad(x, 1)
x.T.copy()
x.reshape(len(x), -1, 64).transpose(1, 0, 2).copy()
x[ids]
np.take(x, columns, 1)
np.take_along_axis(x, labels, -1)
x[mask]
np.repeat(x, 2, -1)
np.tril(x)
np.zeros_like(x)
buffer.__setitem__(slice(None), plain)
buffer.__setitem__(mask, 0.0)
np.add.at(buffer, ids[:8], y[:8])
x.astype(np.float32)
""".strip().splitlines()


def _softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def _operands(size, dtype):
    ((n, d), sides, _), rng = SIZES[size], np.random.default_rng(0)
    queries = min(n, 256)
    keys = max(queries, 64)
    shapes = {"x": (n, d), "y": (n, d), "buffer": (n, d), "row": (d,), "column": (n, 1)}
    shapes |= {"w": (d, 256), "q": (12, queries, 64), "k": (12, keys, 64)}
    shapes |= {"scores": (12, queries, keys), "image": (1, *sides, 16), "kernel": (3, 3, 16, 16)}
    floats = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return SimpleNamespace(
        **autocast.cast(floats | {"positive": abs(floats["x"]) + 1}, dtype),
        plain=rng.standard_normal((n, d), np.float32),
        mask=rng.random((n, d)) < 0.5,
        ids=rng.integers(0, n, n),
        columns=rng.integers(0, d, d),
        labels=rng.integers(0, d, (n, 1)),
        np=np,
        erf=erf,
        expit=expit,
        windows=sliding_window_view,
        softmax=_softmax,
        wide_softmax=_softmax if dtype == "float32" else autocast.full_precision(_softmax),
        __name__=__name__,
    )


def _turn(work, dtype, calls):
    with autocast.enable_auto_cast_variables(dtype), np.errstate(all="ignore"):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls


def _ratios(call, operands, rounds):
    """The dtypes take turns with no pause, as calls in a program do. The best turns count."""
    works = {dtype: eval(f"lambda: {call}", vars(own)) for dtype, own in operands.items()}
    best = {dtype: min(_turn(x, dtype, 1), _turn(x, dtype, 1)) for dtype, x in works.items()}
    calls = {dtype: max(1, int(5e-4 / seconds)) for dtype, seconds in best.items()}
    for _ in range(rounds if best["float32"] < 0.02 else 1):
        best = {
            dtype: min(best[dtype], _turn(x, dtype, calls[dtype])) for dtype, x in works.items()
        }
    return [best[dtype] / best["float32"] for dtype in DTYPES[1:]]


def print_table(rounds):
    operands = {size: {dtype: _operands(size, dtype) for dtype in DTYPES} for size in SIZES}
    print("\nCells are float16's / bfloat16's time over float32's.")
    report.print_titles(["Call", *(f"{name}, {n}×{d}" for name, ((n, d), *_) in SIZES.items())])
    found = {size: [] for size in SIZES}
    for call in CALLS:
        for size, lines in found.items():
            lines.append(_ratios(call, operands[size], rounds))
        cells = ("{:.2f} / {:.2f}".format(*lines[-1]) for lines in found.values())
        report.print_cells([f"`{call}`", *cells])
    means = (statistics.geometric_mean(np.ravel(lines)) for lines in found.values())
    report.print_cells(["geometric mean", *(f"{mean:.2f}" for mean in means)])
    counts = ((sum(max(x) > SIZES[size][2] for x in found[size]), SIZES[size][2]) for size in SIZES)
    report.print_cells(["calls over the limit", *(f"{n} over {limit}" for n, limit in counts)])
