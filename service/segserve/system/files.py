"""Listing a tree of folders, and writing files that appear whole or not at all."""

import errno
import glob
import hashlib
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from segserve.system import windows
from segserve.system.on_disk import DiskSet

T = TypeVar("T")
_URL = re.compile(r"([a-z][a-z0-9+.-]+:|/vsi(s3|gs|az|adls|oss|swift|curl|mem))(/|$)", re.I)
_WINDOWS_OWN = ("$RECYCLE.BIN", "$Recycle.Bin", "System Volume Information")  # It hides these.
_partial_files: set[Path] = set()


def walk(folder: Path) -> Iterator[tuple[Path, Iterator[str] | OSError]]:
    """Each folder of a tree, with the sorted names of its files, or with why it cannot be listed.

    Hidden names are left out, and links are followed. A link that leads nowhere counts as a file.
    """
    return _walk(folder, DiskSet())


def _walk(folder: Path, seen: DiskSet) -> Iterator[tuple[Path, Iterator[str] | OSError]]:
    if not seen.add(os.path.realpath(folder)):  # A link has led back to a folder that was read.
        return
    files, folders = DiskSet(), DiskSet()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in _WINDOWS_OWN:
                    (folders if _is_folder(entry) else files).add(entry.name)
    except OSError as error:
        yield folder, error
        return
    yield folder, files.sorted()
    for name in folders.sorted():
        yield from _walk(folder / name, seen)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # The fault is reported when the entry is read as a file.
        return False


def expand_wildcards(paths: list[Path]) -> list[Path]:
    """Do for `*` and `?` what Windows' shells leave to the program. No name there may hold either.

    A pattern that matches nothing stays, so that it is reported as missing.
    """
    if sys.platform != "win32":
        return paths
    expanded = []
    for path in paths:
        text = str(path)
        found = glob.glob(text.replace("[", "[[]")) if "*" in text or "?" in text else []
        expanded += sorted(map(Path, found)) or [path]
    return expanded


def is_link(path: Path) -> bool:
    """Unlike `Path.is_symlink`, this counts Windows' junctions too."""
    try:
        os.readlink(path)
    except (OSError, ValueError):
        return False
    return True


def changed_ns(path: Path, info: os.stat_result) -> int:
    """When a file last changed in any way. An archive or a build may give two files one mtime."""
    if sys.platform == "win32":  # There, st_ctime is when the file was created.
        return windows.change_time_ns(path)
    return info.st_ctime_ns


def path_from(folder: Path, path: Path) -> str:
    """A relative path where there is one. On Windows, none leads to another drive."""
    real = folder.resolve()
    return Path(os.path.relpath(path, real) if path.drive == real.drive else path).as_posix()


def when_free(action: Callable[[], T], seconds: float = 1) -> T:
    """Read, rename or replace what another process may be replacing or reading at this moment.

    NFS then fails a read. Windows fails all three, and the renaming of any folder above that file.
    So it is tried again for some seconds.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except OSError as error:
            is_locked = sys.platform == "win32" and isinstance(error, PermissionError)
            if not is_locked and error.errno != errno.ESTALE:
                raise
            if time.monotonic() > deadline:
                if is_locked:
                    error.strerror = f"{error.strerror} (close any program that has it open)"
                raise
        time.sleep(0.05)


def refuse_url(path: Path) -> None:
    """A URL would become a local folder named after its scheme, where nobody looks for results."""
    if _URL.match(path.as_posix()):
        raise OSError(
            errno.EINVAL,
            f"cannot write to {path}, which is a URL; name a local or mounted folder, and upload "
            "from there",
        )


@contextmanager
def parents_of(path: Path) -> Iterator[None]:
    """Make the missing folders above a path, and remove them again if the block fails."""
    missing = [folder for folder in path.absolute().parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in missing:
            with suppress(OSError):  # Something else has been written into it meanwhile.
                folder.rmdir()
        raise


def partial_prefix(name: str) -> str:
    """How the hidden names start under which `whole_file` writes a file of this name."""
    return f".{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A path to write to. If the block succeeds, that file replaces `path`."""
    refuse_url(path)
    target = path.resolve()  # A link keeps pointing to the result.
    partial = target.with_name(f"{partial_prefix(target.name)}-{secrets.token_hex(8)}.part")
    _partial_files.add(partial)
    try:
        with parents_of(target):
            try:
                yield partial
                with partial.open("rb+") as file:  # Some file systems report a full disk only now.
                    os.fsync(file.fileno())
                when_free(lambda: partial.replace(target))
            finally:
                with suppress(
                    OSError
                ):  # Windows refuses if a writer that failed still has it open.
                    partial.unlink()
    except OSError as error:
        if not error.errno or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        _partial_files.discard(partial)


def remove_partial_files() -> None:
    """Remove what other threads are still writing, before the process ends."""
    for partial in _partial_files.copy():
        with suppress(OSError):
            partial.unlink()
