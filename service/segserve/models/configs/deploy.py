"""deploy.yaml in every dialect that PaddleSeg and PaddleX write."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from segserve.errors import ModelError, explain, quoted, suggest
from segserve.geometry import Size, parse_size
from segserve.imaging.preprocess.transforms import (
    TRANSFORMS,
    LoadImages,
    Normalize,
    ScalePadding,
    Transform,
)
from segserve.models.configs.yaml_file import write_yaml


@dataclass(frozen=True)
class Deploy:
    """The parts of deploy.yaml that serving needs."""

    steps: tuple[Transform, ...]
    model: str = ""
    input_size: Size | None = None
    """This is only a size to try first, since the graph says what is fixed."""
    assumed: bool = False
    """Whether the file lists no transforms, so that the default stands in."""

    @property
    def matting(self) -> bool:
        return any(isinstance(step, LoadImages) for step in self.steps)


def parse_deploy(content: Any) -> Deploy:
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
    steps = (
        (Normalize(),) if listed is None else tuple(map(_step, listed, range(1, len(listed) + 1)))
    )
    kinds = [type(step) for step in steps]
    if Normalize in kinds and ScalePadding in kinds[kinds.index(Normalize) :]:
        raise ModelError("ScalePadding truncates to bytes, so it must come before Normalize")
    return Deploy(steps, str(section.get("model") or ""), _input_size(section), listed is None)


def write_deploy(folder: Path, steps: Iterable[Transform], facts: dict[str, Any]) -> None:
    # Defaults stay unwritten, since PaddleX has other ones.
    transforms = [
        {"type": type(s).__name__, **s.model_dump(mode="json", exclude_unset=True)} for s in steps
    ]
    write_yaml(
        folder / "deploy.yaml",
        {"Deploy": {"model": "model.onnx", **facts, "transforms": transforms}},
    )


def _step(entry: Any, number: int) -> Transform:
    if not isinstance(entry, dict) or "type" not in entry:
        raise ModelError(
            f"transform {number} is {'empty' if not entry else quoted(entry)} and has no type; list "
            'the transforms of the training config\'s val_dataset, such as "- type: Normalize"'
        )
    name, arguments = str(entry["type"]), {k: v for k, v in entry.items() if k != "type"}
    if name not in TRANSFORMS:
        raise ModelError(
            f"unknown transform {quoted(name)} in step {number}; {suggest(name, TRANSFORMS)}"
        )
    try:
        return TRANSFORMS[name].model_validate(arguments)
    except ValidationError as error:
        problem = explain(error, TRANSFORMS[name].model_fields, "argument")
        raise ModelError(f"{name} in step {number}: {problem}") from None


def _input_size(section: dict[str, Any]) -> Size | None:
    try:
        _, _, height, width = section["input_shape"]
        return parse_size([width, height])
    except (KeyError, TypeError, ValueError):
        return None
