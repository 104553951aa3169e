"""`SlotTable`: the arrays of state that an optimizer keeps for each variable."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from autocast._autodiff.sums import accumulator_of
from autocast._numerics.formats import NDArray
from autocast._variables.state import StateVariable
from autocast._variables.variable import Variable
from autocast._variables.wrapper import unwrap

_Slots = dict[str, StateVariable]

# These cannot be negative. A slot of the user's may have the same name, and any values.
_SQUARES = {"RMSprop.square"} | {
    f"{kind}.{name}" for kind in ("Adam", "AdamW") for name in ("square", "largest_square")
}


def filled(variable: Variable, value: float) -> NDArray:
    """Return a slot's first values. `np.zeros` takes no memory until it is written to."""
    dtype = accumulator_of(variable.dtype)
    return np.full(variable.shape, value, dtype) if value else np.zeros(variable.shape, dtype)


def new_slots(optimizer: str, variable: Variable, initial: Mapping[str, float]) -> _Slots:
    """Return slots for a variable, given the name of an optimizer's class."""
    return {
        name: StateVariable(
            filled(variable, value),
            f"{optimizer}.{name}",
            "[0, inf]" if f"{optimizer}.{name}" in _SQUARES else None,
            unwrap(variable),
        )
        for name, value in initial.items()
    }


class SlotTable:
    """Each variable's slots by name, which its wrappers share and which are freed with it.

    `weakref.WeakKeyDictionary` cannot do this, because variables have no hash.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Variable], _Slots]] = {}

    def get(self, variable: Variable) -> _Slots:
        """Return the slots of `variable`, which has none until they are `put`."""
        entry = self._by_id.get(id(unwrap(variable)))
        return {} if entry is None else entry[1]

    def put(self, variable: Variable, slots: _Slots) -> None:
        key, table = id(variable := unwrap(variable)), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := table()) is not None:
                alive._by_id.pop(key, None)

        self._by_id[key] = weakref.ref(variable, forget), slots

    def __contains__(self, variable: Variable) -> bool:
        return id(unwrap(variable)) in self._by_id

    def __iter__(self) -> Iterator[tuple[Variable, _Slots]]:
        """Yield each variable with its slots, in the order in which they were first put."""
        for reference, slots in self._by_id.copy().values():
            if (variable := reference()) is not None:
                yield variable, slots

    def __getstate__(self) -> dict[str, Any]:
        return {"entries": list(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._by_id = {}
        for variable, slots in state["entries"]:
            self.put(variable, slots)
            for slot in slots.values():
                slot.weight = weakref.ref(variable)
