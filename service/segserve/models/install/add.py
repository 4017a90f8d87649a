"""Implements `segserve add`."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from segserve.errors import ModelError, SetupError, quoted
from segserve.imaging.preprocess.transforms import Transform
from segserve.models.configs.deploy import write_deploy
from segserve.models.install import paddle, sources, staging
from segserve.models.manifest import (
    DEPLOY_FILES,
    SERVE_FILES,
    find_onnx,
    first_file,
    onnx_files,
    paddle_graph,
    read_deploy,
    read_serve,
    write_serve,
)
from segserve.models.store import LOCAL, is_model
from segserve.runtime.graph import edit, files
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AddRequest:
    """The arguments of `segserve add`."""

    source: str
    name: str | None
    sha256: str | None
    force: bool
    steps: tuple[Transform, ...]
    """The transforms for a source that has no deploy.yaml."""
    steps_given: bool
    labels: tuple[str, ...]


def add(request: AddRequest, settings: Settings) -> Path:
    store, name = settings.store or LOCAL, request.name or sources.name_for(request.source)
    if not name or name.startswith(".") or not name.isprintable() or set(name) & set("/\\"):
        raise SetupError(
            f"{quoted(name)} cannot name a model; give --name, with no slash or leading dot"
        )
    if first_file(store, DEPLOY_FILES):
        raise SetupError(f"{store} is itself a model; give --store a folder of models")
    if not request.force:
        staging.refuse_existing(store / name, "replace it with --force, or choose another --name")
    with (
        staging.staged(store / name, settings, Scheduler.of_process(settings)) as folder,
        TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        path = Path(request.source)
        if sources.is_remote(request.source):
            path = sources.download(request.source, Path(scratch))
        elif not path.exists():
            raise SetupError(
                f"{quoted(path)} is not a file, a folder, an http(s) URL or hf:OWNER/REPO/FILE"
            )
        elif path.is_file() and path.suffix in (".pdmodel", ".pdiparams", ".json", ".yaml", ".yml"):
            raise SetupError(
                f"{path.name} is one part of an export; give its folder, {path.parent}"
            )
        if request.sha256:
            sources.check_sha256(path, request.sha256)
        if path.is_file() and sources.unpack(path, unpacked := Path(scratch, "unpacked")):
            path = unpacked
        _fill(folder, _model_in(path) if path.is_dir() else path, name, request)
    return store / name


def _model_in(root: Path) -> Path:
    visible = (
        p
        for p in sorted(root.rglob("*"))
        if not any(n.startswith((".", "__MACOSX")) for n in p.relative_to(root).parts)
    )
    folders = [root, *filter(Path.is_dir, visible)]
    found = [folder for folder in folders if is_model(folder) or paddle_graph(folder)]
    outermost = [folder for folder in found if not set(folder.parents) & set(found)]
    if len(outermost) == 1:
        return outermost[0]
    if outermost:
        names = ", ".join(str(folder.relative_to(root)) for folder in outermost)
        raise SetupError(f"the source holds several models ({names}); add one folder at a time")
    if any(root.rglob("*.pdparams")):
        raise SetupError(
            f"the source is a training checkpoint, not an export; in PaddleSeg, run {edit.EXPORT}"
        )
    raise SetupError("the source holds no .onnx file and no Paddle export")


def _fill(folder: Path, path: Path, name: str, request: AddRequest) -> None:
    """`path` is a model's folder, or one ONNX file."""
    home = path if path.is_dir() else path.parent
    config = first_file(home, DEPLOY_FILES)
    if config and request.steps_given and path.is_dir():
        raise SetupError(f"the source has a {config.name}, so leave out --size, --mean and --std")
    if path.is_dir() or (config and _belongs(path)):
        for file in filter(
            None, (None if request.steps_given else config, first_file(home, SERVE_FILES))
        ):
            shutil.copyfile(file, folder / file.name)
            log.info("using the source's %s", file.name)
        staging.copy_credits(home, folder)
    if not first_file(folder, DEPLOY_FILES):
        write_deploy(folder, request.steps, {})
        log.info(
            "wrote a deploy.yaml with the transforms %s",
            [step.describe() for step in request.steps],
        )
    deploy = read_deploy(folder, name)
    if request.labels:
        write_serve(folder, read_serve(folder, name).model_copy(update={"labels": request.labels}))

    if path.is_dir() and not onnx_files(path) and (program := paddle_graph(path)):
        paddle.convert(program, folder / "model.onnx")
    else:
        files.copy(find_onnx(path, deploy) if path.is_dir() else path, folder / "model.onnx")


def _belongs(onnx: Path) -> bool:
    """Whether the deploy.yaml beside a file is that file's."""
    try:
        return find_onnx(onnx.parent, read_deploy(onnx.parent, "")) == onnx
    except ModelError:
        return False
