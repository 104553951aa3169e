"""The derivative rules of `numpy.linalg`'s solvers and decompositions.

Each is the derivative of what NumPy computes. So where that reads one triangle of a matrix, the
other triangle has no gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast._autodiff.recording import (
    Pairs,
    handles,
    keep,
    only,
    record,
    record_jointly,
    rule_for,
    wide,
)
from autocast._autodiff.rules.reductions import products_of_others
from autocast._autodiff.traced import no_rule, value_of
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.value import Function
from autocast._numerics.formats import FLOAT64, NDArray


@rule_for(np.linalg.inv)
def _inv(a: Any) -> Pairs:
    kept = keep(a)

    def pullback(g: NDArray) -> Any:
        g, x = wide(g, kept)
        inverse = np.linalg.inv(x).mT
        return -inverse @ g @ inverse

    return [(a, pullback)]


@rule_for(np.linalg.solve)
def _solve(a: Any, b: Any) -> Pairs:
    kept = keep(a), keep(b)

    def pullback(of_matrix: bool, g: NDArray) -> Any:
        g, matrix, right = wide(g, *kept)
        vector = right.ndim == 1
        part = np.linalg.solve(matrix.mT, g[..., None] if vector else g)
        if of_matrix:
            return -part @ np.linalg.solve(matrix, right[:, None] if vector else right).mT
        return part[..., 0] if vector else part

    return [(a, functools.partial(pullback, True)), (b, functools.partial(pullback, False))]


@handles(np.linalg.slogdet)
def _slogdet(function: Function, a: Any) -> Any:
    result, kept = function(value_of(a)), keep(a)

    def pullback(g: NDArray) -> Any:
        g, x = wide(g, kept)
        return g[..., None, None] * np.linalg.inv(x).mT

    return result._replace(logabsdet=record(result.logabsdet, [(a, pullback)]))


def _recorded(result: Any, a: Any, derivative: Callable[..., Any]) -> Any:
    """Trace one result or a named tuple of them. `derivative` takes `a` and their gradients.

    It works in float64, as NumPy does, so that it finds the same vectors with the same signs.
    """
    kept, is_single = keep(a), not isinstance(result, tuple)

    def pullback(gradients: list[Any]) -> list[Any]:
        return [derivative(*(round_to(x, FLOAT64) for x in (kept, *gradients)))]

    traced = record_jointly([result] if is_single else result, [a], pullback)
    return traced[0] if is_single else result._make(traced)


def _on_triangle(gradient: NDArray, is_upper: bool) -> Any:
    """Return a symmetric matrix's gradient as that of the triangle from which it was read."""
    lower = np.tril(gradient + gradient.mT) - gradient * np.eye(gradient.shape[-1])
    return lower.mT if is_upper else lower


def _diagonal(values: NDArray) -> Any:
    return values[..., None] * np.eye(values.shape[-1])


def _over_gaps(top: NDArray, values: NDArray) -> NDArray:
    """Divide by the differences of `values`. A tie does no harm unless its vectors are used."""
    is_used = (top != 0) & ~np.eye(values.shape[-1], dtype=bool)
    return only(is_used, top / (values[..., None, :] - values[..., None]))


def _cofactors(x: NDArray) -> Any:
    """These come from the singular values, because a singular matrix has them too."""
    # `svd` fails on a matrix that is not finite.
    is_finite = np.isfinite(x).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(only(is_finite, x))
    others = np.linalg.det(u @ vh)[..., None] * products_of_others(s)
    return np.where(is_finite, u * others[..., None, :] @ vh, np.nan)


@handles(np.linalg.det)
def _det(function: Function, a: Any) -> Any:
    return _recorded(function(value_of(a)), a, lambda x, g: g[..., None, None] * _cofactors(x))


@rule_for(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, **cutoff: Any) -> Pairs:
    if cutoff.pop("hermitian", False):
        raise no_rule("This pinv", "Pass hermitian=False.")
    kept = keep(a)

    def pullback(g: NDArray) -> Any:
        g, x = wide(g, kept)
        inverse = np.linalg.pinv(x, rcond, **cutoff)
        left, right = g.mT - x @ (inverse @ g.mT), g.mT - g.mT @ inverse @ x
        outside = left @ inverse @ inverse.mT + inverse.mT @ inverse @ right
        return outside - inverse.mT @ g @ inverse.mT

    return [(a, pullback)]


@handles(np.linalg.cholesky)
def _cholesky(function: Function, a: Any, upper: bool = False) -> Any:
    def derivative(x: NDArray, g: NDArray) -> Any:
        factor = np.linalg.cholesky(x.mT if upper else x)
        inner = np.tril(factor.mT @ np.tril(g.mT if upper else g))
        inner -= inner * np.eye(x.shape[-1]) / 2
        inverse = np.linalg.inv(factor)
        return _on_triangle(inverse.mT @ inner @ inverse, upper)

    return _recorded(function(value_of(a), upper=upper), a, derivative)


@handles(np.linalg.eigh, np.linalg.eigvalsh)
def _eigh(function: Function, a: Any, UPLO: Any = "L") -> Any:
    def derivative(x: NDArray, of_values: NDArray, of_vectors: NDArray | None = None) -> Any:
        values, vectors = np.linalg.eigh(x, UPLO)
        inner = _diagonal(of_values)
        if of_vectors is not None:
            inner += _over_gaps(vectors.mT @ of_vectors, values)
        return _on_triangle(vectors @ inner @ vectors.mT, UPLO.upper() == "U")

    return _recorded(function(value_of(a), UPLO), a, derivative)


def _by_singular_values(x: NDArray, g: NDArray) -> Any:
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    return u * g[..., None, :] @ vh


def _by_svd(x: NDArray, of_u: NDArray, of_s: NDArray, of_vh: NDArray) -> Any:
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    left, right = u.mT @ of_u, vh @ of_vh.mT
    columns, rows = s[..., None, :], s[..., None]
    inner = _over_gaps((left - left.mT) * columns + rows * (right - right.mT), s * s)
    part = u @ (inner + _diagonal(of_s)) @ vh
    if x.shape[-2] > x.shape[-1]:
        part += only((rest := of_u - u @ left) != 0, rest / columns) @ vh
    if x.shape[-2] < x.shape[-1]:
        part += u @ only((rest := of_vh - right.mT @ vh) != 0, rest / rows)
    return part


@handles(np.linalg.svdvals)
def _svdvals(function: Function, x: Any) -> Any:
    return _recorded(function(value_of(x)), x, _by_singular_values)


@handles(np.linalg.svd)
def _svd(
    function: Function,
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
) -> Any:
    result = function(value_of(a), full_matrices, compute_uv, hermitian)
    if hermitian or (compute_uv and full_matrices and a.shape[-2] != a.shape[-1]):
        raise no_rule("This svd", "Pass full_matrices=False and hermitian=False.")
    return _recorded(result, a, _by_svd if compute_uv else _by_singular_values)


@handles(np.linalg.qr)
def _qr(function: Function, a: Any, mode: Any = "reduced") -> Any:
    def derivative(x: NDArray, of_q: NDArray, of_r: NDArray) -> Any:
        q, r = np.linalg.qr(x)
        inner = r @ of_r.mT - of_q.mT @ q
        return np.linalg.solve(r, (of_q + q @ (np.tril(inner) + np.tril(inner, -1).mT)).mT).mT

    result = function(value_of(a), mode)
    if mode != "reduced" or a.shape[-2] < a.shape[-1]:
        raise no_rule("This qr", "Use mode='reduced', on a matrix with no more columns than rows.")
    return _recorded(result, a, derivative)
