"""Checks that a loop of the user's scales and unscales each gradient exactly once.

Counting the calls would not do. A loop may scale several losses and unscale their gradients' sum,
unscale one gradient at a time, or multiply by `loss_scale` itself.
"""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _nest
from autocast._autodiff.gradients import depends_on
from autocast._autodiff.traced import is_live
from autocast._numerics.dispatch.operands import as_plain
from autocast._variables.sparse import IndexedSlices
from autocast.train._gradients import Pairs, values_in


@dataclasses.dataclass
class _Round:
    """What one thread has done since its last step."""

    scale: float | None = None
    scalings: int = 0
    awaits_unscaling: bool = False
    losses: list[Any] = dataclasses.field(default_factory=list)  # the latest that were scaled
    results: "weakref.WeakValueDictionary[int, Any]" = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )
    unscaled: "collections.Counter[Any]" = dataclasses.field(default_factory=collections.Counter)


def _row_shape(gradient: Any) -> tuple[int, ...]:
    """Return what a gradient's dense and sparse forms have in common, to count gradients by."""
    if isinstance(gradient, IndexedSlices):
        return as_plain(gradient.values).shape[np.ndim(gradient.indices) :]
    return tuple(np.shape(gradient)[1:])


class Pairing:
    """Threads that each take whole steps have a round each.

    A step may also be spread over threads, as over two calls of `Strategy.run`. So a thread that
    has scaled nothing itself goes by the latest round of any.
    """

    def __init__(self) -> None:
        self._threads, self._lock = threading.local(), threading.RLock()
        self._latest = _Round()
        self._unapplied = 0  # This counts the scalings of all threads, less their steps.
        self._shown: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairing, ()

    @property
    def _own(self) -> _Round:
        return vars(self._threads).setdefault("round", _Round())  # type: ignore[no-any-return]

    def _end_round(self) -> None:
        own = self._own
        own.awaits_unscaling = False
        vars(self._threads).clear()
        with self._lock:
            self._unapplied = max(self._unapplied - max(own.scalings, 1), 0)

    def show(self, scale: float) -> float:
        """Return `scale` to the user, who may multiply by it."""
        self._shown = scale
        return scale

    def require_used(self) -> None:
        """Raise if no loss has ever been scaled. A step may apply the gradients of earlier ones."""
        if self._latest.scale is None and self._shown is None:
            raise RuntimeError(
                "train_step gave a LossScaleOptimizer gradients of a loss that was not scaled, so "
                "small ones would vanish in float16: call minimize, or differentiate "
                "get_scaled_loss(loss) and apply get_unscaled_gradients(gradients). To train with "
                "no scale, call inner_optimizer.apply_gradients"
            )

    def require_unscaled(self, loss: Any) -> None:
        own = self._own
        if depends_on(loss, own.losses) or any(loss is scaled for scaled in own.losses):
            self._end_round()
            raise RuntimeError(
                "this loss is scaled already, and would be scaled twice: call get_scaled_loss "
                "once, on the whole loss, and give minimize the loss unscaled"
            )

    def scale(self, loss: Any, scale: float, multiply: Callable[[float], Any]) -> Any:
        """Return ``multiply(scale)``. Losses whose gradients may be added get the same scale."""
        self.require_unscaled(loss)
        own = self._own
        if own.awaits_unscaling and own.scale is not None:
            scale = own.scale
        scaled = multiply(scale)
        own.scale, own.scalings, own.awaits_unscaling = scale, own.scalings + 1, True
        own.losses = [*filter(is_live, own.losses), scaled]
        with self._lock:
            self._latest, self._unapplied = own, self._unapplied + 1
        return scaled

    def unscale(self, gradients: Any, scale: float, divide: Callable[[float], Any]) -> Any:
        """Return ``divide(x)``, where `x` is the scale that the loss was multiplied by."""
        own, given = self._own, [g for g in _nest.leaves(gradients) if g is not None]
        if any(own.results.get(id(values_in(g))) is values_in(g) for g in given):
            raise _unscaled_twice()
        source = own if own.scalings else self._latest
        if own.scalings or (self._unapplied and self._shown != scale):
            scale = source.scale or scale
        elif self._shown != scale:
            raise RuntimeError(
                f"got gradients to unscale, but no loss was scaled by {scale:g} for this step: "
                "differentiate get_scaled_loss(loss), or leave out get_unscaled_gradients"
            )
        results = divide(scale)
        source.awaits_unscaling = False
        own.unscaled.update(map(_row_shape, given))
        arrays = map(values_in, _nest.leaves(results))
        own.results.update({id(x): x for x in arrays if type(x) is np.ndarray})
        return results

    def apply(self, pairs: Pairs, step: Callable[[], bool]) -> bool:
        """Return ``step()``, if the gradients have been unscaled as often as they were scaled."""
        own = self._own
        if (own if own.scalings else self._latest).awaits_unscaling:
            raise RuntimeError(
                "the loss was scaled, but these gradients were not unscaled: pass them through "
                "get_unscaled_gradients"
            )
        self._end_round()
        applied = collections.Counter(_row_shape(g) for g, _ in pairs if g is not None)
        times = min((own.unscaled[shape] // count for shape, count in applied.items()), default=0)
        if 0 < own.scalings < times:
            raise _unscaled_twice()
        return step()


def _unscaled_twice() -> RuntimeError:
    return RuntimeError(
        "these gradients are unscaled twice, so the step would be too small: call "
        "get_unscaled_gradients once for each scaled loss, or once on the gradients' sum"
    )
