"""COCO's mask AP, by pycocotools. Images are matched one by one, so that no mask is kept."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.tools.dataset.coco_file import Id
from segserve.tools.dataset.coco_set import CocoSet

Json = dict[str, Any]
_IOUS = 10  # COCO matches at this many thresholds of IoU, from 0.5 to 0.95.
_MOST_PER_IMAGE = 100
# This is all that AP needs to know of an instance that the model found.
_MATCH = np.dtype(
    [("image", np.int32), ("score", float), ("matched", bool, _IOUS), ("ignored", bool, _IOUS)]
)
# pycocotools sums one class at a time, in up to five arrays of floats for each threshold.
_SUMMING_BYTES = 5 * _IOUS * np.dtype(float).itemsize


class MaskAp:
    """Takes each image's instances in any order, and then gives the set's scores."""

    def __init__(self, truth: CocoSet) -> None:
        self._truth = truth
        # pycocotools breaks ties of score by the images' ids, which may be numbers or text.
        ids = sorted((i.id for i in truth.images.values()), key=lambda i: (isinstance(i, str), i))
        self._image_numbers = {image_id: number for number, image_id in enumerate(ids)}
        self._class_ids = {category: class_id for class_id, category in truth.categories.items()}
        self._annotations = defaultdict(list)
        for annotation in truth.content.annotations:
            self._annotations[annotation.image_id].append(annotation)
        self._matches = {class_id: bytearray() for class_id in truth.categories}
        self._true_objects = Counter[int]()

    @property
    def memory(self) -> int:
        """The bytes that are kept of the images so far, and that `scores` would add."""
        sizes = [len(matches) for matches in self._matches.values()]
        return 2 * sum(sizes) + max(sizes) // _MATCH.itemsize * _SUMMING_BYTES

    def add(self, image: Path, instances: list[Json], tiled: bool = False) -> Json:
        """Take `instances`, as `output=instances` lists them, and give this image's own scores."""
        entry = self._truth.images[image]
        found = [
            {
                "image_id": 0,
                "category_id": i["class_id"],
                "score": i["score"],
                "segmentation": i["rle"],
            }
            for i in instances
            if i["class_id"] in self._matches
        ]
        images = [{"id": 0, "width": entry.width, "height": entry.height}]
        true = self._true_in(entry.id)
        most = _MOST_PER_IMAGE
        if tiled:  # COCO's limit is meant for a photo, and a scene may hold thousands.
            most += 2 * max(Counter(item["category_id"] for item in true).values(), default=0)
        scoring = self._evaluated(images, true, found, most)
        for result in filter(None, scoring.evalImgs):
            matches = np.empty(len(result["dtScores"]), _MATCH)
            matches["image"] = self._image_numbers[entry.id]
            matches["score"] = result["dtScores"]
            matches["matched"] = result["dtMatches"].T > 0
            matches["ignored"] = result["dtIgnore"].T
            class_id = int(result["category_id"])
            self._matches[class_id] += matches.tobytes()
            self._true_objects[class_id] += int(np.count_nonzero(result["gtIgnore"] == 0))
        return _means(_precision(scoring))

    def scores(self, classes: Sequence[Class]) -> Json:
        # pycocotools is given each class's matches as those of one image, with no limit on them.
        no_limit = sum(map(len, self._matches.values())) // _MATCH.itemsize + 1
        scoring = self._evaluated([{"id": 0}], [], [], no_limit)
        order = [int(class_id) for class_id in scoring.params.catIds]
        scoring.evalImgs = [self._joined(class_id) for class_id in order]
        precision = _precision(scoring)
        rows = [
            {"id": item.id, "name": item.name} | _means(precision[..., order.index(item.id)])
            for item in classes
            if item.id in order
        ]
        return _means(precision) | {"classes": rows}

    def _true_in(self, image_id: Id) -> list[Json]:
        # An id of 0 would mean no match. An area only sorts objects by size, which is not reported.
        return [
            {
                "id": number,
                "image_id": 0,
                "category_id": self._class_ids[item.category_id],
                "iscrowd": bool(item.iscrowd),
                "area": 1,
                "segmentation": item.mask(),
            }
            for number, item in enumerate(self._annotations[image_id], 1)
        ]

    def _evaluated(self, images: list[Json], true: list[Json], found: list[Json], most: int) -> Any:
        """A COCOeval that has matched up to `most` found objects of each class, of any area."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        with redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = {
                "info": {},
                "images": images,
                "categories": [{"id": class_id} for class_id in self._matches],
                "annotations": true,
            }
            truth.createIndex()
            scoring = COCOeval(truth, truth.loadRes(found) if found else COCO(), "segm")
            scoring.params.areaRng = scoring.params.areaRng[:1]
            scoring.params.maxDets = [most]
            scoring.evaluate()
        return scoring

    def _joined(self, class_id: int) -> Json:
        """A class's matches in all the images, in the form that pycocotools has for one."""
        matches = np.frombuffer(self._matches[class_id], _MATCH)
        matches = matches[np.argsort(matches["image"], kind="stable")]
        return {
            "dtScores": matches["score"],
            "dtMatches": matches["matched"].T,
            "dtIgnore": matches["ignored"].T,
            "gtIgnore": np.zeros(self._true_objects[class_id], bool),
        }


def _precision(scoring: Any) -> Array:
    """Its axes are IoU, recall and class."""
    with redirect_stdout(io.StringIO()):
        scoring.accumulate()
    precision: Array = scoring.eval["precision"][..., 0, 0]
    return precision


def _means(precision: Array) -> Json:
    """A category with no true instance has -1 throughout, and no score."""
    parts = {"ap": precision, "ap50": precision[0], "ap75": precision[5]}
    return {
        key: float(part[part >= 0].mean()) if (part >= 0).any() else None
        for key, part in parts.items()
    }
