"""Keeps `fit` from returning as if it had trained, when its steps were skipped for good."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autocast import _nest
from autocast._context import errstate
from autocast._numerics.dispatch.operands import ARRAYS
from autocast._variables.transactions import claiming
from autocast._variables.undoing import writes_undone
from autocast.train._data import Batch
from autocast.train._loop import Loop
from autocast.train._loss_scale import not_training
from autocast.train._weights_file import optimizers_of

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_TOO_MANY = 10  # Fewer steps may all be skipped for one bad batch, or while the scale is found.


class Skips:
    """Watches the steps of all of a model's optimizers, in one call of `fit`."""

    def __init__(self, model: Any, loop: Loop) -> None:
        self._model, self._loop = model, loop
        self._optimizers, self._is_loss_finite = optimizers_of(model), True
        self._applied: collections.Counter[str] = collections.Counter()
        self._skipped: collections.Counter[str] = collections.Counter()

    def watch(self, step: Callable[[Batch], None], batch: Batch) -> None:
        """Call `step`. A model's own may apply none and skip none, as when it adds up gradients."""
        before = [(key, x, x.iterations, x.skipped_steps) for key, x in self._optimizers.items()]
        step(batch)
        skipping = [key for key, x, _, skipped in before if x.skipped_steps != skipped]
        self._applied.update(key for key, x, applied, _ in before if x.iterations != applied)
        self._skipped.update(skipping)
        self._optimizers[""] = self._model.optimizer  # Building may have given it a loss scale.
        if skipping:
            self._refuse_large_inputs(batch)

    def active(self) -> list[Any]:
        """Return the optimizers that have applied or skipped a step, or else the compiled one."""
        used = [x for k, x in self._optimizers.items() if self._applied[k] or self._skipped[k]]
        return used or [self._model.optimizer]

    def end_epoch(self, loss: float) -> None:
        # The search for optimizers is too slow to repeat at each step.
        self._optimizers, self._is_loss_finite = optimizers_of(self._model), math.isfinite(loss)

    def _refuse_large_inputs(self, batch: Batch) -> None:
        """A batch that overflows on its way in would be skipped at any loss scale."""
        for path, x in _nest.leaves_with_paths({"x": batch[0]}):
            if not isinstance(x, ARRAYS) or x.dtype.kind not in "fiu" or not x.size:
                continue
            sizes = np.nan_to_num(np.abs(np.asarray(x, float)), posinf=0)
            place = tuple(map(int, np.unravel_index(sizes.argmax(), x.shape)))
            if sizes[place] > _FLOAT16_MAX and self._overflows(batch):
                feature = ", ".join([":", *map(str, place[1:])])
                raise FloatingPointError(
                    f"the input {path}[{feature}] has the value {float(x[place]):g}, which "
                    f"overflows float16, whose range ends at {_FLOAT16_MAX:g}: standardise that "
                    "feature, or use the policy 'mixed_bfloat16'"
                )

    def _overflows(self, batch: Batch) -> bool:
        model = self._model
        if all(layer.dtype_policy.compute_dtype != np.float16 for _, layer in model._walk()):
            return False

        def forward() -> None:
            with writes_undone(), errstate(over="raise", invalid="ignore"):
                self._loop.run(lambda x, *_: model(x, training=True), batch)

        try:
            claiming(model._all_state(), forward, writes=True)
        except FloatingPointError:
            return True
        except NotImplementedError:  # A model with a step of its own need not have a `call`.
            pass
        return False

    def require_progress(self) -> None:
        """Raise if an optimizer skipped all its steps, and a lower scale would not change that."""
        for key, optimizer in self._optimizers.items():
            is_stuck = optimizer._scaling._count("skipped_at_floor") > 0
            is_hopeless = is_stuck or not self._is_loss_finite
            if not self._applied[key] and self._skipped[key] >= _TOO_MANY and is_hopeless:
                whose = key and f"{key.partition('.')[2][:-1]!r} in "
                raise not_training(f"all {self._skipped[key]} steps of {whose}this fit", "", None)
