"""A result as Label Studio's regions: brushes in its own run-length code, or polygons."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from segserve.api.label_studio.tasks import Run
from segserve.formats import tensors
from segserve.formats.annotations.shapes import shapes_of
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.results import Prediction, semantic
from segserve.results.instances import Instances
from segserve.results.spec import Spec
from segserve.results.vectors.finding import layers_for
from segserve.work import Work

Json = dict[str, Any]
Drawn = tuple[int, float | None, Json]
"""A region's class id, its score, and the keys of `value` that give its shape."""
_CHANNELS = 4  # A brush is an RGBA canvas, whose four bytes are all 0 or all 255.
_LENGTH_BITS = (3, 4, 8, 16)
_LONGEST_RUN = 1 << _LENGTH_BITS[-1]
_BYTES_PER_RUN = 200


@dataclass(frozen=True)
class Region:
    """One region, as the JSON of its entries in `result`, with commas between them."""

    text: bytes
    score: float | None


def regions_writer(run: Run, spec: Spec) -> Writer[list[Region]]:
    draw = _brushes if run.control.shape == "brush" else _polygons

    def write(prediction: Prediction, work: Work) -> list[Region]:
        regions = []
        for class_id, score, shape in draw(prediction, work):
            if class_id in run.labels:
                entries = _entries(run, spec.source, run.labels[class_id], score, shape)
                regions.append(Region(b",".join(map(tensors.dumps, entries)), score))
                work.reserve(len(regions[-1].text))
        return regions

    return Writer(layers_for(spec, scored=True), write, scratch_bytes=6)


def _entries(
    run: Run, size: Size, label: str | None, score: float | None, shape: Json
) -> list[Json]:
    control = run.control
    common: Json = {
        "id": secrets.token_hex(6),  # A suggestion must not take the id of an accepted one.
        "to_name": control.image_name,
        "original_width": size.width,
        "original_height": size.height,
        "image_rotation": 0,
    }
    if score is not None:
        common["score"] = round(score, 4)
    if run.item_index is not None:
        common["item_index"] = run.item_index

    def entry(name: str | None, kind: str, labels: Json) -> Json:
        return common | {"from_name": name, "type": kind, "value": shape | labels}

    if control.labels_name == control.name:
        kind = f"{control.shape}labels"
        return [entry(control.name, kind, {kind: [] if label is None else [label]})]
    entries = [entry(control.name, control.shape, {})]
    if label is not None:
        entries.append(entry(control.labels_name, "labels", {"labels": [label]}))
    return entries


def _polygons(prediction: Prediction, work: Work) -> Iterator[Drawn]:
    for shape in shapes_of(prediction, work):
        for points in shape.entries(work):
            per_cent = (100 * points / prediction.spec.source).round(5)
            yield shape.of.id, shape.score, {"points": per_cent.tolist(), "closed": True}


def _brushes(prediction: Prediction, work: Work) -> Iterator[Drawn]:
    """One brush for each instance, or for each class of a semantic result."""
    left, top = prediction.spec.origin

    def brush(crop: Array, x: int, y: int) -> Json:
        return {"format": "rle", "rle": brush_rle(crop, x, y, prediction.spec.source, work)}

    if isinstance(prediction, Instances):
        for item in prediction.items:
            if item.mask.pixels:
                x, y = item.mask.bounds[:2]
                yield item.class_id, item.score, brush(item.mask.crop(), left + x, top + y)
        return
    spec = prediction.spec
    (block,) = prediction.blocks
    scores = block.arrays.get(semantic.label_scores(spec))
    for of, plane in semantic.class_planes(block.arrays[semantic.labels(spec)], spec, work):
        score = None
        if scores is not None:
            own = scores[spec.ids.index(of.id)] if spec.multilabel else scores
            score = float(own.mean(where=plane.view(bool))) / semantic.CERTAIN
        yield of.id, score, brush(plane, left, top)


def brush_rle(crop: Array, left: int, top: int, size: Size, work: Work) -> Array:
    """The bytes of a mask of 0 and 1, whose top left corner lies at this place in the image."""
    rows = np.pad(crop, ((0, 0), (1, 1)))
    changes = rows[:, 1:] != rows[:, :-1]
    total = _CHANNELS * size.pixels
    most_runs = int(np.count_nonzero(changes)) + total // _LONGEST_RUN + 1
    with work.reserving(_BYTES_PER_RUN * most_runs):
        y, x = np.nonzero(changes)
        edges = _CHANNELS * ((y + top) * size.width + x + left)
        starts = np.union1d(edges[edges < total], np.arange(0, total, _LONGEST_RUN))
        is_inside = np.searchsorted(edges, starts, side="right") % 2 == 1
        lengths = np.diff(starts, append=total)
        # The header has the count of bytes, and then the widths of a value and of each kind of length.
        header = [_bits(total, 32), _bits(8 - 1, 5), _bits(np.subtract(_LENGTH_BITS, 1), 4)]
        # Each run has a 1 for "repeat", 11 for the widest kind of length, that length, and its value.
        runs = 0b111 << 24 | (lengths - 1) << 8 | np.where(is_inside, 255, 0)
        return np.packbits(np.concatenate([*header, _bits(runs, 27)]))


def _bits(numbers: Array | int, width: int) -> Array:
    """The last `width` bits of each number, the highest first."""
    octets = np.asarray(numbers, ">u4").reshape(-1, 1).view(np.uint8)
    return np.unpackbits(octets, axis=1)[:, -width:].ravel()
