"""deploy.yaml in every dialect that PaddleSeg and PaddleX 3 write, and in our own."""

from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from segserve.configs.config import Config, Postprocess, Scores, Section, validated, validated_step
from segserve.configs.names import tidied
from segserve.configs.yaml_file import read_yaml, write_yaml
from segserve.errors import ModelError, quoted, suggest
from segserve.geometry import Size, parse_size
from segserve.imaging.preprocess.transforms import (
    TRANSFORMS,
    AddMultiLabelAuxiliaryCategory,
    LoadImages,
    Normalize,
    Resizing,
    ScalePadding,
    Standardize,
    Transform,
)

FILES = ("deploy.yaml", "deploy.yml", "inference.yml", "inference.yaml")


class _Additions(Section):
    """The top-level section `Segserve`, for what PaddleSeg has no words for."""

    postprocess: Postprocess = Postprocess()
    notes: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    channel_order: Literal["bgr"] | None = None
    scores: Scores | None = None

    @field_validator("postprocess", mode="before")
    @classmethod
    def _without_same_size(cls, value: object) -> object:
        """Stored folders hold this key, which asks for padding that every model gets."""
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if key != "same_size"}
        return value


def read(path: Path) -> Config:
    return parse_deploy(read_yaml(path), tidied(path.name))


def parse_deploy(content: Any, source: str = FILES[0]) -> Config:
    if isinstance(content, dict) and "DEPLOY" in content:
        raise ModelError(
            "is the legacy DEPLOY format of PaddleSeg 0.x; export the model with PaddleSeg 2.3 or "
            "later, or give its ONNX file to segserve add with --size, --mean and --std"
        )
    section = content.get("Deploy") if isinstance(content, dict) else None
    if not isinstance(section, dict):
        raise ModelError(
            "has no Deploy section, so it is not a model's config; use the deploy.yaml that "
            "PaddleSeg's export wrote beside the model"
        )
    if "transforms" not in section:
        for key in section:
            if suggest(key, ["transforms"]).endswith("?"):
                raise ModelError(f'unknown key {quoted(key)}; did you mean "transforms"?')
    listed = section.get("transforms")
    if not isinstance(listed, list | None):
        raise ModelError("transforms must be a list, each item with a type")
    steps: tuple[Transform, ...] = (Normalize(),)
    if listed is not None:
        steps = tuple(_step(entry, number) for number, entry in enumerate(listed, 1))
    _check_order(steps)
    ours = validated(_Additions, content.get("Segserve") or {}, "Segserve")
    return Config(
        source,
        steps,
        ours.postprocess,
        labels=ours.labels,
        bgr=bool(ours.channel_order)
        or any(isinstance(s, LoadImages) and not s.to_rgb for s in steps),
        scores=ours.scores or _scores(steps),
        notes=ours.notes,
        onnx=str(section.get("model") or ""),
        input_size=_input_size(section),
        assumed=listed is None,
    )


def write_deploy(folder: Path, config: Config, facts: dict[str, Any]) -> None:
    """Write all that the exporter said. None of it goes to serve.yaml, which `add --force` keeps."""
    # Defaults stay unwritten, since PaddleX has other ones.
    transforms = [
        {
            "type": type(s).__name__,
            **s.model_dump(mode="json", exclude_unset=True, exclude_none=True),
        }
        for s in config.steps
    ]
    content = {"Deploy": {**facts, "transforms": transforms}}
    additions = _Additions(
        postprocess=config.postprocess,
        notes=config.notes,
        labels=config.labels,
        channel_order="bgr" if config.bgr else None,
        scores=config.scores,
    )
    ours = additions.model_dump(mode="json", exclude_defaults=True)
    if ours:
        content["Segserve"] = ours
    write_yaml(folder / FILES[0], content)


def _step(entry: Any, number: int) -> Transform:
    if not isinstance(entry, dict) or "type" not in entry:
        raise ModelError(
            f"transform {number} is {'empty' if not entry else quoted(entry)} and has no type; list "
            'the transforms of the training config\'s val_dataset, such as "- type: Normalize"'
        )
    arguments = {key: value for key, value in entry.items() if key != "type"}
    return validated_step(TRANSFORMS, str(entry["type"]), arguments, number)


def _check_order(steps: tuple[Transform, ...]) -> None:
    normalized = False
    for step in steps:
        on_bytes = isinstance(step, ScalePadding) or (
            isinstance(step, Resizing) and step.takes_bytes
        )
        if normalized and on_bytes:
            name = type(step).__name__
            raise ModelError(f"{name} truncates to bytes, so it must come before Normalize")
        if isinstance(step, Normalize):
            normalized = True
    if Standardize in map(type, steps) and (normalized or Standardize in map(type, steps[:-1])):
        raise ModelError("Standardize takes the place of Normalize; list it once, and last")


def _scores(steps: tuple[Transform, ...]) -> Scores | None:
    if any(isinstance(step, AddMultiLabelAuxiliaryCategory) for step in steps):
        return "multilabel"
    return "probabilities" if any(isinstance(step, LoadImages) for step in steps) else None


def _input_size(section: dict[str, Any]) -> Size | None:
    try:
        _, _, height, width = section["input_shape"]
        return parse_size([width, height])
    except (KeyError, TypeError, ValueError):
        return None
