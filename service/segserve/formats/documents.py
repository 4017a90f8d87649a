"""The JSON replies of /segment."""

from collections.abc import Iterator
from typing import Any

from segserve.context import RequestContext
from segserve.formats import rle, tensors
from segserve.imaging.arrays import Array
from segserve.imaging.postprocess.prediction import ResultSpec, planes


def heading(spec: ResultSpec) -> dict[str, Any]:
    return {"model": spec.model, "width": spec.size.width, "height": spec.size.height}


def _present(
    mask: Array, spec: ResultSpec, context: RequestContext
) -> Iterator[tuple[int, rle.Runs]]:
    if mask.ndim == 3:
        for of, plane in planes(mask, spec, context):
            with rle.runs_by_class(plane, context) as found:
                yield of.id, found[1]
    else:
        with rle.runs_by_class(mask, context) as found:
            yield from ((class_id, found[class_id]) for class_id in spec.ids if class_id in found)


def mask_document(
    mask: Array, spec: ResultSpec, as_array: bool, context: RequestContext
) -> Iterator[bytes]:
    def entry(class_id: int, runs: rle.Runs) -> dict[str, Any]:
        (left, top, *sides), (across, down) = runs.bbox, spec.origin
        bbox = [left + across, top + down, *sides]
        about = vars(spec.classes[class_id]) | {"pixels": runs.pixels, "bbox": bbox}
        if as_array:
            return about
        return about | {"rle": {"size": spec.size.shape, "counts": runs.counts()}}

    classes = tensors.items(entry(*found) for found in _present(mask, spec, context))
    rows = {"mask": tensors.numbers(mask)} if as_array else {}
    return tensors.document({**heading(spec), "classes": classes, **rows})


def scores_document(scores: Array, spec: ResultSpec, as_array: bool) -> Iterator[bytes]:
    return tensors.document(
        {
            **heading(spec),
            "classes": [{"id": i, "name": spec.classes[i].name} for i in spec.ids],
            "shape": scores.shape,
            "dtype": "float32",
            "data": tensors.numbers(scores) if as_array else tensors.base64([tensors.raw(scores)]),
        }
    )
