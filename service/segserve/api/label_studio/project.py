"""A project's labelling XML, read for one model: what to draw, on which image, under which labels."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from segserve.errors import BadOption, quoted, suggest
from segserve.imaging.classes import Class, select
from segserve.models.model import Model
from segserve.options import DECIDING, Options
from segserve.system.limits import MB

Shape = Literal["brush", "polygon"]
_SHAPES: dict[str, Shape] = {
    "brushlabels": "brush",
    "brush": "brush",
    "polygonlabels": "polygon",
    "polygon": "polygon",
}
# Regions have the image's own size, and prompts come from the annotator.
_FIXED = {"size", "points", "negative_points", "boxes"}
_HONOURED = {*DECIDING, "classes", "threshold", "simplify"} - _FIXED
_MOST_TAGS = 100
_SIMPLIFY = 1  # A corner at every pixel would leave a polygon that nobody can edit.


@dataclass(frozen=True)
class Label:
    """A <Label>."""

    value: str
    stored: str
    """What a result calls it: its alias, if it has one."""
    predicted_values: str | None


@dataclass(frozen=True)
class Control:
    """A tag that draws brushes or polygons on one <Image>."""

    name: str
    shape: Shape
    labels_name: str | None
    """The tag that holds its labels: itself, or the <Labels> beside a <Brush> or a <Polygon>."""
    labels: list[Label]
    image_name: str
    image_value: str
    """Where a task has the image's address, such as $image."""
    is_list: bool
    """Whether a task has a list of addresses there."""
    options: Options

    def label_for(self, clicked: str | None) -> str | None:
        """Its own label for a click's label. A click with none takes its only label."""
        if clicked is None:
            return self.labels[0].stored if len(self.labels) == 1 else None
        exact = [label for label in self.labels if label.stored == clicked]
        alike = [
            label
            for label in self.labels
            if _plain(clicked) in map(_plain, [label.value, *_words(label.predicted_values)])
        ]
        return next((label.stored for label in [*exact, *alike]), None)


@dataclass(frozen=True)
class Project:
    """What a model can draw in a project."""

    controls: list[Control]
    pre_labels: list[tuple[Control, dict[int, str]]]
    """The controls that get regions with no click, each with its label for each class id."""
    unmatched: list[str]
    """The labels that are none of the model's classes, and so are left to the annotators."""


def model_version(model: Model) -> str:
    """Label Studio predicts a task again if it has no prediction with this name."""
    return f"{model.name}@{model.version}-{model.fingerprint}"


def read_project(xml: str, model: Model) -> Project:
    root = _parse(xml)
    images = {image.get("name"): image for image in root.iter("image")}
    pairs = [
        (tag, images[name])
        for tag in root.iter()
        if tag.tag in _SHAPES and tag.get("model_skip", "").lower() != "true"
        for name in _words(tag.get("toname"))
        if name in images
    ]
    if len(pairs) > _MOST_TAGS:
        raise BadOption(f"the labelling XML has over {_MOST_TAGS} brushes and polygons; use fewer")
    controls = [_control(tag, image, root, model) for tag, image in pairs]
    if not controls:
        raise BadOption(
            "the labelling XML has nothing that can hold a mask; add a <BrushLabels> or "
            "<PolygonLabels> whose toName is the name of an <Image>"
        )
    if model.predictor.task == "prompted":
        gridded = [control for control in controls if control.options.grid]
        return Project(controls, [(c, _label_of_grid(c, model)) for c in gridded], [])
    return _match_labels(controls, model)


def _parse(xml: str) -> Element:
    """Label Studio reads the names of tags and attributes in any case, so these become lower case."""
    if len(xml) > MB or "<!ENTITY" in xml:
        raise BadOption("the labelling XML is over 1 MB, or declares entities; simplify it")
    try:
        root = ElementTree.fromstring(xml.strip())
    except ElementTree.ParseError as error:
        raise BadOption(f"the labelling XML cannot be read ({error}); correct it") from None
    for tag in root.iter():
        tag.tag = tag.tag.lower()
        tag.attrib = {name.lower(): value for name, value in tag.attrib.items()}
    return root


def _control(tag: Element, image: Element, root: Element, model: Model) -> Control:
    name = tag.get("name", "")
    image_name = image.get("name", "")
    if "{{" in image_name:
        raise BadOption("an <Image> in a <Repeater> is not read; use valueList on one <Image>")
    holder: Element | None = tag
    if not tag.tag.endswith("labels"):
        beside = (t for t in root.iter("labels") if image_name in _words(t.get("toname")))
        holder = next(beside, None)
    labels = [] if holder is None else [_label(label) for label in holder.iter("label")]
    return Control(
        name=name,
        shape=_SHAPES[tag.tag],
        labels_name=None if holder is None else holder.get("name"),
        labels=labels,
        image_name=image_name,
        image_value=image.get("valuelist") or image.get("value", ""),
        is_list=bool(image.get("valuelist")),
        options=_options([tag] if holder is None else [holder, tag], _SHAPES[tag.tag], model),
    )


def _label(tag: Element) -> Label:
    value = tag.get("value", "")
    return Label(value, tag.get("alias") or value, tag.get("predicted_values"))


def _options(tags: list[Element], shape: Shape, model: Model) -> Options:
    offered = _HONOURED & model.predictor.options
    if shape == "brush":
        offered -= {"simplify"}
    score = "threshold" if model.predictor.task == "semantic" else "min_score"
    names = {"model_score_threshold": score} | {f"model_{name}": name for name in sorted(offered)}
    given = {key: value for tag in tags for key, value in tag.items() if key.startswith("model_")}
    given.pop("model_skip", None)
    unknown = sorted(given.keys() - names.keys())
    if unknown:
        raise BadOption(
            f"{quoted(unknown[0])} in the labelling XML does not apply to a {shape} from this "
            f"model; use {', '.join(names)}"
        )
    pairs: list[tuple[str, object]] = [(names[key], value) for key, value in given.items()]
    if shape == "polygon" and "model_simplify" not in given:
        pairs.append(("simplify", _SIMPLIFY))
    return Options.read(pairs)


def _label_of_grid(control: Control, model: Model) -> dict[int, str]:
    found = model.classes[-1]
    label = control.label_for(found.name) or control.label_for(None)
    if label is None:
        raise BadOption(
            f'model_grid finds objects of no class; put predicted_values="{found.name}" on the '
            "<Label> that they should get"
        )
    return {found.id: label}


def _match_labels(controls: list[Control], model: Model) -> Project:
    classes = model.classes
    if model.predictor.task == "instance" and model.predictor.has_background:
        classes = classes[1:]
    names = [item.name for item in classes]
    by_name: dict[str, list[Class]] = {}
    for item in classes:
        by_name.setdefault(_plain(item.name), []).append(item)

    pre_labels = []
    unmatched = []
    drawn: set[tuple[str, int]] = set()
    for control in controls:
        labels, missing = _labels_by_class(control, by_name, names)
        unmatched += missing
        chosen = control.options.classes
        if chosen and labels.keys().isdisjoint(select(model.classes, chosen)):
            raise BadOption(
                f"model_classes of {quoted(control.name)} has none of its labels' classes, so "
                "nothing would be drawn; remove it, since the labels choose the classes"
            )
        # A project may offer both a brush and a polygon, and an object must still come once.
        own = {i: label for i, label in labels.items() if (control.image_name, i) not in drawn}
        drawn |= {(control.image_name, class_id) for class_id in own}
        if own:
            pre_labels.append((control, own))

    used = {class_id for _, class_id in drawn}
    spare = [_plain(item.name) for item in classes if item.id not in used]
    misspelt = (name for name in unmatched[:100] if get_close_matches(_plain(name), spare, 1, 0.8))
    wrong = next(misspelt if pre_labels else iter(unmatched), None)
    if wrong is not None:
        raise BadOption(
            f"the label {quoted(wrong)} matches no class of the model {quoted(model.name)}; give "
            f'it predicted_values="CLASS", or "" if it is only drawn by hand; {suggest(wrong, names)}'
        )
    if not pre_labels:
        raise BadOption(
            "the labelling XML lists no <Label> for the model to draw; add some, and "
            + suggest("", names)
        )
    return Project(controls, pre_labels, list(dict.fromkeys(unmatched)))


def _labels_by_class(
    control: Control, by_name: dict[str, list[Class]], names: list[str]
) -> tuple[dict[int, str], list[str]]:
    """The label of each class id, and the labels that match no class."""

    def ids_of(word: str) -> list[int]:
        alike = by_name.get(_plain(word), [])
        exact = [item for item in alike if item.name == word]
        return [item.id for item in exact or alike]

    by_own_name: dict[int, str] = {}
    stated: dict[int, str] = {}
    missing = []
    for label in control.labels:
        if label.predicted_values is None:
            ids = ids_of(label.value) or ids_of(label.stored)
            by_own_name = dict.fromkeys(ids, label.stored) | by_own_name
            if not ids:
                missing.append(label.value)
            continue
        whole = label.predicted_values  # ADE20K has names with commas in them.
        for word in [whole] if ids_of(whole) else _words(whole):
            if not ids_of(word):
                raise BadOption(
                    f"{quoted(word)}, in predicted_values of the label {quoted(label.value)}, "
                    f"matches no class of the model; {suggest(word, names)}"
                )
            for class_id in ids_of(word):
                if stated.setdefault(class_id, label.stored) != label.stored:
                    raise BadOption(f"{quoted(word)} is in two labels' predicted_values; keep one")
    return by_own_name | stated, missing


def _words(listed: str | None) -> list[str]:
    return [word.strip() for word in (listed or "").split(",") if word.strip()]


def _plain(name: str) -> str:
    """Names match whatever their case, and with any of space, _ and - between words."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
