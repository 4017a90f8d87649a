"""What an exporter's files say of a model, in terms that name no exporter."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from segserve.errors import ModelError, explain, quoted, suggest
from segserve.geometry import Size
from segserve.imaging.preprocess.transforms import Normalize, Side, Transform
from segserve.runtime.graph.probe import Scores

S = TypeVar("S", bound=BaseModel)
IMAGENET = Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
INSTANCES = (
    "the only instance models that are served are those of Ultralytics, torchvision's "
    "Mask R-CNN, MaskFormer, Mask2Former and RF-DETR"
)


class Section(BaseModel):
    """A part of a config file. A key that it does not list is refused, never skipped."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class MaskQueries(Section):
    """The graph gives a class and a mask for each query, and a class's score is their weighted sum."""

    size: Side | None = None
    """The square to which the masks are resized first."""


class Postprocess(Section):
    """How a framework gets from the network's output to the photo, where it differs from PaddleSeg."""

    single_resize: bool = False
    """Whether scores go straight to the photo's size, not by way of the network's input size."""
    align_corners: bool = False
    threshold: float | None = Field(None, gt=0, lt=1)
    """The probability that a one-channel model's foreground must pass, if its graph may compare."""
    min_max: bool = False
    """Whether each image's least and greatest probability become 0 and 1."""
    mask_queries: MaskQueries | None = None
    family: Literal["yolo_anchors", "yolo_rows", "mask_rcnn", "rf_detr", "sam"] | None = None
    """How the outputs are read, for a model that finds instances or takes prompts."""
    most_instances: int | None = Field(None, ge=1)
    least_output: float | None = Field(None, gt=0)
    """Where no channel of the graph's own output reaches this, the class is 0."""
    median: int | None = Field(None, ge=3, le=255)
    """The side of a median filter on the class ids, in the network's pixels."""


@dataclass(frozen=True)
class Config:
    """What a reader makes of an exporter's files. deploy.yaml and serve.yaml can spell all of it."""

    source: str
    """The file that it came from."""
    steps: tuple[Transform, ...]
    postprocess: Postprocess = field(default_factory=Postprocess)
    labels: tuple[str, ...] = ()
    bgr: bool = False
    scores: Scores | None = None
    notes: tuple[str, ...] = ()
    onnx: str = ""
    """The graph's file name, for a folder that has several."""
    input_size: Size | None = None
    """This is only a size to try first, since the graph says what is fixed."""
    assumed: bool = False
    """Whether the file lists no transforms, so that a default stands in while the graph is loaded."""
    serve: Mapping[str, Any] = field(default_factory=dict)
    """Keys of serve.yaml that the exporter has values for, such as a tile."""


def validated(shape: type[S], content: Any, place: str = "", noun: str = "key") -> S:
    if not isinstance(content, dict):
        raise ModelError(f"{place or 'it'} must hold keys and values")
    try:
        return shape.model_validate(content)
    except ValidationError as error:
        raise ModelError(
            f"{place}{place and ': '}{explain(error, shape.model_fields, noun)}"
        ) from None


def validated_step(known: Mapping[str, type[S]], name: str, arguments: Any, number: int) -> S:
    if name not in known:
        raise ModelError(
            f"unknown transform {quoted(name)} in step {number}; {suggest(name, known)}"
        )
    return validated(known[name], arguments, f"{name} in step {number}", "argument")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # This parser takes a BOM and Python's Infinity.
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read the JSON of {path.name} ({error}); copy it again") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path.name} must hold a JSON object")
    return content


def names_by_id(names: Any) -> tuple[str, ...]:
    """Class names from a list, or from a mapping of every id from 0."""
    try:
        return tuple(map(str, listed_by_id(names)))
    except (ValueError, TypeError):
        raise ModelError("the class names are no list, nor a mapping of every id from 0") from None


def listed_by_id(items: Any) -> Any:
    """A mapping of every id from 0 as a list. Anything but a mapping is returned as it is."""
    if not isinstance(items, dict):
        return items
    by_id = {str(key): item for key, item in items.items()}
    if set(by_id) != set(map(str, range(len(items)))):
        raise ValueError("give a list, or a mapping of every id from 0")
    return [by_id[str(index)] for index in range(len(items))]


def in_pixel_units(mean: Sequence[float], std: Sequence[float]) -> Normalize:
    """The Normalize that computes (pixel - mean) / std."""
    scaled = {"mean": [value / 255 for value in mean], "std": [value / 255 for value in std]}
    return validated(Normalize, scaled)
