"""A model folder's files, as one typed spec."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from segserve.errors import BadOption, ModelError, explain, quoted, suggest
from segserve.imaging.preprocess.transforms import AddMultiLabelAuxiliaryCategory, LoadImages, Sides
from segserve.imaging.tiling import Tiling
from segserve.models.configs.deploy import Deploy, parse_deploy
from segserve.models.configs.yaml_file import read_yaml, write_yaml
from segserve.runtime.graph.analysis import Scores
from segserve.runtime.providers import PROVIDERS

DEPLOY_FILES = ("deploy.yaml", "deploy.yml", "inference.yml", "inference.yaml")
SERVE_FILES = ("serve.yaml", "serve.yml")
Byte = Annotated[int, Field(ge=0, le=255)]


class Serve(BaseModel):
    """serve.yaml: what the exporter does not record."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    labels: tuple[str, ...] = ()
    colors: tuple[tuple[Byte, Byte, Byte], ...] = ()
    channel_order: Literal["rgb", "bgr"] | None = None
    graph_output: str | None = None
    scores: Scores | None = None
    tile: Sides | None = None
    stride: Sides | None = None
    provider_options: dict[str, dict[str, bool | int | str]] = {}
    description: str | None = None
    license: str | None = None

    @field_validator("channel_order", "scores", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_validator("labels", "colors", mode="before")
    @classmethod
    def _by_id(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        by_id = {str(key): item for key, item in value.items()}
        if set(by_id) != set(map(str, range(len(value)))):
            raise ValueError("give a list, or a mapping of every id from 0")
        return [by_id[str(index)] for index in range(len(value))]

    @field_validator("provider_options")
    @classmethod
    def _known_providers(cls, value: dict[str, Any]) -> dict[str, Any]:
        names = {n.lower(): p.name for p in PROVIDERS.values() for n in (p.name, p.ort_name)}
        for name in value:
            if name.lower() not in names:
                raise ValueError(f"unknown provider {quoted(name)}; {suggest(name, PROVIDERS)}")
        return {names[name.lower()]: options for name, options in value.items()}

    @model_validator(mode="after")
    def _usable_tiles(self) -> "Serve":
        if self.stride and not self.tile:
            raise ValueError("stride needs a tile at least as large, or pixels would be skipped")
        if self.tile:
            try:
                Tiling.checked(self.tile, self.stride)
            except BadOption as error:
                raise ValueError(str(error)) from None
        return self


@dataclass(frozen=True)
class Manifest:
    """What a model folder says: its ONNX file and its configs."""

    onnx: Path
    deploy: Deploy
    serve: Serve

    @property
    def bgr(self) -> bool:
        if self.serve.channel_order:
            return self.serve.channel_order == "bgr"
        return any(isinstance(step, LoadImages) and not step.to_rgb for step in self.deploy.steps)

    @property
    def scores(self) -> Scores | None:
        if any(isinstance(step, AddMultiLabelAuxiliaryCategory) for step in self.deploy.steps):
            return self.serve.scores or "multilabel"
        return self.serve.scores or ("probabilities" if self.deploy.matting else None)


@contextmanager
def about(place: str) -> Iterator[None]:
    """Put the file or folder in front of an error's message."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None


def first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def onnx_files(folder: Path) -> list[Path]:
    found = (p for p in folder.iterdir() if p.suffix.lower() == ".onnx" and p.is_file())
    return sorted(path for path in found if not path.name.startswith("."))


def paddle_graph(folder: Path) -> Path | None:
    """The graph of a Paddle export: a .pdmodel, or Paddle 3's .json, beside its weights."""
    weights = sorted(p for p in folder.glob("*.pdiparams") if not p.name.startswith("."))
    return first_file(folder, tuple(p.stem + end for p in weights for end in (".pdmodel", ".json")))


def read_manifest(folder: Path, name: str) -> Manifest:
    deploy, serve = read_deploy(folder, name), read_serve(folder, name)
    with about(name):
        return Manifest(find_onnx(folder, deploy), deploy, serve)


def read_deploy(folder: Path, name: str) -> Deploy:
    path = first_file(folder, DEPLOY_FILES)
    if not path:
        for inner in (p for p in sorted(folder.iterdir()) if first_file(p, DEPLOY_FILES)):
            raise ModelError(
                f"{name}: the model is one folder too deep; move the files of {inner.name} up"
            )
        raise ModelError(
            f"{name}: there is no deploy.yaml or inference.yml; copy the one from the export, or "
            "write one with segserve add MODEL.onnx --size WxH --mean ... --std ..."
        )
    with about(f"{name}/{path.name}"):
        return parse_deploy(read_yaml(path))


def read_serve(folder: Path, name: str) -> Serve:
    if not (path := first_file(folder, SERVE_FILES)):
        return Serve()
    with about(f"{name}/{path.name}"):
        return parse_serve(read_yaml(path, words="labels"))


def write_serve(folder: Path, serve: Serve) -> None:
    if content := serve.model_dump(mode="json", exclude_defaults=True):
        write_yaml(first_file(folder, SERVE_FILES) or folder / SERVE_FILES[0], content)


def parse_serve(content: Any) -> Serve:
    if not isinstance(content, dict | None):
        raise ModelError('must hold keys and values, such as "labels: [background, road]"')
    given = {
        k: v for k, v in (content or {}).items() if v is not None or k not in Serve.model_fields
    }
    try:
        return Serve.model_validate(given)
    except ValidationError as error:
        raise ModelError(explain(error, Serve.model_fields)) from None


def find_onnx(folder: Path, deploy: Deploy) -> Path:
    files = onnx_files(folder)
    named = PureWindowsPath(deploy.model).name  # A Windows path splits at either slash.
    if found := [path for path in files if path.name == named or len(files) == 1]:
        return found[0]
    if files:
        raise ModelError(
            f"there are several .onnx files ({', '.join(path.name for path in files)}); "
            "name one under model: in deploy.yaml"
        )
    if paddle_graph(folder) or any(folder.glob("*.pdmodel")):
        raise ModelError(
            "there are only Paddle files and no .onnx; convert them with paddle2onnx, "
            "which segserve add FOLDER does"
        )
    raise ModelError("there is no .onnx file; copy the converted model beside deploy.yaml")
