"""The types of layers' arguments. `Layer` describes the keyword options."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

import numpy.typing as npt

from autocast._variables.policy import Policy

# Each is a name, a function, or a class that is then made with its defaults.
ActivationLike: TypeAlias = str | Callable[[Any], Any] | type | None
InitializerLike: TypeAlias = str | Callable[[tuple[int, ...], Any], npt.ArrayLike] | type
RegularizerLike: TypeAlias = str | Callable[[Any], Any] | type | None
ConstraintLike: TypeAlias = str | Callable[[Any], npt.ArrayLike] | type | None

PolicyLike: TypeAlias = Policy | npt.DTypeLike | None
ShapeLike: TypeAlias = Sequence[int | None]
Integers: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["valid", "same"]
CausalPadding: TypeAlias = Literal["valid", "same", "causal"]  # The 1D convolutions take this.
DataFormat: TypeAlias = Literal["channels_last"] | None


class OptionsBesideWeights(TypedDict, total=False):
    trainable: bool
    name: str | None
    dtype: PolicyLike
    autocast: bool
    activity_regularizer: RegularizerLike
    input_shape: ShapeLike | None
    batch_size: int | None
    batch_input_shape: ShapeLike | None


class LayerOptions(OptionsBesideWeights, total=False):
    weights: Sequence[npt.ArrayLike] | None


class _Kernel(TypedDict, total=False):
    kernel_initializer: InitializerLike
    kernel_regularizer: RegularizerLike
    kernel_constraint: ConstraintLike


class _Bias(TypedDict, total=False):
    bias_initializer: InitializerLike
    bias_regularizer: RegularizerLike
    bias_constraint: ConstraintLike


class _Depthwise(TypedDict, total=False):
    depthwise_initializer: InitializerLike
    depthwise_regularizer: RegularizerLike
    depthwise_constraint: ConstraintLike


class _Pointwise(TypedDict, total=False):
    pointwise_initializer: InitializerLike
    pointwise_regularizer: RegularizerLike
    pointwise_constraint: ConstraintLike


class _Recurrent(TypedDict, total=False):
    recurrent_initializer: InitializerLike
    recurrent_regularizer: RegularizerLike
    recurrent_constraint: ConstraintLike


class _Embeddings(TypedDict, total=False):
    embeddings_initializer: InitializerLike
    embeddings_regularizer: RegularizerLike
    embeddings_constraint: ConstraintLike


class _Alpha(TypedDict, total=False):
    alpha_initializer: InitializerLike
    alpha_regularizer: RegularizerLike
    alpha_constraint: ConstraintLike


class _GammaBeta(TypedDict, total=False):
    gamma_initializer: InitializerLike
    gamma_regularizer: RegularizerLike
    gamma_constraint: ConstraintLike
    beta_initializer: InitializerLike
    beta_regularizer: RegularizerLike
    beta_constraint: ConstraintLike


class _Moving(TypedDict, total=False):
    moving_mean_initializer: InitializerLike
    moving_variance_initializer: InitializerLike


class WeightOptions(
    _Kernel, _Bias, _Depthwise, _Pointwise, _Recurrent, _Embeddings, _Alpha, _GammaBeta, _Moving
): ...


class KernelOptions(LayerOptions, _Kernel, _Bias): ...


class DepthwiseOptions(LayerOptions, _Depthwise, _Bias): ...


class SeparableOptions(DepthwiseOptions, _Pointwise): ...


class RecurrentOptions(KernelOptions, _Recurrent): ...


class EmbeddingOptions(LayerOptions, _Embeddings): ...


class PReLUOptions(LayerOptions, _Alpha): ...


class LayerNormOptions(LayerOptions, _GammaBeta): ...


class BatchNormOptions(LayerNormOptions, _Moving): ...
