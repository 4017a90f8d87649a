"""The ledger: which files segserve wrote, and what it made each one from.

Each file has a record of its own, in a hidden folder beside it. So there is no index to load, a
copy of any folder takes its records along, and shards need no lock. A record is written before its
file takes its name, and also lists the file that is being replaced. Wherever a run is killed, the
ledger therefore knows the file that is there.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from segserve.errors import SetupError
from segserve.models.fingerprint import sha256_of
from segserve.system.files import partial_prefix, path_from, when_free, whole_file
from segserve.system.on_disk import DiskSet

FOLDER = ".segserve"
BACKDROP = "backdrop"
"""The key of a backdrop's hash, and the start of its sidecars' keys."""
_PARTIAL = re.compile(r"(?P<prefix>\.[0-9a-f]{16})(-[0-9a-f]{16})?\.part")
_ABANDONED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Provenance:
    """What a result was made from. Equal origins give the same result."""

    name: str
    """The image's path within its input folder."""
    hashes: dict[str, str]
    """Of each file that was read: the image, its sidecars and a backdrop."""
    recipe: dict[str, Any]
    """The model, the options and the settings."""
    tiled: bool
    paths: list[str] = field(compare=False)
    """Where the image was: from the result's folder, and from the root. A move may spoil either."""
    turn: int = field(compare=False)
    """Decides which shard has the image."""

    def places(self, result: Path) -> list[Path]:
        """Where the image may be now."""
        return [Path(os.path.normpath(result.parent.resolve() / path)) for path in self.paths]

    def find_image(self, result: Path) -> Path | None:
        return next(filter(os.path.lexists, self.places(result)), None)


@dataclass(frozen=True)
class Content:
    """One version of a file, as segserve wrote it."""

    sha256: str
    origin: Provenance | None
    """None for a file that describes the whole folder."""


def paths_to(image: Path, result: Path) -> list[str]:
    """An origin's `paths`."""
    real = image.parent.resolve() / image.name
    return [path_from(result.parent, real), real.as_posix()]


def entry_of(path: Path) -> Content | None:
    """None unless the file is there, segserve wrote it, and nobody has edited it."""
    if not path.is_file():
        return None
    # The file is read first, since another shard writes the record first.
    try:
        sha256 = when_free(lambda: sha256_of(path))
    except FileNotFoundError:
        return None
    _, entries = _read(_record_of(path))
    return next((entry for entry in entries if entry.sha256 == sha256), None)


def has_record(path: Path) -> bool:
    """Whether segserve once wrote this file, even if it has been edited since."""
    return _record_of(path).exists()


def last_origin(path: Path) -> Provenance | None:
    """What segserve made this file from, even if it has been edited since."""
    _, entries = _read(_record_of(path))
    if len(entries) > 1:  # The last run may have been killed before it replaced the file.
        return (entry_of(path) or entries[0]).origin
    return entries[0].origin if entries else None


def results_in(folder: Path) -> Iterator[tuple[Path, Provenance]]:
    """Every result under a folder, but for its hidden folders, in no order."""
    if os.path.isdir(folder / FOLDER):
        with os.scandir(folder / FOLDER) as records:
            for record in records:
                if record.name.startswith(".") or not record.is_file():
                    continue
                path = folder / _read(Path(record))[0]
                origin = last_origin(path) if path.is_file() else None
                if origin:
                    yield path, origin
    for entry in entries_in(folder):
        if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
            yield from results_in(Path(entry))


def entries_in(folder: Path) -> Iterator[os.DirEntry[str]]:
    """One at a time. The folder may be new, and any other fault is reported on writing."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def check_replaceable(path: Path, overwrite: bool) -> Content | None:
    """Refuse to lose somebody's work. Returns the entry of the file that is there, if it has one."""
    if path.is_dir():
        raise SetupError(f"{path} is a folder; move it away, or choose another -o")
    if path.exists() and not path.is_file():
        raise SetupError(f"{path} is a pipe or a device; move it away, or choose another -o")
    entry = entry_of(path)
    if entry or overwrite or not path.exists():
        return entry
    if has_record(path):
        cause = "it has been edited since segserve wrote it"
    else:
        cause = "segserve has no record of writing it"
    raise SetupError(
        f"{path} may hold somebody's work, since {cause}; move it away, choose another -o, or "
        "replace it with --overwrite"
    )


def record(path: Path, written: Path, origin: Provenance | None, overwrite: bool) -> None:
    """Call this just before the file `written` takes the name `path`."""
    entries = [Content(sha256_of(written), origin)]
    # Somebody may have saved a file here while the network ran.
    replaced = _check_same_use(path, origin, overwrite)
    if replaced and replaced.sha256 != entries[0].sha256:
        entries.append(replaced)
    content = {"file": path.name, "entries": [asdict(entry) for entry in entries]}
    if _record_of(path).is_symlink():  # It leads to another folder's record.
        _record_of(path).unlink()
    with whole_file(_record_of(path)) as partial:
        partial.write_text(json.dumps(content), encoding="ascii")


def _check_same_use(path: Path, origin: Provenance | None, overwrite: bool) -> Content | None:
    """As `check_replaceable`, but a file of annotations gives way only to one of its own kind."""
    replaced = check_replaceable(path, overwrite)
    if replaced and not overwrite and _use_of(replaced.origin) not in (None, _use_of(origin)):
        raise SetupError(
            f"{path} belongs to annotations of another kind; choose another -o, or replace it "
            "with --overwrite"
        )
    return replaced


def _use_of(origin: Provenance | None) -> str | None:
    """What a file is part of. A plain result, such as a mask, is part of nothing."""
    return origin.recipe.get("annotations") if origin else "the folder's description"


def remove_link(path: Path, origin: Provenance | None, overwrite: bool) -> None:
    """Call this before a result is written, since a link may lead to another image's result."""
    if path.is_symlink():
        _check_same_use(path, origin, overwrite)
        path.unlink()


def write(path: Path, parts: Iterable[bytes], origin: Provenance | None, overwrite: bool) -> None:
    remove_link(path, origin, overwrite)
    with whole_file(path) as partial:
        with partial.open("wb") as file:
            file.writelines(parts)
        record(path, partial, origin, overwrite)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _record_of(path).unlink(missing_ok=True)


def remove_leftovers(own: Iterable[Path]) -> None:
    """Remove the partial files that a killed run left of these files, and of their records.

    Any other partial file beside them may be another shard's, perhaps on another machine. So it
    is removed only if nothing has been written to it for a day.
    """
    folders, prefixes = DiskSet(), DiskSet()
    for path in own:
        for file in (path, _record_of(path)):
            folder, name = os.path.split(os.path.realpath(file))
            folders.add(folder)
            prefixes.add(os.path.join(folder, partial_prefix(name)))
    for folder in folders:
        for entry in entries_in(Path(folder)):
            _remove_if_left_over(entry, prefixes)


def _remove_if_left_over(entry: os.DirEntry[str], own_prefixes: DiskSet) -> None:
    found = _PARTIAL.fullmatch(entry.name)
    if not found:
        return
    is_own = os.path.join(os.path.dirname(entry), found["prefix"]) in own_prefixes
    with suppress(OSError):  # Its writer may have finished meanwhile.
        if is_own or time.time() - os.stat(entry).st_mtime > _ABANDONED_SECONDS:
            os.unlink(entry)


def _record_of(path: Path) -> Path:
    """Its name is a hash, which is never too long, and which no search for results will match."""
    return path.parent / FOLDER / hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]


def _read(record: Path) -> tuple[str, list[Content]]:
    """A file's name and its entries, the newest first. A damaged record vouches for nothing."""
    try:
        content = json.loads(when_free(record.read_bytes))
        return content["file"], [
            Content(entry["sha256"], Provenance(**entry["origin"]) if entry["origin"] else None)
            for entry in content["entries"]
        ]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return "", []
