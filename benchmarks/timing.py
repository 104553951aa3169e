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


def medians(sides, rounds, compared=None, repeats_all=False, always_warms=False):
    """Return the median seconds per call of each function in the dict `sides`.

    Sides that are not `compared`, and so enter no ratio, take part in every third round. Unless it
    `repeats_all`, a slow peer is timed once. Unless it `always_warms`, a long call is timed
    straight after the pause.
    """
    calls, samples = {}, {}
    for name, work in sides.items():
        first = _seconds(work, 1)  # fills caches, and compiles
        is_warm = first > TOO_SLOW_TO_REPEAT and (name == "plain" or repeats_all)
        warm = first if is_warm else _seconds(work, 1)
        if warm > TOO_SLOW_TO_REPEAT and not repeats_all and name not in ("autocast", "float32"):
            samples[name] = [warm]
        else:
            samples[name], calls[name] = [], int(TURN / max(warm, 1e-6))
    for number in range(rounds):
        for name in calls:
            if number % 3 and compared and name not in compared:
                continue
            time.sleep(PAUSE)
            if calls[name] or always_warms:
                sides[name]()  # wakes the side's threads, which shows unless a call is long
            samples[name].append(_seconds(sides[name], max(1, calls[name])))
    return {name: statistics.median(times) for name, times in samples.items()}
