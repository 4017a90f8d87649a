"""`output=polygons`: regions as GeoJSON."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from segserve.formats.coordinates import Coordinates
from segserve.formats.documents import heading, prompt_entry
from segserve.results.prediction import Prediction
from segserve.results.vectors.finding import find_regions
from segserve.results.vectors.simplify import simplified


def document(prediction: Prediction) -> dict[str, Any]:
    """A feature collection whose features are made as they are read."""
    spec = prediction.spec
    coordinates = Coordinates(spec, prediction.context)
    features = _features(prediction, coordinates)
    return {
        "type": "FeatureCollection",
        **heading(spec),
        **coordinates.heading,
        "features": features,
    }


def _features(prediction: Prediction, coordinates: Coordinates) -> Iterator[dict[str, Any]]:
    spec, context, numbers = prediction.spec, prediction.context, count(1)
    for regions in find_regions(prediction):
        of = regions.of
        about = {"class_id": of.id, "name": of.name, "color": list(of.color)}
        about |= prompt_entry(regions.prompt)
        measures = {"pixels": regions.pixels.tolist()}
        if spec.per_instance:
            measures["score"] = (regions.scores / regions.pixels).round(6).tolist()
        if coordinates.on_ground:
            measures["area_m2"] = coordinates.areas(regions).tolist()
        if spec.options.simplify:
            regions = simplified(regions, spec.options.simplify, context)
        for geometry, *own in zip(coordinates.geometries(regions), *measures.values(), strict=True):
            properties = about | dict(zip(measures, own, strict=True))
            yield {
                "type": "Feature",
                "id": next(numbers),
                "geometry": geometry,
                "properties": properties,
            }
