"""What an exporter's files say of a model, in terms that name no exporter."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from segserve.errors import ModelError, explain, quoted, suggest
from segserve.geometry import Size
from segserve.imaging.preprocess.transforms import Normalize, Transform

Scores = Literal["logits", "probabilities", "multilabel", "weights"]
"""What the values of a semantic graph are."""
S = TypeVar("S", bound=BaseModel)
IMAGENET = Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class UnservedInstances(ModelError):
    """The config is of an unknown instance model. Whoever catches this adds which are served."""


class Section(BaseModel):
    """A part of a config file. A key that it does not list is refused, never skipped."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Postprocess(Section, extra="allow"):
    """How a framework gets from the network's output to the photo, where it differs from PaddleSeg.

    Any key that is not listed here belongs to a family, and is checked when a folder is read.
    """

    single_resize: bool = False
    """Whether scores go straight to the photo's size, not by way of the network's input size."""
    align_corners: bool = False
    threshold: float | None = Field(None, gt=0, lt=1)
    """The probability that a one-channel model's foreground must pass, if its graph may compare."""
    min_max: bool = False
    """Whether each image's least and greatest probability become 0 and 1."""
    family: str | None = None
    """The name of the code that reads the outputs, for a model that finds instances or takes prompts."""
    least_output: float | None = Field(None, gt=0)
    """Where no channel of the graph's own output reaches this, the class is 0."""
    median: int | None = Field(None, ge=3, le=255)
    """The side of a median filter on the class ids, in the network's pixels."""

    def with_keys(self, **keys: Any) -> "Postprocess":
        return Postprocess(**(self.model_dump() | keys))

    def family_keys(self, shape: type[S]) -> S:
        """The keys that a family lists in `shape`, checked against it."""
        given = self.model_dump(include=set(shape.model_fields), exclude_none=True)
        return validated(shape, given, "postprocess")

    def without_family(self) -> "Postprocess":
        """The same steps, for a graph that has been edited to give plain scores."""
        own = set(Postprocess.model_fields) - {"family"}
        return Postprocess(**self.model_dump(include=own))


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
    processor: str | None = None
    """The name of Hugging Face's image processor, by which a family may recognise its models."""
    task_doubt: str | None = None
    """Set where one graph serves several tasks. It asks for the task to be put in serve.yaml."""

    @property
    def serves_several_tasks(self) -> bool:
        return self.task_doubt is not None


def validated(shape: type[S], content: Any, place: str = "", noun: str = "key") -> S:
    if not isinstance(content, dict):
        raise ModelError(f"{place or 'it'} must hold keys and values")
    try:
        return shape.model_validate(content)
    except ValidationError as error:
        cause = explain(error, shape.model_fields, noun)
        raise ModelError(f"{place}: {cause}" if place else cause) from None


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
