"""The base class of the optimizers and of `LossScaleOptimizer`."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from autocast._autodiff.gradients import Watch, among, tracing, trainable_but, variables_in
from autocast._context import STRATEGY, TRACER, setting
from autocast._interrupts import uninterrupted
from autocast._variables.scope import CASTING_OFF
from autocast._variables.variable import Variable
from autocast.distribute._replica import REPLICA
from autocast.distribute._strategy_variables import WRITES_IN_SYNC
from autocast.train import _gradients
from autocast.train._gradients import Pairs


def state_variable(value: Any, name: str) -> Variable:
    """Return a plain variable. A step is taken once in each process, so one copy is enough."""
    with setting(STRATEGY, None):
        return Variable(value, name=name, trainable=False)


class BaseOptimizer:
    """Turns a loss or gradients into one step. Subclasses implement `_step` and `_settings`."""

    def _step(self, pairs: Pairs) -> bool:
        """Take a step, and return whether it was applied.

        Each gradient is None, or has been checked and summed over the replicas.
        """
        raise NotImplementedError

    def _settings(self) -> str:
        """Describe what all processes must agree on, for their copies to stay equal."""
        raise NotImplementedError

    def _scaled(self, loss: Any) -> Any:
        return loss

    def _unscaled(self, gradients: Any) -> Any:
        return gradients

    def _errstate(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @property
    def loss_scale(self) -> np.float32:
        """1, for an optimizer that does not scale the loss."""
        return np.float32(1)

    def get_scaled_loss(self, loss: Any) -> Any:
        """Return `loss`. With this, one training loop suits optimizers with and without a scale."""
        return loss

    def get_unscaled_gradients(self, grads: Any) -> Any:
        """Return `grads`."""
        return grads

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> bool:
        """Take one step, and return whether it was applied.

        A gradient is an array, `IndexedSlices`, or None to leave its variable alone. Inside
        `Strategy.run`, every replica calls this, and the gradients are summed.
        """
        replica = REPLICA.get()
        if replica is None and STRATEGY.get() is not None:
            raise ValueError(
                "cannot apply gradients in cross-replica context: call this in a function that "
                "strategy.run runs"
            )
        own = _gradients.checked_pairs(grads_and_vars)

        def step(shares: list[Pairs]) -> bool:
            pairs, group = shares[0], replica._group if replica else None
            with setting(TRACER, None), CASTING_OFF, self._errstate():
                if group and group.collectives.size > 1:
                    pairs = _gradients.summed(group, shares, self._settings())
                if all(gradient is None for gradient, _ in pairs):
                    raise ValueError(
                        f"got no gradient for any of {len(pairs)} variables: compute the loss from "
                        "them, and build a model before asking for its trainable_variables"
                    )
                with setting(WRITES_IN_SYNC, group), uninterrupted():
                    return self._step(pairs)

        return step([own]) if replica is None else replica._rendezvous("apply_gradients", own, step)

    def minimize(self, loss_fn: Callable[[], Any], variables: Any) -> bool:
        """Take one step down the gradient of ``loss_fn()``, and return whether it was applied.

        `variables` is a nest of them, or a function that returns one after `loss_fn` has run.
        """
        if not callable(loss_fn):
            raise TypeError(f"expected a function that returns the loss, got {loss_fn!r:.60}")
        if callable(variables):
            return self._minimize(loss_fn, trainable_but(), variables)
        return self._minimize(loss_fn, among(variables_in(variables)), lambda: variables)

    def _minimize(
        self,
        loss_fn: Callable[[], Any],
        watches: Watch,
        variables: Callable[[], Any],
    ) -> bool:
        with self._errstate():
            with tracing(watches) as trace:
                loss = self._scaled(loss_fn())
                chosen = variables_in(variables())
                gradients = trace.gradients(loss, chosen)
            gradients = self._unscaled(gradients)
        return self.apply_gradients(zip(gradients, chosen, strict=True))
