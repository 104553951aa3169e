"""`StateVariable`: a part of an optimizer's state, which knows what it is for."""

import weakref
from typing import Any

import numpy as np

from autocast import _arguments
from autocast._numerics.formats import NDArray
from autocast._variables.variable import Variable


class StateVariable(Variable):
    """A variable with one copy under any strategy, since a step is taken once in each process.

    Attributes
    ----------
    role
        What it holds, such as ``"Adam.mean"``. `restore` fills it only from an array of that role.
    weight
        A weak reference to the variable that it is a slot of, or None.
    within
        The interval that its values lie in, or None. A file that says otherwise is refused.
    """

    def __init__(
        self, value: Any, role: str, within: str | None = "[0, inf)", weight: Variable | None = None
    ) -> None:
        name = role.rpartition(".")[2]
        name = name if weight is None else f"{weight.name}.{name}"
        super().__init__(value, name=name, trainable=False)
        self.role, self.within = role, within
        self.weight = None if weight is None else weakref.ref(weight)

    def _values(self, ufunc: np.ufunc | None, value: Any) -> NDArray:
        array = super()._values(ufunc, value)
        if ufunc is None and self.within is not None:
            # Of a slot, only the sign is checked, so that a run that has diverged still opens.
            least = array[array < 0].min(initial=0) if self.weight else array.min()
            _arguments.number(f"the optimizer's {self.name!r}", least, self.within)
        return array

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"weight": None}  # The optimizer links its copies anew.
