"""Finds the line of the user's code that an operation belongs to."""

import contextlib
import functools
import os
import sys
import threading
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

_AUDIT = os.path.dirname(__file__)
_NUMPY = os.path.dirname(np.__file__)
_LIBRARIES = ("scipy", "sklearn", "pandas")  # A user can change the call of these, not their code.
_NOT_THE_USERS = (
    *(folder + os.sep for folder in (os.path.dirname(_AUDIT), _NUMPY)),
    *(os.path.join(os.path.dirname(_NUMPY), name, "") for name in _LIBRARIES),
    contextlib.__file__,
    functools.__file__,
    threading.__file__,
)
_RUNNER = os.path.join(_AUDIT, "program.py")  # The frames above it are the audit's callers.


class Site(NamedTuple):
    filename: str
    lineno: int
    layer: str | None = None  # the innermost one that was being called

    def __str__(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.lineno}"


@functools.lru_cache(1024)
def is_users(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS)


def users_line(layer: str | None = None) -> Site | None:
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno, layer)


def users_calls() -> tuple[CodeType, ...]:
    """Return the user's functions that are running within the audit, the innermost first."""
    frame: FrameType | None = sys._getframe()
    calls = []
    while frame and frame.f_code.co_filename != _RUNNER:
        if is_users(frame.f_code.co_filename):
            calls.append(frame.f_code)
        frame = frame.f_back
    return tuple(calls)
