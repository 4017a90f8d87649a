"""A set and a map that stay on disk, for what a run knows about each of a million files.

Each is a temporary SQLite database. It has no file until it outgrows its small cache, and the
system removes that file even if the process is killed.
"""

import errno
import os
import pickle
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Key = str | Path
_CACHE_KB = 512
_ROWS_AT_ONCE = 100


class _Table:
    """Rows of a key and a value, in the order in which they were added. Threads may share it."""

    def __init__(self) -> None:
        self.count = 0
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False)
        # At the exit, other threads may still be reading.
        weakref.finalize(self, self._database.close).atexit = False
        self._database.executescript(
            f"PRAGMA cache_size = -{_CACHE_KB}; PRAGMA journal_mode = OFF; "
            "CREATE TABLE rows (key BLOB UNIQUE, value BLOB)"
        )

    def add(self, key: Key, value: bytes | None) -> bool:
        with self._lock:
            changes = self._database.total_changes
            self._run("INSERT OR IGNORE INTO rows VALUES (?, ?)", _encoded(key), value)
            is_new = self._database.total_changes > changes
            if is_new:
                self.count += 1
            return is_new

    def update(self, key: Key, value: bytes) -> None:
        with self._lock:
            self._run("UPDATE rows SET value = ? WHERE key = ?", value, _encoded(key))

    def find(self, key: Key) -> list[Any]:
        """The key's row, in a list that is empty if it has none."""
        if not self.count:
            return []
        with self._lock:
            return self._run("SELECT value FROM rows WHERE key = ?", _encoded(key))

    def rows(self, by_key: bool) -> Iterator[tuple[str, bytes]]:
        order = "key" if by_key else "rowid"
        query = f"SELECT {order}, key, value FROM rows WHERE {order} > ? ORDER BY {order} LIMIT ?"
        last = 0  # In SQLite's order, this also comes before any key.
        while True:
            with self._lock:
                rows = self._run(query, last, _ROWS_AT_ONCE)
            if not rows:
                return
            last = rows[-1][0]
            for _, key, value in rows:
                yield key.decode("utf-8", "surrogatepass"), value

    def _run(self, query: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(query, values).fetchall()
        except sqlite3.OperationalError as error:
            raise OSError(
                errno.EIO,
                f"cannot keep the list of files in a temporary file ({error}); set TMPDIR to a "
                "folder with room",
            ) from None


def _encoded(key: Key) -> bytes:
    """Bytes that sort as the text does. On Windows, paths that differ only in case are equal."""
    text = key if isinstance(key, str) else os.path.normcase(key)
    return text.encode("utf-8", "surrogatepass")


class DiskSet:
    """A set of names or of paths, which it gives back as text, in the order of their adding."""

    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self._table = _Table()
        for key in keys:
            self.add(key)

    def add(self, key: Key) -> bool:
        """Return whether the key is new."""
        return self._table.add(key, None)

    def sorted(self) -> Iterator[str]:
        return (key for key, _ in self._table.rows(by_key=True))

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._table.rows(by_key=False))

    def __contains__(self, key: Key) -> bool:
        return bool(self._table.find(key))

    def __len__(self) -> int:
        return self._table.count


class DiskMap(Generic[T]):
    """Values under names or paths. Iterating gives copies of the values, in the order of their adding."""

    def __init__(self, items: Iterable[tuple[Key, T]] = ()) -> None:
        self._table = _Table()
        for key, value in items:
            self[key] = value

    def add(self, key: Key, value: T) -> bool:
        """Leave a key that is there as it is. Return whether the key is new."""
        return self._table.add(key, pickle.dumps(value))

    def get(self, key: Key) -> T | None:
        found = self._table.find(key)
        return pickle.loads(found[0][0]) if found else None

    def sorted(self) -> Iterator[T]:
        """The values, in the order of their keys."""
        return (pickle.loads(value) for _, value in self._table.rows(by_key=True))

    def __setitem__(self, key: Key, value: T) -> None:
        if not self.add(key, value):
            self._table.update(key, pickle.dumps(value))

    def __getitem__(self, key: Key) -> T:
        value = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def __iter__(self) -> Iterator[T]:
        return (pickle.loads(value) for _, value in self._table.rows(by_key=False))

    def __contains__(self, key: Key) -> bool:
        return bool(self._table.find(key))

    def __len__(self) -> int:
        return self._table.count
