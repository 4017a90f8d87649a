"""The JSON replies of /segment."""

from collections.abc import Iterator
from typing import Any

from segserve.formats import rle, tensors
from segserve.imaging.arrays import Array
from segserve.imaging.prediction import Outline, planes
from segserve.progress import Progress


def _heading(outline: Outline) -> dict[str, Any]:
    return {"model": outline.model, "width": outline.size.width, "height": outline.size.height}


def _present(mask: Array, outline: Outline, progress: Progress) -> Iterator[tuple[int, rle.Runs]]:
    if mask.ndim == 3:
        for of, plane in planes(mask, outline, progress):
            yield of.id, rle.runs_by_class(plane, progress)[1]
    else:
        found = rle.runs_by_class(mask, progress)
        yield from ((class_id, found[class_id]) for class_id in outline.ids if class_id in found)


def mask_document(mask: Array, outline: Outline, as_array: bool, progress: Progress) -> bytes:
    classes = []
    for class_id, runs in _present(mask, outline, progress):
        entry = vars(outline.classes[class_id]) | {"pixels": runs.pixels, "bbox": runs.bbox}
        if not as_array:
            entry["rle"] = {"size": outline.size.shape, "counts": runs.counts()}
        classes.append(entry)
    rows = {"mask": tensors.numbers(mask)} if as_array else {}
    return tensors.document({**_heading(outline), "classes": classes, **rows})


def scores_document(scores: Array, outline: Outline, as_array: bool) -> bytes:
    return tensors.document(
        {
            **_heading(outline),
            "classes": [{"id": i, "name": outline.classes[i].name} for i in outline.ids],
            "shape": scores.shape,
            "dtype": "float32",
            "data": tensors.numbers(scores) if as_array else tensors.base64(scores),
        }
    )
