"""Times several ways of doing the same work, in turns."""

import statistics
import time

PAUSE = 0.25  # seconds: longer than any library here keeps its idle threads spinning
TURN = 0.1
TOO_SLOW_TO_REPEAT = 0.5


def _seconds(work, calls):
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def medians(sides, rounds):
    """Return the median seconds per call of each function in the dict `sides`."""
    calls, samples = {}, {}
    for name, work in sides.items():
        first = _seconds(work, 1)  # fills caches, and compiles
        warm = first if name == "plain" and first > TOO_SLOW_TO_REPEAT else _seconds(work, 1)
        if warm > TOO_SLOW_TO_REPEAT:
            samples[name] = [warm]
        else:
            samples[name], calls[name] = [], max(3, int(TURN / max(warm, 1e-6)))
    for _ in range(rounds):
        for name in calls:
            time.sleep(PAUSE)
            sides[name]()  # wakes the side's threads
            samples[name].append(_seconds(sides[name], calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
