"""What each labelling tool imports: a file for each image, and the files for a whole set."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import numpy as np
import yaml

from segserve.formats import rle, tensors
from segserve.formats.annotations.shapes import Shape
from segserve.imaging.classes import Class, Kind
from segserve.imaging.postprocess.prediction import ResultSpec

Json = dict[str, Any]
Parts = Callable[[], Iterable[tuple[int, bytes]]]
"""Gives each image's own file, with the image's number among those of all shards."""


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


@dataclass(frozen=True)
class Tool:
    """A labelling tool's format."""

    suffix: str
    image: Callable[[Annotated], bytes]
    keeps_holes: bool = False
    project: Callable[[ResultSpec], dict[str, bytes]] = lambda spec: {}
    """The files that depend only on the classes, by name."""
    joined_name: str | None = None
    join: Callable[[Parts, ResultSpec, Iterator[int]], Iterator[bytes]] | None = None
    """For a tool that imports one file: makes it from the images' own, with unused ids."""


def _coco_image(image: Annotated) -> bytes:
    size = image.spec.source

    def annotation(shape: Shape) -> Json:
        outline: Any = [points.ravel().tolist() for points in shape.outlines]
        if shape.holes:
            outline = {"size": size.shape, "counts": rle.runs_inside(shape.rings, size).counts()}
        about = {"category_id": shape.of.id, "iscrowd": 0}
        return about | {"segmentation": outline, "area": shape.pixels, "bbox": shape.bbox}

    entry = {"file_name": image.name, "width": size.width, "height": size.height}
    return tensors.dumps({"image": entry, "annotations": list(map(annotation, image.shapes))})


def _coco(parts: Parts, spec: ResultSpec, ids: Iterator[int]) -> Iterator[bytes]:
    images = ({"id": number, **tensors.loads(part)["image"]} for number, part in parts())
    annotations = (
        {"id": next(ids), "image_id": number, **item}
        for number, part in parts()
        for item in tensors.loads(part)["annotations"]
    )
    return tensors.document(
        {
            "info": {"description": f"Labelled by the model {spec.model}"},
            "licenses": [],
            "categories": [
                {"id": c.id, "name": c.name, "supercategory": ""} for c in _listed(spec)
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
            "group_id": number if len(shape.outlines) > 1 else None,
            "description": "",
            "shape_type": "polygon",
            "flags": {},
        }
        for number, shape in enumerate(image.shapes, 1)
        for points in shape.outlines
    ]
    size = image.spec.source
    about = {"imagePath": image.from_result, "imageData": None}
    sides = {"imageHeight": size.height, "imageWidth": size.width}
    return tensors.dumps({"version": "5.0.0", "flags": {}, "shapes": shapes, **about, **sides})


def _yolo(image: Annotated) -> bytes:
    lines = (
        f"{shape.of.id} {' '.join(f'{v:.6f}' for v in (points / image.spec.source).ravel())}\n"
        for shape in image.shapes
        for points in shape.outlines
    )
    return "".join(lines).encode()


def _yolo_names(spec: ResultSpec) -> dict[str, bytes]:
    names = {"names": {c.id: c.name for c in spec.classes}}
    return {"data.yaml": yaml.safe_dump(names, allow_unicode=True).encode()}


def _label_studio_task(image: Annotated) -> bytes:
    size, scored = image.spec.source, image.spec.kind is not Kind.LABELS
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
        | ({"score": round(shape.score, 4)} if scored else {})
        for number, shape in enumerate(image.shapes, 1)
        for part, points in enumerate(shape.outlines, 1)
    ]
    prediction: Json = {"model_version": image.spec.model, "result": results}
    if scored and results:
        prediction["score"] = round(float(np.mean([shape.score for shape in image.shapes])), 4)
    # Label Studio serves only the folders inside its document root, and not the root itself.
    url = f"/data/local-files/?d={quote(image.folder)}/{quote(image.name)}"
    return tensors.dumps({"data": {"image": url}, "predictions": [prediction]})


def _label_studio_config(spec: ResultSpec) -> dict[str, bytes]:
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
    "coco": Tool(".json", _coco_image, keeps_holes=True, joined_name="annotations", join=_coco),
    "labelme": Tool(".json", _labelme),
    "yolo": Tool(".txt", _yolo, project=_yolo_names),
    "label-studio": Tool(
        ".json",
        _label_studio_task,
        project=_label_studio_config,
        joined_name="tasks",
        join=lambda parts, spec, ids: tensors.records(tensors.loads(part) for _, part in parts()),
    ),
}
