"""Bytes that are kept between processes, under XDG_CACHE_HOME. Any of them may be lost at any time.

An entry is a file that is named by its key, and begins with a hash of its key and its content. It
appears by a rename, so readers and writers need no lock. Each of 16 folders keeps to its own share
of the limits, so a write lists only a few files.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from tempfile import mkstemp

from segserve.system.limits import MB

MOST_ENTRY_BYTES = 9 * MB
_FOLDER_BYTES = 16 * MB
_FOLDER_FILES = 256
_CHECKSUM_BYTES = 32
_FAILURES = (OSError, RuntimeError)  # `Path.home` raises the second for a user who has no home.


def size(key: bytes) -> int:
    """The most bytes that `read` would now give."""
    with suppress(*_FAILURES):
        return min(_path(key).stat().st_size, MOST_ENTRY_BYTES)
    return 0


def read(key: bytes) -> bytes | None:
    """What was written under this key, unless it is missing or damaged."""
    try:
        path = _path(key)
        with path.open("rb") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read(size(key))
    except _FAILURES:
        return None
    if checksum != _checksum(key, content):
        return None
    with suppress(OSError):
        os.utime(path)  # The entries that were used longest ago are removed first.
    return content


def write(key: bytes, content: bytes) -> None:
    """Keep the content if that can be done. `key` is a hash of all that the content depends on."""
    if len(content) > MOST_ENTRY_BYTES:
        return
    with suppress(*_FAILURES):
        path = _path(key)
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        _make_room(path.parent, _CHECKSUM_BYTES + len(content))
        # What a killed writer leaves behind counts as an entry, and is removed in its turn.
        handle, partial = mkstemp(dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, content))
                file.write(content)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)


def remove(key: bytes) -> None:
    with suppress(*_FAILURES):
        _path(key).unlink()


def _path(key: bytes) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not home.is_absolute():  # The specification has a relative path ignored.
        home = Path.home() / ".cache"
    return home / "segserve" / key.hex()[0] / key.hex()


def _checksum(key: bytes, content: bytes) -> bytes:
    digest = hashlib.sha256(key)
    digest.update(content)
    return digest.digest()


def _make_room(folder: Path, needed: int) -> None:
    """Remove the oldest files, until one more of this size fits."""
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another process has removed it.
            status = path.lstat()
            found.append((status.st_mtime_ns, status.st_size, path))
    total = needed
    for count, (_, length, path) in enumerate(sorted(found, reverse=True), start=2):
        total += length
        if total > _FOLDER_BYTES or count > _FOLDER_FILES:
            path.unlink(missing_ok=True)
