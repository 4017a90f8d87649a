"""What `segserve add --force` does to a folder: it deletes the old model's files, and no others."""

import filecmp
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from segserve.configs import manifest, names, serve
from segserve.errors import ModelError
from segserve.models.versions import Location
from segserve.runtime.graph import files
from segserve.tools.install import staging

log = logging.getLogger(__name__)


def refuse_other_than_model(target: Path) -> None:
    if target.is_dir() and (
        manifest.has_graph(target)
        or manifest.paddle_graph(target)
        or names.first_file(target, (*manifest.READERS, *serve.FILES))
    ):
        return
    staging.refuse_existing(
        target, "it is no model's folder, so --force leaves it alone. Choose another name"
    )


def replace(folder: Path, location: Location) -> None:
    """Put `folder` in the place of this version's. If the process is killed, nothing is lost."""
    target, own = location.folder, _own_files(location)
    old = target.with_name(f".old-{target.name[:50]}-{secrets.token_hex(4)}")
    staging.rename_all([(target, old), (folder, target)])
    if old.is_symlink():  # The folder that it leads to is not ours.
        old.unlink()
        return
    for path in (old / relative for relative in own):
        if path.parent.resolve().is_relative_to(old.resolve()):
            path.unlink(missing_ok=True)
        if path.parent != old:
            with suppress(OSError):
                path.parent.rmdir()
    for path in sorted(old.iterdir()):
        _keep(path, target)
    old.rmdir()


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
        path.unlink()
        return
    configs = (*manifest.CONFIG_NAMES, *serve.FILES)
    if path.suffix.lower() == ".onnx" or any(names.is_like(path.name, name) for name in configs):
        kept = target / f"{path.name}.old"
    while os.path.lexists(kept):
        kept = target / f"{kept.name}.old"
    path.rename(kept)
    if kept.name != path.name:
        log.info("the old %s is kept as %s", path.name, kept.name)
