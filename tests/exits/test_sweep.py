"""The sweep tells right from wrong, and outlives what it calls."""

import os
import signal

import numpy as np
import pytest
import sweep
from discovery import Function

import autocast

# Python warns of a fork beside other threads, and pytest-xdist has one.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


def when_narrow(action):
    return lambda x: action(x) if autocast.current_dtype() else np.sum(x)


def die(x):
    os.kill(os.getpid(), signal.SIGKILL)


def spin(x):
    while True:
        pass


def stalling_sum(x):
    return np.array(x).astype("bfloat16").cumsum()[-1]


def write_unless_narrow(x):
    if not autocast.current_dtype():
        x += 1


CASES = {
    "rounded once": (np.sum, {"right"}),
    "overflows in its one rounding": (lambda x: x * 6e4, {"right"}),
    "overflows on the way": (lambda x: x * 6e4 / 6e4, {"right", "WRONG"}),  # in float16
    "stalls": (when_narrow(stalling_sum), {"WRONG"}),
    "is NaN": (when_narrow(lambda x: np.nan), {"WRONG"}),
    "has another shape": (when_narrow(lambda x: np.sum(x, keepdims=True)), {"WRONG"}),
    "loses a write": (write_unless_narrow, {"WRONG"}),
    "raises": (when_narrow(lambda x: 1 / 0), {"raises"}),
    "crashes when narrow": (when_narrow(die), {"WRONG"}),
    "crashes in float32": (die, {"left out"}),
    "hangs in float32": (spin, {"left out"}),
    "does not repeat": (lambda x: np.random.default_rng().random(), set()),
    "gives no numbers": (str, set()),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_on_a_function_that(name, monkeypatch):
    call, verdicts = CASES[name]
    if call is spin:
        monkeypatch.setattr(sweep, "CPU_SECONDS", 0.1)
    assert {x.verdict for x in sweep.examine(name, Function(call, range(1, 2), {}))} == verdicts
