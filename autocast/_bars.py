"""The class of every progress bar."""

import functools
import os
import threading
from typing import Any


@functools.cache
def bar_class() -> Any:
    """Return a tqdm that starts no thread, and whose lock does not fix multiprocessing's method."""
    from tqdm import tqdm

    return type("tqdm", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=bar_class.cache_clear)  # Another thread may hold its lock.
