"""A request to predict, turned into the runs of the model that each of its tasks needs."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from segserve.api.label_studio.project import Control, Project, read_project
from segserve.errors import BadOption, Malformed, quoted, suggest
from segserve.geometry import Size
from segserve.models.model import Model
from segserve.options import Options
from segserve.system.limits import MB

_VARIABLE = re.compile(r"\$([\w.\[\]]+)")
_UNNAMED = "$undefined$"  # The key of a file that was uploaded before the project had its XML.


# These shapes leave out a task's annotations and predictions, which can hold millions of numbers.
class _Task(msgspec.Struct):
    data: dict[str, msgspec.Raw]
    id: int = 0


class _Value(msgspec.Struct):
    """Coordinates are per cent of the image's sides."""

    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0
    rotation: float = 0
    keypointlabels: list[str] = []
    rectanglelabels: list[str] = []
    labels: list[str] = []


class _Region(msgspec.Struct):
    type: str = ""
    id: str | int | None = None
    to_name: str | None = None
    item_index: int | None = None
    is_positive: bool | None = None
    value: _Value = msgspec.field(default_factory=_Value)

    @property
    def is_negative(self) -> bool:
        """A point that was restored from a draft has no is_positive."""
        return self.is_positive is False and self.type.startswith("keypoint")


class _Context(msgspec.Struct):
    result: list[_Region] | None = None


class _Params(msgspec.Struct):
    context: _Context | None = None


class _Body(msgspec.Struct):
    tasks: list[_Task]
    label_config: str
    params: _Params | None = None


@dataclass(frozen=True)
class Run:
    """One run of the model, on one of a task's images."""

    control: Control
    address: str
    item_index: int | None
    """The image's place in a list of images."""
    labels: Mapping[int, str | None]
    """The label of each class id to draw. It is None for a control that has no labels."""
    prompts: list[_Region] = field(default_factory=list)

    def options(self, size: Size) -> Options:
        """The options for the image, whose upright size this is."""
        options = self.control.options
        if self.prompts:
            return _with_prompts(options, self.prompts, size)
        if options.classes:
            return options
        return options.model_copy(update={"classes": tuple(map(str, sorted(self.labels)))})


@dataclass(frozen=True)
class Task:
    """A task's runs, or else why it can have none."""

    id: int
    runs: list[Run]
    refusal: str | None = None


def parsed_bytes(body: bytes) -> int:
    """The memory that `read_tasks` may need, the body included."""
    return 2 * len(body) + 200 * body.count(b":") + 30 * body.count(b'"')


def read_tasks(body: bytes, model: Model) -> list[Task]:
    try:
        given = msgspec.json.decode(body, type=_Body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Malformed(f"the body is not Label Studio's request to predict: {error}") from None
    project = read_project(given.label_config, model)
    context = given.params.context if given.params else None
    drawn = context.result if context and model.predictor.task == "prompted" else None
    tasks = []
    for task in given.tasks:
        try:
            runs = _prompted(task, drawn, project, model) if drawn else _pre_labels(task, project)
            tasks.append(Task(task.id, runs))
        except BadOption as error:
            tasks.append(Task(task.id, [], str(error)))
    return tasks


def _pre_labels(task: _Task, project: Project) -> list[Run]:
    return [
        Run(control, address, index if control.is_list else None, labels)
        for control, labels in project.pre_labels
        for index, address in enumerate(_addresses(task, control))
    ]


def _prompted(task: _Task, drawn: list[_Region], project: Project, model: Model) -> list[Run]:
    """One run for each label that was clicked on each image."""
    # A <KeyPoint> or a <Rectangle> has its label in another result, with the same id.
    beside = {region.id: region.value.labels for region in drawn if region.type == "labels"}
    groups: dict[tuple[str | None, int, str | None], list[_Region]] = {}
    for region in drawn:
        if region.type.removesuffix("labels") in ("keypoint", "rectangle"):
            value = region.value
            names = value.keypointlabels or value.rectanglelabels or value.labels
            name = next(iter(names or beside.get(region.id, [])), None)
            groups.setdefault((region.to_name, region.item_index or 0, name), []).append(region)

    # Negative clicks whose label has no object of its own count for every object on their image.
    strays = {key: own for key, own in groups.items() if all(r.is_negative for r in own)}
    runs = []
    for (image, index, name), own in groups.items():
        if (image, index, name) in strays:
            continue
        others = [r for key, group in strays.items() if key[:2] == (image, index) for r in group]
        control, label = _control_for(project, image, name)
        addresses = _addresses(task, control)
        if index not in range(len(addresses)):
            raise BadOption(f"the click is on image {index}, but the task has {len(addresses)}")
        item_index = index if control.is_list else None
        labels = {model.classes[-1].id: label}
        runs.append(Run(control, addresses[index], item_index, labels, own + others))
    return runs


def _control_for(
    project: Project, image: str | None, name: str | None
) -> tuple[Control, str | None]:
    """The first control on the image that can hold a click's label, and its own word for that."""
    controls = [control for control in project.controls if image in (None, control.image_name)]
    if not controls:
        raise BadOption(f"the image {quoted(image)} has no <BrushLabels> or <PolygonLabels>")
    for control in controls:
        label = control.label_for(name)
        if label is not None:
            return control, label
    for control in controls:
        if not control.labels:  # It has none at all, or takes them from the task's data.
            return control, name if control.labels_name else None
    if name is None:
        raise BadOption("the click has no label for its mask to take; choose a label first")
    known = [label.value for control in controls for label in control.labels]
    raise BadOption(
        f"the click's label {quoted(name)} matches no label of the brush or the polygon; add it "
        f"there, or {suggest(name, known)}"
    )


def _addresses(task: _Task, control: Control) -> list[str]:
    template = control.image_value.strip()
    if _VARIABLE.fullmatch(template):
        found = _look_up(task, template[1:])
    else:
        found = _VARIABLE.sub(lambda match: str(_look_up(task, match[1])), template)
    addresses = found if control.is_list and isinstance(found, list) else [found]
    if not all(isinstance(address, str) and address for address in addresses):
        raise BadOption(f"{quoted(template)} is not an image's address in the task's data")
    return addresses


def _look_up(task: _Task, path: str) -> Any:
    """The value at a path such as image, photos[0] or files.front."""
    key, *steps = [path] if path in task.data else re.split(r"[.\[\]]+", path.rstrip("]"))
    raw = task.data.get(key) or task.data.get(_UNNAMED)
    if raw and len(raw) > MB:
        raise BadOption(f"{quoted(key)} in the task's data is over 1 MB; give an image's address")
    try:
        value = msgspec.json.decode(raw or b"")
        for step in steps:
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError, RecursionError, msgspec.DecodeError):
        raise BadOption(
            f"the task's data has no {quoted(path)}, which the <Image> names; correct the XML or "
            "the task"
        ) from None
    return value


def _with_prompts(options: Options, regions: list[_Region], size: Size) -> Options:
    points = []
    negative_points = []
    boxes = []
    for region in regions:
        value = region.value
        # A click on the image's very edge can come as a little less than 0 or more than 100.
        x = min(max(value.x, 0), 100) * size.width / 100
        y = min(max(value.y, 0), 100) * size.height / 100
        if region.type.startswith("rectangle"):
            boxes.append(_bounds(value, size))
        elif region.is_negative:
            negative_points.append((x, y))
        else:
            points.append((x, y))
    given = {"points": points, "negative_points": negative_points, "boxes": boxes}
    prompts = Options.read((name, rows) for name, rows in given.items() if rows)
    unset = {"grid": None, "min_stability": None, "iou": None}  # These are only for pre-labels.
    return options.model_copy(update=unset | {name: getattr(prompts, name) for name in given})


def _bounds(value: _Value, size: Size) -> tuple[float, float, float, float]:
    """The upright box round a rectangle, which Label Studio turns about its first corner."""
    width = value.width * size.width / 100
    height = value.height * size.height / 100
    cos = math.cos(math.radians(value.rotation))
    sin = math.sin(math.radians(value.rotation))
    corners = [(0, 0), (width, 0), (0, height), (width, height)]
    xs = [value.x * size.width / 100 + x * cos - y * sin for x, y in corners]
    ys = [value.y * size.height / 100 + x * sin + y * cos for x, y in corners]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
