"""Attention layers. Scores and their softmax are in float32, so cannot overflow."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, overload

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_tuple

from autocast import _arguments, nn
from autocast._nest import Nest
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.formats import BlockFormat, NDArray
from autocast.layers import _shapes, activations
from autocast.layers._core import project
from autocast.layers._dropout import checked_rate, dropped, survivors
from autocast.layers._layer import Layer
from autocast.layers._precision import in_dtype, in_float32
from autocast.layers._random import checked_seed, stream_for
from autocast.layers._types import Integers, KernelOptions, LayerOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _both(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a & b


def _in_one_operation(query: Any, key: Any, value: Any, mask: Any, scale: float) -> Any:
    """Each is ``(batch, ..., places, features)``. The axes between become heads."""
    leading = query.shape[:-2]
    pair = leading[0], math.prod(leading[1:])
    q, k, v = (x.reshape(*pair, *x.shape[-2:]).swapaxes(1, 2) for x in (query, key, value))
    if mask is not None and len(leading) != 2:
        scores = query.shape[-2], key.shape[-2]
        mask = np.broadcast_to(mask, (*leading, *scores)).reshape(*pair, *scores)
    mixed = nn.dot_product_attention(q, k, v, mask=mask, scale=scale)
    return mixed.swapaxes(1, 2).reshape(*query.shape[:-1], value.shape[-1])


class _BaseAttention(Layer):
    _needs_floats = True

    def __init__(self, dropout: float, seed: int | None, **options: Any) -> None:
        super().__init__(**options)
        self.dropout, self.seed = checked_rate("dropout", dropout), checked_seed(seed)

    def build(self, input_shape: Nest) -> None:
        self._random = stream_for(self)

    def _scores(self, query: Any, key: Any, *weights: Any) -> Any:
        raise NotImplementedError

    def _plain_scale(self) -> float | None:
        """Return the factor of the dot products, if `_scores` are no more than those."""
        return None

    def _attend(
        self, inputs: Sequence[Any], mask: Any, training: bool, shows: bool, *weights: Any
    ) -> tuple[Any, Any, Any]:
        """Return the result, and if it `shows` them, its shares before and after dropout."""
        (query, key, value), drops = inputs, training and self.dropout
        sees_keys = mask is None or mask.any(-1).all()
        if (scale := self._plain_scale()) is not None and sees_keys and not (drops or shows):
            return _in_one_operation(query, key, value, mask, scale), None, None

        def attention(query: Any, key: Any, *weights: Any) -> Any:
            return activations._masked_softmax(self._scores(query, key, *weights), -1, mask)

        before = after = in_dtype(in_float32(attention)(query, key, *weights), value.dtype)
        if drops:
            kept = survivors(self._random.next(), before.shape, self.dropout)
            after = dropped(before, kept, self.dropout)
        return after @ value, before, after

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        return None if mask is None else mask[0]


class _SingleHead(_BaseAttention):
    _features: int | None = None

    def _check_input_shapes(self, shapes: Any) -> None:
        if not (shapes and len(shapes) in (2, 3) and all(isinstance(x, tuple) for x in shapes)):
            raise ValueError(
                f"layer {self.name!r} expects a list [query, value] or [query, value, key], got "
                f"shapes {shapes}: for self-attention, pass [x, x]"
            )
        query, value, key = shapes[0], shapes[1], shapes[-1]
        self._require_shape(query, (None, ..., None, self._features), "a query")
        self._require_shape(value, (*query[:-2], None, None), "a value")
        self._require_shape(key, (*value[:-1], query[-1]), "a key")

    def _weights(self) -> list[Any]:
        raise NotImplementedError

    def call(
        self,
        inputs: Sequence[NDArray],
        mask: Sequence[NDArray | None] | None = None,
        training: bool = False,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> Nest:
        query, value, key = *inputs[:2], inputs[-1]
        masks = self._checked_masks(
            mask, 3 if isinstance(mask, list | tuple) and len(mask) == 3 else 2
        )
        seen = np.tri(query.shape[-2], key.shape[-2], dtype=bool) if use_causal_mask else None
        for own in masks[1:]:
            seen = _both(
                seen, own if own is None else self._checked_mask(own, key.shape[:-1])[..., None, :]
            )
        result, _, attention = self._attend(
            (query, key, value), seen, training, return_attention_scores, *self._weights()
        )
        if masks[0] is not None:
            result = np.where(self._checked_mask(masks[0], query.shape[:-1])[..., None], result, 0)
        return (result, attention) if return_attention_scores else result


def _pairs(query: Any, key: Any) -> Any:
    return query[..., None, :] + key[..., None, :, :]


class Attention(_SingleHead):
    """Attention with one head, whose scores are ``scale * query @ key.T``.

    Call it on ``[query, value]`` or ``[query, value, key]``, each ``(batch, steps, features)``. It
    returns ``softmax(scores) @ value``. The scores and their softmax are computed in float32. The
    call takes `training` and these keywords:

    - ``mask=[query_mask, value_mask]``. A masked query gives zeros. A query with every key masked
      attends to all keys equally.
    - ``use_causal_mask=True`` hides the keys after a query's own step.
    - ``return_attention_scores=True`` returns a pair of the output and the softmax.

    Parameters
    ----------
    use_scale
        Learn the scale. Otherwise it is one.
    score_mode
        With "concat", the scores are ``w * sum(tanh(scale * (query + key)))``, with a learned `w`.
    dropout
        The share of the attention weights that is dropped in training.
    seed
        Makes the draws repeat. By default one is drawn from NumPy's global state.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        use_scale: bool = False,
        score_mode: Literal["dot", "concat"] = "dot",
        dropout: float = 0.0,
        seed: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(dropout, seed, **options)
        self.use_scale = _arguments.flag("use_scale", use_scale)
        self.score_mode = _arguments.choice("score_mode", score_mode, ("dot", "concat"))

    def build(self, input_shape: Nest) -> None:
        super().build(input_shape)
        one = functools.partial(self.add_weight, initializer="ones")
        self.scale = one("scale") if self.use_scale else None
        self.concat_score_weight = one("concat_score_weight") if self.score_mode != "dot" else None

    def _weights(self) -> list[Any]:
        return [1.0 if self.scale is None else self.scale, self.concat_score_weight]

    def _plain_scale(self) -> float | None:
        return 1.0 if not self.use_scale and self.score_mode == "dot" else None

    def _scores(self, query: Any, key: Any, *weights: Any) -> Any:
        scale, outer = weights
        if outer is None:
            return (scale * query) @ key.mT
        return outer * np.tanh(scale * _pairs(query, key)).sum(-1)


class AdditiveAttention(_SingleHead):
    """Attention whose scores are ``sum(scale * tanh(query + key))``. Call it as `Attention`.

    Parameters
    ----------
    use_scale
        Learn a scale for each feature. Otherwise it is one.
    dropout
        The share of the attention weights that is dropped in training.
    seed
        Makes the draws repeat. By default one is drawn from NumPy's global state.
    **options
        As for `Layer`.
    """

    def __init__(
        self,
        use_scale: bool = True,
        dropout: float = 0.0,
        seed: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(dropout, seed, **options)
        self.use_scale = _arguments.flag("use_scale", use_scale)
        self.scale: Any = None

    def build(self, input_shape: Nest) -> None:
        super().build(input_shape)
        if self.use_scale:
            self._features = self._known_length(input_shape[0], -1)
            self.scale = self.add_weight("scale", (self._features,))

    def _weights(self) -> list[Any]:
        return [self.scale]

    def _scores(self, query: Any, key: Any, *weights: Any) -> Any:
        (scale,) = weights
        hidden = np.tanh(_pairs(query, key))
        return hidden.sum(-1) if scale is None else hidden @ scale


class MultiHeadAttention(_BaseAttention):
    """Scaled dot-product attention with several heads, between learned projections.

    Call it as ``layer(query, value, key=None)``, where `key` is by default `value`. The masks that
    come with them are used. A query with every key masked attends to all keys equally. The call
    takes `training` and these keywords:

    - ``attention_mask`` is ``(batch, queries, keys)``, and true where a query may see a key.
    - ``use_causal_mask=True`` hides the keys after a query's own step.
    - ``return_attention_scores=True`` returns a pair of the output and each head's softmax.

    Query, key and value each have a kernel ``(features, num_heads, dim)`` and a bias, and the
    output has a kernel ``(num_heads, value_dim, *output_shape)`` and a bias.

    Parameters
    ----------
    num_heads, key_dim, value_dim
        The number of heads, and the length of a key and of a value in each. Those are by default
        the same.
    use_bias
        Whether the projections have biases.
    output_shape
        The last axes of the output. The default is the query's features.
    attention_axes
        The axes that attention runs over: by default, all but the first and the last.
    dropout
        The share of the attention weights that is dropped in training.
    seed
        Makes the draws repeat. By default one is drawn from NumPy's global state.
    **options
        As for `Layer`.
    """

    _roles: ClassVar = {"kernel": "glorot_uniform", "bias": "zeros"}

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: Integers | None = None,
        attention_axes: Integers | None = None,
        *,
        seed: int | None = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        super().__init__(dropout, seed, **options)
        self.num_heads = _arguments.integer("num_heads", num_heads)
        self.use_bias = _arguments.flag("use_bias", use_bias)
        self.key_dim = _arguments.integer("key_dim", key_dim)
        self.value_dim = _arguments.integer(
            "value_dim", key_dim if value_dim is None else value_dim
        )
        self._output_shape = _integers("output_shape", output_shape, 1)
        self._axes = _integers("attention_axes", attention_axes, -math.inf)
        self._features: list[int | None] = [None] * 3

    @overload
    def __call__(
        self,
        query: npt.ArrayLike,
        value: npt.ArrayLike,
        key: npt.ArrayLike | None = ...,
        attention_mask: npt.ArrayLike | None = ...,
        return_attention_scores: Literal[False] = ...,
        training: bool | None = ...,
        use_causal_mask: bool = ...,
        mask: Nest = ...,
    ) -> NDArray: ...
    @overload
    def __call__(
        self,
        query: npt.ArrayLike,
        value: npt.ArrayLike,
        key: npt.ArrayLike | None = ...,
        attention_mask: npt.ArrayLike | None = ...,
        *,
        return_attention_scores: Literal[True],
        training: bool | None = ...,
        use_causal_mask: bool = ...,
        mask: Nest = ...,
    ) -> tuple[NDArray, NDArray]: ...
    @overload
    def __call__(
        self,
        query: npt.ArrayLike,
        value: npt.ArrayLike,
        key: npt.ArrayLike | None = ...,
        attention_mask: npt.ArrayLike | None = ...,
        return_attention_scores: bool = ...,
        training: bool | None = ...,
        use_causal_mask: bool = ...,
        mask: Nest = ...,
    ) -> Any: ...
    def __call__(
        self, query: Any, value: Any = None, key: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Attend from `query` to `key`, and mix `value`. The class describes the arguments."""
        if value is None and _shapes.TRIAL.get() is not None and isinstance(query, list):
            return self(*query)
        if value is None:
            raise TypeError(f"layer {self.name!r} takes two arguments: write layer(query, value)")
        return super().__call__([query, value, value if key is None else key], *args, **kwargs)

    def _attention_axes(self, shape: Any) -> tuple[int, ...]:
        self._require_axes(shape, self._axes)
        axes = tuple(
            sorted(normalize_axis_tuple(self._axes or range(1, len(shape) - 1), len(shape)))
        )
        if axes[0] == 0 or axes[-1] == len(shape) - 1:
            raise ValueError(
                f"layer {self.name!r} cannot attend over axes {self._axes} of shape {shape}: the "
                "first is the batch and the last the features, so choose among those between"
            )
        return axes

    def _check_input_shapes(self, shapes: Any) -> None:
        query, value, key = shapes[0], shapes[1], shapes[-1]
        self._require_shape(query, (None, None, ..., self._features[0]), "a query")
        axes = self._attention_axes(query)
        shared = [None if i in axes else n for i, n in enumerate(query[:-1])]
        self._require_shape(value, (*shared, self._features[1]), "a value")
        self._require_shape(key, (*value[:-1], self._features[2]), "a key")

    def _add_projection(self, name: str, inputs: Any, outputs: Any) -> tuple[Any, Any]:
        kernel = self._add_role("kernel", (*inputs, *outputs), f"{name}.kernel")
        return kernel, self._add_role("bias", outputs, f"{name}.bias") if self.use_bias else None

    def build(self, input_shape: Nest) -> None:
        super().build(input_shape)
        query, value, key = (
            self._known_length(shape, -1) for shape in (*input_shape[:2], input_shape[-1])
        )
        self._features, heads = [query, value, key], self.num_heads
        self._query = self._add_projection("query", [query], (heads, self.key_dim))
        self._key = self._add_projection("key", [key], (heads, self.key_dim))
        self._value = self._add_projection("value", [value], (heads, self.value_dim))
        outputs = self._output_shape or (query,)
        self._output = self._add_projection("output", (heads, self.value_dim), outputs)

    def _scores(self, query: Any, key: Any, *weights: Any) -> Any:
        return query @ key.mT * self._plain_scale()

    def _plain_scale(self) -> float:
        return 1 / math.sqrt(self.key_dim)

    def _seen(self, shape: Any, given: Any, is_causal: bool, inputs: Any, masks: Any) -> Any:
        """Return where attention may go, for scores of `shape` with a single head, or None."""
        seen = None
        if given is not None:
            seen, head = as_plain(given), 2 * len(self._attention_axes(inputs[0].shape))
            while head <= seen.ndim < len(shape):
                seen = np.expand_dims(seen, -head - 1)
            seen = self._checked_mask(seen, shape, broadcasts=True)
        if inputs[0].ndim > 3 and (is_causal or masks is not None):
            raise ValueError(
                f"layer {self.name!r} can use a causal mask, or its inputs' masks, only on "
                f"sequences, got shape {inputs[0].shape}: pass an attention_mask"
            )
        for i, own in enumerate(self._checked_masks(masks, 3)):
            if own is not None:
                own = self._checked_mask(own, inputs[i].shape[:2])
                seen = _both(seen, own[:, None, None, :] if i else own[:, None, :, None])
        return _both(seen, np.tri(*shape[-2:], dtype=bool) if is_causal else None)

    def call(
        self,
        inputs: Sequence[NDArray],
        attention_mask: npt.ArrayLike | None = None,
        return_attention_scores: bool = False,
        training: bool = False,
        use_causal_mask: bool = False,
        mask: Sequence[NDArray | None] | None = None,
    ) -> Nest:
        axes = self._attention_axes(inputs[0].shape)
        # The attention axes move to these places, between the heads and the features.
        ends = range(-len(axes) - 1, -1)
        query_sides, key_sides = ([x.shape[axis] for axis in axes] for x in inputs[:2])

        def heads(x: Any, weights: Any) -> Any:
            x = np.moveaxis(_projected(x, weights, 1), axes, ends)
            return x.reshape(*x.shape[: ends[0]], math.prod(x.shape[ends[0] : -1]), x.shape[-1])

        query, value, key = map(heads, inputs, (self._query, self._value, self._key))
        shape = *query.shape[:-2], *query_sides, *key_sides
        seen = self._seen(shape, attention_mask, use_causal_mask, inputs, mask)
        if seen is not None and len(axes) > 1:
            seen = np.broadcast_to(seen, shape).reshape(*query.shape[:-1], key.shape[-2])
        mixed, attention, _ = self._attend(
            (query, key, value), seen, training, return_attention_scores
        )
        mixed = np.moveaxis(
            mixed.reshape(*mixed.shape[:-2], *query_sides, self.value_dim), ends, axes
        )
        result = _projected(mixed, self._output, 2)
        return (result, attention.reshape(shape)) if return_attention_scores else result


def _integers(name: str, value: Any, least: float) -> tuple[int, ...]:
    found = () if value is None else _arguments.integers(name, value, least)
    if value is not None and not found:
        raise ValueError(f"{name} must not be empty, got {value}: leave it out for the default")
    return found


def _projected(x: Any, weights: tuple[Any, Any], count: int) -> Any:
    """Return the product of x's last `count` axes with a kernel's first, plus a bias."""
    kernel, bias = weights
    if type(kernel._read_format()) is BlockFormat:  # A reshape would decode all of it.
        product = np.tensordot(x, kernel, count)
        return product if bias is None else product + bias
    rows, inner = x.shape[:-count], math.prod(kernel.shape[:count])
    flat = project(
        x.reshape(*rows, inner),
        kernel.reshape(inner, -1),
        None if bias is None else bias.reshape(-1),
    )
    return flat.reshape(*rows, *kernel.shape[count:])
