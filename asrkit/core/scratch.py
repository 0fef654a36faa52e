"""Tables in temporary files, for work whose memory must not grow with its input."""

from __future__ import annotations

import json
import os
import sqlite3
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def scratch_database() -> sqlite3.Connection:
    """Return a database that keeps a few megabytes in memory, and is deleted when the process ends."""
    database = sqlite3.connect(
        "", check_same_thread=False
    )  # the garbage collector may close it from any thread
    database.execute("PRAGMA journal_mode = OFF")
    return database


class DiskMap:
    """A map from strings to JSON values, on disk."""

    def __init__(self) -> None:
        self._database = scratch_database()
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE map (key TEXT UNIQUE, value TEXT, used INTEGER DEFAULT 0)")

    def add(self, key: str, value: Any) -> bool:
        """Return False, and keep the first value, if `key` is there already."""
        query = "INSERT OR IGNORE INTO map (key, value) VALUES (?, ?)"
        return self._database.execute(query, (json.dumps(key), json.dumps(value))).rowcount > 0

    def get(self, key: str, use: bool = True) -> Any:
        """Return the value, or None if `key` is absent. With `use`, the entry no longer counts as unused."""
        row = self._database.execute("SELECT value FROM map WHERE key = ?", (json.dumps(key),)).fetchone()
        if row and use:
            self._database.execute("UPDATE map SET used = 1 WHERE key = ?", (json.dumps(key),))
        return row and json.loads(row[0])

    def unused(self) -> Iterator[tuple[str, Any]]:
        """Yield the entries that `get` never returned, in the order that they were added."""
        for key, value in self._database.execute("SELECT key, value FROM map WHERE NOT used ORDER BY rowid"):
            yield json.loads(key), json.loads(value)


class DiskList(Sequence[T]):
    """A list on disk, with 8 bytes of memory for each record. Forked processes can read them at the same time."""

    def __init__(self, records: Iterable[Sequence[Any]], build: Callable[..., T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._build = build
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)
        for record in records:
            size = self._file.write(json.dumps(record).encode())
            self._ends.append(self._ends[-1] + size)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        start = self._ends[at]
        stored = os.pread(self._file.fileno(), self._ends[at + 1] - start, start)
        return self._build(*json.loads(stored))
