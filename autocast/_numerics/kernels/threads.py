"""How many threads the kernels use."""

import ctypes
import os
import threading
from typing import Any, NamedTuple

from autocast import _arguments
from autocast._numerics.kernels import blas
from autocast._numerics.kernels.backend import NATIVE, native
from autocast._numerics.kernels.cpus import available_cpus, cpu_quota

_MAX_THREADS = 256


class _Setting(NamedTuple):
    """The arguments of `pool_configure` in pool.h."""

    threads: int
    within_affinity: bool
    blas_threads: int  # If BLAS has fewer than this, somebody has limited it.


class _ThisThread(threading.local):
    limit = _MAX_THREADS


def _environment_limit() -> int:
    # OpenMP allows a list, one count for each level of nesting, and ignores what is no count.
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(first) if first.isdecimal() else 0, _MAX_THREADS) or _MAX_THREADS


def configure(threads: int, within_affinity: bool, blas_threads: int) -> None:
    global _setting
    _setting = _Setting(threads, within_affinity, blas_threads)
    if NATIVE:
        native.set_threads(*_setting)


_setting: _Setting
_this_thread = _ThisThread()
_changing = threading.RLock()  # It is held while limits are changed, and across a fork.
_lowerer: "LimitShare | None" = None  # This one has lowered the limits that hold for all threads.

configure(
    min(_environment_limit(), os.cpu_count() or 1, cpu_quota() or _MAX_THREADS), True, _MAX_THREADS
)
if NATIVE:
    _address = ctypes.cast(blas.get_limit, ctypes.c_void_p).value
    native.find_blas_threads(os.fsencode(blas.NUMPY_LIBRARY), _address or 0)


def get_num_threads() -> int:
    """Return how many threads a kernel that this thread calls may use, this one included.

    Until `set_num_threads` is called, that is the number of CPUs in the affinity mask, but no more
    than a container's CPU quota and ``OMP_NUM_THREADS`` were when autocast was imported. A lower
    limit on NumPy's BLAS, as from ``threadpoolctl.threadpool_limits``, holds for the kernels too.
    """
    count, within_affinity, blas_threads = _setting
    if within_affinity:
        count = min(count, available_cpus())
    if blas.get_limit and (limit := blas.get_limit()) < blas_threads:
        count = min(count, limit)
    return min(count, _this_thread.limit)


def set_num_threads(count: int) -> None:
    """Use `count` threads from now on, in the whole process.

    This also sets NumPy's BLAS, which does float32's products, though to no more threads than
    there are CPUs. The kernels give the same bits for any count.

    Parameters
    ----------
    count
        From 1 to 256. It includes the thread that calls a kernel.

    Raises
    ------
    TypeError
        If `count` is not an integer.
    ValueError
        If it is out of that range.
    """
    global _lowerer
    count = _arguments.integer("the number of threads", count, most=_MAX_THREADS)
    blas_threads = min(count, available_cpus())
    with _changing:
        _lowerer = None  # A step that is running must not put the earlier limits back.
        blas.set_limits(dict.fromkeys(blas.libraries(), blas_threads))
        configure(count, False, blas_threads)


def limit_threads(count: int) -> None:
    """Lower the kernels' and BLAS's threads to `count` from now on."""
    with _changing:
        configure(min(count, _setting.threads), _setting.within_affinity, _setting.blas_threads)
        blas.set_limits({library: min(count, library.num_threads) for library in blas.libraries()})


class LimitShare:
    """An equal part of the calling thread's limits, for each of some threads that it starts.

    The caller calls `lower`, and later `restore`. Each of the threads calls `adopt`.
    """

    def __init__(self, parts: int) -> None:
        self._count = max(1, get_num_threads() // parts)
        with _changing:  # The first call imports threadpoolctl, which a fork must not cut short.
            self._before = {library: library.num_threads for library in blas.libraries()}

    def _limits(self, per_thread: bool) -> dict[Any, int]:
        return {
            library: min(self._count, before)
            for library, before in self._before.items()
            if blas.is_per_thread(library) == per_thread
        }

    def adopt(self) -> None:
        """Limit this thread for the rest of its life."""
        _this_thread.limit = self._count
        if NATIVE:
            native.limit_this_thread(self._count)
        for library, count in self._limits(per_thread=True).items():
            library.set_num_threads(count)

    def lower(self) -> None:
        """Lower the limits that hold for all threads, unless another share has done so."""
        global _lowerer
        with _changing:
            if _lowerer is None:
                self._before = {library: library.num_threads for library in self._before}
                _lowerer = self
                blas.set_limits(self._limits(per_thread=False))

    def restore(self) -> None:
        """Undo `lower`, however far it got, but for limits that somebody has changed since."""
        global _lowerer
        with _changing:
            if _lowerer is self:
                lowered = self._limits(per_thread=False).items()
                blas.set_limits({x: self._before[x] for x, n in lowered if x.num_threads == n})
                _lowerer = None


def _after_fork_in_child() -> None:
    global _changing
    _changing = threading.RLock()
    if _lowerer is not None:  # The thread that would have restored the limits is not in the child.
        _lowerer.restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _changing.acquire(),
        after_in_parent=lambda: _changing.release(),
        after_in_child=_after_fork_in_child,
    )
