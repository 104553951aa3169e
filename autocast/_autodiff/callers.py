"""Who is using a traced value, so that an error can speak of the call that the user made."""

import inspect
import itertools
import opcode
import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = ("scipy", "sklearn", "skimage", "pandas", "xarray", "matplotlib", "jax", "torch")


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers() -> Iterator[FrameType]:
    """Yield the frames outside autocast, from the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _package_of(frame) == "autocast":
        frame = frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _public(module: str) -> str:
    return ".".join(itertools.takewhile(lambda part: not part.startswith("_"), module.split(".")))


def _name_of(frame: FrameType) -> str:
    """Return the public name of a library's running function, or at least its module's."""
    # A decorator's wrapper has the function that it stands for among its free variables.
    wrapped = [frame.f_locals.get(name) for name in frame.f_code.co_freevars]
    own = _public(frame.f_globals["__name__"])
    others = [(_public(x.__module__), x.__name__) for x in wrapped if inspect.isfunction(x)]
    for module, name in [(own, frame.f_code.co_name), *others]:
        if module and name in vars(sys.modules[module]):
            return f"{module}.{name}"
    return own


def calling_library() -> str | None:
    """Return the name of the other library's function that the user is in, if any."""
    known = itertools.takewhile(lambda x: _package_of(x) in (*_LIBRARIES, "numpy"), _callers())
    frames = [frame for frame in known if _package_of(frame) != "numpy"]
    return _name_of(frames[-1]) if frames else None


def is_assigning_item() -> bool:
    """Return whether the caller is running a statement such as ``x[key] = y``."""
    frame = next(_callers(), None)
    name = frame and opcode.opname[frame.f_code.co_code[frame.f_lasti]]
    return name in ("STORE_SUBSCR", "STORE_SLICE")
