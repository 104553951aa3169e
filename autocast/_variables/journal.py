"""Lets a function run a second time on the variables as they were, without changing them again.

The first run notes each value that it reads. The second gets those values, and its writes are
dropped. Nothing is rolled back, so other threads never see an old value.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

from autocast._context import JOURNAL
from autocast._variables.storage import Storage

T = TypeVar("T")
_Version = tuple[Any, int]  # a variable's `ref`, and how often the run has written to it


class _Journal:
    """Threads and tasks that outlive a run still have its journal, so that can be closed."""

    def __init__(self) -> None:
        self.is_open = True
        self.writes: collections.Counter[Any] = collections.Counter()

    def close(self) -> None:
        self.is_open = False

    def _version(self, variable: Any) -> _Version:
        return (key := variable.ref()), self.writes[key]


class Noting(_Journal):
    """Reads and writes as the run around it does, if there is one, and takes notes."""

    def __init__(self) -> None:
        super().__init__()
        self._outer = JOURNAL.get()
        self.seen: dict[_Version, Callable[[], Storage]] = {}
        self.results: dict[object, list[Any]] = {}

    @property
    def is_repeat(self) -> bool:
        return self._outer is not None and self._outer.is_repeat

    def source(self, variable: Any) -> Storage:
        storage: Storage = self._outer.source(variable) if self._outer else variable._source()
        if self.is_open and (version := self._version(variable)) not in self.seen:
            self.seen[version] = storage.preserved()
        return storage

    def admits_write(self, variable: Any) -> bool:
        if self.is_open:
            self.writes[variable.ref()] += 1
        return self._outer is None or self._outer.admits_write(variable)

    def recalled(self, key: object, action: Callable[[], T]) -> T:
        result = self._outer.recalled(key, action) if self._outer else action()
        if self.is_open:
            self.results.setdefault(key, []).append(result)
        return result

    def original(self, value: Any) -> Any:
        return self._outer.original(value) if self._outer else value


class Repeating(_Journal):
    """Variables that the `first` run did not know, such as those made in this one, act as usual."""

    def __init__(self, first: Noting) -> None:
        super().__init__()
        self._first = first
        self._storages: dict[_Version, Storage] = {}
        self._results = {key: results[::-1] for key, results in first.results.items()}
        self.originals: dict[int, Any] = {}  # by the id of what stands for each

    @property
    def is_repeat(self) -> bool:
        return self.is_open

    def source(self, variable: Any) -> Storage:
        version = self._version(variable)
        if not self.is_open or version not in self._first.seen:
            return variable._source()  # type: ignore[no-any-return]
        if version not in self._storages:
            self._storages[version] = self._first.seen[version]()
        return self._storages[version]

    def admits_write(self, variable: Any) -> bool:
        self.writes[variable.ref()] += 1
        return not self.is_open or variable.ref() not in self._first.writes

    def recalled(self, key: object, action: Callable[[], T]) -> T:
        results = self._results.get(key) if self.is_open else None
        return results.pop() if results else action()

    def original(self, value: Any) -> Any:
        return self.originals.get(id(value), value) if self.is_open else value
