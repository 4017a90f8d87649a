"""Making or replacing a model folder, which appears whole and working or not at all."""

import filecmp
import logging
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from segserve.configs import names, serve
from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError, SetupError
from segserve.models.folder import CONFIG_NAMES, READERS, has_graph, paddle_graph
from segserve.models.load import load_to_serve
from segserve.models.store import name_of
from segserve.models.versions import Location
from segserve.runtime.graph import files
from segserve.runtime.providers import CPU
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.files import is_link, parents_of, refuse_url, when_free

_CREDITS = ("license", "licence", "notice", "readme", "copying")
_ASIDE = ".replacing-"  # An old model waits in such a folder, under its own name.
_SCRATCH = ".new-"  # A server ignores names that start with a dot.
_IN_USE_SECONDS = (
    10  # On Windows, a server or a virus scanner that reads a model holds it in place.
)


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
    return _rename_unless_taken(folder, target)


def _rename_unless_taken(folder: Path, target: Path) -> bool:
    with suppress(OSError):
        target.rmdir()  # This removes only an empty folder.
    try:
        # No system renames a folder over a file, or over a folder that holds files.
        _rename(folder, target)
    except OSError:
        if os.path.lexists(target):
            return False
        raise
    return True


def _rename(source: Path, target: Path) -> None:
    when_free(partial(source.rename, target), _IN_USE_SECONDS)


def rename_all(renames: list[tuple[Path, Path]]) -> None:
    """Make all the renames, or undo them if one fails."""
    try:
        for source, target in renames:
            _rename(source, target)
    except BaseException:
        for source, target in reversed(renames):
            if os.path.lexists(target) and not os.path.lexists(source):
                _rename(target, source)
        raise


def credits_in(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.is_file() and p.name.lower().startswith(_CREDITS)]


def copy_credits(source: Path, target: Path) -> None:
    for path in credits_in(source):
        shutil.copyfile(path, target / path.name)


log = logging.getLogger(__name__)


def refuse_other_than_model(target: Path) -> None:
    if target.is_dir() and (
        has_graph(target)
        or paddle_graph(target)
        or names.first_file(target, (*READERS, *serve.FILES))
    ):
        return
    refuse_existing(
        target, "it is no model's folder, so --force leaves it alone. Choose another name"
    )


def replace_model(folder: Path, location: Location) -> None:
    """Put `folder` in the place of this version's. After a kill, `recover` tidies up."""
    target = location.folder
    own = _own_files(location)
    old = target.with_name(_ASIDE + secrets.token_hex(8)) / target.name
    old.parent.mkdir()
    try:
        rename_all([(target, old), (folder, target)])
        _clear(old, target, own)
    finally:
        with suppress(OSError):  # It stays for `recover` unless it is empty.
            old.parent.rmdir()


def recover(model: Path) -> None:
    """Put back each model in this one's store that a killed `add --force` left hidden.

    If the new model had taken its place already, the old one's files are moved into it. That is
    done for `model` alone, since a running command may be doing it for another.
    """
    pattern = _ASIDE + "[0-9a-f]" * 16
    store = model.parent
    for aside in sorted([*store.glob(pattern), *store.glob(f"[!.]*/{pattern}")]):
        # A running command may finish with its folder at any moment.
        with suppress(FileNotFoundError):
            for old in aside.iterdir():
                target = aside.with_name(old.name)
                if _rename_unless_taken(old, target):
                    log.warning("%s is put back, since add --force was killed", target)
                    aside.rmdir()
                elif model in (target, target.parent) and target.is_dir():
                    _clear(old, target, [])
                    aside.rmdir()


def _clear(old: Path, target: Path, own: list[Path]) -> None:
    """Delete the old model's `own` files, and move all others into the new model's folder."""
    if is_link(old):  # The folder that it leads to is not ours.
        old.unlink()
        return
    for path in (old / relative for relative in own):
        if path.parent.resolve().is_relative_to(old.resolve()):
            _delete(path)
        if path.parent != old:
            with suppress(OSError):
                path.parent.rmdir()
    for path in sorted(old.iterdir()):
        _keep(path, target)
    old.rmdir()


def _delete(file: Path) -> None:
    # Windows refuses to delete a file that is marked read-only, as those from DVC or a CD are.
    if sys.platform == "win32" and file.is_file() and not file.is_symlink():
        file.chmod(stat.S_IWRITE)
    when_free(partial(file.unlink, missing_ok=True), _IN_USE_SECONDS)


def _own_files(location: Location) -> list[Path]:
    """The graphs, weights and exporter's configs, relative to the folder; none if it is damaged."""
    try:
        old = location.manifest()
        weights = [g.parent / name for g in old.graphs for name in files.external_files(g)]
    except ModelError:
        return []
    paths = (*old.graphs, *weights, *old.config_files)
    return [p.relative_to(location.folder) for p in paths if p.is_relative_to(location.folder)]


def _keep(path: Path, target: Path) -> None:
    """Move a file or folder into the new model's, under a name that cannot change that model."""
    kept = target / path.name
    if path.is_file() and kept.is_file() and filecmp.cmp(path, kept, shallow=False):
        _delete(path)
        return
    configs = (*CONFIG_NAMES, *serve.FILES)
    if path.suffix.lower() == ".onnx" or any(names.is_like(path.name, name) for name in configs):
        kept = target / f"{path.name}.old"
    while os.path.lexists(kept):
        kept = target / f"{kept.name}.old"
    _rename(path, kept)
    if kept.name != path.name:
        log.info("the old %s is kept as %s", path.name, kept.name)
