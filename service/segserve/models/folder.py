"""Reading a model folder: which graphs it has, which config, and which family they are of."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from segserve.configs import (
    deepness,
    deploy,
    huggingface,
    mmdeploy,
    paddlex,
    presets,
    serve,
    ultralytics,
)
from segserve.configs.config import Config, Postprocess, UnservedInstances
from segserve.configs.manifest import Manifest, about, read_serve, reading_config
from segserve.configs.names import first_file, near_miss, tidied
from segserve.errors import ModelError
from segserve.predictors.instances import families
from segserve.predictors.prompted import sam
from segserve.predictors.recurrent import load as recurrent
from segserve.runtime.graph import files

COMPANIONS = {
    **dict.fromkeys(huggingface.FILES, huggingface.NAMES_FILE),
    mmdeploy.FILE: mmdeploy.VERSION_FILE,
}
"""The second file that a config's reader looks at."""

# The first of these files that a folder has is its config. After them comes the graph's metadata.
READERS: dict[str, Callable[[Path], Config]] = {
    **dict.fromkeys(deploy.FILES, deploy.read),
    **dict.fromkeys(huggingface.FILES, huggingface.read),
    mmdeploy.FILE: mmdeploy.read,
    paddlex.FILE: paddlex.read,
}
CONFIG_NAMES = {*READERS, *COMPANIONS.values()}
SAM_FILES = ("vision_encoder.onnx", "prompt_encoder_mask_decoder.onnx")
SAM_WITHOUT_CONFIG = Config("the encoder's graph", (), Postprocess(family=sam.FAMILY))


def config_file(folder: Path) -> Path | None:
    path = first_file(folder, READERS)
    if path and huggingface.holds_no_settings(path):
        return first_file(folder, (name for name in READERS if name != tidied(path.name)))
    return path


def onnx_files(folder: Path) -> list[Path]:
    # Triton keeps a graph that has external weights in a folder of the graph's name.
    candidates = [*folder.iterdir(), folder / "model.onnx" / "model.onnx"]
    found = (p for p in candidates if p.suffix.lower() == ".onnx" and p.is_file())
    return sorted(path for path in found if not path.name.startswith("."))


def _graphs_in(folder: Path) -> list[Path]:
    """The folder's own graphs, or else those in onnx/, where the hub's repositories keep theirs."""
    found = onnx_files(folder)
    if not found and (folder / "onnx").is_dir():
        return onnx_files(folder / "onnx")
    return found


def has_graph(folder: Path) -> bool:
    return bool(onnx_files(folder) or any(folder.glob("onnx/*.onnx")))


def paddle_graph(folder: Path) -> Path | None:
    """The graph of a Paddle export: a .pdmodel, or Paddle 3's .json, beside its weights."""
    weights = sorted(p for p in folder.glob("*.pdiparams") if not p.name.startswith("."))
    return first_file(folder, tuple(p.stem + end for p in weights for end in (".pdmodel", ".json")))


def read_manifest(folder: Path, name: str, shared: Path | None = None) -> Manifest:
    """`shared` is a folder whose config, and whose serve.yaml, stand in for any that `folder` lacks."""
    home = shared if shared and not config_file(folder) and config_file(shared) else folder
    config = read_config(folder, name)
    if home != folder:
        _refuse_lone_companion(folder, home, name)
    settings = read_serve(serve_folder(folder, shared), name)
    with about(name):
        pair = find_encoder_and_decoder(folder, config or read_config(home, name))
    if pair:
        onnx, decoder = pair
        config = config or read_config(home, name) or SAM_WITHOUT_CONFIG
        config = as_prompted(config, settings.preset)
    else:
        onnx, config = _graph_and_config(folder, name, home, config)
        decoder = None
        settings = settings.over(config.serve)
        with suppress(ModelError):  # The load says more exactly what is wrong with a damaged graph.
            settings = settings.over(ultralytics.serve_defaults(files.metadata(onnx)))
    doubt = misnamed(folder, config.source)
    if shared and not doubt:
        doubt = misnamed(shared, None if config_file(folder) else config.source)
    return Manifest(onnx, config, settings, config_files(home, config), decoder, doubt)


def _graph_and_config(
    folder: Path, name: str, home: Path, config: Config | None
) -> tuple[Path, Config]:
    """`config` is the folder's own, and `home` the folder whose config stands in for it."""
    if not config and not onnx_files(folder):
        inner = [path.name for path in sorted(folder.iterdir()) if config_file(path)]
        if inner:
            raise ModelError(
                f"{name}: the model is one folder too deep; move the files of {inner[0]} up"
            )
    if config or home != folder or len(onnx_files(folder)) == 1:
        with about(name):
            onnx = find_onnx(folder, config.onnx if config else "")
        config = config or read_metadata(onnx, name) or read_config(home, name)
        if config:
            return onnx, config
    unread = [p.name for p in sorted(folder.iterdir()) if tidied(p.name) == "model.yaml"]
    cause = misnamed(folder, "") or (
        "there is no deploy.yaml, nor a config of Hugging Face, MMDeploy or PaddleX; copy the one "
        "from the export, or write one with segserve add MODEL.onnx --preset NAME"
        + (f". If {unread[0]} is PaddleX's, rename it to {paddlex.FILE}" if unread else "")
    )
    raise ModelError(f"{name}: {cause}")


def misnamed(folder: Path, source: str | None) -> str | None:
    """A near miss for serve.yaml, for the config in use (`source`), or for one that would outrank it."""
    configs = [serve.FILES[0]]
    if source is not None:
        ranked = list(READERS)
        configs += ranked[: ranked.index(source) + 1] if source in ranked else ranked
        if source in COMPANIONS:
            configs.append(COMPANIONS[source])
    for config in configs:
        doubt = near_miss(folder, config)
        if doubt:
            return doubt
    beside_graphs = first_file(folder / "onnx", serve.FILES)
    if beside_graphs and not first_file(folder, serve.FILES):
        return f"onnx/{beside_graphs.name} is not read there; move it up one folder, or remove it"
    return None


def as_prompted(config: Config, preset: str | None) -> Config:
    """The config of an encoder and a decoder. serve.yaml's preset overrides the exporter's steps."""
    if preset:
        source = f"the preset {preset}"
        return replace(SAM_WITHOUT_CONFIG, source=source, steps=presets.prompted_steps(preset))
    return replace(config, postprocess=config.postprocess.model_copy(update={"family": sam.FAMILY}))


def _refuse_lone_companion(folder: Path, home: Path, name: str) -> None:
    for config, companion in COMPANIONS.items():
        if first_file(home, [config]) and first_file(folder, [companion]):
            raise ModelError(
                f"{name}: version {folder.name} has its own {companion}, which is read only beside "
                f"a {config}; copy that file into it too"
            )


def serve_folder(folder: Path, shared: Path | None) -> Path:
    """The folder whose serve.yaml applies to this version."""
    return shared if shared and not first_file(folder, serve.FILES) else folder


def config_files(folder: Path, config: Config | None) -> tuple[Path, ...]:
    """The exporter's files that gave this config."""
    names = (config.source, COMPANIONS.get(config.source, "")) if config else ()
    found = (first_file(folder, [name]) for name in names if name in CONFIG_NAMES)
    return tuple(filter(None, found))


def read_config(folder: Path, name: str) -> Config | None:
    path = config_file(folder)
    if not path:
        return None
    with reading_config(f"{name}/{path.name}"):
        try:
            config = READERS[tidied(path.name)](path)
        except UnservedInstances as error:
            raise ModelError(f"{error} {families.served()}") from None
        if config.processor in sam.PROCESSORS:
            config = as_prompted(config, None)
        return families.complete(config, other_names=(sam.FAMILY,))


def read_metadata(onnx: Path, name: str) -> Config | None:
    """The config that an exporter wrote into the ONNX file itself, or that its graph implies."""
    with about(name):
        metadata = files.metadata(onnx)
    source = f"{onnx.name} metadata"
    with reading_config(f"{name}/{source}"):
        config = families.read_metadata(metadata, source)
        if config:
            return config
        if ultralytics.wrote(metadata):
            return ultralytics.read(metadata, source)
        if deepness.wrote(metadata):
            return deepness.read(metadata, source)
    with about(name):
        if sam.is_decoder(onnx):
            raise ModelError(
                f"{onnx.name} is SAM's decoder; put its encoder in the same folder, and use that"
            )
        return recurrent.recognise_graph(onnx) or families.recognise_graph(onnx)


def find_encoder_and_decoder(folder: Path, config: Config | None) -> tuple[Path, Path] | None:
    """The graphs of a prompted model, if the folder is one."""
    is_sam = bool(config and config.postprocess.family == sam.FAMILY)
    # A deploy.yaml that a person wrote lists transforms, and may not say what they are for.
    may_be_sam = not config or (config.source in deploy.FILES and not config.postprocess.family)
    if not (is_sam or may_be_sam):
        return None
    found = _graphs_in(folder)
    if set(SAM_FILES) <= {path.name for path in found}:
        found = [path for path in found if path.name in SAM_FILES]
    if config and not is_sam and (len(found) != 2 or "model.onnx" in (p.name for p in found)):
        return None
    decoders = [path for path in found if len(found) > 1 and sam.is_decoder(path)]
    if len(found) == 2 and len(decoders) == 1:
        return next(path for path in found if path not in decoders), decoders[0]
    if is_sam or decoders:
        raise ModelError(
            "a prompted model needs one encoder and one decoder, and the graphs here are: "
            f"{', '.join(path.name for path in found) or 'none'}; keep just those two"
        )
    return None


def find_onnx(folder: Path, name: str) -> Path:
    """The file of that name, else the only one."""
    found = _graphs_in(folder)
    named = PureWindowsPath(name).name  # A Windows path splits at either slash.
    chosen = [path for path in found if path.name == named or len(found) == 1]
    if chosen:
        return chosen[0]
    if found:
        raise ModelError(
            f"there are several .onnx files ({', '.join(path.name for path in found)}); keep one, "
            f"or give segserve add one of them, such as {found[0].relative_to(folder)}"
        )
    if paddle_graph(folder) or any(folder.glob("*.pdmodel")):
        raise ModelError(
            "there are only Paddle files and no .onnx; convert them with paddle2onnx, "
            "which segserve add FOLDER does"
        )
    raise ModelError("there is no .onnx file; copy the converted model beside its config")
