"""Files and folders that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_partial_files: set[Path] = set()


@contextmanager
def _parents_of(path: Path) -> Iterator[None]:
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


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A path to write to. If the block succeeds, that file replaces `path`."""
    target = path.resolve()  # A link keeps pointing to the result.
    partial = target.with_name(f".{secrets.token_hex(8)}.part")
    _partial_files.add(partial)
    try:
        with _parents_of(target):
            try:
                yield partial
                with partial.open("rb+") as file:  # Some file systems report a full disk only now.
                    os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        if not error.errno or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        _partial_files.discard(partial)


def remove_partial_files() -> None:
    """For a process that must end while other threads are still writing."""
    for partial in _partial_files.copy():
        with suppress(OSError):
            partial.unlink()


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill. If the block succeeds, it replaces `path`."""
    # An empty folder may be a mount point or a working directory, so it is filled in place.
    in_place = path.is_dir() and not any(path.iterdir())
    # A rename stays within a file system, and a server ignores names that start with a dot.
    with (
        _parents_of(path),
        TemporaryDirectory(prefix=".new-", dir=path if in_place else path.parent) as scratch,
    ):
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        if in_place:
            _rename_all([(entry, path / entry.name) for entry in new.iterdir()])
        else:
            _rename_all([(path, old), (new, path)] if path.exists() else [(new, path)])


def _rename_all(renames: list[tuple[Path, Path]]) -> None:
    try:
        for source, target in renames:
            source.rename(target)
    except BaseException:
        for source, target in reversed(renames):
            if target.exists() and not source.exists():
                shutil.move(target, source)
        raise
