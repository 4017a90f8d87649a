"""Making a model folder, which appears whole and working or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from segserve.context import RequestContext
from segserve.errors import ModelError, SetupError
from segserve.models.loading.load import load_to_serve
from segserve.models.manifest import Manifest
from segserve.models.store import name_of
from segserve.models.versions import Location
from segserve.runtime.providers import CPU
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.files import whole_folder

_CREDITS = ("license", "licence", "notice", "readme", "copying")


def refuse_existing(target: Path, fix: str) -> None:
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise SetupError(f"{target} exists already; {fix}")


@contextmanager
def staged(
    target: Path, settings: Settings, scheduler: Scheduler, shared: Path | None = None
) -> Iterator[Path]:
    """An empty folder to fill. If a server would then serve it, it replaces `target`."""
    with whole_folder(target) as folder:
        yield folder
        # The CPU is used, since models are often prepared away from the device that serves them.
        # The optimiser is left out, since it cannot keep a model from loading.
        plain = settings.model_copy(update={"optimize": False, "precision": "float32"})
        with RequestContext(scheduler) as context:
            location = Location(name_of(shared or target), 1, folder, shared)
            model = load_to_serve(location, plain, CPU, context, _in_float32)
        if model.ambiguity:
            raise ModelError(f"{model.name}: {model.ambiguity}")


def _in_float32(manifest: Manifest) -> Manifest:
    return replace(manifest, serve=manifest.serve.model_copy(update={"precision": None}))


def credits_in(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.is_file() and p.name.lower().startswith(_CREDITS)]


def copy_credits(source: Path, target: Path) -> None:
    for path in credits_in(source):
        shutil.copyfile(path, target / path.name)
