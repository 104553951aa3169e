"""Keeps optimizer state that is saved as a list from being restored to the wrong places.

`Optimizer.state` names each array by its role and its weight. `Optimizer.variables` only numbers
them, so `save` notes both in the metadata, and `restore` goes by those notes.

The notes are JSON under `KEY`, which maps each such path to a list of four: a role such as
``Adam.mean``, its weight's path in the file or null, its name, and the CRC-32 of a weight that has
no path or null.
"""

import json
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from autocast._numerics.dispatch.operands import as_plain
from autocast._variables.state import StateVariable
from autocast._variables.variable import Variable
from autocast._variables.wrapper import unwrap

KEY = "autocast_roles_v1"


class _Note(NamedTuple):
    role: str
    path: str | None  # This is its weight's path, if the weight is in the same nest.
    name: str
    checksum: int | None = None  # A weight with no path is known by the checksum of its values.


def _notes(leaves: Mapping[str, Any]) -> dict[str, _Note]:
    variables = {path: x for path, x in leaves.items() if isinstance(x, Variable)}
    paths = {id(unwrap(variables[path])): path for path in sorted(variables)}

    def note(x: StateVariable) -> _Note:
        weight = x.weight() if x.weight else None
        if weight is None or id(weight) in paths:
            return _Note(x.role, paths.get(id(weight)), x.name)
        return _Note(x.role, None, x.name, zlib.crc32(as_plain(weight.numpy()).tobytes()))

    return {
        path: note(x)
        for path, x in variables.items()
        if isinstance(x, StateVariable) and x.role not in path
    }


def as_metadata(leaves: Mapping[str, Any]) -> dict[str, str]:
    notes = _notes(leaves)
    return {KEY: json.dumps(notes, sort_keys=True)} if notes else {}


def _by_list(notes: Mapping[str, _Note]) -> dict[str, dict[str, _Note]]:
    lists: dict[str, dict[str, _Note]] = {}
    for path, note in notes.items():
        lists.setdefault(path.rpartition(".")[0], {})[path] = note
    return lists


def _places(
    own: dict[str, _Note], stored: dict[str, _Note], leaves: Mapping[str, Any]
) -> dict[str, str]:
    """Return where in the file each variable of one list is: by its weight's path, values or name.

    Names come last, because layers are numbered in the order in which they are made.
    """
    for fields in (["path"], ["path", "checksum"], ["name"]):
        key_of = attrgetter("role", *fields)
        keys = [{key_of(x): path for path, x in notes.items()} for notes in (own, stored)]
        if keys[0].keys() == keys[1].keys() and len(keys[0]) == len(own) == len(stored):
            return {path: keys[1][key] for key, path in keys[0].items()}
    # The order has to serve. If it is wrong, a shape or a checksum must show that.
    alike = Counter((note.role, leaves[path].shape) for path, note in own.items())
    for path, note in own.items():
        other = stored.get(path, note)
        if other.role != note.role:
            raise ValueError(
                f"{path!r} is {other.role} in the file, but {note.role} in the nest: make the "
                "optimizer as the saved one was made"
            )
        if None not in (other.path, note.path) and other.path != note.path:
            raise ValueError(
                f"{path!r} is for {other.path!r} in the file, but for {note.path!r} in the nest: "
                "build the optimizer for the variables that the saved one had"
            )
        is_other = None not in (other.checksum, note.checksum) and other.checksum != note.checksum
        if is_other and alike[note.role, leaves[path].shape] > 1:
            raise ValueError(
                f"{path!r} may be for any of several weights of one shape: restore the weights "
                "first, so that their values tell which, or give each the name that it had"
            )
    return {}


def rearranged(
    leaves: dict[str, Any], names: Collection[str], metadata: Mapping[str, str]
) -> dict[str, Any]:
    """Return `leaves` with each piece of listed state under the name that it has in the file.

    Raises
    ------
    ValueError
        If the file has another optimizer's state, or state that the list has no place for.
    """
    if not (lists := _by_list(_notes(leaves))):
        return leaves
    try:
        stored = _by_list({k: _Note(*x) for k, x in json.loads(metadata.get(KEY, "{}")).items()})
        places: dict[str, str] = {}
        for prefix, own in lists.items():
            places |= _places(own, stored.get(prefix, {}), leaves)
    except (TypeError, AttributeError, RecursionError, json.JSONDecodeError) as error:
        raise ValueError(f"its metadata {KEY!r} is damaged ({error}): save it again") from None
    for prefix, own in lists.items():
        following = f"{prefix}{prefix and '.'}{len(own)}"
        if following in names and following not in leaves:
            raise ValueError(
                f"it has optimizer state that the nest has no place for, such as {following!r}: "
                "make the optimizer as the saved one was made, and call its build(variables) first"
            )
    return {places.get(path, path): leaf for path, leaf in leaves.items()}
