"""What is known of the layers' calls that are in progress in this thread."""

import dataclasses
from contextvars import ContextVar
from typing import Any

from autocast._context import context_variable


@dataclasses.dataclass(slots=True)
class Usage:
    """What an outermost call, with all the calls within it, has used. The keys are ids."""

    called: dict[int, Any] = dataclasses.field(default_factory=dict)
    made: dict[int, Any] = dataclasses.field(default_factory=dict)
    variables: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Each layer, and the dtypes that the layers within it take, so that no search is repeated.
    dtypes: dict[int, tuple[Any, set[Any]]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class CallFrame:
    """One layer's call."""

    layer: Any
    outer: "CallFrame | None"
    usage: Usage
    # The layer that will get the output of one that is called now. It is `layer` itself if that
    # may be any layer within, and None if the output is to be returned.
    receiver: Any
    # By the id of each input that this call or one around it has rounded: that, and its source.
    sources: dict[int, tuple[Any, Any]]
    has_wide_inputs: bool = False  # whether any has been left wider than the compute dtype


# This is None while a layer is being built, even for another's call.
CALL: ContextVar[CallFrame | None] = context_variable("call", None)


def send_outputs(caller: Any, receiver: Any) -> None:
    """Say what gets the outputs of the layers that `caller` calls from now on."""
    if (frame := CALL.get()) is not None and frame.layer is caller:
        CALL.set(dataclasses.replace(frame, receiver=receiver))  # `recompute` may hold the old one.
