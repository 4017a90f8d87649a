"""Whether the files that a load reads have changed, or are still being written."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import time

from segserve.models.configs import serve
from segserve.models.manifest import CONFIG_NAMES
from segserve.models.versions import Location

_CONFIGS = {*CONFIG_NAMES, *serve.FILES}
_STALLED_SECONDS = 10  # A partial file that has not grown for this long has been abandoned.

Stats = frozenset[tuple[Path, int, int, int, int]]


@dataclass(frozen=True)
class Snapshot:
    """One look at a version's folder. Two equal ones in a row show that it is still."""

    read: Stats
    """Of the files that a load would read, or choose among."""
    partial: Stats
    """Of the files that may be copies of those on their way in."""
    arriving: bool
    """Whether one is hidden under the name of the weights, as rsync writes it, and is fresh."""


def snapshot(location: Location, weights: Iterable[Path]) -> Snapshot:
    folder = location.folder
    beside = [*_listed(folder), *_listed(folder / "onnx")]
    graphs = [p for p in beside if p.suffix.lower() == ".onnx" and not p.name.startswith(".")]
    large = {*graphs, *weights}
    shared = _listed(location.shared) if location.shared else []
    read = large | {path for path in (*beside, *shared) if path.name in _CONFIGS}
    names = {path.name for path in read}
    partial = _stats(
        path
        for path in beside
        if path not in read and (path.name.startswith(".") or any(n in path.name for n in names))
    )
    prefixes = tuple(f".{path.name}." for path in large)
    arriving = any(
        path.name.startswith(prefixes) and abs(time() - changed / 1e9) < _STALLED_SECONDS
        for path, *_, changed in partial
    )
    return Snapshot(_stats(read), partial, arriving)


def _listed(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _stats(paths: Iterable[Path]) -> Stats:
    """Links are followed, which is how Kubernetes swaps a volume."""
    found = set()
    for path in paths:
        with suppress(OSError):  # The link may dangle, or the file may have just gone.
            info = os.stat(path)
            found.add((path, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
    return frozenset(found)
