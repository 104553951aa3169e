"""A master array that threads share: snapshots, cached casts and atomic writes."""

import contextlib
import operator
import os
import weakref
from collections.abc import Callable, Mapping
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np

from autocast._context import OBSERVER
from autocast._numerics.dispatch.array import Array, new_array, wrap
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.origins import origin_of
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.quantizing import quantize_array
from autocast._numerics.dispatch.rounding import report_overflow
from autocast._numerics.formats import NARROW, BlockFormat, DType, NDArray
from autocast._numerics.kernels.conversion import convert
from autocast._numerics.kernels.frozen import freeze
from autocast._unwinding import RLock
from autocast._variables.selections import selected

WHOLE = object()

# The arguments of the calls of `setitem`, and then of `setattr`, that make up a write.
_Assignments = tuple[list[tuple[Any, Any, Any]], list[tuple[Any, str, Any]]]

_view = np.ndarray.view

# The origin of a slice is a copy of those values, unless they are over this share of the master.
# Then it is a view, which is copied before a write if it is still held.
_LARGE_SHARE = 1 / 64
LARGE_SLICE = 1 << 14  # fast_variables.c leaves slices of more values to this module.


class _Cast(NamedTuple):
    dtype: Any  # or a BlockFormat
    array: Any  # or a QuantizedArray
    origin: NDArray | None
    overflowed: bool


def _report_overflow() -> None:
    if OBSERVER.get() is None:  # An audit looks at the variable itself.
        report_overflow()


class Storage:
    """Owns a master array.

    A whole read shares the master's memory. So that it never changes, a write replaces the master,
    or, if it is partial, goes in place only when no such read is still alive.

    Cached reads take no lock: each fetches one attribute, and a write clears those first. Nor do
    the C extension's partial reads, which hold if `settled` is the same object before and after.
    """

    __slots__ = (
        "__weakref__",
        "_lent",
        "_lock",
        "_master",
        "_slices",
        "_snapshot",
        "casts",
        "chosen",
        "latest",
        "settled",
    )

    def __init__(self, master: NDArray) -> None:
        self._master = np.asarray(master, order="C")
        self._snapshot: NDArray | None = None
        self._lent: weakref.ref[NDArray] | None = None
        self.casts: tuple[_Cast, ...] = ()  # the latest first
        # The C extension reads the latest cast here, unless it overflowed.
        self.latest: Array | None = None
        # For the C extension too: a scope's Weights, and what they hold this as, or None.
        self.chosen: tuple[Any, QuantizedArray | None] | None = None
        self.settled: NDArray | None = self._master  # None during a write
        self._slices: list[weakref.ref[Array]] = []  # The origins of these are views of the master.
        self._lock = RLock()  # It is reentrant, since a warning's handler may read the variable.
        _ALL.add(weakref.ref(self, _ALL.discard))

    @property
    def dtype(self) -> DType:
        return self._master.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._master.shape

    def read(self, dtype: DType | None) -> NDArray:
        """Return a read-only snapshot in `dtype`, or with None in the master's own."""
        casts = self.casts
        if casts and casts[0].dtype is dtype:
            cast = casts[0]
        elif dtype is None or dtype == self._master.dtype:
            snapshot = self._snapshot
            return wrap(_view(self._lend() if snapshot is None else snapshot))  # type: ignore[no-any-return]
        else:
            cast = self._cast(dtype)
        # Every read reports it, so that the cache cannot be told from a fresh cast.
        if cast.overflowed:
            _report_overflow()
        view = _view(cast.array)  # Each caller gets its own view, since it may set the shape.
        return new_array(view, origin=cast.origin) if view.dtype.type in NARROW else view  # type: ignore[return-value]

    def is_read_as(self, value: NDArray) -> bool:
        """Return whether `value` is an uncast snapshot of the present master."""
        master, value = self._master, as_plain(value)
        layouts = {(x.dtype, x.shape, x.strides) for x in (value, master)}
        return len(layouts) == 1 and np.may_share_memory(value, master)

    def _lend(self) -> NDArray:
        with self._lock:
            if self._snapshot is None:
                # A write that failed has dropped the snapshot, but a reader may still have it.
                root = None if self._lent is None else self._lent()
                if root is None:
                    # A signal's handler can read during a write, which may then go in place.
                    root = freeze(self._master.copy() if self.settled is None else self._master)
                    self._lent = weakref.ref(root)
                self._snapshot = root.reshape(self._master.shape)
            return self._snapshot

    def _make_room(self, dtype: Any) -> _Cast | None:
        """Keep the latest of the casts to other dtypes, and return the one to `dtype`, if any."""
        same = (x for x in self.casts if type(x.dtype) is type(dtype) and x.dtype == dtype)
        found = next(same, None)
        self.latest = self.chosen = None
        self.casts = tuple(cast for cast in self.casts if cast is not found)[:1]
        return found

    def hold(self, format: BlockFormat, name: str, weights: object) -> QuantizedArray:
        """Return the master in the `format` that a scope's `weights` give the variable `name`."""
        if (chosen := self.chosen) is not None and chosen[0] is weights and chosen[1] is not None:
            return chosen[1]
        with self._lock:
            found = self._make_room(format) or _Cast(
                format, quantize_array(self._master, format, name), None, False
            )
            self.casts, self.chosen = (found, *self.casts), (weights, found.array)
            return found.array  # type: ignore[no-any-return]

    def _cast(self, dtype: DType) -> _Cast:
        with self._lock:
            found = self._make_room(dtype)
            if found is None:
                array, overflowed = convert(self._master, dtype)
                origin = self._lend() if self._is_origin_of(dtype) else None
                found = _Cast(dtype, freeze(array).reshape(array.shape), origin, overflowed)
            self.casts = (found, *self.casts)
            if dtype.type in NARROW and not found.overflowed:
                self.latest = new_array(found.array, origin=found.origin)
            return found

    def _is_origin_of(self, dtype: DType) -> bool:
        """Return whether a cast to `dtype` has the master as its origin (see origins.py)."""
        return dtype.type in NARROW and self._master.dtype.type not in NARROW

    def preserved(self) -> Callable[[], "Storage"]:
        """Return a function that gives a storage, only to be read, with the present master."""
        with self._lock:
            master, settled = as_plain(self.read(None)), self.settled

        def restored() -> Storage:
            storage = Storage(master)
            with self._lock:
                if settled is not None and self.settled is settled:
                    storage.casts = self.casts
            return storage

        return restored

    def copy(self) -> NDArray:
        """Return a writeable copy of the master."""
        with self._lock:
            return wrap(self._master.copy())  # type: ignore[no-any-return]

    def select(self, pick: Callable[[NDArray], Any], dtype: DType | None) -> Any:
        """Return a copy of ``pick(master)`` in `dtype`. Only what is picked is cast."""
        with self._lock:
            return self.copy_of(pick(self._master), self._master, dtype)

    def copy_of(self, picked: Any, master: NDArray, dtype: DType | None) -> Any:
        """Return what `select` does, for what has been `picked` from this or an earlier master."""
        is_array = isinstance(picked, np.ndarray)
        is_slice = is_array and np.may_share_memory(picked, master)
        if dtype is None or dtype == picked.dtype:
            return selected(picked.copy() if is_slice else picked, None, is_slice)
        array, overflowed = convert(np.asarray(picked), dtype)
        if overflowed:
            _report_overflow()
        origin = picked if self._is_origin_of(dtype) else None
        if origin is not None and is_slice:
            origin = self._kept(picked, master)
        result = selected(array if is_array else array[()], origin, is_slice)
        if origin is not None and is_slice and origin.base is not None:
            with self._lock:
                self._slices = [*(x for x in self._slices if x() is not None), weakref.ref(result)]
        return result

    def _kept(self, part: NDArray, master: NDArray) -> NDArray:
        """Return a slice of `master` as an array that no write will change."""
        if part.size <= max(LARGE_SLICE, master.size * _LARGE_SHARE):
            return part.copy()
        if master is not self._master:
            return part  # It is a part of a snapshot.
        offset = part.__array_interface__["data"][0] - master.__array_interface__["data"][0]
        return np.ndarray(part.shape, part.dtype, self._lend(), offset, part.strides)

    def _prepare(self, key: Any, values: NDArray, assignments: _Assignments) -> None:
        """Add a write to `assignments`, and do all of it that does not change the value."""
        self.latest = self.chosen = None
        self.casts, self._snapshot, self.settled = (), None, None
        while self._slices:
            if (held := self._slices.pop()()) is not None and (origin := origin_of(held)):
                origin.detach()
        items, fields = assignments
        if key is WHOLE:
            master = np.asarray(values, order="C")
        else:
            is_lent = self._lent is not None and self._lent() is not None
            master = self._master.copy() if is_lent else self._master
            items.append((master, key, values))  # NumPy checks these before it writes.
        fields += [
            (self, "_master", master),
            (self, "_lent", None),
            # These four are cleared again, in case a signal's handler has read the variable.
            (self, "chosen", None),
            (self, "latest", None),
            (self, "casts", ()),
            (self, "_snapshot", None),
            (self, "settled", master.view()),
        ]

    def clear_cache(self) -> None:
        with self._lock:
            self.latest, self.chosen, self.casts = None, None, ()


def _carry_out(assignments: _Assignments) -> None:
    """Write in one loop in C, where no signal's handler can run. To do it twice does no harm."""
    items, fields = assignments
    list(chain(starmap(operator.setitem, items), starmap(setattr, fields)))


def _write(writes: Mapping[Storage, tuple[Any, NDArray]]) -> None:
    assignments: _Assignments = ([], [])
    ticket = id(assignments)
    try:
        for storage, (key, values) in writes.items():
            storage._prepare(key, values, assignments)
        _UNDER_WAY[ticket] = assignments
        _carry_out(assignments)
    except BaseException:
        for storage in writes:
            storage.settled = storage._master.view()
        raise
    finally:
        _UNDER_WAY.pop(ticket, None)


def commit(
    changes: Mapping[Storage, Callable[[NDArray], tuple[Any, NDArray]]],
    confirm: Callable[[], None] = lambda: None,
) -> None:
    """Write to several storages of one shape and dtype in one step, or to none.

    A change takes the master, and returns a key and values of the master's dtype to put there.
    With the key `WHOLE`, they are a new array that becomes the master. `confirm` is called when
    all is computed and nothing written, and may raise.
    """
    locks = [storage._lock for storage in sorted(changes, key=id)]
    held: list[RLock] = []
    # Both loops over the locks run in C, so Ctrl-C cannot come between a lock and its record.
    releases = map(RLock.release, held)
    try:
        held.extend(filter(RLock.acquire, locks))
        writes = {storage: change(storage._master) for storage, change in changes.items()}
        confirm()
        _write(writes)
    finally:
        list(releases)


# A WeakSet's callback is in Python, and would swallow a Ctrl-C that came while it ran.
_ALL: set[weakref.ref[Storage]] = set()
_UNDER_WAY: dict[int, _Assignments] = {}


def _recover_in_child() -> None:
    """Finish the writes, and free the locks, of the threads that a forked child does not have."""
    for assignments in _UNDER_WAY.values():
        with contextlib.suppress(Exception):  # A bad key or shape, which the parent reports.
            _carry_out(assignments)
    _UNDER_WAY.clear()
    for reference in _ALL.copy():
        if (storage := reference()) is not None:
            storage._lock, storage.settled = RLock(), storage._master.view()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recover_in_child)
