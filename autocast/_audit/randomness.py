"""Puts back the state of random generators."""

import contextlib
import random
from collections.abc import Iterable
from typing import Any

import numpy as np


def draws_undone(objects: Iterable[Any]) -> contextlib.ExitStack:
    """Return a context that undoes draws from the global generators and those among `objects`."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    generators = {id(x): x for x in objects if isinstance(x, kinds)}
    sources: list[Any] = [random, np.random, *generators.values()]
    stack = contextlib.ExitStack()
    for source in sources:
        if isinstance(source, np.random.Generator):
            stack.callback(setattr, source.bit_generator, "state", source.bit_generator.state)
        elif hasattr(source, "get_state"):
            stack.callback(source.set_state, source.get_state(legacy=False))
        elif not isinstance(source, random.SystemRandom):
            stack.callback(source.setstate, source.getstate())
    return stack
