"""Implements `segserve add`."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segserve.context import RequestContext
from segserve.errors import ModelError, SetupError, quoted
from segserve.geometry import Size
from segserve.models import manifest
from segserve.models.configs import deploy, huggingface, presets, serve
from segserve.models.configs.config import Config
from segserve.models.configs.presets import Overrides
from segserve.models.manifest import (
    Manifest,
    config_file,
    first_file,
    has_graph,
    onnx_files,
    paddle_graph,
)
from segserve.models.store import LOCAL, is_one_model
from segserve.models.versions import Location, numbered_folders, version_number
from segserve.runtime.graph import files
from segserve.runtime.input_spec import possible_inputs
from segserve.runtime.trials import Trials
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.tools.install import hub, paddle, previous, source_folder, sources, staging

log = logging.getLogger(__name__)

_NO_PREPROCESSING = (
    "the source does not say how its training images were prepared, and a guess would give wrong "
    "masks. Give --mean and --std, such as 0.5 and 0.5 for PaddleSeg's default or 0 and 1 for pixels "
    f"from 0 to 1; or a --preset ({', '.join(presets.PRESETS)}); or the export's folder, with its config"
)


@dataclass(frozen=True)
class AddRequest:
    """The arguments of `segserve add`."""

    source: str
    name: str | None
    version: str | None
    sha256: str | None
    force: bool
    preset: str | None
    overrides: Overrides
    serve: dict[str, Any]
    """The keys of serve.yaml that flags give."""

    @property
    def overridden(self) -> bool:
        return bool(self.preset or self.overrides)

    @property
    def says_all(self) -> bool:
        """Whether the flags give the preprocessing by themselves."""
        return bool(self.preset or self.overrides.gives_mean_and_std)


def add(request: AddRequest, settings: Settings) -> Path:
    store, name = settings.store or LOCAL, request.name or _name_for(request.source)
    if not name or name.startswith(".") or not name.isprintable() or set(name) & set("/\\"):
        raise SetupError(
            f"{quoted(name)} cannot name a model; give --name, with no slash or leading dot"
        )
    if is_one_model(store):
        raise SetupError(f"{store} is itself a model; give --store a folder of models")
    target = _target(store / name, request)
    shared = store / name if request.version else None
    scheduler = Scheduler.of_process(settings)
    with (
        staging.staged(target, settings, scheduler, shared) as folder,
        RequestContext(scheduler) as context,
        _fetched(request, folder.parent) as path,
    ):
        trials = Trials({}, context, settings.load_timeout)
        config = _fill(folder, path, name, request, trials)
        old = shared if shared and not first_file(target, serve.FILES) else target
        kept = previous.keep_serve(folder, old)
        if shared and not config and not request.says_all:
            config = manifest.read_config(shared, name)
        config = _configure(folder, config, name, request)
        if kept and "labels" not in request.serve:
            location = Location(name, 1, folder, shared)
            previous.drop_classes_that_do_not_fit(location, old, config, settings, context)
        if kept and old == shared:
            previous.share_serve_if_same(folder, old)
    return target


def _target(folder: Path, request: AddRequest) -> Path:
    """The folder to write: the model's own, or that of one of its versions."""
    numbered = numbered_folders(folder) if folder.is_dir() else {}
    plain = folder.is_dir() and has_graph(folder)
    if request.version is None:
        if numbered:
            raise SetupError(f"{folder} has numbered versions; give --version next, or a number")
        target, other = folder, "choose another --name, or give --version next"
    else:
        following = max([*numbered, int(plain)]) + 1
        number = following if request.version == "next" else version_number(request.version)
        if number is None:
            raise SetupError(
                f"--version is a number such as 2, or next; not {quoted(request.version)}"
            )
        if plain and number == 1:
            raise SetupError(
                f"the files in {folder} are its version 1; give --version next, or move them into "
                f"{folder / '1'} first"
            )
        target, other = folder / str(number), "give --version next"
    if not request.force:
        staging.refuse_existing(target, f"replace it with --force, or {other}")
    return target


def _name_for(source: str) -> str:
    return sources.name_for(hub.Address.parse(source).path if hub.is_address(source) else source)


@contextmanager
def _fetched(request: AddRequest, beside: Path) -> Iterator[Path]:
    """The source as a model's folder, or as an ONNX file."""
    with TemporaryDirectory(dir=beside) as scratch:
        path = Path(request.source)
        if hub.is_address(request.source):
            path = hub.download(hub.Address.parse(request.source), Path(scratch, "hub"))
        elif sources.is_url(request.source):
            path = sources.download_url(request.source, Path(scratch, "download"))
        elif not path.exists():
            raise SetupError(
                f"{quoted(path)} is not a file, a folder, an http(s) URL or hf:OWNER/REPO"
            )
        elif path.is_file() and path.suffix in (".pdmodel", ".pdiparams", ".json", ".yaml", ".yml"):
            raise SetupError(
                f"{path.name} is one part of an export; give its folder, {path.parent}"
            )
        if request.sha256:
            sources.check_sha256(path, request.sha256)
        if path.is_file() and sources.unpack(path, unpacked := Path(scratch, "unpacked")):
            path = unpacked
        path = source_folder.model_in(path) if path.is_dir() else path
        yield source_folder.as_served(path, Path(scratch, "version"))


def _fill(
    folder: Path, path: Path, name: str, request: AddRequest, trials: Trials
) -> Config | None:
    """Copy a model's folder, or one ONNX file. Returns the source's own config."""
    source = path if path.is_dir() else _folder_configuring(path)
    config = _source_config(source, name, request, whole_folder=path.is_dir()) if source else None
    onnx = folder / "model.onnx"
    if pair := source and manifest.find_encoder_and_decoder(source, config):
        if request.overridden:
            raise SetupError(
                "a prompted model has its own preprocessing; leave out --preset, --size, --mean and --std"
            )
        for graph, file_name in zip(pair, manifest.SAM_FILES, strict=True):
            files.copy(graph, folder / file_name)
        config = config or manifest.SAM_WITHOUT_CONFIG
    elif not path.is_dir():
        files.copy(path, onnx)
    elif not onnx_files(path) and (program := paddle_graph(path)):
        paddle.convert(program, onnx, trials)
    else:
        files.copy(manifest.find_onnx(path, config.onnx if config else onnx.name), onnx)
    if source:
        configs = manifest.config_files(source, None if request.overridden else config)
        for file in filter(None, (*configs, first_file(source, serve.FILES))):
            shutil.copyfile(file, folder / file.name)
            log.info("using the source's %s", file.name)
        staging.copy_credits(source, folder)
    return config or manifest.read_metadata(onnx, name)


def _configure(folder: Path, config: Config | None, name: str, request: AddRequest) -> Config:
    """Write what the flags say, over the source's config and serve.yaml, or the replaced model's."""
    settings, onnx = manifest.read_serve(folder, name), folder / "model.onnx"
    if request.serve:
        settings = serve.parse_serve(settings.model_dump(exclude_defaults=True) | request.serve)
        manifest.write_serve(folder, settings)
    if config and config.postprocess.mask_queries and not settings.task and not request.preset:
        raise SetupError(
            "semantic, instance and panoptic checkpoints of this model have the same graph; give "
            "--task semantic, --task instance or --task panoptic"
        )
    if request.overridden or not config:
        config = _with_flags(config, request, onnx)
        Manifest(onnx, config, settings).write(folder, {})
        log.info("wrote a deploy.yaml with the transforms %s", [s.describe() for s in config.steps])
    return config


def _folder_configuring(onnx: Path) -> Path | None:
    """The folder whose config is this file's, if there is one."""
    folder = onnx.parent
    if folder.name == "onnx" and not config_file(folder):
        folder = folder.parent
    if not (file := config_file(folder)):
        return folder if onnx_files(folder) == [onnx] and first_file(folder, serve.FILES) else None
    if file.name in huggingface.FILES:  # Every variant of a repository's graph shares it.
        return folder
    try:
        config = manifest.read_config(folder, folder.name)
        return folder if config and manifest.find_onnx(folder, config.onnx) == onnx else None
    except ModelError as error:
        log.warning("the config beside the file is not used, since %s", error)
        return None


def _source_config(
    source: Path, name: str, request: AddRequest, whole_folder: bool
) -> Config | None:
    """The source's own config, unless the flags take its place."""
    file = config_file(source)
    if file and file.name in deploy.FILES and request.overridden:
        if whole_folder:
            raise SetupError(
                f"the source has a {file.name}, so leave out --preset, --size, --mean and --std"
            )
        if request.says_all:
            return None
    try:
        return manifest.read_config(source, name)
    except ModelError as error:
        if not request.says_all:
            raise
        log.info("the flags alone give the preprocessing, since %s", error)
        return None


def _with_flags(own: Config | None, request: AddRequest, onnx: Path) -> Config:
    overrides, family = request.overrides, own and own.postprocess.family
    if family == "mask_rcnn" or (family and request.preset):
        raise SetupError(
            "this instance model has its own preprocessing; leave out --preset, --size, --mean and --std"
        )
    if not request.preset:
        if not (own or request.says_all):
            raise SetupError(_NO_PREPROCESSING)
        return overrides.apply(own or Config("", ()))
    width, height = possible_inputs(files.read(onnx))[0].fixed
    if width and height and not overrides.size:  # Otherwise the image would be resized twice.
        overrides = replace(overrides, size=Size(width, height))
    return overrides.apply(
        replace(presets.PRESETS[request.preset], labels=own.labels if own else ())
    )
