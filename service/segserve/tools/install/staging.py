"""Making a model folder, which appears whole and working or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError, SetupError
from segserve.models.load import load_to_serve
from segserve.models.store import name_of
from segserve.models.versions import Location
from segserve.runtime.providers import CPU
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.files import parents_of, refuse_url

_CREDITS = ("license", "licence", "notice", "readme", "copying")
_SCRATCH = ".new-"  # A server ignores names that start with a dot.


def is_taken(target: Path) -> bool:
    return any(target.iterdir()) if target.is_dir() else os.path.lexists(target)


def refuse_existing(target: Path, fix: str) -> None:
    if not is_taken(target):
        return
    if target.is_dir() and all(path.name.startswith(_SCRATCH) for path in target.iterdir()):
        fix = f"if no other command is writing there, remove the {_SCRATCH}* that one left in it"
    raise SetupError(f"{target} exists already; {fix}")


@contextmanager
def staged(target: Path, settings: Settings, scheduler: Scheduler) -> Iterator[Path]:
    """An empty folder to fill. If a server would then serve it, it becomes the new `target`."""
    with scratch_for(target) as folder:
        yield folder
        check_serves(Location(name_of(target), 1, folder), settings, scheduler)
        if not place(folder, target):
            raise SetupError(f"something else has written {target} meanwhile; choose a new folder")


@contextmanager
def scratch_for(target: Path) -> Iterator[Path]:
    """An empty, hidden folder from which a rename can reach `target`."""
    refuse_url(target)
    # An empty folder may be a mount point or a working directory, so it is filled in place.
    home = target if target.is_dir() and not is_taken(target) else target.parent
    with parents_of(target), TemporaryDirectory(prefix=_SCRATCH, dir=home) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        yield folder


def check_serves(location: Location, settings: Settings, scheduler: Scheduler) -> None:
    # The CPU is used, since models are often prepared away from the device that serves them.
    # The optimiser is left out, since it cannot keep a model from loading.
    plain = settings.model_copy(update={"optimize": False, "precision": "float32"})
    with RequestContext(scheduler) as context:
        model = load_to_serve(location, plain, CPU, context, _in_float32)
    if model.ambiguity:
        raise ModelError(f"{model.name}: {model.ambiguity}")


def _in_float32(manifest: Manifest) -> Manifest:
    return replace(manifest, serve=manifest.serve.model_copy(update={"precision": None}))


def place(folder: Path, target: Path) -> bool:
    """Make a folder from `scratch_for` the target, unless that is taken. Returns whether it did."""
    scratch = folder.parent
    if target.is_dir() and scratch.parent.samefile(target):
        if [path.name for path in target.iterdir()] != [scratch.name]:
            return False
        rename_all([(entry, target / entry.name) for entry in folder.iterdir()])
        return True
    target.parent.mkdir(exist_ok=True)
    with suppress(OSError):
        target.rmdir()  # This removes only an empty folder.
    try:
        folder.rename(
            target
        )  # No system renames a folder over a file, or over one that holds files.
    except OSError:
        if os.path.lexists(target):
            return False
        raise
    return True


def rename_all(renames: list[tuple[Path, Path]]) -> None:
    """All of them, or none."""
    try:
        for source, target in renames:
            source.rename(target)
    except BaseException:
        for source, target in reversed(renames):
            if target.exists() and not source.exists():
                target.rename(source)
        raise


def credits_in(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.is_file() and p.name.lower().startswith(_CREDITS)]


def copy_credits(source: Path, target: Path) -> None:
    for path in credits_in(source):
        shutil.copyfile(path, target / path.name)
