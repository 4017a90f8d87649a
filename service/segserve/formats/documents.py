"""The JSON replies of /segment."""

from collections.abc import Iterator
from typing import Any

from segserve.formats import rle, tensors
from segserve.imaging.arrays import Array
from segserve.results.instances import Instance
from segserve.results.output_arrays import planes
from segserve.results.prediction import Prediction
from segserve.results.spec import ResultSpec
from segserve.work import Work


def heading(spec: ResultSpec) -> dict[str, Any]:
    return {"model": spec.model, "width": spec.size.width, "height": spec.size.height}


def _present(mask: Array, spec: ResultSpec, context: Work) -> Iterator[tuple[int, rle.Runs]]:
    if mask.ndim == 3:
        for of, plane in planes(mask, spec, context):
            with rle.runs_by_class(plane, context) as found:
                yield of.id, found[1]
    else:
        with rle.runs_by_class(mask, context) as found:
            yield from ((class_id, found[class_id]) for class_id in spec.ids if class_id in found)


def mask_document(mask: Array, spec: ResultSpec, as_array: bool, context: Work) -> Iterator[bytes]:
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


def instance_entry(instance: Instance, spec: ResultSpec) -> dict[str, Any]:
    """All but its mask. The box is in the image's own coordinates."""
    (left, top, *sides), (across, down) = instance.box or instance.mask.bounds, spec.origin
    return {
        "class_id": instance.class_id,
        "name": spec.classes[instance.class_id].name,
        "score": round(instance.score, 6),
        "bbox": [round(value, 3) for value in (left + across, top + down, *sides)],
        "pixels": instance.mask.pixels,
        **prompt_entry(instance.prompt),
    }


def prompt_entry(prompt: int | None) -> dict[str, int]:
    """Some prompts give no entry, so each entry says which one it answers."""
    return {} if prompt is None else {"prompt": prompt}


def instances_document(prediction: Prediction) -> Iterator[bytes]:
    spec = prediction.spec

    def entry(instance: Instance) -> dict[str, Any]:
        with rle.runs_of(instance.mask, spec.size, prediction.context) as runs:
            encoded = {"size": spec.size.shape, "counts": runs.counts()}
        return instance_entry(instance, spec) | {"rle": encoded}

    listed = tensors.records(map(entry, prediction.instances))
    return tensors.document({**heading(spec), "instances": listed})
