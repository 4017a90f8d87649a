"""What `segserve add --force` keeps of the folder that it replaces."""

import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.imaging.classes import Kind
from segserve.models import manifest
from segserve.models.configs import serve
from segserve.models.configs.config import Config
from segserve.models.loading.dense import examine
from segserve.models.versions import Location, find_versions
from segserve.settings import Settings

log = logging.getLogger(__name__)


def keep_serve(folder: Path, old: Path) -> bool:
    """Copy the old serve.yaml, unless the source brought one. Returns whether it did."""
    if manifest.first_file(folder, serve.FILES) or not (
        file := manifest.first_file(old, serve.FILES)
    ):
        return False
    shutil.copyfile(file, folder / file.name)
    log.info("keeping the %s of %s", file.name, old)
    return True


def drop_classes_that_do_not_fit(
    new: Location, old: Path, config: Config, settings: Settings, context: RequestContext
) -> None:
    """The old model's names and colours go, unless the new one has the same classes."""
    folder = new.folder
    before, now = (manifest.read_serve(place, old.name) for place in (old, folder))
    if not (before.labels or before.colors):
        return
    bare = now.model_copy(update={"labels": config.labels, "colors": ()})
    without = replace(new.manifest(), serve=bare.over(config.serve))
    if without.task == "semantic":
        output = examine(without, settings, context)[0].output
        # One name may be for a foreground. A graph of labels that seems to have 256 does not show how many.
        count = max(2, len(before.labels)) if before.labels else output.classes
        fits = count == output.classes or (output.kind, output.classes) == (Kind.LABELS, 256)
    else:  # Where the export names no classes, the load checks their count.
        fits = not (config.labels and before.labels) or len(config.labels) == len(before.labels)
    if not fits or _renames_classes(old, config.labels):
        manifest.write_serve(folder, bare)
        log.warning("the model has other classes now, so its old labels and colors are gone")


def share_serve_if_same(version: Path, model: Path) -> None:
    """A version keeps a serve.yaml of its own only if it differs from the model's."""
    if manifest.read_serve(version, model.name) == manifest.read_serve(model, model.name):
        for name in serve.FILES:
            (version / name).unlink(missing_ok=True)


def _renames_classes(old: Path, labels: tuple[str, ...]) -> bool:
    """Whether the new export names its classes, and not as the old one did."""
    with suppress(ModelError):
        before = [*find_versions(old.name, old).values()][-1].manifest()
        reordered = sorted(labels) == sorted(before.labels) and labels != before.labels
        return bool(labels) and (reordered or before.config.labels not in ((), labels))
    return False
