"""`dot_product_attention`.

The operation takes arrays of ``(batch, places, heads, features)``. Its bias, and each of the masks
`where`, broadcast to ``(batch, heads, queries, keys)``. A query sees the keys that lie within
`reach` of its own place, before it and after it.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from autocast import _arguments
from autocast._autodiff.recording import wide
from autocast._context import errstate
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.value import Value
from autocast._numerics.formats import FLOAT32, FLOAT64, NDArray
from autocast._numerics.kernels.backend import native
from autocast.nn._fused import (
    Result,
    Wanted,
    floats,
    fused,
    has_kernel,
    mask_for,
    optional,
    require_broadcast,
)

# The reference implementations hold so many scores at once, unless one query has more.
_SCORES = 1 << 17


def _of_block(array: NDArray, key: tuple[int, int, slice]) -> NDArray:
    """Return the part of a bias or a mask that goes with some queries of one head."""
    array = np.asarray(array)[(None,) * (4 - np.ndim(array))]  # A bias may arrive as a number.
    pairs = zip(key, array.shape, (0, 0, slice(None)), strict=False)
    own: Any = tuple(index if length > 1 else only for index, length, only in pairs)
    return array[own]  # type: ignore[no-any-return]


def _blocks(
    q: NDArray, k: NDArray, bias: Any, where: Any, scale: float, reach: tuple[int, int]
) -> Iterator[tuple[Any, Any, Any, NDArray]]:
    """Yield the indices of some queries, of their keys and of their scores; then their shares."""
    (batches, queries, heads, _), keys = q.shape, k.shape[1]
    step = max(1, _SCORES // max(keys, 1))
    for batch, head, block in np.ndindex(batches, heads, -(-queries // step)):
        places = slice(block * step, min((block + 1) * step, queries))
        own, shared = (batch, places, head), (batch, slice(None), head * k.shape[2] // heads)
        scores = q[own].astype(FLOAT64) @ k[shared].T * scale
        scores += 0 if bias is None else _of_block(bias, (batch, head, places))
        distance = np.arange(keys) - np.arange(places.start, places.stop)[:, None]
        is_seen = (-reach[0] <= distance) & (distance <= reach[1])
        for mask in where:
            is_seen &= _of_block(mask, (batch, head, places))
        scores = np.where(is_seen, scores, -np.inf)
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        terms = np.exp(scores - np.where(top == -np.inf, 0, top))
        yield own, shared, (batch, head, places), terms / np.maximum(terms.sum(-1)[:, None], 1)


@errstate(invalid="ignore", under="ignore")
def _reference(q: NDArray, k: NDArray, v: NDArray, bias: Any, **settings: Any) -> NDArray:
    result = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    for own, shared, _, shares in _blocks(q, k, bias, **settings):
        result[own] = shares @ v[shared]
    return result


def _kernel(dtypes: Any, *arrays: Any, where: Any, scale: float, reach: Any) -> Any:
    return native.attention(dtypes, *arrays[:4], where, scale, *reach, *arrays[4:])


@errstate(invalid="ignore", under="ignore")
def _gradient(
    wanted: Wanted, g: NDArray, q: NDArray, k: NDArray, v: NDArray, bias: Any, **settings: Any
) -> list[Any]:
    if has_kernel(g) and wanted[3] is None:
        dtypes = tuple(FLOAT32 if dtype is None else dtype for dtype in wanted[:3])
        if (parts := _kernel(dtypes, q, k, v, bias, g, **settings)) is not NotImplemented:
            return [*parts, None]
    g, q, k, v, bias = wide(g, q, k, v, bias)
    of_q, of_k, of_v = (np.zeros(x.shape, g.dtype) for x in (q, k, v))
    of_bias = None if wanted[3] is None else np.zeros(bias.shape, g.dtype)
    for own, shared, of_scores, shares in _blocks(q, k, bias, **settings):
        of_v[shared] += shares.T @ g[own]
        part = shares * (g[own].astype(FLOAT64) @ v[shared].T)
        part -= shares * part.sum(-1, keepdims=True)
        of_q[own] = part @ k[shared] * settings["scale"]
        of_k[shared] += part.T @ q[own] * settings["scale"]
        if of_bias is not None:
            place = _of_block(of_bias, of_scores)
            place += part.sum(tuple(i for i in (0, 1) if place.shape[i] == 1), keepdims=True)
    return [of_q, of_k, of_v, of_bias]


_OPERATION = fused("dot_product_attention", _reference, _kernel, _gradient, is_product=True)


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if len(q) not in (3, 4) or len(k) != len(q) or k[:-1] != v[:-1]:
        advice = "give each the axes (batch, places, heads, features), and values the keys' places"
    elif q[:-3] != k[:-3] or q[-1] != k[-1]:
        advice = "give queries and keys the same batch and the same number of features"
    elif not k[-2] or q[-2] % k[-2]:
        advice = "heads are the last axis but one, and the queries' must be a multiple of the keys'"
    else:
        return
    raise ValueError(
        f"cannot attend with a query of shape {q}, a key of {k} and a value of {v}: {advice}"
    )


def _within(name: str, lengths: Any, batch: int, places: int) -> NDArray:
    lengths = as_plain(lengths)
    if lengths.dtype.kind not in "iu" or lengths.size != batch or lengths.ndim > 1:
        raise ValueError(
            f"{name} must be {batch} integers, one for each sequence, got {lengths.dtype} of shape "
            f"{lengths.shape}"
        )
    return np.arange(places) < lengths.reshape(batch, 1, 1, 1)  # type: ignore[no-any-return]


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
) -> Result:
    """Return ``softmax(scale * query @ key.T + bias) @ value`` for each head.

    The scores are float32, and only those of a block of queries are held at once. A query that sees
    no key gives 0.

    Parameters
    ----------
    query, key, value
        Of shape ``(batch, places, heads, features)``, or without the batch. With fewer heads in the
        keys and values, each serves a group of consecutive heads of the queries.
    bias, mask
        Floats to add to the scores, and booleans that are true where a query sees a key. Each
        broadcasts to ``(batch, heads, queries, keys)``.
    scale
        By default, one over the root of the number of features.
    is_causal
        Query i sees the keys up to i alone. That counts from the first of each, as in JAX and
        torch. So with earlier keys in a cache, pass a `mask`, or nothing for a single new query.
    query_seq_lengths, key_value_seq_lengths
        For each sequence of the batch, how many of its places are not padding.
    local_window_size
        How many keys a query sees before its own place, and after it. One number is for both.

    Returns
    -------
    array
        Of the query's shape with the value's features, in the dtype that a product would have.

    Raises
    ------
    TypeError, ValueError
        If the shapes do not fit, an array has the wrong kind of dtype, or a setting is not valid.
    """
    q, k, v = floats("query", query), floats("key", key), floats("value", value)
    if bias is not None and (bias if isinstance(bias, Value) else as_plain(bias)).dtype == bool:
        raise TypeError(
            "bias must be floats to add to the scores, got booleans, which would hide no key: "
            "pass them as mask="
        )
    bias = optional("bias", bias)
    _check_shapes(q.shape, k.shape, v.shape)
    if is_single := q.ndim == 3:
        q, k, v = q[None], k[None], v[None]
    (batch, queries, heads, features), keys = q.shape, k.shape[1]
    scores = batch, heads, queries, keys
    if bias is not None:
        require_broadcast("bias", bias.shape, scores)
    where = [] if mask is None else [mask_for("mask", mask, scores)]
    if query_seq_lengths is not None:
        where.append(_within("query_seq_lengths", query_seq_lengths, batch, queries).mT)
    if key_value_seq_lengths is not None:
        where.append(_within("key_value_seq_lengths", key_value_seq_lengths, batch, keys))
    sides: tuple[int, ...] = queries, keys
    if local_window_size is not None:
        sides = _arguments.integers("local_window_size", local_window_size, 0)
        if len(sides) not in (1, 2):
            raise ValueError(f"local_window_size must be one or two integers, got {sides}")
    after = 0 if _arguments.flag("is_causal", is_causal) else min(sides[-1], keys)
    scale = 1 / math.sqrt(max(features, 1)) if scale is None else _arguments.number("scale", scale)
    reach = min(sides[0], queries), after
    result = _OPERATION(q, k, v, bias, where=tuple(where), scale=scale, reach=reach)
    return result[0] if is_single else result
