"""The derivative rules of products."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autocast._autodiff.recording import (
    Pairs,
    keep,
    keep_plain,
    rounded_dtype,
    rule_for,
    shape_of,
    wide,
)
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.traced import is_live
from autocast._numerics.dispatch import quantized_products
from autocast._numerics.dispatch.array import Array
from autocast._numerics.dispatch.labels import (
    Labels,
    einsum_arguments,
    of_einsum,
    of_matmul,
    of_tensordot,
)
from autocast._numerics.dispatch.operands import as_plain, dtype_of
from autocast._numerics.dispatch.products import contract, is_bfloat16, matmul, may_round
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.formats import DType, NDArray
from autocast._variables.updates import Shape


def _rows(array: NDArray) -> NDArray:
    if array.ndim == 2:
        return array
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


class _Operand(NamedTuple):
    shape: Shape
    dtype: DType
    rounds: bool  # whether its gradient, as a product in this scope, may round a plain factor


def _described(x: Any) -> _Operand:
    return _Operand(x.shape, x.dtype, may_round(dtype_of(x)))


def _times(a: NDArray, b: NDArray, g: NDArray, operand: _Operand) -> NDArray:
    """Return ``a @ b``, the part of `g` that goes to an `operand`."""
    shape, dtype, rounds = operand
    final = rounded_dtype(dtype, is_whole=shape[:-2] in ((), g.shape[:-2]))
    is_folded = b.ndim == 2 < a.ndim  # The batches are then folded into one large product.
    left: Any = _rows(a) if is_folded else a
    if QuantizedArray in (type(left), type(b)):
        part = quantized_products.matmul("the gradient", left, b, accumulator_of(g.dtype), final)
    else:
        rounds = rounds or is_bfloat16(g)
        part = matmul("the gradient", left, b, accumulator_of(g.dtype), final, rounds)
    return part.reshape(*a.shape[:-1], b.shape[-1]) if is_folded else part


def _as_matrices(g: NDArray, left: Shape, right: Shape) -> NDArray:
    """Return a product's gradient with the axes that vector operands leave out."""
    g = as_plain(g)[..., None] if len(right) == 1 else as_plain(g)
    return g[..., None, :] if len(left) == 1 else g


def _by_left(b: NDArray, operand: _Operand, g: NDArray) -> NDArray:
    shape = operand.shape
    g, b = _as_matrices(g, shape, b.shape), b[:, None] if b.ndim == 1 else b
    # If all batches share the operand, they are summed inside the product.
    is_shared = len(shape) <= 2 < g.ndim
    factors = (_rows(g.mT).T, _rows(b.mT)) if is_shared else (g, b.mT)
    part = _times(*factors, g, operand)
    return part[0] if len(shape) == 1 else part


def _by_right(a: NDArray, operand: _Operand, g: NDArray) -> NDArray:
    shape = operand.shape
    g, a = _as_matrices(g, a.shape, shape), a[None] if a.ndim == 1 else a
    factors = (_rows(a).T, _rows(g)) if len(shape) <= 2 else (a.mT, g)
    part = _times(*factors, g, operand)
    return part[:, 0] if len(shape) == 1 else part


@rule_for("matmul", np.linalg.matmul)
def _matmul(a: Any, b: Any, dtype: Any = None, casting: Any = None) -> Pairs:
    if any(getattr(x, "_is_quantized", False) and x.ndim > 2 for x in (a, b)):
        # A stack would have to be decoded to be folded into one matrix.
        labels = of_matmul(len(shape_of(a)), len(shape_of(b)))
        yield from _sum_of_products((a, b), *labels)
        return
    if is_live(a):
        yield a, functools.partial(_by_left, keep_plain(b), _described(a))
    if is_live(b):
        yield b, functools.partial(_by_right, keep_plain(a), _described(b))


def _contracted(g: NDArray, others: Sequence[Any], terms: Sequence[Labels], result: Labels) -> Any:
    is_quantized = QuantizedArray in map(type, others)
    if len(others) == 1 and not is_quantized:
        # Narrow factors go to the kernel as they are.
        are_narrow = all(type(x) is Array for x in (g, *others))
        a, b = (g, *others) if are_narrow else wide(g, *others)
        product = contract(a, terms[0], b, terms[1], result, dtype=accumulator_of(g.dtype))
        if product is not NotImplemented:
            return product
    operands = [g, *others] if is_quantized else wide(g, *others)
    number = {x: i for i, x in enumerate(dict.fromkeys(x for term in terms for x in term))}
    arguments: list[Any] = [x for pair in zip(operands, terms, strict=True) for x in pair]
    arguments[1::2] = [[number[x] for x in term] for term in terms]
    labels, dtype = [number[x] for x in result], accumulator_of(g.dtype)
    return np.einsum(*arguments, labels, optimize=len(operands) > 2, dtype=dtype)


def _by_factor(
    others: list[Any], terms: list[Labels], own: Labels, shape: Shape, g: NDArray
) -> NDArray:
    """Return the gradient of the factor `own`. `terms` label the result and then the `others`."""
    sizes = dict(zip(own, shape, strict=True))
    # An axis of length one may have been broadcast, and one that only it has was summed over.
    kept = [x for x in sizes if sizes[x] != 1 and any(x in term for term in terms)]
    part = _contracted(g, others, terms, kept)
    part = part[(*(slice(None) if x in kept else None for x in sizes), ...)]
    if len(sizes) == len(own):
        return part  # type: ignore[no-any-return]
    whole, labels = np.zeros(shape, part.dtype), list(sizes)
    diagonal = np.einsum(whole, [labels.index(x) for x in own], range(len(labels)))
    diagonal[...] = part
    return whole


def _sum_of_products(operands: Sequence[Any], terms: Sequence[Labels], result: Labels) -> Pairs:
    for i, operand in enumerate(operands):
        if is_live(operand):
            others = [keep(x) for j, x in enumerate(operands) if j != i]
            labels = [result, *terms[:i], *terms[i + 1 :]]
            yield operand, functools.partial(_by_factor, others, labels, terms[i], operand.shape)


@rule_for(np.einsum)
def _einsum(
    *args: Any, optimize: Any = None, dtype: Any = None, order: Any = None, casting: Any = None
) -> Pairs:
    subscripts, operands = einsum_arguments(args)
    return _sum_of_products(operands, *of_einsum(subscripts, [len(shape_of(x)) for x in operands]))


@rule_for(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Pairs:
    return _sum_of_products((a, b), *of_tensordot(axes, len(shape_of(a)), len(shape_of(b))))


@rule_for(np.dot)
def _dot(a: Any, b: Any) -> Pairs:
    if not shape_of(a) or not shape_of(b):
        return _tensordot(a, b, 0)
    return _matmul(a, b) if len(shape_of(b)) <= 2 else _tensordot(a, b, (-1, -2))


@rule_for(np.inner)
def _inner(a: Any, b: Any) -> Pairs:
    return _tensordot(a, b, (-1, -1) if shape_of(a) and shape_of(b) else 0)


@rule_for("vecdot", np.linalg.vecdot)
def _vecdot(a: Any, b: Any, axis: int = -1, dtype: Any = None) -> Pairs:
    ranks = [len(shape_of(x)) - 1 for x in (a, b)]
    terms: list[list[Hashable]] = [[*range(-rank, 0)] for rank in ranks]
    for term in terms:
        term.insert(axis % (len(term) + 1), "summed")
    return _sum_of_products((a, b), terms, range(-max(ranks), 0))


rule_for("matvec")(lambda a, b, dtype=None: _einsum("...ij,...j->...i", a, b))
rule_for("vecmat")(lambda a, b, dtype=None: _einsum("...i,...ij->...j", a, b))


def _sliding_product(is_convolution: bool, a: Any, v: Any, mode: Any = None) -> Pairs:
    """Every mode gives the middle of the full convolution, or of that with `v` reversed."""
    lengths = [math.prod(shape_of(x)) for x in (a, v)]
    step = 1 if is_convolution else -1
    # This matters where the middle falls between two values.
    is_late = not is_convolution and lengths[0] < lengths[1]

    def pullback(kept: Any, own_step: int, other_step: int, g: NDArray) -> Any:
        g, other = wide(g, kept)
        missing = sum(lengths) - 1 - len(g)
        before = (missing + is_late) // 2
        full = np.pad(g, (before, missing - before))
        return np.correlate(full, np.ravel(other)[::other_step], "valid")[::own_step]

    if is_live(a):
        yield a, functools.partial(pullback, keep(v), 1, step)
    if is_live(v):
        yield v, functools.partial(pullback, keep(a), step, 1)


rule_for(np.convolve)(functools.partial(_sliding_product, True))
rule_for(np.correlate)(functools.partial(_sliding_product, False))
