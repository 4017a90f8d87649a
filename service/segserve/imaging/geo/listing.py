"""How a folder spells its files' names, for finding a sidecar in any letter case.

A small folder is listed for each image. A large one has an index on disk. It is listed again when
it has changed, but only so often, since results may be written into it all the time.
"""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from segserve.system.on_disk import DiskMap

_LARGE_FOLDER = 1000
_CLOCK_SECONDS = 2  # Some file systems keep a folder's time only this finely.
_LISTING_SECONDS = 10  # A mounted bucket keeps no time for a folder, so a listing also expires.
# Listing a name takes about a fiftieth of this. Each listing runs up a debt of it for each name,
# and a folder whose debt is over the limit waits, so that listing stays a small share of a run.
_DEBT_PER_NAME = 50e-6
_MOST_DEBT = 1


@dataclass(frozen=True)
class _Listing:
    """When a large folder was listed, and when it must be listed again."""

    state: tuple[int, int, int]
    trusted_until: float
    """Until then, the same state means the same names."""
    paid_at: float


class _Index:
    """The wanted names of every large folder. A name stays in it after its file has gone."""

    def __init__(self, wanted: re.Pattern[str]) -> None:
        self.listings = DiskMap[_Listing]()
        self._wanted = wanted
        self._names = DiskMap[list[str]]()
        self._lock = threading.Lock()

    def spellings(self, folder: Path, name: str) -> list[str]:
        return self._names.get(f"{folder}/{name.lower()}") or []

    def refresh(self, folder: Path) -> None:
        with self._lock:
            status = folder.stat()
            state = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            last = self.listings.get(folder)
            now = time.monotonic()
            if last and last.state == state and now < last.trusted_until:
                return
            if last and last.paid_at - now > _MOST_DEBT:
                return
            # Until the folder's clock has moved on, another change could leave its time the same.
            is_settled = abs(time.time() - status.st_mtime) > _CLOCK_SECONDS
            debt = _DEBT_PER_NAME * self._list(folder)
            paid_at = max(time.monotonic(), last.paid_at if last else 0) + debt
            trusted_until = now + _LISTING_SECONDS if is_settled else now
            self.listings[folder] = _Listing(state, trusted_until, paid_at)

    def _list(self, folder: Path) -> int:
        count = 0
        with os.scandir(folder) as entries:
            for entry in entries:
                count += 1
                if not self._wanted.search(entry.name):
                    continue
                known = self.spellings(folder, entry.name)
                if entry.name not in known:
                    self._names[f"{folder}/{entry.name.lower()}"] = [*known, entry.name]
        return count


@cache
def _index(wanted: re.Pattern[str], process: int) -> _Index:
    """A forked process must not share its parent's files and locks."""
    return _Index(wanted)


def spellings_in(folder: Path, wanted: re.Pattern[str]) -> Callable[[str], Sequence[str]]:
    """For a `wanted` name, gives those that differ from it at most in case, the lower case first."""
    index = _index(wanted, os.getpid())
    names = defaultdict(list)
    # A folder may let its files be opened by name, and not be listed.
    with suppress(OSError):
        few = None if folder in index.listings else _names_if_few(folder)
        if few is None:
            index.refresh(folder)
            return lambda name: sorted(index.spellings(folder, name), reverse=True)
        for name in few:
            names[name.lower()].append(name)
    return lambda name: sorted(names.get(name.lower(), ()), reverse=True)


def _names_if_few(folder: Path) -> list[str] | None:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in islice(entries, _LARGE_FOLDER + 1)]
    return names if len(names) <= _LARGE_FOLDER else None
