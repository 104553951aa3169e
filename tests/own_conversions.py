"""Catches autocast's own code taking an Array, or its dtype, for float32.

To other code that is the point. In ours, `np.asarray` of an Array is a silent float32 copy, and
``x.dtype.type`` is silently float32. Every test runs with this watch on.
"""

import sys

from autocast._numerics import disguise
from autocast._numerics.dispatch import value

# These modules make the copy for others: on request, or for another library's array.
_CONVERTERS = tuple(f"autocast._numerics.dispatch.{x}" for x in ("value", "array", "dispatcher"))
_ANSWERS_FOR_FLOAT32 = ("type", "kind", "itemsize", "str", "char")

found = []


def _note(what, frame):
    while frame and frame.f_globals.get("__name__", "").startswith("numpy."):
        frame = frame.f_back  # NumPy's Python code converts on behalf of its caller
    module = frame.f_globals.get("__name__", "") if frame else ""
    if module.startswith("autocast.") and module not in _CONVERTERS:
        found.append(f"{what} in {module}, line {frame.f_lineno}")


def _watched_copy(to_float32):
    def watched(narrow):
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") in (value.__name__, disguise.__name__):
            frame = frame.f_back
        _note("a float32 copy of an Array", frame)
        return to_float32(narrow)

    return watched


def _watched_property(name, original):
    def watched(format):
        _note(f"a Format's {name}", sys._getframe(1))
        return original.fget(format)

    return property(watched, doc=original.__doc__)


def _watched_conversion(converted):
    def watched(format, caller):
        _note("NumPy's conversion of a Format", caller)
        return converted(format, caller)

    return watched


def watch():
    disguise.converted = _watched_conversion(disguise.converted)
    value.to_float32 = _watched_copy(value.to_float32)
    for name in _ANSWERS_FOR_FLOAT32:
        original = vars(disguise.PosesAsFloat32)[name]
        setattr(disguise.PosesAsFloat32, name, _watched_property(name, original))
