"""The part of a layer that belongs to this process: its lock, and what its calls have left."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from autocast.layers._strays import CallHistory


class _LatestCall(threading.local):
    def __init__(self) -> None:
        self.losses: list[Any] = []


class Runtime:
    """A deep copy or a pickle of the layer gets a new one.

    It is the layer's own, and in no table, because a loss may refer to the layer.
    """

    __slots__ = ("build_lock", "history", "latest")

    def __init__(self) -> None:
        self.build_lock, self.latest, self.history = threading.RLock(), _LatestCall(), CallHistory()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Runtime, ()


class _Build:
    """A thread's build of `layer`. While that runs, this has the attributes from `before` it."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.thread = layer, threading.current_thread()
        self.before: dict[str, Any] | None = None

    def undo(self) -> None:
        if self.before is not None:
            self.layer.__dict__ = self.before


_BUILDS: set[_Build] = set()


@contextlib.contextmanager
def building(layer: Any) -> Iterator[None]:
    """Return a context that one thread at a time can be in, and that undoes a build that fails."""
    _BUILDS.add(build := _Build(layer))
    try:
        with layer._runtime.build_lock:
            build.before = dict(vars(layer), _added=layer._added.copy())
            try:
                yield
            except BaseException:
                build.undo()
                raise
            build.before = None
    finally:
        _BUILDS.discard(build)


def _abandon_builds() -> None:
    """Undo, in a forked child, the builds of the threads that it does not have."""
    for build in [x for x in _BUILDS if x.thread is not threading.current_thread()]:
        _BUILDS.remove(build)
        build.layer._runtime.build_lock = threading.RLock()
        build.undo()


# This is held only while a weight is put in a dict, so a fork can wait for it.
ADDING = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_builds)
    os.register_at_fork(
        before=ADDING.acquire, after_in_parent=ADDING.release, after_in_child=ADDING.release
    )
