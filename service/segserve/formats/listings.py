"""`output=polygons`, which is GeoJSON, and `output=regions`, which measures each region."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

import cv2
import numpy as np

from segserve.formats import tensors
from segserve.formats.coordinates import Coordinates
from segserve.formats.instances import prompt_entry
from segserve.formats.writer import Part, Writer, encoder, heading
from segserve.imaging.arrays import Array
from segserve.results import Prediction
from segserve.results.spec import Spec
from segserve.results.vectors import contours
from segserve.results.vectors.finding import find_regions, layers_for
from segserve.results.vectors.regions import Regions
from segserve.results.vectors.simplify import simplified
from segserve.work import Work

Json = dict[str, Any]
_OBJECT_BYTES = 24  # Python's lists and numbers take this much for each byte of their JSON.


@dataclass(frozen=True)
class Listing:
    """A JSON document with an entry for each region."""

    document: Callable[[Prediction, Work], Json]
    """Its list of entries is an iterator, so each entry is made as it is written."""
    scored: bool

    def as_json(self, spec: Spec) -> Writer[bytes]:
        def parts(prediction: Prediction, work: Work) -> Iterator[Part]:
            content = self.document(prediction, work)
            for key, value in content.items():
                if isinstance(value, Iterator):
                    content[key] = tensors.records(value)
            return tensors.document(content)

        layers = layers_for(spec, self.scored)
        return encoder(layers, parts, scratch_bytes=contours.BYTES_PER_PIXEL)

    def as_dict(self, spec: Spec) -> Writer[Json]:
        """What a client would parse from the JSON."""

        def write(prediction: Prediction, work: Work) -> Json:
            content = self.document(prediction, work)
            for key, value in content.items():
                if isinstance(value, Iterator):
                    content[key] = [_parsed(entry, work) for entry in value]
            return content

        layers = layers_for(spec, self.scored)
        return Writer(layers, write, scratch_bytes=contours.BYTES_PER_PIXEL)


def _parsed(entry: Json, work: Work) -> Any:
    text = tensors.dumps(entry)
    work.reserve(_OBJECT_BYTES * len(text))
    return tensors.loads(text)


def _prompt_of(regions: Regions) -> dict[str, int | str]:
    return prompt_entry(regions.instance) if regions.instance else {}


def _polygons(prediction: Prediction, work: Work) -> Json:
    coordinates = Coordinates(prediction.spec, work)
    return {
        "type": "FeatureCollection",
        **heading(prediction.spec),
        **coordinates.heading,
        "features": _features(prediction, coordinates, work),
    }


def _features(prediction: Prediction, coordinates: Coordinates, work: Work) -> Iterator[Json]:
    tolerance = prediction.spec.options.simplify
    numbers = count(1)
    for regions in find_regions(prediction, work):
        of = regions.of
        about = {"class_id": of.id, "name": of.name, "color": list(of.color), **_prompt_of(regions)}
        measures = {"pixels": regions.pixels.tolist()}
        if regions.instance:
            measures["score"] = (regions.scores / regions.pixels).round(6).tolist()
        if coordinates.on_ground:
            measures["area_m2"] = coordinates.areas(regions).tolist()
        if tolerance:
            regions = simplified(regions, tolerance, work)
        for geometry, *own in zip(coordinates.geometries(regions), *measures.values(), strict=True):
            yield {
                "type": "Feature",
                "id": next(numbers),
                "geometry": geometry,
                "properties": about | dict(zip(measures, own, strict=True)),
            }


def _regions(prediction: Prediction, work: Work) -> Json:
    coordinates = Coordinates(prediction.spec, work)
    found = find_regions(prediction, work)
    return {
        **heading(prediction.spec),
        **(coordinates.heading if coordinates.on_ground else {}),
        "regions": (entry for regions in found for entry in _measured(regions, coordinates)),
    }


def _measured(regions: Regions, coordinates: Coordinates) -> Iterator[Json]:
    placed = coordinates.place(regions.points)
    starts = regions.starts[:-1]
    centres = _centres(regions)
    low, high = np.minimum.reduceat(placed, starts), np.maximum.reduceat(placed, starts)
    length, width = _sides(regions).round(3)
    columns = {
        "pixels": regions.pixels,
        "bbox": np.hstack([low, high - low]),
        # In pixels it is the mean column and row, as in scikit-image and OpenCV.
        "centroid": coordinates.place(centres) if coordinates.on_ground else centres - 0.5,
        "length": length,
        "width": width,
    }
    if regions.has_scores:
        columns["score"] = (regions.scores / regions.pixels).round(5)
    if coordinates.on_ground:
        in_metres = regions.with_points(coordinates.metres(regions.points))
        columns["area_m2"] = coordinates.areas(regions)
        columns["length_m"], columns["width_m"] = _sides(in_metres).round(6)
    about = {"class_id": regions.of.id, "name": regions.of.name, **_prompt_of(regions)}
    for row in zip(*(values.tolist() for values in columns.values()), strict=True):
        yield about | dict(zip(columns, row, strict=True))


def _centres(regions: Regions) -> Array:
    """By Green's theorem, which is exact in integers for edges that run along the axes."""
    x, y = regions.points.T
    moments = (
        regions.edge_sums(x[:-1] ** 2 * np.diff(y)),
        -regions.edge_sums(y[:-1] ** 2 * np.diff(x)),
    )
    centres: Array = np.transpose(moments) / (2 * regions.pixels[:, None])
    return centres


def _sides(regions: Regions) -> Array:
    """The longer and the shorter side of the smallest rotated rectangle around each region."""
    starts = regions.starts
    corners = np.repeat(regions.points[starts[:-1]], np.diff(starts), axis=0)
    points = (regions.points - corners).astype(np.float32)
    sides = [cv2.minAreaRect(points[start:stop])[1] for start, stop in pairwise(starts.tolist())]
    return np.sort(sides, axis=1).T[::-1]


POLYGONS = Listing(_polygons, scored=False)
REGIONS = Listing(_regions, scored=True)
