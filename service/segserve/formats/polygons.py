"""`output=polygons`: regions as GeoJSON."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from segserve.context import RequestContext
from segserve.formats.coordinates import Coordinates
from segserve.formats.documents import heading
from segserve.imaging.postprocess.blocks import Block
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.imaging.vectors.finding import find_regions
from segserve.imaging.vectors.simplify import simplified


def document(blocks: Iterable[Block], spec: ResultSpec, context: RequestContext) -> dict[str, Any]:
    """A feature collection whose features are made as they are read."""
    coordinates = Coordinates(spec, context)
    features = _features(blocks, spec, coordinates, context)
    return {
        "type": "FeatureCollection",
        **heading(spec),
        **coordinates.heading,
        "features": features,
    }


def _features(
    blocks: Iterable[Block], spec: ResultSpec, coordinates: Coordinates, context: RequestContext
) -> Iterator[dict[str, Any]]:
    numbers = count(1)
    for regions in find_regions(blocks, spec, context):
        of = regions.of
        about = {"class_id": of.id, "name": of.name, "color": list(of.color)}
        measures = {"pixels": regions.pixels.tolist()}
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
