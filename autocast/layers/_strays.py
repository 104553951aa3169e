"""Finds *strays*: layers and variables that a call uses, but the outermost layer does not hold.

No search of containers can find all that a function may reach, so this watches what is used. A
stray does no harm until the weights are listed, to be trained or saved, so the error comes then.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from autocast import _nest
from autocast._autodiff.gradients import Watch, open_trace
from autocast._context import TRACER, setting
from autocast._numerics.formats import is_floating
from autocast._variables.distributed import DistributedVariable
from autocast._variables.ties import source_of
from autocast._variables.variable import Variable
from autocast._variables.wrapper import unwrap
from autocast.layers._frames import CALL, Usage
from autocast.layers._random import RandomStream
from autocast.layers._tracking import Listing, Trackable

_MAKE_ONCE = "make it once, in __init__ or build, and keep it in an attribute"


@dataclasses.dataclass
class CallHistory:
    """What a layer has learned from the calls in which it was the outermost."""

    # The ids of its layers and variables, when they were last listed.
    held: set[int] = dataclasses.field(default_factory=set)
    strays: list[Any] = dataclasses.field(default_factory=list)
    # The names of the weights that its last call made, or None before the first.
    new_names: set[str] | None = None


def _note(variable: Variable) -> None:
    if (frame := CALL.get()) is not None:
        frame.usage.variables[id(unwrap(variable))] = variable


class _Reads:
    """A tracer that traces nothing, and notes each variable that is read."""

    def follows(self, variable: Any) -> bool:
        _note(variable)
        return False

    def read(self, variable: Any, value: Any) -> Any:
        _note(variable)
        return value

    def stored(self, variable: Any, value: Any) -> Any:
        return value


@dataclasses.dataclass
class _NotingWatch:
    watches: Watch

    def __call__(self, variable: Variable) -> Variable | None:
        _note(variable)
        return self.watches(variable)


def _ids_within(holder: Any) -> set[int]:
    """Return the ids of a variable or a layer, and of all that belongs to it."""
    if isinstance(holder, Trackable):
        layers, entries = holder._listing()
        return {*layers}.union(*(_ids_within(variable) for _, variable, _ in entries.values()))
    if not isinstance(variable := source_of(holder), Variable):
        return set()
    copies = variable.values if isinstance(variable, DistributedVariable) else ()
    return {id(unwrap(x)) for x in (variable, *copies)}


def _has_own_state(layer: Any, is_new: bool) -> bool:
    """Return whether a layer has something besides weights that its holder must know of."""
    if layer._own_losses():
        return True
    if is_new:  # Its tables were given to it, and with no seed its draws differ all the same.
        return getattr(layer, "seed", None) is not None
    return bool(layer._tables() or any(layer._members(RandomStream)))


def _is_lost(x: Any, held: Collection[int], is_new: bool = False) -> bool:
    """Return whether something would be lost by leaving a layer or a variable out."""
    if isinstance(x, Variable):
        return id(unwrap(x)) not in held and x.trainable and is_floating(x.dtype)
    if id(x) in held or not (is_new or x.trainable):
        return False
    return any(key not in held for key in x._listing().entries) or _has_own_state(x, is_new)


def _lost_among(used: list[Any], held: set[int]) -> list[Any]:
    """Return what would be lost of `used`. What is in a frozen layer is outside on purpose."""
    frozen = [x for x in used if isinstance(x, Trackable) and not x.trainable]
    held = held.union(*map(_ids_within, frozen))
    return [x for x in used if _is_lost(x, held)]


def _strays_in(usage: Usage, root: Any, arguments: Any) -> list[Any]:
    """Return the strays of a call. What the caller has passed in is the caller's."""
    made = [x for key, x in usage.made.items() if key in usage.called and _is_lost(x, (), True)]
    known, used = root._runtime.history.held, usage.called | usage.variables
    unknown = [x for key, x in used.items() if key not in known and key not in usage.made]
    if not (made or unknown):
        return []
    root._runtime.history.held = held = _ids_within(root)
    for layer in made:
        if _is_lost(layer, held, is_new=True):
            raise ValueError(
                f"layer {layer.name!r} is made in a call of {root.name!r} and not kept, so each "
                f"call would start it afresh: {_MAKE_ONCE}"
            )
    return _lost_among(unknown, held.union(*map(_ids_within, _nest.leaves(arguments))))


def _new_names(root: Any, before: Listing, earlier: set[str] | None) -> set[str]:
    """Return the names of the weights that a call made. They must not replace the last call's."""
    after = root._listing().entries
    new = {path: v.name for key, (path, v, _) in after.items() if key not in before.entries}
    has_dropped = not before.entries.keys() <= after.keys()
    for path, name in new.items() if earlier else ():
        if has_dropped or (name != "Variable" and name in (earlier or ())):
            raise ValueError(
                f"each call of {root.name!r} makes a new weight {path!r}, so what the last one "
                f"learned would be lost: {_MAKE_ONCE}"
            )
    return set(new.values())


@contextlib.contextmanager
def watching(root: Any, usage: Usage, arguments: Any) -> Iterator[None]:
    """Return a context for an outermost call, after which the layer knows its strays.

    Watching variables turns the fast paths off. So with no gradient to take, it ends with the first
    call that makes no weights and has no strays.
    """
    history, trace = root._runtime.history, open_trace()
    earlier, known = history.new_names, history.held  # Another replica may be about to change them.
    is_settled = earlier == set() and not history.strays
    before = None if is_settled else root._listing()
    if trace is not None and not isinstance(trace._watches, _NotingWatch):
        trace._watches = _NotingWatch(trace._watches)
    if is_settled or trace is not None:
        yield
    else:
        with setting(TRACER, _Reads()):
            yield
    history.strays = _strays_in(usage, root, arguments)
    if before is not None:
        history.new_names = _new_names(root, before, earlier)
    elif history.held is not known:  # It has met something new, so the next call is compared.
        made = (layer._listing().entries.items() for layer in usage.made.values())
        used = usage.variables | {key: v for entries in made for key, (_, v, _) in entries}
        new = (used.keys() & history.held) - known
        history.new_names = {used[key].name for key in new}


def refuse_strays(root: Any, listing: Listing) -> None:
    """Raise if a list of weights lacks what the last call of the layer, or of one within, used."""
    root._runtime.history.held = {*listing.layers, *listing.entries}
    strays = [x for layer in listing.layers.values() for x in layer._runtime.history.strays]
    for x in _lost_among(strays, _ids_within(root)) if strays else ():
        kind, mend = "layer", "set its trainable to False"
        if isinstance(x, Variable):
            kind, mend = "variable", "make it with trainable=False"
        raise ValueError(
            f"{root.name!r} uses the {kind} {x.name!r} but does not hold it, so it would be "
            "neither trained nor saved: keep it in an attribute, or in a list, tuple or dict "
            f"there. If it is to stay outside, as a teacher network does, {mend}."
        )
