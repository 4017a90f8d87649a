"""What a new version, or a model that `--force` replaces, keeps of the one before it."""

import logging
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segserve.configs import deploy, manifest, serve
from segserve.configs.config import Config
from segserve.configs.manifest import Manifest
from segserve.configs.names import first_file
from segserve.configs.serve import Serve, parse_serve
from segserve.configs.yaml_file import read_yaml, write_yaml
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.models.folder import config_file, misnamed, serve_folder
from segserve.models.versions import Location, find_versions
from segserve.predictors.prompted import sam
from segserve.predictors.recurrent.network import is_recurrent
from segserve.predictors.semantic.load import try_folder
from segserve.runtime.graph import files
from segserve.settings import Settings

log = logging.getLogger(__name__)

_UINT8 = 2  # This is ONNX's number for that type.
_FOR_ANY_TASK = {"description", "license", "precision", "provider_options", "bands", "range"}
_ABOUT_THE_EXPORT = {"channel_order", "scores", "graph_output", "output_margins"}


@dataclass(frozen=True)
class Previous:
    """The version that the new one follows or replaces."""

    location: Location
    serve_file: Path | None
    serve: Serve
    manifest: Manifest | None
    """None if the folder is damaged, or holds only configs so far."""

    @property
    def config_folder(self) -> Path:
        own = self.location.folder
        return own if config_file(own) else self.location.model_folder

    def has_graphs_like(self, onnx: Path, prompted: bool) -> bool:
        """Whether its preprocessing could be for this graph."""
        old = self.manifest
        if not old:
            return True
        if bool(old.decoder) != prompted:
            return False
        with suppress(ModelError):  # A damaged graph shows nothing.
            if prompted:
                return is_sam_2(old.onnx) == is_sam_2(onnx)
            return _takes_bytes(old.onnx) == _takes_bytes(onnx)
        return True


def is_sam_2(encoder: Path) -> bool:
    return sam.is_sam_2([output.name for output in files.interface(encoder)[1]])


def _takes_bytes(onnx: Path) -> bool:
    """Such a graph normalises by itself, so its config has no Normalize."""
    inputs = files.interface(onnx)[0]
    return any(value.type.tensor_type.elem_type == _UINT8 for value in inputs)


def find(model: Path, name: str, number: int | None, needs_serve: bool) -> Previous | None:
    """The model's highest version, or its highest up to `number`.

    Unless the new one `needs_serve`, having none of its own, a damaged serve.yaml is passed over.
    """
    if not model.is_dir():
        return None
    versions = find_versions(name, model)
    earlier = [n for n in versions if number is None or n <= number]
    newest_first = [versions[n] for n in sorted(earlier, reverse=True) or [min(versions)]]
    location = next(filter(_has_settings, newest_first), newest_first[0])
    doubt = misnamed(location.folder, None)
    if doubt:
        raise ModelError(f"{location.folder}: {doubt}")
    try:
        old = location.manifest()
    except ModelError:
        old = None
    home = serve_folder(location.folder, location.shared)
    try:
        settings = manifest.read_serve(home, name)
    except ModelError as error:
        if needs_serve:
            raise
        log.warning("no old settings are kept, since %s", error)
        return Previous(location, None, Serve(), old)
    return Previous(location, first_file(home, serve.FILES), settings, old)


def _has_settings(location: Location) -> bool:
    """False for a version whose copy stopped early, which must not hide the one before it."""
    if first_file(location.folder, serve.FILES) or misnamed(location.folder, None):
        return True
    try:
        location.manifest()
    except ModelError:
        return False
    return True


def kept_task(last: Previous | None) -> str | None:
    """The task that a new MaskFormer inherits, which it does only from another MaskFormer."""
    if not last or (last.manifest and not last.manifest.config.serves_several_tasks):
        return None
    return last.serve.task


def merged_serve(
    last: Previous, new: Manifest, own: Config | None, settings: Settings, context: RequestContext
) -> Serve:
    """`new.serve`, over the old keys that still hold. `own` is the config that the source brought."""
    stated, old = new.serve.model_dump(exclude_unset=True), last.serve
    kept: dict[str, Any] = old.model_dump(exclude_defaults=True, exclude={"preset", "task"})
    if old.task == new.task and not new.config.serves_several_tasks:
        kept["task"] = old.task
    if last.manifest and _task(last.manifest) != new.task:
        kept = {key: value for key, value in kept.items() if key in _FOR_ANY_TASK}
    for key in _stated_by(own, last):
        kept.pop(key, None)
    if "tile" in stated or "tile" not in kept:
        kept.pop("stride", None)

    names = new.serve.labels or _real_names(own)
    old_names = last.manifest.labels if last.manifest else old.labels
    if names:
        kept.pop("labels", None)
        renamed = len(new.serve.labels) == len(old_names) and set(names) != set(old_names)
        if old_names and names != old_names and not renamed:
            kept.pop("colors", None)
    elif "labels" in kept:
        bare = parse_serve(kept | stated | {"labels": (), "colors": ()}).over(new.config.serve)
        if not _has_classes(replace(new, serve=bare), len(old.labels), settings, context):
            kept = {key: value for key, value in kept.items() if key not in ("labels", "colors")}

    lost = old.model_dump(exclude_defaults=True).keys() - kept.keys() - stated.keys()
    if lost:
        log.warning("the new model differs, so it does not keep: %s", ", ".join(sorted(lost)))
    return parse_serve(kept | stated)


def _task(old: Manifest) -> str:
    """A serve.yaml that contradicts its graph must not keep the model from being replaced."""
    task = old.serve.task if old.config.serves_several_tasks else None
    return replace(old, serve=Serve(task=task)).task


def _stated_by(own: Config | None, last: Previous) -> set[str]:
    """The keys of serve.yaml whose old values give way to the source's config."""
    if not own:
        return set()
    keys = set(own.serve)
    if own.bgr:
        keys.add("channel_order")
    if own.scores:
        keys.add("scores")
    # What the user said of one exporter's graphs does not hold for another's.
    if last.manifest and own.source not in (*deploy.FILES, last.manifest.config.source):
        keys |= _ABOUT_THE_EXPORT
    return keys


def _real_names(config: Config | None) -> tuple[str, ...]:
    """An exporter that was given no names writes LABEL_0, class0 or 0."""
    labels = config.labels if config else ()
    unnamed = all(re.fullmatch(f"(LABEL_|class)?{i}", name) for i, name in enumerate(labels))
    return () if unnamed else labels


def _has_classes(new: Manifest, count: int, settings: Settings, context: RequestContext) -> bool:
    if new.task != "semantic":  # Where the export lists no classes, the load checks their count.
        return len(new.config.labels) in (0, count)
    if is_recurrent(new.onnx):
        return count <= 2
    output = try_folder(new, settings, context)[0].output
    # A single name stands for the foreground of two classes.
    return max(2, count) == output.classes or output.hides_class_count


def write_serve(folder: Path, settings: Serve, last: Previous | None, shared: Path | None) -> None:
    """`folder` may hold the source's serve.yaml. A file that fits is kept, with its comments."""
    brought, target = first_file(folder, serve.FILES), folder / serve.FILES[0]
    # `version` belongs to the model's folder, so only a folder that replaces that one keeps it.
    pin = _pin(last.serve_file) if last and not shared else None
    if brought and (manifest.read_serve(folder, folder.name), _pin(brought)) == (settings, pin):
        return
    if brought:
        brought.unlink()
    without_file = manifest.read_serve(shared, shared.name) if shared else Serve()
    if settings == without_file and not pin:
        return
    if last and last.serve_file and (last.serve, _pin(last.serve_file)) == (settings, pin):
        shutil.copyfile(last.serve_file, folder / last.serve_file.name)
        return
    content = settings.model_dump(mode="json", exclude_defaults=True)
    write_yaml(target, ({serve.VERSION_KEY: pin} if pin else {}) | content)


def _pin(file: Path | None) -> Any:
    """The version that a serve.yaml pins, if it pins one."""
    if not file:
        return None
    content = read_yaml(file, words=serve.TEXT_KEYS) or {}
    return content.get(serve.VERSION_KEY)
