"""COCO's mask AP, by pycocotools."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segserve.errors import SetupError, quoted
from segserve.geometry import Size
from segserve.imaging.classes import Class

Json = dict[str, Any]


@dataclass(frozen=True)
class CocoSet:
    """A data set's annotations, with its images found and its categories matched to a model's classes."""

    content: Json
    images: dict[Path, Json]
    categories: dict[int, int]
    """The category of each class that has one."""

    @staticmethod
    def read(path: Path, folder: Path, classes: Sequence[Class]) -> "CocoSet":
        """`classes` are the model's, less any background."""
        try:
            content = json.loads(path.read_bytes())
            images = {
                folder / image["file_name"].replace("\\", "/"): image for image in content["images"]
            }
            used = {item["category_id"] for item in content["annotations"]}
            names = {item["id"]: str(item["name"]) for item in content["categories"]}
            unmasked = sum(not item.get("segmentation") for item in content["annotations"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(
                f"{path} is not a COCO data set with images, annotations and categories ({error!r})"
            ) from None
        if unmasked or not used:
            raise SetupError(
                f"{path} has {unmasked or 'no'} annotations{' with no mask' * bool(unmasked)}; "
                "export the set with its masks"
            )
        if len(images) < len(content["images"]):
            raise SetupError(f"{path} lists an image twice; give each one entry")
        for image in (image for image in images if not image.is_file()):
            raise SetupError(
                f"{image} is missing; give the folder that the file names of {path} start from"
            )
        return CocoSet(content, images, _match(classes, dict(sorted(names.items())), used))

    def check_size(self, image: Path, size: Size) -> None:
        stated = self.images[image].get("width"), self.images[image].get("height")
        if stated != size:
            raise SetupError(
                f"it is {size} when upright, and its annotations are for {stated[0]}x{stated[1]}; "
                "annotate the upright image"
            )

    def scores(self, found: dict[Path, list[Json]], classes: Sequence[Class]) -> Json:
        """`found` holds each image's instances, as `output=instances` lists them."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        results = [
            {"image_id": self.images[image]["id"], "category_id": self.categories[item["class_id"]]}
            | {"score": item["score"], "segmentation": item["rle"]}
            for image, instances in found.items()
            for item in instances
            if item["class_id"] in self.categories
        ]
        # pycocotools takes an id of 0 for no match, and needs keys that some exporters leave out.
        annotations = [
            {"iscrowd": 0, "area": 1} | item | {"id": number}
            for number, item in enumerate(self.content["annotations"], 1)
        ]
        with redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = {"info": {}} | self.content | {"annotations": annotations}
            truth.createIndex()
            scoring = COCOeval(truth, truth.loadRes(results) if results else COCO(), "segm")
            scoring.evaluate()
            scoring.accumulate()
        # These are for each IoU, recall and category, at all areas and 100 detections.
        precision, order = scoring.eval["precision"][..., 0, -1], list(scoring.params.catIds)
        rows = [
            {"id": item.id, "name": item.name}
            | _means(precision[..., order.index(self.categories[item.id])])
            for item in classes
            if item.id in self.categories
        ]
        return _means(precision) | {"classes": rows}


def _means(precision: Any) -> Json:
    """A category with no true instance has -1 throughout, and no score."""
    parts = {"ap": precision, "ap50": precision[0], "ap75": precision[5]}
    return {
        key: float(part[part >= 0].mean()) if (part >= 0).any() else None
        for key, part in parts.items()
    }


def _match(classes: Sequence[Class], names: dict[int, str], used: set[int]) -> dict[int, int]:
    """By name, else by order. Some tools add a category with no annotations in front of the others."""
    by_name = {
        name: category for category, name in sorted(names.items(), key=lambda item: item[0] in used)
    }
    named = {item.id: by_name[item.name] for item in classes if item.name in by_name}
    if used <= set(named.values()):
        return named
    for categories in (list(names), [c for c in names if c in used or c != min(names)]):
        if len(categories) == len(classes):
            ordered = {
                item.id: category for item, category in zip(classes, categories, strict=True)
            }
            if named.items() <= ordered.items():
                return ordered
    unknown = next(
        names.get(category, category) for category in used if category not in named.values()
    )
    raise SetupError(
        f"the category {quoted(unknown)} is none of the model's {len(classes)} classes, by name or by "
        "order; give the classes the set's names as labels in serve.yaml"
    )
