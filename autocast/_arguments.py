"""Checks of plain arguments: numbers, choices, names and paths."""

import importlib
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np


def integer(name: str, value: Any, least: float = 1, most: float = math.inf) -> int:
    try:
        found = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        found = None
    if found is None:
        raise TypeError(f"{name} must be an integer, got {value!r:.60}")
    if found < least:
        raise ValueError(f"{name} must be at least {least}, got {found}")
    if found > most:
        raise ValueError(f"{name} must be at most {most}, got {found}")
    return found


def integers(name: str, value: Any, least: float = 1) -> tuple[int, ...]:
    """Return one integer, or a tuple or list of them, as a tuple."""
    values = value if isinstance(value, tuple | list) else (value,)
    return tuple(integer(name, x, least) for x in values)


def number(name: str, value: Any, within: str = "(-inf, inf)") -> float:
    """Return a real number that lies `within` an interval written like ``"[0, 1)"``."""
    if isinstance(value, bool | str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r:.60}")
    found, (low, high) = float(value), map(float, within[1:-1].split(","))
    on_open_end = (found == low and within[0] == "(") or (found == high and within[-1] == ")")
    if math.isnan(found) or on_open_end or not low <= found <= high:
        raise ValueError(f"{name} must be in {within}, got {value}")
    return found


def flag(name: str, value: Any) -> bool:
    """Return True or False. Any text would be true, even "false", and so is refused."""
    if not (value is None or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1))):
        raise TypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r:.60}"
        )
    return value.lower()


def label(name: str, value: Any) -> str:
    """Return a name that is fit to print in a table or a log."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r:.60}")
    if not value or not value.isprintable():
        raise ValueError(f"{name} must be printable text on one line, got {value!r:.60}")
    return value


def path(name: str, value: Any) -> str:
    """Return the path of a local file or folder, in which a leading ``~`` is the home folder."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a Path, got {value!r:.60}")
    text = os.fsdecode(value)
    # A Path keeps one slash of a URL's two. A single letter is a drive on Windows.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise ValueError(
            f"{name} must be a local path, got the URL {text!r:.80}: use a local path, and copy "
            "the files to or from there"
        )
    return os.path.expanduser(text)


def snake_case(name: str) -> str:
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name.replace("ReLU", "Relu"))
    return words.lower().lstrip("_")


def named(kind: str, identifier: Any, table: Mapping[str, Callable[..., Any]]) -> Any:
    """Return the callable that `identifier` is or names. A class is made with its defaults."""
    if isinstance(identifier, str):
        simplified = {name.replace("_", "").lower(): value for name, value in table.items()}
        found = table.get(identifier) or simplified.get(identifier.replace("_", "").lower())
        if found is None:
            raise ValueError(
                f"there is no {kind} named {identifier!r}: use one of {', '.join(sorted(table))}"
            )
        identifier = found
    return identifier() if isinstance(identifier, type) else identifier


def function(kind: str, identifier: Any, table: Mapping[str, Callable[..., Any]]) -> Any:
    found = named(kind, identifier, table)
    if not callable(found):
        raise TypeError(f"expected the name of a {kind} or a function, got {identifier!r:.60}")
    return found


def optional_module(name: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package}: run `pip install {package}`") from error
