"""The base class of the optimizers and of `LossScaleOptimizer`."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, overload

import numpy as np
import numpy.typing as npt

from autocast._autodiff.gradients import (
    Trace,
    Watch,
    among,
    checked_loss,
    loss_and_aux,
    tracing,
    trainable_but,
    variables_in,
)
from autocast._autodiff.traced import value_of, values_of
from autocast._context import STRATEGY, TRACER, errstate, setting
from autocast._interrupts import uninterrupted
from autocast._nest import Nest
from autocast._numerics.formats import NDArray
from autocast._variables.scope import CASTING_OFF
from autocast._variables.transactions import claiming
from autocast._variables.variable import Variable
from autocast.distribute._replica import REPLICA
from autocast.distribute._strategy_variables import WRITES_IN_SYNC
from autocast.train import _gradients
from autocast.train._gradients import Pairs
from autocast.train._loss_scale import BaseLossScale

T = TypeVar("T")


class BaseOptimizer:
    """Turns a loss or gradients into one step, which is applied whole or not at all."""

    # Every optimizer counts its skipped steps here, and has this scale for float16 gradients.
    _scaling: BaseLossScale
    _iterations: Variable

    def _update(self, pairs: Pairs) -> Variable | None:
        """Apply gradients, or change nothing and return a variable whose step is not finite.

        Each gradient is None, or has been checked and summed over the replicas.
        """
        raise NotImplementedError

    def _settings(self) -> str:
        """Describe what all processes must agree on, for their copies to stay equal."""
        raise NotImplementedError

    def _errstate(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass."""
        return contextlib.nullcontext()

    @property
    def loss_scale(self) -> np.float32:
        """1, for an optimizer that leaves gradients of your own unscaled."""
        return np.float32(1)

    @property
    def skipped_steps(self) -> int:
        """How many steps so far were not finite, and so were not applied."""
        return self._scaling._count("skipped_steps")

    def get_scaled_loss(self, loss: T) -> T:
        """Return `loss`. With this, one training loop suits optimizers with and without a scale."""
        return loss

    def get_unscaled_gradients(self, grads: Nest) -> Nest:
        """Return `grads`, for the same reason."""
        return grads

    def apply_gradients(self, grads_and_vars: Nest, variables: Nest = None) -> bool:
        """Take one step from gradients.

        A step that is not finite, or would make the weights or the state so, changes neither, and
        counts in `skipped_steps`. Entries that were infinite before, as in a mask, stay so.
        Inside `Strategy.run`, every replica calls this, and the gradients are summed.

        Parameters
        ----------
        grads_and_vars
            Pairs of a gradient and a variable; or, with `variables`, a nest of gradients. A
            gradient is an array, `IndexedSlices`, or None to leave its variable alone.
        variables
            A nest with the same paths as the gradients. One that is not trainable is left alone.

        Returns
        -------
        Whether the step was applied.

        Raises
        ------
        FloatingPointError
            At the hundredth skipped step in a row, unless a loss scale can still fall.
        ValueError
            If the gradients' paths or shapes differ from the variables', if no trainable variable
            has a gradient, or in a strategy's scope but outside its `run`.
        RuntimeError
            For a `LossScaleOptimizer`, if the step's scalings and unscalings do not pair up; or
            in a `train_step` that `fit` runs, if it has never scaled a loss.
        """
        if variables is not None:
            grads_and_vars = _gradients.matched(grads_and_vars, variables)
        return self._apply(_gradients.checked_pairs(grads_and_vars))

    def _apply(self, pairs: Pairs) -> bool:
        """Take a step from gradients of the user's own."""
        return self._step(pairs, lambda culprit: self._scaling._record(culprit, None))

    def _step(self, own: Pairs, record: Callable[[str | None], None]) -> bool:
        """Take a step, and within it `record` None, or the name of a variable that prevented it."""
        replica = REPLICA.get()
        if replica is None and STRATEGY.get() is not None:
            raise ValueError(
                "cannot apply gradients in cross-replica context: call this in a function that "
                "strategy.run runs"
            )
        group = replica._group if replica else None

        def update(pairs: Pairs) -> bool:
            with setting(WRITES_IN_SYNC, group), uninterrupted():
                culprit = self._update(pairs)
                record(None if culprit is None else culprit.name)
            return culprit is None

        def step(shares: list[Pairs]) -> bool:
            # An overflow shows as a skipped step, not as a warning.
            with setting(TRACER, None), CASTING_OFF, errstate(all="ignore"):
                pairs = shares[0]
                if group and group.collectives.size > 1:
                    pairs = _gradients.summed(group, shares, self._settings())
                if all(gradient is None for gradient, _ in pairs):
                    raise ValueError(
                        f"got no gradient for a trainable one of {len(pairs)} variables: compute "
                        "the loss from them, call the model inside the function that is "
                        "differentiated, and build it before asking for its trainable_variables"
                    )
                claimed = [self._iterations, *(variable for _, variable in pairs)]
                return claiming(claimed, lambda: update(pairs), writes=True)

        return step([own]) if replica is None else replica._rendezvous("apply_gradients", own, step)

    @overload
    def minimize(
        self,
        loss_fn: Callable[[], npt.ArrayLike],
        variables: Nest = ...,
        *,
        var_list: Nest = ...,
        has_aux: Literal[False] = ...,
    ) -> bool: ...
    @overload
    def minimize(
        self,
        loss_fn: Callable[[], tuple[npt.ArrayLike, T]],
        variables: Nest = ...,
        *,
        var_list: Nest = ...,
        has_aux: Literal[True],
    ) -> tuple[bool, NDArray, T]: ...
    def minimize(
        self,
        loss_fn: Callable[[], Any],
        variables: Nest = None,
        *,
        var_list: Nest = None,
        has_aux: bool = False,
    ) -> Any:
        """Take one step down the gradient of a function, as `apply_gradients` would.

        If any gradient is float16 or float8, the loss is scaled. Without a `LossScaleOptimizer`,
        an overflow then halves the scale, and the backward pass is repeated.

        Parameters
        ----------
        loss_fn
            It takes no arguments, and returns a single float that is not scaled.
        variables, var_list
            A nest of variables, or a function that returns one after `loss_fn` has run. The second
            name is Keras's.
        has_aux
            `loss_fn` returns ``(loss, aux)``.

        Returns
        -------
        Whether the step was applied; or with `has_aux`, ``(applied, loss, aux)``.

        Raises
        ------
        TypeError
            If the loss is no float, or the nest has arrays in place of variables.
        ValueError, FloatingPointError
            As `apply_gradients` does. A loss of several values is a ValueError too.
        """
        if not callable(loss_fn):
            raise TypeError(f"expected a function that returns the loss, got {loss_fn!r:.60}")
        if (variables is None) == (var_list is None):
            raise TypeError("minimize needs the variables to train, once: pass minimize(fn, nest)")
        nest = var_list if variables is None else variables
        if callable(nest):
            result = self._minimize(loss_fn, trainable_but(), nest, has_aux)
        else:
            trainable = [variable for variable in variables_in(nest) if variable.trainable]
            result = self._minimize(loss_fn, among(trainable), lambda: nest, has_aux)
        return result if has_aux else result[0]

    def _minimize(
        self,
        loss_fn: Callable[[], Any],
        watches: Watch,
        variables: Callable[[], Any],
        has_aux: bool = False,
    ) -> tuple[bool, Any, Any]:
        with tracing(watches) as trace:
            with self._errstate():
                result = loss_fn()
            loss, aux = loss_and_aux(result) if has_aux else (result, None)
            loss = checked_loss(loss)
            applied = self._descend(trace, loss, variables_in(variables()))
        return applied, value_of(loss), values_of(aux)

    def _backward(
        self, trace: Trace, loss: Any, variables: list[Variable], scale: float, **options: Any
    ) -> Pairs:
        """Return checked and unscaled gradients, from a backward pass at `scale`."""
        with contextlib.nullcontext() if scale == 1 else errstate(all="ignore"):
            gradients = trace.gradients(loss, variables, scale=scale, **options)
        with setting(TRACER, None):
            gradients = gradients if scale == 1 else _gradients.divided(gradients, scale)
            return _gradients.checked_pairs(zip(gradients, variables, strict=True))

    def _descend(self, trace: Trace, loss: Any, variables: list[Variable]) -> bool:
        """Take the step of a traced loss, at the highest scale whose gradients are finite."""
        is_scaled, is_lost = _on_any_replica([trace.needs_scaling, not np.isfinite(value_of(loss))])
        if not is_scaled:
            return self._apply(self._backward(trace, loss, variables, 1.0))
        # No lower scale can mend a loss that is not finite.
        *_, last = scales = self._scaling._scales()[: 1 if is_lost else None]
        for scale in scales:

            def record(culprit: str | None, scale: float = scale) -> None:
                if culprit is None:
                    self._scaling._record(None, scale)
                elif scale == last:  # The scale was not the cause, so it stays as it was.
                    self._scaling._record(culprit, None)

            pairs = self._backward(trace, loss, variables, scale, repeatable=scale != last)
            if self._step(pairs, record):
                return True
        return False


def _on_any_replica(flags: Iterable[bool]) -> list[bool]:
    counts, replica = np.array(list(flags), int), REPLICA.get()
    with setting(TRACER, None):
        return [bool(n) for n in (counts if replica is None else replica.all_reduce("sum", counts))]
