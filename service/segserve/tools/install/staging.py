"""Making a model folder, which appears whole and working or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from segserve.context import RequestContext
from segserve.errors import ModelError, SetupError
from segserve.models.model import load_model
from segserve.models.store import name_of
from segserve.models.versions import Location
from segserve.pipeline.warmup import warm_up
from segserve.runtime.providers import CPU
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.files import whole_folder

_CREDITS = ("license", "licence", "notice", "readme", "copying")


def refuse_existing(target: Path, cure: str) -> None:
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise SetupError(f"{target} exists already; {cure}")


@contextmanager
def staged(
    target: Path, settings: Settings, scheduler: Scheduler, shared: Path | None = None
) -> Iterator[Path]:
    """An empty folder to fill. If a server would then serve it, it replaces `target`."""
    with whole_folder(target) as folder:
        yield folder
        # The CPU is used, since models are often prepared away from the device that serves them.
        # The optimiser is left out, since it cannot keep a model from loading.
        plain = settings.model_copy(update={"optimize": False})
        with RequestContext(scheduler) as context:
            model = load_model(
                Location(name_of(shared or target), 1, folder, shared), plain, CPU, context
            )
            if model.ambiguity:
                raise ModelError(f"{model.name}: {model.ambiguity}")
            warm_up(model, plain, context)


def copy_credits(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.is_file() and path.name.lower().startswith(_CREDITS):
            shutil.copyfile(path, target / path.name)
