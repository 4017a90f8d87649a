"""Regions as GeoJSON polygons along pixel edges, so that they rasterise back to the mask.

cv2.findContours follows pixel centres, and the libraries that follow edges bring GDAL with them.
"""

from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
import orjson

from segserve.context import RequestContext
from segserve.formats import tensors
from segserve.formats.documents import heading
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.postprocess.prediction import ResultSpec, planes

BYTES_PER_PIXEL = 10
_BYTES_PER_CORNER = 320
_LIST_BYTES_PER_POINT, _LIST_BYTES_PER_FEATURE = 170, 1200  # Python's objects take this much.
_STEP = 1 << 16  # Loops in Python check for cancellation after this many corners.
# The four pixels around a grid point, as bits.
_NW, _NE, _SW, _SE = 1, 2, 4, 8
_CORNERS = np.zeros(256, np.uint8)
_CORNERS[[1, 2, 4, 8, 7, 11, 13, 14]] = 1
_CORNERS[[_NW | _SE, _NE | _SW]] = 2  # Two pixels touch only at this point.


def geojson(mask: Array, spec: ResultSpec, context: RequestContext) -> Iterator[bytes]:
    def encoded(feature: dict[str, Any]) -> Iterator[bytes]:
        yield orjson.dumps(feature, option=orjson.OPT_SERIALIZE_NUMPY)

    features = (_feature(*polygon) for polygon in _polygons(mask, spec, context))
    return tensors.document(_collection(spec, tensors.items(map(encoded, features))))


def feature_collection(mask: Array, spec: ResultSpec, context: RequestContext) -> dict[str, Any]:
    """What `geojson` writes, as Python's lists and dicts."""
    features = []
    for of, rings, pixels in _polygons(mask, spec, context):
        context.reserve(_LIST_BYTES_PER_FEATURE + _LIST_BYTES_PER_POINT * sum(map(len, rings)))
        features.append(_feature(of, [ring.tolist() for ring in rings], pixels))
    return _collection(spec, features)


def _collection(spec: ResultSpec, features: object) -> dict[str, Any]:
    units = "pixels, from the top left corner"
    return {"type": "FeatureCollection", **heading(spec), "units": units, "features": features}


def _feature(of: Class, rings: list[Any], pixels: int) -> dict[str, Any]:
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": rings},
        "properties": {"id": of.id, "name": of.name, "color": list(of.color), "pixels": pixels},
    }


def _polygons(
    mask: Array, spec: ResultSpec, context: RequestContext
) -> Iterator[tuple[Class, list[Array], int]]:
    """Each region's class, its closed rings with the outline first, and its area."""
    for of, plane in planes(mask, spec, context):
        left, top, width, height = cv2.boundingRect(plane)
        inside = np.pad(plane[top : top + height, left : left + width], 1)
        codes = cv2.filter2D(inside, -1, np.array([[_NW, _NE], [_SW, _SE]]), anchor=(0, 0))[
            :-1, :-1
        ]
        counts: Array = cv2.LUT(codes, _CORNERS)
        with context.reserving(_BYTES_PER_CORNER * int(counts.sum())):
            points, following, regions = _corners(inside, codes, counts)
            points += (left, top)
            for rings, pixels in _regions(points, following, regions, context):
                yield of, rings, pixels


def _regions(
    points: Array, following: Array, regions: Array, context: RequestContext
) -> Iterator[tuple[list[Array], int]]:
    order, starts = _rings(following, context)
    # This is the shoelace formula, for every ring at once. Holes come out negative.
    cross = points[:, 0] * points[following, 1] - points[following, 0] * points[:, 1]
    areas = np.add.reduceat(cross[order], starts[:-1]) // 2
    firsts = order[starts[:-1]]
    closed = points[np.insert(order, starts[1:], firsts)]
    # Indexing `data` gives Python's integers, without a list of them all.
    bounds = (starts + np.arange(len(starts))).data
    # Rings are found from the top, so a region's first ring is its outline.
    _, outlines, owners = np.unique(regions[firsts], return_index=True, return_inverse=True)
    by_region = np.argsort(outlines[owners], kind="stable")
    cuts = np.flatnonzero(np.diff(owners[by_region], prepend=-1))
    totals, rings = np.add.reduceat(areas[by_region], cuts), by_region.data
    for (start, stop), pixels in zip(
        pairwise(np.append(cuts, len(firsts)).data), totals.data, strict=True
    ):
        context.check_cancelled()
        yield [closed[bounds[ring] : bounds[ring + 1]] for ring in rings[start:stop]], pixels


def _corners(inside: Array, codes: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Every corner of a padded 0/1 image: its x and y, the next one on its ring, and its region."""
    y, x = np.nonzero(counts)
    y, x = np.repeat(y, counts[y, x]), np.repeat(x, counts[y, x])
    code = codes[y, x]

    _, region = cv2.connectedComponents(inside, connectivity=4)
    nw, ne, sw, se = region[y, x], region[y, x + 1], region[y + 1, x], region[y + 1, x + 1]
    # Along a row, corners pair off into edges: each even one looks east, and each odd one west.
    east = np.arange(len(x)) % 2 == 0
    # Where two pixels touch at a point, the rings go round each of them; but if they are one
    # region, round the two gaps instead, or a ring would touch itself and be invalid.
    falling, rising = code == _NW | _SE, code == _NE | _SW
    south = np.where(
        falling | rising,
        east == np.where(falling, nw != se, ne == sw),
        (sw > 0) != (se > 0),
    )
    # Along a column they pair off in the same way.
    by_column = np.lexsort((south, y, x)).reshape(-1, 2)
    vertical = np.empty(len(x), np.intp)
    vertical[by_column] = by_column[:, ::-1]
    # A ring runs east along the top of its region and west along the bottom.
    above, below = np.where(east, ne, nw), np.where(east, se, sw)
    following = np.where((below > 0) == east, np.arange(len(x)) ^ 1, vertical)
    return np.stack([x, y], axis=1), following, np.maximum(above, below)


def _rings(following: Array, context: RequestContext) -> tuple[Array, Array]:
    """The cycles of a permutation, end to end, and where each starts."""
    after, order, starts = following.copy().data, array("q"), array("q", [0])
    for corner in range(len(after)):
        if after[corner] >= 0:
            while after[corner] >= 0:
                if not len(order) % _STEP:
                    context.check_cancelled()
                order.append(corner)
                after[corner], corner = -1, after[corner]
            starts.append(len(order))
    return np.asarray(order), np.asarray(starts)
