"""What each labelling tool imports: a file for each image, and the files for a whole set."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import numpy as np
import yaml

from segserve.errors import SetupError, quoted
from segserve.formats import rle, tensors
from segserve.formats.annotations.shapes import Category, Shape
from segserve.imaging.classes import Class
from segserve.results.spec import ResultSpec
from segserve.system.on_disk import DiskSet
from segserve.work import Work

_UNFIT_FOR_LABEL_STUDIO = re.compile(r"^\$|\A\Z|[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

Json = dict[str, Any]


@dataclass(frozen=True)
class Annotated:
    """One image of a set."""

    folder: str
    """The input folder's own name."""
    name: str
    """Its path within that folder."""
    from_result: str
    """Its path from the folder of its own result."""
    spec: ResultSpec
    shapes: list[Shape]
    context: Work
    id: int | str | None = None
    """Its id in a COCO file of prompts."""


@dataclass(frozen=True)
class Project:
    """A whole set."""

    spec: ResultSpec
    images: list[str]
    """The path of each folder of images, from the output folder."""


@dataclass(frozen=True)
class Joined:
    """The images of one file, for a tool that imports many at once."""

    spec: ResultSpec
    parts: Callable[[], Iterable[bytes]]
    """Gives each image's own file."""
    models: list[str]
    """The names of the models that made them."""
    ids: Callable[[], Iterator[int]]
    """Counts through the ids that no other shard uses."""


@dataclass(frozen=True)
class Tool:
    """A labelling tool's format."""

    suffix: str
    image: Callable[[Annotated], bytes]
    project: Callable[[Project], dict[str, bytes]] = lambda project: {}
    """The files that do not depend on the shapes, by name."""
    joined_name: str | None = None
    join: Callable[[Joined], Iterator[bytes]] | None = None
    """For a tool that imports one file: makes it from the images' own."""
    label_of: Callable[[Path], Path] | None = None
    """For a tool that cannot be told where an image's annotations are: where it looks for them."""


def _coco_image(image: Annotated) -> bytes:
    size = image.spec.source

    def annotation(shape: Shape) -> Json:
        outline: Any
        if shape.holes:  # The usual loaders of training take only uncompressed runs.
            outline = {"size": size.shape, "counts": rle.runs_inside(shape.rings, size).lengths()}
        else:
            outline = [points.ravel().tolist() for points in shape.outlines(image.context)]
        about = {"category_id": _category(shape.of, image.spec), "iscrowd": 0} | _extras(shape)
        return about | {"segmentation": outline, "area": shape.pixels, "bbox": shape.bbox}

    entry: Json = {"file_name": image.name, "width": size.width, "height": size.height}
    if image.id is not None:
        entry["id"] = image.id
    return tensors.dumps({"image": entry, "annotations": list(map(annotation, image.shapes))})


def _extras(shape: Shape) -> Json:
    extras: Json = {"score": round(shape.score or 0, 6)} if shape.is_instance else {}
    if shape.prompt_id is not None:
        extras["prompt_id"] = shape.prompt_id
    return extras


def _category(of: Class, spec: ResultSpec) -> int:
    """COCO's ids start at 1, and its readers take 0 for no label."""
    if isinstance(of, Category) or 0 not in spec.ids:
        return of.id
    return of.id + 1


def _are_distinct(ids: Iterable[int | str | None]) -> bool:
    """Whether every entry has an id of its own, which came with the prompts."""
    seen = DiskSet()
    return all(own is not None and seen.add(repr(own)) for own in ids)


def _coco(joined: Joined) -> Iterator[bytes]:
    def parts() -> Iterator[Json]:
        return map(tensors.loads, joined.parts())

    def image_ids() -> Iterator[Any]:
        return (part["image"].get("id") for part in parts())

    def prompt_ids() -> Iterator[Any]:
        return (item.get("prompt_id") for part in parts() for item in part["annotations"])

    spec = joined.spec
    numbers = image_ids if _are_distinct(image_ids()) else joined.ids

    def numbered() -> Iterator[tuple[int | str, Json]]:
        return zip(numbers(), parts(), strict=False)

    ids = prompt_ids() if _are_distinct(prompt_ids()) else joined.ids()
    images = (part["image"] | {"id": number} for number, part in numbered())
    annotations = (
        {"id": next(ids), "image_id": number, **item}
        for number, part in numbered()
        for item in part["annotations"]
    )
    return tensors.document(
        {
            "info": {"description": f"Labelled by the model {', '.join(joined.models)}"},
            "licenses": [],
            "categories": [
                {"id": _category(c, spec), "name": c.name, "supercategory": ""}
                for c in _listed(spec)
            ],
            "images": tensors.records(images),
            "annotations": tensors.records(annotations),
        }
    )


def _labelme(image: Annotated) -> bytes:
    shapes = [
        {
            "label": shape.of.name,
            "points": points.tolist(),
            "group_id": number if len(shape.polygons) > 1 else None,
            "description": "",
            "shape_type": "polygon",
            "flags": {},
        }
        | _extras(shape)
        for number, shape in enumerate(image.shapes, 1)
        for points in shape.outlines(image.context)
    ]
    size = image.spec.source
    about = {"imagePath": image.from_result, "imageData": None}
    sides = {"imageHeight": size.height, "imageWidth": size.width}
    return tensors.dumps({"version": "5.0.0", "flags": {}, "shapes": shapes, **about, **sides})


def _yolo(image: Annotated) -> bytes:
    numbers = {class_id: number for number, class_id in enumerate(sorted(image.spec.ids))}
    lines = (
        f"{numbers[shape.of.id]} {' '.join(f'{v:.6f}' for v in (points / image.spec.source).ravel())}\n"
        for shape in image.shapes
        for points in shape.entries(image.context)
    )
    return "".join(lines).encode()


def _yolo_data(project: Project) -> dict[str, bytes]:
    """Ultralytics needs both splits, and adds a background of its own to the names."""
    names = dict(enumerate(project.spec.classes[index].name for index in sorted(project.spec.ids)))
    images = project.images[0] if len(project.images) == 1 else project.images
    content = {"train": images, "val": copy(images), "names": names}
    return {"data.yaml": yaml.safe_dump(content, allow_unicode=True, sort_keys=False).encode()}


def _yolo_label(image: Path) -> Path:
    """Ultralytics turns the last folder named images into labels, and else looks beside the image."""
    return Path("/labels/".join(image.as_posix().rsplit("/images/", 1))).with_suffix(".txt")


def _label_studio_task(image: Annotated) -> bytes:
    size = image.spec.source
    results = [
        {
            "id": f"r{number}-{part}",
            "from_name": "label",
            "to_name": "image",
            "type": "polygonlabels",
            "original_width": size.width,
            "original_height": size.height,
            "image_rotation": 0,
            "value": {
                "points": (100 * points / size).round(5).tolist(),
                "polygonlabels": [shape.of.name],
                "closed": True,
            },
        }
        | ({} if shape.score is None else {"score": round(shape.score, 4)})
        | ({} if shape.prompt_id is None else {"meta": {"text": [f"prompt_id {shape.prompt_id}"]}})
        for number, shape in enumerate(image.shapes, 1)
        for part, points in enumerate(shape.entries(image.context), 1)
    ]
    prediction: Json = {"model_version": image.spec.model, "result": results}
    scores = [shape.score for shape in image.shapes if shape.score is not None]
    if scores:
        prediction["score"] = round(float(np.mean(scores)), 4)
    # Label Studio serves only the folders inside its document root, and not the root itself.
    url = f"/data/local-files/?d={quote(image.folder)}/{quote(image.name)}"
    return tensors.dumps({"data": {"image": url}, "predictions": [prediction]})


def _label_studio_config(project: Project) -> dict[str, bytes]:
    spec = project.spec
    unfit = [c.name for c in _listed(spec) if _UNFIT_FOR_LABEL_STUDIO.search(c.name)]
    if unfit:
        raise SetupError(
            f"Label Studio cannot hold the class name {quoted(unfit[0])}: it is empty, starts with "
            "$, or has a control character; rename it under labels in serve.yaml"
        )
    labels = (
        f'    <Label value={quoteattr(c.name)} background="#{bytes(c.color).hex()}"/>\n'
        for c in _listed(spec)
    )
    view = (
        '<View>\n  <Image name="image" value="$image" zoom="true"/>\n'
        f'  <PolygonLabels name="label" toName="image">\n{"".join(labels)}  </PolygonLabels>\n</View>\n'
    )
    return {"labeling-config.xml": view.encode()}


def _listed(spec: ResultSpec) -> Sequence[Class]:
    return [spec.classes[index] for index in spec.ids]


TOOLS = {
    "coco": Tool(".json", _coco_image, joined_name="annotations", join=_coco),
    "labelme": Tool(".json", _labelme),
    "yolo": Tool(".txt", _yolo, project=_yolo_data, label_of=_yolo_label),
    "label-studio": Tool(
        ".json",
        _label_studio_task,
        project=_label_studio_config,
        joined_name="tasks",
        join=lambda joined: tensors.records(map(tensors.loads, joined.parts())),
    ),
}
