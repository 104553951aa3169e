"""`Policy`: the dtype to compute in and the dtype to store in, under one name."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from autocast._nest import Nest
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.formats import FLOAT32, DType, NDArray, as_dtype, is_floating, public_dtype
from autocast._numerics.formats.names import MIXED_POLICIES
from autocast._variables.scope import enable_auto_cast_variables, keeping_weights
from autocast._variables.values import storable_dtype

if TYPE_CHECKING:
    from autocast._numerics.dispatch.signatures import ArrayObject


@functools.cache
def _compute_dtype(name: str) -> DType:
    return public_dtype(as_dtype(MIXED_POLICIES.get(name, name)))


def _canonical(name: str) -> str:
    if name.lower() in MIXED_POLICIES:
        return name.lower()
    problem = f"{name!r} is not a policy: expected 'mixed_float16', 'mixed_bfloat16' or"
    if name.lower().startswith("mixed_"):
        raise ValueError(
            f"{problem} a dtype's name. To compute in another format over float32 variables, open "
            "a scope such as enable_auto_cast_variables('float8_e4m3fn')"
        )
    try:
        return storable_dtype(name).name
    except TypeError:
        raise ValueError(f"{problem} the name of a dtype of numbers, such as 'float32'") from None
    except ValueError as error:
        raise ValueError(f"{problem} a dtype's name ({error})") from None


@dataclasses.dataclass(frozen=True, repr=False)
class Policy:
    """A compute dtype and a variable dtype.

    Policies are immutable and hashable, and are equal if their names are.

    Parameters
    ----------
    name
        ``"mixed_float16"`` and ``"mixed_bfloat16"`` compute in that dtype with float32 variables.
        The name of a dtype gives that dtype for both. The attribute has the full name, in lower
        case.

    Raises
    ------
    TypeError
        If `name` is not a string.
    ValueError
        If it is none of these names.

    Examples
    --------
    >>> policy = Policy("mixed_bfloat16")
    >>> policy.compute_dtype, policy.variable_dtype
    (dtype(bfloat16), dtype('float32'))
    """

    __module__ = "autocast"

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(
                f"a Policy takes a name, got {self.name!r}: pass a string such as 'mixed_float16' "
                "or 'float32'"
            )
        object.__setattr__(self, "name", _canonical(self.name))

    @property
    def compute_dtype(self) -> DType:
        """The dtype of activations, and of reads of the weights."""
        return _compute_dtype(self.name)

    @property
    def variable_dtype(self) -> DType:
        """The dtype of the masters."""
        return FLOAT32 if self.name in MIXED_POLICIES else self.compute_dtype

    @overload
    def cast_to_compute(self, nest: ArrayObject) -> NDArray: ...
    @overload
    def cast_to_compute(self, nest: Mapping[Any, Any] | Sequence[Any] | float | None) -> Nest: ...
    def cast_to_compute(self, nest: Nest) -> Nest:
        """Cast floats to the compute dtype, as `cast` does.

        Parameters
        ----------
        nest
            Whatever `cast` takes.

        Returns
        -------
        array or nest
            A copy in the same form; or `nest` itself, if the compute dtype is not floating-point.
        """
        return cast(nest, self.compute_dtype) if is_floating(self.compute_dtype) else nest

    def scope(self) -> enable_auto_cast_variables:
        """Return a scope in which AutoCastVariables read as the compute dtype.

        It keeps the ``weights`` of the scope that it is entered in.
        """
        return keeping_weights(self.compute_dtype)

    def get_config(self) -> dict[str, str]:
        """Return a dict that can be JSON, of which `from_config` makes an equal policy."""
        return {"name": self.name}

    @classmethod
    def from_config(cls, config: Mapping[str, str]) -> Policy:
        """Return the policy that a dict from `get_config` describes.

        Raises
        ------
        TypeError
            If `config` has other keys than ``"name"``, or lacks it.
        ValueError
            If the name is no policy's.
        """
        return cls(**config)

    def __repr__(self) -> str:
        return f'<Policy "{self.name}">'


_DEFAULT = Policy("float32")
_global_policy = _DEFAULT


def global_policy() -> Policy:
    """Return the policy that all threads share; at first, float32."""
    return _global_policy


def set_global_policy(policy: Policy | str | None) -> None:
    """Set the policy that `global_policy` returns in all threads. This opens no scope.

    A layer that is given no dtype takes the policy that is set when the layer is made.

    Parameters
    ----------
    policy
        A policy or its name. None restores float32.

    Raises
    ------
    ValueError
        If the name is no policy's, or the policy is not floating-point.
    TypeError
        If `policy` is something else, such as a dtype.
    """
    global _global_policy
    if not isinstance(policy, Policy):
        policy = _DEFAULT if policy is None else Policy(policy)
    if not is_floating(policy.compute_dtype):
        raise ValueError(
            f"the global policy must be floating-point, got {policy.name!r}: use one such as "
            "'float32' or 'mixed_bfloat16'"
        )
    _global_policy = policy
