"""Finds the line of the user's code that an operation belongs to."""

import contextlib
import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

import numpy as np

_NUMPY = os.path.dirname(np.__file__)
_NOT_THE_USERS = (
    *(folder + os.sep for folder in (os.path.dirname(os.path.dirname(__file__)), _NUMPY)),
    os.path.join(os.path.dirname(_NUMPY), "scipy", ""),
    contextlib.__file__,
    threading.__file__,
)


class Site(NamedTuple):
    filename: str
    lineno: int
    layer: str | None = None  # the innermost one that was being called


def is_users(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS)


def users_line() -> Site | None:
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno)
