"""Lists every public name with its signature. Run this file to add new ones to public_api.txt."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import numpy as np

import autocast
from autocast._audit.findings import Finding
from autocast._audit.report import Report
from autocast._audit.watching import VariableReport
from autocast._variables.variable import Reference
from autocast._variables.views import VariableView

RECORD = Path(__file__).with_suffix(".txt")
MODULES = ["autocast"] + [
    x.name for x in pkgutil.walk_packages(autocast.__path__, "autocast.") if "._" not in x.name
]
RETURNED = [Finding, Reference, Report, VariableReport, VariableView]  # but not made by users
NOT_CALLED = {"Array", "Format", "ReplicaContext", "Strategy"}  # public for their members alone
PROTOCOLS = {"__call__", "__enter__", "__getitem__", "__setitem__", "__len__", "__iter__"}


def parameters_of(function):
    """Python versions differ on whether a class's are those of `__new__` or of `__init__`."""
    has_init = isinstance(function, type) and inspect.isfunction(function.__init__)
    return inspect.signature(function.__init__ if has_init else function).parameters


def signature_of(function):
    parameters = parameters_of(function).values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(bare))


def options_of(cls):
    """Return the keywords that a constructor's ``**options`` stand for, `Layer`'s aside."""
    found = {
        f"{role}_{kind}"
        for role in getattr(cls, "_roles", ())
        for kind in ("initializer", "regularizer", "constraint")
    }
    if cell := getattr(cls, "_cell_class", None):
        found |= options_of(cell)
    for base in cls.__mro__:
        if base in (autocast.layers.Layer, object):
            break
        if "__init__" not in vars(base):
            continue
        parameters = inspect.signature(base.__init__).parameters.values()
        found |= {x.name for x in parameters if x.default is not x.empty}
    return found


def members_of(name, cls, public):
    """Yield a class's members, less those that it has from a public base."""
    bases = [x for x in cls.__mro__[1:] if x in public or x is np.ndarray]
    for member in dir(cls):
        value = inspect.getattr_static(cls, member)
        is_inherited = any(inspect.getattr_static(x, member, None) is value for x in bases)
        if is_inherited or (member[0] == "_" and member not in PROTOCOLS):
            continue
        is_ours = getattr(getattr(cls, member), "__module__", "").startswith("autocast")
        if cls is not autocast.Array and is_ours and inspect.isroutine(getattr(cls, member)):
            yield f"{name}.{member}{signature_of(getattr(cls, member))}"
        elif cls is not autocast.Array and (
            is_ours or not hasattr(tuple, member) or member in vars(cls)
        ):
            yield f"{name}.{member}"


def listing():
    objects = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module in MODULES
        for name in importlib.import_module(module).__all__
    }
    public, lines = [x for x in objects.values() if isinstance(x, type)], []
    for name, value in objects.items():
        if isinstance(value, type):
            bases = [x.__name__ for x in value.__mro__[1:] if x in public][:1]
            arguments = "" if value.__name__ in NOT_CALLED else signature_of(value)
            lines.append(f"{name}{arguments}" + "".join(f" is a {x}" for x in bases))
            if cell := getattr(value, "_cell_class", None):
                lines.append(f"{name} has a cell{signature_of(cell)}")
            own = parameters_of(value).keys()
            if "options" in own and (options := options_of(value) - own):
                lines.append(f"{name} also takes {' '.join(sorted(options))}")
            lines += members_of(name, value, public)
        elif not inspect.ismodule(value):
            lines.append(f"{name}{signature_of(value)}")
    for cls in RETURNED:
        lines += members_of(cls.__name__, cls, [])
        lines += [
            f"{cls.__name__}.{x}" for x in getattr(cls, "__dataclass_fields__", ()) if x[0] != "_"
        ]
    return sorted(set(lines))


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in listing()))
