"""Implements `segserve add`."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from segserve.configs import deploy, huggingface, manifest, serve
from segserve.configs.config import Config
from segserve.configs.manifest import Manifest
from segserve.configs.names import first_file, tidied
from segserve.context import RequestContext
from segserve.errors import ModelError, SetupError, quoted
from segserve.models.folder import (
    SAM_FILES,
    SAM_WITHOUT_CONFIG,
    config_file,
    config_files,
    find_encoder_and_decoder,
    find_onnx,
    has_graph,
    misnamed,
    onnx_files,
    paddle_graph,
    read_config,
    read_metadata,
)
from segserve.models.store import LOCAL, is_one_model, location_at
from segserve.models.versions import Location, numbered_folders, version_number
from segserve.runtime.graph import files
from segserve.runtime.trials import Trials
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.windows import storable_name
from segserve.tools.install import flags, hub, paddle, previous, sources, staging
from segserve.tools.install.flags import AddRequest
from segserve.tools.install.previous import Previous

log = logging.getLogger(__name__)


def add(request: AddRequest, settings: Settings) -> Path:
    store = settings.store or LOCAL
    name = request.name or _name_for(request.source)
    if not name or name.startswith(".") or not name.isprintable() or set(name) & set("/\\"):
        raise SetupError(
            f"{quoted(name)} cannot name a model; give --name, with no slash or leading dot"
        )
    if storable_name(name) != name:
        raise SetupError(
            f"Windows allows no folder named {quoted(name)}; give another --name, such as "
            f"{quoted(storable_name(name))}"
        )
    if is_one_model(store):
        raise SetupError(f"{store} is itself a model; give --store a folder of models")
    model = store / name
    staging.recover(model)
    target = _target(model, request)
    shared = model if request.version else None
    scheduler = Scheduler.of_process(settings)
    # A server would list a model's folder that has no version yet as failed.
    first_version = request.version and not model.exists()
    with staging.scratch_for(model if first_version else target) as folder:
        with RequestContext(scheduler) as context, _fetched(request, folder.parent) as path:
            own = _fill(folder, path, name, request, Trials({}, context, settings.load_timeout))
            number = version_number(request.version or "")
            last = previous.find(model, name, number, not first_file(folder, serve.FILES))
            new = _configure(folder, own, last, name, request)
            merged = previous.merged_serve(last, new, own, settings, context) if last else new.serve
            previous.write_serve(folder, merged, last, shared)
        staging.check_serves(Location(name, 1, folder, shared), settings, scheduler)
        target = _place(folder, model, target, request)
    with suppress(ModelError):
        served = location_at(model, None)
        if served.folder != target:
            log.warning("%s still answers with version %d", name, served.version)
    return target


def _place(folder: Path, model: Path, target: Path, request: AddRequest) -> Path:
    """Another command may have changed the store since `target` was chosen."""
    if request.version == "next":
        target = _target(model, request)
        while not staging.place(folder, target):
            target = _target(model, request)
        return target
    if not staging.place(folder, target):
        _target(model, request)
        if not request.force:
            raise SetupError(f"something else has written {target} meanwhile; run this again")
        staging.replace_model(
            folder, Location(model.name, 1, target, model if request.version else None)
        )
    return target


def _target(folder: Path, request: AddRequest) -> Path:
    """The folder to write: the model's own, or that of one of its versions."""
    numbered = numbered_folders(folder) if folder.is_dir() else {}
    plain = folder.is_dir() and has_graph(folder)
    if request.version and not folder.is_dir():
        staging.refuse_existing(folder, "it is no folder, so choose another --name")
    if request.version == "next":
        unnumbered = 1 if plain else 0  # Files in the model's own folder are its version 1.
        number = max([*numbered, unnumbered]) + 1
        while os.path.lexists(folder / str(number)):  # It holds something else than a version.
            number += 1
        return folder / str(number)
    if request.version is None:
        if numbered:
            raise SetupError(f"{folder} has numbered versions; give --version next, or a number")
        target, other = folder, "choose another --name, or give --version next"
    elif version_number(request.version) is None:
        raise SetupError(f"--version is a number such as 2, or next; not {quoted(request.version)}")
    elif plain and request.version == "1":
        raise SetupError(
            f"the files in {folder} are its version 1; give --version next, or move them into "
            f"{folder / '1'} first"
        )
    else:
        target, other = folder / request.version, "give --version next"
    if request.force:
        staging.refuse_other_than_model(target)
    else:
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
        unpacked = Path(scratch, "unpacked")
        if path.is_file() and sources.unpack(path, unpacked):
            path = unpacked
        path = sources.model_in(path) if path.is_dir() else path
        yield sources.as_served(path, Path(scratch, "version"))


def _fill(
    folder: Path, path: Path, name: str, request: AddRequest, trials: Trials
) -> Config | None:
    """Copy a model's folder, or one ONNX file. Returns the source's own config."""
    source = path if path.is_dir() else _folder_configuring(path)
    config = _source_config(source, name, request, whole_folder=path.is_dir()) if source else None
    pair = find_encoder_and_decoder(source, config) if source else None
    flags.check_preset(request.preset, prompted=bool(pair))
    onnx = folder / "model.onnx"
    program = paddle_graph(path) if path.is_dir() else None
    if pair:
        for graph, file_name in zip(pair, SAM_FILES, strict=True):
            files.copy(graph, folder / file_name)
    elif not path.is_dir():
        files.copy(path, onnx)
    elif program and not onnx_files(path):
        paddle.convert(program, onnx, trials)
    else:
        files.copy(find_onnx(path, config.onnx if config else onnx.name), onnx)
    if source:
        configs = config_files(source, None if request.overridden else config)
        for file in filter(None, (*configs, first_file(source, serve.FILES))):
            shutil.copyfile(file, folder / tidied(file.name))
            log.info("using the source's %s", file.name)
        staging.copy_credits(source, folder)
    return config if config or pair else read_metadata(onnx, name)


def _configure(
    folder: Path, own: Config | None, last: Previous | None, name: str, request: AddRequest
) -> Manifest:
    """Give the folder its config. The result's `serve` has what the source and the flags state."""
    prompted = (folder / SAM_FILES[1]).exists()
    onnx = folder / (SAM_FILES[0] if prompted else "model.onnx")
    stated = manifest.read_serve(folder, name).model_dump(exclude_unset=True) | request.serve
    config = own
    inherited = None
    if last and not (own or request.says_all) and last.has_graphs_like(onnx, prompted):
        if prompted and last.serve.preset:
            stated.setdefault("preset", last.serve.preset)
        elif request.version:
            inherited = last.config_folder
            config = read_config(inherited, name)

    if config and config.serves_several_tasks and not request.preset:
        stated["task"] = stated.get("task") or previous.kept_task(last)
        if not stated["task"]:
            raise SetupError(
                "semantic, instance and panoptic checkpoints of this model have the same graph; give "
                "--task semantic, --task instance or --task panoptic"
            )
    if prompted and request.preset:
        stated["preset"] = request.preset

    shares_config = bool(last and request.version and inherited == last.location.model_folder)
    if prompted and request.overrides:
        preset = stated.pop("preset", None)
        config = flags.prompted_with_flags(config, preset, request.overrides, onnx)
        _write_deploy(onnx, config)
    elif prompted and (request.preset or not config):
        config = SAM_WITHOUT_CONFIG
        if last and request.version and config_file(last.location.model_folder):
            _write_deploy(onnx, config)  # Otherwise the model's config would stand in.
    elif request.overridden or not config:
        config = flags.with_flags(config, request, onnx)
        stated = serve.parse_serve(stated).over(config.serve).model_dump(exclude_unset=True)
        _write_deploy(onnx, config)
    elif inherited and not shares_config:
        for file in config_files(inherited, config):
            shutil.copyfile(file, folder / tidied(file.name))
    decoder = folder / SAM_FILES[1] if prompted else None
    return Manifest(onnx, config, serve.parse_serve(stated), decoder=decoder)


def _write_deploy(onnx: Path, config: Config) -> None:
    deploy.write_deploy(onnx.parent, config, {"model": onnx.name})
    log.info("wrote a deploy.yaml with the transforms %s", [s.describe() for s in config.steps])


def _folder_configuring(onnx: Path) -> Path | None:
    """The folder whose config is this file's, if there is one."""
    folder = onnx.parent
    if folder.name == "onnx" and not config_file(folder):
        folder = folder.parent
    file = config_file(folder)
    if not file:
        has_settings = first_file(folder, serve.FILES) or misnamed(folder, "")
        return folder if onnx_files(folder) == [onnx] and has_settings else None
    if tidied(file.name) in huggingface.FILES:  # Every variant of a repository's graph shares it.
        return folder
    try:
        config = read_config(folder, folder.name)
        return folder if config and find_onnx(folder, config.onnx) == onnx else None
    except ModelError as error:
        log.warning("the config beside the file is not used, since %s", error)
        return None


def _source_config(
    source: Path, name: str, request: AddRequest, whole_folder: bool
) -> Config | None:
    """The source's own config, unless the flags take its place."""
    file = config_file(source)
    in_use = tidied(file.name) if file else ""
    doubt = misnamed(source, None if request.says_all else in_use)
    if doubt:
        raise ModelError(f"in the source, {doubt}")
    if file and in_use in deploy.FILES and request.overridden:
        if whole_folder:
            raise SetupError(
                f"the source has a {file.name}, so leave out --preset, --size, --mean and --std"
            )
        if request.says_all:
            return None
    try:
        return read_config(source, name)
    except ModelError as error:
        if not request.says_all:
            raise
        log.info("the flags alone give the preprocessing, since %s", error)
        return None
